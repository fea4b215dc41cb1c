"""Outlier scores for one input, higher being stranger, and the thresholds that flag them.

By arXiv number: max-probability 1610.02136, energy 2010.03759, mahalanobis 1807.03888,
relative-mahalanobis 2106.09022 and neighbours 2204.06507.
"""

from collections.abc import Collection, Sequence
from itertools import compress
from typing import get_args

import scipy
import torch
from torch import Tensor

from uqtool.decisions.bounds import FeatureBounds
from uqtool.decisions.distances import MahalanobisModel
from uqtool.errors import InputError
from uqtool.heads.base import Fit, FitData, Frozen, Layers, Linear
from uqtool.heads.baselines import PointEstimate
from uqtool.heads.core.chunks import chunks
from uqtool.heads.core.folds import make_folds
from uqtool.heads.predictions import ClassPrediction, Prediction, entropy
from uqtool.options.values import OodScore

# Checkpoints store a detector's tensors in this order, so a new score goes last in `OodScore`.
SCORES: tuple[OodScore, ...] = get_args(OodScore)
HEAD_SCORES = ("max-probability", "entropy", "energy")  # which need nothing fitted
FALSE_ALARMS = 0.05
FALSE_CHANGES = 0.001  # the chance that an update moves a threshold for nothing
TIE = 1e-4  # of a score's size
# What `combined` sums for a backbone's classes, by weight. Else it is the Mahalanobis distance.
CLASS_MEMBERS = {"energy": 1.0, "neighbours": 1.0, "relative-mahalanobis": 0.5}
# An early layer sees texture, which new classes may share, so it counts only this far out.
EARLY_HANDICAP = 2.0
# The distances are between directions, so an embedding's length counts apart, and only far out.
LENGTH_HANDICAP = 3.0
LEAST_LENGTH_SPREAD = 0.01  # of its logarithm; normalised embeddings differ by rounding alone

Scores = dict[str, Tensor]  # (rows,) each, float64


def energy(logits: Tensor) -> Tensor:  # (rows,)
    return -logits.double().logsumexp(dim=1)


def head_scores(prediction: object, logits: Tensor | None = None) -> Scores:
    """Return the scores that need nothing fitted. `logits` are those of the plain linear head."""
    if not isinstance(prediction, Prediction):
        return {}
    if not isinstance(prediction, ClassPrediction):
        if prediction.epistemic is None:
            return {}
        return {"epistemic": (prediction.epistemic / prediction.aleatoric).mean(dim=1)}
    log_probs = prediction.log_probs
    scores = {"max-probability": -log_probs.amax(dim=1), "entropy": entropy(log_probs)}
    if logits is not None:
        scores["energy"] = energy(logits)
    own = prediction.outlier_score
    return scores if own is None else scores | {"epistemic": own.double()}


class FeatureDistances(Frozen):
    last: MahalanobisModel
    early: MahalanobisModel | None = None
    length: Tensor | None = None  # (2,): the mean and the deviation of the features' log length

    def forward(
        self, features: Tensor, layers: Layers, wanted: Collection[str] | None = None
    ) -> Scores:
        """Return the scores that are `wanted`, or else all, and any that come free with them."""
        wanted, scores = SCORES if wanted is None else wanted, {}
        if "mahalanobis" in wanted or "relative-mahalanobis" in wanted:
            scores["mahalanobis"], relative = self.last.distances(features)
        if "neighbours" in wanted and self.last.centroids is not None:
            scores["neighbours"] = self.last.neighbour_distance(features)
        if "mahalanobis" in scores and len(self.last.means) > 1:
            scores["relative-mahalanobis"] = relative
        if "early-mahalanobis" in wanted and self.early is not None and "early" in layers:
            scores["early-mahalanobis"] = self.early.distances(layers["early"])[0]
        if self.length is not None:
            scores["length"] = (_log_length(features) - self.length[0]).abs() / self.length[1]
        return scores


class Detector(Frozen):
    """`combined` is a soft maximum of weighted sums of the other scores, each standardised."""

    distances: FeatureDistances
    weights: Tensor  # (sums, scores)
    offsets: Tensor  # (sums,)
    thresholds: Tensor  # (scores,); infinite for a score that this model lacks
    bounds: FeatureBounds
    probe: Linear | None  # for the energy, unless the model's own head gives it

    def __post_init__(self) -> None:
        self._combined: set[str] = set(compress(SCORES, self.weights.ne(0).any(dim=0).tolist()))

    def forward(
        self, own: Scores, features: Tensor, layers: Layers, only: str | None = None
    ) -> Scores:
        """Add the distances to a head's `own` scores: all of them, or just what `only` needs."""
        wanted = None if only is None else self._combined if only == "combined" else {only}
        scores = own | self.distances(features, layers, wanted)
        if self.probe is not None and (wanted is None or "energy" in wanted):
            scores["energy"] = energy(self.probe(features))
        if only in (None, "combined"):
            scores = {"combined": self.combine(scores), **scores}
        return scores if only is None else {only: scores[only]}

    def flags(self, scores: Scores) -> Tensor:  # (rows, SCORES), boolean
        return _table(scores) > self.thresholds

    def beyond(self, scores: Scores, out_of_range: Tensor) -> Scores:
        """Put the rows beyond the bounds past every threshold."""
        limits = self.thresholds + self.thresholds.abs() + 1
        return {
            name: torch.maximum(values, limits[SCORES.index(name)]).where(out_of_range, values)
            for name, values in scores.items()
        }

    def combine(self, scores: Scores) -> Tensor:
        used = {name: values for name, values in scores.items() if name in self._combined}
        return (_table(used) @ self.weights.T + self.offsets).logsumexp(dim=1)

    def following(self, scores: Scores) -> "Detector":
        """Set again each threshold that flags clearly too many or too few of these rows."""
        thresholds = self.thresholds.clone()
        for name, values in scores.items():
            count, place = len(values), SCORES.index(name)
            if not count or not thresholds[place].isfinite():
                continue
            flagged = int((values > thresholds[place]).sum())
            if scipy.stats.binomtest(flagged, count, FALSE_ALARMS).pvalue < FALSE_CHANGES:
                thresholds[place] = _threshold(values)
        return self.changed(thresholds=thresholds)

    def threshold(self, name: str) -> float:
        return float(self.thresholds[SCORES.index(name)])

    @property
    def available(self) -> list[str]:
        return list(compress(SCORES, self.thresholds.isfinite().tolist()))


def check_score(name: str, known: Sequence[str]) -> None:
    if name not in known:
        raise InputError(f"This model has no --ood-score {name}. Use one of: {', '.join(known)}.")


def fit_detector(
    data: FitData,
    fit: Fit | None,
    point: PointEstimate | None,
    gaps: Sequence[float] = (),
    is_random: Tensor | None = None,  # (rows,): those that are like new rows, if not all
) -> tuple[Detector, Tensor, Scores]:
    """Return the detector, the rows that were held out from whatever scores them, and their scores.

    It keeps the last fold's distances and probe. Refitted on all the rows, they would find new rows
    less strange than the held-out ones, which set every threshold. `point` is the linear head.
    """
    distances, rows, reference = _held_out_scores(data, fit, point)
    if is_random is not None:
        kept = is_random[rows]
        rows, reference = rows[kept], {name: x[kept] for name, x in reference.items()}
    if data.relations.times is not None:  # as each fold's rows had all those before them
        distances = _fit_distances(data, data.all_rows())
    members = {name: weight for name, weight in CLASS_MEMBERS.items() if name in reference}
    if data.tabular or not (data.classifies and members):
        members = {"mahalanobis": 1.0}
    sums = [_standardised_sum(reference, members)]
    if "early-mahalanobis" in reference:
        weights, offset = _standardised_sum(reference, {"early-mahalanobis": 1.0})
        sums.append((weights, offset - EARLY_HANDICAP))
    if "length" in reference:
        weights, offset = map(torch.zeros_like, sums[0])
        weights[SCORES.index("length")] = 1
        sums.append((weights, offset - LENGTH_HANDICAP))
    detector = Detector(
        distances=distances,
        weights=torch.stack([weights for weights, _ in sums]),
        offsets=torch.stack([offset for _, offset in sums]),
        thresholds=torch.full_like(sums[0][0], torch.inf),
        bounds=FeatureBounds.fit(data, gaps),
        probe=point.fold_layers[-1] if point and point.fold_layers else None,
    )
    reference = {"combined": detector.combine(reference), **reference}
    for name, values in reference.items():
        detector.thresholds[SCORES.index(name)] = _threshold(values)
    return detector, rows, reference


def _threshold(values: Tensor) -> Tensor:
    # A new row lies above the k-th largest of n with a chance of k / (n + 1).
    level = min(1.0, ((1 - FALSE_ALARMS) * (len(values) + 1) - 1) / max(len(values) - 1, 1))
    margin = TIE * (values.std(correction=0) + values.abs().median())  # so as not to part ties
    return values.quantile(level) + margin


def _table(scores: Scores) -> Tensor:  # (rows, SCORES)
    absent = torch.zeros_like(next(iter(scores.values())))
    return torch.stack([scores.get(name, absent) for name in SCORES], dim=1)


def _standardised_sum(reference: Scores, members: dict[str, float]) -> tuple[Tensor, Tensor]:
    weights = reference["mahalanobis"].new_zeros(len(SCORES))
    for name, weight in members.items():
        weights[SCORES.index(name)] = weight / reference[name].std(correction=0).clamp_min(1e-12)
    spread, mean = torch.std_mean(_table(reference) @ weights, correction=0)
    return weights / spread.clamp_min(1e-6), -mean / spread.clamp_min(1e-6)


def _held_out_scores(
    data: FitData, fit: Fit | None, point: PointEstimate | None
) -> tuple[FeatureDistances, Tensor, Scores]:
    """Return the last fold's distances, the rows that every score held out, and their scores."""
    by_fold = []
    for fold in make_folds(data):
        data.progress("outlier scores")
        distances = _fit_distances(data, fold.train)
        for rows in chunks(fold.held_out):
            held_out = data.take(rows)
            by_fold.append((rows, distances(held_out.features, held_out.layers)))
    # With very few rows, one fold may lack a score that another has.
    shared = set.intersection(*(set(found) for _, found in by_fold))
    parts = [(rows, {k: x for k, x in found.items() if k in shared}) for rows, found in by_fold]
    if fit is not None:
        parts.append((fit.held_out_rows, head_scores(fit.held_out)))
    if point is not None:
        energies = torch.cat(list(map(energy, chunks(point.held_out))))
        parts.append((point.held_out_rows, {"energy": energies}))

    scores: Scores = {}
    blank = torch.full((len(data.targets),), torch.nan, dtype=torch.float64, device=rows.device)
    for rows, found in parts:
        for name, values in found.items():
            if name not in scores:
                scores[name] = blank.clone()
            scores[name][rows] = values
    complete = torch.stack([each.isfinite() for each in scores.values()]).all(dim=0)
    return distances, complete.nonzero()[:, 0], {k: x[complete] for k, x in scores.items()}


def _fit_distances(data: FitData, rows: Tensor) -> FeatureDistances:
    one_class = torch.zeros(len(data.targets), dtype=torch.int64, device=rows.device)
    labels = data.targets if data.classifies else one_class
    last = MahalanobisModel.fit(
        data.features,
        labels,
        rows,
        data.groups(),
        unit_length=not data.tabular,
        muted=data.calendar,
    )
    if (early := data.layers.get("early")) is not None:
        textures = MahalanobisModel.fit(early, one_class, rows, unit_length=False)
        return FeatureDistances(last=last, early=textures)
    if data.tabular:
        return FeatureDistances(last=last)
    lengths = torch.cat([_log_length(data.features[part]) for part in chunks(rows)])
    spread = lengths.std(correction=0).clamp_min(LEAST_LENGTH_SPREAD)
    return FeatureDistances(last=last, length=torch.stack([lengths.mean(), spread]))


def _log_length(features: Tensor) -> Tensor:  # (rows,)
    return features.float().square().sum(dim=1).clamp_min(1e-20).log().double() / 2
