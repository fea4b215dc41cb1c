"""Rows from any source, each of which remembers where it came from."""

import math
import re
from collections import Counter
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Sized,
)
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from uqtool.data.names import normalise_name
from uqtool.data.nested import follow, opened, paths_in, to_array
from uqtool.errors import InputError, UnreadableRowsError
from uqtool.messages import listing
from uqtool.options.values import Decimal, Modality
from uqtool.sampling import INDEPENDENT, Positions, Relations

SAMPLE_ROWS = 200

T = TypeVar("T", bound=Sized)


@dataclass(frozen=True, kw_only=True)
class Table:
    """A selection of an Arrow table's rows. Selecting copies nothing, so images stay on disk."""

    name: str
    arrow: pa.Table
    rows: NDArray[np.int64]  # the selected rows of `arrow`
    lines: NDArray[np.int64] | None = None  # for every row of `arrow`, where it is a text file
    class_names: dict[str, list[str]] = field(default_factory=dict)  # for columns of class ids
    item_names: dict[str, list[str]] = field(default_factory=dict)  # and of lists of those
    media: dict[str, Modality] = field(default_factory=dict)
    folder: Path = Path()  # that relative paths in cells start from
    decimal: Decimal | None = None  # as the user gave it
    separator: str | None = None  # of a delimited file
    is_listing: bool = False  # of files, so that a row is best named by its path
    relations: Relations = INDEPENDENT  # for every row of `arrow`
    file: Path | None = None  # that it was read from
    records: NDArray[np.int64] | None = None  # each row's place in a file that has empty records
    copied: Sequence[str] = ()  # columns that a prediction needs to be matched to its file
    parts: tuple["Table", ...] = ()  # that were joined to make `arrow`
    source: "Table | None" = None  # whose rows were gathered into these
    source_rows: Sequence[NDArray[np.int64]] = ()  # for every row of `arrow`, its positions there
    verbatim: Callable[[], dict[int, list[str]]] | None = None  # by line: a text file's own cells
    _cache: dict[Hashable, tuple[pa.Table, Any]] = field(default_factory=dict)  # see `cached`

    @classmethod
    def of(cls, name: str, arrow: pa.Table, **details: Any) -> "Table":
        if not len(arrow):
            raise InputError(f"{name} has no rows. Check that it is the right file or split.")
        if repeated := [c for c, count in Counter(arrow.column_names).items() if count > 1]:
            raise InputError(f"{name}: two columns are named {repeated[0]!r}. Rename one.")
        for index, each in enumerate(arrow.schema):
            if str(each.type) == "string_view":  # few kernels take it
                arrow = arrow.set_column(index, each.name, arrow[index].cast(pa.large_string()))
        return cls(name=name, arrow=arrow, rows=np.arange(len(arrow)), **details)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def columns(self) -> list[str]:
        return self.arrow.column_names

    def take(self, positions: Sequence[int] | NDArray[Any]) -> "Table":
        return replace(self, rows=self.rows[positions])

    def head(self, count: int) -> "Table":
        return replace(self, rows=self.rows[:count])

    def thinned(self, most: int) -> "Table":
        """Return at most so many rows, evenly spaced."""
        return replace(self, rows=self.rows[:: math.ceil(len(self) / most)])

    def all_rows(self) -> "Table":
        """Undo every selection."""
        return replace(self, rows=np.arange(len(self.arrow)))

    def type(self, column: str) -> pa.DataType:
        return self.whole(column).type

    def whole(self, column: str) -> pa.ChunkedArray:
        """Return the cells of a column or a path in every row of `arrow`."""
        if self.arrow.schema.get_field_index(column) >= 0:
            return self.arrow[column]
        return self.cached(("path", column), lambda: self._at_path(column))

    @property
    def paths(self) -> dict[str, bool]:
        """The fields inside its objects, and whether each passes over no other item of a list."""

        def find() -> Iterator[tuple[str, bool]]:
            for name, cells in zip(self.columns, self.arrow.columns, strict=True):
                kind = str(cells.type)
                is_written = is_text(cells.type) and any(
                    re.match(r"[\s[]*\{", cell or "") for cell in cells[:SAMPLE_ROWS].to_pylist()
                )
                if is_written or ("struct" in kind and "binary" not in kind):
                    yield from paths_in([*map(opened, cells.to_pylist())], name)

        return self.cached("paths", lambda: dict(find()))

    def column(self, column: str) -> pa.ChunkedArray:
        cells = self.whole(column)
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        is_whole = len(self.rows) == len(cells) and (np.diff(self.rows) == 1).all()
        return cells if is_whole else _take(cells, self.rows)

    def row_hashes(self) -> NDArray[np.uint64]:
        """Hash each row's plain cells, in whichever order the file has its columns."""
        import pandas as pd

        names = [x for x in sorted(self.columns) if not pa.types.is_nested(self.type(x))]
        cells = pd.DataFrame({name: self.column(name).to_pandas() for name in names})
        return pd.util.hash_pandas_object(cells, index=False).to_numpy()

    def cell(self, column: str, position: int) -> Any:
        return self.whole(column)[int(self.rows[position])].as_py()

    def as_written(self, text: str, position: int) -> str:
        """Return a row's text with the leading spaces and the line ends that its file has."""
        table, position = self.origin(position)
        if table.verbatim is None or table.lines is None:
            return text
        cells = table.verbatim().get(int(table.lines[table.rows[position]]), [])
        return next((x for x in cells if x.lstrip().replace("\r\n", "\n") == text.lstrip()), text)

    def where(self, position: int) -> str:
        if self.parts:
            part, position = self.origin(position)
            return part.where(position)
        if self.is_listing:
            return str(self.cell("path", position))
        row = int(self.rows[position])
        if self.lines is None:
            return f"{self.name}, row {row + 1}"
        return f"{self.name}, line {self.lines[row]}"

    def origin(self, position: int) -> tuple["Table", int]:
        """Return the table that a row was read in, and its position there."""
        row = int(self.rows[position])
        for part in self.parts:
            if row < len(part):
                return part, row
            row -= len(part)
        return self, position

    def record_numbers(self) -> NDArray[np.int64]:
        """Return each row's position among its source's records, the empty ones included."""
        if not self.parts:
            return np.arange(len(self)) if self.records is None else self.records[self.rows]
        numbers = [part.record_numbers() for part in self.parts]
        starts = np.cumsum([0, *(each[-1] + 1 for each in numbers[:-1])])
        return np.concatenate([start + each for start, each in zip(starts, numbers, strict=True)])

    def refuse(self, problems: Mapping[int, str]) -> NoReturn:
        """`problems` says, by position, what is wrong with a row and how to mend it."""
        raise UnreadableRowsError({at: f"{self.where(at)}: {why}" for at, why in problems.items()})

    def refuse_where(self, is_wrong: ArrayLike, why: str | Callable[[int], str]) -> None:
        """Refuse the marked rows, if any. `why` is one message, or gives each position's."""
        if positions := np.flatnonzero(is_wrong).tolist():
            self.refuse({at: why if isinstance(why, str) else why(at) for at in positions})

    def find(self, wanted: str) -> str | None:
        """Return the column of that name, whatever its letter case and spaces, or that path."""
        if self.arrow.schema.get_field_index(wanted) >= 0:
            return wanted
        matches = [
            column for column in self.columns if normalise_name(column) == normalise_name(wanted)
        ]
        if len(matches) > 1:
            raise InputError(
                f"{self.name}: {wanted!r} could mean the columns {listing(map(repr, matches))}. "
                "Rename one, or spell the name exactly."
            )
        if matches:
            return matches[0]
        return wanted if "." in wanted and not self.is_null(wanted) else None

    def find_all(self, names: Iterable[str], taken: Collection[str] = ()) -> list[str]:
        """Return the columns of those names that it has, except the `taken` ones."""
        return [column for name in names if (column := self.find(name)) and column not in taken]

    def is_null(self, column: str) -> bool:
        return self.whole(column).null_count == len(self.arrow)

    def require(self, wanted: str, option: str) -> str:
        if (column := self.find(wanted)) is None:
            raise InputError(
                f"{self.name} has no column {wanted!r}. Its columns are "
                f"{listing(map(repr, [*self.columns, *self.paths]), 40)}. Name the right one with "
                f"{option}."
            )
        return column

    def cached(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Compute something of all the rows once. Every selection of them shares the result."""
        if key not in self._cache or self._cache[key][0] is not self.arrow:
            self._cache[key] = self.arrow, compute()
        return self._cache[key][1]

    def _at_path(self, path: str) -> pa.ChunkedArray:
        steps, columns = path.split("."), {normalise_name(each): each for each in self.columns}
        for count in range(len(steps) - 1, 0, -1):
            if column := columns.get(normalise_name(".".join(steps[:count]))):
                cells = [follow(cell, steps[count:]) for cell in self.arrow[column].to_pylist()]
                return pa.chunked_array([to_array(cells)])
        return pa.chunked_array([pa.nulls(len(self.arrow))])


def by_part(parts: Sequence[T], positions: Positions) -> list[tuple[T, Positions]]:
    """Locate rising positions in parts that follow one another. Parts with none are left out."""
    starts = np.cumsum([0, *map(len, parts)])
    groups = np.split(positions, positions.searchsorted(starts[1:-1]))
    return [(parts[i], each - starts[i]) for i, each in enumerate(groups) if len(each)]


def _take(cells: pa.ChunkedArray, rows: NDArray[np.int64]) -> pa.ChunkedArray:
    """Take rows chunk by chunk. Arrow would first copy the whole mapped column into memory."""
    if cells.num_chunks == 1:
        return cells.take(rows)
    order = np.argsort(rows, kind="stable")
    parts = [chunk.take(each) for chunk, each in by_part(cells.chunks, rows[order])]
    taken = pa.chunked_array(parts, cells.type)
    return taken if (np.diff(rows) >= 0).all() else taken.take(np.argsort(order))


def is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_list(kind: pa.DataType) -> bool:
    checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(check(kind) for check in checks)
