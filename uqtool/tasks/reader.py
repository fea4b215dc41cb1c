"""Tables read as a checkpoint reads them: inputs, targets and groups, kept in step."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uqtool.data.columns import guess_input_columns, guess_reference_column
from uqtool.data.inputs import Inputs, Items, Vectors, join, read_texts
from uqtool.data.labels import Labels, cell_text, parse_label_map
from uqtool.data.sampling import sample, strata_of_numbers
from uqtool.data.schema import InputSchema, read_targets
from uqtool.data.sources import Reader, Source
from uqtool.data.table import Table, plain
from uqtool.errors import InputError
from uqtool.files import scratch_array
from uqtool.models.manifest import Manifest
from uqtool.options.commands import LabelOptions

MOST_GROUPS = 200
NAMED = re.compile(r"\s*([^=/\\]+?)\s*=\s*(.+)")
LARGEST_IN_MEMORY = 2**28  # bytes of embeddings
VECTORS_AT_ONCE = 8192


@dataclass(frozen=True)
class Rows:
    name: str
    table: Table
    inputs: Inputs
    targets: NDArray[Any] | None = None  # class indices, (rows, targets) numbers, or texts

    def __len__(self) -> int:
        return len(self.table)

    def take(self, positions: NDArray[np.int64]) -> "Rows":
        if isinstance(self.inputs, Items):
            inputs: Inputs = self.inputs.take(positions)
        else:
            inputs = Vectors(self.inputs.matrix[positions])
        targets = None if self.targets is None else self.targets[positions]
        return replace(self, table=self.table.take(positions), inputs=inputs, targets=targets)

    def sample(self, count: int | None, seed: int) -> "Rows":
        if count is None or count >= len(self):
            return self
        return self.take(sample(strata(self.targets, len(self)), count, seed))

    def hashes(self, labels: Sequence[str]) -> list[str]:
        """Return what identifies each row, its target included, whatever the classes' order."""
        targets: Any = [""] * len(self) if self.targets is None else self.targets.tolist()
        if self.targets is not None and self.targets.dtype.kind == "i":
            targets = [plain(labels[index]) for index in targets]
        pairs = zip(self.inputs.digests, targets, strict=True)
        return [hashlib.sha256(row + repr(each).encode()).hexdigest()[:16] for row, each in pairs]

    def digest(self, labels: Sequence[str]) -> str:
        return hashlib.sha256("".join(self.hashes(labels)).encode()).hexdigest()


def fingerprints(inputs: Inputs) -> NDArray[np.int64]:
    return inputs.digests.view(np.int64)[::2].copy()


def strata(targets: NDArray[Any] | None, rows: int) -> NDArray[np.int64]:
    if targets is None or targets.dtype == object:
        return np.zeros(rows, dtype=np.int64)
    return targets if targets.ndim == 1 else strata_of_numbers(targets[:, 0])


def read_inputs(schema: InputSchema, tables: Sequence[Table]) -> Inputs:
    """Read and join tables. Many embeddings are gathered in a mapped file, not in memory."""
    rows = sum(map(len, tables))
    is_whole = len(tables) == 1 and rows == len(tables[0].arrow)
    if schema.width is None or is_whole or 4 * rows * schema.width <= LARGEST_IN_MEMORY:
        return join([schema.read(table) for table in tables])
    matrix = scratch_array((rows, schema.width), np.float32)
    filled = 0
    for table in tables:
        for start in range(0, len(table), VECTORS_AT_ONCE):
            part = schema.read(table.take(np.arange(len(table))[start : start + VECTORS_AT_ONCE]))
            assert isinstance(part, Vectors)
            matrix[filled : filled + len(part)] = part.matrix
            filled += len(part)
    return Vectors(matrix)


class RowReader:
    """Reads further tables for a model. The options' columns apply wherever a table has them."""

    def __init__(self, manifest: Manifest, options: LabelOptions) -> None:
        self.manifest, self.options = manifest, options
        self.sources = Reader(encoding=options.encoding, decimal=options.decimal)

    def labelled(self, name: str, table: Table, *, main: bool = True) -> Rows:
        if self.manifest.task == "language-modelling":
            return self.unlabelled(name, table, main=main)
        given = self._given(table, self.options.input_column, main)
        inputs = self.manifest.inputs.read(table, given, self.label_columns(table, main=main))
        return Rows(name, table, inputs, self.targets(table, main=main))

    def targets(self, table: Table, *, main: bool = True) -> NDArray[Any]:
        manifest, columns = self.manifest, self.label_columns(table, main=main)
        if manifest.task == "classification":
            label_map = parse_label_map(self.options.label_map)
            return manifest.targets.read_classes(table, columns[0], manifest.labels, label_map)
        if manifest.task == "regression":
            return read_targets(table, columns)
        return np.array(read_texts(table, columns[0]), dtype=object)

    def unlabelled(self, name: str, table: Table, *, main: bool = False) -> Rows:
        given = self._given(table, self.options.input_column, main)
        inputs = self.manifest.inputs.read(table, given, self.manifest.targets.columns)
        return Rows(name, table, inputs)

    def label_columns(self, table: Table, *, main: bool = True) -> list[str]:
        manifest = self.manifest
        given = self._given(table, self.options.label_column, main)
        inputs = self._given(table, self.options.input_column, main) or manifest.inputs.columns
        if manifest.generation is None or given or all(map(table.find, manifest.targets.columns)):
            return manifest.targets.find_columns(table, given, inputs)
        taken = [c for name in inputs if (c := table.find(name))]
        column = guess_reference_column(table, taken or guess_input_columns(table, "text", []))
        if column is None:
            raise InputError(f"{table.name} has no reference texts. Name them with --label-column.")
        return [column]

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
        elif isinstance(entry, str) and not Path(entry).exists():
            named = NAMED.fullmatch(entry)
            name, entry = named.groups() if named else (None, entry)
        source = self.sources.open(entry)
        return name or source.name, source

    @staticmethod
    def _given(table: Table, names: list[str], main: bool) -> list[str]:
        return names if main or all(map(table.find, names)) else []


def read_groups(table: Table, name: str) -> NDArray[Any]:
    column = table.require(name, "--group-column")
    if column in table.class_names:
        values = Labels.read(table, column, {}).values
    else:
        values = [cell_text(cell) for cell in table.column(column).to_pylist()]
    spellings: dict[str, str] = {}
    groups = [spellings.setdefault(plain(each or ""), each or "(empty)") for each in values]
    if len(spellings) > MOST_GROUPS:
        raise InputError(
            f"--group-column {name} has {len(spellings)} different values, and the limit is "
            f"{MOST_GROUPS}. Choose a column of categories."
        )
    return np.array(groups, dtype=object)
