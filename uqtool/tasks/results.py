"""What a task gives to a report and to `predict`: scores, examples, wording and columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from torch import Tensor

from uqtool.heads.predictions import as_array
from uqtool.metrics import classification
from uqtool.metrics.calibration import BINS, reliability
from uqtool.metrics.catalogue import METRICS, Metric
from uqtool.metrics.estimates import Array, Frame, Groups, Statistics
from uqtool.metrics.summary import Summary, summarise

Facts = list[tuple[str, str]]
Report = Mapping[str, Any]


class Slices(NamedTuple):
    """A table in the page, of the figures under one key of the report."""

    title: str
    heading: str
    metrics: Sequence[str]


class Wording(NamedTuple):
    """How a report speaks of a task."""

    metrics: Mapping[str, Metric] = METRICS
    claims: str = "rows"  # what may abstain
    covered: str = "rows"  # what `coverage` counts
    original: str | None = None  # unless it is the model's own head, or a probe
    scaling: str = "temperature scaling"
    ece: str = "ece"  # the metrics that stand for calibration and for the sets' guarantee
    coverage: str = "coverage"
    performance: Sequence[str] = ("accuracy", "rmse")  # a clear change in these is named
    slices: Mapping[str, Slices] = {}


def reworded(**changes: Mapping[str, Any]) -> dict[str, Metric]:
    """Return every metric, with these fields changed. An unknown name is a new metric."""
    return METRICS | {
        name: METRICS.get(name, Metric(name))._replace(**fields) for name, fields in changes.items()
    }


@dataclass(frozen=True)
class Scored:
    frames: dict[str, Frame]  # by model, `fitted` first
    totals: dict[str, Frame] = field(default_factory=dict)  # by model, summed over the rows
    # By model, each row's prediction in words.
    outputs: dict[str, list[str]] = field(default_factory=dict)
    groups: Groups = None
    # The rest is of the fitted model alone.
    outlier_scores: Frame = field(default_factory=dict)
    flagged: Array | None = None  # by the outlier threshold
    claims: Frame = field(default_factory=dict)  # each row's `count` and summed `confidence`
    # By target error, each row's claims that are right, wrong and withheld.
    answered: dict[float, Array] = field(default_factory=dict)

    def with_totals(self) -> dict[str, Frame]:
        return {model: frame | self.totals.get(model, {}) for model, frame in self.frames.items()}

    def by_model(self, of_frame: Callable[[Frame], Any]) -> dict[str, Any]:
        return {model: of_frame(frame) for model, frame in self.frames.items()}

    def summarised(
        self, columns: Sequence[str], part: Any, statistics: Statistics, seed: int
    ) -> Summary:
        """Return the figures of one target, label or type: that `part` of each row's `columns`."""
        frames = self.by_model(lambda frame: {name: frame[name][:, part] for name in columns})
        return summarise(frames, statistics, seed, self.groups)

    def confidence_curves(self) -> dict[str, Any]:
        """Return the curves of one claim a row, from its `confidence` and `correct`."""
        return {
            "reliability": self.by_model(
                lambda x: classification.reliability_curve(x, self.groups)
            ),
            "risk_coverage": self.by_model(classification.risk_curve),
        }

    def binned_curves(self, key: str, *, with_risk: bool) -> dict[str, Any]:
        """Return the curves of many units a row, from the sums by bin under that key."""
        sums = self.by_model(lambda frame: frame[key].sum(axis=0).reshape(BINS, -1))
        curves: dict[str, Callable[[Array], Any]] = {"reliability": reliability}
        if with_risk:
            curves["risk_coverage"] = classification.binned_risk_curve
        return {name: {m: curve(x) for m, x in sums.items()} for name, curve in curves.items()}

    @classmethod
    def join(cls, parts: Sequence["Scored"], positions: Sequence[Array]) -> "Scored":
        """Join the scores of several heads, each on its own rows, in order of position."""
        if len(parts) == 1:
            return parts[0]
        order, first = np.concatenate(positions).argsort(), parts[0]

        def joined(frames: Sequence[dict[Any, Any]]) -> dict[Any, Array]:
            shared = [key for key in frames[0] if all(key in each for each in frames)]
            return {key: np.concatenate([each[key] for each in frames])[order] for key in shared}

        return cls(
            frames={model: joined([p.frames[model] for p in parts]) for model in first.frames},
            totals={
                model: {key: np.sum([p.totals[model][key] for p in parts], axis=0) for key in sums}
                for model, sums in first.totals.items()
            },
            outputs={
                m: list(np.array([x for p in parts for x in p.outputs[m]], object)[order])
                for m in first.outputs
            },
            outlier_scores=joined([p.outlier_scores for p in parts]),
            flagged=None if first.flagged is None else joined([{0: p.flagged} for p in parts])[0],
            claims=joined([p.claims for p in parts]),
            answered=joined([p.answered for p in parts]),
        )


class Gallery(NamedTuple):
    title: str
    reading: str
    order: Array  # the rows to show, of which the page takes the first few
    is_essential: bool = False  # for the user to read, so the terminal shows it too


def mistakes(confidence: Array, is_mistake: Array) -> Gallery:
    order = np.argsort(-confidence, kind="stable")
    reading = "Check these labels first: a confident mistake is often a wrong label."
    return Gallery("The most confident mistakes", reading, order[is_mistake[order]])


def fitted_values(report: Report) -> dict[str, Any]:
    """Return the fitted model's figures without their intervals. An undefined one is None."""
    return {metric: each.get("value") for metric, each in report["models"]["fitted"].items()}


def lists(values: Any, counts: Array) -> pa.Array:
    """Return consecutive values as one list for each count."""
    return pa.ListArray.from_arrays(np.append(0, counts.cumsum()).astype(np.int32), values)


def named_sets(labels: Sequence[str], inside: Array, chances: Array) -> pa.Array:
    """Return the labels inside each row's set, the likeliest first. Arrays are (rows, labels)."""
    row, label = inside.nonzero()
    order = np.lexsort((-chances[row, label], row))
    return lists(pa.array(labels, pa.string()).take(label[order]), inside.sum(axis=1))


def objects(values: Sequence[Any]) -> Array:
    """Return an array with one entry a value, even if the values are sequences of one length."""
    return np.fromiter(values, dtype=object, count=len(values))


def texts_from_bytes(rows: Tensor) -> list[str]:  # (rows, bytes), padded with zeros
    return [each.tobytes().rstrip(b"\0").decode(errors="replace") for each in as_array(rows)]
