import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss

import uqtool
from tests.backbones import tiny
from tests.commands import samples
from uqtool.options.heads import HeadName

pytestmark = pytest.mark.usefixtures("no_page")


def manifest(folder="uq-checkpoint"):
    return json.loads(Path(folder, "uqtool.json").read_text())


@pytest.mark.parametrize("head", get_args(HeadName))
def test_the_report_can_be_recomputed_from_the_reloaded_heads_predictions(cli, given, head):
    test = samples.table(90, seed=1)
    samples.write(test, "test.csv")
    quick = {
        "vc": ["--max-steps", 60],
        "diffusion": ["--max-steps", 20],
        "auto": ["--time-budget", 0],
    }

    report = cli(
        "fit-head",
        "--data",
        given.table,
        "--test-data",
        "test.csv",
        "--head",
        head,
        "--json",
        *quick.get(head, []),
    ).json
    cli("predict", "--data", "test.csv", "--out", "p.parquet")

    rows, figures = pd.read_parquet("p.parquet"), report["models"]["fitted"]
    covered = [label in each for label, each in zip(test.label, rows.prediction_set, strict=True)]
    assert list(report["models"]) == ["fitted", "original", "temperature", "boosted"]
    assert figures["nll"]["value"] == pytest.approx(
        log_loss(test.label, np.stack(rows.probabilities))
    )
    assert figures["accuracy"]["value"] == (rows.prediction == test.label).mean() > 0.65
    assert figures["coverage"]["value"] == np.mean(covered)
    assert figures["false_alarms"]["value"] == rows.is_ood.mean()


def test_a_new_process_predicts_the_same_and_prints_only_json(given, fitted, tmp_path):
    command = [
        "predict",
        fitted("texts"),
        "--data",
        given.texts,
        "--out",
        tmp_path / "p.parquet",
        "--json",
    ]
    # The fit cached these features from other batches, and so with other rounding.
    env = os.environ | {"UQTOOL_CACHE": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, "-m", "uqtool", *command], capture_output=True, check=True, env=env
    )

    here = uqtool.load(fitted("texts")).predict(samples.texts().text.tolist())
    assert json.loads(done.stdout)["rows"] == 120
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "p.parquet"), here, atol=1e-4)


def test_several_targets_get_their_own_figures_and_columns(cli, fitted):
    test = samples.numbers(400, seed=1)
    report = cli(
        "evaluate", fitted("numbers"), "--data", samples.write(test, "t.csv"), "--json"
    ).json
    rows = uqtool.load(fitted("numbers")).predict(test)

    figures = report["models"]["fitted"]["target"]["cost"]
    inside = test.cost.between(rows["low.cost"], rows["high.cost"]).mean()
    assert figures["rmse"]["value"] == pytest.approx(
        np.sqrt(((rows["mean.cost"] - test.cost) ** 2).mean())
    )
    assert figures["coverage"]["value"] == inside == pytest.approx(0.9, abs=0.06)
    assert np.allclose(rows["std.cost"] ** 2, rows["aleatoric.cost"] + rows["epistemic.cost"])


@pytest.mark.fits("with no search")
def test_a_second_head_loads_no_backbone(cli, given, fitted, monkeypatch):
    fitted("images")
    monkeypatch.setattr(
        "uqtool.backbones.extractor.load_backbone", lambda *_: pytest.fail("loaded")
    )

    report = cli(
        "fit-head", given.vit, "--data", given.images, "--head", "vbll-generative", "--json"
    ).json

    assert report["original"] == "checkpoint"


def test_the_test_rows_change_nothing_that_is_stored(cli, given):
    for seed in (1, 2):
        samples.write(samples.table(60, seed), "test.csv")
        cli("fit-head", "--data", given.table, "--test-data", "test.csv", "--out", f"c{seed}")

    assert (
        manifest("c1")["files"]["head.safetensors"] == manifest("c2")["files"]["head.safetensors"]
    )


def test_the_models_own_classes_keep_their_order_and_its_head_is_the_baseline(cli, given):
    report = cli("fit-head", given.bert, "--data", given.texts, "--json").json

    assert manifest()["labels"] == ["DOG", "BARN", "CAT"]
    assert report["original"] == "checkpoint"
    assert report["verdict"]["against"]["original"] == "better"


@pytest.mark.fits("with no search")
def test_a_model_that_knows_its_fitting_rows_is_reported(cli, given):
    network = tiny.save(Path("model"), "bert", num_labels=2)
    rows = samples.texts()
    margins = tiny.logits_alone(network, rows.text).diff()[:, 0]
    network.classifier.bias[0] += margins.quantile(0.5)
    network.save_pretrained("model")
    samples.write(rows.assign(label=(margins > margins.quantile(0.5)).int().numpy()), "own.csv")

    assert "near perfect" in cli("fit-head", "model", "--data", "own.csv").err
    assert "rows it has not seen" in cli("evaluate", "--quiet").err


@pytest.mark.fits("with no search")
def test_classes_in_another_order_are_refused_with_a_mapping_that_works(cli):
    network = tiny.save(Path("model"), "bert", num_labels=2, id2label={0: "down", 1: "up"})
    rows = samples.texts()
    margins = tiny.logits_alone(network, rows.text).diff()[:, 0]
    network.classifier.bias[0] += margins.quantile(0.5)
    network.save_pretrained("model")
    samples.write(rows.assign(label=(margins < margins.quantile(0.5)).int().numpy()), "own.csv")

    cli("fit-head", "model", "--data", "own.csv", code=2)
    err = cli("evaluate", "model", "--data", "own.csv", code=2).err
    mapping, as_it_is = (each.split() for each in err.splitlines() if each.startswith("  --"))
    kept = cli("evaluate", "model", "--data", "own.csv", *as_it_is, "--json").json
    assert kept["models"]["fitted"]["accuracy"]["value"] < 0.05
    report = cli("evaluate", "model", "--data", "own.csv", *mapping, "--json").json

    assert report["models"]["fitted"]["accuracy"]["value"] > 0.95


@pytest.mark.fits("with no search")
def test_absent_classes_are_named(cli, given):
    samples.write(samples.table(seed=1).query("label != 'bee'")[:40], "test.csv")

    err = cli("fit-head", "--data", given.table, "--test-data", "test.csv", "--hidden", "none").err

    assert "No test row has 1 of the 3 classes: bee" in err


@pytest.mark.fits("with no search")
def test_an_unlabelled_test_split_gives_way_to_validation(cli):
    Path("d").mkdir()
    for seed, (name, rows) in enumerate({"train": 90, "validation": 45, "test": 60}.items()):
        frame = samples.table(rows, seed)
        samples.write(frame.assign(label=-1) if name == "test" else frame, f"d/{name}.csv")

    outcome = cli("fit-head", "--data", "d", "--json", "--hidden", "none")

    assert outcome.json["rows"] == 45 and "unlabelled" in outcome.err


@pytest.mark.fits("with no search")
def test_a_label_can_be_set_aside_as_outliers(cli, given):
    report = cli("fit-head", "--data", given.table, "--ood-label", "Bee", "--json").json

    again = cli("evaluate", "--json").json
    assert manifest()["labels"] == ["ant", "cat"]
    assert report["models"]["fitted"]["ood"]["Bee"] == again["models"]["fitted"]["ood"]["Bee"]


@pytest.mark.parametrize("labels", ["y.npy", "y.txt", "y.csv"])
@pytest.mark.fits("with no search")
def test_embeddings_take_their_labels_from_a_file(cli, labels, monkeypatch):
    monkeypatch.setattr("uqtool.data.rows.LARGEST_IN_MEMORY", 0)
    rows = samples.table()
    np.save("x.npy", rows[["a", "b", "c"]].to_numpy(np.float32))
    np.save("y.npy", rows.label.to_numpy(str))
    Path("y.txt").write_text("\n".join(rows.label))
    samples.write(rows[["label"]], "y.csv")

    report = cli("fit-head", "--data", "x.npy", "--labels", labels, "--json").json

    assert report["models"]["fitted"]["accuracy"]["value"] > 0.65
    assert cli("evaluate", "--json").json["models"] == report["models"]


@pytest.mark.fits("with few trees")
def test_calibration_rows_and_the_learning_curve(cli, given):
    options = ["--calibration-rows", 60, "--learning-curve", "--hidden", "none", "--json"]

    report = cli("fit-head", "--data", given.table, *options).json

    assert report["decisions"]["held_out_rows"] == 60
    assert [point["rows"] for point in report["learning_curve"]] == [45, 90, 180]
    assert (
        report["learning_curve"][-1]["models"]["fitted"]["nll"] == report["models"]["fitted"]["nll"]
    )


@pytest.mark.fits("with no search")
def test_a_bundle_loads_after_it_moved_and_its_model_is_gone(cli, given):
    shutil.copytree(given.vit, "model")
    cli("fit-head", "model", "--data", given.images, "--bundle")
    cli("fit-head", "model", "--data", given.images, "--out", "linked")
    before = uqtool.load().predict(tiny.images())

    shutil.rmtree("model")
    shutil.move("uq-checkpoint", "elsewhere")

    pd.testing.assert_frame_equal(uqtool.load("elsewhere").predict(tiny.images()), before)
    assert "is gone" in cli("evaluate", "linked", code=2).err


def test_any_module_with_a_data_loader(cli):
    torch.manual_seed(0)
    layers = [
        torch.nn.Linear(3, 12),
        torch.nn.BatchNorm1d(12),
        torch.nn.Dropout(),
        torch.nn.Linear(12, 3),
    ]
    module, rows = torch.nn.Sequential(*layers), samples.table()
    x, y = torch.tensor(rows[["a", "b", "c"]].to_numpy(np.float32)), torch.arange(300) % 3
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 32, shuffle=True)
    state = {name: each.clone() for name, each in module.state_dict().items()}

    report = uqtool.fit_head(module, loader, ood={"far": x + 30})

    model = uqtool.load(module=module)
    assert module.training and all(torch.equal(state[k], v) for k, v in module.state_dict().items())
    assert report["original"] == "probe" and "far" in report["models"]["fitted"]["ood"]
    x = torch.tensor(samples.table(seed=1)[["a", "b", "c"]].to_numpy(np.float32))
    accuracy = uqtool.evaluate(data=(x, y), module=module)["models"]["fitted"]["accuracy"]["value"]
    assert accuracy == float((model(x).argmax(dim=1) == y).double().mean()) > 0.7
    assert np.allclose(np.stack(model.predict(x).probabilities), model(x).detach(), atol=1e-5)
    with pytest.raises(uqtool.InputError, match="stores no code"):
        uqtool.load()
    module[0].bias.data += 1
    with pytest.raises(uqtool.InputError, match="have changed"):
        uqtool.load(module=module)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data missing.csv", "no data at"),
        ("--data {table} --label-column nope", "Its columns are"),
        ("--data {table} --max-rows 0", "at least 1"),
        ("--data {table} --coverage 90", "below 1"),
        ("--data {table} --device cuda:99", "not available"),
        ("--data {table} --image-size 32", "needs a MODEL"),
        ("--data {table} --fgsm 1 2", "for image models"),
        ("--data {table} --vc-beta 0.5", "no effect"),
        ("--data {table} --out {images}", "holds other files"),
        ("--data {table} --out {table}", "no writable folder"),
        ("--data {numbers} --head vc", "cannot do regression"),
        ("--data {numbers} --target-error 0.1", "right or wrong"),
        ("{bert} --data {images}", "reads text inputs"),
        ("{bert} --data {texts} --ood {noise}", "reads text inputs"),
        ("{bert} --data {texts} --image-size 32", "does not apply"),
        ("{vit} --data {noise}", "no labels"),
        ("{vit} --data {images} --ood {noise} --ood {noise}", "NAME=DATA"),
    ],
)
def test_bad_input_is_named_before_any_slow_work(cli, given, monkeypatch, arguments, message):
    monkeypatch.setattr("uqtool.fitting.fit.fit_inputs", lambda *_: pytest.fail("too late"))

    outcome = cli("fit-head", *arguments.format(**vars(given)).split(), code=2)

    assert message in outcome.err and not outcome.out and not list(Path().iterdir())


def test_one_class_is_refused(cli):
    samples.write(samples.table().assign(label="ant"), "one.csv")

    assert "at least two" in cli("fit-head", "--data", "one.csv", code=2).err


@pytest.mark.parametrize("form", ["frame", "columns", "pair", "splits"])
@pytest.mark.fits("with no search")
def test_data_in_memory_fits_scores_and_predicts(cli, form):
    rows = samples.table(90).drop(columns="site")
    inputs = rows.drop(columns="label").to_numpy() if form == "pair" else rows.drop(columns="label")
    data = {
        "frame": rows,
        "columns": rows.to_dict("list"),
        "pair": (inputs, rows.label.to_numpy()),
        "splits": {"train": rows[:60], "test": rows[60:]},
    }[form]

    uqtool.fit_head(data=data, hidden="none", ood=inputs + 20)
    report = uqtool.evaluate(data=data, ood={"far": inputs + 20}, shift={"same": data})

    assert report["models"]["fitted"]["ood"]["far"]["auroc"]["value"] > 0.95
    assert (uqtool.load().predict(inputs).prediction == rows.label).mean() > 0.7
