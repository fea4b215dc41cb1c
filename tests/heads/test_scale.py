"""The paths that very many rows take, forced on few rows by shrinking their thresholds."""

from dataclasses import replace

import pytest
import torch

from benchmarks.heads_checks import linear_rows
from tests.heads.problems import blobs, problem
from uqtool.errors import InputError
from uqtool.heads.base import FitData
from uqtool.heads.baselines import fit_baselines, point_estimate
from uqtool.heads.core import chunks, folds, noise
from uqtool.heads.core import coordinates as design
from uqtool.heads.core import footprint as memory
from uqtool.heads.registry import METHODS
from uqtool.heads.vbll.fit import fit_vbll
from uqtool.options.heads import HeadSettings

CHUNKED = [
    (name, task)
    for name in ("vbll", "vbll-generative", "laplace", "temperature")
    for task in METHODS[name]
]


def unread_rows(rows, width, classes):
    """Return a problem of any size that takes no memory, and that must never be started on."""

    def started(step):
        pytest.fail(f"the fit began: {step}")

    features, labels = torch.zeros(()).expand(rows, width), torch.arange(rows) % classes
    return FitData(
        task="classification", features=features, targets=labels, classes=classes, progress=started
    )


@pytest.fixture
def many_rows(monkeypatch):
    for name in ("MANY_ROWS", "MOST_SCORED_ROWS", "MOST_SEARCH_ROWS", "MOST_HELD_OUT_ROWS"):
        monkeypatch.setattr(folds, name, 400)


@pytest.mark.parametrize(("name", "task"), CHUNKED)
def test_rows_read_in_chunks_and_not_kept_give_the_same_head(name, task, monkeypatch):
    data, new = problem(task, 150), problem(task, 50, seed=1)
    whole = METHODS[name][task](data).head(new.features).nll(new.targets)
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 47)
    monkeypatch.setattr(design, "KEPT_BYTES", 4 * 13 * 80)
    monkeypatch.setattr(design, "SMALL_BYTES", 0)

    chunked = METHODS[name][task](data).head(new.features).nll(new.targets)

    torch.testing.assert_close(chunked, whole, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("own_head", [False, True])
@pytest.mark.parametrize(("name", "task"), CHUNKED)
def test_searching_on_a_sample_of_many_rows_costs_little(name, task, own_head, request):
    data, new = problem(task, 3000), problem(task, 3000, seed=1)
    if own_head:
        data = replace(data, own_head=point_estimate(problem(task, 300, seed=2)).layer)
    thorough = METHODS[name][task](data).head(new.features).nll(new.targets).mean()
    request.getfixturevalue("many_rows")

    fit = METHODS[name][task](data)

    assert len(fit.held_out_rows) <= 400
    assert fit.head(new.features).nll(new.targets).mean() < thorough + 0.015


def test_the_search_rows_keep_rare_classes(many_rows):
    labels = torch.cat([torch.zeros(2980), torch.arange(1, 21)]).long()
    data = replace(blobs(3000), targets=labels, classes=21)
    (fold,) = folds.make_folds(data)

    rows = folds.search_rows(data, fold)

    assert len(rows) <= 421 and torch.isin(rows, fold.train).all()
    assert len(labels[rows].unique()) == 21


def test_merged_moments_keep_their_digits_under_a_huge_mean():
    columns = 1e9 + torch.randn(100, 3, generator=torch.Generator().manual_seed(0)).double()

    moments = chunks.column_moments(columns.split(7))

    torch.testing.assert_close(
        moments, torch.var_mean(columns, dim=0, correction=0), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("name", METHODS)
def test_too_many_weights_are_refused_before_any_work(name):
    data = replace(unread_rows(60_000, 2048, 30_000), progress=lambda step: None)

    with pytest.raises(InputError, match="30,000 classes"):
        METHODS[name]["classification"](data)


@pytest.mark.parametrize("fitter", [fit_vbll, fit_baselines])
def test_a_fit_larger_than_the_machine_is_refused_with_its_estimate(fitter, monkeypatch):
    monkeypatch.setattr(memory, "device_bytes", lambda device: 10**9)

    with pytest.raises(InputError, match=r"needs about \d\.\d GB, and this device has 1\.0 GB"):
        fitter(unread_rows(100_000, 2048, 1000))


def test_the_estimate_stops_growing_with_the_rows():
    imagenet = memory.linear_fit_bytes(1_281_167, 2048, 1000)

    assert imagenet == memory.linear_fit_bytes(14_000_000, 2048, 1000) < 8e9


def test_the_diffusion_head_refuses_more_weights_than_it_can_store_samples_of():
    with pytest.raises(InputError, match="--weight-samples"):
        METHODS["diffusion"]["classification"](unread_rows(5000, 2048, 1000))


def test_heavy_tails_in_large_data_are_reported_rather_than_fitted(monkeypatch):
    monkeypatch.setattr(noise, "MOST_NUMBERS_UNASKED", 100)
    data = linear_rows(torch.ones(4), 300, 0, outliers=0.1)

    assert "--noise student-t" in fit_vbll(data).warnings[0]
    assert not fit_vbll(replace(data, settings=HeadSettings(noise="student-t"))).warnings
