"""Sentences with a line for each word: CoNLL files, and tables with a sentence's id."""

import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from uqtool.data.lists import first_cells
from uqtool.data.names import (
    LABEL_NAMES,
    WORD_NAMES,
    is_entity_tag,
    names_a_group,
    normalise_name,
    words_of,
)
from uqtool.data.nested import to_array
from uqtool.data.table import Table, is_text
from uqtool.errors import InputError
from uqtool.messages import note

SAMPLE_CHARACTERS = 2**16
SENTENCE_ID = re.compile(r"sent(ence)?( ?(id|idx|#|no\.?|num|number))?")
CHUNK = re.compile(r"O|[BI]-(NP|VP|PP|ADJP|ADVP|SBAR|PRT|CONJP|INTJ|LST|UCP)")
_NEW_DOCUMENT = ("-DOCSTART-", "# newdoc")
Line = tuple[int, list[str]]


def is_conll(text: str) -> bool:
    """For a file whose name does not say so."""
    sample = text[:SAMPLE_CHARACTERS].strip()
    lines = [fields for line in sample.split("\n") if (fields := line.split())]
    tags = [each[-1] for each in lines if 1 < len(each) <= 5 and is_entity_tag(each[-1])]
    return len(tags) > 0.8 * len(lines) and "O" in tags and bool(re.search(r"\n\s*\n", sample))


def read_conll(path: Path, text: str) -> Table:
    sentences, documents = _sentences(text)
    if not sentences:
        raise InputError(f"{path} has no words. Check that it is the right file.")
    lines = [fields for sentence in sentences for _, fields in sentence]
    is_numbered = len(lines[0]) > 2 and all(each[0][1][0] == "1" for each in sentences)
    word, width = int(is_numbered), max(set(widths := list(map(len, lines))), key=widths.count)
    for number, fields in (line for sentence in sentences for line in sentence):
        if len(fields) != width:
            raise InputError(
                f"{path}, line {number}: there are {len(fields)} fields, and most lines have "
                f"{width}. Give each word its tag, and part the fields by tabs if it has spaces."
            )
    # Fields are named by their number, from 1, and one is `tags` too if nothing else could be.
    named = {str(at + 1): at for at in range(word + 1, width)} if width > word + 2 else {}
    if len(likely := _tag_fields(lines, word + 1, is_universal=is_numbered and width == 10)) == 1:
        named["tags"] = likely[0]
    columns: dict[str, Any] = {
        name: [[fields[at] for _, fields in each] for each in sentences]
        for name, at in {"tokens": word, **named}.items()
    }
    if documents[0] != documents[-1]:
        columns["doc_id"] = documents
    numbers = np.array([each[0][0] for each in sentences])
    return Table.of(str(path), pa.table(columns), lines=numbers)


def _sentences(text: str) -> tuple[list[list[Line]], list[int]]:
    numbered = [*enumerate(map(str.strip, text.split("\n")), start=1)]
    filled = [(number, line.split()) for number, line in numbered if line]
    if all(is_entity_tag(x.rpartition("|")[2]) and "|" in x for _, words in filled for x in words):
        # spaCy's .iob has a sentence on each line, as word|TAG or word|POS|TAG.
        count = min((x.count("|") for _, words in filled for x in words), default=1)
        sentences = [[(n, x.rsplit("|", count)) for x in words] for n, words in filled]
        return sentences, [0] * len(sentences)
    sentences, documents, document = [], [], 0
    for is_filled, block in groupby(numbered, key=lambda line: bool(line[1])):
        sentence: list[Line] = []
        lines = [*block] if is_filled else []
        for number, line in lines:
            fields, last = _fields(line), _fields(lines[-1][1])
            # A sentence may also start with a hashtag, whose line is like its others.
            is_unlike = len(fields) != len(last) or (last[0].isdigit() and len(last) > 2)
            is_unlike = is_unlike or ("\t" in line) != ("\t" in lines[-1][1])
            is_comment = line.startswith("#" if is_unlike else "# ") and not sentence
            is_header = number == 1 and fields[0].lower() in ("word", "words", "token", "tokens")
            is_prose = (is_comment or is_header) and not is_entity_tag(fields[-1])
            is_range = len(fields) == 10 and re.fullmatch(r"\d+[-.]\d+", fields[0])
            if line.startswith(_NEW_DOCUMENT):
                document += 1
            elif not (is_prose or is_range):
                sentence.append((number, fields))
        if sentence:
            sentences.append(sentence)
            documents.append(document)
    return sentences, documents


def _fields(line: str) -> list[str]:
    return [each.strip() for each in line.split("\t")] if "\t" in line else re.split(" +", line)


def _tag_fields(lines: list[list[str]], first: int, *, is_universal: bool) -> Sequence[int]:
    """Return the fields of entities, or else all. Universal Dependencies has tags in the 4th."""
    if is_universal:
        return [3]
    values = {at: {each[at] for each in lines} for at in range(first, len(lines[0]))}
    entities = [at for at, x in values.items() if x != {"O"} and all(map(is_entity_tag, x))]
    named = [at for at in entities if not all(map(CHUNK.fullmatch, values[at]))]
    return named or [at for at, x in values.items() if x == {"O"}] or entities or [*values]


def by_sentence(table: Table) -> Table:
    """Return a table of single words with a row for each sentence, and any other as it is."""
    words = [c for c in table.columns if normalise_name(c) in WORD_NAMES and is_text(table.type(c))]
    ids = [c for c in table.columns if SENTENCE_ID.fullmatch(words_of(c))]
    if not (words and ids) or any(" " in x.strip() for x in first_cells(table, words[0])):
        return table
    firsts = {
        c: {*map(str, first_cells(table, c))} for c in table.columns if c not in (*words, *ids)
    }
    has_tags = any(len(x) > 1 and all(map(is_entity_tag, x)) for x in firsts.values())
    if not has_tags and any(normalise_name(column) in LABEL_NAMES for column in firsts):
        return table  # each word may be a row of its own, with a class
    # Some files give the id only beside a sentence's first word.
    keys = table.column(ids[0]).to_pandas().ffill().to_numpy()
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    if 2 * len(starts) > len(table):
        return table
    if len(set(keys[starts])) < len(starts) and not any(map(names_a_group, firsts)):
        raise InputError(
            f"{table.name}: the words of one {ids[0]!r} lie apart. Sort the rows by it."
        )
    columns, ends = {}, [*starts[1:], len(table)]
    for column in table.columns:
        cells = table.column(column).to_pylist()
        parts = [cells[start:end] for start, end in zip(starts, ends, strict=True)]
        is_shared = column in ids or (names_a_group(column) and all(len({*x}) == 1 for x in parts))
        columns[column] = to_array([each[0] for each in parts] if is_shared else parts)
    note(f"{table.name} has a word on each row, so the rows of one {ids[0]!r} make a sentence.")
    lines = None if table.lines is None else table.lines[table.rows[starts]]
    return Table.of(table.name, pa.table(columns), lines=lines, file=table.file)
