"""Turning a table's own columns into features, when there is no backbone."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor

from uqtool.data.dates import (
    DATE_PARTS,
    Clock,
    DatePart,
    check_clock,
    clock_of,
    holds_dates,
    read_dates,
    recurring_parts,
)
from uqtool.data.inputs import Vectors
from uqtool.data.labels import cell_text, label_key, natural_order
from uqtool.data.names import names_a_birth_date
from uqtool.data.numbers import is_number, numeric_share, read_numbers, some_values
from uqtool.data.relations import relations_of
from uqtool.data.table import Table, is_list
from uqtool.errors import InputError, UnreadableRowsError
from uqtool.messages import listing, note, warn
from uqtool.sampling import FEWEST_SHARING_ROWS
from uqtool.storage.cache_folder import large_array

MOST_INDICATORS = 200  # the categories of a column that get a feature each
MOST_CATEGORIES = 2000  # the commonest; any others count as rare
GAP_LOADING = -1e250  # far below any number, where trees look for empty cells
ROWS_AT_ONCE = 4096
TRUTH_VALUES = {"1": "true", "1.0": "true", "0": "false", "0.0": "false"}
GAP_SPELLINGS = ("", "NA", "N/A", "#N/A", "<NA>", "NaN", "null", "\\N", "?")
GAP_KEYS = frozenset(map(label_key, GAP_SPELLINGS))
REGION = re.compile(r"[a-z]{2}|emea|apac|latam")  # beside which NA is a place
MOST_BANDS = 20
MOST_STRAY_WORDS = 8
BAND = re.compile(
    r"[<>≤≥]=? ?\d+|\d+ ?(\+|[-–] ?\d+|or more|-?plus)|(over|under) \d+", re.IGNORECASE
)


class TableColumn(BaseModel, extra="forbid"):
    name: str
    categories: list[str] | None = None  # None for numbers and dates
    spellings: dict[str, int] = {}  # of the categories in the fitting rows, for an exported graph
    has_others: bool = False  # one more feature stands for every rare or new category
    gap: str | None = None  # the category of missing cells, however a later file spells them
    fill: float | None = None  # stands in for an empty cell, which a second feature then marks

    # If there are very many categories, they come commonest first, and only so many have a feature.
    # One more feature is then the category's place.
    indicators: int | None = None
    date_parts: list[DatePart] = []  # one feature each
    date_order: str | None = None  # of a date such as 1/2/2024
    clock: Clock | None = None  # if the hour is a part. A zoned time is read in UTC.

    @property
    def width(self) -> int:
        if self.categories is None:
            return (len(self.date_parts) or 1) + (self.fill is not None)
        return len(self.codes) + (self.indicators is not None)

    @property
    def codes(self) -> list[int]:
        """The place that each of a category's indicators stands for."""
        if self.indicators is not None:
            return [*range(self.indicators)]
        return [*range(len(self.categories or ())), *([-1] if self.has_others else [])]

    @property
    def is_measurement(self) -> bool:
        return self.categories is None and not self.date_parts

    def read(self, table: Table, column: str) -> NDArray[np.float64]:  # (rows,)
        """Return each row's number or time, NaN if empty; or its category's place, else -1."""
        if self.categories is not None:
            return self._places(table, column, self.categories)
        if self.date_parts:
            numbers = read_dates(table, column, self.date_order)[0]
            if self.clock:
                check_clock(table, column, self.clock)
        else:
            numbers = read_numbers(table, column)
        if self.fill is None and (missing := np.isnan(numbers)).any():
            warn(
                f"{table.name}: {column!r} is missing in {missing.sum():,} rows, and never was in "
                "the fitting rows. Those are predicted from its mean, and flagged as outliers."
            )
        return numbers

    def encode(self, cells: Tensor) -> list[Tensor]:  # (rows, 1) -> (rows, some features) each
        """In torch, as an exported graph does the same."""
        if self.categories is not None:
            place = cells.where(cells >= 0, len(self.categories))
            return [cells == cells.new_tensor(self.codes), *([place] if self.indicators else [])]
        gaps = [] if self.fill is None else [cells != cells]
        cells = cells.where(~gaps[0], cells.new_tensor(self.fill)) if gaps else cells
        return [*([DATE_PARTS[x].of(cells) for x in self.date_parts] or [cells]), *gaps]

    def tree_inputs(self) -> tuple[NDArray[np.float64], list[int]]:  # (features, some), (some,)
        """Return the weights that give back its values, and how many categories each has."""
        if self.categories is None:
            loadings = np.eye(self.width, len(self.date_parts) or 1)
            loadings[len(loadings.T) :] = GAP_LOADING
            return loadings, [0] * len(loadings.T)
        places = [0] * self.indicators + [1] if self.indicators else [x + 1 for x in self.codes]
        return np.array(places, dtype=np.float64)[:, None], [len(self.categories) + 1]

    def _places(self, table: Table, column: str, categories: list[str]) -> NDArray[np.float64]:
        keys, codes = _categories(table, column)
        index = {category: position for position, category in enumerate(categories)}
        if self.gap is not None:
            keys = [self.gap if key in GAP_KEYS else key for key in keys]
        if index.keys() <= {
            "true",
            "false",
            self.gap or "",
        }:  # a database may write these as numbers
            keys = [TRUTH_VALUES.get(key, key) for key in keys]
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
    dates = [at for at, column in enumerate(encoding) if column.date_parts]
    return Vectors(values.T, expand=partial(_features, encoding), dates=dates)


def _features(encoding: Sequence[TableColumn], values: NDArray[Any]) -> NDArray[np.float64]:
    features = large_array((len(values), sum(each.width for each in encoding)), np.float64)
    for start in range(0, len(values), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        cells = zip(encoding, torch.tensor(values[rows]).split(1, dim=1), strict=True)
        parts = [part.numpy() for column, each in cells for part in column.encode(each)]
        np.concatenate(parts, axis=1, out=features[rows])
    return features


def is_numeric(table: Table, column: str) -> bool:
    """A stray word among numbers is a mistake to name, not a reason to call them categories."""
    table = table.all_rows()  # a rare 3+ may be in other rows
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
    most = min(MOST_INDICATORS, len(table) / 2)
    # Spellings of one category are joined, but free text is not worth that work.
    if len(table.column(column).unique()) > 10 * MOST_INDICATORS:
        return False
    return len(set(_categories(table, column)[0])) <= most


def has_many_categories(table: Table, column: str) -> bool:
    """Say whether most rows share their value with several others, as postcodes or products do."""
    counts = pc.value_counts(table.column(column).drop_null()).field("counts").to_numpy()
    return bool(2 * counts[counts >= FEWEST_SHARING_ROWS].sum() > len(table))


def describe_dates(tables: Sequence[Table], name: str) -> TableColumn | None:
    """Return a column of dates, if they are beyond doubt and show most of some cycle."""
    (table, column), *others = [(each, each.require(name, "--input-column")) for each in tables]
    if not holds_dates(table, column) or names_a_birth_date(name):
        return None
    try:  # rows that were split off may settle the order of day and month
        every, order = table.cached(("dates", column), lambda: read_dates(table.all_rows(), column))
        seconds = np.concatenate([every[table.rows], *(read_dates(*x, order)[0] for x in others)])
    except InputError:
        return None
    known = torch.from_numpy(seconds[~np.isnan(seconds)])
    if not (parts := recurring_parts(known) if len(known) else []):
        return None
    clock = clock_of(table, column) if "hour" in parts else None
    fill = None if len(known) == len(seconds) else 0.0
    return TableColumn(name=name, date_parts=parts, date_order=order, clock=clock, fill=fill)


def describe_column(fitting: list[Table], name: str, *, categorical: bool = False) -> TableColumn:
    columns = [(table, table.require(name, "--input-column")) for table in fitting]
    if not categorical and (dates := describe_dates(fitting, name)):
        note(f"{name!r} is read as its {listing(dates.date_parts)}.")
        return dates
    if categorical or not is_numeric(*columns[0]):
        return _describe_categories(columns, name)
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


def _describe_categories(columns: list[tuple[Table, str]], name: str) -> TableColumn:
    parts = (_categories(*each) for each in columns)
    cells = np.concatenate([np.array(keys, dtype=object)[codes] for keys, codes in parts])
    groups = relations_of([table for table, _ in columns]).groups
    units = pd.Series(np.arange(len(cells)) if groups is None else groups)
    counts = units.groupby(cells).agg(["size", "nunique"])
    # A checkpoint names its categories, and a rare one would name a row, or one group's rows.
    shared = counts["size"][(counts["size"] >= FEWEST_SHARING_ROWS) & (counts["nunique"] > 1)]
    if len(counts) > MOST_INDICATORS and not len(shared):
        raise InputError(
            f"{columns[0][0].name}: {name!r} has {len(counts):,} different values, and none is in "
            f"{FEWEST_SHARING_ROWS} rows. Leave it out with --ignore-column or, for free text, "
            "give a MODEL to read it."
        )
    categories = sorted(sorted(shared.index), key=natural_order)
    if is_wide := len(shared) > MOST_INDICATORS:
        categories = sorted(categories, key=(-shared).to_dict().get)[:MOST_CATEGORIES]
    places = {category: place for place, category in enumerate(categories)}
    written = {text for each in columns for text in _spelt(*each).values()} - places.keys()
    spellings = {x: places[key] for x in sorted(written) if (key := label_key(x)) in places}
    if (gap := _gap_among(set(counts.index))) in places:
        spellings |= dict.fromkeys(GAP_SPELLINGS, places[gap])
    return TableColumn(
        name=name,
        categories=categories,
        spellings=spellings,
        gap=gap if gap in places else None,
        has_others=len(categories) < len(counts),
        indicators=MOST_INDICATORS if is_wide else None,
    )


def _gap_among(keys: set[str]) -> str | None:
    """R writes a gap as NA, and pandas reads that as null. A file with both tells them apart."""
    gaps, words = keys & GAP_KEYS, keys - GAP_KEYS - {"no"}
    may_be_a_place = gaps <= {"", "na"} and any(map(REGION.fullmatch, words))
    return gaps.pop() if len(gaps) == 1 and not may_be_a_place else None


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
        cells = table.column(column)
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        expected = width or int(np.median(lengths[lengths > 0] if lengths.any() else 1))
        fix = f"where {expected} are needed. Make every embedding with the same model."
        table.refuse_where(
            lengths != expected, lambda at: f"{column!r} has {lengths[at]} numbers, {fix}"
        )
        try:
            flat = pc.list_flatten(cells).cast(pa.float32(), safe=False).to_numpy()
        except pa.ArrowException as error:
            raise InputError(f"{table.name}: {column!r} holds {kind}, not numbers.") from error
        matrix = flat.reshape(len(table), expected)
    if width not in (None, matrix.shape[1]):
        raise InputError(f"{table.name}: {column!r} holds one number, where {width} are needed.")
    is_finite = np.isfinite(matrix.sum(axis=1, dtype=np.float64))
    table.refuse_where(~is_finite, f"{column!r} is not finite. Correct the row.")
    return matrix
