"""How far a model's metrics moved between two reports, and how far chance would move them."""

import math
from dataclasses import dataclass

from uqtool.metrics.estimates import Estimate, Frame, Statistics, Z, bootstrap
from uqtool.metrics.ood import placement_error
from uqtool.metrics.ranking import placements
from uqtool.metrics.table import METRICS, loss_sign


@dataclass(frozen=True)
class Change:
    loss: float  # positive where the new model is worse
    error: float  # its standard error
    paired: bool


def paired_changes(new: Frame, old: Frame, statistics: Statistics, seed: int) -> dict[str, Change]:
    """Compare two models' scores on the same rows, in the same order."""
    now, before = statistics(new), statistics(old)
    names = [name for name in now if name in before and METRICS[name].better]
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
    losses, groups = (
        (before[0] - now[0], before[1] - now[1]),
        (new[0].get("group"), new[1].get("group")),
    )
    return Change(float(losses[1].mean()), placement_error(losses, groups), paired=True)


def unpaired_change(metric: str, new: Estimate, old: Estimate) -> Change:
    """Compare figures from different rows, by the facing halves of their intervals."""
    lower, higher = (new, old) if loss_sign(metric) < 0 else (old, new)
    reach = math.hypot(lower["high"] - lower["value"], higher["value"] - higher["low"])
    return Change(higher["value"] - lower["value"], reach / Z, paired=False)
