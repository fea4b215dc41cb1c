"""The default classifier with its projection multiplied in, so that neither need be stored.

It is linear in the scaled row but for two sums of squares: the discriminative head's variance, and
the row's Mahalanobis length in the generative one. Those are fitted on the leading coordinates.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.heads.base import Head, Linear
from uqtool.heads.predictions import ClassPrediction, softening
from uqtool.heads.vbll.fit import PooledHead

COORDINATES = 128


class FoldedHead(Head):
    """Reads logits that the variance softens, logits that it does not, and the coordinates."""

    kind = "vbll-folded"

    squares: Linear  # from the coordinates' squares to τ² and the squared Mahalanobis length
    by_length: Tensor  # (classes,): what a unit of that length adds to each logit

    def forward(self, features: Tensor) -> ClassPrediction:
        classes = self.by_length.shape[0]
        softened, plain = features[:, :classes], features[:, classes : 2 * classes]
        variance, length = self.squares(features[:, 2 * classes :].square()).split(1, dim=1)
        tau = variance.clamp_min(1).sqrt()
        logits = softened.double() / tau + plain.double() + length * self.by_length
        return ClassPrediction.split(logits, tau[:, 0])


def can_be_folded(head: Head, rank: int) -> bool:
    if not isinstance(head, PooledHead):
        return False
    return 2 * len(head.discriminative.posterior.mean) + COORDINATES < rank


def folded(head: PooledHead, rows: Tensor) -> tuple[FoldedHead, Linear]:
    """Return the head, and the layer that makes its input from fused rows such as these."""
    first, second, shares = head.discriminative, head.generative, head.shares
    gaussians = second.gaussians
    by_length = -shares[1] * second.calibration.inverse_temperature / (2 * gaussians.inflation)

    def terms(z: Tensor) -> tuple[Tensor, Tensor]:
        """Return what is linear in the rows, and the two sums of squares."""
        coordinates, unseen = first.coordinates(z)
        mean, variance = first.posterior(coordinates, unseen)
        rotated = second.scaler(z) @ gaussians.basis
        length = (rotated / gaussians.eigenvalues.sqrt()).square().sum(dim=1, keepdim=True)
        density = second.calibration(gaussians.log_density(gaussians.distances(rotated)))
        plain = shares[0] * first.calibration.shift + shares[1] * density - length * by_length
        plain = plain if head.names is None else plain + shares[2] * head.names(z)
        softened = shares[0] * first.calibration.inverse_temperature * mean.double()
        # What all the classes share changes no probability, and would cost digits.
        logits = [each - each.mean(dim=1, keepdim=True) for each in (softened, plain)]
        linear = torch.cat([*logits, coordinates[:, -1 - COORDINATES : -1].double()], dim=1)
        return linear, torch.cat([softening(variance)[:, None].square(), length], dim=1)

    bias, *units = terms(pad(torch.eye(rows.shape[1], device=rows.device), (0, 0, 1, 0)))[0]
    linear, squares = terms(rows)
    design = pad(linear[:, 2 * len(by_length) :].square(), (0, 1), value=1)
    products = design.T @ design
    products.diagonal().mul_(1 + 1e-6).add_(1e-30)
    solution = torch.linalg.solve(products, design.T @ squares).T
    layer = Linear(weight=solution[:, :-1].contiguous(), bias=solution[:, -1].contiguous())
    fitted = FoldedHead(squares=layer, by_length=by_length - by_length.mean())
    return fitted, Linear(weight=(torch.stack(units) - bias).T, bias=bias)
