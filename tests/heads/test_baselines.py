from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression, RidgeCV
from torch.nn.functional import cross_entropy

from tests.heads.problems import blobs, lines
from uqtool.heads.base import Linear
from uqtool.heads.baselines import fit_baselines, point_estimate, solve_logistic
from uqtool.heads.core.calibration import fit_calibration
from uqtool.heads.core.coordinates import Block
from uqtool.heads.core.folds import held_out_rows, make_folds
from uqtool.heads.predictions import ClassPrediction


def calibrated_logits(rows=3000, classes=5):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(rows, classes, generator=generator).double()
    return logits, torch.multinomial(logits.softmax(dim=1), 1, generator=generator)[:, 0]


@pytest.mark.parametrize("factor", [1e-4, 1, 3, 1e4])
def test_the_temperature_undoes_any_scale(factor):
    logits, labels = calibrated_logits()

    plain = fit_calibration(logits, labels).inverse_temperature.item()
    scaled = fit_calibration(logits * factor, labels).inverse_temperature.item()

    assert plain == pytest.approx(1, abs=0.06)
    assert scaled * factor == pytest.approx(plain, rel=1e-5)


def test_temperature_and_frequency_term_match_a_general_optimiser():
    logits, labels = calibrated_logits(400)
    counts = torch.tensor([300, 60, 20, 10, 10])
    logits = 3 * logits + 2 * counts.log()

    def objective(point):
        nll = cross_entropy(point[0] * logits + point[1] * counts.log(), labels)
        return float(nll) + (point[1] - 1) ** 2 / 800

    best = minimize(objective, [1, 0], method="Nelder-Mead", tol=1e-9).x

    torch.testing.assert_close(
        fit_calibration(logits, labels, counts)(logits).softmax(dim=1),
        (best[0] * logits + best[1] * counts.log()).softmax(dim=1),
        atol=1e-4,
        rtol=0,
    )


def test_logits_that_point_the_wrong_way_get_a_small_positive_scale():
    logits, labels = calibrated_logits()

    assert 0 < fit_calibration(-logits, labels).inverse_temperature < 1e-2


def test_a_model_with_no_mistakes_gets_a_finite_temperature_that_does_not_hurt():
    labels = torch.arange(40) % 2
    own = Linear(weight=20 * torch.eye(2), bias=torch.zeros(2))
    data = replace(blobs(40, classes=2), features=torch.eye(2)[labels], own_head=own)

    original, scaled = fit_baselines(data)

    assert scaled.details["temperature"] > 0.1
    assert (scaled.head(data.features).nll(labels) <= original(data.features).nll(labels)).all()


def test_nll_is_computed_in_log_space():
    prediction = ClassPrediction.from_logits(torch.tensor([[120.0, 0.0]], dtype=torch.bfloat16))

    assert prediction.nll(torch.tensor([1])).item() == 120


def test_the_logistic_solver_matches_scikit_learn():
    data = blobs(200)
    peer = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-10, max_iter=1000)
    peer.fit(data.features.double().numpy(), data.targets.numpy())

    blocks = [Block(data.features.double(), data.targets)]
    weights = solve_logistic(blocks, 0.5, torch.zeros(4, 12).double(), 1e-6)

    np.testing.assert_allclose(weights, peer.coef_, atol=0.01)


@pytest.mark.parametrize("tabular", [False, True])
def test_the_probe_acts_on_raw_features(tabular):
    data, new = replace(blobs(400), tabular=tabular), blobs(2000, seed=1)
    peer = LogisticRegression(C=0.3).fit(data.features.numpy(), data.targets.numpy())

    nll = cross_entropy(point_estimate(data).layer(new.features), new.targets)

    peer_logits = torch.tensor(peer.decision_function(new.features.numpy()))
    assert nll < cross_entropy(peer_logits, new.targets) + 0.01


def test_the_ridge_probe_matches_scikit_learn():
    data = lines(40, width=15, targets=1, noise=3)
    x = data.features.double()
    peer = RidgeCV(alphas=np.logspace(-3, 3, 400)).fit(x.numpy(), data.targets.numpy()[:, 0])

    np.testing.assert_allclose(point_estimate(data).layer(x)[:, 0], peer.predict(x), atol=0.05)


def test_three_rows_a_class_make_three_folds_that_each_keep_the_classes_level():
    data = blobs(60, classes=20)

    counts = [data.targets[fold.train].bincount().tolist() for fold in make_folds(data)]

    assert counts == [[2] * 20] * 3


def test_folds_hold_out_each_row_once_but_never_the_only_row_of_a_class():
    labels = torch.tensor([0] * 30 + [1] * 2 + [2])
    folds = make_folds(replace(blobs(33), targets=labels, classes=3))

    assert sorted(held_out_rows(folds).tolist()) == list(range(32))
    for fold in folds:
        assert sorted([*fold.train.tolist(), *fold.held_out.tolist()]) == list(range(33))
        assert set(labels[fold.train].tolist()) == {0, 1, 2}
