"""The distribution of an amount or a count: zero with some chance, else gamma or lognormal."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from scipy.special import gammaincinv
from torch import Tensor
from torch.special import gammainc, ndtr, ndtri

from uqtool.heads.predictions import NumberPrediction

LEAST_LEVEL = 1e-12


@dataclass(frozen=True, kw_only=True)
class AmountPrediction(NumberPrediction):
    """Zero counts as a cell of width `step`, so that its NLL compares with any density's."""

    positive: Tensor  # the chance of an amount above zero
    size: Tensor  # that amount's mean
    noise: Tensor  # its variance over the squared mean
    doubt: Tensor  # the same for the mean itself
    step: Tensor  # the smallest amount seen
    is_gamma: Tensor  # boolean, as is the next
    is_count: Tensor

    @classmethod
    def of(cls, **parts: Tensor) -> Self:
        parts = {name: each.expand_as(parts["size"]) for name, each in parts.items()}
        positive, squares = parts["positive"], parts["positive"] * parts["size"].square()
        return cls(
            mean=positive * parts["size"],
            aleatoric=squares * (1 - positive + parts["noise"]),
            epistemic=squares * parts["doubt"],
            **parts,
        )

    def changed(self, **changes: Tensor) -> Self:
        """Replace some parts, and work out the moments again."""
        moments = ("mean", "aleatoric", "epistemic")
        return self.of(**{k: x for k, x in vars(self).items() if k not in moments} | changes)

    def with_flat_prediction(self, rows: Tensor, spread: Tensor | None) -> Self:
        """Widening a skewed amount around a small mean would only crowd it towards zero."""
        assert spread is not None
        unsure = {
            "positive": self.positive.clamp_min(0.5),
            "size": torch.maximum(self.size, spread / 2),
            "doubt": self.doubt + 2,
        }
        return self.changed(**{k: x.where(rows[:, None], vars(self)[k]) for k, x in unsure.items()})

    def nll(self, targets: Tensor) -> Tensor:
        y, (low, high) = targets.clamp_min(1e-300), self._cell(targets)
        sigma, shape = self._sigma(), self._shape()
        lognormal = self._z(y).square() / 2 + (sigma * y).log() + math.log(2 * math.pi) / 2
        scaled = y * shape / self.size
        gamma = scaled - shape * scaled.log() + shape.lgamma() + y.log()
        amount = gamma.where(self.is_gamma, lognormal)
        mass = self._below(high) - self._below(low.where(low > 1, 0.0))
        amount = amount.where(
            ~self.is_count | (mass < LEAST_LEVEL), -mass.clamp_min(LEAST_LEVEL).log()
        )
        # No fitting row was negative, so such a row gets a heavy tail beyond the cell of zero.
        zero = (self.step / (1 - self.positive)).log() + 2 * (targets.abs() / self.step).log1p()
        return (amount - self.positive.log()).where(targets > 0, zero)

    def cdf(self, targets: Tensor) -> Tensor:
        """Rows are spread evenly over a jump, so that a calibrated model gives uniform values."""
        low, high = self._jump(targets)
        rows = torch.arange(1, len(targets) + 1, device=targets.device, dtype=torch.float64)
        return low + (high - low) * (rows[:, None] * (math.sqrt(5) - 1) / 2 % 1)

    def quantile(self, level: float) -> Tensor:
        return self._quantile(torch.full_like(self.size, level))

    def nonconformity(self, targets: Tensor) -> Tensor:
        """Return how far into either tail a target lies, in a Gaussian's deviations."""
        low, high = (
            ndtri(each.clamp(LEAST_LEVEL, 1 - LEAST_LEVEL)) for each in self._jump(targets)
        )
        return torch.maximum(low, -high).clamp_min(0)

    def within(self, nonconformity: Tensor) -> tuple[Tensor, Tensor]:
        """The mean is always in, so coverage can only be higher."""
        reach = nonconformity + 1e-9  # so that a count on the very edge is inside
        low, high = (self._quantile(ndtr(each).expand_as(self.size)) for each in (-reach, reach))
        return torch.minimum(low, self.mean), torch.maximum(high, self.mean)

    def crps(self, targets: Tensor) -> Tensor:
        """Return E|X − y| − E|X − X′|/2. A count is scored by its continuous form."""
        y, p, sigma, shape = targets.clamp_min(0), self.positive, self._sigma(), self._shape()
        weighted = gammainc(shape + 1, y * shape / self.size).where(
            self.is_gamma, ndtr(self._z(y) - sigma)
        )
        from_target = y * (2 * self._below(y) - 1) + self.size * (1 - 2 * weighted)
        gamma_gini = ((shape + 0.5).lgamma() - (shape + 1).lgamma()).exp() / math.sqrt(math.pi)
        gini = gamma_gini.where(self.is_gamma, 2 * ndtr(sigma / math.sqrt(2)) - 1)
        between = p * self.size * (1 - p + p * gini)
        return (1 - p) * y + p * from_target - between + (y - targets)

    def _shape(self) -> Tensor:
        return 1 / (self.noise + self.doubt)

    def _sigma(self) -> Tensor:
        return (self.noise + self.doubt).log1p().sqrt()

    def _z(self, y: Tensor) -> Tensor:
        return (y / self.size).log() / self._sigma() + self._sigma() / 2

    def _below(self, y: Tensor) -> Tensor:
        """Return the chance that a positive amount is below y."""
        y, shape = y.clamp_min(0), self._shape()
        return gammainc(shape, y * shape / self.size).where(self.is_gamma, ndtr(self._z(y)))

    def _cell(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        return targets - self.is_count / 2, targets + self.is_count / 2

    def _jump(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the chances of less than the target, and of no more."""
        low, high = self._cell(targets)
        low = low.where(~self.is_count | (low > 1), 0.0)  # 1 takes every amount below 1.5
        below = [1 - self.positive + self.positive * self._below(each) for each in (low, high)]
        at_most_zero = (1 - self.positive) * (targets == 0)
        return below[0] * (targets > 0), below[1].where(targets > 0, at_most_zero)

    def _quantile(self, levels: Tensor) -> Tensor:
        inner = (1 - (1 - levels) / self.positive).clamp(0, 1 - LEAST_LEVEL)
        sigma, shape = self._sigma(), self._shape()
        unit = gammaincinv(shape.detach().cpu().numpy(), inner.detach().cpu().numpy())
        lognormal = (sigma * ndtri(inner) - sigma.square() / 2).exp()
        amount = self.size * (shape.new_tensor(unit) / shape).where(self.is_gamma, lognormal)
        return amount.round().clamp_min(1).where(self.is_count, amount) * (inner > 0)
