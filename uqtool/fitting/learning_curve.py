"""`--learning-curve`: the same fit on fewer and fewer of the labels."""

from dataclasses import replace
from typing import Any

from uqtool.data.sampling import balanced_order
from uqtool.fitting.heads import Baselines, fit_data
from uqtool.fitting.setup import Setup
from uqtool.heads.base import Fitter
from uqtool.messages import status
from uqtool.metrics.summary import summarise
from uqtool.models.heads import HeadPredictor, Member
from uqtool.models.manifest import Decisions

SMALLEST_SUBSET = 30  # rows
HALVINGS = 6


def learning_curve(setup: Setup, fitter: Fitter, predictor: HeadPredictor) -> list[dict[str, Any]]:
    """Refit on nested subsets, each half of the next, and score each on the test rows."""
    rows, source, total = setup.fitting, setup.source, len(setup.fitting)
    data = fit_data(setup, rows, source.features(rows.inputs, rows.name))
    order = balanced_order(rows.strata(), data.seed)
    smallest = max(SMALLEST_SUBSET, 2 * len(data.targets.unique()) if data.classifies else 0)
    sizes = [size for power in range(HALVINGS, 0, -1) if (size := total >> power) >= smallest]
    bare = replace(
        predictor, decisions=Decisions(ood_score="entropy"), detector=None, conformal=None
    )
    points = []
    with status("Refitting on subsets") as step:
        for size in [*sizes, total]:
            step(f"{size} rows")
            members = predictor.members
            if size < total:
                subset = data.take(order[:size])
                members = {"fitted": Member(source, fitter(subset).head)}
                members |= Baselines.fit(subset).members(source)
            frames = replace(bare, members=members).score(setup.plan.test).frames
            points.append(
                {
                    "rows": size,
                    "models": summarise(frames, setup.task.statistics, data.seed).metrics,
                }
            )
    return points
