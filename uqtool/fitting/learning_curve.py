"""`--learning-curve`: the same fit on fewer and fewer of the labels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from uqtool.fitting.cross_validation import fold_splits, in_fold
from uqtool.fitting.depths import with_depths
from uqtool.fitting.heads import Baselines, chosen_fit, fit_data
from uqtool.fitting.setup import Setup
from uqtool.heads.base import Fitter
from uqtool.messages import status
from uqtool.metrics.summary import summarise
from uqtool.models.base import HeldOut
from uqtool.models.heads import HeadPredictor, Member
from uqtool.models.manifest import Decisions
from uqtool.sampling import balanced_order
from uqtool.tasks.scored import Scored

SMALLEST_SUBSET = 30  # rows
HALVINGS = 6


def learning_curve(setup: Setup, fitter: Fitter, parts: Sequence[HeldOut]) -> list[dict[str, Any]]:
    """Refit on nested subsets, each half of the next, and score each on the test rows."""
    with status("Refitting on subsets") as step:
        if setup.options.folds:
            curves = []
            for number, (split, part) in enumerate(zip(fold_splits(setup), parts, strict=True), 1):
                with in_fold(setup, split, number) as fold:
                    curves.append(_curve(fold, fitter, part, step))
        else:
            curves = [_curve(setup, fitter, parts[0], step)]
    points, groups = [], setup.plan.test.relations.groups
    for point in zip(*curves, strict=False):  # as far down as the smallest fold goes
        sizes, scores = zip(*point, strict=True)
        frames = Scored.join(scores, [part.positions for part in parts]).frames
        summary = summarise(frames, setup.task.statistics, setup.options.seed, groups)
        points.append({"rows": round(fmean(sizes)), "models": summary.metrics})
    return points[::-1]


def _curve(
    setup: Setup, fitter: Fitter, part: HeldOut, step: Callable[[str], None]
) -> list[tuple[int, Scored]]:
    if count := setup.options.calibration_rows:
        setup = setup.calibrating_on(count)
    rows, source, total = setup.fitting, setup.source, len(setup.fitting)
    data = fit_data(setup, rows, source.features(rows.inputs, rows.name))
    order = balanced_order(rows.strata(), data.seed, every_class=True)
    smallest = max(SMALLEST_SUBSET, 2 * len(data.targets.unique()) if data.classifies else 0)
    assert isinstance(part.predictor, HeadPredictor)
    bare = replace(
        part.predictor,
        decisions=Decisions(ood_score="entropy", positive=setup.options.positive),
        detector=None,
        conformal=None,
        reference=None,
    )
    curve = [(total, bare.score(part.rows))]
    for size in (size for power in range(1, HALVINGS + 1) if (size := total >> power) >= smallest):
        step(f"{size} rows")
        subset = data.take(order[:size])
        fit = with_depths(setup, rows.take(order[:size]), fitter)(subset)
        baselines = Baselines.fit(subset)
        members = {"fitted": Member(source, chosen_fit(setup, subset, fit, baselines).head)}
        members |= baselines.members(source)
        curve.append((size, replace(bare, members=members).score(part.rows)))
    return curve
