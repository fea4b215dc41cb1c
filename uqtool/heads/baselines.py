"""The plain alternatives that every report shows: a cross-validated probe, and a temperature."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from uqtool.heads.base import Fit, FitData, Head, Linear
from uqtool.heads.core.calibration import fit_calibration
from uqtool.heads.core.chunks import chunks
from uqtool.heads.core.coordinates import Block, Coordinates, Design, Scaler
from uqtool.heads.core.folds import held_out_rows, is_large, make_folds, scored_rows, search_rows
from uqtool.heads.core.footprint import check_linear_fit
from uqtool.heads.core.ridge import RidgePath
from uqtool.heads.core.solvers import Sweeps, blocks_of, lbfgs
from uqtool.heads.predictions import ClassPrediction, GaussianPrediction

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

    return lbfgs(objective, start / unit, tolerance) * unit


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


class SoftmaxHead(Head):
    kind = "softmax"

    layer: Linear
    inverse_temperature: Tensor

    def forward(self, features: Tensor) -> ClassPrediction:
        return ClassPrediction.from_logits(self.layer(features).double() * self.inverse_temperature)


class ConstantNoiseHead(Head):
    kind = "constant-noise"

    layer: Linear
    noise_variance: Tensor  # (targets,)

    def forward(self, features: Tensor) -> GaussianPrediction:
        mean = self.layer(features).double()
        return GaussianPrediction(mean=mean, aleatoric=self.noise_variance.expand_as(mean))


def unscaled(layer: Linear) -> SoftmaxHead:
    return SoftmaxHead(
        layer=layer, inverse_temperature=layer.bias.new_ones((), dtype=torch.float64)
    )


def fit_baselines(data: FitData, point: PointEstimate | None = None) -> tuple[Head, Fit]:
    """Return the point estimate as it is, and rescaled on held-out rows."""
    point = point or point_estimate(data)
    if data.classifies:
        return unscaled(point.layer), _scale_logits(data, point)
    fitted = torch.cat([point.layer(part) for part in chunks(data.features)])
    noise = _mean_square(data.targets - fitted, data.targets)
    return ConstantNoiseHead(layer=point.layer, noise_variance=noise), _scale_noise(data, point)


def fit_temperature(data: FitData) -> Fit:
    return fit_baselines(data)[1]


def _scale_logits(data: FitData, point: PointEstimate) -> Fit:
    labels = data.targets[point.held_out_rows]
    scale = fit_calibration(point.held_out, labels).inverse_temperature
    if bool((point.held_out.argmax(dim=1) == labels).all()):
        scale = scale.clamp_min(1)  # rows with no mistakes are no reason to soften
    return Fit(
        head=SoftmaxHead(layer=point.layer, inverse_temperature=scale),
        held_out_rows=point.held_out_rows,
        held_out=ClassPrediction.from_logits(point.held_out.double() * scale),
        details={"temperature": 1 / float(scale)},
    )


def _scale_noise(data: FitData, point: PointEstimate) -> Fit:
    mean = point.held_out.double()
    noise = _mean_square(data.targets[point.held_out_rows] - mean, data.targets)
    return Fit(
        head=ConstantNoiseHead(layer=point.layer, noise_variance=noise),
        held_out_rows=point.held_out_rows,
        held_out=GaussianPrediction(mean=mean, aleatoric=noise.expand_as(mean)),
        details={"noise_std": noise.sqrt().tolist()},
    )


def _mean_square(residuals: Tensor, targets: Tensor) -> Tensor:
    # The floor keeps the density of an exact fit finite.
    return residuals.square().mean(dim=0).clamp_min(1e-12 * targets.var(dim=0))
