"""From a predictor and newly labelled rows to the next predictor. No earlier row is needed."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.features import Features
from uqtool.backbones.token_scores import token_temperature
from uqtool.data.rows import Rows
from uqtool.decisions.correction import MEMORIES, Correction, Filters, learn
from uqtool.decisions.held_out import HeldOut, rows_needed
from uqtool.decisions.ood import Detector
from uqtool.decisions.policy import UnreachableTargetError
from uqtool.decisions.reference import MOST_ROWS, Reference
from uqtool.decisions.window import latest, sizes_to_try, widened
from uqtool.errors import InputError
from uqtool.heads.base import FitData
from uqtool.heads.predictions import Prediction, as_array, optional_array, some_rows
from uqtool.messages import recording
from uqtool.metrics.estimates import Array, Groups, some
from uqtool.predictor.predictor import Predictor, Run
from uqtool.sampling import Positions, Relations, folds, sample
from uqtool.tasks.results import Scored

MOST_NUMBERS = 2**23  # rows × classes, to learn from
FEWEST_KEPT_ROWS = 200
TEMPERATURE_ROWS = 100  # that a generator's stored temperature counts as


class Updated(NamedTuple):
    predictor: Predictor
    scored: Scored  # each half of the rows, with the correction that the other half gave


class _Half(NamedTuple):
    places: Positions
    rows: Rows
    targets: Array
    groups: Groups
    segments: Tensor | None  # by --coverage-by
    features: Features
    run: Run  # with no correction


def updated(predictor: Predictor, rows: Rows, groups: Groups, number: int, seed: int) -> Updated:
    """`number` counts the updates, from 1."""
    task, usual = predictor.task, predictor.held_out
    assert usual is not None
    alone = replace(predictor, members={k: predictor.members[k] for k in ("fitted", "original")})
    halves = _halves(replace(alone, correction=None), rows, groups, seed)
    detector = _following_detector(predictor, halves)
    units = [task.units(each.run.prediction, each.targets) for each in halves]
    served = [_held_out(predictor, each, predictor.correction) for each in halves]
    changes: dict[str, Any] = {"detector": detector}
    without: list[Any] = [None, None]
    if len(parts := [each for each in units if each and len(each.targets)]) == len(halves):
        count = sum(len(each.rows) for each in halves)
        form = predictor.correction or Correction.none_for(parts[0].prediction)
        weights = form.values.new_tensor(MEMORIES).clamp_max(usual.rows) / count
        filters = predictor.filters or Filters.start(form, parts, weights)
        changes["filters"], changes["correction"], without = learn(filters, form, parts, count)

    new = served[0].followed_by(served[1], number)
    changes["widening"] = widened(predictor.widening, usual, new, predictor.decisions.coverage)
    flagging = replace(predictor, detector=detector)
    held_out, reference, scores = usual, predictor.reference, []
    for half, correction in zip(halves, without, strict=True):
        held_out = held_out.followed_by(_held_out(flagging, half, correction), number)
        if reference is not None:
            added = _reference(predictor, half, correction)
            reference = reference.followed_by(added, number)
        both = dict.fromkeys(alone.members, half.features)
        scores.append(replace(alone, correction=correction).score_features(both, half.rows))
    scored = Scored.join(scores, [each.places for each in halves])
    kept = np.sort(np.concatenate([each.places for each in halves]))
    following = _on_a_window(predictor, held_out, reference, changes)
    return Updated(following, replace(scored, groups=some(groups, kept)))


def updated_temperature(predictor: Predictor, rows: Rows, seed: int) -> float:
    """A generator has no sets or thresholds: only the temperature of its token probabilities."""
    reader: Any = predictor.members["fitted"].source
    before = reader.generation.temperature or 1.0
    weight = len(rows) / (len(rows) + TEMPERATURE_ROWS)
    return float(before ** (1 - weight) * token_temperature(reader.generator, rows, seed) ** weight)


def _halves(predictor: Predictor, rows: Rows, groups: Groups, seed: int) -> list[_Half]:
    """They are random, as a file's order may be that of its classes."""
    most = min(MOST_ROWS, MOST_NUMBERS // max(len(predictor.task.labels), 1))
    chosen = sample(np.zeros(len(rows)), most, seed)
    related = some(groups, chosen)
    related = None if related is None or len(np.unique(related)) < 2 else related
    found = []
    for _, half in folds(np.zeros(len(chosen)), 2, seed, Relations(related)):
        part = rows.take(places := chosen[np.sort(half)])
        with recording(quiet=True, silent=True):  # scoring them has said it all
            features = predictor.members["fitted"].features(part.inputs, rows.name)
            segments = predictor.policy.segments_of(part.tables)
        assert part.targets is not None
        run = predictor.run(features.to(predictor.device), part.inputs, part.targets)
        found.append(
            _Half(places, part, part.targets, some(groups, places), segments, features, run)
        )
    return found


def _following_detector(predictor: Predictor, halves: list[_Half]) -> Detector:
    """Rows beyond the bounds are flagged whatever the thresholds are, and so have no say."""
    assert predictor.detector is not None
    runs = [(each.run.scores, each.run.batch.flagged) for each in halves]
    inside = [{k: x if out is None else x[~out] for k, x in found.items()} for found, out in runs]
    return predictor.detector.following({k: torch.cat([x[k] for x in inside]) for k in inside[0]})


def _predicted(predictor: Predictor, half: _Half, correction: Correction | None) -> Any:
    found = half.run.prediction
    return found if correction is None else predictor.task.corrected(found, correction)


def _held_out(predictor: Predictor, half: _Half, correction: Correction | None) -> HeldOut:
    assert predictor.detector is not None and predictor.held_out is not None
    task, prediction = predictor.task, _predicted(predictor, half, correction)
    flags, beyond = predictor.detector.flags(half.run.scores), half.run.batch.flagged
    return HeldOut.of(
        len(half.rows),
        task.claims(prediction, half.targets),
        task.truths(prediction, half.targets),
        half.groups,
        optional_array(half.segments),
        as_array(flags if beyond is None else flags | beyond[:, None]),
        optional_array(predictor.held_out.known),
    ).to(predictor.device)


def _reference(predictor: Predictor, half: _Half, correction: Correction | None) -> Reference:
    task, prediction = predictor.task, _predicted(predictor, half, correction)
    targets = half.targets if task.problem else np.zeros((len(half.rows), 1))
    kept = np.arange(len(targets))
    if task.classifies:  # new rows may have a class that the head does not know
        kept = kept[targets < len(task.labels)]
    at = torch.tensor(kept, device=predictor.device)
    data = FitData(
        task=task.problem or "regression",
        features=at[:, None],
        targets=torch.tensor(targets[kept], device=at.device),
        relations=Relations(some(half.groups, kept)),
    )
    return Reference.of(
        data,
        some_rows(prediction, at) if isinstance(prediction, Prediction) else None,
        {name: values[at] for name, values in half.run.scores.items()},
        None if half.segments is None else half.segments.to(at.device)[at],
        None,
    )


def _on_a_window(
    predictor: Predictor, held_out: HeldOut, reference: Reference | None, changes: dict[str, Any]
) -> Predictor:
    """Keep the rows since the last change, and older ones only if a promise needs more rows."""
    assert held_out.updates is not None
    decisions = predictor.decisions
    kinds = len(decisions.segments or predictor.task.labels) if decisions.coverage_by else 1
    least = max(FEWEST_KEPT_ROWS, rows_needed(decisions.coverage) * max(10, 3 * kinds))
    for size in sizes_to_try(held_out, least):
        window: dict[str, Any] = {
            "held_out": held_out.take(latest(held_out.updates, size)),
            "reference": reference and reference.latest(size),
        }
        try:
            following = replace(predictor, **changes | window)
            following.policy.refuse_unmet(None)
            return following
        except InputError as error:
            if isinstance(unmet := error, UnreachableTargetError):
                break
    raise InputError(f"On the latest rows, {unmet} Nothing was written: fit again, or ease it.")
