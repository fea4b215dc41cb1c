"""Logged scores are read as what they are, and against the truth."""

import shlex

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import uqtool
from tests.commands import samples

pytestmark = pytest.mark.usefixtures("cli", "no_page")
GENERATOR = np.random.default_rng(0)
CHANCE = expit(GENERATOR.normal(0, 2, 1000)).round(4)
TRUTH, CALLED = (GENERATOR.random(1000) < CHANCE).astype(int), (CHANCE > 0.5).astype(int)
ACCURACY, AGE = (TRUTH == CALLED).mean(), GENERATOR.integers(18, 80, 1000)


def accuracy(report):
    return report["models"]["fitted"]["accuracy"]["value"]


@pytest.mark.parametrize("called", [CALLED, (CHANCE > 0.3).astype(int)])
@pytest.mark.parametrize("named", [(), ("--label-column", "Label")])
def test_a_prediction_called_label_is_not_taken_for_the_truth(cli, called, named):
    rows = {"age": AGE, "churn": TRUTH, "Label": called, "Score_0": 1 - CHANCE, "Score_1": CHANCE}
    command = ("evaluate", "--data", samples.write(pd.DataFrame(rows), "a.csv"), "--json")

    error = cli(*command, "--probability-column", "Score_*", *named, code=2).err

    lines = [shlex.split(x, comments=True)[1:] for x in error.splitlines() if " uqtool " in x]
    assert [accuracy(cli(*each).json) for each in lines] == [ACCURACY, (called == CALLED).mean()]


def test_the_one_other_column_of_the_scores_classes_is_the_truth():
    names = np.array(["neg", "pos"])
    rows = {".pred_class": names[CALLED], ".pred_neg": 1 - CHANCE, ".pred_pos": CHANCE}
    rows |= {"sex": AGE % 2, ".row": range(1000), "diabetes": names[TRUTH], ".config": "Model1"}
    data = samples.write(pd.DataFrame(rows), "a.csv")

    assert accuracy(uqtool.evaluate(data=data, probability_column=".pred_*")) == ACCURACY
    with pytest.raises(uqtool.InputError, match="--label-column diabetes"):
        uqtool.evaluate(data=data, probability_column=".pred_*", label_column=".pred_class")


@pytest.mark.parametrize("more", [{"prediction_label": CALLED}, {}])
def test_the_predicted_classs_confidence_is_not_taken_for_one_classs(more):
    rows = pd.DataFrame(
        {"churn": TRUTH, "prediction_score": np.maximum(CHANCE, 1 - CHANCE), **more}
    )

    with pytest.raises(uqtool.InputError, match="confidence of whichever class was predicted"):
        uqtool.fit_head(data=rows, probability_column="prediction_score", label_column="churn")


def test_a_log_of_alerts_alone_is_never_below_a_half_and_is_read():
    rows = pd.DataFrame({"label": TRUTH, "score": CHANCE})[CALLED == 1]

    assert accuracy(uqtool.evaluate(data=rows, probability_column="score")) == rows.label.mean()


def test_one_column_of_log_probabilities_stays_that(cli):
    rows = pd.DataFrame({"label": TRUTH, "z": np.log(CHANCE)})
    assert accuracy(uqtool.evaluate(data=rows, logit_column="z")) == ACCURACY

    uqtool.fit_head(data=rows, logit_column="z")

    found = uqtool.load().predict(pd.DataFrame({"z": np.log([0.9, 0.3])})).probabilities
    assert [each[1] for each in found] == pytest.approx([0.9, 0.3], abs=0.05)
    with pytest.raises(uqtool.InputError, match=r"row 2.*no log-probability"):
        uqtool.load().predict(pd.DataFrame({"z": [-1, 2.0]}))
    with pytest.raises(uqtool.InputError, match="logits or log-probabilities"):
        uqtool.evaluate(data=rows.assign(z=rows.z - 1), logit_column="z")


@pytest.mark.parametrize(
    ("unit", "later", "problem"),
    [(1, [0.97, 0.85, 0.02, 9.7], "row 4.*outside 0 to 1"), (100, CHANCE, "was in percent")],
)
@pytest.mark.fits("with no search")
def test_a_later_file_is_held_to_the_fits_unit_and_labels(unit, later, problem):
    uqtool.fit_head(data=pd.DataFrame({"churn": TRUTH, "p": unit * CHANCE}), probability_column="p")

    with pytest.raises(uqtool.InputError, match=problem):
        uqtool.load().predict(pd.DataFrame({"p": later}))
    with pytest.raises(uqtool.InputError, match="--label-column Label"):
        uqtool.evaluate(data=pd.DataFrame({"Label": CALLED, "p": unit * CHANCE}))
