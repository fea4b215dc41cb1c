"""An API's log-probabilities and an extractive model's spans."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import uqtool
from tests.backbones import tiny
from tests.commands import samples
from tests.tasks import proposals

TOP = 3
pytestmark = pytest.mark.usefixtures("cli", "no_page")


@pytest.fixture(scope="module")
def replies(tmp_path_factory):
    """A local model samples three tokens a reply. A reply is mostly right if it was likely."""
    network = tiny.save(tmp_path_factory.mktemp("api"), "gpt2", "ForCausalLM", vocab_size=14)
    tokenizer, found = tiny.tokenizer(), []
    ids = torch.randint(4, 14, (200, 4), generator=torch.Generator().manual_seed(0))
    steps = []
    for _ in range(3):
        steps.append((2 * network(ids).logits[:, -1]).log_softmax(dim=1))
        ids = torch.cat([ids, torch.multinomial(steps[-1].exp(), 1)], dim=1)
    for row, own in zip(torch.stack(steps, dim=1), ids[:, 4:].tolist(), strict=True):
        found.append([])
        for scores, chosen in zip(row, own, strict=True):
            order = scores.argsort(descending=True).tolist()
            tokens = [
                (at, f" {tokenizer.convert_ids_to_tokens(at)}", scores[at].item(), order.index(at))
                for at in (chosen, *order[:TOP])
            ]
            found[-1].append(tokens)
    sums = np.array([sum(step[0][2] for step in each) for each in found])
    return found, sums, sums + np.random.default_rng(0).normal(0, 0.5, 200) > np.median(sums)


def chat(steps):
    def token(each):
        return {"token": each[1], "logprob": each[2], "bytes": list(each[1].encode())}

    content = [token(own) | {"top_logprobs": [*map(token, top)]} for own, *top in steps]
    return {"content": content, "refusal": None}


def whole_reply(steps):
    return {"object": "chat.completion", "choices": [{"index": 0, "logprobs": chat(steps)}]}


def completions(steps):
    return {
        "tokens": [own[1] for own, *_ in steps],
        "token_logprobs": [own[2] for own, *_ in steps],
        "top_logprobs": [{x[1]: x[2] for x in top} for _, *top in steps],
    }


def vllm(steps):
    return [
        {x[0]: {"logprob": x[2], "rank": x[3] + 1, "decoded_token": x[1]} for x in each}
        for each in steps
    ]


def gemini(steps):
    def token(each):
        return {"token": each[1], "log_probability": each[2]}

    tops = [{"candidates": [*map(token, top)]} for _, *top in steps]
    result = {"chosen_candidates": [token(own) for own, *_ in steps], "top_candidates": tops}
    return {"candidates": [{"logprobs_result": result}]}


def llama_cpp(steps):
    return {"content": "", "completion_probabilities": chat(steps)["content"]}


def write(form, replies, name="replies.jsonl"):
    rows = [{"logprobs": form(x), "correct": bool(y)} for x, y in zip(*replies[::2], strict=True)]
    if name.endswith(".csv"):
        return samples.write(
            pd.DataFrame(rows).assign(logprobs=lambda x: x.logprobs.map(json.dumps)), name
        )
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def predicted(data, out="uq-checkpoint"):
    options = {"logprobs_column": "logprobs", "label_column": "correct", "out": out}
    report = uqtool.fit_head(data=data, target_error=0.25, **options)
    assert report["models"]["fitted"]["auroc"]["value"] > 0.8
    return uqtool.load(out).predict(Path(data))


@pytest.fixture(scope="module")
def from_chat(replies, tmp_path_factory):
    """Return the model fitted on the chat API's form, and what it predicts for those replies."""
    folder = tmp_path_factory.mktemp("chat")
    with proposals.without_pages():
        found = predicted(write(chat, replies, f"{folder}/replies.jsonl"), folder / "checkpoint")
    return uqtool.load(folder / "checkpoint"), found


@pytest.mark.parametrize(
    ("form", "name"),
    [
        (whole_reply, "a.jsonl"),
        (completions, "a.jsonl"),
        (vllm, "a.jsonl"),
        (chat, "a.csv"),
        (gemini, "a.jsonl"),
        (llama_cpp, "a.jsonl"),
    ],
)
def test_every_apis_form_gives_the_same_answers_and_confidence(replies, from_chat, form, name):
    found, (_, expected) = predicted(write(form, replies, name)), from_chat

    assert found.prediction.tolist() == ["".join(x[0][1] for x in y).strip() for y in replies[0]]
    np.testing.assert_allclose(found.sequence_probability, np.exp(replies[1]), rtol=1e-4)
    np.testing.assert_allclose(found.confidence, expected.confidence, atol=1e-4)
    assert 0.2 < found.abstain.mean() < 0.8


def test_a_plain_list_serves_and_later_replies_need_the_fits_alternatives(replies, from_chat):
    plain = write(lambda steps: [None, *(x[0][2] for x in steps)], replies, "plain.jsonl")
    np.testing.assert_allclose(predicted(plain).sequence_probability, np.exp(replies[1]), rtol=1e-4)

    with pytest.raises(uqtool.InputError, match="top_logprobs=3"):
        from_chat[0].predict(Path(plain))


def test_an_end_token_is_no_part_of_the_answer_and_a_cut_reply_is_marked(replies, from_chat):
    steps, end = replies[0][0], [(0, "<|im_end|>", -0.1, 0)] * (1 + TOP)
    ended, cut = whole_reply([*steps, end]), whole_reply(steps)
    ended["choices"][0]["finish_reason"], cut["choices"][0]["finish_reason"] = "stop", "length"

    found = from_chat[0].predict([ended, cut])

    assert found.prediction[0] == found.prediction[1] and found.truncated.tolist() == [False, True]


def test_probabilities_are_refused(replies):
    data = write(lambda steps: [np.exp(x[0][2]) for x in steps], replies)

    with pytest.raises(uqtool.InputError, match=r"line 1.*no log-probability"):
        predicted(data)


def test_a_span_is_the_likeliest_and_its_offsets_count_the_context_as_written():
    network, tokenizer = (
        tiny.save(Path("reader"), "bert", "ForQuestionAnswering", num_labels=2),
        tiny.tokenizer(),
    )
    rows = pd.DataFrame({"context": "  " + samples.texts().text, "question": "the red barn"})
    rows["answers"] = [tiny.WORDS if at % 2 else ["zebra"] for at in rows.index]
    uqtool.fit_head("reader", rows)
    long = {"context": " ".join(rows.context[:20]), "question": "a dog"}

    found = uqtool.load().predict(pd.DataFrame([*rows[:8].to_dict("records"), long]))

    for context, each in zip([*rows.context[:8], long["context"]], found.itertuples(), strict=True):
        assert context[each.start : each.end] == each.prediction != ""
    for context, said in zip(rows.context[:8], found.prediction, strict=False):
        output = network(**tokenizer("the red barn", context, return_tensors="pt"))
        starts, ends = output.start_logits[0, 5:-1], output.end_logits[0, 5:-1]
        first, last = divmod(int((starts[:, None] + ends + 99).triu().argmax()), len(ends))
        assert said.split() == context.split()[first : last + 1]
