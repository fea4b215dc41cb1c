import pytest

from tests.data.reading import columns, csv, examples, grey, inputs, refused
from uqtool.data.guessing import (
    guess_input_columns,
    guess_label_columns,
    guess_task,
    possible_references,
)
from uqtool.data.schema import InputSchema


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Label", "text", "source"], ["Label"]),
        (["price", "HouseId"], ["price"]),
        (["stars", "review"], ["stars"]),
        (["text", "label_1", "label_2", "label"], ["label"]),
        (["x", "label_0", "label_1"], ["label_0", "label_1"]),
        (["fine_label", "coarse_label"], ["fine_label"]),
    ],
)
def test_the_label_column_is_guessed_aloud(names, expected, said):
    assert guess_label_columns(columns(**{name: ["1"] for name in names}), []) == expected
    assert "--label-column" in (said.notes + said.warnings)[0]


@pytest.mark.parametrize(
    ("name", "cells", "task"),
    [
        ("y", ["pos", "neg"], "classification"),
        ("y", [True, False], "classification"),
        ("y", [0.0, 1.0] * 5, "classification"),
        ("y", ["0,5", "1"], "regression"),
        ("age", list(range(30)) * 2, "regression"),
        ("label", list(range(30)) * 2, "classification"),
    ],
)
def test_the_task_is_guessed(name, cells, task):
    assert guess_task(columns(**{name: cells}), [name]) == task


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*map(str, range(50)), "many"], "row 51: .*not a number"),
        ([f"{n}.5 kg" for n in range(50)], "Remove the unit"),
        ([[1], [2, 3]], "several labels a row"),
    ],
)
def test_spoilt_targets_do_not_become_classes(cells, message):
    with refused(message):
        guess_task(columns(y=cells), ["y"])


def test_premise_and_hypothesis_are_a_pair_in_that_order():
    rows = csv("Hypothesis,Premise,label\nIt is wet,It rains,yes\n")
    assert examples(rows) == [("It rains", "It is wet", "yes")]


def test_one_text_does_not_stand_in_for_a_pair():
    with refused("fitted on 2 input columns"):
        InputSchema(modality="text", columns=["premise", "hypothesis"]).read(columns(text=["a"]))


def test_the_one_column_of_texts_that_do_not_recur_is_the_text():
    rows = columns(user_id=[*"abcd"], author=["Ana Maria da Silva"] * 4, body=[*"wxyz"])
    assert guess_input_columns(rows, "text", []) == ["body"]


def test_one_sentence_that_ends_in_a_file_name_is_still_text():
    assert len(inputs(columns(body=["see cat.png", "fine", "dull"]), "text")) == 3


def test_a_later_file_may_name_its_input_differently():
    schema = InputSchema(modality="text", columns=["sentence"])
    assert schema.read(columns(label=["pos"], Tweet=["hi"]), labels=["label"])[0] == ("hi",)


def test_data_of_another_kind_is_refused():
    with refused("reads text inputs, but data has image inputs"):
        inputs(columns(image=[grey(0)]), "text")


def test_a_wrong_or_doubtful_name_lists_the_columns():
    rows = columns(Text=["a"], TEXT=["b"])
    with refused("no column 'body'.*'Text', 'TEXT'.*--input-column"):
        rows.require("body", "--input-column")
    with refused("could mean"):
        rows.find("text")


def test_the_reference_column_is_guessed():
    rows = columns(id=["a1"], topic=["x"], dialogue=["y"], summary=["z"])
    assert possible_references(rows, ["dialogue"]) == ["summary"]
    assert possible_references(columns(en=["a"], de=["b"]), ["en"]) == ["de"]
