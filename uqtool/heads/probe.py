"""Plain linear probes, regularised by cross-validation: what a user would fit without uqtool."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from uqtool.heads.base import FitData, Linear
from uqtool.heads.core import lbfgs
from uqtool.heads.core.coordinates import Coordinates, Scaler
from uqtool.heads.core.design import Block, Design
from uqtool.heads.core.folds import held_out_rows, is_large, make_folds, scored_rows, search_rows
from uqtool.heads.core.memory import check_linear_fit
from uqtool.heads.core.ridge import RidgePath
from uqtool.heads.core.sweeps import Sweeps, blocks_of

PRIOR_VARIANCES = tuple(10 ** (power / 2) for power in range(-2, 11))  # scikit-learn's C
WORTHWHILE_GAIN = 1e-4  # in held-out NLL
TOLERANCE = 1e-6
LARGE_TOLERANCE = 1e-3  # with very many rows, a pass costs more than its last digits are worth


@dataclass(frozen=True, kw_only=True)
class PointEstimate:
    layer: Linear
    held_out_rows: Tensor
    held_out: Tensor  # (held-out rows, outputs): logits, or predicted values
    fold_layers: tuple[Linear, ...] = ()  # a logistic probe's, in the order of `make_folds`


def point_estimate(data: FitData) -> PointEstimate:
    """Return the checkpoint's own head where it applies, else a probe."""
    if data.own_head is None:
        check_linear_fit(data)
        return _logistic_probe(data) if data.classifies else _ridge_probe(data)
    rows = scored_rows(data)
    outputs = data.own_head(data.features[rows])
    return PointEstimate(layer=data.own_head, held_out_rows=rows, held_out=outputs)


def solve_logistic(blocks: Iterable[Block], s: float, start: Tensor, tolerance: float) -> Tensor:
    """Minimise the summed cross-entropy plus ‖W‖²/2s over W: (classes, columns of z)."""
    if isinstance(blocks, Sweeps):
        return blocks.descend(start, s, lambda block, at: (block.z @ at.T).softmax(dim=1).T)
    class_sums, curvature = torch.zeros_like(start), torch.full_like(start, 1 / s)
    for block in blocks:
        class_sums.index_add_(0, block.labels, block.z)
        probs = (block.z @ start.T).softmax(dim=1).T
        curvature.addmm_(probs * (1 - probs), block.squares)
    unit = curvature.rsqrt()

    def objective(point: Tensor) -> tuple[float, Tensor]:
        weights = point * unit
        value = weights.square().sum(dtype=torch.float64) / (2 * s)
        gradient = weights / s - class_sums
        for block in blocks:
            log_probs = (block.z @ weights.T).log_softmax(dim=1)
            value -= log_probs.gather(1, block.labels[:, None]).sum(dtype=torch.float64)
            gradient.addmm_(log_probs.exp_().T, block.z)
        return float(value), gradient * unit

    return lbfgs.minimise(objective, start / unit, tolerance) * unit


def _logistic_probe(data: FitData) -> PointEstimate:
    scaler = Scaler.fit(data.features, tabular=data.tabular, unit_length=False)
    design = Design(data, Coordinates.fit(data.features, scaler))
    folds = make_folds(data)
    rows, large = held_out_rows(folds), is_large(folds[0])
    tolerance = LARGE_TOLERANCE if large else TOLERANCE
    training = [blocks_of(design, search_rows(data, fold)) for fold in folds]
    held_out = [design.project(fold.held_out)[0] for fold in folds]

    def logits(weights: list[Tensor]) -> Tensor:
        return torch.cat([z @ each.T for z, each in zip(held_out, weights, strict=True)])

    best = [design.z.new_zeros(data.classes, design.z.shape[1]) for _ in folds]
    best_nll = float("inf")
    for s in PRIOR_VARIANCES:
        data.progress(f"linear probe, C = {s:.3g}")
        weights = [
            solve_logistic(blocks, s, start, tolerance)
            for blocks, start in zip(training, best, strict=True)
        ]
        nll = float(cross_entropy(logits(weights), data.targets[rows]))
        if nll > best_nll - WORTHWHILE_GAIN:
            break
        best, best_nll, best_s = weights, nll, s

    data.progress("linear probe, refitting on all rows")
    if large:
        best = [
            solve_logistic(blocks_of(design, fold.train), best_s, start, tolerance)
            for fold, start in zip(folds, best, strict=True)
        ]
    solution = solve_logistic(blocks_of(design), best_s, best[0], tolerance)
    layer, *fold_layers = (_on_raw_features(design, each) for each in (solution, *best))
    return PointEstimate(
        layer=layer, held_out_rows=rows, held_out=logits(best), fold_layers=tuple(fold_layers)
    )


def _on_raw_features(design: Design, solution: Tensor) -> Linear:
    scaler, dtype = design.coordinates.scaler, design.data.features.dtype
    weight = solution[:, :-1].double() @ design.coordinates.basis.double().T / scaler.scale
    bias = solution[:, -1] - weight @ scaler.centre.double()
    if scaler.columns is not None:
        weight = weight / scaler.columns.deviation
        bias = bias - weight @ scaler.columns.mean
    return Linear(weight=weight.to(dtype), bias=bias.to(dtype))


def _ridge_probe(data: FitData) -> PointEstimate:
    path = RidgePath(data)
    ridge = path.best_ridge(lambda ridge: path.held_out(ridge)[0].square().mean(dim=0))
    weight = (path.basis @ path.weights(ridge)).T / path.columns.deviation
    return PointEstimate(
        layer=Linear(weight=weight, bias=path.intercept - weight @ path.columns.mean),
        held_out_rows=path.scored,
        held_out=data.targets[path.scored] - path.held_out(ridge)[0],
    )
