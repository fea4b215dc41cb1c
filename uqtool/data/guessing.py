"""Guessing which columns are the inputs and the labels, and whether those are classes."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uqtool.data.labels import is_one_hot, read_marks
from uqtool.data.media import NamedFiles, modality_of
from uqtool.data.names import (
    CLASS_NAMES,
    INPUT_NAMES,
    LABEL_NAMES,
    REFERENCE_NAMES,
    TEXT_NAMES,
    TEXT_PAIRS,
    is_identifier,
    names_a_serial_number,
    names_a_time,
)
from uqtool.data.numbers import has_units, numeric_share, read_numbers
from uqtool.data.other_tasks import SEVERAL_LABELS, listed_label_columns, refuse_label_lists
from uqtool.data.table import Table, is_list, is_text, normalise_name
from uqtool.data.tabular import is_categorical, is_numeric
from uqtool.errors import InputError
from uqtool.messages import listing, note, warn
from uqtool.options.values import Modality, Problem

SAMPLE_CELLS = 9
FEWEST_SERIAL_NUMBERS = 30
SHORTEST_CODE = 10  # digits

MOST_UNNAMED_CLASSES = 20
LONGEST_LABEL = 100  # characters, on average
MOSTLY = 0.9  # of the rows
SAMPLE_ROWS = 5000

Outputs = Callable[[], tuple[int, str | None]]  # of the model's own head: their number and purpose


def first_named(table: Table, names: Collection[str], taken: Collection[str] = ()) -> str | None:
    return next((c for name in names if (c := table.find(name)) and c not in taken), None)


def guess_input_columns(
    table: Table, modality: Modality, taken: Collection[str], categorical: Collection[str] = ()
) -> list[str]:
    free = [column for column in table.columns if column not in taken]
    if modality == "text":
        columns = _text_columns(table, free)
    elif modality == "table":
        columns = _feature_columns(table, free, categorical)
    else:
        columns = _possible_inputs(table, modality, free)
        if columns[1:]:
            _warn_of_guess(table, columns[0], "the first", columns)
        columns = columns[:1]
    if not columns:
        found = {kind for column in free if (kind := media_kind(table, column))}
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


def stand_in_columns(
    table: Table, modality: Modality, stored: Sequence[str], taken: Collection[str]
) -> list[str]:
    """Return the inputs of a table that lacks the stored columns, if they are beyond doubt."""
    free = [column for column in table.columns if column not in taken]
    named = _named_texts(table, free) if modality == "text" else []
    columns = named or _possible_inputs(table, modality, free)
    if not columns:
        return guess_input_columns(table, modality, taken)  # says what the table has instead
    lacks = f"{table.name} has no column {listing(repr(n) for n in stored if not table.find(n))}"
    if not named and len(columns) > 1:
        raise InputError(
            f"{lacks}, which the model was fitted on. Name the one to read, of "
            f"{listing(map(repr, columns))}, with --input-column."
        )
    # A folder or a bare matrix has no names to disagree with.
    is_plain = table.is_listing or len(table.columns) == 1 or modality != "text"
    say = note if is_plain else warn
    say(f"{lacks}, so its inputs are read from {listing(map(repr, columns))} (--input-column).")
    return columns


def _possible_inputs(table: Table, modality: Modality, free: list[str]) -> list[str]:
    if modality == "text":
        return [c for c in free if _is_prose(table, c) and normalise_name(c) not in LABEL_NAMES]
    if modality == "vector":
        return [column for column in free if is_list(table.type(column))]
    found = [column for column in free if media_kind(table, column) == modality]
    if found:
        return found
    first = table.parts[0] if table.parts else table
    named = filter(NamedFiles(first, modality).named_by, free)
    return [column for column in named if normalise_name(column) not in LABEL_NAMES]


def _warn_of_guess(table: Table, column: str, rule: str, rivals: list[str]) -> None:
    warn(
        f"{table.name}: any of {listing(map(repr, rivals))} could be the input, and {rule} is "
        f"taken: {column!r} (--input-column)."
    )


def possible_references(table: Table, taken: Collection[str]) -> list[str]:
    """Return the column of summaries or translations by its name, or else all that might be."""
    if named := first_named(table, REFERENCE_NAMES, taken):
        return [named]
    return [c for c in table.columns if c not in taken and _is_prose(table, c)]


def media_kind(table: Table, column: str) -> Modality | None:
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
        and media_kind(table, column) is None
        and not is_identifier(column)
        and numeric_share(table, column) < 1
    )


def _named_texts(table: Table, free: list[str]) -> list[str]:
    for pair in TEXT_PAIRS:
        if all((found := [table.find(name) for name in pair])[i] in free for i in (0, 1)):
            return [str(column) for column in found]
    if column := first_named(table, TEXT_NAMES, set(table.columns) - set(free)):
        return [column]
    return []


def _text_columns(table: Table, free: list[str]) -> list[str]:
    prose = _possible_inputs(table, "text", free)
    if (named := _named_texts(table, free)) or not prose:
        return named
    sample = table.take(np.arange(min(len(table), 200)))
    lengths = {c: sum(len(cell or "") for cell in sample.column(c).to_pylist()) for c in prose}
    longest = max(prose, key=lengths.__getitem__)
    if len(rivals := [c for c in prose if c == longest or not is_categorical(table, c)]) > 1:
        _warn_of_guess(table, longest, "the longest", rivals)
    return [longest]


def _feature_columns(table: Table, free: list[str], categorical: Collection[str]) -> list[str]:
    def is_usable(column: str) -> bool:
        kind = table.type(column)
        if is_identifier(column) or pa.types.is_nested(kind):
            return False
        if table.arrow[column].null_count == len(table.arrow) or media_kind(table, column):
            return False
        if is_numeric(table, column):
            return not _is_serial_number(table, column)
        return is_categorical(table, column)

    usable = [column for column in free if column in categorical or is_usable(column)]
    if usable and (skipped := [column for column in free if column not in usable]):
        note(f"Left out, as identifiers, free text or empty: {listing(skipped)} (--input-column).")
    if measured := [c for c in free if c not in usable and has_units(table, c)]:
        warn(f"Left out, as their numbers have a unit: {listing(measured)}. Remove the unit.")
    return usable


def _is_serial_number(table: Table, column: str) -> bool:
    """Whole numbers that never recur, and by their name or their fixed length measure nothing."""
    if len(table) < FEWEST_SERIAL_NUMBERS or numeric_share(table, column) < 1:
        return False
    if len(table.column(column).unique()) < 0.98 * len(table) or names_a_time(column):
        return False
    numbers = read_numbers(table, column)
    if (numbers != numbers.round()).any() or numbers.min() < 0:
        return False
    if names_a_serial_number(column):
        return True
    lengths = {len(f"{each:.0f}") for each in (numbers.min(), numbers.max())}
    if is_code := len(lengths) == 1 and lengths.pop() >= SHORTEST_CODE:
        warn(
            f"{column!r} holds long numbers that never recur, so it is left out as an identifier. "
            "If it is a measurement, name every feature with --input-column."
        )
    return is_code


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
        and normalise_name(column) not in INPUT_NAMES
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
    if column is None or (len(declared) > 1 and normalise_name(column) not in LABEL_NAMES):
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
    named = normalise_name(column) in CLASS_NAMES and 2 * len(values) <= rows
    few = len(values) <= min(MOST_UNNAMED_CLASSES, rows / 2)
    could_be_ids = -1 <= values[0] <= 2 and 2 * len(values) > values[-1]
    found = f"{column!r} holds {len(values)} whole numbers from {values[0]:g} to {values[-1]:g}"
    if named or few:
        if normalise_name(column) not in LABEL_NAMES or not (could_be_ids or len(values) <= 10):
            warn(f"{found}, taken for classes. If they are amounts, pass --task regression.")
        return "classification"
    if could_be_ids or normalise_name(column) in CLASS_NAMES or is_identifier(column):
        warn(f"{found}, taken for amounts. If they are classes, pass --task classification.")
    return "regression"
