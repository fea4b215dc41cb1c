"""Scores of class probabilities."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from uqtool.metrics.calibration import (
    bin_sums,
    classwise_ece,
    confidence_gap,
    ece,
    equal_mass_bins,
    equal_width_bins,
    reliability,
)
from uqtool.metrics.estimates import Array, Estimate, Frame, Statistic, proportion

CURVE_POINTS = 200


def row_scores(log_probs: Tensor, labels: Tensor) -> dict[str, Tensor]:
    probabilities = log_probs.exp()
    confidence, prediction = probabilities.max(dim=1)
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
        known = classwise_ece(frame["class_bins"], len(correct))
        found["ece_classwise"] = replace(found["confidence_gap"], known=known)
    return found


def reliability_curve(frame: Frame) -> dict[str, list[float]]:
    confidence = frame["confidence"]
    return reliability(bin_sums(confidence, frame["correct"], equal_width_bins(confidence)))


def risk_curve(frame: Frame) -> dict[str, Array]:
    answered, risk, _ = risk_coverage(frame["confidence"], frame["correct"])
    kept = np.unique(np.linspace(0, len(risk) - 1, CURVE_POINTS).astype(int))
    return {"x": answered[kept] / answered[-1], "y": risk[kept]}


def risk_coverage(confidence: Array, correct: Array) -> tuple[Array, Array, Array]:
    """Return the rows answered and their error rate at each threshold, and each row's threshold.

    Thresholds fall from the highest confidence. Tied rows are answered together.
    """
    _, level, sizes = np.unique(-confidence, return_inverse=True, return_counts=True)
    answered = sizes.cumsum()
    return answered, np.bincount(level, ~correct).cumsum() / answered, level


def aurc(confidence: Array, correct: Array) -> Statistic:
    """Return the area under the risk-coverage curve, as the mean of each row's influence on it."""
    answered, risk, level = risk_coverage(confidence, correct)
    weight = np.diff(answered, prepend=0) / answered
    below, expected = (np.cumsum(each[::-1])[::-1][level] for each in (weight, weight * risk))
    return Statistic.mean(risk[level] + ~correct * below - expected)


def selective(frame: Frame, answered: Array) -> dict[str, Estimate]:
    mistakes = int((answered & ~frame["correct"]).sum())
    return {
        "answered": proportion(int(answered.sum()), len(answered)),
        "answered_error": proportion(mistakes, int(answered.sum()), "no row was answered"),
    }


def per_class(frame: Frame, classes: Sequence[str]) -> dict[str, dict[str, Estimate]]:
    count = len(classes)
    actual, predicted = (
        np.bincount(frame[key], minlength=count) for key in ("label", "prediction")
    )
    hits = np.bincount(frame["label"], frame["correct"], count)
    return {
        name: {
            "recall": proportion(hits[index], actual[index], "no row has this class"),
            "precision": proportion(hits[index], predicted[index], "it was never predicted"),
        }
        for index, name in enumerate(classes)
    }
