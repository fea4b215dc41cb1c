"""Stratified folds that follow the rows' relations, and choosing between fits on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uqtool import sampling
from uqtool.errors import InputError
from uqtool.heads.base import Fit, FitData
from uqtool.heads.core.chunks import even_sample
from uqtool.heads.predictions import NumberPrediction, some_rows
from uqtool.metrics.estimates import design_effect

FEW_ROWS = 1_000
MANY_ROWS = 10_000
MOST_HELD_OUT_ROWS = 10_000  # enough to choose a prior and a temperature
MOST_SCORED_ROWS = 20_000
MOST_SEARCH_ROWS = 20_000

SMALLEST_GAIN = 0.005  # in NLL; anything less is a tie, however many rows agree
NOTABLE_LOSS = 0.1  # as a share of the squared error


@dataclass(frozen=True)
class Fold:
    train: Tensor  # row indices
    held_out: Tensor


def make_folds(data: FitData, count: int | None = None) -> list[Fold]:
    """Return five folds for few rows, three for more, and one of a fifth at most for many.

    With `holds_out_all`, many rows get three folds too. With `count`, any rows get so many.
    """
    rows, device = len(data.targets), data.targets.device
    if data.folds:
        return [Fold(*each) for each in data.folds]
    if data.prior_rows:
        prior_rows = torch.arange(rows - data.prior_rows, rows, device=device)
        plain = make_folds(data.observed())
        return [Fold(torch.cat([each.train, prior_rows]), each.held_out) for each in plain]
    is_sampled = rows > MANY_ROWS and not (data.holds_out_all or count)
    count = count or (5 if rows < FEW_ROWS or is_sampled else 3)
    wanted = (min(rows // 5, MOST_HELD_OUT_ROWS), 1) if is_sampled else (rows // 2, count)
    if later := sampling.later_folds(data.relations, *wanted):
        return [Fold(*(torch.from_numpy(each).to(device) for each in pair)) for pair in later]

    groups, order = data.groups(), _stratified(data, data.all_rows())
    # Without its only row or group, a fold would know nothing of the class.
    order = order[torch.isin(groups[order], groups[~data.lone_rows()])]
    if len(groups[order].unique()) < 2:
        raise InputError(
            "No class has two fitting rows that are unrelated, so none can be held out to "
            "calibrate on. Label more rows, or check --label-column, --task and --split-by."
        )
    if data.classifies:
        # With more folds than a class has rows, its held-out rows would always find it rare.
        count = min(count, max(2, int(data.groups_by_class()[data.targets[order]].median())))
    if data.relations.groups is None:
        count = max(min(count, len(order)), math.ceil(len(order) / MOST_HELD_OUT_ROWS) * is_sampled)
        held_out = [order[index::count] for index in range(count)]
    else:
        held_out = _deal_groups(data, order, count)
    folds = []
    for each in held_out[: 1 if is_sampled else None]:
        in_training = torch.ones(rows, dtype=torch.bool, device=device)
        in_training[each] = False
        scored = each[even_sample(len(each), MOST_HELD_OUT_ROWS)] if is_sampled else each
        folds.append(Fold(in_training.nonzero()[:, 0], scored))
    return folds


def held_out_rows(folds: list[Fold]) -> Tensor:
    return torch.cat([fold.held_out for fold in folds])


def scored_rows(data: FitData) -> Tensor:
    """Return the rows to score a head on if it needs no folds: all, unless very many or related."""
    if len(data.targets) > MOST_SCORED_ROWS or data.relations or data.folds:
        return held_out_rows(make_folds(data))
    return data.observed().all_rows()


def search_rows(data: FitData, fold: Fold) -> Tensor:
    """Thin a large fold's training rows for the search of a prior, which their number hardly moves.

    Every class keeps its share, and a row at least.
    """
    if not is_large(fold):
        return fold.train
    order = _stratified(data, fold.train)
    labels = data.targets[order]
    kept = labels != labels.roll(1)
    kept[torch.linspace(0, len(order) - 1, MOST_SEARCH_ROWS, dtype=torch.float64).long()] = True
    return order[kept].sort().values


def is_large(fold: Fold) -> bool:
    return len(fold.train) > MOST_SEARCH_ROWS


def training_masks(folds: list[Fold], rows: int) -> Tensor:  # (folds + 1, rows), boolean
    """Mark each fold's training rows, then all rows, for heads that train these fits in step."""
    masks = torch.zeros(len(folds) + 1, rows, dtype=torch.bool, device=folds[0].train.device)
    for mask, fold in zip(masks, folds, strict=False):
        mask[fold.train] = True
    masks[-1] = True
    return masks


def _deal_groups(data: FitData, rows: Tensor, count: int) -> list[Tensor]:
    strata = data.targets[rows] if data.classifies else torch.zeros_like(rows)
    relations = sampling.Relations(data.groups()[rows].cpu().numpy())
    return [rows[each] for _, each in sampling.folds(strata.tolist(), count, data.seed, relations)]


def _stratified(data: FitData, rows: Tensor) -> Tensor:
    """Shuffle the rows and group them by class, so that any even stride is a stratified sample."""
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(data.seed))
    rows = rows[order.to(rows.device)]
    return rows[data.targets[rows].argsort(stable=True)] if data.classifies else rows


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
        return fit.with_details(**figures)
    return baseline.with_details(**figures, kept_baseline=True)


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


def held_out_for(fit: Fit, rows: Tensor) -> Any:
    """A head that needs no folds holds out more rows than they do, and in another order."""
    ordered, places = fit.held_out_rows.sort()
    return some_rows(fit.held_out, places[torch.searchsorted(ordered, rows.contiguous())])


def shared_rows(first: Fit, second: Fit) -> Tensor:
    """Return the rows that both held out, in the order of the second."""
    return second.held_out_rows[torch.isin(second.held_out_rows, first.held_out_rows)]
