"""From a set-up to a predictor: its heads, its outlier detector and its held-out rows."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.features import FeatureSource
from uqtool.data.rounds import are_random
from uqtool.data.rows import Rows
from uqtool.decisions.bounds import FeatureBounds
from uqtool.decisions.held_out import UNFOUND, HeldOut, known_classes, with_lone_rows
from uqtool.decisions.ood import SCORES, Detector, Scores, fit_detector
from uqtool.decisions.policy import Decisions
from uqtool.decisions.reference import MOST_ROWS, Columns, Reference
from uqtool.errors import InputError
from uqtool.fitting.checks import check_classes, check_own_head, decisions_of, segments_of
from uqtool.fitting.setup import Setup
from uqtool.fitting.taps import features_of_names, with_depths
from uqtool.heads.base import Head
from uqtool.heads.baselines import fit_baselines
from uqtool.heads.core.chunks import chunks
from uqtool.heads.predictions import Prediction, as_array, optional_array, some_rows
from uqtool.messages import collecting, note, status, warn
from uqtool.metrics.estimates import some
from uqtool.predictor.predictor import Member, Predictor, ScoredPart, generators
from uqtool.sampling import Positions, Relations, folds
from uqtool.tasks.fits import FitInputs, HeadMethod, TaskFit

SPREAD_FOLDS = 5


class Fitted(NamedTuple):
    predictor: Predictor
    fit: TaskFit
    rows: Rows  # that it was made on
    warnings: list[str]  # every later report repeats them


def fit(setup: Setup, method: HeadMethod, source: FeatureSource | None = None) -> Fitted:
    """`source` gives the fitted head other features than the baselines'."""
    source, decisions = source or setup.source, decisions_of(setup)
    if count := setup.options.calibration_rows:
        setup = setup.calibrating_on(count)
    rows = setup.fitting
    with collecting() as said:
        for each in setup.source.info.warnings:
            warn(each)
        given = plain = fit_inputs(setup, rows, setup.source, method)
        if source is not setup.source:
            given = fit_inputs(setup, rows, source, method)
        knew_the_rows = setup.classifies and check_classes(setup, plain.data)
        with status("Fitting the head") as step:
            data = replace(given.data, progress=step)
            found = baselines = setup.task.fit(replace(given, data=data))
            if given is not plain:
                baselines = setup.task.fit(replace(plain, method="temperature"))
            gaps = setup.reader.schema.gap_weights()
            is_random = torch.from_numpy(are_random(rows.tables)).to(setup.device)
            detector, scored, scores = fit_detector(data, found, found.classifier, gaps, is_random)
        for each in found.warnings:
            note(each)
    if knew_the_rows:
        found = replace(found, details=found.details | {"knew_the_rows": True})
    if setup.roles.scores and data.classifies:  # no probability is too far out to calibrate
        detector.bounds = FeatureBounds.widest(detector.distances.last)
    members = {"fitted": Member(source, found.head)} | _members(setup, baselines.baselines)
    predictor = _predictor(setup, members, Decisions(), detector)
    # Among several classes, only the reference tells each row's odds of the positive one.
    most_rows = len(rows) if decisions.target_precision and data.classes > 2 else MOST_ROWS
    columns = Columns.of(data) if setup.tabular else None

    if (new := setup.calibration) is None:
        places, prediction = with_lone_rows(data, found)
        if not is_random.all():
            places, prediction = places[is_random[places]], some_rows(prediction, is_random[places])
        flagged = _flags(predictor, given, scored, scores, places)
        order, referred = found.held_out_rows.argsort(), None
        if isinstance(found.held_out, Prediction):
            is_scored = torch.isin(found.held_out_rows[order], scored)
            referred = some_rows(found.held_out, order[is_scored])
    else:
        features = source.features(new.inputs, new.name).to(setup.device)
        prediction, scores, _ = predictor.run(features, new.inputs, new.targets)
        places = scored = torch.arange(len(new), device=setup.device)
        flagged, referred = detector.flags(scores), prediction
    known, rows_held = known_classes(data), new or rows
    data = data if new is None else setup.data_of(new, features)
    segments, at = segments_of(rows_held, decisions, setup.device), as_array(places)
    assert rows_held.targets is not None
    held_out = HeldOut.of(
        len(at),
        setup.task.claims(prediction, rows_held.targets[at]),
        setup.task.truths(prediction, rows_held.targets[at]),
        some(rows_held.relations.groups, at),
        some(optional_array(segments), at),
        as_array(flagged),
        known,
    )
    bare = replace(data, features=data.features[:, :0], layers={}).take(scored)
    segments = None if segments is None else segments[scored]
    reference = Reference.of(bare, referred, scores, segments, columns, most_rows)
    held_out = held_out.to(setup.device)
    if setup.options.coverage is None:
        decisions, lowered = _within_reach(decisions, held_out)
        said.warnings.extend(lowered)
    predictor = replace(predictor, decisions=decisions, held_out=held_out, reference=reference)
    return Fitted(predictor, found, rows, said.warnings)


def _within_reach(decisions: Decisions, held_out: HeldOut) -> tuple[Decisions, list[str]]:
    """Lower a coverage that nobody asked for, if the model proposes too few of the truths."""
    coverage = decisions.coverage
    while coverage > 0.1 and (x := held_out.quantile(coverage)) is not None and UNFOUND in x:
        coverage = round(coverage - 0.05, 2)
    if coverage == decisions.coverage:
        return decisions, []
    warn(
        lowered := f"The coverage is {coverage:g}, and not {decisions.coverage:g}: the model "
        f"itself misses so much that at most {held_out.ceiling():.2f} can be promised."
    )
    return decisions.model_copy(update={"coverage": coverage}), [lowered]


def fit_inputs(setup: Setup, rows: Rows, source: FeatureSource, method: HeadMethod) -> FitInputs:
    assert rows.targets is not None
    options, features = setup.options, source.features(rows.inputs, rows.name)
    is_free = options.fits_head and options.ood_score != "epistemic"
    return FitInputs(
        data=replace(setup.data_of(rows, features), unlabelled=setup.beyond_labels(setup)),
        inputs=rows.inputs,
        features=features,
        targets=rows.targets,
        taps=source.taps,
        names=partial(features_of_names, source, rows.inputs, setup.task.labels),
        method=method if isinstance(method, str) else with_depths(setup, rows, method),
        may_keep_baseline=is_free and (options.has_default_head or options.head == "auto"),
    )


def plain_model(setup: Setup) -> list[ScoredPart]:
    """Return the model's own head as it is and, if there are rows to fit it on, a temperature."""
    task, rows, has_rows = setup.task, setup.plan.test, len(setup.fitting) > 0
    decisions = Decisions(ood_score="entropy").overridden(setup.options)

    def part(heads: Mapping[str, Any], positions: Positions) -> ScoredPart:
        members = _members(setup, {"fitted": heads["original"], **heads})
        return ScoredPart(_predictor(setup, members, decisions), rows.take(positions), positions)

    every = np.arange(len(rows))
    if (generation := setup.roles.generation) is not None:
        sources = dict.fromkeys(("fitted", "original", "temperature"), setup.source)
        members = generators(task, sources, generation, {})
        return [ScoredPart(_predictor(setup, members, Decisions()), rows, every)]
    if setup.own_head is None:
        raise InputError(
            "The model has no trained head for these labels. Match them to its own with "
            "--label-map, or give it one with `uqtool fit-head`."
        )
    if task.problem == "regression" and not has_rows:
        return [part({"original": head}, held_out) for head, held_out in _spreads_by_fold(setup)]
    if task.problem is not None:
        checked = setup.fitting if has_rows else rows
        check_own_head(setup, checked, data := setup.data_of(checked))
        if has_rows:
            original, scaled = fit_baselines(data)
            return [part({"original": original, "temperature": scaled.head}, every)]
        note("The data has one split, so there are no other rows to fit a temperature on.")
    head = task.plain_head(setup.own_head, partial(setup.source.features, rows.inputs, rows.name))
    return [part({"original": head.to(setup.device)}, every)]


def _spreads_by_fold(setup: Setup) -> Iterator[tuple[Head, Positions]]:
    """A logged number states no spread, so each fold's is that of the other folds' errors."""
    if setup.roles.scores is None:
        raise InputError(
            "A plain regression model states no spread. Give --data a train and a test split, "
            "or use `uqtool fit-head`."
        )
    rows = setup.plan.test
    data, relations = setup.data_of(rows), Relations(rows.relations.groups)
    for others, held_out in folds(np.zeros(len(rows)), SPREAD_FOLDS, data.seed, relations):
        if len(others) < 2:
            raise InputError(f"{rows.name} has too few rows to measure its errors. Give more.")
        yield fit_baselines(data.take(others))[0], held_out
    note("The predictions state no spread, so each row gets the RMSE of other rows as its own.")


def _members(setup: Setup, heads: Mapping[str, Any]) -> dict[str, Member]:
    return {name: Member(setup.source, head) for name, head in heads.items()}


def _predictor(
    setup: Setup, members: dict[str, Member], decisions: Decisions, detector: Detector | None = None
) -> Predictor:
    task, schema = setup.task, setup.reader.schema
    return Predictor(
        task=task, members=members, decisions=decisions, schema=schema, detector=detector
    )


def _flags(
    predictor: Predictor, given: FitInputs, scored: Tensor, scores: Scores, rows: Tensor
) -> Tensor:  # (rows, SCORES)
    """Flag `rows` by the held-out `scores` of the `scored` ones, and the others by new scores."""
    detector = predictor.detector
    assert detector is not None
    flags = detector.flags(scores).new_zeros(len(given.targets), len(SCORES))
    flags[scored] = detector.flags(scores)
    if len(others := rows[~torch.isin(rows, scored)]):
        for part in map(as_array, chunks(others)):
            features = given.features.take(part).to(predictor.device)
            flags[part] = detector.flags(predictor.run(features, given.inputs.take(part)).scores)
    return flags[rows]
