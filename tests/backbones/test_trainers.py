"""Checkpoints as trainers save them."""

import re
from argparse import Namespace
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

from tests.backbones import tiny
from tests.backbones.tiny import TEXTS, assert_same
from uqtool.backbones.loading.locate import SETTINGS_FILES, TOKENIZER_FILES
from uqtool.backbones.spec import Runtime
from uqtool.errors import InputError
from uqtool.nvib import attach
from uqtool.predictor.stored import bundle

IMAGES, SIDE = tiny.images(), 64


def prefixed(network, prefix):
    return {prefix + name: each for name, each in network.state_dict().items()}


def opened(tmp_path, content, architecture="test_resnet", **options):
    torch.save(content, tmp_path / "last.ckpt")
    weights = str(tmp_path / "last.ckpt")
    return tiny.extractor(architecture, Runtime(allow_pickle=True), weights=weights, **options)


def small_resnet(**options):
    """Return a network that is run on images of `SIDE` pixels, which are quick to examine."""
    overlay = {"input_size": (3, SIDE, SIDE)}
    return tiny.timm_model("test_resnet", pretrained_cfg_overlay=overlay, **options)


def assert_loads(model, network, pixels=None):
    pixels = tiny.timm_pixels(network, IMAGES) if pixels is None else pixels
    assert_same(tiny.logits(model, IMAGES), network.eval()(pixels))


def stale(network):
    return {name: each * 0 for name, each in network.state_dict().items()}


LAYOUTS = {
    "lightning": lambda n: {
        "state_dict": prefixed(n, "model.") | {"criterion.weight": torch.ones(3)},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
    },
    "numpy": lambda n: {"net": n.state_dict(), "best": np.float64(0.9), "out": Path("runs")},
    "wrapped": lambda n: {"run": {"model_state_dict": prefixed(n, "module._orig_mod.backbone.")}},
    "averaged": lambda n: {"state_dict": stale(n), "state_dict_ema": n.state_dict()},
    "averaged inside": lambda n: (
        {"model." + k: x for k, x in stale(n).items()} | prefixed(n, "ema.module.")
    ),
    "whole": lambda n: n,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_state_is_found_under_any_key_or_prefix(tmp_path, layout):
    network = small_resnet()

    model = opened(tmp_path, LAYOUTS[layout](network), image_size=SIDE)

    assert_loads(model, network)
    assert ("several networks" in str(model.info.warnings)) == ("averaged" in layout)
    assert "not used" not in str(model.info.warnings)


def test_a_head_of_dropout_and_a_linear_layer_is_the_models_own(tmp_path):
    network = small_resnet()
    network.fc = nn.Sequential(nn.Dropout(), nn.Linear(network.num_features, 5))
    network.requires_grad_(False)

    assert_loads(opened(tmp_path, network.state_dict(), image_size=SIDE), network)


def test_a_head_beside_the_backbone_is_the_models_own(tmp_path):
    body = small_resnet(num_classes=0)
    head = nn.Linear(body.num_features, 4, bias=False).requires_grad_(False)

    model = opened(tmp_path, prefixed(body, "encoder.") | prefixed(head, "head."), image_size=SIDE)

    assert_loads(model, nn.Sequential(body, head), tiny.timm_pixels(body, IMAGES))


def test_a_head_of_several_layers_is_named_as_unused(tmp_path):
    network = tiny.timm_model("test_resnet")
    network.fc = nn.Sequential(nn.Linear(network.num_features, 8), nn.ReLU(), nn.Linear(8, 3))

    info = opened(tmp_path, network.state_dict(), image_size=SIDE).info

    assert info.own_head is None and "fc.2.weight" in info.warnings[0]


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_training_files_channels_and_preprocessing_are_followed(tmp_path, name):
    size = {"img_size": 64} if name == "test_vit" else {}
    network = tiny.timm_model(name, in_chans=1, **size)
    args = Namespace(
        mean=[0.2], std=[0.4], img_size=64, input_size=None, crop_pct=0.8, interpolation="bilinear"
    )
    transform = timm.data.create_transform(
        64, mean=[0.2], std=[0.4], crop_pct=0.8, interpolation="bilinear"
    )

    model = opened(tmp_path, {"state_dict": network.state_dict(), "args": args}, name)

    assert_loads(model, network, torch.stack([transform(each.convert("L")) for each in IMAGES]))
    assert not model.info.warnings


def test_one_channel_needs_no_stored_settings(tmp_path):
    info = opened(tmp_path, tiny.timm_model("test_resnet", in_chans=1).state_dict()).info

    assert info.preprocessing["input_size"][0] == len(info.preprocessing["mean"]) == 1


def test_a_released_checkpoint_keeps_the_features_that_it_was_fitted_on(tmp_path):
    network = tiny.timm_model("test_resnet")
    content = {"model": network.state_dict(), "ema": stale(network), "args": Namespace(mean=[0.0])}

    assert_loads(opened(tmp_path, content, loader=1), network)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: {"epoch": 3}, "holds epoch, and no weights"),
        (
            lambda: {
                "state_dict": tiny.timm_model("test_vit").state_dict(),
                "args": Namespace(model="test_vit"),
            },
            "trained as test_vit",
        ),
        (lambda: tiny.timm_model("test_resnet", in_chans=6).state_dict(), "6 channels"),
    ],
)
def test_a_file_that_cannot_serve_says_what_it_holds(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        tiny.logits(opened(tmp_path, content()), IMAGES)


def test_a_tokenizer_without_its_vocabulary_is_refused(folder):
    tiny.save(folder, "bert")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')

    with pytest.raises(InputError, match="no vocabulary"):
        tiny.features(tiny.extractor(folder), TEXTS)


def test_trained_weights_that_go_unused_are_named(tmp_path):
    def warnings(name):
        return "".join(tiny.extractor(tmp_path / name).info.warnings)

    state = tiny.save(tmp_path / "own", "bert", "").state_dict()
    save_file(state | {"regressor.weight": torch.ones(1, 16)}, tmp_path / "own/model.safetensors")
    tiny.save(tmp_path / "setfit", "bert", "")
    (tmp_path / "setfit/model_head.pkl").write_bytes(b"never opened")
    tiny.save(tmp_path / "pretrained", "bert", "ForPreTraining")
    (tmp_path / "pretrained/training_args.bin").touch()

    assert "regressor.weight" in warnings("own") and "model_head.pkl" in warnings("setfit")
    assert not warnings("pretrained")
    tiny.save(tmp_path / "opt", "opt", "", num_hidden_layers=2)
    tiny.edit_json(tmp_path / "opt/config.json", num_hidden_layers=1)
    assert "decoder.layers.1" in warnings("opt")


def test_every_file_that_a_tokenizer_reads_is_bundled(folder, tmp_path):
    sources = "".join(
        p.read_text() for p in Path(transformers.__file__).parent.glob("models/*/tokenization*.py")
    )
    tables = re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", sources, re.S)
    names = {name for table in tables for name in re.findall(r':\s*"([^"]+)"', table)}
    assert {"dict.txt", "target_vocab.json", "word_shape.json"} <= names
    assert all(
        any(fnmatch(name, each) for each in SETTINGS_FILES + TOKENIZER_FILES) for name in names
    )

    tiny.save(folder, "bert")
    before = tiny.extractor(folder, loader=1).spec
    (folder / "dict.txt").write_text("a 1")
    bundle(tiny.extractor(folder).located, tmp_path / "bundle")

    assert (tmp_path / "bundle/dict.txt").exists() and tiny.extractor(
        folder, loader=1
    ).spec == before


def test_half_precision_spares_what_transformers_spares(folder):
    tiny.save(folder, "t5", transformers.T5EncoderModel)
    theirs = transformers.T5EncoderModel.from_pretrained(folder, dtype=torch.float16).encoder

    model = tiny.extractor(folder, Runtime(dtype="float16"))

    kinds = {
        name.removeprefix("encoder."): each.dtype
        for name, each in model.backbone.network.named_parameters()
    }
    assert sorted(map(str, kinds.values())) == sorted(
        str(each.dtype) for each in theirs.parameters()
    )
    assert kinds["block.0.layer.1.DenseReluDense.wo.weight"] == torch.float32
    assert tiny.features(model, TEXTS).isfinite().all()


def test_a_private_part_that_transformers_lacks_is_named(folder):
    network = tiny.save(folder, "bert")
    del network.config._attn_implementation_internal

    with pytest.raises(
        InputError, match=r"BertConfig._attn_implementation.*pip install 'transformers>="
    ):
        attach(network)
