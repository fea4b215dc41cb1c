"""Figures with 95% intervals, and the bootstrap that all models share, so that it is paired."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Z = 1.959964
RESAMPLES = 1000
FEWEST_RESAMPLES = 400
CELLS_AT_ONCE = 2**21

Array = NDArray[Any]
Frame = dict[str, Array]  # one model's scores on one set: every array has an entry for each row
Estimate = dict[str, Any]  # value, low, high and rows; or `undefined`, which says why
Key = TypeVar("Key")


def estimate(value: float, low: float, high: float, rows: int, **more: float) -> Estimate:
    if not all(map(math.isfinite, (value, low, high))):
        return undefined("the scores are not finite")
    ends = {"low": float(min(low, value)), "high": float(max(high, value))}
    return {"value": float(value), **ends, "rows": int(rows), **more}


def undefined(reason: str) -> Estimate:
    return {"value": None, "low": None, "high": None, "rows": 0, "undefined": reason}


def proportion(hits: float, rows: int, if_empty: str = "there are no rows") -> Estimate:
    """Return the share with Wilson's interval, which does not shrink to a point at 0 or 1."""
    if not rows:
        return undefined(if_empty)
    centre = (hits + Z**2 / 2) / (rows + Z**2)
    half = Z * math.sqrt(hits * (rows - hits) / rows + Z**2 / 4) / (rows + Z**2)
    return estimate(hits / rows, max(centre - half, 0), min(centre + half, 1), rows)


@dataclass(frozen=True)
class Statistic:
    """A function of column means, so that a resample costs one matrix product."""

    columns: Array  # (rows, count)
    reduce: Callable[[Array], Array] = lambda means: means.mean(axis=-1)  # (..., count) -> (...)
    known: Estimate | None = None  # where there is a better interval than the bootstrap's

    @classmethod
    def mean(cls, values: Array) -> "Statistic":
        return cls(values.reshape(len(values), -1))

    @classmethod
    def share(cls, hits: Array) -> "Statistic":
        columns = hits.reshape(len(hits), -1)
        return cls(columns, known=proportion(float(columns.mean(axis=1).sum()), len(hits)))

    @property
    def value(self) -> float:
        return float(self.reduce(self.columns.mean(axis=0, dtype=np.float64)))

    def estimate(self, draws: Array) -> Estimate:
        return self.known or from_draws(self.value, draws, len(self.columns))


Statistics = Callable[[Frame], dict[str, Statistic]]  # by metric


def from_draws(value: float, draws: Array, rows: int) -> Estimate:
    low, high = np.quantile(draws, [0.025, 0.975])
    return estimate(value, low, high, rows)


def resample_counts(rows: int, resamples: int, generator: np.random.Generator) -> Array:
    """Return how often each row is drawn in each resample: (resamples, rows)."""
    drawn = generator.integers(rows, size=(resamples, rows))
    drawn += rows * np.arange(resamples)[:, None]
    return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(np.float64)


def resample_batches(rows: int) -> Iterator[int]:
    """Yield how many resamples to draw at a time, so that memory does not grow with the rows."""
    total = RESAMPLES if rows <= 20_000 else FEWEST_RESAMPLES
    step = max(1, CELLS_AT_ONCE // rows)
    for start in range(0, total, step):
        yield min(step, total - start)


def bootstrap(statistics: Mapping[Key, Statistic], seed: int) -> dict[Key, Array]:
    """Return each statistic's values over the same resamples of the rows."""
    columns = np.concatenate([s.columns for s in statistics.values()], axis=1, dtype=np.float64)
    rows, generator = len(columns), np.random.default_rng(seed)
    means = np.concatenate(
        [resample_counts(rows, size, generator) @ columns / rows for size in resample_batches(rows)]
    )
    ends = np.cumsum([each.columns.shape[1] for each in statistics.values()])
    parts = zip(statistics.items(), np.split(means, ends[:-1], axis=1), strict=True)
    return {key: statistic.reduce(part) for (key, statistic), part in parts}
