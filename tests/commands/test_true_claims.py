"""A gate, a verdict or a guarantee says only what is true, and a clean fit raises no alarm."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import uqtool
from benchmarks.populations import Drifting, Patients
from tests.backbones import tiny
from tests.commands import samples
from tests.commands.test_decisions import fraud
from uqtool.heads.registry import find_fitter
from uqtool.storage import checkpoint

pytestmark = [pytest.mark.usefixtures("no_page", "cli"), pytest.mark.fits("with few trees")]
QUICK = {"hidden": "none", "quiet": True, "overwrite": True}


def embedded(rows, seed):
    """Few rows a class in many dimensions, where a refit finds new rows much less strange."""
    generator, labels = np.random.default_rng(seed), np.arange(rows) % 77
    centres = np.random.default_rng(99).normal(size=(77, 96))
    x = centres[labels] + generator.normal(size=(rows, 96))
    return pd.DataFrame({"embedding": list(x.astype(np.float32)), "label": labels.astype(str)})


def test_new_rows_are_flagged_as_held_out_ones_were_and_plain_outliers_fail_the_gate():
    uqtool.fit_head(data=embedded(770, 0), test_data=embedded(77, 1), quiet=True)
    new = embedded(2000, 2)[["embedding"]]
    noise = 1.4 * np.random.default_rng(3).normal(size=(300, 96)).astype(np.float32)
    batch = pd.concat([new[:1700], pd.DataFrame({"embedding": list(noise)})], ignore_index=True)

    report = uqtool.evaluate(data=batch, require="outlier_share<=0.1", quiet=True)

    share = report["models"]["fitted"]["outlier_share"]
    assert share["low"] <= 0.15 <= share["high"] and not report["passed"]
    assert uqtool.load().predict(new).is_ood.mean() == pytest.approx(0.05, abs=0.02)


def test_a_baseline_fails_when_a_set_that_it_watched_is_dropped(cli, given, fitted):
    model, watched = fitted("images"), ("--ood", given.noise)
    cli("evaluate", model, *watched, "--out", "released")
    cli("evaluate", model, *watched, "--baseline", "released/report.json")

    gates = cli("evaluate", model, "--baseline", "released/report.json", "--json", code=3).json

    failed = [each for each in gates["gates"] if each["status"] != "pass"]
    assert [each["name"] for each in failed] == ["baseline: ood.noise"]


@pytest.mark.fits("with no search")
def test_fitted_rows_are_left_out_of_a_gate():
    rows = samples.table(400)
    uqtool.fit_head(data=samples.write(rows, "rows.csv"), **QUICK)

    report = uqtool.evaluate(data="rows.csv", quiet=True)

    assert (report["rows"], report["left_out"]) == (80, 320)
    own = uqtool.evaluate(quiet=True)["models"]["fitted"]["nll"]["value"]
    assert report["models"]["fitted"]["nll"]["value"] == pytest.approx(own)


def patients(count):
    population = Patients(classes=0, count=count, rows_each=50, jitter=1, width=5, has_id=True)
    return population.sample(np.random.default_rng(0))


@pytest.mark.fits("with no search")
def test_eight_patients_are_split_by_patient_and_four_are_asked_about():
    rows = patients(8)
    uqtool.fit_head(data=rows, **QUICK)

    positions = checkpoint.read(Path("uq-checkpoint"))[1]["split.safetensors"]["test_positions"]
    tested = rows.index.isin(positions.tolist())
    assert not set(rows.patient_id[tested]) & set(rows.patient_id[~tested])
    with pytest.raises(uqtool.InputError, match=r"--split-by patient_id.*--split-by none"):
        uqtool.fit_head(data=patients(4), **QUICK)
    assert uqtool.fit_head(data=patients(4), split_by="none", **QUICK)["rows"] == 40


def test_near_copies_that_are_too_many_to_group_are_asked_about(monkeypatch):
    monkeypatch.setattr("uqtool.data.copies.MOST_ROWS", 300)
    rows = Patients(classes=2).sample(np.random.default_rng(0))

    with pytest.raises(uqtool.InputError, match=r"near-copy.*--split-by none"):
        uqtool.fit_head(data=rows, **QUICK)


def test_a_date_orders_the_split_only_if_the_rows_move_with_it():
    drifting = Drifting().sample(np.random.default_rng(0))
    steady = drifting.assign(date=np.random.default_rng(1).permutation(drifting.date))

    moved, still = (uqtool.fit_head(data=rows, **QUICK) for rows in (drifting, steady))

    named = uqtool.fit_head(data=drifting, time_column="date", **QUICK)
    assert moved["models"] == named["models"]
    assert still["run"]["data"]["grouping"]["time_column"] is None and not still["warnings"]


def test_classes_that_were_collected_one_after_another_are_asked_about():
    rows = samples.table().sort_values("label", ignore_index=True)
    rows["date"] = pd.date_range("2024-01-01", periods=len(rows)).strftime("%Y-%m-%d")

    with pytest.raises(uqtool.InputError, match=r"--time-column date.*--time-column none"):
        uqtool.fit_head(data=rows, **QUICK)


def test_flagged_rows_abstain_however_confident():
    uqtool.fit_head(data=samples.table(900), target_error=0.1, **QUICK)
    strange = samples.table(200, 1).assign(a=lambda rows: rows.a / 10 + 6, b=-3.0)

    predicted = uqtool.load().predict(strange)

    assert predicted.is_ood.all() and predicted.abstain.all() and predicted.confidence.min() > 0.9
    assert uqtool.evaluate(data=strange, quiet=True)["models"]["fitted"]["answered"]["value"] == 0


@pytest.mark.parametrize("task", ["answer", "tokens"])
def test_flagged_answers_and_entities_abstain(given, task):
    if task == "answer":
        uqtool.fit_head(given.t5, samples.graded(240), answer_column="reply", target_error=0.3)
        predicted = uqtool.load().predict(samples.graded(300, 1))
    else:
        uqtool.fit_head(given.encoder, samples.tagged(240), target_error=0.3)
        sentences = uqtool.load().predict(samples.tagged(300, 1)).explode("entities").dropna()
        predicted = sentences.assign(abstain=[each["abstain"] for each in sentences.entities])

    flagged, others = (predicted.abstain[x] for x in (predicted.is_ood, ~predicted.is_ood))

    assert len(flagged) and flagged.all() and not others.all()


@pytest.mark.parametrize("rows", [samples.table(), samples.numbers().drop(columns="cost")])
@pytest.mark.fits("in full")
def test_a_default_head_that_lost_gives_way_to_its_baseline(monkeypatch, rows):
    def on_noise(name, problem):
        def fit(data):
            noise = torch.randn(data.features.shape, generator=torch.Generator().manual_seed(0))
            return find_fitter(name, problem)(replace(data, features=noise.to(data.features)))

        return fit

    monkeypatch.setattr("uqtool.commands.fit_head.find_fitter", on_noise)

    kept, asked = (uqtool.fit_head(data=rows, **x) for x in ({"out": "kept"}, QUICK))

    assert kept["method"]["details"]["kept_baseline"]
    assert kept["models"]["fitted"]["nll"] == kept["models"]["temperature"]["nll"]
    assert asked["verdict"]["outcome"] == "worse"
    assert len(uqtool.load("kept").predict(rows[:3])) == 3


@pytest.mark.fits("with no search")
def test_a_model_with_its_classes_in_another_order_is_stopped_with_the_mapping(cli, tmp_path):
    network, rows = tiny.save(tmp_path / "bert", "bert"), samples.texts(150)
    labels = tiny.logits_alone(network, list(rows.text))
    network.classifier.bias -= labels.mean(dim=0)
    network.save_pretrained(tmp_path / "bert")
    rows["label"] = ((labels - labels.mean(dim=0)).argmax(dim=1).numpy() + 1) % 3
    samples.write(rows, "rows.csv")

    refusal = cli("fit-head", tmp_path / "bert", "--data", "rows.csv", code=2).err

    mapping = refusal.partition("For that order, pass:")[2].partition("If the")[0].split()
    report = cli("fit-head", tmp_path / "bert", "--data", "rows.csv", *mapping, "--json").json
    assert report["models"]["original"]["accuracy"]["value"] == 1


@pytest.mark.parametrize("rows", [12_000, 14_000, 30_000])
@pytest.mark.fits("with no search")
def test_more_rows_never_lose_a_guarantee_of_recall(rows):
    data = fraud(rows, 0, 2)
    rare = data[data.label == "fraud"][:123]
    logs = pd.concat([data[data.label == "ok"], rare], ignore_index=True)
    logs = pd.DataFrame({"p_fraud": 1 / (1 + np.exp(6 - logs.a - logs.b)), "label": logs.label})

    uqtool.fit_head(data=logs, probability_column="p_fraud", quiet=True)

    assert uqtool.load(target_recall=0.9).predict(logs[-123:]).prediction.eq("fraud").mean() >= 0.9


@pytest.mark.parametrize(
    ("model", "data", "options"),
    [
        (None, "table", {}),
        (None, "numbers", {"label_column": "target", "ignore_column": "cost"}),
        (None, "label_sets", {}),
        ("encoder", "texts", {}),
        ("encoder", "tagged", {}),
        ("t5", "graded", {"answer_column": "reply"}),
    ],
)
@pytest.mark.fits("in full")
def test_a_clean_fit_prints_no_warning(given, capsys, model, data, options):
    report = uqtool.fit_head(model and getattr(given, model), getattr(samples, data)(), **options)

    assert not report["warnings"] and "Warning" not in capsys.readouterr().err


@pytest.mark.fits("with no search")
def test_linked_categories_are_not_taken_for_near_copies():
    def census(rows, seed):
        generator = np.random.default_rng(seed)
        degree, job, hours = generator.integers([[12], [6], [8]], size=(3, rows))
        frame = pd.DataFrame({"age": generator.integers(18, 70, rows), "years": degree + 4})
        linked = {"degree": degree, "job": job, "sector": job // 2, "hours": hours}
        frame = frame.assign(**{name: [f"c{x}" for x in each] for name, each in linked.items()})
        return frame.assign(label=np.where(degree + generator.normal(0, 4, rows) > 6, "hi", "lo"))

    report = uqtool.fit_head(data=census(1500, 0), test_data=census(500, 1), **QUICK)

    assert report["rows"] == 500 and "near-cop" not in str(report["notes"] + report["warnings"])


@pytest.mark.fits("with no search")
def test_a_refit_on_old_and_new_rows_is_not_told_to_give_both(cli):
    old, new = (samples.write(samples.table(seed=seed), f"{seed}.csv") for seed in (0, 1))
    cli("fit-head", "--data", old, "--hidden", "none")
    refit = ("fit-head", "uq-checkpoint", "--hidden", "none", "--data", new, "--out")

    assert "once for each" not in cli(*refit, "both", "--data", old).err
    assert "once for each" in cli(*refit, "new").err


def test_a_model_that_is_as_good_as_guessing_is_not_said_to_know_the_rows():
    network = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 2))
    network[1].bias.data = torch.tensor([9.0, -9.0])
    x = torch.randn(1000, 3, generator=torch.Generator().manual_seed(0))
    rows = torch.utils.data.TensorDataset(x, (torch.arange(1000) % 70 == 0).long())

    report = uqtool.fit_head(network, torch.utils.data.DataLoader(rows, 100), quiet=True)

    assert report["original"] == "checkpoint" and "trained on them" not in str(report["warnings"])


@pytest.mark.fits("with no search")
def test_a_person_who_is_named_is_a_group_and_no_stored_category():
    rows = patients(8)
    rows = rows.assign(name="Person " + rows.pop("patient_id").astype(str))

    report = uqtool.fit_head(data=rows, **QUICK)

    assert report["run"]["data"]["grouping"]["split_by"] == ["name"]
    assert "Person" not in Path("uq-checkpoint/uqtool.json").read_text()


@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.fits("with no search")
def test_the_advice_for_few_groups_works_and_never_rests_on_one(cli, count):
    fit = ("fit-head", "--data", samples.write(patients(count), "rows.csv"), "--hidden", "none")

    advice = cli(*fit, code=2).err.partition("values there, pass")[2].partition(";")[0]

    assert cli(*fit, *advice.split(), "--json").json["rows"] >= 100


@pytest.mark.parametrize("first", ["float32", "float64"])
@pytest.mark.fits("with no search")
def test_fitted_rows_are_recognised_in_another_precision(first):
    def saved(kind):
        return samples.table(400).astype(dict.fromkeys("abc", kind))

    uqtool.fit_head(data=saved(first), **QUICK)

    other = saved("float32" if first == "float64" else "float64")
    assert uqtool.evaluate(data=other, quiet=True)["left_out"] == 320


@pytest.mark.parametrize(
    ("target", "rows"),
    [
        ({"target_error": 0.1}, samples.table(600, 1).assign(label="ant")),
        ({"target_recall": 0.9, "positive": "ant"}, samples.table(600, 1).assign(a=0.0)),
    ],
)
def test_a_target_that_the_scored_rows_miss_is_in_the_headline(target, rows):
    fit = uqtool.fit_head(data=samples.table(900), **target, **QUICK)

    found = uqtool.evaluate(data=rows, quiet=True)["verdict"]

    assert found["outcome"] == "unmet" and "clearly misses --target-" in found["headline"]
    assert "misses" not in fit["verdict"]["headline"]


@pytest.mark.parametrize("copies", [1, 4])
@pytest.mark.fits("with no search")
def test_fares_that_follow_the_categories_are_no_sign_of_copies(copies):
    generator, count = np.random.default_rng(0), 800 // copies
    kinds = generator.integers(3, size=(count, 3))
    fares = kinds @ generator.normal(size=(3, 4)) + generator.normal(0, 0.1, (count, 4))
    label = np.where(kinds[:, 0] + generator.normal(size=count) > 1, "yes", "no")
    rows = pd.DataFrame(np.array([*"abc"])[kinds]).add_prefix("q").assign(label=label)
    rows = pd.concat([rows] * copies, ignore_index=True)
    rows[[*"wxyz"]] = np.tile(fares, (copies, 1)) + generator.normal(0, 1e-3, (800, 4))

    report = uqtool.fit_head(data=rows, **QUICK)

    assert ("near-copy" in str(report["notes"])) == (copies > 1)
