"""Stratified folds, on which heads choose their settings. They follow the rows' relations."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from uqtool import sampling
from uqtool.errors import InputError
from uqtool.heads.base import FitData

FEW_ROWS = 1_000
MANY_ROWS = 10_000
MOST_HELD_OUT_ROWS = 10_000  # enough to choose a prior and a temperature
MOST_SCORED_ROWS = 20_000
MOST_SEARCH_ROWS = 20_000


@dataclass(frozen=True)
class Fold:
    train: Tensor  # row indices
    held_out: Tensor


def make_folds(data: FitData) -> list[Fold]:
    """Return five folds for few rows, three for more, and one of a fifth at most for many.

    With `holds_out_all`, many rows get three folds too.
    """
    rows, device = len(data.targets), data.targets.device
    if data.folds:
        return [Fold(*each) for each in data.folds]
    if data.anchors:
        anchors = torch.arange(rows - data.anchors, rows, device=device)
        plain = make_folds(data.observed())
        return [Fold(torch.cat([each.train, anchors]), each.held_out) for each in plain]
    is_sampled = rows > MANY_ROWS and not data.holds_out_all
    count = 5 if rows < FEW_ROWS or is_sampled else 3
    wanted = (min(rows // 5, MOST_HELD_OUT_ROWS), 1) if is_sampled else (rows // 2, count)
    if later := sampling.later_folds(data.relations, *wanted):
        return [Fold(*(torch.from_numpy(each).to(device) for each in pair)) for pair in later]

    groups, order = data.groups(), _stratified(data, torch.arange(rows, device=device))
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
        step = -(-len(each) // MOST_HELD_OUT_ROWS) if is_sampled else 1
        folds.append(Fold(in_training.nonzero()[:, 0], each[::step]))
    return folds


def held_out_rows(folds: list[Fold]) -> Tensor:
    return torch.cat([fold.held_out for fold in folds])


def scored_rows(data: FitData) -> Tensor:
    """Return the rows to score a head on if it needs no folds: all, unless very many or related."""
    if len(data.targets) > MOST_SCORED_ROWS or data.relations or data.folds:
        return held_out_rows(make_folds(data))
    return torch.arange(len(data.targets) - data.anchors, device=data.targets.device)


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
