"""Grouping rows into batches, and preparing the next ones while the network runs."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from uqtool.backbones.preprocessing import Preprocessor, TextPreprocessor
from uqtool.backbones.spec import Runtime
from uqtool.errors import UnreadableRowsError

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
    """Refuse, all at once, the rows that have too few."""
    counts: list[int] = []
    for start in range(0, len(rows), TOKENISED_AT_ONCE):
        counts += preprocessor.lengths([items[r] for r in rows[start : start + TOKENISED_AT_ONCE]])
    fewest = max(preprocessor.fewest_tokens, 1)
    problems = {
        row: f"{items.where(row)} has {count} tokens, and this model needs {fewest}. Lengthen the "
        "text, or remove the row."
        if count
        else f"{items.where(row)} is empty. Give it some text."
        for row, count in zip(rows.tolist(), counts, strict=True)
        if count < fewest
    }
    if problems:
        raise UnreadableRowsError(problems)
    return np.array(counts, dtype=np.int64)


def plan_batches(
    count: int, lengths: Positions | None, preprocessor: Preprocessor, runtime: Runtime
) -> list[Positions]:
    device, pads = runtime.device.partition(":")[0], preprocessor.padding != "none"
    if lengths is not None:
        return by_length(lengths, TOKENS[device], size=runtime.batch_size, pads=pads)
    size = (runtime.batch_size or IMAGES[device]) if pads else 1
    return [np.arange(start, min(start + size, count)) for start in range(0, count, size)]


def by_length(
    lengths: Positions,
    tokens: int,  # in a batch, padding included
    most_rows: int | None = None,
    *,
    size: int | None,  # of every batch, in place of those two limits
    pads: bool = True,
) -> list[Positions]:
    """Return positions in batches, the longest first, so that little of a batch is padding."""
    order = np.argsort(-lengths, kind="stable")
    batches, start = [], 0
    while start < len(order):
        longest = lengths[order[start]]
        fitting = min(tokens // max(longest, 1), most_rows or tokens)
        batch = order[start : start + (size or max(1, fitting))]
        batches.append(batch if pads else batch[lengths[batch] == longest])
        start += len(batches[-1])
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
