"""Forming batches, and shrinking them when memory runs out."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.backbones import tiny
from uqtool.backbones.batching import CALL_TOKENS, TOKENS, plan_batches, prefetched
from uqtool.backbones.preprocessing import Preprocessor
from uqtool.backbones.spec import Runtime
from uqtool.data.inputs import items_in_memory
from uqtool.errors import InputError

LENGTHS = np.random.default_rng(0).geometric(0.02, 2000)
CALL = CALL_TOKENS["cpu"]


def limit_rows(model, most, error):
    tried = []

    def hook(_, inputs):
        tried.append(len(inputs[0]))
        if tried[-1] > most:
            raise error

    model.backbone.network.register_forward_pre_hook(hook)
    return tried


@pytest.mark.parametrize("padding", ["right", "none"])
def test_every_text_is_in_one_batch_with_little_padding(padding):
    batches = plan_batches(2000, LENGTHS, Preprocessor(settings={}, padding=padding), Runtime())

    assert sorted(np.concatenate(batches)) == list(range(2000))
    padded = [len(batch) * LENGTHS[batch].max() for batch in batches]
    assert max(padded) <= max(TOKENS["cpu"], LENGTHS.max())
    assert sum(padded) <= LENGTHS.sum() * (1 if padding == "none" else 1.05)


@pytest.mark.parametrize(
    ("lengths", "runtime", "expected"),
    [
        ([5, 5 + CALL], Runtime(), [[1, 0]]),
        ([5, 6 + CALL], Runtime(), [[1], [0]]),
        ([5, 5, 6 + CALL // 2], Runtime(), [[2], [0, 1]]),  # every short row's padding counts
        ([5, 5 + 2 * CALL, 5 + 4 * CALL], Runtime(), [[2], [1], [0]]),  # the parts split again
        ([5, 6 + CALL], Runtime(batch_size=2), [[1, 0]]),
        ([5, 6 + CALL], Runtime(device="cuda:1"), [[1, 0]]),
    ],
)
def test_a_batch_is_split_where_the_padding_saved_is_worth_a_call(lengths, runtime, expected):
    batches = plan_batches(len(lengths), np.array(lengths), Preprocessor(settings={}), runtime)

    assert [each.tolist() for each in batches] == expected


def test_prefetching_keeps_the_order_and_stays_only_a_little_ahead():
    taken = []
    results = prefetched(lambda x: -x, (taken.append(x) or x for x in range(50)), workers=3)
    for index, result in enumerate(results):
        assert result == -index
        assert len(taken) <= index + 4
    assert len(taken) == 50


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        MemoryError(),
    ],
)
def test_batches_shrink_when_memory_runs_out_and_stay_small(folder, error):
    network, pictures = tiny.save_small_timm(folder), tiny.images(17)
    model = tiny.extractor(folder, Runtime(batch_size=8))
    tried = limit_rows(model, 3, error)

    tiny.assert_same(tiny.logits(model, pictures), network(tiny.timm_pixels(network, pictures)))
    assert [rows for rows in tried if rows > 3] == [8, 4]


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (torch.OutOfMemoryError("CUDA"), InputError, "One row does not fit"),
        (RuntimeError("another fault"), RuntimeError, "another fault"),
    ],
)
def test_what_smaller_batches_cannot_cure_is_raised(folder, error, raised, message):
    tiny.save_small_timm(folder)
    model = tiny.extractor(folder)
    limit_rows(model, 0, error)
    with pytest.raises(raised, match=message):
        tiny.features(model, tiny.images())


def test_compiled_blocks_give_the_same_features_and_compile_once(folder, monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    tiny.save(folder, "resnet", "ForImageClassification", tiny.image_processor())
    first, second = (items_in_memory(tiny.images(count), "image") for count in (4, 8))
    model = tiny.extractor(folder, Runtime(compile=True, batch_size=2))

    model.features(first, "rows", cached=False)
    compiled = len(graphs)
    found = model.features(second, "rows", cached=False)

    assert len(graphs) == compiled > 0
    torch.testing.assert_close(vars(found), vars(tiny.extractor(folder).features(second, "rows")))


def test_a_truncated_image_among_others_is_named(folder, tmp_path):
    tiny.save_small_timm(folder)
    files = [tmp_path / f"{index}.png" for index in range(6)]
    for picture, file in zip(tiny.images(6), files, strict=True):
        picture.save(file)
    files[4].write_bytes(files[4].read_bytes()[:200])
    with pytest.raises(InputError, match=r"4\.png is not a whole image"):
        tiny.features(tiny.extractor(folder, Runtime(batch_size=2)), files)


@pytest.mark.parametrize("kind", ["bert", "xlnet", "fnet"])  # safe on the right, the left, neither
def test_a_callers_padded_batch_gives_each_row_its_own_features_for_less_work(folder, kind):
    tiny.save(folder, kind, "")
    model = tiny.extractor(folder)
    texts = [*tiny.TEXTS, f"{tiny.TEXTS[0]} " * 5, *tiny.TEXTS[::-1]]
    batch = model.preprocessor.tokenizer(
        texts, padding=True, padding_side="right", return_tensors="pt"
    )
    sizes = []
    model.backbone.network.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: sizes.append(inputs[0].numel())
    )

    found = model.forward(None, batch).last

    assert sum(sizes) < batch["input_ids"].numel() / 2
    torch.testing.assert_close(found, tiny.features(model, texts), atol=1e-4, rtol=1e-4)
