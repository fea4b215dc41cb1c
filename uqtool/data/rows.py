"""Inputs and targets, kept in step with the tables that they were read from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uqtool.data.inputs import Inputs, Vectors, join
from uqtool.data.labels import Labels, cell_text
from uqtool.data.names import normalise_name
from uqtool.data.relations import relations_of, with_relations
from uqtool.data.table import Table, by_part
from uqtool.errors import InputError
from uqtool.sampling import Positions, Relations, sample
from uqtool.storage.cache_folder import scratch_array

MOST_SEGMENTS = 200
LARGEST_IN_MEMORY = 2**28  # bytes of embeddings
VECTORS_AT_ONCE = 8192


@dataclass(frozen=True)
class Rows:
    name: str
    tables: tuple[Table, ...]  # one after another
    inputs: Inputs
    targets: NDArray[Any] | None = None  # as the task reads them
    stratify: Callable[[NDArray[Any]], NDArray[Any]] | None = None  # of the targets

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, positions: Positions) -> "Rows":
        """The positions must rise."""
        return replace(
            self,
            tables=take_tables(self.tables, positions),
            inputs=self.inputs.take(positions),
            targets=None if self.targets is None else self.targets[positions],
        )

    @property
    def relations(self) -> Relations:
        return relations_of(self.tables)

    def grouped(self, groups: Positions | None) -> "Rows":
        relations = replace(self.relations, groups=groups)
        return replace(self, tables=tuple(with_relations(self.tables, relations)))

    def strata(self) -> NDArray[Any]:
        if self.targets is None or self.stratify is None:
            return np.zeros(len(self))
        return self.stratify(self.targets)

    def sample(self, count: int | None, seed: int) -> "Rows":
        if count is None or count >= len(self):
            return self
        return self.take(sample(self.strata(), count, seed))

    def table_of(self, position: int) -> Table:
        """Return a table of this row alone."""
        return take_tables(self.tables, np.array([position]))[0]

    def fingerprints(self) -> Positions:
        return self.inputs.digests.view(np.int64)[::2].copy()


def take_tables(tables: Sequence[Table], positions: Positions) -> tuple[Table, ...]:
    """Take rising positions from tables that follow one another."""
    return tuple(table.take(each) for table, each in by_part(tables, positions))


def read_inputs(
    read: Callable[[Table], Inputs], tables: Sequence[Table], width: int | None
) -> Inputs:
    """Read and join tables. Many embeddings are gathered in a mapped file, not in memory."""
    rows = sum(map(len, tables))
    is_whole = len(tables) == 1 and rows == len(tables[0].arrow)
    if width is None or is_whole or 4 * rows * width <= LARGEST_IN_MEMORY:
        return join([read(table) for table in tables])
    matrix = scratch_array((rows, width), np.float32)
    for start in range(0, rows, VECTORS_AT_ONCE):
        positions = np.arange(start, min(rows, start + VECTORS_AT_ONCE))
        part = join([read(table) for table in take_tables(tables, positions)])
        assert isinstance(part, Vectors)
        matrix[positions] = part.matrix
    return Vectors(matrix)


def read_segments(tables: Sequence[Table], name: str, option: str) -> NDArray[Any]:
    """Return each row's value in a column of categories."""
    values: list[str | None] = []
    for table in tables:
        column = table.require(name, option)
        if column in table.class_names:
            values += Labels.read(table, column, {}).values
        else:
            values += map(cell_text, table.column(column).to_pylist())
    spellings: dict[str, str] = {}
    segments = [
        spellings.setdefault(normalise_name(each or ""), each or "(empty)") for each in values
    ]
    if len(spellings) > MOST_SEGMENTS:
        raise InputError(
            f"{option} {name} has {len(spellings)} different values, and the limit is "
            f"{MOST_SEGMENTS}. Choose a column of categories."
        )
    return np.array(segments, dtype=object)
