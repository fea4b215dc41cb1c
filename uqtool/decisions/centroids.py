"""Means of a few similar rows, which stand for the rows in a checkpoint (microaggregation)."""

import torch
from torch import Tensor

from uqtool.sampling import FEWEST_SHARING_ROWS

POWER_ITERATIONS = 2
MOST_CENTROIDS, MOST_FOR_A_FEATURE, MOST_NUMBERS = 4096, 64, 2**22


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
        direction = torch.nn.functional.normalize(_sums(centred * along[:, None], part, parts))
        along = torch.linalg.vecdot(centred, direction[part])
    return along


def _sums(rows: Tensor, part: Tensor, parts: int) -> Tensor:  # (parts, width)
    return rows.new_zeros(parts, rows.shape[1]).index_add_(0, part, rows)
