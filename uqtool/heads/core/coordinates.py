"""The coordinates that heads work in, and the fitting rows in them, in blocks for the solvers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.heads.base import FitData, Frozen, Linear
from uqtool.heads.core.chunks import chunks, column_moments, gram, indicators, varies
from uqtool.heads.core.footprint import KEPT_BYTES

NEGLIGIBLE_EIGENVALUE = 1e-6  # of the largest
LEAST_INDICATOR_DEVIATION = 0.25  # or one rare category would outweigh every measurement

ROWS_THAT_SPAN = 1.25  # for each feature
SMALL_BYTES = 2**27  # blocks this small in all are gathered once, not on every pass


class Standardiser(Frozen):
    """Gives each column mean 0 and deviation 1, in float64."""

    mean: Tensor  # (width,)
    deviation: Tensor  # (width,)

    @classmethod
    def fit(cls, columns: Tensor) -> "Standardiser":
        variance, mean = column_moments(chunks(columns))
        deviation = variance.sqrt().maximum(LEAST_INDICATOR_DEVIATION * indicators(columns))
        return cls(mean=mean, deviation=deviation.where(varies(columns), 1.0))

    def forward(self, columns: Tensor) -> Tensor:
        return (columns.double() - self.mean) / self.deviation


def input_standardiser(data: FitData) -> Standardiser:
    """Give a table's columns unit variance each, and a backbone's features on average."""
    if data.tabular:
        return Standardiser.fit(data.features)
    variance, mean = column_moments(chunks(data.features))
    shared = variance.mean().sqrt().clamp_min(1e-150)
    return Standardiser(mean=mean, deviation=torch.ones_like(mean) * shared)


class Scaler(Frozen):
    """Centres the rows and scales them all by one number, to a mean squared length of 1."""

    columns: Standardiser | None  # applied first, for tables
    unit_length: Tensor  # whether each row is then divided by its length
    centre: Tensor  # (width,)
    scale: Tensor

    @classmethod
    def fit(cls, features: Tensor, *, tabular: bool, unit_length: bool) -> "Scaler":
        scaler = cls(
            columns=Standardiser.fit(features) if tabular else None,
            unit_length=torch.tensor(unit_length, device=features.device),
            centre=torch.zeros(features.shape[1], device=features.device),
            scale=torch.ones((), device=features.device),
        )
        variance, mean = column_moments(map(scaler, chunks(features)))
        scaler.centre, scaler.scale = mean.float(), variance.sum().sqrt().clamp_min(1e-12).float()
        return scaler

    def forward(self, features: Tensor) -> Tensor:  # (rows, width) -> (rows, width), float32
        x = (features if self.columns is None else self.columns(features)).float()
        # An exported graph cannot branch on a tensor.
        length = x.norm(dim=1, keepdim=True).clamp_min(1e-12).where(self.unit_length, 1.0)
        return torch.addcmul(-self.centre / self.scale, x, 1 / (length * self.scale))


def candidate_scalers(data: FitData) -> list[Scaler]:
    """Return the scalers for the folds to try. In a table, a row's length may carry signal."""
    return [
        Scaler.fit(data.features, tabular=data.tabular, unit_length=unit_length)
        for unit_length in ((False, True) if data.tabular else (not data.is_fused,))
    ]


class Coordinates(Frozen):
    """Scaled rows in the eigenbasis of the fitting rows, with a constant for the bias.

    They are rotated, not whitened: an isotropic prior on whitened features overfits.
    """

    scaler: Scaler
    basis: Tensor  # (width, rank), orthonormal columns

    @classmethod
    def fit(cls, features: Tensor, scaler: Scaler) -> "Coordinates":
        wide = len(features) < features.shape[1]
        if wide:
            x = scaler(features).double()
        # Any rotation is a valid basis, so here float32 products are enough.
        values, vectors = torch.linalg.eigh(
            x @ x.T if wide else gram(map(scaler, chunks(features)))
        )
        kept = values > NEGLIGIBLE_EIGENVALUE * values[-1]
        values, vectors = values[kept], vectors[:, kept]
        basis = x.T @ vectors / values.sqrt() if wide else vectors
        return cls(scaler=scaler, basis=basis.float())

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:  # (rows, rank + 1), (rows,)
        """Return each row's coordinates, and its squared length outside the basis."""
        x = self.scaler(features)
        z = x @ self.basis
        unseen = (x.norm(dim=1).square() - z.norm(dim=1).square()).clamp_min(0)
        return pad(z, (0, 1), value=1.0), unseen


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

    def blocks(self, rows: Tensor, centre: Linear | None) -> Iterable[Block]:
        """Return blocks of these rows that can be passed over many times."""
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
