"""Running out of memory: retrying in smaller parts, counting nothing twice, and saying so."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from uqtool.errors import InputError

# The CPU's allocator has no type of its own for this, and other words on Windows.
CPU_FULL = re.compile("can't allocate memory|not enough memory")

Result = TypeVar("Result")
_waiting: ContextVar[list[Callable[[], None]] | None] = ContextVar("waiting", default=None)


class BackOff:
    """Runs batches in ever smaller parts for as long as the device runs out of memory."""

    def __init__(self) -> None:
        self.largest_share = 1.0

    def __call__(self, run: Callable[[slice], Result], rows: int) -> Sequence[Result]:
        import torch

        while True:
            size = max(1, int(rows * self.largest_share))
            try:
                with _attempt():
                    return [run(slice(start, start + size)) for start in range(0, rows, size)]
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise InputError(
                        "One row does not fit in the device's memory. Lower --max-length or "
                        "--image-size, or pass --dtype bfloat16 or --device cpu."
                    ) from error
                self.largest_share /= 2
            torch.cuda.empty_cache()


def once_it_succeeds(record: Callable[[], None]) -> None:
    """Put off what must not happen twice, until the pass is sure not to be retried."""
    if (waiting := _waiting.get()) is None:
        record()
    else:
        waiting.append(record)


def is_out_of_memory(error: Exception) -> bool:
    import torch

    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or bool(CPU_FULL.search(str(error)))


@contextmanager
def explaining_full_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            "The memory ran out. Pass --max-rows for fewer rows, or --device cpu if it was a "
            "GPU's. If it happened while a MODEL loaded, pass --dtype bfloat16."
        ) from error


@contextmanager
def unrecorded() -> Iterator[list[Callable[[], None]]]:
    """Hold back whatever the passes in the block would record."""
    waiting: list[Callable[[], None]] = []
    token = _waiting.set(waiting)
    try:
        yield waiting
    finally:
        _waiting.reset(token)


@contextmanager
def _attempt() -> Iterator[None]:
    with unrecorded() as waiting:
        yield
    for record in waiting:
        once_it_succeeds(record)
