"""Class labels as users write them, and their place in a list of classes."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from uqtool.data.lists import one_each
from uqtool.data.names import LABEL_NAMES, normalise_name
from uqtool.data.numbers import is_gap, is_number, parse
from uqtool.data.table import Table
from uqtool.errors import InputError, UndecidedError
from uqtool.messages import listing, warn

COMMONEST_NEW_CLASS = 0.2  # as a share of the scored rows
MOST_SPELLINGS = 20  # of 0 and 1 in one column, stray cells included
_PAIRS = {  # negative, then positive
    *(("0", "1"), ("-1", "1"), ("-1", "+1"), ("label 0", "label 1"), ("false", "true")),
    *(("no", "yes"), ("n", "y"), ("negative", "positive"), ("neg", "pos")),
}


def cell_text(cell: object) -> str | None:
    """Return a cell as a label: `1.0` is 1, while `007` and `NA` stay as they are."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return None
    text = str(cell).strip()
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", text):  # as numpy.savetxt or Excel writes it
        text = str(float(text))
    whole = re.fullmatch(r"(-?(?:0|[1-9]\d*))(?:\.0+|,00?)", text)
    return (whole[1] if whole else text) or None


def label_key(name: str) -> str:
    """Return the form in which labels are compared: plain, and without a closing full stop."""
    return re.sub(r"(?<=\w)\.$", "", normalise_name(name))


def natural_order(name: str) -> list[tuple[int, int, str]]:
    """Sort key under which 2 comes before 10."""
    parts = re.split(r"(^-\d{1,18}|\d{1,18})", normalise_name(name), flags=re.ASCII)
    return [(0, int(p), p) if index % 2 else (1, 0, p) for index, p in enumerate(parts) if p]


def distinct_names(names: Iterable[str]) -> list[str]:
    """ImageNet has two classes called crane. The second is told apart by its index."""
    seen: set[str] = set()
    result = []
    for index, name in enumerate(names):
        result.append(f"{name} ({index})" if name in seen else name)
        seen.add(name)
    return result


def parse_label_map(entries: Sequence[str]) -> dict[str, str]:
    label_map: dict[str, str] = {}
    for entry in entries:
        # The equals sign of a label such as <=50K belongs to it.
        given, *rest = (part.strip() for part in re.split(r"(?<![<>])=", entry, maxsplit=1))
        if not (given and rest and rest[0]):
            raise InputError(
                f"--label-map {entry} must be LABEL=CLASS, such as pos=POSITIVE. "
                "Repeat the option for each label."
            )
        if label_map.setdefault(cell_text(given) or given, rest[0]) != rest[0]:
            raise InputError(f"--label-map gives {given!r} two classes. Keep one.")
    return label_map


@dataclass(frozen=True)
class Labels:
    table: Table
    column: str
    values: list[str | None]  # None for a row with no label
    declared: list[str] | None  # the source's own list of classes, in the order of its ids

    @classmethod
    def of(cls, table: Table, columns: Sequence[str], label_map: Mapping[str, str]) -> "Labels":
        """Read one column of labels, or a column of 0 and 1 for each class."""
        if len(columns) == 1:
            return cls.read(table, columns[0], label_map)
        marks = np.column_stack([read_marks(table, column) for column in columns])
        if len(wrong := np.flatnonzero(~is_one_hot(marks) & ~np.isnan(marks).all(axis=1))):
            raise InputError(
                f"{table.where(wrong[0])}: exactly one of {listing(columns)} must be 1, and the "
                "others 0. Correct the row, or fit with --task multi-label."
            )
        ids = np.full(len(table.arrow), -1)
        ids[table.rows] = np.where(is_one_hot(marks), np.nan_to_num(marks).argmax(axis=1), -1)
        name = f"one of {listing(columns)}"
        arrow, names = table.arrow.append_column(name, [ids]), {name: without_prefix(columns)}
        return cls.read(replace(table, arrow=arrow, class_names=names), name, label_map)

    @classmethod
    def read(cls, table: Table, column: str, label_map: Mapping[str, str]) -> "Labels":
        if (cells := one_each(table, column)) is None:
            if pa.types.is_nested(table.type(column)):
                raise InputError(
                    f"{table.name}: {column!r} holds several values a row, and this task has one "
                    "class a row. Choose another --label-column."
                )
            cells = table.column(column).to_pylist()
        names = table.class_names.get(column) or table.item_names.get(column)
        declared = distinct_names(names) if names else None
        loose = {label_key(given): wanted for given, wanted in label_map.items()}

        def rename(*spellings: str) -> str:
            exact = (label_map[each] for each in spellings if each in label_map)
            # Mapping `a` must leave `A` alone where both are in use.
            near = (
                loose[label_key(each)]
                for each in spellings
                if label_key(each) in loose and not label_map.keys() & _spellings(each, texts)
            )
            return next(exact, None) or next(near, spellings[0])

        texts = {cell: cell_text(cell) for cell in set(cells)}
        written = [text for text in texts.values() if not is_gap(text)]
        if 1 < len(written) < len(texts) and all(is_number(str(each)) for each in written):
            kept = {"none", "-", *map(normalise_name, label_map)}  # which may well be classes
            texts = {
                c: None if is_gap(x) and str(x).lower() not in kept else x for c, x in texts.items()
            }
        if declared is not None:
            declared = [rename(name, str(index)) for index, name in enumerate(declared)]
            named: dict[object, str | None] = dict(enumerate(declared))
            if unknown := [c for c, text in texts.items() if c not in named and text and c != -1]:
                raise InputError(
                    f"{table.where(cells.index(unknown[0]))}: {column!r} is {unknown[0]!r}, but "
                    f"the file's classes have the ids 0 to {len(declared) - 1}. Correct the row."
                )
        elif set(texts.values()) == {"-1"}:
            named = dict.fromkeys(texts)
        else:
            named = {cell: text and rename(text) for cell, text in texts.items()}
        return cls(table, column, [named.get(cell) for cell in cells], declared)

    @property
    def is_empty(self) -> bool:
        return all(value is None for value in self.values)

    def complete(self) -> list[str]:
        if self.is_empty:
            raise InputError(
                f"{self.table.name} is unlabelled: every {self.column!r} is empty or -1. Use a "
                "split that has labels, or `uqtool predict` for these rows."
            )
        if None in self.values:
            raise InputError(
                f"{self.table.where(self.values.index(None))}: {self.column!r} is empty, NA or -1 "
                f"({self.values.count(None)} such rows). "
                "Label the row, or remove it."
            )
        return [value for value in self.values if value is not None]

    def indices(self, classes: Sequence[str], aliases: Mapping[str, int]) -> NDArray[np.int64]:
        """Return each row's class, or the count of classes for a rare label that is none of them.

        `aliases` are other names for classes, by `label_key`.
        """
        values = self.complete()
        find, counts = ClassFinder(classes, aliases), Counter(values)
        self._refuse_shared_names(values, classes)
        found = {value: find(value) for value in counts}
        unknown = Counter({value: counts[value] for value in counts if found[value] is None})
        for value, count in unknown.most_common(1):
            # A class this common would have been among the fitting rows, under another name.
            if count > COMMONEST_NEW_CLASS * len(values) or 2 * unknown.total() > len(values):
                raise InputError(
                    f"{self.table.where(values.index(value))}: the model has no class {value!r}. "
                    f"Its classes are {listing(classes)}. Correct the file, or pass "
                    f"--label-map {shlex.quote(value)}=CLASS."
                )
            warn(
                f"{self.table.name}: {unknown.total():,} rows have a label that is none of the "
                "model's classes, and count as errors (--label-map).",
                cells=f"They have {listing(map(repr, unknown), 4)}.",
            )
        places = {x: len(classes) if at is None else at for x, at in found.items()}
        return np.array([places[value] for value in values], dtype=np.int64)

    def _refuse_shared_names(self, values: list[str], classes: Sequence[str]) -> None:
        if self.declared is not None:  # these came as ids
            return
        written = set(values)
        for index, name in enumerate(classes):
            bare = name.removesuffix(f" ({index})")
            if bare != name and bare in written and bare in classes and name not in written:
                raise InputError(
                    f"{self.table.where(values.index(bare))}: the model has two classes called "
                    f"{bare!r}. Write '{bare} ({classes.index(bare)})' or {name!r}, or give ids."
                )


def is_blank(table: Table, column: str) -> bool:
    """Say whether no row has a label in this column. An empty list is a label: none."""
    if pa.types.is_nested(table.type(column)):
        return table.column(column).null_count == len(table)
    return Labels.read(table, column, {}).is_empty


def read_marks(table: Table, column: str) -> NDArray[np.float64]:
    """Return 0 or 1 for each cell, NaN for an empty one, and 2 for anything else."""
    cells = table.column(column)
    if cells.type.num_fields or len(cells.unique()) > MOST_SPELLINGS:
        return np.full(len(table), 2.0)
    marks = {cell: _mark(cell_text(cell)) for cell in cells.unique().to_pylist()}
    return np.array([marks.get(cell, np.nan) for cell in cells.to_pylist()], dtype=np.float64)


def _mark(text: str | None) -> float:
    if text is None:
        return np.nan
    value = {"false": 0.0, "true": 1.0}.get(text.lower(), parse(text, "point"))
    return value if value in (0, 1) else 2.0


def is_one_hot(marks: NDArray[np.float64]) -> NDArray[np.bool_]:  # (rows, columns) -> (rows,)
    return np.nansum(marks, axis=1) == 1


def without_prefix(columns: Sequence[str]) -> list[str]:
    """`get_dummies` calls the class cat label_cat."""
    prefixes, _, names = zip(*(column.partition("_") for column in columns), strict=True)
    is_a_label = len(set(prefixes)) == 1 and normalise_name(prefixes[0]) in (*LABEL_NAMES, "is")
    return list(names if is_a_label and all(names) else columns)


def _spellings(name: str, texts: Mapping[object, str | None]) -> set[str]:
    return {text for text in texts.values() if text and label_key(text) == label_key(name)}


class ClassFinder:
    """Finds a class by its exact name, else whatever its case and spaces, else by an alias."""

    def __init__(self, classes: Sequence[str], aliases: Mapping[str, int]) -> None:
        self.exact = {name: index for index, name in enumerate(classes)}
        counts = Counter(map(label_key, classes))
        unique = {
            label_key(n): index for n, index in self.exact.items() if counts[label_key(n)] == 1
        }
        numbered = {label_key(f"{name} ({index})"): index for name, index in self.exact.items()}
        self.loose = {**numbered, **aliases, **unique}  # as `distinct_names` tells two apart

    def __call__(self, label: str) -> int | None:
        return self.exact.get(label, self.loose.get(label_key(label)))


def classes_in(parts: Sequence[Labels]) -> list[str]:
    """Return the classes that have rows: in the source's own order, or else in natural order."""
    counts = Counter(value for part in parts for value in part.complete())
    if (declared := parts[0].declared) is not None and counts.keys() <= set(declared):
        return list(dict.fromkeys(name for name in declared if name in counts))
    spellings: dict[str, list[str]] = {}
    for name, _ in counts.most_common():
        spellings.setdefault(label_key(name), []).append(name)
    if merged := [" = ".join(map(repr, each)) for each in spellings.values() if len(each) > 1]:
        warn(
            "Labels that differ only in case, spaces or a full stop count as one class: "
            f"{listing(merged, 4)}. "
            "If they are different classes, rename one with --label-map."
        )
    if {"-1", "0", "1", "2"} <= counts.keys() and "-2" not in counts:
        raise UndecidedError(
            f"{counts['-1']:,} rows have the label -1, beside ids from 0. If it means no label, "
            "remove those rows. Else it may mark outliers, or a class.",
            {("--ood-label=-1",): "outliers", ("--label-map=-1=other",): "a class"},
        )
    return sorted((each[0] for each in spellings.values()), key=natural_order)


def usual_positive(classes: Sequence[str]) -> int | None:
    """Return the positive one of two classes whose names say which it is, as 0 and 1 do."""
    pair = tuple(map(label_key, classes))
    return 1 if pair in _PAIRS else 0 if pair[::-1] in _PAIRS else None


def names_in(table: Table, column: str, items: list[Any]) -> list[str | None]:
    """Return one cell's items as labels, by name where the file names its ids."""
    names = table.item_names.get(column, ())
    return [
        names[each] if isinstance(each, int) and 0 <= each < len(names) else cell_text(each)
        for each in items
    ]
