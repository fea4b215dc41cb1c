"""What a fit settles or refuses first: its guarantees, its classes and the model's own head."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from uqtool.data.labels import Labels, usual_positive
from uqtool.data.matching import refuse_if_permuted
from uqtool.data.names import normalise_name
from uqtool.data.rows import Rows, read_segments
from uqtool.data.splits import note_absent_classes
from uqtool.decisions.policy import BY_CLASS, Decisions, find_class, too_few_positives
from uqtool.decisions.selection import fewest_rows
from uqtool.errors import InputError
from uqtool.fitting.setup import Setup
from uqtool.heads.base import FitData
from uqtool.heads.predictions import as_array
from uqtool.messages import note, recording, warn
from uqtool.metrics.estimates import share
from uqtool.sampling import FEWEST_SHARING_ROWS

NEAR_PERFECT = 0.98
CHECKED_ROWS = 20_000
NOTABLE_LONE_SHARE = 0.02


def with_guarantees(setup: Setup) -> Setup:
    """Fill in what the options leave open, so that every fold and later run agrees on it."""
    options, settled = setup.options, {}
    rows = setup.fitting if len(setup.fitting) else setup.plan.test
    if (column := options.coverage_by) is not None:
        table, labels = rows.tables[0], setup.roles.targets.columns
        if column == BY_CLASS:
            if table.find(column) not in (None, *labels):
                note("--coverage-by class means the labels. For the column, spell it CLASS.")
        elif table.require(column, "--coverage-by") in labels:
            column = settled["coverage_by"] = BY_CLASS
        if column == BY_CLASS and "label names" not in setup.task.traits:
            raise InputError("--coverage-by class is for classifiers. Name a column of inputs.")
    if setup.classifies:
        if setup.roles.scores and options.ood_score is None:
            settled["ood_score"] = "entropy"  # scores alone show nothing but their own doubt
        if options.positive is None and len(setup.task.labels) == 2:
            settled["positive"] = _likely_positive(setup, rows)
    setup = replace(setup, opened=setup.opened.with_options(**settled))
    if setup.classifies and len(setup.fitting):
        _check_counts(setup)
    return setup


def decisions_of(setup: Setup) -> Decisions:
    decisions = Decisions(coverage=setup.task.coverage).overridden(setup.options)
    if (column := decisions.coverage_column) is None:
        return decisions
    values = read_segments(setup.fitting.tables, column, "--coverage-by")
    shared = (value for value, rows in Counter(values).items() if rows >= FEWEST_SHARING_ROWS)
    return decisions.model_copy(update={"segments": sorted(shared)})


def segments_of(rows: Rows, decisions: Decisions, device: str) -> Tensor | None:
    if (column := decisions.coverage_column) is None:
        return None
    places = {normalise_name(name): place for place, name in enumerate(decisions.segments)}
    values = read_segments(rows.tables, column, "--coverage-by")
    return torch.tensor(
        [places.get(normalise_name(each), len(places)) for each in values], device=device
    )


def _likely_positive(setup: Setup, rows: Rows) -> str:
    labels, index = setup.task.labels, usual_positive(setup.task.labels)
    if index is None:
        assert rows.targets is not None
        index = int(rows.targets.mean() <= 0.5)
        note(f"The positive class is the rarer one, {labels[index]!r} (--positive).")
    return labels[index]


def _check_counts(setup: Setup) -> None:
    options, rows = setup.options, setup.fitting
    count = options.calibration_rows or len(rows)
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


def without_untrained_head(setup: Setup) -> Setup:
    """A caller's module may end in a layer that was never trained, and so only seems permuted."""
    if setup.opened.module is None or not setup.classifies:
        return setup
    try:
        with recording(quiet=True, silent=True):
            check_own_head(setup, setup.fitting, setup.data_of(setup.fitting))
    except InputError as error:
        note(
            "The module's last layer misses these labels, so a probe is the baseline.",
            cells=str(error),
        )
        return replace(setup, own_head=None)
    return setup


def check_classes(setup: Setup, data: FitData) -> bool:
    """Return what `check_own_head` does."""
    note_absent_classes(data.targets.cpu().numpy(), setup.task.labels, "fitting")
    knew_the_rows = check_own_head(setup, setup.fitting, data)
    if (lone := float(data.lone_rows().double().mean())) >= NOTABLE_LONE_SHARE:
        warn(
            f"{lone:.0%} of the fitting rows have a class that no unrelated row has, so about as "
            "many new rows may have a class that the head never saw. No prediction set holds "
            "those. Label more rows, or merge rare classes."
        )
    return knew_the_rows


def check_own_head(setup: Setup, rows: Rows, data: FitData) -> bool:
    """Say whether the model was trained on the rows. Refuse it if its classes are permuted."""
    own, labels = setup.roles.own_head or setup.source.info.own_head, setup.task.labels
    if own is None or data.own_head is None or not data.classifies or setup.roles.prompting:
        return False
    some = slice(None, None, -(-len(rows) // CHECKED_ROWS))
    predicted = data.own_head(data.features[some]).argmax(dim=1).cpu().numpy()
    wanted = data.targets[some].cpu().numpy()
    columns = (Labels.of(t, setup.reader.label_columns(t), {}) for t in rows.tables)
    written = [label for column in columns for label in column.complete()][some]
    names = own.labels if len(own.labels) > 1 else labels
    settled = setup.task.schema.label_map
    refuse_if_permuted(predicted, wanted, labels, names, written, settled)
    errors = float((predicted != wanted).mean())
    by_guessing = 1 - np.bincount(wanted).max() / len(wanted)
    is_near_perfect = errors <= min(1 - NEAR_PERFECT, by_guessing / 10)
    if len(setup.fitting) and is_near_perfect and not _does_as_well(setup, data, errors):
        warn(
            f"The model is near perfect on the fitting rows ({1 - errors:.1%} right), so it was "
            "probably trained on them. Its calibration needs rows it has not seen: give those as "
            "--data."
        )
        return True
    return False


def _does_as_well(setup: Setup, data: FitData, errors: float) -> bool:
    """Say whether the model's own head errs as seldom on test rows from another source."""
    if setup.plan.is_own_split:
        return False
    assert data.own_head is not None
    test = setup.data_of(setup.plan.test)
    wrong = as_array(data.own_head(test.features).argmax(dim=1) != test.targets)
    return bool(share(wrong)["low"] <= errors + 2 * (errors / len(data.targets)) ** 0.5)
