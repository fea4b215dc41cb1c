"""Ridge regression along its whole path, with its evidence and its held-out errors."""

import math
from collections.abc import Callable

import scipy
import torch
from torch import Tensor

from uqtool.heads.base import FitData
from uqtool.heads.core.chunks import chunks, column_moments, gram
from uqtool.heads.core.coordinates import Standardiser
from uqtool.heads.core.folds import Fold, make_folds, scored_rows

LOG_RIDGE_RANGE = (-18.0, 9.0)  # relative to the mean eigenvalue
LOG_RIDGE_STEP = 0.5


class RidgePath:
    """Ridge regression at any ridge ρ, from one eigendecomposition XᵀX = U diag(λ) Uᵀ."""

    def __init__(self, data: FitData) -> None:
        self.rows, width = data.features.shape
        self.columns = Standardiser.fit(data.features)
        if not data.tabular:
            self.columns.deviation = torch.ones_like(self.columns.deviation)
        self.intercept = data.targets.mean(dim=0)
        products = gram(
            torch.cat([self.columns(features), targets - self.intercept], dim=1)
            for features, targets in zip(chunks(data.features), chunks(data.targets), strict=True)
        )
        eigenvalues, self.basis = torch.linalg.eigh(products[:width, :width])
        self.eigenvalues = eigenvalues.clamp_min(0)[:, None]  # (width, 1)
        self.moments = self.basis.T @ products[:width, width:]  # (width, targets)
        self.target_squares = products.diagonal()[width:]

        self.scored = scored_rows(data)  # the rows that are held out
        self.z = self.columns(data.features[self.scored]) @ self.basis
        self.squares, self.centred = self.z.square(), data.targets[self.scored] - self.intercept
        # Leaving one row out would leave its relatives in.
        self.folds = (
            [_FoldPath(self, data, fold) for fold in make_folds(data)] if data.relations else []
        )

    def weights(self, ridge: Tensor) -> Tensor:  # (targets,) -> (width, targets)
        return self.moments / (self.eigenvalues + ridge)

    def noise_variance(self, ridge: Tensor) -> Tensor:  # (targets,)
        """Return the σ² that maximises the evidence. The floor keeps an exact fit finite."""
        total = self.target_squares * (1 + 1e-6 / self.rows)
        explained = (self.moments * self.weights(ridge)).sum(dim=0)
        return (total - explained).clamp_min(1e-12 * total + 1e-300) / (self.rows - 1)

    def negative_log_evidence(self, ridge: Tensor) -> Tensor:  # (targets,)
        """Return −log p(y | X), with σ² at its best, less a constant."""
        complexity = (self.eigenvalues / ridge).log1p().sum(dim=0)
        return ((self.rows - 1) * self.noise_variance(ridge).log() + complexity) / 2

    def held_out(self, ridge: Tensor) -> tuple[Tensor, Tensor]:  # (rows, targets) each
        """Return each scored row's residual and leverage, with its fold or itself left out."""
        if not self.folds:
            return self.leave_one_out(ridge)
        residuals, leverage = zip(*(fold.held_out(ridge) for fold in self.folds), strict=True)
        return torch.cat(residuals), torch.cat(leverage)

    def held_out_noise(self, residuals: Tensor, leverage: Tensor) -> Tensor:  # (targets,)
        """A row's held-out error has the variance σ²/(1 − leverage)."""
        floor = 1e-12 * self.target_squares / self.rows + 1e-300
        return (residuals.square() * (1 - leverage)).mean(dim=0) + floor

    def held_out_nll(self, ridge: Tensor) -> Tensor:  # (targets,), twice, and less a constant
        residuals, leverage = self.held_out(ridge)
        return self.held_out_noise(residuals, leverage).log() - (-leverage).log1p().mean(dim=0)

    def leave_one_out(self, ridge: Tensor) -> tuple[Tensor, Tensor]:  # (rows, targets) each
        """Return each scored row's residual had it been left out, and its leverage."""
        leverage = self.squares @ (1 / (self.eigenvalues + ridge)) + 1 / self.rows
        leverage = leverage.clamp_max(1 - 1e-12)
        return (self.centred - self.z @ self.weights(ridge)) / (1 - leverage), leverage

    def best_ridge(self, loss: Callable[[Tensor], Tensor]) -> Tensor:  # (targets,)
        """Minimise each target's loss: a scan, since there can be several minima, then Brent."""
        unit = self.eigenvalues.mean().clamp_min(1e-300).expand_as(self.intercept)
        low, high = LOG_RIDGE_RANGE
        grid = torch.arange(low, high + LOG_RIDGE_STEP, LOG_RIDGE_STEP).tolist()
        scan = torch.stack([loss(unit * math.exp(point)) for point in grid])
        best = [
            scipy.optimize.minimize_scalar(
                lambda point, target=target: float(loss(unit * math.exp(point))[target]),
                bounds=(grid[index] - LOG_RIDGE_STEP, grid[index] + LOG_RIDGE_STEP),
                method="bounded",
            ).x
            for target, index in enumerate(scan.argmin(dim=0).tolist())
        ]
        return unit * unit.new_tensor(best).exp()


class _FoldPath:
    """The same path on one fold's training rows, in the same standardised columns."""

    def __init__(self, path: RidgePath, data: FitData, fold: Fold) -> None:
        def joined(rows: Tensor) -> Tensor:
            return torch.cat([path.columns(data.features[rows]), data.targets[rows]], dim=1)

        self.rows, width = len(fold.train), data.features.shape[1]
        mean = column_moments(map(joined, chunks(fold.train)))[1]
        products = gram(joined(rows) - mean for rows in chunks(fold.train))
        eigenvalues, basis = torch.linalg.eigh(products[:width, :width])
        self.eigenvalues = eigenvalues.clamp_min(0)[:, None]
        self.moments = basis.T @ products[:width, width:]
        centred = joined(fold.held_out) - mean
        self.z, self.targets = centred[:, :width] @ basis, centred[:, width:]
        self.squares = self.z.square()

    def held_out(self, ridge: Tensor) -> tuple[Tensor, Tensor]:
        inverse = 1 / (self.eigenvalues + ridge)
        doubt = self.squares @ inverse + 1 / self.rows  # the mean's variance, in units of σ²
        leverage = (doubt / (1 + doubt)).clamp_max(1 - 1e-12)
        return self.targets - self.z @ (self.moments * inverse), leverage
