"""A large delimited file with one plain record on each line, read in blocks and kept on disk.

Any other file is left to the reader that goes cell by cell, and names what is wrong.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from uqtool.data.readers.arrow import on_disk
from uqtool.data.readers.grid import could_be_summary
from uqtool.data.readers.header import Line, find_header, read_header
from uqtool.data.table import Table

BLOCK_BYTES = 2**22


def read_bulk(path: Path, sample: list[Line], separator: str, **details: Any) -> Table | None:
    """`sample` holds the first lines, as the other reader sees them."""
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
