"""Answers, tagged words and sets of labels: predictions for inputs, and scores for a report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from uqtool.backbones.extractor import Extractor
from uqtool.backbones.sources import FeatureSource, unreadable_rows
from uqtool.backbones.spec import Features
from uqtool.data.copies import find_groups
from uqtool.data.inputs import Inputs, Items
from uqtool.data.rows import Rows
from uqtool.data.table import Table
from uqtool.decisions.ood import Detector, check_score
from uqtool.decisions.outcomes import Outcomes
from uqtool.decisions.reference import Reference
from uqtool.decisions.selection import Ranking
from uqtool.errors import InputError
from uqtool.messages import note
from uqtool.metrics.estimates import Array, Frame, Groups
from uqtool.models.heads import FAR_ROWS, cut_column, features_of_tensors
from uqtool.models.manifest import Decisions
from uqtool.models.policy import described_abstention, least_confidences
from uqtool.tasks.base import Rules, as_array
from uqtool.tasks.scored import Scored
from uqtool.tasks.structured import StructuredTask

ROWS_AT_ONCE = 1024
SHOWN_TARGET_ERRORS = (0.02, 0.05, 0.1, 0.2)
TIE = 1e-9


class Batch(NamedTuple):
    rows: Array
    inputs: Inputs
    features: Features  # within the fences
    far: Tensor
    outlier_scores: Frame


@dataclass(frozen=True, kw_only=True)
class StructuredPredictor:
    task: StructuredTask
    source: FeatureSource
    heads: Mapping[str, Any]  # `fitted` first
    decisions: Decisions
    tabular: bool
    detector: Detector | None = None  # a plain model has none of these three
    outcomes: Outcomes | None = None
    reference: Reference | None = None

    def __post_init__(self) -> None:
        if self.detector is not None:
            check_score(self.decisions.ood_score, self.detector.available)
        elif self.decisions.target_error:
            raise InputError("--target-error needs a fitted head. Run `uqtool fit-head`.")
        _ = self.rules  # refuses what the held-out rows cannot promise

    @cached_property
    def rules(self) -> Rules:
        coverage, target, quantile = self.decisions.coverage, self.decisions.target_error, None
        if self.outcomes is not None and len(self.outcomes.nll):
            quantile = torch.tensor(self.outcomes.quantile(coverage) + TIE, dtype=torch.float64)
        return Rules(coverage, quantile, self.abstention[target] if target else None)

    @cached_property
    def abstention(self) -> dict[float, float]:
        """The least confidence to answer with, for each target error that reports show."""
        if self.outcomes is None or "target_error" in self.task.refused:
            return {}
        return least_confidences(self._answers, SHOWN_TARGET_ERRORS, self.decisions.target_error)

    @cached_property
    def _answers(self) -> Ranking | None:
        assert self.outcomes is not None
        return self.outcomes.ranking(self.decisions.ood_score)

    @property
    def device(self) -> str:
        return str(next(self.heads["fitted"].buffers()).device)

    @property
    def ood_threshold(self) -> float | None:
        return self.detector.threshold(self.decisions.ood_score) if self.detector else None

    def stored_parts(self) -> dict[str, Any]:
        return {
            **self.heads,
            "detector": self.detector,
            "held_out": self.outcomes,
            "reference": self.reference,
        }

    def modules(self) -> list[nn.Module]:
        source: Any = self.source
        network = (
            source.backbone if isinstance(source, Extractor) else getattr(source, "network", None)
        )
        return [each for each in (*self.stored_parts().values(), network) if each is not None]

    def forward(self, first: Tensor | None, batch: Mapping[str, Tensor]) -> Tensor:
        if hasattr(self.source, "network"):
            raise InputError(f"A checkpoint for --task {self.task.name} takes text. Use `predict`.")
        features, far = self._fenced(features_of_tensors(self.source, first, batch).to(self.device))
        return (
            self.heads["fitted"](features.last, features.layers)
            .logits.masked_fill(far[:, None], 0)
            .sigmoid()
        )

    def batches(
        self, inputs: Inputs, name: str, cached: bool = True, only: str | None = None
    ) -> Iterator[Batch]:
        every = self.source.features(inputs, name, cached=cached)
        for start in range(0, len(inputs), ROWS_AT_ONCE):
            rows = np.arange(start, min(start + ROWS_AT_ONCE, len(inputs)))
            (features, far), scores = self._fenced(every.take(rows).to(self.device)), {}
            if self.detector is not None:
                scores = self.detector.beyond(
                    self.detector({}, features.last, features.layers, only), far
                )
            yield Batch(
                rows, inputs.take(rows), features, far, {k: as_array(x) for k, x in scores.items()}
            )

    def predict(self, name: str, batch: Batch, targets: Array | None = None) -> Any:
        return self.task.predict(self.heads[name], batch.inputs, batch.features, batch.far, targets)

    def predictions(
        self, inputs: Inputs, name: str, cached: bool = True, tables: Sequence[Table] = ()
    ) -> Iterator[dict[str, Any]]:
        for batch in self.batches(inputs, name, cached, self.decisions.ood_score):
            score = batch.outlier_scores[self.decisions.ood_score]
            outliers = {"ood_score": score, "is_ood": ~(score <= self.ood_threshold)}
            if batch.far.any():
                note(FAR_ROWS.format(name))
            yield self.task.columns(
                self.predict("fitted", batch), self.rules, outliers, as_array(batch.far)
            ) | cut_column(batch.features)

    def unreadable(self, inputs: Inputs) -> dict[int, str]:
        return unreadable_rows(self.source, inputs)

    def score(self, rows: Rows) -> Scored:
        batches = self.batches(rows.inputs, rows.name)
        parts, positions = zip(
            *((self._scored(x, rows.targets), x.rows) for x in batches), strict=True
        )
        return Scored.join(parts, positions)

    def thresholds(self, fit_rows: int | None) -> dict[str, Any]:
        found: dict[str, Any] = self.decisions.model_dump(exclude={"segments"}) | {
            "ood_threshold": self.ood_threshold
        }
        if self.outcomes is None or self.reference is None:
            return found
        found["held_out_rows"] = len(self.outcomes.groups)
        target = self.decisions.target_error
        return found | described_abstention(
            self.abstention, self._answers, target, fit_rows or found["held_out_rows"]
        )

    def groups(self, rows: Rows) -> Groups:
        features = comparable_features(self.source, [rows])
        return find_groups([rows], features, tabular=self.tabular, classes=False).groups

    def latent_space(self, rows: Rows) -> None:
        return None

    def _fenced(self, features: Features) -> tuple[Features, Tensor]:
        if self.detector is None:
            return features, features.last.new_zeros(len(features.last)).bool()
        last, far = self.detector.fences(features.last)
        return replace(features, last=last), far

    def _scored(self, batch: Batch, every_target: Array | None) -> Scored:
        targets, count = None if every_target is None else every_target[batch.rows], len(batch.rows)
        fitted = self.predict("fitted", batch, targets)
        frames = {"fitted": self.task.row_scores(fitted, targets, self.rules)}
        for name in [*self.heads][1:]:
            frames[name] = self.task.row_scores(
                self.predict(name, batch, targets), targets, Rules(self.rules.coverage)
            )
        row, confidence, correct = self.task.claims(fitted, targets)
        frames["fitted"] |= {
            "claims": np.bincount(row, minlength=count),
            "claimed_confidence": np.bincount(row, confidence, count).astype(np.float64),
        }
        answered, flagged = {}, None
        if self.ood_threshold is not None:
            frames["fitted"]["ood_score"] = score = batch.outlier_scores[self.decisions.ood_score]
            flagged = ~(score <= self.ood_threshold)
            for target, least in self.abstention.items():
                is_kept = (confidence >= least) & ~flagged[row]
                outcome = 3 * row + np.where(is_kept, 0 if correct is None else ~correct, 2)
                answered[target] = np.bincount(outcome, minlength=3 * count).reshape(count, 3)
        outputs = {"fitted": self.task.said(fitted)}
        return Scored(frames, {}, outputs, None, batch.outlier_scores, flagged, answered)


def comparable_features(source: FeatureSource, parts: Sequence[Rows]) -> list[Tensor]:
    """Return what near-copies are told by. Prompts and sentences look alike without being so."""
    if isinstance(inputs := parts[0].inputs, Items) and inputs.modality in ("words", "question"):
        return []
    return [source.features(each.inputs, each.name).last for each in parts]
