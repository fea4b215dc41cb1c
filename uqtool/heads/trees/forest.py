"""Boosted forests as tensors, so that `predict`, `forward` and the graph need no tree library.

A row's bin in each column rules out some leaves of every tree. Of those that no column rules out,
the last is the row's own (QuickScorer: Lucchese and others, SIGIR 2015). A leaf is one bit, so a
column costs one lookup and one AND for all the trees together.
"""

import numpy as np
import torch
from torch import Tensor

from uqtool.heads.base import Frozen, TreeInputs
from uqtool.heads.core.chunks import even_sample, shared_quantiles
from uqtool.sampling import FEWEST_SHARING_ROWS

LEAVES = 15  # the bits of a positive int16
EVERY_LEAF = 2**LEAVES - 1
MOST_BINS, FEWEST_BINS, BINS_IN_ALL = 254, 16, 8192
BINNED_ROWS = 100_000
GAP = -1e200  # an empty cell's value lies below it, in bin 0
MANTISSA_BITS, EXPONENT_BIAS = 23, 127  # a float32's exponent is the place of its highest bit
NUMBERS_IN_CACHE = 2**18  # rows × trees


class Bins(Frozen):
    """Turns features into one small whole number for each of a table's columns."""

    loadings: Tensor  # (features, columns)
    cuts: Tensor  # (columns, most cuts), padded with infinity; a category has none
    categories: Tensor  # (columns,): how many, or 0 for numbers

    @classmethod
    def fit(cls, features: Tensor, inputs: TreeInputs) -> "Bins":
        loadings, categories = (torch.tensor(each, device=features.device) for each in inputs)
        values = features[even_sample(len(features), BINNED_ROWS)].double() @ loadings
        most = min(MOST_BINS, max(FEWEST_BINS, BINS_IN_ALL // len(categories)))
        cuts = values.new_full((len(categories), most), torch.inf)
        for column in (categories == 0).nonzero()[:, 0]:
            found = _cuts(values[:, column], most - 1)
            cuts[column, 0], cuts[column, 1 : len(found) + 1] = GAP, found
        used = max(1, int(cuts.isfinite().sum(dim=1).max()))
        return cls(loadings=loadings, cuts=cuts[:, :used].contiguous(), categories=categories)

    @property
    def sizes(self) -> Tensor:  # (columns,)
        return self.categories.where(self.categories > 0, self.cuts.isfinite().sum(dim=1) + 1)

    def forward(self, features: Tensor) -> Tensor:  # (columns, rows)
        values = (features.detach().double() @ self.loadings).T.contiguous()
        if torch.compiler.is_compiling():  # ONNX has no sorted search
            bins = (values[:, :, None] > self.cuts[:, None]).long().sum(dim=2)
        else:
            bins = torch.searchsorted(self.cuts, values)
        counts = self.categories[:, None]
        places = torch.minimum(values.clamp(0, 2**31).round().long(), counts - 1)
        return places.where(counts > 0, bins)


def _cuts(values: Tensor, most: int) -> Tensor:
    """Cut at evenly spread changes of value, each time at the mean of rows that no other cut has.

    Midpoints, or means that overlap, would give back the cells.
    """
    ordered = values[values > GAP].sort().values
    changes = (ordered.diff() > 0).nonzero()[:, 0] + 1
    if len(changes) > most:
        wanted = torch.linspace(0, len(ordered), most + 2, device=values.device)[1:-1].long()
        changes = changes[torch.searchsorted(changes, wanted).clamp_max(len(changes) - 1)]
    places, reach = [-FEWEST_SHARING_ROWS], FEWEST_SHARING_ROWS // 2
    for place in changes.tolist():
        if max(reach, places[-1] + FEWEST_SHARING_ROWS) <= place < len(ordered) - reach:
            places.append(place)
    if not places[1:]:
        return ordered[:0]
    return shared_quantiles(ordered[:, None], changes.new_tensor(places[1:]))[0].unique()


class Forest(Frozen):
    """Several bags of trees. Each bag gives every output."""

    bins: Bins
    rules: Tensor  # (rules, 4), int32: a tree, a range of all columns' bins, the leaves it keeps
    leaves: Tensor  # (bags, outputs, rounds, LEAVES), float32

    def __post_init__(self) -> None:
        sizes, trees = self.bins.sizes.cpu(), self.leaves[..., 0].numel()
        kept = np.full((trees, int(sizes.sum())), EVERY_LEAF, dtype=np.int16)
        for tree, start, stop, leaves in self.rules.tolist():
            kept[tree, start:stop] &= leaves
        starts, is_used = sizes.cumsum(dim=0) - sizes, (kept != EVERY_LEAF).any(axis=0)
        self._used = [at for at, x in enumerate(np.split(is_used, starts[1:].tolist())) if x.any()]
        derived = {
            "kept": torch.from_numpy(kept).T.contiguous(),
            "starts": starts[:, None],
            "first_leaves": LEAVES * torch.arange(trees, dtype=torch.int32) - EXPONENT_BIAS,
        }
        for name, values in derived.items():
            self.register_buffer(name, values.to(self.leaves.device), persistent=False)

    def forward(self, features: Tensor) -> Tensor:  # (rows, bags, outputs), float64
        bins = self.bins(features) + self.get_buffer("starts")
        if torch.compiler.is_compiling() or bins.is_cuda:
            return self._sums(bins)
        step = max(1, NUMBERS_IN_CACHE // self.leaves[..., 0].numel())
        return torch.cat([self._sums(each) for each in bins.split(step, dim=1)])

    def _sums(self, bins: Tensor) -> Tensor:
        kept, (first, *others) = self.get_buffer("kept"), self._used or [0]
        left = kept.index_select(0, bins[first])
        for column in others:
            left &= kept.index_select(0, bins[column])
        if torch.compiler.is_compiling():  # the half keeps a power of two clear of rounding
            highest = (left.float() + 0.5).log2().int() + EXPONENT_BIAS
        else:
            highest = left.float().view(torch.int32).bitwise_right_shift_(MANTISSA_BITS)
        places = highest.add_(self.get_buffer("first_leaves"))
        values = self.leaves.flatten().index_select(0, places.flatten())
        return values.view(-1, *self.leaves.shape[:3]).sum(dim=3).double()
