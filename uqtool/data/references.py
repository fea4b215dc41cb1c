"""What an answer is held against: reference texts, the right choice, or the user's own grade."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from uqtool.data.labels import cell_text, label_key
from uqtool.data.lists import read_cells
from uqtool.data.questions import read_choices
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import listing
from uqtool.texts import LETTERS

GRADES = dict.fromkeys(("1", "true", "yes", "y", "correct", "right", "pass"), True) | dict.fromkeys(
    ("0", "false", "no", "n", "incorrect", "wrong", "fail"), False
)


def read_references(table: Table, column: str) -> list[tuple[str, ...]]:
    found = [tuple(dict.fromkeys(_texts(cell))) for cell in read_cells(table, column)]
    problem = f"{column!r} holds no reference answer. Give it one, or remove the row."
    if problems := {at: problem for at, each in enumerate(found) if not each}:
        table.refuse(problems)
    return found


def _texts(cell: Any) -> list[str]:
    if isinstance(cell, dict):
        cell = [cell.get(key) for key in ("text", "value", "aliases")]
    if isinstance(cell, list):
        return [text for each in cell for text in _texts(each)]
    return [text] if (text := cell_text(cell)) else []


def read_grades(table: Table, column: str, renamed: Mapping[str, str]) -> list[bool]:
    texts = [cell_text(cell) or "" for cell in table.column(column).to_pylist()]
    grades = [GRADES.get(label_key(renamed.get(text, text))) for text in texts]
    if problems := {
        at: f"{column!r} is {texts[at]!r}. Write true or false, or pass --label-map GRADE=true."
        for at, each in enumerate(grades)
        if each is None
    }:
        table.refuse(problems)
    return list(map(bool, grades))


def read_keys(table: Table, column: str, choice_columns: Sequence[str]) -> list[int]:
    """Return each row's right choice. One way of reading the keys must suit every row."""
    keys = [label_key(cell_text(cell) or "") for cell in table.column(column).to_pylist()]
    choices = read_choices(table, choice_columns)
    cells = read_cells(table, table.require(choice_columns[0], "the fit's name"))
    own = [cell.get("label") if isinstance(cell, dict) else None for cell in cells]
    ways: dict[str, Callable[[int], Sequence[Any]]] = {
        "labels": lambda row: own[row] or (),
        "letters": lambda _: LETTERS,
        "letters in brackets": lambda _: [f"({each})" for each in LETTERS],
        "the choices' texts": lambda row: choices[row],
        "places from 0": lambda _: range(len(LETTERS)),
        "places from 1": lambda _: range(1, len(LETTERS) + 1),
    }

    def place(names: Sequence[Any], row: int) -> int | None:
        spelt = [label_key(cell_text(each) or "") for each in names[: len(choices[row])]]
        return spelt.index(keys[row]) if keys[row] in spelt else None

    readings = {way: [place(names(r), r) for r in range(len(keys))] for way, names in ways.items()}
    whole = {way: each for way, each in readings.items() if None not in each}
    if not whole:
        best = min(readings.values(), key=lambda each: each.count(None))
        problem = f"{column!r} names no choice. Give the right one's letter."
        table.refuse({at: problem for at, each in enumerate(best) if each is None})
    way, found = next(iter(whole.items()))
    if way not in ("labels", "letters") and any(each != found for each in whole.values()):
        raise InputError(
            f"{table.name}: {column!r} could hold {listing(whole)}. Write the keys as letters."
        )
    return [each for each in found if each is not None]
