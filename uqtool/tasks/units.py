"""Tasks in which a model proposes units, such as words or boxes, and a binary head judges each.

A unit's features are its statistics, of which the first is the model's own log-odds; then whatever
says what it is; then its states.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.features import Features, FeatureSource
from uqtool.backbones.spec import OwnHead
from uqtool.backbones.units import ModelReader
from uqtool.data.guessing import first_named
from uqtool.data.table import Table
from uqtool.decisions.correction import Correction, Units
from uqtool.decisions.held_out import Claims
from uqtool.decisions.policy import Rules
from uqtool.errors import InputError
from uqtool.heads.base import Frozen, Linear
from uqtool.heads.binary.fit import BinaryFit, View, best_of, calibrated, fit_baseline, fit_layer
from uqtool.heads.binary.head import BinaryHead, BinaryPrediction, fit_logistic
from uqtool.heads.core.folds import held_out_rows, make_folds
from uqtool.heads.predictions import as_array
from uqtool.metrics import ranking
from uqtool.metrics.calibration import BINS, COUNT, HITS
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.units import unit_scores, unit_statistics
from uqtool.tasks.base import Batch, Task
from uqtool.tasks.columns import ColumnRoles
from uqtool.tasks.fits import FitInputs, TaskFit
from uqtool.tasks.results import Gallery, Scored, mistakes, objects

FEWEST_OF_A_GRADE = 5


class UnitHead(Frozen):
    kind: ClassVar[str] = "units"

    judge: BinaryHead
    plain: BinaryHead | None  # for the units that lack what the judge reads
    rows: Linear | None  # from a row's mean doubt to the log-odds of its share of errors
    row_errors: Tensor | None  # (held-out rows, 3): that prediction, the share, and the group

    @classmethod
    def of(cls, judge: BinaryHead, **parts: Any) -> "UnitHead":
        return cls(**dict.fromkeys(("plain", "rows", "row_errors")) | parts, judge=judge)


@dataclass(frozen=True)
class Judged:
    """The units of some rows, end to end."""

    head: UnitHead
    features: Features  # whose units are cut down to what says what each is
    chance: BinaryPrediction
    inputs: Any  # None if only tensors were given

    @property
    def rows(self) -> int:
        return len(self.features.last)

    @cached_property
    def row(self) -> Array:
        return as_array(self.features.unit_rows)

    @cached_property
    def details(self) -> Array:  # (units, 1 + some): the model's own log-odds first
        return as_array(self.features.units).astype(np.float64)

    @cached_property
    def logits(self) -> Array:
        return as_array(self.chance.logits)[:, 0]

    @cached_property
    def confidence(self) -> Array:
        return as_array(self.chance.logits.sigmoid())[:, 0]

    @cached_property
    def spans(self) -> list[slice]:
        ends = self.features.counts.cumsum().tolist()
        return list(map(slice, [0, *ends], ends))

    def kept(self, rules: Rules, labels: Array | None = None) -> Array | None:
        """Mark the units inside the sets. A quantile may go by row, or by a unit's label."""
        if rules.quantile is None:
            return None
        quantile = as_array(rules.quantile)
        if quantile.ndim == 2:
            quantile = quantile[self.row, 0]
        elif len(quantile) > 1:
            quantile = quantile[labels]
        return np.logaddexp(0, -self.logits) <= quantile

    def withheld(self, rules: Rules) -> Array | None:
        if rules.abstain_below is None:
            return None
        return as_array(rules.abstains(self.chance.logits[:, 0].sigmoid(), self.features.unit_rows))


class UnitTask(Task):
    head_type = UnitHead
    reader_type: ClassVar[type[ModelReader]]
    statistics_width: ClassVar[int]
    details_width: ClassVar[int] = 0
    unit_name: ClassVar[str]  # in the plural

    def graded(self, prediction: Judged, targets: Array) -> Array:
        """Say of each unit whether it is right."""
        raise NotImplementedError

    def is_scored(self, prediction: Judged, targets: Array | None) -> Array:
        """Mark the units that count, in the fit and in every figure."""
        return np.ones(len(prediction.row), dtype=bool)

    def selected(self, features: Features) -> Features:
        """Return the features without any units that this task has no use for."""
        return features

    def lacks_context(self, features: Features) -> Tensor | None:
        """Mark the units that only Platt scaling should judge."""
        return None

    def completed(self, prediction: Judged, targets: Array, groups: Array) -> UnitHead:
        """Return the head with whatever else it learns from its held-out rows."""
        return prediction.head

    @classmethod
    def describe(
        cls, roles: ColumnRoles, fitting: list[Table], test: Table, own: OwnHead | None
    ) -> tuple[Self, Linear]:
        raw = Linear(weight=torch.eye(cls.statistics_width)[:1], bias=torch.zeros(1))
        return cls(roles.task, [], roles.targets), raw

    @classmethod
    def reader(cls, source: FeatureSource, settings: Any) -> FeatureSource:
        return cls.reader_type(source, settings)

    def label_columns(self, table: Table, given: Sequence[str], inputs: Sequence[str]) -> list[str]:
        stored = self.schema.columns
        usual = first_named(table, [*stored, *self.label_names]) or stored[0]
        return [table.require(given[0] if given else usual, "--label-column")]

    def plain_head(self, own: Linear, features: Callable[[], Features]) -> UnitHead:
        return UnitHead.of(BinaryHead.of(centre=own))

    def predict(self, head: UnitHead, batch: Batch) -> Judged:
        features = self.selected(batch.features)
        statistics, details, states = self._parts(features)
        chance = head.judge(states, {"statistics": statistics})
        if head.plain is not None:
            plain = head.plain(states, {"statistics": statistics}).logits
            chance = replace(chance, logits=plain.where(self._lacking(features), chance.logits))
        details = torch.cat([statistics[:, :1], details], dim=1)
        return Judged(head, replace(features, units=details), chance, batch.inputs)

    def fit(self, given: FitInputs) -> TaskFit:
        assert given.data.own_head is not None
        device = str(given.data.features.device)
        raw = UnitHead.of(BinaryHead.of(centre=given.data.own_head))
        every = self.predict(raw, Batch(given.features.to(device), inputs=given.inputs))
        correct, is_scored = self.graded(every, given.targets), self.is_scored(every, given.targets)
        if min(right := int(correct[is_scored].sum()), is_scored.sum() - right) < FEWEST_OF_A_GRADE:
            raise InputError(
                f"{right} of the model's {is_scored.sum()} {self.unit_name} are right, so there is "
                "nothing to tell apart. Check --label-column, or give more rows."
            )
        features = self.selected(given.features).to(device)
        counted = features.with_units(torch.from_numpy(is_scored).to(device))
        data, rows = given.by_unit(correct[is_scored, None].astype(float), counted)
        statistics, _, states = self._parts(counted)
        data = replace(data, features=states, layers={"statistics": statistics})

        def centre(units: Tensor) -> Linear:
            return fit_logistic(statistics[units], data.targets[units, 0])

        fits = [fit_baseline(data), calibrated(data, centre)]
        fits.append(fit_layer(data, View.last_layer(data, unit_length=True), centre))
        groups = data.groups()[held_out_rows(make_folds(data))]
        baseline, *candidates = (_by_group(each, groups) for each in fits)
        best, scaled = best_of(baseline, candidates), baseline.head()
        has_plain = self.lacks_context(features) is not None
        head = UnitHead.of(best.head(), plain=scaled if has_plain else None)

        # The units that do not count have no held-out prediction, and need none.
        at = as_array(rows)
        batch = Batch(given.features.take(at).to(device), inputs=given.inputs.take(at))
        held_out = self.predict(head, batch)
        places = torch.from_numpy(is_scored[features.places(at)]).to(device)
        logits = baseline.logits.where(self._lacking(counted.take(at)), best.logits)
        held_out.chance.logits[places] = logits
        head = self.completed(held_out, given.targets[at], as_array(given.data.groups())[at])
        return TaskFit(
            head=head,
            held_out_rows=rows,
            held_out=replace(held_out, head=head),
            details=best.details,
            baselines={"original": raw, "temperature": UnitHead.of(scaled)},
        )

    def claims(self, prediction: Judged, targets: Array | None) -> Claims | None:
        if "claims" not in self.traits:
            return None
        kept = self.is_scored(prediction, targets)
        correct = None if targets is None else self.graded(prediction, targets)[kept]
        return Claims(prediction.row[kept], prediction.confidence[kept], correct)

    def units(self, prediction: Judged, targets: Array) -> Units:
        correct = prediction.chance.logits.new_tensor(self.graded(prediction, targets))
        kept = torch.from_numpy(self.is_scored(prediction, targets)).to(correct.device)
        return Units(prediction.chance, correct[:, None]).take(kept)

    def corrected(self, prediction: Judged, correction: Correction) -> Judged:
        return replace(prediction, chance=correction(prediction.chance))

    def disputed(
        self, prediction: Judged, targets: Array, **columns: Sequence[Any]
    ) -> dict[str, Any]:
        """Return `suspects`, with these columns, which have an entry for each unit."""
        correct = self.graded(prediction, targets)
        chances = np.where(correct, prediction.confidence, 1 - prediction.confidence)
        at = np.flatnonzero((chances < 0.5) & self.is_scored(prediction, targets))
        named = {name: objects(each)[at] for name, each in columns.items()}
        graded = np.where(correct[at], "right", "wrong")
        return {"row": prediction.row[at], **named, "label": graded, "chance": chances[at]}

    def row_scores(self, prediction: Judged, targets: Array | None, rules: Rules) -> Frame:
        if targets is None:
            return {}
        kept, correct = self.is_scored(prediction, targets), self.graded(prediction, targets)
        return unit_scores(
            prediction.logits[kept], correct[kept], prediction.row[kept], prediction.rows
        )

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        bins = frame["unit_bins"].reshape(-1, BINS, 5).sum(axis=1)
        right = {"accuracy": ranking.ratio(bins[:, HITS], bins[:, COUNT])}
        return unit_statistics(frame) | (right if "claims" in self.traits else {})

    def curves(self, scored: Scored) -> dict[str, Any]:
        return scored.binned_curves("unit_bins", with_risk="claims" in self.traits)

    def gallery(self, scored: Scored) -> Gallery:
        surest = scored.frames["fitted"]["surest_mistake"]
        return mistakes(surest, surest > 0.5)

    def _parts(self, features: Features) -> Sequence[Tensor]:
        """Return the units' statistics, details and states."""
        assert features.units is not None
        ends = [self.statistics_width, self.statistics_width + self.details_width]
        return features.units.tensor_split(ends, dim=1)

    def _lacking(self, features: Features) -> Tensor:  # (units, 1)
        assert features.unit_rows is not None
        lacking = self.lacks_context(features)
        return (features.unit_rows < 0 if lacking is None else lacking)[:, None]


def _by_group(fit: BinaryFit, groups: Tensor) -> BinaryFit:
    """A row's units err together, so a gain is judged by whole groups. The mean loss stays."""
    distinct, group = groups.unique(return_inverse=True)
    sums = fit.losses.new_zeros(len(distinct)).index_add(0, group, fit.losses)
    return replace(fit, losses=sums * len(distinct) / len(group))


def recall_scores(is_kept: Array, is_found: Array, row: Array, truths: Array) -> Frame:
    """`is_found` marks the units that hold a truth, and `truths` counts each row's."""
    found = np.bincount(row, is_kept & is_found, len(truths))
    return {
        "kept": np.bincount(row, is_kept, len(truths)).astype(float),
        "found": found.astype(float),
        "truths": truths,
    }


def mean_recall(found: Array, truths: Array) -> Statistic:
    """Return the mean share of a row's truths that is found, over the rows that have any."""
    return ranking.ratio(found / truths.clip(min=1), truths > 0)


def recall_statistics(frame: Frame) -> dict[str, Statistic]:
    if "kept" not in frame:
        return {}
    return {
        "recall": mean_recall(frame["found"], frame["truths"]),
        "precision": ranking.ratio(frame["found"], frame["kept"]),
        "set_size": Statistic.mean(frame["kept"]),
    }
