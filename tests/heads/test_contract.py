"""What every head promises. A head in the table inherits these tests."""

import json
from dataclasses import replace
from functools import cache
from typing import get_args

import numpy as np
import pytest
import safetensors.torch
import torch

from benchmarks.heads_runs import out_of_fold
from tests.heads.problems import blobs, problem
from uqtool.decisions.held_out import HeldOut
from uqtool.heads.baselines import fit_baselines
from uqtool.heads.predictions import ClassPrediction, GaussianPrediction, entropy
from uqtool.heads.registry import KINDS, METHODS, find_fitter
from uqtool.options.heads import HeadName, HeadSettings
from uqtool.sampling import Relations

QUICK = HeadSettings(max_steps=8, diffusion_steps=2, hidden_units=24)
VARIANTS = {
    "vbll random": (replace(QUICK, hidden="random"), METHODS["vbll"]),
    "vbll variational": (replace(QUICK, hidden="variational", hidden_units=8), METHODS["vbll"]),
    "vbll trained": (replace(QUICK, hidden="trained", hidden_units=8), ["regression"]),
    "vbll student-t": (HeadSettings(noise="student-t", hidden="none"), ["regression"]),
}
HEADS = {name: (QUICK, tasks) for name, tasks in METHODS.items()} | VARIANTS
HEADS["auto"] = replace(QUICK, hidden_units=8), METHODS["auto"]  # it tries a variational layer
CASES = [(name, task) for name, (_, tasks) in HEADS.items() for task in tasks]
every_head = pytest.mark.parametrize(("name", "task"), CASES)
# These build on heads that face the same checks, so their further fits wait for `-m slow`.
COMPOSITE = {"auto", *VARIANTS}
every_head_refitted = pytest.mark.parametrize(
    ("name", "task"),
    [pytest.param(n, t, marks=pytest.mark.slow if n in COMPOSITE else ()) for n, t in CASES],
)
every_classifier = pytest.mark.parametrize("name", [n for n, t in CASES if t == "classification"])


def fit_head(name, data):
    return find_fitter(name.split()[0], data.task)(replace(data, settings=HEADS[name][0]))


@cache
def fitted(name, task):
    return fit_head(name, problem(task, 240))


def wide(task, rows, seed=0):
    """Return a problem on which a head does far better on its own rows than on new ones."""
    overlap = {"separation": 0.35} if task == "classification" else {}
    return problem(task, rows, width=40, seed=seed, **overlap)


@cache
def fitted_on_few(name, task):
    return fit_head(name, wide(task, 100))


@cache
def scaled_probe(task):
    return fit_baselines(problem(task, 240))[1].head


def nll(head, data):
    return float(head(data.features).nll(data.targets).mean())


def allowance(name):
    """A hidden layer that is forced on a linear problem costs a little more."""
    return 0.015 if name in METHODS else 0.04


def outputs(prediction):
    if isinstance(prediction, ClassPrediction):
        return prediction.log_probs
    return torch.cat([prediction.mean, *prediction.interval(0.9)], dim=1)


def test_the_option_offers_exactly_the_heads_in_the_table():
    assert set(get_args(HeadName)) == set(METHODS)


@every_head
def test_is_about_as_good_as_a_scaled_probe_on_new_rows(name, task):
    new = problem(task, 2000, seed=1)

    assert nll(fitted(name, task).head, new) < nll(scaled_probe(task), new) + allowance(name)


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("sharpening", [0.5, 1.4])
def test_that_allowance_is_too_small_for_a_miscalibrated_head(task, sharpening):
    new, baseline = problem(task, 2000, seed=1), scaled_probe(task)

    def miscalibrated(features):
        found = baseline(features)
        if task == "classification":
            return ClassPrediction.from_logits(sharpening * found.log_probs)
        return GaussianPrediction(mean=found.mean, aleatoric=(found.std / sharpening).square())

    assert nll(miscalibrated, new) > nll(baseline, new) + allowance("vbll")


@every_head
def test_held_out_predictions_foretell_the_nll_on_new_rows(name, task):
    fit, data = fitted_on_few(name, task), wide(task, 100)
    on_new = nll(fit.head, wide(task, 2000, seed=1))
    optimism = on_new - nll(fit.head, data)  # what a head that saw its held-out rows would show

    held_out = fit.held_out.nll(data.targets[fit.held_out_rows]).mean()

    assert len(fit.held_out_rows.unique()) == len(fit.held_out_rows)
    assert optimism > 0.2 and abs(held_out - on_new) < 0.4 * optimism


@every_head_refitted
def test_copies_of_the_rows_make_it_no_surer(name, task):
    source, new = np.tile(np.arange(100), 4), wide(task, 2000, seed=1)
    data = replace(wide(task, 100).take(source), relations=Relations(groups=source))

    fit = fit_head(name, data)

    quantile = out_of_fold(data, fit).quantile(0.9)
    scores = HeldOut.of_rows(fit.head(new.features), new.targets).nonconformity
    # Taken for independent, these rows give a coverage under 0.76 and cost 0.16 or more.
    assert (scores <= quantile).double().mean() > 0.85
    if name in METHODS:
        assert nll(fit.head, new) < nll(fitted_on_few(name, task).head, new) + 0.05


@every_head
def test_the_same_seed_gives_the_same_head_and_leaves_global_state_alone(name, task):
    data = problem(task, 240)
    state, features = torch.get_rng_state(), data.features.clone()

    again = fit_head(name, data)

    assert torch.equal(outputs(again.head(features)), outputs(fitted(name, task).head(features)))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(data.features, features)


@every_head
def test_a_row_does_not_depend_on_its_batch(name, task):
    head, features = fitted(name, task).head, problem(task, 9, seed=2).features

    alone = torch.cat([outputs(head(row[None])) for row in features])

    torch.testing.assert_close(alone, outputs(head(features)), atol=1e-4, rtol=1e-4)


@every_head
def test_survives_safetensors(name, task):
    fit, features = fitted(name, task), problem(task, 9, seed=2).features
    tensors = {key: value.contiguous().clone() for key, value in fit.head.state_dict().items()}

    loaded = KINDS[fit.head.kind].from_tensors(
        safetensors.torch.load(safetensors.torch.save(tensors))
    )

    torch.testing.assert_close(
        outputs(loaded(features)), outputs(fit.head(features)), atol=1e-5, rtol=1e-5
    )
    assert json.loads(json.dumps(fit.details, allow_nan=False)) == fit.details


@every_head
def test_gradients_reach_the_features(name, task):
    new = problem(task, 9, seed=2)
    features = new.features.requires_grad_()

    fitted(name, task).head(features).nll(new.targets).sum().backward()

    assert features.grad.isfinite().all() and features.grad.abs().sum() > 0


@every_head
def test_uncertainty_parts_are_not_negative_and_add_up(name, task):
    prediction = fitted(name, task).head(problem(task, 50, seed=2).features)
    if task == "classification":
        torch.testing.assert_close(prediction.log_probs.exp().sum(dim=1), torch.ones(50).double())
        total = entropy(prediction.log_probs)
    else:
        total = prediction.std.square()

    if prediction.epistemic is not None:
        assert (prediction.epistemic >= 0).all() and (prediction.aleatoric >= 0).all()
        torch.testing.assert_close(prediction.aleatoric + prediction.epistemic, total)


@every_head
def test_more_rows_leave_less_epistemic_uncertainty(name, task):
    features = problem(task, 200, seed=2).features
    many = fitted(name, task).head(features).epistemic
    if many is None:
        pytest.skip("this head has no posterior")

    few = fit_head(name, problem(task, 32)).head(features).epistemic

    assert many.mean() < few.mean()


@every_head_refitted
def test_a_singular_design_predicts_as_its_distinct_rows_do(name, task):
    distinct, new = problem(task, 20, width=64), problem(task, 500, width=64, seed=1)
    distinct.features[:, 0] = 5
    source = np.tile(np.arange(20), 2)
    repeated = distinct.take(source)

    unrelated = fit_head(name, repeated).head
    related = fit_head(name, replace(repeated, relations=Relations(groups=source))).head

    assert all(outputs(head(new.features)).isfinite().all() for head in (unrelated, related))
    # Unless it is told which rows are copies, a regression head can lose 7 or far more.
    new.features[:, 0] = 5
    margin = 0.1 if name in METHODS else 0.7
    assert nll(related, new) < nll(fit_head(name, distinct).head, new) + margin


@every_head_refitted
def test_a_table_gives_the_same_answer_in_any_units(name, task):
    data, new = replace(problem(task, 120), tabular=True), problem(task, 200, seed=1)
    units = torch.logspace(-4, 6, data.features.shape[1], dtype=torch.float64)
    converted = replace(data, features=(data.features.double() + 1000) * units)

    plain = fit_head(name, data).head(new.features)
    other = fit_head(name, converted).head((new.features.double() + 1000) * units)

    assert abs(other.nll(new.targets).mean() - plain.nll(new.targets).mean()) < 0.01


@every_classifier
def test_classes_with_one_row_or_none_keep_their_place(name):
    data = blobs(120, classes=3, separation=1.5)
    labels = data.targets * 2  # classes 1 and 3 have no rows
    labels[0] = 5
    new = blobs(300, classes=3, separation=1.5, seed=1)

    head = fit_head(name, replace(data, targets=labels, classes=6)).head
    log_probs = head(new.features).log_probs

    assert log_probs.shape == (300, 6) and log_probs.isfinite().all()
    assert (log_probs.argmax(dim=1) == new.targets * 2).float().mean() > 0.9


@every_classifier
def test_separable_classes_do_not_send_confidence_to_one(name):
    data = blobs(80, separation=10)

    confidence = fit_head(name, data).head(data.features).log_probs.exp().amax(1)

    assert 0.9 < confidence.mean() < 1 - 1e-6


@every_classifier
def test_features_with_no_signal_give_about_the_class_frequencies(name):
    labels = (torch.arange(300) % 10 == 0).long()
    data = replace(blobs(300, classes=2, separation=0), targets=labels)

    head = fit_head(name, data).head
    probs = head(blobs(500, classes=2, separation=0, seed=1).features).log_probs.exp()

    assert probs[:, 1].mean() == pytest.approx(0.1, abs=0.04)
