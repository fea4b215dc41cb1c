"""What an update changed, and whether a new fit would do better."""

from collections.abc import Iterator

from uqtool.messages import number, percent
from uqtool.metrics.summary import unpaired_change
from uqtool.tasks.registry import wording_of
from uqtool.tasks.results import Report

SETTINGS = {
    "temperature": "Temperature",
    "biases": "Largest biases, in log-odds",
    "slope": "Factor on the mean",
    "shift": "Added to the mean",
    "spread": "Factor on the spread",
    "memory": "Rows that these remember",
    "quantile": "Conformal quantile",
    "widening": "Its factor, for the misses so far",
    "abstain_below": "Least confidence to answer",
    "threshold": "Least probability to call positive",
    "ood_threshold": "Least outlier score to flag",
    "held_out_rows": "Rows behind the sets and thresholds",
}
MANY_OUTLIERS = 0.2
CLEAR, NOTABLE = 3.0, 0.05  # standard errors; and NLL, or a share of another metric


def update_findings(report: Report, metric: str) -> Iterator[str]:
    if not (update := report.get("update")):
        return
    label, history = wording_of(report).metrics[metric].label, update["history"]
    yield (
        f"This is update {len(history)}. Each row was scored before anything learnt from it, and "
        "the baselines are never updated."
    )
    if "recalibrated" in update and "memory" not in update["after"]:
        yield "No recalibration did better than the fit's own."
    elif after := update.get("recalibrated", {}).get(metric):
        before = history[-1]["figures"][metric]["value"]
        yield (
            f"Recalibrating on one half of the last batch takes the other's {label} from "
            f"{number(before)} to {number(after['value'])}."
        )
    name = wording_of(report).coverage
    if len(covered := [each for each in history if name in each["figures"]]) > 1:
        rows = sum(each["rows"] for each in covered)
        held = sum(each["rows"] * each["figures"][name]["value"] for each in covered)
        yield f"Over all updates, coverage is {percent(held / rows, 1)} of {rows:,} rows."


def reasons_to_refit(report: Report, metric: str) -> list[str]:
    """An update leaves the head as it is, so it mends none of these."""
    if not (update := report.get("update")):
        return []
    reasons, fitted = [], report["models"]["fitted"]
    now, then = update.get("recalibrated", fitted).get(metric), update["fit"].get(metric)
    if now and then and now["value"] is not None:
        change = unpaired_change(metric, now, then)
        notable = NOTABLE * (1 if metric == "nll" else then["value"])
        if change.loss > max(CLEAR * change.error, notable):
            label = wording_of(report).metrics[metric].label
            reasons.append(
                f"even recalibrated, {label} is {number(now['value'])}, against "
                f"{number(then['value'])} at the fit"
            )
    if count := report.get("unknown_labels"):
        reasons.append(f"{count:,} rows have a class that it does not know")
    if (flagged := fitted.get("false_alarms", {})).get("low", 0) > MANY_OUTLIERS:
        reasons.append(f"{percent(flagged['value'])} of the rows are flagged as outliers")
    rows = sum(each["rows"] for each in update["history"])
    fit_rows = report["run"]["data"]["fit_rows"]
    if rows >= fit_rows:
        reasons.append(f"updates have had {rows:,} labels, and the fit only {fit_rows:,}")
    return reasons
