import pytest
import torch

from tests.backbones import tiny
from uqtool.backbones.answering import Answerer
from uqtool.backbones.answers import AnswerReader
from uqtool.data.inputs import Items
from uqtool.errors import InputError
from uqtool.texts import Question

MORE = ("A", "B", "C", "user", "assistant", "\n", *map(str, range(10)))
CHAT = "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}assistant"
SETTINGS = {
    "llama": {"num_hidden_layers": 2},
    "gpt2": {"num_hidden_layers": 2},
    "t5": {"num_layers": 2},
}
PROMPTS = [*tiny.TEXTS, "red red barn", "mat and the old cat", "ran", "to a dog on", "sat 1 2"]


def reader(folder, kind, chat=False, **options):
    tokenizer = tiny.tokenizer(
        "$A </s>" if kind == "t5" else "<s> $A", more=MORE, chat_template=CHAT
    )
    task = "ForSeq2SeqLM" if kind == "t5" else "ForCausalLM"
    network = tiny.save(folder, kind, task, tokenizer, **SETTINGS[kind], tie_word_embeddings=False)
    return (
        AnswerReader(tiny.extractor(folder, **options), chat=chat, max_new_tokens=5),
        network,
        tokenizer,
    )


def items(questions):
    return Items("question", len(questions), questions.__getitem__, lambda at: f"row {at}")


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

    again = AnswerReader(source.extractor, chat=False, max_new_tokens=5).features(rows, "rows")

    assert texts(again) == texts(first) and again.layers["depths"].equal(first.layers["depths"])
    with pytest.raises(pytest.fail.Exception):
        AnswerReader(source.extractor, chat=False, max_new_tokens=4).features(rows, "rows")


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
