"""Entities as spans of a text, in whatever unit their offsets were counted."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from uqtool.data.names import normalise_name
from uqtool.data.nested import only_item
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import note, warn
from uqtool.tasks.tagging.sentences import OUTSIDE, Sentence

FEWEST_SPANS = 3  # with no text of their own, to show their unit
_KEYS = (
    ("start", "start offset", "start char", "begin"),
    ("end", "end offset", "end char", "stop"),
    ("label", "labels", "type", "entity group", "entity", "entity type", "tag", "tag name"),
    ("text",),
)


class Span(NamedTuple):
    start: int
    end: int
    type: str
    text: str | None  # its own, if the file gives that


Unit = Callable[[Sentence, Span], tuple[int, int]]  # gives its start and end in characters


def _counted(size: Callable[[str], int]) -> Unit:
    def place(sentence: Sentence, span: Span) -> tuple[int, int]:
        before = [0, *accumulate(map(size, sentence.text))]
        return bisect_right(before, span.start) - 1, bisect_left(before, span.end)

    return place


def _in_words(sentence: Sentence, span: Span) -> tuple[int, int]:
    is_clear = span.end <= len(sentence.spans) == len(sentence.text.split())
    words = sentence.spans[span.start : span.end] if is_clear else ()
    return (words[0][0], words[-1][1]) if words else (0, 0)


CHARACTERS = "characters"
UNITS: dict[str, Unit] = {
    CHARACTERS: lambda _, span: (span.start, span.end),
    "UTF-16 units, as browsers do": _counted(lambda x: 1 + (ord(x) > 0xFFFF)),
    "UTF-8 bytes": _counted(lambda x: len(x.encode(errors="replace"))),
    "characters, with CRLF as one": _counted(lambda x: x != "\r"),
    "characters, up to the last": lambda _, span: (span.start, span.end + 1),
    "words": _in_words,
}


def span_of(item: Any) -> Span | None:
    if isinstance(item, dict):
        item = item["value"] if isinstance(item.get("value"), dict) else item
        fields = {normalise_name(key): value for key, value in item.items() if value is not None}
        item = [next((fields[key] for key in keys if key in fields), None) for keys in _KEYS]
    match item:
        case [start, end, kind, *rest] if isinstance(kind := only_item(kind), str | int):
            if re.fullmatch(r"\d{1,12}(\.0)? \d{1,12}(\.0)?", f"{start} {end}"):
                own = rest[0] if rest and isinstance(rest[0], str) else None
                return Span(int(float(start)), int(float(end)), str(kind).strip(), own)
    return None


def tags_of_spans(
    table: Table,
    column: str,
    sentences: Sequence[Sentence],
    cells: Sequence[Any],
    renamed: Mapping[str, str],
) -> list[list[str]]:
    """A row with no list has no entity. The unit is the one under which most spans fit."""
    # Label Studio lists the relations between spans among them.
    items = [
        [x for x in cell or () if not (isinstance(x, dict) and x.get("from_id"))] for cell in cells
    ]
    found = [[*map(span_of, each)] for each in items]
    problem = f"{column!r} has a span without a start, an end and one label. Give it all three."
    if problems := {at: problem for at, each in enumerate(found) if None in each}:
        table.refuse(problems)
    spans = [(at, span) for at, each in enumerate(found) for span in each if span]

    def misfits(name: str) -> int:
        return sum(not _fits(sentences[at], x, *UNITS[name](sentences[at], x)) for at, x in spans)

    is_telling = len(spans) >= FEWEST_SPANS or all(span.text for _, span in spans)
    unit = min(UNITS, key=misfits) if is_telling and misfits(CHARACTERS) else CHARACTERS
    if unit != CHARACTERS:
        note(f"{table.name}: the spans in {column!r} count {unit}.")
    rows, widened = [[OUTSIDE] * len(each.spans) for each in sentences], 0
    for at, span in spans:
        try:
            place, kind = UNITS[unit](sentences[at], span), renamed.get(span.type, span.type)
            widened += _mark(rows[at], sentences[at], span, *place, kind)
        except ValueError as error:
            problems[at] = f"{column!r} has the span {span.start} to {span.end}, which {error}."
    if problems:
        table.refuse(problems)
    if 2 * widened > len(spans):
        raise InputError(
            f"{table.name}: most spans in {column!r} start or end inside a word. Count "
            "characters from 0, and let each span end after its last character."
        )
    if widened:
        warn(
            f"{table.name}: {widened} spans start or end inside a word, and now take in all of it."
        )
    return rows


def _fits(sentence: Sentence, span: Span, start: int, end: int) -> bool:
    """Say whether it is its own text or, if it has none, whole words."""
    text = sentence.text[start:end]
    if span.text is not None:  # some tools spell a line break there
        return re.sub(r"\s|\\n", "", span.text) == re.sub(r"\s|\\n", "", text)
    if not text.strip() or end > len(sentence.text):
        return False
    starts, ends = zip(*sentence.spans, strict=True)
    return end - len(text.lstrip()) in starts and start + len(text.rstrip()) in ends


def _mark(tags: list[str], sentence: Sentence, span: Span, start: int, end: int, kind: str) -> bool:
    """Tag the span's words, and say whether it parts one."""
    starts, ends = zip(*sentence.spans, strict=True)
    first, stop = bisect_right(ends, start), bisect_left(starts, end)
    if not (start < end <= len(sentence.text) and first < stop):
        raise ValueError("holds no word. Correct it")
    if span.text is not None and not _fits(sentence, span, start, end):
        raise ValueError(f"is {sentence.text[start:end]!r}, and not {span.text!r}. Correct it")
    if kind == OUTSIDE:
        return False
    if set(tags[first:stop]) != {OUTSIDE}:
        raise ValueError("overlaps another. Keep one of them")
    tags[first:stop] = [f"B-{kind}"] + [f"I-{kind}"] * (stop - first - 1)
    return starts[first] < start or ends[stop - 1] > end
