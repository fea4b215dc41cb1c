"""A report as one HTML file with no script and nothing fetched, as JUnit XML and as Markdown."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any
from xml.etree import ElementTree

from jinja2 import Environment, PackageLoader, StrictUndefined

from uqtool.messages import number, percent, printable
from uqtool.report import words
from uqtool.report.batch_verdict import moved_classes, moved_columns
from uqtool.report.updates import SETTINGS
from uqtool.report.words import GATE_WORDS, model_name, shown_models, with_interval
from uqtool.tasks.registry import wording_of
from uqtool.tasks.results import Report

MOST_CLASSES_SHOWN = 200
MOST_SHARES_SHOWN = 12


def render_page(report: Report, curves: Mapping[str, Any], examples: list[dict[str, Any]]) -> str:
    from uqtool.report.figures import figures

    fitted, wording = report["models"]["fitted"], wording_of(report)
    shared = {
        "report": report,
        "figures": figures(report, curves),
        "examples": examples,
        "METRICS": wording.metrics,
    }
    is_labelled = report.get("labelled", True)
    page = _templates().get_template("page.html" if is_labelled else "batch.html")
    if not is_labelled:
        return page.render(
            **shared,
            moved_columns=moved_columns(report),
            moved_classes=moved_classes(report)[:MOST_SHARES_SHOWN],
        )
    recalls = {name: each["recall"] for name, each in fitted.get("class", {}).items()}
    weakest = sorted((x for x in recalls if recalls[x]["rows"]), key=lambda x: recalls[x]["value"])
    return page.render(
        **shared,
        brief=words.tiles(report),
        own_slices={key: each for key, each in wording.slices.items() if key in fitted},
        weakest_classes=weakest[:MOST_CLASSES_SHOWN],
    )


@cache
def _templates() -> Environment:
    """It keeps each template that it has compiled, which takes longer than filling it in."""
    pages = Environment(
        loader=PackageLoader("uqtool.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(number=number, percent=percent, interval=words.interval, setting=_setting)
    pages.globals.update(words=words, UPDATED=SETTINGS)
    return pages


def _setting(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(
            f"{key} {_setting(each)}"
            for key, each in value.items()
            if each not in (None, "", [], {})
        )
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_setting, value))})"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def junit_xml(report: Report) -> str:
    gates = report["gates"]
    failures = sum(gate["status"] != "pass" for gate in gates)
    root = ElementTree.Element("testsuites")
    counts = {"tests": str(len(gates)), "failures": str(failures), "errors": "0"}
    suite = ElementTree.SubElement(root, "testsuite", counts, name="uqtool")
    for gate in gates:
        case = ElementTree.SubElement(
            suite, "testcase", classname="uqtool", name=printable(gate["name"])
        )
        if gate["status"] == "pass":
            ElementTree.SubElement(case, "system-out").text = gate["detail"]
        else:
            message = f"{GATE_WORDS[gate['status']]}: {gate['detail']}"
            ElementTree.SubElement(case, "failure", type=gate["status"], message=message)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def markdown(report: Report) -> str:
    verdict, models = report["verdict"], shown_models(report)
    blocks = [f"## {_text(verdict['headline'])}", _bullets(verdict["findings"])]
    if report.get("baseline"):
        header, *compared = words.comparison_rows(report)
        blocks.insert(1, _table(header, compared))
    if report["gates"]:
        rows = (
            [gate["name"], GATE_WORDS[gate["status"]], gate["detail"]] for gate in report["gates"]
        )
        blocks.append(_table(["Gate", "Result", "Measured"], rows))
    rows = (
        [name, *(with_interval(each) if each else "" for each in figures)]
        for name, figures in words.metric_rows(report).items()
    )
    names = [model_name(report, each) for each in models]
    blocks.append(_table([f"{report['rows']:,} rows, 95% intervals", *names], rows))
    for title, lines in (("Warnings", report["warnings"]), ("What to try next", verdict["next"])):
        blocks += [f"### {title}", _bullets(lines)] if lines else []
    return "\n\n".join(blocks) + "\n"


def _text(text: str) -> str:
    """Keep users' names from becoming markup, links or mentions."""
    escaped = re.sub(
        r"([\\`*_\[\]|~$#!])", r"\\\1", printable(" ".join(text.split())).replace("`", "")
    )
    escaped = escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"(@|:(?=//)|www(?=\.))", r"\1&#8203;", escaped)


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [map(_text, header), ["---"] * len(header), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
