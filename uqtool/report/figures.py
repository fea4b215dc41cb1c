"""Which figures a report has, each with one sentence on how to read it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from uqtool.decisions.ood import FALSE_ALARMS
from uqtool.messages import number
from uqtool.metrics.catalogue import BRIEF, METRICS
from uqtool.report import plots
from uqtool.report.words import model_name, shown_models
from uqtool.tasks.registry import wording_of

Data = Mapping[str, Any]
MAIN_MODELS = ("fitted", "original", "temperature", "boosted")


@dataclass(frozen=True)
class Figure:
    name: str
    section: str
    title: str
    reading: str
    panels: dict[str, str]  # images by caption


def figures(report: Data, curves: Data) -> list[Figure]:
    with plots.styled():
        return [
            *_updates(report),
            *_over_time(report),
            *_calibration(report, curves),
            *_ranking(report, curves),
            *_outliers(report, curves),
            *_stress(report),
            *_method(report, curves),
        ]


def _shown(report: Data, by_model: Data) -> dict[str, Any]:
    shown = shown_models(report).keys() & MAIN_MODELS
    return {model_name(report, m): each for m, each in by_model.items() if m in shown}


def _updates(report: Data) -> Iterator[Figure]:
    if not (history := report.get("update", {}).get("history")):
        return
    wording, panels = wording_of(report), {}
    for name in sorted(history[-1]["figures"], key=lambda name: name != wording.coverage):
        found = {at: x["figures"][name] for at, x in enumerate(history, 1) if name in x["figures"]}
        points = {key: [each[key] for each in found.values()] for key in ("value", "low", "high")}
        fit = report["update"]["fit"].get(name, {}).get("value")
        level = report["decisions"]["coverage"] if name == wording.coverage else fit
        label = wording.metrics[name].label
        panels[label] = plots.sequence(list(found), points, "Update", label, level)
    reading = (
        "Each batch is scored before anything learns from it, with its 95% interval. The dashed "
        "line is the target for coverage, and else the figure at the fit."
    )
    yield Figure("updates", "updates", "Over the updates", reading, panels)


def _over_time(report: Data) -> Iterator[Figure]:
    if not (found := report.get("over_time")):
        return
    wording, panels, periods = wording_of(report), {}, found["figures"]
    starts = [datetime.fromisoformat(each["start"]) for each in periods]
    for name in (name for name in periods[0] if name in wording.metrics):
        points = {k: [_or_nan(x[name][k]) for x in periods] for k in ("value", "low", "high")}
        levels = {
            wording.coverage: report.get("decisions", {}).get("coverage"),
            "flagged": FALSE_ALARMS,
        }
        label = wording.metrics[name].label
        panels[label] = plots.sequence(starts, points, "", label, levels.get(name))
    reading = "Each point has its 95% interval, and a dashed line is what the checkpoint aims at."
    if wording.ece in periods[0]:
        reading += " ECE runs higher on fewer rows, so read it against its interval."
    yield Figure("time", "time", f"By {found['period']}, from {found['column']}", reading, panels)


def _calibration(report: Data, curves: Data) -> Iterator[Figure]:
    if "reliability" in curves:
        figures = _shown(report, report["models"])
        key, claims = wording_of(report).ece, wording_of(report).claims
        panels = {
            f"{name}: ECE {number(figures[name][key]['value'])}": plots.reliability(points, name)
            for name, points in _shown(report, curves["reliability"]).items()
            if points["count"]
        }
        title = "Reliability of the next token" if report["run"]["generation"] else "Reliability"
        title += "" if key == "ece" else f" of the {claims}"
        reading = (
            "Points on the diagonal are honest and points below it overconfident; whiskers are "
            "95% intervals, and the bars count each bin on a log scale."
        )
        yield Figure("reliability", "calibration", title, reading, panels)
    if "central_coverage" in curves:
        panels = {
            "Calibration": plots.lines(
                _shown(report, curves["central_coverage"]),
                "Stated coverage",
                "Observed coverage",
                diagonal=True,
            )
        }
        panels |= {
            f"Predictions of {name}": plots.predicted_against_actual(each)
            for name, each in curves.get("scatter", {}).items()
        }
        reading = (
            "Below the diagonal a model's own intervals are too narrow; beside it, each row's "
            "conformal interval should cross the diagonal."
            if "scatter" in curves
            else "Below the diagonal a model's own intervals are too narrow. --examples draws rows."
        )
        yield Figure("regression", "calibration", "Intervals against the truth", reading, panels)
    if "risk_coverage" in curves and "threshold" not in report["decisions"]:
        series = _shown(report, curves["risk_coverage"])
        rows = wording_of(report).claims
        reading = (
            f"Moving left drops the least confident {rows}, so the lower curve answers more at a "
            "given error rate."
        )
        panels = {"": plots.lines(series, f"Share of {rows} answered", "Error rate")}
        yield Figure(
            "risk-coverage", "decisions", f"Errors against {rows} answered", reading, panels
        )


def _ranking(report: Data, curves: Data) -> Iterator[Figure]:
    if not (by_model := _shown(report, curves.get("ranking", {}))):
        return
    fitted, positive = report["models"]["fitted"], report["decisions"].get("positive")
    roc, found = ({m: x[key] for m, x in by_model.items()} for key in ("roc", "precision_recall"))
    point = tuple(fitted.get(key, {}).get("value") for key in ("recall", "precision"))
    panels = {
        "ROC": plots.lines(roc, "False alarms among the rest", "Recall", diagonal=True),
        "Precision and recall": plots.lines(
            found, "Recall", "Precision", point=None if None in point else point
        ),
    }
    reading = "Each point is a threshold, and a higher curve is better. " + (
        "The dot is the threshold in use." if positive else "All the classes are pooled."
    )
    yield Figure("ranking", "ranking", "Every threshold", reading, panels)


def _outliers(report: Data, curves: Data) -> Iterator[Figure]:
    if "batch" in curves:
        threshold, names = report["decisions"]["ood_threshold"], ("usual", "these rows")
        reading = "Rows further right are less like the fitting rows."
        panels = {"": plots.histogram(curves["batch"], threshold, names)}
        yield Figure("batch", "batch", "Outlier scores", reading, panels)
    for index, (name, points) in enumerate(curves.get("ood", {}).items()):
        roc = _shown(report, points["roc"])
        panels = {
            "Scores": plots.histogram(points, report["decisions"]["ood_threshold"]),
            "ROC": plots.lines(roc, "Test rows flagged", "Outliers flagged", diagonal=True),
        }
        reading = (
            "The less the two humps overlap, and the closer the curve comes to the top left, the "
            "better the outliers are told apart."
        )
        yield Figure(f"ood-{index}", "outliers", f"Test rows against {name}", reading, panels)


def _stress(report: Data) -> Iterator[Figure]:
    models, fitted = _shown(report, report["models"]), report["models"]["fitted"]
    for name in fitted.get("corruption", ()):
        steps = {
            float(s): {m: each["corruption"][name][s] for m, each in models.items()}
            for s in fitted["corruption"][name]
        }
        reading = (
            "Results may worsen with severity, but an honest model loses confidence with them, "
            "so that its ECE stays low."
        )
        yield Figure(
            f"corruption-{name}",
            "stress",
            f"Corruption: {name}",
            reading,
            _panels(steps, "Severity"),
        )
    if "fgsm" in fitted:
        steps = {
            float(size): {m: each["fgsm"][size] for m, each in models.items()}
            for size in fitted["fgsm"]
        }
        reading = (
            "Each model faces images that were changed to fool it, so the curve that moves least "
            "is the most robust."
        )
        yield Figure(
            "fgsm",
            "stress",
            "Adversarial attack (FGSM)",
            reading,
            _panels(steps, "Pixel levels of 255"),
        )
    if "learning_curve" in report:
        steps = {
            point["rows"]: _shown(report, point["models"]) for point in report["learning_curve"]
        }
        reading = "If the curves still improve at the right edge, more labels would help."
        yield Figure(
            "learning-curve",
            "method",
            "Learning curve",
            reading,
            _panels(steps, "Fitting rows", log=True),
        )


def _panels(steps: Mapping[float, Data], x_label: str, log: bool = False) -> dict[str, str]:
    """`steps` holds every model's metrics at each place on the x axis."""
    first = next(iter(steps.values()))
    panels = {}
    for metric in [each for each in BRIEF if each in list(first.values())[-1]][:3]:
        series = {
            model: {"x": list(steps)}
            | {
                key: [_or_nan(step[model][metric][end]) for step in steps.values()]
                for key, end in (("y", "value"), ("low", "low"), ("high", "high"))
            }
            for model in first
        }
        panels[METRICS[metric].label] = plots.lines(
            series, x_label, METRICS[metric].label, ticks=list(steps), log=log
        )
    return panels


def _method(report: Data, curves: Data) -> Iterator[Figure]:
    if curves.get("latent"):
        reading = (
            "Each colour is a class (ten at most), whose test rows should fill its prior's "
            "ellipse of two standard deviations."
        )
        yield Figure(
            "latent",
            "method",
            "The latent space against its priors",
            reading,
            {"": plots.latent_space(curves["latent"])},
        )
    if search := report["method"]["details"].get("search"):
        tried = search["trials"]
        gains = [
            None if each["loss"] is None else each["identity_loss"] - each["loss"] for each in tried
        ]
        metric = report["method"]["settings"].get("metric", report["verdict"]["metric"])
        label = f"Gain in {METRICS['nll' if metric == 'perplexity' else metric].label}"
        reading = (
            "Points above zero beat identity on the rows that chose; the best of many trials "
            "looks better there than it is."
        )
        yield Figure(
            "search",
            "method",
            "The search's trials",
            reading,
            {"": plots.trials(gains, [each["outcome"] for each in tried], label)},
        )
    if "nvib" in report:
        mass = report["nvib"]["prior_mass"]
        by_group = {
            g: [v for layer, v in mass.items() if layer.startswith(f"{g}.")]
            for g in report["nvib"]["layers"]
        }
        if panels := {
            group: plots.layer_bars(shares) for group, shares in by_group.items() if any(shares)
        }:
            reading = (
                "A taller bar is a layer that gives more of its attention to the prior, and less "
                "to the input."
            )
            yield Figure("prior-mass", "method", "Prior mass by layer", reading, panels)


def _or_nan(value: float | None) -> float:
    return float("nan") if value is None else value
