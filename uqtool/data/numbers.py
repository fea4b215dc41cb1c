"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5, 1 234,5, 12%, $5, (3)."""

import math
import re
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from uqtool.data.table import Table, is_text
from uqtool.errors import InputError
from uqtool.messages import listing, note
from uqtool.options.values import Decimal

_MARKS: dict[Decimal, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}
_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d\d)*(?:[{group} ']\d{{3}})+)"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for decimal, (mark, group) in _MARKS.items()
}
_TYPOGRAPHY = str.maketrans(
    "−–’\u00a0\u202f\u2009０１２３４５６７８９．，－％", "--'   0123456789.,-%", "$€£¥₹"
)
POINT_OR_THOUSANDS = r"^-?[1-9]\d{0,2}\.\d{3}$"
SAMPLE_VALUES = 1000
# Among numbers: as R, pandas, SQL, SAS, spreadsheets and the UCI files write a missing one.
GAPS = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", ".", "-"))


def parse(cell: str, decimal: Decimal) -> float | None:
    text = cell.translate(_TYPOGRAPHY).strip().removeprefix("'")
    factor = 1.0
    if text.startswith("(") and text.endswith(")"):
        text, factor = text[1:-1].strip(), -1.0
    elif text.endswith("-"):
        text, factor = text[:-1].strip(), -1.0
    if text.endswith("%"):
        text, factor = text[:-1].strip(), factor / 100
    if not _PATTERNS[decimal].fullmatch(text):
        return None
    mark, group = _MARKS[decimal]
    return factor * float(re.sub(f"[{group} ']", "", text).replace(mark, "."))


def unambiguous(cell: object) -> str:
    """Spell a typed cell. A fourth decimal keeps 1.234 from reading as a thousand and more."""
    text = str(cell)
    return text + "0" if isinstance(cell, float) and re.match(POINT_OR_THOUSANDS, text) else text


def is_gap(cell: str | None) -> bool:
    return cell is None or cell.strip().lower() in GAPS


def is_number(cell: str) -> bool:
    if _PATTERNS["point"].fullmatch(cell):  # as most are, and a wide table asks of millions
        return True
    return parse(cell, "point") is not None or parse(cell, "comma") is not None


def numeric_share(table: Table, column: str) -> float:
    """Return the share of the column's distinct values that are numbers."""
    kind = table.type(column)
    if not is_text(kind):
        checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        return float(any(check(kind) for check in checks))
    distinct = some_values(table.column(column))
    return sum(map(is_number, distinct)) / max(len(distinct), 1)


def has_units(table: Table, column: str) -> bool:
    """Return whether the cells are numbers that are all followed by the same word: 12.5 kg."""
    distinct = some_values(table.column(column)) if is_text(table.type(column)) else []
    matches = [re.fullmatch(r"[-\d., ]*\d ?([^-\d., ]+)", cell.strip()) for cell in distinct]
    units = {match and match[1] for match in matches}
    return len(units) == 1 and None not in units and not is_number(distinct[0])


def some_values(cells: pa.ChunkedArray) -> list[str]:
    return [cell for cell in cells.unique()[:SAMPLE_VALUES].to_pylist() if not is_gap(cell)]


def read_numbers(table: Table, column: str) -> NDArray[np.float64]:
    """Return the column as numbers, with NaN for a missing one."""
    cells = table.column(column)
    if is_text(cells.type):
        numbers = _read_texts(table, column, cells)
    else:
        try:
            numbers = cells.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException as error:
            raise InputError(
                f"{table.name}: column {column!r} holds {cells.type}, not numbers. Choose others "
                "with --input-column and --label-column."
            ) from error
    table.refuse_where(np.isinf(numbers), f"{column!r} is infinite. Correct the cell.")
    return numbers


def _read_texts(table: Table, column: str, cells: pa.ChunkedArray) -> NDArray[np.float64]:
    if (numbers := _read_plain(table, cells)) is not None:
        return numbers
    are_gaps = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), pa.array(GAPS, cells.type))
    cells = pc.if_else(are_gaps, None, cells)
    if cells.null_count and (numbers := _read_plain(table, cells)) is not None:
        return numbers

    texts = cells.to_pylist()
    values: dict[str | None, float] = {None: math.nan}
    decimal = table.decimal
    for position, text in enumerate(texts):
        if text in values:
            continue
        if not (readings := _readings(text)):
            _refuse_words(table, column, texts)
        if len(set(readings.values())) > 1:
            decimal = decimal or _decimal_mark(table, column, position, text)
            values[text] = readings[decimal]
        else:
            values[text] = readings.popitem()[1]
    return np.array([values[text] for text in texts])


def _refuse_words(table: Table, column: str, texts: list[str | None]) -> NoReturn:
    words = {text for text in set(texts) if text and not is_number(text)}
    table.refuse(
        {
            position: f"{column!r} is {listing([repr(text)])}, which is not a number. Correct it, "
            "or leave the cell empty if the value is missing."
            for position, text in enumerate(texts)
            if text in words
        }
    )


def _read_plain(table: Table, cells: pa.ChunkedArray) -> NDArray[np.float64] | None:
    """Read a column of bare numbers with one mark at once; cell by cell is far slower."""
    for decimal, (mark, _) in _MARKS.items():
        if _count(cells, rf"^-?\d+([{mark}]\d+)?([eE][+-]?\d+)?$") < len(cells) - cells.null_count:
            continue
        pointed = cells if mark == "." else pc.replace_substring(cells, mark, ".")
        for some in (pointed[:SAMPLE_VALUES], pointed):  # the first rows mostly settle it
            doubtful = _count(some, POINT_OR_THOUSANDS)
            is_shown = table.decimal is None and doubtful < _count(some, r"\.")
            if is_shown or table.decimal == decimal or (not doubtful and some is pointed):
                return pointed.cast(pa.float64()).to_numpy()
    return None


def _readings(cell: str) -> dict[Decimal, float]:
    return {each: value for each in _MARKS if (value := parse(cell, each)) is not None}


def _decimal_mark(table: Table, column: str, position: int, text: str) -> Decimal:
    """Settle a cell such as 1,234 by the rest of its column, or else by the rest of the file."""
    own = table.whole(column).cast(pa.large_string()).drop_null().unique().to_pylist()
    shown = {mark for cell in own if (mark := _only_reading(cell))} or {
        mark
        for name in table.columns
        if is_text(table.type(name))
        for cell in some_values(table.whole(name).cast(pa.large_string()))
        # Groups alone prove nothing in another column: 192.168.100.200 is no number.
        if (mark := _only_reading(cell)) and _MARKS[mark][0] in cell
    }
    if shown == {"comma"}:
        note(f"{table.name}: the comma is the decimal mark (--decimal).")
    if len(shown) == 1:
        return shown.pop()
    # Semicolons separate cells mostly where the comma is the decimal mark.
    if not shown and "," not in text and table.separator != ";":
        note(f"{table.name}: the point is the decimal mark (--decimal).", cells=f"See {text!r}.")
        return "point"
    raise InputError(
        f"{table.where(position)}: {column!r} is {text!r}, which could be "
        f"{parse(text, 'point'):g} or {parse(text, 'comma'):g}. "
        "Write it with no thousands mark, or for a file pass --decimal point or --decimal comma."
    )


def _only_reading(cell: str) -> Decimal | None:
    readings = _readings(cell)
    return next(iter(readings)) if len(readings) == 1 else None


def _count(cells: pa.ChunkedArray, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(cells, pattern)).as_py() or 0
