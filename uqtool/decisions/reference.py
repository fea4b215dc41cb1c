"""What held-out rows looked like, kept so that a later batch can be held against them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.decisions.held_out import HeldOut
from uqtool.decisions.ood import SCORES, Scores
from uqtool.decisions.window import latest
from uqtool.errors import InputError
from uqtool.heads.base import FitData, Frozen
from uqtool.heads.core.chunks import even_sample, shared_quantiles
from uqtool.heads.predictions import ClassPrediction, NumberPrediction, as_array
from uqtool.metrics.drift import drift, largest, score_check
from uqtool.metrics.estimates import Array
from uqtool.sampling import numbered

MOST_PROBABILITIES = 2**21
MOST_ROWS = 20_000
CUT_LEVELS = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)

MOST_STEPS, TOLERANCE = 500, 1e-6
WATCHED_SCORES = ("combined", "entropy", "mahalanobis", "neighbours", "early-mahalanobis")
RISK = 0.05  # of leaving a batch whose inputs have not changed
HARMLESS_DRIFT = 0.02


class Columns(Frozen):
    """How a table's fitting rows are spread, feature by feature."""

    cuts: Tensor  # (features, levels); NaN where one would repeat another
    below: Tensor  # as `cuts`: the share of rows at or below each
    rows: Tensor  # (): as many independent rows as they are worth

    @classmethod
    def of(cls, data: FitData) -> "Columns":
        some = even_sample(len(data.features), MOST_ROWS)
        ordered = data.features[some].double().sort(dim=0).values
        count = len(ordered)
        places = [0, *(int(level * count) for level in CUT_LEVELS)]
        cuts = shared_quantiles(ordered, torch.tensor(places, device=ordered.device))
        # A category that is rarely absent has its only cut below 1.
        cuts[:, 1] = cuts[:, 0].where(cuts[:, 1] == ordered[-1], cuts[:, 1])
        cuts = cuts[:, 1:].contiguous()
        below = torch.searchsorted(ordered.T.contiguous(), cuts, right=True) / count
        cuts[:, 1:][cuts[:, 1:] == cuts[:, :-1]] = torch.nan
        sizes = data.groups()[some].bincount().double()
        return cls(cuts=cuts, below=below.double(), rows=count**2 / sizes.square().sum())


class Reference(Frozen):
    scores: Tensor  # (rows, SCORES) outlier scores; NaN for one that the model lacks
    groups: Tensor | None = None  # (rows,)
    segments: Tensor | None = None  # (rows,), by --coverage-by
    columns: Columns | None = None
    log_probs: Tensor | None = None  # (rows, classes), float32
    labels: Tensor | None = None  # (rows,)
    squared_errors: Tensor | None = None  # (rows, targets)
    variances: Tensor | None = None  # (rows, targets), as predicted
    updates: Tensor | None = None  # (rows,), as in `HeldOut`

    @classmethod
    def of(
        cls,
        data: FitData,
        prediction: object,
        scores: Scores,
        segments: Tensor | None,
        columns: Columns | None,
        most_rows: int = MOST_ROWS,
    ) -> "Reference":
        """All are of the same rows, which the head and the outlier scores were not fitted on.

        They are stored in order of their scores, so that none can be matched with its line.
        """
        blank = torch.full_like(scores["combined"], torch.nan)
        parts = {
            "scores": torch.stack([scores.get(name, blank) for name in SCORES], dim=1),
            "groups": None if data.relations.groups is None else data.groups(),
            "segments": segments,
        }
        if isinstance(prediction, ClassPrediction):
            parts |= {"log_probs": prediction.log_probs.float(), "labels": data.targets}
        elif isinstance(prediction, NumberPrediction):
            errors = (prediction.mean - data.targets).square()
            parts |= {"squared_errors": errors, "variances": prediction.std.square()}
        most = min(most_rows, MOST_PROBABILITIES // max(data.classes, 1))
        kept = torch.randperm(len(blank), generator=torch.Generator().manual_seed(data.seed))[:most]
        kept = kept.to(blank.device)
        kept = kept[scores["combined"][kept].argsort(stable=True)]
        some: Any = {name: None if x is None else x[kept] for name, x in parts.items()}
        some["groups"] = _renumbered(some["groups"])
        return cls(**some, columns=columns)

    def followed_by(self, new: "Reference", update: int) -> "Reference":
        """Add the rows of an update."""
        first, second = dict(self.named_buffers(recurse=False)), dict(new.named_buffers())
        places = torch.arange(len(self.scores) + len(new.scores), device=self.scores.device)
        old, added = places[: len(self.scores)], places[: len(new.scores)]
        first = {"updates": 0 * old, "groups": old} | first
        second["updates"] = torch.full_like(added, update)
        second["groups"] = second.get("groups", added) + len(old)
        first["scores"] = pad(self.scores, (0, len(SCORES) - self.scores.shape[1]), value=torch.nan)
        joined = {k: torch.cat([x, second[k]]) for k, x in first.items() if k in second}
        return self._of_tensors(joined)

    def latest(self, rows: int) -> "Reference":
        assert self.updates is not None
        classes = 1 if self.log_probs is None else self.log_probs.shape[1]
        kept = latest(self.updates, min(rows, MOST_PROBABILITIES // classes))
        return self._of_tensors({k: x[kept] for k, x in self.named_buffers(recurse=False)})

    def _of_tensors(self, found: dict[str, Tensor]) -> "Reference":
        order = found["scores"][:, 0].argsort(stable=True)
        some: Any = {name: x[order] for name, x in found.items()}
        is_grouped = "groups" in found and len(found["groups"].unique()) < len(order)
        some["groups"] = _renumbered(some["groups"]) if is_grouped else None
        return Reference(**some, columns=self.columns)

    def score(self, name: str) -> Tensor | None:  # (rows,)
        place = SCORES.index(name)
        absent = place >= self.scores.shape[1] or bool(self.scores[0, place].isnan())
        return None if absent else self.scores[:, place]

    @property
    def class_mix(self) -> Tensor:  # (classes,)
        """The mix that the head's probabilities assume."""
        assert self.log_probs is not None
        return self.log_probs.double().exp().mean(dim=0).clamp_min(1e-12)

    def thinned(self, shift: Tensor | None) -> tuple[ClassPrediction, Array]:
        """Return the adapted predictions of the rows that are kept under another class mix.

        `shift` is each class's log of new share over old. Rejection sampling leaves rows that are
        exchangeable with the new ones, so every guarantee is given as usual, from fewer rows.
        """
        assert self.log_probs is not None and self.labels is not None
        if shift is None:
            return ClassPrediction(log_probs=self.log_probs.double()), np.arange(len(self.labels))
        weights = shift.exp()[self.labels]
        draws = torch.rand(len(weights), generator=torch.Generator().manual_seed(0))
        kept = np.flatnonzero(as_array(draws.to(weights) * weights.max() <= weights))
        return ClassPrediction.from_logits(self.log_probs[kept].double() + shift), kept

    def under(self, shift: Tensor, known: Tensor | None, thresholds: Tensor) -> HeldOut:
        """Return how the `thinned` rows did."""
        assert self.labels is not None
        prediction, kept = self.thinned(shift)
        groups, segments = (x if x is None else x[kept] for x in (self.groups, self.segments))
        flagged = self.scores[kept] > thresholds[: self.scores.shape[1]]
        more = {"groups": groups, "segments": segments, "flagged": flagged, "known": known}
        return HeldOut.of_rows(prediction, self.labels[kept], **more).to(shift.device)


def _renumbered(groups: Tensor | None) -> Tensor | None:
    return None if groups is None else groups.new_tensor(numbered(as_array(groups)))


def required(reference: Reference | None, what: str) -> Reference:
    if reference is None:
        raise InputError(f"{what} needs what only a newer checkpoint stores. Fit it again.")
    return reference


def estimate_mix(
    log_probs: Tensor,  # (rows, classes)
    assumed: Tensor,  # (classes,)
    pseudo_rows: float = 0,
) -> Tensor:
    """Run EM, with pseudo-rows of the assumed mix: at least as many as there are classes."""
    likelihoods, mix = log_probs.double().exp() / assumed, assumed
    pseudo_rows = max(pseudo_rows, len(mix))
    for _ in range(MOST_STEPS):
        counts = mix * ((1 / (likelihoods @ mix)) @ likelihoods)
        before, mix = mix, (counts + pseudo_rows * assumed) / (len(log_probs) + pseudo_rows)
        if (mix - before).abs().max() < TOLERANCE:
            break
    return mix


def pseudo_rows_for(log_probs: Tensor, reference: Reference) -> float:
    """Return the Dirichlet prior's weight that would spread the classes' shares as they are.

    With many classes and few rows of each, following their chance counts costs more than it gains.
    """
    assert reference.log_probs is not None
    assumed, variance = reference.class_mix, reference.log_probs.double().exp().var(dim=0) + 1e-12
    rows, gaps = len(log_probs), log_probs.exp().mean(dim=0) - assumed
    excess = float((rows * gaps.square() / variance).mean()) - 1
    information = float((variance / (assumed * (1 - assumed)).clamp_min(1e-12)).clamp(max=1).mean())
    return rows * information / max(excess, 1e-3)


def mix_errors(log_probs: Tensor, assumed: Tensor, mix: Tensor) -> Tensor:  # (classes,)
    """Return each share's standard error, from the curvature of the likelihood."""
    likelihoods = log_probs.double().exp() / assumed
    slopes = likelihoods / (likelihoods @ mix)[:, None]
    covariance = torch.linalg.inv(slopes.T @ slopes + torch.diag(len(mix) * assumed / mix.square()))
    along = covariance.sum(dim=1)  # the shares sum to one
    return (covariance.diagonal() - along.square() / along.sum()).clamp_min(0).sqrt()


def only_the_mix_changed(reference: Reference, scores: Scores, mix: Tensor) -> bool:
    """EM reads a model's new mistakes as a new mix, so the rows must still look as they did."""
    assert reference.labels is not None
    weights = (mix / reference.class_mix)[reference.labels].cpu().numpy()
    own = None if reference.groups is None else reference.groups.cpu().numpy()
    checks = {
        name: score_check(usual.cpu().numpy(), scores[name].cpu().numpy(), (own, None), weights)
        for name in WATCHED_SCORES
        if name in scores and (usual := reference.score(name)) is not None
    }
    return bool(largest([*drift(checks, 0, RISK).values()])["low"] <= HARMLESS_DRIFT)
