"""Answers, tokens and multi-label, as a user runs them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import uqtool
from tests.backbones import tiny
from tests.commands import samples
from tests.conftest import TAGS
from uqtool.storage import checkpoint

pytestmark = pytest.mark.usefixtures("no_page", "cli")


def value(report, metric, model="fitted"):
    return report["models"][model][metric]["value"]


def questions(model, rows=150):
    """The references are the model's own answers where the question is about a cat."""
    texts = samples.texts(rows)
    uqtool.fit_head(
        model,
        texts.rename(columns={"text": "question"})
        .assign(references=[tiny.WORDS[: at % 12 + 1] for at in range(rows)])
        .drop(columns="label"),
        prompt="{question}",
        max_new_tokens=2,
        out="asked",
    )
    answers = uqtool.load("asked").generate(texts.text.tolist())
    wanted = [
        [x or "-"] if kind == "cat" else ["zebra"]
        for x, kind in zip(answers, texts.label, strict=True)
    ]
    return pd.DataFrame({"question": texts.text, "references": wanted})


def test_given_answers_are_judged_and_abstain_within_the_target(cli, given):
    samples.write(samples.graded(600), "graded.csv")
    new = samples.graded(400, seed=1)
    samples.write(new.drop(columns="correct"), "new.csv")

    report = cli(
        "fit-head",
        given.gpt2,
        "--data",
        "graded.csv",
        "--answer-column",
        "reply",
        "--target-error",
        0.2,
        "--json",
    ).json
    cli("predict", "--data", "new.csv", "--out", "p.parquet")

    rows = pd.read_parquet("p.parquet")
    assert value(report, "nll") < value(report, "nll", "temperature") - 0.05
    assert rows.prediction.tolist() == new.reply.tolist()
    assert (~rows.abstain).mean() > 0.3 and new.correct[~rows.abstain].mean() >= 0.8
    samples.write(new[["question"]], "bare.csv")
    assert "'reply'" in cli("predict", "--data", "bare.csv", "--out", "q.csv", code=2).err
    batch = uqtool.evaluate(data="new.csv", quiet=True)["models"]["fitted"]
    assert (
        batch["estimated_accuracy"]["low"]
        < new.correct.mean()
        < batch["estimated_accuracy"]["high"]
    )


@pytest.mark.fits("with no search")
def test_generated_answers_on_an_nvib_checkpoint_are_that_models(given):
    rows = questions(given.gpt2)
    uqtool.nvib_regularise(
        given.gpt2, given.texts, tau_alpha=-3, tau_sigma=1, no_quantised=True, out="nvib"
    )
    options = {"prompt": "{question}", "max_new_tokens": 2}

    plain = uqtool.fit_head(given.gpt2, rows, out="plain", **options)
    uqtool.fit_head("nvib", rows.assign(references=[tiny.WORDS, ["zebra"]] * 75), **options)

    said = uqtool.load("plain").generate(rows)
    right = np.array([[x] == y for x, y in zip(said, rows.references, strict=True)])
    right = right[checkpoint.read(Path("plain"))[1]["split.safetensors"]["test_positions"]].mean()
    assert plain["task"] == "answer" and right > 0
    assert value(uqtool.evaluate("plain", rows), "accuracy") == pytest.approx(right)
    before, after = (
        uqtool.load(x).predict(["the cat sat", "a dog"]) for x in ("plain", "uq-checkpoint")
    )
    assert not np.allclose(before.sequence_probability, after.sequence_probability, rtol=1e-3)


@pytest.mark.fits("with no search")
def test_questions_on_one_context_stay_together(given):
    rows = samples.graded(200).assign(context=np.repeat(samples.texts(40, 3).text.to_numpy(), 5))

    report = uqtool.fit_head(given.t5, rows, answer_column="reply")

    assert report["run"]["data"]["grouping"]["split_by"] == ["context"] and report["rows"] == 40
    assert (
        report["run"]["inputs"]["prompting"]["template"]
        == "{context}\n\nQuestion: {question}\nAnswer:"
    )


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"correct": True}, {"answer_column": "reply"}, "nothing to tell apart"),
        ({}, {"task": "answer", "label_column": "correct"}, "--answer-column"),
        ({}, {"answer_column": "reply", "prompt": "{questions}"}, "no column 'questions'"),
        ({}, {"answer_column": "reply", "prompt": "{question} {correct}"}, "holds the truth"),
        ({}, {"answer_column": "reply", "coverage": 0.8}, "--coverage is for tasks with sets"),
    ],
)
@pytest.mark.fits("with no search")
def test_answers_that_cannot_be_judged(given, changes, options, cause):
    with pytest.raises(uqtool.InputError, match=cause):
        uqtool.fit_head(given.gpt2, samples.graded().assign(**changes), **options)


@pytest.mark.fits("with no search")
def test_a_few_distinct_answers_are_still_classes(given):
    rows = samples.texts().set_axis(["question", "answer"], axis=1)

    assert uqtool.fit_head(given.gpt2, rows, last_layer=True)["task"] == "classification"


def test_entities_in_plain_text_of_any_length_have_their_offsets(cli, given):
    rows = samples.tagged(400).assign(id=[f"{at // 10}-{at % 10}" for at in range(400)])
    report = uqtool.fit_head(given.tagger, rows, target_error=0.25)
    text = "the  cat sat on the red barn and " * 30
    Path("new.txt").write_text(f"{text}\nto the to the\n")

    cli("predict", "--data", "new.txt", "--out", "p.jsonl")

    long, short = map(json.loads, Path("p.jsonl").read_text().splitlines())
    assert report["run"]["data"]["grouping"]["split_by"] == ["the prefix of id"]
    assert (
        value(report, "f1") > value(report, "f1", "original") + 0.3
        and value(report, "answered_error") < 0.25
    )
    assert (
        len(long["prediction"]) == len(long["prediction_set"]) == 240 and len(short["tokens"]) == 4
    )
    assert all(text[x["start"] : x["end"]] == x["text"] for x in long["entities"])
    assert sum(x["text"] == "cat" and x["type"] == "PET" for x in long["entities"]) > 20


def test_tags_match_the_models_by_name_and_bare_ids_are_refused(given):
    rows, order = samples.tagged(), ["B-LOC", "I-LOC", "B-PET", "O"]
    numbered = rows.assign(ner_tags=[[order.index(x) for x in each] for each in rows.ner_tags])
    plain = uqtool.evaluate(given.tagger, rows)

    named = uqtool.evaluate(given.tagger, numbered, label_map=dict(enumerate(order)))

    assert value(named, "nll") == value(plain, "nll")
    with pytest.raises(uqtool.InputError, match="bare numbers"):
        uqtool.fit_head(given.tagger, numbered)


def test_parts_of_speech_get_word_results_and_skipped_words_none(given):
    rows = samples.tagged()
    rows["ner_tags"] = [
        ["-100", *("LONG" if len(x) > 3 else "SHORT" for x in each[1:])] for each in rows.tokens
    ]

    report = uqtool.fit_head(given.encoder, rows, target_error=0.1)

    assert "f1" not in report["models"]["fitted"] and value(report, "accuracy") > 0.9
    assert "entities" not in uqtool.load().predict([["red", "barn"]])


def test_the_models_own_sigmoids_are_the_original(tmp_path):
    names = {0: "dog", 1: "barn", 2: "cat"}
    network = tiny.save(
        tmp_path / "m", "bert", id2label=names, problem_type="multi_label_classification"
    )
    rows = samples.texts().assign(label=lambda x: x.label.where(x.index % 2 == 0, x.label + "|dog"))
    truth = torch.tensor([[name in each for name in names.values()] for each in rows.label]).float()

    report = uqtool.fit_head(tmp_path / "m", rows[:90], test_data=rows[90:])

    logits = tiny.logits_alone(network, rows.text[90:].tolist())
    expected = 3 * torch.nn.functional.binary_cross_entropy_with_logits(logits, truth[90:])
    assert value(report, "nll", "original") == pytest.approx(float(expected), abs=1e-4)
    assert value(uqtool.evaluate(tmp_path / "m", rows[90:]), "nll") == pytest.approx(
        float(expected), abs=1e-4
    )
    assert value(report, "nll") < value(report, "nll", "temperature")


def test_images_with_a_column_for_each_label(cli, given):
    paths = sorted(given.images.glob("*/*.png"))
    marks = {f"not {x}": [int(p.parent.name != x) for p in paths] for x in samples.COLOURS}
    samples.write(pd.DataFrame({"path": paths, **marks}), "rows.csv")

    report = cli("fit-head", given.vit, "--data", "rows.csv", "--json").json
    cli("predict", "--data", given.images / "red", "--out", "p.csv")

    assert report["task"] == "multi-label" and value(report, "average_precision") > 0.8
    means = pd.read_csv("p.csv").filter(like="probabilities").mean()
    assert means.idxmin() == "probabilities.not red" and means.sum() > 1.5


def test_a_tables_sets_hold_the_promised_share_of_its_labels():
    new = samples.label_sets(2000, seed=1)
    uqtool.fit_head(data=samples.label_sets(1000))

    for coverage in (0.8, 0.95):
        report = uqtool.evaluate(data=new, coverage=coverage)
        sets = uqtool.load(coverage=coverage).predict(new).prediction_set

        shares = [np.isin(x, y).mean() for x, y in zip(new.labels, sets, strict=True) if x]
        assert (
            value(report, "recall")
            == pytest.approx(np.mean(shares))
            == pytest.approx(coverage, abs=0.035)
        )


def test_a_batch_in_which_no_entity_is_found_has_changed(given):
    uqtool.fit_head(given.tagger, samples.tagged(300), quiet=True)
    like = samples.tagged(200, seed=1)[["tokens"]]
    plain, generator = ["the", "sat", "on", "ran", "to", "and"], np.random.default_rng(0)
    empty = like.tokens.map(lambda words: generator.choice(plain, len(words)).tolist())

    same, other = (uqtool.evaluate(data=x, quiet=True) for x in (like, empty.to_frame()))

    assert (same["verdict"]["outcome"], other["verdict"]["outcome"]) == ("unchanged", "changed")
    assert value(same, "found") == pytest.approx(same["usual"]["found"], abs=0.4)
    assert value(other, "found") < other["usual"]["found"] / 2
    for rows, passes in ((like, True), (empty.to_frame(), False)):
        assert uqtool.evaluate(data=rows, require="found>=1", quiet=True)["passed"] == passes


def test_fewer_labels_a_row_are_drift_though_no_row_is_strange():
    uqtool.fit_head(data=samples.label_sets(600), quiet=True)
    rows = samples.label_sets(2000, seed=1)
    found = uqtool.load().predict(rows).prediction.map(len).to_numpy()
    columns = rows.drop(columns="labels")

    same, other = (uqtool.evaluate(data=x, quiet=True) for x in (columns, columns[found == 0]))

    assert same["models"]["fitted"]["drift"]["low"] == 0
    estimate = same["models"]["fitted"]["estimated_precision"]
    assert (
        estimate["low"]
        < value(uqtool.evaluate(data=rows, quiet=True), "precision")
        < estimate["high"]
    )
    by_column = [x["drift"]["value"] for x in other["models"]["fitted"]["column"].values()]
    assert value(other, "drift") > max(by_column) + 0.2


def test_many_words_are_fitted_without_the_models_own_head(given, monkeypatch):
    monkeypatch.setattr("uqtool.heads.core.folds.MOST_SEARCH_ROWS", 300)

    report = uqtool.fit_head(given.encoder, samples.tagged(300), quiet=True)

    assert report["original"] == "probe" and value(report, "accuracy") > 0.8


def test_a_model_that_predicts_no_entity_is_scored_beside_one_that_does(tmp_path):
    labels = {"num_labels": 5, "id2label": dict(enumerate(TAGS))}
    network = tiny.save(tmp_path / "mute", "bert", "ForTokenClassification", **labels)
    network.classifier.bias[0] += 9
    network.save_pretrained(tmp_path / "mute")

    report = uqtool.fit_head(tmp_path / "mute", samples.tagged(300), quiet=True)

    assert report["models"]["original"]["recall"]["value"] == 0 < value(report, "recall")
