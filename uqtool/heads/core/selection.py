"""Choosing between fits on their held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uqtool.heads.base import Fit, FitData
from uqtool.heads.predictions import NumberPrediction
from uqtool.metrics.estimates import design_effect

SMALLEST_GAIN = 0.005  # in NLL; anything less is a tie, however many rows agree
NOTABLE_LOSS = 0.1  # as a share of the squared error


@dataclass(frozen=True, kw_only=True)
class Standing:
    nll: float
    gap: float  # above the lowest NLL
    gap_error: float  # its paired standard error

    @property
    def ties_with_best(self) -> bool:
        return self.gap <= max(SMALLEST_GAIN, self.gap_error)


def standings(data: FitData, fits: Sequence[Fit], metric: str = "nll") -> list[Standing]:
    """Score the fits on the rows that all of them held out."""
    votes = torch.cat([fit.held_out_rows for fit in fits]).bincount(minlength=len(data.targets))
    losses = torch.stack([_row_losses(data, fit, metric)[votes == len(fits)] for fit in fits])
    gaps = losses - losses[losses.mean(dim=1).argmin()]
    groups = data.relations.take((votes == len(fits)).nonzero()[:, 0].cpu().numpy()).groups
    inflation = gaps.new_tensor([design_effect(each, groups) for each in gaps.cpu().numpy()])
    errors = gaps.std(dim=1) * (inflation / losses.shape[1]).sqrt()
    return [
        Standing(nll=float(loss.mean()), gap=float(gap.mean()), gap_error=float(error))
        for loss, gap, error in zip(losses, gaps, errors, strict=True)
    ]


def simplest_best(data: FitData, fits: Sequence[Fit]) -> Fit:
    """Return the first fit that ties with the best. List the simpler ones first."""
    ranked = zip(fits, standings(data, fits), strict=True)
    return next(fit for fit, standing in ranked if standing.ties_with_best)


def unless_beaten(data: FitData, fit: Fit, baseline: Fit, metric: str = "nll") -> Fit:
    """Return the baseline if the head lost to it on held-out rows, by more than a negligible sum.

    A tie goes to the head, which also says what part of its doubt is epistemic.
    """
    ours, theirs = standings(data, [fit, baseline], metric)
    negligible = SMALLEST_GAIN * (1 if metric == "nll" else theirs.nll)
    figures = {f"held_out_{metric}": ours.nll, f"baseline_{metric}": theirs.nll}
    if ours.gap <= min(negligible, ours.gap_error):
        return replace(fit, details=fit.details | figures)
    return replace(baseline, details=baseline.details | figures | {"kept_baseline": True})


def has_worse_means(data: FitData, fit: Fit, other: Fit, errors: float = 0) -> bool:
    """NLL can gain by the spread alone. The loss must also exceed so many standard errors."""
    squares = data.targets.new_full((2, len(data.targets)), torch.nan)
    for row, each in zip(squares, (fit, other), strict=True):
        assert isinstance(each.held_out, NumberPrediction)
        misses = (data.targets[each.held_out_rows] - each.held_out.mean) / data.targets.std(dim=0)
        row[each.held_out_rows] = misses.square().mean(dim=1)
    ours, theirs = squares[:, squares.isfinite().all(dim=0)]
    error = (ours - theirs).std() / len(ours) ** 0.5
    return bool((ours - theirs).mean() > max(errors * error, NOTABLE_LOSS * theirs.mean()))


def _row_losses(data: FitData, fit: Fit, metric: str) -> Tensor:  # (rows,), zero if not held out
    nll = getattr(fit.held_out, metric)(data.targets[fit.held_out_rows])
    nll = nll.view(len(nll), -1).mean(dim=1)
    return nll.new_zeros(len(data.targets)).index_put_((fit.held_out_rows,), nll)
