"""Rows so far from the fitting rows that nothing a head says of them can be trusted."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uqtool.decisions.distances import MahalanobisModel
from uqtool.heads.base import FitData, Frozen
from uqtool.heads.core.chunks import chunks, column_moments, column_ranges, even_sample

DEVIATIONS = 5.0  # past a column's furthest fitting row
TAIL, TAIL_FACTOR = 0.05, 3.0  # a long tail moves the bound out by this many of its lengths
TAIL_ROWS = 20_000
LEAST_SHARE_OF_LENGTH = 0.01
FAMILIAR_ROWS = 20  # with most measurements empty, from which a head can learn such rows
ABSURD = 1e4  # deviations, or lengths


class FeatureBounds(Frozen):
    """A box around a table's rows, or a ball around embeddings."""

    low: Tensor  # (width,)
    high: Tensor  # (width,)
    radius: Tensor | None = None  # around the middle of the box
    shortest: Tensor | None = None  # an embedding of zeros is a failure upstream
    gaps: Tensor | None = None  # (width,): weighs the marks of empty cells, to 1 if too many
    spread: Tensor | None = None  # (targets,): the range of a regression's targets

    @classmethod
    def fit(cls, data: FitData, gaps: Sequence[float] = ()) -> "FeatureBounds":
        variance, mean = column_moments(chunks(data.features))
        spread = None
        if not data.classifies:
            extent = data.targets.amax(dim=0) - data.targets.amin(dim=0)
            spread = _rounded_up(extent, data.targets.std(dim=0))
        if not data.tabular:
            parts = chunks(data.features)
            furthest = torch.stack([(each.double() - mean).norm(dim=1).max() for each in parts])
            shortest = torch.stack([each.double().norm(dim=1).min() for each in parts]).min()
            radius = torch.maximum(DEVIATIONS * variance.sum().sqrt(), 2 * furthest.max())
            low, high, shortest = mean - radius, mean + radius, LEAST_SHARE_OF_LENGTH * shortest
            return cls(low=low, high=high, radius=radius, shortest=shortest, spread=spread)

        low, high = column_ranges(data.features)
        some = data.features[even_sample(len(data.features), TAIL_ROWS)]
        some = some.double().sort(dim=0).values
        inner = int(TAIL * len(some))
        # A column of 0 and 1 may take either value, and a constant one says nothing of its scale.
        least = (DEVIATIONS * variance.sqrt()).where(low < high, 10 * high.abs().clamp_min(1))
        weights = mean.new_tensor(gaps) if any(gaps) else None
        if weights is not None:
            emptied = sum(
                int((each.double() @ weights >= 1).sum()) for each in chunks(data.features)
            )
            weights = weights if emptied < FAMILIAR_ROWS else None
        below = mean - low + torch.maximum(least, TAIL_FACTOR * (some[inner] - low))
        above = high - mean + torch.maximum(least, TAIL_FACTOR * (high - some[-1 - inner]))
        return cls(
            low=mean - _rounded_up(below, least / DEVIATIONS),
            high=mean + _rounded_up(above, least / DEVIATIONS),
            gaps=weights,
            spread=spread,
        )

    @classmethod
    def widest(cls, geometry: MahalanobisModel) -> "FeatureBounds":
        """Return bounds that only absurd numbers cross."""
        reach = geometry.deviation * ABSURD + geometry.centre.abs()
        if geometry.radius is not None:  # it knows only directions
            reach = torch.full_like(reach, ABSURD**3)
        return cls(low=geometry.centre - reach, high=geometry.centre + reach)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:  # (rows, width), (rows,)
        """Return features on which a head stays finite, and mark the rows beyond the bounds."""
        x, middle = features.double(), (self.low + self.high) / 2
        bounded = x.clamp(self.low, self.high)
        out_of_range = (bounded != x).any(dim=1)  # as with NaN
        x = bounded.where(x == x, middle)
        if self.radius is not None and self.shortest is not None:
            out_of_range = out_of_range | ((x - middle).square().sum(dim=1) > self.radius.square())
            out_of_range = out_of_range | (x.square().sum(dim=1) < self.shortest.square())
        if self.gaps is not None:
            out_of_range = out_of_range | ((x * self.gaps).sum(dim=1) >= 1)
        return x.to(features.dtype), out_of_range


def _rounded_up(lengths: Tensor, unit: Tensor) -> Tensor:
    """An exact length would give away the cell that it was measured from."""
    return (lengths / unit.clamp_min(1e-300) - 1e-6).ceil() * unit
