from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal, norm
from sklearn.linear_model import BayesianRidge, Ridge

from tests.heads.problems import lines
from uqtool.heads.core.folds import make_folds
from uqtool.heads.core.ridge import RidgePath
from uqtool.heads.predictions import GaussianPrediction
from uqtool.heads.vbll.regression import fit_regression
from uqtool.sampling import Relations

FLAT = 1e8  # prior variance that stands for the intercept's flat prior


@pytest.mark.parametrize(("rows", "width"), [(60, 5), (12, 30)])
def test_matches_the_exact_conjugate_posterior(rows, width):
    data, new = lines(rows, width), lines(7, width, seed=1).features.double()
    fit = fit_regression(data)
    prediction = fit.head(new)
    design, query = (
        torch.nn.functional.pad(x.double(), (0, 1), value=1) for x in (data.features, new)
    )

    for target, ridge in enumerate(fit.details["ridge"]):
        noise = fit.details["noise_std"][target] ** 2
        prior = torch.diag(torch.tensor([ridge] * width + [0.0], dtype=torch.float64))
        inverse = torch.linalg.inv(design.T @ design + prior)

        mean = query @ inverse @ design.T @ data.targets[:, target]
        torch.testing.assert_close(prediction.mean[:, target], mean, atol=1e-6, rtol=1e-6)
        variance = noise * (query @ inverse @ query.T).diagonal()
        torch.testing.assert_close(prediction.epistemic[:, target], variance, atol=0, rtol=1e-6)


def test_the_evidence_matches_the_gaussian_marginal_and_monte_carlo():
    data = lines(8, width=2, targets=1, noise=1.5)
    path = RidgePath(data)
    x, y = data.features.double().numpy(), data.targets.numpy()[:, 0]
    ours, marginal, sampled = [], [], []

    for ridge in torch.tensor([[0.3], [3.0], [30.0]], dtype=torch.float64):
        noise = float(path.noise_variance(ridge))
        prior = noise / float(ridge)
        ours.append(-float(path.negative_log_evidence(ridge)))
        covariance = prior * x @ x.T + FLAT + noise * np.eye(8)
        marginal.append(multivariate_normal(cov=covariance).logpdf(y))
        residuals = y - np.random.default_rng(0).normal(0, prior**0.5, (400_000, 2)) @ x.T
        # Integrating the flat intercept out centres the residuals and removes one dimension.
        likelihood = np.exp(-8 * residuals.var(axis=1) / (2 * noise)) / noise**3.5
        sampled.append(np.log(likelihood.mean()))

    np.testing.assert_allclose(np.diff(ours), np.diff(marginal), atol=1e-4)
    np.testing.assert_allclose(np.diff(ours), np.diff(sampled), atol=0.03)


def test_agrees_with_bayesian_ridge():
    data, new = lines(400, targets=1), lines(20, targets=1, seed=1).features
    peer = BayesianRidge().fit(data.features.double().numpy(), data.targets.numpy()[:, 0])
    mean, std = peer.predict(new.double().numpy(), return_std=True)

    prediction = fit_regression(data).head(new)

    np.testing.assert_allclose(prediction.mean[:, 0], mean, atol=1e-3)
    np.testing.assert_allclose(prediction.std[:, 0], std, rtol=0.01)


def test_each_target_is_fitted_as_if_alone():
    data = lines(80)
    data = replace(data, targets=data.targets * torch.tensor([1.0, 1e6]) + torch.tensor([0, 1e9]))

    together = fit_regression(data).head(data.features)
    alone = fit_regression(replace(data, targets=data.targets[:, 1:])).head(data.features)

    torch.testing.assert_close(together.mean[:, 1:], alone.mean)
    torch.testing.assert_close(together.std[:, 1:], alone.std, rtol=1e-5, atol=0)


def test_held_out_means_are_those_of_a_refit_without_the_row():
    data = lines(25, targets=1)
    fit = fit_regression(data)
    x, y = data.features.double().numpy(), data.targets.numpy()[:, 0]

    refit = Ridge(alpha=fit.details["ridge"][0]).fit(x[1:], y[1:])

    assert float(fit.held_out.mean[0, 0]) == pytest.approx(refit.predict(x[:1])[0])


def test_fewer_rows_than_features_is_reported():
    assert "split" in fit_regression(lines(12, width=30)).warnings[0]
    assert not fit_regression(lines(60)).warnings


def test_gaussian_scores_match_scipy_and_sampling():
    one = torch.ones(1, 1, dtype=torch.float64)
    prediction = GaussianPrediction(mean=one, aleatoric=3 * one, epistemic=one)
    first, second = np.random.default_rng(0).normal(1, 2, (2, 400_000))

    assert prediction.nll(4 * one).item() == pytest.approx(-norm(1, 2).logpdf(4))
    assert prediction.cdf(4 * one).item() == pytest.approx(norm(1, 2).cdf(4))
    assert [end.item() for end in prediction.interval(0.9)] == pytest.approx(
        norm(1, 2).interval(0.9)
    )
    crps = np.abs(first - 4).mean() - np.abs(first - second).mean() / 2
    assert prediction.crps(4 * one).item() == pytest.approx(crps, abs=0.01)


def test_with_groups_the_held_out_errors_are_those_of_a_refit_without_each_fold():
    data = replace(lines(90, targets=1), relations=Relations(groups=np.arange(90) // 3))
    x, y = data.features.double().numpy(), data.targets.numpy()

    residuals, _ = RidgePath(data).held_out(torch.tensor([2.0], dtype=torch.float64))

    slow = [
        y[f.held_out] - Ridge(2.0).fit(x[f.train], y[f.train]).predict(x[f.held_out]).reshape(-1, 1)
        for f in make_folds(data)
    ]
    np.testing.assert_allclose(residuals, np.concatenate(slow), atol=1e-8)
