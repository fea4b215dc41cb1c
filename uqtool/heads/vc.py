"""Variational classification (arXiv 2305.10406) on frozen features.

A trained projection t of the features meets a Gaussian prior for each class, and Bayes' rule is
the output layer. Discriminators estimate each class's KL from its prior, which training lowers.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from uqtool.heads.base import Fit, FitData, Frozen, Head, LatentSpace, Layers, Linear
from uqtool.heads.core.calibration import Calibration, fit_calibration
from uqtool.heads.core.coordinates import Scaler
from uqtool.heads.core.folds import Fold, held_out_rows, make_folds, training_masks
from uqtool.heads.core.footprint import check_linear_fit, require_memory
from uqtool.heads.core.solvers import Draws, Rates, descent, shared_product, step_limit
from uqtool.heads.predictions import ClassPrediction
from uqtool.heads.vbll.generative import ClassGaussians, ClassStatistics, choose_shrinkage

MOST_LATENT_WIDTH = 256
UNITS = 64
BATCH_ROWS = 1_024
PROJECTION_RATE = 0.003
HIDDEN_RATE = 0.03
PRIOR_RATE = 0.05
DISCRIMINATOR_RATE = 0.05
PROJECTION_PENALTY = 1000.0
HIDDEN_PENALTY = 3.0
VARIANCE_PENALTY = 5.0
# Training rows lie further from the boundaries than new ones. At the held-out temperature the
# loss would see only a few of them, and fit those.
TRAINING_SOFTNESS = 0.3

STEPS = 100
CHECK_EVERY = 20  # steps


class Encoder(Frozen):
    """t = A·x + B·relu(C·x + c)."""

    projection: Tensor  # (width, latent width), A
    hidden: Linear
    mixing: Tensor  # (units, latent width), B

    def forward(self, x: Tensor) -> Tensor:  # (rows, width) -> (rows, latent width)
        return x @ self.projection + self.hidden(x).relu() @ self.mixing


class ClassPriors(Frozen):
    means: Tensor  # (classes, latent width)
    log_variances: Tensor  # (classes, latent width)
    offsets: Tensor  # (classes,), added to the logits; zero but for the plain softmax

    def forward(self, latents: Tensor) -> Tensor:  # (rows, latent width) -> (rows, classes)
        # Expanding the square cancels digits, so it is done in float64.
        return log_densities(latents.double(), self.means.double(), self.log_variances.double())


def log_densities(latents: Tensor, means: Tensor, log_variances: Tensor) -> Tensor:
    """Return log p(t | k) as (..., rows, classes), from two products."""
    precisions = (-log_variances).exp()
    constants = (means.square() * precisions + log_variances + math.log(2 * math.pi)).sum(dim=-1)
    squares = latents.square() @ precisions.mT + constants[..., None, :]
    return latents @ (means * precisions).mT - squares / 2


class Discriminators:
    """T_k(u) = w_k·u + w′_k·(u² − 1) + b_k, on latents u standardised by the prior of class k.

    Trained to tell the class's rows from its prior's draws, T_k tends to log q(t|k)/p(t|k), whose
    mean is the KL. Without the squares it could not see a wrong variance.
    """

    def __init__(self, fits: int, classes: int, width: int, device: torch.device) -> None:
        self.weights = torch.zeros(fits, classes, 2 * width + 1, device=device)

    def log_ratio(self, u: Tensor, labels: Tensor) -> Tensor:  # (fits, rows, width) -> (fits, rows)
        """Return T as a fixed function, whose gradient reaches the latents alone."""
        return _quadratic(self.weights.detach().index_select(1, labels), u)

    def loss(self, u: Tensor, labels: Tensor, draws: Draws) -> Tensor:  # (fits, rows)
        weights = self.weights.index_select(1, labels)
        real, drawn = u.detach(), draws.normal(*u.shape[1:])
        return softplus(-_quadratic(weights, real)) + softplus(_quadratic(weights, drawn))


def _quadratic(weights: Tensor, u: Tensor) -> Tensor:
    return (weights * pad(torch.cat([u, u.square() - 1], dim=-1), (0, 1), value=1.0)).sum(dim=-1)


class Trainer:
    """Trains one model for each fold and one for all the rows, each from its generative head."""

    def __init__(
        self,
        data: FitData,
        x: Tensor,  # (rows, width), scaled
        masks: Tensor,  # (fits, rows)
        starts: list[ClassGaussians],
        calibration: Calibration,  # the generative head's
    ) -> None:
        self.data, self.x, self.masks = data, x, masks
        self.draws, self.objective = Draws(data.seed, x.device), data.settings.vc_objective
        self.sharpness = TRAINING_SOFTNESS * calibration.inverse_temperature.float()
        self.shift = calibration.shift.float()
        width, units = latent_width(data), data.settings.hidden_units or UNITS

        deviations = torch.stack([each.eigenvalues for each in starts]).sqrt().float()[:, None]
        self.whitening = torch.stack([each.basis for each in starts]) / deviations
        self.whitened = shared_product(x, self.whitening)
        means = torch.stack([each.means for each in starts]).float() / deviations
        directions = torch.linalg.svd(means, full_matrices=False).Vh[:, :width].mT
        self.start = pad(directions, (0, width - directions.shape[2]))
        self.change = torch.zeros_like(self.start)
        self.hidden_start = self.draws.normal(x.shape[1] + 1, units)
        self.hidden_change = x.new_zeros(len(masks), *self.hidden_start.shape)
        self.mixing = x.new_zeros(len(masks), units, width)
        self.means = means @ self.start
        self.log_variances = torch.zeros_like(self.means)
        self.offsets = x.new_zeros(len(masks), 1, data.classes)
        self.discriminators = Discriminators(len(masks), data.classes, width, x.device)

    def rates(self) -> Rates:
        free = self.offsets if self.objective == "softmax" else self.log_variances
        return [
            ([self.change], PROJECTION_RATE),
            ([self.hidden_change, self.mixing], HIDDEN_RATE),
            ([self.means, free], PRIOR_RATE),
            ([self.discriminators.weights], DISCRIMINATOR_RATE),
        ]

    def loss(self, step: int) -> Tensor:
        rows = self.draws.rows(len(self.x), BATCH_ROWS)
        labels, latents = self.data.targets[rows], self.latents(rows)
        densities = log_densities(latents, self.means, self.log_variances)
        log_probs = (self.sharpness * (densities + self.offsets) + self.shift).log_softmax(dim=2)
        losses = -log_probs.gather(2, labels.expand(len(latents), -1)[..., None])[..., 0]
        if self.objective != "softmax":
            losses = losses + self._divergence(latents, labels)
        spread = self.log_variances - self.log_variances.mean(dim=1, keepdim=True)
        return (
            (losses * self.masks[:, rows]).sum() * len(self.x) / len(labels)
            + PROJECTION_PENALTY * self.change.square().sum()
            + HIDDEN_PENALTY * (self.hidden_change.square().sum() + self.mixing.square().sum())
            + VARIANCE_PENALTY * spread.square().sum()
            + self.discriminators.weights.square().sum()
        )

    def latents(self, rows: Tensor | slice) -> Tensor:  # (fits, rows, latent width)
        inputs = pad(self.x[rows], (0, 1), value=1.0)
        hidden = shared_product(inputs, self.hidden_start + self.hidden_change).relu()
        linear = self.whitened[:, rows] @ (self.start + self.change)
        return linear + hidden @ (self.mixing / math.sqrt(hidden.shape[2]))

    def snapshot(self) -> list[tuple[Encoder, ClassPriors]]:
        projections = self.whitening @ (self.start + self.change)
        hidden = self.hidden_start + self.hidden_change
        return [
            (
                Encoder(
                    projection=each,
                    hidden=Linear(weight=hidden[fit, :-1].T, bias=hidden[fit, -1]),
                    mixing=self.mixing[fit] / math.sqrt(hidden.shape[2]),
                ),
                ClassPriors(
                    means=self.means[fit].clone(),
                    log_variances=self.log_variances[fit].clone(),
                    offsets=self.offsets[fit, 0].clone(),
                ),
            )
            for fit, each in enumerate(projections)
        ]

    def _divergence(self, latents: Tensor, labels: Tensor) -> Tensor:  # (fits, rows)
        """Return terms whose gradients are those of β·KL(q(t|y) ‖ p(t|y)), and train T."""
        means = self.means.index_select(1, labels)
        log_variances = self.log_variances.index_select(1, labels)
        scales, beta = (-log_variances / 2).exp(), self.data.settings.vc_beta

        def surprise(points: Tensor) -> Tensor:
            return (((points - means) * scales).square() + log_variances).sum(dim=2) / 2

        if self.objective == "no-discriminator":
            return beta * surprise(latents)  # with no entropy term, a class shrinks to its mode
        u = (latents - means.detach()) * scales.detach()
        kl = self.discriminators.log_ratio(u, labels) + surprise(latents.detach())
        return beta * kl + self.discriminators.loss(u, labels, self.draws)


def latent_width(data: FitData) -> int:
    return data.settings.latent_width or min(max(data.classes - 1, 2), MOST_LATENT_WIDTH)


class VcHead(Head):
    kind = "vc"

    scaler: Scaler
    encoder: Encoder
    priors: ClassPriors
    log_frequencies: Tensor  # (classes,)
    calibration: Calibration

    def forward(self, features: Tensor) -> ClassPrediction:
        densities = self.priors(self.encoder(self.scaler(features)))
        return _predict(densities, self.priors.offsets, self.log_frequencies, self.calibration)

    def latent_space(self, features: Tensor, layers: Layers | None = None) -> LatentSpace:
        """Project on the plane in which the priors' means spread most."""
        means = self.priors.means
        plane = torch.linalg.eigh(means.T.cov()).eigenvectors[:, [-1, -2]]
        return LatentSpace(
            points=self.encoder(self.scaler(features)) @ plane,
            centres=means @ plane,
            covariances=plane.T @ (self.priors.log_variances.exp()[..., None] * plane),
        )


def _predict(
    densities: Tensor, offsets: Tensor, log_frequencies: Tensor, calibration: Calibration
) -> ClassPrediction:
    return ClassPrediction(
        log_probs=calibration(densities + offsets).log_softmax(dim=1),
        ood_score=-(densities + log_frequencies).logsumexp(dim=1),
    )


def fit_vc(data: FitData) -> Fit:
    """Train from the generative head, and keep the step at which the held-out NLL is lowest."""
    check_linear_fit(data)
    folds, (rows, width) = make_folds(data), data.features.shape
    latent_numbers = 40 * (BATCH_ROWS + data.classes + width) * latent_width(data)
    needed = 4 * (len(folds) + 2) * ((rows + 4 * width) * width + latent_numbers)
    require_memory(data, "A vc head", needed, "Use --head vbll, or --max-rows.")
    generative = choose_shrinkage(data, folds)
    x = generative.scaler(data.features)
    statistics = [*generative.statistics, ClassStatistics(x, data.targets, data.classes)]
    starts = [each.posterior(generative.shrinkage) for each in statistics]
    trainer = Trainer(data, x, training_masks(folds, rows), starts, generative.calibration)

    steps = step_limit(data, STEPS)
    stops = (
        _stop(trainer, folds, generative.scaler, step)
        for step in descent(trainer.loss, trainer.rates(), steps, "vc head", data.progress)
        if step % CHECK_EVERY == 0 or step == steps
    )
    return min(stops, key=lambda stop: stop[0])[1]


def _stop(trainer: Trainer, folds: list[Fold], scaler: Scaler, step: int) -> tuple[float, Fit]:
    """Return the held-out NLL and the fit, if training ended at this step."""
    data, rows = trainer.data, held_out_rows(folds)
    *models, (encoder, priors) = trainer.snapshot()
    densities, offsets = [], []
    for fold, (fold_encoder, fold_priors) in zip(folds, models, strict=True):
        densities.append(fold_priors(fold_encoder(trainer.x[fold.held_out])))
        offsets.append(fold_priors.offsets.expand_as(densities[-1]))
    density, offset = torch.cat(densities), torch.cat(offsets)
    labels, counts = data.targets[rows], data.class_counts()
    calibration = fit_calibration(density + offset, labels, counts)
    log_frequencies = (counts.double() + 0.5).log().log_softmax(dim=0)
    head = VcHead(
        scaler=scaler,
        encoder=encoder,
        priors=priors,
        log_frequencies=log_frequencies,
        calibration=calibration,
    )
    own = calibration.own_count(labels, counts)
    held_out = _predict(density, offset - own, log_frequencies, calibration)
    details = {
        "objective": data.settings.vc_objective,
        "latent_width": latent_width(data),
        "steps": step,
        "temperature": calibration.temperature,
    }
    fit = Fit(head=head, held_out_rows=rows, held_out=held_out, details=details)
    return calibration.nll(density + offset, labels), fit
