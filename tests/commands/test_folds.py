from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import uqtool
from benchmarks.populations import Drifting, Patients
from tests.commands import samples
from uqtool.commands import fit_head

pytestmark = [pytest.mark.usefixtures("no_page", "cli"), pytest.mark.fits("with no search")]
QUICK = {"hidden": "none", "quiet": True, "overwrite": True}


@pytest.fixture
def splits(monkeypatch):
    """The rows that each fold fitted on, and those that it scored."""
    found, cross_validate = [], fit_head.cross_validate

    def recorded(whole, fit):
        def fit_fold(setup):
            found.append((setup.fitting.tables[0].rows, setup.plan.test.tables[0].rows))
            return fit(setup)

        return cross_validate(whole, fit_fold)

    monkeypatch.setattr(fit_head, "cross_validate", recorded)
    return found


def scores(folder="uq-checkpoint"):
    return pd.read_parquet(Path(folder, "rows.parquet")).query("set == 'test'")


@pytest.mark.fits("in full")
def test_each_row_scores_as_it_does_in_a_separate_fit_without_its_fold(splits):
    rows = samples.table(90)
    rows.loc[::7, "a"] = np.nan  # so that the median which fills the gaps is a choice too

    report = uqtool.fit_head(data=rows, folds=3, **QUICK)

    assert report["rows"] == 90 and report["folds"] == len(splits) == 3
    for kept, held_out in splits:
        uqtool.fit_head(data=rows.iloc[kept], test_data=rows.iloc[held_out], out="one", **QUICK)
        for model, alone in scores("one").groupby("model"):
            together = scores().query(f"model == '{model}'")
            same = np.isclose(together.nll.to_numpy(), alone.nll.to_numpy()[:, None], 1e-7, 0)
            # Trees give two rows in the same leaves one score.
            assert same.any(axis=1).all() and (model == "boosted" or same.sum() == len(alone))
            together = together.iloc[same.argmax(axis=1)]
            assert model != "fitted" or together.covered.tolist() == alone.covered.tolist()


@pytest.mark.fits("with few trees")
def test_the_stored_head_is_the_one_fitted_on_every_row():
    rows, new = samples.numbers(80), samples.numbers(20, seed=1)

    uqtool.fit_head(data=rows, folds=4, **QUICK)
    uqtool.fit_head(data=rows, test_data=new, out="whole", **QUICK)

    pd.testing.assert_frame_equal(uqtool.load().predict(new), uqtool.load("whole").predict(new))


def test_no_command_scores_that_head_on_its_rows_in_silence(cli, given):
    cli("fit-head", "--data", given.table, "--folds", 2, "--hidden", "none")
    new = samples.write(samples.table(60, seed=1), "new.csv")

    assert "Pass new rows" in cli("evaluate", code=2).err
    assert "300 were fitted on" in cli("evaluate", "--data", given.table, code=2).err
    assert "300 of these 300" in cli("predict", "--data", given.table, "--out", "a.csv").err
    assert "Warning" not in cli("evaluate", "--data", new).err
    assert "Warning" not in cli("predict", "--data", new, "--out", "b.csv").err


def test_the_advice_names_the_option_only_when_rows_are_few():
    def advises(rows, **options):
        report = uqtool.fit_head(data=samples.table(rows), **QUICK, **options)
        return any("--folds" in each for each in report["verdict"]["next"])

    assert advises(250) and not advises(2000) and not advises(250, folds=2)


def test_folds_keep_groups_whole(splits):
    rows = Patients(classes=2, has_id=True, jitter=1).sample(np.random.default_rng(0))

    uqtool.fit_head(data=rows, folds=3, **QUICK)

    assert len(splits) == 3
    assert not any(set(rows.patient_id[a]) & set(rows.patient_id[b]) for a, b in splits)


def test_folds_in_time_predict_the_later_half_from_earlier_rows(splits):
    rows = Drifting().sample(np.random.default_rng(0))

    report = uqtool.fit_head(data=rows, folds=3, time_column="date", **QUICK)

    assert [(a.max() + 1, b.min()) for a, b in splits] == [(300, 300), (400, 400), (500, 500)]
    assert report["rows"] == 300 and report["run"]["data"]["fit_rows"] == 600


def test_stress_and_the_learning_curve_are_out_of_fold_too(given):
    options = {"folds": 2, "fgsm": "0.0001", "learning_curve": True, "quiet": True}

    report = uqtool.fit_head(given.vit, given.images, **options)

    fitted = report["models"]["fitted"]
    attacked = fitted["fgsm"]["0.0001"]
    assert attacked["nll"]["value"] == pytest.approx(fitted["nll"]["value"], rel=1e-3)
    assert report["learning_curve"][-1]["models"]["fitted"]["nll"] == fitted["nll"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--folds 1", "at least 2"),
        ("--folds 2 --test-data d.csv", "--test-data"),
        ("--folds 31", "30 rows"),
    ],
)
def test_bad_input_is_named(cli, arguments, message):
    samples.write(samples.table(30), "d.csv")

    err = cli("fit-head", "--data", "d.csv", *arguments.split(), code=2).err

    assert message in err and "--folds" in err
