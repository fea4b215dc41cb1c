"""A reranker's passages, from every layout, against transformers and scikit-learn."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

import uqtool
from tests.commands import samples
from tests.commands.samples import values
from tests.tasks import proposals

pytestmark = pytest.mark.usefixtures("cli", "no_page")


@pytest.fixture(scope="module")
def model(given):
    with proposals.without_pages():
        uqtool.fit_head(proposals.reranker(), proposals.candidates(150), out=given.root / "ranker")
    return given.root / "ranker"


def pairs(rows):
    lines = rows.explode(["passages", "labels"]).rename_axis("query_id").reset_index()
    return lines.rename(columns={"passages": "passage", "labels": "label"}).astype({"label": int})


def write_beir(rows, folder, *, with_run=True):
    lines = pairs(rows).rename_axis("id").reset_index()
    (folder / "qrels").mkdir(parents=True)
    for name, part in {
        "corpus": lines[["id", "passage"]],
        "queries": lines[["query_id", "query"]].drop_duplicates(),
    }.items():
        records = ({"_id": f"0{key}", "text": text} for key, text in part.to_numpy())
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    # A query with no judgement at all is left out, as by trec_eval.
    judged = lines[(lines.label > 0) | ~lines.query_id.duplicated()]
    judged = (
        f"0{x.query_id}\t0{x.id}\t{x.label}" for x in judged.itertuples() if with_run or x.label
    )
    (folder / "qrels/test.tsv").write_text("\n".join(["query-id\tcorpus-id\tscore", *judged]))
    if with_run:
        run = (f"0{x.query_id} Q0 0{x.id} {x.id} {-x.id} bm25" for x in lines.itertuples())
        (folder / "run.txt").write_text("\n".join(run))
    return folder


def write_trec(rows, folder):
    lines = pairs(rows).rename_axis("id").reset_index()
    folder.mkdir()
    files = {
        "collection.tsv": "{id}\t{passage}",
        "queries.tsv": "{query_id}\t{query}",
        "qrels.txt": "{query_id} 0 {id} {label}",
    }
    for name, form in files.items():
        written = dict.fromkeys(form.format(**x) for x in lines.to_dict("records"))
        (folder / name).write_text("\r\n".join(written))
    return folder


def write_sides(rows, path):
    sides = [
        {"query": query}
        | {
            side: [text for text, x in zip(passages, grades, strict=True) if x == grade]
            for side, grade in (("positive", 1), ("negative", 0))
        }
        for query, passages, grades in rows.to_numpy()
    ]
    path.with_suffix(".jsonl").write_text("\n".join(map(json.dumps, sides)))
    return path.with_suffix(".jsonl")


def write_marco(rows, path):
    cells = [{"passage_text": x, "is_selected": y} for _, x, y in rows.to_numpy()]
    rows[["query"]].assign(passages=cells).to_parquet(path := path.with_suffix(".parquet"))
    return path


def write_scattered(rows, path):
    return samples.write(pairs(rows).sample(frac=1, random_state=0), path.with_suffix(".csv"))


def queries():
    return proposals.candidates(30, seed=1)


@pytest.mark.parametrize(
    "write", [write_beir, write_trec, write_sides, write_marco, write_scattered]
)
def test_every_layout_gives_the_figures_of_plain_lists(model, write):
    found = uqtool.evaluate(model, write(queries(), Path("data")))

    assert values(found) == pytest.approx(proposals.figures(model, queries), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("test.jsonl", lambda rows, path: rows.to_json(path, orient="records", lines=True)),
        ("test.parquet", pd.DataFrame.to_parquet),
        ("test.csv", lambda rows, path: rows.to_csv(path, sep=";", index=False, quoting=1)),
        ("test.tsv", lambda rows, path: rows.iloc[:, [1, 0, 2]].to_csv(path, sep="\t")),
    ],
)
def test_judgements_with_a_header_are_read_by_it(model, name, write):
    folder = write_beir(queries(), Path("data"))
    rows = pd.read_csv(file := folder / "qrels/test.tsv", sep="\t", dtype=str)
    file.unlink()
    write(rows, file.with_name(name))

    found = uqtool.evaluate(model, folder)

    assert values(found) == pytest.approx(proposals.figures(model, queries), rel=1e-4)


def test_a_query_whose_passages_are_all_empty_is_refused(model):
    with pytest.raises(uqtool.InputError, match="row 1: 'passages' must list"):
        uqtool.evaluate(model, queries().assign(passages=lambda rows: [[""] * 6] * len(rows)))


def test_judgements_with_no_irrelevant_passage_ask_for_a_run(model):
    folder = write_beir(queries(), Path("data"), with_run=False)

    with pytest.raises(uqtool.InputError, match="as a TREC run"):
        uqtool.evaluate(model, folder)


def test_each_line_of_a_file_of_pairs_gets_the_models_own_score(cli, model):
    lines = pd.read_csv(write_scattered(proposals.candidates(8, seed=1), Path("pairs")))

    cli("predict", model, "--data", "pairs.csv", "--out", "p.csv", "--keep-column", "query_id")

    found, folder = pd.read_csv("p.csv"), proposals.reranker()
    encode = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        scores = [
            network(**encode(x.query, x.passage, return_tensors="pt")).logits.item()
            for x in lines.itertuples()
        ]
    assert found.row.tolist() == list(range(48)) and found.query_id.equals(lines.query_id)
    np.testing.assert_allclose(found.score, scores, atol=1e-5)
    assert found["rank"].equals(
        found.groupby("query_id").confidence.rank("first", False).astype(int)
    )


def test_the_figures_are_scikit_learns_and_recall_is_as_asked(model):
    rows = proposals.candidates(200, seed=1)

    figures, found = values(uqtool.evaluate(model, rows)), uqtool.load(model).predict(rows)

    truth, chances, kept = map(np.stack, (rows.labels, found.confidence, found.keep))
    some = truth.any(axis=1)
    recall = ((kept & truth).sum(axis=1)[some] / truth.sum(axis=1)[some]).mean()
    assert figures["nll"] == pytest.approx(log_loss(truth.ravel(), chances.ravel()), rel=1e-4)
    assert figures["auroc"] == pytest.approx(
        roc_auc_score(truth.ravel(), chances.ravel()), abs=3e-3
    )
    assert figures["ndcg"] == pytest.approx(ndcg_score(truth[some], chances[some]), rel=1e-4)
    assert figures["recall"] == pytest.approx(recall) == pytest.approx(0.9, abs=0.04)
    assert figures["auroc"] > 0.8 and figures["kept_share"] < 0.8


@pytest.mark.parametrize(
    "sides",
    [
        {"pos": ["a cat"], "neg": ["a dog", "the mat"], "neg_scores": [1, 2]},
        {"positive": "a cat", "negative_1": "a dog", "negative_2": "the mat"},
        {
            f"{side}_ctxs": [{"text": x}]
            for side, x in (
                ("positive", "a cat"),
                ("negative", "a dog"),
                ("hard_negative", "the mat"),
            )
        },
    ],
)
def test_positives_and_negatives_are_predicted_in_their_order_and_named(model, sides):
    loaded, passages = uqtool.load(model), ["a cat", "a dog", "the mat"]

    found = loaded.predict(pd.DataFrame([{"query": "the barn", **sides}])).iloc[0]

    assert list(found.passages) == passages
    np.testing.assert_allclose(found.score, loaded.predict([("the barn", passages)]).score[0])


def test_a_runs_predictions_have_its_ids(model):
    found = uqtool.load(model).predict(write_trec(proposals.candidates(2), Path("data")))

    assert found.passage_id.tolist() == [*map(str, range(12))] and found.query_id[11] == "1"


def test_a_lone_passage_is_judged_by_its_score_alone(model):
    rows = proposals.candidates(40, seed=1, each=1)

    found = uqtool.load(model).predict(rows).explode(["score", "confidence"])

    odds = np.log(found.confidence.astype(float) / (1 - found.confidence.astype(float)))
    assert abs(np.corrcoef(found.score.astype(float), odds)[0, 1]) > 0.9999
