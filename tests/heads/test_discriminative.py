import math
from dataclasses import replace

import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import cross_entropy

from tests.heads.problems import blobs
from uqtool.errors import InputError
from uqtool.heads.base import Linear
from uqtool.heads.core.coordinates import Block
from uqtool.heads.predictions import ClassPrediction, entropy, softening
from uqtool.heads.vbll.bound import Bound
from uqtool.heads.vbll.discriminative import fit_discriminative
from uqtool.options.heads import HeadSettings

PRIOR = 2.0


@pytest.fixture
def bound():
    data = blobs(30, width=5, classes=3)
    offset = torch.randn(30, 3, generator=torch.Generator().manual_seed(1)).double()
    return Bound([Block(data.features.double() / 2, data.targets, offset)], 3)


def random_posterior(variance):
    generator = torch.Generator().manual_seed(2)
    mean = torch.randn(3, 5, generator=generator).double()
    return mean, variance * (0.5 + torch.rand(3, 5, generator=generator).double())


def kl(mean, variance):
    return kl_divergence(Normal(mean, variance.sqrt()), Normal(0, math.sqrt(PRIOR))).sum()


@pytest.mark.parametrize("variance", [0.01, 0.3])
def test_the_bound_matches_monte_carlo_and_lies_above_the_exact_objective(bound, variance):
    m, d = random_posterior(variance)
    noise = torch.randn(20_000, 3, 5, generator=torch.Generator().manual_seed(3)).double()
    (block,) = bound.blocks
    logits = block.offset + block.z @ (m + d.sqrt() * torch.cat([noise, -noise])).mT
    label_logits = logits.mean(dim=0).gather(1, block.labels[:, None]).sum()

    exact = logits.logsumexp(dim=2).mean(dim=0).sum() - label_logits + kl(m, d)
    jensen = logits.exp().sum(dim=2).mean(dim=0).log().sum() - label_logits + kl(m, d)

    value = bound.evaluate(m, d, PRIOR)[0]
    assert value == pytest.approx(float(jensen), abs=0.2)
    assert 0 < value - exact < 30 * variance * 2


def test_the_gradient_matches_finite_differences(bound):
    m, d = random_posterior(0.3)
    direction = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(4)).double() * 1e-6

    _, *gradients = bound.evaluate(m, d, PRIOR)

    ahead = bound.evaluate(m + direction[0], d * direction[1].exp(), PRIOR)[0]
    behind = bound.evaluate(m - direction[0], d / direction[1].exp(), PRIOR)[0]
    slope = float((torch.stack(gradients) * direction).sum())
    assert (ahead - behind) / 2 == pytest.approx(slope, rel=1e-5)


def test_the_solver_ends_where_the_gradient_vanishes(bound):
    posterior = bound.solve(PRIOR, None, 1e-12)

    _, *gradients = bound.evaluate(posterior.mean, posterior.variance, PRIOR)

    assert torch.stack(gradients).abs().max() < 1e-3


@pytest.mark.parametrize("classes", [2, 10, 150])
def test_the_predictive_and_its_split_match_monte_carlo(classes):
    generator = torch.Generator().manual_seed(0)
    mean = 2.5 * torch.randn(100, classes, generator=generator)
    mean[:, 0] += math.log(classes)
    variance = (0.1 + torch.rand(100, 1, generator=generator)).expand_as(mean)
    draws = mean + variance.sqrt() * torch.randn(1000, 100, classes, generator=generator)
    sampled = draws.softmax(dim=2).mean(dim=0)
    information = entropy(sampled.log()) - entropy(draws.log_softmax(dim=2)).mean(dim=0)

    tau = softening(variance)
    prediction = ClassPrediction.split(mean / tau[:, None], tau)

    assert (prediction.log_probs.exp() - sampled).abs().sum(dim=1).mean() / 2 < 0.04
    assert torch.corrcoef(torch.stack([prediction.epistemic, information]))[0, 1] > 0.95
    assert 0.7 < prediction.epistemic.mean() / information.mean() < 1.3


def test_a_prior_centred_on_the_checkpoint_keeps_classes_that_have_no_rows():
    everything, new = blobs(4000), blobs(1000, seed=1)
    means = torch.stack([everything.features[everything.targets == k].mean(0) for k in range(4)])
    own = Linear(weight=3 * means, bias=-1.5 * means.square().sum(dim=1))
    rows = (everything.targets != 3).nonzero()[:150, 0]
    data = replace(
        everything,
        features=everything.features[rows],
        targets=everything.targets[rows],
        own_head=own,
    )

    centred = fit_discriminative(data)
    zero = fit_discriminative(replace(data, settings=HeadSettings(prior_centre="zero")))

    nll = centred.head(new.features).nll(new.targets).mean()
    assert centred.details["prior_centre"] == "checkpoint"
    assert nll < cross_entropy(own(new.features), new.targets) + 0.02
    assert nll < zero.head(new.features).nll(new.targets).mean() / 2


def test_centring_without_a_head_to_centre_on_is_refused():
    with pytest.raises(InputError, match="--prior-centre"):
        fit_discriminative(replace(blobs(40), settings=HeadSettings(prior_centre="checkpoint")))


def test_skewed_classes_get_their_true_probabilities():
    def skewed(rows, seed):
        data = blobs(rows, classes=2, separation=0.4, seed=seed)
        kept = (data.targets == 0) | (torch.arange(rows) % 30 == 1)
        return replace(data, features=data.features[kept], targets=data.targets[kept])

    new = skewed(20_000, seed=1)

    probs = fit_discriminative(skewed(1500, seed=0)).head(new.features).log_probs.exp()

    assert abs(probs[:, 1].mean() - new.targets.float().mean()) < 0.01
