"""Tables read as a model reads them."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uqtool.data.inputs import Inputs
from uqtool.data.labels import parse_label_map
from uqtool.data.places import without_name
from uqtool.data.rows import Rows, read_inputs
from uqtool.data.schema import InputSchema
from uqtool.data.sources import Reader, Source
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.options.groups import LabelOptions
from uqtool.tasks.base import Task


def row_hashes(task: Task, rows: Rows) -> list[str]:
    """Return what identifies each row, its target included."""
    targets = [""] * len(rows) if rows.targets is None else task.identify(rows.targets)
    pairs = zip(rows.inputs.digests, targets, strict=True)
    return [hashlib.sha256(row + repr(each).encode()).hexdigest()[:16] for row, each in pairs]


def rows_digest(task: Task, rows: Rows) -> str:
    return hashlib.sha256("".join(row_hashes(task, rows)).encode()).hexdigest()


class RowReader:
    """The options' columns must be in the `main` data, and apply wherever else a table has them."""

    def __init__(self, schema: InputSchema, task: Task, options: LabelOptions) -> None:
        self.schema, self.task, self.options = schema, task, options
        self.sources = Reader(encoding=options.encoding, decimal=options.decimal)

    def labelled(self, name: str, *tables: Table, main: bool = True) -> Rows:
        def read(table: Table) -> Inputs:
            given = self._given(table, self.options.input_column, main)
            return self.schema.read(table, given, self.label_columns(table, main=main))

        inputs, targets = read_inputs(read, tables, self.schema.width), None
        if self.task.schema.columns:
            label_map = parse_label_map(self.options.label_map)
            columns = [self.label_columns(table, main=main) for table in tables]
            parts = zip(tables, columns, strict=True)
            targets = np.concatenate([self.task.read_targets(*each, label_map) for each in parts])
        return Rows(name, tables, inputs, targets, self.task.strata)

    def unlabelled(self, name: str, table: Table, *, main: bool = False) -> Rows:
        given = self._given(table, self.options.input_column, main)
        return Rows(name, (table,), self.schema.read(table, given, self.task.schema.columns))

    def label_columns(self, table: Table, *, main: bool = True) -> list[str]:
        given = self._given(table, self.options.label_column, main)
        inputs = self._given(table, self.options.input_column, main) or self.schema.columns
        return self.task.label_columns(table, given, inputs)

    def named_sets(self, entries: Sequence[Any], option: str) -> dict[str, Rows]:
        """Read the sets of `--ood` or `--shift`."""
        sets: dict[str, Rows] = {}
        for entry in entries:
            name, source = self._open_named(entry)
            if name in sets:
                raise InputError(f"Two {option} sets are called {name}. Name each, as NAME=DATA.")
            table = source.scored_table()
            read = self.unlabelled if option == "--ood" else self.labelled
            sets[name] = read(name, table, main=False).sample(
                self.options.max_rows, self.options.seed
            )
        return sets

    def _open_named(self, entry: Any) -> tuple[str, Source]:
        name = None
        if isinstance(entry, Mapping) and len(entry) == 1:
            ((name, entry),) = entry.items()
        elif isinstance(entry, str):
            name, entry = without_name(entry)
        source = self.sources.open(entry)
        return name or source.name, source

    @staticmethod
    def _given(table: Table, names: list[str], main: bool) -> list[str]:
        return names if main or all(map(table.find, names)) else []
