"""Rows without labels: `evaluate` judges them, and `predict --adapt` follows their class mix."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import uqtool
from tests.commands import samples
from tests.commands.shortcuts import fitting

pytestmark = pytest.mark.usefixtures("no_page")
NEW = samples.table(3000, 1)
SKEWED = NEW[(NEW.label == "ant") | (NEW.index % 10 < 1)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    out = tmp_path_factory.mktemp("batches") / "model"
    with fitting("with few trees"):
        uqtool.fit_head(None, samples.table(2500), hidden="none", target_error=0.05, out=out)
    return out


def judged(model, rows, **options):
    return uqtool.evaluate(model, rows.drop(columns="label"), quiet=True, **options)


def test_an_unchanged_batch_passes_and_its_estimates_are_near_the_truth(cli, model):
    gates = ["drift<=0.1", "outlier_share<=0.05", "estimated_accuracy>=0.75"]

    report = judged(model, NEW, require=gates)

    figures, truth = report["models"]["fitted"], uqtool.evaluate(model, NEW)["models"]["fitted"]
    assert report["passed"] and report["verdict"]["outcome"] == "unchanged"
    assert not figures.keys() & {"accuracy", "nll", "coverage"} and report["labelled"] is False
    assert figures["estimated_accuracy"]["value"] == pytest.approx(
        truth["accuracy"]["value"], abs=0.025
    )
    assert figures["answered"]["value"] == truth["answered"]["value"]
    assert report["usual"]["answered"] == pytest.approx(truth["answered"]["value"], abs=0.04)


@pytest.mark.parametrize(
    ("change", "column", "size"),
    [
        (lambda rows: rows.assign(b=rows.b + 0.5), "b", 0.15),
        (lambda rows: rows.assign(site="north"), "site", 0.5),
    ],
)
def test_the_column_that_moved_is_named_with_the_size_of_the_move(cli, model, change, column, size):
    report = judged(model, change(NEW), require="drift<=0.05")

    columns = report["models"]["fitted"]["column"]
    assert [name for name, each in columns.items() if each["drift"]["low"] > 0] == [column]
    assert columns[column]["drift"]["value"] == pytest.approx(size, abs=0.04)
    assert not report["passed"] and f"most first: {column}." in str(report["verdict"]["findings"])


def test_a_few_outliers_are_counted_and_lower_the_estimate(cli, model):
    is_strange = NEW.index % 10 == 0
    rows = NEW.assign(a=NEW.a + 6 * is_strange)

    figures = judged(model, rows)["models"]["fitted"]

    assert figures["outlier_share"]["low"] < 0.1 < figures["outlier_share"]["high"] < 0.15
    truth = (uqtool.load(model).predict(rows).prediction == rows.label).mean()
    assert figures["estimated_accuracy"]["low"] < truth < figures["estimated_accuracy"]["high"]


def test_adapting_follows_a_new_mix_and_keeps_the_promises(cli, model):
    samples.write(SKEWED.drop(columns="label"), "new.csv")

    summary = cli(
        "predict", model, "--data", "new.csv", "--out", "p.parquet", "--adapt", "--json"
    ).json

    ours, plain = pd.read_parquet("p.parquet"), uqtool.load(model).predict(SKEWED)
    truth = SKEWED.label.map(["ant", "bee", "cat"].index).to_numpy()
    nll = [
        -np.log(np.stack(x.probabilities)[np.arange(len(x)), truth]).mean() for x in (ours, plain)
    ]
    assert summary["adapted"] and nll[0] < 0.75 * nll[1]
    assert [summary["flagged"], summary["abstained"]] == [ours.is_ood.mean(), ours.abstain.mean()]
    assert (ours.prediction != SKEWED.label.to_numpy())[~ours.abstain].mean() < 0.05
    assert ours.abstain.mean() < plain.abstain.mean()
    share = judged(model, SKEWED)["models"]["fitted"]["class"]["ant"]["share"]
    assert share["low"] < (truth == 0).mean() < share["high"] < share["low"] + 0.1


def test_changed_inputs_are_not_mistaken_for_a_new_mix(cli, model):
    samples.write(NEW.assign(a=NEW.a + 1.5), "new.csv")

    said = cli("predict", model, "--data", "new.csv", "--out", "p.parquet", "--adapt")

    plain = uqtool.load(model).predict(Path("new.csv"))
    assert "left the probabilities" in said.err and "abstained" in said.out
    np.testing.assert_array_equal(pd.read_parquet("p.parquet").confidence, plain.confidence)


def test_a_regressors_error_is_estimated(cli, fitted):
    rows = samples.numbers(1000, 1)

    report = uqtool.evaluate(fitted("numbers"), rows[["a", "b"]])

    guess = report["models"]["fitted"]["estimated_rmse"]
    assert guess["low"] < 0.5 < guess["high"] < 0.6 and report["verdict"]["outcome"] == "unchanged"


def test_a_folder_of_strange_images_is_caught(cli, given, fitted):
    cli(
        "evaluate",
        fitted("images"),
        "--data",
        given.noise,
        "--require",
        "outlier_share<=0.2",
        code=3,
    )


@pytest.mark.parametrize(
    ("labelled", "options", "message"),
    [
        (False, ["--require", "accuracy>=0.5"], "estimated_accuracy"),
        (False, ["--baseline", "old/report.json"], "--baseline needs them"),
        (False, ["--label-column", "kind"], "no column 'kind'"),
        (True, ["--require", "drift<=0.1"], "rows without labels"),
    ],
)
def test_a_measure_and_an_estimate_never_stand_in_for_each_other(
    cli, model, labelled, options, message
):
    samples.write(NEW[:50] if labelled else NEW[:50].assign(label=None), "new.csv")

    assert message in cli("evaluate", model, "--data", "new.csv", *options, code=2).err


def test_a_checkpoint_from_before_says_what_it_lacks(cli):
    old = Path(__file__).parents[1] / "formats/1/vbll"
    samples.write(NEW[:50].drop(columns="label"), "new.csv")

    for command in (["evaluate"], ["predict", "--adapt", "--out", "p.csv"]):
        assert "again" in cli(*command, old, "--data", "new.csv", code=2).err
