"""Every model's metrics on one set of rows, and how far they differ between models or reports."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from uqtool.metrics.catalogue import is_compared, loss_sign
from uqtool.metrics.detection import placement_error
from uqtool.metrics.estimates import Estimate, Frame, Groups, Statistics, Z, bootstrap, from_draws
from uqtool.metrics.ranking import placements

ROUNDING = 1e-6  # differences below this share of a value are no difference
SLIGHT_NATS, SLIGHT_SHARE = 0.001, 0.01  # an NLL that moves by less than both has not moved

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
        if model != first and is_compared(metric):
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
    is_slight = metric == "nll" and abs(difference["value"]) < min(
        SLIGHT_NATS, SLIGHT_SHARE * abs(other["value"] or 0)
    )
    if is_tied or is_slight or may_be_noise(other if is_better else first):
        return "indistinguishable"
    return "better" if is_better else "worse"


@dataclass(frozen=True)
class Change:
    loss: float  # positive where the new model is worse
    error: float  # its standard error
    paired: bool


def paired_changes(new: Frame, old: Frame, statistics: Statistics, seed: int) -> dict[str, Change]:
    """Compare two models' scores on the same rows, in the same order."""
    now, before = statistics(new), statistics(old)
    names = [name for name in now if name in before and is_compared(name)]
    sides = {(name, age): each[name] for name in names for age, each in enumerate((now, before))}
    draws = bootstrap(sides, seed, new.get("group"))
    return {
        name: Change(
            loss_sign(name) * (now[name].value - before[name].value),
            float((draws[name, 0] - draws[name, 1]).std()),
            paired=True,
        )
        for name in names
    }


def paired_auroc_change(new: tuple[Frame, Frame], old: tuple[Frame, Frame]) -> Change:
    """Each argument holds the scores of the known rows, then of the outliers."""
    now, before = (placements(*(frame["ood_score"] for frame in each)) for each in (new, old))
    losses = before[0] - now[0], before[1] - now[1]
    groups = new[0].get("group"), new[1].get("group")
    return Change(float(losses[1].mean()), placement_error(losses, groups), paired=True)


def unpaired_change(metric: str, new: Estimate, old: Estimate) -> Change:
    """Compare figures from different rows, by the facing halves of their intervals."""
    lower, higher = (new, old) if loss_sign(metric) < 0 else (old, new)
    reach = math.hypot(lower["high"] - lower["value"], higher["value"] - higher["low"])
    return Change(higher["value"] - lower["value"], reach / Z, paired=False)
