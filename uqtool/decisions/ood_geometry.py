"""Distances from the fitting rows in feature space: Mahalanobis, relative, and to neighbours."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from uqtool.heads.core.chunks import gram, indicators
from uqtool.heads.frozen import Frozen

SHRINKAGE = 0.1  # of the covariance, towards a sphere
INDICATOR_DEVIATION = 0.5
NEIGHBOUR = 3  # the distance is to the third nearest
BANK_NUMBERS = 2**22
ROWS_AT_ONCE = 4096


class Geometry(Frozen):
    """One basis that whitens the spread within classes and diagonalises that of all rows.

    With fewer rows than features, it is a basis of their span. Outside that, both are the sphere.
    """

    radius: Tensor | None  # if given, rows are first scaled to this length
    centre: Tensor  # (width,)
    deviation: Tensor  # (width,); 1 unless the columns have unrelated units
    span: Tensor | None  # (width, rank), orthonormal
    sphere: Tensor  # the variance that shrinkage adds in every direction
    basis: Tensor  # (rank, rank)
    total_variance: Tensor  # (rank,)
    means: Tensor  # (classes that have rows, rank), whitened
    bank: Tensor | None  # (rows, width), float16: a sample of the scaled fitting rows

    @classmethod
    def fit(
        cls, features: Tensor, labels: Tensor, rows: Tensor, *, unit_length: bool, bank: bool
    ) -> "Geometry":
        """Fit on `rows`. Without `unit_length`, each column is standardised instead."""
        width, parts = features.shape[1], rows.split(ROWS_AT_ONCE)
        radius = features.new_ones((), dtype=torch.float32) if unit_length else None
        centre = sum(_project(features[part], radius).sum(dim=0) for part in parts) / len(rows)
        assert isinstance(centre, Tensor)
        counts = torch.bincount(labels[rows]).double()
        sums, squares = centre.new_zeros(len(counts), width), torch.zeros_like(centre)
        for part in parts:
            x = _project(features[part], radius) - centre
            sums.index_add_(0, labels[part], x)
            squares += x.square().sum(dim=0)

        deviation = torch.ones_like(squares)
        if not unit_length:
            # In its own deviations, a rare category would lie further out than any measurement.
            measured = (squares / len(rows)).sqrt()
            is_varied = measured > 1e-14 * centre.abs()  # above the rounding of the centre
            deviation = measured.where(is_varied, 1.0)
            deviation = deviation.where(~indicators(features), INDICATOR_DEVIATION)
        every_mean = sums / deviation / counts.clamp_min(1)[:, None]
        counts, means = counts[counts > 0], every_mean[counts > 0]
        scaled = ((_project(features[part], radius) - centre) / deviation for part in parts)
        if len(rows) < width:
            span, triangle = torch.linalg.qr(torch.cat(list(scaled)).T)
            total, means = triangle @ triangle.T, means @ span
            within = total - means.T * counts @ means
        else:
            # Shrinkage dwarfs float32's rounding of the residuals, unless the columns have
            # unrelated units. It would not dwarf that of the total, where classes are tight.
            residuals = (
                x - every_mean[labels[part]] for x, part in zip(scaled, parts, strict=True)
            )
            span, within = None, gram(x.float() if unit_length else x for x in residuals)
            total = within + means.T * counts @ means
        within, total = within / len(rows), total / len(rows)
        floor = 1e-6 * (total.trace() / width).clamp_min(1e-12)
        sphere = SHRINKAGE * (within.trace() / width).clamp_min(floor)
        if not unit_length:  # as if every column had unit variance, which indicators lack
            sphere = sphere / (total.trace() / is_varied.sum()).nan_to_num(1.0).clamp(1e-6, 1)
        ridge = sphere * torch.eye(len(total)).to(total)
        within, total = ((1 - SHRINKAGE) * each + ridge for each in (within, total))
        whitening = torch.linalg.inv(torch.linalg.cholesky(within)).T
        total_variance, rotation = torch.linalg.eigh(whitening.T @ total @ whitening)
        basis = whitening @ rotation
        geometry = cls(
            radius=radius,
            centre=centre,
            deviation=deviation,
            span=None if span is None else span.float(),
            sphere=sphere,
            basis=basis.float(),
            total_variance=total_variance.float(),
            means=(means @ basis).float(),
            bank=None,
        )
        if bank:
            # Spread over the rows in class order, so that every class has its share.
            ordered = rows[labels[rows].argsort(stable=True)]
            step = math.ceil(len(rows) * width / BANK_NUMBERS)
            geometry.bank = geometry._scale(features[ordered[::step]]).half()
        return geometry

    def distances(self, features: Tensor) -> tuple[Tensor, Tensor]:  # (rows,) each
        """Return the distance to the nearest class, and its square less that from all rows."""
        x = self._scale(features)
        inside = x if self.span is None else x @ self.span
        z = (inside @ self.basis).double()
        means = self.means.double()
        nearest = (means.square().sum(dim=1) - 2 * z @ means.T).amin(dim=1)
        nearest = (nearest + z.square().sum(dim=1)).clamp_min(0)
        relative = nearest - (z.square() / self.total_variance).sum(dim=1)
        if self.span is not None:
            nearest = nearest + (x - inside @ self.span.T).square().sum(dim=1) / self.sphere
        return nearest.sqrt(), relative

    def neighbour_distance(self, features: Tensor) -> Tensor:  # (rows,)
        assert self.bank is not None
        x, bank = self._scale(features), self.bank.float()
        squares = bank.square().sum(dim=1) - 2 * x @ bank.T
        nearest = squares.topk(min(NEIGHBOUR, len(bank)), dim=1, largest=False).values[:, -1]
        return (nearest + x.square().sum(dim=1)).clamp_min(0).sqrt().double()

    def _scale(self, features: Tensor) -> Tensor:
        return ((_project(features, self.radius) - self.centre) / self.deviation).float()


def _project(features: Tensor, radius: Tensor | None) -> Tensor:
    return features.double() if radius is None else normalize(features.float()).double() * radius
