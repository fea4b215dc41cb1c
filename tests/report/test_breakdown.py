"""Old beside new, periods, slices and an outlier's columns."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import uqtool
from tests.commands import samples
from tests.commands.samples import values

pytestmark = pytest.mark.usefixtures("cli")


@pytest.fixture
def no_charts(fitted, monkeypatch):
    """Charts take most of a page's time, and these tests read only its text."""
    fitted("table")  # which other tests share, and so must have its whole page
    monkeypatch.setattr("uqtool.report.figures.figures", lambda *_: [])


def with_wrong_labels(rows, where):
    return rows.assign(label=rows.label.where(~where, np.roll(rows.label, 1)))


@pytest.mark.usefixtures("no_charts")
def test_a_baseline_leads_with_old_beside_new(cli):
    rows, noise = samples.table(), np.random.default_rng(0).normal(0, 2, 300)
    samples.write(samples.table(600, 1), "new.csv")
    for name, data in (("good", rows), ("bad", rows.assign(a=noise, b=noise[::-1]))):
        uqtool.fit_head(data=data, hidden="none", test_data="new.csv", out=name)
    compare = ("--data", "new.csv", "--markdown", "m.md", "--baseline")

    said = cli("evaluate", "bad", *compare, "good/report.json", code=3).out
    report = cli("evaluate", "good", *compare, "bad/report.json", "--json").json

    old, new = (values(uqtool.evaluate(x, "new.csv", out="r"))["nll"] for x in ("bad", "good"))
    found, page = report["baseline"]["nll"], Path("uq-report/report.html").read_text()
    assert (found["old"]["value"], found["new"]["value"]) == pytest.approx((old, new))
    assert found["change"]["value"] == pytest.approx(new - old) and found["change"]["high"] < 0
    assert "Against the baseline, it is worse in Accuracy" in said.splitlines()[1]
    assert found["outcome"] == "better" and page.index('id="baseline"') < page.index("<li>")
    assert "| Against the baseline | Old | New" in Path("m.md").read_text()


def test_each_weeks_figures_are_those_of_its_rows(fitted):
    rows = samples.table(900, 1).assign(seen=pd.date_range("2024-01-01", periods=900, freq="4h"))
    rows = with_wrong_labels(rows, rows.seen.dt.month == 4)
    written = rows.assign(seen=rows.seen.dt.strftime("%d/%m/%Y")).sample(frac=1, random_state=0)

    found = uqtool.evaluate(fitted("table"), written)["over_time"]
    page = Path("uq-report/report.html").read_text()
    batch = uqtool.evaluate(fitted("table"), written.drop(columns="label"))["over_time"]

    weeks, predicted = rows.seen.dt.to_period("W"), uqtool.load(fitted("table")).predict(rows)
    expected = (predicted.prediction == rows.label).groupby(weeks).mean()
    assert (found["column"], found["period"]) == ("seen", "week") and "By week, from seen" in page
    shown = {each["start"]: each["accuracy"]["value"] for each in found["figures"]}
    assert shown == pytest.approx({k.start_time.isoformat(): x for k, x in expected[:-1].items()})
    assert {"ece", "coverage", "flagged"} < found["figures"][0].keys()
    assert [x["flagged"] for x in batch["figures"]] == [x["flagged"] for x in found["figures"]]


@pytest.mark.usefixtures("no_charts")
def test_a_bad_slice_is_found_and_its_value_shown_only_on_request(fitted):
    shops = np.random.default_rng(0).choice(["zanzibar", "b", "c", "d", "e"], 1000)
    rows = with_wrong_labels(samples.table(1000, 1).assign(shop=shops), shops == "zanzibar")

    plain = uqtool.evaluate(fitted("table"), rows)
    written = "".join(Path("uq-report", x).read_text() for x in ("report.html", "report.json"))
    shown = uqtool.evaluate(fitted("table"), rows[::-1], examples=True)["worst_slices"][0]

    assert "zanzibar" not in written and 'id="slices"' in written
    assert plain["worst_slices"][0] | {"cells": "zanzibar"} == samples.about(shown, 1e-6)
    assert shown["column"] == "shop" and shown["nll"] > 3 * shown["others"]


@pytest.mark.usefixtures("no_charts")
def test_columns_of_noise_seldom_give_a_slice(fitted):
    rows, found = samples.table(400, 1), []
    for seed in range(20):
        noise = pd.DataFrame(np.random.default_rng(seed).normal(size=(400, 30))).add_prefix("n")
        slices = uqtool.evaluate(fitted("table"), rows.join(noise)).get("worst_slices", ())
        found.append(any(each["column"] in noise for each in slices))

    assert sum(found) <= 2


@pytest.mark.usefixtures("no_charts")
def test_an_outliers_columns_are_named(fitted):
    rows = samples.table(60, 1)
    rows.loc[:4, "b"] += 40
    rows.loc[5, "c"] = np.nan

    report = uqtool.evaluate(fitted("table"), rows)

    counts = report["outlier_columns"]["counts"]
    assert next(iter(counts)) == "b" and counts["b"] >= 5 and "c" in counts
    assert Path("uq-report/report.html").read_text().count(">unusual in b<") >= 5
