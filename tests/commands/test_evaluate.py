import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers

import uqtool
from tests.backbones import tiny
from tests.commands import samples
from uqtool.backbones.backbone import Backbone
from uqtool.data.schema import TargetSchema
from uqtool.heads.predictions import ClassPrediction
from uqtool.tasks.classification import Classification

pytestmark = pytest.mark.usefixtures("no_page")


def test_it_scores_the_remembered_rows_and_leaves_the_checkpoint_alone(cli, given, fitted):
    folder = fitted("images")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}

    report = cli("evaluate", folder, "--ood", given.noise, "--json").json

    assert report["models"] == json.loads(before["report.json"])["models"]
    assert report == json.loads(Path("uq-report/report.json").read_text())
    assert "is a checkpoint" in cli("evaluate", folder, "--out", folder, code=2).err
    assert before == {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.fits("with no search")
def test_changed_data_is_not_passed_off_as_the_test_rows(cli):
    cli("fit-head", "--data", samples.write(samples.table(), "d.csv"), "--hidden", "none")
    samples.write(samples.table()[::-1], "d.csv")

    assert "has changed since the fit" in cli("evaluate", code=2).err


@pytest.mark.parametrize(
    ("requirement", "code", "words"),
    [
        ("accuracy>=0.4", 0, "PASS"),
        ("accuracy>=0.99", 3, "FAIL"),
        ("ece<=0.02", 3, "TOO FEW ROWS"),
        ("acuracy>=0.4", 2, "Did you mean accuracy"),
        ("rmse<=1", 2, "has no 'rmse'"),
        ("ood.svhn.auroc>=0.9", 2, "Add --ood"),
    ],
)
def test_gates_set_the_exit_code(cli, fitted, requirement, code, words):
    outcome = cli("evaluate", fitted("table"), "--require", requirement, code=code)

    assert words in outcome.out + outcome.err
    assert Path("uq-report").exists() == (code != 2)


def test_ci_files_hold_every_gate_and_keep_names_as_text(cli, given, fitted):
    name = "<b>|[x](y)@all"
    gates = ["--require", "nll<=9", "--require", f"shift.{name}.nll<=0"]
    files = ["--junit", "ci/gates.xml", "--markdown", "ci/summary.md"]

    cli("evaluate", fitted("table"), "--shift", f"{name}={given.table}", *gates, *files, code=3)

    cases = ElementTree.parse("ci/gates.xml").findall(".//testcase")
    assert [case.find("failure") is None for case in cases] == [True, False]
    assert name in cases[1].get("name")
    assert r"&lt;b&gt;\|\[x\](y)@&#8203;all" in Path("ci/summary.md").read_text()


@pytest.mark.fits("with few trees")
def test_a_baseline_is_paired_in_any_row_order_and_catches_a_regression(cli, given, fitted):
    rows = samples.table(400, seed=1)
    samples.write(rows, "a.csv"), samples.write(rows[::-1], "b.csv")
    out_of_range = ["--ood", samples.write(rows.assign(a=rows.a + 4), "far.csv")]
    cli("evaluate", fitted("table"), "--data", "a.csv", "--out", "old", *out_of_range)
    uqtool.fit_head(data=given.table, ignore_column="a", hidden="none", out="worse")
    compare = ["--data", "b.csv", "--baseline", "old/report.json", "--json", *out_of_range]

    same = cli("evaluate", fitted("table"), *compare).json["gates"]
    worse = cli("evaluate", "worse", *compare, code=3).json["gates"]

    assert len(same) == 10 and all("row by row" in gate["detail"] for gate in same)
    failed = {gate["name"] for gate in worse if gate["status"] == "fail"}
    assert {"baseline: nll", "baseline: ood.far.auroc"} <= failed
    assert all("row by row" in gate["detail"] for gate in worse)  # though its features are others
    Path("old/rows.parquet").unlink()
    assert (
        "their intervals" in cli("evaluate", "worse", *compare, code=3).json["gates"][0]["detail"]
    )


def test_a_bad_baseline_is_refused(cli, fitted):
    def refusal(baseline):
        return cli("evaluate", fitted("table"), "--baseline", baseline, code=2).err

    Path("cut.json").write_text('{"format": 1, "models"')
    Path("new.json").write_text('{"format": 2}')
    assert "not a whole uqtool report" in refusal("cut.json")
    assert "Upgrade uqtool" in refusal("new.json")
    assert "on regression" in refusal(fitted("numbers"))
    assert "would replace the --baseline" in refusal("uq-report/report.json")


def test_groups_add_up_to_the_whole(cli, fitted):
    figures = cli("evaluate", fitted("table"), "--group-column", "Site", "--json").json["models"][
        "fitted"
    ]

    parts = [figures["group"][name]["nll"] for name in ("north", "south")]
    assert sum(p["value"] * p["rows"] for p in parts) / 60 == pytest.approx(figures["nll"]["value"])


def test_corruptions_and_attacks_do_harm(cli, given, fitted):
    options = [
        "--data",
        given.images,
        "--corrupt",
        "--fgsm",
        1,
        "16/255",
        "--stress-rows",
        30,
        "--json",
    ]

    models = cli("evaluate", fitted("images"), *options).json["models"]

    assert list(models["fitted"]["corruption"]) == ["noise", "blur", "contrast", "jpeg"]
    noise = models["fitted"]["corruption"]["noise"]
    assert noise["0"]["nll"] == models["fitted"]["fgsm"]["0"]["nll"] != noise["5"]["nll"]
    for model in ("fitted", "original"):
        clean, faint, strong = (
            models[model]["fgsm"][size]["nll"]["value"] for size in ("0", "1", "16")
        )
        assert clean < faint < strong


def test_the_attack_moves_each_pixel_by_its_size_and_stays_in_range(cli, fitted, monkeypatch):
    seen, forward = [], Backbone.forward

    def watch(backbone, batch):
        seen.append(batch["pixel_values"].detach())
        return forward(backbone, batch)

    monkeypatch.setattr(Backbone, "forward", watch)
    cli("evaluate", fitted("images"), "--fgsm", 4)

    clean, attacked = seen[-2:]
    assert (attacked - clean).abs().median() == pytest.approx(
        4 * 2 / 255, abs=1e-6
    )  # pixels span −1 to 1
    assert attacked.abs().max() <= 1


def test_the_attacks_gradient_survives_a_confident_row():
    logits = torch.tensor([[200.0, 0.0, -1.0]], requires_grad=True)

    task = Classification("classification", [], TargetSchema(columns=[]))

    task.attack_loss(ClassPrediction.from_logits(logits), torch.tensor([0])).backward()

    assert logits.grad[0, 0] == pytest.approx(-1)


def test_a_plain_model_is_scored_by_its_own_logits(cli, given):
    rows = samples.texts()
    network = transformers.AutoModelForSequenceClassification.from_pretrained(given.bert)
    labels = torch.tensor(rows.label.map({"dog": 0, "barn": 1, "cat": 2}).tolist())

    report = cli("evaluate", given.bert, "--data", given.texts, "--corrupt", "--json").json

    expected = torch.nn.functional.cross_entropy(tiny.logits_alone(network, rows.text), labels)
    assert report["models"]["fitted"]["nll"]["value"] == pytest.approx(expected.item(), abs=1e-5)
    assert list(report["models"]["fitted"]["corruption"]) == ["typos"]
    assert "no trained head" in cli("evaluate", given.encoder, "--data", given.texts, code=2).err


def test_a_plain_model_gets_a_temperature_from_another_split(cli, given):
    report = uqtool.evaluate(given.bert, {"train": samples.texts(), "test": samples.texts(60, 1)})

    assert report["rows"] == 60 and list(report["verdict"]["against"]) == ["temperature"]


@pytest.mark.fits("with no search")
def test_a_changed_backbone_is_named(cli, given):
    shutil.copytree(given.encoder, "model")
    cli("fit-head", "model", "--data", given.texts)
    tiny.save(Path("model"), "bert", "", initializer_range=0.5, type_vocab_size=3)

    assert "have changed since" in cli("evaluate", code=2).err
    assert "have changed since" in cli("inspect", "--json").json["backbone_check"]
