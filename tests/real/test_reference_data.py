"""The shipped recipes on real models and data, held to their promised figures."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

pytestmark = pytest.mark.shared
ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data"


@pytest.fixture(autouse=True)
def reference_data(monkeypatch):
    monkeypatch.setenv("UQTOOL_DATA", str(DATA))


def run(cli, recipe, out="uq-report"):
    cli("run", ROOT / "recipes" / f"{recipe}.yaml")
    return json.loads(Path(out, "report.json").read_text())["models"]


@pytest.mark.parametrize(
    ("recipe", "most_nll", "outliers"),
    [("cifar10", 0.385, "svhn"), ("clinc150", 0.229, "clinc150:oos")],
)
def test_the_default_head_is_calibrated_and_finds_outliers(cli, recipe, most_nll, outliers):
    models = run(cli, recipe)

    fitted = models["fitted"]
    assert fitted["nll"]["value"] <= most_nll
    assert fitted["nll"]["value"] < models["temperature"]["nll"]["value"]
    assert fitted["ood"][outliers]["auroc"]["value"] >= 0.95
    assert fitted["coverage"]["high"] >= 0.9


def test_the_reports_nll_follows_from_the_predictions(cli):
    fitted = run(cli, "clinc150")["fitted"]
    cli("predict", "intents", "--data", "clinc150", "--keep-column", "intent", "--out", "p.parquet")

    rows = pd.read_parquet("p.parquet")
    classes = json.loads(Path("intents/uqtool.json").read_text())["labels"]
    truth, probabilities = rows.intent.map(classes.index), np.stack(rows.probabilities)
    nll = log_loss(truth, probabilities, labels=range(len(classes)))
    assert nll == pytest.approx(fitted["nll"]["value"], abs=1e-4)


def test_a_table_gets_honest_intervals(cli):
    Path("concrete.csv").symlink_to(DATA / "uci" / "concrete.csv")

    models = run(cli, "concrete", out="concrete")

    assert json.loads(Path("concrete/report.json").read_text())["verdict"]["outcome"] == "better"
    assert models["fitted"]["coverage"]["high"] >= 0.9


def test_a_model_on_its_own_training_rows_is_reported(cli):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    assert "near perfect" in cli("fit-head", model, "--data", "sst2", "--max-rows", 600).err
