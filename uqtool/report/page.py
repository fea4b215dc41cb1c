"""`report.html`: one file, with no script and nothing fetched."""

from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from uqtool.metrics.table import metrics_of
from uqtool.report import words
from uqtool.report.batch_verdict import moved_classes, moved_columns

MOST_CLASSES_SHOWN = 200
MOST_SHARES_SHOWN = 12


def render_page(
    report: Mapping[str, Any], curves: Mapping[str, Any], examples: list[dict[str, Any]]
) -> str:
    from uqtool.report.figures import figures

    pages = Environment(
        loader=PackageLoader("uqtool.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"number": words.number, "interval": words.interval, "setting": _setting}
    pages.globals |= {
        "words": words,
        "METRICS": metrics_of(report["task"]),
        "brief": words.tiles(report),
    }
    shared = {"report": report, "figures": figures(report, curves), "examples": examples}
    if not report.get("labelled", True):
        return pages.get_template("batch.html").render(
            **shared,
            moved_columns=moved_columns(report),
            moved_classes=moved_classes(report)[:MOST_SHARES_SHOWN],
        )
    classes = report["models"]["fitted"].get("class", {})
    with_rows = [name for name, each in classes.items() if each["recall"]["rows"]]
    return pages.get_template("page.html").render(
        **shared,
        weakest_classes=sorted(with_rows, key=lambda name: classes[name]["recall"]["value"])[
            :MOST_CLASSES_SHOWN
        ],
    )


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
