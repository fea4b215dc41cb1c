import pytest
import torch
import transformers

from tests.backbones import tiny
from uqtool.errors import InputError
from uqtool.tasks.tagging.reader import WordReader
from uqtool.tasks.tagging.rows import sentences_in_memory
from uqtool.tasks.tagging.sentences import sentence_of


def logits(reader, rows, **options):
    own, words = (
        reader.info.own_head,
        reader.features(sentences_in_memory(rows), "rows", **options).units,
    )
    return words[:, : own.weight.shape[1]] @ own.weight.T + own.bias


def test_each_word_gets_the_models_logits_from_the_cache_too(given):
    network = transformers.AutoModelForTokenClassification.from_pretrained(given.tagger)
    expected = torch.cat([each.logits[0, 1:-1] for each in tiny.outputs_alone(network)]).detach()
    logits(WordReader(tiny.extractor(given.tagger)), tiny.TEXTS)

    reader = WordReader(tiny.extractor(given.tagger))

    tiny.assert_same(logits(reader, tiny.TEXTS), expected)
    assert "tagger" not in vars(reader)


def test_a_long_text_is_read_in_windows_in_which_each_word_is_most_central(given):
    network = transformers.AutoModelForTokenClassification.from_pretrained(given.tagger)
    words = (tiny.WORDS * 3)[:21]

    found = logits(WordReader(tiny.extractor(given.tagger, max_length=10)), [words])

    starts = [0, 4, 8, 12, 13]
    windows = tiny.outputs_alone(network, [" ".join(words[at : at + 8]) for at in starts])
    for place in range(21):
        at = min(range(5), key=lambda each, p=place: (abs(starts[each] + 4 - p), -each))
        torch.testing.assert_close(
            found[place], windows[at].logits[0, 1 + place - starts[at]].detach(), atol=1e-4, rtol=0
        )


def test_missing_weights_are_excused_only_in_a_decoder_that_never_runs(tmp_path):
    tiny.save(tmp_path / "opt", "opt", "")
    tiny.edit_json(tmp_path / "opt/config.json", num_hidden_layers=2)
    tiny.save(tmp_path / "t5", "t5", transformers.T5EncoderModel)
    tiny.edit_json(tmp_path / "t5/config.json", is_encoder_decoder=True)
    rows = sentences_in_memory(tiny.TEXTS)

    assert len(WordReader(tiny.extractor(tmp_path / "t5")).features(rows, "rows").last) == 3
    with pytest.raises(InputError, match=r"lack decoder\.layers\.1"):
        WordReader(tiny.extractor(tmp_path / "opt")).features(rows, "rows")


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_first_sub_tokens_are_those_of_the_tokenizers_own_word_ids(name):
    words = ["Zürich", "'s", "unbelievably", "(", "U.S.", "3,000", "😀", "end"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    encoded = tokenizer(words, is_split_into_words=True)

    (window,) = WordReader(tiny.extractor(name)).tagger.windows(sentence_of(words))

    assert window.tokens == encoded.input_ids
    assert window.places.tolist() == [encoded.word_ids().index(at) for at in range(len(words))]
