import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.reading import examples, fitted, grey, inputs, refused, shades, table, write
from uqtool.data.labels import Labels, classes_in
from uqtool.data.sources import Reader


def tree(*names):
    for shade, name in enumerate(names):
        write(f"set/{name}", grey(shade))


def shades_and_labels(data="set"):
    images, labels = fitted(table(data), "image")
    return dict(zip(shades(images), labels, strict=True))


def test_folders_map_to_classes_by_name(said):
    tree(*(f"train/{n}/a.png" for n in (0, 180, 270, 90)), "test/270/a.png", "test/90/a.png")
    splits = Reader().open("set").splits
    train, test = (Labels.read(splits[name](), "label", {}) for name in ("train", "test"))

    assert (classes := classes_in([train])) == ["0", "90", "180", "270"]
    assert test.indices(classes, {}).tolist() == [3, 1]
    assert "are splits, not classes. To use one alone, pass its path" in said.notes[0]


def test_hidden_files_and_folders_are_skipped_quietly(said):
    hidden = [".ipynb_checkpoints/a.png", ".DS_Store", "cat/._a.jpg", "__MACOSX/cat/a.png"]
    tree("cat/a.JPG", "dog/deeper/b.png", *hidden, "dog/Thumbs.db")
    assert shades_and_labels() == {0: "cat", 1: "dog"}
    assert said.warnings == []


def test_a_class_may_be_called_train():
    tree("bus/a.png", "train/a.png")
    assert shades_and_labels() == {0: "bus", 1: "train"}


def test_the_folder_that_an_archive_adds_is_no_class():
    tree("pets/cat/a.png", "pets/dog/a.png")
    assert shades_and_labels() == {0: "cat", 1: "dog"}


def test_loose_images_need_no_labels():
    tree("a.png", "b.jpeg")
    assert shades(inputs(table("set"), "image")) == [0, 1]
    assert shades(inputs(table("set/b.jpeg"), "image")) == [1]
    with refused("has no labels"):
        fitted(table("set"), "image")


def test_a_loose_image_among_classes_is_named():
    tree("cat/a.png", "dog/a.png", "stray.png")
    with refused("stray.png: 'label' is empty"):
        shades_and_labels()


def test_an_unknown_class_is_named_by_its_file():
    tree("cat/a.png", "fox/b.png")
    with refused("b.png: the model has no class 'fox'"):
        Labels.read(table("set"), "label", {}).indices(["cat", "dog"], {})


def test_other_files_are_skipped_with_a_warning(said, capsys):
    tree("a.png", "b.heic", "labels.csv")
    assert len(table("set")) == 1
    shown = capsys.readouterr().err
    assert "2 files are skipped" in said.warnings[0] and "b.heic" not in said.warnings[0]
    assert "b.heic" in shown and "labels.csv holds the paths and labels, pass it instead" in shown


def test_links_are_followed_but_not_in_circles():
    tree("cat/a.png", "dog/a.png")
    Path("set/cat/up").symlink_to("..")
    Path("set/cat/to-dog").symlink_to("../dog")
    Path("set/dog/to-cat").symlink_to("../cat")
    assert len(table("set")) == 4


def test_a_truncated_file_is_named_and_the_others_stay_in_step():
    tree("cat/a.png", "cat/b.png", "dog/c.png")
    write("set/cat/b.png", grey(1)[:45])
    images, labels = fitted(table("set"), "image")
    with refused("b.png is not a whole image"):
        images[1]
    assert (shades(images.take([2])), labels[2]) == ([2], "dog")


def test_a_table_lists_images_from_its_own_folder():
    tree("img/a.png", "img/b.png")
    write("set/list.csv", "file,label\n img/b.png ,dog\nimg\\a.png,cat\n")
    assert shades_and_labels("set/list.csv") == {1: "dog", 0: "cat"}


@pytest.mark.parametrize(("cell", "message"), [("gone.png", "cannot read"), ("", "holds no image")])
def test_a_missing_image_is_named_by_line(cell, message):
    tree("a.png")
    images, _ = fitted(table(write("set/list.csv", f"file,label\n{cell},x\na.png,y\n")), "image")
    with refused(f"line 2: .*{message}"):
        len(images.digests)


def test_class_folders_of_texts():
    write("set/neg/1.txt", "\ufeffdull\n")
    write("set/pos/1.txt", "good")
    assert examples(table("set")) == [("dull", "neg"), ("good", "pos")]


def test_images_in_parquet_are_not_held_in_memory():
    generator = np.random.default_rng(0)
    images = [generator.bytes(2**16) for _ in range(200)]
    pq.write_table(pa.table({"image": images, "label": [0, 1] * 100}), "x.parquet")
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        items = inputs(table("x.parquet").take(np.arange(199, -1, -1)), "image")
        assert len(set(items.digests)) == 200
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak + pa.total_allocated_bytes() - before < sum(map(len, images)) / 10
