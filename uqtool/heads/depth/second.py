"""A second head, fitted on damaged copies too, to which a strange row's logits move."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

from uqtool.heads.base import Frozen
from uqtool.heads.depth.fusion import Blocks, BlockScaler
from uqtool.heads.predictions import ClassPrediction, entropy

ORDINARY, FAR = 1.0, 4.0  # deviations: signals start to count at one, and level off at the other
LEAST_LOG_SCALE = -12.0  # so that some class stays the likeliest


def as_signals(deviations: Tensor) -> Tensor:
    return FAR * (softplus(deviations - ORDINARY) / FAR).log1p()


class HalfLinear(Frozen):
    """An affine map that is stored in float16, and computed in float32."""

    weight: Tensor  # (outputs, width), each row up to 1 in size
    scale: Tensor  # (outputs,)
    bias: Tensor  # (outputs,)

    def __post_init__(self) -> None:
        self._weight: Tensor
        self.register_buffer("_weight", self.weight.float() * self.scale[:, None], persistent=False)

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor) -> Self:
        scale = weight.abs().amax(dim=1).float().clamp_min(1e-30)
        return cls(
            weight=(weight / scale[:, None]).half().contiguous(), scale=scale, bias=bias.float()
        )

    def forward(self, rows: Tensor) -> Tensor:
        return (self._weight @ rows.T).T + self.bias  # quicker this way round, on few rows


class Mix(Frozen):
    """logits = g·clean + (1 − g)·h·ridge, where g and h fall as a row's signals rise.

    A row that is strange to both heads has a small g and a small h, and so is unsure.
    """

    usual: Tensor  # (2, measures): the mean and the deviation of clean held-out rows'
    offsets: Tensor  # (2,): of log g and log h
    slopes: Tensor  # (signals, 2), none negative

    def signals(self, measures: Tensor) -> Tensor:  # (rows, 2 × measures − 1), positive
        """A block may be unusually long or short, and the marker, which is last, only high."""
        # onnxruntime has no softplus in float64.
        deviations = ((measures - self.usual[0]) / self.usual[1]).float()
        return as_signals(torch.cat([deviations, -deviations[:, :-1]], dim=1)).double()

    def forward(self, clean: ClassPrediction, measures: Tensor, ridge: Tensor) -> ClassPrediction:
        """`ridge` has no columns if it knows no classes. The doubt that is added is epistemic."""
        gates = (-self.signals(measures) @ self.slopes).clamp_min(LEAST_LOG_SCALE).exp()
        scales, (g, h) = self.offsets.exp(), gates.split(1, dim=1)
        logits = g * scales[0] * clean.log_probs
        if ridge.shape[1]:
            logits = logits + (1 - g) * h * scales[1] * ridge.double()
        log_probs = logits.log_softmax(dim=1)
        if clean.aleatoric is None or clean.epistemic is None:
            return replace(clean, log_probs=log_probs)
        total, before = entropy(log_probs), clean.aleatoric + clean.epistemic
        aleatoric = total.minimum(before) * clean.aleatoric / before.clamp_min(1e-30)
        return replace(clean, log_probs=log_probs, aleatoric=aleatoric, epistemic=total - aleatoric)


def measured(scaler: BlockScaler, blocks: Blocks) -> tuple[Tensor, Tensor]:
    """Return the scaled row, and the logarithms of its blocks' lengths."""
    parts, inverse_lengths = scaler.measured(blocks)
    return torch.cat(parts, dim=1), -inverse_lengths.clamp_min(1e-30).log()


class SecondHead(Frozen):
    scaler: BlockScaler  # with equal weights
    layer: HalfLinear  # gives the marker, the ridge's classes, and then what a folded head reads
    classes: Tensor  # how many of those the ridge has: all, or none
    mix: Mix

    def __post_init__(self) -> None:
        classes = int(self.classes)
        self.widths = [self.mix.usual.shape[1], classes, len(self.layer.bias) - 1 - classes]

    def forward(self, blocks: Blocks) -> Tensor:
        """Return the measures, the ridge's classes and the rest, in their `widths`."""
        row, lengths = measured(self.scaler, blocks)
        return torch.cat([lengths, self.layer(row)], dim=1)
