"""Thresholds and the drift test hold their rates, against closed forms and MAPIE."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from scipy.special import expit

from benchmarks import promises
from uqtool.decisions.reference import estimate_mix
from uqtool.decisions.selection import RiskController, fewest_rows, highest_safe_score
from uqtool.metrics.drift import drift, score_check


@pytest.mark.parametrize("rows", [28, 29, 100, 1000])
def test_the_recall_threshold_is_the_last_order_statistic_that_is_safe(rows):
    found = highest_safe_score(np.arange(rows, dtype=float), 0.9)

    # The share of positives below the k-th smallest follows a beta distribution.
    safe = [k for k in range(rows) if stats.beta(k + 1, rows - k).sf(0.1) <= 0.05]
    assert found == max(safe, default=None) and (found is None) == (rows < fewest_rows(0.1))


def test_the_recall_threshold_is_mapies():
    scores, labels = promises.rare_class(3000, np.random.default_rng(0))
    p = expit(scores)

    theirs = promises.mapie_threshold(p, labels, "recall", 0.9, np.sort(p[labels]) * (1 - 1e-9))[0]

    # MAPIE rounds n times the rate of misses up, and in floating point that can add one miss.
    ours = highest_safe_score(p[labels], 0.9)
    assert 0 <= (p[labels] < ours).sum() - (p[labels] < theirs).sum() <= 1


@pytest.mark.parametrize("sharpness", [0.5, 1, 3])
def test_precision_holds_however_miscalibrated_the_model_is(sharpness):
    rates = []
    for seed in range(200):
        scores, labels = promises.rare_class(3000, np.random.default_rng(seed))
        cut = RiskController(scores, ~labels, expit(-sharpness * scores)).lowest_safe_score(0.3)
        rates.append(promises.true_rates(min(cut, 1e3)))

    recall, precision = np.transpose(rates)
    assert (precision < 0.7).mean() <= 0.05 and recall.mean() > 0.25


@pytest.mark.parametrize(("reference", "batch"), [(100, 5000), (2000, 30), (500, 500)])
def test_an_unchanged_batch_rarely_trips_and_a_tail_of_outliers_does(reference, batch):
    generator = np.random.default_rng(0)

    def trips(outliers):
        usual, new = generator.normal(size=reference), generator.normal(size=batch)
        check = score_check(usual, new + 5 * (np.arange(batch) < outliers * batch), (None, None))
        return drift({"": check}, batch, 0.05)[""]["low"] > 0

    assert np.mean([trips(0) for _ in range(300)]) <= 0.05
    assert np.mean([trips(0.2) for _ in range(30)]) > 0.9


def test_the_class_mix_is_the_posterior_mode():
    generator = np.random.default_rng(0)
    p = expit(2 * generator.normal(2.0 * (generator.random(500) < 0.8)) - 2)

    mix = estimate_mix(
        torch.tensor(np.column_stack([1 - p, p])).log(), torch.full((2,), 0.5).double()
    )

    best = optimize.minimize_scalar(
        lambda x: -np.log(x * p + (1 - x) * (1 - p)).sum() - np.log(x * (1 - x)),
        bounds=(0.01, 0.99),
    )
    assert float(mix[1]) == pytest.approx(best.x, abs=1e-4)
