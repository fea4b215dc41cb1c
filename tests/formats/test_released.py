"""What any release wrote opens in this one, and means the same."""

import json
from pathlib import Path
from typing import get_args

import pandas as pd
import pytest

import uqtool
from uqtool import checkpoint
from uqtool.decisions import ood
from uqtool.heads.base import Head
from uqtool.heads.table import KINDS
from uqtool.options.values import OodScore
from uqtool.tasks.table import STRUCTURED_TASKS

HERE = Path(__file__).parent
STORED = sorted(path.parent for path in HERE.glob("*/*/uqtool.json"))


def about(value, tolerance):
    if isinstance(value, list):
        return [about(each, tolerance) for each in value]
    if isinstance(value, dict):
        return {key: about(each, tolerance) for key, each in value.items()}
    return pytest.approx(value, rel=1e-3, abs=tolerance) if isinstance(value, float) else value


@pytest.mark.parametrize("folder", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
@pytest.mark.parametrize("later_scores", [(), ("a-later-score",)])
def test_a_stored_checkpoint_predicts_what_it_did(folder, later_scores, monkeypatch):
    monkeypatch.setattr(ood, "SCORES", (*ood.SCORES, *later_scores))
    expected = list(map(json.loads, (folder / "expected.jsonl").read_text().splitlines()))

    predicted = uqtool.load(folder).predict(next(folder.glob("inputs*")))

    found = json.loads(predicted.to_json(orient="records"))
    assert len(expected) >= 3
    for row, wanted in zip(found[: len(expected)], expected, strict=True):
        for column in wanted:
            # The outlier score is centred, in deviations, and CPUs round its distances apart.
            assert row[column] == about(wanted[column], 1e-3 if column == "ood_score" else 1e-4), (
                column
            )


def test_the_option_offers_exactly_the_scores_that_are_stored():
    assert set(get_args(OodScore)) == set(ood.SCORES)


def test_every_kind_of_head_has_a_fixture():
    models = [uqtool.load(folder) for folder in STORED]
    kinds = {kind for each in STORED for kind in checkpoint.read(each)[0]["heads"].values()}

    inner = {x.kind for each in models for x in each.modules() if isinstance(x, Head)}
    assert kinds | inner == {*KINDS, *(each.head_type.kind for each in STRUCTURED_TASKS.values())}


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize("report", sorted(HERE.glob("*/*/report.json")))
def test_a_stored_report_serves_as_a_paired_baseline(cli, report):
    folder = report.parent
    positions = checkpoint.read(folder)[1]["split.safetensors"]["test_positions"]
    pd.read_csv(folder / "inputs.csv").iloc[positions.tolist()].to_csv("test.csv", index=False)

    new = cli("evaluate", folder, "--data", "test.csv", "--baseline", report, "--json").json

    assert new["passed"] and all("row by row" in each["detail"] for each in new["gates"])
    before = json.loads(report.read_text())["models"]["fitted"]["nll"]["value"]
    assert new["models"]["fitted"]["nll"]["value"] == pytest.approx(before)
