"""Text checkpoints: where their features are, and what padding and length do to them."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.backbones import tiny
from tests.backbones.tiny import TEXTS, assert_same
from uqtool.backbones.last_layer import pool_tokens
from uqtool.backbones.spec import Runtime
from uqtool.errors import InputError
from uqtool.messages import recording


@pytest.mark.parametrize(
    ("kind", "layer"),
    [
        ("bert", "classifier"),
        ("distilbert", "classifier"),
        ("roberta", "classifier.out_proj"),
        ("bart", "classification_head.out_proj"),
        ("t5", "classification_head.out_proj"),
        ("gpt2", "score (last position)"),
        ("llama", "score (last position)"),
    ],
)
def test_features_are_the_input_of_the_final_linear_layer(folder, kind, layer):
    network = tiny.save(folder, kind, id2label={0: "low", 1: "middle", 2: "high"})
    model = tiny.extractor(folder)

    assert_same(tiny.logits(model, TEXTS), tiny.logits_alone(network))
    assert model.info.features == f"the input of {layer}"
    assert model.info.own_head.labels == ["low", "middle", "high"]


@pytest.mark.parametrize(("kind", "padding"), [("xlnet", "left"), ("fnet", "none")])
def test_padding_goes_where_it_changes_nothing(folder, kind, padding):
    network = tiny.save(folder, kind)
    model = tiny.extractor(folder)

    assert_same(tiny.logits(model, TEXTS), tiny.logits_alone(network))
    assert model.backbone.preprocessor.padding == padding


def test_padding_that_is_harmless_only_at_some_lengths_is_not_used(folder):
    network = tiny.save(folder, "canine")
    model = tiny.extractor(folder)

    assert model.backbone.preprocessor.padding == "none"
    assert_same(tiny.logits(model, TEXTS), tiny.logits_alone(network))
    with pytest.raises(InputError, match="input 1 has 3 tokens, and this model needs 4"):
        tiny.features(model, ["the old cat", "dog"])


def test_long_texts_keep_their_sparse_attention_after_short_ones(folder):
    network = tiny.save(folder, "big_bird")
    texts = [f"{TEXTS[2]} " * 5, f"{TEXTS[0]} " * 7, f"{TEXTS[0]} " * 4, *TEXTS]
    model = tiny.extractor(folder)

    tiny.features(model, TEXTS)
    assert_same(tiny.logits(model, texts), tiny.logits_alone(network, texts))


def test_a_model_that_is_random_only_on_long_texts_is_refused(folder):
    tiny.save(folder, "reformer")
    model = tiny.extractor(folder)

    tiny.features(model, TEXTS)
    with pytest.raises(InputError, match="different features each time"):
        tiny.features(model, [f"{TEXTS[2]} " * 10, "a cat"])


def test_a_model_that_is_deaf_to_its_input_is_refused(folder):
    network = tiny.save(folder, "bert")
    network.bert.encoder.layer[0].attention.output.dense.weight.zero_()
    network.save_pretrained(folder)
    with pytest.raises(InputError, match="different inputs the same features"):
        tiny.features(tiny.extractor(folder), TEXTS)


@pytest.mark.parametrize("kind", ["bert", "bart"])
def test_two_texts_are_tokenised_as_a_pair(folder, kind):
    encode = tiny.tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    network = tiny.save(folder, kind, processor=encode)
    pairs = [(TEXTS[0], TEXTS[1]), (TEXTS[1], TEXTS[0]), (TEXTS[2], TEXTS[1])]

    assert_same(
        tiny.logits(tiny.extractor(folder), pairs), tiny.logits_alone(network, pairs, encode)
    )


def test_a_closing_token_inside_a_text_does_not_upset_an_encoder_decoder(folder):
    network = tiny.save(folder, "bart")
    texts = ["the cat </s> a dog", *TEXTS]
    assert_same(tiny.logits(tiny.extractor(folder), texts), tiny.logits_alone(network, texts))


def test_the_last_token_is_found_under_padding_on_either_side():
    tokens = torch.arange(4.0).expand(2, 4)[:, :, None]
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 1, 1]])
    assert pool_tokens(tokens, mask, "last")[:, 0].tolist() == [1, 3]
    assert pool_tokens(tokens, mask, "cls")[:, 0].tolist() == [0, 2]
    assert pool_tokens(tokens, mask, "mean")[:, 0].tolist() == [0.5, 2.5]
    assert pool_tokens(tokens, mask, "max")[:, 0].tolist() == [1, 3]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("template", ["$A", "$A </s>"])
@pytest.mark.parametrize("pad", [None, "</s>"])
def test_a_decoder_scores_a_text_in_a_batch_as_it_does_alone(folder, side, template, pad):
    encode = tiny.tokenizer(template, pad, padding_side=side)
    network = tiny.save(folder, "gpt2", processor=encode, pad_token_id=pad and 2)
    texts = [*TEXTS, "the cat </s> a dog"]

    assert_same(
        tiny.logits(tiny.extractor(folder), texts), tiny.logits_alone(network, texts, encode)
    )


def test_padding_is_told_by_the_mask_and_not_by_its_id(folder):
    encode = tiny.tokenizer("$A", "</s>")
    network = tiny.save(folder, "gpt2", processor=encode, pad_token_id=2)
    texts = ["a dog </s>", *TEXTS]

    last = [
        each.last_hidden_state[0, -1]
        for each in tiny.outputs_alone(network.transformer, texts, encode)
    ]
    assert_same(tiny.features(tiny.extractor(folder), texts), torch.stack(last))


@pytest.mark.parametrize(
    ("kind", "task", "body"),
    [
        ("bert", "ForMaskedLM", "bert"),
        ("llama", "ForCausalLM", "model"),
        ("t5", "ForSeq2SeqLM", "encoder"),
        ("t5", transformers.T5EncoderModel, "encoder"),
    ],
)
def test_a_model_with_no_classifier_gives_the_mean_of_its_tokens(folder, kind, task, body):
    network = tiny.save(folder, kind, task)
    model = tiny.extractor(folder)

    tokens = [each.last_hidden_state[0] for each in tiny.outputs_alone(getattr(network, body))]
    assert_same(tiny.features(model, TEXTS), torch.stack([each.mean(dim=0) for each in tokens]))
    assert model.info.own_head is None


def test_pooling_sets_a_trained_head_aside(folder):
    network = tiny.save(folder, "llama")
    model = tiny.extractor(folder, pooling="last")

    last = [each.last_hidden_state[0, -1] for each in tiny.outputs_alone(network.model)]
    assert_same(tiny.features(model, TEXTS), torch.stack(last))
    assert model.info.own_head is None


@pytest.mark.parametrize("kind", ["bert", "deberta-v2"])
def test_a_head_that_was_never_saved_is_named_and_not_used(folder, kind):
    network = tiny.save(folder, kind, "")
    classifier = type(network).__name__.replace("Model", "ForSequenceClassification")
    tiny.edit_json(folder / "config.json", architectures=[classifier])
    model = tiny.extractor(folder)

    means = [each.last_hidden_state[0].mean(dim=0) for each in tiny.outputs_alone(network)]
    assert_same(tiny.features(model, TEXTS), torch.stack(means))
    assert model.info.own_head is None
    assert "classifier.weight" in model.info.warnings[0]


def test_features_never_come_from_a_random_layer(folder):
    tiny.save(folder, "bert", "")
    weights = load_file(folder / "model.safetensors")
    del weights["encoder.layer.0.output.dense.weight"]
    save_file(weights, folder / "model.safetensors")

    with pytest.raises(InputError, match=r"lack encoder\.layer\.0\.output\.dense\.weight"):
        tiny.features(tiny.extractor(folder), TEXTS)


@pytest.mark.parametrize(
    ("outputs", "problem"), [(1, None), (1, "regression"), (3, "multi_label_classification")]
)
def test_the_card_tells_what_kind_of_head_it_is(folder, outputs, problem):
    network = tiny.save(folder, "bert", num_labels=outputs, problem_type=problem)
    model = tiny.extractor(folder)

    assert_same(tiny.logits(model, TEXTS), tiny.logits_alone(network))
    assert model.info.own_head.problem == problem


@pytest.mark.parametrize(
    ("kind", "stated", "asked", "limit"),
    [
        ("roberta", None, None, 32),
        ("bert", None, None, 34),
        ("bert", 20, None, 20),
        ("bert", 20, 30, 30),
    ],
)
def test_texts_are_cut_to_the_real_limit_and_counted(folder, kind, stated, asked, limit):
    network = tiny.save(folder, kind, processor=tiny.tokenizer(model_max_length=stated))
    texts = ["dog " * 99, "cat " * (limit - 2), "a dog"]

    for _ in ("computed", "cached"):
        model = tiny.extractor(folder, max_length=asked)
        with recording(quiet=True) as transcript:
            found = tiny.logits(model, texts)
        assert transcript.notes == [f"rows: 1 of 3 rows were cut to {limit} tokens (--max-length)."]
    assert_same(found, tiny.logits_alone(network, ["dog " * (limit - 2), *texts[1:]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 34}, "this model fits 32"),
        ({"max_length": 2}, "no room"),
        ({"image_size": 64}, "--image-size does not apply"),
    ],
)
def test_options_that_cannot_hold_are_refused(folder, options, message):
    tiny.save(folder, "roberta")
    with pytest.raises(InputError, match=message):
        tiny.features(tiny.extractor(folder, **options), TEXTS)


def test_a_text_with_no_tokens_is_named(folder):
    tiny.save(folder, "gpt2", processor=tiny.tokenizer("$A"))
    with pytest.raises(InputError, match="input 1 is empty"):
        tiny.features(tiny.extractor(folder), ["a dog", " "])


def test_half_precision_gives_float32_features_and_keeps_rotary_frequencies(folder):
    network = tiny.save(folder, "llama")
    model = tiny.extractor(folder, Runtime(dtype="bfloat16"))

    torch.testing.assert_close(
        tiny.logits(model, TEXTS), tiny.logits_alone(network), atol=0.1, rtol=0
    )
    assert model.backbone.network.score.weight.dtype == torch.bfloat16
    assert torch.equal(
        model.backbone.network.model.rotary_emb.inv_freq, network.model.rotary_emb.inv_freq
    )


def test_a_checkpoint_saved_in_bfloat16_runs_in_float32(folder):
    network = tiny.save(folder, "bert")
    network.bfloat16().save_pretrained(folder)
    assert_same(tiny.logits(tiny.extractor(folder), TEXTS), tiny.logits_alone(network.float()))


def test_features_that_are_not_finite_name_their_row(folder):
    network = tiny.save(folder, "bert")
    network.bert.embeddings.word_embeddings.weight[len(tiny.SPECIAL) + len(tiny.WORDS)] = torch.inf
    network.save_pretrained(folder)
    encode = tiny.tokenizer()
    encode.add_tokens(["zebra"])
    encode.save_pretrained(folder)

    with pytest.raises(InputError, match="input 1: the model's features are not finite"):
        tiny.features(tiny.extractor(folder), ["a dog", "a zebra", "a cat"])
