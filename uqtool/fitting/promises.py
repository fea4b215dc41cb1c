"""Settling what a fit is to promise, and refusing before any slow work what it cannot."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from uqtool.data.labels import usual_positive
from uqtool.data.rows import Rows, read_segments
from uqtool.data.table import plain
from uqtool.decisions.selection import fewest_rows
from uqtool.errors import InputError
from uqtool.fitting.setup import Setup
from uqtool.heads.core.folds import MANY_ROWS, MOST_HELD_OUT_ROWS
from uqtool.messages import note
from uqtool.models.manifest import BY_CLASS, Decisions
from uqtool.models.policy import find_class, too_few_positives
from uqtool.sampling import FEWEST_SHARING_ROWS

MOST_HELD_OUT_NUMBERS = 2**23  # rows × classes, to hold out unasked


def with_promises(setup: Setup) -> Setup:
    """Fill in what the options leave open, so that every fold and later run agrees on it."""
    options, settled = setup.options, {}
    rows = setup.fitting if len(setup.fitting) else setup.plan.test
    if (column := options.coverage_by) is not None:
        table, labels = rows.tables[0], setup.layout.targets.columns
        if column == BY_CLASS and table.find(column) not in (None, *labels):
            note(
                f"--coverage-by class means the labels. For the column, spell it {column.upper()}."
            )
        elif column != BY_CLASS:
            column = table.require(column, "--coverage-by")
            settled["coverage_by"] = BY_CLASS if column in labels else options.coverage_by
        if settled.get("coverage_by", column) == BY_CLASS and not setup.classifies:
            raise InputError("--coverage-by class is for classifiers. Name a column of inputs.")
    if setup.classifies:
        if setup.layout.scores and options.ood_score is None:
            settled["ood_score"] = "entropy"  # scores alone show nothing but their own doubt
        if options.positive is None and len(setup.task.labels) == 2:
            settled["positive"] = _likely_positive(setup, rows)
    setup = replace(setup, opened=replace(setup.opened, options=replace(options, **settled)))
    if setup.classifies and len(setup.fitting):
        _check_counts(setup)
    return setup


def needs_every_row(setup: Setup, rows: Rows) -> bool:
    """Say whether a guarantee, asked now or later, would lose by holding out only some rows."""
    options, held_out = setup.options, min(len(rows) // 5, MOST_HELD_OUT_ROWS)
    if options.target_recall or options.target_precision or options.coverage_by:
        return True
    if options.target_error and held_out < MANY_ROWS:
        return True
    if not setup.classifies or len(rows) * len(setup.task.labels) > MOST_HELD_OUT_NUMBERS:
        return False
    counts = np.bincount(rows.strata())
    is_rare = (counts < counts.mean() / 2) & (counts * held_out / len(rows) < fewest_rows(0.01))
    return bool((is_rare & (counts >= fewest_rows(0.1))).any())


def decisions_of(setup: Setup) -> Decisions:
    decisions = Decisions().overridden(setup.options)
    if (column := decisions.coverage_column) is None:
        return decisions
    values = read_segments(setup.fitting.tables, column, "--coverage-by")
    shared = (value for value, rows in Counter(values).items() if rows >= FEWEST_SHARING_ROWS)
    return decisions.model_copy(update={"segments": sorted(shared)})


def segments_of(rows: Rows, decisions: Decisions, device: str) -> Tensor | None:
    if (column := decisions.coverage_column) is None:
        return None
    places = {plain(name): place for place, name in enumerate(decisions.segments)}
    values = read_segments(rows.tables, column, "--coverage-by")
    return torch.tensor([places.get(plain(each), len(places)) for each in values], device=device)


def _likely_positive(setup: Setup, rows: Rows) -> str:
    labels, index = setup.task.labels, usual_positive(setup.task.labels)
    if index is None:
        assert rows.targets is not None
        index = int(rows.targets.mean() <= 0.5)
        note(f"The positive class is the rarer one, {labels[index]!r} (--positive).")
    return labels[index]


def _check_counts(setup: Setup) -> None:
    options, rows = setup.options, setup.fitting
    count = getattr(options, "calibration_rows", None) or len(rows)
    if options.target_error and count < (needed := fewest_rows(options.target_error)):
        raise InputError(
            f"--target-error {options.target_error:g} takes at least {needed:,} labels to "
            f"promise, and there are {count:,}. Label more, or raise it."
        )
    if options.positive is None:
        return
    index = find_class(options.positive, setup.task.labels)
    positives = round(count * float(np.mean(rows.targets == index)))
    for option, target in (
        ("--target-recall", options.target_recall),
        ("--target-precision", options.target_precision),
    ):
        if target and positives < fewest_rows(1 - target):
            raise too_few_positives(option, target, setup.task.labels[index], positives, count)
