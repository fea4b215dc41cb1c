import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.data.reading import (
    columns,
    examples,
    fitted,
    inputs,
    numbers,
    refused,
    shades,
    table,
    write,
)
from uqtool.data.sources import Reader

MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3)
LABELS = ["cat", "dog", "cat", "dog"]


def assert_embeddings(data):
    vectors, labels = fitted(table(data), "vector")
    np.testing.assert_array_equal(vectors.matrix, MATRIX, strict=True)
    assert labels == LABELS


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", ">f4"])
@pytest.mark.parametrize("order", "CF")
def test_npy_embeddings(dtype, order):
    np.save("x.npy", MATRIX.astype(dtype, order=order))
    np.testing.assert_array_equal(inputs(table("x.npy"), "vector").matrix, MATRIX, strict=True)


@pytest.mark.parametrize("strings", "US")
def test_npz_embeddings_with_labels(strings):
    np.savez("x.npz", X=MATRIX, y=np.array(LABELS, dtype=strings))
    assert_embeddings("x.npz")


def test_tensors_in_a_file_or_in_memory():
    import torch
    from safetensors.torch import save_file

    features = torch.tensor(MATRIX, dtype=torch.bfloat16, requires_grad=True)
    save_file({"embedding": features, "labels": torch.tensor([0, 1, 0, 1])}, "x.safetensors")
    vectors, labels = fitted(table("x.safetensors"), "vector")
    np.testing.assert_array_equal(vectors.matrix, MATRIX)
    assert labels == ["0", "1", "0", "1"]
    assert_embeddings((features, LABELS))
    assert_embeddings((list(features), LABELS))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_list_column_holds_embeddings(suffix):
    frame = pd.DataFrame({"embedding": MATRIX.tolist(), "label": LABELS})
    frame.to_parquet("x.parquet")
    frame.to_json("x.jsonl", orient="records", lines=True)
    assert_embeddings(f"x.{suffix}")
    part = inputs(table(f"x.{suffix}").take([3, 1]), "vector")
    np.testing.assert_array_equal(part.matrix, MATRIX[[3, 1]])


@pytest.mark.parametrize("first", [[1.0], [], None, [1.0, np.nan], [1.0, None], [1.0, 1e300]])
def test_a_bad_embedding_is_named(first):
    with refused("row 1: "):
        inputs(columns(embedding=[first, [1.0, 2.0], [3.0, 4.0]]), "vector")


@pytest.mark.parametrize(
    "array",
    [np.ones((2, 2, 2)), np.ones((2, 0)), np.float32(1), np.ones(2, complex), np.array([{}, 1])],
)
def test_an_array_that_is_no_table_is_refused(array):
    np.save("x.npy", array)
    with refused(r"x\.npy"):
        table("x.npy")


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors", "parquet"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut off", b"PAR1" + bytes(40) + b"PAR1"])
def test_a_damaged_file_is_named(suffix, content):
    with refused(f"x.{suffix} (is not whole|does not hold)"):
        table(write(f"x.{suffix}", content))


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.string_view(), "category"])
def test_parquet_text_of_every_type(kind):
    if kind == pa.string_view() and int(pa.__version__.partition(".")[0]) < 21:
        pytest.skip("this pyarrow cannot write the file")
    cells = pa.array(["good", "dull"])
    cells = cells.dictionary_encode() if kind == "category" else pa.array(["good", "dull"], kind)
    pq.write_table(pa.table({"body": cells, "label": cells}), "x.parquet", row_group_size=1)
    assert examples(table("x.parquet")) == [("good", "good"), ("dull", "dull")]


@pytest.mark.parametrize("rows", [[], [0, 4], [4, 0, 2, 2, 1]])
def test_rows_are_selected_across_chunks(rows):
    chunked = columns(x=pa.chunked_array([[0, 1], [], [2], [3, 4]]))
    assert chunked.take(rows).column("x").to_pylist() == rows


def test_the_index_of_a_saved_frame_is_no_feature():
    pd.DataFrame({"x": [1, 2, 3], "y": [0.5] * 3}, index=[7, 3, 4]).to_parquet("x.parquet")
    assert numbers(table("x.parquet")) == ([[1], [2], [3]], [[0.5]] * 3)


@pytest.mark.parametrize(
    "data",
    [
        (MATRIX, np.array(LABELS)),
        (MATRIX.tolist(), pd.Series(LABELS, dtype="category")),
        (MATRIX, pd.DataFrame({"kind": LABELS})),
        {"embedding": MATRIX, "label": LABELS},
        pd.DataFrame({"embedding": list(MATRIX), "label": LABELS}),
        pa.table({"embedding": list(MATRIX), "label": LABELS}),
        [{"embedding": row, "label": label} for row, label in zip(MATRIX, LABELS, strict=True)],
    ],
)
def test_embeddings_in_memory(data):
    assert_embeddings(data)


def test_a_frame_with_its_targets_apart():
    frame = pd.DataFrame({"x": pd.array([1, None, 3, 5]), "town": LABELS}, index=[9, 8, 7, 6])
    features, targets = numbers(table((frame, MATRIX[:, :2])))
    assert features == [[1, 0, 1], [0, 1, 1], [3, 0, 1], [5, 0, 1]]  # so few share no value
    assert targets == MATRIX[:, :2].tolist()


def test_texts_and_images_in_memory():
    assert examples(table((["good", "dull"], [1, 0]))) == [("good", "1"), ("dull", "0")]
    images, _ = fitted(table(([Image.new("L", (2, 2), s) for s in (5, 9)], [1, 0])), "image")
    assert shades(images) == [5, 9]


def test_splits_in_memory():
    source = Reader().open({"train": (MATRIX, LABELS), "val": (MATRIX[:2], LABELS[:2])})
    assert {name: len(read()) for name, read in source.splits.items()} == {
        "train": 4,
        "validation": 2,
    }


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((MATRIX, LABELS[:3]), "same rows"),
        (([[1, 2], [3], [4, 5]], [0, 1, 0]), "row 2: .*1 numbers"),
        (([np.ones((2, 2))], [0]), "row 1 holds an array of shape"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "two columns are named 'x'"),
        (pd.DataFrame(), "no rows"),
        (7, "is a int"),
    ],
)
def test_bad_data_in_memory_is_refused(data, message):
    with refused(message):
        fitted(table(data), "vector")
