"""Weekly updates, against no update and MAPIE's adaptive conformal inference.

UQTOOL_DATA=DATA OMP_NUM_THREADS=1 python -m benchmarks.updates [CASE ...]
"""

import copy
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from mapie.regression import TimeSeriesRegressor
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import log_loss

from benchmarks.cases import run_cases
from uqtool.estimators import UncertaintyClassifier, UncertaintyRegressor

ROOT = Path(os.environ.get("UQTOOL_DATA", ".")).resolve()
COVERAGE, WEEK = 0.9, 168
STEPS = (0.001, 0.005, 0.02)  # of the peer's level, for each row

Batch = tuple[pd.DataFrame, np.ndarray]


def batches_of(rows: pd.DataFrame, target: str, size: int = WEEK) -> list[Batch]:
    parts = (rows[start : start + size] for start in range(0, len(rows) - size + 1, size))
    return [(each.drop(columns=target), each[target].to_numpy()) for each in parts]


def served(model, batches: Sequence[Batch], *, updates: bool) -> Iterator[dict[str, float]]:
    model = copy.deepcopy(model)
    for x, y in batches:
        if isinstance(model, UncertaintyRegressor):
            low, high = model.predict_interval(x).T
            yield intervals(low, high, y) | {"squared error": np.mean((model.predict(x) - y) ** 2)}
        else:
            nll = log_loss(y, model.predict_proba(x), labels=model.classes_)
            yield sets(model.predict_set(x), model.classes_.searchsorted(y)) | {"NLL": nll}
        if updates:
            model.partial_fit(x, y)


def intervals(low: np.ndarray, high: np.ndarray, y: np.ndarray) -> dict[str, float]:
    return {"coverage": np.mean((low <= y) & (y <= high)), "size": np.mean(high - low)}


def sets(inside: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    held = inside[np.arange(len(labels)), labels]
    return {"coverage": held.mean(), "size": inside.sum(axis=1).mean()}


class Means(RegressorMixin, BaseEstimator):
    """MAPIE gets the same model's means, as its only column."""

    def fit(self, x, y):
        self.is_fitted_ = True
        return self

    def predict(self, x):
        return np.asarray(x)[:, 0]


def mapie_intervals(model, first: Batch, batches: Sequence[Batch], step: float) -> Iterator[dict]:
    """As in its manual: the level adapts row by row, and the residuals are a moving window."""
    peer = TimeSeriesRegressor(Means().fit(None, None), method="aci", cv="prefit")
    peer.fit(model.predict(first[0])[:, None], first[1])
    for x, y in batches:
        means, asked = model.predict(x)[:, None], {"confidence_level": COVERAGE}
        low, high = peer.predict(means, allow_infinite_bounds=True, **asked)[1][:, :, 0].T
        widest = np.abs(peer.conformity_scores_).max()  # in place of an infinite interval
        yield intervals(
            low.clip(min=means[:, 0] - widest).clip(min=0), high.clip(max=means[:, 0] + widest), y
        )
        peer.adapt_conformal_inference(means, y, gamma=step, **asked)
        peer.update(means, y)


def adaptive_sets(model, first: Batch, batches: Sequence[Batch], step: float) -> Iterator[dict]:
    """The same rule for classes, which MAPIE lacks, on the same model's probabilities."""

    def scores_of(x: pd.DataFrame, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 1 - model.predict_proba(x), model.classes_.searchsorted(y)

    scores, labels = scores_of(*first)
    window, level = scores[np.arange(len(labels)), labels], COVERAGE
    for scores, labels in (scores_of(*each) for each in batches):
        yield sets(scores <= np.quantile(window, level), labels)
        for score in (own := scores[np.arange(len(labels)), labels]):
            level = np.clip(level + step * (COVERAGE - (score <= np.quantile(window, level))), 0, 1)
        window = np.concatenate([window, own])[-len(window) :]


def compare(name: str, model, first: Batch | None, batches: Sequence[Batch]) -> None:
    runs = {"fixed": served(model, batches, updates=False)}
    runs["updated"] = served(model, batches, updates=True)
    peer = mapie_intervals if isinstance(model, UncertaintyRegressor) else adaptive_sets
    runs |= {f"ACI, step {x}": peer(model, first, batches, x) for x in STEPS if first}
    table = pd.DataFrame({key: pd.DataFrame(run).mean() for key, run in runs.items()}).T
    if "squared error" in table:
        table["RMSE"] = table.pop("squared error") ** 0.5
    print(f"{name}, {len(batches)} updates\n{table.round(4)}\n", flush=True)


def bike() -> None:
    """Fitted on the first four fifths of 2011. The rest gives the peer its first residuals."""
    rows = pd.read_csv(ROOT / "tables/bike.csv").drop(columns="instant")
    old, new = rows[rows.yr == 0], rows[rows.yr == 1]
    fitting, rest = old[: len(old) * 4 // 5], old[len(old) * 4 // 5 :]
    model = UncertaintyRegressor().fit(fitting.drop(columns="cnt"), fitting.cnt)
    compare("bike", model, batches_of(rest, "cnt", len(rest))[0], batches_of(new, "cnt"))


def drifting_classes(weeks: int = 40) -> None:
    """Six classes, whose shares wander, and whose centres move away from where they were fitted."""
    generator = np.random.default_rng(0)
    centres, heading = generator.normal(size=(2, 6, 8))

    def draw(rows: int, week: int, log_shares: np.ndarray) -> Batch:
        y = generator.choice(6, rows, p=np.exp(log_shares) / np.exp(log_shares).sum())
        x = 0.7 * (centres + 1.5 * heading * week / weeks)[y] + generator.normal(size=(rows, 8))
        return pd.DataFrame(x).add_prefix("x"), y

    shares = generator.normal(0, 0.2, (weeks, 6)).cumsum(axis=0)
    model, first = (
        UncertaintyClassifier().fit(*draw(3000, 0, np.zeros(6))),
        draw(700, 0, np.zeros(6)),
    )
    compare("classes", model, first, [draw(WEEK, at + 1, x) for at, x in enumerate(shares)])


def no_drift() -> None:
    for name in ("census", "credit", "diamonds"):
        train, test = (
            pd.read_parquet(ROOT / f"tables/{name}/{x}.parquet") for x in ("train", "test")
        )
        model = (UncertaintyRegressor if name == "diamonds" else UncertaintyClassifier)()
        model.fit(train.drop(columns="target"), train.target)
        compare(name, model, None, batches_of(test, "target"))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="mapie")  # it repeats a notice at every update
    run_cases({"bike": bike, "classes": drifting_classes, "no-drift": no_drift}, __doc__)
