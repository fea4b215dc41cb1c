import numpy as np
import pytest

from tests.data.reading import columns, csv, numbers, refused, table
from uqtool.data.guessing import guess_input_columns
from uqtool.data.schema import InputSchema, read_targets


def schema_of(fitting):
    schema = InputSchema.describe("table", fitting.columns, [fitting])
    return InputSchema.model_validate_json(schema.model_dump_json())


def test_categories_are_one_hot_whatever_their_spelling():
    features, _ = numbers(csv("town,x,y\n" + "Bern,1,.5\n bern ,2,.5\nNA,3,.5\nNA,4,.5\n" * 3))
    assert features == [[1, 0, 1], [1, 0, 2], [0, 1, 3], [0, 1, 4]] * 3


def test_typed_and_written_categories_agree():
    fitting = columns(member=[True, False] * 5, kind=[1, 0] * 5, class_names={"kind": ["a", "b"]})
    schema = schema_of(fitting)
    later = csv("member,kind\nTRUE,b\nfalse,A\n")
    np.testing.assert_equal(schema.read(later).matrix, schema.read(fitting).matrix[:2])


def test_a_new_category_belongs_to_none(said):
    schema = schema_of(columns(town=["Bern", "Basel"] * 5))
    assert schema.read(columns(town=["Genf"])).matrix.tolist() == [[0, 0]]
    assert "'town'" in said.notes[0] and "genf" not in said.notes[0]


def test_rare_and_new_categories_share_one_feature_and_are_not_stored():
    schema = schema_of(columns(town=["Bern"] * 5 + ["Zug"] * 4 + ["Chur"]))

    assert schema.encoding[0].categories == ["bern"] and "zug" not in str(schema).lower()
    found = schema.read(columns(town=["Bern", "Zug", "Genf"])).matrix
    assert found.tolist() == [[1, 0], [0, 1], [0, 1]]


def test_a_later_file_may_reorder_and_add_columns():
    schema = schema_of(columns(a=[1], floor_area=[2]))
    assert schema.read(csv("Floor Area,extra,A\n20,x,10\n")).matrix.tolist() == [[10, 20]]
    with refused("no column 'floor_area'"):
        schema.read(columns(a=[1]))


def test_a_bare_matrix_takes_the_columns_in_order():
    schema = schema_of(columns(a=[1], b=[2]))
    assert schema.read(table(np.array([[0.1, 0.2]]))).matrix.tolist() == [[0.1, 0.2]]
    with refused("3 numbers, where 2"):
        schema.read(table(np.ones((1, 3))))


def test_a_missing_number_takes_the_middle_of_the_fitting_rows_and_is_marked():
    scored = columns(x=[None, 100.0])
    schema = schema_of(columns(x=[-90.0, 1, 2, 3, 5, 9, 700, None]))
    assert schema.read(scored).matrix.tolist() == [[4, 1], [100, 0]]


def test_a_missing_number_that_the_fit_never_met_is_named(said):
    found = schema_of(columns(a=[1], b=[2])).read(csv("a,b\n1,2\n,2\n"))

    assert np.isnan(found.matrix).tolist() == [[False, False], [True, False]]
    assert "'a' is missing in 1 rows, and never was" in said.warnings[0]


def test_a_missing_target_is_named():
    with refused("line 3: the target 'y' is empty"):
        read_targets(csv("x,y\n1,2\n2,\n"), ["y"])


def test_identifiers_and_free_text_are_left_out_aloud(said):
    rows = columns(
        PassengerId=[1, 2, 3],
        name=["a", "b", "c"],
        blank=[None] * 3,
        mass=["1 kg", "2.5 kg", "3 kg"],
        paid=[5, 6, 7],
    )
    assert guess_input_columns(rows, "table", []) == ["paid"]
    assert "PassengerId, name, blank, mass" in said.notes[0]
    assert "unit: mass" in said.warnings[0]


@pytest.mark.parametrize(
    ("cells", "message"),
    [([f"town {n}" for n in range(201)], "none is in 5 rows"), ([[1]], "several values")],
)
def test_a_column_that_is_no_category_is_refused(cells, message):
    with refused(message):
        schema_of(columns(x=cells))
