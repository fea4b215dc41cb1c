"""Rows that are not independent: what the report promises is what new rows get."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import uqtool
from benchmarks.gates import promised_and_delivered
from benchmarks.populations import POPULATIONS, Drifting, Patients, RareClasses
from tests.commands import samples
from uqtool.storage import checkpoint

pytestmark = [pytest.mark.usefixtures("no_page", "cli"), pytest.mark.fits("with few trees")]
QUICK = {"hidden": "none", "quiet": True, "overwrite": True}


def simulated(population, runs, **options):
    found = (promised_and_delivered(population, s, hidden="none", **options) for s in range(runs))
    return pd.DataFrame(found).astype(float).mean()


def patients(**settings):
    return Patients(classes=2, **settings).sample(np.random.default_rng(0))


def scored_rows():
    return checkpoint.read(Path("uq-checkpoint"))[1]["split.safetensors"]["test_positions"].numpy()


def said(report, kind="warnings"):
    return " ".join(report[kind])


def categories(rows, seed):
    generator = np.random.default_rng(seed)
    cells = generator.integers(3, size=(rows, 4))
    label = np.where(cells[:, :2].sum(axis=1) + generator.normal(size=rows) > 2, "yes", "no")
    return pd.DataFrame(np.array(["a", "b", "c"])[cells]).add_prefix("q").assign(label=label)


@pytest.mark.parametrize("kind", ["classes", "numbers"])
@pytest.mark.parametrize("relation", ["repeated", "grouped", "near-copied"])
def test_new_groups_get_what_the_report_says(relation, kind):
    found = simulated(POPULATIONS[f"{relation}-{kind}"], runs=6)

    assert found.coverage >= 0.86 and found.in_interval >= 5 / 6
    assert found.get("errs_too_often", 0) == 0


@pytest.mark.parametrize("relation", ["repeated", "grouped", "near-copied"])
def test_taken_for_independent_those_rows_would_mislead(relation):
    assert simulated(POPULATIONS[f"{relation}-numbers"], runs=2, split_by="none").coverage < 0.86


def test_under_drift_the_report_is_of_the_latest_rows():
    found = simulated(Drifting(), runs=3)
    at_random = simulated(Drifting(), runs=1, time_column="none")

    assert found.reported_coverage == pytest.approx(found.coverage, abs=0.05)
    assert found.in_interval >= 2 / 3 and not at_random.in_interval


def test_rare_classes_reach_the_test_rows():
    found = simulated(RareClasses(classes=150, rows=400), runs=3)

    assert found.reported == pytest.approx(found.score, abs=0.04)
    assert found.reported_coverage == pytest.approx(found.coverage, abs=0.04)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("patient_id", {}),
        ("patient_id", {"ignore_column": "patient_id"}),
        ("ward", {"split_by": "Ward"}),
    ],
)
@pytest.mark.fits("with no search")
def test_a_group_is_on_one_side_is_no_feature_and_is_remembered(column, options):
    rows = patients(jitter=1, has_id=True).rename(columns={"patient_id": column})

    report = uqtool.fit_head(data=samples.write(rows, "d.csv"), **options, **QUICK)

    tested = rows.index.isin(scored_rows())
    assert not set(rows[column][tested]) & set(rows[column][~tested])
    assert column not in report["run"]["inputs"]["columns"] and not report["warnings"]
    assert uqtool.evaluate()["models"] == report["models"]


@pytest.mark.fits("with no search")
def test_copies_of_a_text_stay_together(given):
    rows = pd.concat([samples.texts(60)] * 3, ignore_index=True)

    report = uqtool.fit_head(given.encoder, rows, quiet=True)

    tested = rows.index.isin(scored_rows())
    assert not set(rows.text[tested]) & set(rows.text[~tested])
    assert "120 rows repeat" in said(report, "notes")


def test_copies_among_the_scored_rows_narrow_no_interval(fitted):
    rows = samples.table(100, seed=1)

    once, many = (
        uqtool.evaluate(fitted("table"), data=pd.concat([rows] * copies))["models"]["fitted"]
        for copies in (1, 9)
    )

    for metric in ("accuracy", "nll", "coverage"):
        width = once[metric]["high"] - once[metric]["low"]
        assert many[metric]["high"] - many[metric]["low"] == pytest.approx(width, rel=0.15)


@pytest.mark.fits("with no search")
def test_calibration_rows_come_as_whole_groups():
    uqtool.fit_head(data=patients(has_id=True), calibration_rows=120, **QUICK)

    groups = checkpoint.read(Path("uq-checkpoint"))[1]["head.safetensors"]["held_out.groups"]
    assert groups.bincount().tolist() == [6] * 20


@pytest.mark.parametrize("settings", [{"has_id": True, "jitter": 1}, {}])
@pytest.mark.fits("with no search")
def test_a_given_test_split_loses_the_rows_that_are_related_to_fitting_rows(settings):
    rows = patients(**settings)
    others = Patients(classes=2, count=20, **settings).sample(np.random.default_rng(1))
    if "patient_id" in others:
        others["patient_id"] += 1000

    report = uqtool.fit_head(data=rows[:500], test_data=pd.concat([rows[500:], others]), **QUICK)

    assert (report["rows"], report["left_out"]) == (120, 100)
    with pytest.raises(uqtool.InputError, match="--split-by none"):
        uqtool.fit_head(data=rows[:500], test_data=rows[500:], **QUICK)
    assert (
        uqtool.fit_head(data=rows[:500], test_data=rows[500:], split_by="none", **QUICK)["rows"]
        == 100
    )


def test_the_latest_rows_are_tested_whatever_the_files_order():
    rows = Drifting().sample(np.random.default_rng(0)).sample(frac=1, random_state=0)

    unasked = uqtool.fit_head(data=rows, **QUICK)
    report = uqtool.fit_head(data=rows, time_column="Date", **QUICK)

    assert unasked["models"] == report["models"] and not said(unasked) + said(report)
    assert sorted(rows.index[scored_rows()]) == list(range(480, 600))
    backwards = uqtool.fit_head(data=rows[:400], test_data=rows[400:], time_column="date", **QUICK)
    assert "earlier than the last fitting row" in said(backwards)


def test_a_running_number_in_a_file_sorted_by_label_is_left_out():
    rows = samples.table().sample(frac=1, random_state=0).assign(label=np.repeat(["a", "b"], 150))

    report = uqtool.fit_head(data=rows.assign(line=np.arange(300)), **QUICK)

    assert "'line' counts the rows" in said(report)
    assert report["models"]["fitted"]["accuracy"]["value"] < 0.7


@pytest.mark.parametrize(
    "rows",
    [
        samples.table().assign(outcome=lambda rows: rows.label.str.upper().str[::-1]),
        samples.table().assign(outcome=lambda rows: rows.label.factorize()[0] + rows.a / 100),
        samples.numbers().assign(outcome=lambda rows: np.exp(rows.target)),
    ],
    ids=["restated", "coded", "transformed"],
)
def test_a_column_that_gives_the_label_away_is_named_in_every_report(rows):
    report = uqtool.fit_head(data=samples.write(rows, "d.csv"), **QUICK)

    assert len(report["warnings"]) == 1 and "'outcome' alone" in said(report)
    assert "'outcome' alone" in said(uqtool.evaluate())


@pytest.mark.parametrize("count", [60, 600])
def test_independent_rows_of_few_categories_raise_no_alarm(count):
    samples.write(categories(count, seed=0), "d.csv")

    report = uqtool.fit_head(data="d.csv", shift=categories(200, seed=1), **QUICK)

    assert not report["warnings"] and "groups" not in said(report, "notes")
    assert not uqtool.evaluate(data=categories(200, seed=2))["warnings"]
    assert uqtool.evaluate(data="d.csv")["models"] == uqtool.evaluate()["models"]


@pytest.mark.parametrize(("option", "metric"), [("shift", "nll"), ("ood", "flagged")])
@pytest.mark.fits("with no search")
def test_every_scored_set_is_checked_against_the_fitting_rows(given, fitted, option, metric):
    sets = {option: {"again": given.table}}

    reports = uqtool.fit_head(data=given.table, **sets, **QUICK), uqtool.evaluate(**sets)

    for report in reports:
        assert report["models"]["fitted"][option]["again"][metric]["rows"] == 60


def test_a_plain_models_temperature_rows_count_as_fitted_on(given):
    rows = samples.texts()

    report = uqtool.evaluate(given.bert, data={"validation": rows[:80], "test": rows[60:]})

    assert (report["rows"], report["left_out"]) == (40, 20)


@pytest.mark.fits("with no search")
def test_a_priors_rows_count_as_fitted_on_also_under_a_later_head(given):
    prior, options = samples.texts(30, seed=5), {"tau_sigma": 0.5, "no_quantised": True}

    test = pd.concat([prior, samples.texts(20, seed=6)])
    first = uqtool.nvib_regularise(
        given.bert, given.texts, test_data=test, prior_data=prior, out="base", **options
    )
    second = uqtool.fit_head("base", given.texts, test_data=test)

    assert [(each["rows"], each["left_out"]) for each in (first, second)] == [(20, 30)] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_by": "site"}, "leaves 2 groups"),
        ({"split_by": "nope"}, "Its columns are"),
        ({"time_column": "site"}, "no date"),
    ],
)
def test_bad_input_is_named(given, options, message):
    with pytest.raises(uqtool.InputError, match=message):
        uqtool.fit_head(data=given.table, **options)
