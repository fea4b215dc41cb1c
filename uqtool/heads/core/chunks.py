"""Passes over the rows a chunk at a time, so that the features may be far larger than memory."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from uqtool.sampling import FEWEST_SHARING_ROWS

CHUNK_ROWS = 4_096


def chunks(rows: Tensor) -> tuple[Tensor, ...]:
    """Split features, targets or row indices into views."""
    return rows.split(CHUNK_ROWS)


def even_sample(count: int, most: int) -> slice:
    """Return the stride that thins `count` rows, or the numbers in them, to about `most`."""
    return slice(None, None, math.ceil(count / most))


def column_moments(parts: Iterable[Tensor]) -> tuple[Tensor, Tensor]:  # (columns,) each, float64
    """Return the variance and the mean, merging each part's own so that no digits cancel."""
    count, mean, scatter = 0, torch.zeros(()), torch.zeros(())
    for part in parts:
        part = part.double()
        part_mean = part.mean(dim=0)
        gap, share = part_mean - mean, len(part) / (count + len(part))
        scatter = scatter + (part - part_mean).square_().sum(dim=0) + gap.square() * (count * share)
        count, mean = count + len(part), mean + gap * share
    return scatter / count, mean


def column_ranges(rows: Tensor) -> tuple[Tensor, Tensor]:  # (columns,) each, float64
    lows, highs = zip(*(each.aminmax(dim=0) for each in chunks(rows)), strict=True)
    return torch.stack(lows).amin(dim=0).double(), torch.stack(highs).amax(dim=0).double()


def shared_quantiles(ordered: Tensor, places: Tensor) -> Tensor:  # (columns, places)
    """Return the mean of five sorted rows around each place. One row's cell is not to be stored."""
    count = min(FEWEST_SHARING_ROWS, len(ordered))
    starts = (places - count // 2).clamp(0, len(ordered) - count)
    window = ordered[starts[:, None] + torch.arange(count, device=places.device)]
    return window.mean(dim=1).clamp(window[:, 0], window[:, -1]).T.contiguous()


def varies(rows: Tensor) -> Tensor:  # (columns,), boolean
    """A constant column's deviation is rounding error, which must not be magnified."""
    low, high = column_ranges(rows)
    return high - low > 1e-15 * high.abs()


def indicators(rows: Tensor) -> Tensor:  # (columns,), boolean
    """Mark the columns that hold only 0 and 1."""
    return torch.stack([((x == 0) | (x == 1)).all(dim=0) for x in chunks(rows)]).all(dim=0)


def gram(parts: Iterable[Tensor]) -> Tensor:  # (columns, columns), float64
    """Return XᵀX. Each product has the precision of its part, and their sum has float64's."""
    products = ((part.T @ part).double() for part in parts)
    total = next(products)
    for product in products:
        total += product
    return total
