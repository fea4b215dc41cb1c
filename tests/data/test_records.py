import json

import pytest

from tests.data.reading import examples, numbers, refused, table, write

FIRST, SECOND = '{"text": "good", "label": 1}', '{"text": "dull", "label": 0}'


def records(text):
    return table(write("data.jsonl", text))


@pytest.mark.parametrize(
    "text",
    [
        f"{FIRST}\n{SECOND}\n",
        f"\ufeff{FIRST}\r\n\r\n\ufeff{SECOND}",
        f"[\n  {FIRST},\n  {SECOND}\n]",
        FIRST + '\n{"Label ": 0, "TEXT": "dull"}',
        FIRST + '\n{"text": "dull", "label": "0"}',
        FIRST + '\n{"text": "dull", "label": 0.0, "extra": {"a": [1]}}',
    ],
)
def test_records_as_people_write_them(text):
    assert examples(records(text)) == [("good", "1"), ("dull", "0")]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"text": "dull", "label": 0,}', "line 3: this is not JSON near"),
        ('{"text": "du', "line 3: this is not JSON"),
        ("// a comment", "line 3: this is not JSON near '// a comment'"),
        ("7", "line 3: expected an object"),
        ('{"text": "dull"}', "line 3: 'label' is empty"),
        ('{"text": NaN, "label": 0}', "line 3: 'text' holds no text"),
        ('{"text": " ", "label": 0}', "line 3: 'text' holds no text"),
        ('{"text": "dull", "label": 0, "label": 1}', "line 3: .*'label' twice"),
        pytest.param("[" * 100_000, "line 3: the JSON nests too deeply", id="deep"),
        pytest.param('{"label": %s}' % ("9" * 5000), "line 3", id="long number"),
    ],
)
def test_a_bad_record_is_named_by_line(second, message):
    with refused(message):
        examples(records(f"{FIRST}\n\n{second}\n"))


@pytest.mark.parametrize("whole", [{"text": {"0": "a"}, "label": {"0": 1}}, {"text": ["a"]}])
def test_one_object_of_columns_is_not_one_row(whole):
    with refused("one object for each row"):
        records(json.dumps(whole))


@pytest.mark.parametrize("indent", [None, 1])
def test_one_list_of_records_inside_an_object_is_the_rows(indent):
    rows = records(
        json.dumps({"classes": ["a"], "data": [{"text": "b"}, {"text": "c"}]}, indent=indent)
    )

    assert rows.column("text").to_pylist() == ["b", "c"]


def test_only_a_line_feed_ends_a_record():
    assert records('{"text": "a\u2028b"}').column("text").to_pylist() == ["a\u2028b"]


def test_half_an_emoji_is_replaced():
    assert records('{"text": "cut \\ud83d"}').column("text").to_pylist() == ["cut ?"]
    assert records('{"cut \\ud83d": 1}').columns == ["cut ?"]


def test_numbers_may_be_quoted_in_some_records():
    rows = records('{"x": 1.5, "y": 0.5}\n{"x": "2,5", "y": 1}')
    assert numbers(rows) == ([[1.5], [2.5]], [[0.5], [1]])


def test_records_that_share_no_keys_are_refused_before_a_table_is_built():
    with refused("1000 different keys"):
        records("\n".join(f'{{"k{index}": 1}}' for index in range(1000)))
