import math

import numpy as np
import pytest
import torch
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

from tests.metrics.simulated import model
from uqtool.decisions.held_out import HeldOut, prediction_sets
from uqtool.decisions.policy import Decisions, Policy
from uqtool.errors import InputError
from uqtool.heads.predictions import ClassPrediction, GaussianPrediction


def gaussian(mean):
    mean = torch.as_tensor(mean)[:, None]
    return GaussianPrediction(mean=mean, aleatoric=torch.ones_like(mean))


def test_sets_agree_with_mapie():
    x, y = (each.numpy() for each in model(900, seed=0, sharpness=1.5))
    estimator = LogisticRegression().fit(x[:300], y[:300])
    peer = SplitConformalClassifier(estimator, 0.9, "lac").conformalize(x[300:600], y[300:600])
    held, new = (
        ClassPrediction(log_probs=torch.tensor(estimator.predict_log_proba(each)))
        for each in (x[300:600], x[600:])
    )

    sets = prediction_sets(
        new, HeldOut.of_rows(held, torch.tensor(y[300:600])).quantile(0.9)
    ).numpy()

    # MAPIE may round the rank up once more, which moves the quantile past one held-out row.
    theirs = peer.predict_set(x[600:])[1][:, :, 0]
    assert (sets != theirs).mean() < 0.005 and not (sets & ~theirs).any()


def test_intervals_agree_with_mapie():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(600, 2))
    y = x.sum(axis=1) + generator.standard_t(3, 600)
    estimator = LinearRegression().fit(x[:200], y[:200])
    peer = SplitConformalRegressor(estimator, 0.9).conformalize(x[200:400], y[200:400])
    held_out = HeldOut.of_rows(
        gaussian(estimator.predict(x[200:400])), torch.tensor(y[200:400, None])
    )

    ends = gaussian(estimator.predict(x[400:])).within(held_out.quantile(0.9))

    np.testing.assert_allclose(torch.cat(ends, dim=1), peer.predict_interval(x[400:])[1][:, :, 0])


def test_coverage_holds_over_repeated_splits_for_an_overconfident_model():
    covered = []
    for seed in range(300):
        logits, labels = model(249, seed, sharpness=1.5)
        held, new = (ClassPrediction.from_logits(3 * each) for each in (logits[:49], logits[49:]))
        sets = prediction_sets(new, HeldOut.of_rows(held, labels[:49]).quantile(0.9))
        covered.append(float(sets.gather(1, labels[49:, None]).double().mean()))

    assert np.mean(covered) == pytest.approx(0.9, abs=0.008)


def test_answered_rows_err_within_the_target():
    logits, labels = model(100_000, seed=999)
    top, predicted = logits.log_softmax(dim=1).max(dim=1)
    errors = []
    for seed in range(40):
        held_logits, held_labels = model(1500, seed)
        threshold = (
            HeldOut.of_rows(ClassPrediction.from_logits(held_logits), held_labels)
            .ranking("combined")
            .lowest_safe_score(0.1)
        )
        errors.append(float((predicted != labels)[top.exp() >= threshold].double().mean()))

    assert np.mean(np.array(errors) <= 0.1) >= 0.95 and np.mean(errors) > 0.05


def test_too_few_rows_promise_nothing():
    logits, labels = model(20, seed=0)
    held_out = HeldOut.of_rows(ClassPrediction.from_logits(logits), labels)

    assert held_out.ranking("combined").lowest_safe_score(0.01) == math.inf
    with pytest.raises(InputError, match="needs 99 held-out rows"):
        _ = Policy(Decisions(coverage=0.99), [], False, held_out, None).rules
