"""A row's result is the same in any batch, however the model is read."""

import pytest
from torch.testing import assert_close

from tests.backbones import tiny
from tests.backbones.test_answers import MORE, PROMPTS, items
from uqtool.backbones.extractor import Variant
from uqtool.backbones.generator import load_generator
from uqtool.backbones.spec import Runtime
from uqtool.backbones.token_scores import in_batches
from uqtool.nvib import Setting, attach
from uqtool.tasks.answers.reader import AnswerReader
from uqtool.tasks.answers.rows import Prompting, Question
from uqtool.tasks.tagging.reader import WordReader
from uqtool.tasks.tagging.rows import sentences_in_memory

LONG = [f"{tiny.TEXTS[2]} " * 5, f"{tiny.TEXTS[0]} " * 7, f"{tiny.TEXTS[0]} " * 4]
# Phi-3 stretches every position of a batch once its longest row passes the original limit.
STRETCHED = {
    "max_position_embeddings": 80,
    "original_max_position_embeddings": 32,
    "rope_parameters": {
        "rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
    },
}  # fmt: skip
WRITERS = {
    "bart": ("bart", "ForSeq2SeqLM", {}),
    "pegasus": ("pegasus", "ForSeq2SeqLM", {}),
    "bart's decoder": ("bart", "ForCausalLM", {}),
    "rwkv": ("rwkv", "ForCausalLM", {}),
    "long phi3": ("phi3", "ForCausalLM", STRETCHED),
    "llama": ("llama", "ForCausalLM", {}),
}


def save_writer(folder, name):
    kind, task, settings = WRITERS[name]
    words = tiny.tokenizer("<s> $A" if task == "ForCausalLM" else "$A </s>", more=MORE)
    tiny.save(folder, kind, task, words, tie_word_embeddings=False, **settings)
    return PROMPTS + LONG * (settings is STRETCHED)


def regularise(model):
    nvib = attach(model.network, model.probe)
    with nvib.estimate_prior():
        model.probe()
    nvib.taus = nvib.solve(dict.fromkeys(nvib.groups, Setting(0.2, 0.6)), model.probe)
    return nvib


def alone_and_together(folder, read, nvib=False):
    variant = Variant("nvib", regularise) if nvib else None
    return [read(tiny.extractor(folder, Runtime(batch_size=n)).changed(variant)) for n in (1, 16)]


def generator_of(model):
    generator = load_generator(model.spec, model.located, model.runtime)
    generator.settings = {"max_new_tokens": 6}
    if model.variant:
        model.variant.apply(generator)
    return generator


@pytest.mark.parametrize(
    ("name", "given", "nvib"),
    [
        *((name, {}, False) for name in ("bart", "pegasus", "rwkv", "long phi3")),
        ("bart", {}, True),
        ("long phi3", {"answer": "the red barn"}, False),
        ("long phi3", {"choices": ("x", "y")}, False),
    ],
)
def test_answers(folder, name, given, nvib):
    rows = items([Question(each, **given) for each in save_writer(folder, name)])

    def read(model):
        return vars(
            AnswerReader(model, Prompting(chat=False, max_new_tokens=4)).features(
                rows, "", cached=False
            )
        )

    assert_close(*alone_and_together(folder, read, nvib), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "own", "nvib"),
    [
        ("rwkv", {}, False),
        ("bart's decoder", {}, False),
        ("long phi3", {}, False),
        ("long phi3", {}, True),
        ("llama", {"no_repeat_ngram_size": 1, "sequence_bias": [[[1], 9.0]]}, False),
        ("llama", {"min_length": 7, "eos_token_id": [*range(2, 28)]}, False),
    ],
)
def test_written_texts_and_their_token_scores(folder, name, own, nvib):
    texts = save_writer(folder, name)
    tiny.edit_json(folder / "generation_config.json", **own)

    def read(model):
        generator = generator_of(model)

        def each_row(method, generating):
            def run(batch):
                return method([texts[row] for row in batch])

            return in_batches(generator, texts, run, generating=generating)

        scores = each_row(lambda batch: generator.token_scores(batch, None), False)
        return each_row(generator.generate, True), [each.nll for each in scores]

    alone, together = alone_and_together(folder, read, nvib)

    assert together[0] == alone[0]
    assert_close(together[1], alone[1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["convbert", "fnet", "big_bird", "funnel"])
def test_tags(folder, kind):
    network = tiny.save(folder, kind, "ForTokenClassification")
    texts = [*LONG * (kind == "big_bird"), *tiny.TEXTS, "red old dog ran to barn", "cat"]

    def read(model):
        return WordReader(model).features(sentences_in_memory(texts), "", cached=False).units

    alone, together = alone_and_together(folder, read)

    assert_close(together, alone, atol=1e-4, rtol=1e-4)
    expected = tiny.outputs_alone(network, texts[:1])[0].logits[0, 1:-1]
    assert_close(network.classifier(together[: len(expected), :16]), expected, atol=1e-4, rtol=0)


def test_a_classifier_is_tried_on_its_shortest_text_too(folder):
    network, texts = tiny.save(folder, "phi3", **STRETCHED), [*LONG[:2], f"{LONG[2]} " * 3, "a dog"]

    tiny.assert_same(tiny.logits(tiny.extractor(folder), texts), tiny.logits_alone(network, texts))


@pytest.mark.parametrize("name", ["bart", "llama"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_padding_leaves_alone_keeps_its_batches_and_nvibs_prior(folder, name, dtype):
    texts = save_writer(folder, name)
    generator = generator_of(tiny.extractor(folder, Runtime(dtype=dtype)))
    nvib, priors = regularise(generator), []

    for _ in range(2):  # only the first has a second look
        with nvib.estimate_prior():
            (batch,) = generator.batches(texts, generating=False)
            generator.probe()
        priors.append(nvib.prior_tensors())

    assert_close(*priors)
    assert [batch] == list(generator.batches(texts, generating=True))
