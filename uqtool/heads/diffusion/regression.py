"""Regression under the implicit prior, with weights from the diffusion sampler.

Reconstructed from the description in arXiv 2408.03746, without its code or equations.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.heads.base import Fit, FitData, Frozen, Head
from uqtool.heads.core.coordinates import Standardiser
from uqtool.heads.core.footprint import check_linear_fit, require_memory
from uqtool.heads.core.noise import (
    Noise,
    StandardisedRows,
    choose_noise,
    estimating_the_mean,
    in_units,
)
from uqtool.heads.core.ridge import RidgePath
from uqtool.heads.core.solvers import Draws, Rates, descend, step_limit
from uqtool.heads.diffusion.sampler import PriorNetwork, Sampler
from uqtool.heads.predictions import GaussianPrediction, NumberPrediction, student_nll

STEPS = 300
PATHS = 16
BATCH_ROWS = 512
SAMPLES = 256
GUIDE_RATE = 0.1
SHARE_RATE = 0.03  # slow, or the first guide to settle would take all the weight
SCALE_RATE = 0.06
SCORE_RATE = 0.1
STARTING_DOF = 3.0


class WeightSamples(Frozen):
    weights: Tensor  # (width + 1, targets, samples); the last row holds the intercepts
    noise_variance: Tensor  # (targets,)

    def forward(self, x: Tensor) -> GaussianPrediction:
        """Match the moments of the mixture over samples."""
        means = pad(x, (0, 1), value=1.0) @ self.weights.flatten(1)
        means = means.unflatten(1, self.weights.shape[1:])
        mean = means.mean(dim=2)
        return GaussianPrediction(
            mean=mean,
            aleatoric=self.noise_variance.expand_as(mean),
            epistemic=(means - mean[..., None]).square().mean(dim=2),
        )


class DiffusionRegressionHead(Head):
    kind = "diffusion-regression"

    columns: Standardiser
    samples: WeightSamples
    targets: Standardiser
    noise: Noise

    def forward(self, features: Tensor) -> NumberPrediction:
        return self.noise(in_units(self.samples(self.columns(features)), self.targets))


@dataclass(frozen=True, kw_only=True)
class Start:
    """Where the training of each fit begins."""

    mean: Tensor  # (fits, guides, columns), of the weights
    deviation: Tensor  # (fits, guides, columns)
    prior_scale: Tensor  # (fits,); the intercept's is always 1
    noise_scale: Tensor  # (fits,)


class Regressions:
    """Independent regressions on one design, whose last column is the constant 1."""

    def __init__(
        self,
        design: Tensor,  # (rows, columns)
        targets: Tensor,  # (fits, rows)
        masks: Tensor,  # (fits, rows), each fit's training rows
        start: Start,
        draws: Draws,
        *,
        diffusion_steps: int,
        learned: bool,  # whether the prior network is, or stays linear
        student: bool,
    ) -> None:
        self.design, self.targets, self.masks, self.draws = design, targets, masks, draws
        self.log_prior_scale = start.prior_scale.log()
        self.log_noise_scale = start.noise_scale.log()
        self.log_dof = torch.full_like(self.log_noise_scale, math.log(STARTING_DOF - 1))
        self.student = student
        self.prior_network = PriorNetwork(len(masks), design.device, learned=learned)
        scales = self._scales()[:, None]
        mean, deviation = (start.mean / scales)[:, :, None], (start.deviation / scales)[:, :, None]
        self.sampler = Sampler(mean, deviation, diffusion_steps, draws)

    def bound(self, paths: int, rows: Tensor | slice = slice(None)) -> Tensor:  # (fits,)
        """Estimate each fit's evidence lower bound."""
        latents, kl = self.sampler.sample(paths)
        design, masks = self.design[rows], self.masks[:, rows].float()
        residuals = self._weights(latents).flatten(1, 2) @ design.T - self.targets[:, None, rows]
        squares = residuals.square() * (-2 * self.log_noise_scale).exp()[:, None, None]
        if self.student:
            nll = student_nll(squares, 1 + self.log_dof.exp()[:, None, None])
        else:
            nll = (squares + math.log(2 * math.pi)) / 2
        misfit = self.sampler.average((nll @ masks[..., None]).view_as(kl))
        misfit = misfit + self.log_noise_scale * masks.sum(dim=1)
        return -misfit * len(self.design) / len(design) - self.sampler.average(kl)

    def loss(self, step: int) -> Tensor:
        return -self.bound(PATHS, self.draws.rows(len(self.design), BATCH_ROWS)).sum()

    def rates(self) -> Rates:
        return [
            (self.sampler.guide_parameters + self.prior_network.parameters, GUIDE_RATE),
            ([self.sampler.guide_logits], SHARE_RATE),
            (self.sampler.score.parameters, SCORE_RATE),
            ([self.log_prior_scale, self.log_noise_scale, self.log_dof], SCALE_RATE),
        ]

    def draw(self, count: int) -> Tensor:  # (fits, count, columns)
        return self._weights(self.sampler.draw(count))

    def _weights(self, latents: Tensor) -> Tensor:
        weights = self.prior_network(latents)[..., 0, :]
        return (weights.movedim(0, -2) * self._scales()).movedim(-2, 0)

    def _scales(self) -> Tensor:  # (fits, columns)
        scales = self.log_prior_scale.exp()[:, None].expand(-1, self.design.shape[1] - 1)
        return pad(scales, (0, 1), value=1.0)


def fit_diffusion_regression(data: FitData) -> Fit:
    check_linear_fit(data)
    (rows, width), settings = data.features.shape, data.settings
    paths = 6 * data.targets.shape[1] * settings.guides * (settings.weight_samples or SAMPLES)
    needed = 32 * rows * width + 16 * paths * (rows + width * (settings.guides + 8))
    require_memory(data, "A diffusion head", needed, "Use --head vbll, or --max-rows.")
    return estimating_the_mean(data, lambda each: choose_noise(each, _Problem(each).fit))


class _Problem(StandardisedRows):
    """One regression for each fold and target, and for all the rows."""

    def __init__(self, data: FitData) -> None:
        super().__init__(data)
        self.paths = [
            RidgePath(FitData(task="regression", features=self.x[mask], targets=self.y[mask]))
            for mask in self.masks
        ]
        self.ridges = [path.best_ridge(path.negative_log_evidence) for path in self.paths]

    def fit(self, student: bool) -> Fit:
        """Sparsity shows in the raw basis or in the eigenbasis, so the bound chooses one."""
        identity = torch.eye(self.x.shape[1], dtype=self.x.dtype, device=self.x.device)
        eigen = self._train(self.paths[-1].basis, student)
        # A Gaussian prior is the same in any basis, and the guide is exact in the eigenbasis.
        is_gaussian = self.data.settings.weight_prior == "gaussian"
        raw = eigen if is_gaussian else self._train(identity, student)
        use_raw = raw.bound > eigen.bound
        weights = torch.where(use_raw[..., None, None], raw.weights, eigen.weights)
        noise_variance = torch.where(use_raw, raw.noise_variance, eigen.noise_variance)
        *fold_samples, samples = (
            WeightSamples(weights=each.permute(2, 0, 1).contiguous(), noise_variance=variance)
            for each, variance in zip(weights, noise_variance, strict=True)
        )
        parts = [each(self.x[f.held_out]) for each, f in zip(fold_samples, self.folds, strict=True)]
        head = partial(DiffusionRegressionHead, samples=samples)
        fit = self.fit_with_noise(parts, head, student=student)
        details = {
            "basis": ["raw" if each else "eigen" for each in use_raw[-1].tolist()],
            "bound": torch.maximum(raw.bound, eigen.bound)[-1].tolist(),
        }
        return replace(fit, details=details | fit.details)

    def _train(self, basis: Tensor, student: bool) -> "_Trained":
        data, settings, shape = self.data, self.data.settings, (len(self.masks), self.y.shape[1])
        draws, design = Draws(data.seed, self.x.device), pad(self.x @ basis, (0, 1), value=1.0)
        model = Regressions(
            design.float(),
            self.y.T.float().repeat(shape[0], 1),
            self.masks.repeat_interleave(shape[1], dim=0),
            self._start(basis, design, draws),
            draws,
            diffusion_steps=settings.diffusion_steps,
            learned=settings.weight_prior != "gaussian",
            student=student,
        )
        descend(model.loss, model.rates(), step_limit(data, STEPS), "diffusion head", data.progress)
        weights = model.draw(settings.weight_samples or SAMPLES).double()
        weights[..., :-1] = weights[..., :-1] @ basis.T
        return _Trained(
            weights=weights.unflatten(0, shape),
            noise_variance=(2 * model.log_noise_scale).double().exp().view(shape),
            bound=model.bound(SAMPLES).view(shape),
        )

    def _start(self, basis: Tensor, design: Tensor, draws: Draws) -> Start:
        """Start the first guide at the Gaussian head's posterior, and others on a few rows each."""
        guides, width, parts = self.data.settings.guides, len(basis), []
        for mask, path, ridge in zip(self.masks, self.paths, self.ridges, strict=True):
            noise, (residuals, _) = path.noise_variance(ridge), path.leave_one_out(ridge)
            # Where modes conflict, their average has no weights, and the evidence no prior.
            prior = (noise / ridge).clamp_min((1 if guides > 1 else 1e-4) / width)
            # With few rows the evidence can take the noise to zero, which gradients never leave.
            noise = noise.maximum(residuals.square().mean(dim=0) / 10).clamp_min(1e-8)
            weights = path.basis @ path.weights(noise / prior)
            intercept = path.intercept - path.columns.mean @ weights
            mean = torch.cat([basis.T @ weights, intercept[None]])
            x, y = design[mask], self.y[mask]
            means = torch.stack([mean, *(_subset_fit(x, y, draws) for _ in range(guides - 1))])
            if guides > 1:
                # Under the average's wide noise, every guide would slide to that average.
                typical = (x @ means - y).square().median(dim=1).values.amin(dim=0)
                noise = (2 * typical).clamp(noise / 100, noise)
            precision = pad((1 / prior).expand(width, -1), (0, 0, 0, 1), value=1.0)
            precision = precision + x.square().sum(dim=0)[:, None] / noise
            means = means.permute(2, 0, 1)
            parts.append((means, precision.rsqrt().T[:, None].expand_as(means), prior, noise))
        mean, deviation, prior, noise = (
            torch.cat(each).float() for each in zip(*parts, strict=True)
        )
        return Start(
            mean=mean, deviation=deviation, prior_scale=prior.sqrt(), noise_scale=noise.sqrt()
        )


@dataclass(frozen=True, kw_only=True)
class _Trained:
    weights: Tensor  # (fits, targets, samples, width + 1), in the raw basis
    noise_variance: Tensor  # (fits, targets)
    bound: Tensor  # (fits, targets)


def _subset_fit(design: Tensor, targets: Tensor, draws: Draws) -> Tensor:  # (columns, targets)
    """Fit as few rows as there are weights: such fits scatter over the modes."""
    rows = draws.rows(len(design), design.shape[1])
    x = design[rows]
    kernel = x @ x.T + 0.1 * torch.eye(len(x), dtype=x.dtype, device=x.device)
    return x.T @ torch.linalg.solve(kernel, targets[rows])
