"""Judging a batch that has no labels, against the held-out rows that its checkpoint stores."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqtool.data.inputs import Vectors
from uqtool.data.rows import Rows
from uqtool.data.schema import InputSchema
from uqtool.decisions.reference import Reference, estimate_mix, mix_errors, only_the_mix_changed
from uqtool.evaluation.assessment import ReportBuilder, groups_of
from uqtool.heads.depth.head import DepthHead
from uqtool.heads.predictions import (
    ClassPrediction,
    NumberPrediction,
    as_array,
    as_frame,
    optional_array,
)
from uqtool.metrics import detection, drift
from uqtool.metrics.classification import selective
from uqtool.metrics.estimates import Array, Estimate, Groups, Z, estimate, share, some, undefined
from uqtool.options.groups import ScoringOptions
from uqtool.predictor.manifest import Manifest
from uqtool.predictor.predictor import Predictor
from uqtool.tasks.plan import Plan
from uqtool.tasks.results import Scored

MOST_CLASSES = 2000  # for a class mix


def assess_batch(
    predictor: Predictor, manifest: Manifest, plan: Plan, options: ScoringOptions
) -> ReportBuilder:
    reference, rows = predictor.reference, plan.test
    assert reference is not None
    result = ReportBuilder(predictor, manifest, plan, options, "evaluate")
    scored = replace(predictor.score(rows), groups=groups_of(predictor, rows, plan.grouping))
    frame, name = scored.frames["fitted"], predictor.decisions.ood_score
    assert scored.flagged is not None and predictor.ood_threshold is not None
    usual_scores = as_array(reference.score(name))
    groups = optional_array(reference.groups), scored.groups

    checks = {"scores": drift.score_check(usual_scores, frame["ood_score"], groups)}
    checks |= _count_checks(predictor, scored)
    columns = column_checks(reference, manifest.inputs, rows.inputs, scored.groups)
    overall, by_column = drift.of_all([checks, columns], len(rows))
    classes = len(predictor.task.labels) if predictor.task.classifies else 0
    figures: dict[str, Any] = {
        "drift": drift.largest([*overall.values(), *by_column.values()]),
        "outlier_share": drift.outlier_share(usual_scores, frame["ood_score"], groups, classes),
        "flagged": share(scored.flagged, scored.groups),
    }
    usual: dict[str, Any] = {"flagged": float((usual_scores > predictor.ood_threshold).mean())}
    result.report |= {"labelled": False, "usual": usual}
    if predictor.task.problem is not None:
        result.report |= _add_predictions(predictor, rows, scored, figures, usual)
    elif "claims" in predictor.task.traits:
        _add_claims(predictor, scored, figures, usual)
    if target := predictor.decisions.target_error:
        assert predictor.held_out is not None and predictor.held_out.confidence is not None
        figures["answered"] = selective(scored.answered[target], scored.groups)["answered"]
        answers, least = predictor.policy.answers, predictor.policy.abstention[target]
        answered = 0 if answers is None else (answers.scores >= least).sum()
        usual["answered"] = float(answered / max(len(predictor.held_out.confidence), 1))
    if by_column:
        figures["column"] = {column: {"drift": each} for column, each in by_column.items()}

    result.add((), {"fitted": figures})
    result.report["decisions"] = predictor.thresholds(manifest.fit_rows)
    result.keep_scores("test", rows, {"fitted": frame})
    result.curves = {"batch": detection.histograms(usual_scores, frame["ood_score"])}
    result.add_breakdown(scored, {}, usual_scores)
    return result


def _add_predictions(
    predictor: Predictor,
    rows: Rows,
    scored: Scored,
    figures: dict[str, Any],
    usual: dict[str, Any],
) -> dict[str, Any]:
    """Return further entries of the report."""
    reference, (prediction, scores) = predictor.reference, predictor.survey(rows.inputs, rows.name)
    assert reference is not None
    if not isinstance(prediction, ClassPrediction):
        _add_error(reference, prediction, figures, usual)
        return {}
    _add_classes(predictor, scored, figures, usual)
    if len(predictor.task.labels) > MOST_CLASSES:
        return {}
    mix = estimate_mix(prediction.log_probs, reference.class_mix)
    is_safe = only_the_mix_changed(reference, scores, mix)
    _add_mix(predictor, prediction, mix if is_safe else None, figures, usual)
    return {"only_the_mix_changed": is_safe}


def _add_claims(
    predictor: Predictor, scored: Scored, figures: dict[str, Any], usual: dict[str, Any]
) -> None:
    """The estimate is the claims' mean confidence, and its bottom counts the outliers' as wrong."""
    assert predictor.held_out is not None
    key, correct = f"estimated_{predictor.task.estimated}", as_array(predictor.held_out.correct)
    counts, confidence = scored.claims["count"], scored.claims["confidence"]
    if np.ptp(before := predictor.held_out.claim_counts()):
        figures["found"], usual["found"] = _mean(counts, scored.groups), float(before.mean())
    if not counts.any() or not len(correct):
        figures[key] = undefined("nothing was predicted")
        return
    value = confidence.sum() / counts.sum()
    bottom = confidence[_ordinary(scored, figures)].sum() / counts.sum()
    groups, rows = some(scored.groups, counts > 0), int((counts > 0).sum())
    figures[key] = _widened(value, bottom, value, rows, groups, len(correct))
    usual[key] = float(correct.mean())


def _ordinary(scored: Scored, figures: dict[str, Any]) -> Array:
    """Return the rows that are left without as many outliers as there may be."""
    scores = scored.frames["fitted"]["ood_score"]
    return np.argsort(scores)[: round((1 - figures["outlier_share"]["high"]) * len(scores))]


def _widened(
    value: float, bottom: float, top: float, rows: int, groups: Groups, held_out: int
) -> Estimate:
    """Add the sampling error of the batch and of the held-out rows to a share's range."""
    sizes = drift.effective_rows(np.ones(rows), groups), held_out
    reach = Z * math.sqrt(max(value * (1 - value), 1 / sum(sizes)) * sum(1 / n for n in sizes))
    return estimate(value, max(bottom - reach, 0), min(top + reach, 1), rows)


def _accuracy_range(
    predictor: Predictor, scored: Scored, ordinary: Array, usual_doubt: Array, usual: float
) -> tuple[float, float, float]:
    """Return the estimate, and the ends of its range, whose bottom counts the outliers as wrong."""
    frame, head = scored.frames["fitted"], predictor.members["fitted"].head
    confidence, mean = frame["confidence"], float(frame["confidence"].mean())
    bottom = float(confidence[ordinary].sum() / len(confidence))
    if isinstance(head, DepthHead) and head.doubts_strange_rows:
        # This head's confidence already falls on strange rows, and at times too far.
        return mean, bottom, max(mean, (mean + usual) / 2)
    # Average thresholded confidence (Garg and others, arXiv 2201.04234).
    doubt = -confidence if predictor.decisions.sets_threshold else scored.outlier_scores["entropy"]
    thresholded = float((doubt <= np.quantile(usual_doubt, usual)).mean())
    return min(max(thresholded, bottom), mean), bottom, mean


def _add_classes(
    predictor: Predictor, scored: Scored, figures: dict[str, Any], usual: dict[str, Any]
) -> None:
    reference, frame, decisions = predictor.reference, scored.frames["fitted"], predictor.decisions
    assert reference is not None and reference.log_probs is not None
    scores: dict[str, Any] = {decisions.ood_score: reference.score(decisions.ood_score)}
    rules = predictor.rules_for(scores, reference.segments)
    held_out = ClassPrediction(log_probs=reference.log_probs.double())
    decided = as_frame(predictor.task.decided(held_out, rules))
    accuracy = float((decided["prediction"] == as_array(reference.labels)).mean())
    # Under a threshold, a row may be wrong though the model is sure.
    doubt = (
        -decided["confidence"] if decisions.sets_threshold else as_array(reference.score("entropy"))
    )
    ends = _accuracy_range(predictor, scored, _ordinary(scored, figures), doubt, accuracy)
    rows = len(frame["confidence"])
    figures["estimated_accuracy"] = _widened(*ends, rows, scored.groups, len(doubt))
    figures["set_size"] = _mean(frame["set_size"], scored.groups)
    usual["estimated_accuracy"] = accuracy
    usual["set_size"] = float(decided["prediction_set"].sum(axis=1).mean())


def _add_mix(
    predictor: Predictor,
    prediction: ClassPrediction,
    mix: Tensor | None,
    figures: dict[str, Any],
    usual: dict[str, Any],
) -> None:
    """Without a `mix` to trust, give the mean probabilities."""
    assert predictor.reference is not None
    assumed, rows = predictor.reference.class_mix, len(prediction.log_probs)
    if mix is None:
        mix = prediction.log_probs.exp().mean(dim=0)
        errors = (mix * (1 - mix) / rows).sqrt()
    else:
        # The head's own picture of the classes is only as good as its fitting rows.
        fit_error = mix * (1 - mix) / len(predictor.reference.scores)
        errors = (mix_errors(prediction.log_probs, assumed, mix).square() + fit_error).sqrt()
    ends = torch.stack([mix, mix - Z * errors, mix + Z * errors], dim=1).clamp(0, 1).tolist()
    labels = predictor.task.labels
    figures["class"] = {
        name: {"share": estimate(*each, rows)}  # type: ignore[call-arg]
        for name, each in zip(labels, ends, strict=True)
    }
    usual["class"] = dict(zip(labels, assumed.tolist(), strict=True))


def _add_error(
    reference: Reference,
    prediction: NumberPrediction,
    figures: dict[str, Any],
    usual: dict[str, Any],
) -> None:
    """Scale the held-out RMSE by how much the predicted variances have grown."""
    errors, variances = as_array(reference.squared_errors), as_array(reference.variances)
    now = as_array(prediction.std.square())
    before = np.sqrt(errors.mean(axis=0))
    value = float((before * np.sqrt(now.mean(axis=0) / variances.mean(axis=0))).mean())
    spreads = [
        (x.var(axis=0) / (x.mean(axis=0) ** 2).clip(min=1e-300)).mean() for x in (errors, now)
    ]
    # Both the held-out rows' errors and the batch's own are samples.
    variance = spreads[0] / len(errors) + sum(spreads) / len(now)
    factor = math.exp(Z * math.sqrt(variance) / 2)
    figures["estimated_rmse"] = estimate(value, value / factor, value * factor, len(now))
    usual["estimated_rmse"] = float(before.mean())


def _count_checks(predictor: Predictor, scored: Scored) -> dict[str, drift.Check]:
    """Rows in which a model finds nothing may look less strange than usual, and not more."""
    held_out = predictor.held_out
    if held_out is None or held_out.claim_rows is None:
        return {}
    if not np.ptp(usual := held_out.claim_counts()):
        return {}
    groups = optional_array(held_out.groups), scored.groups
    return {"counts": drift.count_check(usual, scored.claims["count"], groups)}


def column_checks(
    reference: Reference, schema: InputSchema, inputs: Any, groups: Groups
) -> dict[str, drift.Check]:
    if (columns := reference.columns) is None or not isinstance(inputs, Vectors):
        return {}
    cuts, below, checks, start = as_array(columns.cuts), as_array(columns.below), {}, 0
    rows = drift.effective_rows(np.ones(len(inputs)), groups)
    widths = {column.name: column.width for column in schema.encoding}
    for name, width in (widths or {"scores": len(cuts)}).items():
        features, levels = np.nonzero(~np.isnan(cuts[start : start + width]))
        places = list(zip(features + start, levels, strict=True))
        now = [
            (inputs.matrix[:, f] <= cuts[f, at] + 1e-9 * abs(cuts[f, at])).mean()
            for f, at in places
        ]
        before, block = below[features + start, levels], inputs.matrix[:, start : start + width]
        if (gaps := np.isnan(block).mean()) > 0:  # which the fitting rows never had
            before, now = np.append(before, 0), [*now, gaps]
        usual = drift.Shares(before, float(columns.rows))
        checks[name], start = drift.Check(usual, drift.Shares(np.array(now), rows)), start + width
    dates = [column.name for column in schema.encoding if column.date_parts]
    return {name: check for name, check in checks.items() if name not in dates}


def _mean(values: Array, groups: Groups) -> Estimate:
    independent_rows = drift.effective_rows(np.ones(len(values)), groups)
    mean, reach = float(values.mean()), Z * values.std() / math.sqrt(independent_rows)
    return estimate(mean, mean - reach, mean + reach, len(values))
