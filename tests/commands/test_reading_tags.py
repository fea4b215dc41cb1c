"""Tagged words, however a tool wrote them, score as a plain BIO file does."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import uqtool
from tests.commands import samples, scripted
from uqtool.data.sources import Reader

pytestmark = [pytest.mark.usefixtures("cli", "no_page"), pytest.mark.fits("with no search")]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    return scripted.tagger(tmp_path_factory.mktemp("tagger"), TAGS, scripted.BIO)


def sentences(rows=60):
    """Return each one's words and tags. No two entities touch."""
    generator, found = np.random.default_rng(0), []
    for _ in range(rows):
        phrases = generator.choice(["amber birch", "cedar", "dune", "dune dune"], 4)
        words = " fern ".join(phrases).split()
        found.append((words, [scripted.BIO.get(word, "O") for word in words]))
    return found


def spans(text, size=lambda part: len(part)):
    return [
        (size(text[: x.start()]), size(text[: x.end()]), "LOC" if x[0] == "cedar" else "PER", x[0])
        for x in re.finditer("amber birch|cedar", text)
    ]


def in_utf16(text):
    return len(text.encode("utf-16-le")) // 2


def f1(model, data, **options):
    report = uqtool.evaluate(model, data, split_by="none", quiet=True, **options)
    assert not report["warnings"]
    return report["models"]["fitted"]["f1"]["value"]


def jsonl(rows):
    Path("rows.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    return "rows.jsonl"


def conll(name, *fields):
    blocks = (
        "".join(
            "\t".join([word, *(x(word, tag) for x in fields)]) + "\n"
            for word, tag in zip(*each, strict=True)
        )
        for each in sentences()
    )
    Path(name).write_text("\n".join(blocks))
    return name


def test_two_fields_of_entities_are_offered_and_each_command_works(cli, tagger):
    data = conll("layers.conll", lambda _, tag: tag, lambda x, _: "B-LOC" if x == "birch" else "O")

    error = cli("evaluate", tagger, "--data", data, "--split-by", "none", "--json", code=2).err

    commands = [shlex.split(x, comments=True)[1:] for x in error.splitlines() if " uqtool " in x]
    assert [cli(*x).json["models"]["fitted"]["f1"]["value"] for x in commands] == [1, 0]


@pytest.mark.parametrize("others", [lambda *_: "O", lambda *_: "B-NP", lambda word, _: word[0]])
def test_the_one_field_of_entities_is_found_in_any_place(tagger, others):
    assert f1(tagger, conll("a.conll", lambda _, tag: tag, others)) == 1
    assert f1(tagger, conll("b.conll", others, lambda _, tag: tag)) == 1


@pytest.mark.parametrize(
    "scheme",
    [
        {"B-PER": "B-PER", "I-PER": "E-PER", "B-LOC": "S-LOC"},
        {"B-PER": "B-PER", "I-PER": "L-PER", "B-LOC": "U-LOC"},
        {"B-PER": "I-PER", "I-PER": "I-PER", "B-LOC": "I-LOC"},
        {"B-PER": "PER", "I-PER": "PER", "B-LOC": "LOC"},
        {"B-PER": "PER_B", "I-PER": "PER_I", "B-LOC": "LOC_B"},
    ],
    ids=lambda scheme: "/".join(scheme.values()),
)
def test_a_scheme_is_read_alike_in_the_rows_and_in_a_models_head(tmp_path, tagger, scheme):
    calls = {word: scheme[tag] for word, tag in scripted.BIO.items()}
    other = scripted.tagger(tmp_path / "other", ["O", *sorted({*scheme.values()})], calls)
    plain = conll("bio.conll", lambda _, tag: tag)

    report = uqtool.fit_head(other, plain, split_by="none", quiet=True)

    assert f1(tagger, conll("rows.conll", lambda _, tag: scheme.get(tag, "O"))) == 1
    assert f1(other, plain) == 1 and report["original"] == "checkpoint"
    assert {each["f1"]["value"] for each in report["models"].values()} == {1}
    assert report["models"]["original"]["nll"]["value"] < 0.05
    assert uqtool.evaluate()["models"] == report["models"]


def test_a_head_with_the_tags_of_bio_that_opens_entities_with_i(tmp_path):
    calls = {"amber": "I-PER", "birch": "I-PER", "cedar": "I-LOC"}

    assert (
        f1(scripted.tagger(tmp_path / "iob1", TAGS, calls), conll("a.conll", lambda _, x: x)) == 1
    )


def test_bmes_makes_one_entity_and_an_unknown_mark_is_refused(tagger):
    block = "amber B-ORG\n" + "cedar M-ORG\n" * 3 + "birch E-ORG\nfern O\n"
    Path("a.bmes").write_text("\n".join("dune O\n" * (n % 9) + block for n in range(60)))
    Path("b.conll").write_text(Path("a.bmes").read_text().replace("M-", "C-"))

    uqtool.fit_head(tagger, "a.bmes", split_by="none")

    (found,) = uqtool.load().predict(["fern amber cedar cedar cedar birch"]).entities[0]
    assert (found["type"], found["start"], found["end"]) == ("ORG", 5, 34)
    with pytest.raises(uqtool.InputError, match=r"'C-ORG'.*--label-map"):
        uqtool.fit_head(tagger, "b.conll", out="other")


@pytest.mark.parametrize(
    "names", [("sentence_id", "words", "labels"), ("Sentence #", "Word", "Tag")]
)
def test_a_word_on_each_row(tagger, names):
    rows = [
        (number if at == 0 or names[0] == "sentence_id" else None, *pair)
        for number, each in enumerate(sentences())
        for at, pair in enumerate(zip(*each, strict=True))
    ]
    table = pd.DataFrame(rows, columns=names)

    assert f1(tagger, samples.write(table, "words.csv")) == f1(tagger, table) == 1
    assert uqtool.evaluate(tagger, "words.csv")["rows"] == 60
    with pytest.raises(uqtool.InputError, match="one word on each row"):
        uqtool.fit_head(tagger, table[[*names[1:]]], task="tokens")


def label_studio(text, size=len):
    found = [{"start": a, "end": b, "text": x, "labels": [y]} for a, b, y, x in spans(text, size)]
    results = [{"type": "labels", "value": each} for each in found] + [{"from_id": "a"}]
    return {
        "data": {"text": text},
        "annotations": [{"result": results}],
        "predictions": [{"result": []}],
    }


def prodigy(text):
    tokens = [{"text": x[0], "start": x.start(), "end": x.end()} for x in re.finditer(r"\S+", text)]
    found = [{"start": a, "end": b, "label": kind} for a, b, kind, _ in spans(text)]
    return {"text": text, "tokens": tokens, "answer": "accept"} | (
        {"spans": found} if found else {}
    )


def by_word(text):
    found = [(a, b, kind) for a, b, kind, _ in spans(text, lambda part: len(part.split()))]
    return {
        "tokens": text.split(),
        "entities": [{"start": a, "end": b, "type": x} for a, b, x in found],
    }


EXPORTS = {
    "Label Studio": label_studio,
    "Label Studio with emoji": lambda text: label_studio(f"🎉🎉🎉🎉🎉🎉 {text}", in_utf16),
    "Prodigy": prodigy,
    "doccano": lambda text: {"id": 1, "text": text, "label": [x[:3] for x in spans(text)]},
    "doccano with emoji": lambda x: {
        "text": f"🎉🎉 {x}",
        "label": [y[:3] for y in spans(f"🎉🎉 {x}", in_utf16)],
    },
    "bytes": lambda x: {
        "text": f"éèà {x}",
        "spans": [y[:3] for y in spans(f"éèà {x}", lambda z: len(z.encode()))],
    },
    "spaCy's examples": lambda text: [text, {"entities": [x[:3] for x in spans(text)]}],
    "spaCy's to_json": lambda text: {
        "text": text,
        "ents": prodigy(text).get("spans", []),
        "tokens": [{"id": 0}],
    },
    "LightTag": lambda text: {
        "content": text,
        "marks": [{"start": a, "end": b, "tag_name": c} for a, b, c, *_ in spans(text)],
    },
    "places of words": by_word,
}


@pytest.mark.parametrize("export", EXPORTS)
def test_an_annotation_tools_export_loads_with_no_option(tagger, export):
    rows = [EXPORTS[export](" ".join(words)) for words, _ in [*sentences(), (["dune"], [])]]
    Path("rows.json").write_text(json.dumps(rows, indent=1))

    assert f1(tagger, jsonl(rows)) == f1(tagger, "rows.json") == 1


def test_spans_that_are_not_true_are_refused_by_line(tagger):
    texts = [" ".join(["cedar", *words]) for words, _ in sentences()]
    moved, rejected = [*map(label_studio, texts)], [*map(prodigy, texts)]
    moved[6]["data"]["text"], rejected[6]["answer"] = f"dune {texts[6]}", "reject"

    for rows, problem in (
        (moved, "line 7.*not '(cedar|amber birch)'"),
        (rejected, "line 7.*reject"),
    ):
        with pytest.raises(uqtool.InputError, match=problem):
            f1(tagger, jsonl(rows))


def test_a_set_with_no_entity_gets_a_report(tagger):
    none = jsonl([{"tokens": ["fern"] * n, "tags": ["O"] * n} for n in range(1, 20)])

    report = uqtool.evaluate(tagger, conll("a.conll", lambda _, tag: tag), shift={"none": none})

    assert report["models"]["fitted"]["shift"]["none"]["recall"]["value"] is None


def test_offsets_select_from_the_text_as_it_was_written(cli, tagger):
    uqtool.fit_head(tagger, conll("a.conll", lambda _, tag: tag), split_by="none")
    texts = ["  fern cedar", "dune\r\n\r\nfern cedar", "[INFO] dune cedar [ok]"]

    for some in (texts, texts[2:]):
        pd.DataFrame({"id": 1, "text": some}).to_csv("new.csv", index=False)
        cli("predict", "--data", "new.csv", "--out", "p.jsonl", "--overwrite")

        found = pd.read_json("p.jsonl", lines=True).entities
        assert [x[y["start"] : y["end"]] for x, (y,) in zip(some, found, strict=True)] == [
            "cedar"
        ] * len(some)


def test_a_comment_above_a_sentence_is_skipped_and_a_hashtag_is_not():
    Path("a.conll").write_text("#\thttp://a.b\t[2010]\n1\tAmber\tB-PER\n2\tran\tO\n\n" * 3)
    Path("b.conll").write_text("#text=It ran\nIt\tPRON\nran\tVERB\n\n#fun\tNOUN\nran\tVERB\n")

    first, second = (Reader().open(name).scored_table() for name in ("a.conll", "b.conll"))

    assert first.column("tokens").to_pylist() == [["Amber", "ran"]] * 3
    assert second.column("tokens").to_pylist() == [["It", "ran"], ["#fun", "ran"]]


def test_a_header_may_recur_as_a_tag():
    body = "Sentence: {},Amber,NNP,B-per\n,'s,POS,O\n,cat,NN,O\n"
    Path("a.csv").write_text("Sentence #,Word,POS,Tag\n" + "".join(map(body.format, range(9))))

    rows = Reader().open("a.csv").scored_table()

    assert rows.column("Word").to_pylist() == [["Amber", "'s", "cat"]] * 9


def test_a_sentence_on_each_line_is_read_as_spacy_writes_it():
    Path("a.iob").write_text("Amber|NNP|B-PER ran|VBD|O\n||SYM|O a|DT|O cat|NN|O\n")

    rows = Reader().open("a.iob").scored_table()

    assert rows.column("tokens").to_pylist() == [["Amber", "ran"], ["|", "a", "cat"]]
    assert rows.column("tags").to_pylist() == [["B-PER", "O"], ["O"] * 3]
