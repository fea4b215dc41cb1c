"""Tags, sets of labels and questions as people save them, each read as the clean form is."""

import datasets
import numpy as np
import pandas as pd
import pytest

from uqtool.data.schema import TargetSchema
from uqtool.data.sources import Reader
from uqtool.errors import InputError
from uqtool.tasks.answers.rows import Prompting, read_keys, read_references
from uqtool.tasks.multi_label.label_sets import label_names, read_label_sets
from uqtool.tasks.tagging.rows import as_bio, read_sentences, read_tags
from uqtool.tasks.tagging.sentences import sentence_of

WORDS = [["Ann", "Lee", "saw", "New", "York", "City", "."], ["Hi", "Bo", ","]]
TAGS = [["B-PER", "I-PER", "O", "B-LOC", "I-LOC", "I-LOC", "O"], ["O", "B-PER", "O"]]
TEXTS = ["Ann Lee saw New York City.", "Hi Bo,"]


def table(rows):
    return Reader().open(rows).scored_table()


def tags_of(rows, tags="tags", words="tokens"):
    found = table(rows)
    assert [each.words for each in read_sentences(found, words)] == WORDS
    return list(map(as_bio, read_tags(found, tags, words, {})))


@pytest.mark.parametrize(
    "tags",
    [
        ["I-PER I-PER O I-LOC I-LOC I-LOC O", "O I-PER O"],
        ["B-PER E-PER O B-LOC I-LOC E-LOC O", "O S-PER O"],
        ["b_PER l_PER o b_LOC i_LOC l_LOC o", "o u_PER o"],
        ["PER PER O LOC LOC LOC O", "O PER O"],
    ],
)
def test_every_scheme_of_tags_means_the_same(tags):
    assert tags_of({"tokens": WORDS, "tags": [each.split() for each in tags]}) == TAGS


@pytest.mark.parametrize("spell", [str, " ".join, lambda x: str(np.array(x))])
def test_lists_in_a_csv_file(tmp_path, spell):
    rows = pd.DataFrame({"tokens": map(spell, WORDS), "tags": map(spell, TAGS)})
    rows.to_csv(tmp_path / "rows.csv", index=False)

    assert tags_of(tmp_path / "rows.csv") == TAGS


def test_named_ids_keep_their_names_when_files_are_joined(tmp_path):
    names = sorted({tag for row in TAGS for tag in row})
    for at, order in enumerate((names, names[::-1])):
        rows = datasets.Dataset.from_dict(
            {"tokens": [WORDS[at]], "tags": [[order.index(x) for x in TAGS[at]]]}
        )
        rows.cast_column("tags", datasets.Sequence(datasets.ClassLabel(names=order))).to_parquet(
            tmp_path / f"{at}.parquet"
        )

    assert tags_of([tmp_path / "0.parquet", tmp_path / "1.parquet"]) == TAGS


@pytest.mark.parametrize(
    "spell", [list, lambda x: dict(zip(("start", "end", "label"), x, strict=True))]
)
def test_character_spans(tmp_path, spell):
    spans = [[(0, 7, "PER"), (12, 25, "LOC")], [(3, 5, "PER")]]
    rows = pd.DataFrame({"text": TEXTS, "spans": [list(map(spell, each)) for each in spans]})
    rows.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)

    assert tags_of(tmp_path / "rows.jsonl", "spans", "text") == TAGS


@pytest.mark.parametrize(
    ("name", "start", "line"),
    [
        ("a.conll", "", "{word} {tag}"),
        ("a.txt", "-DOCSTART- -X- -X- O\n\n", "{word} NN B-NP {tag}"),
        ("a.tsv", "word\ttag\n", "{word}\t{tag}\r"),
        ("a.iob2", "\ufeff# sent_id = 1\n", "{at}\t{word}\t{tag}\t-\t-"),
    ],
)
def test_conll_files(tmp_path, name, start, line):
    sentences = [
        "\n".join(
            line.format(at=at, word=word, tag=tag)
            for at, (word, tag) in enumerate(zip(*pair, strict=True), 1)
        )
        for pair in zip(WORDS, TAGS, strict=True)
    ]
    (tmp_path / name).write_text(start + "\n \n\n".join(sentences))

    assert tags_of(tmp_path / name) == TAGS


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ([TAGS[0][2:], TAGS[1]], "row 1: 'tags' has 5 tags for 7 words"),
        ([[{"start": 0, "end": 99, "label": "A"}], []], "holds no word"),
        ([[{"start": 0, "end": 2, "label": "A"}], []], "inside a word"),
        (
            [[{"start": 0, "end": 7, "label": "A"}, {"start": 4, "end": 7, "label": "B"}], []],
            "overlap",
        ),
        ([TAGS[0], ["O", "report", "O"]], "row 2: 'tags' has 'report', with no B-"),
        ([TAGS[0], None], "row 2: 'tags' is missing"),
    ],
)
def test_tags_that_do_not_fit_their_words_are_named(tags, cause):
    with pytest.raises(InputError, match=cause):
        read_tags(table({"text": TEXTS, "tags": tags}), "tags", "text", {})


def test_plain_text_is_split_as_corpora_are():
    words = sentence_of("The U.S. paid Ann's 3,000.5 (so-so) in 北京 नमस्ते!").words

    assert " ".join(words) == "The U.S. paid Ann 's 3,000.5 ( so - so ) in 北 京 नमस्ते !"


@pytest.mark.parametrize(
    "columns",
    [
        {"y": [["ant", "bee"], [], ["Cat"], ["ant"], ["bee"]]},
        {"y": ["['ant', 'bee']", "[]", '["cat"]', "[ant]", "['bee']"]},
        {"y": ["['ant' 'bee']", "[]", "['cat']", "['ant']", "['bee']"]},
        *({"y": [f"ant{x}bee", "", "cat", "ant", "bee"]} for x in ("|", " ; ", ", ", " ")),
        {
            "cat": [0, 0, 1, 0, 0],
            "ant": ["TRUE", "false", "false", "true", "0"],
            "bee": [1.0, 0, 0, 0, 1],
        },
    ],
)
def test_sets_of_labels(columns):
    rows = table(columns)

    schema = TargetSchema(columns=[*columns])
    names = label_names([rows], schema)
    found = read_label_sets(rows, [*columns], ["ant", "bee", "cat"], schema, {})

    assert sorted(map(str.lower, names)) == ["ant", "bee", "cat"]
    assert found.tolist() == [[1, 1, 0], [0, 0, 0], [0, 0, 1], [1, 0, 0], [0, 1, 0]]


def test_lists_of_0_and_1_mark_labels_and_a_null_is_missing():
    rows, schema = table({"y": [[1, 0, 1], [0, 0, 0], [0, 1, 1]]}), TargetSchema(columns=["y"])
    assert read_label_sets(rows, ["y"], [*"012"], schema, {}).tolist() == [
        [1, 0, 1],
        [0, 0, 0],
        [0, 1, 1],
    ]

    with pytest.raises(InputError, match=r"row 2: 'y' is missing"):
        read_label_sets(table({"y": [["a"], None]}), ["y"], ["a", "b"], schema, {})


@pytest.mark.parametrize(
    "cell",
    [
        ["Oslo", "Christiania"],
        {"text": ["Oslo", "Christiania"], "answer_start": [1, 2]},
        {"value": "Oslo", "aliases": ["Christiania"]},
    ],
)
@pytest.mark.parametrize("spell", [lambda cell: cell, str])
def test_references(cell, spell):
    assert read_references(table({"a": [spell(cell)]}), "a") == [("Oslo", "Christiania")]


@pytest.mark.parametrize("keys", [[*"Ac"], ["(A)", "(C)"], [0, 2], [1, 3], ["red", "Blue"]])
def test_the_right_choice_by_letter_place_or_text(keys):
    rows = table({"choices": [["red", "green", "blue"]] * 2, "key": keys})

    assert read_keys(rows, "key", ["choices"]) == [0, 2]


def test_keys_that_could_mean_two_things_are_refused():
    with pytest.raises(InputError, match="places from 0, places from 1"):
        read_keys(table({"choices": [["x", "y", "z"]] * 2, "key": [1, 2]}), "key", ["choices"])


def test_braces_in_a_users_text_stay_text():
    prompting = Prompting(
        template="{{{context}}} {q}\n{choices}",
        context="context",
        choices=["A", "B", "C"],
        max_new_tokens=1,
    )
    rows = table({"Q": ["{context}?"], "context": ["{q}"], "A": ["x"], "B": [2], "C": [None]})

    question = prompting.read(rows)[0]

    assert question[:3] == ("{", "{q}", "} {context}?\nA. x\nB. 2")
