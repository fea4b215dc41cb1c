"""Metrics that a rare class cannot hide from: AUROC, average precision, balanced accuracy and F1.

Each comes with every row's influence on it, so that a resample is one matrix product.
"""

import math

import numpy as np

from uqtool.metrics.estimates import Array, Estimate, Frame, Statistic, proportion, undefined

CURVE_POINTS = 200
Linearised = tuple[float, Array]  # a value, and each row's influence on it


def statistics(frame: Frame) -> dict[str, Statistic]:
    """With a positive class they are its own against the rest, and else means over the classes."""
    labels, predicted, count = frame["label"], frame["prediction"], len(frame["label"])
    sizes = np.bincount(labels)
    fewest = int(sizes[sizes > 0].min()) if (sizes > 0).sum() == 2 else count
    found = {"balanced_accuracy": statistic(balanced_accuracy(labels, predicted), fewest)}
    contests: list[tuple[Array, Array]] = []
    if "positive_score" in frame:
        positive = frame["is_positive"]
        contests, fewest = [(frame["positive_score"], positive)], int(positive.sum())
        found["f1"] = statistic(f1(positive, frame["called_positive"], only=1), fewest)
        for name, among in (("recall", positive), ("precision", frame["called_positive"])):
            found[name] = ratio(frame["correct"] & among, among)
    else:
        found["f1"] = statistic(f1(labels, predicted), fewest)
        if "probabilities" in frame:
            known = np.flatnonzero(sizes[: frame["probabilities"].shape[1]])
            contests = [(frame["probabilities"][:, k], labels == k) for k in known]
    measures = {"auroc": auroc, "average_precision": average_precision} if contests else {}
    for name, measure in measures.items():
        value, influence = 0.0, np.zeros(count)
        for scores, positive in contests:
            is_mixed = 0 < positive.sum() < count
            own, effect = measure(scores, positive) if is_mixed else (math.nan, 0 * influence)
            value, influence = value + own / len(contests), influence + effect / len(contests)
        found[name] = statistic((value, influence), fewest)
    return found


def placements(known: Array, outliers: Array) -> tuple[Array, Array]:
    """Return the share of the other set that each row is rightly ranked against; ties count half.

    Either array's mean is the AUROC, and their spread gives DeLong's variance.
    """

    def below(values: Array, others: Array) -> Array:
        ordered = np.sort(others)
        ranks = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
        return ranks / (2 * len(others))

    return 1 - below(known, outliers), below(outliers, known)


def auroc(scores: Array, positive: Array) -> Linearised:
    placed, share = np.empty(len(scores)), positive.mean()
    placed[~positive], placed[positive] = placements(scores[~positive], scores[positive])
    value = float(placed[positive].mean())
    return value, (placed - value) / np.where(positive, share, 1 - share)


def average_precision(scores: Array, positive: Array) -> Linearised:
    level, called, found = thresholds(scores, positive)
    precision, new = found / called, np.diff(found, prepend=0)
    value = float(new @ precision / found[-1])
    # A row is counted in the precision at each positive that it outranks.
    weight, weighted = (np.cumsum((new * x / called)[::-1])[::-1][level] for x in (1, precision))
    return value, (positive * (precision[level] - value + weight) - weighted) / positive.mean()


def balanced_accuracy(labels: Array, predicted: Array) -> Linearised:
    sizes, correct = np.bincount(labels), labels == predicted
    recall, classes = np.bincount(labels, correct) / sizes.clip(min=1), (sizes > 0).sum()
    influence = (correct - recall[labels]) * len(labels) / sizes[labels] / classes
    return float(recall.sum() / classes), influence


def f1(labels: Array, predicted: Array, only: int | None = None) -> Linearised:
    """Return one class's, or the mean over the classes that occur or are predicted."""
    labels, predicted = labels.astype(np.int64), predicted.astype(np.int64)
    size, correct = max(labels.max(), predicted.max(), 1) + 1, labels == predicted
    totals = np.bincount(labels, minlength=size) + np.bincount(predicted, minlength=size)
    counted = (totals > 0) & (True if only is None else np.arange(size) == only)
    if not counted.any():
        return unmeasured(len(labels))
    scores = 2 * np.bincount(labels, correct, size) / totals.clip(min=1)
    weight = counted * len(labels) / totals.clip(min=1) / counted.sum()
    influence = sum(weight[each] * (correct - scores[each]) for each in (labels, predicted))
    return float(scores[counted].mean()), np.asarray(influence)


def curves(scores: Array, positive: Array) -> dict[str, dict[str, Array]]:
    _, called, found = thresholds(scores, positive)
    recall, alarms = found / found[-1], (called - found) / (called - found)[-1]
    progress = recall + alarms  # evenly along the ROC curve
    kept = np.unique(progress.searchsorted(np.linspace(0, progress[-1], CURVE_POINTS)))
    kept = kept[kept < len(called)]
    return {
        "roc": {"x": np.append(0, alarms[kept]), "y": np.append(0, recall[kept])},
        "precision_recall": {"x": recall[kept], "y": (found / called)[kept]},
    }


def thresholds(scores: Array, positive: Array) -> tuple[Array, Array, Array]:
    """Return each row's place among the falling scores, and the rows and positives at or above."""
    _, level, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    return level, sizes.cumsum(), np.bincount(level, positive).cumsum()


def unmeasured(rows: int) -> Linearised:
    return math.nan, np.zeros(rows)


def ratio(hits: Array, trials: Array) -> Statistic:
    """Return the share of all trials that hit, where a row may have any number of them."""
    if not trials.any():
        return statistic(unmeasured(len(hits)), 0)
    value = float(hits.sum() / trials.sum())
    return statistic((value, (hits - value * trials) / trials.mean()), int((trials > 0).sum()))


def statistic(linearised: Linearised, rows: int) -> Statistic:
    """`rows` are those that it rests on, such as a rare class's."""
    value, influence = linearised

    def interval(inflation: float) -> Estimate:
        if math.isnan(value):
            return undefined("no rows to measure it on")
        # Wilson's, for as many trials as would give this variance. A perfect score shows none.
        variance = influence.var() / len(influence)
        trials = value * (1 - value) / variance if variance > 1e-12 else rows
        return proportion(value * rows, rows, inflation=inflation * rows / max(trials, 1))

    return Statistic((value + influence)[:, None], lambda means: means[..., 0].clip(0, 1), interval)
