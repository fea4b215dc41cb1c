"""A detector's boxes, from every layout, against transformers and pycocotools."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import uqtool
from tests.commands import samples
from tests.commands.samples import values
from tests.tasks import proposals
from tests.tasks.proposals import CLASSES
from uqtool.data.sources import Reader
from uqtool.tasks.detection.boxes import IGNORED, RIGHT, WRONG, Objects, match, read_objects

SIZE = np.array([proposals.SIDE, 3 * proposals.SIDE // 4] * 2)
pytestmark = pytest.mark.usefixtures("cli")


@pytest.fixture(scope="module")
def model(given):
    out, rows = given.root / "detector", proposals.scenes(150)
    uqtool.fit_head(proposals.detector(), rows, box_format="xywh", out=out, examples=True)
    return out


def coco(annotations):
    found = COCO()
    numbered = [x | {"id": at + 1, "image_id": 0, "area": 1} for at, x in enumerate(annotations)]
    categories = [{"id": 0}, {"id": 1}]
    found.dataset = {"images": [{"id": 0}], "categories": categories, "annotations": numbered}
    found.createIndex()
    return found


@pytest.mark.parametrize("seed", range(8))
def test_boxes_are_matched_as_by_pycocotools(seed):
    generator = np.random.default_rng(seed)
    truths, crowds = generator.uniform(15, 45, (9, 4)), generator.random(9) < 0.2
    boxes = np.tile(truths, (4, 1)) + generator.normal(0, 3, (36, 4))
    labels, said = np.arange(9) % 2, (np.arange(36) % 9 + (generator.random(36) < 0.2)) % 2
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) / 100

    truth = Objects(truths, labels, 2 * crowds, "xywh", labels=labels)
    grades, _ = match(corners, said, truth, (100, 100))

    true = zip(truths.tolist(), labels, crowds, strict=True)
    found = enumerate(zip(boxes.tolist(), said, strict=True))
    theirs = COCOeval(
        coco([{"bbox": x, "category_id": y, "iscrowd": int(z)} for x, y, z in true]),
        coco([{"bbox": x, "category_id": y, "score": -at} for at, (x, y) in found]),
        "bbox",
    )
    theirs.params.iouThrs, theirs.params.areaRng = np.array([0.5]), [[0, 1e10]]
    theirs.evaluate()
    expected = {
        box - 1: IGNORED if is_ignored else RIGHT if truth else WRONG
        for each in theirs.evalImgs
        for box, truth, is_ignored in zip(
            each["dtIds"], each["dtMatches"][0], each["dtIgnore"][0], strict=True
        )
    }
    assert dict(enumerate(grades)) == expected and {RIGHT, WRONG} <= {*grades}


@pytest.mark.usefixtures("no_page")
def test_the_boxes_are_the_models_own_and_recall_is_as_asked(model):
    rows = proposals.scenes(100, seed=1)

    found, figures = uqtool.load(model).predict(rows[:5]), values(uqtool.evaluate(model, rows))

    for path, boxes in zip(rows.image, found.boxes, strict=False):
        scores, labels, corners = proposals.seen(Image.open(path))
        order, boxes = np.argsort(-scores)[: (scores >= 0.05).sum()], pd.DataFrame(list(boxes))
        assert boxes.label.tolist() == [CLASSES[at] for at in labels[order]]
        np.testing.assert_allclose(boxes.score, scores[order], atol=1e-4)
        np.testing.assert_allclose(boxes.loc[:, "left":"bottom"], corners[order], atol=0.01)
    assert figures["recall"] == pytest.approx(0.8, abs=0.06) and figures["set_size"] < 5


def objects_in(cell):
    return [(np.array(x), y) for x, y in zip(cell["bbox"], cell["category"], strict=True)]


def write_coco(rows, folder):
    """Its ids have gaps."""
    for name in ("annotations", "val2017"):
        (folder / name).mkdir()
    names = [Path(shutil.copy(x, folder / "val2017")).name for x in rows.image]
    content = {
        "images": [{"id": 7 * at, "file_name": name} for at, name in enumerate(names)],
        "annotations": [
            {"image_id": 7 * at, "bbox": box.tolist(), "category_id": 5 * CLASSES.index(name)}
            for at, cell in enumerate(rows.objects)
            for box, name in objects_in(cell)
        ],
        "categories": [{"id": 5 * at, "name": name} for at, name in enumerate(CLASSES)],
    }
    (folder / "annotations/instances_val2017.json").write_text(json.dumps(content))


def write_voc(rows, folder):
    """Its corners count from 1."""
    for name in ("Annotations", "JPEGImages"):
        (folder / name).mkdir()
    for path, cell in rows.to_numpy():
        parts = (
            f"<object><name>{name}</name><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
            f"<xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>"
            for (x, y, width, height), name in objects_in(cell)
        )
        stem = Path(shutil.copy(path, folder / "JPEGImages")).stem
        (folder / f"Annotations/{stem}.xml").write_text(
            f"<annotation>{''.join(parts)}</annotation>"
        )


def write_yolo(rows, folder):
    """An image with no objects has no file."""
    for name in ("images/val", "labels/val"):
        (folder / name).mkdir(parents=True)
    (folder / "data.yaml").write_text(f"val: images/val\nnames: {list(CLASSES)}")
    for path, cell in rows.to_numpy():
        stem = Path(shutil.copy(path, folder / "images/val")).stem
        lines = [
            " ".join(map(str, [CLASSES.index(name), *np.r_[x[:2] + x[2:] / 2, x[2:]] / SIZE]))
            for x, name in objects_in(cell)
        ]
        if lines:
            (folder / f"labels/val/{stem}.txt").write_text("\n".join(lines))


def write_darknet(rows, folder):
    write_yolo(rows, folder)
    (folder / "data.yaml").unlink()
    (folder / "obj.names").write_text("\n".join(CLASSES))
    for part in ("images", "labels"):
        shutil.copytree(folder / part / "val", folder / "obj_train_data", dirs_exist_ok=True)
        shutil.rmtree(folder / part)


def write_metadata(rows, folder):
    lines = (
        json.dumps({"file_name": Path(shutil.copy(path, folder)).name, "objects": cell})
        for path, cell in rows.to_numpy()
    )
    (folder / "metadata.jsonl").write_text("\n".join(lines))


def scenes():
    rows = proposals.scenes(30, seed=1)
    rows.at[3, "objects"] = {"bbox": [], "category": []}
    return rows


def write_in_capitals(rows, folder):
    write_darknet(rows, folder)
    for file in [*folder.rglob("*.txt"), folder / "obj.names"]:
        file.rename(file.with_suffix(file.suffix.upper()))


@pytest.mark.parametrize(
    ("write", "damaged"), [(write_yolo, "data.yaml"), (write_voc, "Annotations/*.xml")]
)
def test_a_damaged_file_is_named_and_the_folders_are_not_taken_for_classes(model, write, damaged):
    (folder := Path("data")).mkdir()
    write(scenes(), folder)
    (file := min(folder.glob(damaged))).write_text("")

    with pytest.raises(uqtool.InputError, match=file.name):
        uqtool.evaluate(model, folder)


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize(
    "write", [write_coco, write_voc, write_yolo, write_darknet, write_in_capitals, write_metadata]
)
def test_every_layout_gives_the_same_figures(model, write):
    (folder := Path("data")).mkdir()
    write(scenes(), folder)

    found = uqtool.evaluate(model, folder)

    assert values(found) == pytest.approx(proposals.figures(model, scenes), rel=1e-4)


@pytest.mark.parametrize("order", [1, -1])
def test_a_field_that_only_some_of_an_images_objects_have_is_read(order):
    cat = {"bbox": [1, 1, 5, 5], "category": "cat"}
    cell = json.dumps([cat | {"iscrowd": 1}, cat][::order])
    data = samples.write(pd.DataFrame({"image": ["a.png"], "objects": [cell]}), "data.csv")

    (found,) = read_objects(Reader().open(data).scored_table(), "objects")

    assert found.ignored.tolist() == [2, 0][::order]


def with_boxes(rows, box):
    return rows.assign(objects=[{"bbox": [box], "category": ["cat"]}] * len(rows))


def test_boxes_that_fit_two_formats_are_asked_about_and_a_later_file_is_held_to_the_fits(model):
    rows = proposals.scenes(40, seed=1)

    with pytest.raises(uqtool.InputError, match=r"(?s)--box-format xywh.*--box-format xyxy"):
        uqtool.fit_head(proposals.detector(), with_boxes(rows, [2, 2, 20, 20]))
    with pytest.raises(uqtool.InputError, match="They would as xyxy"):
        uqtool.evaluate(model, with_boxes(rows, [40, 30, 60, 45]))


@pytest.mark.usefixtures("no_page")
def test_a_recall_above_the_ceiling_is_refused_and_a_default_is_lowered():
    rows, options = proposals.scenes(100), {"box_format": "xywh"}
    rows["objects"] = [
        {"bbox": [*x["bbox"], [0, 0, 1, 1]], "category": [*x["category"], "cat"]}
        for x in rows.objects
    ]

    with pytest.raises(uqtool.InputError, match=r"--coverage.*\b0?\.?6\d"):
        uqtool.fit_head(proposals.detector(), rows, coverage=0.8, **options)
    report = uqtool.fit_head(proposals.detector(), rows, **options)

    assert 0.4 < report["decisions"]["coverage"] < 0.67


def test_inspect_names_the_task_and_the_page_draws_boxes_on_request(cli, model):
    made_for = {"detection": proposals.detector(), "ranking": proposals.reranker()}

    for task, folder in (made_for | {"transcription": proposals.recogniser()}).items():
        found = cli("inspect", folder, "--json").json
        assert found["task"] == task and found["applies"]["nvib-regularise"].startswith("yes")
    assert "orange" in (model / "report.html").read_text()


@pytest.mark.usefixtures("no_page")
def test_an_object_of_a_class_that_the_fit_never_had_is_missed(model):
    rows = scenes()
    doubled = [
        {"bbox": 2 * list(x["bbox"]), "category": [*x["category"], *["yak"] * len(x["bbox"])]}
        for x in rows.objects
    ]

    after = values(uqtool.evaluate(model, rows.assign(objects=doubled)))

    before = proposals.figures(model, scenes)
    assert after["recall"] == pytest.approx(before["recall"] / 2)
    assert after["precision"] == pytest.approx(before["precision"])
