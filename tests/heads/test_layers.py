from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal, t
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import linear, pad

from benchmarks.heads_checks import gradient_variances, linear_rows
from tests.heads.problems import blobs, lines
from uqtool.errors import FitError
from uqtool.heads.base import FitData
from uqtool.heads.core.solvers import Draws, descend
from uqtool.heads.predictions import StudentPrediction
from uqtool.heads.vbll.fit import fit_vbll
from uqtool.heads.vbll.hidden.classifier import relu_moments
from uqtool.heads.vbll.hidden.layers import KNOTS, Warper, gaussian_kl
from uqtool.heads.vbll.hidden.readout import INTERCEPT_RIDGE, evidence
from uqtool.heads.vbll.hidden.trained import NetworkTrainer
from uqtool.options.heads import HeadSettings

CPU = torch.device("cpu")


def curved(rows, seed, classes=0):
    draws = Draws(seed, CPU)
    x = draws.normal(rows, 3)
    y = x[:, 0] * x[:, 1] + 0.1 * draws.normal(rows)
    targets = (y > 0).long() if classes else y.double()[:, None]
    task = "classification" if classes else "regression"
    return FitData(task=task, features=x, targets=targets, classes=classes, tabular=True)


def nll(fit, new):
    return fit.head(new.features).nll(new.targets).mean()


def test_the_collapsed_term_is_the_gaussian_marginal_likelihood():
    data = lines(12, width=4, targets=1)
    design, y = pad(data.features.double(), (0, 1), value=1), data.targets
    kernel = (design / torch.tensor([0.7] * 4 + [INTERCEPT_RIDGE])) @ design.T + torch.eye(12)
    noise = float(y.T @ kernel.inverse() @ y) / 11

    loss = evidence(design, y, torch.ones(12).double(), torch.tensor(0.7).double().log()).loss

    # The flat intercept's own prior density is left out.
    flat = np.log(2 * np.pi * noise / INTERCEPT_RIDGE) / 2
    expected = multivariate_normal(cov=noise * kernel.numpy()).logpdf(y[:, 0]) + flat
    assert -float(loss) == pytest.approx(expected, abs=1e-4)


def test_the_handwritten_gradient_of_the_evidence_matches_finite_differences():
    data, weights = lines(9, width=3), torch.tensor([1, 0.2, 0, 1, 1, 0.5, 1, 1, 2]).double()
    inputs = data.features.double().requires_grad_(), torch.tensor(-0.5).double().requires_grad_()

    assert torch.autograd.gradcheck(
        lambda x, ridge: evidence(pad(x, (0, 1), value=1), data.targets, weights, ridge).loss,
        inputs,
    )


def test_the_layers_kl_matches_torch():
    mean, log_deviation = Draws(0, CPU).normal(2, 10)

    expected = kl_divergence(Normal(mean, log_deviation.exp()), Normal(0, 1))

    torch.testing.assert_close(gaussian_kl(mean, log_deviation), expected)


def test_collapsing_the_last_layer_lowers_the_gradient_variance_and_keeps_its_mean():
    figures = gradient_variances()

    assert figures["collapsed"] < figures["last layer sampled"] / 2
    assert figures["gap in means, in standard errors"] < 2


def test_the_moments_of_a_relu_match_monte_carlo():
    mean, variance = torch.tensor([-1.0, 0, 0.5, 9, -9]), torch.tensor([1.0, 4, 0.1, 1, 0])
    samples = (mean + variance.sqrt() * Draws(0, CPU).normal(200_000, 5)).relu()

    moments = torch.stack(relu_moments(mean, variance))

    expected = torch.stack([samples.mean(dim=0), samples.var(dim=0)])
    torch.testing.assert_close(moments, expected, atol=0.015, rtol=0)


def test_a_warp_keeps_the_order_and_starts_as_the_identity():
    x = Draws(0, CPU).normal(500, 2).double().sort(dim=0).values
    x = (x - x.mean(dim=0)) / x.std(dim=0)
    warper, bends = Warper(x), Draws(1, CPU).normal(2, KNOTS).double()

    assert (warper.freeze(bends)(3 * x).diff(dim=0) > 0).all()
    torch.testing.assert_close(warper.freeze(bends)(x), warper(bends))
    torch.testing.assert_close(warper(0 * bends), x, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("hidden", "classes"),
    [("auto", 0), ("auto", 2), ("trained", 0), ("variational", 0), ("variational", 2)],
)
def test_a_hidden_layer_learns_what_a_linear_head_cannot(hidden, classes):
    data, new = curved(250, 0, classes), curved(1000, 1, classes)
    settings = HeadSettings(hidden=hidden, hidden_units=24, max_steps=100, noise="gaussian")

    layered = fit_vbll(replace(data, settings=settings))

    plain = fit_vbll(replace(data, settings=HeadSettings(hidden="none", noise="gaussian")))
    assert layered.details["hidden"] != "none"
    assert nll(layered, new) < nll(plain, new) - 0.25


def test_a_linear_table_keeps_the_linear_head_and_trains_no_network():
    steps, settings = [], HeadSettings(hidden_units=32)
    data = replace(lines(200), tabular=True, settings=settings, progress=steps.append)

    assert fit_vbll(data).details["hidden"] == "none"
    assert not any(step.startswith("trained layer") for step in steps)


def trained_networks(x, y):
    masks = torch.arange(len(x)) >= torch.tensor([[20], [0]])  # one fold, and all the rows
    data = FitData(task="regression", features=x, targets=y, settings=HeadSettings(hidden_units=8))
    trainer = NetworkTrainer(data, x, y, masks)
    descend(trainer.loss, trainer.rates(), 5, "networks", lambda step: None)
    return trainer


def test_the_stored_layer_is_the_network_that_was_trained():
    data = curved(60, 0)
    x = data.features.double()
    trainer = trained_networks(x, data.targets)

    design = trainer.snapshot()[-1].layer(x)

    inner = linear(data.features, trainer.inner[-1, :-1].T, trainer.inner[-1, -1]).relu()
    hidden = linear(inner, trainer.weight[-1].T, trainer.bias[-1, 0]).relu()
    torch.testing.assert_close(design[-1, :, 3:-1].float(), hidden)


def test_a_folds_networks_learn_nothing_from_its_held_out_rows():
    data = curved(60, 0)
    moved = data.targets + 5 * (torch.arange(60) < 20)[:, None]

    plain, other = (trained_networks(data.features.double(), y) for y in (data.targets, moved))

    torch.testing.assert_close(other.weight[:2], plain.weight[:2])
    assert not torch.allclose(other.weight[2:], plain.weight[2:])


@pytest.mark.parametrize(("outliers", "noise"), [(0.0, "gaussian"), (0.1, "student-t")])
def test_held_out_rows_choose_the_noise(outliers, noise):
    assert fit_vbll(linear_rows(torch.ones(4), 300, 0, outliers)).details["noise"] == noise


def test_a_variational_layer_does_not_collapse_on_few_rows():
    data, new = blobs(100, 200, 10, separation=0.3), blobs(1000, 200, 10, separation=0.3, seed=1)
    settings = HeadSettings(hidden="variational", hidden_units=16, max_steps=50)

    assert nll(fit_vbll(replace(data, settings=settings)), new) < nll(fit_vbll(data), new) + 0.1


def test_student_t_scores_match_scipy_and_sampling():
    one = torch.ones(1, 1, dtype=torch.float64)
    prediction = StudentPrediction(mean=one, aleatoric=6 * one, epistemic=2 * one, dof=4 * one)
    reference = t(4, 1, 2)
    first, second = reference.rvs((2, 400_000), random_state=0)

    assert prediction.std.item() == pytest.approx(reference.std())
    assert prediction.nll(4 * one).item() == pytest.approx(-reference.logpdf(4))
    assert prediction.cdf(4 * one).item() == pytest.approx(reference.cdf(4))
    assert prediction.quantile(0.9).item() == pytest.approx(reference.ppf(0.9))
    crps = np.abs(first - 4).mean() - np.abs(first - second).mean() / 2
    assert prediction.crps(4 * one).item() == pytest.approx(crps, abs=0.01)


def test_a_descent_that_diverges_says_so():
    point = torch.ones(1)

    with pytest.raises(FitError, match="toy head diverged at step"):
        descend(lambda step: point.log().sum(), [([point], 1.0)], 50, "toy head", lambda step: None)
