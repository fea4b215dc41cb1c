import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import uqtool
from tests.backbones import tiny
from tests.commands import samples
from uqtool.fitting.nvib.models import Classifier
from uqtool.storage import checkpoint

pytestmark = pytest.mark.usefixtures("no_page")
ACTIVE = ["--tau-alpha", "-1", "--tau-sigma", "0.5"]


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    """No test here asserts the width of an interval."""
    monkeypatch.setattr("uqtool.metrics.estimates.RESAMPLES", 100)


def test_given_taus_skip_the_search_and_add_no_temperature(cli, given):
    report = cli("nvib-regularise", given.bert, "--data", given.texts, *ACTIVE, "--json").json

    models = report["models"]
    assert list(models) == ["fitted", "original", "temperature", "bfloat16", "int8"]
    assert report["method"]["details"] == {} and report["nvib"]["prior_mass"]["encoder.0"] > 0
    assert len({models[name]["nll"]["value"] for name in models}) == 5
    assert cli("evaluate", "--json").json["models"]["fitted"] == models["fitted"]


def test_identity_taus_change_nothing(cli, given):
    options = ["--tau-alpha", "inf", "--tau-sigma", "encoder=0", "--no-quantised", "--json"]

    models = cli("nvib-regularise", given.vit, "--data", given.images, *options).json["models"]

    assert models["fitted"]["nll"] == models["original"]["nll"]


@pytest.mark.fits("with no search")
def test_a_head_can_sit_on_the_result(cli, given):
    cli(
        "nvib-regularise",
        given.encoder,
        "--data",
        given.texts,
        *ACTIVE,
        "--out",
        "base",
        "--no-quantised",
    )
    stacked = cli("fit-head", "base", "--data", given.texts, "--json").json
    plain = cli("fit-head", given.encoder, "--data", given.texts, "--out", "plain", "--json").json

    assert stacked["models"]["fitted"]["nll"] != plain["models"]["fitted"]["nll"]
    assert cli("evaluate", "--json").json["models"] == stacked["models"]


@pytest.fixture
def search(cli, given, monkeypatch):
    """Return a search's report, and the texts that its trials and its prior ran on."""
    seen, run = set(), Classifier.logits

    def recorded(self, rows):
        seen.update(text for (text,) in (rows.inputs[row] for row in range(len(rows))))
        return run(self, rows)

    def searched(model, test_seed, *options):
        seen.clear()
        test = samples.write(samples.texts(30, test_seed), "test.csv")
        options += ("--test-data", test, "--trials", 3, "--overwrite", "--no-quantised", "--json")
        report = cli("nvib-regularise", getattr(given, model), "--data", given.texts, *options).json
        return report, set(seen)

    monkeypatch.setattr(Classifier, "logits", recorded)
    return searched


@pytest.mark.parametrize("model", ["bert", "encoder"])
@pytest.mark.fits("with no search")
def test_the_search_never_sees_test_rows(search, model):
    (first, seen), (second, _) = search(model, 1), search(model, 2)

    assert seen and not seen & set(samples.texts(30, 1).text)
    assert len(first["method"]["details"]["search"]["trials"]) == 4
    assert first["method"] == second["method"] and "temperature" in first["method"]["details"]


def test_the_conformal_scores_come_from_rows_that_the_search_never_saw(search):
    _, seen = search("bert", 1)

    unseen = samples.texts()[~samples.texts().text.isin(seen)]
    predicted = np.stack(uqtool.load().predict(unseen).probabilities)
    truth = unseen.label.map(["dog", "barn", "cat"].index)
    stored = checkpoint.read(Path("uq-checkpoint"))[1]["head.safetensors"]["held_out.nonconformity"]
    expected = np.sort(-np.log(predicted[np.arange(len(unseen)), truth]))
    assert len(unseen) == 40
    np.testing.assert_allclose(stored[:, 0].sort().values, expected, atol=1e-4)


def test_the_prior_data_is_scored_too_and_needs_no_labels(cli, given):
    prior = {"train": samples.texts(40, 1)[["text"]], "test": samples.texts(30, 2)}

    report = uqtool.nvib_regularise(
        given.bert, given.texts, prior_data=prior, tau_sigma=0.5, no_quantised=True
    )

    assert report["nvib"]["prior_rows"] == 40
    assert report["models"]["original"]["shift"]["data"]["nll"]["rows"] == 30
    assert list(report["method"]["details"]["prior_mass_ood"]["auroc"]) == ["texts"]


@pytest.mark.parametrize("beams", [1, 3])
def test_identity_writes_what_the_original_does(cli, given, beams):
    options = {
        "tau_sigma": 0,
        "num_beams": beams,
        "max_new_tokens": 6,
        "prefix": "the ",
        "no_quantised": True,
    }
    uqtool.nvib_regularise(given.t5, given.pairs, **options)
    network, tokenizer = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(given.t5),
        tiny.tokenizer(),
    )

    tokens = [
        network.generate(
            **tokenizer(f"the {text}", return_tensors="pt"), num_beams=beams, max_new_tokens=6
        )[0]
        for text in tiny.TEXTS
    ]

    expected = [tokenizer.decode(each, skip_special_tokens=True) for each in tokens]
    assert any(expected) and uqtool.load().generate(tiny.TEXTS) == expected


@pytest.mark.parametrize(
    ("task", "metric"), [("summarisation", "rouge_l"), ("translation", "bleu")]
)
def test_written_text_is_searched_scored_and_predicted(cli, given, task, metric):
    unreferenced = samples.write(samples.texts(20, 3)[["text"]], "prior.csv")
    options = ["--task", task, "--trials", 2, "--max-new-tokens", 5, "--prior-data", unreferenced]

    report = cli("nvib-regularise", given.t5, "--data", given.pairs, *options, "--json").json
    cli("predict", "--data", given.pairs, "--out", "p.csv", "--max-rows", 5)

    assert list(report["models"]["int8"]) == [metric, "nll", "ece"]
    assert cli("evaluate", "--json").json["models"]["fitted"] == report["models"]["fitted"]
    rows = pd.read_csv("p.csv")
    assert (
        list(rows) == ["row", "prediction", "confidence", "input_truncated"]
        and rows.confidence.between(0, 1).all()
    )


def test_perplexity_is_the_libraries_own(cli, given):
    rows = samples.texts(30, 1)
    options = [
        "--test-data",
        samples.write(rows, "t.csv"),
        *ACTIVE,
        "--max-new-tokens",
        4,
        "--no-quantised",
        "--json",
    ]
    network = transformers.AutoModelForCausalLM.from_pretrained(given.gpt2)
    tokens = [tiny.tokenizer()(text, return_tensors="pt")["input_ids"] for text in rows.text]
    with torch.no_grad():
        losses = [float(network(each, labels=each).loss) for each in tokens]

    models = cli("nvib-regularise", given.gpt2, "--data", given.texts, *options).json["models"]

    expected = math.exp(np.average(losses, weights=[each.shape[1] - 1 for each in tokens]))
    assert models["original"]["perplexity"]["value"] == pytest.approx(expected, rel=1e-5)
    assert models["fitted"]["perplexity"]["value"] != pytest.approx(expected, rel=1e-4)
    plain = cli("evaluate", given.gpt2, "--data", "t.csv", "--json").json["models"]["fitted"]
    assert plain["perplexity"]["value"] == pytest.approx(expected, rel=1e-5)
    model = uqtool.load()
    assert model.predict(tiny.TEXTS).prediction.tolist() == [
        model.generate(t)[0] for t in tiny.TEXTS
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{bert} --data {texts} --tau-sigma -1", "0 or more"),
        ("{bert} --data {texts} --tau-alpha middle=1", "GROUP=NUMBER"),
        ("{bert} --data {texts} --tau-alpha cross=1", "no cross attention"),
        ("{bert} --data {texts} --metric bleu", "nll or accuracy"),
        ("{bert} --data {texts} --num-beams 2", "summaries, translations"),
        ("{bert} --data {texts} --max-rows 12", "needs 20"),
        ("{gpt2} --data {pairs} --task translation", "language-modelling"),
        ("{t5} --data {pairs} --ood {texts}", "--shift"),
        ("resnet --data {images}", "ResNet"),
    ],
)
def test_bad_input_is_named(cli, given, tmp_path, arguments, message):
    tiny.save_timm(tmp_path / "resnet")

    assert message in cli("nvib-regularise", *arguments.format(**vars(given)).split(), code=2).err
    assert not (tmp_path / "uq-checkpoint").exists()
