"""Grouping rows into batches, and preparing the next ones while the network runs."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from uqtool.backbones.preprocessing import Preprocessor, TextPreprocessor
from uqtool.backbones.spec import Runtime
from uqtool.errors import InputError

IMAGES = {"cpu": 16, "cuda": 128}  # in a batch
TOKENS = {"cpu": 1024, "cuda": 32_768}  # in a batch, padding included
TOKENISED_AT_ONCE = 2048

Result = TypeVar("Result")
Positions = NDArray[np.int64]


class Items(Protocol):
    """Inputs that are decoded on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, position: int, /) -> Any: ...

    @property
    def digests(self) -> NDArray[np.bytes_]: ...

    @property
    def where(self) -> Callable[[int], str]: ...


def token_counts(items: Items, rows: Positions, preprocessor: TextPreprocessor) -> Positions:
    counts: list[int] = []
    for start in range(0, len(rows), TOKENISED_AT_ONCE):
        counts += preprocessor.lengths([items[r] for r in rows[start : start + TOKENISED_AT_ONCE]])
    if 0 in counts:
        raise InputError(f"{items.where(rows[counts.index(0)])} is empty. Give it some text.")
    if (fewest := min(counts, default=preprocessor.fewest_tokens)) < preprocessor.fewest_tokens:
        raise InputError(
            f"{items.where(rows[counts.index(fewest)])} has {fewest} tokens, and this model needs "
            f"{preprocessor.fewest_tokens}. Lengthen the text, or remove the row."
        )
    return np.array(counts, dtype=np.int64)


def plan_batches(
    count: int, lengths: Positions | None, preprocessor: Preprocessor, runtime: Runtime
) -> list[Positions]:
    """Return positions in batches: texts longest first, so that little of a batch is padding."""
    device = runtime.device.partition(":")[0]
    if lengths is None:
        size = 1 if preprocessor.padding == "none" else runtime.batch_size or IMAGES[device]
        return [np.arange(start, min(start + size, count)) for start in range(0, count, size)]
    order = np.argsort(-lengths, kind="stable")
    batches, start = [], 0
    while start < count:
        longest = lengths[order[start]]
        batch = order[start : start + (runtime.batch_size or max(1, TOKENS[device] // longest))]
        if preprocessor.padding == "none":
            batch = batch[lengths[batch] == longest]
        batches.append(batch)
        start += len(batch)
    return batches


def prefetched(
    prepare: Callable[[Positions], Result], batches: Iterable[Positions], workers: int
) -> Iterator[Result]:
    """Like `map`, but only a few results ahead, so that memory does not grow with the rows."""
    waiting: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for batch in batches:
            waiting.append(pool.submit(prepare, batch))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
