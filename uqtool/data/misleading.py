"""Columns that would mislead a fit: those that give its label away, and numbers for "missing"."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from uqtool.data.inputs import Vectors
from uqtool.data.names import is_identifier, names_a_period
from uqtool.data.numbers import numeric_share, read_numbers
from uqtool.data.rows import VECTORS_AT_ONCE, Rows
from uqtool.data.schema import InputSchema
from uqtool.data.table import Table, is_text
from uqtool.data.tabular import TableColumn
from uqtool.errors import InputError, UndecidedError
from uqtool.messages import listing, note, warn
from uqtool.sampling import Strata, numbered

FEWEST_ROWS = 30
MOST_ROWS = 5000
UNEXPLAINED_CLASSES = 0.1  # of the disagreement between any two rows
UNEXPLAINED_VARIANCE = 0.01

RUN_NAMES, MOST_RUNS = ("filter", "model", "model name", "run", "wflow id"), 20

HUGE = 1e15
DROWNING = 1e9  # times the spread of the column's other values
APART = 10  # times their whole range

Floats = NDArray[np.floating]


def without_running_numbers(
    table: Table, columns: Sequence[str], classes: Strata | None
) -> list[str]:
    """Leave out what only counts the rows: from 0 or 1, or in a file that is sorted by class."""
    if len(table) < FEWEST_ROWS or len(columns) == 1:
        return list(columns)
    is_sorted = classes is not None and _neighbours_agree(numbered(classes), classes=True)
    kept, first = [], table.head(FEWEST_ROWS)
    for column in columns:
        could_count = numeric_share(first, column) == 1 and numeric_share(table, column) == 1
        could_count = could_count and _runs(read_numbers(first, column))
        if not (could_count and _runs(numbers := read_numbers(table, column))):
            kept.append(column)
        elif is_sorted:
            warn(
                f"{column!r} counts the rows of a file that is sorted by label, and so gives the "
                "label away. It is left out (--input-column)."
            )
        elif numbers[0] in (0, 1) and not names_a_period(column):
            note(f"Left out, as it counts the rows: {column} (--input-column).")
        else:
            kept.append(column)
    return kept or list(columns)


def _runs(numbers: NDArray[np.float64]) -> bool:
    steps = np.diff(numbers)
    return bool(abs(np.median(steps)) == 1 and np.ptp(np.sign(steps)) == 0)


def refuse_stacked_runs(table: Table, settled: Sequence[str | None]) -> None:
    """A log may hold each row once for each model or filter. Their pooled figure is no one's."""
    ids = [c for c in table.columns if is_identifier(c) and not table.type(c).num_fields]
    for column in table.find_all(RUN_NAMES):
        if not is_text(table.type(column)) or column in (table.find(x) for x in settled if x):
            continue
        runs = table.column(column).unique().to_pylist()
        for each in ids if 1 < len(runs) <= MOST_RUNS else ():
            cells = pa.table([table.column(each), table.column(column)], ["id", "run"])
            pairs = len(cells.group_by(["id", "run"]).aggregate([]))
            if pairs == len(table) >= 0.9 * len(runs) * len(cells["id"].unique()):
                raise UndecidedError(
                    f"{table.name} has each {each} once for each {column} "
                    f"({listing(map(repr, runs), 4)}). Keep the rows of one, or else choose.",
                    {
                        ("--group-column", column): "figures for each, and pooled",
                        ("--ignore-column", column): "pooled figures alone",
                    },
                )


def refuse_rejected_rows(table: Table, labels: Sequence[str]) -> None:
    """Prodigy keeps the rows that its user rejected or skipped, with labels that are not true."""
    column = table.find("answer")
    if column is None or not is_text(table.type(column)):
        return
    answers = table.column(column).to_pylist()
    wanted = {"accept", "reject"} if column in labels else {"accept"}
    if wanted < set(answers) <= {"accept", "reject", "ignore"}:
        fix = "so the row has no true label. Remove such rows."
        table.refuse(
            {at: f"{column!r} is {x}, {fix}" for at, x in enumerate(answers) if x not in wanted}
        )


def warn_of_giveaways(rows: Rows, schema: InputSchema, *, classes: bool) -> None:
    """Sort the rows by each column. Where neighbours then agree, the column predicts the label."""
    if schema.modality != "table" or rows.targets is None or rows.targets.dtype == bool:
        return
    assert isinstance(rows.inputs, Vectors)
    chosen = np.random.default_rng(0).permutation(len(rows))  # so that tied rows are in no order
    if (groups := rows.relations.groups) is not None:  # which would agree under any column
        chosen = chosen[np.sort(np.unique(groups[chosen], return_index=True)[1])]
    if len(chosen := chosen[:MOST_ROWS]) < FEWEST_ROWS:
        return
    for column, values in _by_column(rows.inputs.matrix[chosen], schema):
        targets = rows.targets[chosen[np.lexsort(values.T)]].reshape(len(chosen), -1)
        if any(_neighbours_agree(each, classes=classes) for each in targets.T):
            warn(
                f"{column.name!r} alone all but gives the label away. If it will not be known when "
                "you predict, the figures are optimistic: leave it out with --ignore-column."
            )


def _by_column(matrix: Floats, schema: InputSchema) -> Iterator[tuple[TableColumn, Floats]]:
    ends = np.cumsum([column.width for column in schema.encoding])
    return zip(schema.encoding, np.split(matrix, ends[:-1], axis=1), strict=True)


def _neighbours_agree(targets: NDArray[np.number], *, classes: bool) -> bool:
    if not classes:
        return bool(np.square(np.diff(targets)).mean() < UNEXPLAINED_VARIANCE * 2 * targets.var())
    counts = np.unique(targets, return_counts=True)[1]
    # Even in a perfect order, the class changes once for each class after the first.
    needed = len(counts) - 1
    needless = np.count_nonzero(np.diff(targets)) - needed
    by_chance = (len(targets) - 1) * (1 - np.square(counts / len(targets)).sum()) - needed
    return bool(by_chance >= 10 and needless <= UNEXPLAINED_CLASSES * by_chance)


def check_sentinels(rows: Rows, schema: InputSchema, targets: list[str]) -> None:
    """`targets` names the columns of `rows.targets`, if those are numbers."""
    for name, values in _columns(rows, schema, targets):
        distinct = np.unique(values)
        for end, others in ((distinct[0], distinct[1:]), (distinct[-1], distinct[:-1])):
            if not len(others):
                continue
            spread = np.median(np.abs(others - np.median(others))) or np.abs(others).min() or 1.0
            where = f"{rows.table_of(int((values == end).argmax())).where(0)}: {name!r}"
            if abs(end) >= HUGE and abs(end - np.median(others)) > DROWNING * spread:
                raise InputError(
                    f"{where} holds {end:g}, which would drown its other values. If it stands for "
                    "a missing value, empty the cell; else correct it."
                )
            is_apart = np.abs(others - end).min() > APART * np.ptp(others) > 0
            if is_apart and re.fullmatch(r"-?9{3,}", f"{end:.15g}"):
                warn(
                    f"{where} holds {end:.15g}, far from its other values, and that counts as "
                    "a number. If it stands for a missing value, empty those cells."
                )


def _columns(rows: Rows, schema: InputSchema, targets: list[str]) -> Iterator[tuple[str, Floats]]:
    if rows.targets is not None and rows.targets.ndim == 2 and rows.targets.dtype != bool:
        yield from zip(targets, rows.targets.T, strict=True)
    if not isinstance(rows.inputs, Vectors):
        return
    matrix = rows.inputs.matrix
    if schema.modality == "vector":
        parts = (matrix[at : at + VECTORS_AT_ONCE] for at in range(0, len(matrix), VECTORS_AT_ONCE))
        largest = np.concatenate([np.abs(each).max(axis=1) for each in parts])
        if largest.max() >= HUGE:
            yield schema.columns[0], largest.astype(np.float64)
    elif schema.encoding:
        yield from ((c.name, x[:, 0]) for c, x in _by_column(matrix, schema) if c.is_measurement)
