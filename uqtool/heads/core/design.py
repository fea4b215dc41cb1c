"""The fitting rows in a head's coordinates, served in blocks to the convex solvers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from uqtool.heads.base import FitData, Linear
from uqtool.heads.core.chunks import chunks
from uqtool.heads.core.coordinates import Coordinates
from uqtool.heads.core.memory import KEPT_BYTES

ROWS_THAT_SPAN = 1.25  # for each feature
SMALL_BYTES = 2**27  # blocks this small in all are gathered once, not on every pass


@dataclass(frozen=True)
class Block:
    z: Tensor  # (rows, rank + 1)
    labels: Tensor  # (rows,)
    offset: Tensor | None = None  # (rows, classes), added to the logits

    @cached_property
    def squares(self) -> Tensor:
        return self.z.square()


class Design:
    """Keeps as many projected rows as its budget allows, and projects the others on demand."""

    def __init__(self, data: FitData, coordinates: Coordinates) -> None:
        self.data, self.coordinates = data, coordinates
        columns = coordinates.basis.shape[1] + 1
        kept = data.features[: KEPT_BYTES // (4 * columns)]
        self.z = coordinates.basis.new_empty(len(kept), columns)
        self.unseen = self.z.new_empty(len(kept))
        for features, z, unseen in zip(*map(chunks, (kept, self.z, self.unseen)), strict=True):
            z[:], unseen[:] = coordinates(features)

    def for_fold(self, rows: Tensor) -> "Design":
        """Give few training rows a basis of their own.

        In one that held-out rows helped to span, those would seem less strange than new rows do.
        """
        if len(rows) >= ROWS_THAT_SPAN * self.data.features.shape[1]:
            return self
        return Design(self.data, Coordinates.fit(self.data.features[rows], self.coordinates.scaler))

    def project(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `Coordinates` gives for these fitting rows."""
        if rows.max() < len(self.z):
            return self.z[rows], self.unseen[rows]
        return self.coordinates(self.data.features[rows])

    def blocks(self, rows: Tensor | None = None, centre: Linear | None = None) -> Iterable[Block]:
        """Return blocks of these rows, or of all, that can be passed over many times."""
        if rows is None:
            rows = torch.arange(len(self.data.targets), device=self.z.device)
        lazy = _Blocks(self, rows, centre)
        row_bytes = 8 * self.z.shape[1] + (0 if centre is None else 4 * self.data.classes)
        return list(lazy) if len(rows) * row_bytes <= SMALL_BYTES else lazy


@dataclass(frozen=True)
class _Blocks:
    design: Design
    rows: Tensor
    centre: Linear | None

    def __iter__(self) -> Iterator[Block]:
        data = self.design.data
        for rows in chunks(self.rows):
            offset = None if self.centre is None else self.centre(data.features[rows]).float()
            yield Block(self.design.project(rows)[0], data.targets[rows], offset)
