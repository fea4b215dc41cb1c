import shlex

import numpy as np
import pytest

from tests.data.reading import columns, csv, refused
from uqtool.data.labels import Labels, cell_text, classes_in, parse_label_map
from uqtool.data.matching import choose_classes, refuse_if_permuted
from uqtool.data.schema import TargetSchema
from uqtool.errors import InputError

NLI = ["entailment", "neutral", "contradiction"]
MODEL = ["CONTRADICTION", "NEUTRAL", "ENTAILMENT"]
NAMELESS = ["LABEL_0", "LABEL_1", "LABEL_2"]


def labels(cells, declared=None, label_map=()):
    rows = columns(label=cells, class_names=declared and {"label": declared})
    return Labels.read(rows, "label", parse_label_map(label_map))


def matched(given, own, synonyms=()):
    classes = choose_classes([given], own, synonyms)
    return given.indices(classes.names, classes.aliases).tolist(), classes.are_the_models


@pytest.mark.parametrize("given", [lambda: labels(NLI), lambda: labels([0, 1, 2], NLI)])
def test_classes_match_the_model_by_name_not_position(given, said):
    assert matched(given(), MODEL) == ([2, 1, 0], True)
    assert "entailment → ENTAILMENT" in said.notes[0]


def test_a_class_matches_any_of_its_synonyms():
    own = ["tench, Tinca tinca", "goldfish"]
    assert matched(labels(["n02", "Tinca_tinca"]), own, [["n01"], ["n02"]]) == ([1, 0], True)


@pytest.mark.parametrize(
    ("own", "cells"),
    [(NAMELESS, ["a", "b", "c"]), (NAMELESS, ["0", "1", "2"]), (MODEL, ["0", "1", "2"])],
)
def test_another_order_is_refused_with_a_mapping_that_repairs_it(own, cells, said):
    given = labels(cells * 50)
    predicted = np.array([1, 2, 0] * 50)
    classes = choose_classes([given], own)
    indices = given.indices(classes.names, classes.aliases)
    assert indices.tolist() == [0, 1, 2] * 50

    with pytest.raises(InputError) as refusal:
        refuse_if_permuted(predicted, indices, classes.names, own, given.complete())

    advice = shlex.split(str(refusal.value).splitlines()[1])[1::2]
    assert matched(labels(cells * 50, label_map=advice), own) == (predicted.tolist(), True)


def test_a_merely_weak_model_is_not_called_permuted(said):
    truth, predicted = np.random.default_rng(0).integers(3, size=(2, 60))
    assert refuse_if_permuted(predicted, truth, NAMELESS, NAMELESS) is None
    always_wrong = np.ones(600, int), (np.arange(600) < 30) * 2
    assert refuse_if_permuted(*always_wrong, NAMELESS, NAMELESS) is None


def test_numbers_sort_as_numbers():
    assert classes_in([labels(["10", "2", "1.0", "1", "-3"])]) == ["-3", "1", "2", "10"]


@pytest.mark.parametrize("cell", [1, 1.0, " 1 ", "1.0", "1,0", "1.000000", f"{1:.18e}"])
def test_spellings_of_class_one(cell):
    assert cell_text(cell) == "1"


def test_ids_that_start_at_one_are_named(said):
    assert matched(labels([1, 2, 3]), MODEL) == ([0, 1, 2], False)
    assert "id 3 is outside the model's range, 0 to 2" in said.warnings[0]


def test_ids_are_not_mixed_up_with_classes_named_by_numbers(said):
    assert matched(labels([0, 1, 2]), ["1", "2", "3"]) == ([0, 1, 2], False)
    assert "--label-map" in said.warnings[0]
    assert choose_classes([labels([0, 1, 2], ["1", "2", "3"])], None).aliases == {}


def test_an_absent_class_shifts_no_index():
    assert matched(labels(["entailment", "contradiction"]), MODEL) == ([2, 0], True)
    assert matched(labels([2, 0]), NAMELESS) == ([2, 0], True)


def test_a_later_file_may_give_the_ids_of_named_classes():
    classes = choose_classes([labels([0, 1, 2], NLI)], MODEL)
    assert labels(["0", "2"]).indices(classes.names, classes.aliases).tolist() == [2, 0]


@pytest.mark.parametrize(
    ("cell", "message"),
    [("meh", "line 3: the model has no class 'meh'.*--label-map meh="), ("", "line 3: .*empty")],
)
def test_an_unknown_or_missing_label_is_named_by_line(cell, message):
    rows = csv(f"text,label\na,pos\nb,{cell}\n")
    with refused(message):
        TargetSchema(columns=["label"]).read_classes(rows, ["label"], ["neg", "pos"], {})


@pytest.mark.parametrize("declared", [None, ["neg", "pos"]])
def test_a_split_of_minus_ones_is_unlabelled(declared):
    with refused("is unlabelled"):
        labels([-1, -1], declared).indices(["neg", "pos"], {})


def test_minus_one_is_never_the_last_class():
    with refused("row 2: 'label' is empty, NA or -1"):
        labels([0, -1], NLI).indices(NLI, {})


def test_minus_one_is_a_class_of_its_own_where_no_names_are_declared(said):
    assert classes_in([labels([1, -1])]) == ["-1", "1"]
    assert said.warnings == []
    with refused("1 rows have the label -1"):
        classes_in([labels([0, 1, 2, -1])])


def test_an_id_without_a_declared_name_is_named():
    with refused("row 2: 'label' is 7.*0 to 2"):
        labels([0, 7], NLI)


def test_classes_keep_their_names_when_one_is_set_aside():
    given = labels([0, 2], ["alarm", "oos", "weather"])
    assert classes_in([given]) == given.complete() == ["alarm", "weather"]


def test_spellings_of_a_label_are_joined_with_a_warning(said):
    assert classes_in([labels(["New York", "New York", "new_york", "A", "A-"])]) == [
        "A",
        "A-",
        "New York",
    ]
    assert "'New York' = 'new_york'" in said.warnings[0]


@pytest.mark.parametrize(
    ("cells", "declared", "entries", "expected"),
    [
        (["Pos", "neg"], None, ["pos = GOOD"], ["GOOD", "neg"]),
        ([0.0, 1.0], None, ["0=1", "1.0=0"], ["1", "0"]),
        (["a", "A"], None, ["a=small"], ["small", "A"]),
        ([0, 1], ["neg", "pos"], ["0=BAD", "pos=GOOD"], ["BAD", "GOOD"]),
        (["<=50K", ">50K."], None, ["<=50K=low", ">50K=high"], ["low", "high"]),
        (["low", "high"], None, ["low=<=50K", "high=>50K"], ["<=50K", ">50K"]),
    ],
)
def test_label_maps(cells, declared, entries, expected):
    assert labels(cells, declared, entries).values == expected


@pytest.mark.parametrize("entries", [["pos"], ["=x"], ["pos="], ["a=x", "a=y"]])
def test_a_bad_label_map_is_refused(entries):
    with refused("--label-map"):
        parse_label_map(entries)


def test_several_labels_a_row_are_refused():
    with refused("several values a row"):
        labels([None, [0, 1]])
