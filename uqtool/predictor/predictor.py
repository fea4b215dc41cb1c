"""The one model that every command runs: predictions for inputs, and row scores for a report."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from uqtool.backbones.depths import MOST_NUMBERS
from uqtool.backbones.extractor import Condenser, Extractor
from uqtool.backbones.features import Features, FeatureSource
from uqtool.backbones.generator import Generation
from uqtool.data.copies import find_groups
from uqtool.data.inputs import Inputs, Items
from uqtool.data.rows import Rows
from uqtool.data.schema import InputSchema
from uqtool.data.table import Table
from uqtool.decisions.correction import Correction, Filters
from uqtool.decisions.held_out import HeldOut
from uqtool.decisions.ood import HEAD_SCORES, Detector, Scores, check_score, head_scores
from uqtool.decisions.policy import Decisions, Policy, Rules
from uqtool.decisions.reference import (
    Reference,
    estimate_mix,
    only_the_mix_changed,
    pseudo_rows_for,
    required,
)
from uqtool.decisions.window import Widening
from uqtool.errors import InputError, UnreadableRowsError
from uqtool.heads.base import Frozen, Head
from uqtool.heads.depth.head import DepthHead
from uqtool.heads.predictions import (
    ClassPrediction,
    Prediction,
    as_array,
    as_frame,
    concatenate,
    optional_array,
)
from uqtool.messages import note, progress, recording, warn
from uqtool.metrics.estimates import Array, Groups, some
from uqtool.sampling import Positions, sample
from uqtool.storage.checkpoint import tensors_digest
from uqtool.tasks.base import NEEDS, Batch, Task
from uqtool.tasks.results import Scored

STORED_MODELS = ("fitted", "original", "temperature", "boosted")  # in a report's order
STORED_PARTS: dict[str, type[Frozen]] = {
    "detector": Detector,
    "held_out": HeldOut,
    "reference": Reference,
    "correction": Correction,
    "filters": Filters,
    "widening": Widening,
}
ROWS_AT_ONCE = 2048  # through a head
ROWS_READ_AT_ONCE = 4096  # through a backbone, by `predict`
LATENT_ROWS = 800
MIX_NUMBERS = 2**23  # rows × classes, from which to estimate a batch's mix


@dataclass(frozen=True)
class Member:
    """One of the models that a report compares."""

    source: FeatureSource
    head: Any  # None for generated text

    def features(self, inputs: Inputs, name: str, cached: bool = True, total: int = 0) -> Features:
        """`total` counts the rows of which these are a part."""
        source, head = self.source, self.head
        numbers = max(total, len(inputs)) * sum(tap.width for tap in source.taps)
        if numbers <= MOST_NUMBERS or not (
            isinstance(source, Extractor) and isinstance(head, DepthHead)
        ):
            return source.features(inputs, name, cached=cached)
        assert isinstance(inputs, Items)
        device = head.layout.widths.device
        condenser = Condenser(
            tensors_digest(head.state_dict()),
            lambda last, depths: head.condense(last.to(device), depths.to(device)).cpu(),
        )
        return source.features(inputs, name, cached=cached, condenser=condenser)


class Run(NamedTuple):
    """What one member makes of a batch."""

    prediction: Any
    scores: Scores  # by which a row may be an outlier
    batch: Batch


@dataclass(frozen=True, kw_only=True)
class Predictor:
    task: Task
    members: dict[str, Member]  # `fitted` first
    decisions: Decisions
    schema: InputSchema | None = None  # a generator needs none
    detector: Detector | None = None  # a plain model and a generator have none of these three
    held_out: HeldOut | None = None
    reference: Reference | None = None
    correction: Correction | None = None  # these three come with updates
    filters: Filters | None = None
    widening: Widening | None = None
    shift: Tensor | None = None  # (classes,): the log of a batch's class mix over the assumed one

    def __post_init__(self) -> None:
        if "head" in self.task.traits:
            known = self.detector.available if self.detector else HEAD_SCORES
            check_score(self.decisions.ood_score, known)
        _ = self.policy.rules  # refuses what the held-out rows cannot guarantee

    @cached_property
    def policy(self) -> Policy:
        task, parts = self.task, (self.held_out, self.reference, self.shift, self.widening)
        return Policy(self.decisions, task.labels, task.classifies, *parts)

    @property
    def device(self) -> str:
        head = self.members["fitted"].head
        return "cpu" if head is None else str(next(head.buffers()).device)

    @cached_property
    def ood_threshold(self) -> float | None:
        return self.detector.threshold(self.decisions.ood_score) if self.detector else None

    def thresholds(self, fit_rows: int | None) -> dict[str, Any]:
        """Return the settings and the thresholds of its decisions, if it makes any."""
        if "head" not in self.task.traits:
            return {}
        return self.policy.described(fit_rows) | {"ood_threshold": self.ood_threshold}

    def stored_parts(self) -> dict[str, Any]:
        parts = {name: each.head for name, each in self.members.items() if name in STORED_MODELS}
        parts |= {name: getattr(self, name) for name in STORED_PARTS}
        return {name: part for name, part in parts.items() if part is not None}

    def modules(self) -> list[nn.Module]:
        """Return everything that must move when the model moves to another device."""
        network = self.members["fitted"].source.network
        return [*self.stored_parts().values(), *([] if network is None else [network])]

    def forward(self, first: Tensor | None, batch: Mapping[str, Tensor]) -> Any:
        """Run on the network's own tensors, of which the first may come without its name."""
        fitted = self.members["fitted"]
        found = fitted.source.forward(first, batch)
        if fitted.head is None:
            return found
        only, *others = self.task.outputs(self.predicted(found)).values()
        return (only, *others) if others else only

    def predicted(self, features: Features) -> Any:
        """Return the fitted head's prediction alone, with no outlier score."""
        batch = self._bounded(features.to(self.device))
        return self._corrected(self.task.predict(self.members["fitted"].head, batch))

    def run(
        self,
        features: Features,
        inputs: Inputs | None = None,
        targets: Array | None = None,
        *,
        name: str = "fitted",
        only: str | None = None,  # the one outlier score that is wanted
    ) -> Run:
        """The baselines get the same bounds, so that they stay finite and comparable."""
        batch = self._bounded(features)._replace(inputs=inputs, targets=targets)
        prediction = self.task.predict(self.members[name].head, batch)
        if name != "fitted":
            return Run(prediction, head_scores(prediction), batch)
        last, logits = batch.features.last, None
        if isinstance(prediction, ClassPrediction) and not (self.detector and self.detector.probe):
            # The plain linear layer on these features, which NVIB's `original` does not read.
            fitted, original = self.members["fitted"], self.members["original"]
            plain = original if original.source is fitted.source else fitted
            logits = plain.head.get_submodule("layer")(last)
        scores = head_scores(prediction, logits)
        if self.detector is not None and batch.flagged is not None:
            scores = self.detector(scores, last, batch.features.layers, only)
            scores = self.detector.beyond(scores, batch.flagged)
        prediction = self._corrected(prediction)
        if self.shift is not None:
            prediction = prediction.shifted(self.shift)
        return Run(prediction, scores, batch)

    def rules_for(self, scores: Mapping[str, Any], segments: Tensor | None) -> Rules:
        """Return the rules for rows with these outlier scores and values of --coverage-by."""
        if self.ood_threshold is None:
            return self.policy.rules
        flagged = ~(scores[self.decisions.ood_score] <= self.ood_threshold)  # NaN too
        return self.policy.rules.for_rows(flagged, segments)

    def batches(
        self,
        inputs: Inputs,
        name: str,
        cached: bool = True,
        tables: Sequence[Table] | None = None,
    ) -> Iterator[tuple[Run, Rules]]:
        """Run the fitted model, a batch at a time. With the rows' `tables`, only to decide."""
        only = None if tables is None else self.decisions.ood_score
        segments = None if tables is None else self.policy.segments_of(tables)
        for rows, features in self._streamed(inputs, name, cached):
            run = self.run(features, inputs.take(rows), only=only)
            yield run, self.rules_for(run.scores, None if segments is None else segments[rows])

    def predictions(
        self, inputs: Inputs, name: str, cached: bool = True, tables: Sequence[Table] = ()
    ) -> Iterator[dict[str, Any]]:
        """Yield the columns that `predict` writes, a batch of rows at a time."""
        for run, rules in self.batches(inputs, name, cached, tables):
            if run.batch.out_of_range is not None and run.batch.out_of_range.any():
                note(
                    f"Some rows of {name} lie far outside the fitting rows, or lack most "
                    "measurements. They are flagged as outliers, and get no confident prediction."
                )
            yield self.columns(run, rules)

    def columns(self, run: Run, rules: Rules) -> dict[str, Any]:
        columns = self.task.columns(run.prediction, rules, as_frame(self.outliers(run, rules)))
        cut = run.batch.features.layers.get("cut")
        return columns if cut is None else columns | {"input_truncated": as_array(cut)}

    def outliers(self, run: Run, rules: Rules) -> dict[str, Tensor]:
        if rules.flagged is None:
            return {}
        return {"ood_score": run.scores[self.decisions.ood_score], "is_ood": rules.flagged}

    def survey(self, inputs: Inputs, name: str, cached: bool = True) -> tuple[Prediction, Scores]:
        """Return the predictions and outlier scores of the rows, or of many spread among them."""
        if len(inputs) > (most := MIX_NUMBERS // len(self.task.labels)):
            inputs = inputs.take(sample(np.zeros(len(inputs)), most, 0))
        runs = [(run.prediction, run.scores) for run, _ in self.batches(inputs, name, cached)]
        predictions, scores = zip(*runs, strict=True)
        joined = {key: torch.cat([part[key] for part in scores]) for key in scores[0]}
        return concatenate(predictions), joined

    def adapted(self, inputs: Inputs, name: str, cached: bool = True) -> "Predictor":
        """Return the model under these rows' class mix, or as it is where that is not safe."""
        if not self.task.classifies:
            raise InputError(f"--adapt {NEEDS['one class'][0]}. Leave it out.")
        reference = required(self.reference, "--adapt")
        prediction, scores = self.survey(inputs, name, cached)
        assert isinstance(prediction, ClassPrediction) and self.held_out and self.detector
        mix = estimate_mix(prediction.log_probs, reference.class_mix)
        cause = f"The rows of {name} differ from the fitting rows in more than their class mix"
        if only_the_mix_changed(reference, scores, mix):
            weight = pseudo_rows_for(prediction.log_probs, reference)
            mix = estimate_mix(prediction.log_probs, reference.class_mix, weight)
            shift = (mix / reference.class_mix).log()
            held_out = reference.under(shift, self.held_out.known, self.detector.thresholds)
            try:
                shifted = replace(self, shift=shift, held_out=held_out)
                shifted.policy.refuse_unmet(None)
                return shifted
            except InputError:
                cause = f"Too few held-out rows are like {name} to keep the checkpoint's promises"
        warn(f"{cause}, so --adapt left the probabilities as they were.")
        return self

    def score(self, rows: Rows) -> Scored:
        found: dict[FeatureSource, Features] = {}
        for each in self.members.values():
            if each.source not in found:
                own = self.task.scored_features(each.source, rows)
                found[each.source] = own or each.features(rows.inputs, rows.name)
        features = {name: found[each.source] for name, each in self.members.items()}
        return self.score_features(features, rows)

    def score_features(self, features: Mapping[str, Features], rows: Rows) -> Scored:
        column, segments = self.decisions.coverage_column, None
        # Outliers may lack the column, as no set of theirs is scored.
        if column and (rows.targets is not None or rows.tables[0].find(column)):
            segments = self.policy.segments_of(rows.tables)
        parts = _slices(len(rows), ROWS_AT_ONCE)
        scores = [self._scored(features, rows, part, segments) for part in parts]
        return Scored.join(scores, [np.arange(len(rows))[part] for part in parts])

    def groups(self, rows: Rows) -> Groups:
        """Return the rows' groups, joined wherever their inputs are copies or near-copies."""
        fitted, original = self.members["fitted"], self.members["original"]
        reader = fitted if fitted.source is original.source else original
        # Prompts and sentences look alike without being so.
        is_pooled = "row features" in self.task.traits
        features = [reader.features(rows.inputs, rows.name).last] if is_pooled else []
        classes = self.task.classifies and rows.targets is not None
        tabular = self.schema is not None and self.schema.is_tabular
        return find_groups([rows], features, tabular=tabular, classes=classes).groups

    def latent_space(self, rows: Rows) -> dict[str, Any] | None:
        """Return what the report can draw of these rows, if the head has a latent space."""
        fitted, shown = self.members["fitted"], sample(rows.strata(), LATENT_ROWS, 0)
        if not isinstance(fitted.head, Head) or rows.targets is None:
            return None
        if self.task.classifies:  # a class that the head does not know has no prior to draw
            shown = shown[rows.strata()[shown] < len(self.task.labels)]
        features = fitted.features(rows.inputs, rows.name).take(shown).to(self.device)
        space = fitted.head.latent_space(features.last, features.layers)
        return None if space is None else as_frame(vars(space)) | {"labels": rows.targets[shown]}

    def _corrected(self, prediction: Any) -> Any:
        if self.correction is None:
            return prediction
        return self.task.corrected(prediction, self.correction)

    def _bounded(self, features: Features) -> Batch:
        if self.detector is None:
            return Batch(features)
        last, bounds, gaps = features.last, self.detector.bounds, None
        measurements = self.schema.measurements if self.schema else 0
        if measurements:  # NaN is then a gap in a column that had none in the fit
            gaps = (last != last).double().sum(dim=1)
            last = last.where(last == last, self.detector.distances.last.centre.to(last.dtype))
        last, out_of_range = bounds(last)
        if gaps is not None:
            out_of_range = out_of_range | (2 * gaps > measurements)
        flagged = out_of_range if gaps is None else out_of_range | (gaps > 0)
        return Batch(replace(features, last=last), out_of_range, bounds.spread, flagged)

    def _scored(
        self, features: Mapping[str, Features], rows: Rows, part: slice, segments: Tensor | None
    ) -> Scored:
        task, inputs, targets = self.task, rows.inputs.take(part), some(rows.targets, part)
        scored = Scored({})
        for name in self.members:
            run = self.run(features[name].take(part).to(self.device), inputs, targets, name=name)
            rules, score = self.policy.baseline, run.scores.get("entropy")
            if name == "fitted":
                rules = self.rules_for(run.scores, None if segments is None else segments[part])
                score = run.scores.get(self.decisions.ood_score)
                scored = self._decided(run, rules, targets, len(inputs))
            frame = {} if score is None else {"ood_score": as_array(score)}
            scored.frames[name] = frame | task.row_scores(run.prediction, targets, rules)
            if targets is not None:
                scored.totals[name] = task.totals(run.prediction, targets)
            if (decoded := task.decoded(run.prediction)) is not None:
                scored.outputs[name] = decoded
        return scored

    def _decided(self, run: Run, rules: Rules, targets: Array | None, rows: int) -> Scored:
        scored = Scored(
            {}, outlier_scores=as_frame(run.scores), flagged=optional_array(rules.flagged)
        )
        if (claims := self.task.claims(run.prediction, targets)) is None:
            return scored
        row, confidence, correct = claims
        scored.claims["count"] = np.bincount(row, minlength=rows)
        scored.claims["confidence"] = np.bincount(row, confidence, rows)
        for target, least in self.policy.abstention.items():
            assert scored.flagged is not None
            is_kept = (confidence >= least) & ~scored.flagged[row]
            outcome = 3 * row + np.where(is_kept, 0 if correct is None else ~correct, 2)
            scored.answered[target] = np.bincount(outcome, minlength=3 * rows).reshape(rows, 3)
        return scored

    def _streamed(
        self, inputs: Inputs, name: str, cached: bool
    ) -> Iterator[tuple[slice, Features]]:
        """Yield the rows' features, of which memory holds only those that are read at once."""
        fitted, is_slow = self.members["fitted"], isinstance(inputs, Items)
        parts = _slices(len(inputs), ROWS_READ_AT_ONCE if is_slow else ROWS_AT_ONCE)
        if is_long := is_slow and len(parts) > 1:  # a bad row is named now, and not in an hour
            _ = inputs.digests
            if problems := fitted.source.unreadable(inputs):
                raise UnreadableRowsError(problems)
        with progress(f"Reading {name}", len(inputs)) if is_long else nullcontext(int) as advance:
            for part in parts:
                # Only the first part warns, and no part has a progress bar or counts of its own.
                with recording(True, silent=part.start > 0) if is_long else nullcontext():
                    features = fitted.features(inputs.take(part), name, cached, len(inputs))
                advance(len(features.last))
                for each in _slices(len(features.last), ROWS_AT_ONCE):
                    rows = slice(part.start + each.start, part.start + each.stop)
                    yield rows, features.take(each).to(self.device)


class ScoredPart(NamedTuple):
    """Some of the test rows, with a model that never saw them."""

    predictor: Predictor
    rows: Rows  # as that model reads them
    positions: Positions  # among the test rows


def generators(
    task: Task,
    sources: Mapping[str, FeatureSource],
    generation: Generation,
    temperatures: Mapping[str, float],
) -> dict[str, Member]:
    """Return members with no head. `temperature` fits one on the rows it scores, if it has none."""
    found = dict.fromkeys(sources, 1.0) | {"temperature": None} | dict(temperatures)
    settings = {
        name: generation.model_copy(update={"temperature": found[name]}) for name in sources
    }
    return {name: Member(task.reader(each, settings[name]), None) for name, each in sources.items()}


def _slices(rows: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
