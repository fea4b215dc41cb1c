from dataclasses import replace

import pytest
import torch

from tests.heads.problems import blobs, lines
from uqtool.errors import FitError, InputError
from uqtool.heads import auto
from uqtool.heads.base import Fit
from uqtool.heads.baselines import point_estimate
from uqtool.heads.predictions import GaussianPrediction
from uqtool.options.heads import HeadSettings

QUICK = HeadSettings(max_steps=5, diffusion_steps=2)


def trial(name, data, errors, rows=None):
    rows = torch.arange(len(data.targets)) if rows is None else rows
    mean = (data.targets + errors)[rows]
    held_out = GaussianPrediction(mean=mean, aleatoric=torch.ones_like(mean))
    return auto.Trial(
        name=name, seconds=0, fit=Fit(head=name, held_out_rows=rows, held_out=held_out)
    )


def test_the_leaderboard_lists_every_candidate_by_nll_and_marks_one():
    data = replace(blobs(100), settings=QUICK)

    fit = auto.fit_auto(data)

    board = fit.details["leaderboard"]
    (chosen,) = (row for row in board if row["chosen"])
    assert {row["head"] for row in board} == set(auto.candidates(data))
    assert [row["nll"] for row in board] == sorted(row["nll"] for row in board)
    assert chosen["nll"] == pytest.approx(fit.held_out.nll(data.targets[fit.held_out_rows]).mean())


@pytest.mark.parametrize(("error", "winner"), [(0.998, "simple"), (0.9, "complex")])
def test_the_simpler_head_wins_a_tie_but_not_a_clear_loss(error, winner):
    data = lines(50, targets=1)

    fit = auto.choose(data, [trial("simple", data, 1.0), trial("complex", data, error)])

    assert fit.head == fit.details["chosen"] == winner


def test_a_gain_on_one_row_alone_is_a_tie():
    data, errors = lines(50, targets=1), torch.ones(50, 1)
    errors[0], errors[1] = 0, 1.1

    assert (
        auto.choose(data, [trial("simple", data, 1), trial("lucky", data, errors)]).head == "simple"
    )


def test_heads_are_compared_on_the_rows_that_all_held_out():
    data, errors = lines(50, targets=1), torch.tensor([[0.5]] * 10 + [[9.0]] * 40)
    trials = [trial("few", data, 1.0, torch.arange(10)), trial("all", data, errors)]

    assert auto.choose(data, trials).head == "all"


def test_with_no_time_the_first_candidate_still_finishes():
    fit = auto.fit_auto(replace(blobs(100), settings=HeadSettings(time_budget=0)))

    first, *others = fit.details["leaderboard"]
    assert first["head"] == "vbll" and first["chosen"]
    assert all(row["nll"] is None and "--time-budget" in row["skipped"] for row in others)


def test_a_candidate_is_stopped_where_the_time_runs_out(monkeypatch):
    clock, steps = [0.0], []

    def progress(step):
        steps.append(step)
        clock[0] += 1000 * step.startswith("vc: vc head")

    monkeypatch.setattr(auto, "monotonic", lambda: clock[0])

    board = auto.fit_auto(replace(blobs(100), progress=progress)).details["leaderboard"]

    assert steps[-1] == "vc: vc head, step 1 of 100"
    assert {row["head"] for row in board if "skipped" in row} == {"vc", auto.COLLAPSED, "diffusion"}


def test_a_candidate_that_diverges_is_listed_and_passed_over(monkeypatch):
    def diverge(data):
        raise FitError("It diverged.")

    monkeypatch.setattr(auto, "fit_vc", diverge)

    last = auto.fit_auto(replace(blobs(60), settings=QUICK)).details["leaderboard"][-1]

    assert (last["head"], last["skipped"], last["chosen"]) == ("vc", "It diverged.", False)


def test_a_bad_setting_is_not_passed_over():
    with pytest.raises(InputError, match="--prior-centre"):
        auto.fit_auto(replace(blobs(60), settings=HeadSettings(prior_centre="checkpoint")))


def test_scaling_the_checkpoints_own_head_counts_as_simplest():
    data = replace(blobs(60), own_head=point_estimate(blobs(60, seed=1)).layer)

    assert next(iter(auto.candidates(data))) == "temperature"
