"""Logistic regressions of a few numbers, by Newton's method, and Platt scaling made of them."""

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from uqtool.heads.base import Linear
from uqtool.heads.core.coordinates import Standardiser
from uqtool.heads.frozen import Frozen

MOST_STEPS, MOST_HALVINGS = 50, 20
OWN_PRECISION = 10.0  # of a label's slope and intercept, around the shared pair
WEAK_PRECISION = 0.1


def log_loss(logits: Tensor, truth: Tensor) -> Tensor:
    return softplus(logits) - truth * logits


def solve(x: Tensor, y: Tensor, mean: Tensor, precision: Tensor | float) -> Tensor:
    """Return each problem's most probable weights. `x` is (problems, rows, inputs), in float64."""
    weights = mean.expand(len(x), -1).clone()
    ridge = torch.diag(torch.ones_like(weights[0]) * precision)

    def objective(at: Tensor) -> Tensor:
        penalty = (precision * (at - mean).square()).sum(dim=1) / 2
        return log_loss((x @ at[..., None])[..., 0], y).sum(dim=1) + penalty

    value = objective(weights)
    for _ in range(MOST_STEPS):
        chance = (x @ weights[..., None]).sigmoid()
        gradient = (x.mT @ (chance - y[..., None].double()))[..., 0] + precision * (weights - mean)
        step = torch.linalg.solve(x.mT @ (x * (chance * (1 - chance))) + ridge, gradient)
        for _ in range(MOST_HALVINGS):
            if not (is_worse := (reached := objective(weights - step)) > value + 1e-9).any():
                break
            step = step.where(~is_worse[:, None], step / 2)
        weights, gain, value = weights - step, value - reached, reached
        if gain.max() < 1e-7:
            break
    return weights


def fit_logistic(inputs: Tensor, truth: Tensor) -> Linear:  # (rows, inputs), (rows,)
    """With a ridge of 1 on the standardised inputs."""
    scale = Standardiser.fit(inputs)
    x = pad(scale(inputs), (0, 1), value=1.0)
    precision = pad(x.new_ones(inputs.shape[1]), (0, 1), value=WEAK_PRECISION)
    solution = solve(x[None], truth[None], 0 * precision, precision)
    weight = solution[:, :-1] / scale.deviation
    return Linear(weight=weight, bias=solution[:, -1] - weight @ scale.mean)


def base_logits(truth: Tensor) -> Tensor:  # (rows, labels) -> (labels,)
    return ((truth.sum(dim=0).double() + 0.5) / (len(truth) + 1)).logit()


class Platt(Frozen):
    slope: Tensor  # (labels,)
    intercept: Tensor  # (labels,)

    @classmethod
    def fit(cls, logits: Tensor, truth: Tensor) -> "Platt":  # held out, (rows, labels) each
        """Around its base rate, each label gets a line of its own, drawn towards a shared one."""
        base = base_logits(truth)
        x = torch.stack(
            [logits.double() - base, torch.ones_like(logits).double(), base.expand_as(logits)],
            dim=2,
        )
        x, y = x.transpose(0, 1), truth.T
        # The third input is the base rate, whose weight is held at 1.
        start, weak = x.new_tensor([1, 0, 1]), x.new_tensor([WEAK_PRECISION, WEAK_PRECISION, 1e12])
        found = solve(x.reshape(1, -1, 3), y.reshape(1, -1), start, weak)
        if len(base) > 1:
            found = solve(x, y, found[0], weak.clamp_min(OWN_PRECISION))
        # A falling line would learn only that a fold's own rows were missing from its fit.
        slope = found[:, 0].clamp_min(0)
        return cls(slope=slope, intercept=(1 - slope) * base + found[:, 1] * (slope > 0))

    def forward(self, logits: Tensor) -> Tensor:
        return self.slope * logits.double() + self.intercept
