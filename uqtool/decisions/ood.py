"""Outlier scores for one input, higher being stranger, and the thresholds that flag them.

By arXiv number: max-probability 1610.02136, energy 2010.03759, mahalanobis 1807.03888,
relative-mahalanobis 2106.09022 and neighbours 2204.06507.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.decisions.fences import Fences
from uqtool.decisions.ood_geometry import ROWS_AT_ONCE, Geometry
from uqtool.errors import InputError
from uqtool.heads.base import Fit, FitData, Layers
from uqtool.heads.core.folds import make_folds
from uqtool.heads.frozen import Frozen
from uqtool.heads.predictions import ClassPrediction, Prediction, entropy
from uqtool.options.values import OodScore

# Checkpoints store a detector's tensors in this order, so a new score goes at the end.
SCORES: tuple[OodScore, ...] = (
    "combined",
    "max-probability",
    "entropy",
    "energy",
    "epistemic",
    "mahalanobis",
    "relative-mahalanobis",
    "neighbours",
    "early-mahalanobis",
    "length",
)
FALSE_ALARMS = 0.05
MOST_REFERENCE_ROWS = 20_000
# An early layer sees texture, which new classes may share, so it counts only this far out.
EARLY_HANDICAP = 2.0
# The distances are between directions, so an embedding's length counts apart, and only far out.
LENGTH_HANDICAP = 3.0
LEAST_LENGTH_SPREAD = 0.01  # of its logarithm; normalised embeddings differ by rounding alone

Scores = dict[str, Tensor]  # (rows,) each, float64


def head_scores(prediction: Prediction, logits: Tensor | None = None) -> Scores:
    """Return the scores that need nothing fitted. `logits` are those of the plain linear head."""
    if not isinstance(prediction, ClassPrediction):
        if prediction.epistemic is None:
            return {}
        return {"epistemic": (prediction.epistemic / prediction.aleatoric).mean(dim=1)}
    log_probs = prediction.log_probs
    scores = {"max-probability": -log_probs.amax(dim=1), "entropy": entropy(log_probs)}
    if logits is not None:
        scores["energy"] = -logits.double().logsumexp(dim=1)
    own = prediction.epistemic if prediction.ood_score is None else prediction.ood_score
    return scores if own is None else scores | {"epistemic": own.double()}


class FeatureDistances(Frozen):
    last: Geometry
    early: Geometry | None
    length: Tensor | None  # (2,): the mean and the deviation of the features' log length

    def forward(
        self, features: Tensor, layers: Layers, wanted: Collection[str] | None = None
    ) -> Scores:
        """Return the scores that are `wanted`, or else all, and any that come free with them."""
        wanted, scores = SCORES if wanted is None else wanted, {}
        if "mahalanobis" in wanted or "relative-mahalanobis" in wanted:
            scores["mahalanobis"], relative = self.last.distances(features)
        if "neighbours" in wanted:
            scores["neighbours"] = self.last.neighbour_distance(features)
        if "mahalanobis" in scores and len(self.last.means) > 1:
            scores["relative-mahalanobis"] = relative
        if self.early is not None and "early" in layers:
            scores["early-mahalanobis"] = self.early.distances(layers["early"])[0]
        if self.length is not None:
            scores["length"] = (_log_length(features) - self.length[0]).abs() / self.length[1]
        return scores


class Detector(Frozen):
    """`combined` is a soft maximum of weighted sums of the other scores, each standardised."""

    landmarks: FeatureDistances  # its name in checkpoints
    weights: Tensor  # (sums, scores)
    offsets: Tensor  # (sums,)
    thresholds: Tensor  # (scores,); infinite for a score that this model lacks
    fences: Fences | None

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], prefix: str = "") -> Self:
        """A score that is newer than the checkpoint gets no weight, and no threshold."""
        detector = super().from_tensors(tensors, prefix)
        newer = (0, len(SCORES) - len(detector.thresholds))
        detector.weights = pad(detector.weights, newer)
        detector.thresholds = pad(detector.thresholds, newer, value=torch.inf)
        if detector.fences is None:
            del detector.fences
            detector.fences = Fences.widest(detector.landmarks.last)
        return detector

    def forward(
        self, own: Scores, features: Tensor, layers: Layers, only: str | None = None
    ) -> Scores:
        """Add the distances to a head's `own` scores: all of them, or just what `only` needs."""
        wanted = None if only is None else {only}
        if only == "combined":
            is_weighted = self.weights.ne(0).any(dim=0).tolist()
            wanted = {name for name, used in zip(SCORES, is_weighted, strict=True) if used}
        scores = own | self.landmarks(features, layers, wanted)
        scores = {"combined": self.combine(scores), **scores}
        return scores if only is None else {only: scores[only]}

    def beyond(self, scores: Scores, far: Tensor) -> Scores:
        """Put the rows beyond the fences past every threshold."""
        limits = self.thresholds + self.thresholds.abs() + 1
        return {
            name: torch.maximum(values, limits[SCORES.index(name)]).where(far, values)
            for name, values in scores.items()
        }

    def combine(self, scores: Scores) -> Tensor:
        absent = torch.zeros_like(next(iter(scores.values())))
        table = torch.stack([scores.get(name, absent) for name in SCORES], dim=1)
        return (table @ self.weights.T + self.offsets).logsumexp(dim=1)

    def threshold(self, name: str) -> float:
        return float(self.thresholds[SCORES.index(name)])

    @property
    def available(self) -> list[str]:
        return [name for name, each in zip(SCORES, self.thresholds, strict=True) if each.isfinite()]


def check_score(name: str, known: Sequence[str]) -> None:
    if name not in known:
        raise InputError(f"This model has no --ood-score {name}. Use one of: {', '.join(known)}.")


def fit_detector(
    data: FitData, fit: Fit | None, logits: tuple[Tensor, Tensor] | None, gaps: Sequence[float] = ()
) -> tuple[Detector, Tensor, Scores]:
    """Standardise and threshold every score on rows that were kept from whatever computes it.

    `logits` holds rows, and the plain linear head's held-out logits for them. Return the
    detector, those rows and their scores.
    """
    rows, reference = _held_out_scores(data, fit, logits)
    sums = [_standardised_sum(reference, _members(data, reference))]
    if "early-mahalanobis" in reference:
        weights, offset = _standardised_sum(reference, ["early-mahalanobis"])
        sums.append((weights, offset - EARLY_HANDICAP))
    if "length" in reference:
        weights, offset = map(torch.zeros_like, sums[0])
        weights[SCORES.index("length")] = 1
        sums.append((weights, offset - LENGTH_HANDICAP))
    every_row = torch.arange(len(data.targets), device=data.targets.device)
    detector = Detector(
        landmarks=_fit_distances(data, every_row),
        weights=torch.stack([weights for weights, _ in sums]),
        offsets=torch.stack([offset for _, offset in sums]),
        thresholds=torch.full_like(sums[0][0], torch.inf),
        fences=Fences.fit(data, gaps),
    )
    reference = {"combined": detector.combine(reference), **reference}
    for name, values in reference.items():
        detector.thresholds[SCORES.index(name)] = values.quantile(1 - FALSE_ALARMS)
    return detector, rows, reference


def _members(data: FitData, reference: Scores) -> list[str]:
    if data.tabular or not data.classifies:
        return ["mahalanobis"]
    doubt = "epistemic" if "epistemic" in reference else "entropy"
    return [doubt, "relative-mahalanobis", "energy", "neighbours"]


def _standardised_sum(reference: Scores, names: list[str]) -> tuple[Tensor, Tensor]:
    weights = reference["mahalanobis"].new_zeros(len(SCORES))
    total = torch.zeros_like(reference["mahalanobis"])
    for name in (name for name in names if name in reference):
        weights[SCORES.index(name)] = 1 / reference[name].std(correction=0).clamp_min(1e-12)
        total += weights[SCORES.index(name)] * reference[name]
    spread = total.std(correction=0).clamp_min(1e-6)
    return weights / spread, -total.mean() / spread


def _held_out_scores(
    data: FitData, fit: Fit | None, logits: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Scores]:
    """Return the rows for which every score has a held-out value, and those values."""
    parts = [(fit.held_out_rows, head_scores(fit.held_out))] if fit else []
    if logits is not None:
        energy = [-each.double().logsumexp(dim=1) for each in logits[1].split(ROWS_AT_ONCE)]
        parts.append((logits[0], {"energy": torch.cat(energy)}))
    for fold in make_folds(data):
        data.progress("outlier scores")
        distances = _fit_distances(data, fold.train)
        step = -(-len(fold.held_out) // MOST_REFERENCE_ROWS)
        for rows in fold.held_out[::step].split(ROWS_AT_ONCE):
            held_out = data.take(rows)
            parts.append((rows, distances(held_out.features, held_out.layers)))

    scores: Scores = {}
    blank = torch.full((len(data.targets),), torch.nan, dtype=torch.float64, device=rows.device)
    for rows, found in parts:
        for name, values in found.items():
            scores.setdefault(name, blank.clone())[rows] = values
    complete = torch.stack(list(scores.values())).isfinite().all(dim=0)
    return complete.nonzero()[:, 0], {name: values[complete] for name, values in scores.items()}


def _fit_distances(data: FitData, rows: Tensor) -> FeatureDistances:
    one_class = torch.zeros(len(data.targets), dtype=torch.int64, device=rows.device)
    labels = data.targets if data.classifies else one_class
    last = Geometry.fit(data.features, labels, rows, unit_length=not data.tabular, bank=True)
    if (early := data.layers.get("early")) is not None:
        textures = Geometry.fit(early, one_class, rows, unit_length=False, bank=False)
        return FeatureDistances(last=last, early=textures, length=None)
    if data.tabular:
        return FeatureDistances(last=last, early=None, length=None)
    lengths = torch.cat([_log_length(data.features[part]) for part in rows.split(ROWS_AT_ONCE)])
    spread = lengths.std(correction=0).clamp_min(LEAST_LENGTH_SPREAD)
    return FeatureDistances(last=last, early=None, length=torch.stack([lengths.mean(), spread]))


def _log_length(features: Tensor) -> Tensor:  # (rows,)
    return features.float().square().sum(dim=1).clamp_min(1e-20).log().double() / 2
