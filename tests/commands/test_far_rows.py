"""What is not finite, or far outside the fitting rows, is flagged, abstains and is never sure."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import uqtool
from tests.commands import samples

pytestmark = [pytest.mark.usefixtures("no_page"), pytest.mark.fits("with few trees")]
RELEASED = Path(__file__).parents[1] / "formats" / "1"
HUGE = [1e20, -3.4028235e38, 1e300]


def fit(tmp_path, rows, **options):
    options = {"hidden": "none"} | options if "head" not in options else options
    report = uqtool.fit_head(data=rows, out=tmp_path / "c", quiet=True, **options)
    return uqtool.load(tmp_path / "c"), report


def assert_safe(found):
    assert found.is_ood.all() and found.abstain.all()
    assert found.confidence.to_numpy() == pytest.approx(1 / len(found.probabilities[0]))
    assert (found.prediction_set.map(len) == found.probabilities.map(len)).all()
    assert np.isfinite(found.ood_score).all()


@pytest.mark.fits("in full")
@pytest.mark.parametrize("head", ["vbll", "vbll-generative", "laplace", "temperature"])
def test_a_far_cell_fails_safe_and_leaves_other_rows_alone(tmp_path, head):
    model, _ = fit(tmp_path, samples.table(), head=head, target_error=0.3)
    new = samples.table(200, seed=1)
    out_of_range = new[:5].assign(a=[*HUGE, 9999, 20])

    found = model.predict(pd.concat([out_of_range, new]))

    assert_safe(found[:5])
    assert found.confidence[5:].to_numpy() == pytest.approx(model.predict(new).confidence)
    assert found.confidence[5:].min() > 0.34


def test_a_released_checkpoint_fails_safe_too():
    rows = samples.table(3).assign(a=HUGE)

    assert_safe(uqtool.load(RELEASED / "vbll").predict(rows))


def test_far_and_empty_embeddings_fail_safe(tmp_path):
    rows = samples.table()
    vectors = np.tile(rows[["a", "b", "c"]].to_numpy(np.float32), 4)
    model, _ = fit(tmp_path, (vectors, rows.label), target_error=0.3)

    assert_safe(model.predict(vectors[:3] * np.array([[1e20], [100], [0]], np.float32)))
    broken = torch.full((2, 12), torch.nan).index_fill(0, torch.tensor([0]), torch.inf)
    assert model(broken).numpy() == pytest.approx(1 / 3)


def test_a_far_row_of_a_regression_is_as_unsure_as_the_targets_range(tmp_path):
    rows = samples.numbers().drop(columns="cost")
    model, _ = fit(tmp_path, rows)

    found = model.predict(rows[:4].assign(a=[*HUGE, 30]))

    assert found.is_ood.all() and np.isfinite(found[["mean", "std", "low", "high"]]).all(axis=None)
    assert (found["std"] > 3 * rows.target.std()).all()


def test_a_report_on_far_rows_has_finite_figures(cli, fitted):
    rows = samples.table(100, seed=1)
    rows.loc[:2, "a"] = HUGE

    report = cli("evaluate", fitted("table"), "--data", samples.write(rows, "r.csv"), "--json").json

    assert all(each["nll"]["value"] < 1 for each in report["models"].values())


def test_a_row_with_no_measurements_is_not_confident(tmp_path):
    rows = samples.table()
    rows.loc[[3, 200], ["a", "b", "c"]] = np.nan
    model, _ = fit(tmp_path, rows, target_error=0.3)

    assert_safe(model.predict(rows[3:4]))
    assert model.predict(rows[:3].assign(a=np.nan)).confidence.min() > 0.34


def test_long_tails_are_not_taken_for_far_rows(tmp_path):
    old, new = (
        samples.table(n, seed).assign(b=lambda r: np.exp(r.b)) for n, seed in ((300, 0), (3000, 1))
    )
    model, _ = fit(tmp_path, old)

    assert (model.predict(new).confidence < 0.334).mean() < 0.003


@pytest.mark.parametrize("out", [6, 10])
@pytest.mark.parametrize("kind", ["category", "order", "nanoseconds", "timestamp"])
def test_no_column_blinds_the_outlier_flag(tmp_path, kind, out):
    def rows(seed):
        draw = np.random.default_rng(seed)
        shares = 1 / np.arange(1, 51)
        nanoseconds = 1_700_000_000 * 10**9 + draw.integers(10**10, size=600)
        other = {
            "category": draw.choice([f"c{i}" for i in range(50)], 600, p=shares / shares.sum()),
            "order": 4_000_000_000_000 + draw.integers(2000, size=600),
            "nanoseconds": nanoseconds,
            "timestamp": pd.to_datetime(nanoseconds),
        }[kind]
        return samples.table(600, seed).assign(other=other)

    options = {"input_column": ["a", "b", "c", "other"]} if kind != "timestamp" else {}
    model, _ = fit(tmp_path, rows(0), **options)
    new = rows(1)

    assert model.predict(new).is_ood.mean() < 0.1
    assert model.predict(new.assign(a=new.a.mean() + out * new.a.std())).is_ood.mean() > 0.9


@pytest.mark.parametrize("name", ["order_no", "reference"])
@pytest.mark.fits("with no search")
def test_a_serial_number_is_no_feature(tmp_path, name):
    numbers = 4_000_000_000_000 + np.random.default_rng(0).permutation(300)
    _, report = fit(tmp_path, samples.table().assign(**{name: numbers}))

    assert report["run"]["inputs"]["columns"] == ["a", "b", "c", "site"]


@pytest.mark.parametrize("column", ["a", "target"])
@pytest.mark.fits("with no search")
def test_a_sentinel_among_the_fitting_rows_is_named(cli, column):
    rows = samples.numbers()
    rows.loc[5, column] = -3.4028235e38

    assert "line 7" in cli("fit-head", "--data", samples.write(rows, "r.csv"), code=2).err

    rows.loc[5, column] = -9999
    shown = cli("fit-head", "--data", samples.write(rows, "r.csv"), "--hidden", "none", "--quiet")
    assert "holds -9999" in shown.err
