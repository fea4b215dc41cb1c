"""A text with the places of its words."""

from itertools import accumulate
from typing import Any, NamedTuple

import regex

# As the common corpora split: U.S., 3,000.5 and 's stay whole, and each Chinese character is one.
_WORD = regex.compile(
    r"\p{Han}|(?:\p{L}\.){2,}|\d+(?:[.,:]\d+)+|['’]s\b|[^\W\p{Han}]+|[^\s\p{Cf}]\p{M}*"
)
OUTSIDE = "O"


class Sentence(NamedTuple):
    text: str
    spans: tuple[tuple[int, int], ...]  # each word's, in characters

    @property
    def words(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    def __str__(self) -> str:
        return self.text


def sentence_of(cell: Any) -> Sentence | None:
    if isinstance(cell, str):
        spans = tuple(match.span() for match in _WORD.finditer(cell))
        return Sentence(cell, spans) if spans else None
    if not isinstance(cell, list | tuple) or not cell:
        return None
    cell = [each.get("text") if isinstance(each, dict) else each for each in cell]
    if any(each is None or isinstance(each, list | dict | bytes) for each in cell):
        return None
    words = [str(each).strip() for each in cell]
    ends = accumulate(len(word) + 1 for word in words)
    spans = tuple((end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True))
    return Sentence(" ".join(words), spans)
