"""`fit-head`: freeze a backbone, fit a last layer on its features, and report on it."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from uqtool import checkpoint
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.modules import ModuleFeatures, weights_hash
from uqtool.backbones.spec import Features, Runtime
from uqtool.data.sampling import balanced_order, split
from uqtool.data.splits import divide, open_labelled, warn_of_absent_classes
from uqtool.decisions.conformal import ConformalScores
from uqtool.decisions.ood import fit_detector
from uqtool.errors import InputError
from uqtool.evaluation.assessment import assess
from uqtool.fitting.heads import Baselines, check_own_head, fit_data, record_split, save
from uqtool.heads.base import FitData
from uqtool.heads.table import find_fitter
from uqtool.messages import status, transcript, warn
from uqtool.metrics.summary import summarise
from uqtool.models.heads import Member, Predictor, extract
from uqtool.models.loaders import through_module
from uqtool.models.manifest import Decisions, Manifest, Method, ModuleRecord
from uqtool.models.stored import (
    HEAD_FILE,
    NVIB_FILE,
    Stored,
    head_tensors,
    open_backbone,
    refuse_model_options,
    runtime_of,
)
from uqtool.options.commands import FitHeadOptions
from uqtool.options.heads import check_settings
from uqtool.tasks.layout import describe_task, find_layout, refuse_constant_targets
from uqtool.tasks.plan import make_plan
from uqtool.tasks.reader import RowReader, Rows, read_inputs, strata
from uqtool.workflows.commands import head_settings

SMALLEST_SUBSET = 30  # rows, on the learning curve
CURVE_POINTS = 6


def fit_head(options: FitHeadOptions) -> dict[str, Any]:
    checkpoint.check_target(Path(options.out).expanduser(), options.overwrite)
    runtime, settings = runtime_of(options), head_settings(options)
    module = ModuleFeatures(options.model) if isinstance(options.model, nn.Module) else None
    if module is not None:
        options = through_module(module, options)
    source = open_labelled(options.data, options)
    extractor, parent = _open_model(options, runtime)
    layout = find_layout(
        source, extractor.located.modality if extractor else None, options.task, options
    )
    check_settings(options.head, layout.task, settings)
    find_fitter(options.head, layout.task)
    division = divide(source, options.test_data, options, layout.labels[0], layout.strata)

    own = extractor.card.own_head if extractor else module.own_head if module else None
    if module and own and layout.task == "regression":
        own = replace(own, problem="regression")
    own = None if options.no_own_head else own
    described, own_layer = describe_task(layout, division.fitting, division.test, own)
    manifest = Manifest(
        **described,
        method=Method(name=options.head, settings=asdict(settings)),
        original="probe" if own_layer is None else "checkpoint",
        backbone=extractor.spec if extractor else None,
        bundled=bool(extractor and (options.bundle or (parent and parent.manifest.bundled))),
        preprocessing=extractor.card.preprocessing if extractor else {},
        nvib=parent.manifest.nvib if parent else None,
        decisions=Decisions().overridden(options),
        seed=options.seed,
    )
    if module is not None:
        name = type(module.module).__name__
        manifest.module = ModuleRecord(architecture=name, weights_hash=weights_hash(module.module))
    reader = RowReader(manifest, options)
    targets = np.concatenate([reader.targets(table) for table in division.fitting])
    refuse_constant_targets(targets, manifest.labels)
    if (options.calibration_rows or 0) > len(targets) / 2:
        raise InputError(
            f"--calibration-rows may be at most half of the {len(targets)} fitting rows."
        )
    inputs = read_inputs(manifest.inputs, division.fitting)
    test, split_tensors = record_split(reader, source.name, division, inputs)
    plan = make_plan(reader, options, test, division.outliers)

    earlier_warnings = len(transcript().warnings)
    for each in extractor.card.warnings if extractor else ():
        warn(each)
    if manifest.task == "classification":
        warn_of_absent_classes(targets, manifest.labels, "fitting")
    features = extract(extractor, inputs, "the fitting rows")
    data = fit_data(manifest, features, targets, own_layer, runtime.device, settings=settings)
    check_own_head(data, manifest, own.labels if own else [], division.fitting)
    predictor = _fit(manifest, extractor, data, features.to(runtime.device).early, options)
    manifest.warnings = transcript().warnings[earlier_warnings:]

    assessment = assess(predictor, plan, options, "fit-head")
    if options.learning_curve:
        assessment.report["learning_curve"] = _learning_curve(predictor, data, test)
    files = {HEAD_FILE: head_tensors(predictor)}
    if parent is not None and manifest.nvib is not None:
        files[NVIB_FILE] = parent.files[NVIB_FILE]
    return save(options, manifest, files, split_tensors, extractor, assessment)


def _open_model(
    options: FitHeadOptions, runtime: Runtime
) -> tuple[Extractor | None, Stored | None]:
    if options.model is None or isinstance(options.model, nn.Module):
        refuse_model_options(options, None)
        if options.bundle:
            raise InputError("--bundle copies a MODEL's files, and there are none. Leave it out.")
        return None, None
    if not isinstance(options.model, str):
        raise InputError("The model must be a name, a folder or a torch.nn.Module.")
    if not checkpoint.is_checkpoint(Path(options.model).expanduser()):
        return open_backbone(options.model, options, runtime), None
    parent = Stored.read(options.model)
    if parent.manifest.backbone is None:
        raise InputError(f"The checkpoint {options.model} has no backbone. Leave MODEL out.")
    refuse_model_options(options, parent.manifest.backbone)
    return parent.extractor(runtime), parent


def _fit(
    manifest: Manifest,
    extractor: Extractor | None,
    data: FitData,
    early: torch.Tensor | None,
    options: FitHeadOptions,
) -> Predictor:
    whole, calibration = data, None
    if options.calibration_rows:
        # A plain random sample, as the guarantee needs rows that are exchangeable with new ones.
        kept, calibration = split([0] * len(data.targets), options.calibration_rows, data.seed)
        data, early = _subset(data, kept), None if early is None else early[kept]
        refuse_constant_targets(data.targets.cpu().numpy(), manifest.labels)
    with status(f"Fitting {options.head}") as step:
        data = replace(data, progress=step)
        fit = find_fitter(options.head, data.task)(data)
        baselines = Baselines.fit(data)
        detector = fit_detector(data, early, fit, baselines.logits)
    for each in fit.warnings:
        warn(each)
    if calibration is None:
        held_out = ConformalScores.of(fit.held_out, data.targets[fit.held_out_rows])
    else:
        held_out = ConformalScores.of(
            fit.head(whole.features[calibration]), whole.targets[calibration]
        )
    heads = {
        "fitted": fit.head,
        "original": baselines.original,
        "temperature": baselines.temperature.head,
    }
    manifest.heads = {name: head.kind for name, head in heads.items()}
    manifest.method.details = fit.details
    return Predictor(
        manifest=manifest,
        members={name: Member(extractor, head) for name, head in heads.items()},
        detector=detector,
        held_out=held_out,
        device=str(data.features.device),
    )


def _subset(data: FitData, rows: Any) -> FitData:
    return replace(data, features=data.features[rows], targets=data.targets[rows])


def _learning_curve(predictor: Predictor, data: FitData, test: Rows) -> list[dict[str, Any]]:
    """Refit on nested subsets, each half of the next, and score each on the test rows."""
    manifest, total = predictor.manifest, len(data.targets)
    order = balanced_order(strata(data.targets.cpu().numpy(), total), data.seed)
    smallest = max(SMALLEST_SUBSET, 2 * len(data.targets.unique()) if data.classes else 0)
    sizes = [size for power in range(CURVE_POINTS, 0, -1) if (size := total >> power) >= smallest]
    features: Features = extract(predictor.members["fitted"].extractor, test.inputs, test.name)
    unflagged = manifest.model_copy(update={"decisions": Decisions(ood_score="entropy")})
    points = []
    with status("Refitting on subsets") as step:
        for size in [*sizes, total]:
            step(f"{size} rows")
            members = predictor.members
            if size < total:
                subset = _subset(data, order[:size])
                baselines, fit = (
                    Baselines.fit(subset),
                    find_fitter(manifest.method.name, data.task)(subset),
                )
                heads = (fit.head, baselines.original, baselines.temperature.head)
                members = {
                    name: Member(None, head) for name, head in zip(members, heads, strict=True)
                }
            smaller = Predictor(manifest=unflagged, members=members, device=predictor.device)
            scored = smaller.score_features(dict.fromkeys(members, features), test.targets)
            points.append({"rows": size, "models": summarise(scored.frames, data.seed)[0]})
    return points
