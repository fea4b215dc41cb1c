"""Predictions as batches of Arrow rows, and those as parquet, CSV or JSON Lines."""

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

from uqtool.data.inputs import Inputs, Items
from uqtool.data.labels import Labels
from uqtool.data.table import Table
from uqtool.models.base import Predictor

FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


def prediction_batches(
    model: Predictor,
    inputs: Inputs,
    name: str,
    positions: Any,
    table: Table | None = None,
    kept: list[str] | None = None,
    cached: bool = True,
) -> Iterator[pa.Table]:
    are_files = isinstance(inputs, Items) and isinstance(inputs.raw(0), Path)
    start = 0
    for columns in model.predictions(inputs, name, cached):
        rows = np.arange(start, start + len(next(iter(columns.values()))))
        start += len(rows)
        leading: dict[str, Any] = {"row": pa.array(positions[rows])}
        if are_files:
            assert isinstance(inputs, Items)
            leading["path"] = pa.array([_text(str(inputs.raw(int(row)))) for row in rows])
        elif table is not None and "path" in table.columns and table.lines is None:
            leading["path"] = table.take(rows).column("path")
        for column in kept or ():
            assert table is not None
            taken = column in leading or column in columns
            leading[f"input.{column}" if taken else column] = _copied(table.take(rows), column)
        yield pa.table(leading | {key: _to_arrow(values) for key, values in columns.items()})


def _copied(table: Table, column: str) -> Any:
    if column in table.class_names:
        return pa.array(Labels.read(table, column, {}).values, pa.string())
    return table.column(column)


def _text(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()


def _to_arrow(values: Any) -> pa.Array:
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
