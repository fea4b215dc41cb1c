"""Whether a batch is spread as reference rows were, and whether rows move with time."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import scipy

from uqtool.metrics.estimates import Array, Estimate, Groups, Z, effective_rows, estimate, wilson

FALSE_ALARMS = 0.05
SCORE_LEVELS = (0.25, 0.5, 0.8, 0.9, 0.95, 0.98)
COUNT_LEVELS = (0.5, 0.9)
COUNT_SLACK = 0.1
ORDINARY = 0.8  # the share of reference rows that outliers are taken to lie beyond
# Held-out rows were scored by several folds, and new ones are by one, whose scores may lie apart.
FOLD_SLACK = 0.05
LEAST_DRIFT = 1e-4

FEWEST_ROWS = 40
FALSE_TRENDS = 0.001  # for rows whose times say nothing
LEAST_SHARE = 0.01  # of a figure's variance in rank, that the periods must explain
MOST_COLUMNS = 16  # of the targets, and of the features' principal components


@dataclass(frozen=True)
class Shares:
    """The share of rows at or below each cut, and how many independent rows they are worth."""

    below: Array
    rows: float

    @classmethod
    def of(
        cls, values: Array, cuts: Array, groups: Groups, weights: Array | None = None
    ) -> "Shares":
        weights = np.ones(len(values)) if weights is None else weights
        below = np.array([np.average(values <= cut, weights=weights) for cut in cuts])
        return cls(below, effective_rows(weights, groups))

    def reach(self, z: float) -> tuple[Array, Array]:
        """Return the distances to the two ends of Wilson's interval."""
        low, high = wilson(self.below, self.rows, z)
        return self.below - low, high - self.below


@dataclass(frozen=True)
class Check:
    reference: Shares
    batch: Shares
    slack: float = 0.0  # a change of the batch's shares that does not count


def score_check(
    reference: Array, batch: Array, groups: tuple[Groups, Groups], weights: Array | None = None
) -> Check:
    """Look at the tail as well as the middle, since a few strange rows move only that."""
    cuts = np.unique(np.quantile(reference, SCORE_LEVELS, method="lower"))
    cuts = cuts + 1e-5 * np.abs(cuts)  # ties stay ties after a device's rounding
    ours = Shares.of(reference, cuts, groups[0], weights)
    return Check(ours, Shares.of(batch, cuts, groups[1]), FOLD_SLACK)


def count_check(reference: Array, batch: Array, groups: tuple[Groups, Groups]) -> Check:
    """The folds' heads had fewer rows, so the final one may find somewhat more, or fewer."""
    cuts = np.unique(np.append(np.quantile(reference, COUNT_LEVELS, method="lower"), 0))
    usual, now = Shares.of(reference, cuts, groups[0]), Shares.of(batch, cuts, groups[1])
    return Check(usual, now, COUNT_SLACK)


def drift(checks: Mapping[str, Check], rows: int, risk: float) -> dict[str, Estimate]:
    """Return each check's largest change of a share. Its interval is above 0 only if it is real.

    Fisher's exact tests decide that, with the `risk` shared out among all the cuts.
    """
    tests = sum(len(each.batch.below) * (1 if each.slack else 2) for each in checks.values())
    return {name: _largest_change(each, rows, risk / tests) for name, each in checks.items()}


def of_all(families: list[dict[str, Check]], rows: int) -> list[dict[str, Estimate]]:
    """Return `drift` for each family of checks. They share one chance of a false alarm."""
    risk = FALSE_ALARMS / sum(map(bool, families))
    return [drift(each, rows, risk) for each in families]


def largest(figures: list[Estimate]) -> Estimate:
    ends = (max(each[end] for each in figures) for end in ("value", "low", "high"))
    return estimate(*ends, figures[0]["rows"])  # type: ignore[call-arg]


def outlier_share(
    reference: Array, batch: Array, groups: tuple[Groups, Groups], classes: int = 0
) -> Estimate:
    """Return the share of rows that must be outliers, for so few to look ordinary.

    A stratified fold's rows have just the class mix that was fitted on, and new rows do not. With
    few rows a class, that alone makes new rows seem stranger, so the interval reaches lower.
    """
    slack = min(FOLD_SLACK, classes / len(reference) / 2)
    cut = np.quantile(reference, [ORDINARY], method="lower")
    cut = cut + 1e-5 * np.abs(cut)
    usual, now = (Shares.of(x, cut, g) for x, g in zip((reference, batch), groups, strict=True))
    ratio = float(now.below[0] / usual.below[0])
    (usual_down, usual_up), (now_down, now_up) = usual.reach(Z), now.reach(Z)
    rise, fall = (
        float(np.hypot(a, ratio * b)[0] / usual.below[0])
        for a, b in ((now_up, usual_down), (now_down, usual_up))
    )
    value, low, high = np.clip([1 - ratio, 1 - ratio - rise - slack, 1 - ratio + fall], 0, 1)
    return estimate(value, low, high, len(batch))


def _largest_change(check: Check, rows: int, level: float) -> Estimate:
    old, new, slack = check.reference, check.batch, check.slack
    sizes = round(old.rows), round(new.rows)
    counts = [np.round(each.below * size) for each, size in zip((old, new), sizes, strict=True)]
    # Freezing the distribution would take longer than the test.
    hypergeom, urn = scipy.stats.hypergeom, (sum(sizes), counts[0] + counts[1], sizes[1])
    fall = old.below - new.below

    def bounds(z: float) -> tuple[Array, Array]:  # Newcombe's, on the fall
        (old_down, old_up), (new_down, new_up) = old.reach(z), new.reach(z)
        return fall - np.hypot(old_down, new_up), fall + np.hypot(old_up, new_down)

    (least, most), (low, high) = bounds(scipy.stats.norm.isf(level)), bounds(Z)
    fell = (hypergeom.cdf(counts[1], *urn) <= level) & (least > slack if slack else True)
    rose = (hypergeom.sf(counts[1] - 1, *urn) <= level) & (-most > slack if slack else True)
    proven = np.concatenate([least[fell], -most[rose]]) - slack
    value = max(np.abs(fall).max() - slack, 0)
    top = max(high.max() - slack, -low.min() - slack, value)
    return estimate(value, proven.clip(min=LEAST_DRIFT).max(initial=0), top, rows)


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
    is_clear = (found.pvalue < FALSE_TRENDS / figures.shape[1]) & (shares >= LEAST_SHARE)
    return float(shares[is_clear].max(initial=0))
