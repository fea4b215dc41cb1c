"""Distances from the fitting rows in feature space: Mahalanobis, relative, and to neighbours."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from uqtool.heads.base import Frozen
from uqtool.heads.core.chunks import chunks, even_sample, gram, indicators
from uqtool.sampling import FEWEST_SHARING_ROWS

POWER_ITERATIONS = 2
MOST_CENTROIDS, MOST_FOR_A_FEATURE, MOST_NUMBERS = 4096, 64, 2**22

SHRINKAGE = 0.1  # of the covariance, towards a sphere
INDICATOR_DEVIATION = 0.5
MUTING = 30.0


def sample_size(width: int) -> int:
    """Return how many rows of this width are worth making centroids of."""
    most = min(MOST_CENTROIDS, MOST_FOR_A_FEATURE * width, MOST_NUMBERS // width)
    return FEWEST_SHARING_ROWS * most


def cell_means(rows: Tensor, classes: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return one row for each group's rows of one class, and that class."""
    span = int(classes.max()) + 1
    keys, cell, sizes = (groups * span + classes).unique(return_inverse=True, return_counts=True)
    return _sums(rows, cell, len(keys)) / sizes[:, None], keys % span


def centroids(rows: Tensor, classes: Tensor) -> Tensor:  # (rows, width), (rows,) -> (some, width)
    """Halve each class along its widest direction, again and again, and return the parts' means.

    No part has under five rows. Classes with fewer are pooled, and left out if still too few.
    """
    least = FEWEST_SHARING_ROWS
    classes = classes.where(classes.bincount()[classes] >= least, -1) + 1
    is_kept = classes.bincount()[classes] >= least
    rows, part = rows[is_kept], classes[is_kept]
    if not len(rows):
        return rows
    while True:
        _, part, sizes = part.unique(return_inverse=True, return_counts=True)
        means = _sums(rows, part, len(sizes)) / sizes[:, None]
        if not (sizes >= 2 * least).any():
            return means
        order = _along_widest_direction(rows - means[part], part, len(sizes)).argsort(stable=True)
        order = order[part[order].argsort(stable=True)]
        rank = order.argsort() - (sizes.cumsum(dim=0) - sizes)[part]
        part = 2 * part + (rank >= sizes[part] // (2 * least) * least)


def _along_widest_direction(centred: Tensor, part: Tensor, parts: int) -> Tensor:  # (rows,)
    along = centred.square().sum(dim=1)  # the furthest rows give the first guess
    for _ in range(1 + POWER_ITERATIONS):
        direction = normalize(_sums(centred * along[:, None], part, parts))
        along = torch.linalg.vecdot(centred, direction[part])
    return along


def _sums(rows: Tensor, part: Tensor, parts: int) -> Tensor:  # (parts, width)
    return rows.new_zeros(parts, rows.shape[1]).index_add_(0, part, rows)


class MahalanobisModel(Frozen):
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
    means: Tensor  # (classes that have two unrelated rows, rank), whitened
    centroids: Tensor | None = None  # (some, width), float16: each of five scaled rows or more

    @classmethod
    def fit(
        cls,
        features: Tensor,
        labels: Tensor,
        rows: Tensor,
        groups: Tensor | None = None,
        *,
        unit_length: bool,
        muted: Sequence[int] = (),  # features that are to count for next to nothing
    ) -> "MahalanobisModel":
        """Fit on `rows`. Without `unit_length`, each column is standardised instead.

        `groups` are equal for related rows, which count as one. Only they bring centroids.
        """
        width, parts = features.shape[1], chunks(rows)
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
            deviation[list(muted)] *= MUTING
        every_mean = sums / deviation / counts.clamp_min(1)[:, None]
        counts, means = counts[counts > 0], every_mean[counts > 0]
        scaled = ((_project(features[part], radius) - centre) / deviation for part in parts)
        if len(rows) < width:
            # Principal axes: a basis that was built from the rows one by one would give them back.
            span, triangle = torch.linalg.qr(torch.cat(list(scaled)).T)
            squares, axes = torch.linalg.eigh(triangle @ triangle.T)
            span = span @ axes
            total, means = squares.diag(), means @ span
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
        if groups is not None:  # the mean of a class with one row is that row
            pairs = (groups[rows] * len(every_mean) + labels[rows]).unique()
            unrelated = torch.bincount(pairs % len(every_mean))
            is_shared = unrelated[unrelated > 0] > 1
            means = means[is_shared] if is_shared.any() else torch.zeros_like(means[:1])
        geometry = cls(
            radius=radius,
            centre=centre,
            deviation=deviation,
            span=None if span is None else span.float(),
            sphere=sphere,
            basis=basis.float(),
            total_variance=total_variance.float(),
            means=(means @ basis).float(),
        )
        if groups is not None:
            # Spread over the rows in class order, so that every class has its share.
            ordered = rows[labels[rows].argsort(stable=True)]
            some = ordered[even_sample(len(rows), sample_size(width))]
            cells = cell_means(geometry._scale(features[some]), labels[some], groups[some])
            if len(found := centroids(*cells)):
                geometry.centroids = found.half()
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

    def whitened(self, scaled: Tensor) -> Tensor:  # (rows, width) -> (rows, rank)
        return (scaled if self.span is None else scaled @ self.span) @ self.basis

    def neighbour_distance(self, features: Tensor) -> Tensor:  # (rows,)
        assert self.centroids is not None
        return nearest_distance(self._scale(features), self.centroids.float())

    def _scale(self, features: Tensor) -> Tensor:
        return ((_project(features, self.radius) - self.centre) / self.deviation).float()


def nearest_distance(rows: Tensor, points: Tensor) -> Tensor:  # (rows,), float64
    nearest = (points.square().sum(dim=1) - 2 * rows @ points.T).amin(dim=1)
    return (nearest + rows.square().sum(dim=1)).clamp_min(0).sqrt().double()


def _project(features: Tensor, radius: Tensor | None) -> Tensor:
    return features.double() if radius is None else normalize(features.float()).double() * radius
