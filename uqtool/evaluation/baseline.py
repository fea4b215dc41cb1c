"""Comparing a report with an earlier one: row by row where both scored the same rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from uqtool.errors import InputError
from uqtool.messages import note
from uqtool.metrics.catalogue import METRICS, loss_sign
from uqtool.metrics.estimates import Estimate, Frame, Z, estimate
from uqtool.metrics.summary import (
    Change,
    may_be_noise,
    paired_auroc_change,
    paired_changes,
    unpaired_change,
)
from uqtool.report.files import RowScores, read_report
from uqtool.report.gates import Gate, flatten, margin_of, regression_gates
from uqtool.tasks.base import Task

# Perplexity says what NLL does.
WATCHED = {name for name, metric in METRICS.items() if metric.better} - {"perplexity"}


class Baseline:
    def __init__(self, path: Path, task: Task) -> None:
        self.task = task
        report, self.row_scores = read_report(path)
        if report["task"] != task.name:
            raise InputError(
                f"--baseline {path} is a report on {report['task']}, not on {task.name}."
            )
        self.figures = _watched(report)
        if not self.figures:
            raise InputError(f"--baseline {path} has no figures to compare. Give a report.json.")

    def compared(
        self, report: dict[str, Any], row_scores: Mapping[str, RowScores], seed: int
    ) -> tuple[dict[str, Any], list[Gate]]:
        """Return each figure, old beside new, and the gates."""
        figures = _watched(report, defined=False)
        # A set that lacks only some figure, such as an AUROC, has its own gate below.
        unscored = {_set_of(key) for key in self.figures} - {"", *map(_set_of, figures)}
        changes: dict[str, Change | None] = {}
        paired = self._paired(row_scores, seed)
        for key in (key for key in self.figures if _set_of(key) not in unscored):
            metric, old = key.rpartition(".")[2], self.figures[key]
            if figures.get(key, {}).get("value") is None:
                changes[key] = None
            else:
                changes[key] = paired.get(key) or unpaired_change(metric, figures[key], old)
        if not paired:
            note(
                "The baseline has no rows.parquet with these same rows, so it is compared by its "
                "intervals, which notice only larger regressions."
            )
        gates = regression_gates(changes, figures, self.figures)
        side_by_side = {
            key: {"old": self.figures[key], "new": figures[key], "paired": change.paired}
            | _described(key, change, gate, self.figures[key], len(changes))
            for (key, change), gate in zip(changes.items(), gates, strict=True)
            if change is not None
        }
        return side_by_side, gates + [
            Gate(f"baseline: {each}", "fail", f"it was not scored now; add --{each.split('.')[0]}")
            for each in sorted(unscored)
        ]

    def _paired(self, row_scores: Mapping[str, RowScores], seed: int) -> dict[str, Change]:
        pairs: dict[str, tuple[Frame, Frame]] = {}
        for name in row_scores.keys() & self.row_scores.keys():
            new, old = row_scores[name], self.row_scores[name]
            for ours, theirs in ((new.cell_hashes, old.cell_hashes), (new.hashes, old.hashes)):
                if ours and theirs and sorted(ours) == sorted(theirs):
                    pairs[name] = (_in_order(new, ours), _in_order(old, theirs))
                    break
        changes: dict[str, Change] = {}
        for name, (now, before) in pairs.items():
            if not name.startswith("ood."):
                prefix = "" if name == "test" else f"{name}."
                found = paired_changes(now, before, self.task.statistics, seed)
                changes |= {prefix + metric: each for metric, each in found.items()}
            elif "test" in pairs and all("ood_score" in each for each in (now, before)):
                known_now, known_before = pairs["test"]
                changes[f"{name}.auroc"] = paired_auroc_change(
                    (known_now, now), (known_before, before)
                )
        return changes


def _described(key: str, change: Change, gate: Gate, old: Estimate, tests: int) -> dict[str, Any]:
    """A gain needs the same evidence as a regression."""
    value = loss_sign(key.rpartition(".")[2]) * change.loss
    is_better = -change.loss > margin_of(change, old["value"], tests) and not may_be_noise(old)
    outcome = "worse" if gate.status == "fail" else "better" if is_better else "indistinguishable"
    ends = value - Z * change.error, value + Z * change.error
    return {"change": estimate(value, *ends, old["rows"]), "outcome": outcome}


def _watched(report: dict[str, Any], defined: bool = True) -> dict[str, Any]:
    return {
        key: figure
        for key, figure in flatten(report["models"]["fitted"]).items()
        if key.rpartition(".")[2] in WATCHED
        and ("." not in key or key.startswith(("shift.", "ood.")))
        and not (defined and figure["value"] is None)
    }


def _set_of(key: str) -> str:
    return key.rpartition(".")[0]


def _in_order(scores: RowScores, hashes: list[str]) -> Frame:
    order = np.argsort(hashes, kind="stable")
    return {name: values[order] for name, values in scores.frames["fitted"].items()}
