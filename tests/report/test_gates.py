import math

import pytest

import uqtool
from benchmarks.gates import requirement, trips_baseline
from tests.commands import samples
from uqtool.errors import InputError
from uqtool.metrics.estimates import undefined
from uqtool.metrics.summary import Change
from uqtool.report.gates import Requirement, flatten, regression_gates
from uqtool.tasks.results import Wording


def figure(value, low, high, rows=500):
    return {"value": value, "low": low, "high": high, "rows": rows}


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("ece<=0.05", "pass"),
        (" ECE ≤ 5% ", "pass"),
        ("ece<5e-2", "pass"),
        ("ece<=0.005", "fail"),
        ("ece>=0.05", "fail"),
        ("ece<=0.03", "too-few-rows"),
        ("ece<=0.015", "too-few-rows"),
    ],
)
def test_the_whole_interval_decides(text, status):
    assert Requirement.parse(text).decide({"ece": figure(0.02, 0.01, 0.04)}).status == status


@pytest.mark.parametrize("sign", ["<=", ">="])
@pytest.mark.parametrize("broken", [undefined("no rows"), figure(math.nan, math.nan, math.nan)])
def test_an_undefined_figure_never_passes(sign, broken):
    assert Requirement.parse(f"nll{sign}1").decide({"nll": broken}).status == "fail"


def test_a_handful_of_rows_decides_nothing():
    assert Requirement.parse("nll<=9").decide({"nll": figure(1, 1, 1, 5)}).status == "too-few-rows"


@pytest.mark.parametrize(
    "text", ["ece", "ece=0.1", "ece<=", "<=1", "ece<=nan", "ece<=1e999", "ece<=0,5"]
)
def test_a_malformed_requirement_is_refused(text):
    with pytest.raises(InputError, match=r"ece<=0\.05"):
        Requirement.parse(text)


def test_a_misspelt_metric_is_refused_with_the_right_one():
    with pytest.raises(InputError, match="Did you mean accuracy"):
        Requirement.parse("acuracy>=0.5").check_early({}, Wording())
    with pytest.raises(InputError, match="has no 'rmse'"):
        Requirement.parse("rmse<=1").decide({"nll": figure(1, 0, 2)})


@pytest.mark.usefixtures("cli", "no_page")
def test_a_misspelt_metric_is_named_when_an_update_is_repeated():
    rows = samples.table(30, 1)
    uqtool.fit_head(data=samples.table(60), hidden="none", out="first")
    uqtool.update("first", rows, out="once")

    with pytest.raises(InputError, match="Did you mean accuracy"):
        uqtool.update("once", rows, out="twice", require="acuracy>=0.5")


def test_names_may_hold_dots_or_be_called_value():
    nested = {"group": {"v1.2": {"nll": figure(1, 0, 2)}, "value": {"nll": figure(1, 0, 2)}}}

    assert list(flatten(nested)) == ["group.v1.2.nll", "group.value.nll"]


def test_a_figure_that_the_baseline_had_must_not_vanish():
    assert regression_gates({"nll": None}, {}, {})[0].status == "fail"


@pytest.mark.parametrize(("low", "status"), [(0, "pass"), (0.01, "fail")])
def test_an_ece_within_noise_is_no_regression(low, status):
    old, new = (
        {"ece": figure(0.005, 0, 0.01)},
        {"ece": figure(0.04, low, 0.06) | {"noise_floor": 0.03}},
    )

    assert regression_gates({"ece": Change(0.035, 0.01, paired=True)}, new, old)[0].status == status


def test_a_calibrated_model_rarely_fails_a_gate_that_it_meets():
    assert requirement("ece<=0.01", rows=500, scale=1, runs=200)["fail"] <= 10


def test_doubled_logits_are_caught():
    assert requirement("ece<=0.02", rows=500, scale=2, runs=100)["fail"] >= 95
    assert trips_baseline(scale=2, runs=60) >= 0.95


def test_an_equally_good_model_rarely_trips_the_baseline():
    assert trips_baseline(scale=1, runs=100) <= 0.05
