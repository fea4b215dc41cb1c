"""The variational bound of a Bayesian logistic layer, for all its labels at once.

F = Σ [softplus(μ + v/2) − yμ] + KL(q ‖ prior),   μ = offset + z·m,   v = z²·d

It is convex in m and log d. With d = 0 and no KL for it, it is the loss of a ridge probe.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from uqtool.heads.core import lbfgs
from uqtool.heads.core.chunks import chunks
from uqtool.heads.vbll.bound import Posterior

BIAS_VARIANCE = 100.0
TOLERANCE = 1e-5


@dataclass(frozen=True)
class BinaryBound:
    z: Tensor  # (rows, rank + 1), ending in a constant
    truth: Tensor  # (rows, labels), float32
    offset: Tensor  # (rows, labels)
    is_bayesian: bool = True

    def solve(self, s: float, start: Posterior | None = None) -> Posterior:
        prior = self.z.new_full((self.truth.shape[1], self.z.shape[1]), s)
        prior[:, -1] = BIAS_VARIANCE
        m, squares = torch.zeros_like(prior) if start is None else start.mean, self.z.square()
        chances = (self.z @ m.T + self.offset).sigmoid().T
        # In these units both halves of the problem have a curvature near 1.
        unit = (1 / prior + (chances * (1 - chances)) @ squares).rsqrt()
        if not self.is_bayesian:
            m = lbfgs.minimise(lambda at: self._probe(at, unit, prior), m / unit, TOLERANCE) * unit
            return Posterior(mean=m, variance=0 * m, prior_variance=m.new_zeros(()))
        units = torch.stack([unit, torch.full_like(unit, 2**0.5)])

        def unpack(point: Tensor) -> tuple[Tensor, Tensor]:
            m, log_d = point * units
            return m, log_d.minimum(prior.log() + 1).exp()  # keeps a long trial step finite

        def objective(point: Tensor) -> tuple[float, Tensor]:
            m, d = unpack(point)
            value = ((m.square() + d) / prior - 1 - (d / prior).log()).sum(dtype=torch.float64) / 2
            by_mean, precision = m / prior, 1 / prior
            parts = map(chunks, (self.z, squares, self.truth, self.offset))
            for z, square, truth, offset in zip(*parts, strict=True):
                mean = offset.addmm(z, m.T)
                widened = mean.addmm(square, d.T, alpha=0.5)
                value += (softplus(widened) - truth * mean).sum(dtype=torch.float64)
                chances = widened.sigmoid_()
                by_mean.addmm_((chances - truth).T, z)
                precision.addmm_(chances.T, square)
            return float(value), torch.stack([by_mean, (d * precision - 1) / 2]) * units

        first = torch.stack([m, -(1 / prior + chances @ squares).log()]) / units
        m, d = unpack(lbfgs.minimise(objective, first, TOLERANCE))
        return Posterior(mean=m, variance=d, prior_variance=m.new_tensor(s))

    def _probe(self, point: Tensor, unit: Tensor, prior: Tensor) -> tuple[float, Tensor]:
        m = point * unit
        logits = self.offset.addmm(self.z, m.T)
        value = (softplus(logits) - self.truth * logits).sum(dtype=torch.float64)
        gradient = (m / prior).addmm_((logits.sigmoid_() - self.truth).T, self.z)
        return float(value + (m.square() / prior).sum() / 2), gradient * unit
