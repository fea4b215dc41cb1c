"""One pass over the rows, in batches that provably change no row's result, gathered in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from uqtool import distributed
from uqtool.backbones.feature_cache import Columns, FeatureCache
from uqtool.backbones.precision import agree, without_tf32
from uqtool.backbones.preprocessing import Batch, Preprocessor, TextPreprocessor
from uqtool.backbones.spec import Runtime
from uqtool.errors import UnreadableRowsError
from uqtool.memory import unrecorded
from uqtool.sampling import Positions
from uqtool.storage.cache_folder import scratch_array

IMAGES = {"cpu": 16, "cuda": 128}  # in a batch
TOKENS = {"cpu": 1024, "cuda": 32_768}  # in a batch, padding included
CALL_TOKENS = {"cpu": 64, "cuda": 4096}  # that cost as much as one more call of the network
TOKENISED_AT_ONCE = 2048
LARGEST_IN_MEMORY = 2**29  # bytes

Result = TypeVar("Result")
Tokens = list[int]
Run = Callable[[Sequence[Any]], Any]  # from the rows of a batch to a tensor for each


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
        batches = by_length(lengths, TOKENS[device], size=runtime.batch_size, pads=pads)
        return batches if runtime.batch_size else less_padded(batches, lengths, CALL_TOKENS[device])
    size = (runtime.batch_size or IMAGES[device]) if pads else 1
    return [np.arange(start, min(start + size, count)) for start in range(0, count, size)]


def regroup(batch: Batch, preprocessor: TextPreprocessor) -> list[tuple[Positions, Batch]] | None:
    """Split a caller's batch as `plan_batches` would, if it is plainly padded on the right."""
    mask, pads = batch.get("attention_mask"), preprocessor.padding == "right"
    if mask is None or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    # Reading a mask stalls a GPU, which is worth it only if padding would change the result.
    if (pads and not mask.is_cpu) or any(x.shape != mask.shape[:2] for x in batch.values()):
        return None
    real = mask.cpu().numpy() != 0
    lengths = real.sum(axis=1)
    is_right_padded = (real[:, :-1] >= real[:, 1:]).all()
    if real.all() or not is_right_padded or lengths.min() < max(preprocessor.fewest_tokens, 1):
        return None
    groups = by_length(lengths, mask.numel(), size=None, pads=pads)
    return [
        (rows, {name: x[rows, : lengths[rows[0]]] for name, x in batch.items()})
        for rows in less_padded(groups, lengths, CALL_TOKENS["cpu"])
    ]


def less_padded(batches: list[Positions], lengths: Positions, least: int) -> list[Positions]:
    """Split the batches, each the longest first, wherever that saves more padding than `least`."""
    parts = []
    for batch in batches:
        saved = (lengths[batch[0]] - lengths[batch]) * np.arange(len(batch), 0, -1)
        if saved.max() > least:
            parts += less_padded(np.split(batch, [saved.argmax()]), lengths, least)
        else:
            parts.append(batch)
    return parts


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


def gather(
    row_digests: NDArray[np.bytes_],
    compute: Callable[[Positions], Iterator[tuple[Positions, Columns]]],
    cache: FeatureCache | None,
) -> Columns:
    """Return every row's columns. Each distinct row is computed once, by one process, if at all.

    `compute` takes rows, and yields positions among them with their columns.
    """
    distributed.require_same(row_digests.tobytes(), cache.folder.name.encode() if cache else b"")
    digests, first, inverse = np.unique(row_digests, return_index=True, return_inverse=True)
    results = Results(inverse)
    mine = distributed.my_block(len(digests))
    missing = np.zeros(len(digests), dtype=bool)
    missing[mine] = True
    for positions, columns in cache.read(digests[mine]) if cache and len(mine) else ():
        results.put(mine[positions], columns)
        missing[mine[positions]] = False
    wanted = np.flatnonzero(missing)
    wanted = wanted[np.argsort(first[wanted])]  # in the order of the file
    try:
        for positions, columns in compute(first[wanted]) if len(wanted) else ():
            results.put(wanted[positions], columns)
            if cache:
                cache.add(digests[wanted[positions]], columns)
    finally:
        if cache:
            cache.flush()
    for rows, columns in distributed.from_others(lambda: (mine, results.get(first[mine]))):
        results.put(rows, columns)
    return results.columns


class Results:
    """Collects values of distinct rows, in any order, under every row that repeats them."""

    def __init__(self, inverse: Positions) -> None:
        self.columns: Columns = {}
        self._order = np.argsort(inverse, kind="stable")
        self._counts = np.bincount(inverse)
        self._starts = self._counts.cumsum() - self._counts

    def put(self, distinct: Positions, columns: Columns) -> None:
        counts = self._counts[distinct]
        source = np.repeat(np.arange(len(distinct)), counts)
        within = np.arange(len(source)) - (counts.cumsum() - counts)[source]
        rows = self._order[self._starts[distinct][source] + within]
        for name, values in columns.items():
            if name not in self.columns:
                self.columns[name] = allocate(len(self._order), values)
            self.columns[name][rows] = values[source]

    def get(self, rows: Positions) -> Columns:
        return {name: values[rows] for name, values in self.columns.items()}


def allocate(rows: int, like: Tensor) -> Tensor:
    shape = (rows, *like.shape[1:])
    if rows * like[0].nbytes <= LARGEST_IN_MEMORY or like.is_cuda:
        return like.new_empty(shape)
    return torch.from_numpy(scratch_array(shape, like.numpy().dtype))


def padded(rows: Sequence[Tokens], token: int, device: torch.device, side: str = "right") -> Batch:
    tokens = [torch.tensor(each, dtype=torch.int64) for each in rows]
    return {
        "input_ids": pad_sequence(tokens, True, token, side).to(device),
        "attention_mask": pad_sequence([*map(torch.ones_like, tokens)], True, 0, side).to(device),
    }


@torch.no_grad()
@without_tf32()
def is_same_in_a_batch(
    network: nn.Module, run: Run, rows: Sequence[Any], alone: Tensor | None = None
) -> bool:
    """Whether the rows give together what each gives alone, which the caller may know already."""
    # Each architecture has its own ways to refuse a batch. If it fails alone, so will the pass.
    with suppress(Exception), unrecorded():
        singly = [run([row])[0] for row in rows] if alone is None else alone
        found, expected = (torch.cat([x.flatten() for x in each]) for each in (run(rows), singly))
        return agree(network, found, expected)
    return False


class SecondLook:
    """Picks real rows to try: sparse attention and stretched positions start only in long texts."""

    def __init__(self) -> None:
        self._reached = np.array([0, 0, -np.inf])

    def __call__(self, lengths: Positions, examine: Callable[[list[int]], None]) -> None:
        """Give `examine` their positions, the longest first, unless earlier rows showed as much."""
        if len(lengths) < 2:
            return
        # The shortest alone could hide a fault, by fitting in a block that attends everywhere.
        rows = [lengths.argmax(), np.abs(lengths - lengths.max() / 2).argmin(), lengths.argmin()]
        longest, middling, shortest = lengths[rows]
        reach = np.array([longest, middling % longest, -shortest])  # the second is 0 if unpadded
        if (reach > self._reached).any():
            examine(list(dict.fromkeys(map(int, rows))))
            self._reached = np.maximum(reach, self._reached)


class PaddingCheck:
    """Tries a reader on made-up rows at once, and again on the real rows that share a batch."""

    def __init__(self, network: nn.Module, run: Run, probes: Sequence[Tokens]) -> None:
        self._network, self._run, self._second_look = network, run, SecondLook()
        self.has_passed = is_same_in_a_batch(network, run, probes)

    def allows(
        self, batches: Sequence[Positions], lengths: Positions, tokens: Callable[[int], Tokens]
    ) -> bool:
        shared = [row for batch in batches if len(batch) > 1 for row in batch]

        def examine(tried: list[int]) -> None:
            if self.has_passed and tried[1:]:
                rows = [tokens(shared[at]) for at in tried]
                self.has_passed = is_same_in_a_batch(self._network, self._run, rows)

        self._second_look(lengths[shared], examine)
        return self.has_passed
