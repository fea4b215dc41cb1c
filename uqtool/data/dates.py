"""Dates and times as people write them, read as numbers that keep their order, and their parts."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from torch import Tensor

from uqtool.data.labels import cell_text
from uqtool.data.names import names_a_time
from uqtool.data.numbers import is_gap, numeric_share, read_numbers
from uqtool.data.table import Table, is_text
from uqtool.errors import InputError
from uqtool.messages import note

ORDERS = ("day first", "month first", "year first")
SAMPLE_CELLS = 50
_MARK = r" ?[./-] ?"
_SHORT = re.compile(rf"^(\D*?)(\d\d?){_MARK}(\d\d?){_MARK}(\d{{4}}|\d\d)(?!\d)")  # 31/01/2024
_MONTH_AND_YEAR = re.compile(r"(0?[1-9]|1[0-2])[./-]((?:19|20)\d\d)")
_PACKED = re.compile(r"([0-3]?\d)([0-3]\d)((?:19|20)\d\d)")  # 31012024
_NUMBER = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")  # 20240131
_TIME = re.compile(r"\d:\d\d|\dT\d")
_ZONE = re.compile(r":\d\d(\.\d+)? ?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)$")
_WEEK = re.compile(r"(\d{4})-?W(\d\d?)", re.IGNORECASE)
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_DATE = re.compile(
    rf"(\w+,? )?(\d{{4}}{_MARK}\d\d?{_MARK}\d\d?|\d\d?{_MARK}\d\d?{_MARK}(\d\d){{1,2}}|\d{{4}}-\d\d"
    rf"|(\d\d?\w{{0,2}}[ -])?({_MONTH})\w*\.?[ -](\d\d?\w{{0,2}},? )?(\d\d){{1,2}}"
    rf"|\d\d({_MONTH})(\d\d){{1,2}})(,?[ T]\d.*)?",
    re.IGNORECASE,
)

Times = NDArray[np.float64]


DatePart = Literal["hour", "weekday", "month"]
Clock = Literal["local", "zoned"]
HOUR, DAY, YEAR = 3600, 86_400, 31_556_952  # seconds


def _divided(numbers: Tensor, by: int) -> Tensor:
    """The half keeps a multiple exact where a runtime multiplies by the reciprocal instead."""
    return ((numbers.floor() + 0.5) / by).floor()


def _remainder(numbers: Tensor, by: int) -> Tensor:
    return numbers - _divided(numbers, by) * by


def _month(seconds: Tensor) -> Tensor:
    """Count from 1 March, so that a leap day ends its year. 400 years have 146,097 days."""
    day = _remainder(_divided(seconds, DAY) + 719_468, 146_097)
    year = _divided(day - _divided(day, 1460) + _divided(day, 36_524) - _divided(day, 146_096), 365)
    day = day - 365 * year - _divided(year, 4) + _divided(year, 100)
    return _remainder(_divided(5 * day + 2, 153) + 2, 12)


class Cycle(NamedTuple):
    """A part of a date that comes round again. The date itself would only grow out of range."""

    seconds: int
    of: Callable[[Tensor], Tensor]


DATE_PARTS: dict[DatePart, Cycle] = {
    "hour": Cycle(DAY, lambda seconds: _remainder(_divided(seconds, HOUR), 24)),
    "weekday": Cycle(7 * DAY, lambda seconds: _remainder(_divided(seconds, DAY) + 3, 7)),
    "month": Cycle(YEAR, _month),
}


def recurring_parts(seconds: Tensor) -> list[DatePart]:
    """Return those whose cycle the dates mostly show: a year's table has its end split off."""
    are_monthly = any((_month(seconds) != _month(seconds + x)).all() for x in (-DAY, DAY))
    return [
        name
        for name, part in DATE_PARTS.items()
        if seconds.max() - seconds.min() >= 0.6 * part.seconds
        and len(part.of(seconds).unique()) > 2  # summer time alone gives 2
        and not (are_monthly and name == "weekday")
    ]


def _written(table: Table, column: str) -> list[str]:
    texts = map(cell_text, table.head(SAMPLE_CELLS).column(column).to_pylist())
    return [text for text in texts if text and not is_gap(text)]


def holds_dates(table: Table, column: str) -> bool:
    kind = table.type(column)
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return True
    if not (is_text(kind) or pa.types.is_integer(kind)):
        return False
    cells = _written(table, column)
    if cells and names_a_time(column) and all(map(_NUMBER.fullmatch, cells)):
        return True
    return sum(bool(_DATE.fullmatch(cell)) for cell in cells) > 0.8 * len(cells)


def clock_in(text: str) -> Clock | None:
    """Say how the time of day is written, if it is."""
    return None if not _TIME.search(text) else "zoned" if _ZONE.search(text) else "local"


def clock_of(table: Table, column: str) -> Clock | None:
    clocks = set(map(clock_in, _written(table, column)))
    return "zoned" if "zoned" in clocks else "local" if "local" in clocks else None


def check_clock(table: Table, column: str, clock: Clock) -> None:
    """Refuse the rows whose time of day is written otherwise.

    Among times, a bare date is midnight, as spreadsheets write it. Alone, it lacks its hour.
    """
    cells = table.column(column)
    distinct = cells.unique().to_pylist()
    clocks = {x: clock_in(str(x).strip()) for x in distinct if not is_gap(cell_text(x))}
    allowed = (clock, None) if any(clocks.values()) else (clock,)
    if wrong := {cell for cell, each in clocks.items() if each not in allowed}:
        zone = "+01:00" if clock == "zoned" else ", with no zone"
        fix = f"write it as the fitting rows did: 2024-01-31 14:00{zone}."
        is_wrong = [cell in wrong for cell in cells.to_pylist()]
        table.refuse_where(is_wrong, f"the hour of {column!r} is a feature, so {fix}")


def dated_rows(table: Table, column: str) -> NDArray[np.bool_]:
    """Mark the rows whose cell is filled and, among dates written as text, looks like one."""
    are_written = is_text(table.type(column)) and numeric_share(table, column) < 1
    cells = map(cell_text, table.column(column).to_pylist())
    return np.array([bool(x and (not are_written or _DATE.fullmatch(x.strip()))) for x in cells])


def read_times(tables: Sequence[Table], name: str) -> Times:
    """Read the column of every table together, as one may settle the others' order of parts."""
    columns = [(table, table.require(name, "--time-column")) for table in tables]
    cells = [cell_text(cell) for t, column in columns for cell in t.column(column).to_pylist()]

    def where(text: str | None) -> str:
        places = (table.where(row) for table in tables for row in range(len(table)))
        return next(place for place, cell in zip(places, cells, strict=True) if cell == text)

    if None in cells:
        raise InputError(
            f"{where(None)}: {name!r} is empty ({cells.count(None):,} such rows). Fill the cell, "
            "or remove the row."
        )
    codes, distinct = pd.factorize(pd.Series(cells, dtype=object))
    texts = _spelt_out(list(distinct))
    if texts == list(distinct) and all(numeric_share(*each) == 1 for each in columns):
        return np.concatenate([read_numbers(*each) for each in columns])

    doubtful = next((index for index, text in enumerate(texts) if _SHORT.match(text)), None)
    orders = ORDERS[:1] if doubtful is None else ORDERS
    readings = {order: _read(texts, order) for order in orders}
    valid = {order: times for order, times in readings.items() if not np.isnan(times).any()}
    if not valid:
        best = min(readings, key=lambda order: np.isnan(readings[order]).sum())
        text = distinct[np.isnan(readings[best]).argmax()]
        like = f" like the others, which have the {best}" if _SHORT.match(text) else ""
        raise InputError(
            f"{where(text)}: {name!r} is {text!r}, which is no date{like}. Write it as 2024-01-31."
        )
    # A day taken for a year scatters the rows over decades.
    if "year first" in valid and len(valid) > 1:
        year_first = valid.pop("year first")
        if np.ptp(year_first) < min(map(np.ptp, valid.values())) / 3:
            valid = {"year first": year_first}
    valid = {order: times for order, times in valid.items() if _are_months(times)} or valid
    (order, times), *others = valid.items()
    for other, rival in others:
        ranks, rival_ranks = (np.unique(x, return_inverse=True)[1] for x in (times, rival))
        if (differs := ranks != rival_ranks).any():
            text = distinct[next(iter(np.flatnonzero(differs & (times != rival))), doubtful)]
            raise InputError(
                f"{where(text)}: {name!r} is {text!r}, which could have the {order} or the "
                f"{other}, and no other date settles it. Write the dates as 2024-01-31."
            )
    if doubtful is not None:
        how = "is ambiguous, but either order of day and month sorts the rows alike"
        note(f"{name!r} {how if others else f'has the {order}'}.")
    return times[codes]


def read_dates(table: Table, column: str, order: str | None = None) -> tuple[Times, str | None]:
    """Return seconds, NaN for an empty cell, and the order of day and month if any date has one.

    `order` settles the dates that could have either.
    """
    cells = table.column(column)
    distinct = cells.unique()
    codes, texts = pc.index_in(cells, distinct).to_numpy(), [*map(cell_text, distinct.to_pylist())]
    texts = [None if is_gap(text) else text for text in texts]
    is_empty, spelt = np.array([x is None for x in texts]), _spelt_out([x or "" for x in texts])
    is_short = np.array([bool(_SHORT.match(text)) for text in spelt])
    orders = [order, *(x for x in ORDERS[:2] if x != order)] if order else ORDERS[:2]
    readings = {each: _read(spelt, each) for each in (orders if is_short.any() else orders[:1])}
    unread = {each: np.isnan(times) & ~is_empty for each, times in readings.items()}
    valid = [each for each in readings if not unread[each].any()]
    valid = [each for each in valid if not order and _are_months(readings[each])] or valid

    def refuse(wrong: NDArray[np.bool_], fault: str) -> None:
        why = f"which {fault}. Write it as 2024-01-31, or with its time as 2024-01-31 14:00."
        table.refuse_where(wrong[codes], lambda at: f"{column!r} is {texts[codes[at]]!r}, {why}")

    if not valid:
        refuse(min(unread.values(), key=np.sum), "is no date like the others")
    if valid[1:] and order not in valid:
        first, second = (readings[each] for each in valid)
        refuse(is_short & (first != second), "could have the day or the month first")
    return readings[valid[0]][codes], valid[0] if is_short.any() else None


def _are_months(times: Times) -> bool:
    """The other reading of such dates is the first twelve days of January, year after year."""
    dates = pd.to_datetime(times[~np.isnan(times)], unit="s")
    return bool((dates.day == 1).all() and dates.year.nunique() > 1 and dates.month.nunique() > 3)


def _spelt_out(texts: list[str]) -> list[str]:
    """Rewrite the dates that would pass for numbers in another order, or for nothing."""
    for pattern, form in ((_MONTH_AND_YEAR, r"\2-\1"), (_PACKED, r"\1/\2/\3")):
        if all(map(pattern.fullmatch, texts)):
            return [pattern.sub(form, text) for text in texts]
    if all(weeks := list(map(_WEEK.fullmatch, texts))):
        starts = (
            pd.Timestamp(int(w[1]), 1, 1) + pd.Timedelta(days=6.8 * int(w[2])) for w in weeks if w
        )
        return list(map(str, starts))
    return texts


def _read(texts: list[str], order: str) -> Times:
    """Return seconds, or NaN. The parsers swap day and month unasked, so the year goes first."""

    def year_first(match: re.Match[str]) -> str:
        before, a, b, c = match.groups()
        year, month, day = {"day first": (c, b, a), "month first": (c, a, b)}.get(order, (a, b, c))
        if len(day) > 2 or len(year) == 1 or int(month) > 12:
            return "no date"
        century = "" if len(year) == 4 else "20" if int(year) < 69 else "19"  # as strptime has it
        return f"{before}{century}{year}-{month:0>2}-{day:0>2}"

    spelt = pd.Series([_SHORT.sub(year_first, text) for text in texts])
    spelt = spelt.where(spelt.str.count(r"\d") > 1)  # a month's or a day's name alone has no order
    times = np.full(len(texts), np.nan)
    with warnings.catch_warnings(action="ignore"):
        for form in ("ISO8601", "mixed"):  # the second reads nearly anything, and slowly
            unread = np.isnan(times)
            dates = pd.to_datetime(spelt[unread], format=form, errors="coerce", utc=True)
            seconds = (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
            times[unread] = seconds.where(dates.dt.year > 1)  # 1 stands in for a missing year
    return times
