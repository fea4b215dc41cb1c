"""The rows that the page shows as they are: confident mistakes and the strangest inputs."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from uqtool.data.inputs import Items
from uqtool.metrics.estimates import Frame
from uqtool.metrics.generation import corpus_bleu
from uqtool.models.base import Scored
from uqtool.models.manifest import Manifest
from uqtool.tasks.plan import Plan
from uqtool.tasks.reader import Rows

SHOWN = {"image": 12, "text": 6}
SHOWN_OUTPUTS = 4
THUMBNAIL = 128  # pixels
LONGEST_TEXT = 400  # characters


def examples(
    manifest: Manifest, plan: Plan, test: Scored, outliers: dict[str, Scored]
) -> list[dict[str, Any]]:
    if manifest.generation is not None:
        return _outputs(plan.test, test)
    frame, count = test.frames["fitted"], SHOWN.get(manifest.inputs.modality, 6)

    def gallery(title: str, reading: str, rows: Rows, frame: Frame, order: Any) -> dict[str, Any]:
        items = [
            _content(manifest, rows, row) | {"facts": _facts(manifest, frame, row)}
            for row in order[:count]
        ]
        return {"title": title, "reading": reading, "items": items}

    if manifest.task == "classification":
        wrong = np.flatnonzero(~frame["correct"])
        worst = wrong[np.argsort(-frame["confidence"][wrong], kind="stable")]
    else:
        worst = np.argsort(-frame["nll"].sum(axis=1), kind="stable")
    reading = "Check these labels first: a confident mistake is often a wrong label."
    galleries = [gallery("The most confident mistakes", reading, plan.test, frame, worst)]
    if "ood_score" not in frame:
        return galleries
    reading = "The test rows with the highest outlier scores: look for a kind that your data lacks."
    order = np.argsort(-frame["ood_score"], kind="stable")
    galleries.append(gallery("The strangest test inputs", reading, plan.test, frame, order))
    for name, scored in outliers.items():
        frame = scored.frames["fitted"]
        reading = "The outliers with the lowest scores: these would pass for known inputs."
        order = np.argsort(frame["ood_score"], kind="stable")
        galleries.append(
            gallery(f"The hardest outliers in {name}", reading, plan.ood[name], frame, order)
        )
    return [each for each in galleries if each["items"]]


def _facts(manifest: Manifest, frame: Frame, row: int) -> list[tuple[str, str]]:
    facts, labels = [], manifest.labels
    if "prediction" in frame:
        facts.append(
            ("said", f"{labels[frame['prediction'][row]]}, {frame['confidence'][row]:.1%}")
        )
    if "label" in frame:
        facts.append(("label", labels[frame["label"][row]]))
    if "error" in frame:
        index = int(frame["nll"][row].argmax())
        mean, reach = frame["mean"][row, index], frame["interval_width"][row, index] / 2
        facts.append(("said", f"{mean:.4g} ± {reach:.3g}"))
        facts.append((labels[index], f"{mean - frame['error'][row, index]:.4g}"))
    if "ood_score" in frame:
        facts.append(("score", f"{frame['ood_score'][row]:.3g}"))
    return facts


def _content(manifest: Manifest, rows: Rows, row: int) -> dict[str, str]:
    inputs, table = rows.inputs, rows.table
    raw = inputs.raw(row) if isinstance(inputs, Items) else None
    where = {"where": raw.name if isinstance(raw, Path) else table.where(row).rpartition(", ")[2]}
    if isinstance(inputs, Items) and inputs.modality == "image":
        return where | {"image": _thumbnail(inputs[row])}
    if isinstance(inputs, Items) and inputs.modality == "text":
        return where | {"text": " ‖ ".join(map(_short, inputs[row]))}
    if manifest.inputs.modality == "table":
        columns = [column for name in manifest.inputs.columns if (column := table.find(name))]
        return where | {"text": _short(", ".join(f"{c} {table.cell(c, row)}" for c in columns))}
    return where


def _outputs(rows: Rows, test: Scored) -> list[dict[str, Any]]:
    if not test.outputs:
        return []
    assert isinstance(rows.inputs, Items) and rows.targets is not None
    fitted, original = (
        frame["rouge_l"] if "rouge_l" in frame else corpus_bleu(frame["bleu_counts"])
        for frame in (test.frames["fitted"], test.frames["original"])
    )
    shown = ["original", "fitted"] if (fitted != original).any() else ["fitted"]
    order = np.argsort(fitted - original if len(shown) > 1 else fitted, kind="stable")
    ends = dict.fromkeys([*order[::-1][: SHOWN_OUTPUTS // 2], *order[: SHOWN_OUTPUTS // 2]])
    items = [
        {
            "where": rows.table.where(row).rpartition(", ")[2],
            "text": _short(" ".join(rows.inputs[row])),
            "facts": [
                ("reference", _short(rows.targets[row])),
                *((model, _short(test.outputs[model][row])) for model in shown),
            ],
        }
        for row in ends
    ]
    reading = (
        "The rows that gained most, then those that lost most."
        if len(shown) > 1
        else "The best rows, then the worst."
    )
    return [{"title": "What the model wrote", "reading": reading, "items": items}]


def _short(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else f"{text[: LONGEST_TEXT - 1]}…"


def _thumbnail(image: Image.Image) -> str:
    ImageOps.pad(image, (THUMBNAIL, THUMBNAIL), color="white").save(
        buffer := io.BytesIO(), "JPEG", quality=85
    )
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
