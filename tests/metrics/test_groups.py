"""Intervals on related rows."""

import numpy as np
import pytest
from scipy import stats

from tests.metrics.simulated import frame_of, model
from uqtool.metrics.classification import statistics
from uqtool.metrics.detection import auroc
from uqtool.metrics.estimates import Statistic, bootstrap, share
from uqtool.metrics.summary import summarise


def width(figure):
    return figure["high"] - figure["low"]


def test_a_mean_gets_students_interval_on_the_groups_means():
    generator, groups = np.random.default_rng(0), np.arange(200) // 8
    values = generator.normal(size=25)[groups] + generator.normal(size=200)
    mean = Statistic.mean(values)

    found = mean.estimate(bootstrap({"mean": mean}, 0, groups)["mean"], groups)

    expected = stats.ttest_1samp(values.reshape(25, 8).mean(axis=1), 0).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected), abs=0.05)


@pytest.mark.parametrize("concentration", [0.3, 3, 300])
def test_a_share_of_unequal_groups_is_inside_its_interval_95_times_in_100(concentration):
    generator, inside = np.random.default_rng(0), 0
    for _ in range(400):
        groups = np.repeat(np.arange(30), generator.geometric(0.15, 30))
        rates = generator.beta(0.7 * concentration, 0.3 * concentration, 30)
        found = share(generator.random(len(groups)) < rates[groups], groups)
        inside += found["low"] <= 0.7 <= found["high"]

    assert 0.92 <= inside / 400 <= 0.99


def test_copies_narrow_no_metrics_interval():
    logits, labels = model(400, seed=0)
    source = np.tile(np.arange(400), 9)
    frames = frame_of(2 * logits, labels), frame_of(2 * logits[source], labels[source])

    once = summarise({"m": frames[0]}, statistics, 0).metrics["m"]
    many = summarise({"m": frames[1]}, statistics, 0, source).metrics["m"]

    for metric in once:
        assert width(many[metric]) == pytest.approx(width(once[metric]), rel=0.2), metric


def test_copies_do_not_narrow_aurocs_interval():
    known, strange = np.random.default_rng(0).normal([[0], [1]], size=(2, 200))
    source = np.tile(np.arange(200), 9)

    many = auroc(known[source], strange[source], (source, source))

    assert width(many) == pytest.approx(width(auroc(known, strange)), rel=0.03)


def test_a_mean_of_losses_on_two_groups_has_no_negative_end():
    statistic, groups = Statistic.mean(np.repeat([0.1, 3.0], 5)), np.repeat([0, 1], 5)

    found = statistic.estimate(bootstrap({"loss": statistic}, 0, groups)["loss"], groups)

    assert found["low"] == 0 and found["high"] > 3
