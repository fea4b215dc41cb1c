"""How metrics, models and numbers are named and written, on every output alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from uqtool.messages import number
from uqtool.tasks.registry import wording_of
from uqtool.tasks.results import Report, Wording

GATE_WORDS = {"pass": "pass", "fail": "fail", "too-few-rows": "too few rows to tell"}
CHANGE_WORDS = {"better": "better", "worse": "worse", "indistinguishable": "no clear change"}


def shown_models(report: Report) -> dict[str, Any]:
    """A plain model's `original` is its `fitted` again."""
    is_plain = report["method"]["name"] == "none"
    return {k: x for k, x in report["models"].items() if not (is_plain and k == "original")}


def leading_metrics(report: Report, ranks: Sequence[str] = ("brief", "headline")) -> list[str]:
    """Put first what the user asked to have promised."""
    fitted, decisions = report["models"]["fitted"], report.get("decisions", {})
    asked = ["recall", "precision"] if "threshold" in decisions else []
    asked += ["answered", "answered_error"] if decisions.get("target_error") else []
    usual = [key for key, each in wording_of(report).metrics.items() if each.rank in ranks]
    return [key for key in [*asked, *usual] if key in fitted]


def tiles(report: Report) -> list[str]:
    return leading_metrics(report, ["brief"])


def metric_rows(
    report: Report, of_shifts: Sequence[str] = ()
) -> dict[str, list[Mapping[str, Any] | None]]:
    """Return each shown model's figure, by label: the leading metrics, then those of other sets."""
    models, metrics = shown_models(report), wording_of(report).metrics
    rows = {metrics[k].label: [x.get(k) for x in models.values()] for k in leading_metrics(report)}
    for section, keys in (("ood", ["auroc"]), ("shift", of_shifts)):
        for name, figures in models["fitted"].get(section, {}).items():
            for key in (key for key in keys if key in figures):
                label = f"{metrics[key].label}, {name}"
                rows[label] = [each[section][name].get(key) for each in models.values()]
    return rows


def interval(figure: Mapping[str, Any], signed: bool = False) -> str:
    if figure["value"] is None:
        return figure.get("undefined", "")
    ends = figure["low"], figure["high"]
    return " to ".join(number(end, signed, like=max(ends, key=abs)) for end in ends)


def with_interval(figure: Mapping[str, Any], signed: bool = False) -> str:
    return f"{number(figure['value'], signed)} ({interval(figure, signed)})"


def model_name(report: Report, model: str) -> str:
    """The key `original` holds a probe or class names if the model has no head for the labels."""
    if model == "fitted" and report["method"]["name"] == "none":
        return "model"
    is_stand_in = model == "original" and report["original"] != "checkpoint"
    return report["original"] if is_stand_in else model


def describe_model(report: Report, model: str) -> str:
    if model == "fitted":
        return _describe_fitted(report)
    if model == "boosted":
        return "bagged, early-stopped LightGBM forests"
    wording = wording_of(report)
    original = wording.original or model_name(report, "original")
    if model == "original":
        kinds = {
            "probe": "a new, cross-validated linear probe",
            "zero-shot": "the class names alone",
        }
        return wording.original or kinds.get(original, "the model as it was")
    if model == "temperature":
        if report["run"].get("generation"):
            return "the same text as original, with a temperature on its token probabilities"
        if wording.scaling != Wording().scaling:
            return f"{original}, with {wording.scaling}"
        scaled_by = "noise" if "interval_width" in report["models"]["fitted"] else "temperature"
        return f"{original}, with its {scaled_by} fitted on held-out rows"
    if model == "nvib-alone":
        return "NVIB with no temperature"
    return f"{original}, weights rounded to {model}"


def _describe_fitted(report: Report) -> str:
    method, details = report["method"]["name"], report["method"]["details"]
    if details.get("kept_baseline"):
        return "the baseline, which no head beat"
    if method == "nvib":
        name = "NVIB, fitted by gradient" if report["nvib"].get("tuned") else "NVIB"
        return f"{name}, then a temperature" if "temperature" in details else name
    if method == "calibrator":
        return "the calibrated scores"
    if "trees_share" in details:
        return "boosted trees, pooled with a Bayesian last layer"
    return "the model as it is" if method == "none" else f"the {method} head"


def old_beside_new(report: Report) -> dict[str, Mapping[str, Any]]:
    """Return the figures that --baseline compared, by their labels."""
    found, metrics = {}, wording_of(report).metrics
    for key, each in report.get("baseline", {}).items():
        place, _, metric = key.rpartition(".")
        found[", ".join(filter(None, [metrics[metric].label, place.partition(".")[2]]))] = each
    return found


def comparison_rows(report: Report) -> list[list[str]]:
    """Return `old_beside_new` as text, with a header."""
    rows = [
        [
            label,
            number(x["old"]["value"]),
            number(x["new"]["value"]),
            with_interval(x["change"], signed=True),
            CHANGE_WORDS[x["outcome"]],
        ]
        for label, x in old_beside_new(report).items()
    ]
    return [["Against the baseline", "Old", "New", "Change", ""], *rows]


def listed_gates(report: Report) -> list[Mapping[str, Any]]:
    """Those of --baseline that passed are in its own table."""
    gates = report.get("gates", ())
    return [x for x in gates if x["status"] != "pass" or not x["name"].startswith("baseline: ")]
