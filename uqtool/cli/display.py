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
from uqtool.report import words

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

    def say(self, text: str, style: str = "") -> None:
        self.print(Text(printable(text), style=style), soft_wrap=True)

    def table(self, header: list[str], rows: Iterable[list[Any]]) -> None:
        table = Table(*header, box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*(x if isinstance(x, Text) else Text(printable(x)) for x in row))
        self.print(table)


def show(command: str, options: Any, result: Mapping[str, Any]) -> None:
    if options.json:
        print(json.dumps(result, indent=1, allow_nan=False))
        return
    console = _Console(highlight=False, width=None if sys.stdout.isatty() else LOG_WIDTH)
    if "verdict" in result:
        _report(console, result)
        out = options.target if command == "update" else options.out
        if command != "evaluate":
            console.say(f"Checkpoint: {out}")
        if "suspects" in result:
            console.say(f"Suspect labels: {result['suspects']:,}, in {options.suspects}")
        console.say(f"Report: {Path(out, 'report.html')}")
    elif command == "update":
        console.say(f"Checkpoint, unchanged: {result['out']}")
    elif command == "predict":
        console.say(f"Wrote {result['rows']:,} rows to {result['out']}")
        said = {"flagged": "flagged as outliers", "abstained": "abstained"}
        if shares := [f"{percent(result[k])} {verb}" for k, verb in said.items() if k in result]:
            mix = ", under the batch's own class mix" if result.get("adapted") else ""
            console.say(f"{' and '.join(shares)}{mix}.")
    elif command == "select":
        counts = f"{result['chosen']:,} chosen and {result['random']:,} random rows"
        console.say(f"Wrote {counts} to {result['out']}")
        console.say(
            f"Next: fill in {result['label_column']!r}, or write 'none of these'. Then give"
        )
        console.say("every round to `uqtool fit-head` as --data, and the pool as --unlabelled.")
    elif command == "export":
        console.say(f"Inputs: {listing(result['inputs'])}. Outputs: {listing(result['outputs'])}.")
        console.say(f"Wrote {result['out']}, within {result['largest_difference']:.1g} of predict.")
        if result["files"]:
            console.say(f"Beside it: {listing(Path(each).name for each in result['files'])}.")
    elif command == "serve":
        console.say("Stopped, with every request answered.")
    elif command == "cache":
        _cache(console, result)
    else:
        _facts(console, result)


def _report(console: _Console, report: Mapping[str, Any]) -> None:
    verdict, models = report["verdict"], words.shown_models(report)
    outcome = verdict["outcome"] if report.get("passed", True) else "fail"
    console.say(f"\n{verdict['headline']}", f"bold {COLOURS.get(outcome, '')}")
    if report.get("baseline"):
        header, *compared = words.comparison_rows(report)
        console.table(header, compared)
    for finding in verdict["findings"]:
        console.say(f"  {finding}")

    rows = words.metric_rows(report, of_shifts=words.tiles(report))
    header = [f"{report['rows']:,} rows", *(words.model_name(report, each) for each in models)]
    console.table(header, ([name, *map(_figure, figures)] for name, figures in rows.items()))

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
        console.table(["Head", "Held-out NLL", "Seconds", ""], entries)
    if report["method"]["name"] == "nvib" and not report["nvib"].get("tuned"):
        for group in report["nvib"]["layers"]:
            tau = report["nvib"]["taus"][group]
            alpha = "inf" if tau["tau_alpha"] is None else f"{tau['tau_alpha']:.4g}"
            console.say(f"{group}: tau_alpha {alpha}, tau_sigma {tau['tau_sigma']:g}")
    for gate in words.listed_gates(report):
        result = words.GATE_WORDS[gate["status"]].upper()
        console.say(f"{result}  {gate['name']}: {gate['detail']}", COLOURS[gate["status"]])
    for step in verdict["next"]:
        console.say(f"Next: {step}")


def _figure(figure: Mapping[str, Any] | None) -> Text:
    if figure is None or figure["value"] is None:
        return Text("" if figure is None else "n/a")
    return Text.assemble(number(figure["value"]), (f" ({words.interval(figure)})", "dim"))


def _cache(console: _Console, found: Mapping[str, Any]) -> None:
    if entries := found["entries"]:
        rows = ([each["model"], f"{each['rows']:,}", decimal(each["bytes"])] for each in entries)
        console.table(["Model", "Rows", "Size"], rows)
    size = decimal(sum(each["bytes"] for each in entries))
    console.say(f"{'Cleared ' if found['cleared'] else ''}{size} in {found['folder']}")


def _facts(console: _Console, found: Mapping[str, Any]) -> None:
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
