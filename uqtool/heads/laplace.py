"""The last-layer Laplace approximation, around the checkpoint's own head or a probe.

For classes the curvature is Kronecker-factored, (Σ x xᵀ) ⊗ mean(diag p − p pᵀ), with the bias as
a block of its own. For numbers it is exact. The prior is N(0, I/δ).
"""

import math

import scipy
import torch
from torch import Tensor

from uqtool.heads.base import Fit, FitData, Frozen, Head, Linear
from uqtool.heads.baselines import point_estimate
from uqtool.heads.core.calibration import Calibration, fit_calibration
from uqtool.heads.core.chunks import chunks, gram
from uqtool.heads.core.coordinates import Standardiser
from uqtool.heads.core.folds import held_out_rows, make_folds
from uqtool.heads.core.footprint import check_linear_fit, require_memory, require_square_matrices
from uqtool.heads.core.ridge import RidgePath
from uqtool.heads.predictions import ClassPrediction, GaussianPrediction, softening
from uqtool.heads.vbll.regression import RegressionHead

LOG_PRECISION_RANGE = (-60.0, 60.0)
TIGHTENINGS = (1.0, 10.0, 100.0, 1000.0)  # of the prior that the evidence chooses
WORTHWHILE_GAIN = 2e-3  # in held-out NLL
NOISE_ROUNDS = 10


class LogitVariance(Frozen):
    """The diagonal of J·Σ·Jᵀ, which the factors give without the Jacobian J."""

    columns: Standardiser | None  # for tables
    basis: Tensor  # (width, width), the eigenvectors of Σ x xᵀ
    weight_variance: Tensor  # (width, classes), in the basis
    bias_variance: Tensor  # (classes,)

    def forward(self, features: Tensor) -> Tensor:  # (rows, width) -> (rows, classes)
        rotated = _inputs(self.columns, features).float() @ self.basis
        return rotated.square() @ self.weight_variance + self.bias_variance


class LaplaceHead(Head):
    kind = "laplace"

    mode: Linear
    variance: LogitVariance
    calibration: Calibration

    def forward(self, features: Tensor) -> ClassPrediction:
        variance = self.variance(features)
        logits = probit(self.mode(features), variance)
        return ClassPrediction.split(self.calibration(logits), softening(variance))


def probit(mean: Tensor, variance: Tensor) -> Tensor:
    return mean / (1 + math.pi / 8 * variance).sqrt()


def _inputs(columns: Standardiser | None, features: Tensor) -> Tensor:
    return features.double() if columns is None else columns(features)


class Curvature:
    """Both Kronecker factors on a set of rows, decomposed once for every prior."""

    def __init__(
        self, features: Tensor, rows: Tensor, mode: Linear, columns: Standardiser | None
    ) -> None:
        self.mode, self.columns, self.rows = mode, columns, len(rows)
        inputs = gram(_inputs(columns, features[part]) for part in chunks(rows))
        products = gram(mode(features[part]).double().softmax(dim=1) for part in chunks(rows))
        outputs = (torch.diag(products.sum(dim=1)) - products) / len(rows)  # since Σ_k p_k = 1
        input_values, self.input_basis = torch.linalg.eigh(inputs)
        output_values, self.output_basis = torch.linalg.eigh(outputs)
        self.input_values, self.output_values = input_values.relu(), output_values.relu()

    def evidence_precision(self) -> float:
        weight, bias = self.mode.weight.double(), self.mode.bias.double()
        if self.columns is not None:
            weight, bias = weight * self.columns.deviation, bias + weight @ self.columns.mean
        return evidence_precision(self._eigenvalues(), weight.square().sum() + bias.square().sum())

    def variance(self, precision: float) -> LogitVariance:
        variances = (1 / (self._eigenvalues() + precision) @ self.output_basis.square().T).float()
        return LogitVariance(
            columns=self.columns,
            basis=self.input_basis.float(),
            weight_variance=variances[:-1],
            bias_variance=variances[-1],
        )

    def _eigenvalues(self) -> Tensor:  # (width + 1, classes); the last row is the bias's block
        inputs = torch.nn.functional.pad(self.input_values, (0, 1), value=self.rows)
        return inputs[:, None] * self.output_values


def evidence_precision(eigenvalues: Tensor, mode_square: Tensor) -> float:
    """Maximise −δ‖w‖²/2 − ½ Σ log(1 + h/δ), which is concave in log δ."""

    def slope(log_precision: float) -> float:
        precision = math.exp(log_precision)
        return float((eigenvalues / (eigenvalues + precision)).sum() - precision * mode_square)

    low, high = LOG_PRECISION_RANGE
    if slope(low) <= 0 or slope(high) >= 0:  # no curvature at all, or a mode of zero
        return math.exp(high)
    return math.exp(scipy.optimize.brentq(slope, low, high, xtol=1e-4))


def fit_laplace_classifier(data: FitData) -> Fit:
    """Start at the evidence's prior, and tighten it while held-out rows gain by that."""
    check_linear_fit(data)
    folds, fixed = make_folds(data), data.settings.prior_precision
    require_square_matrices(data, "A laplace head", len(folds) + 4)
    needed = 8 * (len(folds) + 4) * data.classes**2
    require_memory(data, "A laplace head", needed, "Use --head vbll.")
    point = point_estimate(data)
    columns = Standardiser.fit(data.features) if data.tabular else None

    fitted: list[tuple[Curvature, float, Tensor]] = []
    for fold, mode in zip(folds, point.fold_layers or [point.layer] * len(folds), strict=True):
        data.progress(f"curvature, fold {len(fitted) + 1} of {len(folds)}")
        curvature = Curvature(data.features, fold.train, mode, columns)
        precision = fixed or curvature.evidence_precision()
        fitted.append((curvature, precision, data.features[fold.held_out]))
    rows = held_out_rows(folds)
    labels, means = data.targets[rows], torch.cat([each.mode(x) for each, _, x in fitted])

    best = None
    for tightening in TIGHTENINGS[:1] if fixed else TIGHTENINGS:
        variance = torch.cat([each.variance(delta * tightening)(x) for each, delta, x in fitted])
        logits = probit(means, variance)
        calibration = _calibrate(data, logits, labels)
        nll = calibration.nll(logits, labels)
        if best is None or nll < best[0] - WORTHWHILE_GAIN:
            held_out = ClassPrediction.split(calibration(logits), softening(variance))
            best = nll, tightening, calibration, held_out
    assert best is not None
    _, tightening, calibration, held_out = best

    data.progress("curvature on all rows")
    curvature = Curvature(data.features, data.all_rows(), point.layer, columns)
    precision = fixed or curvature.evidence_precision() * tightening
    return Fit(
        head=LaplaceHead(
            mode=point.layer, variance=curvature.variance(precision), calibration=calibration
        ),
        held_out_rows=rows,
        held_out=held_out,
        details={
            "mode": "probe" if data.own_head is None else "checkpoint",
            "prior_precision": precision,
            "temperature": calibration.temperature,
        },
    )


def _calibrate(data: FitData, logits: Tensor, labels: Tensor) -> Calibration:
    if not data.settings.prior_precision:
        return fit_calibration(logits, labels)
    zeros = logits.new_zeros(data.classes, dtype=torch.float64)
    return Calibration(inverse_temperature=zeros.new_ones(()), shift=zeros)


def fit_laplace_regression(data: FitData) -> Fit:
    """Alternate between the noise that held-out errors imply and the evidence's prior."""
    check_linear_fit(data)
    point, path = point_estimate(data), RidgePath(data)
    weights = path.basis.T @ (point.layer.weight.double() * path.columns.deviation).T
    mean = point.held_out.double()
    squares = (data.targets[path.scored] - mean).square() + 1e-12 * path.target_squares / path.rows

    noise, fixed = squares.mean(dim=0), data.settings.prior_precision
    for _ in range(NOISE_ROUNDS):
        blocks = zip((path.eigenvalues / noise).T, weights.square().sum(dim=0), strict=True)
        precision = noise.new_tensor([fixed or evidence_precision(*block) for block in blocks])
        _, leverage = path.held_out(precision * noise)
        # A row's held-out error has the variance σ²/(1 − leverage).
        noise = (squares * (1 - leverage)).mean(dim=0)

    head = RegressionHead(
        columns=path.columns,
        basis=path.basis,
        weights=weights,
        weight_variance=1 / (path.eigenvalues / noise + precision),
        intercept=point.layer.bias + point.layer.weight.double() @ path.columns.mean,
        intercept_variance=noise / path.rows,
        noise_variance=noise,
    )
    return Fit(
        head=head,
        held_out_rows=path.scored,
        held_out=GaussianPrediction(
            mean=mean, aleatoric=noise.expand_as(mean), epistemic=noise * leverage / (1 - leverage)
        ),
        details={
            "mode": "probe" if data.own_head is None else "checkpoint",
            "prior_precision": precision.tolist(),
            "noise_std": noise.sqrt().tolist(),
        },
    )
