"""The rows that the page shows as they are: confident mistakes and the strangest inputs."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from uqtool.data.inputs import Items
from uqtool.data.rows import Rows
from uqtool.data.schema import InputSchema
from uqtool.tasks.base import Gallery, Task
from uqtool.tasks.plan import Plan
from uqtool.tasks.scored import Scored

SHOWN_IMAGES, SHOWN_OTHERS = 12, 6
THUMBNAIL = 128  # pixels
LONGEST_TEXT = 400  # characters


def examples(
    task: Task, schema: InputSchema, plan: Plan, test: Scored, outliers: dict[str, Scored]
) -> list[dict[str, Any]]:
    def shown(gallery: Gallery, rows: Rows, scored: Scored) -> dict[str, Any]:
        items, scores = [], scored.frames["fitted"].get("ood_score")
        for row in gallery.order[: SHOWN_IMAGES if schema.modality == "image" else SHOWN_OTHERS]:
            facts = [(name, _short(fact)) for name, fact in task.facts(rows, scored, row)]
            facts += [] if scores is None else [("score", f"{scores[row]:.3g}")]
            items.append(_content(schema, rows, row) | {"facts": facts})
        return {"title": gallery.title, "reading": gallery.reading, "items": items}

    galleries = [shown(own, plan.test, test)] if (own := task.gallery(test)) else []
    if "ood_score" in test.frames["fitted"]:
        reading = (
            "The test rows with the highest outlier scores: look for a kind that your data lacks."
        )
        order = np.argsort(-test.frames["fitted"]["ood_score"], kind="stable")
        galleries.append(
            shown(Gallery("The strangest test inputs", reading, order), plan.test, test)
        )
        for name, scored in outliers.items():
            reading = "The outliers with the lowest scores: these would pass for known inputs."
            order = np.argsort(scored.frames["fitted"]["ood_score"], kind="stable")
            hardest = Gallery(f"The hardest outliers in {name}", reading, order)
            galleries.append(shown(hardest, plan.ood[name], scored))
    return [each for each in galleries if each["items"]]


def _content(schema: InputSchema, rows: Rows, row: int) -> dict[str, str]:
    inputs, table = rows.inputs, rows.table_of(row)
    raw = inputs.raw(row) if isinstance(inputs, Items) else None
    part, place = table.origin(0)[0], table.where(0)
    if isinstance(raw, Path) or part.is_listing:
        place = Path(raw if isinstance(raw, Path) else place).name
    else:
        place = f"{Path(part.name).name}, " * bool(table.parts) + place.rpartition(", ")[2]
    where = {"where": place}
    if isinstance(inputs, Items) and inputs.modality == "image":
        return where | {"image": _thumbnail(inputs[row])}
    if isinstance(inputs, Items) and inputs.modality == "text":
        return where | {"text": " ‖ ".join(map(_short, inputs[row]))}
    if schema.modality == "table":
        columns = [column for name in schema.columns if (column := table.find(name))]
        return where | {"text": _short(", ".join(f"{c} {table.cell(c, 0)}" for c in columns))}
    return where


def _short(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else f"{text[: LONGEST_TEXT - 1]}…"


def _thumbnail(image: Image.Image) -> str:
    ImageOps.pad(image, (THUMBNAIL, THUMBNAIL), color="white").save(
        buffer := io.BytesIO(), "JPEG", quality=85
    )
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
