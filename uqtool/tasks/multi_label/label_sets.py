"""Several labels a row: from lists, from a column of 0 and 1 for each, or from separated cells."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from uqtool.data.guessing import first_named, media_kind
from uqtool.data.labels import (
    ClassFinder,
    cell_text,
    is_one_hot,
    label_key,
    natural_order,
    read_marks,
    without_prefix,
)
from uqtool.data.lists import first_cells, holds_lists, names_in, read_cells
from uqtool.data.names import INPUT_NAMES, LABEL_NAMES, is_identifier
from uqtool.data.table import Table, is_list, normalise_name
from uqtool.errors import InputError
from uqtool.messages import listing, warn

SEPARATORS = "|;,"
SET_NAMES = (*LABEL_NAMES, "tags", "genres", "topics", "categories")
MOSTLY = 0.9  # of the rows


def set_columns(
    table: Table,
    named: Sequence[str],
    taken: Sequence[str],
    *,
    has_model: bool,
    expects: bool = False,
    is_asked: bool = False,
) -> list[str]:
    """Return the columns that give a row several labels, if any do.

    `expects` says that the model was trained so, and `is_asked` that the user has said so.
    """
    free = list(named) or [c for c in table.columns if c not in taken and not is_identifier(c)]
    column = (
        named[0] if len(named) == 1 else None if named else first_named(table, SET_NAMES, taken)
    )
    if column is not None and normalise_name(column) not in LABEL_NAMES and not named:
        column = column if is_asked or holds_lists(table, column) else None
    if column is not None:
        is_joined = expects and any(
            set(str(x)) & set(SEPARATORS) for x in first_cells(table, column)
        )
        return [column] * (is_asked or is_joined or holds_lists(table, column))
    # A table's other columns of 0 and 1 are features.
    has_model = has_model or any(is_list(table.type(each)) for each in free)
    numbered = [each for each in free if re.fullmatch(r"label_\d+", each)]
    free = numbered or free * (has_model or bool(named))
    marks = {c: each for c in free if ((each := read_marks(table, c)) <= 1).mean() > MOSTLY}
    # Two such columns may be a label and something else.
    if len(marks) < (2 if named or numbered or expects or is_asked else 3) or (
        named and len(marks) < len(named)
    ):
        return []
    is_one_class = is_one_hot(np.column_stack([*marks.values()])).mean() > MOSTLY
    # The last column that is no input is what a classifier would take for its label.
    others = [
        c
        for c in free
        if normalise_name(c) not in INPUT_NAMES
        and not (is_list(table.type(c)) or media_kind(table, c))
    ]
    is_last = bool(named or expects) or others[-1] in marks
    return [*marks] * (is_asked or (is_last and not is_one_class))


def label_names(
    tables: Sequence[Table], columns: Sequence[str], renamed: Mapping[str, str]
) -> list[str]:
    """Return the labels: in the source's own order, or else in natural order."""
    if len(columns) > 1:
        return _renamed(without_prefix(columns), renamed)
    rows = (_label_lists(x, x.require(columns[0], "--label-column"), renamed) for x in tables)
    counts = Counter(label for each in rows for row in each for label in row)
    spellings = {label_key(label): label for label, _ in reversed(counts.most_common())}
    if declared := tables[0].item_names.get(columns[0]):
        return list(dict.fromkeys(_renamed(declared, renamed)))
    return sorted(spellings.values(), key=natural_order)


def read_label_sets(
    table: Table,
    columns: Sequence[str],
    labels: Sequence[str],
    aliases: Mapping[str, int],
    renamed: Mapping[str, str],
) -> NDArray[np.bool_]:  # (rows, labels)
    find = ClassFinder(labels, aliases)
    if len(columns) > 1:
        marks = np.column_stack([read_marks(table, column) for column in columns])
        if len(wrong := np.argwhere((marks != 0) & (marks != 1))):
            row, column = wrong[0]
            raise InputError(
                f"{table.where(row)}: {columns[column]!r} must be 0 or 1, as must every cell of "
                "that column. Correct it; an empty cell could mean 0 or unknown."
            )
        places = [find(name) for name in _renamed(without_prefix(columns), renamed)]
        if None in places or len(set(places)) != len(labels):
            raise InputError(
                f"The columns {listing(columns)} are not the model's labels, {listing(labels)}. "
                "Name one --label-column for each, and match them with --label-map."
            )
        return marks[:, np.array(places).argsort()] == 1
    rows = _label_lists(table, columns[0], renamed)
    found = {label: find(label) for label in {label for row in rows for label in row}}
    truth = np.zeros((len(table), len(labels)), dtype=bool)
    for at, row in enumerate(rows):
        if unknown := [label for label in row if found[label] is None]:
            raise InputError(
                f"{table.where(at)}: the model has no label {unknown[0]!r}. Its labels are "
                f"{listing(labels)}. Correct the file, or pass --label-map {unknown[0]}=LABEL."
            )
        truth[at, np.array([found[label] for label in row], dtype=np.int64)] = True
    return truth


def _label_lists(table: Table, column: str, renamed: Mapping[str, str]) -> list[list[str]]:
    if not holds_lists(table, column):
        return [_renamed(each, renamed) for each in _separated(table, column)]
    cells = read_cells(table, column)
    if problems := {
        at: f"{column!r} is missing. Write [] for a row with no labels, or remove the row."
        for at, cell in enumerate(cells)
        if not isinstance(cell, list)
    }:
        table.refuse(problems)
    rows = [names_in(table, column, cell) for cell in cells]
    if _are_indicators(rows):
        rows = [[str(at) for at, each in enumerate(row) if each in ("1", "True")] for row in rows]
    if any(isinstance(each, list | dict) for cell in cells for each in cell) or any(
        re.fullmatch(r"0\.\d+", each or "") for row in rows for each in row
    ):
        raise InputError(
            f"{table.name}: {column!r} holds shares or objects. Give each row a list of its labels."
        )
    return [_renamed([each for each in row if each], renamed) for row in rows]


def _are_indicators(rows: list[list[str | None]]) -> bool:
    """Lists of ids differ in length and never repeat an id."""
    values = {each for row in rows for each in row}
    is_even = len({len(row) for row in rows}) == 1 and len(rows[0]) > 1
    return is_even and values <= {"0", "1", "True", "False"}


def _separated(table: Table, column: str) -> list[list[str]]:
    cells = table.column(column).to_pylist()
    if column in table.class_names:
        return [[table.class_names[column][cell]] for cell in cells]
    texts = ["" if cell_text(cell) is None else str(cell).strip() for cell in cells]
    separator = next((each for each in SEPARATORS if any(each in text for text in texts)), None)
    words = {word for text in texts for word in text.split()}
    if separator is None and 2 * len(words & set(texts)) > len(words):  # most also stand alone
        separator = " "
    if empty := texts.count(""):
        warn(f"{table.name}: {empty} rows have an empty {column!r}, which counts as no labels.")
    parts = (text.split(separator) if separator else [text] for text in texts)
    return [[label for part in each if (label := cell_text(part))] for each in parts]


def _renamed(names: Sequence[str], renamed: Mapping[str, str]) -> list[str]:
    return [renamed.get(name, name) for name in names]
