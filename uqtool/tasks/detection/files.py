"""COCO's JSON, VOC's XML and YOLO's text, each read as a table of images and their objects."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import yaml

from uqtool.data.media import NamedFiles, modality_of
from uqtool.data.names import SPLIT_NAMES, is_hidden, split_name
from uqtool.data.readers.delimited import read_text
from uqtool.data.readers.folders import visible
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import listing

PEEKED = 2**16  # bytes, at each end of a JSON file
OBJECTS = pa.struct(
    {
        "bbox": pa.list_(pa.list_(pa.float64())),
        "category": pa.list_(pa.string()),
        "iscrowd": pa.list_(pa.bool_()),
        "difficult": pa.list_(pa.bool_()),
        "format": pa.string(),
    }
)

Box = tuple[list[float], str, bool, bool]  # as the first four fields
Splits = dict[str, Callable[[], Table]]


def open_layout(path: Path, reader: Any) -> Splits | None:
    """A split in a folder of its own comes here again, as the folder."""
    entries = visible(path) if path.is_dir() else [path]
    folders = (x for x in entries if x.name.lower() == "annotations" and x.is_dir())
    inner = [x for each in folders for x in visible(each)]
    for file in (x for x in entries if x.suffix.lower() in (".yaml", ".yml")):
        if isinstance(settings := _yaml(file), dict) and "names" in settings:
            return _yolo(file, settings)
        if file.stem.lower() == "data" and any(map(_holds_labels, [file.parent, *entries])):
            raise InputError(f"{file} must be YAML that lists the classes as `names`. Mend it.")
    if (
        names := [x for x in entries if x.suffix.lower() == ".names"]
    ) and path.is_dir():  # Darknet's
        return _yolo(names[0], {"names": read_text(names[0], None).splitlines(), "train": "."})
    if coco := [x for x in entries + inner if x.suffix.lower() == ".json" and _is_coco(x)]:
        coco = [x for x in coco if "instances" in x.name] or coco
        splits = {_split_of(each): each for each in coco}
        if len(splits) < len(coco):
            raise InputError(
                f"{path} has the annotations {listing(x.name for x in coco)}. Pass one."
            )
        return {k if coco[1:] else "all": partial(_coco, x) for k, x in splits.items()}
    if path.is_dir() and (voc := [x for x in inner or entries if x.suffix.lower() == ".xml"]):
        is_voc = any(b"<annotation" in each.read_bytes()[:PEEKED] for each in voc[:10])
        return _voc_splits(path, voc) if is_voc else None
    return None


def _holds_labels(folder: Path) -> bool:
    return (folder / "labels").is_dir() and (folder / "images").is_dir()


def _split_of(file: Path) -> str:
    words = re.findall("[a-z]+", file.stem.lower())
    return next((split_name(each) for each in words if each in SPLIT_NAMES), "all")


def _table(name: Path, folder: Path, images: dict[str, list[Box]], form: str) -> Table:
    cells = [
        {OBJECTS[at].name: [box[at] for box in boxes] for at in range(4)} | {"format": form}
        for boxes in images.values()
    ]
    arrow = pa.table(
        {"path": pa.array(list(images), pa.string()), "objects": pa.array(cells, OBJECTS)}
    )
    return Table.of(str(name), arrow, media={"path": "image"}, folder=folder, is_listing=True)


def _found(names: Iterable[str], folder: Path, file: Path) -> list[str]:
    """Return the images' paths. They lie at or below the folder."""
    table = Table.of(str(file), pa.table({"": [""]}), folder=folder, file=file)
    finder = NamedFiles(table, "image")
    paths = [finder.find(name, str(file)) for name in names]
    return [str(x if x.is_file() else finder.find(x.name, str(file))) for x in paths]


def _is_coco(file: Path) -> bool:
    with file.open("rb") as content:
        start = content.read(PEEKED)
        content.seek(max(0, file.stat().st_size - PEEKED))
        ends = start + content.read()
    return (
        b'"categories"' in ends
        and any(x in ends for x in (b'"image_id"', b'"file_name"'))
        and (b'"images"' in ends or b'"annotations"' in ends)
        and b'"objects"' not in ends
    )


def _coco(file: Path) -> Table:
    try:
        content = json.loads(file.read_bytes())
        names = {each["id"]: each["name"] for each in content["categories"]}
        boxes: dict[Any, list[Box]] = defaultdict(list)
        for x in content.get("annotations", ()):
            box = list(map(float, x["bbox"])), str(names[x["category_id"]]), bool(x.get("iscrowd"))
            boxes[x["image_id"]].append((*box, bool(x.get("ignore"))))
        files = {each["id"]: str(each["file_name"]) for each in content["images"]}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{file} is not whole COCO JSON ({type(error).__name__}: {error}). It needs `images`, "
            "`categories`, and `annotations` that each have a `bbox`."
        ) from error
    folder = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
    paths = _found(files.values(), folder, file)
    if not any(Path(each).is_file() for each in paths[:1]):  # they may lie in a folder beside it
        paths = _found(files.values(), folder := file.absolute().parents[1], file)
    images: dict[str, list[Box]] = defaultdict(list)
    for path, key in zip(paths, files, strict=True):
        images[path] += boxes[key]
    table = _table(file, folder, images, "xywh")
    return table if "annotations" in content else replace(table, arrow=table.arrow.select(["path"]))


def _voc_splits(folder: Path, files: list[Path]) -> Splits:
    """The challenge lists each split's images, and `trainval` repeats two of those."""
    lists = {
        split_name(x): folder / "ImageSets" / "Main" / f"{x}.txt" for x in ("train", "val", "test")
    }
    stems = {name: set(read_text(x, None).split()) for name, x in lists.items() if x.is_file()}
    splits = {name: [x for x in files if x.stem in each] for name, each in stems.items()}
    splits = {name: each for name, each in splits.items() if each}
    if len(splits) < 2:
        splits = {"all": files}
    return {name: partial(_voc, folder, each) for name, each in splits.items()}


def _voc(folder: Path, files: list[Path]) -> Table:
    """An image goes by its file's stem, as the name inside is often stale. Corners count from 1."""
    from defusedxml import ElementTree

    folder = folder.parent if folder.name.lower() == "annotations" else folder
    images = next((x for x in (folder / "JPEGImages", folder / "images") if x.is_dir()), folder)
    found = []
    for file in files:
        try:
            found.append([_voc_box(each) for each in ElementTree.parse(file).findall("object")])
        except (ElementTree.ParseError, ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"{file} is not whole VOC XML ({error}). Each object needs a name and a bndbox."
            ) from error
    paths = _found([each.stem for each in files], images, files[0].with_name("voc"))
    return _table(folder, folder, dict(zip(paths, found, strict=True)), "xyxy")


def _voc_box(found: Any) -> Box:
    left, top, right, bottom = (
        float(found.findtext(f"bndbox/{x}")) for x in ("xmin", "ymin", "xmax", "ymax")
    )
    is_hard = (found.findtext("difficult") or "").strip() == "1"
    box = [max(left - 1, 0), max(top - 1, 0), right, bottom]
    return box, found.findtext("name").strip(), False, is_hard


def _yaml(file: Path) -> Any:
    """Every value stays text, so that a class may be called `no`."""
    try:
        return yaml.load(file.read_bytes()[: 16 * PEEKED], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return None


def _yolo(file: Path, settings: dict[str, Any]) -> Splits:
    names = settings["names"]
    names = {str(at): x for at, x in enumerate(names)} if isinstance(names, list) else names
    places = {split_name(x): settings[x] for x in ("train", "val", "test") if settings.get(x)}
    places = {name: x for name, x in places.items() if name == "train" or x != places.get("train")}
    roots = [file.parent / str(settings.get("path") or ""), file.parent]
    listed = {name: _yolo_images(roots, x) for name, x in (places or {"all": "images"}).items()}
    if not (listed := {name: each for name, each in listed.items() if each}):
        raise InputError(f"No images lie where {file} says. Correct its `path`, `train` and `val`.")
    return {
        k if len(listed) > 1 else "all": partial(_yolo_table, file, x, names)
        for k, x in listed.items()
    }


def _yolo_images(roots: list[Path], places: Any) -> list[Path]:
    """A place is a folder, or a text file of paths. Roboflow's start with a `..` too many."""
    found: list[Path] = []
    for place in map(str, places if isinstance(places, list) else [places]):
        tried = (root / each for each in (place, place.removeprefix("../")) for root in roots)
        if (path := next((each for each in tried if each.exists()), None)) and path.is_dir():
            images = (x for x in path.rglob("*") if modality_of(x.name) == "image")
            found += sorted(x for x in images if not is_hidden(x.name))
        elif path:
            lines = map(str.strip, read_text(path, None).splitlines())
            found += [path.parent / line for line in lines if line]
    return found


def _yolo_table(file: Path, images: list[Path], names: dict[str, str]) -> Table:
    """An image's labels are where `labels` takes the place of `images`. With none, it is empty."""
    found = {}
    for image in images:
        before, middle, after = str(image).rpartition(f"{os.sep}images{os.sep}")
        beside = f"{before}{os.sep}labels{os.sep}{after}" if middle else after
        labels = next(filter(Path.is_file, map(Path(beside).with_suffix, (".txt", ".TXT"))), None)
        lines = read_text(labels, None).splitlines() if labels else []
        found[str(image)] = [
            _yolo_box(x.split(), names, f"{labels}, line {at}")
            for at, x in enumerate(lines, 1)
            if x.strip()
        ]
    table = _table(file, file.parent, found, "cxcywh")
    return table if any(found.values()) else replace(table, arrow=table.arrow.select(["path"]))


def _yolo_box(fields: list[str], names: dict[str, str], where: str) -> Box:
    """A longer line is a polygon, whose bounds serve."""
    try:
        name, values = str(names[str(int(float(fields[0])))]), list(map(float, fields[1:]))
        if len(values) >= 6 and len(values) % 2 == 0:
            (left, right), (top, bottom) = ((min(x), max(x)) for x in (values[::2], values[1::2]))
            values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
        if len(values) != 4 or not all(-0.01 <= each <= 1.01 for each in values):
            raise ValueError
    except (ValueError, KeyError, TypeError, OverflowError):
        raise InputError(
            f"{where}: expected a class of `names`, then a centre, a width and a height from 0 to "
            "1."
        ) from None
    return values, name, False, False
