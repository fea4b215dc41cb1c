"""A few numbers on top of a frozen head, which follow newly labelled rows.

Classes and labels get a temperature, and a bias each. A number gets a line through its mean, and a
factor on its spread. Several filters learn these, each forgetting at its own rate, and the one that
has lately predicted best is used. A filter keeps a Gaussian over the numbers, and no row.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.heads.base import Frozen
from uqtool.heads.binary.head import BinaryPrediction, log_loss
from uqtool.heads.core.hurdle import AmountPrediction
from uqtool.heads.predictions import (
    ClassPrediction,
    GaussianPrediction,
    NumberPrediction,
    Prediction,
    as_array,
    some_rows,
)

MEMORIES = (math.inf, 4000, 1000, 250, 60)  # rows, after which a filter's weight falls by e
DISCOUNT = 0.8  # of a filter's earlier losses, at each update
MARGIN = 4.0  # in summed NLL, by which a shorter memory must win
MOST_BIASES, SHOWN_BIASES = 200, 5
RIDGE = 1.0  # towards no correction, which keeps the bias of an absent class finite
SHIFT_UNIT = 10.0  # typical deviations

Correctable = Prediction | BinaryPrediction


class Units(NamedTuple):
    """What a head predicted of some units, and their truth."""

    prediction: Any  # a `Correctable`
    targets: Tensor

    def take(self, units: Tensor) -> "Units":
        return Units(some_rows(self.prediction, units), self.targets[units])


class Correction(Frozen):
    """All zeros change nothing."""

    values: Tensor  # the log of an inverse temperature, then biases; or (3 × targets,)
    unit: Tensor | None  # (targets,), of a number's shift

    @classmethod
    def none_for(cls, found: Correctable) -> "Correction":
        if isinstance(found, NumberPrediction):
            unit = SHIFT_UNIT * found.std.log().mean(dim=0).exp()
            return cls(values=unit.new_zeros(3 * len(unit)), unit=unit)
        logits = found.log_probs if isinstance(found, ClassPrediction) else found.logits
        biases = logits.shape[1] if logits.shape[1] <= MOST_BIASES else 0
        return cls(values=logits.new_zeros(1 + biases), unit=None)

    def forward(self, found: Any, values: Tensor | None = None) -> Any:
        values = self.values if values is None else values
        if isinstance(found, NumberPrediction):
            assert self.unit is not None
            slope, shift, widening = values.view(3, -1)
            shift, factor = shift * self.unit, (2 * widening).exp()
            if isinstance(found, AmountPrediction):  # which must stay positive
                noise, doubt = found.noise * factor, found.doubt * factor
                return found.changed(size=found.size * slope.exp(), noise=noise, doubt=doubt)
            return found.rescaled(slope.exp() * found.mean + shift, factor)
        scale, bias = values[0].exp(), values[1:] if len(values) > 1 else 0
        if isinstance(found, BinaryPrediction):
            return replace(found, logits=scale * found.logits + bias)
        return found.with_logits(scale * found.log_probs + bias)

    def described(self, labels: Sequence[str]) -> dict[str, Any]:
        if self.unit is not None:
            slope, shift, widening = self.values.view(3, -1)
            found = {"slope": slope.exp(), "shift": shift * self.unit, "spread": widening.exp()}
            return {k: float(x) if len(x) == 1 else x.tolist() for k, x in found.items()}
        biases = dict(zip(labels or ["right"], self.values[1:].tolist(), strict=False))
        largest = sorted(biases, key=lambda name: -abs(biases[name]))[:SHOWN_BIASES]
        shown = {name: biases[name] for name in largest if biases[name]}
        return {"temperature": float((-self.values[0]).exp()), "biases": shown}

    def loss(self, units: Units, values: Tensor, *, is_smooth: bool = False) -> Tensor:
        """Return the summed NLL. An amount's has no gradient, so its two moments may stand in."""
        found = self(units.prediction, values)
        if isinstance(found, BinaryPrediction):
            return log_loss(found.logits, units.targets.double()).sum()
        if is_smooth and isinstance(found, AmountPrediction):
            found = GaussianPrediction(mean=found.mean, aleatoric=found.std.square())
        return found.nll(units.targets).sum()


class Filters(Frozen):
    means: Tensor  # (memories, values)
    precisions: Tensor  # (memories, values, values)
    losses: Tensor  # (1 + memories,): first that of no correction

    @classmethod
    def start(cls, none: Correction, parts: Sequence[Units], share: Tensor) -> "Filters":
        """Each is as sure of no correction as `share` times these rows would make it."""
        flat = none.values.new_zeros(len(none.values), len(none.values))
        curvature = _curvature(none, parts, _most_probable(none, parts, none.values, flat))
        return cls(
            means=none.values.repeat(len(MEMORIES), 1),
            precisions=share[:, None, None] * curvature,
            losses=none.values.new_zeros(1 + len(MEMORIES)),
        )

    @property
    def best(self) -> int:
        """The longest memory that is about as good as any, counting no correction as 0."""
        return int((self.losses <= self.losses.min() + MARGIN).nonzero()[0])


class Learnt(NamedTuple):
    filters: Filters
    correction: Correction
    without: list[Correction]  # each half of the rows


def learn(filters: Filters, form: Correction, halves: Sequence[Units], rows: int) -> Learnt:
    """Each filter is scored twice: as it was, and on each half of the rows after the other half.

    The first score says whether a change lasts, and the second shows a new change at once.
    """
    zero = torch.zeros_like(form.values)
    means, precisions, crossed = [], [], [[zero, zero]]
    for memory, mean, precision in zip(MEMORIES, filters.means, filters.precisions, strict=True):
        prior = precision * math.exp(-rows / memory)
        crossed.append([_most_probable(form, [other], mean, prior) for other in halves[::-1]])
        means.append(_most_probable(form, halves, mean, prior))
        precisions.append(prior + _curvature(form, halves, means[-1]))
    losses = [
        (form.loss(x, before) + form.loss(x, at)) / 2
        for before, pair in zip([zero, *filters.means], crossed, strict=True)
        for x, at in zip(halves, pair, strict=True)
    ]
    newest = torch.stack(losses).view(-1, 2).sum(dim=1).nan_to_num(1e300)
    totals = DISCOUNT * filters.losses + newest
    filters = Filters(means=torch.stack(means), precisions=torch.stack(precisions), losses=totals)
    chosen = [[zero, *means][filters.best], *crossed[filters.best]]
    correction, *without = (form.changed(values=each) for each in chosen)
    return Learnt(filters, correction, without)


def _summed(form: Correction, parts: Sequence[Units], values: Tensor) -> Tensor:
    return torch.stack([form.loss(each, values, is_smooth=True) for each in parts]).sum()


def _curvature(form: Correction, parts: Sequence[Units], values: Tensor) -> Tensor:
    """Return the Hessian, less any negative part, which heavy tails can give it."""
    with torch.enable_grad():
        hessian = torch.autograd.functional.hessian(lambda at: _summed(form, parts, at), values)
    sizes, axes = torch.linalg.eigh(hessian.nan_to_num(0, 0, 0))
    return axes * sizes.clamp_min(0) @ axes.T


def _most_probable(form: Correction, parts: Sequence[Units], mean: Tensor, prior: Tensor) -> Tensor:
    if isinstance(parts[0].prediction, NumberPrediction):  # whose slope and shift nearly coincide
        scale = prior + _curvature(form, parts, mean)
    else:
        rows = sum(len(each.targets) for each in parts)
        scale = prior + pad(mean.new_full((1,), rows / 4), (0, len(mean) - 1), value=0).diag()
    sizes, axes = torch.linalg.eigh(scale)
    whitening = axes / (sizes.clamp_min(0) + RIDGE).sqrt()

    @torch.enable_grad()
    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        step = mean.new_tensor(point).requires_grad_()
        values = mean + (move := whitening @ step)
        loss = _summed(form, parts, values) + (move @ prior @ move + RIDGE * values @ values) / 2
        return float(loss.detach()), as_array(torch.autograd.grad(loss, step)[0])

    found = scipy.optimize.minimize(objective, np.zeros(len(mean)), jac=True, method="L-BFGS-B")
    values = mean + whitening @ mean.new_tensor(found.x)
    return values if values.isfinite().all() else mean
