"""Which figures a report has, each with one sentence on how to read it."""

import math
from collections.abc import Collection, Iterator, Mapping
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
        fit = report["update"]["fit"].get(name, {}).get("value")
        level = report["decisions"]["coverage"] if name == wording.coverage else fit
        label = wording.metrics[name].label
        panels[label] = plots.sequence(list(found), _points(found.values()), "Update", label, level)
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
    levels = {
        wording.coverage: report.get("decisions", {}).get("coverage"),
        "flagged": FALSE_ALARMS,
    }
    for name in (name for name in periods[0] if name in wording.metrics):
        label, points = wording.metrics[name].label, _points([each[name] for each in periods])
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
        series = _shown(report, curves["central_coverage"])
        chart = plots.lines(series, "Stated coverage", "Observed coverage", diagonal=True)
        panels = {"Calibration": chart}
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
        title = f"Errors against {rows} answered"
        yield Figure("risk-coverage", "decisions", title, reading, panels)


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
    for name, severities in fitted.get("corruption", {}).items():
        steps = {
            float(s): {m: x["corruption"][name][s] for m, x in models.items()} for s in severities
        }
        reading = (
            "Results may worsen with severity, but an honest model loses confidence with them, "
            "so that its ECE stays low."
        )
        panels = _panels(steps, "Severity")
        yield Figure(f"corruption-{name}", "stress", f"Corruption: {name}", reading, panels)
    if "fgsm" in fitted:
        steps = {float(s): {m: x["fgsm"][s] for m, x in models.items()} for s in fitted["fgsm"]}
        reading = (
            "Each model faces images that were changed to fool it, so the curve that moves least "
            "is the most robust."
        )
        panels = _panels(steps, "Pixel levels of 255")
        yield Figure("fgsm", "stress", "Adversarial attack (FGSM)", reading, panels)
    if "learning_curve" in report:
        steps = {each["rows"]: _shown(report, each["models"]) for each in report["learning_curve"]}
        reading = "If the curves still improve at the right edge, more labels would help."
        panels = _panels(steps, "Fitting rows", log=True)
        yield Figure("learning-curve", "method", "Learning curve", reading, panels)


def _panels(steps: Mapping[float, Data], x_label: str, log: bool = False) -> dict[str, str]:
    """`steps` holds every model's metrics at each place on the x axis."""
    first, places, panels = next(iter(steps.values())), list(steps), {}
    for metric in [each for each in BRIEF if each in list(first.values())[-1]][:3]:
        series = {
            model: {"x": places} | _points([step[model][metric] for step in steps.values()])
            for model in first
        }
        label = METRICS[metric].label
        panels[label] = plots.lines(series, x_label, label, ticks=places, log=log)
    return panels


def _method(report: Data, curves: Data) -> Iterator[Figure]:
    if curves.get("latent"):
        reading = (
            "Each colour is a class (ten at most), whose test rows should fill its prior's "
            "ellipse of two standard deviations."
        )
        panels = {"": plots.latent_space(curves["latent"])}
        yield Figure("latent", "method", "The latent space against its priors", reading, panels)
    if search := report["method"]["details"].get("search"):
        tried = search["trials"]
        gains = [None if x["loss"] is None else x["identity_loss"] - x["loss"] for x in tried]
        metric = report["method"]["settings"].get("metric", report["verdict"]["metric"])
        label = f"Gain in {METRICS['nll' if metric == 'perplexity' else metric].label}"
        reading = (
            "Points above zero beat identity on the rows that chose; the best of many trials "
            "looks better there than it is."
        )
        panels = {"": plots.trials(gains, [each["outcome"] for each in tried], label)}
        yield Figure("search", "method", "The search's trials", reading, panels)
    if "nvib" in report:
        mass = report["nvib"]["prior_mass"]
        by_group = {
            g: [v for layer, v in mass.items() if layer.startswith(f"{g}.")]
            for g in report["nvib"]["layers"]
        }
        if panels := {g: plots.layer_bars(shares) for g, shares in by_group.items() if any(shares)}:
            reading = (
                "A taller bar is a layer that gives more of its attention to the prior, and less "
                "to the input."
            )
            yield Figure("prior-mass", "method", "Prior mass by layer", reading, panels)


def _points(estimates: Collection[Data]) -> dict[str, list[float]]:
    """Return the values and their intervals' ends, with NaN for any that is undefined."""
    return {
        axis: [math.nan if each[key] is None else each[key] for each in estimates]
        for axis, key in (("y", "value"), ("low", "low"), ("high", "high"))
    }
