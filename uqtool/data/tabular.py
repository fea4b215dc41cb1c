"""Turning a table's own columns into features, when there is no backbone."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel

from uqtool.data.inputs import Vectors
from uqtool.data.labels import cell_text, label_key, natural_order
from uqtool.data.numbers import is_number, numeric_share, read_numbers, some_values
from uqtool.data.relations import relations_of
from uqtool.data.table import Table, is_list
from uqtool.errors import InputError, UnreadableRowsError
from uqtool.messages import listing, note, warn
from uqtool.sampling import FEWEST_SHARING_ROWS
from uqtool.storage.cache_folder import large_array

MOST_CATEGORIES = 200
ROWS_AT_ONCE = 4096
MOST_BANDS = 20
MOST_STRAY_WORDS = 8
BAND = re.compile(
    r"[<>≤≥]=? ?\d+|\d+ ?(\+|[-–] ?\d+|or more|-?plus)|(over|under) \d+", re.IGNORECASE
)


class TableColumn(BaseModel, extra="forbid"):
    name: str
    categories: list[str] | None = None  # one feature each; None for a column of numbers
    spellings: dict[str, int] = {}  # of the categories in the fitting rows, for an exported graph
    has_others: bool = False  # one more feature stands for every rare or new category
    fill: float | None = None  # stands in for an empty cell, which a second feature then marks

    @property
    def width(self) -> int:
        if self.categories is None:
            return 1 + (self.fill is not None)
        return len(self.categories) + self.has_others

    @property
    def codes(self) -> list[int]:
        """The place that each of a category's features stands for."""
        return [*range(len(self.categories or ())), *([-1] if self.has_others else [])]

    def read(self, table: Table, column: str) -> NDArray[np.float64]:  # (rows,)
        """Return each row's number, NaN if it is empty; or its category's place, else -1."""
        if self.categories is not None:
            return self._places(table, column, self.categories)
        numbers = read_numbers(table, column)
        if self.fill is None and (missing := np.isnan(numbers)).any():
            warn(
                f"{table.name}: {column!r} is missing in {missing.sum():,} rows, and never was in "
                "the fitting rows. Those are predicted from its mean, and flagged as outliers."
            )
        return numbers

    def encode(self, values: NDArray[Any]) -> NDArray[Any]:  # (rows,) -> (rows, features)
        if self.categories is not None:
            return values[:, None] == self.codes
        if self.fill is None:
            return values[:, None]
        return np.stack([np.where(np.isnan(values), self.fill, values), np.isnan(values)], axis=1)

    def _places(self, table: Table, column: str, categories: list[str]) -> NDArray[np.float64]:
        keys, codes = _categories(table, column)
        index = {category: position for position, category in enumerate(categories)}
        if not self.has_others and (unknown := sorted(set(keys) - index.keys())):
            note(
                f"{table.name}: values of {column!r} that no fitting row had count as none of its "
                "categories.",
                cells=f"They are {listing(map(repr, unknown), 4)}.",
            )
        return np.array([index.get(key, -1) for key in keys], dtype=np.float64)[codes]


def read_columns(encoding: Sequence[TableColumn], table: Table, names: Sequence[str]) -> Vectors:
    values = large_array((len(encoding), len(table)), np.float64)
    for row, column, name in zip(values, encoding, names, strict=True):
        row[:] = column.read(table, table.require(name, "--input-column"))
    return Vectors(values.T, expand=partial(_features, encoding))


def _features(encoding: Sequence[TableColumn], values: NDArray[Any]) -> NDArray[np.float64]:
    features = large_array((len(values), sum(each.width for each in encoding)), np.float64)
    for start in range(0, len(values), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        parts = [each.encode(x) for each, x in zip(encoding, values[rows].T, strict=True)]
        np.concatenate(parts, axis=1, out=features[rows])
    return features


def is_numeric(table: Table, column: str) -> bool:
    """A stray word among numbers is a mistake to name, not a reason to call them categories."""
    table = replace(table, rows=np.arange(len(table.arrow)))  # a rare 3+ may be in other rows
    if column in table.class_names or (share := numeric_share(table, column)) <= 0.5:
        return False
    if share == 1:
        return True
    values = some_values(table.column(column))
    words = [each.strip() for each in values if not is_number(each)]
    are_bands = len(values) <= MOST_BANDS and all(map(BAND.fullmatch, words))
    are_codes = len(words) > max(MOST_STRAY_WORDS, len(values) / 10)
    return not (are_bands or are_codes)


def is_categorical(table: Table, column: str) -> bool:
    """Return whether the column's values are few, and recur."""
    most = min(MOST_CATEGORIES, len(table) / 2)
    # Spellings of one category are joined, but free text is not worth that work.
    if len(table.column(column).unique()) > 10 * MOST_CATEGORIES:
        return False
    return len(set(_categories(table, column)[0])) <= most


def describe_column(fitting: list[Table], name: str, *, categorical: bool = False) -> TableColumn:
    columns = [(table, table.require(name, "--input-column")) for table in fitting]
    if categorical or not is_numeric(*columns[0]):
        found = _are_shared(columns)
        if len(found) > MOST_CATEGORIES:
            raise InputError(
                f"{fitting[0].name}: {name!r} has {len(found)} different values, and the limit "
                f"for a category is {MOST_CATEGORIES}. Leave it out with --ignore-column "
                f"or, for free text, give a MODEL to read it."
            )
        # A checkpoint names its categories, and a rare one would name a row.
        shared = sorted(each for each, is_shared in found.items() if is_shared)
        categories = sorted(shared, key=natural_order)
        written = {text for each in columns for text in _spelt(*each).values()} - set(categories)
        spellings = {
            text: categories.index(key)
            for text in sorted(written)
            if (key := label_key(text)) in shared
        }
        has_others = len(shared) < len(found)
        return TableColumn(
            name=name, categories=categories, spellings=spellings, has_others=has_others
        )
    try:
        numbers = np.concatenate([read_numbers(*each) for each in columns])
    except UnreadableRowsError as error:
        raise InputError(
            f"{error}\nIf the column holds no numbers, pass --categorical-column or "
            f"--ignore-column {name}."
        ) from error
    if not (missing := int(np.isnan(numbers).sum())):
        return TableColumn(name=name)
    ordered = np.sort(numbers[~np.isnan(numbers)])
    middle = ordered[max(len(ordered) - FEWEST_SHARING_ROWS, 0) // 2 :][:FEWEST_SHARING_ROWS]
    # The median itself would be one row's cell.
    fill = float(middle.mean()) if len(middle) == FEWEST_SHARING_ROWS else 0.0
    note(f"{name!r} is missing in {missing} rows: they take a middling value, and are marked.")
    return TableColumn(name=name, fill=fill)


def _are_shared(columns: list[tuple[Table, str]]) -> dict[str, bool]:
    """Say of each category whether several rows have it, and not one group's alone."""
    parts = (_categories(*each) for each in columns)
    cells = np.concatenate([np.array(keys, dtype=object)[codes] for keys, codes in parts])
    groups = relations_of([table for table, _ in columns]).groups
    units = pd.Series(np.arange(len(cells)) if groups is None else groups)
    counts = units.groupby(cells).agg(["size", "nunique"])
    return dict((counts["size"] >= FEWEST_SHARING_ROWS) & (counts["nunique"] > 1))


def _categories(table: Table, column: str) -> tuple[list[str], NDArray[np.int32]]:
    """Return the category of each distinct cell, and each row's place among those."""
    if pa.types.is_nested(table.type(column)):
        raise InputError(
            f"{table.name}: {column!r} holds several values a row. Pass it as the only "
            "--input-column, or leave it out."
        )
    spelt, cells = _spelt(table, column), table.column(column)
    distinct = cells.unique()
    keys = [label_key(spelt.get(cell, "")) for cell in distinct.to_pylist()]
    return keys, pc.index_in(cells, distinct).to_numpy()


def _spelt(table: Table, column: str) -> dict[object, str]:
    names = dict(enumerate(table.class_names.get(column, ())))
    cells = table.column(column).unique().to_pylist()
    return {cell: cell_text(names.get(cell, cell)) or "" for cell in cells}


def read_vectors(table: Table, column: str, width: int | None) -> NDArray[np.float32]:
    """Read a column of embeddings. Rows that lie together in a mapped file are not copied."""
    kind = table.type(column)
    if not is_list(kind):
        matrix = read_numbers(table, column)[:, None].astype(np.float32)
    else:
        whole = len(table) == len(table.arrow) and bool((np.diff(table.rows) == 1).all())
        cells = table.whole(column) if whole else table.column(column)
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        expected = width or int(np.median(lengths[lengths > 0] if lengths.any() else 1))
        if len(wrong := np.flatnonzero(lengths != expected)):
            fix = f"where {expected} are needed. Make every embedding with the same model."
            table.refuse(
                {at: f"{column!r} has {lengths[at]} numbers, {fix}" for at in wrong.tolist()}
            )
        try:
            flat = pc.list_flatten(cells).cast(pa.float32(), safe=False).to_numpy()
        except pa.ArrowException as error:
            raise InputError(f"{table.name}: {column!r} holds {kind}, not numbers.") from error
        matrix = flat.reshape(len(table), expected)
    if width not in (None, matrix.shape[1]):
        raise InputError(f"{table.name}: {column!r} holds one number, where {width} are needed.")
    if len(broken := np.flatnonzero(~np.isfinite(matrix.sum(axis=1, dtype=np.float64)))):
        table.refuse(dict.fromkeys(broken.tolist(), f"{column!r} is not finite. Correct the row."))
    return matrix
