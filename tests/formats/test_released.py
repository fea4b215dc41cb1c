"""What any release wrote opens in this one, and means the same."""

import json
from pathlib import Path
from typing import get_args

import pandas as pd
import pytest
import torch

import uqtool
from tests.commands.samples import about
from uqtool.decisions import ood
from uqtool.decisions.distances import MahalanobisModel
from uqtool.heads.base import Head
from uqtool.heads.registry import KINDS
from uqtool.options.tasks import TASKS
from uqtool.options.values import OodScore
from uqtool.predictor import migrations
from uqtool.storage import checkpoint
from uqtool.tasks.registry import find_task

HERE = Path(__file__).parent
STORED = sorted(path.parent for path in HERE.glob("*/*/uqtool.json"))


@pytest.mark.parametrize("folder", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
@pytest.mark.parametrize("later_scores", [(), ("a-later-score",)])
def test_a_stored_checkpoint_predicts_what_it_did(folder, later_scores, monkeypatch):
    monkeypatch.setattr(ood, "SCORES", (*ood.SCORES, *later_scores))
    expected = list(map(json.loads, (folder / "expected.jsonl").read_text().splitlines()))

    predicted = uqtool.load(folder).predict(next(folder.glob("inputs*")))

    found = json.loads(predicted.to_json(orient="records"))
    assert len(expected) >= 3
    tensors = checkpoint.read(folder)[1].get("head.safetensors", {})
    read_rows = (
        "detector.landmarks.last.bank" in tensors and tensors["detector.weights"][:, 7].any()
    )
    for row, wanted in zip(found[: len(expected)], expected, strict=True):
        # Where centroids stand in for stored rows, the score moves, and the flag must still hold.
        for column in wanted.keys() - ({"ood_score"} if read_rows else set()):
            # The outlier score is centred, in deviations, and CPUs round its distances apart.
            tolerance = 1e-3 if column == "ood_score" else 1e-4
            assert row[column] == about(wanted[column], tolerance), column


def test_centroids_in_place_of_stored_rows_keep_the_share_that_is_flagged():
    generator = torch.Generator().manual_seed(0)
    labels, centres = torch.arange(6000) % 3, torch.randn(3, 12, generator=generator)
    x = centres[labels] + torch.randn(6000, 12, generator=generator)
    geometry = MahalanobisModel.fit(x, labels, torch.arange(1000), unit_length=True)
    bank, new = geometry._scale(x).split([1000, 5000])
    old = torch.cdist(new, bank).kthvalue(3, dim=1).values.double()
    weights = torch.eye(len(ood.SCORES)).double()[None, ood.SCORES.index("neighbours")]
    stored = geometry.state_dict(prefix=migrations.LAST) | {
        f"{migrations.LAST}bank": bank.half(),
        "detector.weights": weights,
        "detector.offsets": torch.zeros(1).double(),
        "detector.thresholds": old.quantile(0.95).repeat(len(ood.SCORES)),
    }

    detector = ood.Detector.from_tensors(migrations.upgraded(stored), "detector.")

    scores = detector({}, x[1000:], {})
    for name in ("combined", "neighbours"):
        assert 0.035 < (scores[name] > detector.threshold(name)).double().mean() < 0.065
    assert torch.corrcoef(torch.stack([old, scores["combined"]]))[0, 1] > 0.7


def test_the_option_offers_exactly_the_scores_that_are_stored():
    assert set(get_args(OodScore)) == set(ood.SCORES)


def test_every_kind_of_head_has_a_fixture():
    models = [uqtool.load(folder) for folder in STORED]
    kinds = {kind for each in STORED for kind in checkpoint.read(each)[0]["heads"].values()}

    inner = {x.kind for each in models for x in each.modules() if isinstance(x, Head)}
    assert kinds | inner == {
        *KINDS,
        *(x.head_type.kind for x in map(find_task, TASKS) if x.head_type),
    }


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
