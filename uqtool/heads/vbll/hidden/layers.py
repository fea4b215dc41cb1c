"""The hidden layer under a regression readout, and what its trainers share.

A trainer returns one layer for each row of its masks: one a fold, and one for all the rows.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.heads.base import Frozen
from uqtool.heads.core.chunks import shared_quantiles

KNOTS = 5

WARM_UP = 0.5  # the share of the steps over which a KL comes in
TRAINING_DOF = 2.0  # of Student-t noise, until the readout finds its own


class Warp(Frozen):
    """A learnt, increasing, piecewise-linear map of each column of a table.

    Columns such as an age or a price often matter on another scale than they are recorded on.
    """

    knots: Tensor  # (width, knots), increasing
    slopes: Tensor  # (width, knots + 1)
    centre: Tensor  # (width,)

    def forward(self, x: Tensor) -> Tensor:  # (rows, width) -> (rows, width)
        warped = x.double() * self.slopes[:, 0] - self.centre
        for at in range(self.knots.shape[1]):  # each knot adds its change of slope
            bend = self.slopes[:, at + 1] - self.slopes[:, at]
            warped = warped + (x.double() - self.knots[:, at]).relu() * bend
        return warped.to(x.dtype)


class Warper:
    """Warps standardised rows at their quantiles, and standardises them again.

    The bends, (width, knots), are the changes in log slope at the knots.
    """

    def __init__(self, x: Tensor) -> None:
        places = len(x) * torch.arange(1, KNOTS + 1, device=x.device) // (KNOTS + 1)
        self.knots = shared_quantiles(x.sort(dim=0).values, places)
        self.segments = _segments(x, self.knots)

    def __call__(self, bends: Tensor) -> Tensor:  # (rows, width), differentiable in the bends
        slopes, centre = self._solve(bends)
        return (self.segments * slopes).sum(dim=2) - centre

    def freeze(self, bends: Tensor) -> Warp:
        slopes, centre = self._solve(bends)
        return Warp(knots=self.knots, slopes=slopes, centre=centre)

    def _solve(self, bends: Tensor) -> tuple[Tensor, Tensor]:
        log_slopes = pad(bends.cumsum(dim=1), (1, 0))
        slopes = (4 * ((log_slopes - log_slopes.mean(dim=1, keepdim=True)) / 4).tanh()).exp()
        variance, mean = torch.var_mean((self.segments * slopes).sum(dim=2), dim=0, correction=0)
        scale = (variance + 1e-3).rsqrt()  # a column may be constant on these rows
        return slopes * scale[:, None], mean * scale


def _segments(x: Tensor, knots: Tensor) -> Tensor:  # (rows, width, knots + 1)
    """Split each value into the lengths that it covers of each segment. They sum to the value."""
    beyond = (x[..., None] - knots).relu()
    return torch.cat([x[..., None], beyond], dim=2) - pad(beyond, (0, 1))


class HiddenLayer(Frozen):
    """Draws of φ = [g·x, √(2/units)·relu([h, 1]·W)]. The first part keeps a linear fit in reach.

    h is x, or relu([x, 1]·V) where there is an inner layer.
    """

    warp: Warp | None = None  # for tables
    inner: Tensor | None = None  # (draws, width + 1, units), V
    weight: Tensor  # (draws, columns of h + 1, units)
    skip: Tensor  # g

    def forward(self, x: Tensor) -> Tensor:  # (rows, width) -> (draws, rows, width + units + 1)
        """Return φ, and a constant column for the intercept."""
        x = x if self.warp is None else self.warp(x)
        return layer_design(x, self.weight, self.skip, self.inner)


def layer_design(x: Tensor, weight: Tensor, skip: Tensor, inner: Tensor | None = None) -> Tensor:
    inputs = pad(x, (0, 1), value=1.0).expand(len(weight), -1, -1)
    below = inputs if inner is None else pad((inputs @ inner).relu_(), (0, 1), value=1.0)
    hidden = (below @ (weight * math.sqrt(2 / weight.shape[-1]))).relu_()
    return torch.cat([skip * inputs[..., :-1], hidden, inputs[..., -1:]], dim=-1)


def gaussian_kl(mean: Tensor, log_deviation: Tensor) -> Tensor:
    """Return KL(N(mean, deviation²) ‖ N(0, 1)), element by element."""
    return (mean.square() + (2 * log_deviation).exp() - 1) / 2 - log_deviation


def student_weights(squares: Tensor) -> Tensor:
    return (TRAINING_DOF + 1) / (TRAINING_DOF + squares)


@dataclass(frozen=True)
class Trained:
    layer: HiddenLayer | None
    log_ridge: Tensor


def kl_weight(step: int, steps: int) -> float:
    """The weight of a layer's KL. In full from the start, it switches units off untried."""
    return min(1, step / (WARM_UP * steps))
