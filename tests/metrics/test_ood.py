import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import auc, average_precision_score, roc_auc_score, roc_curve

from uqtool.metrics import detection as ood


@pytest.mark.parametrize("decimals", [0, 8])
def test_detection_agrees_with_scikit_learn_on_large_and_tied_scores(decimals):
    generator = np.random.default_rng(0)
    known, outliers = (
        generator.normal(mean, 4, n).round(decimals) for mean, n in ((30, 300), (36, 170))
    )
    is_outlier, scores = np.arange(470) >= 300, np.concatenate([known, outliers])

    found = {name: each["value"] for name, each in ood.detection(known, outliers, 0).items()}

    accepted, kept, _ = roc_curve(~is_outlier, -scores, drop_intermediate=False)
    assert found == pytest.approx(
        {
            "auroc": roc_auc_score(is_outlier, scores),
            "aupr": average_precision_score(is_outlier, scores),
            "fpr95": accepted[np.argmax(kept >= 0.95)],
        }
    )


def test_the_area_under_the_drawn_curve_is_the_auroc():
    generator = np.random.default_rng(0)
    known, outliers = generator.normal(0, 1, 900).round(2), generator.normal(1, 1, 300).round(2)

    alarms, caught = ood.roc(known, outliers)

    assert (alarms[0], caught[0], alarms[-1], caught[-1]) == (0, 0, 1, 1)
    assert auc(alarms, caught) == pytest.approx(ood.auroc(known, outliers)["value"], abs=1e-3)


def test_the_interval_holds_the_true_auroc():
    generator, truth = np.random.default_rng(0), norm.cdf(2 / np.sqrt(2))

    figures = [
        ood.auroc(generator.normal(0, 1, 200), generator.normal(2, 1, 100)) for _ in range(500)
    ]

    assert 0.92 <= np.mean([each["low"] <= truth <= each["high"] for each in figures]) <= 0.98


def test_a_backwards_score_is_not_flipped():
    assert ood.auroc(np.arange(10.0) + 20, np.arange(10.0))["value"] == 0


def test_a_perfect_ranking_of_few_rows_is_still_uncertain():
    found = ood.detection(np.arange(10.0), np.arange(10.0) + 20, 0)

    assert found["auroc"]["low"] < 0.8 and found["fpr95"]["high"] > 0.2


def test_an_empty_set_is_undefined_and_says_why():
    found = ood.detection(np.arange(5.0), np.array([]), 0)["auroc"]

    assert found["value"] is None and "no rows" in found["undefined"]
