"""What the user said or stored beats any guess, and a weak guess is never silent."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import uqtool
from tests.backbones import tiny
from tests.commands import samples
from tests.commands.samples import write

pytestmark = [pytest.mark.usefixtures("no_page"), pytest.mark.fits("with no search")]
LINEAR = "--hidden", "none"


def test_a_stored_text_column_is_not_replaced_by_a_guess(cli, fitted):
    texts = samples.texts(9).text
    predict = "predict", fitted("texts"), "--out", "p.csv", "--overwrite", "--quiet", "--data"
    urls = pd.DataFrame({"id": range(9), "body": texts, "url": "https://example.org/" + texts})

    for rows in (urls, urls.drop(columns="url")):
        assert "--input-column body" in cli(*predict, write(rows, "r.csv"), code=2).err
    for rows in (urls[["body"]], urls.rename(columns={"body": "sentence"})):
        cli(*predict, write(rows, "r.csv"))
        assert [*pd.read_csv("p.csv").prediction] == [
            *uqtool.load(fitted("texts")).predict([*texts]).prediction
        ]


def test_a_stored_target_is_not_replaced_by_a_guess(cli):
    rows = samples.numbers().rename(columns={"target": "price"})
    cli(
        "fit-head",
        "--data",
        write(rows.drop(columns="cost"), "r.csv"),
        "--label-column=price",
        *LINEAR,
    )
    evaluate = "evaluate", "--quiet", "--data"

    without = write(rows.drop(columns="price"), "r.csv")
    assert "no labels in a column 'price'" in cli(*evaluate, without).err
    assert "--label-column" in cli(*evaluate, without, "--require", "rmse<=9", code=2).err
    renamed = write(rows.rename(columns={"price": "y"}), "r.csv")
    assert "--label-column y" in cli(*evaluate, renamed, code=2).err


def test_the_models_own_head_informs_the_task(cli):
    tiny.save(Path("hundred"), "bert", num_labels=100)
    tiny.save(Path("scorer"), "bert", num_labels=1)
    ids = write(samples.texts(150).assign(label=np.arange(150) % 100), "ids.csv")
    stars = write(samples.texts().assign(label=np.arange(120) % 5), "stars.csv")
    fit = "fit-head", "--head", "temperature", "--json", "--quiet", "--overwrite"

    for model, data, task in (("hundred", ids, "classification"), ("scorer", stars, "regression")):
        report = cli(*fit, model, "--data", data).json
        assert (report["task"], report["original"]) == (task, "checkpoint")
    assert (
        "--task classification" in cli(*fit, "hundred", "--no-own-head", "--data", ids, code=2).err
    )


def test_a_nameless_head_takes_folders_in_string_order_and_says_so(cli):
    tiny.save(Path("vit"), "vit", "ForImageClassification", tiny.image_processor())
    samples.write_images(Path("owls"))
    for old, new in zip(samples.COLOURS, ("owl_1", "owl_2", "owl_10"), strict=True):
        shutil.move(f"owls/{old}", f"owls/{new}")

    shown = cli("fit-head", "vit", "--data", "owls", "--quiet")

    assert uqtool.load().labels == ["owl_1", "owl_10", "owl_2"] and "--label-map" in shown.err


def test_a_module_is_evaluated_as_it_is(cli):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    inputs, labels = torch.randn(90, 4), torch.arange(90) % 3
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), 32)

    report = uqtool.evaluate(network, loader, quiet=True)

    expected = torch.nn.functional.cross_entropy(network(inputs), labels).item()
    assert report["models"]["fitted"]["nll"]["value"] == pytest.approx(expected, abs=1e-5)


def test_answers_that_a_language_model_does_not_read_are_named(cli, given):
    rows = write(samples.texts(30).rename(columns={"label": "answer"}), "r.csv")

    assert "'answer' is not read" in cli("evaluate", given.gpt2, "--data", rows, "--quiet").err
