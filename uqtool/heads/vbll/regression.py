"""The regression variational Bayesian last layer (arXiv 2404.11599), solved exactly.

y = wᵀx + c + ε, with w ~ N(0, σ²/ρ·I), a flat prior on c, and ε ~ N(0, σ²). On frozen features
the best Gaussian approximation is the posterior itself and the bound is the evidence.
"""

from torch import Tensor

from uqtool.heads.base import Fit, FitData, Head
from uqtool.heads.core.coordinates import Standardiser
from uqtool.heads.core.footprint import check_linear_fit
from uqtool.heads.core.ridge import RidgePath
from uqtool.heads.predictions import GaussianPrediction


class RegressionHead(Head):
    kind = "vbll-regression"

    columns: Standardiser
    basis: Tensor  # (width, width)
    weights: Tensor  # (width, targets), in the basis
    weight_variance: Tensor  # (width, targets), in the basis
    intercept: Tensor  # (targets,)
    intercept_variance: Tensor  # (targets,)
    noise_variance: Tensor  # (targets,)

    def forward(self, features: Tensor) -> GaussianPrediction:
        z = self.columns(features) @ self.basis
        mean = z @ self.weights + self.intercept
        return GaussianPrediction(
            mean=mean,
            aleatoric=self.noise_variance.expand_as(mean),
            epistemic=z.square() @ self.weight_variance + self.intercept_variance,
        )


def fit_regression(data: FitData) -> Fit:
    """Give each target the ridge and the noise that maximise its evidence, or suit its folds."""
    check_linear_fit(data)
    path = RidgePath(data)
    if data.relations:  # the evidence would take each of a group's rows for news
        ridge = path.best_ridge(path.held_out_nll)
        noise = path.held_out_noise(*path.held_out(ridge))
    else:
        ridge = path.best_ridge(path.negative_log_evidence)
        noise = path.noise_variance(ridge)
    head = RegressionHead(
        columns=path.columns,
        basis=path.basis,
        weights=path.weights(ridge),
        weight_variance=noise / (path.eigenvalues + ridge),
        intercept=path.intercept,
        intercept_variance=noise / path.rows,
        noise_variance=noise,
    )
    residuals, leverage = path.held_out(ridge)
    rows, width = data.features.shape
    too_few_rows = (
        f"With {rows} rows for {width} features, noise cannot be told from signal: `std` holds, "
        "but its split into `aleatoric` and `epistemic` does not."
    )
    return Fit(
        head=head,
        held_out_rows=path.scored,
        held_out=GaussianPrediction(
            mean=data.targets[path.scored] - residuals,
            aleatoric=noise.expand_as(residuals),
            epistemic=noise * leverage / (1 - leverage),
        ),
        details={"noise": "gaussian", "ridge": ridge.tolist(), "noise_std": noise.sqrt().tolist()},
        warnings=(too_few_rows,) if rows <= width + 1 else (),
    )
