"""Which held-out rows still speak for new ones, and how far the sets must stretch beyond them."""

import math
from collections.abc import Iterator

import numpy as np
import scipy
import torch
from torch import Tensor

from uqtool.decisions.held_out import HeldOut
from uqtool.heads.base import Frozen
from uqtool.heads.predictions import as_array
from uqtool.metrics.estimates import Array

MOST_ROWS = 50_000
FALSE_CHANGES = 0.001
STEP, ROWS_FOR_A_STEP = 0.5, 200  # a smaller batch takes a part of it
LEAST_WIDENING, MOST_WIDENING = -1.0, 3.0


class Widening(Frozen):
    """Adaptive conformal inference, on the scale of the scores (arXiv 2106.00170, 2307.16895).

    The steps sum to its value. So while that stays within its limits, the mean of the misses tends
    to the target, whatever the rows do.
    """

    log_factor: Tensor  # (targets,), of the conformal quantile
    coverage: Tensor  # that it follows

    def factor(self, coverage: float, *, is_overall: bool) -> Tensor:
        """Narrowing is vouched for only at the coverage that it followed, and over all rows."""
        is_followed = is_overall and math.isclose(coverage, float(self.coverage))
        return (self.log_factor if is_followed else self.log_factor.clamp_min(0)).exp()


def widened(
    before: Widening | None, usual: HeldOut, new: HeldOut, coverage: float
) -> Widening | None:
    """`new` are scored as they were served. No set holds an unknown class, so those are no miss."""
    quantile, is_known = usual.quantile(coverage), new.nonconformity.isfinite().all(dim=1)
    if quantile is None or not is_known.any():
        return before
    factor = before.factor(coverage, is_overall=True) if before else torch.ones_like(quantile)
    _, row, sizes = np.unique(new.rows_of("truth")[as_array(is_known)], False, True, True)
    is_held = (new.nonconformity[is_known] <= quantile * factor).double()
    held = quantile.new_tensor(1 / sizes[row]) @ is_held / len(sizes)
    step = STEP * min(1, len(sizes) / ROWS_FOR_A_STEP) * (coverage - held)
    log_factor = (factor.log() + step).clamp(LEAST_WIDENING, MOST_WIDENING)
    return Widening(log_factor=log_factor, coverage=quantile.new_tensor(coverage))


def latest(updates: Tensor, count: int) -> Array:
    """Return the places of so many of the newest rows, the oldest of them a random sample."""
    ties = np.random.default_rng(0).random(len(updates))
    return np.sort(np.lexsort((ties, -as_array(updates)))[:count])


def sizes_to_try(held_out: HeldOut, least: int) -> Iterator[int]:
    """Yield how many rows to keep: those since the last change, and then ever more."""
    most = min(held_out.rows, MOST_ROWS)
    size = max(_rows_since_a_change(held_out), least)
    while size < most:
        yield size
        size *= 2
    yield most


def _rows_since_a_change(held_out: HeldOut) -> int:
    """Cut between the two updates at which the rows' losses differ most clearly, if any do."""
    assert held_out.updates is not None
    if len(held_out.nonconformity):
        losses, rows = as_array(held_out.nonconformity).mean(axis=1), held_out.rows_of("truth")
    else:
        assert held_out.confidence is not None and held_out.correct is not None
        losses = as_array((held_out.correct.double() - held_out.confidence).abs())
        rows = held_out.rows_of("claim")
    updates = as_array(held_out.updates)
    numbers, best = updates[rows], (FALSE_CHANGES, 0)
    for cut in np.unique(numbers)[1:]:
        older, newer = losses[numbers < cut], losses[numbers >= cut]
        best = min(best, (scipy.stats.ks_2samp(older, newer, method="asymp").pvalue, cut))
    return int((updates >= best[1]).sum())
