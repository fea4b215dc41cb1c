"""How well a score ranks outliers above known rows. Outliers are the positive class."""

import math

import numpy as np

from uqtool.metrics.estimates import (
    Array,
    Estimate,
    Groups,
    Z,
    design_effect,
    estimate,
    from_draws,
    group_codes,
    proportion,
    resample_batches,
    resample_counts,
    share,
    undefined,
)
from uqtool.metrics.ranking import curves, placements

KNOWN_KEPT = 0.95
DETECTION = ("auroc", "aupr", "fpr95")
HISTOGRAM_BINS = 40

SetGroups = tuple[Groups, Groups]  # of the known rows, and of the outliers
UNGROUPED = (None, None)


def placement_error(placed: tuple[Array, Array], groups: SetGroups = UNGROUPED) -> float:
    pairs = zip(placed, groups, strict=True)
    return math.sqrt(sum(x.var() * design_effect(x, g) / max(len(x) - 1, 1) for x, g in pairs))


def auroc(known: Array, outliers: Array, groups: SetGroups = UNGROUPED) -> Estimate:
    rows = min(len(known), len(outliers))
    if not rows:
        return undefined("one of the two sets has no rows")
    if not (np.isfinite(known).all() and np.isfinite(outliers).all()):
        return undefined("the scores are not finite")
    placed = placements(known, outliers)
    value, error = float(placed[1].mean()), placement_error(placed, groups)
    if value in (0, 1):  # a perfect ranking shows no spread
        return proportion(value * rows, rows, inflation=max(map(design_effect, placed, groups)))
    half = Z * error / (value * (1 - value))
    low, high = (1 / (1 + (1 / value - 1) * math.exp(shift)) for shift in (half, -half))
    return estimate(value, low, high, rows)


def detection(
    known: Array, outliers: Array, seed: int, groups: SetGroups = UNGROUPED
) -> dict[str, Estimate]:
    """Return AUROC, average precision, and the outliers accepted when 95% of known rows are."""
    area = auroc(known, outliers, groups)
    if area["value"] is None:
        return dict.fromkeys(DETECTION, area)
    sets = (known, outliers)
    codes = [
        None if g is None else group_codes(g[x.argsort()])
        for x, g in zip(sets, groups, strict=True)
    ]
    known, outliers = map(np.sort, sets)
    first_known, first_outlier = known.searchsorted(outliers), outliers.searchsorted(outliers)

    def measure(known_counts: Array, outlier_counts: Array) -> Array:  # (2, resamples)
        known_below, outliers_below = (
            np.pad(each.cumsum(axis=1), ((0, 0), (1, 0))) for each in (known_counts, outlier_counts)
        )
        all_known, all_outliers = known_below[:, -1:], outliers_below[:, -1:]
        caught = all_outliers - outliers_below[:, first_outlier]
        alarms = all_known - known_below[:, first_known]
        precision = (outlier_counts * caught / (caught + alarms).clip(min=1)).sum(axis=1)
        last_kept = (known_below[:, 1:] < KNOWN_KEPT * all_known - 1e-9).sum(axis=1)
        passed = outliers.searchsorted(known[last_kept], "right")
        return (
            np.stack([precision, outliers_below[np.arange(len(passed)), passed]]) / all_outliers.T
        )

    generator, sizes = np.random.default_rng(seed), (len(known), len(outliers))
    aupr, fpr = measure(*(np.ones((1, size)) for size in sizes))[:, 0]
    draws = np.hstack(
        [
            measure(*(resample_counts(sizes[i], count, generator, codes[i]) for i in (0, 1)))
            for count in resample_batches(sum(sizes))
        ]
    )
    accepted = from_draws(fpr, draws[1], min(sizes))
    # Wilson's is the wider interval where none or all got through.
    wilson = share(np.arange(len(outliers)) < round(fpr * len(outliers)), codes[1])
    accepted["low"] = min(accepted["low"], wilson["low"])
    accepted["high"] = max(accepted["high"], wilson["high"])
    return {"auroc": area, "aupr": from_draws(aupr, draws[0], min(sizes)), "fpr95": accepted}


def roc(known: Array, outliers: Array) -> tuple[Array, Array]:
    """Return the shares of known rows and of outliers flagged, as the threshold falls."""
    scores = np.concatenate([known, outliers])
    points = curves(scores, np.arange(len(scores)) >= len(known))["roc"]
    return points["x"], points["y"]


def histograms(known: Array, outliers: Array) -> dict[str, Array]:
    """Return shared bins, and each set's share in them. The farthest scores join the outer bins."""
    low = min(np.quantile(each, 0.001) for each in (known, outliers))
    high = max(np.quantile(known, 0.999), np.quantile(outliers, 0.95))
    edges = np.histogram_bin_edges([low, high], HISTOGRAM_BINS)
    shares = [np.histogram(x.clip(low, high), edges)[0] / len(x) for x in (known, outliers)]
    return {"edges": edges, "known": shares[0], "outliers": shares[1]}
