"""Columns that hold several values a row: real lists, or the text that a file makes of them."""

from typing import Any

from uqtool.data.nested import is_bracketed, listed, only_item, parsed
from uqtool.data.table import SAMPLE_ROWS, Table, is_list, is_text


def read_cells(table: Table, column: str) -> list[Any]:
    """Return the cells, with lists and objects parsed if the whole column is written so."""
    cells = table.column(column).to_pylist()
    if not is_text(table.type(column)) or not holds_nested(table, column):
        return cells
    found = [parsed(cell.strip()) if cell and cell.strip() else None for cell in cells]
    fix = "Write it as JSON, or save the rows as JSON Lines."
    table.refuse_where([each is ... for each in found], f"{column!r} is not a whole list. {fix}")
    return found


def holds_nested(table: Table, column: str) -> bool:
    if not is_text(table.type(column)):
        return bool(table.type(column).num_fields)
    cells = [cell.strip() for cell in first_cells(table, column) if cell.strip()]
    return 2 * sum(map(is_bracketed, cells)) > len(cells)


def holds_lists(table: Table, column: str) -> bool:
    kind = table.type(column)
    return is_list(kind) or (is_text(kind) and holds_nested(table, column))


def first_cells(table: Table, column: str) -> list[Any]:
    return [cell for cell in table.head(SAMPLE_ROWS).column(column).to_pylist() if cell is not None]


def one_each(table: Table, column: str) -> list[Any] | None:
    """Return each row's one label, if the column lists labels and no row has more or none."""
    if not holds_nested(table, column):
        return None
    some = map(listed, first_cells(table, column))
    if any(isinstance(cell, list) and len(cell) != 1 for cell in some):
        return None
    cells = [only_item(listed(cell)) for cell in table.column(column).to_pylist()]
    return None if any(isinstance(cell, list | dict) for cell in cells) else cells
