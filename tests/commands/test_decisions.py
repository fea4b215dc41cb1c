"""Rare classes, thresholds, coverage for each kind of row, and suspect labels."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import uqtool
from tests.commands import samples

pytestmark = [pytest.mark.usefixtures("no_page"), pytest.mark.fits("with few trees")]
LINEAR = {"hidden": "none", "quiet": True}


def fraud(rows, seed, separation=1.0):
    generator = np.random.default_rng(seed)
    is_fraud = generator.random(rows) < 0.05
    x = generator.normal(separation * is_fraud[:, None], size=(rows, 2))
    return pd.DataFrame(x, columns=["a", "b"]).assign(label=np.where(is_fraud, "fraud", "ok"))


NEW = fraud(20_000, 1)


def covered(predicted, labels):
    pairs = zip(labels, predicted.prediction_set, strict=True)
    return np.array([label in each for label, each in pairs])


def test_a_rare_class_that_is_missed_is_said_so_and_its_metrics_are_scikit_learns(cli):
    report = uqtool.fit_head(data=fraud(3000, 0), test_data=NEW[:3000], **LINEAR)

    fitted, truth = report["models"]["fitted"], NEW.label[:3000] == "fraud"
    predicted = uqtool.load().predict(NEW[:3000])
    p, called = np.stack(predicted.probabilities)[:, 0], predicted.prediction == "fraud"
    expected = {
        "auroc": metrics.roc_auc_score(truth, p),
        "average_precision": metrics.average_precision_score(truth, p),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, called),
        "f1": metrics.f1_score(truth, called),
    }
    assert {key: fitted[key]["value"] for key in expected} == pytest.approx(expected)
    assert any("hides a rare class: 'fraud'" in each for each in report["warnings"])
    assert "of the 'fraud' rows" in report["verdict"]["ability"]
    assert report["commonest_class"] == {"name": "ok", "share": pytest.approx(1 - truth.mean())}
    assert report["confusions"][0]["rows"] == (truth & ~called).sum()
    cli("evaluate", "--data", samples.write(NEW, "new.csv"), "--require", "f1>=0.5", code=3)
    cli("evaluate", "--data", "new.csv", "--require", "auroc>=0.8")


def test_each_target_sets_the_threshold_that_prediction_uses(cli):
    report = uqtool.fit_head(data=fraud(6000, 0, 2), target_recall=0.9, **LINEAR)
    new = fraud(20_000, 1, 2)

    def outcome(**options):
        predicted = uqtool.load(**options).predict(new)
        return np.stack(predicted.probabilities)[:, 0], predicted.prediction == "fraud"

    (p, called), truth = outcome(), new.label == "fraud"
    assert 0.9 <= metrics.recall_score(truth, called) < 0.97
    assert called.equals(pd.Series(p >= report["decisions"]["threshold"]))
    assert report["verdict"]["headline"].startswith("It finds 9") and not report["warnings"]
    assert 0.8 <= metrics.precision_score(truth, outcome(target_precision=0.8)[1]) < 0.92
    assert outcome(miss_cost=9)[1].equals(pd.Series(p >= 0.1))


def test_tied_scores_keep_the_recall(cli):
    def logged(rows):
        score = pd.cut(rows.a + rows.b, [-99, 0.5, 2, 99], labels=[0.0, 0.1, 0.4]).astype(float)
        return pd.DataFrame({"p_fraud": score, "label": rows.label})

    uqtool.fit_head(data=logged(fraud(4000, 0)), probability_column="p_fraud", target_recall=0.7)

    called = uqtool.load().predict(logged(NEW)).prediction == "fraud"
    assert called.equals(logged(NEW).p_fraud > 0) and called[NEW.label == "fraud"].mean() > 0.7


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (300, "--target-recall 0.9", "at least 29 unrelated rows of 'fraud'"),
        (3000, "--target-precision 0.9", "cannot be promised for 'fraud'"),
        (300, "--positive theft", "Use one of: fraud, ok"),
        (300, "--target-recall 0.5 --target-error 0.1", "Give one"),
        (300, "--coverage-by shop", "no column 'shop'"),
    ],
)
def test_a_promise_that_cannot_be_made_is_refused(cli, rows, options, message):
    data = samples.write(fraud(rows, 0), "rows.csv")

    failed = cli("fit-head", "--data", data, "--hidden", "none", *options.split(), code=2)

    assert message in failed.err and not Path("uq-checkpoint").exists()


def test_an_unmet_target_error_is_refused_with_the_labels_that_it_takes_and_replaces_nothing(cli):
    rows = samples.write(samples.table(250), "rows.csv")
    fit = ("fit-head", "--data", rows, "--hidden", "none", "--overwrite")
    cli(*fit, "--target-error", 0.2)
    before = {file: file.read_bytes() for file in Path("uq-checkpoint").iterdir()}

    refusal = cli(*fit, "--target-error", 0.02, code=2).err

    assert before == {file: file.read_bytes() for file in Path("uq-checkpoint").iterdir()}
    assert "takes at least 2,995 labels" in cli(*fit, "--target-error", 0.001, code=2).err
    for command in (("predict", "--data", rows, "--out", "p.csv"), ("evaluate",)):
        assert "cannot be promised" in cli(*command, "--target-error", 0.02, code=2).err
    needed = int(re.search(r"about ([\d,]+) labels", refusal)[1].replace(",", ""))
    more = samples.table(2 * needed, 2)
    again = uqtool.fit_head(data=more, target_error=0.02, out="more", **LINEAR)
    assert again["models"]["fitted"]["answered"]["value"] > 0


def test_coverage_by_class_covers_the_rare_one(cli):
    uqtool.fit_head(data=fraud(9000, 0), test_data=NEW[:100], **LINEAR)
    rare = NEW[NEW.label == "fraud"]

    overall, each = (uqtool.load(coverage_by=x).predict(rare) for x in (None, "class"))

    assert covered(overall, rare.label).mean() < 0.5
    assert covered(each, rare.label).mean() == pytest.approx(0.9, abs=0.04)


def test_coverage_by_a_column_covers_its_noisy_value(cli):
    def houses(rows, seed):
        generator = np.random.default_rng(seed)
        x, is_noisy = generator.normal(size=rows), generator.random(rows) < 0.2
        price = x + generator.normal(0, np.where(is_noisy, 3, 0.3))
        return pd.DataFrame({"x": x, "town": np.where(is_noisy, "Ayr", "Bath"), "target": price})

    report = uqtool.fit_head(data=houses(3000, 0), input_column="x", coverage_by="town", **LINEAR)
    new = houses(4000, 1)

    predicted = uqtool.load().predict(new.assign(town=new.town.str.upper()))

    inside = new.target.between(predicted.low, predicted.high)
    assert inside.groupby(new.town).mean().tolist() == pytest.approx([0.9, 0.9], abs=0.04)
    assert list(report["models"]["fitted"]["group"]) == ["Ayr", "Bath"]
    with pytest.raises(uqtool.InputError, match="--coverage-by town"):
        uqtool.load().predict(new[["x"]])
    unknown = samples.write(new[:3].assign(town="Cork"), "new.csv")
    assert "town Cork" in cli("predict", "--data", unknown, "--out", "p.csv").err


def test_an_outliers_set_is_never_one_class(cli, fitted):
    rows = samples.table(200, 1)

    predicted = uqtool.load(fitted("table")).predict(rows.assign(a=rows.a + 3))

    sure = predicted[predicted.confidence > 0.99]
    assert sure.is_ood.sum() > 20
    assert (sure.prediction_set.map(len) > 1).equals(sure.is_ood)


def test_flipped_labels_lead_the_suspects_by_file_and_line(cli):
    rows = samples.table(400)
    clearest = (rows.a - rows[["b", "c"]].max(axis=1))[rows.label == "ant"].nlargest(6).index
    rows.loc[clearest, "label"] = "bee"
    Path("rows.csv").write_text("Survey of 2026\n\n" + rows.to_csv(index=False))
    options = ["--hidden", "none", "--folds", 2, "--suspects", "s.csv"]

    cli("fit-head", "--data", "rows.csv", *options)

    suspects, lines = pd.read_csv("s.csv"), Path("rows.csv").read_text().splitlines()
    # A few rows look as wrong by chance, since the classes overlap.
    assert set(suspects[:12].query("suggested == 'ant'").row) >= set(clearest)
    assert all(lines[x.line - 1].startswith(f"{rows.a[x.row]},") for x in suspects.itertuples())
    assert suspects.chance.is_monotonic_increasing and Path(suspects.file[0]).name == "rows.csv"
    assert json.loads(Path("uq-checkpoint/report.json").read_text())["suspects"] == len(suspects)
    refused = cli("fit-head", "--data", "rows.csv", "--suspects", "rows.csv", "--overwrite", code=2)
    assert "is the input" in refused.err


def test_a_mistyped_number_and_a_misfiled_image_are_suspects(cli, given):
    rows = samples.numbers().drop(columns="cost")
    rows.loc[17, "target"] += 30
    uqtool.fit_head(data=rows, test_data=samples.numbers(30, 1), suspects="n.jsonl", **LINEAR)
    folder = samples.write_images(Path("photos"))
    for name in ("3.png", "4.png", "5.png"):
        (folder / "red" / name).rename(folder / "blue" / f"red-{name}")
    uqtool.fit_head(given.vit, folder, suspects="i.parquet", out="images", last_layer=True)

    assert pd.read_json("n.jsonl", lines=True).row[0] == 17
    assert pd.read_parquet("i.parquet").file.str.contains("red-").any()
