"""Scoring a plan's rows, and gathering the figures into a report."""

import math
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from uqtool.data.corruptions import CORRUPTIONS, SEVERITIES, corrupted
from uqtool.data.inputs import Items
from uqtool.data.splits import warn_of_absent_classes
from uqtool.evaluation.attack import attacked
from uqtool.evaluation.curves import curves
from uqtool.evaluation.examples import examples
from uqtool.messages import transcript
from uqtool.metrics import classification, ood, regression
from uqtool.metrics.calibration import classwise_ece
from uqtool.metrics.estimates import Frame, proportion, undefined
from uqtool.metrics.summary import summarise
from uqtool.models.base import Scored, Scorer
from uqtool.models.heads import Predictor
from uqtool.models.manifest import Manifest
from uqtool.options.commands import ScoringOptions
from uqtool.report.files import FORMAT, Bundle, RowScores
from uqtool.report.verdict import verdict
from uqtool.tasks.plan import Plan
from uqtool.tasks.reader import Rows

SHOWN_TARGET_ERRORS = (0.01, 0.02, 0.05, 0.1)


@dataclass
class Assessment:
    report: dict[str, Any]
    row_scores: dict[str, RowScores] = field(default_factory=dict)  # by the set's key in the report
    curves: dict[str, Any] = field(default_factory=dict)
    examples: list[dict[str, Any]] = field(default_factory=list)

    def finished(self) -> Bundle:
        record = transcript()
        self.report |= {"warnings": list(record.warnings), "notes": list(record.notes)}
        self.report["verdict"] = verdict(self.report)
        return Bundle(self.report, self.row_scores, self.curves, self.examples)

    def add(self, path: tuple[str, ...], by_model: dict[str, Any], section: str = "models") -> None:
        for model, figures in by_model.items():
            place = self.report[section].setdefault(model, {})
            for key in path:
                place = place.setdefault(key, {})
            place |= figures

    def add_scored(self, path: tuple[str, ...], scored: Scored, seed: int) -> None:
        metrics, differences = summarise(scored.frames, seed)
        for model, sums in scored.class_bins.items():
            metrics[model]["ece_classwise"] = classwise_ece(
                sums, metrics[model]["accuracy"]["rows"]
            )
        self.add(path, metrics)
        self.add(path, differences, "differences")


def assess(scorer: Scorer, plan: Plan, options: ScoringOptions, command: str) -> Assessment:
    manifest, seed = scorer.manifest, options.seed
    result = Assessment(_heading(manifest, plan, options, command))
    sets: dict[tuple[str, ...], Rows] = {("test",): plan.test}
    sets |= {
        (kind, name): rows
        for kind in ("shift", "ood")
        for name, rows in getattr(plan, kind).items()
    }
    scored = {path: scorer.score(rows) for path, rows in sets.items()}
    for path, rows in sets.items():
        result.row_scores[".".join(path)] = RowScores(
            rows.hashes(manifest.labels), scored[path].frames
        )
    test, outliers = scored["test",], {name: scored["ood", name] for name in plan.ood}

    result.add_scored((), test, seed)
    for name in plan.shift:
        result.add_scored(("shift", name), scored["shift", name], seed)
    for group in sorted(set(plan.groups)) if plan.groups is not None else ():
        inside = plan.groups == group
        frames = {model: _rows_of(frame, inside) for model, frame in test.frames.items()}
        result.add_scored(("group", group), Scored(frames), seed)
    if isinstance(scorer, Predictor):
        _add_slices(result, manifest, plan, test, seed)
        _add_decisions(result, scorer, test)
        _add_detection(result, scorer, test, outliers, seed)
    _add_stress(result, scorer, plan, options)
    result.curves = curves(scorer, plan, test, outliers)
    if not options.no_examples:
        result.examples = examples(manifest, plan, test, outliers)
    return result


def _heading(
    manifest: Manifest, plan: Plan, options: ScoringOptions, command: str
) -> dict[str, Any]:
    described = {"backbone", "module", "preprocessing", "inputs", "generation", "data"}
    how = manifest.model_dump(mode="json", include=described, exclude={"inputs": {"encoding"}})
    return {
        "format": FORMAT,
        "task": manifest.task,
        "rows": len(plan.test),
        "data": plan.test.name,
        "method": manifest.method.model_dump(mode="json"),
        "original": manifest.original,
        "verdict": {},
        "models": {},
        "differences": {},
        **({"nvib": manifest.nvib.model_dump(mode="json")} if manifest.nvib else {}),
        "run": {
            "command": command,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "seed": options.seed,
            "dtype": options.dtype,
            "versions": Manifest.model_fields["versions"].get_default(call_default_factory=True),
            **how,
        },
    }


def _add_slices(
    result: Assessment, manifest: Manifest, plan: Plan, test: Scored, seed: int
) -> None:
    labels = manifest.labels
    if manifest.task == "classification":
        assert plan.test.targets is not None
        warn_of_absent_classes(plan.test.targets, labels, "test")
        result.add(
            ("class",), {m: classification.per_class(f, labels) for m, f in test.frames.items()}
        )
    elif len(labels) > 1:
        for index, name in enumerate(labels):
            frames = {model: regression.one_target(f, index) for model, f in test.frames.items()}
            result.add_scored(("target", name), Scored(frames), seed)


def _add_decisions(result: Assessment, predictor: Predictor, test: Scored) -> None:
    held_out, decisions, frame = (
        predictor.held_out,
        predictor.manifest.decisions,
        test.frames["fitted"],
    )
    chosen: dict[str, Any] = decisions.model_dump() | {"ood_threshold": predictor.ood_threshold}
    result.report["decisions"] = chosen
    if held_out is None:
        return
    chosen["held_out_rows"] = len(held_out.nonconformity)
    flagged = frame["ood_score"] > predictor.ood_threshold
    result.add((), {"fitted": {"false_alarms": proportion(int(flagged.sum()), len(flagged))}})
    if held_out.correct is None:
        return
    chosen["abstention"] = []
    for target in sorted({*SHOWN_TARGET_ERRORS, decisions.target_error or SHOWN_TARGET_ERRORS[0]}):
        threshold = held_out.threshold(target)
        outcome = classification.selective(frame, threshold)
        shown = {
            "target_error": target,
            "threshold": threshold if math.isfinite(threshold) else None,
        }
        chosen["abstention"].append(shown | outcome)
        if target == decisions.target_error:
            result.add((), {"fitted": outcome})


def _add_detection(
    result: Assessment, predictor: Predictor, test: Scored, outliers: dict[str, Scored], seed: int
) -> None:
    no_score = dict.fromkeys(
        ("auroc", "aupr", "fpr95"), undefined("this model has no outlier score")
    )
    for name, scored in outliers.items():
        figures = {
            model: ood.detection(test.frames[model]["ood_score"], frame["ood_score"], seed)
            if "ood_score" in frame
            else no_score
            for model, frame in scored.frames.items()
        }
        if predictor.ood_threshold is not None:
            flagged = scored.frames["fitted"]["ood_score"] > predictor.ood_threshold
            figures["fitted"]["flagged"] = proportion(int(flagged.sum()), len(flagged))
        result.add(("ood", name), figures)
        result.report.setdefault("ood_scores", {})[name] = {
            score: ood.auroc(test.outlier_scores[score], values)
            for score, values in scored.outlier_scores.items()
        }


def _add_stress(result: Assessment, scorer: Scorer, plan: Plan, options: ScoringOptions) -> None:
    """Severity 0 and size 0 are the same sample of the test rows, untouched."""
    if not (options.corrupt or plan.fgsm):
        return
    rows = plan.test.sample(options.stress_rows, options.seed)
    assert isinstance(rows.inputs, Items)
    clean = scorer.score(rows)
    for name in CORRUPTIONS[rows.inputs.modality] if options.corrupt else ():
        result.add_scored(("corruption", name, "0"), clean, options.seed)
        for severity in SEVERITIES:
            inputs = corrupted(rows.inputs, name, severity)
            scored = scorer.score(replace(rows, name=f"{name} {severity}", inputs=inputs))
            result.add_scored(("corruption", name, str(severity)), scored, options.seed)
    if plan.fgsm:
        assert isinstance(scorer, Predictor)
        for level, scored in ({0.0: clean} | attacked(scorer, rows, plan.fgsm)).items():
            result.add_scored(("fgsm", f"{level:g}"), scored, options.seed)


def _rows_of(frame: Frame, inside: np.ndarray) -> Frame:
    return {name: values[inside] for name, values in frame.items()}
