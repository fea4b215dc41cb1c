"""JSON Lines files, and JSON files that hold one list of records."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from uqtool.data.names import WORD_NAMES, normalise_name
from uqtool.data.nested import encodable, is_bracketed, to_array
from uqtool.data.readers.delimited import read_text
from uqtool.data.table import Table
from uqtool.errors import InputError

CELLS_PER_CHARACTER = 10  # beyond this, the table would be far larger than its file


def read_records(path: Path, encoding: str | None) -> Table:
    text = read_text(path, encoding)
    # Only a line feed ends a record: `splitlines` would also split at U+2028 in a string.
    numbered = [(n, line) for n, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if _is_one_value(text, [line for _, line in numbered[:2]]):
        whole, lines = _parse(path, text, 1), None
        records = whole if isinstance(whole, list) else [whole]
    else:
        records = [_parse(path, line.lstrip("\ufeff"), number) for number, line in numbered]
        lines = np.array([number for number, _ in numbered])
    if len(records) == 1 and _holds_a_table(records[0]):
        records, lines = _inner_records(path, records[0]), None
    records = [_as_object(record) for record in records]
    for index, record in enumerate(records):
        if not isinstance(record, dict):
            place = f"record {index + 1}" if lines is None else f"line {lines[index]}"
            raise InputError(f'{path}, {place}: expected an object, such as {{"text": "hello"}}.')
    keys = dict.fromkeys(key for record in records for key in record)
    if len(keys) * len(records) > CELLS_PER_CHARACTER * len(text):
        raise InputError(
            f"{path}: its {len(records)} records have {len(keys)} different keys between them. "
            "Give every record the same keys."
        )
    columns = _columns(records, list(keys))
    names = [encodable(name.strip()) for name in columns]
    arrow = pa.table([to_array(cells) for cells in columns.values()], names)
    return Table.of(str(path), arrow, lines=lines, folder=path.parent)


def _is_one_value(text: str, first_lines: list[str]) -> bool:
    """A list, or an object over several lines, as against one value on each line."""
    if len(first_lines) == 2 and all(is_bracketed(line.strip()) for line in first_lines):
        return False
    return text.lstrip().startswith("[") or first_lines[:1] == ["{"]


def _inner_records(path: Path, wrapper: dict[str, Any]) -> list[Any]:
    lists = [x for x in wrapper.values() if isinstance(x, list) and x]
    found = [each for each in lists if isinstance(_as_object(each[0]), dict)]
    if len(found) != 1 or any(x is not found[0] and len(x) == len(found[0]) > 1 for x in lists):
        raise InputError(
            f"{path} holds one object of columns or of lists. Write one object for each row; "
            'in pandas, to_json(path, orient="records", lines=True).'
        )
    return found[0]


def _as_object(record: Any) -> Any:
    """spaCy's examples are pairs of a text and an object."""
    match record:
        case [str(text), dict(fields)]:
            return {"text": text} | fields
    return record


def _holds_a_table(record: Any) -> bool:
    def is_column(value: Any) -> bool:
        if isinstance(value, dict):
            return not value.keys() & {"bytes", "path"}
        return isinstance(value, list) and any(isinstance(_as_object(x), dict | str) for x in value)

    is_row = not isinstance(record, dict) or record.keys() & {*WORD_NAMES, "messages"}
    values = () if is_row else record.values()
    return all(isinstance(each, dict | list) for each in values) and any(map(is_column, values))


def _columns(records: list[dict[str, Any]], keys: list[str]) -> dict[str, list[Any]]:
    """Keys that differ in case or spaces are one column, unless a record has both."""
    spellings: dict[str, str] = {}
    first = {key: spellings.setdefault(normalise_name(key), key) for key in keys}
    columns: dict[str, list[Any]] = {}
    for index, record in enumerate(records):
        for key, value in record.items():
            name = key if first[key] in record else first[key]
            if name not in columns:
                columns[name] = [None] * len(records)
            columns[name][index] = None if isinstance(value, str) and not value.strip() else value
    return columns


def _parse(path: Path, text: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        found = text[max(error.pos - 20, 0) : error.pos + 20]
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}: this is not JSON near {found!r} "
            f"({error.msg}). Write one whole object on each line."
        ) from error
    except RecursionError as error:
        raise InputError(f"{path}, line {first_line}: the JSON nests too deeply.") from error
    except ValueError as error:
        raise InputError(f"{path}, from line {first_line}: {error}. Correct it.") from error


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r} twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
