from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import uqtool
from tests.backbones import tiny
from tests.commands import samples
from tests.tasks import proposals
from uqtool.backbones.extractor import Variant
from uqtool.backbones.loading import pretrained
from uqtool.backbones.spec import Runtime
from uqtool.heads.registry import METHODS
from uqtool.storage import checkpoint

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.usefixtures("no_page"),
]


def probabilities(checkpoint, data, **options):
    return np.stack(uqtool.load(checkpoint, **options).predict(Path(data)).probabilities)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.01), ("bfloat16", 0.05)])
@pytest.mark.parametrize("data", ["images", "texts"])
def test_a_gpu_predicts_what_the_cpu_does(given, fitted, data, dtype, tolerance):
    arguments = fitted(data), getattr(given, data)

    found = probabilities(*arguments, device="cuda", dtype=dtype)

    np.testing.assert_allclose(found, probabilities(*arguments, device="cpu"), atol=tolerance)


@pytest.mark.parametrize("head", METHODS)
def test_a_head_fitted_on_a_gpu_loads_on_the_cpu(cli, given, head):
    fit = cli("fit-head", "--data", given.table, "--head", head, "--device", "cuda", "--json").json

    again = cli("evaluate", "--device", "cpu", "--json").json

    nll = fit["models"]["fitted"]["nll"]["value"]
    assert again["models"]["fitted"]["nll"]["value"] == pytest.approx(nll, abs=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("model", "data"), [("bert", "texts"), ("t5", "pairs"), ("gpt2", "texts")])
def test_nvib_fitted_on_a_gpu_loads_on_the_cpu(cli, given, monkeypatch, model, data, dtype):
    monkeypatch.setattr("uqtool.fitting.nvib.gradient.CONFIDENCE", 1e-6)  # keep any fit
    monkeypatch.setattr("uqtool.fitting.nvib.gradient.WANTED_STEPS", 1)
    options = {"device": "cuda", "dtype": dtype, "no_quantised": True, "max_rows": 30}
    options |= {"prior_data": pd.read_csv(getattr(given, data))[:8]}
    fit = uqtool.nvib_regularise(getattr(given, model), getattr(given, data), **options)

    again = uqtool.evaluate(device="cpu")

    nll = fit["models"]["fitted"]["nll"]["value"]
    assert fit["nvib"]["tuned"]
    assert again["models"]["fitted"]["nll"]["value"] == pytest.approx(nll, rel=0.03)


def test_decisions_and_unlabelled_batches_are_the_cpus(cli):
    rows, new = samples.table(600), samples.table(200, 1).drop(columns="label")
    options = {"positive": "bee", "target_recall": 0.8, "coverage_by": "site", "hidden": "none"}
    uqtool.fit_head(data=rows, device="cuda", suspects="s.csv", **options)

    found, expected = (uqtool.load(device=x).predict(new, adapt=True) for x in ("cuda", "cpu"))
    reports = [uqtool.evaluate(data=new, device=x)["models"]["fitted"] for x in ("cuda", "cpu")]

    assert (found.prediction == expected.prediction).mean() > 0.98
    assert reports[0]["drift"] == pytest.approx(reports[1]["drift"], abs=0.01)


def test_logged_scores_are_calibrated_on_a_gpu(cli):
    table = samples.table()
    rows = pd.DataFrame({"z": 3 * table.a, "label": table.label == "ant"})

    found, expected = (
        uqtool.fit_head(data=rows, logit_column="z", device=x, out=x)["models"]["fitted"]["nll"]
        for x in ("cuda", "cpu")
    )

    assert found == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("model", "rows", "options"),
    [
        (None, "numbers", {"max_steps": 20}),
        (None, "label_sets", {}),
        ("encoder", "texts", {"task": "multi-label"}),
        ("tagger", "tagged", {"target_error": 0.3}),
        ("gpt2", "graded", {"answer_column": "reply", "target_error": 0.45}),
        ("t5", "questions", {"max_new_tokens": 3}),
    ],
)
def test_every_task_fits_and_judges_a_batch_on_a_gpu_as_on_the_cpu(
    cli, given, model, rows, options, dtype
):
    if model is None and dtype != "float32":
        pytest.skip("a table has no backbone")
    dtype = model and dtype
    data, new = getattr(samples, rows)(90), getattr(samples, rows)(40, 1)
    fit = uqtool.fit_head(
        model and getattr(given, model), data, device="cuda", dtype=dtype, **options
    )
    inputs = new[fit["run"]["inputs"]["columns"]]

    again = (
        uqtool.evaluate(data=new, device="cpu"),
        uqtool.evaluate(data=new, device="cuda", dtype=dtype),
    )
    batch = uqtool.evaluate(data=inputs, device="cuda")
    moved = uqtool.load(device="cpu").to("cuda").predict(inputs)

    on_cpu, on_gpu = (each["models"]["fitted"]["nll"]["value"] for each in again)
    assert on_gpu == pytest.approx(on_cpu, rel=0.15 if dtype == "bfloat16" else 0.01)
    assert batch["models"]["fitted"]["flagged"]["value"] == pytest.approx(
        moved.is_ood.mean(), abs=0.05
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("model", "rows", "options"),
    [
        (proposals.reranker, proposals.candidates, {}),
        (proposals.recogniser, proposals.clips, {"target_error": 0.4}),
        (proposals.detector, proposals.scenes, {"box_format": "xywh", "coverage": 0.6}),
    ],
)
def test_passages_words_and_boxes_are_judged_on_a_gpu(cli, model, rows, options, dtype):
    new = rows(20, 1)
    uqtool.fit_head(model(), rows(60), device="cuda", dtype=dtype, **options)

    on_gpu = uqtool.update("uq-checkpoint", new, device="cuda", out="next")
    on_cpu = uqtool.evaluate(data=new, device="cpu", dtype="float32")

    found, expected = (samples.values(each)["nll"] for each in (on_gpu, on_cpu))
    assert found == pytest.approx(expected, rel=0.2 if dtype == "bfloat16" else 0.01)
    assert len(uqtool.load("next", device="cuda").predict(new)) == 20


def test_a_loaded_model_takes_tensors_from_the_cpu(cli, fitted):
    network, inputs = (
        torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2)),
        torch.randn(200, 4),
    )
    uqtool.fit_head(network, (inputs, (inputs[:, 0] > 0).long()), device="cuda")
    tokens = dict(tiny.tokenizer()(tiny.TEXTS, padding=True, return_tensors="pt"))

    found = [
        uqtool.load(module=network, device="cuda")(inputs),
        uqtool.load(fitted("table"), device="cuda")(torch.zeros(2, 5)),
        uqtool.load(fitted("texts"), device="cuda")(**tokens),
    ]

    assert all(
        each.is_cuda and each.sum(dim=1).cpu().allclose(torch.ones(()).to(each.dtype))
        for each in found
    )


@pytest.mark.parametrize(("model", "data"), [("bert", "texts"), ("t5", "pairs")])
def test_a_large_model_is_read_straight_onto_the_device(cli, given, monkeypatch, model, data):
    options = {"tau_sigma": 0.5, "no_quantised": True, "max_rows": 20, "overwrite": True}
    arguments = getattr(given, model), getattr(given, data)
    expected = uqtool.nvib_regularise(*arguments, device="cpu", **options)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a simulated device has one thread
    monkeypatch.setattr(pretrained, "LARGEST_ON_THE_HOST", 0)
    finish, placements = transformers.PreTrainedModel.eval, []

    def note_placement(network):
        placements.append((network.dtype, network.device.type))
        return finish(network)

    monkeypatch.setattr(transformers.PreTrainedModel, "eval", note_placement)
    found = uqtool.nvib_regularise(*arguments, device="cuda", dtype="bfloat16", **options)

    assert set(placements) == {(torch.bfloat16, "cuda")}
    nlls = [each["models"]["fitted"]["nll"]["value"] for each in (found, expected)]
    assert nlls[0] == pytest.approx(nlls[1], rel=0.05)


def test_a_gpu_holds_one_variant_of_a_model_at_a_time(given):
    plain = tiny.extractor(given.bert, Runtime(device="cuda"))
    other = plain.changed(Variant("other", lambda model: None))

    networks = plain.backbone.network, other.backbone.network

    assert [each.device.type for each in networks] == ["cpu", "cuda"]
    assert plain.backbone.network.device.type == "cuda" and networks[1].device.type == "cpu"


@pytest.fixture
def small_memory(monkeypatch):
    """Return a function after which any batch of over three rows runs out in mid-pass."""

    def shrink():
        forward = torch.nn.Linear.forward

        def fail_late(layer, x):
            if x.is_cuda and x.dim() > 2 and len(x) > 3 and layer.out_features == 24:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return forward(layer, x)

        monkeypatch.setattr(torch.nn.Linear, "forward", fail_late)

    return shrink


@pytest.mark.parametrize(("model", "data"), [("bert", "texts"), ("t5", "pairs")])
def test_nvib_counts_nothing_twice_when_a_pass_is_retried(cli, given, small_memory, model, data):
    options = {"tau_alpha": 0, "no_quantised": True, "max_rows": 20, "device": "cuda"}
    arguments = getattr(given, model), getattr(given, data)
    options |= {"ood": [samples.texts(9, 5)]} if model == "bert" else {"max_new_tokens": 2}
    expected = uqtool.nvib_regularise(*arguments, out="roomy", **options)
    small_memory()

    found = uqtool.nvib_regularise(*arguments, out="tight", **options)

    assert found["nvib"]["prior_mass"] == pytest.approx(expected["nvib"]["prior_mass"], rel=1e-3)
    priors = [checkpoint.read(Path(each))[1]["nvib.safetensors"] for each in ("tight", "roomy")]
    torch.testing.assert_close(*priors, rtol=1e-4, atol=1e-5)


def test_attacks_answers_tags_and_gradient_steps_back_off(cli, given, fitted, small_memory):
    images = fitted("images")
    small_memory()
    options = {"device": "cuda", "overwrite": True}

    attacked = uqtool.evaluate(images, fgsm=2, stress_rows=9, device="cuda")
    reports = [
        uqtool.fit_head(given.t5, samples.questions(60, 7), max_new_tokens=2, **options),
        uqtool.fit_head(given.tagger, samples.tagged(60, 7), **options),
        uqtool.nvib_regularise(given.bert, given.texts, no_quantised=True, max_rows=30, **options),
    ]

    assert attacked["models"]["fitted"]["fgsm"]["2"]["nll"]["rows"] == 9
    assert all(each["models"]["fitted"]["nll"]["value"] > 0 for each in reports)


def test_a_model_that_does_not_fit_gets_a_message(cli, given, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("uqtool.backbones.loading.entry.narrow", refuse)
    samples.write(samples.texts(60, 9), "new.csv")

    assert "--dtype bfloat16" in cli("fit-head", given.bert, "--data", "new.csv", code=2).err


@pytest.mark.parametrize("kind", ["classes", "numbers"])
def test_trees_and_their_updates_are_the_cpus(cli, kind):
    rows, new = (samples.visits(400, seed) for seed in (0, 1))
    new = new.assign(target=new.target + 1)
    if kind == "classes":
        rows, new = (
            each.assign(target=np.where(each.target > 0, "up", "down")) for each in (rows, new)
        )
    uqtool.fit_head(data=rows, device="cuda", max_steps=10)

    reports = [uqtool.update(data=new, device=x, out=x, batch_rows=200) for x in ("cuda", "cpu")]

    found, expected = (each["models"]["fitted"]["nll"]["value"] for each in reports)
    assert found == pytest.approx(expected, abs=1e-3)
    assert len(uqtool.load("cuda", device="cpu").to("cuda").predict(new[:3])) == 3
