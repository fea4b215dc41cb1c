import openpyxl
import pytest

from tests.data.reading import examples, numbers, refused, table, workbook, write
from uqtool.data.readers import sheets
from uqtool.data.sources import Reader

ROWS = [["text", "label"], ["good", 1], ["dull", 0], ["007", 1.0]]
EXAMPLES = [("good", "1"), ("dull", "0"), ("007", "1")]


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        [["Film reviews"], [], *ROWS],
        [[], *([None, *row] for row in ROWS)],
        [[" Text", "LABEL "], ROWS[1], [], *ROWS[2:], [None, " "]],
    ],
)
def test_a_sheet_as_people_lay_it_out(rows):
    assert examples(table(workbook(Data=rows))) == EXAMPLES


@pytest.mark.parametrize("decimal", [None, "comma"])
def test_typed_numbers_ignore_the_decimal_mark(decimal):
    path = workbook(Data=[["x", "y"], [1.234, 1e-7], ["2,5", 0.125]])
    assert numbers(table(path, decimal=decimal)) == ([[1.234], [2.5]], [[1e-7], [0.125]])


def test_the_largest_sheet_is_read_unless_one_is_named(said):
    path = workbook(Notes=[["text"], ["read me"]], Data=ROWS)
    assert examples(table(path)) == EXAMPLES
    assert "largest sheet, Data" in said.notes[0]
    assert len(table(f"{path}:notes")) == 1


def test_sheets_may_be_splits():
    assert list(Reader().open(workbook(Train=ROWS, Test=ROWS[:2])).splits) == ["train", "test"]


def test_a_hidden_sheet_is_passed_over():
    book = openpyxl.load_workbook(path := workbook(Data=ROWS, Old=ROWS * 3))
    book["Old"].sheet_state = "hidden"
    book.save(path)
    assert examples(table(path)) == EXAMPLES


def test_a_footnote_is_named_by_its_row():
    with refused("sheet Data, line 6: 'label' is empty"):
        examples(table(workbook(Data=[*ROWS, [], ["Source: a survey"]])))


def test_a_damaged_workbook_is_named():
    whole = workbook(Data=ROWS).read_bytes()
    at = whole.index(b"xl/worksheets/sheet1.xml") + 30
    for content in (b"", b"text,label\n", whole[:900], whole[:at] + bytes(40) + whole[at + 40 :]):
        with refused("not a whole workbook"):
            table(write("bad.xlsx", content))


def test_a_workbook_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(sheets, "LARGEST_UNPACKED_BYTES", 100)
    with refused("unpacks to over"):
        table(workbook(Data=ROWS))
