"""A row has one result, whatever the process, the precision asked for, or the way it is served."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import uqtool
from tests.backbones import tiny
from tests.commands import samples

pytestmark = pytest.mark.usefixtures("no_page", "cli")
ROWS = samples.texts(12, 1)


def test_a_script_under_a_launcher_works_on_its_own_rows(given, fitted, monkeypatch):
    expected = uqtool.load(fitted("texts")).predict(ROWS)
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("torch.distributed.init_process_group", pytest.fail)

    uqtool.fit_head(given.encoder, given.texts, quiet=True)

    pd.testing.assert_frame_equal(uqtool.load().predict(ROWS), expected)


@pytest.mark.fits("with no search")
def test_the_fits_precision_is_used_again(given):
    uqtool.fit_head(given.encoder, given.texts, dtype="bfloat16", quiet=True)

    default, same, other = (
        np.stack(uqtool.load(dtype=each).predict(ROWS).probabilities)
        for each in (None, "bfloat16", "float32")
    )

    assert json.loads(Path("uq-checkpoint/uqtool.json").read_text())["dtype"] == "bfloat16"
    assert np.array_equal(default, same) and not np.array_equal(default, other)


@pytest.mark.parametrize("name", ["texts", "table"])
@pytest.mark.parametrize("cast", ["float", "double"])
def test_casting_a_loaded_model_keeps_its_predictions(fitted, name, cast):
    rows = getattr(samples, name)(12, 1)

    found = getattr(uqtool.load(fitted(name)), cast)().predict(rows)

    expected = uqtool.load(fitted(name)).predict(rows)
    np.testing.assert_allclose(*(np.stack(x.probabilities) for x in (found, expected)), atol=1e-4)


def test_on_a_device_without_float64_only_the_backbone_moves(fitted, monkeypatch):
    monkeypatch.setattr("uqtool.commands.load.WITHOUT_FLOAT64", ("meta",))

    model = uqtool.load(fitted("texts")).to("meta")

    wide = [each for each in model.buffers() if each.dtype == torch.float64]
    assert wide and not any(each.is_meta for each in wide)
    assert all(each.is_meta for each in model.parameters())


@pytest.mark.slow
def test_a_graph_that_is_wrong_only_on_long_texts_is_refused(cli, tmp_path):
    tiny.save(tmp_path / "bird", "big_bird", "")
    uqtool.fit_head(tmp_path / "bird", samples.texts(), last_layer=True, quiet=True)

    refusal = cli("export", "--out", "m.onnx", code=2).err

    assert "differs from predict" in refusal and "tokens" in refusal
    assert not Path("m.onnx").exists()


def test_a_text_that_was_cut_is_marked(fitted):
    predicted = uqtool.load(fitted("texts")).predict(["cat", "the cat " * 40])

    assert predicted.input_truncated.tolist() == [False, True]


@pytest.mark.fits("with no search")
def test_an_over_long_prompt_or_answer_is_skipped_and_a_cut_context_is_marked(cli, tmp_path):
    tiny.save(tmp_path / "llama", "llama", "ForCausalLM")
    rows = samples.graded().assign(context=[f"barn {at}" for at in range(120)])
    prompt = "{context} {question}"
    uqtool.fit_head(tmp_path / "llama", rows, answer_column="reply", prompt=prompt, quiet=True)
    new = rows[:5].copy()
    new.loc[1, "question"] = new.loc[2, "context"] = new.loc[3, "reply"] = "the cat " * 40
    command = ("predict", "--data", samples.write(new, "new.csv"), "--out", "p.parquet")

    assert "2 rows cannot be read" in cli(*command, code=2).err
    cli(*command, "--skip-unreadable")

    found = pd.read_parquet("p.parquet")
    assert found.error.notna().tolist() == [False, True, False, True, False]
    assert found.input_truncated[[0, 2, 4]].tolist() == [False, True, False]
    alone = uqtool.load().predict(new.iloc[[0, 2, 4]]).confidence
    np.testing.assert_allclose(found.confidence.dropna(), alone, rtol=1e-4)


@pytest.mark.fits("with no search")
def test_a_text_with_too_few_tokens_for_the_model_is_skipped(cli, tmp_path):
    tiny.save(tmp_path / "funnel", "funnel")
    uqtool.fit_head(tmp_path / "funnel", samples.texts(), last_layer=True, no_own_head=True)
    samples.write(pd.DataFrame({"text": [ROWS.text[0], "cat"]}), "new.csv")

    cli("predict", "--data", "new.csv", "--out", "p.parquet", "--skip-unreadable")

    assert pd.read_parquet("p.parquet").error.str.contains("tokens").tolist()[1:] == [True]
