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
from uqtool.data.sampling import split
from uqtool.data.splits import warn_of_absent_classes
from uqtool.decisions.conformal import ConformalScores
from uqtool.decisions.ood import fit_detector
from uqtool.errors import InputError
from uqtool.fitting.setup import Setup
from uqtool.heads.base import Fit, FitData, Fitter, Head
from uqtool.heads.baselines import fit_baselines, unscaled
from uqtool.heads.predictions import ClassPrediction
from uqtool.heads.probe import point_estimate
from uqtool.messages import note, status, transcript, warn
from uqtool.models.heads import HeadPredictor, Member
from uqtool.models.manifest import Decisions
from uqtool.options.heads import HeadSettings
from uqtool.tasks.base import HeadTask

NEAR_PERFECT = 0.98
CHECKED_ROWS = 20_000
TEMPERATURE_ROWS = 1000  # for a plain model


class Fitted(NamedTuple):
    predictor: HeadPredictor
    details: dict[str, Any]  # what the fit chose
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
        tabular=setup.reader.schema.modality == "table",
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
    rows, source, earlier = setup.fitting, source or setup.source, len(transcript().warnings)
    refuse_constant_targets(rows.targets, setup.task.labels)
    for each in setup.source.card.warnings:
        warn(each)
    whole = plain = _read(setup, rows, setup.source)
    if source is not setup.source:
        whole = _read(setup, rows, source)
    if whole.classifies:
        warn_of_absent_classes(whole.targets.cpu().numpy(), setup.task.labels, "fitting")
    _check_own_head(setup, rows, plain)
    data, calibration = whole, None
    if count := getattr(setup.options, "calibration_rows", None):
        # A plain random sample, as the guarantee needs rows that are exchangeable with new ones.
        kept, calibration = split([0] * len(rows), count, data.seed)
        data = plain = whole.take(kept)
        refuse_constant_targets(data.targets.cpu().numpy(), setup.task.labels)

    with status(f"Fitting {getattr(setup.options, 'head', 'the calibration')}") as step:
        data = replace(data, progress=step)
        fit = None if isinstance(fitter, str) else fitter(data)  # first, as it may be refused
        baselines = own = Baselines.fit(replace(plain, progress=step))
        if source is not setup.source:
            own = Baselines.fit(data)
        fit = fit or own.as_fit(str(fitter))
        detector = fit_detector(data, fit, own.logits)
    for each in fit.warnings:
        warn(each)
    if calibration is None:
        scores = ConformalScores.of(fit.held_out, data.targets[fit.held_out_rows])
    else:
        scores = ConformalScores.of(
            fit.head(whole.features[calibration]), whole.targets[calibration]
        )
    predictor = HeadPredictor(
        task=cast(HeadTask, setup.task),
        members={"fitted": Member(source, fit.head), **baselines.members(setup.source)},
        decisions=Decisions().overridden(setup.options),
        detector=detector,
        conformal=scores,
    )
    return Fitted(predictor, fit.details, transcript().warnings[earlier:])


def plain_heads(setup: Setup) -> HeadPredictor:
    """Return the model's own head as it is and, if there are rows to fit it on, a temperature."""
    options, has_rows = setup.options, len(setup.fitting) > 0
    if setup.own_head is None:
        raise InputError(
            f"{options.checkpoint} has no trained head for these labels. Match them to its "
            "classes with --label-map, or give it one with `uqtool fit-head`."
        )
    task = cast(HeadTask, setup.task)
    if not has_rows and task.problem == "regression":
        raise InputError(
            "A plain regression model states no spread. Give --data a train and a test split, "
            "or use `uqtool fit-head`."
        )
    rows = setup.fitting.sample(TEMPERATURE_ROWS, options.seed) if has_rows else setup.plan.test
    data = _read(setup, rows, setup.source)
    _check_own_head(setup, rows, data)
    if has_rows:
        members = Baselines.fit(data).members(setup.source)
    else:
        note("The data has one split, so there are no other rows to fit a temperature on.")
        members = {"original": Member(setup.source, unscaled(setup.own_head))}
    decisions = Decisions(ood_score="entropy").overridden(options)
    return HeadPredictor(
        task=task, members={"fitted": members["original"]} | members, decisions=decisions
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


def _check_own_head(setup: Setup, rows: Rows, data: FitData) -> None:
    """Warn of the two ways in which a model's own head misleads."""
    own, labels = setup.source.card.own_head, setup.task.labels
    if own is None or data.own_head is None or not data.classifies:
        return
    some = slice(None, None, -(-len(rows) // CHECKED_ROWS))
    predicted = data.own_head(data.features[some]).argmax(dim=1).cpu().numpy()
    wanted = data.targets[some].cpu().numpy()
    columns = (Labels.read(t, setup.reader.label_columns(t)[0], {}) for t in rows.tables)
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
