"""Expected calibration error (ECE), with the part of it that is only sampling noise.

A bootstrap interval is biased upwards for a sum of absolute gaps, and never reaches zero. The
interval here follows from each bin's gap being its true gap plus a near-normal error e:
the true ECE is at most the measured one plus Σ±e, and at least the measured one less Σ|e|.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from uqtool.metrics.estimates import Array, Estimate, Statistic, Z, estimate, proportion

BINS = 15
FEWEST_IN_A_POINT = 25
HALF_NORMAL_TAIL = 2.4  # deviations from the mean of |e| to its 97.5th percentile
COUNT, CONFIDENCE, HITS, SQUARED_GAP, NULL_VARIANCE = range(5)  # the sums kept for each bin


def equal_width_bins(confidence: Array, bins: int = BINS) -> Array:
    return np.minimum((confidence * bins).astype(np.int64), bins - 1)


def equal_mass_bins(confidence: Array, bins: int = BINS) -> Array:
    """Tied rows share a bin, so their order does not matter."""
    edges = np.quantile(confidence, np.arange(1, bins) / bins)
    return np.searchsorted(edges, confidence)


def bin_sums(confidence: Array, hits: Array, bins: Array, count: int = BINS) -> Array:  # (count, 5)
    terms = (None, confidence, hits, (hits - confidence) ** 2, confidence * (1 - confidence))
    return np.stack([np.bincount(bins, term, count) for term in terms], axis=1).astype(np.float64)


def ece(confidence: Array, correct: Array, bins: Array) -> Statistic:
    """Return the ECE of the top class's confidence."""
    count = int(bins.max()) + 1
    gaps = np.zeros((len(bins), count))
    gaps[np.arange(len(bins)), bins] = correct - confidence
    interval = partial(ece_from_sums, bin_sums(confidence, correct, bins, count), len(bins))
    return Statistic(gaps, lambda means: np.abs(means).sum(axis=-1), interval)


def confidence_gap(confidence: Array, correct: Array) -> Statistic:
    """Return |mean confidence − accuracy|: the ECE of one bin, and so the least noisy."""
    return ece(confidence, correct, np.zeros(len(correct), dtype=np.int64))


def ece_from_sums(
    sums: Array, rows: int, inflation: float = 1.0, dependence: float = 1.0
) -> Estimate:
    """`inflation` is the rows' design effect, and `dependence` the bins that one row adds to."""
    total = sums[:, COUNT].sum()
    gaps = sums[:, HITS] - sums[:, CONFIDENCE]
    observed = sums[:, SQUARED_GAP] - gaps**2 / sums[:, COUNT].clip(min=1)
    # A bin with no mistakes shows no spread, though the next sample might have some.
    errors = np.sqrt(inflation * np.maximum(observed, sums[:, NULL_VARIANCE]).clip(min=0)) / total
    deviation = math.sqrt(dependence * np.square(errors).sum())
    value = np.abs(gaps).sum() / total
    noise = math.sqrt(2 / math.pi) * errors.sum()
    noise += HALF_NORMAL_TAIL * math.sqrt(1 - 2 / math.pi) * deviation
    low = max(0, value - noise, abs(gaps.sum()) / total - Z * deviation)
    # With no mistake seen, the error rate may still be 3 in N.
    high = min(1, value + max(Z * deviation, 3 * inflation / total))
    null_errors = np.sqrt(sums[:, NULL_VARIANCE].clip(min=0))
    floor = math.sqrt(2 * inflation / math.pi) * null_errors.sum() / total
    return estimate(value, low, high, rows, noise_floor=min(float(floor), 1))


def classwise_sums(probabilities: Tensor, labels: Tensor) -> Array:  # (classes × BINS, 5)
    """Bin every class's probability. Sums over several batches of rows add up."""
    rows, classes = probabilities.shape
    # Nearly every entry is a miss in the first bin, so only the others are binned one by one.
    apart = probabilities >= 1 / BINS
    apart[torch.arange(rows, device=labels.device), labels] = True
    row, column = apart.nonzero().T
    confidence = probabilities[row, column].double().cpu().numpy()
    hits = (labels[row] == column).cpu().numpy()
    cells = column.cpu().numpy() * BINS + equal_width_bins(confidence)
    sums = bin_sums(confidence, hits, cells, classes * BINS)

    rest = probabilities.masked_fill(apart, 0)
    first, second = rest.sum(dim=0), rest.square().sum(dim=0)
    count = rows - torch.bincount(column, minlength=classes)
    sums[::BINS] += torch.stack([count, first, 0 * first, second, first - second], 1).cpu().numpy()
    return sums


def classwise_ece(sums: Array, rows: int, inflation: float = 1.0) -> Estimate:
    return ece_from_sums(sums, rows, inflation, dependence=2)  # a mistake shows under two classes


def reliability(sums: Array, inflation: float = 1.0) -> dict[str, list[float]]:
    """Return the points of a reliability diagram. A thin bin joins the next, or it would zigzag."""
    least, merged = min(FEWEST_IN_A_POINT, sums[:, COUNT].sum() / 3), [np.zeros(sums.shape[1])]
    for each in sums[sums[:, COUNT] > 0]:
        merged += [each] if merged[-1][COUNT] >= least else [merged.pop() + each]
    if len(merged) > 1 and merged[-1][COUNT] < least:
        merged.append(merged.pop() + merged.pop())
    filled = np.array(merged)[[each[COUNT] > 0 for each in merged]]
    shares = [proportion(each[HITS], round(each[COUNT]), inflation=inflation) for each in filled]
    return {
        "confidence": (filled[:, CONFIDENCE] / filled[:, COUNT]).tolist(),
        "count": filled[:, COUNT].tolist(),
        "bins": sums[:, COUNT].tolist(),
        **{end: [share[end] for share in shares] for end in ("value", "low", "high")},
    }
