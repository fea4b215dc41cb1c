"""The ways to fit one head: on the last layer, on it with class names, and on weighted depths."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from uqtool.errors import FitError, InputError
from uqtool.heads.base import Fit, FitData, Fitter
from uqtool.heads.core.chunks import chunks
from uqtool.heads.core.folds import held_out_for, held_out_rows, make_folds
from uqtool.heads.depth.fusion import (
    Blocks,
    BlockScaler,
    Fusion,
    block_weights,
    evidence_rows,
    unit,
)
from uqtool.heads.depth.head import BlockWidths
from uqtool.heads.predictions import ClassPrediction, concatenate
from uqtool.heads.vbll.hurdle import HurdleHead

SAMPLE_ROWS = 5_000  # on which the basis is fitted
RANK, LARGEST_RANK = 1_024, 2_048
MANY_ROWS = 20_000  # from which the rank follows the last layer's width
FEW_ROWS_A_CLASS = 10
LEAST_NAME_RANK = 0.75  # 0.5 is chance
# With fewer, weights chosen on all the rows flatter the held-out ones enough to cost coverage.
CROSS_FITTED_GROUPS, CROSS_FITTED_ROWS = 250, 2_000


class Extra(NamedTuple):
    """Further inputs that went through the backbone."""

    last: Tensor
    depths: Tensor
    origin: Tensor  # a name's class, or the fitting row that a copy was made from


def _in_memory(rows: int, like: Tensor) -> Tensor:
    return like.new_empty(rows, like.shape[1])


@dataclass(frozen=True, kw_only=True)
class Depths:
    layout: BlockWidths  # of `FitData.layers["depths"]`
    names: Extra | None = None
    copies: Extra | None = None  # without them, there is no second head
    kinds: Tensor | None = None  # (copies, 2): of damage in each, by number
    allocate: Callable[[int, Tensor], Tensor] = _in_memory

    def blocks(self, data: FitData, rows: Tensor) -> Blocks:
        return [each[rows] for each in self.layout(data.features, data.layers["depths"])]


@dataclass(frozen=True)
class Candidate:
    fit: Fit
    data: FitData  # as the head saw it
    fusion: Fusion | None = None
    refit: "Callable[[Tensor], Candidate] | None" = None  # on these rows, to be cross-fitted

    def inputs(self, blocks: Blocks) -> Tensor:
        return self.fusion(blocks) if self.fusion else blocks[0]


Recipe = Callable[[FitData], Candidate]


def fit_candidates(data: FitData, fitter: Fitter, depths: Depths) -> list[Candidate]:
    """The last layer's comes first."""
    recipes = _fusing_recipes(data, fitter, depths)
    is_small = len(data.targets) <= CROSS_FITTED_ROWS and data.groups().max() < CROSS_FITTED_GROUPS
    fits = 1 + len(recipes) + (len(make_folds(data)) if recipes and is_small else 0)
    budget = data.settings.time_budget / fits  # `auto` has one for them all
    data = data.with_settings(time_budget=budget)
    found = [Candidate(fitter(data), data)]
    for recipe in recipes:
        with suppress(InputError, FitError):  # too large: the last layer's head stands
            each = recipe(data)
            if is_small and recipe is recipes[-1] and not isinstance(each.fit.head, HurdleHead):
                each = replace(each, refit=lambda rows: recipes[-1](data.take(rows)))
            found.append(each)
    return found


def sample_rows(data: FitData) -> Tensor:
    order = np.random.default_rng(data.seed).permutation(len(data.targets))
    return torch.from_numpy(order[:SAMPLE_ROWS]).to(data.targets.device)


def _fusing_recipes(data: FitData, fitter: Fitter, depths: Depths) -> list[Recipe]:
    # The folds cannot see what it would cost to forget a class that only the model's head knows.
    knows_more = data.classifies and data.own_head and (data.groups_by_class() < 2).any()
    if knows_more or data.settings.prior_centre == "checkpoint":
        return []
    names = depths.names if depths.names and _are_meaningful(data, depths, depths.names) else None
    fused = partial(_fit_fused, fitter, depths, names)
    if names and len(data.targets) <= FEW_ROWS_A_CLASS * len(names.origin):
        return [partial(fused, False), partial(fused, True)]
    return [partial(fused, True)]


def _are_meaningful(data: FitData, depths: Depths, names: Extra) -> bool:
    """Say whether, for a class's rows, its own name ranks well above the others."""
    some = evidence_rows(data)
    blocks = depths.blocks(data, some)
    scaler = BlockScaler.fit(blocks, blocks[0].new_ones(len(blocks)))
    rows, spelt = scaler(blocks), scaler(depths.layout(names.last, names.depths))
    members = (names.origin[:, None] == data.targets[some]).float()
    present = members.any(dim=1)
    centres = unit(members[present] @ rows)
    scores = (centres - centres.mean(dim=0)) @ unit(spelt - spelt.mean(dim=0)).T
    beaten = (scores < scores[:, present].diagonal()[:, None]).sum(dim=1) / (len(spelt) - 1)
    return bool(beaten.mean() >= LEAST_NAME_RANK)


def _fit_fused(
    fitter: Fitter, depths: Depths, names: Extra | None, is_deep: bool, data: FitData
) -> Candidate:
    data.progress("weighing the depths")
    weights = torch.eye(len(depths.layout.widths) + 1, device=data.targets.device)[0]
    if is_deep:
        rows = evidence_rows(data)
        blocks = depths.blocks(data, rows)
        parts = BlockScaler.fit(blocks, torch.ones_like(weights)).parts(blocks)
        weights = block_weights(parts, data.targets[rows])
    fusion, fused = _fuse(data, depths, weights, names)
    return Candidate(fitter(fused), fused, fusion)


def _fuse(
    data: FitData, depths: Depths, weights: Tensor, names: Extra | None
) -> tuple[Fusion, FitData]:
    (count, width), sample = data.features.shape, sample_rows(data)
    last, values = data.features[sample], data.layers["depths"][sample]
    if names is not None:
        last, values = torch.cat([last, names.last]), torch.cat([values, names.depths])
    rank = RANK if count < MANY_ROWS else min(max(RANK, width), LARGEST_RANK)
    fusion, known = Fusion.fit(depths.layout(last, values), weights, rank)

    prior_rows = len(known) - len(sample)
    features = depths.allocate(count + prior_rows, known)
    features[sample], features[count:] = known[: len(sample)], known[len(sample) :]
    others = data.all_rows()[~torch.isin(data.all_rows(), sample)]
    for rows in chunks(others) if len(others) else ():
        features[rows] = fusion(depths.blocks(data, rows))
        features[rows, -1] = 0
    targets = data.targets if names is None else torch.cat([data.targets, names.origin])
    changes: dict[str, Any] = {"layers": {}, "own_head": None, "is_fused": True}
    return fusion, replace(
        data, features=features, targets=targets, prior_rows=prior_rows, **changes
    )


def cross_fitted(data: FitData, depths: Depths, whole: Candidate) -> Candidate:
    """Predict each fold with weights that were chosen without it, as surely as `whole` would.

    This sets thresholds, but does not choose: so noisy a score passed over most real gains.
    """
    if whole.refit is None:
        return whole
    folds, parts = make_folds(data), []
    for fold in folds:
        usual = held_out_for(whole.fit, fold.held_out)
        try:
            refitted = whole.refit(fold.train)
            fresh = refitted.fit.head(refitted.inputs(depths.blocks(data, fold.held_out)))
        except (InputError, FitError):  # too few rows for the fold to have folds
            fresh = usual
        if isinstance(usual, ClassPrediction) and isinstance(fresh, ClassPrediction):
            spreads = [each.log_probs.var(dim=1).mean().sqrt() + 1e-12 for each in (usual, fresh)]
            log_probs = (fresh.log_probs * spreads[0] / spreads[1]).log_softmax(dim=1)
            parts.append(replace(usual, log_probs=log_probs))
        else:
            parts.append(replace(usual, mean=fresh.mean))
    fit = replace(whole.fit, held_out_rows=held_out_rows(folds), held_out=concatenate(parts))
    return replace(whole, fit=fit)
