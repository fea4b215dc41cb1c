"""A round of labelling: the file that `select` writes, a person fills in, and a fit reads."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from uqtool.data.labels import Labels, label_key
from uqtool.data.names import normalise_name
from uqtool.data.nested import spelt
from uqtool.data.numbers import is_number
from uqtool.data.table import SAMPLE_ROWS, Table, is_text

SAMPLING, SUGGESTED = "sampling", "suggested"
RANDOM, CHOSEN = "random", "chosen"
NO_CLASS = ("none of these", "none")  # the second, unless it may be a class
MOST_POOL_ROWS = 20_000
FEWEST_USUAL_ROWS, TYPO_LIKENESS = 5, 0.75
# A spreadsheet would run such a text, unless it gets an apostrophe. One that has any gets another.
FORMULA = r"('*(?:\s*[=+\-@＝＋－＠]|[\t\r\n]))"


def own_columns(table: Table) -> list[str]:
    """Return the columns that `select` added, which are neither inputs nor labels."""
    column = table.find(SAMPLING)
    if column is None or not is_text(table.type(column)):
        return []
    cells = table.whole(column).drop_null()[:SAMPLE_ROWS].to_pylist()
    if 2 * sum(normalise_name(each) in (RANDOM, CHOSEN) for each in cells) <= len(cells):
        return []
    return [column, *table.find_all([SUGGESTED])]


def are_random(tables: Sequence[Table]) -> NDArray[np.bool_]:
    """Mark the rows that may be scored. Beside marked rows, one with no mark may be chosen too."""
    parts = [np.zeros(0, dtype=bool)]
    for table in tables:
        if not (columns := own_columns(table)):
            parts.append(np.ones(len(table), dtype=bool))
            continue
        marks = [normalise_name(x or CHOSEN) for x in table.column(columns[0]).to_pylist()]
        fix = f"{columns[0]!r} must be {RANDOM} or {CHOSEN}, as `select` wrote it."
        table.refuse_where([each not in (RANDOM, CHOSEN) for each in marks], fix)
        parts.append(np.array(marks) == RANDOM)
    return np.concatenate(parts)


def no_class_label(table: Table, columns: Sequence[str], classes: Sequence[str]) -> str | None:
    """Return what a round calls rows of no class, if it has any. Plain `none` may be a class."""
    if not own_columns(table) or len(columns) != 1:
        return None
    written = {label_key(each) for each in Labels.read(table, columns[0], {}).values if each}
    written -= {*map(label_key, classes)} if classes else {*NO_CLASS[1:]}
    return next((each for each in NO_CLASS if each in written), None)


def refuse_typos(labels: Labels) -> None:
    """A round's labels are typed by hand, and a mistyped one would become a class."""
    spelt = [re.sub(r"\d", "", label_key(each or "")) for each in labels.values]
    counts, problems = Counter(spelt), {}
    usual = [each for each, count in counts.items() if count >= FEWEST_USUAL_ROWS]
    for at in (at for at, each in enumerate(spelt) if each and counts[each] == 1):
        # An added prefix, as in unhappy, makes another class.
        alike = [x for x in usual if abs(len(x) - len(spelt[at])) <= 1]
        if found := get_close_matches(spelt[at], alike, 1, TYPO_LIKENESS):
            problems[at] = (
                f"only this row is {labels.values[at]!r}, which is much like {found[0]!r}. Correct "
                "it, or name every class with --classes."
            )
    if problems:
        labels.table.refuse(problems)


def pool_order(table: Table, seed: int) -> NDArray[np.int64]:
    """Return the positions of a sample, in an order that every round and every fit shares."""
    return np.random.default_rng(seed).permutation(len(table))[:MOST_POOL_ROWS]


def as_csv(rows: pa.Table) -> bytes:
    """Excel takes a file for UTF-8 only if it has a byte-order mark."""

    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and re.match(FORMULA, value) and not is_number(value)
        return (
            f"'{value}" if is_formula else spelt(value) if isinstance(value, list | dict) else value
        )

    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(cell, rows.column_names))
    writer.writerows(map(cell, row.values()) for row in rows.to_pylist())
    return text.getvalue().encode("utf-8-sig", errors="replace")


def without_apostrophes(table: Table) -> Table:
    """Undo what `as_csv` did, so that the rows are the pool's again."""
    if table.separator is None or not own_columns(table):
        return table
    cells = [pc.replace_substring_regex(x, f"^'{FORMULA}", r"\1") for x in table.arrow.columns]
    names = [re.sub(f"^'{FORMULA}", r"\1", name) for name in table.columns]
    return replace(table, arrow=pa.table(cells, names))
