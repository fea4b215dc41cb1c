"""Figures over the units of rows, such as words or boxes, from sums that each row keeps."""

import numpy as np
from scipy.special import expit

from uqtool.metrics import ranking
from uqtool.metrics.calibration import BINS, COUNT, bin_sums, equal_width_bins
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.generation import pooled_ece

LEVELS, LEVEL_WIDTH = 160, 0.1  # of log-odds, within which AUROC counts units as tied


def binned(confidence: Array, correct: Array, row: Array, rows: int) -> Array:  # (rows, BINS × 5)
    cells = row * BINS + equal_width_bins(confidence)
    return bin_sums(confidence, correct, cells, rows * BINS).reshape(rows, -1)


def mean_over(totals: Array, counts: Array) -> Statistic:
    @np.errstate(invalid="ignore", divide="ignore")  # with nothing counted, it is undefined
    def quotient(means: Array) -> Array:
        return means[..., 0] / means[..., 1]

    return Statistic(np.column_stack([totals, counts]), quotient)


def unit_scores(logits: Array, correct: Array, row: Array, rows: int) -> Frame:
    chances = expit(logits)
    level = (logits / LEVEL_WIDTH + LEVELS / 2).clip(0, LEVELS - 1).astype(np.int64)
    counts = np.bincount((2 * row + correct) * LEVELS + level, minlength=2 * rows * LEVELS)
    surest = np.zeros(rows)
    np.maximum.at(surest, row, np.abs(correct - chances))
    losses = np.logaddexp(0, logits) - correct * logits
    return {
        "unit_nll": np.bincount(row, losses, rows).astype(float),
        "unit_brier": np.bincount(row, np.square(chances - correct), rows).astype(float),
        "unit_bins": binned(chances, correct, row, rows),
        "unit_levels": counts.reshape(rows, -1).astype(np.int32),
        "surest_mistake": surest,
    }


def unit_statistics(frame: Frame) -> dict[str, Statistic]:
    bins = frame["unit_bins"].reshape(-1, BINS, 5)
    units = bins[:, :, COUNT].sum(axis=1)
    return {
        "nll": mean_over(frame["unit_nll"], units),
        "brier": mean_over(frame["unit_brier"], units),
        "ece": pooled_ece(bins, units),
        "auroc": ranking.statistic(_auroc(*np.hsplit(frame["unit_levels"], 2)), len(units)),
    }


def _auroc(wrong: Array, right: Array) -> ranking.Linearised:  # (rows, LEVELS) each
    if not (wrong.any() and right.any()):
        return ranking.unmeasured(len(wrong))
    of_wrong, of_right = (each.sum(axis=0) / each.sum() for each in (wrong, right))
    above, below = of_wrong.cumsum() - of_wrong / 2, 1 - of_right.cumsum() + of_right / 2
    value = float(of_right @ above)
    influence = right @ (above - value) / right.sum() + wrong @ (below - value) / wrong.sum()
    return value, len(wrong) * influence
