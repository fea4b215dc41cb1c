"""What a model can do, and what it cannot, in the terms of the person who decides."""

from collections.abc import Iterator

from uqtool.decisions.policy import unmet_target
from uqtool.messages import listing, number, percent
from uqtool.report.words import old_beside_new
from uqtool.tasks.registry import find_task, wording_of
from uqtool.tasks.results import Report

RARE = 0.6  # of an even share
MOSTLY_MISSED = 0.5
WORTH_ANSWERING = 0.2


def summary_sentence(report: Report) -> str:
    fitted, decisions = report["models"]["fitted"], report.get("decisions", {})

    def share(key: str) -> str:
        return percent(fitted[key]["value"])

    rows = wording_of(report).claims
    if unmet_target(decisions):
        target = percent(decisions["target_error"])
        return f"It answers no row, as an error rate of {target} cannot be promised."
    if "threshold" in decisions:
        finds = f"It finds {share('recall')} of the {decisions['positive']!r} rows"
        if fitted["precision"]["value"] is None:
            return f"{finds}, as it raises no alarm."
        return f"{finds}, and {share('precision')} of its alarms are true."
    if (own := find_task(report["task"]).summary(report)) is not None:
        return own
    if fitted.get("answered_error", {}).get("value") is not None:
        answered, error = share("answered"), share("answered_error")
        return f"It answers {answered} of {rows}, and errs on {error} of those."
    if "accuracy" in fitted:
        right = f"It is right on {share('accuracy')} of {rows}"
        if missed := missed_classes(report):
            recall = fitted["class"][missed[0]]["recall"]["value"]
            found = f"only {percent(recall)}" if recall else "none"
            return f"{right}, but finds {found} of the {missed[0]!r} rows."
        for each in decisions.get("abstention", ()):
            if WORTH_ANSWERING <= each["answered"]["value"] < 0.95:
                answered, error = (
                    percent(each[x]["value"]) for x in ("answered", "answered_error")
                )
                return f"{right}. It can answer {answered} of them, and err on {error} of those."
        return f"{right}."
    if "rmse" in fitted and "target" not in fitted:
        return (
            f"It is off by about {number(fitted['rmse']['value'])} (RMSE), and its "
            f"{percent(decisions['coverage'])} intervals are "
            f"{number(fitted['interval_width']['value'])} wide."
        )
    return ""


def missed_classes(report: Report) -> list[str]:
    """Return the rare classes that are clearly missed more often than found, the worst first."""
    classes = report["models"]["fitted"].get("class", {})
    recalls = {name: x["recall"] for name, x in classes.items() if x["recall"]["rows"]}
    missed = [
        name
        for name, recall in recalls.items()
        if recall["rows"] < RARE * report["rows"] / len(recalls) and recall["high"] < MOSTLY_MISSED
    ]
    return sorted(missed, key=lambda name: recalls[name]["high"])


def report_warnings(report: Report) -> Iterator[str]:
    decisions, fitted = report.get("decisions", {}), report["models"]["fitted"]
    if unmet := unmet_target(decisions):
        yield unmet
    if "threshold" not in decisions and (missed := missed_classes(report)):
        worst = fitted["class"][missed[0]]
        others = f" So it is with {listing(map(repr, missed[1:]), 4)}." if missed[1:] else ""
        yield (
            f"Accuracy hides a rare class: {missed[0]!r} is "
            f"{percent(worst['recall']['rows'] / report['rows'])} of the rows, and the model finds "
            f"{percent(worst['recall']['value'])} of them.{others} To find more, fit with "
            f"--positive {missed[0]} and --target-recall, --target-precision or --miss-cost."
        )


def task_findings(report: Report) -> Iterator[str]:
    decisions, fitted = report.get("decisions", {}), report["models"]["fitted"]
    yield from find_task(report["task"]).findings(report)
    if "threshold" in decisions:
        rule = (
            f"A row is called {decisions['positive']!r} from a probability of "
            f"{number(decisions['threshold'])}"
        )
        if decisions["miss_cost"]:
            yield f"{rule}, which costs least if the probabilities are calibrated."
        else:
            metric = "recall" if decisions["target_recall"] else "precision"
            yield (
                f"{rule}. With 95% confidence, {metric} is at least "
                f"{percent(decisions[f'target_{metric}'])} on rows like the fitting rows."
            )
    coverages = {
        name: each["coverage"]
        for name, each in fitted.get("class", {}).items()
        if each.get("coverage", {}).get("rows")
    }
    if coverages:
        name = min(coverages, key=lambda name: coverages[name]["high"])
        if coverages[name]["high"] < decisions["coverage"] - 0.1:
            share = percent(coverages[name]["value"])
            fix = (
                "" if decisions.get("coverage_by") else " `--coverage-by class` covers each class."
            )
            yield f"The sets hold {name!r} on only {share} of its rows.{fix}"


def baseline_sentence(report: Report) -> str:
    if not (compared := old_beside_new(report)):
        return ""
    changed = [
        f"{outcome} in {listing(names, 4)}"
        for outcome in ("worse", "better")
        if (names := [label for label, x in compared.items() if x["outcome"] == outcome])
    ]
    return (
        f"Against the baseline, it is {', and '.join(changed) or 'not clearly better or worse'}. "
    )


def breakdown_findings(report: Report) -> Iterator[str]:
    for each in report.get("worst_slices", ())[:1]:
        part = f"{each['part']} ({each['cells']})" if "cells" in each else each["part"]
        yield (
            f"Its worst slice is in {each['column']}: {part}, which is "
            f"{percent(each['share'])} of the rows. NLL is {number(each['nll'])} there, and "
            f"{number(each['others'])} elsewhere."
        )
    if columns := report.get("outlier_columns"):
        counts = (f"{name} ({count})" for name, count in columns["counts"].items())
        many = f"{columns['rows']} strangest flagged rows are"
        rows = many if columns["rows"] > 1 else "one flagged row is"
        yield f"The {rows} unusual in: {listing(counts, 5)}."
