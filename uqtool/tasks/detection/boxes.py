"""True boxes: reading them in whatever form they are written, and matching a model's to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
import torch

from uqtool.data.inputs import Items
from uqtool.data.labels import cell_text
from uqtool.data.lists import read_cells
from uqtool.data.table import Table
from uqtool.errors import InputError, UndecidedError
from uqtool.metrics.estimates import Array
from uqtool.options.values import BoxFormat

BOX_NAMES = ("bbox", "bboxes", "boxes", "box")
CLASS_NAMES = (
    "category",
    "categories",
    "label",
    "labels",
    "class",
    "classes",
    "category_id",
    "name",
)
IGNORED_NAMES = ("iscrowd", "is_crowd", "difficult")
FORMATS = {
    "xywh": "left, top, width and height, as in COCO",
    "xyxy": "left, top, right and bottom, as in VOC",
    "cxcywh": "the centre, width and height, as in YOLO",
}
LEAST_OVERLAP = 0.5
MEASURED_IMAGES = 300
SLACK, STRAY_BOXES = 0.02, 0.03  # of an image's side, and of the boxes
RIGHT, WRONG, IGNORED = 1, 0, -1


class Objects(NamedTuple):
    """One image's."""

    boxes: Array  # (objects, 4)
    names: Any  # of their classes
    ignored: Array  # 1 for one that is too hard to count, and 2 for a crowd
    format: str | None = None  # if the file's own format says it
    is_relative: bool = False  # from 0 to 1
    labels: Any = None  # (objects,): places among the fit's classes, or just past them

    def corners(self, size: Sequence[float]) -> Array:
        """From 0 to 1."""
        from torchvision.ops import box_convert

        found = box_convert(torch.tensor(self.boxes), str(self.format), "xyxy").numpy()
        return found if self.is_relative else found / np.tile(size, 2)


def read_objects(table: Table, column: str) -> list[Objects]:
    """A cell is an object of lists, or a list of objects."""
    found, problems = [], {}
    for at, cell in enumerate(read_cells(table, column)):
        try:
            found.append(_objects(cell or {}, table, column))
        except (ValueError, TypeError, AttributeError, IndexError):
            problems[at] = (
                f"{column!r} must give each object a `bbox` of 4 numbers, and a `category`."
            )
    if problems:
        table.refuse(problems)
    is_relative = max((each.boxes.max(initial=0) for each in found), default=0) <= 1 + SLACK
    return [each._replace(is_relative=is_relative) for each in found]


def _objects(cell: Any, table: Table, column: str) -> Objects:
    if isinstance(cell, list):
        keys = dict.fromkeys(key for each in cell for key in each)
        cell = {key: [each.get(key) for each in cell] for key in keys}
    fields = {key.lower(): each for key, each in cell.items() if each is not None}
    box, kind = (next((x for x in names if x in fields), "") for names in (BOX_NAMES, CLASS_NAMES))
    if fields and not box:
        raise ValueError
    boxes = np.array(fields[box] if fields else [], dtype=np.float64).reshape(-1, 4)
    names = table.item_names.get(f"{column}.{kind}")
    labels = [names[x] if names else cell_text(x) for x in fields.get(kind, ())]
    if len(labels) != len(boxes) or None in labels or not np.isfinite(boxes).all():
        raise ValueError
    crowd, other, hard = (
        np.array(fields.get(x, [0] * len(boxes)), dtype=bool) for x in IGNORED_NAMES
    )
    return Objects(boxes, labels, np.where(crowd | other, 2, hard), fields.get("format"))


def box_format(table: Table, objects: Sequence[Objects], images: Items, usual: str | None) -> str:
    """Return the one reading under which the boxes lie inside their images, or else the `usual`."""
    rows = [at for at, each in enumerate(objects) if len(each.boxes) and not each.format]
    rows = rows[:: 1 + len(rows) // MEASURED_IMAGES]
    if not rows:
        return usual or next((each.format for each in objects if each.format), "xywh")
    sizes, fitting = [(1, 1) if objects[0].is_relative else images[at].size for at in rows], []
    for name in get_args(BoxFormat):
        corners = [
            objects[at]._replace(format=name).corners(x) for at, x in zip(rows, sizes, strict=True)
        ]
        every = np.concatenate(corners)
        is_inside = ((every > -SLACK) & (every < 1 + SLACK)).all(axis=1)
        if (is_inside & (every[:, 2:] >= every[:, :2]).all(axis=1)).mean() >= 1 - STRAY_BOXES:
            fitting.append(name)
    if usual in fitting or (len(fitting) == 1 and not usual):
        return usual or fitting[0]
    if usual:
        hint = f" They would as {' or '.join(fitting)}." if fitting else ""
        raise InputError(
            f"{table.name}: read as {usual} ({FORMATS[usual]}), its boxes do not lie inside their "
            f"images.{hint} Write them so, or fit with that --box-format."
        )
    if not fitting:
        raise InputError(
            f"{table.name}: in no usual format do its boxes lie inside their images. If those were "
            "scaled down, scale the boxes too."
        )
    cause = f"{table.name}: its boxes could be written in several ways."
    raise UndecidedError(cause, {("--box-format", name): FORMATS[name] for name in fitting})


def match(
    corners: Array, labels: Array, truth: Objects, size: Sequence[float]
) -> tuple[Array, Array]:
    """Return each box's grade, and the box that found each object, or -1.

    As in COCO, each box in turn, by falling score, takes the best free object of its class.
    """
    true, grades = truth.corners(size), np.full(len(corners), WRONG)
    finders = np.full(len(true), -1)
    low = np.maximum(corners[:, None, :2], true[:, :2])
    high = np.minimum(corners[:, None, 2:], true[:, 2:])
    shared = (high - low).clip(min=0).prod(axis=2)
    own, theirs = ((each[:, 2:] - each[:, :2]).prod(axis=1) for each in (corners, true))
    # Any part of a crowd is as good as the whole.
    union = np.where(truth.ignored == 2, own[:, None], own[:, None] + theirs - shared)
    overlaps = shared / union.clip(min=1e-12) * (labels[:, None] == truth.labels)
    for box in np.flatnonzero((overlaps >= LEAST_OVERLAP).any(axis=1)):
        free = overlaps[box] * (finders < 0) * (truth.ignored == 0)
        if free.max() >= LEAST_OVERLAP:
            grades[box], finders[free.argmax()] = RIGHT, box
        elif (overlaps[box] * (truth.ignored > 0)).max() >= LEAST_OVERLAP:
            grades[box] = IGNORED
    return grades, finders
