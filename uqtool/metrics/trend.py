"""Whether targets, or a plain model's errors, move with time."""

import numpy as np
import scipy

from uqtool.metrics.estimates import Array

FEWEST_ROWS = 40
FALSE_ALARMS = 0.001  # for rows whose times say nothing
LEAST_SHARE = 0.01  # of a figure's variance in rank, that the periods must explain
MOST_COLUMNS = 16  # of the targets, and of the features' principal components


def movement(times: Array, features: Array, targets: Array | None) -> float:
    """Return the largest share of any figure's variance that time clearly explains, or else 0.

    The figures are the targets, a ridge regression's errors, their size, and their products with
    the features, which move when a feature's effect does. With no targets, they are the features.
    Each is compared between periods by the Kruskal-Wallis test.
    """
    from sklearn.linear_model import RidgeCV
    from sklearn.utils.extmath import randomized_svd

    edges = np.quantile(times, np.linspace(0, 1, 6 if len(times) < 500 else 11)[1:-1])
    period = np.unique(edges.searchsorted(times), return_inverse=True)[1]
    if len(times) < FEWEST_ROWS or not period.any():
        return 0.0
    x = (features - features.mean(axis=0)) / features.std(axis=0).clip(min=1e-12)
    figures = components = randomized_svd(x, min(MOST_COLUMNS, *x.shape), random_state=0)[0]
    if targets is not None:
        targets = targets[:, targets.var(axis=0).argsort()[::-1][:MOST_COLUMNS]]
        ridge = RidgeCV(len(x) * np.geomspace(1e-4, 1e2, 7)).fit(x, targets)
        errors = targets - ridge.predict(x).reshape(targets.shape)
        effects = (errors[:, :, None] * components[:, None]).reshape(len(x), -1)
        figures = np.hstack([targets, errors, np.abs(errors), effects])
    figures = figures[:, np.ptp(figures, axis=0) > 0]
    if not figures.size:
        return 0.0
    found = scipy.stats.kruskal(*(figures[period == each] for each in range(period.max() + 1)))
    shares = (found.statistic - period.max()) / len(times)
    is_clear = (found.pvalue < FALSE_ALARMS / figures.shape[1]) & (shares >= LEAST_SHARE)
    return float(shares[is_clear].max(initial=0))
