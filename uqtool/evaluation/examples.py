"""The rows that the page names, or with --examples shows: mistakes and the strangest inputs."""

import base64
import io
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from uqtool.data.inputs import Items
from uqtool.data.rows import Rows
from uqtool.data.schema import InputSchema
from uqtool.messages import percent, show
from uqtool.metrics.estimates import Array
from uqtool.options.groups import ReportOptions
from uqtool.tasks.base import Task
from uqtool.tasks.plan import Plan
from uqtool.tasks.results import Gallery, Scored

SHOWN_IMAGES, SHOWN_OTHERS = 12, 6
THUMBNAIL, ILLUSTRATION = 128, 360  # pixels
LONGEST_TEXT = 400  # characters


def examples(
    task: Task,
    schema: InputSchema,
    plan: Plan,
    options: ReportOptions,
    test: Scored,
    outliers: dict[str, Scored],
    unusual_columns: dict[int, list[str]],  # by test row
    usual: Array | None = None,
) -> list[dict[str, Any]]:
    """`usual` holds outlier scores to rank a row among, if not those of the test rows."""
    among = "test rows" if usual is None else "usual rows"
    usual = test.frames["fitted"].get("ood_score") if usual is None else usual
    count = SHOWN_IMAGES if schema.modality == "image" else SHOWN_OTHERS

    def content(rows: Rows, scored: Scored, row: int) -> dict[str, Any]:
        facts = [(name, _short(fact)) for name, fact in task.facts(rows, scored, row)]
        own = task.illustration(rows, scored, row)
        own |= {"image": _thumbnail(own["image"], ILLUSTRATION)} if "image" in own else {}
        return (own or _content(schema, rows, row)) | {"facts": facts}

    def shown(gallery: Gallery, rows: Rows, scored: Scored, is_own: bool = False) -> dict[str, Any]:
        items, scores = [], scored.frames["fitted"].get("ood_score")
        for row in gallery.order[:count]:
            item = content(rows, scored, row) if options.examples else {"facts": []}
            if scores is not None and usual is not None and not is_own:
                rank = f"{percent((usual < scores[row]).mean())} of {among}"
                item["facts"].append(("stranger than", rank))
                if scored is test and unusual_columns.get(row):
                    item["facts"].append(("unusual in", ", ".join(unusual_columns[row])))
            items.append(item | {"where": _place(rows, row, options.examples)})
        about = {"is_small": "boxes" not in task.traits, "has_content": options.examples}
        return {"title": gallery.title, "reading": gallery.reading, "items": items} | about

    own = task.gallery(test) if plan.test.targets is not None or not task.schema.columns else None
    if own and own.is_essential:
        show(f"{own.title}. {own.reading}")
        for row in own.order[:count]:
            item = content(plan.test, test, row)
            facts = "; ".join(f"{name}: {fact}" for name, fact in item["facts"])
            show(f"  {_place(plan.test, row, True)}: {' '.join(item['text'].split())}\n    {facts}")
    galleries = [shown(own, plan.test, test, is_own=True)] if own else []
    if "ood_score" in test.frames["fitted"] and schema.modality != "scores":
        reading = "The rows with the highest outlier scores: look for a kind that your data lacks."
        order = np.argsort(-test.frames["fitted"]["ood_score"], kind="stable")
        galleries.append(shown(Gallery("The strangest inputs", reading, order), plan.test, test))
        for name, scored in outliers.items():
            reading = "The outliers with the lowest scores: these would pass for known inputs."
            order = np.argsort(scored.frames["fitted"]["ood_score"], kind="stable")
            hardest = Gallery(f"The hardest outliers in {name}", reading, order)
            galleries.append(shown(hardest, plan.ood[name], scored))
    return [] if options.no_examples else [each for each in galleries if each["items"]]


def _place(rows: Rows, row: int, names_files: bool) -> str:
    """An image's own file name is often an id, so a folder's rows go by their numbers."""
    raw = rows.inputs.raw(row) if isinstance(rows.inputs, Items) else None
    if names_files and isinstance(raw, Path):
        return raw.name
    part, position = rows.table_of(row).origin(0)
    if part.is_listing and names_files:
        return Path(part.where(position)).name
    return replace(part, name=Path(part.name).name, is_listing=False).where(position)


def _content(schema: InputSchema, rows: Rows, row: int) -> dict[str, str]:
    inputs, table = rows.inputs, rows.table_of(row)
    if isinstance(inputs, Items) and inputs.modality == "image":
        return {"image": _thumbnail(inputs[row])}
    if isinstance(inputs, Items) and inputs.modality == "text":
        return {"text": " ‖ ".join(map(_short, inputs[row]))}
    if isinstance(inputs, Items) and inputs.modality != "audio":
        return {"text": _short(inputs.shown(row))}
    if schema.is_tabular:
        columns = [column for name in schema.columns if (column := table.find(name))]
        return {"text": _short(", ".join(f"{c} {_brief(table.cell(c, 0))}" for c in columns))}
    return {}


def _brief(cell: object) -> str:
    """Write long decimals, also those in a text or a list, with four digits."""
    return re.sub(r"\d+\.\d{5,}(e[-+]?\d+)?", lambda found: _rounded(float(found[0])), str(cell))


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"


def _short(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else f"{text[: LONGEST_TEXT - 1]}…"


def _thumbnail(image: Image.Image, side: int = THUMBNAIL) -> str:
    ImageOps.pad(image, (side, side), color="white").save(
        buffer := io.BytesIO(), "JPEG", quality=85
    )
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
