"""Results on the terminal. Everything is shown as text, so users' names are never markup."""

import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from uqtool.messages import listing, number, percent, printable
from uqtool.report.words import (
    GATE_WORDS,
    comparison_rows,
    interval,
    leading_metrics,
    listed_gates,
    model_name,
    shown_models,
    tiles,
)
from uqtool.tasks.registry import wording_of

COLOURS = {
    "better": "green",
    "pass": "green",
    "worse": "red",
    "fail": "red",
    "unmet": "red",
    "changed": "yellow",
    "mixed": "yellow",
    "too-few-rows": "yellow",
}
LOG_WIDTH = 200


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, whatever the gates said


def show(command: str, options: Any, result: Mapping[str, Any]) -> None:
    if options.json:
        print(json.dumps(result, indent=1, allow_nan=False))
        return
    console = _Console(highlight=False, width=None if sys.stdout.isatty() else LOG_WIDTH)
    if "verdict" in result:
        _report(console, result)
        out = options.target if command == "update" else options.out
        if command != "evaluate":
            _line(console, f"Checkpoint: {out}")
        if "suspects" in result:
            _line(console, f"Suspect labels: {result['suspects']:,}, in {options.suspects}")
        _line(console, f"Report: {Path(out, 'report.html')}")
    elif command == "update":
        _line(console, f"Checkpoint, unchanged: {result['out']}")
    elif command == "predict":
        _line(console, f"Wrote {result['rows']:,} rows to {result['out']}")
        said = {"flagged": "flagged as outliers", "abstained": "abstained"}
        if shares := [f"{percent(result[k])} {words}" for k, words in said.items() if k in result]:
            mix = ", under the batch's own class mix" if result.get("adapted") else ""
            _line(console, f"{' and '.join(shares)}{mix}.")
    elif command == "select":
        counts = f"{result['chosen']:,} chosen and {result['random']:,} random rows"
        _line(console, f"Wrote {counts} to {result['out']}")
        _line(
            console,
            f"Next: fill in {result['label_column']!r}, or write 'none of these'. Then give",
        )
        _line(console, "every round to `uqtool fit-head` as --data, and the pool as --unlabelled.")
    elif command == "export":
        _line(
            console, f"Inputs: {listing(result['inputs'])}. Outputs: {listing(result['outputs'])}."
        )
        _line(
            console, f"Wrote {result['out']}, within {result['largest_difference']:.1g} of predict."
        )
        if result["files"]:
            _line(console, f"Beside it: {listing(Path(each).name for each in result['files'])}.")
    elif command == "serve":
        _line(console, "Stopped, with every request answered.")
    elif command == "cache":
        _cache(console, result)
    else:
        _facts(console, result)


def _report(console: Console, report: Mapping[str, Any]) -> None:
    verdict, models = report["verdict"], shown_models(report)
    outcome = verdict["outcome"] if report.get("passed", True) else "fail"
    _line(console, f"\n{verdict['headline']}", f"bold {COLOURS.get(outcome, '')}")
    if report.get("baseline"):
        header, *compared = comparison_rows(report)
        _table(console, header, compared)
    for finding in verdict["findings"]:
        _line(console, f"  {finding}")

    fitted, metrics = models["fitted"], wording_of(report).metrics
    rows = {
        metrics[key].label: [each.get(key) for each in models.values()]
        for key in leading_metrics(report)
    }
    for section, keys in (("ood", ["auroc"]), ("shift", tiles(report))):
        for name, figures in fitted.get(section, {}).items():
            for key in (key for key in keys if key in figures):
                label = metrics[key].label
                rows[f"{label}, {name}"] = [
                    each[section][name].get(key) for each in models.values()
                ]
    header = [f"{report['rows']:,} rows", *(model_name(report, each) for each in models)]
    _table(console, header, ([name, *map(_figure, figures)] for name, figures in rows.items()))

    if board := report["method"]["details"].get("leaderboard"):
        entries = (
            [
                each["head"],
                number(each.get("nll")),
                f"{each.get('seconds') or 0:.1f}",
                "chosen" if each.get("chosen") else each.get("skipped") or "",
            ]
            for each in board
        )
        _table(console, ["Head", "Held-out NLL", "Seconds", ""], entries)
    if report["method"]["name"] == "nvib" and not report["nvib"].get("tuned"):
        for group in report["nvib"]["layers"]:
            tau = report["nvib"]["taus"][group]
            alpha = "inf" if tau["tau_alpha"] is None else f"{tau['tau_alpha']:.4g}"
            _line(console, f"{group}: tau_alpha {alpha}, tau_sigma {tau['tau_sigma']:g}")
    for gate in listed_gates(report):
        _line(
            console,
            f"{GATE_WORDS[gate['status']].upper()}  {gate['name']}: {gate['detail']}",
            COLOURS[gate["status"]],
        )
    for step in verdict["next"]:
        _line(console, f"Next: {step}")


def _figure(figure: Mapping[str, Any] | None) -> Text:
    if figure is None or figure["value"] is None:
        return Text("" if figure is None else "n/a")
    return Text.assemble(number(figure["value"]), (f" ({interval(figure)})", "dim"))


def _cache(console: Console, found: Mapping[str, Any]) -> None:
    if entries := found["entries"]:
        rows = ([each["model"], f"{each['rows']:,}", decimal(each["bytes"])] for each in entries)
        _table(console, ["Model", "Rows", "Size"], rows)
    size = decimal(sum(each["bytes"] for each in entries))
    _line(console, f"{'Cleared ' if found['cleared'] else ''}{size} in {found['folder']}")


def _facts(console: Console, found: Mapping[str, Any]) -> None:
    def spelt(value: Any, separator: str = ", ") -> str:
        if isinstance(value, Mapping):
            parts = (
                f"{key}: {spelt(each)}"
                for key, each in value.items()
                if each not in (None, "", [], {})
            )
            return separator.join(parts)
        return listing(map(spelt, value)) if isinstance(value, list) else str(value)

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in found.items():
        if name == "method":
            value = value["name"]
        if value not in (None, "", [], {}):
            table.add_row(name.replace("_", " "), Text(printable(spelt(value, "\n"))))
    console.print(table)


def _line(console: Console, text: str, style: str = "") -> None:
    console.print(Text(printable(text), style=style), soft_wrap=True)


def _table(console: Console, header: list[str], rows: Iterable[list[Any]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    console.print(table)
