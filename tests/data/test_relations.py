import numpy as np
import pytest

from tests.data.reading import columns, refused
from uqtool.data.relations import (
    Grouping,
    named_grouping,
    named_groups,
    time_columns,
    with_guessed_groups,
)
from uqtool.data.sources import Reader
from uqtool.data.splits import divide
from uqtool.options.parse import parse_options

PAIRS = np.arange(40) // 2


def guessed(**cells):
    rows = columns(label=np.arange(40) % 20, **cells)
    return with_guessed_groups(Grouping(), rows, ["label"], "label").split_by


@pytest.mark.parametrize("name", ["patient_id", "PatientID", "Customer No", "subject", "user_uuid"])
def test_an_identifier_that_recurs_is_used_with_a_note(said, name):
    assert guessed(**{name: PAIRS}) == [name]
    assert name in said.notes[-1] and "--split-by" in said.notes[-1]


@pytest.mark.parametrize(
    "cells",
    [{"id": np.arange(40)}, {"age": PAIRS}, {"paid": PAIRS}, {"class_id": np.arange(40) % 20}],
    ids=lambda cells: next(iter(cells)),
)
def test_other_columns_are_not_used(said, cells):
    assert guessed(**cells) == [] and not said.notes


def test_an_identifier_with_too_few_values_leaves_the_split_undecided():
    grouping = with_guessed_groups(Grouping(), columns(store_id=PAIRS // 5), [], None)
    assert grouping.split_by == [] and "only 4 groups" in grouping.undecided


def test_three_named_groups_need_folds_as_one_test_group_shows_no_spread():
    def divided(groups, folds=None):
        source = Reader().open({"site": np.arange(24) % groups})
        options, grouping = parse_options("fit-head", {"data": "x"}), Grouping(split_by=["site"])
        return divide(source, None, options, [], lambda x: [0] * len(x), grouping, folds=folds)

    assert len(divided(4).test[0].column("site").unique()) == 2
    assert len(divided(3, folds=3).fitting[0]) == 24
    with refused("leaves 3 groups.*Pass --folds 3"):
        divided(3)


def test_cells_match_however_they_are_typed_and_empty_ones_match_nothing():
    parts = [columns(who=["007", "Ann", None]), columns(WHO=["7.0", " ann ", None])]

    assert named_groups(parts, ["who"]).tolist() == [0, 1, 2, 0, 1, 3]


def test_rows_that_share_either_of_two_columns_are_one_group():
    rows = columns(patient=[1, 1, 2, 3], scanner=[3, 4, 4, 1])

    assert named_groups([rows], ["patient", "scanner"]).tolist() == [0, 0, 0, 1]


def test_none_turns_guesses_off_unless_a_column_has_that_name():
    assert not named_grouping(columns(a=[1]), ["None"], None).finds_copies
    assert named_grouping(columns(none=[1]), ["none"], None).split_by == ["none"]
    with refused("--split-by"):
        named_grouping(columns(a=[1]), ["b"], None)


@pytest.mark.parametrize(
    ("name", "cells", "prompts"),
    [
        ("seen", ["1 May 2024", "3 May 2024", "2 May 2024"], True),
        ("createdAt", [1.7e9, 1.5e9, 1.6e9], True),
        ("week", [1, 2, 3], True),
        ("time", [12.5, 3.0, 8.1], False),
        ("date_of_birth", ["1980-01-01", "1971-01-01", "1990-01-01"], False),
        ("exported", ["2024-01-01"] * 3, False),
    ],
)
def test_a_column_that_dates_the_rows_is_found(name, cells, prompts):
    assert time_columns(columns(**{name: cells}), []) == [name] * prompts
