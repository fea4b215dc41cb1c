"""The forest against LightGBM's own predictions, and the pool against known truths."""

from dataclasses import replace

import lightgbm
import numpy as np
import pytest
import torch

from uqtool.decisions.held_out import HeldOut
from uqtool.heads.base import FitData, TreeInputs
from uqtool.heads.trees.baseline import fit_boosted, suits_trees
from uqtool.heads.trees.boosting import SETTINGS, as_forest
from uqtool.heads.trees.fit import fit_default
from uqtool.heads.trees.forest import Bins
from uqtool.options.heads import HeadSettings
from uqtool.sampling import Relations


def as_data(x, y, **more):
    classifies = y.dtype == np.int64
    return FitData(
        task="classification" if classifies else "regression",
        features=torch.tensor(x),
        targets=torch.tensor(y if classifies else y.reshape(len(y), -1)),
        classes=int(y.max()) + 1 if classifies else 0,
        tabular=True,
        tree_inputs=TreeInputs(np.eye(x.shape[1]), np.zeros(x.shape[1], dtype=np.int64)),
        settings=HeadSettings(max_steps=30),
        **more,
    )


def fitted(data, hidden_units=32):
    data = data.with_settings(hidden_units=hidden_units)
    return fit_default(replace(data, boosted=fit_boosted(data)))


@pytest.mark.parametrize("classes", [1, 3])
def test_the_tensors_give_what_lightgbm_does_with_gaps_and_categories(classes):
    generator = np.random.default_rng(0)
    x = np.column_stack([generator.normal(size=(1500, 3)), generator.integers(40, size=1500)])
    is_gap = generator.random((1500, 2)) < 0.2
    is_gap[:1000, 1] = False  # the second column has gaps only in new rows
    signal = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + np.cos(7 * x[:, 3]) + 2 * is_gap[:, 0]
    x[:, :2][is_gap] = -1e250
    x[-20:, 3] = 40  # a category that no fitting row has
    bins = Bins.fit(torch.tensor(x[:1000]), TreeInputs(np.eye(4), np.array([0, 0, 0, 41])))
    cells = bins(torch.tensor(x)).T.double().numpy()
    cells[:, :2][is_gap] = np.nan
    y = signal if classes == 1 else np.digitize(signal, [0, 1])
    objective = {"objective": "l2" if classes == 1 else "multiclass", "num_class": classes}
    rows = lightgbm.Dataset(cells[:1000], y[:1000], categorical_feature=[3])
    booster = lightgbm.train(SETTINGS | objective | {"num_threads": 1}, rows, 30)

    found = as_forest(bins, [[booster.dump_model()["tree_info"]]], classes)(torch.tensor(x))

    assert "||" in str(booster.dump_model())
    expected = booster.predict(cells, raw_score=True).reshape(1500, -1)
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-5)


def test_cuts_part_whole_numbers_and_show_no_cell():
    generator = np.random.default_rng(0)
    x = np.column_stack([generator.normal(size=90), np.arange(90) % 4, np.ones(90)])

    bins = Bins.fit(torch.tensor(x), TreeInputs(np.eye(3), np.zeros(3, dtype=np.int64)))

    assert bins(torch.tensor(x))[1].tolist() == (1 + x[:, 1]).tolist()
    ordered = np.sort(x[:, 0])
    assert bins.sizes[0] == 2 + 90 // 5
    assert not np.isin(bins.cuts[0], [*ordered, *(ordered[1:] + ordered[:-1]) / 2]).any()


def test_trees_find_steps_that_a_layer_smooths_over():
    generator = np.random.default_rng(0)
    x = generator.uniform(0, 6, (4000, 2))
    chance = np.where(np.floor(x[:, 0]) % 2, 0.9, 0.1)
    y = (generator.random(4000) < chance).astype(np.int64)

    fit = fitted(as_data(x[:1000], y[:1000]), hidden_units=0)  # the layer at its full size

    entropy = -(0.9 * np.log(0.9) + 0.1 * np.log(0.1))
    nll = fit.head(torch.tensor(x[1000:])).nll(torch.tensor(y[1000:])).mean()
    assert fit.details["trees_share"] > 0.5 and nll < entropy + 0.06


def test_trees_are_dropped_where_a_line_is_the_truth():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(190, 4))

    fit = fitted(as_data(x, x.sum(axis=1) + generator.normal(0, 0.1, 190)))

    assert fit.head.kind == "vbll-regression"


def test_intervals_are_narrow_where_the_noise_is_and_cover_there_too():
    generator = np.random.default_rng(0)
    x = generator.uniform(-1, 1, (6000, 3))
    is_calm = np.abs(x[:, 1]) < 0.5
    y = np.sign(x[:, 0]) + generator.normal(0, np.where(is_calm, 0.1, 0.6))
    data = as_data(x[:1000], y[:1000])

    fit = fitted(data)

    quantile = HeldOut.of_rows(fit.held_out, data.targets[fit.held_out_rows]).quantile(0.9)
    low, high = (each[:, 0].numpy() for each in fit.head(torch.tensor(x)).within(quantile))
    new = np.arange(6000) >= 1000
    for rows in (is_calm & new, ~is_calm & new):
        assert ((low <= y) & (y <= high))[rows].mean() == pytest.approx(0.9, abs=0.045)
    assert np.median((high - low)[~is_calm]) > 4 * np.median((high - low)[is_calm])


def test_mostly_zero_amounts_keep_their_chance_of_zero_and_their_mean():
    generator = np.random.default_rng(0)
    x = generator.uniform(0, 4, (5000, 2))
    mean = np.where(np.floor(x[:, 0]) % 2, 10.0, 2.0)
    y = (generator.random(5000) < 0.4) * generator.gamma(4, mean / 4)

    fit = fitted(as_data(x[:1000], y[:1000]))

    found = fit.head(torch.tensor(x[1000:]))
    assert "or zero" in fit.details["noise"] and float(found.positive.mean()) == pytest.approx(
        0.4, abs=0.05
    )
    assert np.abs(found.mean[:, 0].numpy() - 0.4 * mean[1000:]).mean() < 0.7


def test_each_target_has_trees_of_its_own_and_a_row_one_result():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(190, 2))
    y = np.column_stack([np.sign(x[:, 0]), 100 * np.sign(x[:, 1])]) + generator.normal(
        0, 0.05, x.shape
    )
    head, new = fitted(as_data(x, y)).head, torch.tensor([[1.0, -1], [-1, 1]]).double()

    found = head(new)

    np.testing.assert_allclose(found.mean, [[1, -100], [-1, 100]], rtol=0.1)
    np.testing.assert_allclose(head(new[1:]).std, found.std[1:], rtol=1e-6)


def test_with_dated_rows_no_fold_looks_ahead_and_the_last_rows_are_fitted_too():
    x = np.column_stack([np.arange(400.0), np.arange(400) % 2])
    data = as_data(x, x[:, 1] + 3 * (x[:, 0] >= 380) - 1, relations=Relations(None, x[:, 0]))
    with_a_category = TreeInputs(np.eye(2), np.array([0, 2]))

    fit = fit_boosted(replace(data, tree_inputs=with_a_category)).fit

    assert fit.held_out.mean.max() < 0.1
    assert fit.head(torch.tensor([[399.0, 1]])).mean > 2


def test_tables_past_the_limits_get_no_trees():
    x = np.zeros((200, 2))

    assert suits_trees(as_data(x, np.arange(200) % 30))
    assert not suits_trees(as_data(x, np.arange(200) % 31))
    assert not suits_trees(as_data(np.zeros((200, 1001)), np.arange(200) % 2))
