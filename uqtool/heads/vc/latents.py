"""The two halves of a variational classifier: the encoder, and the classes' Gaussian priors."""

import math

from torch import Tensor

from uqtool.heads.base import Linear
from uqtool.heads.frozen import Frozen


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
