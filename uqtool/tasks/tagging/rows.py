"""A tagger's rows: words or plain text, and their tags or spans."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import regex

from uqtool.data.guessing import first_named, stand_in_columns
from uqtool.data.inputs import Items
from uqtool.data.lists import holds_lists, holds_nested, names_in, read_cells
from uqtool.data.names import WORD_NAMES
from uqtool.data.table import Table, normalise_name
from uqtool.errors import InputError
from uqtool.messages import warn

# As the common corpora split: U.S., 3,000.5 and 's stay whole, and each Chinese character is one.
_WORD = regex.compile(
    r"\p{Han}|(?:\p{L}\.){2,}|\d+(?:[.,:]\d+)+|['’]s\b|[^\W\p{Han}]+|[^\s\p{Cf}]\p{M}*"
)
NO_WORDS = "holds no words. Fill the cell, or remove the row."

OUTSIDE = "O"
SKIPPED = "-100"  # as transformers marks a word that is not to be scored
_PREFIXED = re.compile(r"([BIESLU])[-_](.+)", re.IGNORECASE)
_SPAN_KEYS = {
    "start": ("start", "start offset", "start char", "begin"),
    "end": ("end", "end offset", "end char", "stop"),
    "type": ("label", "labels", "type", "entity group", "entity", "tag"),
}
Span = tuple[int, int, str]


class Sentence(NamedTuple):
    text: str
    spans: tuple[tuple[int, int], ...]  # each word's, in characters

    @property
    def words(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    def __str__(self) -> str:
        return self.text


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
    if normalise_name(column) in WORD_NAMES and not holds_lists(table, column):
        cells = [cell and str(cell).split() for cell in cells]
    found = list(map(sentence_of, cells))
    if problems := {at: f"{column!r} {NO_WORDS}" for at, each in enumerate(found) if each is None}:
        table.refuse(problems)
    return [each for each in found if each]


def sentences_in_memory(objects: Sequence[Any]) -> Items:
    found = [sentence_of(each.tolist() if hasattr(each, "tolist") else each) for each in objects]
    if None in found:
        raise InputError(f"Input {found.index(None)} holds no words. Pass texts or lists of words.")
    return Items("words", len(found), found.__getitem__, lambda position: f"input {position}")


def read_tags(table: Table, column: str, words: str, renamed: Mapping[str, str]) -> list[list[str]]:
    """Return each row's tags as the file has them, one for each word."""
    cells, sentences = read_cells(table, column), read_sentences(table, words)
    if not holds_nested(table, column):
        cells = [None if cell is None else str(cell).replace(",", " ").split() for cell in cells]
    rows, problems, widened = [], {}, 0
    for at, (cell, sentence) in enumerate(zip(cells, sentences, strict=True)):
        try:
            if not isinstance(cell, list):
                raise ValueError("is missing. Give the row its tags, or remove it")
            if all(isinstance(each, list | dict | tuple) for each in cell):
                tags, count = _of_spans(sentence, [_span(each) for each in cell], renamed)
                widened += count
            else:
                names = (_rename(each or "", renamed) for each in names_in(table, column, cell))
                tags = _aligned(sentence, list(names))
            rows.append(tags)
        except ValueError as error:
            problems[at] = f"{column!r} {error}."
    if problems:
        table.refuse(problems)
    _refuse_strays(table, column, rows)
    if widened:
        if 2 * widened > sum(map(len, cells)):
            raise InputError(
                f"{table.name}: most spans in {column!r} start or end inside a word. Count "
                "characters from 0, and let each span end after its last character."
            )
        warn(
            f"{table.name}: {widened} spans start or end inside a word, and now take in all of it."
        )
    return rows


def have_entities(tags: Iterable[str]) -> bool:
    return any(each.upper() == OUTSIDE or _PREFIXED.fullmatch(each) for each in tags)


def split_tag(tag: str) -> tuple[str, str]:
    """Return the prefix and the type. A bare type, as IO writes it, continues an entity."""
    if tag.upper() in (OUTSIDE, "0", SKIPPED):
        return SKIPPED if tag == SKIPPED else OUTSIDE, ""
    if tag.upper() in ("B", "I"):
        return tag.upper(), "entity"
    found = _PREFIXED.fullmatch(tag)
    return (found[1].upper(), found[2]) if found else ("I", tag)


def as_bio(tags: list[str]) -> list[str]:
    converted, open_type = [], None
    for tag in tags:
        prefix, kind = split_tag(tag)
        starts = prefix in ("B", "S", "U") or normalise_name(kind) != open_type
        converted.append(f"{'B' if starts else 'I'}-{kind}" if kind else prefix)
        if prefix != SKIPPED:
            open_type = normalise_name(kind) if prefix in ("B", "I") else None
    return converted


def _refuse_strays(table: Table, column: str, rows: list[list[str]]) -> None:
    """Among tags with prefixes, a bare word is a slip or a title, and no new type."""
    counts = Counter(tag for row in rows for tag in row if split_tag(tag)[1])
    bare = {tag for tag in counts if len(tag) > 1 and not _PREFIXED.fullmatch(tag)}
    if bare and 2 * sum(counts[tag] for tag in bare) < counts.total():
        found = {at: min(bare & {*row}) for at, row in enumerate(rows) if bare & {*row}}
        table.refuse(
            {at: f"{column!r} has {x!r}, with no B- or I-. Correct it." for at, x in found.items()}
        )


def _rename(tag: str, renamed: Mapping[str, str]) -> str:
    if tag in renamed or not (found := _PREFIXED.fullmatch(tag)):
        return renamed.get(tag, tag)
    kind = renamed.get(found[2], found[2])
    return OUTSIDE if kind == OUTSIDE else f"{found[1]}-{kind}"


def _aligned(sentence: Sentence, tags: list[str]) -> list[str]:
    if "" in tags:
        raise ValueError("has an empty tag. Fill it in")
    if len(tags) == len(sentence.spans):
        return tags
    # Plain text may have been tagged at its spaces alone.
    starts = [match.start() for match in re.finditer(r"\S+", sentence.text)]
    if len(starts) != len(tags) or not have_entities(tags):
        raise ValueError(
            f"has {len(tags)} tags for {len(sentence.spans)} words. Give one tag for each word, "
            "with the words as a list"
        )
    tags, spread, last = as_bio(tags), [], -1
    for start, _ in sentence.spans:
        place = bisect_right(starts, start) - 1
        spread.append(re.sub("^B-", "I-", tags[place]) if place == last else tags[place])
        last = place
    return spread


def _span(item: Any) -> Span:
    if isinstance(item, dict):
        fields = {normalise_name(key): value for key, value in item.items() if value is not None}
        item = [
            next((fields[k] for k in keys if k in fields), None) for keys in _SPAN_KEYS.values()
        ]
    try:
        start, end, kind = item
        (kind,) = kind if isinstance(kind, list) else [kind]
        if kind is not None:
            return int(start), int(end), str(kind).strip()
    except (ValueError, TypeError):
        pass
    raise ValueError("has a span without a start, an end and one label. Give it all three")


def _of_spans(
    sentence: Sentence, spans: list[Span], renamed: Mapping[str, str]
) -> tuple[list[str], int]:
    """Also count the spans that part a word."""
    starts, ends = zip(*sentence.spans, strict=True)
    tags, widened = [OUTSIDE] * len(starts), 0
    for start, end, kind in spans:
        first, stop = bisect_right(ends, start), bisect_left(starts, end)
        if not (0 <= start < end <= len(sentence.text) and first < stop):
            raise ValueError(f"has the span {start} to {end}, which holds no word. Correct it")
        if (kind := renamed.get(kind, kind)) == OUTSIDE:
            continue
        if set(tags[first:stop]) != {OUTSIDE}:
            raise ValueError(f"has spans that overlap at character {start}. Keep one of them")
        tags[first:stop] = [f"B-{kind}"] + [f"I-{kind}"] * (stop - first - 1)
        widened += starts[first] < start or ends[stop - 1] > end
    return tags, widened
