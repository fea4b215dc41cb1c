"""Guessing which columns are the inputs."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from uqtool.data.media import modality_of
from uqtool.data.named_files import NamedFiles
from uqtool.data.names import (
    LABEL_NAMES,
    REFERENCE_NAMES,
    TEXT_NAMES,
    TEXT_PAIRS,
    is_identifier,
    names_a_serial_number,
    names_a_time,
)
from uqtool.data.numbers import has_units, numeric_share, read_numbers
from uqtool.data.table import Table, is_list, is_text, plain
from uqtool.data.tabular import is_categorical, is_numeric
from uqtool.errors import InputError
from uqtool.messages import listing, note, warn
from uqtool.options.values import Modality

SAMPLE_CELLS = 9
FEWEST_SERIAL_NUMBERS = 30
SHORTEST_CODE = 10  # digits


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
        return [c for c in free if _is_prose(table, c) and plain(c) not in LABEL_NAMES]
    if modality == "vector":
        return [column for column in free if is_list(table.type(column))]
    found = [column for column in free if media_kind(table, column) == modality]
    if found:
        return found
    first = table.parts[0] if table.parts else table
    named = filter(NamedFiles(first, modality).named_by, free)
    return [column for column in named if plain(column) not in LABEL_NAMES]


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
