"""The rows that the page shows as they are: confident mistakes and the strangest inputs."""

import base64
import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from uqtool.data.inputs import Items
from uqtool.data.rows import Rows
from uqtool.data.schema import InputSchema
from uqtool.metrics.estimates import Array
from uqtool.report.words import percent
from uqtool.tasks.base import Gallery, Task
from uqtool.tasks.plan import Plan
from uqtool.tasks.scored import Scored

SHOWN_IMAGES, SHOWN_OTHERS = 12, 6
THUMBNAIL = 128  # pixels
LONGEST_TEXT = 400  # characters


def examples(
    task: Task,
    schema: InputSchema,
    plan: Plan,
    test: Scored,
    outliers: dict[str, Scored],
    usual: Array | None = None,
) -> list[dict[str, Any]]:
    """`usual` holds outlier scores to rank a row among, if not those of the test rows."""
    among = "test rows" if usual is None else "usual rows"
    usual = test.frames["fitted"].get("ood_score") if usual is None else usual

    def shown(gallery: Gallery, rows: Rows, scored: Scored, is_own: bool = False) -> dict[str, Any]:
        items, scores = [], scored.frames["fitted"].get("ood_score")
        for row in gallery.order[: SHOWN_IMAGES if schema.modality == "image" else SHOWN_OTHERS]:
            facts = [(name, _short(fact)) for name, fact in task.facts(rows, scored, row)]
            if scores is not None and usual is not None and not is_own:
                facts.append(
                    ("stranger than", f"{percent((usual < scores[row]).mean())} of {among}")
                )
            items.append(_content(schema, rows, row) | {"facts": facts})
        return {"title": gallery.title, "reading": gallery.reading, "items": items}

    own = task.gallery(test) if plan.test.targets is not None or not task.schema.columns else None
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
    if isinstance(inputs, Items) and inputs.modality in ("words", "question"):
        return where | {"text": _short(str(raw))}
    if schema.is_tabular:
        columns = [column for name in schema.columns if (column := table.find(name))]
        return where | {
            "text": _short(", ".join(f"{c} {_brief(table.cell(c, 0))}" for c in columns))
        }
    return where


def _brief(cell: object) -> str:
    """Write long decimals, also those in a text or a list, with four digits."""
    return re.sub(r"\d+\.\d{5,}(e[-+]?\d+)?", lambda found: _rounded(float(found[0])), str(cell))


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"


def _short(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else f"{text[: LONGEST_TEXT - 1]}…"


def _thumbnail(image: Image.Image) -> str:
    ImageOps.pad(image, (THUMBNAIL, THUMBNAIL), color="white").save(
        buffer := io.BytesIO(), "JPEG", quality=85
    )
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
