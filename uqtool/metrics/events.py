"""Scores of chances of yes or no: one a row for answers, and several for labels."""

from functools import partial

import numpy as np
from scipy.special import expit

from uqtool.metrics import classification, ranking
from uqtool.metrics.calibration import BINS, bin_sums, ece_from_sums, equal_width_bins
from uqtool.metrics.estimates import Array, Frame, Statistic

ANSWER_METRICS = ("accuracy", "nll", "brier", "ece", "confidence_gap", "auroc", "aurc")


def losses(logits: Array, truth: Array) -> Frame:  # (rows, labels) each
    return {
        "nll": (np.logaddexp(0, logits) - truth * logits).sum(axis=1),
        "brier": np.square(expit(logits) - truth).sum(axis=1),
    }


def answer_statistics(frame: Frame) -> dict[str, Statistic]:
    confidence, correct = frame["confidence"], frame["correct"]
    fewest = min(correct.sum(), (~correct).sum())
    auroc = ranking.auroc(confidence, correct) if fewest else ranking.unmeasured(len(correct))
    found = classification.statistics(frame) | {"auroc": ranking.statistic(auroc, len(correct))}
    return {name: found[name] for name in ANSWER_METRICS}


def label_statistics(frame: Frame) -> dict[str, Statistic]:
    """Means over the labels are of those that occur, and for F1 also of those predicted."""
    chances, truth = frame["probabilities"].astype(np.float64), frame["truth"]
    called, rows = chances > 0.5, len(truth)
    precisions = [
        ranking.average_precision(p, y) for p, y in zip(chances.T, truth.T, strict=True) if y.any()
    ]
    f1s = [
        ranking.f1(y, said, only=1)
        for said, y in zip(called.T, truth.T, strict=True)
        if (y | said).any()
    ]
    found = {
        "nll": Statistic.mean(frame["nll"]),
        "brier": Statistic.mean(frame["brier"]),
        "ece": _label_ece(chances, truth),
        "average_precision": ranking.statistic(_mean(precisions, rows), rows),
        "f1": ranking.statistic(_mean(f1s, rows), rows),
        "micro_f1": ranking.ratio(
            2 * (called & truth).sum(axis=1), called.sum(axis=1) + truth.sum(axis=1)
        ),
        "precision": ranking.ratio((called & truth).sum(axis=1), called.sum(axis=1)),
    }
    if "held" in frame:
        found["recall"] = ranking.ratio(frame["held"], truth.sum(axis=1) > 0)
        found["set_size"] = Statistic.mean(frame["set_size"])
    return found


def one_label_statistics(frame: Frame) -> dict[str, Statistic]:
    chances, truth = frame["probabilities"], frame["truth"]
    found = {
        "f1": ranking.f1(truth, chances > 0.5, only=1),
        "average_precision": ranking.average_precision(chances, truth),
    }
    return {name: ranking.statistic(each, int(truth.sum())) for name, each in found.items()}


def _mean(parts: list[ranking.Linearised], rows: int) -> ranking.Linearised:
    if not parts:
        return ranking.unmeasured(rows)
    values, influences = zip(*parts, strict=True)
    return float(np.mean(values)), np.mean(influences, axis=0)


def _label_ece(chances: Array, truth: Array) -> Statistic:
    """The mean of the labels' ECEs. A row adds its gaps, each with the sign of its bin's."""
    cells = equal_width_bins(chances) + BINS * np.arange(chances.shape[1])
    sums = bin_sums(chances.ravel(), truth.ravel(), cells.ravel(), BINS * chances.shape[1])
    signs = np.sign(np.bincount(cells.ravel(), (truth - chances).ravel()))
    shares = (signs[cells] * (truth - chances)).mean(axis=1, keepdims=True)
    return Statistic(shares, interval=partial(ece_from_sums, sums, len(truth), dependence=2))
