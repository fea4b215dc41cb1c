"""Which columns are the inputs and the labels, and whether those are classes or numbers.

There is one rule: of the candidates with the best evidence there must be exactly one, or the user
is asked. A name or a declared type is evidence, and a column's place or length is not.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pyarrow as pa

from uqtool.data.dates import holds_dates
from uqtool.data.labels import is_one_hot, read_marks
from uqtool.data.lists import first_cells, holds_nested, one_each
from uqtool.data.media import NamedFiles, modality_of
from uqtool.data.names import (
    CLASS_NAMES,
    INPUT_NAMES,
    LABEL_NAMES,
    LABEL_RANKS,
    REFERENCE_NAMES,
    TEXT_NAMES,
    TEXT_PAIRS,
    TRUTH_NAMES,
    is_identifier,
    names_a_prediction,
    names_a_serial_number,
    names_a_time,
    names_an_amount,
    normalise_name,
)
from uqtool.data.numbers import has_units, numeric_share, read_numbers
from uqtool.data.other_tasks import SEVERAL_LABELS, listed_label_columns, refuse_label_lists
from uqtool.data.table import Table, is_list, is_text
from uqtool.data.tabular import describe_dates, has_many_categories, is_categorical, is_numeric
from uqtool.errors import Choices, InputError, UndecidedError
from uqtool.messages import listing, note, warn
from uqtool.options.values import Modality, Problem

SAMPLE_CELLS = 9
SHOWN_CELLS, SHOWN_CHARACTERS = 3, 36
INPUT_RANKS = {
    "text": (TEXT_NAMES[:1], TEXT_NAMES[1:]),
    "image": (("image", "img"),),
    "audio": (("audio",),),
    "vector": (("embedding", "embeddings", "features"),),
}
FEWEST_SERIAL_NUMBERS = 30
SHORTEST_CODE = 10  # digits

MOST_UNNAMED_CLASSES = 20
LONGEST_LABEL = 100  # characters, on average
MOSTLY = 0.9  # of the rows
SAMPLE_ROWS = 5000

Outputs = Callable[[], tuple[int, str | None]]  # of the model's own head: their number and purpose


def first_named(table: Table, names: Collection[str], taken: Collection[str] = ()) -> str | None:
    return next((c for name in names if (c := table.find(name)) and c not in taken), None)


def usually_named(
    table: Table, ranks: Sequence[Sequence[str]], taken: Collection[str] = ()
) -> list[str]:
    """Return the columns with a name of the first rank that has any, or else such inner fields."""
    for names in ranks:
        if found := table.find_all((name for name in names if "." not in name), taken):
            return found
    paths = [x for x, is_whole in table.paths.items() if is_whole and x not in taken]
    paths = [path for path in paths if not names_a_prediction(path)]
    for names in ranks:
        found = [x for x in paths if x in names]
        if found := found or [x for x in paths if normalise_name(x.rpartition(".")[2]) in names]:
            return found
    return []


def only_one(
    table: Table, candidates: Sequence[str], role: str, option: str, more: Choices | None = None
) -> str:
    """Return the one candidate. Columns with the same cells count as one."""
    first, *others = candidates
    if all(table.whole(each).equals(table.whole(first)) for each in others):
        return first
    raise UndecidedError(
        f"{table.name}: {len(candidates)} columns could hold {role}.",
        {(option, column): some_cells(table, column) for column in candidates} | {**(more or {})},
    )


def some_cells(table: Table, column: str) -> str:
    cells = dict.fromkeys(repr(cell)[:SHOWN_CHARACTERS] for cell in first_cells(table, column))
    return listing([*cells][:SHOWN_CELLS]) + (", ..." if len(cells) > SHOWN_CELLS else "")


def guess_input_columns(
    table: Table, modality: Modality, taken: Collection[str], categorical: Collection[str] = ()
) -> list[str]:
    free = [column for column in table.columns if column not in taken]
    if modality == "table":
        columns = _feature_columns(table, free, categorical)
    elif not (columns := _named_inputs(table, modality, taken)):
        possible = _possible_inputs(table, modality, free)
        if modality == "text" and possible[1:]:  # a few values that recur are no texts to read
            possible = [each for each in possible if not is_categorical(table, each)] or possible
        columns = [only_one(table, possible, "the inputs", "--input-column")] if possible else []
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
    named = _named_inputs(table, modality, taken)
    columns = named or _possible_inputs(table, modality, free)
    if not columns:
        return guess_input_columns(table, modality, taken)  # says what the table has instead
    lacks = f"{table.name} has no column {listing(repr(n) for n in stored if not table.find(n))}"
    # Any column of words would pass for a text, unless the file has nothing else to offer.
    is_clear = len(columns) == 1 and (modality != "text" or table.is_listing or free == columns)
    if not (named or is_clear):
        raise UndecidedError(
            f"{lacks}, which the model was fitted on. Another may hold its inputs.",
            {("--input-column", column): some_cells(table, column) for column in columns},
        )
    note(f"{lacks}, so its inputs are read from {listing(map(repr, columns))} (--input-column).")
    return columns


def _possible_inputs(table: Table, modality: Modality, free: list[str]) -> list[str]:
    if modality == "text":
        return [c for c in free if _is_prose(table, c) and normalise_name(c) not in LABEL_NAMES]
    if modality == "vector":
        return [column for column in free if is_list(table.type(column))]
    if found := [column for column in free if media_kind(table, column) == modality]:
        return found
    first = table.parts[0] if table.parts else table
    named = filter(NamedFiles(first, modality).named_by, free)
    return [column for column in named if normalise_name(column) not in LABEL_NAMES]


def possible_references(table: Table, taken: Collection[str]) -> list[str]:
    """Return the column of summaries or translations by its name, or else all that might be."""
    named = usually_named(table, (REFERENCE_NAMES[:-1], REFERENCE_NAMES[-1:]), taken)
    prose = [c for c in table.columns if c not in taken and _is_prose(table, c)]
    return named or [column for column in prose if not is_categorical(table, column)] or prose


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
        and not holds_dates(table, column)
    )


def _named_inputs(table: Table, modality: Modality, taken: Collection[str]) -> list[str]:
    if modality == "text":
        pairs = (table.find_all(pair, taken) for pair in TEXT_PAIRS)
        if pair := next((each for each in pairs if len(each) == 2), None):
            return pair
    found = usually_named(table, INPUT_RANKS[modality], taken)
    found = found if modality == "text" else _possible_inputs(table, modality, found)
    return [only_one(table, found, "the inputs", "--input-column")] if found else []


def _feature_columns(table: Table, free: list[str], categorical: Collection[str]) -> list[str]:
    def is_usable(column: str) -> bool:
        kind = table.type(column)
        if is_identifier(column) or pa.types.is_nested(kind):
            return False
        if table.is_null(column) or media_kind(table, column):
            return False
        if is_numeric(table, column):
            return not _is_serial_number(table, column)
        if holds_dates(table, column):  # as categories, every later date would be a new one
            return describe_dates([table], column) is not None
        return is_categorical(table, column) or has_many_categories(table, column)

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
    table: Table, taken: Collection[str], *, has_model: bool = False, likely: Sequence[str] = ()
) -> list[str]:
    """With a model, the other columns are no features. `likely` ones have the caller's evidence."""
    several = [c for c in table.columns if re.fullmatch(r"label_\d+", c) and c not in taken]
    if several and not table.find("label"):
        note(f"Label columns: {listing(several)} (--label-column).")
        return several
    has_model = has_model or any(is_list(table.type(each)) for each in table.columns)
    named = usually_named(table, LABEL_RANKS if has_model else LABEL_RANKS[:-1], taken)
    if table.find("z"):  # beside it, y is a coordinate
        named = [column for column in named if normalise_name(column) != "y"]
    declared = [column for column in table.class_names if column not in taken]
    if named and not any(pa.types.is_nested(table.type(each)) for each in named):
        answer = first_named(table, ["answer"], taken)
        # Prodigy asks yes or no of one label, which every row then has.
        if answer and len(table.column(named[0]).unique()) == 1:
            is_verdict = {"accept", "reject"} <= {*map(str, table.column(answer).to_pylist())}
            named = [answer] if is_verdict else named
    if not (candidates := named or declared or likely):
        refuse_label_lists(table, listed_label_columns(table))
        candidates = possible_labels(table, taken)
        if marks := _one_hot_columns(table, candidates, has_model):
            note(f"Label columns, one for each class: {listing(marks)} (--label-column).")
            return marks
    if len(table.columns) == 1 or not candidates:
        raise InputError(
            f"{table.name} has no labels. Give it a label column, or one subfolder for each "
            "class; for a .npy file, pass --labels. If a table lists its files, pass that table."
        )
    marks = [c for c in candidates if has_model and (read_marks(table, c) <= 1).all()]
    together: Choices = {("--task", "multi-label"): f"several labels: {listing(marks)}"}
    column = only_one(
        table, candidates, "the labels", "--label-column", together if marks[1:] else {}
    )
    note(f"Label column: {column} (--label-column).")
    return [column]


def possible_labels(table: Table, taken: Collection[str]) -> list[str]:
    """Return the columns, and the fields inside objects, of numbers or of values that recur."""
    some = table.thinned(SAMPLE_ROWS)
    free = [
        column
        for column in (*table.columns, *table.paths)
        if column not in taken
        and (not holds_nested(some, column) or one_each(some, column))
        and media_kind(table, column) is None
        and not is_identifier(column.rpartition(".")[2] if column in table.paths else column)
        and normalise_name(column.rpartition(".")[2]) not in INPUT_NAMES
        and not table.is_null(column)
    ]
    texts = {c: [*map(str, some.column(c).to_pylist())] for c in free}
    free = [c for c in free if sum(map(len, texts[c])) <= LONGEST_LABEL * len(some)]
    found = [
        column
        for column in free
        if (count := len(set(texts[column]))) > 1
        and (2 * count <= len(some) or numeric_share(some, column) > 0.5 or has_units(some, column))
        and not holds_dates(some, column)
    ]
    return found or free


def _one_hot_columns(table: Table, candidates: list[str], has_model: bool) -> list[str]:
    """A table's feature may be spread over such columns too, so there only a name tells."""
    if not has_model:
        prefixed = [c for c in candidates if normalise_name(c.partition("_")[0]) in LABEL_NAMES]
        candidates = [each for each in prefixed if not each.lower().startswith("category")]
    some = table.thinned(SAMPLE_ROWS)
    # A stray cell is a mistake for the reading to name.
    marks = {c: m for c in candidates if ((m := read_marks(some, c)) > 1).mean() < 1 - MOSTLY}
    if not 1 < len(marks) == len(candidates):
        return []
    return candidates if is_one_hot(np.column_stack([*marks.values()])).mean() > MOSTLY else []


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
    if one_each(table, column):
        return "classification"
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
    name, (least, most) = normalise_name(column), values[[0, -1]]
    recur, is_amount = 2 * len(values) <= rows, names_an_amount(column)
    are_few = recur and len(values) <= MOST_UNNAMED_CLASSES
    could_be_ids = -1 <= least <= 2 and 2 * len(values) > most
    is_class = name in CLASS_NAMES or name in TRUTH_NAMES or is_identifier(column)
    is_named = is_class or (are_few and name in LABEL_NAMES)
    if is_named and recur and (could_be_ids or len(values) <= 10):
        return "classification"
    if are_few and least in (0, 1) and most - least + 1 == len(values) and not is_amount:
        return "classification"
    if not (are_few or is_class) and (is_amount or not could_be_ids):
        return "regression"
    raise UndecidedError(
        f"{column!r} holds {len(values)} whole numbers from {least:g} to {most:g}.",
        {
            ("--task", "classification"): "they are classes",
            ("--task", "regression"): "they are amounts",
        },
    )
