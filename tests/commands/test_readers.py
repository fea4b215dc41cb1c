"""What the commands make of chat models: their date, their vision tower and their own replies."""

import json
from datetime import date
from types import SimpleNamespace

import pandas as pd
import pytest

import uqtool
from tests.backbones import tiny
from tests.backbones.test_answers import CHAT, DATED, MORE, set_the_clock
from tests.commands import samples

pytestmark = [pytest.mark.usefixtures("no_page"), pytest.mark.fits("with no search")]


def save_chat(folder, template, kind="llama", task="ForCausalLM", **settings):
    words = tiny.tokenizer("<s> $A", more=MORE, chat_template=template)
    tiny.save(folder, kind, task, words, **settings)
    return folder


@pytest.mark.parametrize("has_a_date", [True, False])
def test_a_checkpoint_predicts_the_same_on_any_day(cli, tmp_path, monkeypatch, has_a_date):
    model, rows = save_chat(tmp_path / "chat", DATED), samples.graded(60)
    calendar = SimpleNamespace(today=lambda: date(2030, 1, 3))
    monkeypatch.setattr("uqtool.tasks.answers.columns.date", calendar, raising=False)
    if not has_a_date:
        monkeypatch.setattr("uqtool.tasks.answers.columns.CLOCK", "none", raising=False)
    uqtool.fit_head(model, rows, answer_column="reply", out="fit")
    found = []

    for day in (3, 4):
        set_the_clock(monkeypatch, day)
        found.append(uqtool.load("fit").predict(rows[:5]))

    pd.testing.assert_frame_equal(*found)
    stored = json.loads((tmp_path / "fit/uqtool.json").read_text())["inputs"]["prompting"]
    assert stored["date"] == ("2030-01-03" if has_a_date else None)
    loaded = uqtool.load("fit")._model.members["fitted"].source
    assert loaded.answerer.prompter.date == stored["date"]


def test_gemma_3_is_fitted_on_text_and_does_not_pass_over_images(cli, tmp_path):
    model = save_chat(tmp_path / "gemma", CHAT, "gemma3", "ForImageTextToText")
    tiny.image_processor().save_pretrained(model)
    samples.write(samples.questions(60).rename(columns={"question": "prompt"}), "text.csv")
    tiny.images(1)[0].save("a.png")
    samples.write(samples.questions(60).assign(picture="a.png"), "seen.csv")

    report = cli("fit-head", model, "--data", "text.csv", "--max-new-tokens", 3, "--json").json

    assert report["task"] == "answer"
    assert cli("inspect", model, "--json").json["inputs"] == "text"
    refusal = cli("fit-head", model, "--data", "seen.csv", "--out", "other", code=2).err
    assert "would not see the images in 'picture'" in refusal


def test_a_column_of_replies_that_is_not_judged_is_no_cause_for_a_warning(cli, given):
    rows = samples.questions(60).assign(reply="cat")

    report = uqtool.fit_head(given.t5, rows, max_new_tokens=3)

    assert "--answer-column" in str(report["notes"])
    assert "--answer-column" not in str(report["warnings"])


@pytest.mark.parametrize(("options", "tokens"), [({}, 128), ({"max_length": 512}, 64)])
def test_a_chat_model_gets_room_for_a_whole_sentence(cli, tmp_path, options, tokens):
    model = save_chat(tmp_path / "chat", CHAT, max_position_embeddings=2048)

    report = uqtool.fit_head(model, samples.questions(40), **options)

    assert report["run"]["inputs"]["prompting"]["max_new_tokens"] == tokens
