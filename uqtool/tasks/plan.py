"""Tables read as a model reads them, and checked before any slow work: the rows to be scored."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from uqtool.data.corruptions import CORRUPTIONS
from uqtool.data.inputs import Inputs, Vectors
from uqtool.data.labels import parse_label_map
from uqtool.data.misleading import refuse_rejected_rows
from uqtool.data.overlap import FittedRowHashes
from uqtool.data.relations import Grouping
from uqtool.data.rounds import are_random
from uqtool.data.rows import Rows, read_inputs, read_segments
from uqtool.data.schema import InputSchema
from uqtool.data.sources import Reader, Source
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import note, warn
from uqtool.metrics.estimates import Array
from uqtool.options.groups import LabelOptions, ScoringOptions
from uqtool.sampling import FEWEST_SHARING_ROWS, Positions
from uqtool.storage.places import without_name
from uqtool.tasks.base import Task

RARE_VALUES = "(rare values)"
FAINTEST_ATTACK = 0.2  # pixel levels; below it, the user probably meant a share of the range


def row_hashes(task: Task, rows: Rows) -> list[str]:
    """Return what identifies each row, its target included."""
    targets = [""] * len(rows) if rows.targets is None else task.identify(rows.targets)
    pairs = zip(rows.inputs.digests, targets, strict=True)
    return [hashlib.sha256(row + repr(each).encode()).hexdigest()[:16] for row, each in pairs]


def cell_hashes(rows: Rows) -> list[str] | None:
    """Return what identifies a table's rows to any model, as each makes features of its own."""
    if not isinstance(rows.inputs, Vectors) or rows.inputs.expand is None:
        return None
    return [f"{each:016x}" for table in rows.tables for each in table.row_hashes().tolist()]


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
            labels = self.label_columns(table, main=main)
            return self.task.read_inputs(self.schema, table, given, labels)

        inputs, targets = read_inputs(read, tables, self.schema.width), None
        if self.task.schema.columns:
            label_map = parse_label_map(self.options.label_map) or self.task.schema.label_map
            parts = [(table, self.label_columns(table, main=main)) for table in tables]
            for each in parts:
                refuse_rejected_rows(*each)
            targets = np.concatenate([self.task.read_targets(*each, label_map) for each in parts])
        return Rows(name, tables, inputs, targets, self.task.strata)

    def unlabelled(self, name: str, table: Table, *, main: bool = False) -> Rows:
        given = self._given(table, self.options.input_column, main)
        inputs = self.task.read_inputs(self.schema, table, given, self.task.schema.columns)
        return Rows(name, (table,), inputs)

    def gathered(self, table: Table) -> Table:
        given = self._given(table, self.options.input_column, main=False)
        return self.task.gathered(table, given or self.schema.columns)

    def label_columns(self, table: Table, *, main: bool = True) -> list[str]:
        given = self._given(table, self.options.label_column, main)
        inputs = self._given(table, self.options.input_column, main) or self.schema.columns
        stored = self.task.schema
        if self.schema.scores and not (given or any(map(table.find, stored.columns))):
            stored.stand_in(table, inputs, may_guess=False)  # a log's `label` may be the prediction
        return self.task.label_columns(table, given, inputs)

    def named_sets(self, entries: Sequence[Any], option: str) -> dict[str, Rows]:
        """Read the sets of `--ood` or `--shift`."""
        sets: dict[str, Rows] = {}
        for entry in entries:
            name, source = self._open_named(entry)
            if name in sets:
                raise InputError(f"Two {option} sets are called {name}. Name each, as NAME=DATA.")
            table = self.gathered(source.scored_table())
            read = self.unlabelled if option == "--ood" else self.labelled
            rows = read(name, table, main=False)
            sets[name] = rows.sample(self.options.max_rows, self.options.seed)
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


@dataclass(frozen=True, kw_only=True)
class Plan:
    test: Rows
    grouping: Grouping
    ood: dict[str, Rows]
    shift: dict[str, Rows]
    segments: Array | None  # each test row's value of --group-column
    fgsm: list[float]  # in pixel levels of 255
    is_own_split: bool = False  # uqtool set the test rows apart, from one table or in folds
    is_batch: bool = False  # the test rows lack the labels that the task has
    left_out: int = 0  # test rows that were fitted on, or are related to one that was

    def testing_on(self, positions: Positions) -> "Plan":
        segments = None if self.segments is None else self.segments[positions]
        return replace(self, test=self.test.take(positions), segments=segments)

    def leaving_out(self, kept: Positions) -> "Plan":
        """Return the plan on the `kept` test rows, with the others counted as left out."""
        count = len(self.test) - len(kept)
        return replace(self.testing_on(kept), left_out=self.left_out + count) if count else self

    def without(self, seen: FittedRowHashes, *, in_test: bool) -> "Plan":
        """Leave out whatever was fitted on. Outliers, and rows to be predicted, may be related."""
        by_group = self.grouping.finds_copies

        def unseen(sets: dict[str, Rows], by_group: bool) -> dict[str, Rows]:
            kept = {name: seen.unseen(rows, by_group=by_group) for name, rows in sets.items()}
            return {n: x if len(kept[n]) == len(x) else x.take(kept[n]) for n, x in sets.items()}

        plan = replace(self, ood=unseen(self.ood, False), shift=unseen(self.shift, by_group))
        if not in_test:
            return plan
        return plan.leaving_out(seen.unseen(self.test, by_group=by_group and not self.is_batch))


def make_plan(
    reader: RowReader,
    options: ScoringOptions,
    test: Rows,
    grouping: Grouping,
    set_aside: dict[str, Table],
    coverage_by: str | None,
    *,
    is_folded: bool = False,  # the test rows are the fitting rows, of which each fold scores some
) -> Plan:
    """`set_aside` holds the outliers of --ood-label, under that label."""
    test = test if is_folded else _drawn_at_random(test)
    modality = reader.schema.modality
    if options.corrupt and modality not in CORRUPTIONS:
        raise InputError(f"--corrupt is for images and texts, not {modality} inputs. Leave it out.")
    if options.fgsm and modality != "image":
        raise InputError(f"--fgsm is for image models, not {modality} inputs. Leave it out.")
    ood = reader.named_sets(options.ood, "--ood")
    for name, table in set_aside.items():
        ood.setdefault(name, reader.unlabelled(name, table).sample(options.max_rows, options.seed))
    column = options.group_column or (coverage_by if coverage_by != "class" else None)
    shift = reader.named_sets(options.shift, "--shift")
    plan = Plan(
        test=test,
        grouping=grouping,
        ood=ood,
        shift={name: _drawn_at_random(rows) for name, rows in shift.items()},
        segments=_segments(test, column) if column else None,
        is_batch=test.targets is None and bool(reader.task.schema.columns),
        fgsm=sorted({_pixel_levels(each) for given in options.fgsm for each in given.split()}),
    )
    for rows in (test, *plan.ood.values(), *plan.shift.values()):
        _ = rows.inputs.digests  # reads every file, so that a missing one is named now
    return plan


def _drawn_at_random(rows: Rows) -> Rows:
    if (is_random := are_random(rows.tables)).all():
        return rows
    if not is_random.any():
        raise InputError(
            f"Every row of {rows.name} was chosen, so none can be scored. Give others."
        )
    note(f"{rows.name}: only the {is_random.sum():,} rows that were drawn at random are scored.")
    return rows.take(np.flatnonzero(is_random))


def _segments(rows: Rows, column: str) -> Array:
    """A value that few rows share would name those rows in the report."""
    values = read_segments(rows.tables, column, "--group-column")
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(counts[inverse] < FEWEST_SHARING_ROWS, RARE_VALUES, values)


def _pixel_levels(given: str) -> float:
    try:
        levels = float(Fraction(given) * 255) if "/" in given else float(given)
    except (ValueError, ZeroDivisionError):
        levels = 0.0
    if not 0 < levels <= 255:
        raise InputError(
            f"--fgsm {given} must be pixel levels, above 0 and up to 255: 2, or 2/255."
        )
    if levels < FAINTEST_ATTACK:
        warn(
            f"--fgsm {given} is in pixel levels of 255, so it is very faint. For that share of "
            f"the whole range, pass --fgsm {255 * levels:g}."
        )
    return levels
