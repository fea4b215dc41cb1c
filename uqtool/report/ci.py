"""A report as CI systems read it: JUnit XML and Markdown."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from xml.etree import ElementTree

from uqtool.messages import printable
from uqtool.metrics.table import METRICS
from uqtool.report.words import GATE_WORDS, leading_metrics, model_name, shown_models, with_interval


def junit_xml(report: Mapping[str, Any]) -> str:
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


def markdown(report: Mapping[str, Any]) -> str:
    verdict, models = report["verdict"], shown_models(report)
    blocks = [f"## {_text(verdict['headline'])}", _bullets(verdict["findings"])]
    if report["gates"]:
        rows = (
            [gate["name"], GATE_WORDS[gate["status"]], gate["detail"]] for gate in report["gates"]
        )
        blocks.append(_table(["Gate", "Result", "Measured"], rows))
    shown = {
        METRICS[key].label: [each.get(key) for each in models.values()]
        for key in leading_metrics(report)
    }
    for name in models["fitted"].get("ood", ()):
        shown[f"AUROC, {name}"] = [each["ood"][name]["auroc"] for each in models.values()]
    rows = (
        [name, *(with_interval(f) if f else "" for f in figures)] for name, figures in shown.items()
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
