"""A tagger's inputs: lists of words, or plain text that is split into them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import regex

from uqtool.data.columns import first_named, stand_in_columns
from uqtool.data.inputs import Items
from uqtool.data.lists import holds_lists, read_cells
from uqtool.data.names import WORD_NAMES
from uqtool.data.table import Table, plain
from uqtool.errors import InputError
from uqtool.texts import Sentence

# As the common corpora split: U.S., 3,000.5 and 's stay whole, and each Chinese character is one.
_WORD = regex.compile(
    r"\p{Han}|(?:\p{L}\.){2,}|\d+(?:[.,:]\d+)+|['’]s\b|[^\W\p{Han}]+|[^\s\p{Cf}]\p{M}*"
)
NO_WORDS = "holds no words. Fill the cell, or remove the row."


def words_column(table: Table, names: Sequence[str] = (), is_given: bool = False) -> str:
    """Return the named column, else lists of words, else plain text."""
    if is_given:
        if len(names) > 1:
            raise InputError("A tagger reads one --input-column. Leave the others out.")
        return table.require(names[0], "--input-column")
    return (
        first_named(table, [*names, *WORD_NAMES])
        or stand_in_columns(table, "text", names or WORD_NAMES, ())[0]
    )


def sentence_of(cell: Any) -> Sentence | None:
    if isinstance(cell, str):
        spans = tuple(match.span() for match in _WORD.finditer(cell))
        return Sentence(cell, spans) if spans else None
    if not isinstance(cell, list | tuple) or not cell:
        return None
    if any(each is None or isinstance(each, list | dict | bytes) for each in cell):
        return None
    words = [str(each).strip() for each in cell]
    ends = accumulate(len(word) + 1 for word in words)
    spans = tuple((end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True))
    return Sentence(" ".join(words), spans)


def read_sentences(table: Table, column: str) -> list[Sentence]:
    cells = read_cells(table, column)
    if plain(column) in WORD_NAMES and not holds_lists(table, column):
        cells = [cell and str(cell).split() for cell in cells]
    found = list(map(sentence_of, cells))
    if problems := {at: f"{column!r} {NO_WORDS}" for at, each in enumerate(found) if each is None}:
        table.refuse(problems)
    return [each for each in found if each]


def sentence_items(table: Table, column: str) -> Items:
    return Items("words", len(table), read_sentences(table, column).__getitem__, table.where)


def sentences_in_memory(objects: Sequence[Any]) -> Items:
    found = [sentence_of(each.tolist() if hasattr(each, "tolist") else each) for each in objects]
    if None in found:
        raise InputError(f"Input {found.index(None)} holds no words. Pass texts or lists of words.")
    return Items("words", len(found), found.__getitem__, lambda position: f"input {position}")
