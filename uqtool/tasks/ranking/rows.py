"""Queries with their candidate passages. A row is one query, however a file spreads it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from uqtool.data.guessing import first_named
from uqtool.data.inputs import Items, read_texts
from uqtool.data.labels import cell_text, label_key
from uqtool.data.lists import holds_lists, read_cells
from uqtool.data.nested import to_array
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import listing

QUERY_NAMES = ("query", "question", "anchor", "query text")
QUERY_IDS = ("query id", "qid", "question id")
PASSAGE_NAMES = (
    *("passage", "passages.passage_text", "passages", "document", "documents", "doc", "docs"),
    *("candidates", "text", "texts", "answer"),
)
LABEL_NAMES = ("label", "labels", "relevance", "relevant", "rel", "grade", "passages.is_selected")
SIDES = (r"pos(itives?)?( ctxs| passages| \d+)?", r"(hard )?neg(atives?)?( ctxs| passages| \d+)?")
WORDS = dict.fromkeys(("true", "yes", "relevant"), True) | dict.fromkeys(
    ("false", "no", "irrelevant", "not relevant"), False
)
MOST_PASSAGES = 2000


class Candidates(NamedTuple):
    query: str
    passages: tuple[str, ...]

    def __str__(self) -> str:
        return self.query


def sides_of(table: Table) -> list[list[str]]:
    """Return the columns of relevant and those of irrelevant passages, if it has both."""
    found = [[x for x in table.columns if re.fullmatch(side, label_key(x))] for side in SIDES]
    return found if all(found) else []


def find_inputs(table: Table, wanted: Sequence[str] = ()) -> list[str]:
    """Return the columns of queries and of passages: the `wanted`, or else those of usual names."""
    within = [f"{each}.passage_text" for each in wanted[1:]]  # MS MARCO's object of lists
    names = [*wanted[:1], *QUERY_NAMES], [*within, *wanted[1:], *PASSAGE_NAMES]
    if len(wanted) not in (0, 2) or None in (found := [first_named(table, x) for x in names]):
        raise InputError(
            f"{table.name} has only {listing(map(repr, table.columns), 20)}. Name its queries and "
            "then its passages, with --input-column once for each."
        )
    return list(map(str, found))


def by_query(table: Table, inputs: Sequence[str]) -> Table:
    """Return a row for each query, with lists for whatever differs among its lines."""
    if table.source is not None:
        return table
    if (sides := sides_of(table)) and not first_named(table, PASSAGE_NAMES[:-3]):
        query = first_named(table, [*inputs[:1], *QUERY_NAMES]) or "query"
        return _from_sides(table, sides, table.require(query, "--input-column"))
    query, passage = find_inputs(table, inputs)
    if holds_lists(table, passage):
        return table
    members = _lines_of_each_query(table, query)
    firsts, columns = np.array([each[0] for each in members]), {}
    order, ends = np.concatenate(members), np.cumsum([0, *map(len, members)], dtype=np.int32)
    for name in table.columns:
        cells = table.column(name).combine_chunks()
        is_shared = cells.take(order).equals(cells.take(np.repeat(firsts, np.diff(ends))))
        is_shared = is_shared and name != passage and label_key(name) not in LABEL_NAMES
        lists = pa.ListArray.from_arrays(ends, cells.take(order))
        columns[name] = cells.take(firsts) if is_shared or name == query else lists
    return replace(_with_rows(table, columns, firsts), source=table, source_rows=members)


def _lines_of_each_query(table: Table, query: str) -> list[np.ndarray]:
    """Two queries may have one wording, so an id goes first."""
    ids = first_named(table, QUERY_IDS)
    texts = read_texts(table, query)
    keys = list(zip(texts, table.column(ids).to_pylist(), strict=True)) if ids else texts
    codes = pd.factorize(pd.Series(keys, dtype=object))[0]
    return np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])


def _from_sides(table: Table, sides: list[list[str]], query: str) -> Table:
    """The relevant passages come first. Triplets repeat them on each of their query's lines."""
    members, passages, labels = _lines_of_each_query(table, query), [], []
    cells = [[read_cells(table, column) for column in side] for side in sides]
    for lines in members:
        good, bad = (
            dict.fromkeys(text for at in lines for column in side for text in _texts(column[at]))
            for side in cells
        )
        passages.append([*good | bad])
        labels.append([int(each in good) for each in passages[-1]])
    firsts, used = np.array([each[0] for each in members]), [*sides[0], *sides[1]]
    columns = {name: table.column(name).take(firsts) for name in table.columns if name not in used}
    columns |= {"passages": to_array(passages), "label": to_array(labels)}
    return replace(_with_rows(table, columns, firsts), copied=["passages"])


def _with_rows(table: Table, columns: dict[str, Any], firsts: np.ndarray) -> Table:
    rows = table.rows[firsts]
    lines = None if table.lines is None or table.parts else table.lines[rows]
    details = {"folder": table.folder, "file": table.file, "item_names": table.class_names}
    records = table.record_numbers()[firsts]
    return Table.of(table.name, pa.table(columns), lines=lines, records=records, **details)


def _texts(cell: Any) -> list[str]:
    items = [] if cell is None else cell if isinstance(cell, list) else [cell]
    texts = (x.get("text") if isinstance(x, dict) else x for x in items)
    return ["" if each is None else str(each).strip() for each in texts]


def read_candidates(table: Table, columns: Sequence[str]) -> Items:
    query, passage = find_inputs(table, columns)
    lists = [tuple(_texts(cell)) for cell in read_cells(table, passage)]
    rule = f"must list 1 to {MOST_PASSAGES:,} passages for its query. Remove it, or cut the list."
    if wrong := [at for at, each in enumerate(lists) if not any(each) or len(each) > MOST_PASSAGES]:
        table.refuse(dict.fromkeys(wrong, f"{passage!r} {rule}"))
    rows = list(map(Candidates, read_texts(table, query), lists))
    return Items("candidates", len(table), rows.__getitem__, table.where)


def read_grades(table: Table, column: str, renamed: dict[str, str]) -> list[tuple[bool, ...]]:
    """A grade above 0 is relevant."""
    names, found, problems = table.item_names.get(column), [], {}
    for at, cell in enumerate(read_cells(table, column)):
        texts = [cell_text(x) or "" for x in (cell if isinstance(cell, list) else [cell])]
        texts = [
            names[int(x)] if names and x.isdigit() and label_key(names[int(x)]) in WORDS else x
            for x in texts
        ]
        keys = [renamed.get(each, each) for each in texts]
        grades = [
            float(x) > 0 if x.lstrip("-").isdigit() else WORDS.get(label_key(x)) for x in keys
        ]
        if None in grades:
            problems[at] = (
                f"{column!r} has {texts[grades.index(None)]!r} for this query. Give each passage a "
                "whole number, which is 0 if it is irrelevant; or pass --label-map GRADE=1."
            )
        found.append(tuple(map(bool, grades)))
    if problems:
        table.refuse(problems)
    return found
