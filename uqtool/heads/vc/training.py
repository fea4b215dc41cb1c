"""The objective of variational classification (arXiv 2305.10406), and its two ablations."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from uqtool.heads.base import FitData, Linear
from uqtool.heads.core.calibration import Calibration
from uqtool.heads.core.descent import Draws, shared_product
from uqtool.heads.vbll.generative import ClassGaussians
from uqtool.heads.vc.latents import ClassPriors, Encoder, log_densities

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
        real, drawn = (
            _quadratic(weights, u.detach()),
            _quadratic(weights, draws.normal(*u.shape[1:])),
        )
        return softplus(-real) + softplus(drawn)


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

    def rates(self) -> list[tuple[list[Tensor], float]]:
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
