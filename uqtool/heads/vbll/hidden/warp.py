"""A learnt, increasing, piecewise-linear map of each column of a table.

Columns such as an age or a price often matter on another scale than they are recorded on.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.heads.core.chunks import shared_quantiles
from uqtool.heads.frozen import Frozen

KNOTS = 5


class Warp(Frozen):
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
