"""Scores of class probabilities."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from uqtool.metrics.calibration import (
    COUNT,
    HITS,
    bin_sums,
    classwise_ece,
    confidence_gap,
    ece,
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


def selective(frame: Frame, answered: Array, groups: Groups = None) -> dict[str, Estimate]:
    """`answered` marks rows or, with several claims a row, counts the right, wrong and withheld."""
    if answered.ndim == 2:
        row, outcome = np.divmod(np.repeat(np.arange(answered.size), answered.ravel()), 3)
        frame, answered = {"correct": outcome == 0}, outcome < 2
        groups = row if groups is None else groups[row]
    wrong, among = ~frame["correct"][answered], some(groups, answered)
    return {
        "answered": share(answered, groups),
        "answered_error": share(wrong, among, "no row was answered"),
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
