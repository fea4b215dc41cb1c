"""Parquet files, arrays and `datasets` objects."""

import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.options.values import Modality
from uqtool.storage.cache_folder import scratch_file

SPILL_BYTES = 2**24  # unpacked at a time
MEDIA_FEATURES: dict[str, Modality] = {"Image": "image", "Audio": "audio"}


def on_disk(schema: pa.Schema, parts: Iterable[pa.RecordBatch | pa.Table]) -> pa.Table:
    """Return the parts as one table, mapped from an unnamed scratch file to spare memory."""
    with scratch_file() as scratch:
        with pa.ipc.new_stream(scratch, schema) as writer:
            for part in parts:
                writer.write(part)
        scratch.flush()
        return pa.ipc.open_stream(pa.py_buffer(np.memmap(scratch, mode="r"))).read_all()


def read_parquet(paths: list[Path]) -> Table:
    name = str(paths[0]) if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
    try:
        schema = pq.read_schema(paths[0])
        arrow = on_disk(schema, (batch for path in paths for batch in _batches(path, schema)))
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the system's fault, not the file's
            raise
        raise InputError(f"{name} is not whole parquet ({error}). Write it again.") from error
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = stored.get("info", {}).get("features", {})
    return _described(name, arrow, features, paths[0].parent)


def _batches(path: Path, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        if file.schema_arrow != schema:
            raise InputError(
                f"{path} has other columns or types than the first file of its split. "
                "Write the files alike, or pass one of them."
            )
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            rows = SPILL_BYTES * group.num_rows // max(group.total_byte_size, 1)
            yield from file.iter_batches(min(max(rows, 1), 2**16), [index], use_threads=False)


def from_dataset(name: str, dataset: Any) -> Table:
    if dataset._indices is not None:  # a shuffled or filtered view
        dataset = dataset.flatten_indices()
    return _described(name, dataset.data.table, dataset.features.to_dict(), Path())


def _described(name: str, arrow: pa.Table, features: Mapping[str, Any], folder: Path) -> Table:
    # The Hub keeps a sentence and its translation in one nested column.
    for column, feature in features.items():
        if isinstance(feature, dict) and feature.get("_type") == "Translation":
            parts = arrow.select([column]).flatten()
            arrow = arrow.drop_columns(column)
            for part in parts.column_names:
                arrow = arrow.append_column(part.removeprefix(f"{column}."), parts[part])
    kinds = {column: each for column, each in features.items() if isinstance(each, dict)}
    items = {column: _item_feature(each) for column, each in features.items()}
    for column in features:  # and the fields of an object, or of a list of them
        for field, each in (items[column] or kinds.get(column, {})).items():
            if isinstance(inner := _item_feature(each) or each, dict):
                items[f"{column}.{field}"] = inner
    return Table.of(
        name,
        arrow.drop_columns([c for c in arrow.column_names if c.startswith("__index_level_")]),
        class_names=_class_names(kinds),
        item_names=_class_names(items),
        media={
            column: MEDIA_FEATURES[each["_type"]]
            for column, each in kinds.items()
            if each.get("_type") in MEDIA_FEATURES
        },
        folder=folder,
    )


def _item_feature(feature: Any) -> dict[str, Any]:
    """Return what a list holds, if anything. By its version, `datasets` writes that in two ways."""
    match feature:
        case [dict(item)] | {"feature": dict(item)}:
            return item
    return {}


def _class_names(features: Mapping[str, dict[str, Any]]) -> dict[str, list[str]]:
    return {name: x["names"] for name, x in features.items() if x.get("_type") == "ClassLabel"}


def read_arrays(path: Path) -> Table:
    """Read a .npy, .npz or .safetensors file: each array is a column, a matrix one of vectors."""
    from safetensors import SafetensorError

    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            tensors = load_file(path).items()
            arrays = {k: (v.float() if v.is_floating_point() else v).numpy() for k, v in tensors}
        elif path.suffix.lower() == ".npz":
            arrays = dict(np.load(path, allow_pickle=False))
        else:
            arrays = {"features": np.load(path, mmap_mode="r", allow_pickle=False)}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, SafetensorError) as error:
        raise InputError(
            f"{path} does not hold plain arrays ({error}). Save numbers or strings, not objects."
        ) from error
    return from_arrays(str(path), arrays)


def from_arrays(name: str, arrays: Mapping[str, NDArray[Any]]) -> Table:
    shapes = {column: array.shape for column, array in arrays.items()}
    if (
        any(len(s) not in (1, 2) or 0 in s[1:] for s in shapes.values())
        or len({s[0] for s in shapes.values()}) > 1
    ):
        raise InputError(
            f"{name}: every array must be (rows,) or (rows, width), with the same rows. "
            f"Their shapes are {shapes}."
        )
    columns = {}
    for column, array in arrays.items():
        try:
            columns[column] = _column_of(array)
        except (pa.ArrowException, UnicodeError) as error:
            raise InputError(
                f"{name}: {column!r} must hold numbers alone or strings alone ({error}). "
                "Convert the array, or give a table."
            ) from error
    return Table.of(name, pa.table(columns))


def _column_of(array: NDArray[Any]) -> pa.Array:
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8")
    values = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
    flat = pa.array(values, from_pandas=array.dtype == object)
    if array.ndim == 1 or array.shape[1] == 1:
        return flat
    return pa.FixedSizeListArray.from_arrays(flat, array.shape[1])
