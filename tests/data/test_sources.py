import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.reading import examples, fitted, grey, inputs, refused, shades, table, write
from uqtool.data.guessing import guess_input_columns, guess_label_columns
from uqtool.data.sources import Reader

SHARED = Path(__file__).parents[3] / "shared" / "data"


def reviews(name, rows=1):
    return write(name, "text,label\n" + "good,pos\n" * rows)


def parquet(name, **cells):
    pq.write_table(pa.table(cells), write(name, ""))


def sizes(data):
    return {name: len(read()) for name, read in Reader().open(data).splits.items()}


def test_a_folder_of_split_files():
    for rows, name in enumerate(["Train.CSV", "dev.csv", "test.csv", "all.csv"], start=1):
        reviews(f"set/{name}", rows)
    assert sizes("set") == {"train": 1, "validation": 2, "test": 3}
    assert len(table("set")) == 3
    assert len(table("set:val")) == 2
    assert len(table("set:all")) == 4
    with refused("no split 'extra'. Its splits are"):
        table("set:extra")


@pytest.mark.parametrize(
    "pattern",
    ["train-0000{}-of-00002", "data/train-0000{}-of-00002", "train/000{}", "part-0000{}-a1.snappy"],
)
def test_parquet_shards_are_one_split_in_order(pattern):
    for shard in (1, 0):
        parquet(f"set/{pattern.format(shard)}.parquet", text=[f"text {shard}"], label=[shard])
    assert examples(table("set")) == [("text 0", "0"), ("text 1", "1")]


def test_shards_that_disagree_are_named():
    parquet("set/train-0.parquet", text=["a"])
    parquet("set/train-1.parquet", body=["a"])
    with refused("train-1.parquet has other columns"):
        table("set")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.csv", "b.csv"], "several tables"),
        (["test.csv", "test.tsv"], "all look like one split"),
        (["train/a.csv", "val/a.csv", "dev/a.csv"], "two names mean the split validation"),
        (["train.csv", "other.csv"], "no test split. Name one"),
        (["notes.pdf"], "only notes.pdf"),
        (["state.json"], "not a whole saved data set"),
        (["uqtool.json"], "is a checkpoint or a report"),
    ],
)
def test_a_doubtful_folder_is_refused(files, message):
    for name in files:
        reviews(f"set/{name}")
    with refused(message):
        table("set")


@pytest.mark.parametrize(
    "place", ["missing.csv", "folder/missing.csv", "", "~$book.xlsx", "a" * 300]
)
def test_a_wrong_path_is_named(place):
    with refused("There is no data at|cannot be read"):
        table(place)


def test_an_unknown_format_lists_the_known_ones():
    with refused(r"does not read \.xls\. Save it as one of .*\.xlsx"):
        table(write("old.xls", ""))


def test_a_file_that_cannot_be_read_is_named():
    source = Reader().open(path := reviews("data.csv"))
    path.unlink()
    with refused("cannot be read.*data.csv"):
        source.scored_table()


def test_a_short_name_prefers_the_data_folder(monkeypatch):
    reviews("store/svhn/test.csv", 3)
    write("svhn/uqtool.json", "{}")
    monkeypatch.setenv("UQTOOL_DATA", "store")
    assert sizes("svhn") == {"test": 3}


def test_the_address_opens_the_same_rows_from_elsewhere(monkeypatch):
    reviews("set/train.csv", 2)
    reviews("set/test.csv")
    address = Reader().open("set:train").address
    monkeypatch.chdir("set")
    assert sizes(address) == {"train": 2}


def test_datasets_saved_exported_or_in_memory():
    import datasets

    features = {"img": datasets.Image(), "kind": datasets.ClassLabel(names=["dog", "cat"])}
    cells = {"img": [{"bytes": grey(s), "path": None} for s in (5, 7, 9)], "kind": [1, 0, 0]}
    rows = datasets.Dataset.from_dict(cells, datasets.Features(features)).select([2, 0])
    rows.save_to_disk("one")
    rows.to_parquet("one.parquet")
    datasets.DatasetDict(train=rows.select([0]), test=rows).save_to_disk("both")

    for data in (rows, "one", "one.parquet", "both"):
        images, labels = fitted(table(data), "image")
        assert (shades(images), labels) == ([9, 5], ["dog", "cat"])


def test_a_translation_column_becomes_one_column_a_language():
    import datasets

    features = datasets.Features(translation=datasets.Translation(["de", "en"]))
    rows = datasets.Dataset.from_dict({"translation": [{"de": "ja", "en": "yes"}]}, features)
    assert table(rows).arrow.to_pydict() == {"de": ["ja"], "en": ["yes"]}


VALUE = {"_type": "Value", "dtype": "int64"}


@pytest.mark.parametrize(
    ("cell", "feature"),
    [
        ([[1]], [[VALUE]]),  # as `datasets` wrote lists before version 4
        ([[1]], {"_type": "Sequence", "feature": [VALUE]}),
        ({"names": 1}, {"names": VALUE}),
    ],
)
def test_nested_columns_from_the_hub_declare_no_classes(cell, feature):
    metadata = {"huggingface": json.dumps({"info": {"features": {"x": feature}}})}
    pq.write_table(pa.table({"x": [cell]}, metadata=metadata), "x.parquet")

    rows = table("x.parquet")

    assert rows.cell("x", 0) == cell and rows.class_names == rows.item_names == {}


def test_digits_are_built_in():
    assert sizes("digits") == {"train": 1198, "test": 599, "photos": 300}
    images, labels = fitted(table("digits"), "image")
    assert (images[0].size, labels[:3]) == ((8, 8), ["0", "3", "6"])


@pytest.mark.shared
@pytest.mark.parametrize(
    ("name", "modality", "expected"),
    [
        ("cifar10", "image", ["img", "label"]),
        ("cifar100", "image", ["img", "fine_label"]),
        ("svhn", "image", ["image", "label"]),
        ("clinc150", "text", ["text", "intent"]),
        ("sst2", "text", ["sentence", "label"]),
        ("tweeteval", "text", ["text", "label"]),
    ],
)
def test_real_data_sets_need_no_options(name, modality, expected):
    rows = table(SHARED / name)
    labels = guess_label_columns(rows, [])
    assert guess_input_columns(rows, modality, labels) + labels == expected
    assert len(inputs(rows, modality, labels).digests) == len(fitted(rows, modality)[1])


@pytest.mark.shared
@pytest.mark.parametrize("name", ["concrete", "energy", "power", "wine", "yacht"])
def test_real_tables_read_as_numpy_reads_them(name):

    path = SHARED / "uci" / f"{name}.csv"
    expected = np.loadtxt(path, delimiter=",", skiprows=1)[:, :-1]
    rows = table(path)
    np.testing.assert_array_equal(inputs(rows, "table", rows.columns[-1:]).matrix, expected)
