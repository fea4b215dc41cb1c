"""Small real checkpoints, against their libraries' own loaders."""

import pytest
import timm
import torch

from tests.backbones import tiny

pytestmark = pytest.mark.hub


@torch.no_grad()
def test_resnet18_gives_its_logits_and_imagenets_names():
    network, pictures = (
        timm.create_model("resnet18.a1_in1k", pretrained=True).eval(),
        tiny.images(2),
    )
    model = tiny.extractor("timm/resnet18.a1_in1k")

    tiny.assert_same(tiny.logits(model, pictures), network(tiny.timm_pixels(network, pictures)))
    assert model.info.own_head.labels[1].startswith("goldfish")
    assert len(model.spec.revision) == 40


def test_minilm_gives_the_embeddings_of_sentence_transformers():
    library = pytest.importorskip("sentence_transformers")
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*tiny.TEXTS, "A long day. " * 100]
    expected = library.SentenceTransformer(name, device="cpu").encode(texts)
    tiny.assert_same(tiny.features(tiny.extractor(name), texts), torch.from_numpy(expected))
