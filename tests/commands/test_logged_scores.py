"""A model's logged outputs, in place of the model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier

import uqtool
from tests.commands import samples

pytestmark = pytest.mark.usefixtures("no_page")
CLASSES = ["ant", "bee", "cat"]


def logs(rows=300, seed=0):
    """An overconfident model."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(3, size=rows)
    p = softmax(4 * generator.normal(2 * np.eye(3)[labels]), axis=1).clip(1e-6)
    return p / p.sum(axis=1, keepdims=True), np.array(CLASSES)[labels]


def nll(cli, frame, *options, **writing):
    frame.to_csv("logs.csv", index=False, **writing)
    report = cli("evaluate", "--data", "logs.csv", *options, "--json").json
    return report["models"]["original"]["nll"]["value"]


P, LABELS = logs()
FORMS = {
    "by name, shuffled": (
        {f"p_{c}": P[:, i] for i, c in [(2, "cat"), (0, "ant"), (1, "bee")]},
        "p_*",
    ),
    "in capitals": ({f"Prob {c.upper()} (v2)": P[:, i] for i, c in enumerate(CLASSES)}, "prob*"),
    "numbered, shuffled": ({f"p{i}": P[:, i] for i in (1, 2, 0)}, "p?"),
    "in percent": ({f"p_{c}": 100 * P[:, i] for i, c in enumerate(CLASSES)}, "p_*"),
    "with a sign": (
        {f"p_{c}": [f"{100 * x:.7f}%" for x in P[:, i]] for i, c in enumerate(CLASSES)},
        "p_*",
    ),
    "as a list": ({"scores": P.tolist()}, "scores"),
    "as numpy prints it": ({"scores": list(P)}, "scores"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_logging_gives_scikit_learns_nll(cli, form):
    columns, pattern = FORMS[form]
    frame = pd.DataFrame({**columns, "truth": LABELS, "predicted": np.array(CLASSES)[P.argmax(1)]})

    found = nll(cli, frame, "--probability-column", pattern)

    assert found == pytest.approx(metrics.log_loss(LABELS, P), abs=1e-4)


def test_logits_and_a_decimal_comma_give_it_too(cli):
    frame = pd.DataFrame(np.log(P) + 3, columns=CLASSES).assign(label=LABELS)
    options = [part for name in CLASSES for part in ("--logit-column", name)]

    found = nll(cli, frame, *options, sep=";", decimal=",")

    assert found == pytest.approx(metrics.log_loss(LABELS, P))


@pytest.mark.parametrize(
    ("column", "names", "options", "flipped"),
    [
        ("score", (0, 1), [], False),
        ("score", ("No", "Yes"), [], False),
        ("p_fraud", ("ok", "fraud"), [], False),
        ("p_ok", ("ok", "fraud"), ["--positive", "fraud"], True),
        ("p_0", (0, 1), [], True),
        ("p_not_spam", ("not spam", "spam"), [], True),
        ("score", ("ok", "fraud"), ["--positive", "fraud"], False),
    ],
)
def test_one_column_is_the_score_of_the_right_class(cli, column, names, options, flipped):
    is_cat, p = LABELS == "cat", P[:, 2]
    frame = pd.DataFrame({column: 1 - p if flipped else p, "label": np.take(names, 1 * is_cat)})

    found = nll(cli, frame, "--probability-column", column, *options)

    assert found == pytest.approx(metrics.log_loss(is_cat, p))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda f: f.assign(p_ant=f.p_ant + (f.index == 6) / 2), "p_*", "8: the probabili"),
        (lambda f: f.assign(p_ant=f.p_ant.where(f.index != 4)), "p_*", "line 6: 'p_ant' is empty"),
        (lambda f: f.assign(p_ant=f.p_ant - 2), "p_*", "--logit-column"),
        (lambda f: f.drop(columns="p_cat"), "p_*", "do not match the 2 scores"),
        (lambda f: f.replace({"cat": "dog"}), "p_*", "--label-map"),
        (lambda f: f.assign(x=f.p_cat).replace({"ant": "bee"}), "x", "'bee' or of 'cat'"),
        (lambda f: f.assign(not_cat=f.p_cat).replace({"ant": "bee"}), "not_cat", "column's name"),
        (lambda f: f, "p_cat", "two classes"),
        (lambda f: f, "q_*", "has no column"),
    ],
)  # fmt: skip
def test_bad_logs_are_named(cli, change, options, message):
    frame = pd.DataFrame(P, columns=CLASSES).add_prefix("p_").assign(label=LABELS)
    frame.loc[6, ["p_ant", "p_bee", "p_cat"]] = 0.2, 0.3, 0.5
    samples.write(change(frame), "logs.csv")

    failed = cli("evaluate", "--data", "logs.csv", "--probability-column", options, code=2)

    assert message in " ".join(failed.err.split())


def test_probabilities_are_not_taken_for_logits(cli):
    samples.write(pd.DataFrame({"z": P[:, 2], "label": LABELS == "cat"}), "logs.csv")

    assert (
        "probably prob" in cli("evaluate", "--data", "logs.csv", "--logit-column", "z", code=2).err
    )


def test_a_forests_zeros_are_scored_and_calibrated(cli):
    x, y = load_digits(return_X_y=True)
    p = (
        RandomForestClassifier(random_state=0)
        .fit(x[::4], y[::4])
        .predict_proba(np.delete(x, np.s_[::4], 0))
    )
    rows = pd.DataFrame(p).add_prefix("p").assign(label=np.delete(y, np.s_[::4]))

    report = uqtool.fit_head(data=rows, probability_column="p*", folds=2)

    models, gap = report["models"], (p.argmax(1) == rows.label).mean() - p.max(1).mean()
    assert models["original"]["ece"]["value"] == pytest.approx(gap, abs=0.005) and gap > 0.2
    assert models["fitted"]["ece"]["value"] < 0.05 and not report["warnings"]
    assert report["method"]["name"] == "calibrator"


def test_a_bent_score_is_straightened_and_keeps_its_order(cli):
    generator = np.random.default_rng(0)
    z = generator.normal(-1, 2, 6000)
    logged = expit(np.where(z > 0, z / 4, 3 * z) + 1)
    rows = pd.DataFrame({"p": logged, "label": generator.random(6000) < expit(z)})

    report = uqtool.fit_head(data=rows, probability_column="p")

    found = np.stack(uqtool.load().predict(rows).probabilities)[:, 1]
    assert np.abs(found - expit(z)).mean() < 0.015
    assert (np.diff(found[logged.argsort()]) >= 0).all()
    assert report["differences"]["temperature"]["nll"]["outcome"] == "better"


@pytest.mark.fits("with no search")
def test_a_batch_of_small_percentages_is_read_as_the_fit_was(cli):
    rows = pd.DataFrame({"p": 100 * P[:, 2], "label": LABELS == "cat"})
    uqtool.fit_head(data=rows, probability_column="p")
    small, expected = rows[rows.p < 1], uqtool.load().predict(rows).confidence[rows.p < 1]

    np.testing.assert_allclose(uqtool.load().predict(small[:3]).confidence, expected[:3])
    # So many small numbers may as well be shares.
    refusal = cli("predict", "--data", samples.write(small, "s.csv"), "--out", "p.csv", code=2).err
    assert "end each in %" in refusal
    signed = samples.write(small.assign(p=small.p.map("{:.12f}%".format)), "signed.csv")
    cli("predict", "--data", signed, "--out", "p.csv")
    np.testing.assert_allclose(pd.read_csv("p.csv").confidence, expected)


@pytest.mark.fits("with no search")
def test_shares_stay_shares_whatever_else_is_in_a_later_file(cli):
    uqtool.fit_head(
        data=pd.DataFrame({"p": P[:, 2], "label": LABELS == "cat"}), probability_column="p"
    )

    with pytest.raises(uqtool.InputError, match="row 2: a probability lies outside 0 to 1"):
        uqtool.load().predict(pd.DataFrame({"p": [0.9, 85, 0.2]}))


@pytest.mark.fits("with no search")
def test_a_checkpoint_of_scores_is_fitted_again_on_the_same_columns(cli):
    rows = samples.write(pd.DataFrame(P, columns=CLASSES).assign(label=LABELS), Path("logs.csv"))
    first = cli("fit-head", "--data", rows, "--probability-column", "???", "--json").json

    second = cli("fit-head", "uq-checkpoint", "--data", rows, "--out", "again", "--json").json

    assert second["models"] == first["models"] == cli("evaluate", "--json").json["models"]


@pytest.mark.fits("with few trees")
def test_logged_numbers_are_scored_and_given_honest_intervals(cli):
    generator = np.random.default_rng(0)
    guess = generator.uniform(-3, 3, 1500)
    rows = pd.DataFrame(
        {"guess": guess, "target": 0.7 * guess + 1 + generator.normal(0, 0.3, 1500)}
    )

    plain = uqtool.evaluate(data=rows, prediction_column="guess")["models"]["fitted"]
    fitted = uqtool.fit_head(data=rows, prediction_column="guess", hidden="none")["models"]

    assert plain["rmse"]["value"] == pytest.approx(
        metrics.root_mean_squared_error(rows.target, guess)
    )
    assert fitted["original"]["rmse"]["low"] > 1 and fitted["fitted"]["rmse"]["high"] < 0.36
    assert fitted["fitted"]["coverage"]["value"] == pytest.approx(0.9, abs=0.05)
