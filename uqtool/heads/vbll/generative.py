"""The generative variational Bayesian last layer (arXiv 2404.11599), solved exactly.

x | k ~ N(μ_k, Σ) and μ_k ~ N(0, Σ/κ). On frozen features the posterior is conjugate.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from uqtool.heads.base import Fit, FitData, Frozen, Head
from uqtool.heads.core.calibration import Calibration, fit_calibration
from uqtool.heads.core.chunks import chunks, gram
from uqtool.heads.core.coordinates import Scaler, candidate_scalers
from uqtool.heads.core.folds import Fold, held_out_rows, make_folds
from uqtool.heads.core.footprint import check_linear_fit, require_square_matrices
from uqtool.heads.predictions import ClassPrediction, softening

SHRINKAGES = (0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97)


class ClassGaussians(Frozen):
    """The posterior predictive N(m_k, e_k·Σ) of each class, in the eigenbasis of Σ."""

    basis: Tensor  # (width, width)
    eigenvalues: Tensor  # (width,)
    means: Tensor  # (classes, width)
    pseudo_counts: Tensor  # (classes,), n_k + κ

    def forward(self, x: Tensor) -> Tensor:  # (rows, width) -> (rows, classes), float64
        """Return the squared Mahalanobis distance q_k of each row from each class."""
        return self.distances(x @ self.basis)

    def distances(self, rotated: Tensor) -> Tensor:
        # Expanding the square cancels digits, so it is done in float64.
        deviations = self.eigenvalues.sqrt()
        rows, means = rotated / deviations, self.means / deviations
        squares = rows.square().sum(dim=1, keepdim=True) + means.square().sum(dim=1)
        return squares.addmm(rows, means.T, alpha=-2).clamp_min(0) / self.inflation

    def log_density(self, distances: Tensor) -> Tensor:
        """Return log p(x | k), less a constant that all classes share."""
        return -(distances + len(self.eigenvalues) * self.inflation.log()) / 2

    @property
    def inflation(self) -> Tensor:  # (classes,), e_k
        return 1 + 1 / self.pseudo_counts


class ClassStatistics:
    """Class means and the pooled within-class covariance W, decomposed once for every shrinkage."""

    def __init__(
        self,
        x: Tensor,  # (rows, width)
        labels: Tensor,
        classes: int,
        scaler: Callable[[Tensor], Tensor] = lambda x: x,  # applied a chunk at a time
        rows: Tensor | None = None,  # the only ones to use
    ) -> None:
        rows = torch.arange(len(x), device=x.device) if rows is None else rows
        self.counts = torch.bincount(labels[rows], minlength=classes).double()
        sums = self.counts.new_zeros(classes, x.shape[1])
        for part in chunks(rows):
            sums.index_add_(0, labels[part], scaler(x[part]).double())
        means, seen = sums / self.counts.clamp_min(1)[:, None], self.counts > 0
        centres = means.float()  # float32 products are enough, as Σ is shrunk
        scatter = gram(scaler(x[part]) - centres[labels[part]] for part in chunks(rows))
        eigenvalues, basis = torch.linalg.eigh(scatter / max(len(rows) - int(seen.sum()), 1))
        self.eigenvalues, self.basis = eigenvalues.clamp_min(0), basis.float()
        self.means = means @ basis
        # Scaled rows have a total variance of 1, so the floor matters only if rows repeat exactly.
        self.mean_eigenvalue = self.eigenvalues.mean().clamp_min(1e-8 / x.shape[1])
        spread = means[seen].square().mean(dim=1) - self.mean_eigenvalue / self.counts[seen]
        self.kappa = self.mean_eigenvalue / spread.mean().clamp_min(1e-3 * self.mean_eigenvalue)

    def posterior(self, shrinkage: float) -> ClassGaussians:
        """Return the posterior under Σ = (1 − γ)·W + γ·λ̄·I, where γ is the shrinkage."""
        pseudo_counts = self.counts + self.kappa
        return ClassGaussians(
            basis=self.basis,
            eigenvalues=(1 - shrinkage) * self.eigenvalues + shrinkage * self.mean_eigenvalue,
            means=self.means * (self.counts / pseudo_counts)[:, None],
            pseudo_counts=pseudo_counts,
        )


class GenerativeHead(Head):
    kind = "vbll-generative"

    scaler: Scaler
    gaussians: ClassGaussians
    calibration: Calibration

    def forward(self, features: Tensor) -> ClassPrediction:
        distances = self.gaussians(self.scaler(features))
        logits = self.gaussians.log_density(distances)
        return _predict(logits, distances / self.gaussians.pseudo_counts, self.calibration)


def _predict(logits: Tensor, logit_variance: Tensor, calibration: Calibration) -> ClassPrediction:
    # The density already integrates over the means, so τ only divides the entropy.
    tau = softening(calibration.inverse_temperature.square() * logit_variance)
    return ClassPrediction.split(calibration(logits), tau)


@dataclass(frozen=True, kw_only=True)
class ShrinkageChoice:
    scaler: Scaler
    statistics: list[ClassStatistics]  # one a fold
    shrinkage: float
    calibration: Calibration
    held_out: ClassPrediction
    nll: float


def fit_generative(data: FitData) -> Fit:
    """Choose the shrinkage by out-of-fold NLL after its own temperature, then refit on all rows."""
    folds = make_folds(data)
    best = choose_shrinkage(data, folds)
    statistics = ClassStatistics(data.features, data.targets, data.classes, best.scaler)

    def head(statistics: ClassStatistics) -> GenerativeHead:
        gaussians = statistics.posterior(best.shrinkage)
        return GenerativeHead(scaler=best.scaler, gaussians=gaussians, calibration=best.calibration)

    return Fit(
        head=head(statistics),
        held_out_rows=held_out_rows(folds),
        held_out=best.held_out,
        fold_heads=tuple(map(head, best.statistics)),
        details={"shrinkage": best.shrinkage, "temperature": best.calibration.temperature},
    )


def choose_shrinkage(data: FitData, folds: list[Fold]) -> ShrinkageChoice:
    check_linear_fit(data)
    require_square_matrices(data, "A generative head", len(folds) + 4)
    return min(
        (_search(data, folds, scaler) for scaler in candidate_scalers(data)),
        key=lambda candidate: candidate.nll,
    )


def _search(data: FitData, folds: list[Fold], scaler: Scaler) -> ShrinkageChoice:
    labels = data.targets[held_out_rows(folds)]
    fitted = []
    for number, fold in enumerate(folds, start=1):
        data.progress(f"fold {number} of {len(folds)}")
        statistics = ClassStatistics(data.features, data.targets, data.classes, scaler, fold.train)
        fitted.append((statistics, scaler(data.features[fold.held_out]) @ statistics.basis))

    def score(shrinkage: float) -> ShrinkageChoice:
        fold_logits, fold_variances = [], []
        for statistics, rotated in fitted:
            gaussians = statistics.posterior(shrinkage)
            distances = gaussians.distances(rotated)
            fold_logits.append(gaussians.log_density(distances))
            fold_variances.append(distances / gaussians.pseudo_counts)
        logits = torch.cat(fold_logits)
        calibration = fit_calibration(logits, labels, data.class_counts())
        own = calibration.own_count(labels, data.class_counts())
        return ShrinkageChoice(
            scaler=scaler,
            statistics=[statistics for statistics, _ in fitted],
            shrinkage=shrinkage,
            calibration=calibration,
            held_out=_predict(logits - own, torch.cat(fold_variances), calibration),
            nll=calibration.nll(logits, labels),
        )

    return min(map(score, SHRINKAGES), key=lambda candidate: candidate.nll)
