"""A large file is read in bulk only where that gives what reading cell by cell does."""

import numpy as np
import pytest

from uqtool.data.readers import delimited
from uqtool.errors import InputError

ROWS = [f"{at % 7}.5,{'abc'[at % 3]},{at % 5}" for at in range(400)]


def outcome(path):
    try:
        table = delimited.read_delimited(path, None)
    except InputError as error:
        return str(error)
    return table.arrow.to_pydict(), table.lines.tolist(), table.record_numbers().tolist()


@pytest.mark.parametrize(
    ("line", "is_plain"),
    [
        ("1.5,a,3", True),
        (" 1.5,  a b ,", True),
        ('1.5,"a, ""b"" ",\t', True),
        ('1.5," a",NA', True),
        ('1.5,"",3\r', True),
        ("1.5,é\u2028,3", True),
        ('1.5, "a",3', False),
        ('1.5,"a"b,3', False),
        ('1.5,"a\nb",3', False),
        ('1.5,5" nail,3', False),
        ("1.5,a,3\r1.5,a,3", False),
        ("", False),
        (", ,", False),
        ("1.5,a", False),
        ("1.5,a,3,", False),
        ("X,Kind,Count", False),
        ("1.5,\0,3", False),
        ("1.5,\udcff,3", False),
    ],
)
@pytest.mark.parametrize("place", [300, 400])
def test_any_odd_line_gives_the_same_table_or_the_same_error(
    tmp_path, monkeypatch, line, is_plain, place
):
    path, used = tmp_path / "rows.csv", []
    lines = ["\ufeffx,kind,count", *ROWS[:place], line, *ROWS[place:]]
    path.write_bytes("\n".join([*lines, ""]).encode(errors="surrogateescape"))
    expected = outcome(path)
    monkeypatch.setattr(delimited, "SAMPLE_CHARACTERS", 2000)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 500)
    read_bulk = delimited.read_bulk
    monkeypatch.setattr(
        delimited, "read_bulk", lambda *a, **k: used.append(read_bulk(*a, **k)) or used[-1]
    )

    assert outcome(path) == expected
    assert any(used) == is_plain


def test_a_last_row_of_sums_is_still_named(tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(1, 9, (600, 2))
    np.savetxt(
        path := tmp_path / "rows.csv", [*values, values.sum(axis=0)], "%d", ",", header="a,b"
    )
    monkeypatch.setattr(delimited, "SAMPLE_CHARACTERS", 1000)

    assert "looks like a sum" in outcome(path)
