"""Hidden layers trained by gradient, for regression: `--hidden trained` and `variational`."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.heads.base import FitData
from uqtool.heads.core.solvers import Draws, Rates, descend, descent, step_limit
from uqtool.heads.vbll.hidden.layers import (
    HiddenLayer,
    Trained,
    gaussian_kl,
    kl_weight,
    layer_design,
    student_weights,
)
from uqtool.heads.vbll.hidden.readout import evidence

FEWEST_STEPS, MOST_STEPS = 1_000, 5_000
ROWS_FOR_A_STEP = 8  # between those limits
BATCH_ROWS = 128
RATE = 0.02
NOISE_RATE = 0.05
DOF = 4.0  # resists outliers, and costs little where there are none
CHECKS = 10
PATIENCE = 4  # checks

STEPS = 250
VARIATIONAL_RATE = 0.08
VARIATIONAL_BATCH_ROWS = 1_500


class NetworkTrainer:
    """A small ensemble of two-layer networks, each at a mode of its posterior.

    Every weight has the prior N(0, 1). All the networks of all the folds train in step, under a
    plain linear output, which the Bayesian readout then replaces.
    """

    default_units, stored_draws = 64, 2

    def __init__(self, data: FitData, x: Tensor, y: Tensor, masks: Tensor) -> None:
        self.data, self.draws = data, Draws(data.seed, x.device)
        self.x, self.y = pad(x.float(), (0, 1), value=1.0), y.float()
        self.masks = masks.repeat_interleave(self.stored_draws, dim=0)
        networks, units = len(self.masks), data.settings.hidden_units or self.default_units
        self.inner, self.weight = (
            0.6 * self.draws.normal(networks, inputs, units) / math.sqrt(inputs)
            for inputs in (self.x.shape[1], units)
        )
        self.bias = self.x.new_zeros(networks, 1, units)
        self.output = self.x.new_zeros(networks, units, y.shape[1])
        self.intercept = self.x.new_zeros(networks, 1, y.shape[1])
        self.log_noise = torch.zeros_like(self.intercept)
        self.layers: list[Trained] = []

    def train(self, *, student: bool) -> list[Trained]:
        """Train once for either readout, and keep the step with the least held-out error."""
        if self.layers:
            return self.layers
        wanted = min(max(len(self.x) // ROWS_FOR_A_STEP, FEWEST_STEPS), MOST_STEPS)
        steps, least, waited = step_limit(self.data, wanted), math.inf, 0
        for step in descent(self.loss, self.rates(), steps, "trained layer", self.data.progress):
            if (steps - step) % math.ceil(steps / CHECKS):
                continue
            if (error := self._held_out_error()) < least:
                least, waited, self.layers = error, 0, self.snapshot()
            elif (waited := waited + 1) == PATIENCE:
                break
        return self.layers

    def rates(self) -> Rates:
        weights = [self.inner, self.weight, self.bias, self.output, self.intercept]
        return [(weights, RATE), ([self.log_noise], NOISE_RATE)]

    def loss(self, step: int) -> Tensor:
        rows = self.draws.rows(len(self.x), BATCH_ROWS)
        squares = (self._residuals(rows) * (-self.log_noise).exp()).square()
        gaussian = self.data.settings.noise == "gaussian"
        nll = self.log_noise + (squares if gaussian else (DOF + 1) * (squares / DOF).log1p()) / 2
        misfit = (nll * self.masks[:, rows, None]).sum() * len(self.x) / nll.shape[1]
        penalty = sum(each.square().sum() for each in (self.inner, self.weight, self.output))
        return misfit + penalty / 2

    def snapshot(self) -> list[Trained]:
        weight = torch.cat([self.weight, self.bias], dim=1).double()
        weight *= math.sqrt(weight.shape[-1] / 2)  # which `layer_design` divides out
        skip, log_ridge = weight.new_tensor(self.x.shape[1] ** -0.5), weight.new_tensor(-3.0)
        pairs = (each.split(self.stored_draws) for each in (self.inner.double(), weight))
        return [
            Trained(HiddenLayer(inner=inner, weight=outer, skip=skip), log_ridge)
            for inner, outer in zip(*pairs, strict=True)
        ]

    def _residuals(self, rows: Tensor | slice, networks: slice = slice(None)) -> Tensor:
        hidden = (self.x[rows] @ self.inner[networks]).relu()
        hidden = self.bias[networks].baddbmm(hidden, self.weight[networks]).relu()
        return self.intercept[networks].baddbmm(hidden, self.output[networks]) - self.y[rows]

    def _held_out_error(self) -> float:
        return sum(
            float(self._residuals(~mask, slice(index, index + 1)).abs().sum())
            for index, mask in enumerate(self.masks)
        )


class VariationalTrainer:
    """A factorised Gaussian posterior over all the layer's weights, in units of their prior.

    The collapsed bound of arXiv 2404.11599: the hidden weights are sampled, and the last layer is
    integrated out exactly for each draw.
    """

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
            rows = self.draws.rows(len(self.x), VARIATIONAL_BATCH_ROWS)
            design = self.sample_design(self.x[rows])
            fit = evidence(design, self.y[rows], row_weights[:, rows], self.log_ridge)
            if student:
                wanted = student_weights(fit.squares) * self.masks[:, rows]
                row_weights[:, rows] = row_weights[:, rows].lerp(wanted, 0.3)
            kl = gaussian_kl(self.mean, self.log_deviation).sum()
            return fit.loss.sum() * len(self.x) / design.shape[1] + kl_weight(step, steps) * kl

        parameters = [self.mean, self.log_deviation, self.log_skip, self.log_ridge]
        descend(
            loss, [(parameters, VARIATIONAL_RATE)], steps, "variational layer", self.data.progress
        )
        weights = self._weights(self.draws.antithetic(self.stored_draws, 1, *self.mean.shape[1:]))
        return [
            Trained(HiddenLayer(weight=weight, skip=skip), log_ridge)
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
