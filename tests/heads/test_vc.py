from dataclasses import replace

import pytest
import torch
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal

from benchmarks.heads_checks import discriminator_kl, latent_kl
from tests.heads.problems import blobs
from uqtool.heads.vc import fit_vc
from uqtool.options.heads import HeadSettings


def fit(data, **settings):
    return fit_vc(replace(data, settings=HeadSettings(max_steps=20, **settings)))


@pytest.fixture(scope="module")
def head():
    return fit(blobs(200)).head


def test_the_discriminators_estimate_tracks_the_exact_kl():
    figures = discriminator_kl()

    assert figures["estimated"] == pytest.approx(figures["exact"], abs=0.06)


def test_the_kl_term_brings_the_latents_closer_to_their_priors_than_the_ablations_do():
    full = latent_kl("full")

    assert full < 0.75 * latent_kl("no-discriminator")
    assert full < 0.5 * latent_kl("softmax")


def test_the_output_is_bayes_rule_and_the_score_is_the_latent_density(head):
    features = blobs(7, seed=1).features
    latents = head.encoder(head.scaler(features)).double()
    means, deviations = head.priors.means.double(), (head.priors.log_variances.double() / 2).exp()
    priors = Independent(Normal(means, deviations), 1)
    mixture = MixtureSameFamily(Categorical(torch.ones(4).double()), priors)

    prediction = head(features)

    tempered = head.calibration.inverse_temperature * priors.log_prob(latents[:, None])
    torch.testing.assert_close(prediction.log_probs, tempered.log_softmax(dim=1))
    torch.testing.assert_close(prediction.ood_score, -mixture.log_prob(latents))


def test_the_drawn_latent_space_puts_each_class_on_its_prior(head):
    new = blobs(2000, seed=1)

    space = head.latent_space(new.features)

    for k in range(4):
        points = space.points[new.targets == k]
        assert torch.cdist(points.mean(dim=0)[None], space.centres).argmin() == k
        assert 0.3 < points.T.cov().trace() / space.covariances[k].trace() < 3


@pytest.mark.parametrize("objective", ["full", "no-discriminator", "softmax"])
def test_two_classes_get_a_plane_under_every_objective(objective):
    data = blobs(100, classes=2)

    result = fit(data, vc_objective=objective)

    assert result.head.latent_space(data.features[:1]).points.shape == (1, 2)
    assert result.held_out.nll(data.targets[result.held_out_rows]).mean() < 0.4


def test_the_latent_width_may_exceed_the_features():
    head = fit(blobs(60, width=3), latent_width=5, hidden_units=7).head

    assert head.priors.means.shape == (4, 5) and head.encoder.mixing.shape == (7, 5)
