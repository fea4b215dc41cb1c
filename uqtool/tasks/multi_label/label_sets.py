"""Several labels a row: from lists, from a column of 0 and 1 for each, or from separated cells."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uqtool.data.guessing import only_one, possible_labels, usually_named
from uqtool.data.labels import (
    ClassFinder,
    cell_text,
    is_one_hot,
    label_key,
    names_in,
    natural_order,
    read_marks,
    without_prefix,
)
from uqtool.data.lists import first_cells, holds_lists, holds_nested, one_each
from uqtool.data.names import LABEL_NAMES, LABEL_RANKS, normalise_name
from uqtool.data.nested import listed
from uqtool.data.other_tasks import joined_labels
from uqtool.data.schema import TargetSchema
from uqtool.data.table import Table, is_list
from uqtool.errors import InputError
from uqtool.messages import listing, warn

# The first two always part labels, and the others if the parts recur. The last two also stand
# within a label, so they part only where no other does.
SEPARATORS = "|;,#/+ _"
SET_NAMES = ("tags", "genres", "topics", "categories")
MARKS = {"0": False, "1": True, "False": False, "True": True}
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
    found = list(named) or usually_named(table, (*LABEL_RANKS, SET_NAMES), taken)
    if not named and found and not (is_asked or normalise_name(found[0]) in LABEL_NAMES):
        found = [column for column in found if holds_lists(table, column)]
    if found and (len(found) == 1 or not named):
        is_joined = expects and any({*str(x)} & {*"|;,"} for x in first_cells(table, found[0]))
        are_lists = holds_nested(table, found[0]) and (expects or not one_each(table, found[0]))
        if not (is_asked or is_joined or are_lists):
            return []
        return [only_one(table, found, "the labels", "--label-column")]
    numbered = [c for c in table.columns if re.fullmatch(r"label_\d+", c) and c not in taken]
    # A table's other columns of 0 and 1 are features.
    has_model = has_model or any(is_list(table.type(each)) for each in table.columns)
    free = found or numbered or (possible_labels(table, taken) if has_model else [])
    marks = {c: each for c in free if ((each := read_marks(table, c)) <= 1).mean() > MOSTLY}
    if (is_asked or expects) and not named:
        return [*marks] if len(marks) > 1 else free if len(free) == 1 and is_asked else []
    # Two such columns may be a label and something else.
    if len(marks) < max(len(free), 2 if named or numbered else 3):
        return []
    is_one_class = is_one_hot(np.column_stack([*marks.values()])).mean() > MOSTLY
    return [*marks] if is_asked or not is_one_class else []


def list_width(table: Table, column: str) -> int:
    """Return the length of lists that have a 0 or 1 for each label, and 0 for any other column."""
    rows = [x for x in _lists(table, column) if x] if holds_nested(table, column) else []
    if not rows or not {each for row in rows for each in row} <= MARKS.keys():
        return 0
    # Lists of ids never repeat one.
    are_marks = any(len(set(row)) < len(row) for row in rows) or {*map(len, rows)} == {2}
    return Counter(map(len, rows)).most_common(1)[0][0] if are_marks else 0


def label_names(tables: Sequence[Table], schema: TargetSchema) -> list[str]:
    """Return the labels: in the source's own order, or else in natural order."""
    columns, renamed = schema.columns, schema.label_map
    if len(columns) > 1:
        return _renamed(without_prefix(columns), renamed)
    places = [*map(str, range(schema.list_width or 0))]
    if declared := tables[0].item_names.get(columns[0]) or places:
        return list(dict.fromkeys(_renamed(declared, renamed)))
    cells = [x for t in tables for x in _cells(t, t.require(columns[0], "--label-column"), 0)]
    texts = Counter(cell for cell in cells if isinstance(cell, str))
    separators = "".join(x for x in SEPARATORS[:-2] if x in "|;" or joined_labels(texts, x))
    if not any(each in text for text in texts for each in separators):
        parts = {x: {part for text in texts for part in _split(text, x)} for x in SEPARATORS[-2:]}
        recur = (x for x, y in parts.items() if y != {*texts} and 2 * len(y & {*texts}) > len(y))
        separators = "," if any("," in text for text in texts) else next(recur, "|")
    rows = (_split(cell, separators) if isinstance(cell, str) else cell for cell in cells)
    counts = Counter(label for row in rows for label in _renamed(row, renamed))
    spellings = {label_key(label): label for label, _ in reversed(counts.most_common())}
    return sorted(spellings.values(), key=natural_order)


def read_label_sets(
    table: Table,
    columns: Sequence[str],
    labels: Sequence[str],
    schema: TargetSchema,
    renamed: Mapping[str, str],
) -> NDArray[np.bool_]:  # (rows, labels)
    find = ClassFinder(labels, schema.aliases)
    if len(columns) > 1:
        marks = np.column_stack([read_marks(table, column) for column in columns])
        if len(wrong := np.argwhere((marks != 0) & (marks != 1))):
            row, column = wrong[0]
            if re.fullmatch(r"0?[.,]\d+", str(table.cell(columns[column], row)).strip()):
                raise InputError(
                    f"{table.where(row)}: {columns[column]!r} holds shares, and not only "
                    "0 and 1. Round them, or pass --task regression to predict shares."
                )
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

    @cache
    def labels_in(text: str) -> list[str]:
        """Part a cell only as far as it takes to make labels of the fit."""
        if find(renamed.get(text, text)) is not None:
            return [text]
        parts = (_split(text, each) for each in SEPARATORS if each in text)
        shorter = islice((each for each in parts if each != [text]), 2)
        readings = [[x for part in each for x in labels_in(part)] for each in shorter]
        known = (x for x in readings if None not in map(find, _renamed(x, renamed)))
        return next(known, readings[0] if readings and {*text} & {*"|;,"} else [text])

    width = list_width(table, columns[0]) if schema.list_width is None else schema.list_width
    cells = _cells(table, columns[0], width)
    rows = [_renamed(labels_in(x) if isinstance(x, str) else x, renamed) for x in cells]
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


def _cells(table: Table, column: str, width: int) -> list[Any]:
    """Return each row's list of labels, or its text if that is still to be parted."""
    if not holds_nested(table, column):
        return _texts(table, column)
    rows, problems = _lists(table, column), {}
    for at, row in enumerate(rows):
        are_marks = row and {*row} <= MARKS.keys()
        if are_marks and width and len(row) == width:
            rows[at] = [str(place) for place, each in enumerate(row) if MARKS[each]]
        elif are_marks and (width or len({*row}) < len(row)):
            form = f"a 0 or 1 for each of {width} labels" if width else "the labels' names or ids"
            problems[at] = f"{column!r} has {len(row)} marks, where the fit's lists have {form}."
    if problems:
        table.refuse(problems)
    return rows


def _lists(table: Table, column: str) -> list[list[str]]:
    cells = [listed(cell) for cell in table.column(column).to_pylist()]
    cells = [[x] if isinstance(x, str) and x.strip()[:1] not in "[{" else x for x in cells]
    if any(isinstance(cell, dict) for cell in cells) or any(
        isinstance(each, list | dict) or re.fullmatch(r"0\.\d*[1-9]\d*", str(each))
        for cell in cells
        if isinstance(cell, list)
        for each in cell
    ):
        raise InputError(
            f"{table.name}: {column!r} holds shares or objects. Give each row a list of its labels."
        )
    if problems := {
        at: f"{column!r} is missing, or no whole list. Write [] for a row with no labels."
        for at, cell in enumerate(cells)
        if not isinstance(cell, list)
    }:
        table.refuse(problems)
    return [[each for each in names_in(table, column, cell) if each] for cell in cells]


def _texts(table: Table, column: str) -> list[Any]:
    cells = table.column(column).to_pylist()
    if column in table.class_names:
        return [[table.class_names[column][cell]] for cell in cells]
    texts = ["" if cell_text(cell) is None else str(cell).strip() for cell in cells]
    if empty := texts.count(""):
        warn(f"{table.name}: {empty} rows have an empty {column!r}, which counts as no labels.")
    found = zip(texts, map(listed, texts), strict=True)
    return [[*map(str, x)] if isinstance(x, list) else text or [] for text, x in found]


def _split(text: str, separators: str) -> list[str]:
    """The sign that ends C# or C++ parts nothing."""
    pattern = "|".join(re.escape(x) + ("(?=\\s*\\w)" if x in "#+" else "") for x in separators)
    return [label for part in re.split(pattern, text) if (label := cell_text(part))]


def _renamed(names: Sequence[str], renamed: Mapping[str, str]) -> list[str]:
    return [renamed.get(name, name) for name in names]
