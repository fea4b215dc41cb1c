"""Every model's metrics on one set of rows, and the paired differences between models."""

from collections.abc import Mapping

from uqtool.metrics import classification, generation, regression
from uqtool.metrics.estimates import Estimate, Frame, Statistic, bootstrap, from_draws

OVERLAPS = ("rouge_l", "bleu")  # of generated text with its reference
HIGHER_IS_BETTER = ("accuracy", *OVERLAPS, "auroc")
COMPARED = (
    "accuracy",
    "rmse",
    "rouge_l",
    "bleu",
    "perplexity",
    "nll",
    "brier",
    "crps",
    "ece",
    "confidence_gap",
)
ROUNDING = 1e-6  # differences below this share of a value are no difference

Metrics = dict[str, Estimate]


def statistics(frame: Frame) -> dict[str, Statistic]:
    if "correct" in frame:
        return classification.statistics(frame)
    return regression.statistics(frame) if "error" in frame else generation.statistics(frame)


def summarise(
    frames: Mapping[str, Frame], seed: int
) -> tuple[dict[str, Metrics], dict[str, Metrics]]:
    """Return each model's metrics, and the first model's less each of the others'."""
    found = {
        (model, metric): statistic
        for model, frame in frames.items()
        for metric, statistic in statistics(frame).items()
    }
    draws = bootstrap(found, seed)
    first, *others = frames
    metrics: dict[str, Metrics] = {model: {} for model in frames}
    differences: dict[str, Metrics] = {model: {} for model in others}
    for (model, metric), statistic in found.items():
        metrics[model][metric] = statistic.estimate(draws[model, metric])
        if model != first and metric in COMPARED:
            difference = from_draws(
                found[first, metric].value - statistic.value,
                draws[first, metric] - draws[model, metric],
                len(statistic.columns),
            )
            outcome = _outcome(metric, difference, ROUNDING * abs(statistic.value))
            differences[model][metric] = difference | {"outcome": outcome}
    return metrics, differences


def _outcome(metric: str, difference: Estimate, rounding: float) -> str:
    if (
        difference["value"] is None
        or difference["low"] - rounding <= 0 <= difference["high"] + rounding
    ):
        return "indistinguishable"
    return "better" if (difference["value"] > 0) == (metric in HIGHER_IS_BETTER) else "worse"
