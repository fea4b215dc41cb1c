import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import pad, softplus

from uqtool.heads.base import FitData
from uqtool.heads.binary.fit import BIAS_VARIANCE, BinaryBound, View, best_of, calibrated, fit_layer
from uqtool.heads.binary.head import Platt, fit_logistic
from uqtool.heads.core.folds import held_out_rows, make_folds


def problem(rows=400, width=4, labels=3, signal=1.0):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, width, generator=generator)
    logits = signal * x @ torch.randn(width, labels, generator=generator) - 1
    return x, logits, (torch.rand(rows, labels, generator=generator) < logits.sigmoid()).float()


def test_the_logistic_regression_is_scikit_learns_on_standardised_inputs():
    x, _, y = problem()
    x = x.double() * torch.tensor([1, 100, 0.01, 5]) + 7
    scaled = (x - x.mean(dim=0)) / x.std(dim=0, correction=0)

    found = fit_logistic(x, y[:, 0])(x)[:, 0]

    expected = LogisticRegression(tol=1e-9).fit(scaled, y[:, 0]).decision_function(scaled)
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_the_probe_is_scikit_learns_for_each_label():
    x, _, y = problem()

    found = BinaryBound(pad(x, (0, 1), value=1), y, 0 * y, is_bayesian=False).solve(0.3)

    for label in range(3):
        expected = LogisticRegression(C=0.3, tol=1e-9).fit(x, y[:, label])
        np.testing.assert_allclose(found.mean[label, :-1], expected.coef_[0], atol=0.01)


def test_the_posterior_minimises_the_bound_as_torch_writes_it():
    x, logits, y = problem(60)
    z, prior = pad(x, (0, 1), value=1), torch.tensor([2, 2, 2, 2, BIAS_VARIANCE])
    m, log_d = (torch.zeros(3, 5, requires_grad=True) for _ in range(2))
    optimiser = torch.optim.LBFGS([m, log_d], max_iter=300, line_search_fn="strong_wolfe")

    def bound():
        optimiser.zero_grad()
        mean, normal = logits / 2 + z @ m.T, torch.distributions.Normal
        kl = torch.distributions.kl_divergence(
            normal(m, (log_d / 2).exp()), normal(0, prior.sqrt())
        )
        value = (softplus(mean + z.square() @ log_d.exp().T / 2) - y * mean).sum() + kl.sum()
        value.backward()
        return value

    optimiser.step(bound)
    found = BinaryBound(z, y, logits / 2).solve(2)

    np.testing.assert_allclose(found.mean, m.detach(), atol=0.02)
    np.testing.assert_allclose(found.variance, log_d.detach().exp(), rtol=0.05)


def test_platt_scaling_undoes_each_labels_own_distortion_and_never_turns_a_ranking_round():
    _, logits, y = problem(20_000)
    distorted = logits * torch.tensor([3, 0.5, -1]) + torch.tensor([1, -1, 0])

    platt = Platt.fit(distorted, y)

    np.testing.assert_allclose(
        platt(distorted)[:, :2].sigmoid(), logits[:, :2].sigmoid(), atol=0.03
    )
    assert platt(distorted)[:, 2].sigmoid().numpy() == pytest.approx(
        float(y[:, 2].mean()), abs=1e-3
    )


@pytest.mark.parametrize(("signal", "is_kept"), [(1.0, False), (0.0, True)])
def test_the_baseline_is_kept_unless_the_features_say_more(signal, is_kept):
    x, _, y = problem(labels=1, signal=signal)
    data = FitData(task="regression", features=x, targets=y)
    blind = fit_logistic(0 * x, y[:, 0])

    layer = fit_layer(data, View.last_layer(data, unit_length=False), None)
    best = best_of(calibrated(data, lambda _: blind), [layer])

    assert ("kept_baseline" in best.details) == is_kept == (best.head().posterior is None)


def test_new_rows_get_the_held_out_rows_confidence_where_features_outnumber_rows():
    x, _, y = problem(rows=3200, width=600, labels=1, signal=0)
    y = (y * (x[:, :1] > -0.5)).float()
    x[:, :20] += 0.6 * y
    data = FitData(task="regression", features=x[:200], targets=y[:200])

    fit = fit_layer(data, View.last_layer(data, unit_length=True), None)

    new = fit.head()(x[200:], {}).logits.sigmoid()
    held_out = fit.logits.sigmoid()[y[held_out_rows(make_folds(data))] == 0]
    assert float(new[y[200:] == 0].mean()) == pytest.approx(float(held_out.mean()), abs=0.02)
