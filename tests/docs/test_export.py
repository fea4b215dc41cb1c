"""The servers of docs/export.md, from raw inputs, against `predict`."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import uqtool
from tests.backbones import tiny
from tests.commands import samples
from uqtool.backbones.loading.pretrained import image_preprocessor
from uqtool.backbones.loading.timm_models import from_timm
from uqtool.data.media import decode_image
from uqtool.export.preparation import image_steps, prepare_image

pytestmark = pytest.mark.usefixtures("no_page")
PAGE = (Path(__file__).parents[2] / "docs/export.md").read_text()
CODE = "\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S))
SERVER = {}
exec(CODE, SERVER)


def assert_same(served, predicted, tolerance=1e-3):
    assert len(served) == len(predicted)
    for row, expected in zip(served, predicted.to_dict("records"), strict=True):
        for name in row.keys() & expected.keys():
            if name == "prediction_set":
                assert set(row[name]) == set(expected[name])
            elif name in ("prediction", "is_ood", "abstain"):
                assert row[name] == expected[name]
            else:
                np.testing.assert_allclose(row[name], expected[name], tolerance, tolerance)


@pytest.mark.slow
def test_text_of_any_length_is_served_with_no_torch(cli, given):
    uqtool.fit_head(given.encoder, given.texts, max_length=12, target_error=0.3)
    cli("export", "--out", "m.onnx")
    texts = [*samples.texts(6, 1).text, "The DOG " * 40]

    served = [SERVER["from_text"]("m", text) for text in texts]

    assert {"abstain", "is_ood", "prediction_set"} <= served[0].keys()
    assert_same(served, uqtool.load().predict(texts))
    alone = f"{CODE}\nfrom_text('m', 'cat')\nimport sys\nassert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", alone], check=True)


@pytest.mark.slow
def test_tagged_words_are_served(cli, given):
    uqtool.fit_head(given.tagger, samples.tagged())
    cli("export", "--out", "m.onnx")
    sentences = samples.tagged(8, seed=1).tokens.tolist()

    served = [SERVER["from_words"]("m", words) for words in sentences]

    assert served == [list(tags) for tags in uqtool.load().predict(sentences).prediction]
    assert len({tag for tags in served for tag in tags}) > 2


@pytest.mark.slow
def test_an_image_file_is_served(cli, given, fitted):
    cli("export", fitted("images"), "--out", "m.onnx")
    paths = [*sorted(given.images.glob("*/1.png")), given.noise / "0.png", Path("wide.png")]
    Image.open(paths[0]).resize((41, 23)).save(paths[-1])

    served = [SERVER["from_image"]("m", path) for path in paths]

    assert any(row["is_ood"] for row in served)
    assert_same(served, uqtool.load(fitted("images")).predict(paths), 0.02)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P", "L", "1", "CMYK", "I;16", "I", "F"])
def test_the_server_decodes_an_image_as_predict_does(tmp_path, mode):
    noise = np.random.default_rng(0).random((9, 7, 4))
    deep = {"I;16": (65535 * noise).astype(np.uint16), "I": (65535 * noise).astype(np.int32)}
    if mode in (*deep, "F"):
        image = Image.fromarray(deep.get(mode, noise.astype(np.float32))[..., 0])
    else:
        image = Image.fromarray((255 * noise).astype(np.uint8)).convert(mode)
    image.save(path := tmp_path / ("a.tiff" if mode in ("CMYK", "I", "F") else "a.png"))

    assert np.array_equal(SERVER["decoded"](path), decode_image(path, "a"))


@pytest.mark.parametrize("kind", ["timm", "CLIP", "ConvNext", "Bit"])
def test_the_plain_steps_give_each_librarys_pixels(kind):
    import timm
    import transformers

    if kind == "timm":
        preprocessor = from_timm(timm.create_model("test_resnet")).preprocessor
    else:
        network = transformers.ViTModel(transformers.ViTConfig(num_hidden_layers=0))
        processor = getattr(transformers, f"{kind}ImageProcessor")()
        preprocessor = image_preprocessor(processor, network, None)
    image = tiny.images(1)[0].resize((317, 244))

    found = prepare_image(image, image_steps(preprocessor))

    assert np.abs(found - preprocessor([image])["pixel_values"][0].numpy()).mean() < 0.005


@pytest.mark.slow
def test_a_tables_row_is_served_with_its_threshold(cli):
    def spelt(rows):
        site = rows.site.map({"north": "North-East", "south": "sOUTH_bank"})
        return rows.assign(site=site, b=rows.b.where(rows.index % 9 > 0)).rename(
            columns={"c": "confidence"}
        )

    options = {"positive": "bee", "target_recall": 0.9, "coverage_by": "site", "hidden": "none"}
    uqtool.fit_head(data=spelt(samples.table()), **options)
    cli("export", "--out", "m.onnx")
    rows = spelt(samples.table(20, 1)).drop(columns="label")
    rows.loc[[1, 2], "site"], rows.loc[3, "a"] = ["NORTH-EAST", "west"], 1e6

    served = [SERVER["from_row"]("m", row) for row in rows.to_dict("records")]

    assert_same(served, uqtool.load().predict(rows))
    assert np.flatnonzero([row["unknown_category"] for row in served]).tolist() == [2]
    Path("n.serving.json").write_text("mine")
    assert "did not write" in cli("export", "--out", "n.onnx", code=2).err


@pytest.mark.slow
def test_heavy_tailed_intervals_are_served(cli):
    rows = samples.numbers().drop(columns="cost")
    uqtool.fit_head(data=rows, noise="student-t", hidden="none")
    cli("export", "--out", "m.onnx")

    served = [SERVER["from_row"]("m", row) for row in rows[:5].to_dict("records")]

    assert {"low", "high"} <= served[0].keys()
    assert_same(served, uqtool.load().predict(rows[:5]), 1e-4)


@pytest.mark.slow
def test_a_logged_percentage_is_served(cli):
    table = samples.table()
    rows = pd.DataFrame(
        {"risk": (100 / (1 + np.exp(1 - 2 * table.a))).round(), "label": table.label == "ant"}
    )
    uqtool.fit_head(data=rows, probability_column="risk", miss_cost=4)
    cli("export", "--out", "m.onnx")
    new = pd.DataFrame({"risk": [0.0, 0.5, 30, 100]})

    assert_same(
        [SERVER["from_row"]("m", row) for row in new.to_dict("records")], uqtool.load().predict(new)
    )
    for risk in (101, -1, np.nan):
        with pytest.raises(Exception, match=r"uqtool refuses this input.*from 0 to 100"):
            SERVER["from_row"]("m", {"risk": risk})


@pytest.mark.slow
def test_a_graph_of_shares_refuses_a_percentage_as_predict_does(cli):
    table = samples.table()
    rows = pd.DataFrame({"p": 1 / (1 + np.exp(1 - 2 * table.a)), "label": table.label == "ant"})
    uqtool.fit_head(data=rows, probability_column="p")
    cli("export", "--out", "m.onnx")

    with pytest.raises(uqtool.InputError, match="outside 0 to 1"):
        uqtool.load().predict(pd.DataFrame({"p": [85.0]}))
    with pytest.raises(Exception, match=r"uqtool refuses this input.*from 0 to 1"):
        SERVER["from_row"]("m", {"p": 85.0})


@pytest.mark.slow
def test_a_flagged_row_abstains_in_the_graph_too(cli):
    uqtool.fit_head(data=samples.table(), hidden="none", target_error=0.2)
    cli("export", "--out", "m.onnx")
    rows = samples.table(9, 1).drop(columns="label").assign(a=6.0, b=-3.0)

    served = [SERVER["from_row"]("m", row) for row in rows.to_dict("records")]

    assert all(row["is_ood"] and row["abstain"] and row["confidence"] > 0.9 for row in served)
    assert_same(served, uqtool.load().predict(rows))
