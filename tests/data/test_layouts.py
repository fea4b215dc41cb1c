"""Labels, features and image sets as people publish them: read rightly, or refused by name."""

from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pandas as pd
import pytest

from tests.commands import samples
from tests.data.reading import grey, refused, shades, write
from uqtool.data.labels import Labels
from uqtool.data.schema import InputSchema
from uqtool.data.sources import Reader
from uqtool.data.splits import first_table
from uqtool.messages import recording
from uqtool.options.parse import parse_options
from uqtool.options.values import Problem
from uqtool.tasks.registry import find_roles


def laid_out(data, modality=None, **given):
    if isinstance(data, pd.DataFrame) and not isinstance(data.iloc[0, -1], list | dict):
        data = samples.write(data, "rows.csv")
    options, source = parse_options("fit-head", {"data": data, **given}), Reader().open(data)
    table, model = (
        first_table(source),
        modality and SimpleNamespace(modality=modality, json=lambda _: {}),
    )
    with recording(quiet=True) as said:
        return find_roles(table, model, options, lambda: None, get_args(Problem)), table, said


def images_and_labels(data, **given):
    layout, table, _ = laid_out(data, "image", **given)
    images = InputSchema.describe("image", layout.inputs, [table]).read(table)
    assert layout.task == "classification"
    return shades(images), Labels.of(table, layout.targets.columns, {}).values


EXPECTED = [10, 20, 30], ["cat", "dog", "cat"]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("metadata.csv", "file_name,label\n1.png,cat\n2.png,dog\n3.png,cat"),
        (
            "metadata.jsonl",
            "\n".join(
                f'{{"file_name": "{i}.png", "kind": "{c}"}}' for i, c in enumerate(EXPECTED[1], 1)
            ),
        ),
        ("_classes.csv", "filename, cat, dog\n1.png, 1, 0\n2.png, 0, 1\n3.png, 1, 0"),
        ("labels.csv", "id;label_cat;label_dog\n1;True;False\n2;False;True\n3;True;False"),
        ("val_annotations.txt", "1.png\tcat\t0\t9\n2.png\tdog\t0\t9\n3.png\tcat\t1\t8\n"),
    ],
)
@pytest.mark.parametrize("inner", ["", "images/"])
def test_a_table_in_the_folder_gives_its_labels(file, content, inner):
    for split, offset in (("train", 0), ("test", 5)):
        write(f"set/{split}/{file}", content)
        for number in (1, 2, 3):
            write(f"set/{split}/{inner}{number}.png", grey(10 * number + offset))

    assert images_and_labels("set") == EXPECTED
    assert images_and_labels("set:test")[0] == [15, 25, 35]


def test_a_folder_that_only_holds_the_images_is_no_class():
    for path in ("train/cat/images/1", "train/dog/images/2", "val/images/3"):
        write(f"set/{path}.png", grey(0))

    assert images_and_labels("set")[1] == ["cat", "dog"]
    assert Reader().open("set:val").scored_table().columns == ["path"]


@pytest.mark.parametrize("folder", ["train", "train_images", "images/train"])
@pytest.mark.parametrize(
    "ids", [("001", "002", "003"), ("1", "2", "3"), ("001.png", "002.png", "003.png")]
)
@pytest.mark.parametrize("data", ["set", "set/train.csv"])
def test_ids_need_no_folder_and_no_extension(folder, ids, data):
    write("set/train.csv", "code,breed\n" + "".join(map("{},{}\n".format, ids, EXPECTED[1])))
    for number in (1, 2, 3):
        write(f"set/{folder}/00{number}.png", grey(10 * number))
        write(f"set/test/00{number}.png", grey(0))

    assert images_and_labels(data) == EXPECTED


def test_an_id_is_never_taken_from_another_split_or_by_chance():
    write("set/train.csv", "id,label\n1,cat\n2,dog\n3,cat\n")
    for path in ("train/1", "train/2", "test/3"):
        write(f"set/{path}.png", grey(0))
    with refused("Cannot read set/3"):
        images_and_labels("set/train.csv")

    Path("set/train.csv").rename("set/labels.csv")
    write("set/test/1.png", grey(0))
    with refused("could mean"):
        images_and_labels("set/labels.csv")


def test_one_hot_classes_run_through_every_command(cli, given, no_page):
    rows = samples.texts()
    wide = samples.write(pd.get_dummies(rows, columns=["label"], dtype=int), "wide.csv")

    report = cli("fit-head", given.bert, "--data", wide, "--json").json

    plain = cli("fit-head", given.bert, "--data", given.texts, "--json", "--out", "plain").json
    assert report["models"] == plain["models"]
    assert cli("evaluate", "--data", given.texts, "--json").json["rows"] == 24
    assert (
        cli(
            "evaluate",
            "plain",
            "--data",
            wide,
            "--label-column=label_barn",
            "--label-column=label_cat",
            "--label-column=label_dog",
            "--json",
        ).json["rows"]
        == 24
    )


def texts(labels):
    return samples.texts(60).assign(label=(labels * 60)[:60])


@pytest.mark.parametrize(
    ("labels", "name"),
    [
        (["4,27", "4", "27", "3", "3,4", "27"], "several labels"),
        (["card;top", "card", "top", "fee"], "several labels"),
        (["card|top", "top|fee", "fee|card"], "several labels"),
        (["card, top", "card", "top"], "several labels"),
        (["0 5", "5 7", "0", "7", "0 7"], "several labels"),
        (["[0, 1]", "[1]", "[]"], "several labels"),
        (["['card', 'top']", "['fee']"], "several labels"),
        ([[0, 1], [1]], "several labels"),
        (["O B-PER I-PER", "O O", "B-LOC O"], "tags"),
        (["['O', 'B-PER']", "['O']"], "tags"),
    ],
)
def test_lists_of_labels_are_refused_by_name(labels, name):
    with refused(name):
        laid_out(texts(labels), "text")


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"], "classification"),
        (["very good", "good", "very bad", "bad"], "classification"),
        (["card|lost", "card|fee", "card", "loan|fee"], "classification"),
        (["red", "wine", "red wine"], "classification"),
        (["3,5", "4", "4,5", "5", "3"], "regression"),
        ([f"{each / 10:g}".replace(".", ",") for each in range(10, 70)], "regression"),
    ],
)
def test_single_labels_that_look_like_lists_are_read(labels, task):
    assert laid_out(texts(labels), "text")[0].task == task


def test_lists_that_the_user_calls_classes_are_read_so():
    said = laid_out(texts(["card;top", "card", "top"]), "text", task="classification")[2]

    assert any("Each counts as one class" in each for each in said.notes)


@pytest.mark.parametrize(
    ("columns", "name"),
    [
        (
            {"toxic": [1, 0, 1] * 20, "rude": [1, 0, 0] * 20, "threat": [0, 0, 1] * 20},
            "several labels",
        ),
        ({"tokens": [["a", "b"]] * 60, "ner_tags": [[0, 1]] * 60}, "tags"),
        ({"answer": ["A", "B"] * 30, "choices": [["x", "y"]] * 60}, "multiple-choice"),
        ({"option_a": "x", "option_b": "y", "answer": ["a", "b"] * 30}, "multiple-choice"),
    ],
)
def test_other_tasks_are_refused_by_name(columns, name):
    with refused(name):
        laid_out(samples.texts(60).drop(columns="label").assign(**columns), "text")


def logged(*names):
    shares = np.random.default_rng(0).dirichlet([1] * 3, 90).round(3)
    return pd.DataFrame(dict(zip(names, shares.T, strict=False))).assign(
        label=["ant", "bee", "cat"] * 30
    )


@pytest.mark.parametrize(
    "names",
    [
        ("p_0", "p_1", "p_2"),
        ("ant", "bee", "cat"),
        ("prob_a", "prob_b", "prob_c"),
        ("score",),
        ("logit_0", "logit_1"),
    ],
)
def test_logged_probabilities_are_refused_unless_named_as_features(names):
    with refused("logged probabilities"):
        laid_out(logged(*names))

    assert "no figure here" in laid_out(logged(*names), input_column=names)[2].warnings[0]


def test_shares_that_are_features_are_read():
    rows = logged("sand", "silt", "clay").assign(rain_probability=np.linspace(0, 1, 90))

    assert len(laid_out(rows)[0].inputs) == 4


@pytest.mark.parametrize(
    ("name", "values", "task"),
    [
        ("kind", np.arange(300) % 9, "classification"),
        ("target", np.arange(300) % 3, "classification"),
        ("price", np.arange(300) * 950, "regression"),
        ("n_claims", np.arange(300) % 60, "regression"),
        ("n_claims", np.arange(300) % 9, None),
        ("target", np.arange(300) % 60, None),
    ],
)
def test_whole_numbers_are_classes_or_amounts_by_evidence_and_else_asked_about(name, values, task):
    rows = samples.numbers()[["a", "b"]].assign(**{name: values})

    with nullcontext() if task else refused("--task classification.*\n.*--task regression"):
        assert laid_out(rows, label_column=name)[0].task == task


def encodings(rows, **given):
    layout, table, _ = laid_out(rows, **given)
    schema = InputSchema.describe("table", layout.inputs, [table], layout.categorical)
    return {column.name: column.categories for column in schema.encoding}


def test_a_column_can_be_categorical_or_left_out():
    rows = samples.table()[["a", "label"]].assign(
        children=["0", "1", "2", "3+"] * 75,
        ticket=[f"PC {i}" if i % 4 == 0 else str(17000 + i) for i in range(300)],
        zip=[90210, 10001] * 150,
    )

    assert encodings(rows) == {"a": None, "children": ["0", "1", "2", "3+"], "zip": None}
    assert encodings(rows, categorical_column="ZIP", ignore_column="children") == {
        "a": None,
        "zip": ["10001", "90210"],
    }
    with refused("--categorical-column or --ignore-column children"):
        encodings(rows.replace("3+", "many"))


def test_long_texts_are_not_taken_for_labels():
    with refused("has no labels"):
        laid_out(
            texts(["a long text " * 20, "and more " * 20]).rename(columns={"label": "x"}), "text"
        )


def test_a_stray_cell_among_one_hot_columns_is_named():
    rows = pd.get_dummies(samples.texts(), columns=["label"], prefix="is", dtype=int)
    rows = rows.astype(str).replace("1", "1.0E+00")
    rows.iloc[4, 1] = "n/a"
    layout, table, _ = laid_out(rows, "text")

    with refused("line 6: exactly one of is_barn"):
        Labels.of(table, layout.targets.columns, {})
