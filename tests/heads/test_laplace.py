from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from tests.heads.problems import blobs, lines
from uqtool.heads.base import Linear
from uqtool.heads.baselines import point_estimate
from uqtool.heads.laplace import Curvature, fit_laplace_classifier, fit_laplace_regression
from uqtool.options.heads import HeadSettings

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def with_own_head(data, **settings):
    mode = point_estimate(data).layer
    own = Linear(weight=mode.weight.float(), bias=mode.bias.float())
    return replace(data, own_head=own, settings=HeadSettings(**settings))


def package_fit(data, likelihood, structure, **options):
    package = pytest.importorskip("laplace")
    layer = nn.Linear(*data.own_head.weight.shape[::-1])
    layer.load_state_dict(data.own_head.state_dict())
    model = nn.Sequential(nn.Identity(), layer)
    peer = package.Laplace(model, likelihood, "last_layer", structure, **options)
    targets = data.targets if data.classes else data.targets.float()
    peer.fit(DataLoader(TensorDataset(data.features, targets), batch_size=64))
    return peer


@pytest.mark.parametrize("precision", [0.3, 20.0])
def test_probabilities_agree_with_laplace_torch(precision):
    data, new = with_own_head(blobs(100), prior_precision=precision), blobs(9, seed=1).features
    peer = package_fit(data, "classification", "kron", prior_precision=precision)

    probs = fit_laplace_classifier(data).head(new).log_probs.exp()

    torch.testing.assert_close(probs.float(), peer(new, link_approx="probit"), atol=1e-5, rtol=0)


def test_the_prior_maximises_the_marginal_likelihood_of_laplace_torch():
    data = with_own_head(blobs(100))
    peer = package_fit(data, "classification", "kron")

    best = Curvature(data.features, torch.arange(100), data.own_head, None).evidence_precision()

    lower, ours, higher = (
        peer.log_marginal_likelihood(torch.tensor([best * factor])) for factor in (0.95, 1, 1.05)
    )
    assert ours > lower and ours > higher


def test_regression_agrees_with_laplace_torch():
    data, new = lines(200, targets=1), lines(9, seed=1).features
    # Our intercept has a flat prior, which a weak one matches.
    data = with_own_head(data, prior_precision=0.5)
    fit = fit_laplace_regression(data)
    noise = fit.details["noise_std"][0]
    peer = package_fit(data, "regression", "full", prior_precision=0.5, sigma_noise=noise)

    mean, variance = peer(new)

    torch.testing.assert_close(fit.head(new).mean.float(), mean)
    torch.testing.assert_close(fit.head(new).epistemic.float(), variance[:, 0], atol=0, rtol=2e-3)


def test_the_factors_give_the_variance_of_the_expanded_kronecker_product():
    data, new = with_own_head(blobs(50, width=5, classes=3)), blobs(4, width=5, seed=1).features
    x, logits = data.features.double(), data.own_head(data.features).double()
    by_bias = torch.autograd.functional.hessian(
        lambda bias: cross_entropy(logits + bias, data.targets), torch.zeros(3).double()
    )
    weight_covariance = (torch.kron(by_bias, x.T @ x) + 2 * torch.eye(15)).inverse()
    bias_covariance = (50 * by_bias + 2 * torch.eye(3)).inverse()
    jacobians = torch.stack([torch.kron(torch.eye(3), row[None]) for row in new]).double()
    expected = jacobians @ weight_covariance @ jacobians.mT + bias_covariance

    variance = Curvature(data.features, torch.arange(50), data.own_head, None).variance(2.0)(new)

    torch.testing.assert_close(variance, expected.diagonal(dim1=1, dim2=2).float())


def test_few_rows_a_class_do_not_leave_it_underconfident():
    data, new = (blobs(rows, 40, classes=20, seed=rows) for rows in (80, 2000))

    confidence, labels = fit_laplace_classifier(data).head(new.features).log_probs.exp().max(dim=1)

    assert abs(confidence.mean() - (labels == new.targets).double().mean()) < 0.1
