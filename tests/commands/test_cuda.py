from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import uqtool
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
