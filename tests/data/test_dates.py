import numpy as np
import pandas as pd
import pytest
import torch

from tests.data.reading import columns, csv, refused, table, workbook
from uqtool.data.dates import DATE_PARTS, holds_dates, read_times
from uqtool.data.tabular import describe_dates, read_columns

DAYS = pd.to_datetime(
    ["2024-02-01", "2023-12-31", "2024-01-02", "2024-11-13", "2024-01-10", "2023-03-09"]
)


def order(rows):
    return read_times([rows], "when").argsort().tolist()


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%Y%m%d",
        "%d%m%Y",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d. %m. %Y",
        "%d-%m-%y",
        "%m/%d/%y %I:%M %p",
        "%y/%m/%d",
        "%d %B %Y",
        "%b %d, %Y",
        "%d-%b-%y",
        "%A, %d %B %Y",
        "%Y-%m-%dT%H:%M:%SZ",
        "%G-W%V",
    ],
)
def test_written_dates_keep_their_order(form):
    assert order(columns(when=list(DAYS.strftime(form)))) == DAYS.argsort().tolist()


@pytest.mark.parametrize(
    "cells",
    [
        ["11/2023", "01/2024", "2/2024"],
        ["Dec 2023", "Jan 2024", "April 2024"],
        ["2023Q4", "2024Q1", "2024Q2"],
        ["9", "10", "100"],
        [1.7e9, 1.71e9, 1.8e9],
        ["2024-01-01T12:00+05:00", "2024-01-01T09:00Z", "2024-01-01T05:00-08:00"],
        ["31/12/99", "01/01/00", "13/01/00"],
        ["1st March 2024", "2024-03-02", "March 3rd, 2024"],
    ],
)
def test_months_numbers_zones_and_mixed_forms_keep_their_order(cells):
    assert order(columns(when=cells)) == [0, 1, 2]


def test_typed_dates_keep_their_order():
    sheet = table(workbook(data=[["when", "x"], *([day.to_pydatetime(), 1] for day in DAYS)]))

    for rows in (sheet, columns(when=DAYS), columns(when=DAYS.date)):
        assert holds_dates(rows, "when") and order(rows) == DAYS.argsort().tolist()


def test_an_order_of_day_and_month_that_matters_and_is_open_is_refused():
    with refused("line 2: 'when' is '01/02/2024', which could have the day first or the month"):
        order(csv("when,x\n01/02/2024,1\n02/01/2024,1\n"))


def test_one_that_does_not_matter_is_named(said):
    assert order(columns(when=["03/01/2024", "01/01/2024"])) == [1, 0]
    assert "ambiguous" in said.notes[-1]


def test_another_split_can_settle_the_order(said):
    parts = [columns(when=["01/02/2024", "02/01/2024"]), columns(when=["13/02/2024"])]

    assert np.diff(read_times(parts, "when")).tolist() == [-30 * 86400, 42 * 86400]
    assert "day first" in said.notes[-1]


@pytest.mark.parametrize(
    ("cell", "message"),
    [("", "is empty"), ("soon", "no date"), ("March", "no date"), ("01/14/2024", "no date like")],
)
def test_a_cell_that_is_no_date_is_named_by_line(cell, message):
    with refused(f"line 4: 'when' .*{message}"):
        order(csv(f"when,x\n13/01/2024,1\n14/01/2024,1\n{cell},1\n"))


@pytest.mark.parametrize("cells", [["1.2.3", "4.5.6"], ["12.5", "3.25"], ["may", "march"]])
def test_other_cells_do_not_pass_for_dates(cells):
    assert not holds_dates(columns(when=cells), "when")


def test_the_parts_are_the_calendars():
    times = pd.date_range("1890-01-01", "2410-01-01", freq="23h", unit="s")
    seconds = torch.tensor(times.asi8).double()

    for name, expected in (
        ("hour", times.hour),
        ("weekday", times.day_of_week),
        ("month", times.month - 1),
    ):
        assert DATE_PARTS[name].of(seconds).tolist() == expected.tolist()


@pytest.mark.parametrize("form", ["%Y%m%d", "%d%b%Y", "%Y-%m-%d", "%B %d, %Y"])
def test_most_of_a_year_has_its_months_in_any_spelling_and_with_gaps(form):
    cells = ["NA", *pd.date_range("2012-01-01", "2012-09-30").strftime(form)]

    found = describe_dates([columns(date=cells)], "date")

    assert found.date_parts == ["weekday", "month"] and found.fill == 0


@pytest.mark.parametrize("form", ["%m/%d/%Y", "%d/%m/%Y"])
def test_monthly_dates_are_not_days_of_january(form):
    months = pd.date_range("2000-01-01", periods=40, freq="MS")
    rows = columns(date=list(months.strftime(form)))

    assert describe_dates([rows], "date").date_parts == ["month"]
    assert pd.to_datetime(read_times([rows], "date"), unit="s").tolist() == months.tolist()


def test_a_split_is_described_by_its_own_dates_in_the_order_that_the_whole_file_shows():
    days = pd.date_range("2012-01-01", "2012-12-31")
    rows = columns(date=list(days.strftime("%m/%d/%Y")))

    assert describe_dates([rows], "date").date_parts == ["weekday", "month"]
    first_days = describe_dates([rows.head(12)], "date")
    assert (first_days.date_parts, first_days.date_order) == (["weekday"], "month first")


def test_a_later_date_makes_another_row_though_its_parts_are_the_same():
    days = pd.date_range("2012-01-01", periods=30)
    rows = columns(date=days)

    found = read_columns([describe_dates([rows], "date")], rows, ["date"])

    assert len(np.unique(found.matrix, axis=0)) == 7 and len(np.unique(found.digests)) == 30


@pytest.mark.parametrize("cell", ["2024-03-01", "2024-03-01 10:00+05:00"])
def test_an_hour_that_is_missing_or_in_another_zone_is_refused(cell):
    column = describe_dates([columns(at=pd.date_range("2024-01-01", periods=48, freq="h"))], "at")

    assert column.read(columns(at=["2024-03-01 10:00"]), "at") % 86400 == 36000
    with refused("write it as the fitting rows did"):
        column.read(columns(at=[cell]), "at")


def test_among_times_a_bare_date_is_midnight_and_a_zoned_one_is_named():
    column = describe_dates([columns(at=pd.date_range("2024-01-01", periods=48, freq="h"))], "at")
    times = ["2024-03-01 10:00"] * 60

    assert column.read(columns(at=[*times, "2024-03-02"]), "at")[-1] % 86400 == 0
    with refused("row 61: the hour"):
        column.read(columns(at=[*times, "2024-03-02 10:00Z"]), "at")
