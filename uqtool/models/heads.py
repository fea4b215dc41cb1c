"""Heads on their features: predictions for inputs, and per-row scores for a report."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uqtool.backbones.backbone import Backbone
from uqtool.backbones.depths import MOST_NUMBERS
from uqtool.backbones.extractor import Condenser, Extractor
from uqtool.backbones.preprocessing import TextPreprocessor
from uqtool.backbones.sources import FeatureSource, Precomputed, unreadable_rows
from uqtool.backbones.spec import Features
from uqtool.checkpoint import tensors_digest
from uqtool.data.copies import find_groups
from uqtool.data.inputs import Inputs, Items, Vectors
from uqtool.data.rows import Rows
from uqtool.data.table import Table
from uqtool.decisions.class_mix import estimate_mix, only_the_mix_changed, pseudo_rows_for
from uqtool.decisions.conformal import ConformalScores
from uqtool.decisions.ood import Detector, Scores, check_score, head_scores
from uqtool.decisions.reference import Reference
from uqtool.errors import InputError
from uqtool.heads.base import Head
from uqtool.heads.depth.head import DepthHead
from uqtool.heads.predictions import ClassPrediction, Prediction, concatenate
from uqtool.messages import note, warn
from uqtool.metrics.estimates import Array, Frame, Groups
from uqtool.models.base import STORED_MODELS, Predictor
from uqtool.models.manifest import Decisions
from uqtool.models.policy import Policy, refuse_unmet
from uqtool.sampling import sample
from uqtool.tasks.base import HeadTask, Rules, as_array
from uqtool.tasks.scored import Scored

ROWS_AT_ONCE = 2048
FAR_ROWS = (
    "Some rows of {} lie far outside the fitting rows, or lack most measurements. They are flagged "
    "as outliers, and get no confident prediction."
)
LATENT_ROWS = 800
MIX_NUMBERS = 2**23  # rows × classes, from which to estimate a batch's mix


@dataclass(frozen=True)
class Member:
    source: FeatureSource
    head: Head

    @property
    def backbone(self) -> Backbone | None:
        return self.source.backbone if isinstance(self.source, Extractor) else None

    def features(self, inputs: Inputs, name: str, cached: bool = True) -> Features:
        source, head = self.source, self.head
        if not (isinstance(source, Extractor) and isinstance(head, DepthHead)):
            return source.features(inputs, name, cached=cached)
        assert isinstance(inputs, Items)
        if len(inputs) * sum(tap.width for tap in source.taps) <= MOST_NUMBERS:
            return source.features(inputs, name, cached=cached)
        device = head.layout.widths.device
        condenser = Condenser(
            tensors_digest(head.state_dict()),
            lambda last, depths: head.condense(last.to(device), depths.to(device)).cpu(),
        )
        return source.features(inputs, name, cached=cached, condenser=condenser)


@dataclass(frozen=True, kw_only=True)
class HeadPredictor:
    task: HeadTask
    members: dict[str, Member]  # `fitted` first
    decisions: Decisions
    tabular: bool
    detector: Detector | None = None  # a plain model has neither this nor conformal scores
    conformal: ConformalScores | None = None
    reference: Reference | None = None
    shift: Tensor | None = None  # (classes,): the log of a batch's class mix over the assumed one

    def __post_init__(self) -> None:
        known = (
            self.detector.available if self.detector else ["max-probability", "entropy", "energy"]
        )
        check_score(self.decisions.ood_score, known)
        _ = self.policy.rules  # refuses what the held-out rows cannot promise

    @cached_property
    def policy(self) -> Policy:
        classifies, parts = self.task.problem == "classification", (self.conformal, self.reference)
        return Policy(
            self.decisions, self.task.labels, classifies, *parts, self.detector, self.shift
        )

    @property
    def device(self) -> str:
        return str(next(self.members["fitted"].head.buffers()).device)

    @property
    def ood_threshold(self) -> float | None:
        return self.detector.threshold(self.decisions.ood_score) if self.detector else None

    def stored_parts(self) -> dict[str, Any]:
        heads = {name: self.members[name].head for name in STORED_MODELS}
        return heads | {
            "detector": self.detector,
            "held_out": self.conformal,
            "reference": self.reference,
        }

    def modules(self) -> list[nn.Module]:
        heads = [member.head for member in self.members.values()]
        others = [self.members["fitted"].backbone, self.detector, self.conformal, self.reference]
        return [*heads, *(each for each in others if each is not None)]

    def forward(self, first: Tensor | None, batch: Mapping[str, Tensor]) -> Any:
        fitted = self.members["fitted"]
        features = features_of_tensors(fitted.source, first, batch).to(self.device)
        only, *others = self.task.outputs(self._predict(fitted.head, features)).values()
        return (only, *others) if others else only

    def assessed(
        self, features: Features, only: str | None = None
    ) -> tuple[Prediction, Scores, Tensor]:
        """Return the fitted head's prediction, its outlier scores, and which rows are far out."""
        head = self.members["fitted"].head
        if self.detector is None:
            prediction, far = (
                head.read(features.last, features.layers),
                features.last.new_zeros(len(features.last)).bool(),
            )
            return prediction, self._outlier_scores(prediction, features), far
        last, far = (fences := self.detector.fences)(features.last)
        prediction = head.read(last, features.layers)
        scores = self._outlier_scores(prediction, replace(features, last=last), only)
        return prediction.doubted(far, fences.spread), self.detector.beyond(scores, far), far

    def scores(self, features: Features) -> Scores:
        return self.assessed(features)[1]

    def _predict(self, head: Head, features: Features) -> Prediction:
        fences = self.detector.fences if self.detector else None
        return (partial(fences.predict, head) if fences else head.read)(
            features.last, features.layers
        )

    def _outlier_scores(
        self, prediction: Prediction, features: Features, only: str | None = None
    ) -> Scores:
        logits = None
        if isinstance(prediction, ClassPrediction) and not (self.detector and self.detector.probe):
            # The plain linear layer on these features, which NVIB's `original` does not read.
            fitted, original = self.members["fitted"], self.members["original"]
            plain = original if original.source is fitted.source else fitted
            logits = plain.head.get_submodule("layer")(features.last)
        if self.detector is None:
            return head_scores(prediction, logits)
        return self.detector(head_scores(prediction, logits), features.last, features.layers, only)

    def rules_for(self, score: Tensor | None, segments: Tensor | None) -> Rules:
        """Return the rules for rows with these outlier scores and values of --coverage-by."""
        flagged = None
        if score is not None and self.ood_threshold is not None:
            flagged = ~(score <= self.ood_threshold)  # NaN too
        rules = self.policy.rules.for_rows(flagged, segments)
        if segments is None and self.decisions.coverage_column and rules.quantile is not None:
            return rules._replace(quantile=rules.quantile[-1])  # the widest
        return rules

    def predictions(
        self, inputs: Inputs, name: str, cached: bool = True, tables: Sequence[Table] = ()
    ) -> Iterator[dict[str, Any]]:
        segments = self.policy.segments_of(tables)
        for rows, features in self._read_in_batches(inputs, name, cached):
            prediction, scores, far = self.assessed(features, self.decisions.ood_score)
            if isinstance(prediction, ClassPrediction):
                prediction = prediction.shifted(self.shift)
            score = scores[self.decisions.ood_score]
            rules = self.rules_for(score, None if segments is None else segments[rows])
            outliers = {"ood_score": as_array(score), "is_ood": as_array(rules.flagged)}
            if far.any():
                note(FAR_ROWS.format(name))
            yield self.task.columns(prediction, rules, outliers) | cut_column(features)

    def unreadable(self, inputs: Inputs) -> dict[int, str]:
        return unreadable_rows(self.members["fitted"].source, inputs)

    def survey(self, inputs: Inputs, name: str, cached: bool = True) -> tuple[Prediction, Scores]:
        """Return the predictions and outlier scores of the rows, or of many spread among them."""
        if len(inputs) > (most := MIX_NUMBERS // len(self.task.labels)):
            inputs = inputs.take(sample(np.zeros(len(inputs)), most, 0))
        batches = self._read_in_batches(inputs, name, cached)
        predictions, scores, _ = zip(*(self.assessed(batch) for _, batch in batches), strict=True)
        joined = {key: torch.cat([part[key] for part in scores]) for key in scores[0]}
        return concatenate(predictions), joined

    def score(self, rows: Rows) -> Scored:
        readers = {each.source: each for each in reversed(self.members.values())}
        found = {source: each.features(rows.inputs, rows.name) for source, each in readers.items()}
        features = {name: found[each.source] for name, each in self.members.items()}
        return self.score_features(features, rows.targets, self._segments(rows))

    def score_features(
        self, features: dict[str, Features], targets: Array | None, segments: Tensor | None = None
    ) -> Scored:
        parts: dict[str, list[Scores]] = defaultdict(list)
        totals: dict[str, dict[str, Any]] = defaultdict(dict)
        outlier_parts: list[Scores] = []
        for name, member in self.members.items():
            rules = self.policy.baseline
            for rows, batch in self._batches(features[name]):
                if name == "fitted":
                    prediction, every_score, _ = self.assessed(batch)
                    outlier_parts.append(every_score)
                    score = every_score.get(self.decisions.ood_score)
                    rules = self.rules_for(score, None if segments is None else segments[rows])
                else:
                    # The baselines get the same fences, so that they stay finite and comparable.
                    prediction = self._predict(member.head, batch)
                    score = head_scores(prediction).get("entropy")
                wanted = (
                    None if targets is None else torch.tensor(targets[rows], device=self.device)
                )
                scores = self.task.row_scores(prediction, wanted, rules)
                parts[name].append(scores if score is None else {"ood_score": score, **scores})
                sums = {} if wanted is None else self.task.totals(prediction, wanted)
                for key in sums:
                    totals[name][key] = totals[name].get(key, 0) + sums[key]
        frames = {name: _join(each) for name, each in parts.items()}
        scored = Scored(frames, totals, outlier_scores=_join(outlier_parts))
        return self._decided(scored)

    def thresholds(self, fit_rows: int | None) -> dict[str, Any]:
        return self.policy.described(fit_rows) | {"ood_threshold": self.ood_threshold}

    def groups(self, rows: Rows) -> Groups:
        fitted, original = self.members["fitted"], self.members["original"]
        reader = fitted if fitted.source is original.source else original
        features = reader.features(rows.inputs, rows.name).last
        classes = self.task.problem == "classification" and rows.targets is not None
        return find_groups([rows], [features], tabular=self.tabular, classes=classes).groups

    def latent_space(self, rows: Rows) -> dict[str, Any] | None:
        fitted, shown = self.members["fitted"], sample(rows.strata(), LATENT_ROWS, 0)
        features = fitted.features(rows.inputs, rows.name).take(shown).to(self.device)
        space = fitted.head.latent_space(features.last, features.layers)
        if space is None or rows.targets is None:
            return None
        return {name: as_array(x) for name, x in vars(space).items()} | {
            "labels": rows.targets[shown]
        }

    def _segments(self, rows: Rows) -> Tensor | None:
        """Outliers may lack the column, as no set of theirs is scored."""
        column = self.decisions.coverage_column
        if rows.targets is None and column and not rows.tables[0].find(column):
            return None
        return self.policy.segments_of(rows.tables)

    def _decided(self, scored: Scored) -> Scored:
        frame, flagged, answered = scored.frames["fitted"], None, {}
        if self.ood_threshold is not None:
            flagged = ~(frame["ood_score"] <= self.ood_threshold)
            for target, threshold in self.policy.abstention.items():
                answered[target] = (frame["confidence"] >= threshold) & ~flagged
        return replace(scored, flagged=flagged, answered=answered)

    def _read_in_batches(
        self, inputs: Inputs, name: str, cached: bool
    ) -> Iterator[tuple[slice, Features]]:
        """A table's rows are encoded a batch at a time. A backbone reads all of its rows first."""
        fitted = self.members["fitted"]
        if not isinstance(inputs, Vectors):
            yield from self._batches(fitted.features(inputs, name, cached))
            return
        for start in range(0, len(inputs), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            yield rows, fitted.features(inputs.take(rows), name).to(self.device)

    def _batches(self, features: Features) -> Iterator[tuple[slice, Features]]:
        for start in range(0, len(features.last), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            yield rows, features.take(rows).to(self.device)


def cut_column(features: Features) -> dict[str, Array]:
    """Return the column that marks the texts and sounds of which the model read only a part."""
    return {"input_truncated": as_array(features.layers["cut"])} if "cut" in features.layers else {}


def features_of_tensors(
    source: FeatureSource, first: Tensor | None, batch: Mapping[str, Tensor]
) -> Features:
    """Run a backbone on its own tensors, of which the first may come without its name."""
    if not isinstance(source, Extractor):
        assert first is not None and isinstance(source, Precomputed)
        return source.unpack(first)
    backbone = source.backbone
    name = "input_ids" if isinstance(backbone.preprocessor, TextPreprocessor) else "pixel_values"
    return backbone(backbone.place({**batch, **({} if first is None else {name: first})}))


def adapted(model: Predictor, inputs: Inputs, name: str, cached: bool = True) -> "HeadPredictor":
    """Return the model under these rows' class mix, or as it is where that is not safe."""
    if not isinstance(model, HeadPredictor) or model.task.problem != "classification":
        raise InputError("--adapt follows a class mix, so it is for classifiers. Leave it out.")
    if (reference := model.reference) is None:
        raise InputError("--adapt needs what only a newer checkpoint stores. Fit it again.")
    prediction, scores = model.survey(inputs, name, cached)
    assert isinstance(prediction, ClassPrediction)
    mix = estimate_mix(prediction.log_probs, reference.class_mix)
    cause = f"The rows of {name} differ from the fitting rows in more than their class mix"
    if only_the_mix_changed(reference, scores, mix):
        weight = pseudo_rows_for(prediction.log_probs, reference)
        mix = estimate_mix(prediction.log_probs, reference.class_mix, weight)
        try:
            shifted = replace(model, shift=(mix / reference.class_mix).log())
            refuse_unmet(shifted.thresholds(None))
            return shifted
        except InputError:
            cause = f"Too few held-out rows are like {name} to keep the checkpoint's promises"
    warn(f"{cause}, so --adapt left the probabilities as they were.")
    return model


def _join(parts: list[Scores]) -> Frame:
    return {name: as_array(torch.cat([part[name] for part in parts])) for name in parts[0]}
