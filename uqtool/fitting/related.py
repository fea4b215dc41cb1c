"""The checks on a split that need the features: copies, near-copies, and drift with a date."""

from dataclasses import replace

import numpy as np

from uqtool.data.copies import MOST_ROWS, Found, find_groups
from uqtool.data.dates import dated_rows, read_times
from uqtool.data.misleading import check_sentinels, warn_of_giveaways
from uqtool.data.relations import time_columns, why_not_split_by
from uqtool.data.rows import Rows
from uqtool.errors import InputError
from uqtool.fitting.setup import Setup
from uqtool.messages import collecting, note, recording, retract, transcript, warn
from uqtool.metrics.drift import MOST_COLUMNS, movement
from uqtool.metrics.estimates import Array
from uqtool.sampling import later_folds

FEW_TEST_GROUPS = 10
CHOICES = (
    "Name what related rows share with --split-by or, if new rows will repeat these too, pass "
    "--split-by none."
)

MOST_DATED_ROWS = 5000
MOST_UNSEEN_CLASSES = 0.2  # as a share of the latest rows


def keep_related_together(setup: Setup) -> Setup:
    """Group the rows that repeat one another, and order those that move with time.

    If uqtool made the split, it is made again.
    """
    for rows in (setup.fitting, setup.plan.test)[: 1 + setup.splits.is_made]:
        check_sentinels(rows, setup.reader.schema, setup.task.labels)
    if setup.roles.grouping.finds_copies:
        setup = _with_copies_grouped(setup)
    setup = ordered_by_time(setup)
    with collecting() as said:
        warn_of_giveaways(setup.fitting, setup.reader.schema, classes=setup.classifies)
    test = setup.plan.test
    count = len(test if test.relations.groups is None else np.unique(test.relations.groups))
    if count < min(FEW_TEST_GROUPS, len(test)):
        fix = ", or pass --folds 4" if setup.splits.is_made else ""
        warn(
            f"The test rows come from only {count} of the groups of related rows, so the figures "
            f"say little of other groups. Give rows of more groups{fix}."
        )
    return replace(setup, warnings=said.warnings)


def _with_copies_grouped(setup: Setup) -> Setup:
    fitting, test, splits = setup.fitting, setup.plan.test, setup.splits
    parts = [fitting, test] if splits.test else [fitting]
    with collecting() as said:
        # Prompts and sentences look alike without being so.
        pooled = parts if "row features" in setup.task.traits else []
        features = [setup.source.features(each.inputs, each.name).last for each in pooled]
    found = find_groups(parts, features, tabular=setup.tabular, classes=setup.classifies)
    if not found.near_are_grouped:
        if not setup.roles.grouping.split_by:
            raise InputError(
                f"About {found.near_share:.0%} of the rows have a near-copy, and past "
                f"{MOST_ROWS:,} rows those cannot be grouped. {CHOICES} Or lower --max-rows."
            )
        found = found._replace(near_share=0.0)  # the named column is taken to hold them together
    if found.groups is None or not (found.copies or found.near_share):
        return setup
    if obstacle := why_not_split_by(found.groups):
        raise InputError(f"{_described(found)}, but {obstacle}. {CHOICES}")
    note(
        f"{_described(found)}, so the rows are kept in {found.groups.max() + 1} groups (--split-by "
        "names a column instead, or none)."
    )
    ours, theirs = np.split(found.groups, [len(fitting)])
    is_related = np.isin(theirs, ours)
    if splits.is_made and is_related.any():
        retract(said)
        return setup.split_again(replace(setup.relations, groups=found.groups))
    plan = replace(setup.plan, test=test.grouped(theirs if splits.test else ours))
    if found.near_share and is_related.any():
        if is_related.all():
            raise InputError(f"Every row of {test.name} has a near-copy to be fitted on. {CHOICES}")
        note(f"{is_related.sum():,} rows of {test.name} are left out, as related to fitting rows.")
        plan = plan.leaving_out(np.flatnonzero(~is_related))
    return replace(setup, fitting=fitting.grouped(ours), plan=plan)


def _described(found: Found) -> str:
    kinds = [f"{found.copies} rows repeat another's input"] * bool(found.copies)
    kinds += [f"about {found.near_share:.0%} of the rows have a near-copy"] * bool(found.near_share)
    return " and ".join(kinds).capitalize()


def ordered_by_time(setup: Setup) -> Setup:
    """A random split would score the head on the past, which says little of later rows."""
    if not setup.plan.is_own_split or setup.options.time_column:
        return setup
    table, roles = setup.fitting.tables[0], setup.roles
    ignored = [table.find(name) or name for name in setup.options.ignore_column]
    columns = time_columns(table, [*roles.targets.columns, *roles.grouping.columns, *ignored])
    if not columns:
        return setup
    if roles.generation is not None:  # which has neither features nor numbers to look at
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
    grouping = roles.grouping.model_copy(update={"time_column": column})
    return replace(setup, roles=replace(roles, grouping=grouping)).split_again(relations)


def _movement(setup: Setup, column: str) -> float:
    rows = setup.fitting
    dated = np.flatnonzero(np.concatenate([dated_rows(table, column) for table in rows.tables]))
    dated = np.random.default_rng(0).permutation(dated)
    if (groups := rows.relations.groups) is not None:  # related rows would count several times
        dated = dated[np.sort(np.unique(groups[dated], return_index=True)[1])]
    if not len(dated):
        return 0.0
    rows = rows.take(np.sort(dated[:MOST_DATED_ROWS]))
    try:
        with recording(transcript().quiet, silent=True):
            times = read_times(rows.tables, column)
    except InputError as error:
        raise InputError(f"{error} Or pass --time-column none, to split at random.") from error
    with recording(transcript().quiet, silent=True):  # the fit will say all this of every row
        features = setup.source.features(rows.inputs, rows.name).last
    undated = features.double().numpy().copy()
    undated[:, setup.reader.schema.calendar] = 0
    return movement(times, undated, _as_numbers(rows, setup.classifies))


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
