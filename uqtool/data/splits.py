"""Giving rows their roles: some to fit and validate on, and others that only the report sees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from uqtool.data.guessing import first_named
from uqtool.data.labels import Labels, cell_text, is_blank
from uqtool.data.names import LABEL_NAMES, normalise_name
from uqtool.data.relations import Grouping, relate, relations_of
from uqtool.data.sources import WHOLE, Reader, Source
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import listing, note, warn
from uqtool.options.groups import FittingOptions, LabelOptions
from uqtool.options.values import Decimal
from uqtool.sampling import sample, split

TEST_SHARE = 0.2
MOST_TEST_ROWS = 50_000  # of a split that uqtool makes
FEWEST_ROWS = 10  # to split
FEWEST_NAMED_GROUPS = 4  # two to test on, and two to fit and validate
FEWEST_FOLDED_GROUPS = 3  # under --folds, which tests on every group

Strata = Callable[[Table], Any]


class Origin(BaseModel, extra="forbid", frozen=True):
    """Where rows came from, in enough detail to read them again."""

    name: str
    address: str | None = None  # None for data that was in memory
    addresses: list[str] = []  # of several sources that were joined
    split: str
    labels_file: str | None = None
    encoding: str | None = None
    decimal: Decimal | None = None


@dataclass(frozen=True, kw_only=True)
class Splits:
    fitting: list[Table]
    test: list[Table]  # none under --folds; in a fold, perhaps several
    origin: Origin  # of the test rows
    words: str
    outliers: dict[str, Table]  # the test rows with --ood-label, under that label
    set_aside: Sequence[Table] = ()  # the rows with --ood-label that would have been fitted on
    is_made: bool = False  # from one table, and so free to be made again


def open_labelled(data: Any, options: LabelOptions) -> Source:
    reader = Reader(encoding=options.encoding, decimal=options.decimal)
    source = reader.open(data, fitting=isinstance(options, FittingOptions))
    return source if options.labels is None else with_labels(source, options.labels, options)


def origin_of(source: Source, split_name: str, options: LabelOptions, labels: str | None) -> Origin:
    return Origin(
        name=source.name,
        address=source.address,
        addresses=list(source.addresses),
        split=split_name,
        labels_file=labels and str(Path(labels).expanduser().resolve()),
        encoding=options.encoding,
        decimal=options.decimal,
    )


def with_labels(source: Source, file: str, options: LabelOptions | Origin) -> Source:
    if len(source.splits) > 1 or source.addresses:
        kind = "files" if source.addresses else "splits"
        raise InputError(f"--labels goes with one file, and {source.name} has several {kind}.")
    table = source.scored_table()
    reader = Reader(encoding=options.encoding, decimal=options.decimal)
    labels = reader.open(file).scored_table()
    columns = {name: labels.column(name) for name in labels.columns}
    if len(columns) == 1:
        ((name, cells),) = columns.items()
        has_no_header = len(labels) == len(table) - 1 and labels.lines is not None
        if has_no_header and normalise_name(name) not in LABEL_NAMES:
            cells = pa.chunked_array([[name, *map(cell_text, cells.to_pylist())]], pa.string())
        columns = {"label": cells}
        if pa.types.is_fixed_size_list(cells.type):
            matrix = np.array(cells.to_pylist())
            columns = {f"label_{index}": pa.array(each) for index, each in enumerate(matrix.T)}
    if (count := len(next(iter(columns.values())))) != len(table.arrow):
        raise InputError(
            f"{file} has {count} labels, but {table.name} has {len(table)} rows. Give one label "
            "for each row, in the same order."
        )
    arrow = table.arrow.drop_columns([name for name in columns if name in table.columns])
    for name, cells in columns.items():
        arrow = arrow.append_column(name, cells)
    joined = replace(table, arrow=arrow)
    return replace(source, splits={next(iter(source.splits)): lambda: joined})


def first_table(source: Source) -> Table:
    """Return the table from which to guess columns."""
    split_name = next((name for name in ("train", "validation") if name in source.splits), None)
    return source.splits[split_name or source.scored_split()]()


def divide(
    source: Source,
    test_data: Any,
    options: LabelOptions,
    label_columns: Sequence[str],
    strata: Strata,
    grouping: Grouping,
    *,
    folds: int | None = None,
    validation_only: bool = False,
    gather: Callable[[Table], Table] = lambda table: table,  # as was done to the source's
) -> Splits:
    """`validation_only` leaves the train split out wherever there is a validation split to use."""
    names: list[str] = [name for name in ("train", "validation", "test") if name in source.splits]
    names = names or [source.scored_split()]
    if "test" in names[1:] and _is_unlabelled(source.splits["test"](), label_columns):
        note(f"{source.name}: the test split is unlabelled, so it is not used.")
        names.remove("test")

    test: Table | None = None
    if test_data is not None:
        other = Reader(encoding=options.encoding, decimal=options.decimal).open(test_data)
        other = other.changed(gather)
        test, origin = other.scored_table(), origin_of(other, other.scored_split(), options, None)
        names = [name for name in names if name != "test"] or names
    else:
        origin = origin_of(source, names[-1], options, options.labels)
        if len(names) > 1 and not folds:
            test = source.splits[names.pop()]()
    if validation_only and "validation" in names:
        names = ["validation"]
    fitting = [source.splits[name]() for name in names]

    outliers, unfitted = {}, []
    if (label := options.ood_label) is not None:
        parts = [set_aside(table, label_columns, label) for table in fitting]
        fitting, unfitted = [known for known, _ in parts], [x for _, x in parts if len(x)]
        marked = parts[-1][1]
        if test is not None:
            test, marked = set_aside(test, label_columns, label)
        outliers = {label: marked} if len(marked) else {}
        if not (unfitted or outliers):
            raise InputError(f"No row of {source.name} has the --ood-label {label!r}.")

    if test is not None:
        *fitting, test = relate([*fitting, test], grouping)
        _warn_unless_later(fitting, test)
        scored = origin.split if test_data is None else origin.name
        words = f"{' and '.join(names).replace(WHOLE, source.name)} to fit, {scored} to test"
        splits = Splits(fitting=fitting, test=[test], origin=origin, words=words, outliers=outliers)
    else:
        if grouping.undecided:
            raise InputError(grouping.undecided)
        fitting = relate(fitting, grouping)
        _refuse_too_few(source.name, fitting, folds)
        words = f"{' and '.join(names).replace(WHOLE, 'all rows')}, in {folds} folds"
        splits = Splits(fitting=fitting, test=[], origin=origin, words=words, outliers=outliers)
        if not folds:
            count = min(round(TEST_SHARE * len(fitting[0])), MOST_TEST_ROWS)
            splits = split_table(splits, fitting[0], strata, count, options.seed)
    splits = replace(splits, set_aside=unfitted)
    if options.max_rows is None:
        return splits

    def sampled(table: Table, *, every_class: bool) -> Table:
        rows = sample(strata(table), options.max_rows, options.seed, every_class=every_class)
        return table.take(rows)

    fitting = [sampled(table, every_class=not folds) for table in splits.fitting]
    tested = [sampled(table, every_class=False) for table in splits.test]
    return replace(splits, fitting=fitting, test=tested)


def split_table(splits: Splits, table: Table, strata: Strata, held_out: int, seed: int) -> Splits:
    relations = relations_of([table])
    kept, test = split(found := strata(table), held_out, seed, relations)
    words = f"split by seed {seed}" + (", stratified" if len(set(found)) > 1 else "")
    words = words if relations.times is None else "the latest to test"
    if relations.groups is not None:
        words += ", with related rows together"
    if unused := len(table) - len(kept) - len(test):
        note(f"{unused} rows are not used, so that the test rows are both later and unrelated.")
    return replace(
        splits, fitting=[table.take(kept)], test=[table.take(test)], words=words, is_made=True
    )


def undivided(
    source: Source, options: LabelOptions, columns: Sequence[str], label: str | None
) -> Splits:
    """Return the rows to score where nothing is fitted. Those with `label` are outliers."""
    table, outliers = source.scored_table(), {}
    if label and columns:
        table, marked = set_aside(table, columns, label)
        outliers = {label: marked} if len(marked) else {}
    if options.ood_label and not outliers:
        raise InputError(f"No row of {source.name} has the --ood-label {label!r}.")
    origin = origin_of(source, source.scored_split(), options, options.labels)
    return Splits(fitting=[], test=[table], origin=origin, words="", outliers=outliers)


def set_aside(table: Table, columns: Sequence[str], label: str) -> tuple[Table, Table]:
    """Return the rows without this label, and those with it."""
    labels = Labels.of(table, [table.require(name, "--label-column") for name in columns], {})
    wanted = normalise_name(cell_text(label) or "")
    ids = map(cell_text, labels.table.column(labels.column).to_pylist())
    marked = np.array(
        [wanted in (normalise_name(n or ""), i) for n, i in zip(labels.values, ids, strict=True)]
    )
    if marked.all():
        raise InputError(f"Every row of {table.name} has the --ood-label {label!r}. Use --ood.")
    return table.take(~marked), table.take(marked)


def note_absent_classes(targets: NDArray[np.int64], classes: list[str], role: str) -> None:
    if absent := [classes[index] for index in np.setdiff1d(np.arange(len(classes)), targets)]:
        note(
            f"No {role} row has {len(absent)} of the {len(classes)} classes: {listing(absent, 5)}."
        )


def _refuse_too_few(name: str, tables: list[Table], folds: int | None) -> None:
    rows, relations = sum(map(len, tables)), relations_of(tables)
    if rows < FEWEST_ROWS:
        raise InputError(
            f"{name} has {rows} rows, too few to both fit and test on. Give at least "
            f"{FEWEST_ROWS}; a few hundred are needed for figures that mean much."
        )
    fewest_groups = FEWEST_FOLDED_GROUPS if folds else FEWEST_NAMED_GROUPS
    if relations.groups is not None and (count := relations.groups.max() + 1) < fewest_groups:
        fix = "Pass --folds 3, or name" if count == FEWEST_FOLDED_GROUPS else "Name"
        raise InputError(
            f"--split-by leaves {count} groups, and fitting and testing need two each. {fix} a "
            "column with more values."
        )
    if relations.times is not None and np.ptp(relations.times) == 0:
        raise InputError("Every row has the same --time-column. Name another, or leave it out.")


def _warn_unless_later(fitting: list[Table], test: Table) -> None:
    before, after = relations_of(fitting).times, relations_of([test]).times
    if before is not None and after is not None and (early := int((after < before.max()).sum())):
        warn(
            f"{early} of the {len(test)} test rows are earlier than the last fitting row, so the "
            "figures may be optimistic. Give all the rows as one file, to be split by time."
        )


def _is_unlabelled(table: Table, columns: Sequence[str]) -> bool:
    if not columns:
        return False
    found = table.find_all(columns) or [first_named(table, LABEL_NAMES) or ""]
    return all(not column or is_blank(table, column) for column in found)
