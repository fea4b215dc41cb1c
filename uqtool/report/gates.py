"""Gates: requirements on a figure's interval, and regressions from an earlier report."""

import difflib
import math
import operator
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import NormalDist
from typing import Any, Literal

from uqtool.errors import InputError
from uqtool.messages import listing, number
from uqtool.metrics.summary import Change, may_be_noise
from uqtool.report.words import with_interval
from uqtool.tasks.base import Task
from uqtool.tasks.plan import Plan
from uqtool.tasks.results import Wording

FEWEST_ROWS = 30
FALSE_ALARMS = 0.05  # that any one of the comparisons with an equally good baseline fails
ROUNDING = 1e-5  # of a figure, as between two devices
OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
SECTIONS = ("ood", "shift", "group", "class", "target", "corruption", "fgsm", "column")
UNLABELLED = (
    "drift",
    "outlier_share",
    "estimated_accuracy",
    "estimated_precision",
    "estimated_rmse",
    "found",
    "share",
)
EITHER_WAY = ("flagged", "answered", "set_size")
OF_ONE_CLASS = ("auroc", "average_precision", "recall", "precision")

Figures = Mapping[str, Mapping[str, Any]]  # by dotted key


@dataclass(frozen=True)
class Gate:
    name: str
    status: Literal["pass", "fail", "too-few-rows"]
    detail: str


def flatten(figures: Mapping[str, Any]) -> dict[str, Any]:
    def walk(node: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, child in node.items():
            if isinstance(child, Mapping):
                is_figure = "value" in child and not isinstance(child["value"], Mapping)
                yield from [(prefix + key, child)] if is_figure else walk(child, f"{prefix}{key}.")

    return dict(walk(figures, ""))


@dataclass(frozen=True)
class Requirement:
    key: str
    sign: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        spelt = text.replace("≤", "<=").replace("≥", ">=")
        if found := re.fullmatch(r"\s*(.*?[^\s<>=])\s*([<>]=?)\s*([-+\d.eE]+)\s*(%?)\s*", spelt):
            try:
                limit = float(found[3]) / (100 if found[4] else 1)
            except ValueError:
                limit = math.nan
            if math.isfinite(limit):
                return cls(found[1], found[2], limit)
        raise InputError(
            f"--require {text!r} must be a metric, one of <=, >=, < and >, and a number. Quote it "
            "for the shell: --require 'ece<=0.05'."
        )

    def __str__(self) -> str:
        return f"{self.key}{self.sign}{self.limit:g}"

    def check_early(
        self, sets: Mapping[str, Collection[str]], wording: Wording, *, labelled: bool = True
    ) -> None:
        """Refuse what cannot be in the report, given the names of the sets to be scored."""
        path, _, metric = self.key.lower().rpartition(".")
        section, _, name = path.partition(".")
        if metric not in wording.metrics:
            raise self._unknown(metric, wording.metrics)
        if labelled and metric in UNLABELLED:
            raise InputError(
                f"--require {self} is for rows without labels, and these have them. Gate on a "
                "measured figure, such as accuracy, or drop the label column."
            )
        if not labelled and metric not in (*UNLABELLED, *EITHER_WAY):
            instead = "estimated_rmse" if metric in ("rmse", "crps") else "estimated_accuracy"
            raise InputError(
                f"--require {self} needs labels, and these rows have none. Name them with "
                f"--label-column, or gate on {instead}, drift or outlier_share."
            )
        if path and section not in (sections := (*SECTIONS, *wording.slices)):
            raise self._unknown(section, sections)
        if section in sets and name not in map(str.lower, sets[section]):
            names = listing(sets[section])
            fix = f"There are: {names}." if names else f"Add --{section} DATA."
            raise InputError(f"--require {self}: no --{section} set is called {name!r}. {fix}")

    def decide(self, figures: Figures) -> Gate:
        """Pass if the whole 95% interval meets the limit, and fail if none of it does."""
        loose = [key for key in figures if key.lower() == self.key.lower()]
        if self.key not in figures and len(loose) != 1:
            raise self._unknown(self.key, figures)
        figure = figures.get(self.key) or figures[loose[0]]
        ends = [figure["low"], figure["value"], figure["high"]]
        if not all(isinstance(each, int | float) and math.isfinite(each) for each in ends):
            return Gate(str(self), "fail", f"undefined: {figure.get('undefined', 'not a number')}")
        met = [OPERATORS[self.sign](each, self.limit) for each in ends]
        detail = f"{with_interval(figure)} on {figure['rows']:,} rows"
        if figure["rows"] < FEWEST_ROWS:
            return Gate(str(self), "too-few-rows", f"{detail}; a gate needs {FEWEST_ROWS}")
        if all(met) or not any(met):
            return Gate(str(self), "pass" if all(met) else "fail", detail)
        return Gate(str(self), "too-few-rows", f"{detail}; the limit is inside the interval")

    def _unknown(self, name: str, known: Collection[str]) -> InputError:
        close = difflib.get_close_matches(name, list(known), n=1)
        if "balanced_accuracy" in known and self.key.lower() in OF_ONE_CLASS:
            return InputError(f"--require {self} is here for one class. Name it with --positive.")
        hint = f"Did you mean {close[0]}?" if close else f"It has {listing(known, 20)}."
        return InputError(f"--require {self}: the report has no {name!r}. {hint}")


def check_early(requirements: Sequence[Requirement], plan: Plan, task: Task) -> None:
    sets = {"ood": plan.ood, "shift": plan.shift}
    for each in requirements:
        each.check_early(sets, task.wording({}), labelled=not plan.is_batch)


def margin_of(change: Change, before: float, tests: int) -> float:
    """Return the change that chance and rounding may explain, in one of so many tests."""
    allowed = NormalDist().inv_cdf(1 - FALSE_ALARMS / tests)
    return allowed * change.error + ROUNDING * max(1, abs(before))


def regression_gates(
    changes: Mapping[str, Change | None], new: Figures, old: Figures
) -> list[Gate]:
    """Fail where a figure worsened by more than chance allows, with the chance shared out."""

    def gate(key: str, change: Change | None) -> Gate:
        name = f"baseline: {key}"
        if change is None or not math.isfinite(change.loss + change.error):
            return Gate(name, "fail", "the baseline has this figure, and now it is undefined")
        moved = f"{number(old[key]['value'])} → {number(new[key]['value'])}"
        margin = margin_of(change, old[key]["value"], len(changes))
        if change.loss > margin and may_be_noise(new[key]):
            return Gate(name, "pass", f"{moved}, which a perfect model could show")
        how = "row by row" if change.paired else "by their intervals"
        detail = f"{moved}, compared {how}; chance explains up to {number(margin)}"
        return Gate(name, "fail" if change.loss > margin else "pass", detail)

    return [gate(key, change) for key, change in changes.items()]


def decided(
    requirements: Sequence[Requirement], report: Mapping[str, Any], others: Sequence[Gate] = ()
) -> dict[str, Any]:
    """Return the report's entries for these gates."""
    gates = [*(each.decide(flatten(report["models"]["fitted"])) for each in requirements), *others]
    return {"gates": [*map(asdict, gates)], "passed": all(x.status == "pass" for x in gates)}
