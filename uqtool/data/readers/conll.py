"""CoNLL files: a word and its tags on each line, and an empty line after each sentence."""

import re
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from uqtool.data.table import Table
from uqtool.errors import InputError

SAMPLE_CHARACTERS = 2**16
_TAG = re.compile(r"O|[BIESLU][-_]\S+", re.IGNORECASE)
_NEW_DOCUMENT = ("-DOCSTART-", "# newdoc")
Line = tuple[int, list[str]]


def is_conll(text: str) -> bool:
    """For a file whose name does not say so."""
    sample = text[:SAMPLE_CHARACTERS].strip()
    lines = [fields for line in sample.split("\n") if (fields := line.split())]
    tags = [each[-1] for each in lines if 1 < len(each) <= 5 and _TAG.fullmatch(each[-1])]
    return len(tags) > 0.8 * len(lines) and "O" in tags and bool(re.search(r"\n\s*\n", sample))


def read_conll(path: Path, text: str, **details: Any) -> Table:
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
    columns: dict[str, Any] = {"tokens": [[f[word] for _, f in each] for each in sentences]}
    if width > word + 1:
        tag = _tag_field(lines, is_universal=is_numbered and width == 10)
        columns["tags"] = [[fields[tag] for _, fields in each] for each in sentences]
    if documents[0] != documents[-1]:
        columns["doc_id"] = documents
    numbers = np.array([each[0][0] for each in sentences])
    return Table.of(str(path), pa.table(columns), lines=numbers, **details)


def _sentences(text: str) -> tuple[list[list[Line]], list[int]]:
    sentences, documents, document = [], [], 0
    numbered = enumerate(map(str.strip, text.split("\n")), start=1)
    for is_filled, block in groupby(numbered, key=lambda line: bool(line[1])):
        sentence: list[Line] = []
        for number, line in block if is_filled else ():
            fields = [x.strip() for x in line.split("\t")] if "\t" in line else re.split(" +", line)
            is_comment = line.startswith("# ") and not sentence and not _TAG.fullmatch(fields[-1])
            is_header = number == 1 and fields[0].lower() in ("word", "words", "token", "tokens")
            is_range = len(fields) == 10 and re.fullmatch(r"\d+[-.]\d+", fields[0])
            if line.startswith(_NEW_DOCUMENT):
                document += 1
            elif not (is_comment or is_range or (is_header and not _TAG.fullmatch(fields[-1]))):
                sentence.append((number, fields))
        if sentence:
            sentences.append(sentence)
            documents.append(document)
    return sentences, documents


def _tag_field(lines: list[list[str]], *, is_universal: bool) -> int:
    """Universal Dependencies has parts of speech in its fourth field. Else entities come last."""
    if is_universal:
        return 3
    fields = range(len(lines[0]) - 1, 0, -1)
    return next((at for at in fields if all(_TAG.fullmatch(each[at]) for each in lines)), -1)
