"""Heads on their backbone: predictions for inputs, and per-row scores for a report."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.extractor import Extractor
from uqtool.backbones.spec import Features
from uqtool.data.inputs import Inputs, Vectors
from uqtool.decisions.conformal import ConformalScores, intervals, prediction_sets
from uqtool.decisions.ood import Detector, Scores, head_scores
from uqtool.errors import InputError
from uqtool.heads.base import Head
from uqtool.heads.predictions import ClassPrediction, NumberPrediction, Prediction
from uqtool.metrics.calibration import classwise_sums
from uqtool.metrics.classification import row_scores
from uqtool.metrics.estimates import Array, Frame
from uqtool.models.base import Scored
from uqtool.models.manifest import Manifest
from uqtool.tasks.reader import Rows

ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Member:
    extractor: Extractor | None
    head: Head


def extract(
    extractor: Extractor | None, inputs: Inputs, name: str, cached: bool = True
) -> Features:
    if isinstance(inputs, Vectors):
        return Features(_share_memory(inputs.matrix))
    assert extractor is not None
    return extractor.features(inputs, name, cached=cached)


@dataclass(kw_only=True)
class Predictor:
    manifest: Manifest
    members: dict[str, Member]  # `fitted` first
    detector: Detector | None = None  # a plain model has neither this nor held-out rows
    held_out: ConformalScores | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        decisions = self.manifest.decisions
        available = (
            self.detector.available if self.detector else ["max-probability", "entropy", "energy"]
        )
        if decisions.ood_score not in available:
            raise InputError(
                f"This model has no --ood-score {decisions.ood_score}. "
                f"Use one of: {', '.join(available)}."
            )
        if decisions.target_error and (self.held_out is None or self.held_out.correct is None):
            raise InputError("--target-error needs a fitted classifier. Leave it out.")
        self.quantile = self.held_out.quantile(decisions.coverage) if self.held_out else None

    def follow_device(self) -> None:
        """Catch up with heads that were moved."""
        assert self.held_out is not None and self.quantile is not None
        self.device = str(self.held_out.nonconformity.device)
        self.quantile = self.quantile.to(self.device)

    @property
    def ood_threshold(self) -> float | None:
        return self.detector.threshold(self.manifest.decisions.ood_score) if self.detector else None

    @property
    def abstain_below(self) -> float | None:
        target = self.manifest.decisions.target_error
        return self.held_out.threshold(target) if self.held_out and target else None

    def outlier_scores(self, prediction: Prediction, features: Features) -> Scores:
        logits = None
        if isinstance(prediction, ClassPrediction):
            plain = self.members["fitted" if self.manifest.method.name == "nvib" else "original"]
            logits = plain.head.get_submodule("layer")(features.last)
        if self.detector is None:
            return head_scores(prediction, logits)
        return self.detector(prediction, logits, features.last, features.early)

    def predictions(
        self, inputs: Inputs, name: str, cached: bool = True
    ) -> Iterator[dict[str, Any]]:
        """Yield the columns that `predict` writes, a batch of rows at a time."""
        fitted, abstain_below = self.members["fitted"], self.abstain_below
        for _, features in self._batches(extract(fitted.extractor, inputs, name, cached)):
            prediction = fitted.head(features.last)
            score = self.outlier_scores(prediction, features)[self.manifest.decisions.ood_score]
            outliers = {"ood_score": _array(score), "is_ood": _array(score) > self.ood_threshold}
            if isinstance(prediction, NumberPrediction):
                yield self._number_columns(prediction) | outliers
                continue
            assert self.quantile is not None
            labels, probabilities = (
                np.array(self.manifest.labels, object),
                _array(prediction.log_probs.exp()),
            )
            inside = _array(prediction_sets(prediction, self.quantile))
            ranked = [
                np.flatnonzero(row)[np.argsort(-p[row])]
                for row, p in zip(inside, probabilities, strict=True)
            ]
            columns = {
                "prediction": labels[probabilities.argmax(axis=1)],
                "confidence": probabilities.max(axis=1),
                "probabilities": probabilities,
                "aleatoric": _or_missing(prediction.aleatoric, score),
                "epistemic": _or_missing(prediction.epistemic, score),
                **outliers,
                "prediction_set": [labels[each].tolist() for each in ranked],
            }
            if abstain_below is not None:
                columns["abstain"] = columns["confidence"] < abstain_below
            yield columns

    def score(self, rows: Rows) -> Scored:
        extractors = {id(each.extractor): each.extractor for each in self.members.values()}
        found = {key: extract(each, rows.inputs, rows.name) for key, each in extractors.items()}
        features = {name: found[id(each.extractor)] for name, each in self.members.items()}
        return self.score_features(features, rows.targets)

    def score_features(self, features: dict[str, Features], targets: Array | None) -> Scored:
        parts: dict[str, list[Frame]] = defaultdict(list)
        outlier_parts: list[Frame] = []
        class_bins: dict[str, Any] = {}
        for name, member in self.members.items():
            for rows, batch in self._batches(features[name]):
                prediction = member.head(batch.last)
                if name == "fitted":
                    outlier_parts.append(_arrays(self.outlier_scores(prediction, batch)))
                    score = outlier_parts[-1].get(self.manifest.decisions.ood_score)
                else:
                    score = _arrays(head_scores(prediction)).get("entropy")
                frame = {} if score is None else {"ood_score": score}
                if targets is not None:
                    wanted = torch.tensor(targets[rows], device=self.device)
                    frame |= _arrays(self._row_scores(prediction, wanted, name == "fitted"))
                    if isinstance(prediction, ClassPrediction):
                        sums = classwise_sums(prediction.log_probs.exp(), wanted)
                        class_bins[name] = class_bins.get(name, 0) + sums
                elif isinstance(prediction, ClassPrediction):
                    top, predicted = prediction.log_probs.max(dim=1)
                    frame |= _arrays({"prediction": predicted, "confidence": top.exp()})
                parts[name].append(frame)
        frames = {name: _join(each) for name, each in parts.items()}
        return Scored(frames, _join(outlier_parts), class_bins)

    def _row_scores(self, prediction: Prediction, targets: Tensor, is_fitted: bool) -> Scores:
        quantile = self.quantile if is_fitted else None
        if isinstance(prediction, ClassPrediction):
            scores = row_scores(prediction.log_probs, targets)
            if quantile is not None:
                inside = prediction_sets(prediction, quantile)
                scores |= {
                    "covered": inside.gather(1, targets[:, None])[:, 0],
                    "set_size": inside.sum(dim=1),
                }
            return scores
        coverage = self.manifest.decisions.coverage
        low, high = (
            prediction.interval(coverage) if quantile is None else intervals(prediction, quantile)
        )
        return {
            "mean": prediction.mean,
            "error": prediction.mean - targets,
            "nll": prediction.nll(targets),
            "crps": prediction.crps(targets),
            "cdf": prediction.cdf(targets),
            "covered": (low <= targets) & (targets <= high),
            "interval_width": high - low,
        }

    def _number_columns(self, prediction: NumberPrediction) -> dict[str, Any]:
        assert self.quantile is not None
        low, high = intervals(prediction, self.quantile)
        parts = _arrays({"mean": prediction.mean, "std": prediction.std, "low": low, "high": high})
        parts["aleatoric"] = _array(prediction.aleatoric)
        parts["epistemic"] = _or_missing(prediction.epistemic, prediction.mean)
        targets = self.manifest.labels
        return {
            name if len(targets) == 1 else f"{name}.{target}": values[:, index]
            for name, values in parts.items()
            for index, target in enumerate(targets)
        }

    def _batches(self, features: Features) -> Iterator[tuple[slice, Features]]:
        for start in range(0, len(features.last), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            yield rows, features.take(rows).to(self.device)


def _share_memory(matrix: Array) -> Tensor:
    """Arrow's and mapped arrays are read-only. Nothing writes to features, so none is copied."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(matrix)


def _array(values: Tensor) -> Array:
    return values.detach().cpu().numpy()


def _arrays(tensors: Scores) -> Frame:
    return {name: _array(values) for name, values in tensors.items()}


def _or_missing(values: Tensor | None, like: Tensor) -> Array:
    return np.full(like.shape, np.nan) if values is None else _array(values)


def _join(parts: list[Frame]) -> Frame:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
