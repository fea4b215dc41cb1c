"""The voters that learn from a pool, and the choice of rows, against plain implementations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.neighbors import NearestNeighbors
from torch.nn.functional import normalize, one_hot
from torch.testing import assert_close

from uqtool.heads.base import FitData
from uqtool.heads.core.folds import make_folds
from uqtool.heads.pool import space
from uqtool.heads.pool.choosing import choose, in_scope
from uqtool.heads.pool.space import Pool
from uqtool.heads.pool.voters import Voters, _Sums
from uqtool.heads.pool.votes import Unlabelled, forecast, with_votes
from uqtool.heads.vbll.fit import fit_vbll

CLASSES, WIDTH = 8, 64


def clusters(rows, seed=0, strength=0.55):
    means = strength * torch.randn(CLASSES, WIDTH, generator=torch.Generator().manual_seed(99))
    labels = torch.arange(rows) % CLASSES
    noise = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed))
    return means[labels] + noise, labels


def problem(rows, seed=0, **shape):
    x, labels = clusters(rows, seed, **shape)
    pool = Pool(clusters(800, seed + 50, **shape)[0], tabular=False)
    return FitData(
        task="classification",
        features=x,
        targets=labels,
        classes=CLASSES,
        unlabelled=Unlabelled(pool),
    )


def test_the_voters_are_scikit_learns_ridge_and_discriminant():
    x, labels = (each.double() for each in clusters(160))
    y = one_hot(labels.long()).double()
    sums = _Sums(y.sum(dim=0), y.T @ x, x.T @ x)

    ridge, gaussian = sums.ridge(3.0), sums.gaussian(0.3)

    expected = Ridge(3.0).fit(x, y)
    np.testing.assert_allclose(ridge, np.c_[expected.coef_, expected.intercept_], atol=1e-6)
    expected = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.3).fit(x, labels)
    np.testing.assert_allclose(gaussian[:, :-1], expected.coef_, atol=1e-5)
    np.testing.assert_allclose(gaussian[:, -1], expected.intercept_ + np.log(CLASSES), atol=1e-4)


def test_the_coordinates_keep_nearly_what_principal_components_do(monkeypatch):
    monkeypatch.setattr(space, "COMPONENTS", 12)
    x = normalize(clusters(500)[0])

    pool = Pool(x, tabular=False)

    kept = (x @ normalize(pool.projection.weight).T).var(dim=0).sum()
    assert kept > 0.93 * PCA(12).fit(x).explained_variance_.sum()
    assert pool.rows.square().sum(dim=1).mean() == pytest.approx(1, abs=1e-4)


def test_the_graph_is_that_of_all_the_rows_at_once():
    pool = Pool(clusters(90)[0], tabular=False)
    labelled = pool.coordinates(clusters(15, seed=1)[0])

    graph = pool.graph(labelled).to_dense()

    nodes = torch.cat([labelled, pool.rows])
    nearest = NearestNeighbors(n_neighbors=10, metric="cosine").fit(nodes).kneighbors()[1]
    links = np.zeros((105, 105))
    np.put_along_axis(links, nearest, np.arange(1, 11) ** -0.5, axis=1)
    links = np.sqrt(links * links.T) + (links + links.T) / 4
    np.testing.assert_allclose(graph, links / links.sum(axis=1, keepdims=True), atol=1e-6)


def test_a_pool_lowers_the_nll_of_new_rows_and_held_out_rows_foretell_it():
    (new, truth), figures = clusters(2000, seed=9), []
    for data in (problem(48, seed) for seed in range(4)):
        plain = fit_vbll(data)
        votes, fit = with_votes(data, plain)
        voted = votes(plain.head(new), votes.logits(new)) if votes else plain.head(new)
        held_out = fit.held_out.nll(data.targets[fit.held_out_rows])
        figures.append([x.mean() for x in (plain.head(new).nll(truth), voted.nll(truth), held_out)])

    alone, with_pool, held_out = np.mean(figures, axis=0)
    assert with_pool < 0.7 * alone and held_out > 0.8 * with_pool


def test_held_out_votes_know_nothing_of_labels_that_are_noise():
    data = problem(160, strength=0)
    pool, folds = data.unlabelled.pool, make_folds(data)
    voters = Voters(pool, pool.coordinates(data.features), data.targets, CLASSES, None)

    votes = voters.cross_fitted(folds)[0]

    truth = data.targets[torch.cat([each.held_out for each in folds])]
    assert (votes.argmax(dim=1) == truth[:, None]).double().mean(dim=0).max() < 0.22
    assert with_votes(data, fit_vbll(data))[0] is None


def test_the_forecast_is_near_what_more_labels_buy():
    data, new = (
        replace(problem(96, strength=0.35), unlabelled=Unlabelled()),
        clusters(2000, 9, 0.35),
    )
    more = problem(196, strength=0.35)

    found = forecast(data, torch.ones(96, dtype=torch.bool))

    before, after = (float(fit_vbll(x).head(new[0]).nll(new[1]).mean()) for x in (data, more))
    assert found["low"] < 1 - after / before < found["high"] < 0.5


def test_the_lazy_choice_is_the_greedy_one():
    z, weights = clusters(120)[0], torch.rand(120, generator=torch.Generator().manual_seed(0))
    cosines, expected = (normalize(z) @ normalize(z).T).clamp_min(0), [0, 1]
    for _ in range(12):
        covered = cosines.maximum(cosines[expected].amax(dim=0)) @ weights
        expected.append(int(covered[20:].argmax()) + 20)

    assert choose(z, torch.arange(20, 120), torch.tensor([0, 1]), weights, 12) == expected[2:]


def test_rows_like_those_of_no_class_lose_their_weight():
    z, labels = clusters(400, strength=1)
    z, asked = normalize(z), torch.arange(80)

    found = in_scope(z, torch.ones(400), asked[labels[:80] > 0], asked[labels[:80] == 0])

    assert found[80:][labels[80:] == 0].mean() < 0.4 < 0.85 < found[80:][labels[80:] > 0].mean()


def test_a_rows_votes_do_not_depend_on_its_batch():
    data = problem(48)
    votes, new = with_votes(data, fit_vbll(data))[0], clusters(9, seed=3)[0]

    assert_close(votes.logits(new)[4:5], votes.logits(new[4:5]), atol=1e-4, rtol=1e-4)
