"""Chooses the discriminative bound's prior by out-of-fold NLL, each with its own temperature."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from uqtool.heads.base import FitData
from uqtool.heads.core.calibration import Calibration, fit_calibration
from uqtool.heads.core.folds import Fold, held_out_rows
from uqtool.heads.predictions import ClassPrediction, softening
from uqtool.heads.vbll.bound import FOLD_TOLERANCE, Bound, Posterior

PRIOR_VARIANCES = (1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)
WORTHWHILE_GAIN = 1e-3  # in held-out NLL


@dataclass(frozen=True, kw_only=True)
class PriorChoice:
    prior_variance: float
    calibration: Calibration
    posteriors: list[Posterior]  # one a fold
    held_out: ClassPrediction
    nll: float


def fold_growth(data: FitData, fold: Fold) -> float:
    """A fold has fewer rows than the refit. A prior this much wider gives it logits as large."""
    return math.sqrt(len(data.targets) / len(fold.train))


def choose_prior(
    data: FitData,
    folds: list[Fold],
    bounds: list[Bound],
    held_out_logits: Callable[[int, Posterior], tuple[Tensor, Tensor]],  # a fold's, with variances
    prior_variances: Sequence[float],
    class_counts: Tensor,
    last: PriorChoice | None = None,  # to start from
) -> PriorChoice:
    """Widen the prior until the held-out NLL stops falling."""
    labels = data.targets[held_out_rows(folds)]
    best: PriorChoice | None = None

    for s in prior_variances:
        data.progress(f"prior variance {s:g}")
        posteriors, fold_logits, fold_taus = [], [], []
        for index, (fold, bound) in enumerate(zip(folds, bounds, strict=True)):
            growth = fold_growth(data, fold)
            start = last.posteriors[index] if last else None
            posteriors.append(bound.solve(s * growth, start, FOLD_TOLERANCE))
            mean, variance = held_out_logits(index, posteriors[-1])
            fold_taus.append(softening(variance / growth))
            fold_logits.append(mean / fold_taus[-1][:, None])

        logits = torch.cat(fold_logits)
        calibration = fit_calibration(logits, labels, class_counts)
        last = PriorChoice(
            prior_variance=s,
            calibration=calibration,
            posteriors=posteriors,
            held_out=ClassPrediction.split(calibration(logits), torch.cat(fold_taus)),
            nll=calibration.nll(logits, labels),
        )
        gain = best.nll - last.nll if best else math.inf
        if gain > 0:
            best = last
        if gain < WORTHWHILE_GAIN and s > 1:
            break
    assert best is not None
    return best
