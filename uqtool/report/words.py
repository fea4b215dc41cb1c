"""How metrics, models and numbers are named and written, on every output alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from uqtool.metrics.table import metrics_of

GATE_WORDS = {"pass": "pass", "fail": "fail", "too-few-rows": "too few rows to tell"}


def number(value: float | None, signed: bool = False, like: float | None = None) -> str:
    """Write about three useful digits, or as many decimals as `like` would get."""
    if value is None:
        return "n/a"
    size = abs(value if like is None else like)
    if 0 < size < 1e-4 or size >= 1e6:
        return format(value, "+" * signed + (".1e" if size < 1 else ".2e"))
    magnitude = math.floor(math.log10(size)) if size else 0
    decimals = 1 - magnitude if magnitude < -3 else min(3, max(0, 3 - magnitude))
    return format(value, f"{'+' if signed else ''},.{decimals}f")


def percent(share: float, decimals: int | None = None) -> str:
    """Never round to 0% or 100% what is not."""
    if decimals is None:
        decimals = int(0 < min(share, 1 - share) < 0.095 and abs(share - round(share, 2)) > 1e-9)
    if 0 < min(share, 1 - share) < 0.0005:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.{decimals}%}"


def shown_models(report: Mapping[str, Any]) -> dict[str, Any]:
    """A plain model's `original` is its `fitted` again."""
    is_plain = report["method"]["name"] == "none"
    return {k: x for k, x in report["models"].items() if not (is_plain and k == "original")}


def leading_metrics(
    report: Mapping[str, Any], ranks: Sequence[str] = ("brief", "headline")
) -> list[str]:
    """Put first what the user asked to have promised."""
    fitted, decisions = report["models"]["fitted"], report.get("decisions", {})
    asked = ["recall", "precision"] if "threshold" in decisions else []
    asked += ["answered", "answered_error"] if decisions.get("target_error") else []
    usual = [key for key, each in metrics_of(report["task"]).items() if each.rank in ranks]
    return [key for key in [*asked, *usual] if key in fitted]


def tiles(report: Mapping[str, Any]) -> list[str]:
    return leading_metrics(report, ["brief"])


def interval(figure: Mapping[str, Any], signed: bool = False) -> str:
    if figure["value"] is None:
        return figure.get("undefined", "")
    ends = figure["low"], figure["high"]
    return " to ".join(number(end, signed, like=max(ends, key=abs)) for end in ends)


def with_interval(figure: Mapping[str, Any], signed: bool = False) -> str:
    return f"{number(figure['value'], signed)} ({interval(figure, signed)})"


def claims_of(report: Mapping[str, Any]) -> str:
    """Name what may abstain."""
    if report["task"] != "tokens":
        return "rows"
    return "entities" if "entity_ece" in report["models"]["fitted"] else "words"


def model_name(report: Mapping[str, Any], model: str) -> str:
    """The key `original` holds a new probe where the model has no head for these labels."""
    if model == "fitted" and report["method"]["name"] == "none":
        return "model"
    return "probe" if model == "original" and report["original"] == "probe" else model


def describe_model(report: Mapping[str, Any], model: str) -> str:
    method = report["method"]["name"]
    if model == "fitted" and report["method"]["details"].get("kept_baseline"):
        return "the baseline, which no head beat"
    if report["task"] == "answer" and model != "fitted":
        return "the answer's raw probability" + ", with Platt scaling" * (model == "temperature")
    if model == "fitted":
        if method == "nvib":
            scaled = "temperature" in report["method"]["details"]
            name = "NVIB, fitted by gradient" if report["nvib"].get("tuned") else "NVIB"
            return f"{name}, then a temperature" if scaled else name
        if method == "calibrator":
            return "the calibrated scores"
        return "the model as it is" if method == "none" else f"the {method} head"
    original = model_name(report, "original")
    if model == "original":
        return (
            "a new, cross-validated linear probe" if original == "probe" else "the model as it was"
        )
    if model == "temperature":
        if report["run"].get("generation"):
            return "the same text as original, with a temperature on its token probabilities"
        if report["task"] == "multi-label":
            return f"{original}, with Platt scaling for each label"
        scaled_by = "noise" if "interval_width" in report["models"]["fitted"] else "temperature"
        return f"{original}, with its {scaled_by} fitted on held-out rows"
    return (
        "NVIB with no temperature"
        if model == "nvib-alone"
        else f"{original}, weights rounded to {model}"
    )
