"""The rows of several files as one table, in the columns of the first."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uqtool.data.labels import cell_text, distinct_names, names_in
from uqtool.data.numbers import numeric_share, read_numbers, unambiguous
from uqtool.data.rounds import RANDOM, SAMPLING, own_columns
from uqtool.data.table import Table, is_list, is_text
from uqtool.errors import InputError
from uqtool.messages import listing, note, warn

IN_DOUBT = r"\d[.,]\d{3}\D*$"  # a decimal mark, or a mark of thousands


def joined(tables: Sequence[Table]) -> Table:
    first, *others = tables
    if not others:
        return first
    for table in others:
        _compare_columns(first, table)
    columns: dict[str, pa.ChunkedArray] = {}
    class_names: dict[str, list[str]] = {}
    # Without its mark, a chosen row would be scored.
    marks = [own[0] for table in others if (own := own_columns(table)) and not first.find(own[0])]
    for name in [*first.columns, *marks[:1]]:
        found = [(table, column) for table in tables if (column := table.find(name))]
        names = [table.class_names.get(column) for table, column in found]
        share_names = all(each == names[0] for each in names)
        if share_names and names[0]:
            class_names[name] = names[0]
        cells = _alike(name, found, by_name=not share_names)
        kind = cells[0].type
        for at, table in enumerate(tables):
            if not table.find(name):
                cells.insert(at, pa.chunked_array([pa.nulls(len(table), kind)]))
        columns[name] = pa.chunked_array([chunk for each in cells for chunk in each.chunks], kind)
    return Table.of(
        " + ".join(table.name for table in tables),
        pa.table(columns),
        class_names=class_names,
        media=first.media,
        decimal=first.decimal,
        parts=tuple(tables),
    )


def _compare_columns(first: Table, table: Table) -> None:
    ours, theirs = ([c for c in x.columns if c not in own_columns(x)] for x in (first, table))
    lacking = [column for column in ours if not table.find(column)]
    if 2 * len(lacking) >= len(ours):
        raise InputError(
            f"{table.name} has no {listing(map(repr, lacking))}, so its rows cannot join those of "
            f"{first.name}. Give the files the same columns."
        )
    if lacking:
        warn(f"{table.name} has no {listing(map(repr, lacking))}, so those cells count as empty.")
    if bool(own_columns(first)) != bool(own_columns(table)):
        note(
            f"{(table if own_columns(first) else first).name} has no {SAMPLING!r}, so its rows are "
            f"never scored. If they were drawn at random, add that column, with {RANDOM!r} in it."
        )
    if extra := [column for column in theirs if not first.find(column)]:
        warn(f"{table.name}: left out, as {first.name} lacks them: {listing(map(repr, extra))}.")


def _alike(name: str, found: list[tuple[Table, str]], *, by_name: bool) -> list[pa.ChunkedArray]:
    """Return each file's cells under one type. Only its own file says what a cell means."""
    declared = next((t.class_names[c] for t, c in found if c in t.class_names), None)
    cells = [
        _named(table, column, declared) if by_name else _settled(table, column)
        for table, column in found
    ]
    kinds = {each.type for each in cells}
    if len(kinds) == 1 and not any(column in table.item_names for table, column in found):
        return cells
    if all(map(is_list, kinds)):
        if any(c in table.item_names or is_text(table.type(c).value_type) for table, c in found):
            return [_named_items(table, column) for table, column in found]
        return [each.cast(pa.large_list(pa.float32()), safe=False) for each in cells]
    if any(kind.num_fields or pa.types.is_binary(kind) for kind in kinds):
        raise InputError(
            f"{name!r} holds {listing(sorted(map(str, kinds)))} in different files, so they cannot "
            "be joined. Save them alike."
        )
    return [_texts(each.to_pylist()) for each in cells]


def _named(table: Table, column: str, declared: list[str] | None) -> pa.ChunkedArray:
    """Spell class ids as names. A file with no names of its own has those of the one with some."""
    names = distinct_names(table.class_names.get(column) or declared or [])
    by_id: dict[str | None, str | None] = {str(at): each for at, each in enumerate(names)}
    if column in table.class_names:
        by_id["-1"] = None
    else:
        by_id = {key: each for key, each in by_id.items() if key not in names}
    texts = map(cell_text, table.column(column).to_pylist())
    return _texts([by_id.get(text, text) for text in texts])


def _named_items(table: Table, column: str) -> pa.ChunkedArray:
    cells = [cell and names_in(table, column, cell) for cell in table.column(column).to_pylist()]
    return pa.chunked_array([cells], pa.large_list(pa.string()))


def _settled(table: Table, column: str) -> pa.ChunkedArray:
    cells = table.column(column)
    if not is_text(cells.type) or not pc.any(pc.match_substring_regex(cells, IN_DOUBT)).as_py():
        return cells
    if numeric_share(table, column) < 1:
        return cells
    return _texts([int(x) if x.is_integer() else x for x in read_numbers(table, column).tolist()])


def _texts(cells: list[object]) -> pa.ChunkedArray:
    texts = [
        None if cell is None or (isinstance(cell, float) and np.isnan(cell)) else unambiguous(cell)
        for cell in cells
    ]
    return pa.chunked_array([texts], pa.string())
