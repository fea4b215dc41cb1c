"""`fit-head`: freeze a backbone, fit a last layer on its features, and report on it."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from uqtool import distributed
from uqtool.errors import InputError
from uqtool.evaluation.assessment import assess
from uqtool.files import replacing_file
from uqtool.fitting.cross_validation import cross_validate, fold_splits
from uqtool.fitting.depths import tap_depths
from uqtool.fitting.heads import Fitted, fit_heads, without_untrained_head
from uqtool.fitting.learning_curve import learning_curve
from uqtool.fitting.promises import with_promises
from uqtool.fitting.refit import inherited, without_tuned_rows
from uqtool.fitting.related import keep_related_together
from uqtool.fitting.setup import Setup, open_inputs, set_up
from uqtool.fitting.structured import fit_structured
from uqtool.fitting.suspects import suspect_labels
from uqtool.heads.base import Fit, Fitter
from uqtool.heads.calibrator import CalibratorHead, fit_calibrator
from uqtool.heads.table import find_fitter
from uqtool.models.base import HeldOut
from uqtool.models.manifest import Method
from uqtool.models.output import WRITERS
from uqtool.models.policy import refuse_unmet
from uqtool.models.stored import NVIB_FILE
from uqtool.options.commands import FitHeadOptions
from uqtool.options.heads import HeadSettings, check_settings
from uqtool.tasks.base import Layout
from uqtool.tasks.layout import find_layout, find_structured_layout
from uqtool.tasks.table import find_head_task
from uqtool.workflows.saving import manifest_of, save


def fit_head(options: FitHeadOptions) -> dict[str, Any]:
    opened, classes = inherited(open_inputs(options.model, options))
    options, extractor, parent = opened.options, opened.extractor, opened.parent
    located = extractor.located if extractor else None
    fit: Callable[[Setup], Fitted]
    if layout := find_structured_layout(opened.data, located, options.task, options):
        name, fit = options.head, fit_structured
    else:
        layout = find_layout(
            opened.data,
            located.modality if located else None,
            options.task,
            options,
            opened.own_head,
        )
        layout = replace(layout, classes=None if layout.scores else classes)
        name, fitter = _chosen_head(layout, options)
        fit = partial(fit_heads, fitter=fitter)
    setup = with_promises(without_tuned_rows(set_up(opened, layout)))
    if (options.calibration_rows or 0) > len(setup.fitting) / 2:
        raise InputError(
            f"--calibration-rows may be at most half of the {len(setup.fitting)} fitting rows."
        )

    tap_depths(setup)
    setup = without_untrained_head(keep_related_together(setup).without_fitted_rows())
    if options.folds:
        fold_splits(setup)  # refuses too many folds before any fit
    fitted = fit(setup)
    refuse_unmet(fitted.predictor.thresholds(len(setup.fitting)))
    if options.folds:
        plan, parts = cross_validate(setup, fit)
        setup = replace(setup, plan=plan)
    else:
        parts = [HeldOut(fitted.predictor, setup.plan.test, np.arange(len(setup.plan.test)))]
    settings, nvib = asdict(options.head_settings()), parent and parent.manifest.nvib
    method = Method(name=name, settings=settings, details=fitted.fit.details)
    bundled = options.bundle or bool(parent and parent.manifest.bundled)
    manifest = manifest_of(setup, method, fitted, nvib=nvib, bundled=bundled)
    assessment = assess(fitted.predictor, manifest, setup.plan, options, "fit-head", parts)
    if options.learning_curve:
        assessment.report["learning_curve"] = learning_curve(setup, fitter, parts)
    files = {NVIB_FILE: parent.files[NVIB_FILE]} if parent and nvib else {}
    if options.suspects is None:
        return save(setup, manifest, fitted, files, assessment)
    assert isinstance(fitted.fit, Fit)
    suspects = suspect_labels(fitted.rows, setup.task.labels, fitted.fit)
    assessment.report["suspects"] = len(suspects)
    report, path = save(setup, manifest, fitted, files, assessment), Path(options.suspects)
    if distributed.is_first():
        with replacing_file(path.expanduser()) as draft:
            WRITERS[path.suffix.lower()](draft, iter([suspects]), [])
    return report


def _chosen_head(layout: Layout, options: FitHeadOptions) -> tuple[str, Fitter]:
    problem = find_head_task(layout.task).problem
    check_settings(options.head, problem, options)
    is_default = options.head == FitHeadOptions.head and options.head_settings() == HeadSettings()
    if layout.scores is not None and problem == "classification" and is_default:
        return CalibratorHead.kind, fit_calibrator
    return options.head, find_fitter(options.head, problem)
