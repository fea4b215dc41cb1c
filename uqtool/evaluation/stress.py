"""`--corrupt` and `--fgsm`: a sample of the test rows, damaged by degrees."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from uqtool.data.corruptions import CORRUPTIONS, SEVERITIES, corrupted
from uqtool.data.inputs import Items
from uqtool.data.rows import Rows
from uqtool.evaluation.attack import attacked
from uqtool.metrics.estimates import Groups, some
from uqtool.models.base import HeldOut, Predictor
from uqtool.models.heads import HeadPredictor
from uqtool.options.groups import ScoringOptions
from uqtool.sampling import sample
from uqtool.tasks.plan import Plan
from uqtool.tasks.scored import Scored

Results = Iterator[tuple[tuple[str, ...], Scored]]  # each under its place in the report


def stressed(
    parts: Sequence[HeldOut], plan: Plan, groups: Groups, options: ScoringOptions
) -> Results:
    if not (options.corrupt or plan.fgsm):
        return
    chosen = sample(plan.test.strata(), options.stress_rows, options.seed)
    scores, positions = defaultdict(list), []
    for part in parts:
        if len(mine := np.flatnonzero(np.isin(part.positions, chosen))):
            positions.append(part.positions[mine])
            for path, scored in _stress(
                part.predictor, part.rows.take(mine), options.corrupt, plan.fgsm
            ):
                scores[path].append(scored)
    for path, each in scores.items():
        yield path, replace(Scored.join(each, positions), groups=some(groups, chosen))


def _stress(predictor: Predictor, rows: Rows, corrupt: bool, levels: list[float]) -> Results:
    """Severity 0 and size 0 are the same rows, untouched."""
    assert isinstance(rows.inputs, Items)
    clean = predictor.score(rows)
    for name in CORRUPTIONS[rows.inputs.modality] if corrupt else ():
        yield ("corruption", name, "0"), clean
        for severity in SEVERITIES:
            inputs = corrupted(rows.inputs, name, severity)
            damaged = replace(rows, name=f"{name} {severity}", inputs=inputs)
            yield ("corruption", name, str(severity)), predictor.score(damaged)
    if levels:
        assert isinstance(predictor, HeadPredictor)
        for level, scored in ({0.0: clean} | attacked(predictor, rows, levels)).items():
            yield ("fgsm", f"{level:g}"), scored
