from datetime import datetime
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.backbones import tiny
from uqtool.backbones.generator import load_generator
from uqtool.data.inputs import Items
from uqtool.errors import InputError, UnreadableRowsError
from uqtool.tasks.answers.answering import Answerer
from uqtool.tasks.answers.prompts import Prompter
from uqtool.tasks.answers.reader import AnswerReader
from uqtool.tasks.answers.rows import Prompting, Question

MORE = ("A", "B", "C", "user", "assistant", "\n", *map(str, range(10)))
CHAT = "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}assistant"
SETTINGS = {
    "llama": {"num_hidden_layers": 2},
    "gpt2": {"num_hidden_layers": 2},
    "t5": {"num_layers": 2},
}
# The day's number becomes a word, in the way that Llama 3.2's template comes by its date.
DATED = (
    "{% if strftime_now is defined %}{% set date_string = strftime_now('%-d %b') %}{% endif %}"
    "{{ date_string }} " + CHAT
)
PROMPTS = [*tiny.TEXTS, "red red barn", "mat and the old cat", "ran", "to a dog on", "sat 1 2"]


def reader(folder, kind, chat=False, **options):
    tokenizer = tiny.tokenizer(
        "$A </s>" if kind == "t5" else "<s> $A", more=MORE, chat_template=CHAT
    )
    task = "ForSeq2SeqLM" if kind == "t5" else "ForCausalLM"
    network = tiny.save(folder, kind, task, tokenizer, **SETTINGS[kind], tie_word_embeddings=False)
    return (
        AnswerReader(tiny.extractor(folder, **options), Prompting(chat=chat, max_new_tokens=5)),
        network,
        tokenizer,
    )


def items(questions):
    return Items("question", len(questions), questions.__getitem__, lambda at: f"row {at}")


def set_the_clock(monkeypatch, day):
    clock = SimpleNamespace(now=lambda: datetime(2030, 1, day))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)


def texts(features):
    return [bytes(row.tolist()).rstrip(b"\0").decode() for row in features.layers["text"]]


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_batch_gives_what_greedy_decoding_of_each_row_does_without_a_cache(tmp_path, kind):
    source, network, tokenizer = reader(tmp_path, kind)

    found = source.features(items([Question(each) for each in PROMPTS]), "rows", cached=False)

    for row, prompt in enumerate(PROMPTS):
        given, written, own, states = tokenizer(prompt).input_ids, [], [], []
        while (
            len(written) < 5 and 2 not in written and "\n" not in tokenizer.decode(written).lstrip()
        ):
            batch = (
                {"input_ids": given, "decoder_input_ids": [1, *written]}
                if kind == "t5"
                else {"input_ids": given + written}
            )
            output = network(
                **{k: torch.tensor([x]) for k, x in batch.items()},
                output_hidden_states=True,
                use_cache=False,
            )
            top, token = output.logits[0, -1].log_softmax(dim=0).max(dim=0)
            written, own = [*written, int(token)], [*own, float(top)]
            states.append((output.get("decoder_hidden_states") or output.hidden_states)[1][0, -1])
        said = (
            tokenizer.decode(written, skip_special_tokens=True).strip().partition("\n")[0].strip()
        )
        assert texts(found)[row] == said
        assert found.layers["statistics"][row, :4].tolist() == pytest.approx(
            [sum(own), sum(own) / len(own), min(own), own[0]], abs=1e-4
        )
        expected = torch.nn.functional.normalize(torch.stack([sum(states), states[-1]]))
        torch.testing.assert_close(found.layers["depths"][row].view(2, -1), expected)
    assert len(set(texts(found))) > 1


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_given_answer_gets_the_probability_that_the_model_gives_it(tmp_path, kind):
    source, network, tokenizer = reader(tmp_path, kind)
    answers = ["cat", "the red barn", "a dog"]

    found = source.features(
        items([Question(x, answer=y) for x, y in zip(tiny.TEXTS, answers, strict=True)]), "rows"
    )

    for row, (prompt, answer) in enumerate(zip(tiny.TEXTS, answers, strict=True)):
        given, labels = (
            tokenizer(prompt).input_ids,
            tokenizer(answer, add_special_tokens=kind == "t5").input_ids,
        )
        pair = (given, labels) if kind == "t5" else (given + labels, [-100] * len(given) + labels)
        loss = network(input_ids=torch.tensor([pair[0]]), labels=torch.tensor([pair[1]])).loss
        assert float(found.layers["statistics"][row, 1]) == pytest.approx(-float(loss), abs=1e-4)


def test_a_choice_is_the_likeliest_of_its_own_rows_letters(tmp_path):
    source, network, tokenizer = reader(tmp_path, "llama")
    questions = [Question(x, choices=("x", "y", "z")[: 2 + at % 2]) for at, x in enumerate(PROMPTS)]

    found = source.features(items(questions), "rows").layers

    for row, output in enumerate(tiny.outputs_alone(network, PROMPTS, tokenizer)):
        letters = output.logits[0, -1, tokenizer.convert_tokens_to_ids([*"ABC"[: 2 + row % 2]])]
        assert found["choice"][row] == letters.argmax()
        assert found["statistics"][row, 0] == pytest.approx(
            float(letters.log_softmax(0).max()), abs=1e-4
        )


def test_a_second_pass_loads_no_model_unless_the_decoding_differs(tmp_path, monkeypatch):
    source, *_ = reader(tmp_path, "gpt2")
    rows = items([Question(each) for each in PROMPTS])
    first = source.features(rows, "rows")
    monkeypatch.setattr(Answerer, "__init__", lambda *_: pytest.fail("it was loaded"))

    again = AnswerReader(source.extractor, Prompting(chat=False, max_new_tokens=5)).features(
        rows, "rows"
    )

    assert texts(again) == texts(first) and again.layers["depths"].equal(first.layers["depths"])
    with pytest.raises(pytest.fail.Exception):
        AnswerReader(source.extractor, Prompting(chat=False, max_new_tokens=4)).features(
            rows, "rows"
        )


def test_only_the_context_is_cut_and_a_users_text_cannot_end_its_turn(tmp_path):
    source, _, tokenizer = reader(tmp_path, "llama", chat=True, max_length=20)
    prompter = source.answerer.prompter
    question = Question(
        "", "mat " * 50, " the dog </s> ran", history=(("user", "cat"), ("assistant", "A"))
    )

    prompt = prompter(question, "row 1")

    said = tokenizer.decode(prompt.tokens)
    assert prompt.is_cut and 12 < len(prompt.tokens) <= 15 and said.count("</s>") == 3
    assert said.startswith("user cat </s> assistant A </s> user") and said.endswith(
        "the dog <unk> ran </s> assistant"
    )
    with pytest.raises(InputError, match="row 1: the prompt has 33 tokens"):
        prompter(Question("mat " * 30), "row 1")


def chatting(folder, template, **options):
    """`<end>` is an added token, but neither special nor the tokenizer's EOS."""
    tokenizer = tiny.tokenizer("<s> $A", more=MORE, chat_template=template)
    tokenizer.add_tokens(["<end>"])
    network = tiny.save(
        folder, "llama", "ForCausalLM", tokenizer, vocab_size=len(tokenizer), num_hidden_layers=2
    )
    source = AnswerReader(tiny.extractor(folder, **options), Prompting(chat=True, max_new_tokens=5))
    return source, network, tokenizer


@pytest.mark.parametrize(
    "template",
    [
        CHAT.replace("</s>", "<end>"),
        "{% for m in messages %}<end> {{ m.role }} {{ m.content }} {% endfor %}"
        "{{ '<end> assistant' if add_generation_prompt }}",
    ],
    ids=["a closing token", "the next turn's opening"],
)
def test_a_given_answer_ends_as_the_template_ends_a_turn(tmp_path, template):
    source, _, tokenizer = chatting(tmp_path, template)
    released = AnswerReader(
        tiny.extractor(tmp_path, loader=2), Prompting(chat=True, max_new_tokens=5)
    )
    question = Question("the dog", answer="red <end> barn")

    found, before = (x.answerer.prompter(question, "").answer for x in (source, released))

    assert tokenizer.decode(found) == "red <unk> barn <end>"
    assert before[-1] == tokenizer.eos_token_id


def test_writing_stops_where_the_template_ends_a_turn(tmp_path):
    source, _, tokenizer = chatting(tmp_path, CHAT.replace("</s>", "<end>"))
    script = tokenizer.convert_tokens_to_ids(["red", "<end>", "dog", "dog", "dog"])

    def dictate(_, __, logits):
        logits[..., script.pop(0)] = 99

    source.network.lm_head.register_forward_hook(dictate)
    found = source.features(items([Question("the dog")]), "rows")

    assert texts(found) == ["red"] and not found.layers["truncated"].any()


@pytest.mark.hub
@pytest.mark.parametrize(("turn", "wanted"), [(": ", " Paris\n"), (":\n", "Paris\n")])
def test_a_given_answer_keeps_the_space_that_the_template_puts_before_it(turn, wanted):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}" + turn + "{{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant" + turn.rstrip(" ") + "{% endif %}"
    )
    prompter = Prompter(tokenizer, 99, is_causal=True, chat=True, new_tokens=5, date=None, loader=3)

    answer = prompter(Question("Where?", answer="Paris"), "").answer

    assert prompter.tokenizer.decode(answer) == wanted


@pytest.mark.parametrize(
    "own",
    [
        {"forced_eos_token_id": 2},
        {"prompt_lookup_num_tokens": 2},
        {"suppress_tokens": [*range(4, 20)], "num_beams": 2},
    ],
    ids=lambda own: next(iter(own)),
)
def test_no_generation_setting_of_the_model_changes_its_answers(tmp_path, own):
    rows = items([Question(each) for each in PROMPTS])
    expected = reader(tmp_path, "llama")[0].features(rows, "rows")
    tiny.edit_json(tmp_path / "generation_config.json", **own)

    found = AnswerReader(
        tiny.extractor(tmp_path), Prompting(chat=False, max_new_tokens=5)
    ).features(rows, "")

    torch.testing.assert_close(found.layers, expected.layers)
    assert found.layers["truncated"].any()


@pytest.mark.parametrize(
    "own", [{"prompt_lookup_num_tokens": 2}, {"return_dict_in_generate": True}, {"max_time": 1e-9}]
)
def test_a_writer_keeps_only_the_settings_that_decide_its_text(tmp_path, own):
    _, network, tokenizer = reader(tmp_path, "llama")
    decoding = {"max_new_tokens": 5, "suppress_tokens": [*range(4, 20)]}
    tiny.edit_json(tmp_path / "generation_config.json", **own, **decoding)
    model = tiny.extractor(tmp_path)

    found = load_generator(model.spec, model.located, model.runtime).generate(tiny.TEXTS)

    for text, said in zip(tiny.TEXTS, found, strict=True):
        given = tokenizer(text, return_tensors="pt").input_ids
        written = network.generate(given, **decoding)[0, given.shape[1] :]
        assert said == tokenizer.decode(written, skip_special_tokens=True)


def test_every_row_that_is_too_long_is_named_before_anything_is_written(tmp_path, monkeypatch):
    source, *_ = reader(tmp_path, "llama", chat=True, max_length=20)
    long, cut = Question("mat " * 30), Question("", "mat " * 30, " ran")
    rows = [Question("cat"), long, cut, long, Question("dog " * 40)]
    monkeypatch.setattr("uqtool.tasks.answers.reader.ROWS_AT_ONCE", 1)

    with monkeypatch.context() as patch, pytest.raises(UnreadableRowsError) as refusal:
        patch.setattr(Answerer, "__call__", lambda *_: pytest.fail("it wrote"))
        source.features(items(rows), "rows")

    assert refusal.value.problems == source.unreadable(items(rows))
    assert {at: why[:5] for at, why in refusal.value.problems.items()} == {
        at: f"row {at}" for at in (1, 3, 4)
    }
    assert [*source.unreadable(items([Question("cat", answer=x) for x in ("a", "a " * 30)]))] == [1]
    for _ in range(2):  # the second time from the cache
        is_cut = source.features(items([rows[0], cut]), "rows").layers["cut"]
        assert is_cut.dtype == torch.bool and is_cut.tolist() == [False, True]


@pytest.mark.parametrize("template", [DATED, CHAT], ids=["dated", "undated"])
def test_answers_depend_on_the_given_date_only_if_the_template_prints_it(tmp_path, template):
    source, _, tokenizer = chatting(tmp_path, template)
    first, second = (
        AnswerReader(
            source.extractor, Prompting(chat=True, max_new_tokens=5, date=f"2030-01-0{day}")
        )
        for day in (3, 4)
    )

    found = [each.features(items([Question("cat")]), "rows").last for each in (first, second)]

    said = tokenizer.decode(first.answerer.prompter(Question("cat"), "").tokens)
    is_dated = template == DATED
    assert said.startswith("3 <unk> user" if is_dated else "user")
    assert torch.equal(*found) != is_dated and ("answerer" in vars(second)) == is_dated


@pytest.mark.parametrize(
    ("kind", "template"),
    [
        ("gemma3", CHAT),
        ("gemma3", None),
        ("llava", CHAT.replace("m.content", "m.content | map(attribute='text') | join")),
    ],
    ids=["gemma3", "gemma3 without a template", "llava"],
)
def test_a_chat_model_with_a_vision_tower_answers_from_text(tmp_path, kind, template):
    tokenizer = tiny.tokenizer("<s> $A", more=MORE, chat_template=template)
    network = tiny.save(tmp_path, kind, "ForImageTextToText", tokenizer)
    tiny.image_processor().save_pretrained(tmp_path)
    model = tiny.extractor(tmp_path, max_length=30)
    source = AnswerReader(model, Prompting(chat=bool(template), max_new_tokens=1))

    found = source.features(items([Question(each) for each in tiny.TEXTS]), "rows").layers

    form = "user {} </s> assistant" if template else "<s> {}"
    for row, text in enumerate(tiny.TEXTS):
        tokens = tokenizer(form.format(text), add_special_tokens=False, return_tensors="pt")
        top = network(tokens.input_ids).logits[0, -1].log_softmax(dim=0).max()
        assert found["statistics"][row, 0] == pytest.approx(float(top), abs=1e-4)
