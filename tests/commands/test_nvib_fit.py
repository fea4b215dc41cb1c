"""The default of `nvib-regularise`: the gradient fit, and the token temperature."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy import optimize, stats
from torch.nn.functional import cross_entropy

import uqtool
from tests.backbones import tiny
from tests.commands import samples
from uqtool.backbones.token_scores import INVERSE_TEMPERATURES, best_temperature, nll_curve
from uqtool.fitting.nvib import gradient
from uqtool.fitting.nvib.gradient import confirm, paired_losses
from uqtool.storage import checkpoint

pytestmark = pytest.mark.usefixtures("no_page")
BRIEF = {"no_quantised": True, "quiet": True, "overwrite": True}


def nll(report, model, *path):
    figures = report["models"][model]
    for key in path:
        figures = figures[key]
    return figures["nll"]["value"]


def phrases(words, rows, seed):
    generator = np.random.default_rng(seed)
    return {"text": [" ".join(generator.choice(words, 12)) for _ in range(rows)]}


@pytest.fixture
def trained_on(monkeypatch):
    """Collects the texts that any step took a gradient on."""
    seen, step = set(), gradient.Descent._gradient

    def recorded(self, rows, loss):
        seen.update(rows.inputs[row][0] for row in range(len(rows)))
        return step(self, rows, loss)

    monkeypatch.setattr(gradient.Descent, "_gradient", recorded)
    return seen


def test_a_generator_learns_and_its_checkpoint_keeps_what_it_learnt(cli, given):
    report = uqtool.nvib_regularise(given.t5, given.pairs, max_new_tokens=5, **BRIEF)

    assert report["nvib"]["tuned"] and report["method"]["settings"]["way"] == "gradient"
    assert report["differences"]["temperature"]["nll"]["outcome"] == "better"
    assert nll(report, "temperature") < nll(report, "original")
    assert report["models"]["temperature"]["rouge_l"] == report["models"]["original"]["rouge_l"]
    assert any("old domain was not measured" in each for each in report["verdict"]["findings"])
    assert cli("evaluate", "--json").json["models"] == report["models"]


def test_the_loaded_model_gives_the_reports_nll_with_unchanged_weights(cli, given):
    rows = phrases(tiny.WORDS[:3], 30, 1)
    report = uqtool.nvib_regularise(
        given.gpt2, phrases(tiny.WORDS[:3], 40, 0), test_data=rows, **BRIEF
    )
    model, batch = uqtool.load(), tiny.tokenizer()(rows["text"], return_tensors="pt")

    output = model(**batch, labels=batch["input_ids"])

    assert report["nvib"]["tuned"] and report["method"]["details"]["temperature"] != 1
    found = cross_entropy(output.logits[:, :-1].mT, batch["input_ids"][:, 1:]).item()
    assert [found, output.loss.item()] == pytest.approx([nll(report, "fitted")] * 2, abs=1e-4)
    stock = transformers.AutoModelForCausalLM.from_pretrained(given.gpt2)
    assert all(map(torch.equal, model.parameters(), stock.parameters()))


@pytest.mark.parametrize("model", [pytest.param("bert", marks=pytest.mark.slow), "encoder"])
@pytest.mark.fits("with no search")
def test_a_classifiers_sets_come_from_rows_that_no_step_saw(
    cli, given, trained_on, monkeypatch, model
):
    monkeypatch.setattr(gradient, "CONFIDENCE", 1e-9)  # keep any fit
    test = samples.texts(30, 1)
    report = uqtool.nvib_regularise(getattr(given, model), given.texts, test_data=test, **BRIEF)

    unseen = samples.texts()[~samples.texts().text.isin(trained_on)]
    loaded = uqtool.load()
    predicted = np.stack(loaded.predict(unseen).probabilities)
    truth = unseen.label.map([each.lower() for each in loaded.labels].index)
    stored = checkpoint.read(Path("uq-checkpoint"))[1]["head.safetensors"]["held_out.nonconformity"]
    assert report["nvib"]["tuned"] and len(unseen) == 24 and not trained_on & set(test.text)
    expected = np.sort(-np.log(predicted[np.arange(len(unseen)), truth]))
    np.testing.assert_allclose(stored[:, 0].sort().values, expected, atol=1e-4)
    again = ("fit-head", "uq-checkpoint", "--data", given.texts, "--out", "head", "--last-layer")
    assert "Fit it on other rows" in cli(*again, code=2).err
    more = samples.write(samples.texts(60, 2), "more.csv")
    data = cli(*again, "--data", more, "--json").json["run"]["data"]
    assert data["fit_rows"] + data["test_rows"] == 60
    if model == "bert":
        assert cli("export", "--out", "m.onnx", "--json").json["largest_difference"] < 1e-3


def test_labels_with_nothing_to_learn_leave_the_model_as_it_was(cli, given):
    rows = samples.texts(150)
    rows["label"] = np.random.default_rng(0).permutation(rows.label)

    report = uqtool.nvib_regularise(given.bert, rows, **BRIEF)

    assert not report["nvib"]["tuned"] and "identity" in report["verdict"]["headline"]
    assert nll(report, "fitted") == nll(report, "temperature")


def test_prior_data_holds_the_model_and_both_domains_are_scored(
    cli, given, trained_on, monkeypatch
):
    new, old = phrases(tiny.WORDS[:3], 60, 0), phrases(tiny.WORDS[3:], 40, 1)
    monkeypatch.setattr(gradient, "SHRINKAGE", 0)  # which also keeps the old domain

    held = uqtool.nvib_regularise(given.gpt2, new, prior_data=old, **BRIEF)
    monkeypatch.setattr(gradient, "REPLAY_WEIGHT", 0)
    free = uqtool.nvib_regularise(given.gpt2, new, prior_data=old, **BRIEF)

    drifts = [each["method"]["details"]["old_domain"] for each in (held, free)]
    assert drifts[0]["divergence"] < 0.8 * drifts[1]["divergence"]
    scored = held["models"]["fitted"]["shift"][drifts[0]["name"]]["nll"]["rows"]
    assert scored == len(set(old["text"]) - trained_on) == 20
    assert "It is worse than before on" in free["verdict"]["headline"]


def test_prior_data_without_labels_is_measured_by_its_predictions(cli, given, monkeypatch):
    old = samples.write(samples.texts(20, 3)[["text"]], "old.csv")
    monkeypatch.setattr(gradient, "WANTED_STEPS", 1)  # two epochs are enough for a gain

    report = uqtool.nvib_regularise(
        given.t5, given.pairs, prior_data=old, max_new_tokens=4, **BRIEF
    )

    assert "shift" not in report["models"]["fitted"]
    assert any("predictions changed, on 10 unseen" in x for x in report["verdict"]["findings"])


def test_a_plain_generators_temperature_never_sees_the_row_that_it_scores(cli, given):
    rows = phrases(tiny.WORDS, 2, 0)
    network = transformers.AutoModelForCausalLM.from_pretrained(given.gpt2)
    tokens = tiny.tokenizer()(rows["text"], return_tensors="pt")["input_ids"]
    logits, labels = network(tokens).logits[:, :-1].detach(), tokens[:, 1:]
    losses = np.array(
        [
            [cross_entropy(z * each, y) for each in INVERSE_TEMPERATURES]
            for z, y in zip(logits, labels, strict=True)
        ]
    )

    report = uqtool.evaluate(given.gpt2, rows, quiet=True)

    expected = losses[[0, 1], losses.argmin(axis=1)[::-1]].mean()
    assert nll(report, "temperature") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("classes", [3, 5000])
def test_the_curve_finds_the_temperature_that_an_optimiser_does(classes):
    generator = torch.Generator().manual_seed(0)
    logits = 6 * torch.randn(400, classes, generator=generator)
    labels = torch.multinomial((logits / 1.7).softmax(dim=1), 1, generator=generator)[:, 0]

    curve = nll_curve(logits, labels)

    exact = optimize.minimize_scalar(
        lambda t: cross_entropy(logits.double() / t, labels).item(), bounds=(0.5, 5)
    )
    assert best_temperature(curve[None]) == pytest.approx(exact.x, rel=0.01)
    assert curve[:-1].min() / curve[-1] == pytest.approx(exact.fun, abs=1e-3)


def test_the_confirmation_is_a_paired_t_test():
    before, after = np.random.default_rng(0).exponential(size=(2, 12))
    curves = (np.column_stack([each + 1, each, np.ones(12)]) for each in (before, after))

    found = confirm(12, *paired_losses(*curves, list(np.arange(12)[:, None])))

    expected = stats.ttest_rel(before, after, alternative="greater").confidence_interval(0.9)
    assert found.gain_at_least == pytest.approx(expected.low)


def test_a_row_confirms_the_gain_only_from_before_its_first_step(cli, given, monkeypatch):
    """A fit that memorises random labels in its first steps must not be kept."""
    monkeypatch.setattr(gradient, "WANTED_STEPS", 400)
    monkeypatch.setattr(gradient, "MOST_EPOCHS", 30)
    rows = samples.texts(60)
    rows["label"] = np.random.default_rng(1).permutation(rows.label)

    fit = uqtool.nvib_regularise(given.bert, rows, **BRIEF)["method"]["details"]["fit"]

    assert fit["confirmation"]["rows"] == 48 - fit["rows"] + round(0.75 * fit["rows"])
    assert fit["steps"] == 90 and not fit["confirmation"]["confirmed"]


def test_a_cache_that_changes_the_text_is_refused(cli, given, monkeypatch):
    monkeypatch.setattr(
        "uqtool.nvib.layer.cached_key_bias",
        lambda cache, new, keys, layer: 9 * torch.arange(keys, dtype=new.dtype).view(1, 1, 1, -1),
    )

    failed = cli("nvib-regularise", given.gpt2, "--data", given.texts, "--tau-sigma", 1, code=2)

    assert "KV cache" in failed.err
