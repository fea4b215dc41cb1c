"""Data that a Python caller passes as objects."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from uqtool.data.media import decode_image
from uqtool.data.nested import to_array
from uqtool.data.readers.arrow import from_arrays, from_dataset
from uqtool.data.table import Table
from uqtool.errors import InputError


def table_in_memory(name: str, data: Any) -> Table:
    """Read a data frame, a `datasets.Dataset`, a matrix, a pair (features, labels) or columns."""
    if isinstance(data, Table):
        return data
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        data = pd.DataFrame(data)
    if isinstance(data, pd.DataFrame):
        return _from_columns(name, list(data.items()))
    if hasattr(data, "features") and hasattr(data, "data"):
        return from_dataset(name, data)
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
        return Table.of(name, pa.table(data))
    if isinstance(data, Mapping):
        return _from_columns(name, list(data.items()))
    if isinstance(data, tuple) and len(data) == 2:
        features, labels = data
        inputs = (
            features.items() if isinstance(features, pd.DataFrame) else [("features", features)]
        )
        return _from_columns(name, [*inputs, *_label_columns(labels)])
    if hasattr(data, "__array__") or isinstance(data, list):
        return _from_columns(name, [("features", data)])
    raise InputError(
        f"{name} is a {type(data).__name__}. Pass a path, a DataFrame, a datasets.Dataset, a pair "
        "(features, labels), or a DataLoader together with a torch.nn.Module."
    )


def _label_columns(labels: Any) -> list[tuple[str, Any]]:
    if len(getattr(labels, "shape", ())) != 2:
        return [("label", labels)]
    matrix = _array(labels)
    names = ["label"] if matrix.shape[1] == 1 else [f"label_{i}" for i in range(matrix.shape[1])]
    return list(zip(names, matrix.T, strict=True))


def _from_columns(name: str, columns: list[tuple[Any, Any]]) -> Table:
    names = [str(column) for column, _ in columns]
    cells = [_column(name, str(column), values) for column, values in columns]
    if len({len(each) for each in cells}) > 1:
        lengths = dict(zip(names, map(len, cells), strict=True))
        raise InputError(f"{name}: every column needs the same rows, but they have {lengths}.")
    return Table.of(name, pa.table(cells, names))


def _column(name: str, column: str, values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pd.Series):
        if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
            return pa.array(values, from_pandas=True)
        values = values.astype(object).where(values.notna(), None).tolist()
    if isinstance(values, list | tuple):
        return to_array([_cell(each, f"{name}, row {row + 1}") for row, each in enumerate(values)])
    return from_arrays(name, {column: _array(values)}).arrow[column]


def _cell(value: Any, where: str) -> Any:
    if isinstance(value, Image.Image):
        decode_image(value, where).save(buffer := io.BytesIO(), format="PNG", compress_level=1)
        return buffer.getvalue()
    if not hasattr(value, "__array__"):
        return value
    array = _array(value)
    if array.ndim > 1:
        raise InputError(
            f"{where} holds an array of shape {array.shape}. Give a vector, a PIL image or a path."
        )
    return array if array.ndim else array.item()


def _array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
        return values.numpy()
    return np.asarray(values)
