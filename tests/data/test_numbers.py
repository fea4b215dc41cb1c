import numpy as np
import pytest

from tests.data.reading import columns, csv, numbers, refused, write
from uqtool.data.numbers import read_numbers
from uqtool.data.splits import open_labelled
from uqtool.options.parse import parse_options


def read(*cells, decimal=None):
    text = "x\tother\n" + "".join(f"{cell}\tword\n" for cell in cells)
    return read_numbers(csv(text, decimal=decimal), "x").tolist()


@pytest.mark.parametrize(
    "cell",
    [
        "1234.5",
        "1234,5",
        "1,234.5",
        "1.234,5",
        "1 234,5",
        "1\u00a0234,5",
        "1'234.5",
        "$1,234.50",
        " +1234.5 ",
        "1.2345e3",
        "1,2345E+03",
        "1.234,50 €",
        "'1234.5",
        "123450%",
        "１２３４．５",
    ],
)
def test_spellings_of_one_number(cell):
    assert read(cell) == pytest.approx([1234.5])


@pytest.mark.parametrize("cell", ["-2.5", "−2.5", "(2.5)", "2.5-", "-$2.50"])
def test_spellings_of_a_negative_number(cell):
    assert read(cell) == [-2.5]


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        (["1,234", "0,5"], 1.234),
        (["1,234", "0.5"], 1234),
        (["1.234", "0,5"], 1234),
        (["1.234", "0.5"], 1.234),
        (["1.234 €", "12,50 €"], 1234),
        (["1.234", "1.234.567"], 1234),
        (["1,234", "1,234,567"], 1234),
        (["1.234", "1 234,5"], 1234),
    ],
)
def test_the_rest_of_the_column_settles_the_decimal_mark(cells, first):
    assert read(*cells)[0] == first


def test_other_columns_settle_the_decimal_mark():
    assert numbers(csv("a;b\n1.234;0,5\n2.000;1,5\n")) == ([[1234], [2000]], [[0.5], [1.5]])


def test_an_address_in_another_column_settles_nothing(said):
    assert read_numbers(csv("x,host\n1.234,192.168.100.200\n"), "x").tolist() == [1.234]
    assert "--decimal" in said.notes[0]


@pytest.mark.parametrize("text", ['x,y\n"1,234",1\n', "x;y\n1.234;1\n", "x|y\n1.234|0,5\n2|0.5\n"])
def test_a_doubtful_mark_is_refused(text):
    with refused("line 2: .*could be.*--decimal point or --decimal comma"):
        read_numbers(csv(text), "x")


def test_the_option_settles_the_decimal_mark():
    assert read("1,234", "1.234", decimal="comma") == [1.234, 1234]
    assert read("1,234", "1.234", decimal="point") == [1234, 1.234]
    assert read("1.234", decimal="comma") == [1234]


def test_the_option_settles_the_labels_of_an_array_too():
    np.save("x.npy", np.eye(2))
    write("y.tsv", "target\tid\n1,234\ta\n2,345\tb\n")
    options = parse_options("fit-head", {"data": "x.npy", "labels": "y.tsv", "decimal": "comma"})

    rows = open_labelled(options.data, options).scored_table()

    assert read_numbers(rows, "target").tolist() == [1.234, 2.345]


@pytest.mark.parametrize("cell", ["inf", "#DIV/0!", "about 3", "10²", "1,2,3"])
def test_a_word_among_numbers_is_named(cell):
    with refused("line 3: 'x' is .*not a number.*leave the cell empty"):
        read("1", cell)


@pytest.mark.parametrize("cell", ["n/a", "NaN", "NA", " ?", "#N/A", "-", "."])
def test_a_word_for_missing_is_a_gap(cell):
    assert np.isnan(read("1", cell, "2.5")).tolist() == [False, True, False]


def test_an_overflow_is_named():
    with refused("line 2: 'x' is infinite"):
        read("1e999")


def test_blank_text_in_a_typed_file_is_missing():
    np.testing.assert_equal(read_numbers(columns(x=["1", " ", None]), "x"), [1, np.nan, np.nan])
