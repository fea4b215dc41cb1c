import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.metrics import brier_score_loss, log_loss, precision_score, recall_score
from torchmetrics.functional.classification import (
    binary_calibration_error,
    multiclass_calibration_error,
)

from tests.metrics.simulated import frame_of, model
from uqtool.metrics import calibration, classification
from uqtool.metrics.estimates import Statistic, bootstrap, proportion
from uqtool.metrics.summary import summarise


def test_scores_agree_with_scikit_learn_and_torchmetrics():
    logits, labels = model(800, seed=0)
    probabilities = (2 * logits).softmax(dim=1)
    frame = frame_of(2 * logits, labels)

    found = {name: each.value for name, each in classification.statistics(frame).items()}

    assert found["nll"] == pytest.approx(log_loss(labels, probabilities))
    by_class = (brier_score_loss(labels == k, probabilities[:, k]) for k in range(10))
    assert found["brier"] == pytest.approx(sum(by_class))
    ece = multiclass_calibration_error(probabilities, labels, 10, n_bins=15)
    assert found["ece"] == pytest.approx(float(ece), abs=1e-6)
    by_class = classification.per_class(frame, list("abcdefghij")).values()
    for name, reference in (("recall", recall_score), ("precision", precision_score)):
        expected = reference(labels.numpy(), frame["prediction"], average=None)
        assert [each[name]["value"] for each in by_class] == pytest.approx(expected)


def test_classwise_ece_is_the_mean_of_each_classes_own_and_adds_over_batches():
    logits, labels = model(600, seed=1)
    probabilities = (1.5 * logits).softmax(dim=1)
    halves = zip(probabilities.chunk(2), labels.chunk(2), strict=True)

    sums = sum(calibration.classwise_sums(*half) for half in halves)

    each = [binary_calibration_error(probabilities[:, k], labels == k, 15) for k in range(10)]
    assert calibration.classwise_ece(sums, 600)["value"] == pytest.approx(np.mean(each), abs=1e-6)


def test_the_ends_of_the_range_fall_in_the_outer_bins():
    confidence = np.array([0.95, 1.0])
    bins = calibration.equal_width_bins(confidence, 10)

    assert calibration.ece(confidence, np.array([True, False]), bins).value == pytest.approx(0.475)
    assert calibration.equal_width_bins(np.zeros(1)) == 0


def test_a_confident_mistake_is_neither_infinite_nor_clipped():
    assert frame_of(torch.tensor([[120.0, 0.0]]), torch.tensor([1]))["nll"] == pytest.approx(120)


def test_the_noise_floor_is_what_a_perfect_model_shows():
    figures = [
        classification.statistics(frame_of(*model(872, seed)))["ece"].interval(1)
        for seed in range(100)
    ]

    values, floors = ([each[key] for each in figures] for key in ("value", "noise_floor"))
    assert np.mean(floors) == pytest.approx(np.mean(values), rel=0.08)


@pytest.mark.parametrize("scale", [1, 1.3, 2])
def test_the_interval_holds_the_true_ece(scale):
    def measured(rows, seed):
        logits, labels = model(rows, seed)
        return classification.statistics(frame_of(scale * logits, labels))["ece"].interval(1)

    truth = 0 if scale == 1 else measured(200_000, 999)["value"]
    figures = [measured(500, seed) for seed in range(200)]

    assert np.mean([each["low"] <= truth <= each["high"] for each in figures]) >= 0.94


def test_aurc_is_the_mean_risk_at_each_rows_threshold():
    generator = np.random.default_rng(0)
    confidence = generator.random(300).round(1)
    correct = generator.random(300) < confidence

    expected = np.mean([1 - correct[confidence >= each].mean() for each in confidence])
    assert classification.aurc(confidence, correct).value == pytest.approx(expected)


def test_the_interval_of_aurc_stops_at_zero():
    statistic = classification.aurc(np.linspace(0.4, 1, 600), np.arange(600) != 1)

    found = statistic.estimate(bootstrap({"aurc": statistic}, 0)["aurc"])

    assert found["low"] == 0 < found["value"]


def test_the_bootstrap_of_aurc_spreads_as_fresh_samples_do():
    samples = [classification.statistics(frame_of(*model(500, s)))["aurc"] for s in range(150)]

    resampled = [bootstrap({"aurc": each}, 0)["aurc"].std() for each in samples[:10]]
    assert np.mean(resampled) == pytest.approx(np.std([each.value for each in samples]), rel=0.2)


def test_tied_rows_score_the_same_in_any_order():
    logits, labels = model(400, seed=2)
    order = torch.randperm(400, generator=torch.Generator().manual_seed(0))
    frame = frame_of(logits, labels)
    frame["confidence"] = frame["confidence"].round(1)
    shuffled = {name: values[order] for name, values in frame.items()}

    first, second = (classification.statistics(each) for each in (frame, shuffled))
    assert {k: s.value for k, s in first.items()} == pytest.approx(
        {k: s.value for k, s in second.items()}
    )


@pytest.mark.parametrize("hits", [0, 7, 40])
def test_proportions_have_wilsons_interval(hits):
    expected = binomtest(hits, 40).proportion_ci(method="wilson")
    found = proportion(hits, 40)

    assert (found["low"], found["high"]) == pytest.approx(tuple(expected), abs=1e-6)


def test_the_bootstrap_of_a_mean_has_its_standard_error():
    values = np.random.default_rng(0).normal(size=400)

    draws = bootstrap({"mean": Statistic.mean(values)}, seed=0)["mean"]

    assert draws.std() == pytest.approx(values.std() / 20, rel=0.08)


def test_pairing_finds_a_difference_that_the_two_intervals_hide():
    logits, labels = model(1000, seed=3)
    frames = {"fitted": frame_of(logits, labels), "other": frame_of(1.4 * logits, labels)}

    metrics, differences = summarise(
        frames | {"same": frames["fitted"]}, classification.statistics, seed=0
    )

    assert metrics["fitted"]["nll"]["high"] > metrics["other"]["nll"]["low"]
    assert differences["other"]["nll"]["outcome"] == "better"
    assert differences["same"]["nll"]["outcome"] == "indistinguishable"


def test_of_two_calibrated_models_neither_wins_on_ece():
    """The less accurate one shows more ECE, all of it noise."""

    def calibrated(separation, labels, chance):
        evidence = separation * np.eye(10)[labels] + chance.normal(size=(len(labels), 10))
        return frame_of(torch.from_numpy(separation * evidence), torch.from_numpy(labels))

    outcomes = []
    for chance in map(np.random.default_rng, range(10)):
        labels = chance.integers(10, size=500)
        frames = {"sharp": calibrated(5, labels, chance), "blunt": calibrated(2, labels, chance)}
        differences = summarise(frames, classification.statistics, seed=0).differences
        outcomes.append(differences["blunt"]["ece"]["outcome"])

    assert outcomes.count("indistinguishable") >= 9


def test_a_clearly_miscalibrated_model_loses_on_ece():
    logits, labels = model(2000, seed=3)
    frames = {"fitted": frame_of(logits, labels), "other": frame_of(3 * logits, labels)}

    differences = summarise(frames, classification.statistics, seed=0).differences

    assert differences["other"]["ece"]["outcome"] == "better"


def test_a_score_that_is_not_finite_is_undefined():
    frame = frame_of(*model(50, seed=0))
    frame["nll"][3] = np.nan

    assert (
        summarise({"fitted": frame}, classification.statistics, 0)[0]["fitted"]["nll"]["value"]
        is None
    )
