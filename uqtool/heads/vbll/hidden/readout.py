"""Bayesian linear regression on design matrices whose last column is the constant 1.

y = wᵀφ + ε, with w ~ N(0, σ²/ρ·I), an all but flat prior on the intercept, and
ε ~ N(0, σ²/λ). Each row's weight λ is 1 for Gaussian noise and Gamma(ν/2, ν/2) for Student-t.
Leading axes hold independent problems. Targets are standardised, and everything is float64.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from uqtool.errors import FitError
from uqtool.heads.base import Frozen
from uqtool.heads.predictions import GaussianPrediction, student_nll

INTERCEPT_RIDGE = 1e-6
LOG_RIDGE_RANGE = (-14.0, 14.0)
DOFS = (1.0, 1.4, 2.0, 2.8, 4.0, 5.6, 8.0, 16.0, 32.0, 100.0)
LEAST_NOISE = 1e-10
MAX_ROUNDS = 30
TOLERANCE = 0.02  # on the change in log σ² and log ρ


class Readout(Frozen):
    """One Gaussian posterior for each target and each draw of the layer below."""

    weights: Tensor  # (draws, targets, columns, 1)
    root: Tensor  # (draws, targets, columns, columns), R with covariance RRᵀ
    noise_variance: Tensor  # (draws, targets, 1)

    def forward(self, design: Tensor) -> GaussianPrediction:  # (draws, rows, columns)
        """Match the moments of the mixture over draws."""
        means = (design[:, None] @ self.weights)[..., 0]
        variances = (design[:, None] @ self.root).square().sum(dim=-1)
        mean = means.mean(dim=0)
        return GaussianPrediction(
            mean=mean.T,
            aleatoric=self.noise_variance.mean(dim=0).expand_as(mean).T,
            epistemic=(variances + (means - mean).square()).mean(dim=0).T,
        )


@dataclass(frozen=True, kw_only=True)
class Evidence:
    loss: Tensor  # (...,), −log p(y | Φ, ρ), differentiable in Φ and ρ
    squares: Tensor  # (..., rows), each row's largest squared residual over σ²


def evidence(
    design: Tensor,  # (..., rows, columns)
    targets: Tensor,  # (rows, targets)
    row_weights: Tensor,  # (..., rows); 0 leaves a row out
    log_ridge: Tensor,  # (...,)
) -> Evidence:
    """Integrate the weights out, with each target's σ² at its best."""
    columns, count = design.shape[-1], targets.shape[1]
    with torch.no_grad():
        ridge = _ridges(log_ridge, columns)
        weighted = design * row_weights[..., None]
        factor = _factorise(weighted.mT @ design, ridge)
        inverse = torch.cholesky_inverse(factor)
        weights = inverse @ (weighted.mT @ targets)
        residuals = targets - design @ weights
        pulls = row_weights[..., None] * residuals
        penalties = ridge[..., None] * weights.square()
        rows = ((row_weights > 0).sum(dim=-1, keepdim=True) - 1).clamp_min(1)
        noise = ((pulls * residuals).sum(dim=-2) + penalties.sum(dim=-2)) / rows + LEAST_NOISE
        complexity = _diagonal(factor).log().sum(dim=-1) - (columns - 1) * log_ridge / 2
        value = (rows * (noise.log() + math.log(2 * math.pi) + 1) / 2).sum(dim=-1)
        value += count * complexity

        # By hand, the gradients cost one more product; through the factorisation, several.
        noise = noise[..., None, :]
        by_design = (weighted @ (count * inverse)).sub_((pulls / noise) @ weights.mT)
        by_ridge = count * (ridge * _diagonal(inverse) - 1) + (penalties / noise).sum(dim=-1)
    tangent = torch.linalg.vecdot(design.flatten(-2), by_design.flatten(-2))
    tangent = tangent + log_ridge * by_ridge[..., :-1].sum(dim=-1) / 2
    return Evidence(
        loss=value + (tangent - tangent.detach()), squares=(residuals.square() / noise).amax(dim=-1)
    )


def solve(
    design: Tensor,  # (draws, rows, columns)
    targets: Tensor,  # (rows, targets)
    log_ridge: Tensor,  # where to start
    *,
    student: bool,
) -> Readout:
    """Alternate between q(w), MacKay's updates of σ² and ρ, and for Student-t noise q(λ) and ν."""
    design, y = design[:, None], targets.T
    log_ridge = log_ridge.expand(len(design), len(y))
    scales, columns, previous = torch.ones_like(y), design.shape[-1], None
    gram = None if student else design.mT @ design

    for _ in range(MAX_ROUNDS):
        ridge = _ridges(log_ridge, columns)
        factor = _factorise((design.mT * scales[:, None]) @ design if gram is None else gram, ridge)
        identity = torch.eye(columns, dtype=factor.dtype, device=factor.device)
        root = torch.linalg.solve_triangular(factor, identity, upper=False).mT
        weights = root @ (root.mT @ (design.mT @ (scales * y)[..., None]))
        squares = (y - (design @ weights)[..., 0]).square()  # (draws, targets, rows)
        used = columns - (ridge * root.square().sum(dim=-1)).sum(dim=-1)  # effective parameters
        free = (y.shape[1] - used).clamp_min(1e-6) * scales.mean(dim=-1)
        noise = ((scales * squares).sum(dim=-1) / free).clamp_min(LEAST_NOISE)
        size = weights[..., :-1, 0].square().sum(dim=-1).clamp_min(1e-30)
        log_ridge = ((used - 1).clamp_min(1e-12) * noise / size).log().clamp(*LOG_RIDGE_RANGE)
        if student:
            expected = squares / noise[..., None] + (design @ root).square().sum(dim=-1)
            scales = _row_weights(expected.mean(dim=0))

        state = torch.stack([noise.log(), log_ridge])
        if previous is not None and (state - previous).abs().max() < TOLERANCE:
            break
        previous = state

    noise = noise[..., None]
    return Readout(weights=weights, root=root * noise[..., None].sqrt(), noise_variance=noise)


def _row_weights(squares: Tensor) -> Tensor:  # (targets, rows) of E[ε²]/σ²
    """Return E[λ] at the ν that maximises the bound."""
    dofs = squares.new_tensor(DOFS)
    dof = dofs[student_nll(squares, dofs[:, None, None]).sum(dim=-1).argmin(dim=0)]
    return (dof[:, None] + 1) / (dof[:, None] + squares)


def _ridges(log_ridge: Tensor, columns: int) -> Tensor:  # (...,) -> (..., columns)
    ridge = log_ridge.exp()[..., None].expand(*log_ridge.shape, columns - 1)
    return torch.nn.functional.pad(ridge, (0, 1), value=INTERCEPT_RIDGE)


def _factorise(gram: Tensor, ridge: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(gram + torch.diag_embed(ridge))
    if failed.any():
        raise FitError(
            "The last layer's posterior cannot be factorised. Check the data for huge values, "
            "or use --hidden none --noise gaussian."
        )
    return factor


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)
