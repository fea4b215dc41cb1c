"""Every metric, in the order in which they are shown."""

from typing import Literal, NamedTuple


class Metric(NamedTuple):
    label: str
    meaning: str = ""
    better: Literal["higher", "lower"] | None = None  # None where models are not compared on it
    rank: Literal["brief", "headline", "detail"] = "detail"  # a brief one is a headline too


METRICS = {
    "accuracy": Metric("Accuracy", "The share of rows predicted rightly.", "higher", "brief"),
    "estimated_accuracy": Metric(
        "Estimated accuracy", "Judged from confidence and outliers, with no labels.", rank="brief"
    ),
    "estimated_precision": Metric(
        "Estimated precision", "Judged from confidence and outliers, with no labels.", rank="brief"
    ),
    "estimated_rmse": Metric(
        "Estimated RMSE", "Judged from the predicted spreads, with no labels.", rank="brief"
    ),
    "drift": Metric(
        "Drift", "The largest share of rows that moved, in any one respect.", rank="brief"
    ),
    "outlier_share": Metric(
        "Outlier share", "At least this share is unlike the fitting rows.", rank="brief"
    ),
    "rmse": Metric("RMSE", "The root of the mean squared error.", "lower", "brief"),
    "rouge_l": Metric(
        "ROUGE-L", "Overlap with the reference summary, from 0 to 1.", "higher", "brief"
    ),
    "bleu": Metric(
        "BLEU", "Overlap with the reference translation, from 0 to 1.", "higher", "brief"
    ),
    "perplexity": Metric(
        "Perplexity",
        "How many tokens the model hesitates between. Lower is better.",
        "lower",
        "brief",
    ),
    "nll": Metric(
        "NLL",
        "Surprise at the truth, which punishes confident mistakes. Lower is better.",
        "lower",
        "brief",
    ),
    "brier": Metric(
        "Brier", "The squared error of the probabilities. Lower is better.", "lower", "headline"
    ),
    "crps": Metric(
        "CRPS",
        "The error of the whole distribution, in the target's units. Lower is better.",
        "lower",
        "headline",
    ),
    "ece": Metric(
        "ECE", "The gap between top-class confidence and accuracy, over 15 bins.", "lower", "brief"
    ),
    "balanced_accuracy": Metric("Balanced accuracy", "The mean of the classes' recalls.", "higher"),
    "recall": Metric("Recall", "The share of positive rows that were found."),
    "precision": Metric("Precision", "The share of rows called positive that are."),
    "f1": Metric(
        "F1", "Recall and precision in one: the positive class's, or the classes' mean.", "higher"
    ),
    "micro_f1": Metric(
        "Micro F1", "F1 of all the labels pooled, so that common ones count more.", "higher"
    ),
    "auroc": Metric(
        "AUROC", "How often a class's row outranks another's; 0.5 is chance.", "higher"
    ),
    "average_precision": Metric(
        "Average precision", "Precision over all thresholds; chance is the class's share.", "higher"
    ),
    "ece_equal_mass": Metric("ECE, equal mass", "The same, with as many rows in each bin."),
    "ece_classwise": Metric("ECE, class-wise", "The same for each class's probability, averaged."),
    "confidence_gap": Metric(
        "Confidence gap", "The gap between mean confidence and accuracy.", "lower"
    ),
    "aurc": Metric("AURC", "The mean error rate as the least confident rows are dropped."),
    "coverage": Metric(
        "Coverage", "The share of rows whose set or interval holds the truth.", rank="brief"
    ),
    "set_size": Metric("Set size", "The mean number of classes in a prediction set."),
    "found": Metric("Found in a row", "The mean number of things that it predicts in a row."),
    "interval_width": Metric("Interval width", "The mean width of the intervals."),
    "false_alarms": Metric("False alarms", "The share of test rows flagged as outliers."),
    "answered": Metric("Answered", "The share of rows that do not abstain."),
    "answered_error": Metric("Error if answered", "The error rate on rows that do not abstain."),
    # Of each set of outliers, and of each class.
    "aupr": Metric("AUPR"),
    "fpr95": Metric("FPR95"),
    "flagged": Metric("Flagged", "The share of rows flagged as outliers."),
    "share": Metric("Share"),
}
BRIEF = [name for name, metric in METRICS.items() if metric.rank == "brief"]
OVERLAPS = ("rouge_l", "bleu")  # of generated text with its reference


def loss_sign(name: str) -> int:
    """Return the factor that makes a rise in this metric a loss."""
    return -1 if METRICS[name].better == "higher" else 1


def is_compared(name: str) -> bool:
    """A metric that one task adds is only shown."""
    return name in METRICS and METRICS[name].better is not None
