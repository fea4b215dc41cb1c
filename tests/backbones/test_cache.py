"""The feature cache: hits, misses, interruptions and sharing."""

import errno
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.backbones import tiny
from tests.backbones.tiny import TEXTS, assert_same
from uqtool.backbones.extractor import Variant
from uqtool.backbones.feature_cache import cached_models
from uqtool.backbones.spec import Runtime
from uqtool.messages import recording

MANY = [f"{first} {second}" for first in tiny.WORDS[:5] for second in tiny.WORDS[:4]]


@pytest.fixture
def network(folder):
    return tiny.save(folder, "bert")


def watch(model, before_batch=lambda sizes: None):
    """Return a list that grows by the size of each batch of several rows that the model runs."""
    sizes = []

    def hook(_, inputs):
        if len(inputs[0]) > 2:  # the checks run single rows and a pair
            before_batch(sizes)
            sizes.append(len(inputs[0]))

    model.backbone.network.classifier.register_forward_pre_hook(hook)
    return sizes


def test_a_hit_loads_no_backbone_even_after_the_model_has_moved(folder, network, monkeypatch):
    first = tiny.extractor(folder)
    expected = tiny.features(first, TEXTS)
    monkeypatch.delattr("uqtool.backbones.extractor.load_backbone")
    second = tiny.extractor(shutil.move(folder, folder.with_name("moved")))

    assert torch.equal(tiny.features(second, TEXTS[::-1]), expected.flip(0))
    assert_same(tiny.logits(second, TEXTS), tiny.logits_alone(network))
    assert replace(second.info, own_head=None) == replace(first.info, own_head=None)
    assert [entry[:2] for entry in cached_models()] == [(str(folder), 3)]


def test_only_rows_that_are_new_run_and_each_runs_once(folder, network):
    model = tiny.extractor(folder)
    tiny.features(model, MANY[:10])
    sizes, rows = watch(model), [*MANY[5:], *MANY[:12]]

    assert_same(tiny.logits(model, rows), tiny.logits_alone(network, rows))
    assert sum(sizes) == 10


def test_every_change_to_the_model_or_its_options_misses(folder, network):
    def other_weights():
        network.bert.pooler.dense.bias += 1
        network.save_pretrained(folder)
        return tiny.extractor(folder)

    def edited(name, **changes):
        tiny.edit_json(folder / name, **changes)
        return tiny.extractor(folder)

    halve = Variant("halved", lambda model: model.network.bert.pooler.dense.weight.mul_(0.5))
    seen = []
    for make in (
        lambda: tiny.extractor(folder),
        lambda: tiny.extractor(folder, max_length=6),
        lambda: tiny.extractor(folder, pooling="max"),
        lambda: tiny.extractor(folder, Runtime(dtype="bfloat16")),
        lambda: tiny.extractor(folder).changed(halve),
        other_weights,
        lambda: edited("config.json", hidden_act="relu"),
        lambda: edited("tokenizer_config.json", model_max_length=5),
    ):
        found = tiny.features(make(), TEXTS)
        assert not any(torch.equal(found, earlier) for earlier in seen)
        seen.append(found)


def test_a_change_to_a_file_or_to_the_preprocessing_misses(folder, tmp_path):
    network = tiny.save(folder, "vit", "ForImageClassification", tiny.image_processor())
    files = [tmp_path / "a.png", tmp_path / "b.png"]

    for first, mean in ((0, 0.5), (1, 0.5), (1, 0.1)):
        pictures, processor = (
            tiny.images()[first : first + 2],
            tiny.image_processor(image_mean=mean),
        )
        processor.save_pretrained(folder)
        for picture, file in zip(pictures, files, strict=True):
            picture.save(file)
        expected = network(**processor(images=pictures, return_tensors="pt")).logits
        assert_same(tiny.logits(tiny.extractor(folder), files), expected)


@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_pass_resumes(folder, network, monkeypatch, killed):
    def interrupt(sizes):
        if len(sizes) == 3:
            if killed:  # nothing more is written, and a draft is left behind
                first._cache.flush = lambda: None
                (first._cache.folder / ".draft.part").write_bytes(b"half")
            raise KeyboardInterrupt

    if killed:
        monkeypatch.setattr("uqtool.backbones.feature_cache.SHARD_SECONDS", -1)
    first, second = (tiny.extractor(folder, Runtime(batch_size=4)) for _ in range(2))
    watch(first, interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny.features(first, MANY)

    sizes = watch(second)
    assert_same(tiny.logits(second, MANY), tiny.logits_alone(network, MANY))
    assert sizes == [4, 4]


def test_two_jobs_fill_one_cache_at_once(folder, network, monkeypatch):
    monkeypatch.setattr("uqtool.backbones.feature_cache.SHARD_SECONDS", -1)
    jobs = [tiny.extractor(folder, Runtime(batch_size=4)) for _ in range(2)]
    rows, in_step = [MANY[:16], MANY[4:]], threading.Barrier(2, timeout=60)
    for job in jobs:
        watch(job, lambda sizes: len(sizes) or in_step.wait())

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(tiny.logits, jobs, rows))

    expected = tiny.logits_alone(network, MANY)
    assert_same(torch.cat(found), torch.cat([expected[:16], expected[4:]]))
    monkeypatch.delattr("uqtool.backbones.extractor.load_backbone")
    assert_same(tiny.logits(tiny.extractor(folder), MANY), expected)


@pytest.mark.parametrize("kept", [0, 30, -1])
def test_truncated_files_are_computed_again(folder, network, tmp_path, kept):
    tiny.features(tiny.extractor(folder), TEXTS)
    files = list(tmp_path.glob("cache/features/*/*"))
    for file in files:
        file.write_bytes(file.read_bytes()[:kept])

    assert len(files) == 2
    assert_same(tiny.logits(tiny.extractor(folder), TEXTS), tiny.logits_alone(network))


@pytest.mark.parametrize("name", ["card", "*.shard"])
def test_zeroed_bytes_in_a_file_of_the_right_size_change_no_result(folder, network, tmp_path, name):
    tiny.features(tiny.extractor(folder), TEXTS)
    (file,) = tmp_path.glob(f"cache/features/*/{name}")
    content = file.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")  # where safetensors' header ends
    file.write_bytes(content[:start] + bytes(64) + content[start + 64 :])

    assert_same(tiny.logits(tiny.extractor(folder), TEXTS), tiny.logits_alone(network))


def test_a_full_disk_costs_only_the_cache(folder, network, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    with recording(quiet=True) as transcript:
        assert_same(tiny.logits(tiny.extractor(folder), TEXTS), tiny.logits_alone(network))
    assert "No space left" in transcript.warnings[0]
    assert not list(tmp_path.glob("cache/features/*/*"))


def test_features_too_large_for_memory_are_mapped_from_disk(folder, network, monkeypatch):
    monkeypatch.setattr("uqtool.backbones.batching.LARGEST_IN_MEMORY", 64)
    assert_same(tiny.logits(tiny.extractor(folder), MANY), tiny.logits_alone(network, MANY))


def test_no_rows_and_one_row_keep_their_axes(folder, network):
    model = tiny.extractor(folder)
    assert tiny.features(model, []).shape == (0, 16)
    assert_close(tiny.logits(model, TEXTS[:1]), tiny.logits_alone(network, TEXTS[:1]))
