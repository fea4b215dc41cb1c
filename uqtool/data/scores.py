"""A model's logged outputs, read in place of the model: probabilities, logits or numbers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.special import log_softmax

from uqtool.data.lists import holds_lists
from uqtool.data.names import normalise_name
from uqtool.data.numbers import numeric_share, read_numbers
from uqtool.data.table import Table, is_list, is_text
from uqtool.data.tabular import read_vectors
from uqtool.errors import InputError, UnreadableRowsError
from uqtool.messages import note
from uqtool.options.values import LEAST_PROBABILITY

Kind = Literal["probability", "logit", "prediction"]
Matrix = NDArray[np.float64]

ABOVE_ONE_IN_PERCENT = 0.05  # of a column's rows; fewer are stray cells
MOST_ROUNDING = 0.1  # of a row's sum
TELLING_ROWS = 30
NEAR_ZERO, FAR_BELOW_ZERO, FEWEST_AT_THE_TOP = -0.5, -2, 10
SAMPLE_ROWS = 20_000


class LoggedScores(BaseModel, extra="forbid", frozen=True):
    kind: Kind
    in_percent: bool = False  # of a single column, which has no sum to tell by
    is_list: bool = False  # all in one column
    is_log: bool = False  # a single column of logits is really a log-probability

    @property
    def option(self) -> str:
        return f"--{self.kind}-column"

    @classmethod
    def describe(cls, kind: Kind, table: Table, columns: Sequence[str]) -> "LoggedScores":
        values = readable_sample(table, columns)[1]
        is_unit = len(values) >= TELLING_ROWS and values.min() >= 0 and values.max() <= 1
        if kind == "logit" and is_unit:
            raise InputError(
                f"{table.name}: every logit in {columns[0]!r} lies between 0 and 1, so they are "
                "probably probabilities. Name them with --probability-column."
            )
        is_single = kind == "probability" and values.shape[1] == 1
        return cls(
            kind=kind,
            in_percent=is_single and bool((values > 1.001).mean() >= ABOVE_ONE_IN_PERCENT),
            is_list=values.shape[1] > len(columns),
            is_log=kind == "logit" and values.shape[1] == 1 and _is_log(table, columns[0], values),
        )

    def read(self, table: Table, columns: Sequence[str], width: int | None = None) -> Matrix:
        """Return each class's log-probability, or the predicted numbers: (rows, outputs)."""
        values = _matrix(table, columns)
        if self.kind == "probability":
            values = np.log(self._probabilities(table, columns, values).clip(LEAST_PROBABILITY))
        elif self.is_log:
            problem = f"{columns[0]!r} is above 0, and so no log-probability. Correct it."
            table.refuse_where((values > 1e-6).any(axis=1), problem)
            values = np.log(np.hstack([-np.expm1(values), np.exp(values)]).clip(LEAST_PROBABILITY))
        elif self.kind == "logit":
            values = np.pad(values, ((0, 0), (int(values.shape[1] == 1), 0)))
        if width not in (None, values.shape[1]):
            raise InputError(
                f"{table.name} has scores for {values.shape[1]} outputs, where the checkpoint's "
                f"model had {width}. Give that model's scores."
            )
        return values if self.kind == "prediction" else log_softmax(values, axis=1)

    def _probabilities(self, table: Table, columns: Sequence[str], values: Matrix) -> Matrix:
        usual = readable_sample(table, columns)[1]
        if values.shape[1] > 1:
            in_percent = np.median(usual.sum(axis=1)) > 10
        else:
            in_percent = self._is_still_percent(table, columns[0], usual)
        if in_percent:
            note(f"{table.name}: the probabilities are in percent.")
            values, usual = values / 100, usual / 100
        table.refuse_where(
            ((values < -1e-6) | (values > 1 + 1e-6)).any(axis=1),
            f"a probability lies outside 0 to {'100%' if in_percent else 1}. Correct it; "
            "logits and log-probabilities go in --logit-column.",
        )
        if values.shape[1] == 1:
            return np.hstack([1 - values, values])
        totals, fix = values.sum(axis=1), "Name a column for every class, or correct the row."
        is_off = np.abs(totals - 1) > _rounding(usual)
        table.refuse_where(is_off, lambda at: f"the probabilities sum to {totals[at]:.3g}. {fix}")
        return values

    def _is_still_percent(self, table: Table, column: str, usual: Matrix) -> bool:
        """One column keeps the unit of the first file, unless its cells have a percent sign."""
        if not self.in_percent:
            return False
        cells = table.whole(column)
        if is_text(cells.type) and pc.any(pc.match_substring(cells.cast(pa.string()), "%")).as_py():
            return False
        if usual.max() <= 1 and len(usual) >= TELLING_ROWS:
            raise InputError(
                f"{table.name}: {column!r} was in percent in the fit, and now no value is above 1. "
                "If these are shares, multiply them by 100; if percentages, end each in %."
            )
        return True


def score_columns(table: Table, given: Sequence[str], option: str) -> list[str]:
    """Each of `given` is a column's name, or a pattern such as p_*."""
    columns: list[str] = []
    for name in given:
        found = []
        if table.find(name) is None and re.search(r"[*?]", name):
            pattern = name.casefold().replace("[", "[[]")
            found = [each for each in table.columns if fnmatchcase(each.casefold(), pattern)]
        numbers = [c for c in found if numeric_share(table, c) > 0.5 or holds_lists(table, c)]
        columns += numbers or found or [table.require(name, option)]
    return list(dict.fromkeys(columns))


def distinguishing_parts(columns: Sequence[str]) -> list[str]:
    """Return the names without the words that all share: p_cat and p_dog give cat and dog."""
    words = [re.findall(r"[^\W\d_]+|(?<![^\W_])-\d+|\d+|.", column) for column in columns]
    start = _shared(words)
    end = _shared([each[start:][::-1] for each in words])
    parts = ["".join(each[start : len(each) - end]).strip() for each in words]
    return parts if all(map(normalise_name, parts)) else list(columns)


def _shared(lists: list[list[str]]) -> int:
    """Return how many entries all the lists start with."""
    return len([*takewhile(lambda entries: len(set(entries)) == 1, zip(*lists, strict=False))])


def _matrix(table: Table, columns: Sequence[str]) -> Matrix:
    if len(columns) == 1 and (is_list(table.type(columns[0])) or _holds_lists(table, columns[0])):
        return _lists(table, columns[0])
    values = np.column_stack([read_numbers(table, column) for column in columns])
    empty, fix = np.isnan(values), "is empty. Fill the cell, or remove the row."
    table.refuse_where(empty.any(axis=1), lambda at: f"{columns[empty[at].argmax()]!r} {fix}")
    return values


def _holds_lists(table: Table, column: str) -> bool:
    return is_text(table.type(column)) and str(table.cell(column, 0)).lstrip().startswith("[")


def _lists(table: Table, column: str) -> Matrix:
    """A CSV file holds a list as text, with commas or, from numpy, with spaces."""
    if is_list(table.type(column)):
        read_vectors(table, column, None)  # names the rows of another length
        return np.array(table.column(column).to_pylist(), dtype=np.float64)
    rows = [re.findall(r"[^\s,;\[\]]+", cell or "") for cell in table.column(column).to_pylist()]
    width = int(np.median([len(row) for row in rows]))
    values = np.full((len(rows), width), np.nan)
    for at, row in enumerate(rows):
        with suppress(ValueError):
            values[at] = np.array(row, dtype=np.float64).reshape(width)
    problem = f"{column!r} is not a list of {width} numbers. Correct the row."
    table.refuse_where(~np.isfinite(values).all(axis=1), problem)
    return values


def readable_sample(table: Table, columns: Sequence[str]) -> tuple[Table, Matrix]:
    """Return readable rows from the whole file, so that all its splits are read alike."""
    some = table.all_rows().thinned(SAMPLE_ROWS)
    while True:
        try:
            return some, _matrix(some, columns)
        except UnreadableRowsError as error:
            some = some.take(np.delete(np.arange(len(some)), list(error.problems)))
            if not len(some):
                raise


def _is_log(table: Table, column: str, values: Matrix) -> bool:
    """Log-probabilities crowd up to 0 and stop there. Far below it, a logit means the same."""
    if values.max() > 1e-6 or "logit" in column.lower():
        return False
    is_named = re.search(r"(?i)log.?(p\b|p_|prob)", column)
    if is_named or (values > NEAR_ZERO).sum() >= FEWEST_AT_THE_TOP:
        return True
    if values.max() > FAR_BELOW_ZERO and len(values) >= TELLING_ROWS:
        raise InputError(
            f"{table.name}: {column!r} is never above 0, so it could hold logits or "
            "log-probabilities. Put logit or logprob in the column's name."
        )
    return False


def _rounding(values: Matrix) -> float:
    """Return how far a row's sum can stray, if its numbers were rounded as these seem to be."""
    steps = (10.0**-decimals for decimals in range(1, 5))
    step = next((s for s in steps if np.allclose(values / s, (values / s).round(), atol=1e-3)), 0)
    return min(MOST_ROUNDING, values.shape[1] * step / 2) + 0.005  # bfloat16 has 8 bits
