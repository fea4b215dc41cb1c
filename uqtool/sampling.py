"""Seeded, stratified samples, splits and folds. None divides a group, or looks back in time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

NUMBER_STRATA = 10
FEWEST_SHARING_ROWS = 5  # of any mean, or any value of a cell, that a checkpoint or a report holds

Positions = NDArray[np.int64]
Strata = Sequence[Any] | NDArray[Any]
Split = tuple[Positions, Positions]  # the rows to fit on, and those held out


@dataclass(frozen=True)
class Relations:
    """How rows depend on one another. It is false if they do not."""

    groups: Positions | None = None  # equal for related rows
    times: NDArray[np.float64] | None = None

    def __bool__(self) -> bool:
        return self.groups is not None or self.times is not None

    def take(self, rows: Any) -> "Relations":
        return Relations(*(None if x is None else x[rows] for x in (self.groups, self.times)))


INDEPENDENT = Relations()


def numbered(values: Strata) -> Positions:
    """Number values as they are met, so that nothing depends on how they are spelt."""
    numbers: dict[Any, int] = {}
    values = values.tolist() if isinstance(values, np.ndarray) else values
    return np.array([numbers.setdefault(each, len(numbers)) for each in values], dtype=np.int64)


def strata_of_numbers(values: NDArray[np.float64]) -> Positions:
    edges = np.quantile(values, np.linspace(0, 1, NUMBER_STRATA + 1)[1:-1])
    return np.searchsorted(edges, values)


def balanced_order(strata: Strata, seed: int, *, every_class: bool = False) -> Positions:
    """Return a shuffle of the rows in which every prefix keeps the strata's proportions.

    With `every_class`, each stratum's first row comes before any second row. That suits rows to
    fit on, and would bias rows to score.
    """
    generator = np.random.default_rng(seed)
    shuffled = generator.permutation(len(strata))
    codes = numbered(strata)[shuffled]
    sizes = np.bincount(codes)
    ranks = np.empty(len(codes))
    ranks[np.argsort(codes, kind="stable")] = np.concatenate([np.arange(size) for size in sizes])
    share = (ranks + generator.random(len(sizes))[codes]) / sizes[codes]
    return shuffled[np.argsort(np.where(every_class & (ranks == 0), -1, share), kind="stable")]


def sample(strata: Strata, count: int | None, seed: int, *, every_class: bool = False) -> Positions:
    """Return the positions of at most `count` rows, in their first order."""
    if count is None or count >= len(strata):
        return np.arange(len(strata))
    return np.sort(balanced_order(strata, seed, every_class=every_class)[:count])


def split(strata: Strata, held_out: int, seed: int, relations: Relations = INDEPENDENT) -> Split:
    """Hold out about so many rows: whole groups, and the latest wherever the times differ."""
    if later := later_folds(relations, held_out, 1):
        return later[0]
    groups, group_strata = _units(strata, relations)
    order, sizes = balanced_order(group_strata, seed)[::-1], np.bincount(groups)
    # A group far larger than the rows wanted would be all that is scored.
    order = order[np.argsort(sizes[order] > 1.5 * held_out, kind="stable")]
    count = np.abs(sizes[order].cumsum() - held_out).argmin() + 1
    if relations.groups is not None and len(sizes) >= 4:  # one group shows nothing of their spread
        count = max(count, 2)
    return _as_split(np.isin(groups, order[:count]))


def folds(strata: Strata, count: int, seed: int, relations: Relations = INDEPENDENT) -> list[Split]:
    """Hold out every row once or, where the times differ, every row of the later half."""
    if later := later_folds(relations, len(strata) // 2, count):
        return later
    groups, group_strata = _units(strata, relations)
    shuffle = np.random.default_rng(seed).permutation(len(group_strata))
    # Dealt out class by class and largest first, so that the folds are alike in both.
    order = np.lexsort((shuffle, -np.bincount(groups), group_strata))
    fold = np.argsort(order)[groups] % count
    return [_as_split(fold == index) for index in range(min(count, len(order)))]


def later_folds(relations: Relations, held_out: int, count: int) -> list[Split]:
    """Cut about the latest `held_out` rows into periods, each with the rows that came before it.

    Rows of one time stay together, so there may be fewer periods than `count`, or none.
    """
    if (times := relations.times) is None or times.min() == times.max():
        return []
    ordered = np.sort(times)
    cuts = np.linspace(len(times) - max(held_out, 1), len(times), count, endpoint=False)
    starts = np.unique(ordered[cuts.astype(int)].clip(min=times[times > ordered[0]].min()))
    found = []
    for start, end in zip(starts, [*starts[1:], np.inf], strict=True):
        earlier, period = times < start, (start <= times) & (times < end)
        if relations.groups is not None:
            # Hold out the groups that are new in the period. If those have under half of its rows,
            # add the next newest, whose earlier rows then go unused.
            age = _order_of_appearance(relations.groups, times)
            newest = min(age[earlier].max() + 1, np.sort(age[period])[period.sum() // 2])
            earlier, period = earlier & (age < newest), period & (age >= newest)
        if earlier.any():
            found.append((np.flatnonzero(earlier), np.flatnonzero(period)))
    return found


def _order_of_appearance(groups: Positions, times: NDArray[np.float64]) -> Positions:
    order = np.argsort(times, kind="stable")
    return numbered(groups[order])[np.argsort(order)]


def _units(strata: Strata, relations: Relations) -> tuple[Positions, Positions]:
    """Return each row's group, and each group's stratum: the rarest among its rows."""
    codes = numbered(strata)
    if relations.groups is None:
        return np.arange(len(codes)), codes
    groups = numbered(relations.groups)
    rarest_first = np.lexsort((codes, np.bincount(codes)[codes]))
    return groups, codes[rarest_first][np.unique(groups[rarest_first], return_index=True)[1]]


def _as_split(is_held_out: NDArray[np.bool_]) -> Split:
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
