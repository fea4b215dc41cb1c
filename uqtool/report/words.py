"""How metrics, models and numbers are named and written, on every output alike."""

import math
from collections.abc import Mapping
from typing import Any

GATE_WORDS = {"pass": "pass", "fail": "fail", "too-few-rows": "too few rows to tell"}


def number(value: float | None, signed: bool = False, like: float | None = None) -> str:
    """Write about three useful digits, or as many decimals as `like` would get."""
    if value is None:
        return "n/a"
    size = abs(value if like is None else like)
    if 0 < size < 1e-6:
        return format(value, "+.1e" if signed else ".1e")
    magnitude = math.floor(math.log10(size)) if size else 0
    decimals = 1 - magnitude if magnitude < -3 else min(3, max(0, 3 - magnitude))
    return format(value, f"{'+' if signed else ''},.{decimals}f")


def interval(figure: Mapping[str, Any], signed: bool = False) -> str:
    if figure["value"] is None:
        return figure.get("undefined", "")
    ends = figure["low"], figure["high"]
    return " to ".join(number(end, signed, like=max(ends, key=abs)) for end in ends)


def with_interval(figure: Mapping[str, Any], signed: bool = False) -> str:
    return f"{number(figure['value'], signed)} ({interval(figure, signed)})"


def model_name(report: Mapping[str, Any], model: str) -> str:
    """The key `original` holds a new probe where the model has no head for these labels."""
    return "probe" if model == "original" and report["original"] == "probe" else model


def describe_model(report: Mapping[str, Any], model: str) -> str:
    method = report["method"]["name"]
    if model == "fitted":
        if method == "nvib":
            scaled = "temperature" in report["method"]["details"]
            name = "NVIB, fitted by gradient" if report["nvib"].get("tuned") else "NVIB"
            return f"{name}, then a temperature" if scaled else name
        return "the model as it is" if method == "none" else f"the {method} head"
    original = model_name(report, "original")
    if model == "original":
        return (
            "a new, cross-validated linear probe" if original == "probe" else "the model as it was"
        )
    if model == "temperature":
        if report["run"].get("generation"):
            return "the same text as original, with a temperature on its token probabilities"
        scaled_by = "noise" if "interval_width" in report["models"]["fitted"] else "temperature"
        return f"{original}, with its {scaled_by} fitted on held-out rows"
    return (
        "NVIB with no temperature"
        if model == "nvib-alone"
        else f"{original}, weights rounded to {model}"
    )
