import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import uqtool
from tests.backbones import tiny
from tests.commands import samples


def test_every_format_holds_the_same_rows_in_order(cli, given, fitted, monkeypatch):
    folder = fitted("images")  # before the patch, as other tests share it
    monkeypatch.setattr("uqtool.predictor.predictor.ROWS_AT_ONCE", 7)
    for out in ("p.parquet", "p.csv", "p.jsonl"):
        cli("predict", folder, "--data", given.noise, "--out", out)

    parquet, text = pd.read_parquet("p.parquet"), pd.read_csv("p.csv")
    lines = [json.loads(line) for line in Path("p.jsonl").read_text().splitlines()]
    assert " ".join(parquet) == (
        "row path prediction confidence probabilities aleatoric epistemic ood_score is_ood "
        "prediction_set"
    )
    assert parquet.row.tolist() == list(range(32)) and all(
        map(Path.exists, map(Path, parquet.path))
    )
    assert np.allclose(
        text[[f"probabilities.{name}" for name in samples.COLOURS]], np.stack(parquet.probabilities)
    )
    assert [each["prediction_set"] for each in lines] == text.prediction_set.map(
        json.loads
    ).tolist()
    alone = uqtool.load(fitted("images")).predict([parquet.path[20]])
    assert alone.ood_score[0] == pytest.approx(parquet.ood_score[20], rel=1e-3)


def test_copied_text_cannot_become_a_formula(cli, fitted):
    cells = ["=1+1", "+SUM(A1)", "@x", "-2+3", " =cmd", "-1.5", "plain"]
    samples.table(7).assign(**{"=note": cells, "row": "mine"}).to_parquet("d.parquet")

    cli(
        "predict",
        fitted("table"),
        "--data",
        "d.parquet",
        "--out",
        "p.csv",
        "--keep-column",
        "=note",
        "--keep-column",
        "row",
    )

    with Path("p.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header[:3] == ["row", "'=note", "input.row"]
    assert [row[1] for row in rows] == [f"'{cell}" for cell in cells[:5]] + cells[5:]


def test_decisions_can_be_changed_when_predicting(fitted):
    rows = samples.table(500, seed=5)
    narrow, wide = (
        uqtool.load(fitted("table"), coverage=each).predict(rows) for each in (0.8, 0.98)
    )
    careful = uqtool.load(fitted("table"), target_error=0.1, ood_score="entropy").predict(rows)

    assert narrow.prediction_set.map(len).mean() < wide.prediction_set.map(len).mean()
    assert 0 < careful.abstain.mean() < 1
    wrong = careful.prediction != rows.label
    answered = wrong[~careful.abstain]
    # The promise is about the population, of which these rows are a sample.
    assert answered.mean() <= 0.1 + 2 * np.sqrt(0.1 * 0.9 / len(answered)) < wrong.mean()
    assert np.allclose(careful.ood_score, careful.aleatoric + careful.epistemic)


def test_nothing_is_replaced_unasked(cli, fitted):
    data = samples.write(samples.table(5), Path("d.csv"))
    Path("p.csv").write_text("mine")

    def refusal(*out):
        return cli("predict", fitted("table"), "--data", data, "--out", *out, code=2).err

    assert "--overwrite" in refusal("p.csv")
    assert "is the input" in refusal(data, "--overwrite")
    assert "must end in" in refusal("p.xlsx")
    assert Path("p.csv").read_text() == "mine"


def test_the_loaded_model_is_a_frozen_module(fitted):
    model = uqtool.load(fitted("texts")).train()
    batch = tiny.tokenizer()(tiny.TEXTS, padding=True, return_tensors="pt")

    assert isinstance(model, torch.nn.Module) and not any(each.training for each in model.modules())
    assert model.labels == ["barn", "cat", "dog"]
    assert np.allclose(model(**batch), np.stack(model.predict(tiny.TEXTS).probabilities), atol=1e-5)
    assert len(model.predict("a dog")) == 1
    with pytest.raises(uqtool.InputError, match="one text"):
        model.predict([("a", "dog")])


@pytest.mark.parametrize(
    "name",
    ["table", "numbers", *(pytest.param(x, marks=pytest.mark.slow) for x in ("images", "texts"))],
)
def test_the_onnx_graph_gives_what_predict_does(cli, fitted, name):
    rows = samples.numbers(9, seed=3)
    inputs, batch = {
        "table": (
            table := samples.table(9, seed=3),
            {"features": pd.get_dummies(table.drop(columns="label")).to_numpy(float)},
        ),
        "numbers": (rows, {"features": rows[["a", "b"]].to_numpy()}),
        "images": (tiny.images(1), tiny.image_processor()(tiny.images(1), return_tensors="np")),
        "texts": (tiny.TEXTS, tiny.tokenizer()(tiny.TEXTS, padding=True, return_tensors="np")),
    }[name]

    cli("export", fitted(name), "--out", "m.onnx")

    names = ["mean" if name == "numbers" else "probabilities", "ood_score"]
    first, score = onnxruntime.InferenceSession("m.onnx").run(names, dict(batch))
    expected = uqtool.load(fitted(name)).predict(inputs)
    wanted = (
        expected[["mean.cost", "mean.target"]]
        if name == "numbers"
        else np.stack(expected.probabilities)
    )
    assert np.allclose(first, wanted, atol=1e-4)
    assert np.allclose(score, expected.ood_score, atol=1e-2, rtol=1e-3)


@pytest.mark.slow
def test_the_onnx_graph_keeps_nvib(cli, given):
    uqtool.nvib_regularise(given.bert, given.texts, tau_alpha=-1, tau_sigma=0.5, no_quantised=True)
    batch = tiny.tokenizer()(tiny.TEXTS, padding=True, return_tensors="np")

    cli("export", "--out", "m.onnx")

    found, *_ = onnxruntime.InferenceSession("m.onnx").run(None, dict(batch))
    assert np.allclose(found, np.stack(uqtool.load().predict(tiny.TEXTS).probabilities), atol=1e-4)


def test_inspect_says_what_applies(cli, given):
    vit, t5 = (cli("inspect", each, "--json").json for each in (given.vit, given.t5))
    tiny.save_timm(Path("resnet"))

    assert (vit["labels"], vit["width"], vit["attention_layers"]) == (
        list(samples.COLOURS),
        16,
        {"encoder": 1},
    )
    assert t5["attention_layers"] == {"encoder": 1, "cross": 1, "decoder": 1}
    assert "nvib-regularise: no" in cli("inspect", "resnet").out
    assert "layer1" in " ".join(cli("inspect", "resnet", "--json").json["depths"])


def test_the_cache_is_shown_and_cleared_without_touching_other_files(
    cli, given, fitted, monkeypatch
):
    folder = fitted("images")
    monkeypatch.setenv("UQTOOL_CACHE", str(Path.cwd()))
    cli("predict", folder, "--data", given.noise, "--out", "p.csv")
    cli("evaluate", folder, "--data", given.noise)

    assert cli("cache", "--json").json["entries"][0]["rows"] == 32
    assert "Cleared" in cli("cache", "--clear").out
    assert not cli("cache", "--json").json["entries"] and Path("p.csv").exists()


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl"])
def test_unreadable_images_are_all_named_or_marked(cli, given, fitted, suffix, monkeypatch):
    predict = "predict", fitted("images"), "--data", "new", "--target-error", 0.4, "--out"
    monkeypatch.setattr("uqtool.predictor.predictor.ROWS_AT_ONCE", 10)
    paths = sorted(Path(shutil.copytree(given.images, "new")).rglob("*.png"))
    cli(*predict, "whole.parquet")
    broken = [0, 11, 12, 71]
    for row in broken:
        paths[row].write_bytes(b"no image")

    refusal = cli(*predict, f"p{suffix}", code=2).err
    cli(*predict, f"p{suffix}", "--skip-unreadable")

    assert all(str(paths[row]) in refusal for row in broken) and "--skip-unreadable" in refusal
    read = {".csv": pd.read_csv, ".parquet": pd.read_parquet}.get(suffix)
    found = read(f"p{suffix}") if read else pd.read_json("p.jsonl", lines=True)
    whole, bad = pd.read_parquet("whole.parquet"), found.error.notna()
    assert [*found.row[bad]] == broken and [*found.path] == [*whole.path]
    assert (
        found.is_ood[bad].all() and found.abstain[bad].all() and found.prediction[bad].isna().all()
    )
    assert [*found.confidence[~bad]] == pytest.approx([*whole.confidence[~bad]])


def test_unreadable_cells_are_marked_when_asked(cli, fitted):
    rows = samples.table(6).astype({"a": object})
    rows.loc[[1, 3], "a"], rows.loc[4, "b"] = ["many", "1e999"], float("inf")
    predict = (
        "predict",
        fitted("table"),
        "--out",
        "p.csv",
        "--skip-unreadable",
        "--overwrite",
        "--data",
    )

    cli(*predict, samples.write(rows, "r.csv"), "--keep-column", "label")

    found = pd.read_csv("p.csv")
    assert [*found.error.notna()] == [False, True, False, True, True, False]
    assert "line 3: 'a' is 'many'" in found.error[1] and [*found.label] == [*rows.label]
    assert "6 rows cannot" in cli(*predict, samples.write(rows.assign(a="x"), "r.csv"), code=2).err
