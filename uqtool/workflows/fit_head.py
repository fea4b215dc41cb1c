"""`fit-head`: freeze a backbone, fit a last layer on its features, and report on it."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from uqtool.errors import InputError
from uqtool.evaluation.assessment import assess
from uqtool.fitting.cross_validation import cross_validate, fold_splits
from uqtool.fitting.depths import tap_depths
from uqtool.fitting.heads import fit_heads
from uqtool.fitting.learning_curve import learning_curve
from uqtool.fitting.refit import inherited, warn_of_tuned_rows
from uqtool.fitting.related import keep_related_together
from uqtool.fitting.setup import open_inputs, set_up
from uqtool.heads.table import find_fitter
from uqtool.models.base import HeldOut
from uqtool.models.manifest import Method
from uqtool.models.stored import NVIB_FILE
from uqtool.options.commands import FitHeadOptions
from uqtool.options.heads import check_settings
from uqtool.tasks.layout import find_layout
from uqtool.tasks.table import find_head_task
from uqtool.workflows.outputs import check_checkpoint_folder
from uqtool.workflows.saving import manifest_of, save


def fit_head(options: FitHeadOptions) -> dict[str, Any]:
    check_checkpoint_folder(options)
    opened, classes = inherited(open_inputs(options.model, options))
    options, extractor, parent = opened.options, opened.extractor, opened.parent
    modality = extractor.located.modality if extractor else None
    layout = find_layout(opened.data, modality, options.task, options, opened.own_head)
    layout = replace(layout, classes=classes)
    problem = find_head_task(layout.task).problem
    check_settings(options.head, problem, options)
    fitter = find_fitter(options.head, problem)
    setup = set_up(opened, layout)
    if (options.calibration_rows or 0) > len(setup.fitting) / 2:
        raise InputError(
            f"--calibration-rows may be at most half of the {len(setup.fitting)} fitting rows."
        )

    warn_of_tuned_rows(setup)
    tap_depths(setup)
    setup = keep_related_together(setup)
    if options.folds:
        fold_splits(setup)  # refuses too many folds before any fit
    fitted = fit_heads(setup, fitter)
    if options.folds:
        plan, parts = cross_validate(setup, fitter)
        setup = replace(setup, plan=plan)
    else:
        parts = [HeldOut(fitted.predictor, setup.plan.test, np.arange(len(setup.plan.test)))]
    settings, nvib = asdict(options.head_settings()), parent and parent.manifest.nvib
    method = Method(name=options.head, settings=settings, details=fitted.details)
    bundled = options.bundle or bool(parent and parent.manifest.bundled)
    manifest = manifest_of(setup, method, fitted, nvib=nvib, bundled=bundled)
    assessment = assess(
        fitted.predictor, manifest, setup.plan, setup.seen, options, "fit-head", parts
    )
    if options.learning_curve:
        assessment.report["learning_curve"] = learning_curve(setup, fitter, parts)
    files = {NVIB_FILE: parent.files[NVIB_FILE]} if parent and nvib else {}
    return save(setup, manifest, fitted, files, assessment)
