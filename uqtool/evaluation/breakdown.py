"""Where and when a model does worst: by period, by slice of a column, and an outlier's columns."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import stdtr

from uqtool.data.dates import holds_dates, read_dates
from uqtool.data.inputs import Vectors
from uqtool.data.rows import Rows
from uqtool.data.table import Table, is_text
from uqtool.errors import InputError
from uqtool.heads.predictions import as_array
from uqtool.messages import recording
from uqtool.metrics.estimates import Array, Frame, share, some
from uqtool.metrics.summary import summarise
from uqtool.predictor.predictor import Predictor
from uqtool.sampling import numbered
from uqtool.tasks.base import Task
from uqtool.tasks.results import Scored

PERIODS = {"h": "hour", "D": "day", "W": "week", "M": "month", "Q": "quarter", "Y": "year"}
MOST_PERIODS, FEWEST_PERIODS, FEWEST_ROWS = 30, 3, 20
FIFTHS = ("lowest", "second lowest", "middle", "second highest", "highest")
MOST_ROWS, MOST_COLUMNS, MOST_VALUES = 20_000, 200, 50
TRIED_SLICES, FALSE_ALARMS = 3, 0.05
NOTABLE = 0.1  # of the other rows' NLL, or of 1 nat if that is less
EXPLAINED_ROWS, NAMED_COLUMNS, SCORE = 50, 3, "mahalanobis"


def over_time(task: Task, rows: Rows, scored: Scored, column: str | None, seed: int) -> Any:
    """Return the figures for each calendar period that has enough rows, if the rows have dates."""
    if (dated := _dates(rows.tables, column)) is None:
        return None
    column, dates = dated
    for code, unit in PERIODS.items():
        places, periods = pd.factorize(dates.to_period(code), sort=True)
        large = np.flatnonzero((counts := np.bincount(places[places >= 0])) >= FEWEST_ROWS)
        if FEWEST_PERIODS <= len(large) <= MOST_PERIODS and counts[large].sum() > 0.8 * len(rows):
            figures = [
                {"start": periods[at].start_time.isoformat(), "rows": int(counts[at])}
                | _figures(task, rows, scored, places == at, seed)
                for at in large
            ]
            return {"column": column, "period": unit, "figures": figures}
    return None


def _dates(tables: Sequence[Table], named: str | None) -> tuple[str, pd.DatetimeIndex] | None:
    """Of several columns of dates, only the fit's own is known to say when a row came."""
    if named and all(each.find(named) for each in tables):
        found = [named] if holds_dates(tables[0], str(tables[0].find(named))) else []
    else:
        found = [x for x in tables[0].columns[:MOST_COLUMNS] if holds_dates(tables[0], x)]
    with suppress(InputError), recording(quiet=True, silent=True):
        if len(found) == 1:
            seconds = [read_dates(each, each.require(found[0], ""))[0] for each in tables]
            return found[0], pd.to_datetime(np.concatenate(seconds), unit="s", errors="coerce")
    return None


def _figures(task: Task, rows: Rows, scored: Scored, inside: Array, seed: int) -> dict[str, Any]:
    groups, found = some(scored.groups, inside), {}
    if rows.targets is not None or not task.schema.columns:
        frame = {key: each[inside] for key, each in scored.frames["fitted"].items()}
        wording, every = task.wording({}), task.statistics(frame)
        performance = next((x for x in wording.performance if x in every), task.primary)
        calibration = wording.ece if wording.ece in every else "nll"
        wanted = {x: every[x] for x in (performance, calibration, wording.coverage) if x in every}
        found = summarise({"": frame}, lambda _: wanted, seed, groups).metrics[""]
    if scored.flagged is not None:
        found["flagged"] = share(scored.flagged[inside], groups)
    return found


class Slice(NamedTuple):
    column: str
    part: str  # says which rows, and quotes no cell
    cells: str
    inside: Array


def worst_slices(
    task: Task, rows: Rows, scored: Scored, hashes: list[str], labels: Sequence[str]
) -> list[dict[str, Any]]:
    """One half of the rows proposes slices with a high NLL. The other confirms and measures them.

    The halves go by the rows' content, so their order does not matter, and a group stays in one.
    """
    order = np.argsort(hashes, kind="stable")[:MOST_ROWS]
    if len(order) < 8 * FEWEST_ROWS or len(rows.tables) > 1:
        return []
    losses = _losses(task, {key: each[order] for key, each in scored.frames["fitted"].items()})
    groups = np.arange(len(order)) if scored.groups is None else numbered(scored.groups[order])
    proposes, table, best = groups % 2 == 0, rows.tables[0].take(order), []
    left_out = {*map(table.find, labels), *table.media}
    for column in [x for x in table.columns if x not in left_out][:MOST_COLUMNS]:
        small = (x for x in _slices(table, column) if x.inside.mean() <= 0.5)
        every = [(_excess(losses, x.inside, groups, proposes), x) for x in small]
        best += sorted(every, key=lambda each: each[0]["chance"])[:1]
    tried = [x for first, x in sorted(best, key=lambda x: x[0]["chance"]) if first["chance"] < 0.05]
    confirmed = []
    for each in tried[:TRIED_SLICES]:
        found = _excess(losses, each.inside, groups, ~proposes)
        is_real = found.pop("chance") < FALSE_ALARMS / len(tried[:TRIED_SLICES])
        if is_real and found["nll"] - found["others"] > NOTABLE * min(abs(found["others"]), 1):
            confirmed.append(
                {"column": each.column, "part": each.part, "cells": each.cells} | found
            )
    return confirmed


def _losses(task: Task, frame: Frame) -> Array:  # (rows, 2): the summed NLL, and of how many units
    columns = task.statistics(frame)["nll"].columns.astype(np.float64)
    if "nll" in frame:  # else it is a mean over a row's words, boxes or tokens
        return np.column_stack([columns.mean(axis=1), np.ones(len(columns))])
    return columns


def _slices(table: Table, column: str) -> Iterator[Slice]:
    kind = table.type(column)
    if not (is_text(kind) or pa.types.is_primitive(kind)):
        return
    cells = table.column(column).to_pandas()
    if cells.isna().any():
        yield Slice(column, "its empty cells", "empty", cells.isna().to_numpy())
    counts = cells.value_counts()
    numbers = pd.to_numeric(cells, errors="coerce") if is_text(kind) else cells
    is_number = pd.api.types.is_numeric_dtype(numbers) and numbers.count() > 0.9 * cells.count()
    if len(counts) <= 2 * len(FIFTHS) or (not is_number and counts.iloc[0] >= 2 * FEWEST_ROWS):
        for rank, value in enumerate(counts.index[:MOST_VALUES], start=1):
            suffix = "th" if rank // 10 == 1 else {1: "st", 2: "nd", 3: "rd"}.get(rank % 10, "th")
            part = "its commonest value" if rank == 1 else f"its {rank}{suffix} commonest value"
            yield Slice(column, part, str(value), (cells == value).to_numpy(dtype=bool))
    elif is_number or is_text(kind):
        values, what = (numbers, "") if is_number else (cells.str.len(), " by length")
        fifths = np.ceil(len(FIFTHS) * values.rank(pct=True).to_numpy())
        values, unit = values.to_numpy(), "" if is_number else " characters"
        for at, name in enumerate(FIFTHS, start=1):
            if (inside := fifths == at).any():
                ends = f"{values[inside].min():.4g} to {values[inside].max():.4g}{unit}"
                yield Slice(column, f"its {name} fifth{what}", ends, inside)


def _excess(losses: Array, inside: Array, groups: Array, half: Array) -> dict[str, Any]:
    """Test, by whole groups, whether the slice's NLL is above the other rows'."""
    sides, influence, means = (inside & half, ~inside & half), np.zeros(len(inside)), []
    counts = [np.count_nonzero(np.bincount(groups[each])) for each in sides]
    if min(x.sum() for x in sides) < FEWEST_ROWS or min(counts) < 3:
        return {"chance": 1.0}
    for sign, side in zip((1, -1), sides, strict=True):
        total, units = losses[side].sum(axis=0)
        means.append(total / max(units, 1))
        influence[side] = sign * (losses[side, 0] - means[-1] * losses[side, 1]) / max(units, 1)
    freedom = min(counts) - 1
    error = np.sqrt(np.square(np.bincount(groups, influence)).sum() * (freedom + 1) / freedom)
    # The upper tail of Student's t.
    chance = stdtr(freedom, (means[1] - means[0]) / error) if error > 0 else 1.0
    found = {"chance": chance, "nll": means[0], "others": means[1], "share": inside.mean()}
    return {key: float(each) for key, each in found.items()} | {"rows": int(sides[0].sum())}


def unusual_columns(predictor: Predictor, rows: Rows, scored: Scored) -> dict[int, list[str]]:
    """Return, for the strangest flagged rows, the columns that make each so.

    Those are the columns whose usual value, in place of the row's own, lowers its score most.
    """
    schema, detector = predictor.schema, predictor.detector
    if not (schema and schema.modality == "table" and detector) or scored.flagged is None:
        return {}
    order = np.argsort(-scored.frames["fitted"]["ood_score"], kind="stable")[:EXPLAINED_ROWS]
    if not len(order := order[scored.flagged[order]]) or len(schema.encoding) > MOST_COLUMNS:
        return {}
    inputs, distances = rows.inputs.take(order), detector.distances.last
    assert isinstance(inputs, Vectors)
    if inputs.matrix.shape[1] != len(distances.centre):  # the task reads features of its own
        return {}
    owners = np.repeat(np.arange(len(schema.encoding)), [x.width for x in schema.encoding])
    centre, found = as_array(distances.centre), {}
    for row, cells in zip(order.tolist(), inputs.matrix, strict=True):
        is_replaced = np.arange(len(schema.encoding) + 1)[:, None] == owners
        changed = np.where(is_replaced | np.isnan(cells), centre, cells)
        scores = as_array(detector({}, distances.centre.new_tensor(changed), {}, SCORE)[SCORE])
        drops = scores[-1] - scores[:-1]
        drops[owners[np.isnan(cells)]] = np.inf  # a gap that the fit never met
        best = np.argsort(-drops, kind="stable")[:NAMED_COLUMNS]
        found[row] = [schema.encoding[at].name for at in best if drops[at] >= drops.max() / 2 > 0]
    return found
