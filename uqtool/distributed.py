"""Sharing rows between the processes that `torchrun` or `accelerate launch` started.

Only the command line does: a script's ranks may each call uqtool on rows of their own, or not at
all. Every process runs the whole command on the same arguments. Slow loops take their own share of
the rows and then exchange results, and only the first process prints and writes.
"""

import atexit
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

from uqtool.errors import InputError

Value = TypeVar("Value")

_is_sharing = ContextVar("is_sharing", default=False)


@contextmanager
def sharing_rows() -> Iterator[None]:
    token = _is_sharing.set(True)
    try:
        yield
    finally:
        _is_sharing.reset(token)


def processes() -> int:
    is_launched = _is_sharing.get() and "RANK" in os.environ
    return int(os.environ.get("WORLD_SIZE", 1)) if is_launched else 1


def rank() -> int:
    return int(os.environ["RANK"]) if processes() > 1 else 0


def is_first() -> bool:
    return rank() == 0


def my_share(count: int) -> Any:
    """Return this process's positions among `count`. Shares differ by one row at most."""
    import numpy as np

    return np.arange(rank(), count, processes())


def my_block(count: int) -> Any:
    """The same, but neighbours stay together."""
    import numpy as np

    return np.array_split(np.arange(count), processes())[rank()]


def from_others(mine: Callable[[], Value]) -> Iterator[Value]:
    """Send this process's value to the others, and yield theirs, one at a time."""
    if processes() == 1:
        return
    import torch.distributed as group

    if not group.is_initialized():
        # What is exchanged is on the CPU already. One share may end hours after a cached one.
        group.init_process_group("gloo", timeout=timedelta(days=7))
        atexit.register(group.destroy_process_group)
    for sender in range(processes()):
        message: list[Any] = [mine() if sender == rank() else None]
        group.broadcast_object_list(message, src=sender)
        if sender != rank():
            yield message[0]


def require_same(*contents: bytes | memoryview) -> None:
    """Refuse to go on unless every process has these same bytes."""
    if processes() == 1:
        return
    mine = [hashlib.sha256(each).digest() for each in contents]
    if any(each != mine for each in list(from_others(lambda: mine))):
        raise InputError(
            "The launched processes have different rows, models or options, so they cannot share "
            "the work. Give each the same, or run each on its own, without a launcher."
        )


def wait_for_all() -> None:
    list(from_others(lambda: None))


def shared_out(count: int, compute: Callable[[Any], list[Value]]) -> list[Value]:
    """Return a value for each of `count` rows, of which this process computes only its share."""
    values: list[Any] = [None] * count
    mine = my_share(count)
    found = compute(mine) if len(mine) else []
    for positions, part in ((mine, found), *from_others(lambda: (mine, found))):
        for position, value in zip(positions, part, strict=True):
            values[position] = value
    return values
