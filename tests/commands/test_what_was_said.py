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

pytestmark = pytest.mark.usefixtures("no_page")
LINEAR = "--hidden", "none"


def test_a_stored_text_column_is_not_replaced_by_a_guess(cli, fitted):
    texts = samples.texts(9).text
    predict = "predict", fitted("texts"), "--out", "p.csv", "--overwrite", "--quiet", "--data"
    urls = pd.DataFrame({"id": range(9), "body": texts, "url": "https://example.org/" + texts})

    assert "--input-column" in cli(*predict, write(urls, "r.csv"), code=2).err
    for rows in (urls.drop(columns="url"), urls.rename(columns={"body": "sentence"})):
        assert "Warning" in cli(*predict, write(rows, "r.csv")).err
        assert [*pd.read_csv("p.csv").prediction] == [
            *uqtool.load(fitted("texts")).predict([*texts]).prediction
        ]


def test_a_stored_target_is_not_replaced_by_a_guess(cli):
    rows = samples.numbers().rename(columns={"target": "price"})
    cli("fit-head", "--data", write(rows.drop(columns="cost"), "r.csv"), *LINEAR)
    evaluate = "evaluate", "--quiet", "--data"

    without = write(rows.drop(columns="price"), "r.csv")
    assert "no labels in a column 'price'" in cli(*evaluate, without).err
    assert "--label-column" in cli(*evaluate, without, "--require", "rmse<=9", code=2).err
    renamed = write(rows.rename(columns={"price": "y"}), "r.csv")
    assert "read from 'y'" in cli(*evaluate, renamed).err


def test_repeated_data_is_read_as_one_file_would_be(cli):
    rows = samples.table().assign(a=lambda rows: rows.a.round(3))
    rows[:100].to_parquet("old.parquet")
    rows[100:200].to_csv("new.csv", sep=";", decimal=",", index=False)
    rows[200:][rows.columns[::-1]].rename(columns=str.upper).to_json(
        "newer.jsonl", orient="records", lines=True
    )
    files = "old.parquet", "new.csv", "newer.jsonl"
    one = cli("fit-head", "--data", write(rows, "all.csv"), *LINEAR, "--json", "--out", "one").json

    joined = cli("fit-head", *(f"--data={each}" for each in files), *LINEAR, "--json").json

    assert joined["models"] == one["models"] == cli("evaluate", "--json").json["models"]
    assert uqtool.fit_head(data=list(files), hidden="none", out="py")["models"] == one["models"]
    Path("r.yaml").write_text(f"- predict: {{data: [{', '.join(files)}], out: p.csv}}")
    cli("run", "r.yaml")
    assert [*pd.read_csv("p.csv").row] == list(range(300))


def test_new_labels_join_the_train_split_and_errors_name_their_own_file(cli):
    Path("d").mkdir()
    for seed, name in enumerate(("d/train", "d/test", "new")):
        write(samples.table(90, seed), f"{name}.csv")
    fit = "fit-head", "--data", "d", "--data", "new.csv", *LINEAR, "--overwrite"

    data = cli(*fit, "--json").json["run"]["data"]

    assert (data["fit_rows"], data["test_rows"]) == (180, 90) and cli("evaluate")
    write(samples.table(9).assign(label=[*"aaaa", None, *"aaaa"]), "new.csv")
    assert "new.csv, line 6" in cli(*fit, code=2).err
    write(samples.texts(), "new.csv")
    assert "cannot join" in cli(*fit, code=2).err
    assert "twice" in cli("fit-head", "--data", "d", "--data", "./d", "--overwrite", code=2).err


def test_joined_folders_and_tables_keep_their_own_files(cli, given):
    samples.write_images(Path("more/files"), each=4, seed=1)
    names = [str(path.relative_to("more")) for path in Path("more").rglob("*.png")]
    write(pd.DataFrame({"path": names, "label": [n.split("/")[1] for n in names]}), "more/l.csv")

    report = cli("fit-head", given.vit, "--data", given.images, "--data", "more/l.csv", "--json")

    assert report.json["run"]["data"]["fit_rows"] + report.json["rows"] == 72 + 12


@pytest.mark.parametrize("kind", ["table", "texts"])
def test_a_refit_keeps_the_classes_and_decisions_and_says_that_it_starts_afresh(cli, given, kind):
    model, rows = [given.encoder] * (kind == "texts"), getattr(samples, kind)(seed=1)
    cli(
        "fit-head", *model, "--data", getattr(given, kind), "--target-error", 0.3, "--coverage", 0.8
    )
    labels = uqtool.load().labels
    new = rows[rows.label != labels[0]].assign(extra=1.5)
    refit = "fit-head", "uq-checkpoint", "--overwrite", "--quiet", "--json", "--data"

    shown = cli(*refit, write(new, "new.csv"), "--coverage", 0.85)

    assert "starts afresh" in shown.err and uqtool.load().labels == labels
    assert (shown.json["decisions"]["target_error"], shown.json["decisions"]["coverage"]) == (
        0.3,
        0.85,
    )
    assert "extra" not in shown.json["run"]["inputs"]["columns"]
    cli(*refit, write(rows.replace({"label": {labels[0]: "aardvark"}}), "new.csv"))
    assert uqtool.load().labels == [*labels, "aardvark"]
    assert "are not kept" in cli(*refit, write(rows.assign(label="x" + rows.label), "new.csv")).err
    assert len(uqtool.load().labels) == 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate {gpt2} --data {pairs} --input-column text --label-column summary", "unread"),
        ("fit-head --data {numbers} --label-map 1=2", "--label-map"),
        ("fit-head {bert} --data {texts} --revision main", "on the Hub"),
        ("fit-head {bert} --data {texts} --categorical-column text", "for tables"),
        ("evaluate {gpt2} --data {pairs} --coverage 0.8", "--coverage is for"),
        ("fit-head --data {table} --stress-rows 9", "--stress-rows has no effect"),
        ("fit-head --data {table} --dtype float16", "--dtype needs a MODEL"),
        ("fit-head --data {table} --no-own-head", "--no-own-head needs a MODEL"),
        (
            "nvib-regularise {bert} --data {texts} --tau-alpha 0 --trials 3",
            "--trials has no effect",
        ),
    ],
)
def test_an_option_that_would_go_unused_is_refused(cli, given, command, message):
    assert message in cli(*command.format(**vars(given)).split(), code=2).err


def test_an_empty_record_keeps_its_place_in_the_numbering(cli, fitted):
    rows = samples.table(5).drop(columns="label")
    rows.loc[2] = None
    Path("r.csv").write_text(rows.to_csv(index=False).replace("\n", "\n\n") + ",,,\n")

    shown = cli("predict", fitted("table"), "--data", "r.csv", "--out", "p.csv", "--quiet")

    assert [*pd.read_csv("p.csv").row] == [0, 1, 3, 4] and "1 empty records" in shown.err


def test_the_last_column_is_taken_only_with_a_warning(cli):
    rows = samples.table().rename(columns={"label": "diagnosis"})[["diagnosis", "a", "b", "c"]]

    shown = cli("fit-head", "--data", write(rows, "r.csv"), *LINEAR, "--quiet")

    assert "perhaps --label-column diagnosis" in shown.err


def test_the_models_own_head_informs_the_task(cli):
    tiny.save(Path("hundred"), "bert", num_labels=100)
    tiny.save(Path("scorer"), "bert", num_labels=1)
    ids = write(samples.texts(150).assign(label=np.arange(150) % 100), "ids.csv")
    stars = write(samples.texts().assign(label=np.arange(120) % 5), "stars.csv")
    fit = "fit-head", "--head", "temperature", "--json", "--quiet", "--overwrite"

    for model, data, task in (("hundred", ids, "classification"), ("scorer", stars, "regression")):
        report = cli(*fit, model, "--data", data).json
        assert (report["task"], report["original"]) == (task, "checkpoint")
    assert "--task classification" in cli(*fit, "hundred", "--no-own-head", "--data", ids).err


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
