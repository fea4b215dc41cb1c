"""Numbers that stand for "missing", and that would drown every other value of their column."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from uqtool.data.inputs import Vectors
from uqtool.data.rows import VECTORS_AT_ONCE, Rows
from uqtool.data.schema import InputSchema
from uqtool.errors import InputError
from uqtool.messages import warn

HUGE = 1e15
DROWNING = 1e9  # times the spread of the column's other values
APART = 10  # times their whole range


def check_sentinels(rows: Rows, schema: InputSchema, targets: list[str]) -> None:
    """`targets` names the columns of `rows.targets`, if those are numbers."""
    for name, values in _columns(rows, schema, targets):
        distinct = np.unique(values)
        for end, others in ((distinct[0], distinct[1:]), (distinct[-1], distinct[:-1])):
            if not len(others):
                continue
            spread = np.median(np.abs(others - np.median(others))) or np.abs(others).min() or 1.0
            where = f"{rows.table_of(int((values == end).argmax())).where(0)}: {name!r}"
            if abs(end) >= HUGE and abs(end - np.median(others)) > DROWNING * spread:
                raise InputError(
                    f"{where} holds {end:g}, which would drown its other values. If it stands for "
                    "a missing value, empty the cell; else correct it."
                )
            is_apart = np.abs(others - end).min() > APART * np.ptp(others) > 0
            if is_apart and re.fullmatch(r"-?9{3,}", f"{end:.15g}"):
                warn(
                    f"{where} holds {end:.15g}, far from its other values, and that counts as "
                    "a number. If it stands for a missing value, empty those cells."
                )


def _columns(
    rows: Rows, schema: InputSchema, targets: list[str]
) -> Iterator[tuple[str, NDArray[np.floating]]]:
    if rows.targets is not None and rows.targets.ndim == 2 and rows.targets.dtype != bool:
        yield from zip(targets, rows.targets.T, strict=True)
    if not isinstance(rows.inputs, Vectors):
        return
    matrix, start = rows.inputs.matrix, 0
    if schema.modality == "vector":
        parts = (matrix[at : at + VECTORS_AT_ONCE] for at in range(0, len(matrix), VECTORS_AT_ONCE))
        largest = np.concatenate([np.abs(each).max(axis=1) for each in parts])
        yield from [(schema.columns[0], largest.astype(np.float64))] * int(largest.max() >= HUGE)
    for column in schema.encoding:
        if column.categories is None:
            yield column.name, matrix[:, start]
        start += column.width
