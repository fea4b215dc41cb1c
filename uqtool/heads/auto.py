"""`--head auto`: fit the candidates within a time budget, and keep the simplest of the best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from uqtool.errors import FitError
from uqtool.heads.base import Fit, FitData, Fitter
from uqtool.heads.baselines import fit_temperature
from uqtool.heads.core.folds import standings
from uqtool.heads.core.footprint import TooLargeError
from uqtool.heads.diffusion.classifier import fit_diffusion_classifier
from uqtool.heads.diffusion.regression import fit_diffusion_regression
from uqtool.heads.laplace import fit_laplace_classifier, fit_laplace_regression
from uqtool.heads.trees.fit import fit_default
from uqtool.heads.vbll.fit import fit_vbll
from uqtool.heads.vbll.generative import fit_generative
from uqtool.heads.vc import fit_vc

COLLAPSED = "vbll --hidden variational"


@dataclass(frozen=True, kw_only=True)
class Trial:
    name: str
    seconds: float
    fit: Fit | None = None
    skipped: str = ""  # why there is no fit


class _OutOfTimeError(Exception):
    """Raised from a candidate's progress reports, which is where it can be stopped."""


def fit_auto(data: FitData) -> Fit:
    deadline = monotonic() + data.settings.time_budget
    trials: list[Trial] = []
    for name, fitter in candidates(data).items():
        have_a_head = any(trial.fit for trial in trials)
        trials.append(_attempt(data, name, fitter, deadline if have_a_head else math.inf))
    return choose(data, trials)


def candidates(data: FitData) -> dict[str, Fitter]:
    """Return the heads to try, simplest first. That is also the order in which they are fitted."""
    # The checkpoint's own head adds one number. A probe is as large as vbll, with no posterior.
    heads: dict[str, Fitter] = {"temperature": fit_temperature} if data.own_head else {}
    heads |= {"vbll": fit_default, "temperature": fit_temperature}
    if data.classifies:
        heads |= {
            "vbll-generative": fit_generative,
            "laplace": fit_laplace_classifier,
            "vc": fit_vc,
        }
    else:
        heads["laplace"] = fit_laplace_regression
    if data.settings.hidden == "auto" and data.settings.prior_centre != "checkpoint":
        heads[COLLAPSED] = lambda each: fit_vbll(each.with_settings(hidden="variational"))
    heads["diffusion"] = fit_diffusion_classifier if data.classifies else fit_diffusion_regression
    return heads


def choose(data: FitData, trials: Sequence[Trial]) -> Fit:
    """Keep the first head whose held-out NLL ties with the lowest, and record all the trials."""
    fits = {trial.name: trial.fit for trial in trials if trial.fit}
    if not fits:
        raise FitError(f"No head could be fitted. {trials[0].skipped}")
    ranks = dict(zip(fits, standings(data, list(fits.values())), strict=True))
    winner = next(name for name, standing in ranks.items() if standing.ties_with_best)

    leaderboard: list[dict[str, Any]] = [
        {
            "head": trial.name,
            "nll": ranks[trial.name].nll if trial.fit else None,
            "seconds": round(trial.seconds, 2),
            "chosen": trial.name == winner,
            **({} if trial.fit else {"skipped": trial.skipped}),
        }
        for trial in trials
    ]
    leaderboard.sort(key=lambda row: math.inf if row["nll"] is None else row["nll"])
    details = {"chosen": winner, **fits[winner].details, "leaderboard": leaderboard}
    return replace(fits[winner], details=details)


def _attempt(data: FitData, name: str, fitter: Fitter, deadline: float) -> Trial:
    def progress(step: str) -> None:
        if monotonic() >= deadline:
            raise _OutOfTimeError
        data.progress(f"{name}: {step}")

    started, fit, skipped = monotonic(), None, ""
    try:
        progress("starting")
        fit = fitter(replace(data, progress=progress))
    except _OutOfTimeError:
        skipped = "--time-budget ran out."
    except TooLargeError as error:
        if deadline == math.inf:
            raise  # no later candidate is smaller
        skipped = str(error)
    except FitError as error:
        skipped = str(error)
    if fit and not fit.held_out.nll(data.targets[fit.held_out_rows]).isfinite().all():
        fit, skipped = None, "Its held-out NLL is not finite."
    return Trial(name=name, seconds=monotonic() - started, fit=fit, skipped=skipped)
