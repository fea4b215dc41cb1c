"""The head that reads the depths: two ordinary heads, and what stands before and after them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from uqtool.heads.base import Frozen, Head, LatentSpace, Layers
from uqtool.heads.depth.fusion import Blocks, BlockScaler, Fusion
from uqtool.heads.depth.row_temperature import LayerDistances, RowTemperature
from uqtool.heads.depth.second import SecondHead
from uqtool.heads.pool.votes import Votes
from uqtool.heads.predictions import ClassPrediction, Prediction

LARGEST = 1e15  # of a feature, so that its square is finite


class BlockWidths(Frozen):
    widths: Tensor  # (taps,)
    has_distance: Tensor | None = None  # (taps,): whether its distance sets a `RowTemperature`

    def __post_init__(self) -> None:
        self._widths = self.widths.tolist()
        marks = [] if self.has_distance is None else self.has_distance.tolist()
        self._has_distance = [True, *marks]

    def forward(self, last: Tensor, depths: Tensor) -> Blocks:
        return [last.float(), *depths.split(self._widths, dim=1)]

    def for_distances(self, blocks: Blocks) -> Blocks:
        return [each for each, counts in zip(blocks, self._has_distance, strict=True) if counts]


class EvenRow(Frozen):
    """All the blocks as one row of length 1, in which each has the same weight."""

    layout: BlockWidths
    scaler: BlockScaler

    @classmethod
    def fit(cls, layout: BlockWidths, last: Tensor, depths: Tensor) -> Self:
        return cls(layout=layout, scaler=BlockScaler.even(layout(last, depths)))

    def forward(self, last: Tensor, depths: Tensor) -> Tensor:
        return self.scaler(self.layout(last, depths))


class AnyHead(Frozen):
    """A head of any kind, stored with the kind's name."""

    name: Tensor
    head: Head

    @classmethod
    def of(cls, head: Head) -> Self:
        device = next(head.buffers()).device
        name = torch.tensor(list(head.kind.encode()), dtype=torch.uint8, device=device)
        return cls(name=name, head=head)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], prefix: str = "") -> Self:
        name = bytes(tensors[f"{prefix}name"].tolist()).decode()
        kind = next(each for each in Head.__subclasses__() if each.kind == name)
        return cls.of(kind.from_tensors(tensors, f"{prefix}head."))


class DepthHead(Head):
    kind = "depths"

    layout: BlockWidths
    last: AnyHead  # on the last layer; outlier scores come from it, as fused ones are weaker
    fusion: Fusion | None  # unless it is folded into the second head's layer
    fused: AnyHead | None
    votes: Votes | None
    voters_row: EvenRow | None = None  # what the votes read, unless that is the last layer
    second: SecondHead | None = None
    layer_distances: LayerDistances | None = None  # these two are only in checkpoints of 0.2.0
    temperature: RowTemperature | None = None

    @property
    def doubts_strange_rows(self) -> bool:
        return self.second is not None or self.temperature is not None

    def condense(self, last: Tensor, depths: Tensor) -> Tensor:
        """Return all that is needed of the depths, in the order in which `_unpack` parts it."""
        # The bounds catch such a row by its last layer, but need a finite prediction to flatten.
        depths = depths.float().nan_to_num(0).clamp(-LARGEST, LARGEST)
        blocks = self.layout(last, depths)
        parts = [self.fusion(blocks)] if self.fusion else []
        if self.votes is not None:
            row = self.voters_row(last, depths) if self.voters_row else last
            parts.append(self.votes.logits(row))
        if self.second is not None:
            parts.append(self.second(blocks))
        if self.layer_distances is not None:
            parts.append(self.layer_distances(self.layout.for_distances(blocks)))
        return torch.cat(parts, dim=1)

    def read(self, features: Tensor, layers: Layers) -> Prediction:
        row, votes, rest = self._unpack(features, layers)
        signals = [rest]
        if self.second is not None:
            *signals, rest = rest.split(self.second.widths, dim=1)
            row = rest if self.fusion is None else row
        last = self.last.head(features)
        prediction = last if self.fused is None else self.fused.head(row)
        if self.votes is not None:
            prediction = self.votes(prediction, votes)
        if mix := self.second.mix if self.second else self.temperature:
            prediction = mix(prediction, *signals)
        if isinstance(last, ClassPrediction):
            return replace(prediction, ood_score=last.outlier_score)
        return prediction

    def latent_space(self, features: Tensor, layers: Layers | None = None) -> LatentSpace | None:
        if self.fused is None:
            return self.last.head.latent_space(features)
        return self.fused.head.latent_space(self._unpack(features, layers or {})[0])

    def _unpack(self, features: Tensor, layers: Layers) -> tuple[Tensor, Tensor, Tensor]:
        condensed = layers.get("condensed")
        if condensed is None:
            condensed = self.condense(features, layers["depths"])
        first = self.fusion.basis.shape[1] + 1 if self.fusion else 0
        second = first + (self.votes.layer.bias.shape[0] if self.votes else 0)
        return condensed[:, :first], condensed[:, first:second], condensed[:, second:]


class VotedHead(Head):
    """Any classifier of the last layer, with the pool's votes."""

    kind = "voted"

    last: AnyHead
    votes: Votes

    def forward(self, features: Tensor) -> ClassPrediction:
        return self.votes(self.last.head(features), self.votes.logits(features))
