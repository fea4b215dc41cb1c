"""sentence-transformers folders, against that library."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.backbones import tiny
from tests.backbones.test_answers import DATED, set_the_clock
from tests.backbones.tiny import TEXTS, assert_same
from uqtool.backbones.spec import Runtime
from uqtool.errors import InputError

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

ROWS = [*TEXTS, "The Cat " * 30]


def save(folder, *steps, words=None, **options):
    tiny.save(folder.parent / "encoder", "bert", "", words)
    encoder = modules.Transformer(str(folder.parent / "encoder"), max_seq_length=12)
    model = library.SentenceTransformer(modules=[encoder, *steps], device="cpu", **options)
    model.save(str(folder), create_model_card=False)


def assert_follows_the_library(folder, rows=ROWS):
    expected = library.SentenceTransformer(str(folder), device="cpu").encode(rows)
    assert_same(tiny.features(tiny.extractor(folder), rows), torch.from_numpy(expected))


def test_every_pooling_mode_is_followed_in_its_order(folder):
    save(folder, modules.Pooling(16, modules.Pooling.POOLING_MODES[::-1]))
    assert_follows_the_library(folder)


def test_dense_and_normalising_steps_and_the_default_prompt_are_followed(folder):
    steps = modules.Pooling(16), modules.Dense(16, 6), modules.Normalize()
    save(folder, *steps, prompts={"query": "the red "}, default_prompt_name="query")
    assert_follows_the_library(folder)


def test_a_folder_in_the_older_layout_is_followed(folder):
    save(folder, modules.Pooling(16))
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": 16} | flags)
    )
    (folder / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 9, "do_lower_case": true}'
    )
    assert_follows_the_library(folder)


def test_a_step_that_is_not_known_is_refused_by_name(folder):
    save(folder, modules.Pooling(16), modules.LayerNorm(16))
    with pytest.raises(InputError, match=r"cannot follow.*LayerNorm"):
        tiny.features(tiny.extractor(folder), ROWS)


def test_the_stored_width_is_followed_but_not_for_a_released_checkpoint(folder):
    save(folder, modules.Pooling(16), modules.Normalize(), truncate_dim=5)

    assert_follows_the_library(folder)
    assert tiny.extractor(folder, loader=1).info.width == 16


@pytest.mark.parametrize("output", ["pooler_output", ["hidden_states", 0]])
def test_the_output_that_the_modality_config_names_is_read(folder, output):
    is_pooled = output == "pooler_output"
    save(folder, modules.Dense(16, 6) if is_pooled else modules.Pooling(16))
    tiny.edit_json(
        folder / "sentence_bert_config.json",
        modality_config={"text": {"method": "forward", "method_output_name": output}},
        module_output_name="sentence_embedding" if is_pooled else "token_embeddings",
    )
    assert_follows_the_library(folder)


def test_texts_go_through_the_chat_template_if_the_modality_config_has_messages(folder):
    turn = "{{ 'red' if m.role == 'system' else 'old' }} {{ m.content }} "
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    words = tiny.tokenizer(chat_template=template)
    save(folder, modules.Pooling(16), words=words, prompts={"q": "barn"}, default_prompt_name="q")

    assert (
        "message"
        in json.loads((folder / "sentence_bert_config.json").read_text())["modality_config"]
    )
    assert_follows_the_library(folder, TEXTS[:2])


def test_a_chat_template_that_prints_the_date_gives_the_same_features_on_any_day(
    folder, monkeypatch
):
    words = tiny.tokenizer(more=["3", "4"], chat_template=DATED)
    save(folder, modules.Pooling(16), words=words)
    found = []

    for day in (3, 4):
        set_the_clock(monkeypatch, day)
        found.append(tiny.features(tiny.extractor(folder), TEXTS, cached=False))

    assert_same(*found)


def test_a_method_that_is_not_known_is_refused_by_name(folder):
    save(folder, modules.Pooling(16))
    entry = {"method": "get_text_features", "method_output_name": None}
    tiny.edit_json(folder / "sentence_bert_config.json", modality_config={"text": entry})
    with pytest.raises(InputError, match="get_text_features"):
        tiny.features(tiny.extractor(folder), ROWS)


def test_a_dense_step_that_was_saved_on_a_gpu_loads(folder, monkeypatch):
    save(folder, modules.Pooling(16), modules.Dense(16, 6))
    expected, file = (
        tiny.features(tiny.extractor(folder), ROWS),
        folder / "2_Dense/model.safetensors",
    )
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    torch.save(load_file(file), file.with_name("pytorch_model.bin"))
    file.unlink()

    assert_same(tiny.features(tiny.extractor(folder, Runtime(allow_pickle=True)), ROWS), expected)
