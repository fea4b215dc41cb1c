"""`fit-head`: freeze a backbone, fit a last layer on its features, and report on it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from uqtool import distributed
from uqtool.commands.saving import manifest_of, save
from uqtool.data.rounds import are_random
from uqtool.errors import InputError
from uqtool.evaluation.assessment import assess
from uqtool.fitting.checks import with_guarantees, without_untrained_head
from uqtool.fitting.cross_validation import (
    cross_validate,
    fold_splits,
    learning_curve,
    suspect_labels,
)
from uqtool.fitting.few_labels import (
    as_classification,
    next_labels,
    with_given_classes,
    with_pool,
    with_unlabelled,
)
from uqtool.fitting.fit import Fitted, fit
from uqtool.fitting.refit import inherited, without_tuned_rows
from uqtool.fitting.related import keep_related_together
from uqtool.fitting.setup import Setup, open_inputs, set_up
from uqtool.fitting.taps import tap_depths
from uqtool.heads.calibrator import CalibratorHead, fit_calibrator
from uqtool.heads.registry import find_fitter
from uqtool.options.commands import FitHeadOptions
from uqtool.options.heads import check_settings
from uqtool.options.tasks import head_tasks
from uqtool.predictor.manifest import Manifest, Method
from uqtool.predictor.output import write_table
from uqtool.predictor.predictor import ScoredPart
from uqtool.predictor.stored import NVIB_FILE
from uqtool.report.gates import Requirement, check_early, decided
from uqtool.tasks.columns import ColumnRoles
from uqtool.tasks.fits import HeadMethod
from uqtool.tasks.registry import find_task


def fit_head(options: FitHeadOptions) -> dict[str, Any]:
    requirements = [Requirement.parse(each) for each in options.require]
    setup, name, method = prepared(options, requirements)
    options, parent = setup.options, setup.opened.parent
    if options.folds:
        fold_splits(setup)  # refuses too many folds before any fit
    fitted = fit(setup, method)
    fitted.predictor.policy.refuse_unmet(len(setup.fitting))
    if options.folds:
        plan, parts = cross_validate(setup, partial(fit, method=method))
        setup = replace(setup, plan=plan)
    else:
        parts = [ScoredPart(fitted.predictor, setup.plan.test, np.arange(len(setup.plan.test)))]
    manifest = described(setup, name, fitted)
    assessment = assess(fitted.predictor, manifest, setup.plan, options, "fit-head", parts)
    if count := int((~are_random(setup.fitting.tables)).sum()):
        assessment.report["chosen_rows"] = count
    if gain := next_labels(setup):
        assessment.report["next_labels"] = gain
    if options.learning_curve:
        assessment.report["learning_curve"] = learning_curve(setup, method, parts)
    if requirements:
        assessment.report |= decided(requirements, assessment.report)
    files = {NVIB_FILE: parent.files[NVIB_FILE]} if parent and manifest.nvib else {}
    if options.suspects is None:
        return save(setup, manifest, fitted, files, assessment)
    suspects = suspect_labels(setup.task, fitted.rows, fitted.fit)
    assessment.report["suspects"] = len(suspects)
    report = save(setup, manifest, fitted, files, assessment)
    if distributed.is_first():
        write_table(Path(options.suspects).expanduser(), [suspects])
    return report


def prepared(
    options: FitHeadOptions, requirements: Sequence[Requirement] = ()
) -> tuple[Setup, str, HeadMethod]:
    """Return the rows, read and divided, and the head's name and method."""
    opened, classes = inherited(open_inputs(options.model, options))
    opened = as_classification(opened)
    roles = opened.find_roles(head_tasks())
    roles = with_given_classes(opened, replace(roles, classes=None if roles.scores else classes))
    opened, roles = with_pool(opened, roles)
    name, method = _chosen_head(roles, opened.options)
    setup = with_guarantees(without_tuned_rows(set_up(opened, roles)))
    if (options.calibration_rows or 0) > len(setup.fitting) / 2:
        raise InputError(
            f"--calibration-rows may be at most half of the {len(setup.fitting)} fitting rows."
        )
    check_early(requirements, setup.plan, setup.task)
    tap_depths(setup)
    setup = without_untrained_head(keep_related_together(setup).without_fitted_rows())
    return with_unlabelled(setup), name, method


def described(setup: Setup, name: str, fitted: Fitted) -> Manifest:
    options, parent = setup.options, setup.opened.parent
    record = Method(name=name, settings=asdict(options.head_settings()), details=fitted.fit.details)
    bundled = options.bundle or bool(parent and parent.manifest.bundled)
    return manifest_of(setup, record, fitted, nvib=parent and parent.manifest.nvib, bundled=bundled)


def _chosen_head(roles: ColumnRoles, options: FitHeadOptions) -> tuple[str, HeadMethod]:
    if (problem := find_task(roles.task).problem) is None:  # the task has a head of its own
        return options.head, "temperature"
    check_settings(options.head, problem, options)
    if roles.scores is not None and problem == "classification" and options.has_default_head:
        return CalibratorHead.kind, fit_calibrator
    return options.head, find_fitter(options.head, problem)
