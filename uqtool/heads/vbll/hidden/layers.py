"""The hidden layer under a regression readout, and what its trainers share.

A trainer returns one layer for each row of its masks: one a fold, and one for all the rows.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.heads.frozen import Frozen
from uqtool.heads.vbll.hidden.warp import Warp

WARM_UP = 0.5  # the share of the steps over which a KL comes in
TRAINING_DOF = 2.0  # of Student-t noise, until the readout finds its own


class HiddenLayer(Frozen):
    """Draws of φ = [g·x, √(2/units)·relu([h, 1]·W)]. The first part keeps a linear fit in reach.

    h is x, or relu([x, 1]·V) where there is an inner layer.
    """

    warp: Warp | None  # for tables
    inner: Tensor | None  # (draws, width + 1, units), V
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
