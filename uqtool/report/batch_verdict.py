"""The answer in plain words for a batch that has no labels."""

from collections.abc import Iterator
from typing import Any

from uqtool.messages import listing, number, percent
from uqtool.report.findings import breakdown_findings
from uqtool.report.verdict import gates_sentence, left_out
from uqtool.report.words import interval
from uqtool.tasks.results import Report

SLIGHT_DRIFT = 0.05
TOO_WIDE = 0.25  # a range of accuracy, to name one figure in it
BLIND_SPOT = (
    "These are estimates. No method without labels sees a change in what the labels mean, so "
    "label a sample now and then."
)


def batch_verdict(report: Report) -> dict[str, Any]:
    fitted, usual = report["models"]["fitted"], report["usual"]
    drift = fitted["drift"]
    outcome = "changed" if drift["low"] > 0 else "unchanged"
    if outcome == "unchanged":
        ability = "No change shows in these rows."
    else:
        degree = " slightly" if drift["value"] < SLIGHT_DRIFT else ""
        ability = f"These rows differ{degree} from the fitting rows."
    metric = next((key for key in fitted if key.startswith("estimated_")), "drift")
    if metric == "drift":
        comparison = "Only labels can tell how well the model does on them."
    elif (guess := fitted[metric])["value"] is None:
        comparison = "The model predicts nothing for them."
    elif metric != "estimated_rmse":
        span = f"{percent(guess['low'], 0)} to {percent(guess['high'], 0)}"
        said = f"is probably {percent(guess['value'], 0)} ({span})"
        if guess["high"] - guess["low"] > TOO_WIDE:
            said = f"could be anything from {span}"
        name = metric.removeprefix("estimated_").capitalize()
        comparison = f"{name} {said}, where {percent(usual[metric], 0)} is usual."
    else:
        comparison = (
            f"RMSE is probably {number(guess['value'])}, where {number(usual[metric])} is usual."
        )
    ability = gates_sentence(report, "Hold this batch") + ability
    return {
        "outcome": outcome,
        "metric": metric,
        "against": {},
        "headline": f"{ability} {comparison}",
        "ability": ability,
        "comparison": comparison,
        "findings": [
            *left_out(report),
            *_findings(report),
            *breakdown_findings(report),
            BLIND_SPOT,
        ],
        "next": list(_advice(report)),
    }


def moved_columns(report: Report) -> list[str]:
    columns = report["models"]["fitted"].get("column", {})
    moved = [name for name, each in columns.items() if each["drift"]["low"] > 0]
    return sorted(moved, key=lambda name: -columns[name]["drift"]["value"])


def moved_classes(report: Report) -> list[str]:
    """The most changed first, in standard errors."""
    classes, usual = report["models"]["fitted"].get("class", {}), report["usual"].get("class", {})

    def surprise(name: str) -> float:
        share = classes[name]["share"]
        return abs(share["value"] - usual[name]) / max(share["high"] - share["low"], 1e-9)

    return sorted(classes, key=surprise, reverse=True)


def _findings(report: Report) -> Iterator[str]:
    fitted, usual = report["models"]["fitted"], report["usual"]
    if (drift := fitted["drift"])["low"] > 0:
        yield f"Drift is {number(drift['value'])} ({interval(drift)}): that share of rows moved."
    elif drift["high"] > 2 * SLIGHT_DRIFT:
        yield f"With so few rows, a drift of up to {number(drift['high'])} could go unseen."
    if moved := moved_columns(report):
        yield f"The columns that moved, most first: {listing(moved, 6)}."
    if (outliers := fitted["outlier_share"])["low"] > 0:
        yield f"About {percent(outliers['value'])} of the rows, or more, are outliers."
    if "found" in fitted:
        now, before = fitted["found"]["value"], usual["found"]
        yield f"It finds {now:.2f} in a row on average, where {before:.2f} is usual."
    said = {"flagged": "are flagged", "answered": "are answered"}
    for key, verb in said.items():
        if key in fitted:
            yield f"{percent(fitted[key]['value'])} {verb}, where {percent(usual[key])} is usual."
    if report.get("only_the_mix_changed") and (changed := _changed_classes(report)):
        shares = (
            f"{name} {percent(usual['class'][name])} → "
            f"{percent(fitted['class'][name]['share']['value'])}"
            for name in changed
        )
        yield f"The class mix has changed: {listing(shares, 4)}."


def _changed_classes(report: Report) -> list[str]:
    """Those further from their usual share than the whole width of their interval."""
    classes, usual = report["models"]["fitted"].get("class", {}), report["usual"].get("class", {})
    shares = {name: classes[name]["share"] for name in moved_classes(report)}
    return [n for n, x in shares.items() if abs(x["value"] - usual[n]) > x["high"] - x["low"]]


def _advice(report: Report) -> Iterator[str]:
    if report.get("only_the_mix_changed") and _changed_classes(report):
        yield "`uqtool predict --adapt` follows the new class mix."
    elif report["models"]["fitted"]["drift"]["low"] > SLIGHT_DRIFT:
        yield "Label a few hundred of these rows, evaluate on them, and add them to the next fit."
