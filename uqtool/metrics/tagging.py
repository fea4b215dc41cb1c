"""Scores of words and of entities. Each is summed by sentence, which is what resamples draw."""

import numpy as np

from uqtool.metrics import ranking
from uqtool.metrics.calibration import BINS, COUNT, HITS, bin_sums, equal_width_bins
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.generation import pooled_ece


def binned(confidence: Array, correct: Array, row: Array, rows: int) -> Array:  # (rows, BINS × 5)
    cells = row * BINS + equal_width_bins(confidence)
    return bin_sums(confidence, correct, cells, rows * BINS).reshape(rows, -1)


def statistics(frame: Frame) -> dict[str, Statistic]:
    bins = frame["word_bins"].reshape(-1, BINS, 5)
    words = bins[:, :, COUNT].sum(axis=1)
    found = {
        "accuracy": ranking.ratio(bins[:, :, HITS].sum(axis=1), words),
        "nll": _mean_over(frame["word_nll"], words),
        "ece": pooled_ece(bins, words),
    }
    if "entity_bins" in frame:
        bins = frame["entity_bins"].reshape(-1, BINS, 5)
        found |= entity_statistics(frame["entity_counts"].reshape(len(bins), -1, 3).sum(axis=1))
        found["entity_nll"] = _mean_over(frame["entity_nll"], bins[:, :, COUNT].sum(axis=1))
        found["entity_ece"] = pooled_ece(bins, bins[:, :, COUNT].sum(axis=1))
    if "covered" in frame:
        found["coverage"] = Statistic.share(frame["covered"])
        found["set_size"] = _mean_over(frame["set_tags"], words)
    return found


def entity_statistics(counts: Array) -> dict[str, Statistic]:  # (rows, 3): right, said and true
    right, said, true = counts.T
    return {
        "precision": ranking.ratio(right, said),
        "recall": ranking.ratio(right, true),
        "f1": ranking.ratio(2 * right, said + true),
    }


def _mean_over(totals: Array, counts: Array) -> Statistic:
    @np.errstate(invalid="ignore")  # with nothing counted, the figure is undefined
    def quotient(means: Array) -> Array:
        return means[..., 0] / means[..., 1]

    return Statistic(np.column_stack([totals, counts]), quotient)
