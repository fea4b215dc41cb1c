"""What held-out rows tell of a fit: `--folds`, `--learning-curve` and `--suspects`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa

from uqtool.data.inputs import Items
from uqtool.data.rounds import are_random
from uqtool.data.rows import Rows, take_tables
from uqtool.decisions.policy import Decisions
from uqtool.errors import InputError
from uqtool.fitting.fit import Fitted, fit_inputs
from uqtool.fitting.setup import Setup
from uqtool.heads.predictions import as_array
from uqtool.messages import note, progress, recording, status
from uqtool.metrics.summary import summarise
from uqtool.predictor.predictor import Member, ScoredPart
from uqtool.sampling import Split, balanced_order, folds
from uqtool.tasks.base import Task
from uqtool.tasks.fits import HeadMethod, TaskFit
from uqtool.tasks.plan import Plan
from uqtool.tasks.results import Scored

SMALLEST_SUBSET = 30  # rows
HALVINGS = 6


def fold_splits(setup: Setup) -> list[Split]:
    rows, count = setup.fitting, setup.options.folds
    is_random = are_random(rows.tables)
    strata = rows.strata() if is_random.all() else np.where(is_random, rows.strata(), -1)
    found = folds(strata, count, setup.options.seed, rows.relations)
    if len(found) < count and rows.relations.times is None:
        kind = "rows" if rows.relations.groups is None else "groups of related rows"
        raise InputError(f"--folds is {count}, and there are {len(found)} {kind}. Lower it.")
    if is_random.all():
        return found
    # A chosen row is never scored, so it stays in the fit unless it may be related to one that is.
    spare = np.flatnonzero(~is_random) if not rows.relations else np.zeros(0, dtype=np.int64)
    return [(np.union1d(a, spare), b[is_random[b]]) for a, b in found if is_random[b].any()]


def cross_validate(setup: Setup, fit: Callable[[Setup], Fitted]) -> tuple[Plan, list[ScoredPart]]:
    """Return the plan on the rows that were held out, and each fold's share of them."""
    splits, parts = fold_splits(setup), []
    scored = np.sort(np.concatenate([held_out for _, held_out in splits]))
    with progress("Fitting without each fold", len(splits)) as advance:
        for number, split in enumerate(splits, start=1):
            with in_fold(setup, split, number) as fold:
                predictor = fit(fold).predictor
            parts.append(ScoredPart(predictor, fold.plan.test, scored.searchsorted(split[1])))
            advance(1)
    return setup.plan.testing_on(scored), parts  # by time, the earliest rows are in no fold


@contextmanager
def in_fold(setup: Setup, split: Split, number: int) -> Iterator[Setup]:
    """Yield one fold's set-up. What it would say, the fit on all the rows has said."""
    kept, held_out = (take_tables(setup.fitting.tables, rows) for rows in split)
    splits = replace(setup.splits, fitting=list(kept), test=list(held_out), outliers={})
    try:
        with recording(quiet=True, silent=True):
            yield setup.divided(splits, ood=[], shift=[], max_rows=None)
    except InputError as error:
        count = setup.options.folds
        raise InputError(f"Without fold {number} of --folds {count}: {error}") from error


def learning_curve(
    setup: Setup, method: HeadMethod, parts: Sequence[ScoredPart]
) -> list[dict[str, Any]]:
    """Refit on nested subsets, each half of the next, and score each on the test rows."""
    with status("Refitting on subsets") as step:
        if setup.options.folds:
            curves = []
            for number, (split, part) in enumerate(zip(fold_splits(setup), parts, strict=True), 1):
                with in_fold(setup, split, number) as fold:
                    curves.append(_curve(fold, method, part, step))
        else:
            curves = [_curve(setup, method, parts[0], step)]
    points, groups = [], setup.plan.test.relations.groups
    for point in zip(*curves, strict=False):  # as far down as the smallest fold goes
        sizes, scores = zip(*point, strict=True)
        frames = Scored.join(scores, [part.positions for part in parts]).frames
        summary = summarise(frames, setup.task.statistics, setup.options.seed, groups)
        points.append({"rows": round(fmean(sizes)), "models": summary.metrics})
    return points[::-1]


def _curve(
    setup: Setup, method: HeadMethod, part: ScoredPart, step: Callable[[str], None]
) -> list[tuple[int, Scored]]:
    if count := setup.options.calibration_rows:
        setup = setup.calibrating_on(count)
    rows, total = setup.fitting, len(setup.fitting)
    order = balanced_order(rows.strata(), setup.options.seed, every_class=True)
    smallest = max(SMALLEST_SUBSET, 2 * len(set(rows.strata())) if setup.classifies else 0)
    decisions = Decisions(ood_score="entropy", positive=setup.options.positive)
    bare = replace(
        part.predictor, decisions=decisions, detector=None, held_out=None, reference=None
    )
    curve = [(total, bare.score(part.rows))]
    for size in (size for power in range(1, HALVINGS + 1) if (size := total >> power) >= smallest):
        step(f"{size} rows")
        subset = rows.take(np.sort(order[:size]))
        try:
            with recording(quiet=True, silent=True):  # the fit on all the rows has said its part
                found = setup.task.fit(fit_inputs(setup, subset, setup.source, method))
        except InputError:  # too few rows are left, such as of right answers
            break
        heads = {"fitted": found.head, **found.baselines}
        members = {name: Member(setup.source, head) for name, head in heads.items()}
        curve.append((size, replace(bare, members=members).score(part.rows)))
    return curve


def suspect_labels(task: Task, rows: Rows, fit: TaskFit) -> pa.Table:
    """`chance` is what a head that never saw the row gave to its label; the lowest comes first."""
    scored = as_array(fit.held_out_rows)
    assert rows.targets is not None
    if len(scored) < len(rows):
        note(f"{len(scored):,} of the {len(rows):,} fitting rows were held out, and so checked.")
    found = task.suspects(fit.held_out, rows.targets[scored])
    order = np.argsort(found["chance"], kind="stable")
    disputed = scored[found.pop("row")[order]].tolist()
    places = [_place(rows, row) for row in disputed]
    columns = {
        name: pa.array([each[name] for each in places], kind)
        for name, kind in (("file", pa.string()), ("line", pa.int64()), ("row", pa.int64()))
    }
    columns |= {name: pa.array(values[order].tolist()) for name, values in found.items()}
    if isinstance(rows.inputs, Items) and rows.inputs.modality not in ("image", "audio"):
        columns["text"] = pa.array([rows.inputs.shown(row) for row in disputed], pa.string())
    return pa.table(columns)


def _place(rows: Rows, row: int) -> dict[str, Any]:
    """`line` counts from 1, as an editor does, and `row` from 0, as pandas does."""
    table, position = rows.table_of(row).origin(0)
    index = int(table.rows[position])
    if table.is_listing:
        file = str(table.cell("path", position))
    else:
        file = table.name if table.file is None else str(Path(table.file))
    return {
        "file": file.encode(errors="backslashreplace").decode(),
        "line": None if table.lines is None else int(table.lines[index]),
        "row": index if table.records is None else int(table.records[index]),
    }
