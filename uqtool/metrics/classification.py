"""Scores of class probabilities, and of chances of yes or no."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import expit
from torch import Tensor

from uqtool.metrics import ranking
from uqtool.metrics.calibration import (
    BINS,
    COUNT,
    HITS,
    bin_sums,
    classwise_ece,
    confidence_gap,
    ece,
    ece_from_sums,
    equal_mass_bins,
    equal_width_bins,
    reliability,
)
from uqtool.metrics.estimates import (
    Array,
    Estimate,
    Frame,
    Groups,
    Statistic,
    design_effect,
    share,
    some,
)
from uqtool.metrics.ranking import CURVE_POINTS, thresholds

ANSWER_METRICS = ("accuracy", "nll", "brier", "ece", "confidence_gap", "auroc", "aurc")


def row_scores(
    log_probs: Tensor, labels: Tensor, prediction: Tensor | None = None
) -> dict[str, Tensor]:
    """`prediction` is the likeliest class, unless a threshold has chosen another."""
    probabilities = log_probs.exp()
    prediction = probabilities.argmax(dim=1) if prediction is None else prediction
    confidence = probabilities.gather(1, prediction[:, None])[:, 0]
    nll = -log_probs.gather(1, labels[:, None])[:, 0]
    return {
        "label": labels,
        "prediction": prediction,
        "confidence": confidence,
        "correct": prediction == labels,
        "nll": nll,
        "brier": probabilities.square().sum(dim=1) - 2 * (-nll).exp() + 1,
    }


def statistics(frame: Frame) -> dict[str, Statistic]:
    confidence, correct = frame["confidence"], frame["correct"]
    found = {
        "accuracy": Statistic.share(correct),
        "nll": Statistic.mean(frame["nll"]),
        "brier": Statistic.mean(frame["brier"]),
        "ece": ece(confidence, correct, equal_width_bins(confidence)),
        "ece_equal_mass": ece(confidence, correct, equal_mass_bins(confidence)),
        "confidence_gap": confidence_gap(confidence, correct),
        "aurc": aurc(confidence, correct),
    }
    if "covered" in frame:
        found["coverage"] = Statistic.share(frame["covered"])
        found["set_size"] = Statistic.mean(frame["set_size"])
    if "class_bins" in frame:
        interval = partial(classwise_ece, frame["class_bins"], len(correct))
        found["ece_classwise"] = replace(found["confidence_gap"], interval=interval)
    return found


def reliability_curve(frame: Frame, groups: Groups) -> dict[str, list[float]]:
    confidence = frame["confidence"]
    sums = bin_sums(confidence, frame["correct"], equal_width_bins(confidence))
    return reliability(sums, design_effect(frame["correct"] - confidence, groups))


def risk_curve(frame: Frame) -> dict[str, Array]:
    """Return the share answered and its error rate. Tied rows are answered together."""
    _, answered, wrong = thresholds(frame["confidence"], ~frame["correct"])
    kept = np.unique(np.linspace(0, len(wrong) - 1, CURVE_POINTS).astype(int))
    return {"x": answered[kept] / answered[-1], "y": (wrong / answered)[kept]}


def binned_risk_curve(sums: Array) -> dict[str, Array]:
    """The same at the edges of the bins, where only their sums were kept."""
    filled = sums[sums[:, COUNT] > 0][::-1].cumsum(axis=0)
    answered = filled[:, COUNT]
    return {"x": answered / answered.max(initial=1), "y": 1 - filled[:, HITS] / answered}


def aurc(confidence: Array, correct: Array) -> Statistic:
    """Return the area under the risk-coverage curve, as the mean of each row's influence on it."""
    level, answered, wrong = thresholds(confidence, ~correct)
    risk, weight = wrong / answered, np.diff(answered, prepend=0) / answered
    below, expected = (np.cumsum(each[::-1])[::-1][level] for each in (weight, weight * risk))
    influence = risk[level] + ~correct * below - expected
    # With hardly a mistake, a resample of influences can fall below zero.
    return Statistic(influence[:, None], lambda means: means[..., 0].clip(0))


def selective(counts: Array, groups: Groups = None) -> dict[str, Estimate]:
    """`counts` holds each row's claims that are right, wrong and withheld."""
    row, outcome = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), 3)
    answered, groups = outcome < 2, row if groups is None else groups[row]
    return {
        "answered": share(answered, groups),
        "answered_error": share(outcome[answered] == 1, groups[answered], "no row was answered"),
    }


def per_class(
    frame: Frame, classes: Sequence[str], groups: Groups = None
) -> dict[str, dict[str, Estimate]]:
    def by(key: str, hits: str, if_empty: str) -> list[Estimate]:
        ends = np.bincount(frame[key], minlength=len(classes)).cumsum()[:-1]
        return [
            share(frame[hits][rows], some(groups, rows), if_empty)
            for rows in np.split(frame[key].argsort(), ends)
        ]

    found = {
        "recall": by("label", "correct", "no row has this class"),
        "precision": by("prediction", "correct", "it was never predicted"),
    }
    if "covered" in frame:
        found["coverage"] = by("label", "covered", "no row has this class")
    return {name: {key: x[i] for key, x in found.items()} for i, name in enumerate(classes)}


def losses(logits: Array, truth: Array) -> Frame:  # (rows, labels) each
    return {
        "nll": (np.logaddexp(0, logits) - truth * logits).sum(axis=1),
        "brier": np.square(expit(logits) - truth).sum(axis=1),
    }


def answer_statistics(frame: Frame) -> dict[str, Statistic]:
    confidence, correct = frame["confidence"], frame["correct"]
    fewest = min(correct.sum(), (~correct).sum())
    auroc = ranking.auroc(confidence, correct) if fewest else ranking.unmeasured(len(correct))
    found = statistics(frame) | {"auroc": ranking.statistic(auroc, len(correct))}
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
