"""`--folds`: the whole fit once for each fold, so that a head without it predicts each row."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from uqtool.data.rows import take_tables
from uqtool.errors import InputError
from uqtool.fitting.heads import Fitted
from uqtool.fitting.setup import Setup
from uqtool.messages import progress, recording
from uqtool.models.base import HeldOut
from uqtool.sampling import Split, folds
from uqtool.tasks.plan import Plan


def fold_splits(setup: Setup) -> list[Split]:
    rows, count = setup.fitting, setup.options.folds
    found = folds(rows.strata(), count, setup.options.seed, rows.relations)
    if len(found) < count and rows.relations.times is None:
        kind = "rows" if rows.relations.groups is None else "groups of related rows"
        raise InputError(f"--folds is {count}, and there are {len(found)} {kind}. Lower it.")
    return found


def cross_validate(setup: Setup, fit: Callable[[Setup], Fitted]) -> tuple[Plan, list[HeldOut]]:
    """Return the plan on the rows that were held out, and each fold's share of them."""
    splits, parts = fold_splits(setup), []
    scored = np.sort(np.concatenate([held_out for _, held_out in splits]))
    with progress("Fitting without each fold", len(splits)) as advance:
        for number, split in enumerate(splits, start=1):
            with in_fold(setup, split, number) as fold:
                predictor = fit(fold).predictor
            parts.append(HeldOut(predictor, fold.plan.test, scored.searchsorted(split[1])))
            advance(1)
    return setup.plan.testing_on(scored), parts  # by time, the earliest rows are in no fold


@contextmanager
def in_fold(setup: Setup, split: Split, number: int) -> Iterator[Setup]:
    """Yield one fold's set-up. What it would say, the fit on all the rows has said."""
    kept, held_out = (take_tables(setup.fitting.tables, rows) for rows in split)
    options = replace(setup.options, ood=[], shift=[], max_rows=None)
    splits = replace(setup.splits, fitting=list(kept), test=list(held_out), outliers={})
    try:
        with recording(quiet=True, silent=True):
            yield setup.divided(splits, options)
    except InputError as error:
        raise InputError(f"Without fold {number} of --folds {options.folds}: {error}") from error
