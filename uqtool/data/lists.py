"""Cells that hold several values: real lists, or the text that a CSV file makes of them."""

import ast
import json
import re
from typing import Any

import numpy as np

from uqtool.data.labels import cell_text
from uqtool.data.table import Table, is_list, is_text

SAMPLE_ROWS = 200
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM = re.compile(rf"{_QUOTED}|[^\s,'\"]+")


def read_cells(table: Table, column: str) -> list[Any]:
    """Return the cells, with lists and objects parsed if the whole column is written so."""
    cells = table.column(column).to_pylist()
    if not is_text(table.type(column)) or not holds_nested(table, column):
        return cells
    parsed = [_parsed(cell.strip()) if cell and cell.strip() else None for cell in cells]
    if problems := {
        at: f"{column!r} is not a whole list. Write it as JSON, or save the rows as JSON Lines."
        for at, each in enumerate(parsed)
        if each is ...
    }:
        table.refuse(problems)
    return parsed


def holds_nested(table: Table, column: str) -> bool:
    if not is_text(table.type(column)):
        return bool(table.type(column).num_fields)
    cells = [cell.strip() for cell in first_cells(table, column) if cell.strip()]
    return 2 * sum(cell[0] + cell[-1] in ("[]", "{}") for cell in cells) > len(cells)


def holds_lists(table: Table, column: str) -> bool:
    return is_list(table.type(column)) or (
        is_text(table.type(column)) and holds_nested(table, column)
    )


def first_cells(table: Table, column: str) -> list[Any]:
    some = table.take(np.arange(min(len(table), SAMPLE_ROWS)))
    return [cell for cell in some.column(column).to_pylist() if cell is not None]


def names_in(table: Table, column: str, items: list[Any]) -> list[str | None]:
    """Return one cell's items as labels, by name where the file names its ids."""
    names = table.item_names.get(column, ())
    return [
        names[each] if isinstance(each, int) and 0 <= each < len(names) else cell_text(each)
        for each in items
    ]


def _parsed(text: str) -> Any:
    """Return an ellipsis for what is no list or object."""
    if text[0] + text[-1] not in ("[]", "{}"):
        return ...
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        if "{" in (bare := re.sub(_QUOTED, "", text[1:-1])) or "[" in bare or ":" in bare:
            return ast.literal_eval(text)
        if "..." in bare:  # numpy has left some out
            return ...
        if "," in bare and not re.search(_QUOTED, text):
            return [each.strip() for each in text[1:-1].split(",") if each.strip()]
        # numpy writes no commas, and Python would join its strings into one.
        items = _ITEM.findall(text[1:-1])
        return [ast.literal_eval(each) if each[0] in "'\"" else each for each in items]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ...
