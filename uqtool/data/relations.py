"""The columns that say which rows are related, and in what order they came."""

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import scipy
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from uqtool.data.dates import holds_dates, read_times
from uqtool.data.inputs import digest_all
from uqtool.data.labels import cell_text
from uqtool.data.lists import one_each
from uqtool.data.names import (
    is_identifier,
    names_a_birth_date,
    names_a_group,
    names_a_period,
    names_a_time,
    normalise_name,
)
from uqtool.data.numbers import numeric_share, read_numbers
from uqtool.data.table import Table, is_text
from uqtool.errors import InputError
from uqtool.messages import note
from uqtool.sampling import Positions, Relations, numbered

NONE = "none"  # as the value of --split-by or --time-column
FEWEST_GROUPS = 5  # to split by, unasked: two to test on, and three to fit and validate
PREFIX_OF = "the prefix of "  # a column of ids, in place of a column to split by
NUMBERED_PART = re.compile(r"(.+)[-_.:/#]s?\d+")


class Grouping(BaseModel, extra="forbid", frozen=True):
    split_by: list[str] = []
    is_named: bool = False  # by the user, who may have named no column
    time_column: str | None = None
    # Why uqtool cannot make a split of its own without being told more. It is never stored.
    undecided: str | None = Field(default=None, exclude=True)

    @property
    def finds_copies(self) -> bool:
        return bool(self.split_by) or not self.is_named

    @property
    def columns(self) -> list[str]:
        return [*self.split_by, *([self.time_column] if self.time_column else [])]


def named_grouping(table: Table, split_by: Sequence[str], time_column: str | None) -> Grouping:
    def find(name: str, option: str) -> str | None:
        return table.find(name) if normalise_name(name) == NONE else table.require(name, option)

    columns = [column for name in split_by if (column := find(name, "--split-by"))]
    time = find(time_column, "--time-column") if time_column else None
    return Grouping(split_by=columns, is_named=bool(split_by), time_column=time)


def with_guessed_groups(
    grouping: Grouping, table: Table, taken: Collection[str], classes: str | None
) -> Grouping:
    """Add the identifier columns whose values recur. `classes` is the column of classes."""
    if grouping.is_named:
        return grouping
    names = [c for c in table.columns if names_a_group(c) and c not in {*taken, *grouping.columns}]
    found = {c: named_groups([table], [c]) for c in names if not table.type(c).num_fields}
    times = read_times([table], grouping.time_column) if grouping.time_column else None
    chosen: list[str] = []
    undecided = None
    for column in sorted(found, key=lambda column: -found[column].max()):
        count = int(found[column].max()) + 1
        is_class_id = classes and np.array_equal(found[column], named_groups([table], [classes]))
        is_constant = len(table.column(column).drop_null().unique()) == 1
        if is_constant or count in (1, len(table)) or is_class_id:
            continue
        groups = named_groups([table], [*chosen, column])
        if times is not None and _span_the_times(groups, times):
            note(
                f"The latest rows share {column} with earlier ones, as new rows will (--split-by)."
            )
        elif not (obstacle := why_not_split_by(groups)):
            chosen.append(column)
        elif chosen:  # a finer column keeps the closest relatives together
            note(f"Rows are not also split by {column!r}, as {obstacle} (--split-by).")
        else:
            folds = " --folds 3" if count == 3 else ""
            fix = (
                f"pass --split-by {shlex.quote(column)}{folds}" if count > 2 else "add rows of more"
            )
            undecided = undecided or (
                f"Rows that share {column!r} may be related, but {obstacle}. If new rows will "
                f"have other values there, {fix}; if these same ones, pass --split-by none."
            )
    if chosen:
        note(
            f"Rows that share {' or '.join(chosen)} stay together (--split-by, or --split-by none)."
        )
    return grouping.model_copy(
        update={"split_by": chosen, "undecided": None if chosen else undecided}
    )


def with_documents(grouping: Grouping, table: Table) -> Grouping:
    """Take ids such as 12-3 for a document's and its sentence's, if nothing else names one."""
    if grouping.split_by or grouping.is_named:
        return grouping
    ids = [c for c in table.columns if is_identifier(c) and is_text(table.type(c))]
    for name in (PREFIX_OF + column for column in ids):
        groups = named_groups([table], [name])
        if groups.max() < len(table) / 2 and not why_not_split_by(groups):
            note(f"Rows that share {name} stay together (--split-by, or --split-by none).")
            return grouping.model_copy(update={"split_by": [name]})
    return grouping


def why_not_split_by(groups: Positions) -> str | None:
    """Say why groups that nobody named cannot be kept apart, if they cannot."""
    sizes = np.unique(groups, return_counts=True)[1]
    if len(sizes) < FEWEST_GROUPS:
        return f"they make only {len(sizes)} groups"
    return "one group holds most of the rows" if 2 * sizes.max() > len(groups) else None


def _span_the_times(groups: Positions, times: NDArray[np.float64]) -> bool:
    is_late = times >= np.quantile(times, 0.8)
    return bool(np.isin(groups[is_late], groups[~is_late]).mean() > 0.5)


def time_columns(table: Table, taken: Collection[str]) -> list[str]:
    """Return the columns that may date the rows."""

    def tells_time(column: str) -> bool:
        if table.type(column).num_fields or names_a_birth_date(column):
            return False
        if holds_dates(table, column):
            return True
        if not (names_a_time(column) or names_a_period(column)) or numeric_share(table, column) < 1:
            return False
        try:
            steps = np.diff(read_numbers(table, column))
        except InputError:  # it may be no input, and so need not be readable
            return False
        return bool(names_a_time(column) or (steps >= 0).all() or (steps <= 0).all())

    return [
        c
        for c in table.columns
        if c not in taken and tells_time(c) and len(table.column(c).unique()) > 1
    ]


def relate(tables: Sequence[Table], grouping: Grouping) -> list[Table]:
    """Return the tables with the groups and the times that their columns give."""
    groups = named_groups(tables, grouping.split_by) if grouping.split_by else None
    times = read_times(tables, grouping.time_column) if grouping.time_column else None
    return with_relations(tables, Relations(groups, times))


def relations_of(tables: Sequence[Table]) -> Relations:
    parts = [table.relations.take(table.rows) for table in tables]

    def joined(name: str) -> NDArray[np.generic] | None:
        values = [getattr(part, name) for part in parts]
        return np.concatenate(values) if values and values[0] is not None else None

    return Relations(joined("groups"), joined("times"))  # type: ignore[arg-type]


def with_relations(tables: Sequence[Table], relations: Relations) -> list[Table]:
    """Invert `relations_of`."""
    related, start = [], 0
    for table in tables:
        places = np.zeros(len(table.arrow), dtype=np.int64)
        places[table.rows], start = start + np.arange(len(table)), start + len(table)
        related.append(replace(table, relations=relations.take(places)))
    return related


def group_keys(tables: Sequence[Table], columns: Sequence[str]) -> Positions:  # (columns, rows)
    """Hash each cell, so that files can be compared. An empty cell or an absent column gives 0."""
    keys = np.zeros((len(columns), sum(map(len, tables))), dtype=np.int64)
    for index, name in enumerate(columns):
        cells = [cell for table in tables for cell in _cells(table, name)]
        # Spreadsheets drop leading zeros.
        texts = {
            cell: re.sub(r"^0+(?=\d)", "", normalise_name(cell_text(cell) or ""))
            for cell in set(cells)
        }
        digests = digest_all(f"{normalise_name(name)}/{text}".encode() for text in texts.values())
        hashes = dict(zip(texts, digests.view(np.int64)[::2].tolist(), strict=True))
        keys[index] = [hashes[cell] if texts[cell] else 0 for cell in cells]
    return keys


def linked(rows: int, pairs: Sequence[Positions]) -> Positions:
    """Return each row's group, given arrays of shape (2, pairs) that link rows."""
    first, second = np.concatenate([np.empty((2, 0), np.int64), *pairs], axis=1)
    graph = scipy.sparse.coo_array((np.ones(len(first), bool), (first, second)), shape=(rows, rows))
    return numbered(scipy.sparse.csgraph.connected_components(graph, directed=False)[1])


def equal_pairs(keys: NDArray[np.generic]) -> Positions:  # (2, rows)
    """Link each row to the first that has its key."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.stack([np.arange(len(keys)), first[inverse]])


def named_groups(tables: Sequence[Table], columns: Sequence[str]) -> Positions:
    keys = group_keys(tables, columns)
    return linked(keys.shape[1], [equal_pairs(each)[:, each != 0] for each in keys])


def _cells(table: Table, name: str) -> list[object]:
    if (column := table.find(name)) is None:
        if name.startswith(PREFIX_OF):
            ids = _cells(table, name.removeprefix(PREFIX_OF))
            return [(found := NUMBERED_PART.fullmatch(str(each))) and found[1] for each in ids]
        return [None] * len(table)
    if cells := one_each(table, column):
        return cells
    if table.type(column).num_fields:
        raise InputError(f"{table.name}: {column!r} holds several values a row. Change --split-by.")
    return table.column(column).to_pylist()
