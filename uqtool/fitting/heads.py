"""From a set-up to heads: the fit, both baselines, the detector and the conformal scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.sources import FeatureSource
from uqtool.backbones.spec import Features
from uqtool.data.labels import Labels
from uqtool.data.matching import refuse_if_permuted
from uqtool.data.rows import Rows
from uqtool.data.splits import note_absent_classes
from uqtool.decisions.conformal import ConformalScores
from uqtool.decisions.fences import Fences
from uqtool.decisions.ood import SCORES, Detector, Scores, fit_detector
from uqtool.decisions.reference import MOST_ROWS, Columns, Reference
from uqtool.errors import InputError
from uqtool.fitting.depths import with_depths
from uqtool.fitting.promises import decisions_of, needs_every_row, segments_of
from uqtool.fitting.setup import Setup
from uqtool.heads.base import Fit, FitData, Fitter, Head
from uqtool.heads.baselines import fit_baselines, unscaled
from uqtool.heads.core.chunks import chunks
from uqtool.heads.core.selection import unless_beaten
from uqtool.heads.predictions import ClassPrediction, some_rows
from uqtool.heads.probe import PointEstimate, point_estimate
from uqtool.messages import collecting, note, recording, status, warn
from uqtool.metrics.estimates import share
from uqtool.models.base import HeldOut
from uqtool.models.heads import HeadPredictor, Member
from uqtool.models.manifest import Decisions
from uqtool.models.structured import StructuredPredictor
from uqtool.options.commands import FitHeadOptions
from uqtool.options.heads import HeadSettings
from uqtool.sampling import Relations, folds
from uqtool.tasks.base import HeadTask, as_array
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
    classifier: PointEstimate | None

    @classmethod
    def fit(cls, data: FitData) -> "Baselines":
        point = point_estimate(data)
        return cls(*fit_baselines(data, point), point if data.classifies else None)

    def as_fit(self, name: str) -> Fit:
        if name == "temperature":
            return self.temperature
        point = self.classifier
        assert point is not None
        rows, held_out = point.held_out_rows, ClassPrediction.from_logits(point.held_out)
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
        holds_out_all=needs_every_row(setup, rows),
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
            fit = chosen_fit(setup, data, fit, own) if fit else own.as_fit(str(fitter))
            gaps = setup.reader.schema.gap_weights()
            detector, scored, outlier_scores = fit_detector(data, fit, own.classifier, gaps)
        for each in fit.warnings:
            note(each)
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
    # Among several classes, only the reference tells each row's odds of the positive one.
    most_rows = len(rows) if decisions.target_precision and data.classes > 2 else MOST_ROWS
    if setup.calibration is None:
        segments = segments_of(rows, decisions, setup.device)
        flags = partial(held_out_flags, data, detector, scored, outlier_scores, predictor.scores)
        conformal = ConformalScores.out_of_fold(data, fit, segments, flags)
        order = fit.held_out_rows.argsort()
        held_out = some_rows(fit.held_out, order[torch.isin(fit.held_out_rows[order], scored)])
        bare = replace(data, features=data.features[:, :0], layers={}).take(scored)
        segments = None if segments is None else segments[scored]
        reference = Reference.of(bare, held_out, outlier_scores, segments, columns, most_rows)
    else:
        new = _read(setup, setup.calibration, source)
        segments = segments_of(setup.calibration, decisions, setup.device)
        held_out, outlier_scores, _ = predictor.assessed(Features(new.features, new.layers))
        conformal = ConformalScores.on_new_rows(data, new, held_out, segments)
        conformal.flagged = detector.flags(outlier_scores)
        reference = Reference.of(new, held_out, outlier_scores, segments, columns, most_rows)
    predictor = replace(
        predictor, decisions=decisions, conformal=conformal.unordered(), reference=reference
    )
    return Fitted(predictor, fit, rows, said.warnings)


def chosen_fit(setup: Setup, data: FitData, fit: Fit, baselines: Baselines) -> Fit:
    """Keep the baseline if the head lost to it, unless the user asked for that very head."""
    options = setup.options
    if not isinstance(options, FitHeadOptions) or options.ood_score == "epistemic":
        return fit
    is_default = options.head == FitHeadOptions.head and options.head_settings() == HeadSettings()
    if not (is_default or options.head == "auto"):
        return fit
    return unless_beaten(data, fit, baselines.temperature, setup.task.primary)


def held_out_flags(
    data: FitData,
    detector: Detector,
    scored: Tensor,
    scores: Scores,
    score: Callable[[Features], Scores],
    rows: Tensor,
) -> Tensor:  # (rows, SCORES)
    """Flag `rows` by the held-out `scores` of the `scored` ones, and others by a new `score`."""
    flags = detector.flags(scores).new_zeros(len(data.targets), len(SCORES))
    flags[scored] = detector.flags(scores)
    if len(others := rows[~torch.isin(rows, scored)]):
        for part in chunks(others):
            flags[part] = detector.flags(score(Features(data.features, data.layers).take(part)))
    return flags[rows]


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


def without_untrained_head(setup: Setup) -> Setup:
    """A caller's module may end in a layer that was never trained, and so only seems permuted."""
    if setup.opened.module is None or not setup.classifies:
        return setup
    try:
        with recording(quiet=True, silent=True):
            _check_own_head(setup, setup.fitting, _read(setup, setup.fitting, setup.source))
    except InputError as error:
        note(
            "The module's last layer misses these labels, so a probe is the baseline.",
            cells=str(error),
        )
        return replace(setup, own_head=None)
    return setup


def _check_classes(setup: Setup, data: FitData) -> None:
    note_absent_classes(data.targets.cpu().numpy(), setup.task.labels, "fitting")
    _check_own_head(setup, setup.fitting, data)
    if (lone := float(data.lone_rows().double().mean())) >= NOTABLE_LONE_SHARE:
        warn(
            f"{lone:.0%} of the fitting rows have a class that no unrelated row has, so about as "
            "many new rows may have a class that the head never saw. No prediction set holds "
            "those. Label more rows, or merge rare classes."
        )


def _check_own_head(setup: Setup, rows: Rows, data: FitData) -> None:
    """A model's own head misleads if its classes are in another order, or it knows the rows."""
    own, labels = setup.source.card.own_head, setup.task.labels
    if own is None or data.own_head is None or not data.classifies:
        return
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


def _does_as_well(setup: Setup, data: FitData, errors: float) -> bool:
    """Say whether the model's own head errs as seldom on test rows from another source."""
    if setup.plan.is_own_split:
        return False
    assert data.own_head is not None
    test = _read(setup, setup.plan.test, setup.source)
    wrong = as_array(data.own_head(test.features).argmax(dim=1) != test.targets)
    return bool(share(wrong)["low"] <= errors + 2 * (errors / len(data.targets)) ** 0.5)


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
