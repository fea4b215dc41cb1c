"""Which of a detector's boxes are right, and which to keep for a recall."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from PIL import ImageDraw, ImageOps
from scipy.special import expit

from uqtool.backbones.features import Features
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.spec import OwnHead
from uqtool.backbones.units import architecture_of
from uqtool.data.guessing import first_named, media_kind
from uqtool.data.inputs import media_items
from uqtool.data.labels import label_key, natural_order
from uqtool.data.lists import holds_nested
from uqtool.data.rows import Rows
from uqtool.data.table import Table
from uqtool.decisions.held_out import UNFOUND, Truths
from uqtool.decisions.policy import Rules
from uqtool.errors import InputError
from uqtool.heads.base import Linear
from uqtool.heads.predictions import as_array
from uqtool.messages import listing, note, percent, warn
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.tasks.base import Trait
from uqtool.tasks.columns import ColumnRoles, naming_tables, with_inputs
from uqtool.tasks.detection.boxes import IGNORED, RIGHT, box_format, match, read_objects
from uqtool.tasks.detection.reader import DETAILS, LEAST_SCORE, STATISTICS, BoxReader
from uqtool.tasks.results import (
    Facts,
    Report,
    Scored,
    Wording,
    fitted_values,
    lists,
    objects,
    reworded,
)
from uqtool.tasks.units import Judged, UnitTask, mean_recall, recall_scores, recall_statistics

OBJECT_NAMES = ("objects", "annotations")
COCO_NAMES = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}
SIDES = ("left", "top", "right", "bottom")
DRAWN_FROM, DRAWN_SIDE = 0.3, 360
WORDED = reworded(
    accuracy={
        "meaning": "The share of all its boxes, kept or not, that are right.",
        "rank": "detail",
    },
    nll={"meaning": "Surprise at whether each box is right. Lower is better."},
    ece={"meaning": "The gap between a box's confidence and being right, over 15 bins."},
    auroc={"meaning": "How often a right box outranks a wrong one.", "rank": "headline"},
    recall={
        "meaning": "The mean share of an image's objects that a kept box finds.",
        "rank": "brief",
    },
    precision={"meaning": "The share of the kept boxes that are right."},
    set_size={
        "label": "Kept an image",
        "meaning": "The mean number of boxes kept.",
        "rank": "brief",
    },
    ceiling={"label": "Highest recall", "meaning": "The recall with every box kept."},
    answered={"meaning": "The share of all its boxes that do not abstain."},
    answered_error={"meaning": "The share of those boxes that are wrong."},
)


class Detection(UnitTask):
    traits = frozenset[Trait]({"head", "claims", "truths", "label names", "boxes"})
    reader_type, statistics_width, details_width = BoxReader, STATISTICS, DETAILS
    unit_name, label_names, fixed_options, coverage = "boxes", OBJECT_NAMES, ("box_format",), 0.8

    @classmethod
    def is_made_for(cls, model: ModelFiles | None) -> bool:
        architecture = architecture_of(model)
        return architecture.endswith("ForObjectDetection") and not architecture.startswith(
            ("Owl", "Grounding", "OmDet", "MMGrounding")
        )

    @classmethod
    def recognises(cls, table: Table, model: ModelFiles | None, options: Any) -> bool:
        column = first_named(table, options.label_column or OBJECT_NAMES)
        if model is None or model.modality != "image" or column is None:
            return False
        is_meant = cls.is_made_for(model) or not first_named(table, ["label"])
        if not (is_meant and holds_nested(table, column)):
            return False
        return "box" in str(table.column(column)[:200].to_pylist())

    @classmethod
    def find_roles(
        cls, name: str, table: Table, model: ModelFiles | None, options: Any
    ) -> ColumnRoles:
        if model is None or not cls.is_made_for(model):
            raise InputError(
                "Boxes need a detector of fixed classes as MODEL, such as DETR or YOLOS."
            )
        named = options.label_column[:1] or [first_named(table, OBJECT_NAMES) or OBJECT_NAMES[0]]
        column = table.require(named[0], "--label-column")
        roles = with_inputs(table, name, "image", [column], options)
        images = media_items(table, roles.inputs[0], "image")
        form = box_format(table, read_objects(table, column), images, options.box_format)
        note(f"Boxes: {column} (--label-column), as {form} (--box-format).")
        theirs = (model.base or model).json("config.json").get("id2label") or {}
        settings = {"format": form, "images": roles.inputs[0], "classes": theirs}
        targets = roles.targets.model_copy(update={"settings": settings})
        return replace(roles, targets=targets, prompting={"least_score": LEAST_SCORE})

    @classmethod
    def describe(
        cls, roles: ColumnRoles, fitting: list[Table], test: Table, own: OwnHead | None
    ) -> tuple[Self, Linear]:
        """A class that the data never labels is unknown, not wrong, so its boxes are dropped."""
        task, raw = super().describe(roles, fitting, test, own)
        schema, tables = roles.targets, naming_tables(fitting, test)
        found = (x for t in tables for x in read_objects(t, task.label_columns(t, [], [])[0]))
        counts = Counter(schema.label_map.get(name, name) for each in found for name in each.names)
        labels = sorted({_key(name): name for name in reversed(counts)}.values(), key=natural_order)
        places = {_key(name): at for at, name in enumerate(labels)}
        theirs = schema.settings["classes"]
        aliases = {number: places[_key(x)] for number, x in theirs.items() if _key(x) in places}
        if not aliases:
            raise InputError(
                f"The model has none of the classes {listing(labels, 6)}. Pass --label-map "
                f"LABEL=CLASS for each, where CLASS is one of: {listing(theirs.values(), 100)}."
            )
        if lacking := [name for at, name in enumerate(labels) if at not in aliases.values()]:
            warn(
                f"The model has no class {listing(lacking, 6)}, so those objects are all missed "
                "(--label-map)."
            )
        if unused := [x for number, x in theirs.items() if number not in aliases and x != "N/A"]:
            note(f"The data labels no {listing(unused, 4)}, so such boxes are dropped.")
        settings = {name: x for name, x in schema.settings.items() if name != "classes"}
        schema = schema.model_copy(update={"aliases": aliases, "settings": settings})
        return cls(roles.task, labels, schema), raw

    def read_targets(self, table: Table, columns: list[str], label_map: dict[str, str]) -> Array:
        """An object of a class that the fit did not have is missed, as no box can find it."""
        found, settings = read_objects(table, columns[0]), self.schema.settings
        images = table.find(settings["images"]) or next(
            (c for c in table.columns if media_kind(table, c) == "image"), None
        )
        form = settings["format"]
        if images is not None:
            box_format(table, found, media_items(table, images, "image"), form)
        places = {_key(name): at for at, name in enumerate(self.labels)}
        targets, unknown, beyond = [], Counter[str](), len(self.labels)
        for each in found:
            names = [label_map.get(x, x) for x in each.names]
            labels = np.array([places.get(_key(x), beyond) for x in names], dtype=int)
            unknown.update(x for x, at in zip(names, labels, strict=True) if at == beyond)
            targets.append(each._replace(names=names, labels=labels, format=each.format or form))
        if unknown and not any((each.labels < beyond).any() for each in targets):
            raise InputError(
                f"{table.name} has only the classes {listing(unknown, 6)}. Match them to "
                f"{listing(self.labels, 6)} with --label-map."
            )
        if unknown:
            warn(
                f"{table.name}: {unknown.total():,} objects count as missed, as the fit had "
                "none of their classes (--label-map).",
                cells=f"They are {listing(unknown, 4)}.",
            )
        return objects(targets)

    def identify(self, targets: Array) -> list[Any]:
        return [sorted(map(_key, each.names)) for each in targets]

    def selected(self, features: Features) -> Features:
        assert features.units is not None
        known = features.units.new_tensor(list(map(int, self.schema.aliases)))
        return features.with_units((features.units[:, STATISTICS, None] == known).any(dim=1))

    def graded(self, prediction: Judged, targets: Array) -> Array:
        return self._matched(prediction, targets)[0] == RIGHT

    def is_scored(self, prediction: Judged, targets: Array | None) -> Array:
        if targets is None:
            return super().is_scored(prediction, targets)
        return self._matched(prediction, targets)[0] != IGNORED

    def truths(self, prediction: Judged, targets: Array) -> Truths:
        finders = self._matched(prediction, targets)[1]
        scores = np.append(np.logaddexp(0, -prediction.logits), UNFOUND)[finders]
        counted = [each.labels[each.ignored == 0] for each in targets]
        row = np.repeat(np.arange(len(targets)), list(map(len, counted)))
        return Truths(row, scores, np.concatenate(counted))

    def suspects(self, prediction: Judged, targets: Array) -> dict[str, Any]:
        """A sure box that is graded wrong is often an object that nobody marked."""
        boxes = [json.dumps(each) for each in self._pixels(prediction).round().tolist()]
        return self.disputed(prediction, targets, category=self._names(prediction), box=boxes)

    def columns(self, prediction: Judged, rules: Rules, outliers: Frame) -> dict[str, Any]:
        fields = {
            "label": pa.array(self._names(prediction), pa.string()),
            **dict(zip(SIDES, self._pixels(prediction).T, strict=True)),
            "score": expit(prediction.details[:, 0]),
            "confidence": prediction.confidence,
            "keep": prediction.kept(rules, self._classes(prediction)),
            "abstain": prediction.withheld(rules),
        }
        fields = {name: each for name, each in fields.items() if each is not None}
        boxes = pa.StructArray.from_arrays(list(map(pa.array, fields.values())), list(fields))
        return {"boxes": lists(boxes, prediction.features.counts)} | outliers

    def row_scores(self, prediction: Judged, targets: Array | None, rules: Rules) -> Frame:
        frame = super().row_scores(prediction, targets, rules)
        if targets is None:
            return frame
        grades, row = self._matched(prediction, targets)[0], prediction.row
        truths = np.array([(each.ignored == 0).sum() for each in targets])
        frame["truths"] = truths
        frame["findable"] = np.bincount(row[grades == RIGHT], minlength=len(truths))
        if (kept := prediction.kept(rules, self._classes(prediction))) is not None:
            frame |= recall_scores(kept & (grades != IGNORED), grades == RIGHT, row, truths)
        return frame

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        ceiling = mean_recall(frame["findable"], frame["truths"])
        return super().statistics(frame) | recall_statistics(frame) | {"ceiling": ceiling}

    def decoded(self, prediction: Judged) -> list[str]:
        names, corners = self._names(prediction), prediction.details[:, 2:].round(3).tolist()
        boxes = list(zip(names, prediction.confidence.tolist(), corners, strict=True))
        return [json.dumps([x for x in boxes[at] if x[1] >= DRAWN_FROM]) for at in prediction.spans]

    def illustration(self, rows: Rows, scored: Scored, row: int) -> dict[str, Any]:
        inputs: Any = rows.inputs
        image, size = inputs[row], inputs[row].size
        image = ImageOps.contain(image, (DRAWN_SIDE, DRAWN_SIDE))
        draw, scale = ImageDraw.Draw(image), np.tile(image.size, 2)
        for corners in () if rows.targets is None else rows.targets[row].corners(size):
            box = (np.sort(corners.reshape(2, 2), axis=0).ravel() * scale).tolist()
            draw.rectangle(box, outline="#19d36b", width=3)
        for name, confidence, corners in json.loads(scored.outputs["fitted"][row])[::-1]:
            draw.rectangle(box := (corners * scale).tolist(), outline="#ff9d1f")
            text = f"{name} {confidence:.0%}"
            draw.text((box[0] + 3, box[1] + 1), text, "white", stroke_width=2, stroke_fill="black")
        return {"image": image}

    def facts(self, rows: Rows, scored: Scored, row: int) -> Facts:
        said = ("orange", f"its boxes, from a confidence of {percent(DRAWN_FROM)}")
        if rows.targets is None:
            return [said]
        return [said, ("green", listing(sorted(set(rows.targets[row].names))) or "none")]

    @classmethod
    def wording(cls, figures: Report) -> Wording:
        return Wording(
            WORDED, "boxes", original="the raw score", scaling="Platt scaling", coverage="recall"
        )

    @classmethod
    def summary(cls, report: Report) -> str | None:
        figures = fitted_values(report)
        if None in (figures.get("recall"), figures.get("precision")):
            return None
        return (
            f"It keeps {figures['set_size']:.1f} boxes an image, which find "
            f"{percent(figures['recall'])} of its objects; {percent(figures['precision'])} of "
            "them are right."
        )

    @classmethod
    def findings(cls, report: Report) -> Iterator[str]:
        if (ceiling := report["models"]["fitted"]["ceiling"]["value"]) is not None:
            yield (
                f"With every box kept, recall would be {percent(ceiling)}. A box is right if it is "
                "the first on an object of its class, with an IoU of 0.5."
            )

    def _classes(self, prediction: Judged) -> Array:
        aliases = self.schema.aliases
        return np.array([aliases[f"{x:.0f}"] for x in prediction.details[:, 1]], dtype=np.int64)

    def _names(self, prediction: Judged) -> list[str]:
        return [self.labels[at] for at in self._classes(prediction)]

    def _pixels(self, prediction: Judged) -> Array:
        sizes = as_array(prediction.features.layers["size"])[prediction.row]
        return prediction.details[:, 2:] * np.tile(sizes, 2)

    def _matched(self, prediction: Judged, targets: Array) -> tuple[Array, Array]:
        """Return each box's grade and, for each object that counts, its box among all, or -1."""
        classes, sizes = self._classes(prediction), as_array(prediction.features.layers["size"])
        grades, finders = [], []
        for at, truth, size in zip(prediction.spans, targets, sizes, strict=True):
            graded, found = match(prediction.details[at, 2:], classes[at], truth, size)
            grades.append(graded)
            finders.append(np.where(found < 0, -1, found + at.start)[truth.ignored == 0])
        return np.concatenate(grades), np.concatenate(finders)


def _key(name: str) -> str:
    """VOC writes some of COCO's classes without a space, and others under another name."""
    key = label_key(name).replace(" ", "")
    return COCO_NAMES.get(key, key)
