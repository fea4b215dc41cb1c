"""Ordering uqtool's own split by a date, unasked, where the rows move with it."""

from dataclasses import replace

import numpy as np

from uqtool.data.dates import dated_rows, read_times
from uqtool.data.relations import time_columns
from uqtool.data.rows import Rows
from uqtool.errors import InputError
from uqtool.fitting.setup import Setup
from uqtool.messages import note, recording, transcript
from uqtool.metrics.estimates import Array
from uqtool.metrics.trend import MOST_COLUMNS, movement
from uqtool.sampling import later_folds

MOST_ROWS = 5000
MOST_UNSEEN_CLASSES = 0.2  # as a share of the latest rows


def ordered_by_time(setup: Setup) -> Setup:
    """A random split would score the head on the past, which says little of later rows."""
    if not setup.plan.is_own_split or setup.options.time_column:
        return setup
    table, layout = setup.fitting.tables[0], setup.layout
    ignored = [table.find(name) or name for name in getattr(setup.options, "ignore_column", ())]
    columns = time_columns(table, [*layout.targets.columns, *layout.grouping.columns, *ignored])
    if not columns:
        return setup
    if setup.generation is not None:  # which has neither features nor numbers to look at
        note(f"{columns[0]!r} may date the rows, which are split at random (--time-column).")
        return setup
    moves = {column: _movement(setup, column) for column in columns}
    if not moves[column := max(moves, key=moves.__getitem__)]:
        note(f"Nothing moves with {column!r}, so the rows are split at random (--time-column).")
        return setup
    parts = [setup.fitting, *([setup.plan.test] if setup.splits.test else [])]
    try:
        times = read_times([each for rows in parts for each in rows.tables], column)
    except InputError as error:
        raise InputError(
            f"The rows move with {column!r}, and cannot be ordered by it. {error} To split them at "
            "random, pass --time-column none."
        ) from error
    relations = replace(setup.relations, times=times)
    if setup.classifies:
        _refuse_classes_by_date(np.concatenate([rows.strata() for rows in parts]), times, column)
    if not later_folds(relations, len(times) // 5, 1):
        raise InputError(
            f"The rows move with {column!r}, but no split by it keeps related rows together. Pass "
            f"--time-column {column} --split-by none, or else --time-column none."
        )
    note(f"The rows move with {column!r}, so the latest are scored (--time-column, or none).")
    grouping = layout.grouping.model_copy(update={"time_column": column})
    return replace(setup, layout=replace(layout, grouping=grouping)).split_again(relations)


def _movement(setup: Setup, column: str) -> float:
    rows = setup.fitting
    dated = np.flatnonzero(np.concatenate([dated_rows(table, column) for table in rows.tables]))
    dated = np.random.default_rng(0).permutation(dated)
    if (groups := rows.relations.groups) is not None:  # related rows would count several times
        dated = dated[np.sort(np.unique(groups[dated], return_index=True)[1])]
    if not len(dated):
        return 0.0
    rows = rows.take(np.sort(dated[:MOST_ROWS]))
    try:
        with recording(transcript().quiet, silent=True):
            times = read_times(rows.tables, column)
    except InputError as error:
        raise InputError(f"{error} Or pass --time-column none, to split at random.") from error
    with recording(transcript().quiet, silent=True):  # the fit will say all this of every row
        features = setup.source.features(rows.inputs, rows.name).last
    return movement(times, features.double().numpy(), _as_numbers(rows, setup.classifies))


def _as_numbers(rows: Rows, are_classes: bool) -> Array | None:  # (rows, columns)
    if rows.targets is None or rows.targets.dtype == object:
        return None
    if are_classes:
        commonest = np.bincount(rows.targets).argsort()[-MOST_COLUMNS:]
        return (rows.targets[:, None] == commonest).astype(np.float64)
    return rows.targets.reshape(len(rows), -1).astype(np.float64)


def _refuse_classes_by_date(classes: Array, times: Array, column: str) -> None:
    is_late = times >= np.quantile(times, 0.8)
    is_new = ~np.isin(classes[is_late], classes[~is_late])
    if is_new.mean() > MOST_UNSEEN_CLASSES or len(np.unique(classes[is_late])) == 1:
        raise InputError(
            f"The classes follow {column!r}, as if each was collected in its own time. If the "
            f"model will meet later rows like the latest, pass --time-column {column}; if it will "
            "meet every class, --time-column none."
        )
