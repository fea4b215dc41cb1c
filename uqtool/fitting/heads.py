"""From a set-up to heads: the fit, both baselines, the detector and the conformal scores."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.sources import FeatureSource
from uqtool.backbones.spec import Features
from uqtool.data.labels import Labels
from uqtool.data.matching import warn_if_permuted
from uqtool.data.rows import Rows
from uqtool.data.splits import warn_of_absent_classes
from uqtool.decisions.conformal import ConformalScores
from uqtool.decisions.fences import Fences
from uqtool.decisions.ood import fit_detector
from uqtool.decisions.reference import Columns, Reference
from uqtool.errors import InputError
from uqtool.fitting.depths import with_depths
from uqtool.fitting.promises import decisions_of, segments_of
from uqtool.fitting.setup import Setup
from uqtool.heads.base import Fit, FitData, Fitter, Head
from uqtool.heads.baselines import fit_baselines, unscaled
from uqtool.heads.predictions import ClassPrediction, some_rows
from uqtool.heads.probe import point_estimate
from uqtool.messages import collecting, note, status, warn
from uqtool.models.base import HeldOut
from uqtool.models.heads import HeadPredictor, Member
from uqtool.models.manifest import Decisions
from uqtool.models.structured import StructuredPredictor
from uqtool.options.heads import HeadSettings
from uqtool.sampling import Relations, folds
from uqtool.tasks.base import HeadTask
from uqtool.tasks.structured import StructuredFit

NEAR_PERFECT = 0.98
CHECKED_ROWS = 20_000
NOTABLE_LONE_SHARE = 0.02
SPREAD_FOLDS = 5


class Fitted(NamedTuple):
    predictor: HeadPredictor | StructuredPredictor
    fit: Fit | StructuredFit
    rows: Rows  # that it was made on
    warnings: list[str]  # every later report repeats them


@dataclass(frozen=True)
class Baselines:
    original: Head
    temperature: Fit
    logits: tuple[Tensor, Tensor] | None  # rows, and held-out logits for them

    @classmethod
    def fit(cls, data: FitData) -> "Baselines":
        point = point_estimate(data)
        logits = (point.held_out_rows, point.held_out) if data.classifies else None
        return cls(*fit_baselines(data, point), logits)

    def as_fit(self, name: str) -> Fit:
        if name == "temperature":
            return self.temperature
        assert self.logits is not None
        rows, held_out = self.logits[0], ClassPrediction.from_logits(self.logits[1])
        return Fit(head=self.original, held_out_rows=rows, held_out=held_out)

    def members(self, source: FeatureSource) -> dict[str, Member]:
        heads = {"original": self.original, "temperature": self.temperature.head}
        return {name: Member(source, head) for name, head in heads.items()}


def fit_data(setup: Setup, rows: Rows, features: Features) -> FitData:
    task, features = cast(HeadTask, setup.task), features.to(setup.device)
    options = setup.options
    return FitData(
        task=task.problem,
        features=features.last,
        layers=features.layers,
        targets=torch.tensor(rows.targets, device=setup.device),
        classes=len(task.labels) if task.problem == "classification" else 0,
        own_head=setup.own_head and setup.own_head.to(setup.device),
        tabular=setup.tabular,
        relations=rows.relations,
        seed=options.seed,
        settings=options.head_settings() if isinstance(options, HeadSettings) else HeadSettings(),
    )


def fit_heads(
    setup: Setup,
    fitter: Fitter | Literal["original", "temperature"],
    source: FeatureSource | None = None,
) -> Fitted:
    """`source` gives the fitted head other features than the baselines'.

    A baseline's name as the fitter takes that baseline, on those features.
    """
    source, options = source or setup.source, setup.options
    decisions = decisions_of(setup)
    if count := getattr(options, "calibration_rows", None):
        setup = setup.calibrating_on(count)
    rows = setup.fitting
    refuse_constant_targets(rows.targets, setup.task.labels)
    with collecting() as said:
        for each in setup.source.card.warnings:
            warn(each)
        data = plain = _read(setup, rows, setup.source)
        if source is not setup.source:
            data = _read(setup, rows, source)
        if data.classifies:
            _check_classes(setup, plain)
        name = (not setup.layout.scores and getattr(options, "head", None)) or "the calibration"
        with status(f"Fitting {name}") as step:
            data = replace(data, progress=step)
            # First, as it may be refused.
            fit = None if isinstance(fitter, str) else with_depths(setup, rows, fitter)(data)
            baselines = own = Baselines.fit(replace(plain, progress=step))
            if source is not setup.source:
                own = Baselines.fit(data)
            fit = fit or own.as_fit(str(fitter))
            gaps = setup.reader.schema.gap_weights()
            detector, scored, outlier_scores = fit_detector(data, fit, own.logits, gaps)
        for each in fit.warnings:
            warn(each)
    if setup.layout.scores and data.classifies:  # no probability is too far out to calibrate
        detector.fences = Fences.widest(detector.landmarks.last)
    predictor = HeadPredictor(
        task=cast(HeadTask, setup.task),
        members={"fitted": Member(source, fit.head), **baselines.members(setup.source)},
        decisions=Decisions(),
        tabular=setup.tabular,
        detector=detector,
    )
    columns = Columns.of(data) if setup.tabular else None
    if setup.calibration is None:
        segments = segments_of(rows, decisions, setup.device)
        conformal = ConformalScores.out_of_fold(data, fit, segments)
        order = fit.held_out_rows.argsort()
        held_out = some_rows(fit.held_out, order[torch.isin(fit.held_out_rows[order], scored)])
        bare = replace(data, features=data.features[:, :0], layers={}).take(scored)
        segments = None if segments is None else segments[scored]
        reference = Reference.of(bare, held_out, outlier_scores, segments, columns)
    else:
        new = _read(setup, setup.calibration, source)
        segments = segments_of(setup.calibration, decisions, setup.device)
        conformal = ConformalScores.on_new_rows(data, fit, new, detector.fences, segments)
        held_out, outlier_scores, _ = predictor.assessed(Features(new.features, new.layers))
        reference = Reference.of(new, held_out, outlier_scores, segments, columns)
    predictor = replace(predictor, decisions=decisions, conformal=conformal, reference=reference)
    return Fitted(predictor, fit, rows, said.warnings)


def plain_heads(setup: Setup) -> HeadPredictor:
    """Return the model's own head as it is and, if there are rows to fit it on, a temperature."""
    options, has_rows = setup.options, len(setup.fitting) > 0
    if setup.own_head is None:
        raise InputError(
            "The model has no trained head for these labels. Match them to its "
            "classes with --label-map, or give it one with `uqtool fit-head`."
        )
    task = cast(HeadTask, setup.task)
    if not has_rows and task.problem == "regression":
        raise InputError(
            "A plain regression model states no spread. Give --data a train and a test split, "
            "or use `uqtool fit-head`."
        )
    rows = setup.fitting if has_rows else setup.plan.test
    data = _read(setup, rows, setup.source)
    _check_own_head(setup, rows, data)
    if has_rows:
        members = Baselines.fit(data).members(setup.source)
    else:
        note("The data has one split, so there are no other rows to fit a temperature on.")
        members = {"original": Member(setup.source, unscaled(setup.own_head))}
    decisions = Decisions(ood_score="entropy").overridden(options)
    return HeadPredictor(
        task=task,
        members={"fitted": members["original"]} | members,
        decisions=decisions,
        tabular=setup.tabular,
    )


def refuse_constant_targets(targets: Any, labels: list[str]) -> None:
    if targets.ndim == 1 and len(np.unique(targets)) < 2:
        raise InputError(
            f"Every fitting row has the class {labels[targets[0]]!r}. Give rows of at least two "
            "classes, or check --label-column and --max-rows."
        )
    if targets.ndim == 2 and (constant := np.ptp(targets, axis=0) == 0).any():
        raise InputError(
            f"The target {labels[constant.argmax()]!r} is the same in every fitting row. "
            "Check --label-column."
        )


def _read(setup: Setup, rows: Rows, source: FeatureSource) -> FitData:
    return fit_data(setup, rows, source.features(rows.inputs, rows.name))


def _check_classes(setup: Setup, data: FitData) -> None:
    warn_of_absent_classes(data.targets.cpu().numpy(), setup.task.labels, "fitting")
    _check_own_head(setup, setup.fitting, data)
    if (share := float(data.lone_rows().double().mean())) >= NOTABLE_LONE_SHARE:
        warn(
            f"{share:.0%} of the fitting rows have a class that no unrelated row has, so about as "
            "many new rows may have a class that the head never saw. No prediction set holds "
            "those. Label more rows, or merge rare classes."
        )


def _check_own_head(setup: Setup, rows: Rows, data: FitData) -> None:
    """Warn of the two ways in which a model's own head misleads."""
    own, labels = setup.source.card.own_head, setup.task.labels
    if own is None or data.own_head is None or not data.classifies:
        return
    some = slice(None, None, -(-len(rows) // CHECKED_ROWS))
    predicted = data.own_head(data.features[some]).argmax(dim=1).cpu().numpy()
    wanted = data.targets[some].cpu().numpy()
    columns = (Labels.of(t, setup.reader.label_columns(t), {}) for t in rows.tables)
    written = [label for column in columns for label in column.complete()][some]
    warn_if_permuted(
        predicted, wanted, labels, own.labels if len(own.labels) > 1 else labels, written
    )
    if len(setup.fitting) and (accuracy := float((predicted == wanted).mean())) >= NEAR_PERFECT:
        warn(
            f"The model is near perfect on the fitting rows ({accuracy:.1%} right), so it was "
            "probably trained on them. Its calibration needs rows it has not seen: give those as "
            "--data."
        )


def logged_numbers(setup: Setup) -> list[HeldOut]:
    """A logged number states no spread, so each fold's is that of the other folds' errors."""
    rows, parts = setup.plan.test, []
    data, relations = _read(setup, rows, setup.source), Relations(rows.relations.groups)
    for others, held_out in folds(np.zeros(len(rows)), SPREAD_FOLDS, data.seed, relations):
        if len(others) < 2:
            raise InputError(f"{rows.name} has too few rows to measure its errors. Give more.")
        member = Member(setup.source, Baselines.fit(data.take(others)).original)
        predictor = HeadPredictor(
            task=cast(HeadTask, setup.task),
            members={"fitted": member, "original": member},
            decisions=Decisions(ood_score="entropy").overridden(setup.options),
            tabular=True,
        )
        parts.append(HeldOut(predictor, rows.take(held_out), held_out))
    note("The predictions state no spread, so each row gets the RMSE of other rows as its own.")
    return parts
