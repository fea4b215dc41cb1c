"""Guessing which columns are the inputs and the labels, and what the task is."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from uqtool.data.media import modality_of
from uqtool.data.names import (
    CLASS_NAMES,
    INPUT_NAMES,
    LABEL_NAMES,
    REFERENCE_NAMES,
    TEXT_NAMES,
    TEXT_PAIRS,
    is_identifier,
)
from uqtool.data.numbers import has_units, numeric_share, read_numbers
from uqtool.data.table import Table, is_list, is_text, plain
from uqtool.data.tabular import is_categorical, is_numeric
from uqtool.errors import InputError
from uqtool.messages import listing, note, warn
from uqtool.options.values import Modality, Problem

MOST_UNNAMED_CLASSES = 20
SAMPLE_CELLS = 9


def first_named(table: Table, names: Collection[str], taken: Collection[str] = ()) -> str | None:
    return next((c for name in names if (c := table.find(name)) and c not in taken), None)


def guess_label_columns(table: Table, taken: Collection[str]) -> list[str]:
    several = [column for column in table.columns if re.fullmatch(r"label_\d+", column)]
    if several and not table.find("label"):
        note(f"Label columns: {listing(several)} (--label-column).")
        return several
    candidates = [
        column
        for column in table.columns
        if column not in taken
        and not pa.types.is_nested(table.type(column))
        and _media_kind(table, column) is None
        and not is_identifier(column)
        and plain(column) not in INPUT_NAMES
        and table.arrow[column].null_count < len(table.arrow)
    ]
    declared = [column for column in candidates if column in table.class_names]
    fallback = declared[-1:] or candidates[-1:]
    column = first_named(table, LABEL_NAMES, taken) or next(iter(fallback), None)
    if column is None or table.columns == [column]:
        raise InputError(
            f"{table.name} has no labels. Give it a label column, or one subfolder for each "
            "class; for a .npy file, pass --labels."
        )
    note(f"Label column: {column} (--label-column).")
    return [column]


def guess_task(table: Table, columns: list[str]) -> Problem:
    task: Problem = "regression" if len(columns) > 1 else _task_of(table, columns[0])
    note(f"Task: {task} (--task).")
    return task


def _task_of(table: Table, column: str) -> Problem:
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
    named = plain(column) in CLASS_NAMES and 2 * len(values) <= len(table)
    few = len(values) <= min(MOST_UNNAMED_CLASSES, max(2, len(table) / 2))
    return "classification" if named or few else "regression"


def guess_input_columns(table: Table, modality: Modality, taken: Collection[str]) -> list[str]:
    free = [column for column in table.columns if column not in taken]
    if modality == "text":
        columns = _text_columns(table, free)
    elif modality == "table":
        columns = _feature_columns(table, free)
    elif modality == "vector":
        columns = [column for column in free if is_list(table.type(column))][:1]
    else:
        columns = [column for column in free if _media_kind(table, column) == modality][:1]
    if not columns:
        found = {kind for column in free if (kind := _media_kind(table, column))}
        if modality == "table":
            raise InputError(
                f"{table.name} has no numeric or categorical column to use as features. To read "
                f"{found.pop() if found else 'text'} inputs, give a MODEL before the options."
            )
        raise InputError(
            f"The model reads {modality} inputs, but {table.name} has "
            + (f"{found.pop()} inputs" if found else f"only {listing(map(repr, table.columns))}")
            + f". Give data with {modality} inputs, or name their column with --input-column."
        )
    note(f"{table.name}: input from {listing(columns)} (--input-column).")
    return columns


def guess_reference_column(table: Table, taken: Collection[str]) -> str | None:
    """Return the column that holds summaries or translations, if there is one."""
    others = [c for c in table.columns if c not in taken and _is_prose(table, c)]
    return first_named(table, REFERENCE_NAMES, taken) or next(iter(others), None)


def _media_kind(table: Table, column: str) -> Modality | None:
    if column in table.media:
        return table.media[column]
    kind = table.type(column)
    if is_list(kind) or pa.types.is_primitive(kind):
        return None
    # One cell could mislead: it may be empty, or a sentence that ends in a file's name.
    cells = (table.cell(column, position) for position in range(min(len(table), SAMPLE_CELLS)))
    kinds = Counter(_kind_of_cell(cell) for cell in cells if cell is not None)
    return next((kind for kind, count in kinds.items() if 2 * count > kinds.total()), None)


def _kind_of_cell(cell: object) -> Modality | None:
    if isinstance(cell, dict):
        cell = cell["path"] if modality_of(str(cell.get("path"))) else cell.get("bytes")
    if isinstance(cell, bytes):
        is_sound = cell[8:12] == b"WAVE" or cell.startswith((b"fLaC", b"OggS", b"ID3"))
        return "audio" if is_sound else "image"
    kind = modality_of(cell) if isinstance(cell, str) else None
    return None if kind == "text" else kind


def _is_prose(table: Table, column: str) -> bool:
    return (
        is_text(table.type(column))
        and _media_kind(table, column) is None
        and not is_identifier(column)
        and numeric_share(table, column) < 1
    )


def _text_columns(table: Table, free: list[str]) -> list[str]:
    for pair in TEXT_PAIRS:
        if all((found := [table.find(name) for name in pair])[i] in free for i in (0, 1)):
            return [str(column) for column in found]
    if column := first_named(table, TEXT_NAMES, set(table.columns) - set(free)):
        return [column]
    sample = table.take(np.arange(min(len(table), 200)))
    prose = [c for c in free if _is_prose(table, c) and plain(c) not in LABEL_NAMES]
    lengths = {c: sum(len(cell or "") for cell in sample.column(c).to_pylist()) for c in prose}
    return [max(prose, key=lengths.__getitem__)] if prose else []


def _feature_columns(table: Table, free: list[str]) -> list[str]:
    def is_usable(column: str) -> bool:
        kind = table.type(column)
        if is_identifier(column) or pa.types.is_nested(kind):
            return False
        if table.arrow[column].null_count == len(table.arrow) or _media_kind(table, column):
            return False
        return is_numeric(table, column) or is_categorical(table, column)

    usable = [column for column in free if is_usable(column)]
    if usable and (skipped := [column for column in free if column not in usable]):
        note(f"Left out, as identifiers, free text or empty: {listing(skipped)} (--input-column).")
    if measured := [c for c in free if c not in usable and has_units(table, c)]:
        warn(f"Left out, as their numbers have a unit: {listing(measured)}. Remove the unit.")
    return usable
