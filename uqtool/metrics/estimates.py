"""Figures with 95% intervals, and the bootstrap that all models share, so that it is paired."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Z = 1.959964
RESAMPLES = 1000
FEWEST_RESAMPLES = 400
CELLS_AT_ONCE = 2**21
NO_ROWS = "there are no rows"

Array = NDArray[Any]
Frame = dict[str, Array]  # one model's scores on one set: every array has an entry for each row
Estimate = dict[str, Any]  # value, low, high and rows; or `undefined`, which says why
Groups = Array | None  # equal for related rows
Key = TypeVar("Key")


def estimate(value: float, low: float, high: float, rows: int, **more: float) -> Estimate:
    if not all(map(math.isfinite, (value, low, high))):
        return undefined("the scores are not finite")
    ends = {"low": float(min(low, value)), "high": float(max(high, value))}
    return {"value": float(value), **ends, "rows": int(rows), **more}


def undefined(reason: str) -> Estimate:
    return {"value": None, "low": None, "high": None, "rows": 0, "undefined": reason}


def proportion(hits: float, rows: int, if_empty: str = NO_ROWS, inflation: float = 1) -> Estimate:
    """Return the share with Wilson's interval, which does not shrink to a point at 0 or 1."""
    if not rows:
        return undefined(if_empty)
    low, high = wilson(hits / rows, rows / inflation)
    return estimate(hits / rows, max(low, 0), min(high, 1), rows)


def wilson(value: Any, size: float, z: float = Z) -> tuple[Any, Any]:
    """Return the ends of Wilson's interval, for one share or an array of them."""
    centre = (value * size + z**2 / 2) / (size + z**2)
    half = z * np.sqrt(np.maximum(value * (1 - value), 0) * size + z**2 / 4) / (size + z**2)
    return centre - half, centre + half


def share(hits: Array, groups: Groups = None, if_empty: str = NO_ROWS) -> Estimate:
    return proportion(int(hits.sum()), len(hits), if_empty, design_effect(hits, groups))


def design_effect(values: Array, groups: Groups) -> float:
    """Return how many of these rows are worth one independent row, in the mean of `values`."""
    if (codes := group_codes(groups)) is None:
        return 1.0
    sizes, centred = np.bincount(codes), values - values.mean()
    if np.ptp(values.astype(np.float64)) > 0:
        ratio = np.square(np.bincount(codes, centred)).sum() / np.square(centred).sum()
    else:  # nothing shows how alike a group's rows are, so they count as one
        ratio = np.square(sizes).sum() / len(values)
    return max(1.0, float(ratio)) * _few_groups(sizes) ** 2


def some(groups: Groups, rows: Any) -> Groups:
    return None if groups is None else groups[rows]


def group_codes(groups: Groups) -> Groups:
    """Number the groups from 0. A figure on one group is about it alone, so its rows count."""
    if groups is None:
        return None
    distinct, codes = np.unique(groups, return_inverse=True)
    return codes if 1 < len(distinct) < len(groups) else None


def effective_rows(weights: Array, groups: Groups = None) -> float:
    """Return Kish's count, with a group's rows taken to be wholly alike."""
    if groups is not None:
        weights = np.bincount(np.unique(groups, return_inverse=True)[1], weights)
    return float(weights.sum() ** 2 / np.square(weights).sum())


def _few_groups(sizes: Array) -> float:
    """Return the widening for a spread that is itself measured on so few groups."""
    count = max(2.0, effective_rows(sizes))  # unequal groups tell as much as fewer equal ones
    return math.sqrt(count / (count - 1)) * float(stdtrit(count - 1, 0.975)) / Z


@dataclass(frozen=True)
class Statistic:
    """A function of column means, so that a resample costs one matrix product."""

    columns: Array  # (rows, count)
    reduce: Callable[[Array], Array] = lambda means: means.mean(axis=-1)  # (..., count) -> (...)
    # A better interval than the bootstrap's, if there is one, given the design effect.
    interval: Callable[[float], Estimate] | None = None

    @classmethod
    def mean(cls, values: Array) -> "Statistic":
        return cls(values.reshape(len(values), -1))

    @classmethod
    def share(cls, hits: Array) -> "Statistic":
        columns = hits.reshape(len(hits), -1)
        total = float(columns.mean(axis=1).sum())
        return cls(columns, interval=partial(proportion, total, len(hits), NO_ROWS))

    @property
    def value(self) -> float:
        return float(self.reduce(self.columns.mean(axis=0, dtype=np.float64)))

    def estimate(self, draws: Array, groups: Groups = None) -> Estimate:
        if self.interval is None:
            if self.reduce is Statistic.reduce and self.columns.min() >= 0:
                draws = draws.clip(min=0)  # they were widened, if the groups are few
            return from_draws(self.value, draws, len(self.columns))
        return self.interval(design_effect(self.columns.sum(axis=1), groups))


Statistics = Callable[[Frame], dict[str, Statistic]]  # by metric


def from_draws(value: float, draws: Array, rows: int) -> Estimate:
    low, high = np.quantile(draws, [0.025, 0.975])
    return estimate(value, low, high, rows)


def resample_counts(
    rows: int, resamples: int, generator: np.random.Generator, codes: Groups = None
) -> Array:
    """Return how often each row is drawn in each resample: (resamples, rows). Groups come whole."""
    units = rows if codes is None else int(codes.max()) + 1
    drawn = generator.integers(units, size=(resamples, units))
    drawn += units * np.arange(resamples)[:, None]
    counts = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
    return (counts if codes is None else counts[:, codes]).astype(np.float64)


def resample_batches(rows: int) -> Iterator[int]:
    """Yield how many resamples to draw at a time, so that memory does not grow with the rows."""
    total = RESAMPLES if rows <= 20_000 else FEWEST_RESAMPLES
    step = max(1, CELLS_AT_ONCE // rows)
    for start in range(0, total, step):
        yield min(step, total - start)


def bootstrap(
    statistics: Mapping[Key, Statistic], seed: int, groups: Groups = None
) -> dict[Key, Array]:
    """Return each statistic's values over the same resamples of the rows, or of their groups."""
    columns = np.concatenate([s.columns for s in statistics.values()], axis=1, dtype=np.float64)
    rows, generator, codes = len(columns), np.random.default_rng(seed), group_codes(groups)
    batches = (resample_counts(rows, size, generator, codes) for size in resample_batches(rows))
    means = np.concatenate([each @ columns / each.sum(axis=1, keepdims=True) for each in batches])
    ends = np.cumsum([each.columns.shape[1] for each in statistics.values()])
    parts = zip(statistics.items(), np.split(means, ends[:-1], axis=1), strict=True)
    draws = {key: statistic.reduce(part) for (key, statistic), part in parts}
    if codes is None:
        return draws
    wider = _few_groups(np.bincount(codes)) - 1
    return {key: each + wider * (each - statistics[key].value) for key, each in draws.items()}
