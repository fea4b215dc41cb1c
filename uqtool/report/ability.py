"""What a model can do, and what it cannot, in the terms of the person who decides."""

from collections.abc import Iterator, Mapping
from typing import Any

from uqtool.messages import listing
from uqtool.report.words import claims_of, number, percent

Report = Mapping[str, Any]
RARE = 0.6  # of an even share
MOSTLY_MISSED = 0.5
WORTH_ANSWERING = 0.2
GRADES = {
    "contains": "it contains a reference, as whole words",
    "exact": "it is a reference, but for case, punctuation and articles",
    "f1": "its words overlap a reference's with an F1 of 0.5",
}


def ability(report: Report) -> str:
    fitted, decisions = report["models"]["fitted"], report.get("decisions", {})

    def share(key: str) -> str:
        return percent(fitted[key]["value"])

    rows = claims_of(report)
    if unmet_target(decisions):
        target = percent(decisions["target_error"])
        return f"It answers no row, as an error rate of {target} cannot be promised."
    if "threshold" in decisions:
        finds = f"It finds {share('recall')} of the {decisions['positive']!r} rows"
        if fitted["precision"]["value"] is None:
            return f"{finds}, as it raises no alarm."
        return f"{finds}, and {share('precision')} of its alarms are true."
    if fitted.get("answered_error", {}).get("value") is not None:
        answered, error = share("answered"), share("answered_error")
        if rows == "entities":
            return (
                f"It finds {share('recall')} of the entities. It stands by {answered} of what it "
                f"finds, and errs on {error} of that."
            )
        return f"It answers {answered} of {rows}, and errs on {error} of those."
    if rows == "entities":
        if None in (fitted["recall"]["value"], fitted["precision"]["value"]):
            return "It finds no entity, or these rows have none."
        return (
            f"It finds {share('recall')} of the entities, and {share('precision')} of what it "
            "finds is exactly right."
        )
    if "micro_f1" in fitted and fitted.get("recall", {}).get("value") is not None:
        return (
            f"A list of {fitted['set_size']['value']:.1f} labels, on average, holds "
            f"{share('recall')} of a row's true ones."
        )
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


def unmet_target(decisions: Report) -> str | None:
    """Say what it would take, if --target-error cannot be promised."""
    target = decisions.get("target_error")
    entry = next((x for x in decisions.get("abstention", ()) if x["target_error"] == target), None)
    if entry is None or entry["threshold"] is not None:
        return None
    more = "More labels would not help, as even its surest rows err too often."
    if entry.get("labels_needed"):
        more = f"It would take about {entry['labels_needed']:,} labels."
    lowest = decisions.get("lowest_target_error", 1)
    instead = f" These can promise about --target-error {lowest + 0.005:.2f}." * (lowest < 0.5)
    return (
        f"--target-error {target:g} cannot be promised from {decisions['held_out_rows']:,} "
        f"held-out rows: every row would abstain. {more}{instead}"
    )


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


def warnings(report: Report) -> Iterator[str]:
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


def findings(report: Report) -> Iterator[str]:
    decisions, fitted = report.get("decisions", {}), report["models"]["fitted"]
    if commonest := report.get("commonest_class"):
        yield (
            f"Accuracy is {percent(fitted['accuracy']['value'], 1)}; always answering "
            f"{commonest['name']!r} would give {percent(commonest['share'], 1)}."
        )
    if grade := GRADES.get(report.get("grade", "")):
        yield f"An answer counts as right if {grade}. Check the grades on the examples shown."
    if report.get("no_prediction"):
        yield (
            f"{percent(report['no_prediction'])} of rows have no label above 0.5, so read "
            "`prediction_set` too."
        )
    if "entity_ece" in fitted and "answered" in fitted:
        yield "The target error is of the entities found. It says nothing of those missed."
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
