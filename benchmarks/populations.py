"""Simulated rows that are not independent, and new rows on which to learn the truth."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import pandas as pd
from numpy.random import Generator


class Population(Protocol):
    @property
    def classes(self) -> int: ...  # 0 for a number

    @property
    def options(self) -> dict[str, Any]: ...

    def sample(self, generator: Generator) -> pd.DataFrame: ...

    def new_rows(self, generator: Generator, count: int) -> pd.DataFrame: ...


@dataclass(frozen=True, kw_only=True)
class Patients:
    """Each has several rows and one outcome, which the features explain only in part."""

    classes: int
    count: int = 100
    rows_each: int = 6
    width: int = 20
    jitter: float = 0.05  # between one patient's rows, in deviations between patients
    has_id: bool = False
    embedded: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    def sample(self, generator: Generator) -> pd.DataFrame:
        patient = generator.permutation(self.count * self.rows_each) % self.count
        centres = generator.normal(size=(self.count, self.width))
        outcome = centres[:, :4].sum(axis=1) / 2 + generator.normal(size=self.count)
        if self.classes:
            outcome = np.where(outcome > 0, "ill", "well")
        x = centres[patient] + self.jitter * generator.normal(size=(len(patient), self.width))
        rows = _frame(x, self.embedded).assign(label=outcome[patient])
        return rows.assign(patient_id=patient) if self.has_id else rows

    def new_rows(self, generator: Generator, count: int) -> pd.DataFrame:
        return replace(self, count=count, rows_each=1).sample(generator)


@dataclass(frozen=True)
class Drifting:
    """Daily rows whose slope turns with time. New rows are those of the latest fifth's dates."""

    classes: int = 0
    days: int = 600
    options: dict[str, Any] = field(default_factory=lambda: {"time_column": "date"})

    def sample(self, generator: Generator) -> pd.DataFrame:
        return self._on(generator, np.arange(self.days))

    def new_rows(self, generator: Generator, count: int) -> pd.DataFrame:
        return self._on(generator, generator.integers(self.days * 4 // 5, self.days, count))

    def _on(self, generator: Generator, days: np.ndarray) -> pd.DataFrame:
        x, turn = generator.normal(size=(len(days), 4)), 1.5 * days / self.days
        label = np.cos(turn) * x[:, 0] + np.sin(turn) * x[:, 1] + generator.normal(0, 0.3, len(x))
        dates = pd.Timestamp("2022-01-01") + pd.to_timedelta(days, "D")
        return _frame(x, False).assign(date=dates.strftime("%d/%m/%Y"), label=label)


@dataclass(frozen=True)
class RareClasses:
    """Independent embeddings of classes with Zipf's frequencies, so that many have one row."""

    classes: int = 300
    rows: int = 1000
    options: dict[str, Any] = field(default_factory=dict)

    def sample(self, generator: Generator) -> pd.DataFrame:
        return self.new_rows(generator, self.rows)

    def new_rows(self, generator: Generator, count: int) -> pd.DataFrame:
        centres = np.random.default_rng(0).normal(size=(self.classes, 32))
        shares = 1 / np.arange(1, self.classes + 1)
        labels = generator.choice(self.classes, count, p=shares / shares.sum())
        x = centres[labels] + 0.9 * generator.normal(size=(count, 32))
        return _frame(x, True).assign(label=[f"class {each}" for each in labels])


def _frame(x: np.ndarray, embedded: bool) -> pd.DataFrame:
    if embedded:
        return pd.DataFrame({"embedding": list(x.astype(np.float32))})
    return pd.DataFrame(x.round(4)).add_prefix("x")


_RELATED = {
    "repeated": Patients(classes=2, count=200, rows_each=3, width=64, jitter=0, embedded=True),
    "grouped": Patients(classes=2, jitter=0.6, has_id=True),  # too loose to be found by distance
    "near-copied": Patients(classes=2),
}
POPULATIONS: dict[str, Population] = {
    **{f"{name}-classes": each for name, each in _RELATED.items()},
    **{f"{name}-numbers": replace(each, classes=0) for name, each in _RELATED.items()},
    "drifting": Drifting(),
    "rare-classes": RareClasses(),
}
