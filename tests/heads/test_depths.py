from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.kernel_ridge import KernelRidge
from torch.testing import assert_close

from benchmarks.heads_runs import out_of_fold
from uqtool.decisions.held_out import prediction_sets
from uqtool.heads.base import FitData, Linear
from uqtool.heads.core.folds import make_folds
from uqtool.heads.depth import fusion as evidence
from uqtool.heads.depth.candidates import Depths, Extra
from uqtool.heads.depth.fit import fit_with_depths
from uqtool.heads.depth.fusion import Fusion, unit
from uqtool.heads.depth.head import BlockWidths, DepthHead
from uqtool.heads.depth.second import Mix
from uqtool.heads.depth.second_fit import Examples, Ridge, fit_mix
from uqtool.heads.predictions import entropy
from uqtool.heads.registry import METHODS
from uqtool.heads.vbll.discriminative import fit_discriminative
from uqtool.heads.vbll.fit import fit_vbll
from uqtool.heads.vbll.generative import fit_generative
from uqtool.options.heads import HeadSettings
from uqtool.sampling import Relations

WIDTH = 24
LAYOUT = BlockWidths(widths=torch.tensor([WIDTH] * 3))


class World:
    """Four blocks, the last layer first, each of which tells the classes apart by its strength."""

    def __init__(self, strengths=(0.2, 0, 0.6, 0), classes=4, seed=0):
        self.generator, self.classes = torch.Generator().manual_seed(seed), classes
        gains = torch.tensor(strengths).repeat_interleave(WIDTH)
        self.means = self.normal(classes, 4 * WIDTH) * gains

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def rows(self, count, noise=1.0):
        labels = torch.arange(count) % self.classes
        x = 2 + self.means[labels] + noise * self.normal(count, 4 * WIDTH)
        return x[:, :WIDTH], {"depths": x[:, WIDTH:]}, labels

    def problem(self, count, names=None):
        last, layers, labels = self.rows(count)
        data = FitData(
            task="classification",
            features=last,
            layers=layers,
            targets=labels,
            classes=self.classes,
        )
        noisy = torch.cat([last, layers["depths"]], dim=1)
        noisy = noisy + 2 * self.normal(count, 1) * self.normal(count, 4 * WIDTH)
        copies = Extra(noisy[:, :WIDTH], noisy[:, WIDTH:], torch.arange(count))
        kinds = torch.arange(count)[:, None] // self.classes
        if names is not None:
            names = Extra(2 + names[:, :WIDTH], 2 + names[:, WIDTH:], torch.arange(self.classes))
        return data, Depths(layout=LAYOUT, copies=copies, kinds=kinds, names=names)

    def fit(self, count, names=None):
        data, depths = self.problem(count, names)
        return fit_with_depths(data, fit_vbll, depths)


def nll(fit, rows):
    return float(fit.head.read(*rows[:2]).nll(rows[2]).mean())


def test_the_weights_maximise_the_evidence(monkeypatch):
    monkeypatch.setattr(evidence, "ROUNDS", 300)
    world = World((0.3, 0.15, 0.5, 0.2))
    last, layers, labels = world.rows(120)
    blocks = [unit(each - 2) for each in LAYOUT(last, layers["depths"])]
    y = np.eye(4)[labels] - 0.25

    def negative_log_evidence(logs):
        *weights, noise = np.exp(logs)
        kernel = sum(w * (x @ x.T).double().numpy() for w, x in zip(weights, blocks, strict=True))
        kernel = kernel + noise * np.eye(120) + y.var()
        return 4 * np.linalg.slogdet(kernel)[1] + (y * np.linalg.solve(kernel, y)).sum()

    best = np.exp(minimize(negative_log_evidence, np.full(5, -3.0)).x[:4])

    np.testing.assert_allclose(
        evidence.block_weights(blocks, labels), best / best.sum(), atol=0.015
    )


def test_the_evidence_reads_one_row_of_each_group_and_whole_classes():
    labels = torch.arange(6000) // 60
    data = FitData(task="classification", features=labels[:, None], targets=labels, classes=100)

    rows = evidence.evidence_rows(replace(data, relations=Relations(np.arange(6000) // 3)))

    assert len((rows // 3).unique()) == len(rows) == 1000
    assert set(labels[rows].bincount().tolist()) == {0, 20}


def test_fusing_few_rows_loses_no_inner_product_and_no_length():
    world, weights = World(), torch.tensor([0.5, 0, 0.3, 0.2])
    old, new = (LAYOUT(last, layers["depths"]) for last, layers, _ in map(world.rows, (30, 9)))

    fusion, known = Fusion.fit(old, weights, rank=64)

    assert_close(
        fusion(new) @ known.T, fusion.scaler(new) @ fusion.scaler(old).T, atol=2e-3, rtol=0
    )
    assert_close(fusion(new).norm(dim=1), torch.ones(9), atol=2e-3, rtol=0)


def test_the_basis_of_many_rows_keeps_nearly_what_principal_components_do():
    x = World().normal(400, 96) * torch.logspace(0, -1.5, 96)

    fusion, known = Fusion.fit([x], torch.ones(1), rank=24)

    best = torch.linalg.svdvals(fusion.scaler([x]))[:24].square().sum()
    some_rows = (fusion.scaler([x]) @ torch.linalg.qr(fusion.scaler([x])[:24].T).Q).square().sum()
    assert best - known.square().sum() < (best - some_rows) / 3


@pytest.mark.parametrize("name", METHODS)
def test_every_head_gains_from_a_telling_depth_and_is_stored_whole(name):
    world, fitter = World(), METHODS[name]["classification"]
    data, depths = world.problem(260)
    data, test = replace(data, settings=HeadSettings(max_steps=10)), world.rows(400)

    fit = fit_with_depths(data, fitter, depths)

    assert nll(fit, test) < 0.6 * nll(fitter(data), test)
    assert np.argmax(fit.details["depths"]["weights"]) == 2
    assert nll(replace(fit, head=DepthHead.from_tensors(fit.head.state_dict())), test) == nll(
        fit, test
    )


def test_the_last_layer_stays_where_the_depths_add_nothing():
    problems = [World((0.5, 0, 0, 0), seed=seed).problem(300) for seed in range(5)]

    heads = [fit_with_depths(x, fit_discriminative, more).head for x, more in problems]

    # A lead of one standard error can be luck, but then the last layer has nearly all the weight.
    fused = [each.fusion for each in heads if each.fusion is not None]
    assert len(fused) < len(heads) / 2
    assert all(each.scaler.weights[0] > 0.9 for each in fused)


def test_regression_reads_the_depth_that_holds_its_target():
    world = World((0, 0, 0, 0))
    (last, layers, _), (*new, _) = world.rows(150), world.rows(1000)

    def targets(layers):
        x = layers["depths"]
        return (x[:, :3].sum(dim=1) - x[:, 3:6].sum(dim=1) + world.normal(len(x)))[:, None].double()

    data = FitData(task="regression", features=last, layers=layers, targets=targets(layers))
    fit = fit_with_depths(data, fit_vbll, Depths(layout=LAYOUT))

    prediction, wanted = fit.head.read(*new), targets(new[1])
    low, high = prediction.interval(0.9)
    assert (prediction.mean - wanted).std() < 0.55 * wanted.std()
    assert ((low < wanted) & (wanted < high)).double().mean() == pytest.approx(0.9, abs=0.05)


def test_names_help_if_they_mean_something_and_are_dropped_if_not():
    def fitted(names):
        world = World((0.4, 0.3, 0.4, 0.3), classes=20)
        return world.fit(60, names(world.means)), world.rows(1000)

    plain, right, wrong = map(fitted, (lambda _: None, lambda x: x, lambda x: x.roll(1, 0)))

    assert right[0].details["depths"]["names"] and nll(*right) < 0.7 * nll(*plain)
    assert nll(*wrong) == nll(*plain)
    assert right[0].held_out_rows.max() < 60


def test_a_name_is_fitted_in_every_fold_and_never_held_out():
    data = replace(World().problem(44)[0], prior_rows=4, relations=Relations(np.arange(40) // 2))

    for fold in make_folds(data):
        assert fold.train[-4:].tolist() == [40, 41, 42, 43] and fold.held_out.max() < 40


def test_strange_rows_lose_confidence_and_the_added_doubt_is_epistemic():
    world = World()
    fit, noisy = world.fit(400), world.rows(1000, noise=3)
    plain = fit.head.changed(second=None)

    ours, theirs = fit.head.read(*noisy[:2]), plain.read(*noisy[:2])

    assert nll(fit, noisy) < 0.85 * nll(replace(fit, head=plain), noisy)
    assert ours.epistemic.mean() > 1.5 * theirs.epistemic.mean()
    assert_close(ours.aleatoric + ours.epistemic, entropy(ours.log_probs))


def wiped(world, count, start=2 * WIDTH):
    """Damage that takes the most telling block, and leaves the others."""
    last, layers, labels = world.rows(count)
    x = torch.cat([last, layers["depths"]], dim=1)
    x[:, start : start + WIDTH] = 4 * world.normal(count, WIDTH)
    return x[:, :WIDTH], {"depths": x[:, WIDTH:]}, labels


def test_the_second_head_is_right_where_damage_fools_the_first():
    world = World((0.1, 0.45, 1.2, 0.45))
    (data, depths), (last, layers, _) = world.problem(400), wiped(world, 400)
    copies = Extra(last, layers["depths"], torch.arange(400))
    head = fit_with_depths(data, fit_vbll, replace(depths, copies=copies)).head

    def accuracy(head, rows):
        return (head.read(*rows[:2]).log_probs.argmax(dim=1) == rows[2]).double().mean()

    clean, damaged = world.rows(1000), wiped(world, 1000)
    assert accuracy(head, damaged) > accuracy(head.changed(second=None), damaged) + 0.05
    assert accuracy(head, clean) > accuracy(head.changed(second=None), clean) - 0.005


def test_copies_with_another_class_cost_clean_rows_nothing():
    world = World()
    (data, depths), new = world.problem(400), world.rows(2000)
    others = Extra(data.features.roll(1, 0), data.layers["depths"].roll(1, 0), torch.arange(400))

    fits = [fit_with_depths(data, fit_vbll, replace(depths, copies=x)) for x in (others, None)]

    assert nll(fits[0], new) < nll(fits[1], new) + 0.015


def test_the_ridge_is_scikit_learns_on_any_subset_of_its_rows(monkeypatch):
    monkeypatch.setattr("uqtool.heads.depth.second_fit.PRODUCT_ROWS", 16)
    x, labels, is_used = (
        unit(World().normal(60, 30)),
        torch.arange(60) % 4,
        torch.arange(60) % 5 > 0,
    )
    is_copy = torch.arange(60) >= 20

    found = Ridge(x, is_copy, labels, 4).on(is_used)(x)

    targets, ones = np.c_[is_copy, np.eye(4)[labels] - 0.25], np.c_[x, np.ones(60)]
    expected = KernelRidge(alpha=1.5).fit(ones[is_used], targets[is_used]).predict(ones)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_mix_finds_a_known_gate_and_no_other():
    generator = torch.Generator().manual_seed(0)
    usual = torch.tensor([[0.0, 0], [1, 1]]).double()
    slopes = torch.tensor([[0.0, 0], [0.3, 0], [0, 0]]).double()
    known = Mix(usual=usual, offsets=torch.tensor([0, np.log(10)]), slopes=slopes)

    def examples(reach):
        clean, ridge, measures = (torch.randn(3000, n, generator=generator) for n in (5, 5, 2))
        measures[:, 1] += reach * torch.rand(3000, generator=generator)
        found = Examples((3 * clean.double()).log_softmax(dim=1), measures, ridge / 4, ridge[:, 0])
        labels = found.mixed(known).log_probs.exp().multinomial(1, generator=generator)[:, 0]
        return found._replace(labels=labels)

    clean = examples(0)
    found = fit_mix(clean, examples(8), examples(8), clean)

    assert_close(found.slopes, known.slopes, atol=0.04, rtol=0)
    assert float(found.offsets[1].exp()) == pytest.approx(10, rel=0.15)


def test_the_folded_head_is_smaller_and_predicts_as_the_whole_one(monkeypatch):
    world = World((0.2, 0.1, 0.3, 0.1))
    (data, depths), new = world.problem(400), world.rows(500)
    whole = fit_with_depths(data, fit_vbll, depths)
    monkeypatch.setattr("uqtool.heads.depth.folded.COORDINATES", 32)

    small = fit_with_depths(data, fit_vbll, depths)

    assert small.head.fusion is None and whole.head.fusion is not None
    assert_close(
        *(each.head.read(*new[:2]).log_probs.exp() for each in (small, whole)), atol=0.03, rtol=0
    )
    assert nll(small, new) == pytest.approx(nll(whole, new), abs=0.003)
    sizes = [sum(x.nbytes for x in each.head.state_dict().values()) for each in (small, whole)]
    assert sizes[0] < sizes[1] / 3
    restored = replace(small, head=DepthHead.from_tensors(small.head.state_dict()))
    assert nll(restored, new) == nll(small, new)


def test_a_class_that_only_the_models_head_knows_is_not_left_to_the_ridge():
    data, depths = World().problem(120)
    own = Linear(weight=torch.eye(5, WIDTH), bias=torch.zeros(5))

    head = fit_with_depths(replace(data, classes=5, own_head=own), fit_vbll, depths).head

    assert head.fused is None and head.second.classes == 0


def test_the_epistemic_outlier_score_is_the_last_layers():
    world = World()
    data, depths = world.problem(120)
    last, layers, _ = world.rows(20)

    found = fit_with_depths(data, fit_vbll, depths).head.read(last, layers)

    assert_close(found.ood_score, fit_vbll(data).head(last).epistemic)


def test_sets_cover_although_weights_and_temperatures_are_chosen_on_the_same_rows():
    covered = []
    for seed in range(20):
        world = World((0.3, 0.3, 0.3, 0.3), seed=seed)
        data, depths = world.problem(60)
        fit, (*new, labels) = fit_with_depths(data, fit_vbll, depths), world.rows(400)
        quantile = out_of_fold(data, fit).quantile(0.9)
        covered.append(prediction_sets(fit.head.read(*new), quantile)[range(400), labels])

    assert torch.cat(covered).double().mean() > 0.89


def test_held_out_rows_look_as_strange_as_new_ones_when_rows_are_fewer_than_features():
    world = World()
    x, labels = world.normal(260, 400), torch.arange(60) % 4
    fit = fit_vbll(FitData(task="classification", features=x[:60], targets=labels, classes=4))
    folds = make_folds(FitData(task="classification", features=x[:60], targets=labels, classes=4))

    unseen = [
        fit.fold_heads[0].coordinates(rows)[1].mean() for rows in (x[folds[0].held_out], x[60:])
    ]

    assert float(unseen[0] / unseen[1]) == pytest.approx(1, rel=0.1)


def test_rare_classes_own_counts_do_not_flatter_their_held_out_rows():
    gaps = []
    for seed in range(40):
        world = World(seed=seed)
        shares = 0.85 ** torch.arange(20.0)
        labels = shares.multinomial(2100, replacement=True, generator=world.generator)
        x = world.normal(2100, 2)
        data = FitData(task="classification", features=x[:100], targets=labels[:100], classes=20)
        fit, is_known = fit_generative(data), data.class_counts()[labels[100:]] > 0
        new = fit.head(x[100:]).nll(labels[100:])[is_known].mean()
        gaps.append(new - fit.held_out.nll(labels[fit.held_out_rows]).mean())

    assert abs(torch.stack(gaps).mean()) < 0.08
