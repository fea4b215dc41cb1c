"""CSV, TSV and plain text files. Every cell stays text until its column is given a role."""

import csv
import io
import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from uqtool.data.names import is_usual_name
from uqtool.data.numbers import is_number
from uqtool.data.readers import conll
from uqtool.data.readers.arrow import on_disk
from uqtool.data.readers.grid import (
    Line,
    could_be_summary,
    find_header,
    read_header,
    table_from_grid,
)
from uqtool.data.table import SAMPLE_ROWS, Table
from uqtool.errors import InputError
from uqtool.messages import note
from uqtool.storage.places import CONLL

SEPARATORS = "\t;|,"  # on a tie the comma loses, since it also occurs in numbers and sentences
SAMPLE_CHARACTERS = 2**22
DECLARED = r'(?i)"?sep=([^"\w\n])"?.*'  # the separator, as Excel reads it
LARGEST_CELL = 2**27  # characters

BLOCK_BYTES = 2**22


def read_text(
    path: Path, encoding: str | None, characters: int = -1, newline: str | None = None
) -> str:
    try:
        with path.open(encoding=encoding or "utf-8", newline=newline) as file:
            return file.read(characters).removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text ({error}). Save it as UTF-8, or name its "
            "encoding, for example --encoding cp1252 or --encoding utf-16."
        ) from error
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is unknown. Try cp1252 or utf-16.") from error


def read_delimited(path: Path, encoding: str | None) -> Table:
    csv.field_size_limit(LARGEST_CELL)
    start, suffix = read_text(path, encoding, SAMPLE_CHARACTERS), path.suffix.lower()
    is_conll, declared = suffix in CONLL or conll.is_conll(start), re.match(DECLARED, start)
    start = start[declared.end() if declared else 0 :].removesuffix("\x1a")
    samples = {each: _sample(start, each) for each in (declared[1] if declared else SEPARATORS)}
    separator, sample = max(samples.items(), key=lambda each: _fit(each[1]))
    verbatim = cache(partial(_verbatim_cells, path, encoding, separator))
    layout: dict[str, Any] = {"folder": path.parent, "separator": separator, "verbatim": verbatim}
    is_plain = suffix in (".csv", ".tsv") and not (encoding or declared or is_conll)
    is_large = path.stat().st_size > SAMPLE_CHARACTERS
    if is_plain and is_large and (table := read_bulk(path, sample, **layout)):
        return table
    text = read_text(path, encoding).removesuffix("\x1a")
    if "\0" in text:
        raise InputError(
            f"{path} holds NUL bytes, so it is not UTF-8 text. If it is UTF-16, pass "
            "--encoding utf-16-le; otherwise save it again as CSV."
        )
    if is_conll:
        return conll.read_conll(path, text)
    text = text[declared.end() :] if declared else text
    if suffix == ".txt" and not _is_table(sample, separator):
        return _one_text_a_line(path, text)
    lines = _tab_lines(path, text) if separator == "\t" else _quoted_lines(path, text, separator)
    return table_from_grid(str(path), lines, ragged=False, **layout)


def _verbatim_cells(path: Path, encoding: str | None, separator: str) -> dict[int, list[str]]:
    """Return each record's cells by its first line, with their own line ends and spaces."""
    text = io.StringIO(read_text(path, encoding, newline=""), newline="")
    reader, records, line = csv.reader(text, delimiter=separator), {}, 1
    for cells in reader:
        records[line], line = cells, reader.line_num + 1
    return records


def _sample(text: str, separator: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    lines = (Line(reader.line_num, cells) for cells in reader)
    return list(islice((line for line in lines if line.filled), SAMPLE_ROWS))


def _fit(lines: list[Line]) -> tuple[bool, bool, float]:
    """Rank a separator: it sets a usual name apart, it divides a header, the rows agree with it."""
    if not lines:
        return False, False, 0
    start = find_header(lines)
    header = lines[start].cells
    agreeing = sum(len(line.cells) == len(header) for line in lines[start:])
    is_named = any(map(is_usual_name, header))
    return is_named and len(header) > 1, is_named or len(header) > 1, agreeing / len(lines)


def _is_table(lines: list[Line], separator: str) -> bool:
    if not lines:
        return False
    header, last = lines[find_header(lines)].cells, lines[-1].cells
    is_divided = len(header) > 1 and (separator == "\t" or any(map(is_number, last)))
    return any(map(is_usual_name, header)) or (is_divided and len(last) == len(header))


def _one_text_a_line(path: Path, text: str) -> Table:
    note(f"{path} has no header, so each line is one text.")
    lines = {number: line for number, line in enumerate(text.split("\n"), start=1) if line.strip()}
    arrow = pa.table({"text": list(lines.values())})
    numbers = np.array(list(lines))
    return Table.of(str(path), arrow, lines=numbers, records=numbers - 1, folder=path.parent)


def _quoted_lines(path: Path, text: str, separator: str) -> list[Line]:
    try:
        return list(_lines(path, text, separator, quoted=True))
    except InputError:
        # Spaces after a closing quote are harmless, but strict reading refuses them.
        text = re.sub(rf'" +(?=\n|\Z|{re.escape(separator)})', '"', text)
        return list(_lines(path, text, separator, quoted=True))


def _tab_lines(path: Path, text: str) -> list[Line]:
    """Many tab-separated corpora quote nothing, and a stray quote then runs over whole rows."""
    try:
        lines = _quoted_lines(path, text, "\t")
    except InputError:
        return list(_lines(path, text, "\t", quoted=False))
    if not any("\n" in cell and "\t" in cell for line in lines for cell in line.cells):
        return lines
    bare = list(_lines(path, text, "\t", quoted=False))
    return bare if _widths(bare) <= _widths(lines) else lines


def _widths(lines: list[Line]) -> set[int]:
    return {len(line.cells) for line in lines}


def _lines(path: Path, text: str, separator: str, *, quoted: bool) -> Iterator[Line]:
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    start = 1
    try:
        for cells in reader:
            yield Line(start, cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}: a quote is not closed properly ({error}). "
            'Inside a quoted cell, write a quote twice: "say ""hello""".'
        ) from error


def read_bulk(path: Path, sample: list[Line], separator: str, **details: Any) -> Table | None:
    """`sample` holds the first lines, as the other reader sees them.

    A large file with one plain record on each line is read in blocks, and kept on disk. Any other
    is left to the reader that goes cell by cell, and names what is wrong.
    """
    if [line.number for line in sample[:2]] != [1, 2] or find_header(sample):
        return None
    names = read_header(str(path), sample[0], sample[1:])
    if len(names) != len(sample[0].cells) or len(names) < 2:
        return None
    schema = pa.schema({name or f"Unnamed: {at}": pa.string() for at, name in enumerate(names)})
    try:
        with path.open("rb") as file:
            if b"\r" in file.readline().rstrip():
                return None
            blocks = (_parsed(each, schema, separator, names[-1]) for each in _blocks(file))
            arrow = on_disk(schema, blocks)
    except pa.ArrowInvalid:
        return None
    last = Line(len(arrow) + 1, [column[-1].as_py() or "" for column in arrow.columns])
    has_blank_column = any(
        not a and b.null_count == len(b) for a, b in zip(names, arrow.columns, strict=True)
    )
    if has_blank_column or could_be_summary(last, sample[1:]):
        return None
    return Table.of(
        str(path), arrow, lines=np.arange(2, len(arrow) + 2), separator=separator, **details
    )


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    while block := file.read(BLOCK_BYTES) + file.readline():
        yield block.removesuffix(b"\n") + b"\n"


def _parsed(block: bytes, schema: pa.Schema, separator: str, last_name: str) -> pa.Table:
    if b'"' in block:  # Arrow forgives quotes that the other reader refuses
        mark = re.escape(separator)
        cell = rf'(?:"(?:[^"\r\n]|"")*"|(?:[^ "\r\n{mark}][^"\r\n{mark}]*)?)'
        whole = pa.array([block], pa.large_binary())
        if not pc.match_substring_regex(whole, rf"^(?:{cell}(?:{mark}{cell})*\r?\n)*$")[0].as_py():
            raise pa.ArrowInvalid("irregular quotes")
    table = pyarrow.csv.read_csv(
        pa.py_buffer(block),
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=len(block), column_names=schema.names
        ),
        pyarrow.csv.ParseOptions(delimiter=separator),
        pyarrow.csv.ConvertOptions(column_types=schema, strings_can_be_null=True, null_values=[""]),
    )
    columns = [_trimmed(each, is_quoted=b'"' in block) for each in table.columns]
    filled = sum(each.is_valid().to_numpy() for each in columns)
    repeats_header = pc.any(pc.match_substring(columns[-1], last_name, ignore_case=True)).as_py()
    if repeats_header:
        repeats_header = last_name.lower() in (
            each.strip().lower() for each in columns[-1].drop_null().unique().to_pylist()
        )
    if len(table) != block.count(b"\n") or b"\0" in block or not np.all(filled) or repeats_header:
        raise pa.ArrowInvalid("not one plain record on each line")
    return pa.table(columns, schema=schema)


def _trimmed(cells: pa.ChunkedArray, *, is_quoted: bool) -> pa.ChunkedArray:
    """Drop the spaces that open a cell. In a block with quotes, only quoted cells can have any."""
    if pc.any(is_blank := pc.utf8_is_space(cells)).as_py():
        cells = pc.if_else(is_blank, None, cells)
    if is_quoted or not pc.any(pc.starts_with(cells, " ")).as_py():
        return cells
    return pc.utf8_ltrim(cells, " ")
