"""Finds the table in a grid of cells, as people lay one out in a CSV file or a sheet."""

import math
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from uqtool.data.numbers import is_number, parse
from uqtool.data.readers.header import SAMPLE_ROWS, Line, find_header, read_header, repeats
from uqtool.data.table import Table, plain
from uqtool.errors import InputError
from uqtool.messages import listing, note
from uqtool.options.values import Decimal

TOTALS = {"total", "totals", "grand total", "subtotal"}
STATISTICS = {"sum", "mean", "average", "median"}  # also ordinary texts, so they prove less
FEWEST_SUMMED_ROWS = 4


def table_from_grid(name: str, lines: list[Line], *, ragged: bool, **details: Any) -> Table:
    """`ragged` says that a row may stop before the header does, as a sheet's rows do."""
    empty = [line for line in lines if not any(map(str.strip, line.cells))]
    lines = [line for line in lines if any(map(str.strip, line.cells))]
    if not lines:
        raise InputError(f"{name} is empty. Check that it is the right file.")
    start = find_header(lines)
    header, body = lines[start], lines[start + 1 :]
    if start:
        note(f"{name}: the header is on line {header.number}; what stands above it is skipped.")
    names = read_header(name, header, body)
    if len(names) > 1:
        body = _without_header(name, header, body, len(names))
    if body:
        _check_widths(name, header, body, len(names), ragged)
        _check_not_summary(name, body)

    columns = {}
    for index, column in enumerate(names):
        cells = [cell if cell.strip() else None for cell in _column(body, index)]
        if column or any(cells):
            columns[column or f"Unnamed: {index}"] = pa.array(cells, pa.string())
    numbers = np.array([line.number for line in body])
    # A blank line is no record to any reader of CSV, but a line of bare separators is.
    gaps = [n for n, cells in empty if n > header.number and len(cells) >= min(2, len(names))]
    records = np.arange(len(body)) + np.searchsorted(gaps, numbers)
    records = numbers - header.number - 1 if ragged else records
    return Table.of(name, pa.table(columns), lines=numbers, records=records, **details)


def _column(lines: list[Line], index: int) -> list[str]:
    return [cells[index] if index < len(cells) else "" for _, cells in lines]


def _without_header(name: str, header: Line, body: list[Line], width: int) -> list[Line]:
    last = header.cells[width - 1].strip().lower()
    rows = [
        line
        for line, cell in zip(body, _column(body, width - 1), strict=True)
        if cell.strip().lower() != last or not repeats(line, header)
    ]
    if len(rows) < len(body):
        note(f"{name}: skipped {len(body) - len(rows)} repeats of the header.")
    return rows


def _check_widths(name: str, header: Line, body: list[Line], width: int, ragged: bool) -> None:
    usual = Counter(len(line.cells) for line in body).most_common(1)[0][0]
    # Where the last cell may be empty, a stray separator shifts a row and spills nothing.
    may_shift = not ragged and not all(map(str.strip, _column(body, width - 1)))
    most = max(usual, len(header.cells)) if may_shift else math.inf
    for number, cells in body:
        if len(cells) > width and (len(cells) > most or any(map(str.strip, cells[width:]))):
            raise InputError(
                f"{name}, line {number}: {len(cells)} cells, but the header names {width}. "
                "Put quotes around a cell that holds the separator, or name the extra column."
            )
        if len(cells) < width and not ragged:
            raise InputError(
                f"{name}, line {number}: {len(cells)} of the header's {width} cells "
                f"({listing(map(repr, cells), 3)}). Complete the row, or delete it."
            )


def could_be_summary(last: Line, first_rows: list[Line]) -> bool:
    """The first rows rule out nearly every table, and spare parsing the rest."""
    word = plain(next(cell for cell in last.cells if cell.strip())).rstrip(":")
    marks: tuple[Decimal, ...] = ("point", "comma")
    return word in TOTALS | STATISTICS or any(
        len(_large_cells(last, first_rows, x)) > 1 for x in marks
    )


def _check_not_summary(name: str, body: list[Line]) -> None:
    *rows, last = body
    first, *others = (cell for cell in last.cells if cell.strip())
    word, column = plain(first).rstrip(":"), last.cells.index(first)
    needed = 1 if word in TOTALS else 2 if word in STATISTICS else math.inf
    is_named = len(others) >= needed and all(map(is_number, others))
    if (is_named and first not in _column(rows, column)) or _is_sum(last, rows):
        raise InputError(
            f"{name}, line {last.number}: this row ({listing(last.cells, 3)}) looks like a sum "
            "or mean of the rows above, not like data. Delete it."
        )


def _is_sum(last: Line, rows: list[Line]) -> bool:
    if len(rows) < FEWEST_SUMMED_ROWS:
        return False
    for decimal in ("point", "comma"):
        large = _large_cells(last, rows, decimal)
        sums = (
            math.isclose(sum(_values(rows, i, decimal)), x, rel_tol=1e-6) for i, x in large.items()
        )
        if len(large) > 1 and sum(sums) > 1:
            return True
    return False


def _large_cells(last: Line, rows: list[Line], decimal: Decimal) -> dict[int, float]:
    """Return, by column, the line's numbers that exceed all of the first rows'."""
    totals = {i: total for i, cell in enumerate(last.cells) if (total := parse(cell, decimal))}
    return {
        i: x
        for i, x in totals.items()
        if all(y < x for y in _values(rows[:SAMPLE_ROWS], i, decimal))
    }


def _values(lines: list[Line], index: int, decimal: Decimal) -> list[float]:
    return [parse(cell, decimal) or 0.0 for cell in _column(lines, index)]
