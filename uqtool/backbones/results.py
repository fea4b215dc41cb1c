"""What a pass finds, in the rows' order: in memory, or mapped from disk if it is large."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uqtool import distributed
from uqtool.backbones.batching import Positions
from uqtool.backbones.cache import Columns, FeatureCache
from uqtool.cache import scratch_array

LARGEST_IN_MEMORY = 2**29  # bytes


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
