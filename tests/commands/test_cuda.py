from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import uqtool
from tests.commands import samples
from uqtool.heads.table import METHODS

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
    monkeypatch.setattr("uqtool.fitting.nvib_gradient.CONFIDENCE", 1e-6)  # keep any fit
    monkeypatch.setattr("uqtool.fitting.nvib_descent.WANTED_STEPS", 1)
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
