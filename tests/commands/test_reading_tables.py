"""Columns are found by one rule, gaps are data, and later files are held to the fit's reading."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import uqtool
from tests.commands import samples
from uqtool.data.labels import Labels
from uqtool.data.sources import Reader
from uqtool.errors import UndecidedError

pytestmark = [pytest.mark.usefixtures("cli", "no_page"), pytest.mark.fits("with no search")]
QUICK = {"hidden": "none", "quiet": True}
TEXTS = samples.texts(60)


def labels_of(model, data, **options):
    uqtool.fit_head(model, data, quiet=True, overwrite=True, last_layer=bool(model), **options)
    return uqtool.load().labels


def test_the_last_column_is_not_the_label_and_the_printed_command_settles_it(cli):
    rows = samples.table().rename(columns={"label": "kind"})[["kind", "a", "b", "c", "site"]]

    error = cli("fit-head", "--data", samples.write(rows, "my rows.csv"), code=2).err

    (line,) = (each for each in error.splitlines() if "--label-column kind" in each)
    assert "'ant', 'bee', 'cat'" in line and "--label-column site" in error
    cli(*shlex.split(line, comments=True)[1:], "--hidden", "none")
    assert uqtool.load().labels == ["ant", "bee", "cat"]


@pytest.mark.parametrize(
    ("columns", "choices"),
    [
        (
            {"text": TEXTS.text, "label": TEXTS.label, "target": TEXTS.label[::-1].values},
            "label target",
        ),
        ({"text": TEXTS.text, "topic": TEXTS.label, "stars": [1, 2] * 30}, "topic stars"),
        (
            {"title": TEXTS.text, "body": TEXTS.text + " and more", "label": TEXTS.label},
            "title body",
        ),
        ({"text": TEXTS.text, "quality": [3, 5, 8] * 20}, "classification regression"),
    ],
)
def test_it_stops_before_it_loads_the_model(given, monkeypatch, columns, choices):
    monkeypatch.setattr("uqtool.backbones.extractor.load_backbone", pytest.fail)

    with pytest.raises(UndecidedError) as stop:
        uqtool.fit_head(given.encoder, pd.DataFrame(columns), no_own_head=True)

    assert [arguments[1] for arguments in stop.value.choices] == choices.split()


@pytest.mark.parametrize("order", [1, -1])
def test_the_only_possible_columns_need_no_option_in_any_order(given, order):
    rows = TEXTS.set_axis(["body", "topic"], axis=1).assign(id=range(60), source="web")

    assert labels_of(given.encoder, rows.iloc[:, ::order]) == ["barn", "cat", "dog"]


def test_a_later_file_without_the_fits_text_is_not_guessed_at(fitted):
    with pytest.raises(UndecidedError, match="--input-column agent_name"):
        uqtool.load(fitted("texts")).predict(pd.DataFrame({"id": [1], "agent_name": ["Ann"]}))


EXPORTS = {
    "Label Studio": lambda text, label: {
        "id": 1,
        "data": {"text": text},
        "annotations": [{"lead_time": len(text), "result": [{"value": {"choices": [label]}}]}],
        "predictions": [{"result": [{"value": {"choices": ["other"]}}]}],
    },
    "doccano": lambda text, label: {"text": text, "label": [label]},
    "Prodigy": lambda text, label: {"text": text, "accept": [label], "answer": "accept"},
    "spaCy": lambda text, label: [
        text,
        {"cats": {x: float(x == label) for x in ("cat", "dog", "barn")}},
    ],
}


@pytest.mark.parametrize("export", EXPORTS)
def test_an_annotation_tools_classes_give_the_clean_files_result(given, export):
    Path("rows.json").write_text(json.dumps([EXPORTS[export](*row) for row in TEXTS.values]))

    found, clean = (
        uqtool.fit_head(given.encoder, x, last_layer=True, overwrite=True)
        for x in ("rows.json", TEXTS)
    )

    assert found["task"] == "classification" and found["models"] == clean["models"]


@pytest.mark.parametrize("as_text", [False, True])
def test_every_option_that_names_a_column_takes_a_path(cli, as_text):
    rows = [
        {
            "x": {"a": a, "more": [b, c]},
            "meta": {"site": site, "who": at // 3, "notes": [{"Kind": label}]},
        }
        for at, (a, b, c, site, label) in enumerate(samples.table().values)
    ]
    data = "rows.csv" if as_text else "rows.jsonl"
    table = pd.DataFrame(rows)
    samples.write(table, data) if as_text else table.to_json(data, orient="records", lines=True)
    inputs = ["x.a", "x.more.0", "x.more.-1"]
    named = {
        "label_column": "meta.notes.0.kind",
        "split_by": "meta.who",
        "coverage_by": "meta.site",
    }

    report = uqtool.fit_head(data=data, input_column=inputs, **named, **QUICK)
    cli("predict", "--data", data, "--keep-column", "meta.who", "--out", "p.csv")

    fitted = report["models"]["fitted"]
    assert fitted["accuracy"]["value"] > 0.7 and set(fitted["group"]) == {"north", "south"}
    assert pd.read_csv("p.csv")["meta.who"].tolist() == [at // 3 for at in range(300)]
    assert (
        "'meta.notes.0.Kind'"
        in cli("evaluate", "--data", data, "--label-column", "x.y", code=2).err
    )


def joined(separator):
    rows = samples.label_sets()
    rows = rows[rows.labels.map(len) > 0]
    return rows.assign(labels=rows.labels.map(separator.join))


@pytest.mark.parametrize("separator", ["#", "/", " + ", ", "])
def test_a_separator_never_ends_up_in_a_labels_name(separator):
    rows = joined(separator)
    rows.iloc[0, -1] = "ant|cat"

    assert labels_of(None, rows, task="multi-label") == ["ant", "bee", "cat"]
    if separator in ("#", ", "):
        with pytest.raises(uqtool.InputError, match="--task multi-label"):
            labels_of(None, rows)


def test_a_later_file_is_parted_into_the_fits_labels_and_no_further():
    rows = joined(",").replace({"labels": {"ant": "science fiction", "bee": "C#"}}, regex=True)
    assert labels_of(None, rows, task="multi-label") == ["C#", "cat", "science fiction"]
    new = samples.label_sets(3, 1).assign(labels=["science fiction", "cat", "C#;cat"])

    found = uqtool.evaluate(data=new)["models"]

    assert found == uqtool.evaluate(data=new.assign(labels=new.labels.str.split(";")))["models"]


def test_objects_of_choices_among_names_are_several_labels():
    rows = joined("|")
    rows["labels"] = [json.dumps({"choices": x.split("|")}) if "|" in x else x for x in rows.labels]

    with pytest.raises(uqtool.InputError, match=r"choices.*--task multi-label"):
        labels_of(None, rows)
    assert labels_of(None, rows, task="multi-label") == ["ant", "bee", "cat"]


def test_lists_of_marks_keep_their_form_and_every_place():
    rows = samples.label_sets()
    rows["labels"] = [[int(x in row) for x in ("ant", "none", "bee", "cat")] for row in rows.labels]
    rows.at[5, "labels"] = []

    assert labels_of(None, rows) == ["0", "1", "2", "3"]
    with pytest.raises(uqtool.InputError, match=r"3 marks.*each of 4 labels"):
        uqtool.evaluate(data=samples.label_sets(9, 1).assign(labels=[[0, 0, 1]] * 9))


@pytest.mark.parametrize("gap", ["NA", "?", " n/a", "NULL"])
def test_a_word_for_missing_among_numbers_is_an_empty_cell(gap):
    rows = samples.table().assign(a=lambda rows: rows.a.mask(rows.index % 7 == 0))
    rows.to_csv("words.csv", index=False, na_rep=gap)

    found, clean = (uqtool.fit_head(data=x, overwrite=True, **QUICK) for x in ("words.csv", rows))

    assert found["models"] == clean["models"]
    samples.write(rows.assign(label=[0, 1, gap] * 100), "labels.csv")
    with pytest.raises(uqtool.InputError, match="line 4: 'label' is empty, NA"):
        uqtool.fit_head(data="labels.csv", out="other")


def test_a_new_gap_is_predicted_flagged_and_reported_as_drift(cli, fitted):
    rows = samples.table(500, seed=1).drop(columns="label")
    one, many = (rows.assign(b=rows.b.mask(rows.index < count)) for count in (1, 135))
    gate = ("evaluate", fitted("table"), "--require", "drift<=0.15", "--data")

    found = uqtool.load(fitted("table")).predict(many)[:135]

    assert found.is_ood.all() and (found.prediction == samples.table(135).label).mean() > 0.6
    assert (
        "Warning: one.csv: 'b' is missing in 1 rows"
        in cli(*gate, samples.write(one, "one.csv")).err
    )
    assert "most first: b" in cli(*gate, samples.write(many, "many.csv"), code=3).out


def test_a_rare_label_that_is_no_class_counts_as_an_error(fitted):
    rows = samples.table(200, seed=1)
    right = uqtool.load(fitted("table")).predict(rows).prediction == rows.label

    report = uqtool.evaluate(
        fitted("table"), rows.assign(label=rows.label.mask(rows.index < 6, "doe"))
    )

    figures = report["models"]["fitted"]
    assert report["unknown_labels"] == 6 and figures["accuracy"]["value"] == right[6:].sum() / 200
    assert figures["coverage"]["value"] <= 0.97 and "6 rows have none" in str(report["verdict"])
    with pytest.raises(uqtool.InputError, match="no class 'doe'"):
        uqtool.evaluate(fitted("table"), rows.replace({"label": {"ant": "doe"}}))


def test_a_name_that_two_classes_have_is_ambiguous():
    def classes(*cells):
        labels = Labels.read(Reader().open({"label": cells}).scored_table(), "label", {})
        return labels.indices(["crane", "cat", "crane (2)"], {"0": 0, "2": 2}).tolist()

    assert classes("0", "2", "crane (0)", "crane (2)") == [0, 2, 0, 2]
    with pytest.raises(uqtool.InputError, match="row 2: the model has two classes called 'crane'"):
        classes("cat", "crane")


def test_ids_are_not_a_models_classes_if_it_gets_them_by_chance(given):
    rows = samples.texts(300).assign(label=np.random.default_rng(0).integers(3, size=300))

    with pytest.raises(UndecidedError, match="chance") as stop:
        uqtool.fit_head(given.bert, rows)

    assert ("--no-own-head",) in stop.value.choices
    assert labels_of(given.bert, rows, label_map=["0=DOG", "1=BARN", "2=CAT"]) == [
        "DOG",
        "BARN",
        "CAT",
    ]


def test_minus_one_beside_ids_is_asked_about(cli):
    rows = samples.table().assign(label=[0, 1, 2, 0, 1, 2, 0, 1, 2, -1] * 30)

    error = cli(
        "fit-head", "--data", samples.write(rows, "a.csv"), "--hidden=none", "--overwrite", code=2
    ).err

    found = []
    for line in (each for each in error.splitlines() if " uqtool " in each):
        cli(*shlex.split(line, comments=True)[1:])
        found.append(uqtool.load().labels)
    assert found == [["0", "1", "2"], ["0", "1", "2", "other"]]


@pytest.mark.parametrize("name", ["rownames", "...1", "obs", "X"])
@pytest.mark.parametrize("rows", [samples.table(), samples.numbers()], ids=["classes", "numbers"])
def test_a_column_that_counts_the_rows_is_no_feature_unless_it_is_a_period(rows, name):
    rows = rows.assign(**{name: range(1, len(rows) + 1), "week": range(len(rows))})

    report = uqtool.fit_head(None, samples.write(rows, "a.csv"), time_column="none", **QUICK)

    assert {name, "week"} & {*report["run"]["inputs"]["columns"]} == {"week"}


def test_prodigys_yes_or_no_of_one_label_is_the_label(given):
    answers = np.where(TEXTS.label == TEXTS.label[0], "accept", "reject")
    rows = TEXTS[["text"]].assign(label="DOCS", answer=answers, _view_id=["choice", None] * 30)
    rows.to_json("a.jsonl", orient="records", lines=True)

    assert labels_of(given.encoder, "a.jsonl") == ["accept", "reject"]
    assert uqtool.load()._manifest.data.grouping.split_by == []
    rows.loc[4, "answer"] = "ignore"
    with pytest.raises(uqtool.InputError, match=r"line 6.*ignore"):
        labels_of(given.encoder, samples.write(rows, "b.csv"))


def test_a_log_of_several_models_is_not_pooled_unasked(cli):
    chances = np.random.default_rng(0).random(200)
    truth = (np.random.default_rng(1).random(200) < chances).astype(int)
    logs = [{"model": "old", "p": 1 - chances}, {"model": "new", "p": chances}]
    rows = pd.concat(pd.DataFrame({"id": range(200), "label": truth, **each}) for each in logs)
    command = ("evaluate", "--data", samples.write(rows, "a.csv"), "--probability-column", "p")

    error = cli(*command, code=2).err
    groups = cli(*command, "--group-column", "model", "--json").json["models"]["fitted"]["group"]

    assert "--group-column model" in error
    assert groups["new"]["accuracy"]["value"] == ((chances > 0.5) == truth).mean()
    assert "--probability-column" in cli(*command[:3], code=2).err


def test_every_empty_target_is_named_at_once():
    rows = samples.numbers()
    rows.loc[[3, 50, 90], "target"] = None

    with pytest.raises(uqtool.InputError, match=r"(?s)3 rows.*line 5:.*line 52:.*line 92:"):
        uqtool.fit_head(None, samples.write(rows, "a.csv"), folds=2, **QUICK)


@pytest.mark.parametrize(
    ("joint", "names"), [("_", ["ant", "bee", "cat"]), ("|", ["ant", "ant_bee", "bee"])]
)
def test_underscores_part_labels_only_if_nothing_else_does(joint, names):
    rows = samples.label_sets().loc[lambda x: x.labels.str.len() > 0]
    renamed = dict(zip(["ant", "bee", "cat"], names, strict=True))
    rows["labels"] = [joint.join(map(renamed.get, each)) for each in rows.labels]

    assert labels_of(None, samples.write(rows, "a.csv"), task="multi-label") == names


def test_shares_of_votes_are_refused_as_that():
    rows = samples.table().assign(x=[0, 1, 0.25] * 100, y=[1, 0] * 150)

    with pytest.raises(uqtool.InputError, match=r"line \d+: 'x' holds shares.*Round"):
        labels_of(None, samples.write(rows, "a.csv"), task="multi-label", label_column=["x", "y"])


def test_true_and_false_may_later_be_written_as_numbers():
    rows = samples.numbers()
    rows["is_new"] = np.where(np.arange(len(rows)) % 3 == 0, "True", "False")
    rows.iloc[:, -2] += 5 * (rows.is_new == "True")
    uqtool.fit_head(None, samples.write(rows, "a.csv"), **QUICK)
    later = rows.assign(is_new=(rows.is_new == "True").astype(int))

    clean, as_numbers = (uqtool.load().predict(each) for each in (rows, later))

    pd.testing.assert_frame_equal(clean, as_numbers)


@pytest.mark.parametrize(
    ("words", "later", "is_same"),
    [
        (["male", "female", "NA"], None, True),  # written by R, and read by pandas
        (["yes", "no", None], "NA", True),
        (["male", "female", "?"], "null", True),
        (["EU", "ASIA", "NA"], None, False),
        (["male", None, "NA"], None, False),
    ],
)
def test_a_missing_category_is_the_same_in_any_spelling_unless_it_may_be_a_word(
    words, later, is_same
):
    rows = samples.table().assign(kind=np.repeat(np.array(words, dtype=object), 100))
    uqtool.fit_head(data=samples.write(rows, "rows.csv"), **QUICK)

    first, second = (uqtool.load().predict(rows[:1].assign(kind=x)) for x in (words[2], later))

    assert (first.confidence[0] == second.confidence[0]) == is_same
