"""`--hidden variational`: the collapsed bound of arXiv 2404.11599, for regression.

The hidden weights are sampled, and the last layer is integrated out exactly for each draw.
"""

import math

import torch
from torch import Tensor

from uqtool.heads.base import FitData
from uqtool.heads.core.descent import Draws, descend, step_limit
from uqtool.heads.vbll.hidden.layers import (
    HiddenLayer,
    Trained,
    gaussian_kl,
    kl_weight,
    layer_design,
    student_weights,
)
from uqtool.heads.vbll.hidden.readout import evidence

STEPS = 250
RATE = 0.08
BATCH_ROWS = 1_500


class VariationalTrainer:
    """A factorised Gaussian posterior over all the layer's weights, in units of their prior."""

    default_units, stored_draws = 50, 16

    def __init__(self, data: FitData, x: Tensor, y: Tensor, masks: Tensor) -> None:
        self.data, self.x, self.y, self.masks = data, x, y, masks
        self.prior_deviation = 1 / math.sqrt(x.shape[1] + 1)
        self._restart()

    def train(self, *, student: bool) -> list[Trained]:
        """Train from the start, since units that outliers have switched off do not come back."""
        self._restart()
        row_weights, steps = self.masks.double(), step_limit(self.data, STEPS)

        def loss(step: int) -> Tensor:
            rows = self.draws.rows(len(self.x), BATCH_ROWS)
            design = self.sample_design(self.x[rows])
            fit = evidence(design, self.y[rows], row_weights[:, rows], self.log_ridge)
            if student:
                wanted = student_weights(fit.squares) * self.masks[:, rows]
                row_weights[:, rows] = row_weights[:, rows].lerp(wanted, 0.3)
            kl = gaussian_kl(self.mean, self.log_deviation).sum()
            return fit.loss.sum() * len(self.x) / design.shape[1] + kl_weight(step, steps) * kl

        parameters = [self.mean, self.log_deviation, self.log_skip, self.log_ridge]
        descend(loss, [(parameters, RATE)], steps, "variational layer", self.data.progress)
        weights = self._weights(self.draws.antithetic(self.stored_draws, 1, *self.mean.shape[1:]))
        return [
            Trained(HiddenLayer(warp=None, inner=None, weight=weight, skip=skip), log_ridge)
            for weight, skip, log_ridge in zip(
                weights.unbind(dim=1), self.log_skip.exp().flatten(), self.log_ridge, strict=True
            )
        ]

    def sample_design(self, x: Tensor) -> Tensor:  # (fits, rows, columns)
        """Draw the hidden weights once. Nothing else in the bound is sampled."""
        weight = self._weights(self.draws.normal(*self.mean.shape[1:]))
        return layer_design(x, weight, self.log_skip.exp())

    def _restart(self) -> None:
        fits, units = len(self.masks), self.data.settings.hidden_units or self.default_units
        self.draws = Draws(self.data.seed, self.x.device)
        self.mean = self.draws.normal(self.x.shape[1] + 1, units).double().repeat(fits, 1, 1)
        self.log_deviation = torch.full_like(self.mean, math.log(0.1))
        self.log_skip = self.x.new_full((fits, 1, 1), math.log(self.prior_deviation))
        self.log_ridge = self.x.new_full((fits,), -3.0)

    def _weights(self, noise: Tensor) -> Tensor:
        return self.prior_deviation * (self.mean + self.log_deviation.exp() * noise)
