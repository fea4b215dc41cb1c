"""Writing batches of predictions as parquet, CSV or JSON Lines."""

import base64
import csv
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


def to_arrow(values: Any) -> pa.Array:
    if isinstance(values, np.ndarray) and values.ndim == 2:
        offsets = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, values.ravel())
    return pa.array(values, from_pandas=True)  # NaN becomes null


def _parquet(path: Path, batches: Iterator[pa.Table], labels: list[str]) -> None:
    first = next(batches)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for batch in batches:
            writer.write_table(batch)


def _json_lines(path: Path, batches: Iterator[pa.Table], labels: list[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for batch in batches:
            file.writelines(f"{_json(row)}\n" for row in batch.to_pylist())


def _csv(path: Path, batches: Iterator[pa.Table], labels: list[str]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for number, batch in enumerate(batches):
            spread = "probabilities" if "prediction_set" in batch.column_names else None
            if number == 0:
                names = [
                    [f"{n}.{label}" for label in labels] if n == spread else [n]
                    for n in batch.column_names
                ]
                writer.writerow(_cell(name) for each in names for name in each)
            for row in batch.to_pylist():
                cells = [value if name == spread else [_cell(value)] for name, value in row.items()]
                writer.writerow(cell for each in cells for cell in each)


def _cell(value: Any) -> Any:
    """An apostrophe keeps text that a spreadsheet would run as a formula text."""
    if isinstance(value, list | dict | bytes):
        return _json(value)
    if isinstance(value, str) and FORMULA.match(value) and not NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _json(value: Any) -> str:
    return json.dumps(_strict(value), default=str)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value


WRITERS: dict[str, Callable[[Path, Iterator[pa.Table], list[str]], None]] = {
    ".parquet": _parquet,
    ".csv": _csv,
    ".jsonl": _json_lines,
}
