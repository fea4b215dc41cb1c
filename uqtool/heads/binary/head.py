"""A logit for each label: a plain linear part, a Bayesian correction to it, and Platt scaling."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from uqtool.heads.base import Layers, Linear
from uqtool.heads.binary.logistic import Platt, log_loss
from uqtool.heads.core.coordinates import Coordinates
from uqtool.heads.depth.fusion import Fusion
from uqtool.heads.depth.head import Layout
from uqtool.heads.frozen import Frozen
from uqtool.heads.vbll.bound import Posterior


@dataclass(frozen=True)
class BinaryPrediction:
    logits: Tensor  # (rows, labels), float64
    softening: Tensor  # (rows, labels): by what the posterior's variance divided them

    def uncertainties(self) -> tuple[Tensor, Tensor]:  # (rows,) each
        """Divide the entropy H into H/τ (aleatoric) and the rest, where τ is the softening."""
        total = log_loss(self.logits, self.logits.sigmoid())
        aleatoric = (total / self.softening).sum(dim=1)
        return aleatoric, total.sum(dim=1) - aleatoric


def softened(mean: Tensor, variance: Tensor) -> BinaryPrediction:
    tau = (1 + math.pi / 8 * variance.double()).sqrt()
    return BinaryPrediction(mean.double() / tau, tau)


def plain_inputs(features: Tensor, layers: Layers) -> Tensor:
    """What the plain part reads: an answer's statistics, and else the last layer."""
    return layers.get("statistics", features)


class BinaryHead(Frozen):
    kind: ClassVar[str] = "binary"

    centre: Linear | None  # the plain part
    layout: Layout | None
    fusion: Fusion | None
    coordinates: Coordinates | None
    posterior: Posterior | None
    platt: Platt | None

    @classmethod
    def of(cls, **parts: Frozen | None) -> "BinaryHead":
        return cls(**dict.fromkeys(cls.__annotations__.keys() - {"kind"}) | parts)  # type: ignore[arg-type]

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
        return (
            found
            if self.platt is None
            else BinaryPrediction(self.platt(found.logits), found.softening)
        )
