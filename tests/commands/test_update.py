"""`update`, as a weekly job would run it."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import uqtool
from tests.commands import samples
from uqtool.commands import update as command
from uqtool.storage import checkpoint

pytestmark = pytest.mark.usefixtures("cli")
FORMATS = Path(__file__).parents[1] / "formats" / "1"


def value(report, metric):
    return report["models"]["fitted"][metric]["value"]


def grown(rows, seed):
    return samples.numbers(rows, seed).assign(cost=lambda x: 2 * x.cost + 3)


def mislabelled(rows, seed, share):
    table = samples.table(rows, seed)
    return table.assign(label=table.label.where(np.arange(rows) >= share * rows, "ant"))


@pytest.fixture
def table(cli, fitted):
    return Path(shutil.copytree(fitted("table"), "uq-checkpoint"))


def test_rows_are_scored_first_and_later_ones_are_covered_again(cli, fitted):
    samples.write(grown(300, 1), "week.csv")
    before = uqtool.evaluate(fitted("numbers"), "week.csv")

    report = cli("update", fitted("numbers"), "--data", "week.csv", "--out", "v2", "--json").json

    assert report["models"] == before["models"] and value(report, "coverage") < 0.6
    assert report["update"]["after"]["slope"] == pytest.approx([2, 1], abs=0.15)
    assert report["verdict"]["refit"] and "A new fit" in report["verdict"]["next"][0]
    later = uqtool.evaluate("v2", grown(1500, 2), out="later")
    assert value(later, "coverage") > 0.88 and value(later, "rmse") < 0.8
    page = Path("v2/report.html").read_text()
    assert "Over the updates" in page and "Factor on the mean" in page


@pytest.mark.usefixtures("no_page")
def test_a_replay_equals_its_batches_one_by_one_and_keeps_the_coverage(fitted):
    rows = grown(1200, 1).assign(target=lambda x: x.target + x.index / 200)
    shutil.copytree(fitted("numbers"), "weekly")

    report = uqtool.update(fitted("numbers"), rows, batch_rows=200, out="replayed")
    for start in range(0, 1200, 200):
        last = uqtool.update("weekly", rows[start : start + 200], overwrite=True)

    found, expected = (uqtool.load(each).predict(rows[:5]) for each in ("replayed", "weekly"))
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4)
    covered = [
        [x["figures"]["coverage"]["value"] for x in each["update"]["history"]]
        for each in (report, last)
    ]
    assert covered[0] == pytest.approx(covered[1]) and value(report, "coverage") == pytest.approx(
        np.mean(covered)
    )


@pytest.mark.usefixtures("no_page")
def test_a_batch_given_twice_counts_once_in_any_order_and_on_any_machine(cli, table, monkeypatch):
    week = samples.table(60, 1)
    uqtool.update(data=week, overwrite=True)
    first = checkpoint.identity(table)
    monkeypatch.setenv("UQTOOL_CACHE", "another-cache")

    again = cli("update", "--data", samples.write(week[::-1], "week.csv"), "--overwrite")
    copied = uqtool.update(data=week, out="copy")

    assert "nothing changes" in again.err and checkpoint.identity(table) == first
    assert copied["repeated"] and checkpoint.read(Path("copy"))[0]["updates"][0]["rows"] == 60


@pytest.mark.usefixtures("no_page", "table")
def test_a_failed_gate_fails_again_and_older_rows_pass_none():
    weeks, job = [mislabelled(60, x, 1) for x in (1, 2)], {"overwrite": True, "require": "nll<=0.1"}

    assert [uqtool.update(data=weeks[0], **job)["passed"] for _ in range(2)] == [False, False]
    uqtool.update(data=weeks[1], overwrite=True)
    with pytest.raises(uqtool.InputError, match="none to score"):
        uqtool.update(data=weeks[0], **job)


@pytest.mark.usefixtures("no_page", "table")
def test_rows_that_it_learnt_from_are_left_out_of_later_updates_and_reports():
    weeks = [samples.table(60, seed) for seed in (1, 2, 3)]
    uqtool.update(data=weeks[0], overwrite=True)

    second = uqtool.update(data=pd.concat(weeks[:2]), overwrite=True)
    scored = uqtool.evaluate(data=pd.concat(weeks))

    assert (second["rows"], second["left_out"], scored["rows"]) == (60, 60, 60)


@pytest.mark.usefixtures("no_page")
@pytest.mark.fits("with no search")
def test_new_rows_of_few_distinct_scores_are_not_taken_for_old_ones():
    def logs(seed):
        generator = np.random.default_rng(seed)
        chance = generator.integers(1, 100, 80) / 100
        return pd.DataFrame(
            {"p_yes": chance, "label": np.where(generator.random(80) < chance, "yes", "no")}
        )

    uqtool.fit_head(data=logs(0), probability_column="p_yes")

    assert [uqtool.update(data=logs(seed), overwrite=True)["rows"] for seed in range(1, 7)] == [
        80
    ] * 6


@pytest.mark.usefixtures("no_page")
@pytest.mark.fits("with few trees")
def test_an_error_target_is_set_again_on_the_latest_rows():
    uqtool.fit_head(data=samples.table(1500), hidden="none", target_error=0.15)
    stale = uqtool.evaluate(data=mislabelled(3000, 2, 0.25))

    uqtool.update(data=mislabelled(1500, 1, 0.25), overwrite=True)

    fresh = uqtool.evaluate(data=mislabelled(3000, 2, 0.25))
    assert value(stale, "answered_error") > 0.2 and value(fresh, "answered_error") < 0.15
    assert value(fresh, "answered") > 0.15


@pytest.mark.usefixtures("no_page")
@pytest.mark.fits("with few trees")
def test_a_target_that_the_latest_rows_cannot_meet_replaces_nothing(cli):
    uqtool.fit_head(data=samples.table(1500), hidden="none", target_error=0.1)
    before, rows = checkpoint.identity(Path("uq-checkpoint")), samples.table(600, 1)
    samples.write(rows.assign(label=np.random.default_rng(0).permutation(rows.label)), "week.csv")

    outcome = cli("update", "--data", "week.csv", "--overwrite", code=2)

    assert "On the latest rows, --target-error 0.1 cannot" in outcome.err
    assert checkpoint.identity(Path("uq-checkpoint")) == before


@pytest.mark.usefixtures("no_page", "table")
def test_an_unknown_class_is_a_miss_and_a_reason_to_fit_again():
    rows = samples.table(200, 1)
    rows.loc[:3, "label"] = "dog"

    report = uqtool.update(data=rows, overwrite=True)

    assert "4 rows have a class that it does not know" in report["verdict"]["next"][0]
    assert len(uqtool.load().predict(rows, adapt=True)) == 200


@pytest.mark.usefixtures("no_page", "table")
def test_rows_like_the_fits_change_no_probability_and_need_no_new_fit():
    before = uqtool.load().predict(samples.table(5, 2)).confidence

    report = uqtool.update(data=samples.table(150, 1).sort_values("label"), overwrite=True)

    assert not report["verdict"]["refit"] and report["update"]["after"]["held_out_rows"] == 390
    np.testing.assert_allclose(uqtool.load().predict(samples.table(5, 2)).confidence, before)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (samples.table(30, 1), [], "pass --overwrite to update uq-checkpoint in place"),
        (samples.table(30, 1), ["--out", "uq-checkpoint"], "holds a checkpoint"),
        (samples.table(9, 1), ["--overwrite"], "an update needs 10"),
        (samples.table(30, 1).drop(columns="label"), ["--overwrite"], "has no labels"),
    ],
)
def test_what_cannot_be_an_update_is_refused(cli, table, rows, options, message):
    before = checkpoint.identity(table)

    outcome = cli("update", "--data", samples.write(rows, "week.csv"), *options, code=2)

    assert message in outcome.err and checkpoint.identity(table) == before


@pytest.mark.usefixtures("no_page")
def test_of_two_jobs_at_once_neither_loses_the_others_rows(table, monkeypatch):
    real = command.next_checkpoint

    def overtaken(*arguments):
        monkeypatch.setattr(command, "next_checkpoint", real)
        uqtool.update(data=samples.table(30, 2), overwrite=True)
        return real(*arguments)

    monkeypatch.setattr(command, "next_checkpoint", overtaken)
    with pytest.raises(uqtool.InputError, match="Run it again"):
        uqtool.update(data=samples.table(40, 1), overwrite=True)

    assert [each["rows"] for each in checkpoint.read(table)[0]["updates"]] == [30]


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("vbll", samples.table),
        ("vbll-reference", samples.table),
        ("regression", samples.numbers),
        ("multi-label", samples.label_sets),
        ("tokens", samples.tagged),
    ],
)
def test_a_released_checkpoint_can_be_updated_and_keeps_its_bundle(name, rows):
    uqtool.update(FORMATS / name, rows(200, 1), out="v2")
    uqtool.update("v2", rows(60, 2), overwrite=True)

    assert len(uqtool.load("v2").predict(rows(3, 3))) == 3
    assert Path("v2/backbone").exists() == (FORMATS / name / "backbone").exists()


@pytest.mark.usefixtures("no_page")
@pytest.mark.fits("with few trees")
def test_rows_of_a_new_year_stop_being_outliers_and_strange_ones_do_not():
    def year(number, rows, seed):
        return samples.table(rows, seed).assign(year=2020 + 4 * number)

    uqtool.fit_head(data=year(0, 400, 0), hidden="none")

    report = uqtool.update(data=year(1, 300, 1), overwrite=True)

    model, new = uqtool.load(), year(1, 1000, 2)
    assert value(report, "false_alarms") > 0.9 and "flagged" in report["verdict"]["next"][0]
    assert model.predict(new).is_ood.mean() == pytest.approx(0.05, abs=0.03)
    assert model.predict(new.assign(a=new.a + 7)).is_ood.mean() > 0.9
