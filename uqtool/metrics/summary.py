"""Every model's metrics on one set of rows, and the paired differences between models."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from uqtool.metrics.estimates import Estimate, Frame, Groups, Statistics, bootstrap, from_draws
from uqtool.metrics.table import METRICS, loss_sign

ROUNDING = 1e-6  # differences below this share of a value are no difference

Metrics = dict[str, Estimate]


class Summary(NamedTuple):
    metrics: dict[str, Metrics]  # by model
    differences: dict[str, Metrics]  # the first model's less each of the others'


def summarise(
    frames: Mapping[str, Frame], statistics: Statistics, seed: int, groups: Groups = None
) -> Summary:
    found = {
        (model, metric): statistic
        for model, frame in frames.items()
        for metric, statistic in statistics(frame).items()
    }
    draws = bootstrap(found, seed, groups)
    first, *others = frames
    metrics: dict[str, Metrics] = {model: {} for model in frames}
    differences: dict[str, Metrics] = {model: {} for model in others}
    for (model, metric), statistic in found.items():
        metrics[model][metric] = statistic.estimate(draws[model, metric], groups)
        if model != first and METRICS[metric].better:
            difference = from_draws(
                found[first, metric].value - statistic.value,
                draws[first, metric] - draws[model, metric],
                len(statistic.columns),
            )
            outcome = _outcome(metric, difference, metrics[first][metric], metrics[model][metric])
            differences[model][metric] = difference | {"outcome": outcome}
    return Summary(metrics, differences)


def may_be_noise(figure: Mapping[str, Any]) -> bool:
    """Sampling alone gives the less accurate model more ECE, and the bootstrap more yet."""
    return "noise_floor" in figure and figure["low"] == 0


def _outcome(metric: str, difference: Estimate, first: Estimate, other: Estimate) -> str:
    if difference["value"] is None:
        return "indistinguishable"
    rounding = ROUNDING * abs(other["value"] or 0)
    is_better = loss_sign(metric) * difference["value"] < 0
    is_tied = difference["low"] - rounding <= 0 <= difference["high"] + rounding
    if is_tied or may_be_noise(other if is_better else first):
        return "indistinguishable"
    return "better" if is_better else "worse"
