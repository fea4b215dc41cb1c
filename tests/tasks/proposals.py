"""Tiny rerankers, recognisers and detectors, with rows whose truth is partly what they say.

What a model says is found here by transformers' own code, so it also checks the readers.
"""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import pandas as pd
import soundfile
import torch
import transformers
from PIL import Image

import uqtool
from tests.backbones import tiny
from tests.commands.samples import values

RATE, SIDE = 16_000, 64
CLASSES = ("cat", "dog", "barn")
LETTERS = ("<pad>", "<unk>", "|", *"ABCDE")


@cache
def _temporary():
    return TemporaryDirectory()


def without_pages():
    """Do what the fixture `no_page` does, in a fixture of a wider scope."""
    return mock.patch("uqtool.report.files.render_page", return_value="")


@cache
def figures(model, make_rows):
    """Return a checkpoint's figures on rows in memory, which every layout of them must give."""
    return values(uqtool.evaluate(model, make_rows()))


def folder(name):
    return Path(_temporary().name, name)


@cache
def reranker():
    tiny.save(folder("reranker"), "bert", num_labels=1)
    return folder("reranker")


def candidates(rows=120, seed=0, each=6):
    """A passage is mostly relevant if it is about a cat."""
    generator, found = np.random.default_rng(seed), []
    others = [word for word in tiny.WORDS if word != "cat"]
    for _ in range(rows):
        is_cat = generator.random(each) < 0.35
        passages = [" ".join(["cat"] * 2 * int(x) + [*generator.choice(others, 4)]) for x in is_cat]
        grades = is_cat ^ (generator.random(each) < 0.1)
        found.append((" ".join(generator.choice(others, 7)), passages, grades.astype(int).tolist()))
    return pd.DataFrame(found, columns=["query", "passages", "labels"])


@cache
def _recogniser():
    (path := folder("recogniser")).mkdir()
    (path / "vocab.json").write_text(json.dumps({x: at for at, x in enumerate(LETTERS)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(
        str(path / "vocab.json"), bos_token=None, eos_token=None
    )
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    settings = {"vocab_size": len(LETTERS), "pad_token_id": 0}
    network = tiny.save(path, "wav2vec2", "ForCTC", processor, **settings)
    # Centred logits make every letter likely, and this bias makes words short.
    sound = processor(audio=_noise(0, 1.0), sampling_rate=RATE, return_tensors="pt")
    network.lm_head.weight.mul_(3)
    network.lm_head.bias.sub_(network(**sound).logits[0].mean(dim=0))
    network.lm_head.bias[1:3] += torch.tensor([-50, 1.5])
    network.save_pretrained(path)
    return network, processor


def recogniser():
    _recogniser()
    return folder("recogniser")


def _noise(seed, seconds=0.3):
    return np.random.default_rng(seed).normal(0, 0.1, int(seconds * RATE)).astype(np.float32)


def heard(samples):
    network, processor = _recogniser()
    logits = network(**processor(audio=samples, sampling_rate=RATE, return_tensors="pt")).logits
    return processor.batch_decode(logits.argmax(dim=2))[0]


@cache
def _clip(seed, row):
    """A word is mostly wrong if it is long."""
    samples, generator = _noise([seed, row]), np.random.default_rng([seed, row, 1])
    soundfile.write(path := folder(f"clip-{seed}-{row}.wav"), samples, RATE, "FLOAT")
    is_wrong = lambda word: (len(word) > 3) ^ (generator.random() < 0.05)  # noqa: E731
    words = ["zebra" if is_wrong(word) else word for word in heard(samples).split()]
    return str(path), " ".join(words).lower() or "zebra"


def clips(rows=120, seed=0):
    return pd.DataFrame([_clip(seed, row) for row in range(rows)], columns=["audio", "text"])


def hum():
    samples = np.sin(np.arange(RATE) * 2 * np.pi / 20).astype(np.float32)
    soundfile.write(path := folder("hum.wav"), samples, RATE)
    return str(path)


@cache
def _detector():
    size = {"height": 16, "width": 16}
    processor = transformers.YolosImageProcessor(size=size)
    settings = {"id2label": dict(enumerate(CLASSES)), "num_detection_tokens": 6}
    network = tiny.save(folder("detector"), "yolos", "ForObjectDetection", processor, **settings)
    last = network.bbox_predictor.layers[-1]
    last.weight.mul_(2)
    last.bias[2:] -= 1
    network.save_pretrained(folder("detector"))
    return network, processor


def detector():
    _detector()
    return folder("detector")


def seen(image):
    """Return each query's score, class and corners, in the order of the queries."""
    network, processor = _detector()
    output = network(**processor(image, return_tensors="pt"))
    (found,) = processor.post_process_object_detection(output, 0.0, [image.size[::-1]])
    corners = found["boxes"].clamp_min(0).minimum(torch.tensor(image.size * 2))
    return found["scores"].numpy(), found["labels"].numpy(), corners.double().numpy()


@cache
def _scene(seed, row):
    """The first two queries are mostly right."""
    generator = np.random.default_rng([seed, row])
    pixels = generator.integers(256, size=(4, 4, 3), dtype=np.uint8)
    image = Image.fromarray(pixels).resize((SIDE, 3 * SIDE // 4))
    image.save(path := folder(f"scene-{seed}-{row}.png"))
    _, labels, corners = seen(image)
    is_true = (np.arange(len(labels)) < 2) ^ (generator.random(len(labels)) < 0.1)
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])[is_true].round(2)
    return str(path), {"bbox": boxes.tolist(), "category": [CLASSES[x] for x in labels[is_true]]}


def scenes(rows=120, seed=0):
    return pd.DataFrame([_scene(seed, row) for row in range(rows)], columns=["image", "objects"])


def blank():
    Image.new("RGB", (SIDE, SIDE), "white").save(path := folder("blank.png"))
    return str(path)
