"""The report's answer in plain words, and what to try next."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from uqtool.decisions.policy import unmet_target
from uqtool.messages import number
from uqtool.metrics.catalogue import OVERLAPS, loss_sign
from uqtool.metrics.estimates import Z
from uqtool.options.values import flag
from uqtool.report.findings import (
    baseline_sentence,
    breakdown_findings,
    summary_sentence,
    task_findings,
)
from uqtool.report.updates import reasons_to_refit, update_findings
from uqtool.report.words import interval, model_name, shown_models
from uqtool.tasks.registry import find_task, wording_of
from uqtool.tasks.results import Report

BASELINES = ("original", "temperature", "boosted")
NO_OTHER_HEADS = ("auto", "calibrator", "temperature")  # after these, none is worth advising
FEW_TEST_ROWS = 300
WEAK_AUROC = 0.8
UNTELLING_ECE = 0.15  # from sampling alone
SLIGHT_ECE = 0.005
PERFORMANCE = ("accuracy", "f1", "rmse", "average_precision", "auroc", *OVERLAPS)
RELATIONS = {  # in the headline's order
    "worse": "worse than",
    "better": "better than",
    "indistinguishable": "indistinguishable from",
}
TARGETS = {
    "target_error": "answered_error",
    "target_recall": "recall",
    "target_precision": "precision",
}


def verdict(report: Report, metric: str) -> dict[str, Any]:
    """`metric` is the one by which the task judges a model."""
    compared = [name for name in BASELINES if name in shown_models(report)]
    outcomes = {name: report["differences"][name][metric]["outcome"] for name in compared}
    outcome, comparison = _headline(report, outcomes)
    if losses := " ".join(_losses(report, compared, metric)):
        outcome, comparison = "worse" if outcome == "worse" else "mixed", f"{comparison} {losses}"
    missed = " ".join(_missed_targets(report))
    short = "Coverage is clearly below its target. " if _is_undercovered(report) else ""
    first = gates_sentence(report) + baseline_sentence(report)
    lead = f"{first}{summary_sentence(report)} {short}{missed}".strip()
    if missed or unmet_target(report.get("decisions", {})):
        outcome = "unmet"
    rivals = compared[:1] if metric in OVERLAPS else compared  # a temperature changes no text
    return {
        "outcome": outcome,
        "metric": metric,
        "against": outcomes,
        "headline": f"{lead} {comparison}".strip(),
        "ability": lead,
        "comparison": comparison,
        "findings": [
            *update_findings(report, metric),
            *(_comparison(report, name, metric) for name in rivals),
            *task_findings(report),
            *_findings(report, compared, metric),
            *breakdown_findings(report),
        ],
        "next": list(_advice(report, outcomes, metric)),
        **({"refit": bool(reasons_to_refit(report, metric))} if "update" in report else {}),
    }


def gates_sentence(report: Report, advice: str | None = None) -> str:
    if unpassed := [gate for gate in report.get("gates", ()) if gate["status"] != "pass"]:
        failed = any(gate["status"] == "fail" for gate in unpassed)
        cause = "did not pass" if failed else "had too few rows to tell"
        advice = advice or f"Do not ship{'' if failed else ' yet'}"
        return f"{advice}: {len(unpassed)} of {len(report['gates'])} gates {cause}. "
    return "Every gate passed. " if report.get("gates") else ""


def left_out(report: Report) -> Iterator[str]:
    if count := report.get("left_out"):
        yield (
            f"{count:,} of the {count + report['rows']:,} rows are left out, as they were fitted "
            "on or are related to a row that was."
        )


def _missed_targets(report: Report) -> Iterator[str]:
    """A guarantee holds for rows like the fitting rows, and these may be others."""
    fitted, decisions = report["models"]["fitted"], report.get("decisions", {})
    for name, metric in TARGETS.items():
        target, figure = decisions.get(name), fitted.get(metric, {})
        if not target or figure.get("value") is None:
            continue
        if figure["low"] > target if name == "target_error" else figure["high"] < target:
            cause = ", as the rows drift with time" if _is_dated(report) else ""
            yield f"That clearly misses {flag(name)} {target:g}{cause}."


def _baseline_names(report: Report) -> dict[str, str]:
    kinds = {"probe": "a linear probe", "zero-shot": "the zero-shot model"}
    original = kinds.get(report["original"], "the original model")
    wording = wording_of(report)
    return {
        "original": wording.original or original,
        "temperature": wording.scaling,
        "boosted": "boosted trees",
    }


def _headline(report: Report, outcomes: dict[str, str]) -> tuple[str, str]:
    if not outcomes:
        return "unchanged", "The model was scored as it is, with nothing to compare it with."
    method, details = report["method"]["name"], report["method"]["details"]
    subjects = {"nvib": "The regularised model", "calibrator": "The calibrated model"}
    subject = (subjects | {"none": "The model"}).get(method, f"The {method} head")
    subject = "The head" if "trees_share" in details else subject
    names = _baseline_names(report)
    if details.get("kept_baseline"):
        subject = f"No head beat {names['temperature']} on held-out rows, so that was kept. It"
    clauses = ", and ".join(
        f"{relation} {_joined([names[name] for name, x in outcomes.items() if x == outcome])}"
        for outcome, relation in RELATIONS.items()
        if outcome in outcomes.values()
    )
    overall = min(outcomes.values(), key=["worse", "indistinguishable", "better"].index)
    if method == "nvib" and _is_identity(report):
        return overall, f"NVIB is at identity, so attention is unchanged. The result is {clauses}."
    forgets = method == "nvib" and _old_domain_outcome(report) == "worse"
    cost = f" It is worse than before on {_old_domain(report)['name']}." if forgets else ""
    return overall, f"{subject} is {clauses}.{cost}"


def _joined(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _losses(report: Report, compared: list[str], primary: str) -> Iterator[str]:
    """A gain in the main metric must not hide a significant loss in what the model gets right."""
    fitted = report["models"]["fitted"]
    metrics = (*wording_of(report).performance, *PERFORMANCE)
    for metric in (each for each in metrics if each in fitted and each != primary):
        for name in compared:
            if report["differences"][name].get(metric, {}).get("outcome") == "worse":
                ours, theirs = (report["models"][x][metric]["value"] for x in ("fitted", name))
                yield (
                    f"{wording_of(report).metrics[metric].label} is significantly worse: "
                    f"{number(ours)}, against {number(theirs)} for {_baseline_names(report)[name]}."
                )
                return


def _comparison(report: Report, name: str, metric: str) -> str:
    ours, theirs = (report["models"][model][metric]["value"] for model in ("fitted", name))
    difference, name = report["differences"][name][metric], model_name(report, name)
    label = wording_of(report).metrics[metric].label
    values = f"{label} {number(ours)} against {name}'s {number(theirs)}"
    if _is_nil(difference):
        return f"{values}: the same."
    is_behind = loss_sign(metric) * difference["value"] > 0
    why = "within noise" if difference["low"] * difference["high"] <= 0 else "only just"
    result = {
        "better": "better",
        "worse": f"{name} beats it",
        "indistinguishable": f"{name} is {'ahead' if is_behind else 'behind'}, but {why}",
    }[difference["outcome"]]
    return f"{values}: {result} (difference {interval(difference, signed=True)})."


def _findings(report: Report, compared: list[str], primary: str) -> Iterator[str]:
    fitted, wording = report["models"]["fitted"], wording_of(report)
    yield from left_out(report)
    if report.get("folds"):
        yield (
            f"Each row was predicted by a head fitted without it, in {report['folds']} folds. The "
            f"stored head was fitted on all {_data(report)['fit_rows']:,}."
        )
    yield from _few_labels(report)
    # A threshold gives up accuracy on purpose.
    others = () if "threshold" in report.get("decisions", {}) else wording.performance
    for metric in ("nll",) if primary in OVERLAPS else others:
        rival = compared and compared[-1 if metric == "nll" else 0]
        difference = report["differences"][rival].get(metric) if rival else None
        if rival and difference and difference["outcome"] != "indistinguishable":
            yield _comparison(report, rival, metric)
    if report.get("run", {}).get("command") == "nvib-regularise" and not _is_identity(report):
        yield _forgetting(report)
    if (ece := fitted.get(wording.ece, {})).get("value") is not None:
        is_off = ece["low"] >= SLIGHT_ECE
        state = "Confidence is measurably off" if is_off else "No clear miscalibration"
        if not is_off and ece["noise_floor"] > UNTELLING_ECE:
            state = "These rows are too few to judge calibration"
        yield (
            f"{state}: ECE is {number(ece['value'])}, where a perfect model would show about "
            f"{number(ece['noise_floor'])} on these rows."
        )
    if "coverage" in fitted:
        kind = "Intervals" if "interval_width" in fitted else "Prediction sets"
        yield (
            f"{kind} meant to hold the truth {100 * report['decisions']['coverage']:g}% of the "
            f"time do so on {fitted['coverage']['value']:.1%} of {wording.covered}."
        )
    for name, figures in fitted.get("ood", {}).items():
        if "flagged" in figures:
            yield (
                f"{figures['flagged']['value']:.0%} of {name} is flagged as outliers, with "
                f"{fitted['false_alarms']['value']:.0%} false alarms (AUROC "
                f"{number(figures['auroc']['value'])})."
            )
    if "corruption" in fitted and compared:
        ours, theirs = (_corrupted_nll(report["models"][x]) for x in ("fitted", compared[-1]))
        yield (
            f"On damaged inputs, NLL averages {number(ours)} against "
            f"{model_name(report, compared[-1])}'s {number(theirs)}."
        )


def _few_labels(report: Report) -> Iterator[str]:
    if count := report.get("chosen_rows"):
        yield (
            f"{count:,} chosen or unmarked rows were fitted on, and never scored: the figures "
            "and the sets rest on the rows that were drawn at random."
        )
    if (pool := report["method"]["details"].get("unlabelled", {})).get("rows"):
        yield f"The {pool['rows']:,} unlabelled rows " + (
            f"lowered the held-out NLL by {number(pool['gain'])}."
            if pool["used"]
            else "gave no clear gain, and were not used."
        )
    if gain := report.get("next_labels"):
        nll = report["models"]["fitted"]["nll"]["value"]
        drop = {key: nll * gain[key] for key in ("value", "low", "high")}
        yield (
            f"{gain['labels']} more labels are likely to lower NLL by about "
            f"{number(drop['value'])} ({interval(drop)})."
        )


def _forgetting(report: Report) -> str:
    if not (old := _old_domain(report)):
        return (
            "The model's old domain was not measured, and it may now do worse there. Give such "
            "inputs as --prior-data, to hold it to its old behaviour and score both."
        )
    parts = []
    if outcome := _old_domain_outcome(report):
        ours, theirs, scaled = (
            report["models"][x]["shift"][old["name"]] for x in ("fitted", *BASELINES[:2])
        )
        difference = report["differences"]["original"]["shift"][old["name"]]["nll"]
        parts.append(
            f"NLL is {number(ours['nll']['value'])} against original's "
            f"{number(theirs['nll']['value'])}: {outcome} (difference "
            f"{interval(difference, signed=True)}), and temperature's "
            f"{number(scaled['nll']['value'])}"
        )
    if "changed" in old:
        parts.append(
            f"{old['changed']:.0%} of the top predictions changed, on {old['rows']} unseen rows"
        )
    return f"On the old domain, {old['name']}, {'; '.join(parts) or 'nothing was scored'}."


def _old_domain(report: Report) -> Mapping[str, Any]:
    return report["method"]["details"].get("old_domain", {})


def _old_domain_outcome(report: Report) -> str | None:
    shifts = report["differences"].get("original", {}).get("shift", {})
    return shifts.get(_old_domain(report).get("name"), {}).get("nll", {}).get("outcome")


def _corrupted_nll(model: Report) -> float | None:
    """Severity 0 is the clean rows."""
    kinds = model["corruption"].values()
    values = [x["nll"]["value"] for kind in kinds for level, x in kind.items() if level != "0"]
    return None if None in values else sum(values) / len(values)


def _advice(report: Report, outcomes: dict[str, str], metric: str) -> Iterator[str]:
    if "update" not in report:
        yield from _method_advice(report, outcomes)
        yield from _data_advice(report, outcomes, metric)
        yield from _outlier_advice(report)
    elif reasons := reasons_to_refit(report, metric):
        yield f"A new fit, on old and new rows, is likely to be better: {'; '.join(reasons)}."


def _method_advice(report: Report, outcomes: dict[str, str]) -> Iterator[str]:
    method, details = report["method"]["name"], report["method"]["details"]
    traits = find_task(report["task"]).traits
    classifies = "claims" in traits
    if details.get("knew_the_rows"):
        yield "Fit again on labelled rows that the model was not trained on."
    elif method == "none":
        if classifies:
            yield "Run `uqtool fit-head` for calibrated confidence, prediction sets and abstention."
    elif method == "nvib":
        if _is_identity(report) and details.keys() & {"search", "fit"}:
            yield "No gain held up on held-out rows. More rows can confirm a smaller gain."
            if report["method"]["settings"]["metric"] in OVERLAPS:
                yield (
                    "`--metric nll` searches for honest token probabilities, which needs fewer "
                    "rows and less time."
                )
        elif "worse" in outcomes.values() and not report["nvib"].get("tuned"):
            yield "Leave the taus and the search out: the default fit learns more from the rows."
        if classifies:
            yield "Compare with `uqtool fit-head` on the original model, which is quicker."
    elif "one target" not in traits:
        if "worse" in outcomes.values():
            yield "Fit again, on rows like the ones scored here."
    elif outcomes.get("boosted") == "worse" and "trees_share" not in details:
        yield "Fit again without --head and --hidden: the default builds on the boosted trees."
    elif "worse" in outcomes.values():
        other = "`--head temperature`" if method in ("auto", "calibrator") else "`--head auto`"
        yield f"Fit again with {other}, on rows like the ones scored here."
    elif outcomes.get("temperature") == "indistinguishable" and method not in NO_OTHER_HEADS:
        curve = ", and `--learning-curve` shows whether more labels would help"
        yield f"`--head auto` tries the other heads{'' if 'learning_curve' in report else curve}."


def _data_advice(report: Report, outcomes: dict[str, str], metric: str) -> Iterator[str]:
    within_noise = any(
        outcome == "indistinguishable" and not _is_nil(report["differences"][name][metric])
        for name, outcome in outcomes.items()
    )
    data = _data(report)
    if (
        report["rows"] < FEW_TEST_ROWS
        and data.get("is_split")
        and not report.get("folds")
        and report["method"]["name"] != "nvib"
        and data["fit_rows"] < 4 * FEW_TEST_ROWS
    ):
        yield (
            f"Fit with `--folds 5`: the head then learns from the {data['test_rows']} test rows "
            "too, and the report rests on every row."
        )
    elif report["rows"] < FEW_TEST_ROWS and within_noise:
        verb = "Label" if report.get("folds") else "Score"
        yield f"{verb} more rows: {report['rows']} can show only large differences."
    if _is_undercovered(report):
        if _is_dated(report):
            yield (
                "Coverage is below its target, as the rows drift with time. Expect as much of "
                "later rows, and give recent ones to `uqtool update` as their labels come."
            )
        elif not report["run"].get("own_split"):  # where only chance can be the cause
            yield (
                "Coverage is below its target, so these rows differ from the fitting rows. Fit on "
                "rows like them, or give them to `uqtool update`."
            )


def _outlier_advice(report: Report) -> Iterator[str]:
    fitted, is_plain = report["models"]["fitted"], report["method"]["name"] == "none"
    for name, figures in fitted.get("ood", {}).items():
        if (auroc := figures["auroc"]["value"]) is not None and auroc < WEAK_AUROC:
            scores = report.get("ood_scores", {}).get(name, {})
            better = any((each["low"] or 0) > auroc for each in scores.values())
            fix = " Another score does better: compare them in the report, and set `--ood-score`."
            yield f"{name} is hard to tell from the test rows.{fix if better else ''}"
    has_inputs = report.get("run", {}).get("inputs", {}).get("modality") != "scores"
    classifies = "claims" in find_task(report["task"]).traits
    if classifies and has_inputs and "ood" not in fitted and not is_plain:
        yield "Add `--ood DATA` to measure how well unfamiliar inputs are flagged."


def _is_undercovered(report: Report) -> bool:
    """The held-out rows that set the sets are a sample too."""
    fitted, decisions = report["models"]["fitted"], report.get("decisions", {})
    figure = fitted.get(wording_of(report).coverage, {})
    if figure.get("value") is None:
        return False
    target, rows = decisions["coverage"], decisions.get("held_out_rows", math.inf)
    reach = math.hypot(figure["high"] - figure["value"], Z * (target * (1 - target) / rows) ** 0.5)
    return bool(figure["value"] + reach < target)


def _data(report: Report) -> Mapping[str, Any]:
    return report.get("run", {}).get("data") or {}


def _is_dated(report: Report) -> bool:
    return bool(_data(report).get("grouping", {}).get("time_column"))


def _is_nil(difference: Mapping[str, Any]) -> bool:
    return difference["value"] is None or abs(difference["value"]) < 1e-9


def _is_identity(report: Report) -> bool:
    return all(
        tau["tau_alpha"] is None and not tau["tau_sigma"] for tau in report["nvib"]["taus"].values()
    )
