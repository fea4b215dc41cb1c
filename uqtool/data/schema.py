"""How a checkpoint reads rows: stored with it, so that later files are read as the first was."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from uqtool.data.columns import guess_input_columns, guess_label_columns
from uqtool.data.inputs import Inputs, Vectors, media_items, text_items
from uqtool.data.labels import Labels
from uqtool.data.numbers import read_numbers
from uqtool.data.readers.arrow import from_arrays
from uqtool.data.table import Table, is_list
from uqtool.data.tabular import TableColumn, describe_column, read_vectors
from uqtool.errors import InputError
from uqtool.options.values import Modality

WIDTH_ROWS = 101  # enough that a short first row is blamed, and not the second


class InputSchema(BaseModel, extra="forbid"):
    modality: Modality
    columns: list[str]
    encoding: list[TableColumn] = []  # for a table
    width: int | None = None  # for vectors

    @classmethod
    def describe(
        cls, modality: Modality, columns: list[str], fitting: list[Table], scored: list[Table]
    ) -> "InputSchema":
        most = {"text": 2, "table": len(columns)}.get(modality, 1)
        if len(columns) > most:
            raise InputError(
                f"{len(columns)} input columns were given, but {modality} inputs take at most "
                f"{most}. Pass fewer with --input-column."
            )
        schema = cls(modality=modality, columns=columns)
        if modality == "table":
            schema.encoding = [describe_column(fitting, scored, column) for column in columns]
        elif modality == "vector":
            first = fitting[0].take(np.arange(min(len(fitting[0]), WIDTH_ROWS)))
            schema.width = read_vectors(first, columns[0], None).shape[1]
        return schema

    def read(self, table: Table, given: Sequence[str] = (), labels: Sequence[str] = ()) -> Inputs:
        """Read the `given` columns, else those of the stored names, else a guess."""
        if self.modality == "table":
            return self._read_table(table, given)
        columns = [table.require(name, "--input-column") for name in given]
        if not columns:
            columns = [column for name in self.columns if (column := table.find(name))]
            if len(columns) < len(self.columns):
                taken = [column for name in labels if (column := table.find(name))]
                columns = guess_input_columns(table, self.modality, taken)
        if len(columns) != len(self.columns):
            raise InputError(
                f"The model was fitted on {len(self.columns)} input columns "
                f"({', '.join(self.columns)}), but {table.name} gives {len(columns)}. "
                "Name each with --input-column."
            )
        if self.modality == "vector":
            return Vectors(read_vectors(table, columns[0], self.width))
        if self.modality == "text":
            return text_items(table, columns)
        return media_items(table, columns[0], self.modality)

    def _read_table(self, table: Table, given: Sequence[str]) -> Vectors:
        if given and len(given) != len(self.columns):
            raise InputError(
                f"--input-column must name all {len(self.columns)} features, in the order "
                f"{', '.join(self.columns)}."
            )
        if table.columns == ["features"] and is_list(table.type("features")):
            table = _spread(table, self.columns)
        parts = [
            column.encode(table, table.require(name, "--input-column"))
            for column, name in zip(self.encoding, given or self.columns, strict=True)
        ]
        return Vectors(np.concatenate(parts, axis=1))


def _spread(table: Table, names: list[str]) -> Table:
    """Give a bare matrix the table's column names."""
    read_vectors(table, "features", len(names))  # checks the width
    matrix = np.array(table.column("features").to_pylist(), dtype=np.float64)
    return from_arrays(table.name, dict(zip(names, matrix.T, strict=True)))


class TargetSchema(BaseModel, extra="forbid"):
    columns: list[str]
    aliases: dict[str, int] = {}
    label_map: dict[str, str] = {}

    def find_columns(self, table: Table, given: Sequence[str], inputs: Sequence[str]) -> list[str]:
        if given or len(self.columns) > 1 or all(map(table.find, self.columns)):
            columns = [table.require(name, "--label-column") for name in given or self.columns]
        else:
            columns = guess_label_columns(table, [c for name in inputs if (c := table.find(name))])
        if len(columns) != len(self.columns):
            raise InputError(
                f"The model has {len(self.columns)} targets ({', '.join(self.columns)}), but "
                f"{len(columns)} were given. Name each with --label-column."
            )
        return columns

    def read_classes(
        self, table: Table, column: str, classes: Sequence[str], label_map: Mapping[str, str]
    ) -> NDArray[np.int64]:
        labels = Labels.read(table, column, label_map or self.label_map)
        return labels.indices(classes, self.aliases)


def read_targets(table: Table, columns: Sequence[str]) -> NDArray[np.float64]:  # (rows, targets)
    targets = np.stack([read_numbers(table, column) for column in columns], axis=1)
    if len(missing := np.argwhere(np.isnan(targets))):
        position, column = missing[0]
        raise InputError(
            f"{table.where(position)}: the target {columns[column]!r} is empty. "
            "Fill the cell, or remove the row."
        )
    return targets
