"""Predictions as batches of Arrow rows, and those as parquet, CSV or JSON Lines."""

import base64
import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from uqtool.data.inputs import Inputs, Items
from uqtool.data.labels import Labels
from uqtool.data.table import Table, is_list
from uqtool.predictor.predictor import Predictor
from uqtool.storage.writing import replacing_file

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
    errors: Mapping[int, str] | None = None,
    copies_paths: bool = True,
) -> Iterator[pa.Table]:
    """`errors` are by position in `table`, of the rows that `inputs` leaves out."""
    kept = [*dict.fromkeys([*((table.source or table).copied if table else ()), *(kept or ())])]
    if table is not None and table.source is not None:
        whole = replace(table, source=None)
        found = prediction_batches(model, inputs, name, positions, whole, None, cached, errors)
        yield spread(pa.concat_tables(found), table, kept)
        return
    are_files = isinstance(inputs, Items) and isinstance(inputs.raw(0), Path)
    is_read = ~np.isin(np.arange(len(positions)), list(errors or ()))
    places, ends = is_read.cumsum() - 1, np.append(np.flatnonzero(is_read), len(positions))
    start, done, tables = 0, 0, [] if table is None else [table.take(ends[:-1])]
    for columns in model.predictions(inputs, name, cached, tables):
        found = as_table(columns)
        rows = np.arange(start, start := ends[done + len(found)])
        if errors is not None:
            found = found.take(pa.array(places[rows] - done, mask=~is_read[rows]))
            found = _marked(found, [errors.get(row) for row in rows.tolist()])
        done += int(is_read[rows].sum())

        leading: dict[str, Any] = {"row": pa.array(positions[rows])}
        if table is not None and table.is_listing and copies_paths:
            leading["path"] = table.take(rows).column("path")
        elif are_files:
            assert isinstance(inputs, Items)
            paths = (inputs.raw(int(places[row])) if is_read[row] else None for row in rows)
            leading["path"] = pa.array([path and _text(str(path)) for path in paths], pa.string())
        elif copies_paths and table is not None and "path" in table.columns and table.lines is None:
            leading["path"] = table.take(rows).column("path")
        for column in kept:
            assert table is not None
            taken = column in leading or column in found.column_names
            leading[f"input.{column}" if taken else column] = copied(table.take(rows), column)
        yield pa.table(leading | dict(zip(found.column_names, found.columns, strict=True)))


def spread(found: pa.Table, table: Table, kept: list[str]) -> pa.Table:
    """Give each line of the file its own item of each list, and the rest of its gathered row."""
    assert table.source is not None
    members = [table.source_rows[row] for row in table.rows]
    lines = np.concatenate(members)
    order, owners = lines.argsort(), np.repeat(np.arange(len(members)), list(map(len, members)))
    source = table.source.take(lines[order])
    columns: dict[str, Any] = {"row": table.source.record_numbers()[lines[order]]}
    for column in kept:
        taken = column in found.column_names
        columns[f"input.{column}" if taken else column] = copied(source, column)
    for name, cells in zip(found.column_names[1:], found.columns[1:], strict=True):
        if is_list(cells.type):  # a row that could not be read has no items
            is_read = cells.is_valid().to_numpy()[owners]
            places = pa.array((is_read.cumsum() - 1)[order], mask=~is_read[order])
            columns[name] = pc.list_flatten(cells).take(places)
        else:
            columns[name] = cells.take(owners[order])
    return pa.table(columns)


def _marked(found: pa.Table, errors: list[str | None]) -> pa.Table:
    """A row with no prediction must not pass either safety flag."""
    for index, name in enumerate(found.column_names):
        if name in ("is_ood", "abstain"):
            found = found.set_column(index, name, found[name].fill_null(True))
    return found.append_column("error", pa.array([e and _text(e) for e in errors], pa.string()))


def copied(table: Table, column: str) -> Any:
    if column in table.class_names:
        return pa.array(Labels.read(table, column, {}).values, pa.string())
    return table.column(column)


def _text(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()


def as_table(columns: Mapping[str, Any]) -> pa.Table:
    return pa.table({key: _to_arrow(values) for key, values in columns.items()})


def _to_arrow(values: Any) -> pa.Array:
    if isinstance(values, np.ndarray) and values.ndim == 2:
        offsets = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, values.ravel())
    return pa.array(values, from_pandas=True)  # NaN becomes null


def write_table(path: Path, batches: Iterable[pa.Table], labels: Sequence[str] = ()) -> None:
    """Write in the format of the path's suffix. In CSV, each label's probability has a column."""
    with replacing_file(path) as draft:
        if path.suffix.lower() == ".parquet":
            _parquet(draft, iter(batches))
        elif path.suffix.lower() == ".csv":
            _csv(draft, batches, labels)
        else:
            with draft.open("w", encoding="utf-8") as file:
                file.writelines(f"{json_text(row)}\n" for x in batches for row in x.to_pylist())


def _parquet(path: Path, batches: Iterator[pa.Table]) -> None:
    first = next(batches)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for batch in batches:
            writer.write_table(batch)


def _csv(path: Path, batches: Iterable[pa.Table], labels: Sequence[str]) -> None:
    widened = "probabilities" if labels else None
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for number, batch in enumerate(batches):
            if number == 0:
                names = [
                    [f"{n}.{label}" for label in labels] if n == widened else [n]
                    for n in batch.column_names
                ]
                writer.writerow(_cell(name) for each in names for name in each)
            for row in batch.to_pylist():
                cells = [
                    (value or [None] * len(labels)) if name == widened else [_cell(value)]
                    for name, value in row.items()
                ]
                writer.writerow(cell for each in cells for cell in each)


def _cell(value: Any) -> Any:
    """An apostrophe keeps text that a spreadsheet would run as a formula text."""
    if isinstance(value, list | dict | bytes):
        return json_text(value)
    if isinstance(value, str) and FORMULA.match(value) and not NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def json_text(value: Any) -> str:
    return json.dumps(_strict(value), default=str)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value
