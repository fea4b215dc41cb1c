"""The ranking metrics against scikit-learn, and their influences against a jackknife."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from uqtool.metrics import ranking
from uqtool.metrics.calibration import bin_sums, equal_width_bins, reliability

GENERATOR = np.random.default_rng(0)
LABELS = GENERATOR.choice(4, 400, p=[0.55, 0.25, 0.12, 0.08])
P = softmax(GENERATOR.normal(1.5 * np.eye(4)[LABELS]).round(0), axis=1)  # with ties
CASES = {
    "auroc": (ranking.auroc, (P[:, 2], LABELS == 2), lambda s, y: metrics.roc_auc_score(y, s)),
    "average precision": (
        ranking.average_precision,
        (P[:, 2], LABELS == 2),
        lambda s, y: metrics.average_precision_score(y, s),
    ),
    "balanced": (ranking.balanced_accuracy, (LABELS, P.argmax(1)), metrics.balanced_accuracy_score),
    "f1": (ranking.f1, (LABELS, P.argmax(1)), lambda y, z: metrics.f1_score(y, z, average="macro")),
}


@pytest.mark.parametrize("name", CASES)
def test_the_value_is_scikit_learns_and_the_influence_a_jackknifes(name):
    ours, arguments, theirs = CASES[name]

    value, influence = ours(*arguments)

    assert value == pytest.approx(theirs(*arguments))
    many = [np.tile(each, 20) for each in arguments]  # so that one row is a small step
    without = np.array([ours(*(np.delete(x, row) for x in many))[0] for row in range(0, 400, 7)])
    np.testing.assert_allclose((value - without) * 7999, influence[::7], rtol=0.03, atol=0.01)


def test_several_classes_get_the_mean_of_each_against_the_rest():
    frame = {"label": LABELS, "prediction": P.argmax(1), "probabilities": P}

    found = ranking.statistics(frame)

    assert found["auroc"].value == pytest.approx(
        metrics.roc_auc_score(LABELS, P, multi_class="ovr")
    )
    assert found["average_precision"].value == pytest.approx(
        metrics.average_precision_score(LABELS, P)
    )


def test_a_perfect_score_on_three_positives_proves_little():
    positive = np.arange(300) < 3
    frame = {"label": 1 * positive, "prediction": 1 * positive, "correct": np.ones(300, bool)}
    frame |= {
        "positive_score": 1.0 * positive,
        "is_positive": positive,
        "called_positive": positive,
    }

    for statistic in ranking.statistics(frame).values():
        figure = statistic.interval(1)
        assert figure["value"] == 1 and figure["low"] < 0.5 and figure["rows"] == 3


def test_no_point_of_a_reliability_diagram_rests_on_a_few_rows():
    confidence = P.max(axis=1)
    sums = bin_sums(confidence, P.argmax(1) == LABELS, equal_width_bins(confidence))

    points = reliability(sums)

    assert 0 < sums[:, 0][sums[:, 0] > 0].min() < 25 <= min(points["count"])
    assert np.average(points["confidence"], weights=points["count"]) == pytest.approx(
        confidence.mean()
    )
