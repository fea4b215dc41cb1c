"""How a checkpoint reads rows: stored with it, so that later files are read as the first was."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import scipy
from numpy.typing import NDArray
from pydantic import BaseModel

from uqtool.data.guessing import first_named, only_one, some_cells, stand_in_columns, usually_named
from uqtool.data.inputs import Inputs, Vectors, media_items, text_items
from uqtool.data.labels import Labels, is_blank
from uqtool.data.names import LABEL_NAMES, LABEL_RANKS, normalise_name
from uqtool.data.numbers import read_numbers
from uqtool.data.readers.arrow import from_arrays
from uqtool.data.rounds import own_columns
from uqtool.data.scores import LoggedScores, readable_sample
from uqtool.data.table import Table, is_list
from uqtool.data.tabular import TableColumn, describe_column, read_columns, read_vectors
from uqtool.errors import InputError, UndecidedError
from uqtool.messages import listing, note
from uqtool.options.values import MODALITIES, Grade, Modality

WIDTH_ROWS = 101  # enough that a short first row is blamed, and not the second


class InputSchema(BaseModel, extra="forbid"):
    modality: Modality
    columns: list[str]
    encoding: list[TableColumn] = []  # for a table
    width: int | None = None  # for vectors
    scores: LoggedScores | None = None
    outputs: int | None = None  # of the model whose scores were logged
    prompting: dict[str, Any] | None = None  # the settings of a task's own reader

    @classmethod
    def describe(
        cls,
        modality: Modality,
        columns: list[str],
        fitting: list[Table],
        categorical: Sequence[str] = (),
        scores: LoggedScores | None = None,
        prompting: dict[str, Any] | None = None,
    ) -> "InputSchema":
        if modality not in MODALITIES:
            return cls(modality=modality, columns=columns, prompting=prompting)
        if scores is not None:
            found = [fitting[0].require(column, scores.option) for column in columns]
            outputs = readable_sample(fitting[0], found)[1].shape[1]
            outputs = outputs if scores.kind == "prediction" else max(2, outputs)
            return cls(modality=modality, columns=columns, scores=scores, outputs=outputs)
        most = {"text": 2, "table": len(columns)}.get(modality, 1)
        if len(columns) > most:
            raise InputError(
                f"{len(columns)} input columns were given, but {modality} inputs take at most "
                f"{most}. Pass fewer with --input-column."
            )
        schema = cls(modality=modality, columns=columns, prompting=prompting)
        if modality == "table":
            schema.encoding = [
                describe_column(fitting, column, categorical=column in categorical)
                for column in columns
            ]
        elif modality == "vector":
            schema.width = read_vectors(fitting[0].head(WIDTH_ROWS), columns[0], None).shape[1]
        return schema

    @property
    def is_tabular(self) -> bool:
        """Say whether the features are columns, each with a meaning of its own."""
        return self.modality in ("table", "scores")

    @property
    def measurements(self) -> int:
        """How many of a table's columns hold numbers."""
        return sum(column.categories is None for column in self.encoding)

    @property
    def calendar(self) -> list[int]:
        """The features that are parts of a date. They move with time, and that is no drift."""
        starts = np.cumsum([0, *(column.width for column in self.encoding)]).tolist()
        pairs = zip(starts, self.encoding, strict=False)
        return [start + at for start, column in pairs for at in range(len(column.date_parts))]

    def tree_inputs(self) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        loadings, categories = zip(*(each.tree_inputs() for each in self.encoding), strict=True)
        return scipy.linalg.block_diag(*loadings), np.concatenate(categories)

    def gap_weights(self) -> list[float]:
        """Weigh a table's features so that a row sums to 1 if it lacks most of its measurements."""
        too_many = max(self.measurements // 2 + 1, len(self.encoding) / 3) - 1e-6
        weights: list[float] = []
        for column in self.encoding:  # whose last feature marks a gap
            weights += [0.0] * (column.width - 1) + [0.0 if column.fill is None else 1 / too_many]
        return weights

    def read(self, table: Table, given: Sequence[str] = (), labels: Sequence[str] = ()) -> Inputs:
        if self.modality == "table":
            return self._read_table(table, given)
        if self.scores is not None:
            names = given or (["features"] if table.columns == ["features"] else self.columns)
            found = [table.require(name, "--input-column") for name in names]
            return Vectors(self.scores.read(table, found, self.outputs), are_scores=True)
        columns = self.find_columns(table, given, labels)
        if self.modality == "vector":
            return Vectors(read_vectors(table, columns[0], self.width))
        if self.modality == "text":
            return text_items(table, columns)
        return media_items(table, columns[0], self.modality)

    def find_columns(self, table: Table, given: Sequence[str], labels: Sequence[str]) -> list[str]:
        """Return the `given` columns, else the stored ones, else their clear stand-ins."""
        columns = [table.require(name, "--input-column") for name in given]
        if not columns:
            columns = table.find_all(self.columns)
            if len(columns) < len(self.columns):
                taken = [*table.find_all(labels), *own_columns(table)]
                columns = stand_in_columns(table, self.modality, self.columns, taken)
        if len(columns) != len(self.columns):
            raise InputError(
                f"The model was fitted on {len(self.columns)} input columns "
                f"({', '.join(self.columns)}), but {table.name} gives {len(columns)}. "
                "Name each with --input-column."
            )
        return columns

    def _read_table(self, table: Table, given: Sequence[str]) -> Vectors:
        if given and len(given) != len(self.columns):
            raise InputError(
                f"--input-column must name all {len(self.columns)} features, in the order "
                f"{', '.join(self.columns)}."
            )
        if table.columns == ["features"] and is_list(table.type("features")):
            table = _spread(table, self.columns)
        return read_columns(self.encoding, table, given or self.columns)


def _spread(table: Table, names: list[str]) -> Table:
    """Give a bare matrix the table's column names."""
    read_vectors(table, "features", len(names))  # checks the width
    matrix = np.array(table.column("features").to_pylist(), dtype=np.float64)
    return from_arrays(table.name, dict(zip(names, matrix.T, strict=True)))


class TargetSchema(BaseModel, extra="forbid"):
    columns: list[str]
    aliases: dict[str, int] = {}
    label_map: dict[str, str] = {}
    never_negative: list[str] = []  # targets, whose predictions then stop at zero
    often_zero: bool = False
    grade: Grade | Literal["given"] | None = None  # how an answer is judged
    choices: list[str] = []  # the columns among which the target names one
    settings: dict[str, Any] = {}  # whatever else a task needs to read them
    list_width: int | None = None  # of lists with a 0 or 1 for each label; 0 if they name labels

    def find_columns(self, table: Table, given: Sequence[str], inputs: Sequence[str]) -> list[str]:
        if given or len(self.columns) > 1 or all(map(table.find, self.columns)):
            columns = [table.require(name, "--label-column") for name in given or self.columns]
        else:
            # Any numbers would pass for the targets, so only one usual name stands for another.
            is_usual = normalise_name(self.columns[0]) in LABEL_NAMES or table.is_listing
            columns = [self.stand_in(table, inputs, may_guess=is_usual)]
        if len(columns) != len(self.columns):
            raise InputError(
                f"The model has {len(self.columns)} targets ({', '.join(self.columns)}), but "
                f"{len(columns)} were given. Name each with --label-column."
            )
        return columns

    def class_columns(self, table: Table, given: Sequence[str], inputs: Sequence[str]) -> list[str]:
        """One file may have a column for each class, and another one column of names."""
        if given or any(map(table.find, self.columns)):
            return [table.require(name, "--label-column") for name in given or self.columns]
        return [self.stand_in(table, inputs)]

    def are_absent(
        self, table: Table, inputs: Sequence[str], other_names: Sequence[str] = ()
    ) -> bool:
        """Say whether the rows have no labels at all: no such column, or only empty cells."""
        columns = table.find_all(self.columns)
        if not columns:
            other = first_named(table, other_names) or self._other_labels(table, inputs)
            columns = [other] if other else []
        return all(is_blank(table, column) for column in columns)

    def _other_labels(self, table: Table, inputs: Sequence[str]) -> str | None:
        taken = table.find_all(inputs)
        declared = [column for column in table.class_names if column not in taken]
        found = usually_named(table, LABEL_RANKS, taken) or declared
        return only_one(table, found, "the labels", "--label-column") if found else None

    def stand_in(self, table: Table, inputs: Sequence[str], *, may_guess: bool = True) -> str:
        """Return the labels of a table that lacks the stored column, if they are beyond doubt."""
        column = self._other_labels(table, inputs)
        lacks = f"{table.name} has no column {listing(map(repr, self.columns))}"
        if column is None:
            raise InputError(
                f"{lacks}, and so has no labels. If one of {listing(map(repr, table.columns), 20)} "
                "holds them, name it with --label-column."
            )
        if not may_guess:
            cause, cells = f"{lacks}. Another may hold the labels.", some_cells(table, column)
            raise UndecidedError(cause, {("--label-column", column): cells})
        note(f"{lacks}, so its labels are read from {column!r} (--label-column).")
        return column

    def read_classes(
        self,
        table: Table,
        columns: Sequence[str],
        classes: Sequence[str],
        label_map: Mapping[str, str],
    ) -> NDArray[np.int64]:
        labels = Labels.of(table, columns, label_map or self.label_map)
        return labels.indices(classes, self.aliases)


def read_targets(table: Table, columns: Sequence[str]) -> NDArray[np.float64]:  # (rows, targets)
    targets = np.stack([read_numbers(table, column) for column in columns], axis=1)
    if len(missing := np.argwhere(np.isnan(targets))):
        fix = "is empty. Fill the cell, or remove the row."
        table.refuse({at: f"the target {columns[each]!r} {fix}" for at, each in missing.tolist()})
    return targets
