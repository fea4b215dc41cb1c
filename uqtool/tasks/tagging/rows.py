"""A tagger's rows: words or plain text, and their tags or spans."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from uqtool.data.guessing import first_named, stand_in_columns
from uqtool.data.inputs import Items
from uqtool.data.labels import names_in
from uqtool.data.lists import holds_lists, holds_nested, read_cells
from uqtool.data.names import MARKED_TAG, WORD_NAMES, is_entity_tag, normalise_name
from uqtool.data.nested import opened
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.tasks.tagging.sentences import OUTSIDE, Sentence, sentence_of
from uqtool.tasks.tagging.spans import tags_of_spans

NO_WORDS = "holds no words. Fill the cell, or remove the row."

SKIPPED = "-100"  # as transformers marks a word that is not to be scored
_SAME_MARKS = {"M": "I", "L": "E", "U": "S", "W": "S"}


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


def read_sentences(table: Table, column: str) -> list[Sentence]:
    if normalise_name(column) in WORD_NAMES:
        cells = read_cells(table, column)
        cells = cells if holds_lists(table, column) else [x and str(x).split() for x in cells]
    else:  # a text may be in brackets, but a list of words has quotes too
        cells = table.column(column).to_pylist()
        for at, cell in enumerate(cells):
            if isinstance(cell, str):
                is_list = re.match(r"\s*\[\s*['\"]", cell)
                cells[at] = opened(cell) if is_list else table.as_written(cell, at)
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
    items = [each for cell in cells if isinstance(cell, list) for each in cell]
    if items and all(isinstance(each, list | dict | tuple) for each in items):
        return tags_of_spans(table, column, sentences, cells, renamed)
    rows, problems = [], {}
    for at, (cell, sentence) in enumerate(zip(cells, sentences, strict=True)):
        try:
            if not isinstance(cell, list):
                raise ValueError("is missing. Give the row its tags, or remove it")
            names = [_rename(each or "", renamed) for each in names_in(table, column, cell)]
            rows.append(_aligned(sentence, names) if names else [OUTSIDE] * len(sentence.spans))
        except ValueError as error:
            problems[at] = f"{column!r} {error}."
    if problems:
        table.refuse(problems)
    _refuse_strays(table, column, rows)
    return rows


def have_entities(tags: Iterable[str]) -> bool:
    found = set(tags) - {SKIPPED}
    return OUTSIDE in map(str.upper, found) or (bool(found) and all(map(is_entity_tag, found)))


def split_tag(tag: str) -> tuple[str, str]:
    """Return the mark, as BIOES has it, and the type. A bare type continues an entity."""
    if tag.upper() in (OUTSIDE, "0", SKIPPED):
        return SKIPPED if tag == SKIPPED else OUTSIDE, ""
    found = MARKED_TAG.fullmatch(f"{tag}-entity" if len(tag) == 1 else tag)
    mark, kind = (found["mark"].upper(), found["type"]) if found else ("I", tag)
    return _SAME_MARKS.get(mark, mark), kind


def as_bio(tags: list[str]) -> list[str]:
    converted, open_type = [], None
    for tag in tags:
        prefix, kind = split_tag(tag)
        starts = prefix in ("B", "S") or normalise_name(kind) != open_type
        converted.append(f"{'B' if starts else 'I'}-{kind}" if kind else prefix)
        if prefix != SKIPPED:
            open_type = normalise_name(kind) if prefix in ("B", "I") else None
    return converted


def _refuse_strays(table: Table, column: str, rows: list[list[str]]) -> None:
    """Among tags with prefixes, a bare word is a slip or a title, and no new type."""
    counts = Counter(tag for row in rows for tag in row if split_tag(tag)[1])
    bare = {tag for tag in counts if len(tag) > 1 and not is_entity_tag(tag)}
    types = {split_tag(tag)[1] for tag in counts.keys() - bare}
    if 2 * sum(counts[tag] for tag in bare) >= counts.total():  # the scheme is IO
        bare = {tag for tag in bare if tag[1] in "-_" and tag[2:] in types}
    if found := {at: min(bare & {*row}) for at, row in enumerate(rows) if bare & {*row}}:
        fix = "with no B- or I-. Correct it, or rename it with --label-map."
        table.refuse({at: f"{column!r} has {tag!r}, {fix}" for at, tag in found.items()})


def _rename(tag: str, renamed: Mapping[str, str]) -> str:
    if tag in renamed or not (found := MARKED_TAG.fullmatch(tag)):
        return renamed.get(tag, tag)
    kind = renamed.get(found["type"], found["type"])
    return OUTSIDE if kind == OUTSIDE else f"{found['mark']}-{kind}"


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
