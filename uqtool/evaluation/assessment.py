"""Scoring a plan's rows, and gathering the figures into a report."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from uqtool.data.corruptions import CORRUPTIONS, SEVERITIES, corrupted
from uqtool.data.inputs import Items
from uqtool.data.rows import Rows
from uqtool.evaluation.attack import attacked
from uqtool.evaluation.examples import examples
from uqtool.messages import transcript
from uqtool.metrics import classification, ood
from uqtool.metrics.estimates import proportion, undefined
from uqtool.metrics.summary import Summary, summarise
from uqtool.models.base import Predictor
from uqtool.models.heads import HeadPredictor
from uqtool.models.manifest import Manifest
from uqtool.options.commands import ScoringOptions
from uqtool.report.files import FORMAT, Bundle, RowScores
from uqtool.report.verdict import verdict
from uqtool.tasks.base import Task
from uqtool.tasks.plan import Plan
from uqtool.tasks.reader import row_hashes
from uqtool.tasks.scored import Scored

Place = tuple[str, ...]  # under each model, in the report


@dataclass
class Assessment:
    task: Task
    seed: int
    report: dict[str, Any]
    row_scores: dict[str, RowScores] = field(default_factory=dict)  # by the set's key in the report
    curves: dict[str, Any] = field(default_factory=dict)
    examples: list[dict[str, Any]] = field(default_factory=list)

    def finished(self) -> Bundle:
        record = transcript()
        self.report |= {"warnings": list(record.warnings), "notes": list(record.notes)}
        self.report["verdict"] = verdict(self.report, self.task.primary)
        return Bundle(self.report, self.row_scores, self.curves, self.examples)

    def add(self, path: Place, by_model: dict[str, Any], section: str = "models") -> None:
        for model, figures in by_model.items():
            place = self.report[section].setdefault(model, {})
            for key in path:
                place = place.setdefault(key, {})
            place |= figures

    def add_summary(self, path: Place, summary: Summary) -> None:
        self.add(path, summary.metrics)
        self.add(path, summary.differences, "differences")

    def add_scored(self, path: Place, scored: Scored) -> None:
        self.add_summary(path, summarise(scored.with_totals(), self.task.statistics, self.seed))


def assess(
    predictor: Predictor, manifest: Manifest, plan: Plan, options: ScoringOptions, command: str
) -> Assessment:
    task = predictor.task
    result = Assessment(task, options.seed, _heading(manifest, plan, options, command))

    def score(key: str, rows: Rows) -> Scored:
        scored = predictor.score(rows)
        result.row_scores[key] = RowScores(row_hashes(task, rows), scored.frames)
        return scored

    test = score("test", plan.test)
    result.add_scored((), test)
    for name, rows in plan.shift.items():
        result.add_scored(("shift", name), score(f"shift.{name}", rows))
    outliers = {name: score(f"ood.{name}", rows) for name, rows in plan.ood.items()}
    for segment in sorted(set(plan.segments)) if plan.segments is not None else ():
        inside = plan.segments == segment
        frames = {m: {key: x[inside] for key, x in f.items()} for m, f in test.frames.items()}
        result.add_scored(("group", segment), Scored(frames))
    for path, summary in task.slices(test, options.seed).items():
        result.add_summary(path, summary)
    result.curves = task.curves(test.frames) | {"latent": predictor.latent_space(plan.test)}
    _add_decisions(result, test)
    for name, scored in outliers.items():
        _add_detection(result, name, test, scored)
    _add_stress(result, predictor, plan, options)
    if not options.no_examples:
        result.examples = examples(task, manifest.inputs, plan, test, outliers)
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


def _add_decisions(result: Assessment, test: Scored) -> None:
    if test.decisions:
        result.report["decisions"] = test.decisions
    if test.flagged is not None:
        alarms = proportion(int(test.flagged.sum()), len(test.flagged))
        result.add((), {"fitted": {"false_alarms": alarms}})
    for entry in test.decisions.get("abstention", ()):
        target = entry["target_error"]
        entry |= (outcome := classification.selective(test.frames["fitted"], test.answered[target]))
        if target == test.decisions["target_error"]:
            result.add((), {"fitted": outcome})


def _add_detection(result: Assessment, name: str, test: Scored, outliers: Scored) -> None:
    pairs = {
        model: (test.frames[model]["ood_score"], frame["ood_score"])
        for model, frame in outliers.frames.items()
        if "ood_score" in frame
    }
    no_score = dict.fromkeys(ood.DETECTION, undefined("this model has no outlier score"))
    figures = {
        m: ood.detection(*pairs[m], result.seed) if m in pairs else no_score for m in test.frames
    }
    if outliers.flagged is not None:
        figures["fitted"]["flagged"] = proportion(
            int(outliers.flagged.sum()), len(outliers.flagged)
        )
    result.add(("ood", name), figures)
    result.report.setdefault("ood_scores", {})[name] = {
        score: ood.auroc(test.outlier_scores[score], values)
        for score, values in outliers.outlier_scores.items()
    }
    if "fitted" in pairs:
        roc = {model: dict(zip("xy", ood.roc(*pair), strict=True)) for model, pair in pairs.items()}
        result.curves.setdefault("ood", {})[name] = ood.histograms(*pairs["fitted"]) | {"roc": roc}


def _add_stress(
    result: Assessment, predictor: Predictor, plan: Plan, options: ScoringOptions
) -> None:
    """Severity 0 and size 0 are the same sample of the test rows, untouched."""
    if not (options.corrupt or plan.fgsm):
        return
    rows = plan.test.sample(options.stress_rows, options.seed)
    assert isinstance(rows.inputs, Items)
    clean = predictor.score(rows)
    for name in CORRUPTIONS[rows.inputs.modality] if options.corrupt else ():
        result.add_scored(("corruption", name, "0"), clean)
        for severity in SEVERITIES:
            inputs = corrupted(rows.inputs, name, severity)
            scored = predictor.score(replace(rows, name=f"{name} {severity}", inputs=inputs))
            result.add_scored(("corruption", name, str(severity)), scored)
    if plan.fgsm:
        assert isinstance(predictor, HeadPredictor)
        for level, scored in ({0.0: clean} | attacked(predictor, rows, plan.fgsm)).items():
            result.add_scored(("fgsm", f"{level:g}"), scored)
