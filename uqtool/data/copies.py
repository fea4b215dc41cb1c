"""Finding related rows that no column names: copies and near-copies of one input.

A row's distances to its neighbours, in order, jump where its cluster ends. Among independent rows
in D dimensions, the j-th distance is below r times the next with probability r^(jD).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uqtool.data.inputs import Vectors
from uqtool.data.relations import equal_pairs, linked, relations_of
from uqtool.data.rows import Rows
from uqtool.data.table import by_part
from uqtool.sampling import Positions

COMPARED_ROWS = 2000
FIRST_ROWS = 200
ONE_CHANGE = 2  # features: changing a category clears one and sets another


class Gap(NamedTuple):
    ratio: float  # the most that a cluster's last distance may be of the next
    p_value: float  # the highest probability that such a gap may have among independent rows


# Real sets hold some paraphrases and look-alikes, so it takes a few close copies or many loose.
EVIDENCE = {Gap(1 / 3, 1e-3): 0.05, Gap(2 / 3, 1e-3): 0.3}  # the least share of rows with the gap
# Given that, a missed link leaks and a needless one costs little.
LINK = Gap(0.8, 0.01)
MOST_NEIGHBOURS = 128
FEWEST_CLUSTERS = 10
FEW_VALUES = 20
PROBED_ROWS = 1000
SAMPLED_ROWS = 10_000
MOST_ROWS = 50_000  # to compare all with all
CELLS_AT_ONCE = 2**24


def near_copies(
    parts: Sequence[Tensor], rows: Positions, classes: Positions | None, *, tabular: bool
) -> tuple[float, Positions | None]:
    """Return about what share of `rows` has a near-copy, and the pairs that link each cluster.

    `rows` are the distinct rows of the joined `parts`. The share is 0 where chance explains it.
    There are no pairs then, or past `MOST_ROWS`.
    """
    if len(rows) < 4 * FEWEST_CLUSTERS:
        return 0.0, None
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(rows), generator=generator)
    sample = _select(parts, rows[order[:SAMPLED_ROWS].sort().values])
    embed = _Embedding(sample, tabular, 256 if len(rows) <= MOST_ROWS else 64, generator)
    blocks = np.array_split(rows, math.ceil(len(rows) / SAMPLED_ROWS))
    x = torch.cat([embed(_select(parts, block)) for block in blocks])
    largest = torch.full((len(rows),), MOST_NEIGHBOURS)
    if classes is not None:  # a cluster that is most of its class is that class
        largest = torch.from_numpy(np.bincount(classes[rows])[classes[rows]] // 2)

    probe = _Neighbours(x, order[:PROBED_ROWS], largest)
    shares = {gap: share for gap, least in EVIDENCE.items() if (share := probe.share(gap)) >= least}
    if shares:  # columns of few values make clusters too, but those outlast a shuffle of each
        shuffled = embed(_shuffle_columns(sample, generator))
        null = _Neighbours(shuffled, torch.arange(len(sample))[:PROBED_ROWS], largest)
        shares = {gap: s for gap, s in shares.items() if s >= 2 * null.share(gap) + EVIDENCE[gap]}
    # So do the cells of a table's categories, where a measurement follows them, as a fare does
    # the class of travel. Only copies also share their labels.
    if shares and tabular and classes is not None and _are_discrete(sample).any():
        labels = torch.from_numpy(classes[rows])
        shares = {gap: s for gap, s in shares.items() if probe.share_labels(gap, labels)}
    if not shares or len(rows) > MOST_ROWS:
        return max(shares.values(), default=0.0), None
    return max(shares.values()), rows[_Neighbours(x, order, largest).pairs(LINK).numpy()]


class _Neighbours:
    """The nearest rows to each query, and the gaps between their distances."""

    def __init__(self, x: Tensor, queries: Tensor, largest: Tensor) -> None:
        count, squares = min(MOST_NEIGHBOURS, len(x) // FEWEST_CLUSTERS), x.square().sum(dim=1)
        found = []
        for part in queries.split(max(1, CELLS_AT_ONCE // len(x))):
            scores = squares.addmm(x[part], x.T, alpha=-2)
            scores[torch.arange(len(part)), part] = torch.inf
            values, indices = scores.topk(2 * count, dim=1, largest=False)
            # Expanding the square leaves this much rounding, within which no gap is real.
            own = squares[part, None]
            found.append(((values + own).maximum(1e-6 * own + 1e-30).log() / 2, indices[:, :count]))
        logs, self.indices = (torch.cat(each) for each in zip(*found, strict=True))
        # Twice the rows lie within 2^(1/D) times the distance.
        self.dimension = math.log(2) / max(float((logs[:, -1] - logs[:, count - 1]).median()), 1e-3)
        self.queries, self.ranks = queries, torch.arange(1, count + 1)
        self.log_gaps = logs[:, : count + 1].diff(dim=1) * (self.ranks < largest[queries, None])

    def share(self, gap: Gap) -> float:
        return float((self._sizes(gap) > 0).double().mean())

    def share_labels(self, gap: Gap, labels: Tensor) -> bool:
        """Say whether a label differs half as often within a cluster as just outside it."""
        sizes = self._sizes(gap)
        differs = (labels[self.indices] != labels[self.queries, None])[sizes > 0]
        outside = differs.gather(1, sizes[sizes > 0, None].clamp(max=len(self.ranks) - 1))
        return bool(2 * differs[:, 0].sum() <= outside.sum())

    def pairs(self, gap: Gap) -> Tensor:  # (2, pairs)
        query, rank = (self.ranks <= self._sizes(gap)[:, None]).nonzero().T
        return torch.stack([self.queries[query], self.indices[query, rank]])

    def _sizes(self, gap: Gap) -> Tensor:
        """Count each query's neighbours before its least likely gap, if it has a clear one."""
        surprise = self.log_gaps * self.ranks * self.dimension
        is_clear = (self.log_gaps > -math.log(gap.ratio)) & (surprise > -math.log(gap.p_value))
        return self.ranks[(surprise * is_clear).argmax(dim=1)] * is_clear.any(dim=1)


class _Embedding:
    """Centres rows, puts a table's measurements in deviations, and narrows wide rows at random."""

    def __init__(
        self, sample: Tensor, tabular: bool, width: int, generator: torch.Generator
    ) -> None:
        self.centre, deviation = sample.median(dim=0).values, sample.std(dim=0)
        self.unit = deviation.where(~_are_indicators(sample) & (deviation > 0) & tabular, 1.0)
        self.projection = None
        if sample.shape[1] > width:
            self.projection = torch.randn(sample.shape[1], width, generator=generator)

    def __call__(self, rows: Tensor) -> Tensor:
        x = ((rows - self.centre) / self.unit).float()
        return x if self.projection is None else x @ self.projection


def _shuffle_columns(x: Tensor, generator: torch.Generator) -> Tensor:
    """Shuffle each column on its own. The columns that encode one category move together.

    So do all the columns of few values, if unrelated rows can agree in them all. Those are linked
    in real tables, as a degree does with the years of study, and would else look like copying.
    """
    shuffled, taken = torch.empty_like(x), torch.ones(len(x), dtype=torch.bool)
    for index, is_indicator in enumerate(_are_indicators(x).tolist()):
        marked = x[:, index] == 1 if is_indicator else torch.ones_like(taken)
        if index == 0 or (taken & marked).any():
            order, taken = torch.randperm(len(x), generator=generator), torch.zeros_like(taken)
        shuffled[:, index], taken = x[order, index], taken | marked
    is_discrete = _are_discrete(x)
    if is_discrete.any() and len(shuffled[:, is_discrete].unique(dim=0)) < 0.99 * len(x):
        shuffled[:, is_discrete] = x[:, is_discrete]
    return shuffled


def _are_discrete(x: Tensor) -> Tensor:
    return x.sort(dim=0).values.diff(dim=0).count_nonzero(dim=0) < FEW_VALUES


def _are_indicators(x: Tensor) -> Tensor:
    return ((x == 0) | (x == 1)).all(dim=0)


def _select(parts: Sequence[Tensor], rows: Positions) -> Tensor:
    """Take rising rows from matrices that follow one another, and may be mapped files."""
    return torch.cat([part[each].double() for part, each in by_part(parts, rows)])


class Found(NamedTuple):
    groups: Positions | None  # with those that the rows had; None if no two rows are related
    copies: int = 0  # rows that repeat an earlier one
    near_share: float = 0.0  # of rows with a near-copy
    near_are_grouped: bool = True


def find_groups(
    parts: Sequence[Rows], features: Sequence[Tensor], *, tabular: bool, classes: bool
) -> Found:
    """`features` holds a matrix for each part, or none if the model has no features."""
    fingerprints = np.concatenate([part.fingerprints() for part in parts])
    known = relations_of([table for part in parts for table in part.tables]).groups
    if isinstance(parts[0].inputs, Vectors) and parts[0].inputs.are_scores:
        return Found(known)
    duplicates = equal_pairs(fingerprints)
    distinct = np.flatnonzero(duplicates[0] == duplicates[1])
    labels = np.concatenate([part.strata() for part in parts]) if classes else None
    share, near = (
        near_copies(features, distinct, labels, tabular=tabular) if features else (0.0, None)
    )
    copies = len(fingerprints) - len(distinct)
    if copies and near is None and repeats_by_chance(parts[0]):
        copies = 0
    pairs = (None if known is None else equal_pairs(known), duplicates if copies else None, near)
    groups = linked(len(fingerprints), [each for each in pairs if each is not None])
    are_related = groups.max() + 1 < len(groups)
    return Found(groups if are_related else None, copies, share, near is not None or not share)


def repeats_by_chance(rows: Rows) -> bool:
    """Say whether independent rows would repeat as these do, as in a table of few categories.

    Chance that repeats a row also makes rows that differ from it in one cell. Copying does not.
    """
    if not isinstance(rows.inputs, Vectors):
        return False
    if rows.inputs.are_scores:
        return True
    distinct, first, counts = np.unique(rows.fingerprints(), return_index=True, return_counts=True)
    first, counts = first[:COMPARED_ROWS], counts[:COMPARED_ROWS]  # hashes are in a random order
    cells = rows.inputs.matrix[first]
    changes = np.zeros((min(len(cells), FIRST_ROWS), len(cells)), dtype=np.int32)
    for column in cells.T:
        weight = 1 + ONE_CHANGE * _is_measured(column)
        changes += (column[: len(changes), None] != column) * weight
        if np.count_nonzero(changes <= ONE_CHANGE) == len(changes):  # each row, with itself
            return False
    near_misses = ((changes > 0) & (changes <= ONE_CHANGE)).any(axis=1).mean()
    # Only a sample was searched for them.
    near_misses *= len(distinct) / len(cells)
    return bool(near_misses > (counts > 1).mean() / 2)


def _is_measured(column: NDArray[np.floating]) -> bool:
    """Say whether the values are so fine that two rows would rarely share one."""
    values = np.unique(column)
    if len(values) <= max(FEW_VALUES, len(column) / 2):
        return False
    return bool(np.ptp(values) / np.diff(values).min() > 10 * len(values))
