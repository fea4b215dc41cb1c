"""Scoring a plan's rows, and gathering the figures into a report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from uqtool.data.relations import Grouping, named_groups
from uqtool.data.rows import Rows
from uqtool.evaluation.breakdown import over_time, unusual_columns, worst_slices
from uqtool.evaluation.examples import examples
from uqtool.evaluation.stress import stressed
from uqtool.messages import show, transcript, warn
from uqtool.metrics import classification, detection
from uqtool.metrics.estimates import Array, Frame, Groups, share, some, undefined
from uqtool.metrics.summary import Summary, summarise
from uqtool.predictor.manifest import Manifest, library_versions
from uqtool.predictor.predictor import Predictor, ScoredPart
from uqtool.predictor.private import private_folders, without_folders
from uqtool.report.batch_verdict import batch_verdict
from uqtool.report.files import FORMAT, Bundle, RowScores, keyed
from uqtool.report.findings import report_warnings
from uqtool.report.verdict import verdict
from uqtool.tasks.plan import Plan, cell_hashes, row_hashes
from uqtool.tasks.results import Scored

AT_A_THRESHOLD = ("accuracy", "balanced_accuracy", "f1", "ece", "confidence_gap")

Place = tuple[str, ...]  # under each model, in the report


class ReportBuilder:
    def __init__(
        self, predictor: Predictor, manifest: Manifest, plan: Plan, options: Any, command: str
    ) -> None:
        self.predictor, self.manifest, self.plan, self.options = predictor, manifest, plan, options
        self.task = predictor.task
        self.report = _heading(manifest, plan, options, command)
        self.row_scores: dict[str, RowScores] = {}  # by the set's key in the report
        self.curves: dict[str, Any] = {}
        self.examples: list[dict[str, Any]] = []

    def finished(self) -> Bundle:
        record, is_labelled = transcript(), self.report.get("labelled", True)
        for each in report_warnings(self.report) if is_labelled else ():
            warn(each)
        self.report |= {"warnings": list(record.warnings), "notes": list(record.notes)}
        private = private_folders(self.options, self.manifest)
        for key in ("run", "warnings", "notes"):
            self.report[key] = without_folders(self.report[key], private)
        self.report["verdict"] = (
            verdict(self.report, self.task.primary) if is_labelled else batch_verdict(self.report)
        )
        return Bundle(self.report, self.row_scores, self.curves, self.examples)

    def keep_scores(self, key: str, rows: Rows, frames: dict[str, Frame]) -> None:
        hashes, cells = row_hashes(self.task, rows), cell_hashes(rows)
        self.row_scores[key] = RowScores(keyed(hashes), frames, cells and keyed(cells))

    def add(self, path: Place, by_model: dict[str, Any], section: str = "models") -> None:
        for model, figures in by_model.items():
            place = self.report[section].setdefault(model, {})
            for key in path:
                place = place.setdefault(key, {})
            place |= figures

    def add_summary(self, path: Place, summary: Summary) -> None:
        self.add(path, summary.metrics)
        # At one threshold, a model that misses the target may well be right more often.
        decisions = self.manifest.decisions
        left_out = AT_A_THRESHOLD if decisions.target_recall or decisions.target_precision else ()
        differences = {
            model: {name: x for name, x in figures.items() if name not in left_out}
            for model, figures in summary.differences.items()
        }
        self.add(path, differences, "differences")

    def add_scored(self, path: Place, scored: Scored) -> None:
        frames, seed = scored.with_totals(), self.options.seed
        self.add_summary(path, summarise(frames, self.task.statistics, seed, scored.groups))

    def add_breakdown(
        self, scored: Scored, outliers: dict[str, Scored], usual: Array | None = None
    ) -> None:
        """Add where and when it does worst, and the examples. `usual` is as for `examples`."""
        task, plan, rows, options = self.task, self.plan, self.plan.test, self.options
        columns = unusual_columns(self.predictor, rows, scored)
        counts = Counter(name for names in columns.values() for name in names)
        found: dict[str, Any] = {
            "over_time": over_time(task, rows, scored, plan.grouping.time_column, options.seed),
            "outlier_columns": counts
            and {"rows": len(columns), "counts": dict(counts.most_common())},
        }
        if not plan.is_batch:
            labels = [*task.schema.columns, *options.label_column]
            slices = worst_slices(task, rows, scored, self.row_scores["test"].hashes, labels)
            for each in () if options.examples else slices:
                show(f"In the column {each['column']}, {each['part']} is: {each.pop('cells')}.")
            found["worst_slices"] = slices
        self.report |= {key: each for key, each in found.items() if each}
        schema = self.manifest.inputs
        self.examples = examples(task, schema, plan, options, scored, outliers, columns, usual)


def assess(
    predictor: Predictor,
    manifest: Manifest,
    plan: Plan,
    options: Any,
    command: str,
    parts: Sequence[ScoredPart] = (),
) -> ReportBuilder:
    """`parts` share out the test rows, if `predictor` was fitted on them too."""
    task = predictor.task
    result = ReportBuilder(predictor, manifest, plan, options, command)
    parts = parts or [ScoredPart(predictor, plan.test, np.arange(len(plan.test)))]
    if parts[0].predictor is not predictor:
        result.report["folds"] = len(parts)

    def record(key: str, rows: Rows, scored: Scored) -> Scored:
        groups = groups_of(predictor, rows, plan.grouping)
        frames = {
            m: f if groups is None else f | {"group": groups} for m, f in scored.frames.items()
        }
        result.keep_scores(key, rows, frames)
        return replace(scored, groups=groups)

    scores = [part.predictor.score(part.rows) for part in parts]
    test = record("test", plan.test, Scored.join(scores, [part.positions for part in parts]))
    result.add_scored((), test)
    for name, rows in plan.shift.items():
        result.add_scored(("shift", name), record(f"shift.{name}", rows, predictor.score(rows)))
    outliers = {n: record(f"ood.{n}", rows, predictor.score(rows)) for n, rows in plan.ood.items()}
    for segment in sorted(set(plan.segments)) if plan.segments is not None else ():
        inside = plan.segments == segment
        frames = {m: {key: x[inside] for key, x in f.items()} for m, f in test.frames.items()}
        result.add_scored(("group", segment), Scored(frames, groups=some(test.groups, inside)))
    for path, summary in task.slices(test, options.seed).items():
        result.add_summary(path, summary)
    latent = parts[0].predictor.latent_space(parts[0].rows)
    result.curves = task.curves(test) | {"latent": latent}
    _add_decisions(result, predictor.thresholds(manifest.fit_rows), test)
    result.report |= task.tallies(test)
    for name, scored in outliers.items():
        _add_detection(result, name, test, scored)
    for path, scored in stressed(parts, plan, test.groups, options):
        result.add_scored(path, scored)
    if not options.examples:
        result.curves.pop("scatter", None)  # each of its points is a row's target
    result.add_breakdown(test, outliers)
    return result


def groups_of(predictor: Predictor, rows: Rows, grouping: Grouping) -> Groups:
    if rows.relations.groups is None and grouping.split_by:
        rows = rows.grouped(named_groups(rows.tables, grouping.split_by))
    return predictor.groups(rows) if grouping.finds_copies else None


def _heading(manifest: Manifest, plan: Plan, options: Any, command: str) -> dict[str, Any]:
    described = {"backbone", "module", "preprocessing", "inputs", "generation", "data"}
    how = manifest.model_dump(mode="json", include=described, exclude={"inputs": {"encoding"}})
    return {
        "format": FORMAT,
        "task": manifest.task,
        "rows": len(plan.test),
        **({"left_out": plan.left_out} if plan.left_out else {}),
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
            "dtype": manifest.dtype,
            "own_split": plan.is_own_split,
            "versions": library_versions(),
            **how,
        },
    }


def _add_decisions(result: ReportBuilder, thresholds: dict[str, Any], test: Scored) -> None:
    if thresholds:
        result.report["decisions"] = thresholds
    if test.flagged is not None:
        result.add((), {"fitted": {"false_alarms": share(test.flagged, test.groups)}})
    for entry in thresholds.get("abstention", ()):
        target = entry["target_error"]
        outcome = classification.selective(test.answered[target], test.groups)
        entry |= outcome
        if target == thresholds["target_error"]:
            result.add((), {"fitted": outcome})


def _add_detection(result: ReportBuilder, name: str, test: Scored, outliers: Scored) -> None:
    pairs = {
        model: (test.frames[model]["ood_score"], frame["ood_score"])
        for model, frame in outliers.frames.items()
        if "ood_score" in frame
    }
    groups, seed = (test.groups, outliers.groups), result.options.seed
    no_score = dict.fromkeys(detection.DETECTION, undefined("this model has no outlier score"))
    figures = {
        m: detection.detection(*pairs[m], seed, groups) if m in pairs else no_score
        for m in test.frames
    }
    if outliers.flagged is not None:
        figures["fitted"]["flagged"] = share(outliers.flagged, outliers.groups)
    result.add(("ood", name), figures)
    result.report.setdefault("ood_scores", {})[name] = {
        score: detection.auroc(test.outlier_scores[score], values, groups)
        for score, values in outliers.outlier_scores.items()
    }
    if "fitted" in pairs:
        roc = {
            model: dict(zip("xy", detection.roc(*pair), strict=True))
            for model, pair in pairs.items()
        }
        histograms = detection.histograms(*pairs["fitted"])
        result.curves.setdefault("ood", {})[name] = histograms | {"roc": roc}
