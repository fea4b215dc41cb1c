"""Telling the header of a table from titles above it and from data."""

from collections import Counter
from typing import NamedTuple

from uqtool.data.media import modality_of
from uqtool.data.names import is_usual_name
from uqtool.data.numbers import is_number
from uqtool.data.table import plain
from uqtool.errors import InputError
from uqtool.messages import listing

TITLE_SEARCH_ROWS = 30
SAMPLE_ROWS = 200
LONGEST_NAME = 40  # characters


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
            f"{name}, line {header.number}: two columns are named {repeated[0]!r}. Rename one."
        )
    return names[: max(index for index, cell in enumerate(names) if cell) + 1]


def repeats(line: Line, header: Line) -> bool:
    """Return whether the line is the header again, as in files joined end to end."""
    pairs = zip(line.cells, header.cells, strict=False)
    return all(plain(cell.replace('"', "")) == plain(name) for cell, name in pairs)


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
