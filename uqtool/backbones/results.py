"""The features of a pass, in the rows' order: in memory, or mapped from disk if they are large."""

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.batching import Positions
from uqtool.backbones.cache import Columns
from uqtool.files import scratch_array

LARGEST_IN_MEMORY = 2**29  # bytes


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
                self.columns[name] = _allocate(len(self._order), values)
            self.columns[name][rows] = values[source]

    def get(self, rows: Positions) -> Columns:
        return {name: values[rows] for name, values in self.columns.items()}


def _allocate(rows: int, like: Tensor) -> Tensor:
    shape = (rows, *like.shape[1:])
    if rows * like[0].nbytes <= LARGEST_IN_MEMORY:
        return like.new_empty(shape)
    return torch.from_numpy(scratch_array(shape, like.numpy().dtype))
