"""What is graded is the final answer, and it is graded by its value."""

import json
from pathlib import Path

import pandas as pd
import pytest

import uqtool
from tests.backbones.tiny import tokenizer
from tests.commands import samples, scripted
from uqtool.data.sources import Reader
from uqtool.tasks.answers.grading import is_right
from uqtool.tasks.answers.prompts import Prompter
from uqtool.tasks.answers.rows import Prompting

pytestmark = [pytest.mark.usefixtures("cli", "no_page"), pytest.mark.fits("with no search")]
QUESTIONS = samples.texts(60).text
CHAT = "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}assistant"
WHICH = "Which is larger, Jupiter or Mars?"


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("It costs $12.50.", "12.5", "12"),
        ("The answer is .5", "0.5", "5"),
        ("It weighs 5kg.", "5", "50"),
        ("It weighs 3.5kg.", "3.50", "3"),
        ("The answer is 3/4.", "0.75", "3"),
        ("About 1.5 million", "1,500,000", "5"),
        ("Twenty-one of them", "21", "20"),
        ("It rose by 25%", "0.25", "2.5"),
        ("It is -4 degrees", "-4", "4"),
        ("3 * 4 = 12", "12", "3"),
        ("Perhaps 3 or 4", "3 or 4", "4"),
        ("The answer is A.", "A", "B"),
        ("B, a cat", "B", "A"),
        ("Vitamin C", "vitamin c", "Vitamin A"),
        ("It is C++", "C++", "C#"),
        ("C#", "c#", "C"),
        ("O-", "O-", "O+"),
        ("B positive", "B positive", "A positive"),
        ("It is not Paris, it is Lyon", "Lyon", "Paris"),
        ("Yes, there is no doubt", "yes", "no"),
        ("On May 18, 2018", "18 May 2018", "18 May 2019"),
        ("Wilhelm Rontgen", "Wilhelm Conrad Röntgen", "Wilhelm Wien"),
        ("<think>\nPerhaps fern. Or dune?\n</think>\n\ndune", "dune", "fern"),
        ("fern? </think> dune", "dune", "fern"),
        ("The answer is 12.", "3 boxes hold 3*4=12.\n#### 12", "12 less 9.\n#### 3"),
        (r"First 2, so \boxed{\frac{1}{2}}", "0.5", "2"),
        (r"\boxed{2\sqrt{2}}", r"So it is $\boxed{\sqrt{8}}$.", r"\sqrt{2}"),
    ],
)
def test_the_default_grade(reply, right, wrong):
    assert is_right(reply, [right], "contains") and not is_right(reply, [wrong], "contains")


def test_a_choice_in_the_question_must_be_made():
    assert not is_right("Jupiter and Mars are both planets", ["Jupiter"], "contains", WHICH)
    assert is_right("Jupiter is larger than Mars", ["Jupiter"], "contains", WHICH)
    assert not is_right("Jupiter is larger than Mars", ["Mars"], "contains", WHICH)
    assert not is_right("<think>It is Jupiter", ["Jupiter"], "contains", WHICH)


@pytest.mark.parametrize("grade", ["contains", "exact", "f1"])
def test_reasoning_in_a_given_reply_is_set_aside(given, grade):
    replies = [f"<think>\nPerhaps fern.\n</think>\n\n{x}" for x in ("fern", "dune")] * 30
    rows = pd.DataFrame({"question": QUESTIONS, "reference": "fern", "reply": replies})

    report = uqtool.fit_head(given.gpt2, rows, answer_column="reply", grade=grade, folds=2)

    assert report["models"]["fitted"]["accuracy"]["value"] == 0.5


def test_the_samples_of_lm_evaluation_harness(given):
    rows = [
        {
            "doc_id": at,
            "doc": {"question": question, "answer": "cat"},
            "target": "cat",
            "resps": [[f" {reply}"]],
            "filtered_resps": [reply],
            "doc_hash": f"{hash(at + 0.5):032x}",
            "exact_match": float(reply == "cat"),
        }
        for at, (question, reply) in enumerate(samples.texts(60).values)
    ]
    Path("samples.jsonl").write_text("\n".join(map(json.dumps, rows)))

    report = uqtool.fit_head(given.gpt2, "samples.jsonl", answer_column="filtered_resps", folds=2)

    assert report["run"]["inputs"]["columns"] == ["doc.question", "filtered_resps"]
    assert report["models"]["fitted"]["accuracy"]["value"] == pytest.approx(1 / 3)


def answers(model, **options):
    rows = pd.DataFrame({"question": QUESTIONS, "reference": ["7", "8"] * 30})
    uqtool.fit_head(model, rows, task="answer", overwrite=True, **options)
    return uqtool.load().predict(["the cat"]).iloc[0]


@pytest.mark.parametrize("special", [[], ["<think>", "</think>"]])
def test_a_model_that_reasons_is_heard_out(tmp_path, special):
    script = ["Answer:", "<think>", "\n", "8", "</think>", "7"]
    model = scripted.generator(tmp_path / "model", script, extra_special_tokens=special)

    assert answers(model)[["prediction", "truncated"]].tolist() == ["7", False]
    with pytest.raises(uqtool.InputError, match=r"still reasoning.*--max-new-tokens"):
        answers(model, max_new_tokens=3)


def test_a_chat_model_is_asked_for_the_answer_alone_and_ends_its_turn(tmp_path):
    script = ["assistant", "colours:", "\n", "7"]
    model = scripted.generator(tmp_path / "model", script, chat_template=CHAT)

    whole = answers(model)

    assert whole.prediction.split() == ["colours:", "7"] and not whole.truncated
    assert "answer alone" in Path("uq-checkpoint/uqtool.json").read_text()


def test_a_conversation_is_sent_as_it_is():
    call = {"role": "assistant", "tool_calls": [{"name": "sat"}]}
    messages = [{"role": "user", "content": "cat"}, call, {"role": "tool", "content": "dog"}]
    table = Reader().open([{"messages": messages}]).scored_table()
    question = Prompting(messages="messages", chat=True, max_new_tokens=2).read(table)[0]
    template = CHAT.replace("</s>", "{{ m.tool_calls[0].name if m.tool_calls }} </s>")
    words = tokenizer(more=("user", "assistant", "tool"), chat_template=template)
    prompter = Prompter(words, 30, is_causal=True, chat=True, new_tokens=2, date=None, loader=3)

    found = words.decode(prompter(question, "row 1").tokens)

    assert found == "user cat </s> assistant sat </s> tool dog </s> assistant"


@pytest.mark.parametrize(("reply", "right"), [("a red cat", 0.25), ("No, it is not", 0.75)])
def test_yes_and_no_are_grades_unless_the_model_answers_so(given, reply, right):
    rows = samples.texts(20)[["text"]].rename(columns={"text": "question"})
    rows = rows.assign(said=reply, acceptable=["Yes", "No", "No", "No"] * 5)

    report = uqtool.evaluate(given.gpt2, rows, answer_column="said", label_column="acceptable")

    assert report["models"]["fitted"]["accuracy"]["value"] == right


def test_a_worked_solution_gives_its_last_line_or_is_refused(given):
    working = "She sells sixteen less three less four eggs, at two dollars each, on every day. " * 2
    rows = samples.texts(20)[["text"]].rename(columns={"text": "question"})
    rows = rows.assign(said=["9 * 2 = 18\nA: 18", "9 + 18 = 27\nA: 27"] * 10)

    report = uqtool.evaluate(
        given.gpt2, rows.assign(gold=f"{working}\nA: 18"), answer_column="said"
    )

    assert report["models"]["fitted"]["accuracy"]["value"] == 0.5
    with pytest.raises(uqtool.InputError, match="no marked final answer"):
        uqtool.evaluate(given.gpt2, rows.assign(gold=working), answer_column="said")
