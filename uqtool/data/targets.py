"""Guessing which columns hold the labels, and whether those are classes or numbers."""

import re
from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uqtool.data.columns import first_named, media_kind
from uqtool.data.labels import is_one_hot, read_marks
from uqtool.data.names import CLASS_NAMES, INPUT_NAMES, LABEL_NAMES, is_identifier
from uqtool.data.numbers import has_units, numeric_share, read_numbers
from uqtool.data.other_tasks import SEVERAL_LABELS, listed_label_columns, refuse_label_lists
from uqtool.data.table import Table, is_list, is_text, plain
from uqtool.data.tabular import is_categorical
from uqtool.errors import InputError
from uqtool.messages import listing, note, warn
from uqtool.options.values import Problem

MOST_UNNAMED_CLASSES = 20
LONGEST_LABEL = 100  # characters, on average
MOSTLY = 0.9  # of the rows
SAMPLE_ROWS = 5000

Outputs = Callable[[], tuple[int, str | None]]  # of the model's own head: their number and purpose


def guess_label_columns(
    table: Table, taken: Collection[str], *, has_model: bool = False
) -> list[str]:
    """With a model, the other columns are no features, and so may all be labels."""
    several = [c for c in table.columns if re.fullmatch(r"label_\d+", c) and c not in taken]
    if several and not table.find("label"):
        note(f"Label columns: {listing(several)} (--label-column).")
        return several
    candidates = [
        column
        for column in table.columns
        if column not in taken
        and not pa.types.is_nested(table.type(column))
        and media_kind(table, column) is None
        and not is_identifier(column)
        and plain(column) not in INPUT_NAMES
        and table.arrow[column].null_count < len(table.arrow)
    ]
    declared = [column for column in candidates if column in table.class_names]
    column = first_named(table, LABEL_NAMES, taken) or next(iter(declared[-1:]), None)
    if column is None:
        refuse_label_lists(table, listed_label_columns(table))
    if table.columns == [column] or not (column or (candidates and len(table.columns) > 1)):
        raise InputError(
            f"{table.name} has no labels. Give it a label column, or one subfolder for each "
            "class; for a .npy file, pass --labels. If a table lists its files, pass that table."
        )
    if column is None or (len(declared) > 1 and plain(column) not in LABEL_NAMES):
        has_model = has_model or any(is_list(table.type(each)) for each in table.columns)
        return _unnamed_labels(table, declared or candidates, has_model)
    note(f"Label column: {column} (--label-column).")
    return [column]


def _unnamed_labels(table: Table, candidates: list[str], has_model: bool) -> list[str]:
    some = table.take(np.arange(0, len(table), -(-len(table) // SAMPLE_ROWS)))
    # A stray cell is a mistake for the reading to name.
    marks = {c: m for c in candidates if ((m := read_marks(some, c)) > 1).mean() < 1 - MOSTLY}
    names = list(marks)
    runs = [names[start:] for start in range(len(names) - 1)] if candidates[-1] in marks else []
    for run in [names, *runs] if has_model and len(names) > 1 else runs:
        if is_one_hot(np.column_stack([marks[c] for c in run])).mean() > MOSTLY:
            say = note if has_model else warn  # a table's last feature may be spread out so too
            say(f"Label columns, one for each class: {listing(run)} (--label-column).")
            return run
    if has_model and len(runs) > 1:
        raise InputError(f"{table.name}: {listing(map(repr, names))} hold {SEVERAL_LABELS}")
    *others, last = candidates
    if (
        is_text(table.type(last))
        and (pc.mean(pc.utf8_length(some.column(last))).as_py() or 0) > LONGEST_LABEL
    ):
        raise InputError(
            f"{table.name} has no labels: its last column, {last!r}, holds long texts. Name the "
            "column of classes or numbers with --label-column."
        )
    classes = [c for c in others if numeric_share(table, c) < 1 and is_categorical(table, c)]
    if classes or any(numeric_share(table, c) == 1 for c in others):
        hint = f", perhaps --label-column {classes[0]}" if classes else " with --label-column"
        warn(
            f"No column has a usual name for labels, so the last is taken: {last!r}. If that is "
            f"wrong, name the right one{hint}."
        )
    else:
        note(f"Label column: {last} (--label-column).")
    return [last]


def guess_task(table: Table, columns: list[str], outputs: Outputs = lambda: (0, None)) -> Problem:
    refuse_label_lists(table, columns)
    task = _task_of_several(table, columns) if columns[1:] else _task_of(table, columns[0], outputs)
    note(f"Task: {task} (--task).")
    return task


def _task_of_several(table: Table, columns: list[str]) -> Problem:
    marks = np.column_stack([read_marks(table, column) for column in columns])
    if (marks > 1).mean(axis=0).max() >= 1 - MOSTLY:
        return "regression"
    if is_one_hot(marks).mean() > MOSTLY:
        return "classification"
    raise InputError(
        f"{table.name}: {listing(map(repr, columns))} hold {SEVERAL_LABELS} If they are numbers, "
        "pass --task regression."
    )


def _task_of(table: Table, column: str, outputs: Outputs) -> Problem:
    if pa.types.is_nested(table.type(column)):
        raise InputError(
            f"{table.name}: {column!r} holds several values a row. Give one class a row, or one "
            "column for each target, and name them with --label-column."
        )
    distinct = len(table.column(column).unique())
    share = numeric_share(table, column)
    if distinct > MOST_UNNAMED_CLASSES and has_units(table, column):
        raise InputError(
            f"{table.name}: {column!r} holds numbers with a unit. Remove the unit, or pass "
            "--task classification if they are classes."
        )
    if column in table.class_names or share < 0.8 or (share < 1 and distinct <= 20):
        return "classification"
    values = np.unique(read_numbers(table, column))
    values = values[~np.isnan(values)]
    if (values != values.round()).any():
        return "regression"
    if len(values) <= 2:
        return "classification"

    count, purpose = outputs()
    if purpose == "regression":
        return "regression"
    if values[0] >= 0 and 0.9 * count <= values[-1] + 1 <= count:  # they are its classes' ids
        return "classification"
    return _task_of_whole_numbers(column, values, len(table))


def _task_of_whole_numbers(column: str, values: np.ndarray, rows: int) -> Problem:
    named = plain(column) in CLASS_NAMES and 2 * len(values) <= rows
    few = len(values) <= min(MOST_UNNAMED_CLASSES, rows / 2)
    could_be_ids = -1 <= values[0] <= 2 and 2 * len(values) > values[-1]
    found = f"{column!r} holds {len(values)} whole numbers from {values[0]:g} to {values[-1]:g}"
    if named or few:
        if plain(column) not in LABEL_NAMES or not (could_be_ids or len(values) <= 10):
            warn(f"{found}, taken for classes. If they are amounts, pass --task regression.")
        return "classification"
    if could_be_ids or plain(column) in CLASS_NAMES or is_identifier(column):
        warn(f"{found}, taken for amounts. If they are classes, pass --task classification.")
    return "regression"
