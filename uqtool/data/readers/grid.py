"""Finds the table in a grid of cells, as people lay one out in a CSV file or a sheet."""

import math
from collections import Counter
from typing import Any, NamedTuple, get_args

import numpy as np
import pyarrow as pa

from uqtool.data.media import modality_of
from uqtool.data.names import is_usual_name, normalise_name
from uqtool.data.numbers import is_number, parse
from uqtool.data.table import SAMPLE_ROWS, Table
from uqtool.errors import InputError
from uqtool.messages import listing, note
from uqtool.options.values import Decimal

TITLE_SEARCH_ROWS = 30
LONGEST_NAME = 40  # characters

TOTALS = {"total", "totals", "grand total", "subtotal"}
STATISTICS = {"sum", "mean", "average", "median"}  # also ordinary texts, so they prove less
FEWEST_SUMMED_ROWS = 4


class Line(NamedTuple):
    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(lines: list[Line]) -> int:
    """Return the index of the header among lines that are not empty. Titles may stand above it."""
    sample = lines[: TITLE_SEARCH_ROWS + SAMPLE_ROWS]
    candidates = range(min(TITLE_SEARCH_ROWS, len(sample) - 1))
    usual = Counter(line.filled for line in sample[1:] or sample).most_common(1)[0][0]
    by_shape = next(
        (index for index in candidates if not _is_title(sample[index], usual, sample[index + 1])),
        len(sample) - 1 if len(sample) <= TITLE_SEARCH_ROWS else 0,
    )
    if _usual_names(sample, by_shape):
        return by_shape
    # Shape misleads where the rows hold stray separators, or a title is as wide as the table.
    for index in candidates:
        line, names = sample[index], _usual_names(sample, index)
        if index < by_shape:
            is_header = names and line.filled == len(line.cells) and _is_joined(sample, index)
            is_header = is_header and not _stands_over_numbers(sample, by_shape)
        else:
            is_header = names > 1 or (names and not _is_joined(sample, index - 1))
        if is_header:
            return index
    return by_shape


def read_header(name: str, header: Line, body: list[Line]) -> list[str]:
    """Return the names of the columns, up to the last that has one."""
    names = [cell.strip() for cell in header.cells]
    if not names[0].startswith("# of "):
        names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes it
    given = [cell for cell in names if cell]
    if _is_data(header, given, body[:SAMPLE_ROWS]):
        raise InputError(
            f"{name}, line {header.number}: this looks like data ({listing(given, 4)}), where "
            "the names of the columns should be. Add a header line, such as text,label; if this "
            "is the header, rename its columns."
        )
    if repeated := [cell for cell, count in Counter(given).items() if count > 1]:
        raise InputError(
            f"{name}, line {header.number}: two columns are named {listing(map(repr, repeated))}. "
            "Rename one of each pair."
        )
    return names[: max(index for index, cell in enumerate(names) if cell) + 1]


def repeats(line: Line, header: Line) -> bool:
    """Return whether the line is the header again, as in files joined end to end."""
    pairs = zip(line.cells, header.cells, strict=False)
    return all(
        normalise_name(cell.replace('"', "")) == normalise_name(name) for cell, name in pairs
    )


def _is_title(line: Line, usual: int, following: Line) -> bool:
    first = line.cells[0].strip()
    if first.startswith("# "):
        is_last_comment = not following.cells[0].startswith("# ")
        return not (line.filled == usual > 1 and is_last_comment) or _names_all(following, usual)
    if first.endswith(":") and line.filled <= 2:
        return line.filled == 1 or not line.cells[1].strip().endswith(":")
    if usual == 1:  # only an empty row tells a title from the header of a single column
        return following.number > line.number + 1 and " " in first and line.filled == 1
    # A data frame's index has no name, and leaves the header one cell short.
    if not first and len(line.cells) == usual:
        return line.filled < usual - 1
    if line.filled == 1 or line.filled <= usual / 2:
        return True
    return line.filled < usual and _names_all(following, usual)


def _names_all(line: Line, width: int) -> bool:
    names = [cell.strip() for cell in line.cells if cell.strip()]
    return len(set(names)) >= width and not any(
        is_number(n) or len(n) > LONGEST_NAME for n in names
    )


def _is_joined(lines: list[Line], index: int) -> bool:
    """Return whether no empty row follows the line."""
    return lines[index + 1].number == lines[index].number + 1


def _stands_over_numbers(lines: list[Line], index: int) -> bool:
    below = lines[index + 1].cells if index + 1 < len(lines) else []
    pairs = zip(lines[index].cells, below, strict=False)
    return any(is_number(cell) and not is_number(name) for name, cell in pairs)


def _usual_names(lines: list[Line], index: int) -> int:
    """Count the cells that are usual names of columns, and not values that recur below."""
    line, below = lines[index], lines[index + 1 :]
    cells = enumerate(line.cells)
    return sum(is_usual_name(cell) and not _recurs(line, column, below) for column, cell in cells)


def _recurs(line: Line, column: int, below: list[Line]) -> bool:
    value = line.cells[column].strip()
    rows = (each for each in below if column < len(each.cells))
    return bool(value) and any(
        each.cells[column].strip() == value and not repeats(each, line) for each in rows
    )


def _is_data(header: Line, given: list[str], body: list[Line]) -> bool:
    if _usual_names([header, *body], 0):
        return False
    numbers = [cell for cell in given if is_number(cell)]
    if len(numbers) > 1 and numbers == [str(index) for index in range(len(numbers))]:
        return any(line.cells == header.cells for line in body)  # else a data frame's numbering
    if 2 * len(numbers) >= len(given) or any(modality_of(cell) for cell in given):
        return True
    if _stands_over_numbers([header, *body[:1]], 0):
        return False
    if len(given) == 1:
        words = given[0].split()
        return len(words) > 3 or (len(words) > 1 and not any(map(is_usual_name, words)))
    return any(_recurs(header, column, body) for column in range(len(header.cells)))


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
    word = normalise_name(next(cell for cell in last.cells if cell.strip())).rstrip(":")
    has_sums = (len(_large_cells(last, first_rows, decimal)) > 1 for decimal in get_args(Decimal))
    return word in TOTALS | STATISTICS or any(has_sums)


def _check_not_summary(name: str, body: list[Line]) -> None:
    *rows, last = body
    first, *others = (cell for cell in last.cells if cell.strip())
    word, column = normalise_name(first).rstrip(":"), last.cells.index(first)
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
    for decimal in get_args(Decimal):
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
