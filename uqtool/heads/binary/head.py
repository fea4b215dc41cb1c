"""A logit for each label: a plain linear part, a Bayesian correction to it, and Platt scaling."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from uqtool.heads.base import Frozen, Layers, Linear
from uqtool.heads.core.coordinates import Coordinates, Standardiser
from uqtool.heads.depth.fusion import Fusion
from uqtool.heads.depth.head import BlockWidths
from uqtool.heads.vbll.bound import Posterior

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
        centred = logits.double() - base
        x = torch.stack([centred, torch.ones_like(centred), base.expand_as(logits)], dim=2)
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


@dataclass(frozen=True)
class BinaryPrediction:
    logits: Tensor  # (rows, labels), float64
    softening: Tensor  # (rows, labels): by what the posterior's variance divided them

    def uncertainties(self) -> tuple[Tensor, Tensor]:  # (rows,) each
        """Divide the entropy H into H/τ (aleatoric) and the rest, where τ is the softening."""
        total = log_loss(self.logits, self.logits.sigmoid())
        aleatoric = (total / self.softening).sum(dim=1)
        return aleatoric, total.sum(dim=1) - aleatoric

    def with_flat_prediction(self, rows: Tensor, spread: Tensor | None) -> "BinaryPrediction":
        """Give the marked rows even odds of every label."""
        return BinaryPrediction(self.logits.masked_fill(rows[:, None], 0), self.softening)


def softened(mean: Tensor, variance: Tensor) -> BinaryPrediction:
    tau = (1 + math.pi / 8 * variance.double()).sqrt()
    return BinaryPrediction(mean.double() / tau, tau)


def plain_inputs(features: Tensor, layers: Layers) -> Tensor:
    """What the plain part reads: an answer's statistics, and else the last layer."""
    return layers.get("statistics", features)


class BinaryHead(Frozen):
    kind: ClassVar[str] = "binary"

    centre: Linear | None = None  # the plain part
    layout: BlockWidths | None = None
    fusion: Fusion | None = None
    coordinates: Coordinates | None = None
    posterior: Posterior | None = None
    platt: Platt | None = None

    @classmethod
    def of(cls, **parts: Any) -> "BinaryHead":
        return cls(**parts)

    def read(self, features: Tensor, layers: Layers) -> BinaryPrediction:
        return self(features, layers)

    def forward(self, features: Tensor, layers: Layers) -> BinaryPrediction:
        mean = variance = features.new_zeros(())
        if self.posterior is not None and self.coordinates is not None:
            row = features
            if self.fusion is not None and self.layout is not None:
                row = self.fusion(self.layout(features, layers["depths"]))
            mean, variance = self.posterior(*self.coordinates(row))
        if self.centre is not None:
            mean = mean + self.centre(plain_inputs(features, layers))
        found = softened(mean, variance + torch.zeros_like(mean))
        return found if self.platt is None else replace(found, logits=self.platt(found.logits))
