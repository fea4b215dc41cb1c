"""`mean` estimates the mean of skewed amounts, counts and mostly-zero targets."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats

import uqtool
from uqtool.heads.core.hurdle import AmountPrediction

FAMILIES = {
    True: stats.gamma(1 / 0.8, scale=4 * 0.8),
    False: stats.lognorm(np.sqrt(np.log(1.8)), scale=4 / np.sqrt(1.8)),
}


def amounts(rows, is_gamma, is_count=False):
    given = {"positive": 0.7, "noise": 0.6, "doubt": 0.2, "step": 1.0}
    return AmountPrediction.of(
        size=torch.full((rows, 1), 4.0, dtype=torch.float64),
        is_gamma=torch.tensor(is_gamma),
        is_count=torch.tensor(is_count),
        **{name: torch.tensor(each, dtype=torch.float64) for name, each in given.items()},
    )


def column(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


@pytest.mark.parametrize("is_gamma", FAMILIES)
def test_the_distribution_agrees_with_scipy(is_gamma):
    family, ours, y = FAMILIES[is_gamma], amounts(3, is_gamma), column(0, 0.5, 9)

    def crps(target):
        below = integrate.quad(lambda x: (0.3 + 0.7 * family.cdf(x)) ** 2, 0, target)[0]
        return below + integrate.quad(lambda x: (0.7 * family.sf(x)) ** 2, target, np.inf)[0]

    assert ours.mean[0, 0] == pytest.approx(0.7 * family.mean())
    assert ours.std[0, 0] ** 2 == pytest.approx(0.7 * family.moment(2) - 2.8**2)
    assert ours.nll(y)[:, 0] == pytest.approx(-np.log([0.3, *(0.7 * family.pdf([0.5, 9]))]))
    assert ours.crps(y)[:, 0] == pytest.approx([crps(0), crps(0.5), crps(9)], rel=1e-5)
    assert ours.quantile(0.65)[0, 0] == pytest.approx(family.median())
    assert ours.quantile(0.2)[0, 0] == 0


@pytest.mark.parametrize("is_gamma", FAMILIES)
def test_the_chances_of_the_counts_sum_to_one(is_gamma):
    counts = column(*range(2000))

    assert (-amounts(2000, is_gamma, True).nll(counts)).exp().sum() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("is_count", [False, True])
@pytest.mark.parametrize("reach", [0.3, 0.8, 1.7])
def test_an_interval_holds_every_target_that_conforms(is_count, reach):
    ours, y = amounts(40, True, is_count), column(*range(40))

    low, high = ours.within(column(reach)[0])

    conforms, inside = ours.nonconformity(y) <= reach, (low <= y) & (y <= high)
    assert conforms.any() and not conforms.all()
    assert (inside == conforms)[y > ours.mean].all() and inside[conforms].all()


def sample(kind, rows, seed):
    draw = np.random.default_rng(seed)
    x = draw.normal(size=(rows, 3))
    scale, chance, line = np.exp(0.5 * x[:, 0]), 1 / (1 + np.exp(1 - x[:, 1])), 20 + 3 * x[:, 0]
    noise, uniform = draw.normal(size=rows), draw.random(rows)
    target, mean = {
        "zeros": ((uniform < chance) * draw.gamma(2, 150 * scale), 300 * scale * chance),
        "lognormal": (scale * np.exp(noise), scale * np.exp(0.5)),
        "counts": (draw.poisson(scale), scale),
        "losses": (-scale * np.exp(noise), -scale * np.exp(0.5)),
        "signed zeros": ((uniform < chance) * (100 + 80 * noise), 100 * chance),
        "outliers": (line + noise + (uniform < 0.1) * draw.normal(0, 50, rows), line),
        "one-sided": (line + noise + (uniform < 0.06) * 100, line),
    }[kind]
    return pd.DataFrame(x).add_prefix("x").assign(target=target), mean


def fit_and_predict(tmp_path, kind, **options):
    rows, (new, mean) = sample(kind, 1500, 0)[0], sample(kind, 3000, 1)
    options = {"task": "regression", "hidden": "none", "quiet": True} | options
    report = uqtool.fit_head(data=rows, out=tmp_path, overwrite=True, **options)
    return report, uqtool.load(tmp_path).predict(new).assign(target=new.target, truth=mean)


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize("kind", ["zeros", "lognormal", "counts", "losses", "signed zeros"])
def test_the_mean_is_the_mean_and_the_intervals_suit_the_target(tmp_path, kind):
    report, found = fit_and_predict(tmp_path, kind)

    assert found["mean"].mean() == pytest.approx(found.truth.mean(), rel=0.12)
    assert found["std"].pow(2).mean() ** 0.5 == pytest.approx(
        (found.target - found.truth).std(), rel=0.3
    )
    assert 0.87 < found.target.between(found.low, found.high).mean() < 0.98
    assert (found.low.min() >= 0) == (found.target.min() >= 0)
    assert report["verdict"]["metric"] == ("nll" if kind in ("lognormal", "losses") else "crps")


@pytest.mark.usefixtures("no_page")
def test_no_head_gives_an_amount_a_negative_bound(tmp_path):
    for options in ({"head": "temperature", "hidden": "auto"}, {"noise": "gaussian"}):
        found = fit_and_predict(tmp_path, "zeros", **options)[1]
        assert found.low.min() == 0 and found["mean"].min() >= 0


@pytest.mark.usefixtures("no_page")
def test_gross_outliers_on_both_sides_are_still_resisted(tmp_path):
    report, found = fit_and_predict(tmp_path, "outliers")

    assert report["method"]["details"]["noise"] == "student-t"
    assert (found["mean"] - found.truth).abs().mean() < 0.15


@pytest.mark.usefixtures("no_page")
def test_where_the_two_aims_conflict_the_choice_and_the_other_are_named(tmp_path):
    report, found = fit_and_predict(tmp_path, "one-sided")
    assert (found["mean"] - found.truth).mean() == pytest.approx(6, abs=1.5)
    assert "--noise student-t" in " ".join(report["notes"])

    report, found = fit_and_predict(tmp_path, "one-sided", noise="student-t")
    assert (found["mean"] - found.truth).abs().mean() < 0.15
    assert "--noise gaussian" in " ".join(report["notes"])


@pytest.mark.usefixtures("no_page")
def test_many_rows_share_one_fold(tmp_path, monkeypatch):
    for module in ("core.folds", "vbll.hurdle"):
        monkeypatch.setattr(f"uqtool.heads.{module}.MANY_ROWS", 1000)

    found = fit_and_predict(tmp_path, "zeros")[1]

    assert found["mean"].mean() == pytest.approx(found.truth.mean(), rel=0.2)
    assert 0.87 < found.target.between(found.low, found.high).mean() < 0.98
