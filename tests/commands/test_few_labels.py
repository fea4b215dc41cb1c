"""From an unlabelled pool to a checkpoint, in rounds of `select`."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.torch import load_file

import uqtool
from tests.commands import samples
from tests.commands.samples import clustered
from tests.commands.test_privacy import MARK, arrays_in, texts_in
from uqtool.backbones import extractor
from uqtool.data import rounds

pytestmark = [pytest.mark.usefixtures("cli", "no_page"), pytest.mark.fits("with no search")]
QUICK = {"hidden": "none", "quiet": True, "overwrite": True}


def filled(path, truth, key="id"):
    rows = pd.read_csv(path, dtype=str, keep_default_na=False)
    rows.assign(label=rows[key].map(truth)).to_csv(path, index=False)
    return pd.read_csv(path)


@pytest.fixture
def truth():
    rows = clustered()
    rows.drop(columns="label").to_csv("pool.csv", index=False)
    return rows.set_index("id").label


@pytest.fixture(scope="module")
def selected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("selected")
    pool = samples.write(clustered().drop(columns="label"), folder / "pool.csv")
    uqtool.select(data=pool, rows=70, out=folder / "one.csv", quiet=True)
    return folder / "one.csv"


@pytest.fixture
def first(truth, selected):
    shutil.copy(selected, "one.csv")
    return filled("one.csv", truth)


@pytest.mark.fits("with few trees")
def test_rounds_lead_to_a_checkpoint_that_is_scored_on_the_random_rows_alone(cli, truth, first):
    fit = (
        "fit-head",
        "--unlabelled",
        "pool.csv",
        "--hidden",
        "none",
        "--json",
        "--data",
        "one.csv",
    )
    cli(*fit, "--out", "v1")

    cli("select", "v1", "--data", "pool.csv", "--rows", 50, "--out", "two.csv")
    second = filled("two.csv", truth)
    report = cli(*fit, "--data", "two.csv", "--out", "v2").json

    assert [*second][-3:] == ["label", "suggested", "sampling"] and not {*first.id} & {*second.id}
    assert second.sampling.value_counts().to_dict() == {"chosen": 40, "random": 10}
    agreed = (second.suggested == second.label).groupby(second.sampling).mean()
    assert 1 / 3 < agreed["chosen"] <= agreed["random"]
    assert (report["rows"], report["decisions"]["held_out_rows"]) == (24, 24)
    assert report["chosen_rows"] == 96 and report["method"]["details"]["unlabelled"]["rows"] == 480
    assert report["run"]["inputs"]["columns"] == [f"x{at}" for at in range(40)]
    assert any("100 more labels" in each for each in report["verdict"]["findings"])


@pytest.mark.fits("with few trees")
def test_the_pool_helps_new_rows_and_no_file_holds_any_of_it(truth):
    labelled, new = clustered(60, seed=1), clustered(600, seed=2)

    alone = uqtool.fit_head(None, labelled, test_data=new, **QUICK)
    pooled = uqtool.fit_head(None, labelled, test_data=new, unlabelled="pool.csv", **QUICK)

    losses = [each["models"]["fitted"]["nll"]["value"] for each in (pooled, alone)]
    assert losses[0] < 0.75 * losses[1]
    assert uqtool.evaluate(data=new)["models"]["fitted"]["nll"]["value"] == pytest.approx(losses[0])
    cells, files = pd.read_csv("pool.csv").x0.to_numpy(), [*Path("uq-checkpoint").glob("[a-z]*")]
    assert not any(MARK in text for file in files for text in texts_in(file))
    assert not any(np.isin(x, cells).any() for file in files for x in arrays_in(file))
    assert all(600 not in x.shape for x in load_file("uq-checkpoint/head.safetensors").values())


def test_an_empty_row_stays_in_the_pool_and_one_of_no_class_is_not_asked_again(first):
    chosen = first.index[first.sampling == "chosen"]
    first.loc[chosen[:3], "label"], first.loc[chosen[3:6], "label"] = None, "None of these"
    first.assign(notes=["sure", "unsure"] * 35).to_csv("one.csv", index=False, sep=";")

    report = uqtool.fit_head(None, "one.csv", unlabelled="pool.csv", **QUICK)
    uqtool.select("uq-checkpoint", "pool.csv", rows=533, out="two.csv", quiet=True)

    assert report["method"]["details"]["unlabelled"]["rows"] == 533
    assert report["chosen_rows"] == 50 and uqtool.load().labels == [*"abcdef"]
    assert {*pd.read_csv("two.csv").id} & {*first.id} == {*first.id[chosen[:3]]}


def test_a_label_that_is_none_of_the_classes_is_refused_by_line(cli, first):
    first.loc[7, "label"] = "g"
    first.to_csv("one.csv", index=False)

    error = cli("fit-head", "--data", "one.csv", "--classes", "a,b,c,d,e,f", code=2).err

    assert "one.csv, line 9: 'g' is none of the --classes" in error


def test_a_class_may_have_no_row_yet(first):
    Path("classes.txt").write_text("\ufeff" + "\r\n".join("fedcbaz"), encoding="utf-8")

    uqtool.fit_head(None, "one.csv", classes="classes.txt", **QUICK)

    assert uqtool.load().labels == [*"fedcbaz"]


@pytest.mark.parametrize("out", ["one.csv", "moved.csv", "other.csv", "pool.csv"])
def test_a_file_that_may_hold_labels_is_never_replaced(cli, first, out):
    first[["label", *first.columns.drop("label")]].to_csv("moved.csv", index=False)
    samples.write(samples.table(), "other.csv")
    before = Path(out).read_bytes()

    cli("select", "--data", "pool.csv", "--out", out, "--overwrite", code=2)

    assert Path(out).read_bytes() == before


def test_an_unfilled_file_is_replaced_only_on_request_and_cannot_be_fitted(cli, truth):
    command = ("select", "--data", "pool.csv", "--out", "one.csv")
    cli(*command)
    before = Path("one.csv").read_bytes()

    assert "--overwrite" in cli(*command, code=2).err
    cli(*command, "--overwrite")
    assert Path("one.csv").read_bytes() == before
    assert "No row of one.csv has a label" in cli("fit-head", "--data", "one.csv", code=2).err


def test_too_few_random_rows_are_refused_and_evaluate_scores_only_those(cli, truth, first):
    uqtool.fit_head(None, clustered(60, seed=1), **QUICK)
    first[:45].to_csv("few.csv", index=False)

    assert uqtool.evaluate(data="one.csv")["rows"] == 14
    fit = ("fit-head", "--data", "few.csv", "--out", "x", "--hidden", "none")
    fix = re.search(r"drawn at random.*Pass (--coverage \S+)", cli(*fit, code=2).err)[1]
    cli(*fit, *fix.split())


def test_a_large_pool_is_sampled_before_the_backbone_and_read_once(given, monkeypatch):
    monkeypatch.setattr(rounds, "MOST_POOL_ROWS", 120)
    rows = samples.texts(400, seed=7).drop_duplicates("text")
    rows["text"] = "=" + rows.text
    rows[["text"]].to_csv("pool.csv", index=False)
    read, run = [], extractor.run_backbone

    def counted(backbone, items, positions, *more):
        read.extend(items[at][0] for at in positions)
        return run(backbone, items, positions, *more)

    monkeypatch.setattr(extractor, "run_backbone", counted)

    uqtool.select(given.encoder, "pool.csv", rows=70, out="one.csv", quiet=True)
    first_pass = read.copy()
    one = filled("one.csv", rows.set_index("'" + rows.text).label, "text")
    uqtool.fit_head(
        given.encoder, "one.csv", unlabelled="pool.csv", test_data=samples.texts(30), quiet=True
    )
    uqtool.select("uq-checkpoint", "pool.csv", rows=50, out="two.csv", quiet=True)

    assert len(first_pass) == 120 and one.text.str.startswith("'=").all()
    assert sorted(each for each in read if each in first_pass) == sorted(first_pass)
    assert len({*one.text, *pd.read_csv("two.csv").text}) == 120


def test_a_folder_of_images_gives_paths_that_a_fit_opens(given):
    Path("photos").mkdir()
    for file in samples.write_images(Path("sorted"), 30).rglob("*.png"):
        Image.open(file).save(f"photos/{file.parent.name}-{file.name}")
    Path("rounds").mkdir()

    uqtool.select(given.vit, "photos", rows=70, out="rounds/one.csv", classes="red,blue,green")
    rows = pd.read_csv("rounds/one.csv")
    rows.assign(label=rows.path.str.extract(r"/(\w+)-")[0]).to_csv("rounds/one.csv", index=False)
    report = uqtool.fit_head(given.vit, "rounds/one.csv", unlabelled="photos", last_layer=True)

    assert (
        rows.path.str.startswith("../photos/").all() and rows.suggested.isin(samples.COLOURS).all()
    )
    assert report["rows"] == 14


def test_other_tasks_refuse_a_pool(cli, given):
    error = cli("fit-head", "--data", given.numbers, "--unlabelled", given.numbers, code=2).err

    assert "--unlabelled is for one class a row" in error


def test_a_fit_is_gated_on_its_own_report_and_still_serves_the_next_round(cli, given):
    fit = ("fit-head", "--data", given.table, "--hidden", "none", "--folds", 2, "--overwrite")

    assert "FAIL" in cli(*fit, "--require", "accuracy>=0.99", code=3).out
    assert uqtool.load().labels == ["ant", "bee", "cat"]
    assert "Every gate passed" in cli(*fit, "--require", "accuracy>=0.6").out
    assert "accuracy" in cli(*fit, "--require", "acuracy>=0.6", code=2).err


@pytest.mark.parametrize("order", [1, -1])
def test_a_round_keeps_its_marks_beside_older_labels(first, order):
    files = [samples.write(clustered(36, seed=1), "old.csv"), "one.csv"][::order]

    report = uqtool.fit_head(None, files, test_data=clustered(60, seed=2), **QUICK)

    assert (report["decisions"]["held_out_rows"], report["chosen_rows"]) == (14, 92)
    assert not report["warnings"] and any("never scored" in each for each in report["notes"])


def test_a_typo_or_a_lost_mark_stops_the_fit(cli, first):
    words = first.replace({"label": {"a": "stay", "b": "happy"}})
    words.loc[[3, 4], "label"] = "saty", "unhappy"
    lost = first.assign(suggested="a").drop(columns="sampling")

    typo = cli("fit-head", "--data", samples.write(words, "one.csv"), code=2).err
    unmarked = cli(
        "fit-head", "--data", samples.write(lost, "lost.csv"), "--unlabelled", "pool.csv", code=2
    ).err

    assert "line 5: only this row is 'saty'" in typo and "unhappy" not in typo
    assert "lost its column 'sampling'" in unmarked


def test_rows_of_the_pool_that_have_a_label_are_not_offered():
    rows = clustered(120)
    rows.loc[30:, "label"] = None

    uqtool.select(data=samples.write(rows, "pool.csv"), rows=90, out="one.csv", quiet=True)

    assert {*pd.read_csv("one.csv").id} == {*rows.id[30:]}


def test_evaluate_takes_rows_of_no_class_for_outliers(first):
    uqtool.fit_head(None, clustered(60, seed=1), **QUICK)
    first.loc[first.index[first.sampling == "random"][:2], "label"] = "none of these"

    report = uqtool.evaluate(data=samples.write(first, "one.csv"))

    assert report["rows"] == 12 and [*report["models"]["fitted"]["ood"]] == ["none of these"]
