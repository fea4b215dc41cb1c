import math
from dataclasses import replace

import pytest
import torch
from torch.distributions import Normal, kl_divergence

from benchmarks.heads_checks import linear_gaussian, outlying_targets, sparse_weights, two_modes
from tests.heads.problems import blobs, lines
from uqtool.heads.core.solvers import Draws
from uqtool.heads.diffusion.classifier import fit_diffusion_classifier
from uqtool.heads.diffusion.regression import fit_diffusion_regression
from uqtool.heads.diffusion.sampler import PriorNetwork, Sampler
from uqtool.heads.vbll.regression import fit_regression
from uqtool.options.heads import HeadSettings

CPU = torch.device("cpu")


def test_the_sampler_is_the_controlled_sde_and_its_kl_is_the_sum_over_transitions():
    paths, m, v = 40_000, torch.tensor([1.0, -0.5]), torch.tensor([0.04, 0.5])
    sampler = Sampler(m.view(1, 1, 1, 2), v.sqrt().view(1, 1, 1, 2), 5, Draws(0, CPU))
    sampler.score.second += Draws(1, CPU).normal(32, 2) / 4
    sampler.score.embedding += Draws(2, CPU).normal(4, 1, 1, 1, 32) / 2
    sampler.draws = Draws(3, CPU)

    latents, kl = sampler.sample(paths)

    # The slow form: every transition of ω, as the prior's times the guide's message from the end.
    draws, omega, expected, marginal = Draws(3, CPU), torch.zeros(paths, 2), 0, None
    for step, a in enumerate(sampler.step_sizes):
        c, extra = math.prod(1 - later for later in sampler.step_sizes[step + 1 :]), 1 / v - 1
        variance = 1 / (1 / a + c * extra / (1 + extra * (1 - c)))
        prior = Normal(math.sqrt(1 - a) * omega, math.sqrt(a))
        mean = variance * (prior.mean / a + math.sqrt(c) * m / v / (1 + extra * (1 - c)))
        if marginal is not None:
            state = ((omega - marginal.mean) / marginal.stddev).view(1, 1, paths, 1, 2)
            mean = mean + variance.sqrt() * sampler.score(state, step - 1).view(paths, 2)
        expected += kl_divergence(Normal(mean, variance.sqrt()), prior).sum(dim=1).mean()
        omega = mean + variance.sqrt() * draws.antithetic(paths, 1, 2)[:, 0]
        marginal = Normal(math.sqrt(c) * m, (1 - c + c * v).sqrt())

    torch.testing.assert_close(latents.view(paths, 2), omega, atol=1e-4, rtol=1e-4)
    assert float(kl.mean()) == pytest.approx(float(expected), abs=0.04)
    # The network's share of the KL is far above that tolerance, so leaving it out would show.
    assert expected > kl_divergence(Normal(m, v.sqrt()), Normal(0, 1)).sum() + 0.2


def test_the_generator_is_odd_and_increasing_with_unit_variance():
    generator = PriorNetwork(1, CPU, learned=True)
    generator.gains += 2 + Draws(0, CPU).normal(1, 6, 1) / 2
    latents = Draws(1, CPU).normal(1, 200_000).sort().values

    weights = generator(latents)[:, :-1]

    assert (weights.diff() > -1e-5).all()
    torch.testing.assert_close(generator(-latents)[:, :-1], -weights)
    assert float(weights.var()) == pytest.approx(1, abs=0.1)
    assert weights.pow(4).mean() > 6


@pytest.mark.parametrize(("from_prior", "steps"), [(False, 150), (True, 600)])
def test_a_linear_generator_recovers_the_exact_posterior_and_evidence(from_prior, steps):
    figures = linear_gaussian(from_prior=from_prior, steps=steps)

    assert figures["mean error, in deviations"] < 0.1
    assert figures["deviation error"] < 0.05
    assert figures["covariance error"] < 0.1
    assert abs(figures["evidence - bound"]) < 0.1


def test_the_score_network_closes_part_of_the_gap_that_a_diagonal_guide_leaves():
    guide_alone, with_network = (
        linear_gaussian(from_prior=False, eigenbasis=False, diffusion_steps=count, steps=150)
        for count in (1, 8)
    )

    assert 0 < with_network["evidence - bound"] < 0.7 * guide_alone["evidence - bound"]


def test_the_learned_prior_does_not_collapse_the_posterior():
    data, new = lines(150, targets=1), lines(200, targets=1, seed=1).features
    settings = HeadSettings(max_steps=100, diffusion_steps=4, noise="gaussian")

    sampled = fit_diffusion_regression(replace(data, settings=settings)).head(new)

    exact = fit_regression(data).head(new)
    ratios = (sampled.epistemic / sampled.aleatoric) / (exact.epistemic / exact.aleatoric)
    assert 0.7 < ratios.mean() < 1.3


def test_it_clearly_beats_the_gaussian_head_on_sparse_weights():
    figures = sparse_weights(diffusion_steps=1)

    assert figures["diffusion"] < figures["vbll"] - 0.7


def test_on_outliers_the_student_t_noise_does_the_work_and_not_the_prior():
    figures = outlying_targets(diffusion_steps=1, max_steps=150)

    assert figures["diffusion"] == pytest.approx(figures["vbll"], abs=0.05)
    assert figures["vbll"] < figures["vbll with gaussian noise"] - 1


def test_several_guides_find_both_modes():
    figures = two_modes(guides=8, diffusion_steps=2)

    assert figures["near +2"] > 0.35 and figures["near -2"] > 0.35


def test_the_classifier_takes_a_learned_prior_and_stores_the_samples_asked_for():
    settings = HeadSettings(weight_prior="learned", weight_samples=9, max_steps=10)
    data = replace(blobs(120), settings=settings)

    fit = fit_diffusion_classifier(data)

    assert fit.head.samples.weights.shape == (13, 4, 9)
    assert fit.held_out.nll(data.targets[fit.held_out_rows]).mean() < 0.8
