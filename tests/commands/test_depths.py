import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import uqtool
from tests.backbones import tiny
from tests.commands import samples
from uqtool.data import augmentations as damage
from uqtool.data import corruptions
from uqtool.data.inputs import items_in_memory

NEW = samples.corners(30, seed=1)


def nll(report, model="fitted"):
    return report["models"][model]["nll"]["value"]


def probabilities(model, inputs=NEW["image"]):
    return np.stack(model.predict(inputs).probabilities)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    root = tmp_path_factory.mktemp("deep")
    tiny.save_deep_resnet(root / "model")
    report = fit(root, root / "out", bundle=True, fgsm=4, learning_curve=True, no_examples=True)
    return root, report


def fit(root, out="out", **options):
    data = {"train": samples.corners(), "test": samples.corners(seed=2)}
    return uqtool.fit_head(root / "model", data, out=out, no_own_head=True, quiet=True, **options)


@pytest.mark.usefixtures("cli", "no_page")
def test_the_depths_are_read_unasked_and_one_option_forces_the_last_layer(deep):
    root, report = deep

    forced = fit(root, last_layer=True)

    assert nll(report) < 0.7 * nll(forced)
    assert nll(report, "temperature") == pytest.approx(nll(forced, "temperature"), rel=1e-4)
    assert json.loads(Path("out/uqtool.json").read_text())["taps"] == []


def test_the_page_shows_the_depths_that_are_used(deep):
    root, report = deep
    used = report["method"]["details"]["depths"]["used"]

    table = (root / "out/report.html").read_text().partition('id="depths"')[2]

    assert max(used, key=lambda each: each["weight"])["statistic"] == "grid"
    assert sum(each["weight"] for each in used) == pytest.approx(1)
    assert all(each["module"] in table for each in used)


def test_the_attack_and_the_learning_curve_go_through_the_depths(deep):
    _, report = deep
    attacked = report["models"]["fitted"]["fgsm"]

    assert attacked["4"]["nll"]["value"] > 1.5 * attacked["0"]["nll"]["value"]
    fewest = report["learning_curve"][0]
    assert fewest["rows"] == 45 and nll(fewest) < 0.8 * nll(fewest, "temperature")


@pytest.mark.slow
def test_the_graph_the_module_and_a_moved_bundle_all_agree_with_predict(cli, deep):
    shutil.copytree(deep[0] / "out", "moved")
    model = uqtool.load("moved")
    pixels = tiny.image_processor(size={"height": 64, "width": 64})(
        NEW["image"], return_tensors="pt"
    )

    cli("export", "moved", "--out", "m.onnx")

    session = onnxruntime.InferenceSession("m.onnx")
    exported, *_ = session.run(None, {"pixel_values": pixels["pixel_values"].numpy()})
    np.testing.assert_allclose(exported, probabilities(model), atol=1e-3)
    np.testing.assert_allclose(model(**pixels).numpy(), probabilities(model), atol=1e-4)


def test_pixels_that_are_not_finite_get_no_confidence(deep):
    pixels = torch.zeros(2, 3, 64, 64)
    pixels[0, 0, 9, 9], pixels[1] = torch.nan, 1e30

    found = uqtool.load(deep[0] / "out")(pixels)

    np.testing.assert_allclose(found, 1 / 3, atol=1e-4)


@pytest.mark.usefixtures("no_page")
def test_many_rows_are_cached_condensed_and_score_the_same(cli, deep, monkeypatch):
    def scored(cache):
        monkeypatch.setenv("UQTOOL_CACHE", cache)
        reports = [uqtool.evaluate(deep[0] / "out", NEW, quiet=True) for _ in range(2)]
        assert nll(reports[0]) == nll(reports[1])
        return nll(reports[0]), sum(each.stat().st_size for each in Path(cache).rglob("*.shard"))

    whole, large = scored("whole")
    monkeypatch.setattr("uqtool.predictor.predictor.MOST_NUMBERS", 0)
    condensed, small = scored("condensed")

    assert condensed == pytest.approx(whole, abs=1e-4) and small < large / 2


@pytest.mark.usefixtures("cli", "no_page")
@pytest.mark.parametrize("options", [{"calibration_rows": 30}, {"head": "vc", "max_steps": 5}])
def test_other_ways_to_fit_read_the_depths_too(deep, options):
    report = fit(deep[0], **options)

    assert nll(report) < 0.8 * nll(report, "temperature")
    assert report["models"]["fitted"]["coverage"]["value"] > 0.8


@pytest.mark.usefixtures("cli", "no_page")
def test_a_temperature_on_the_models_own_head_stays_just_that(given):
    report = uqtool.fit_head(given.bert, given.texts, head="temperature")

    assert nll(report) == nll(report, "temperature")


@pytest.mark.usefixtures("no_page")
def test_a_plain_module_is_read_at_several_depths_and_left_as_it_was(cli):
    torch.manual_seed(0)
    layers = [x for n in (3, 4, 4) for x in (nn.Conv2d(n, 4, 3, padding=1), nn.ReLU())]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    pixels = torch.from_numpy(np.stack(samples.corners(240)["image"])).movedim(3, 1) / 64 - 2
    rows, new = ((pixels[at], torch.arange(240)[at] % 3) for at in (slice(150), slice(150, None)))

    report = uqtool.fit_head(network, rows, test_data=new, quiet=True)

    model = uqtool.load(module=network)
    assert nll(report) < 0.7 * nll(report, "temperature")
    assert nll(uqtool.evaluate(data=new, module=network)) == pytest.approx(nll(report), abs=1e-4)
    np.testing.assert_allclose(model(new[0]).detach(), probabilities(model, new[0]), atol=1e-5)
    assert network.training and all(each.requires_grad for each in network.parameters())
    assert "last_layer=True" in cli("export", "--out", "m.onnx", code=2).err
    assert not list(Path().glob("m.*"))


@pytest.mark.parametrize("modality", ["image", "text"])
def test_copies_are_damaged_the_same_each_time_and_never_as_a_stress_test_damages(modality):
    rows = NEW["image"] if modality == "image" else list(samples.texts(30).text)
    items = items_in_memory(rows, modality)

    def contents(each):
        return [np.asarray(each[row]).tobytes() for row in range(len(each))]

    copies = contents(damage.damaged(items, range(30)).items)

    changed = set(copies) - set(contents(items))
    assert copies == contents(damage.damaged(items, range(30)).items) and len(changed) > 20
    for kind in corruptions.CORRUPTIONS[modality]:
        for level in corruptions.SEVERITIES:
            assert changed.isdisjoint(contents(corruptions.corrupted(items, kind, level)))
    if modality == "text":  # no typos: letters keep their order, and none is new
        texts = damage.damaged(items, range(30), without=("split", "join", "cut")).items
        assert {word for row in range(30) for word in texts[row][0].split()} <= set(tiny.WORDS)


def test_a_large_photograph_is_shrunk_before_it_is_damaged_and_a_tiny_one_survives():
    photos = [NEW["image"][0].resize(size) for size in ((1200, 900), (1, 1), (2, 300))]

    copies = damage.damaged(items_in_memory(photos, "image"), [0, *[1, 2] * 40]).items

    assert [copies[row].size for row in range(81)] == [(597, 448), *[(1, 1), (2, 300)] * 40]


def test_most_copies_of_texts_stay_the_same_without_a_fold():
    items = items_in_memory(list(samples.texts(200).text), "text")

    whole, part = (damage.damaged(items, range(count)).items for count in (200, 160))

    assert np.mean(whole.digests[:160] == part.digests) > 0.8
