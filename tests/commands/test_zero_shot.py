"""Class names make a model of an encoder, of an NLI model, and of CLIP or SigLIP."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from scipy.special import softmax

import uqtool
from tests.backbones import tiny
from tests.commands import samples

pytestmark = [pytest.mark.usefixtures("cli", "no_page"), pytest.mark.fits("with no search")]
CLASSES, ROWS = ["cat", "old_dog", "barn"], samples.texts(60).replace({"dog": "old_dog"})
SPELT = ["cat", "old dog", "barn"]


def chances(model, rows):
    return np.stack(uqtool.load(model, classes=CLASSES).predict(rows).probabilities)


@pytest.fixture
def nli(tmp_path):
    names = dict(enumerate(["contradiction", "neutral", "entailment"]))
    words = tiny.tokenizer(more=[f"{each.split()[-1]}." for each in SPELT])
    tiny.save(
        tmp_path / "nli",
        "bert",
        processor=words,
        id2label=names,
        label2id={v: k for k, v in names.items()},
    )
    return tmp_path / "nli"


@pytest.fixture
def encoder(tmp_path):
    from tests.backbones.test_sentence import modules, save

    save(tmp_path / "sentences", modules.Pooling(16))
    return tmp_path / "sentences"


def test_an_encoder_gives_the_softmax_of_its_cosines(encoder):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(encoder), device="cpu")
    cosines = model.similarity(model.encode(tiny.TEXTS), model.encode(SPELT))

    np.testing.assert_allclose(chances(encoder, tiny.TEXTS), softmax(20 * cosines, 1), atol=1e-4)


def test_an_nli_model_gives_what_the_pipeline_does(nli):
    results = transformers.pipeline("zero-shot-classification", str(nli))(tiny.TEXTS, SPELT)

    expected = [[each["scores"][each["labels"].index(x)] for x in SPELT] for each in results]
    assert np.ptp(expected) > 1e-3
    np.testing.assert_allclose(chances(nli, tiny.TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_model_of_images_and_texts_gives_its_own_logits(tmp_path, kind):
    words = tiny.tokenizer(more=[f"{each.split()[-1]}." for each in SPELT])
    network = tiny.save(tmp_path / kind, kind, "", tiny.image_processor())
    words.save_pretrained(tmp_path / kind)
    captions = [f"a photo of a {each}." for each in SPELT]
    tokens = words(captions, padding="max_length", max_length=34, return_tensors="pt").input_ids
    pixels = tiny.image_processor()(tiny.images(), return_tensors="pt").pixel_values

    found = chances(tmp_path / kind, tiny.images())

    expected = network(input_ids=tokens, pixel_values=pixels).logits_per_image.softmax(dim=1)
    torch.testing.assert_close(torch.tensor(found).float(), expected, atol=1e-4, rtol=0)


def test_with_no_labels_it_predicts_and_says_that_nothing_is_calibrated(cli, encoder):
    data = samples.write(ROWS[["text"]], "pool.csv")

    said = cli(
        "predict", encoder, "--classes", "cat,old_dog,barn", "--data", data, "--out", "p.csv"
    )

    assert "Nothing is calibrated" in said.err
    rows = pd.read_csv("p.csv")
    assert {"prediction_set", "is_ood"}.isdisjoint(rows)
    np.testing.assert_allclose(
        rows["probabilities.old_dog"], chances(encoder, ROWS)[:, 1], atol=1e-5
    )


@pytest.mark.parametrize("model", ["encoder", "nli"])
def test_the_zero_shot_model_is_the_baseline_of_a_fit(request, model):
    model, new = request.getfixturevalue(model), samples.texts(30, 1).replace({"dog": "old_dog"})

    report = uqtool.fit_head(model, ROWS, test_data=new, classes=CLASSES, quiet=True)

    own = chances(model, new)[range(30), [*map(CLASSES.index, new.label)]]
    assert report["original"] == "zero-shot"
    assert "zero-shot" in report["verdict"]["comparison"]
    for found in (report, uqtool.evaluate(data=new), uqtool.evaluate(model, new, classes=CLASSES)):
        original = found["models"].get("original", found["models"]["fitted"])
        assert original["nll"]["value"] == pytest.approx(-np.log(own).mean(), abs=1e-3)


def test_a_model_that_cannot_read_names_says_so(cli, given):
    options = ("--classes", "ant,bee", "--data", given.images, "--out", "p.csv")

    assert "cannot tell these classes by name" in cli("predict", given.vit, *options, code=2).err
