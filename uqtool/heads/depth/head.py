"""The head that reads the depths: two ordinary heads, and what stands before and after them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from uqtool.heads.base import Frozen, Head, LatentSpace, Layers
from uqtool.heads.depth.fusion import Blocks, BlockScaler, Fusion
from uqtool.heads.depth.row_temperature import LayerDistances, RowTemperature
from uqtool.heads.pool.votes import Votes
from uqtool.heads.predictions import ClassPrediction, Prediction

LARGEST = 1e15  # of a feature, so that its square is finite


class BlockWidths(Frozen):
    widths: Tensor  # (taps,)
    has_distance: Tensor  # (taps,): whether the distance at a tap sets a row's temperature

    def __init__(self, *, widths: Tensor, has_distance: Tensor) -> None:
        super().__init__(widths=widths, has_distance=has_distance)
        self._widths, self._has_distance = widths.tolist(), [True, *has_distance.tolist()]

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
        blocks = layout(last, depths)
        weights = blocks[0].new_full((len(blocks),), 1 / len(blocks))
        return cls(layout=layout, scaler=BlockScaler.fit(blocks, weights))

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
    fusion: Fusion | None
    fused: AnyHead | None
    layer_distances: LayerDistances | None
    votes: Votes | None
    voters_row: EvenRow | None  # what the votes read, unless that is the last layer
    temperature: RowTemperature | None

    def condense(self, last: Tensor, depths: Tensor) -> Tensor:
        """Return all that is needed of the depths: the fused row, and then the signals."""
        # The bounds catch such a row by its last layer, but need a finite prediction to flatten.
        depths = depths.float().nan_to_num(0).clamp(-LARGEST, LARGEST)
        blocks = self.layout(last, depths)
        parts = [self.fusion(blocks)] if self.fusion else []
        if self.votes is not None:
            parts.append(
                self.votes.logits(self.voters_row(last, depths) if self.voters_row else last)
            )
        if self.layer_distances is not None:
            parts.append(self.layer_distances(self.layout.for_distances(blocks)))
        return torch.cat(parts, dim=1)

    def read(self, features: Tensor, layers: Layers) -> Prediction:
        row, signals = self._unpack(features, layers)
        last = self.last.head(features)
        prediction = last if self.fused is None else self.fused.head(row)
        if self.votes is not None:
            classes = len(self.votes.layer.bias)
            prediction, signals = self.votes(prediction, signals[:, :classes]), signals[:, classes:]
        if self.temperature is not None:
            prediction = self.temperature(prediction, signals)
        return (
            with_outlier_score(prediction, last)
            if isinstance(last, ClassPrediction)
            else prediction
        )

    def latent_space(self, features: Tensor, layers: Layers | None = None) -> LatentSpace | None:
        if self.fused is None:
            return self.last.head.latent_space(features)
        return self.fused.head.latent_space(self._unpack(features, layers or {})[0])

    def _unpack(self, features: Tensor, layers: Layers) -> tuple[Tensor, Tensor]:
        condensed = layers.get("condensed")
        if condensed is None:
            condensed = self.condense(features, layers["depths"])
        width = self.fusion.basis.shape[1] + 1 if self.fusion else 0
        return condensed[:, :width], condensed[:, width:]


class VotedHead(Head):
    """Any classifier of the last layer, with the pool's votes."""

    kind = "voted"

    last: AnyHead
    votes: Votes

    def forward(self, features: Tensor) -> ClassPrediction:
        return self.votes(self.last.head(features), self.votes.logits(features))


def with_outlier_score(prediction: ClassPrediction, last: ClassPrediction) -> ClassPrediction:
    own = last.epistemic if last.ood_score is None else last.ood_score
    return replace(prediction, ood_score=own)
