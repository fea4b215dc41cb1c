"""Data sets by name: those on the Hub, and the built-in `digits`."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from uqtool.data.names import split_name
from uqtool.data.readers.arrow import from_dataset, read_parquet
from uqtool.data.table import Table
from uqtool.errors import InputError, cause_of, known_fix
from uqtool.messages import listing
from uqtool.storage.places import SHORT_NAMES, HubDataset

ANSWER_SECONDS = 10

SIDE = 8
PATCHES = 300
PATCH_SIDE = 64


def hub_splits(name: str, only: str | None = None) -> dict[str, Callable[[], Table]]:
    """`name` is a short name, `owner/name` or `owner/name/configuration`.

    If the split `only` is there, the others are not fetched.
    """
    parts = name.split("/")
    wanted = SHORT_NAMES.get(name) or HubDataset("/".join(parts[:2]), *parts[2:3])
    if wanted.split_file is not None:
        return {each: partial(_read_file, name, wanted, each) for each in ("train", "test")}
    with _fetching(name, wanted) as is_online:
        only = only and ("test" if only == wanted.ood_label else split_name(only))
        splits = _load_dataset(wanted, only, is_online)

    tables: dict[str, Callable[[], Table]] = {
        split: partial(from_dataset, f"{name}:{split}", rows) for split, rows in splits.items()
    }
    if (label := wanted.ood_label) is None:
        return tables
    known = {split: partial(_with_label, read, label, False) for split, read in tables.items()}
    outliers = (
        {label: partial(_with_label, tables["test"], label, True)} if "test" in tables else {}
    )
    return {**known, **outliers}


def _load_dataset(wanted: HubDataset, only: str | None, is_online: bool) -> Any:
    import datasets

    was_offline = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = was_offline or not is_online  # no argument says this
    try:
        one = only and _one_split(wanted, only)
        return one or datasets.load_dataset(wanted.id, wanted.configuration)
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def _one_split(wanted: HubDataset, split: str) -> Any:
    """`load_dataset` prepares every split. One alone needs a cache that nothing takes for all."""
    import datasets

    folder = Path(datasets.config.HF_DATASETS_CACHE, "uqtool-splits", quote(split, safe=""))
    try:
        builder = datasets.load_dataset_builder(
            wanted.id, wanted.configuration, cache_dir=str(folder)
        )
    except Exception:
        if datasets.config.HF_HUB_OFFLINE:
            return None  # the whole set may be in the cache
        raise
    if files := builder.config.data_files:  # a builder from the cache has none
        kept = {name: each for name, each in files.items() if split_name(name) == split}
        if not kept:
            raise InputError(
                f"{wanted.id} has no split {split!r}. Its splits are {listing(files)}."
            )
        builder.config.data_files = type(files)(kept)
    builder.download_and_prepare(verification_mode="no_checks")
    return builder.as_dataset()


def _read_file(name: str, wanted: HubDataset, split: str) -> Table:
    from huggingface_hub import hf_hub_download

    file = str(wanted.split_file).format(split)
    with _fetching(name, wanted) as is_online:
        path = hf_hub_download(wanted.id, file, repo_type="dataset", local_files_only=not is_online)
    return replace(read_parquet([Path(path)]), name=f"{name}:{split}")


@contextmanager
def _fetching(name: str, wanted: HubDataset) -> Iterator[bool]:
    """Yield whether the Hub answers, and turn a failure into an error that says what to do."""
    silence = _why_silent(wanted)
    try:
        yield silence is None
    except InputError:
        raise
    except Exception as error:  # the client has a different type for each way a request can fail
        cause = f"the Hub does not answer: {cause_of(silence)}" if silence else cause_of(error)
        fix = known_fix(silence or error) or (
            f"Put its files in $UQTOOL_DATA/{name}/ (such as test.parquet), or run where the Hub "
            "can be reached."
            if name in SHORT_NAMES
            else "Check the path or the id (owner/name or owner/name/configuration), and that "
            "the Hub can be reached."
        )
        raise InputError(
            f"{name} is no local file or folder, and the Hub data set {wanted.id} could not be "
            f"loaded ({cause}). {fix}"
        ) from error


def _why_silent(wanted: HubDataset) -> Exception | None:
    """Ask the Hub once: a download would retry for a minute, even with the data in the cache."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        info = hf_hub_url(wanted.id, "README.md", repo_type="dataset")
        get_hf_file_metadata(info, timeout=ANSWER_SECONDS)
    except HFValidationError:
        pass  # loading will say what is wrong
    except Exception as error:
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else 500
        return error if status == 429 or status >= 500 else None
    return None


def _with_label(read: Callable[[], Table], label: str, wanted: bool) -> Table:
    table = read()
    column, names = next(iter(table.class_names.items()))
    return table.take((table.column(column).to_numpy() == names.index(label)) == wanted)


def digits_splits() -> dict[str, Callable[[], Table]]:
    return {"train": lambda: _digits("train"), "test": lambda: _digits("test"), "photos": _photos}


def _digits(split: str) -> Table:
    from sklearn.datasets import load_digits

    digits = load_digits()
    wanted = (np.arange(len(digits.target)) % 3 == 0) == (split == "test")
    pixels = (digits.images[wanted] * 255 / 16).round().astype(np.uint8)
    return _table(split, pixels, label=digits.target[wanted])


def _photos() -> Table:
    from sklearn.datasets import load_sample_images

    photos = [Image.fromarray(photo).convert("L") for photo in load_sample_images().images]
    generator = np.random.default_rng(0)
    patches = []
    for index in range(PATCHES):
        photo = photos[index % len(photos)]
        left, top = (int(generator.integers(side - PATCH_SIDE)) for side in photo.size)
        patch = photo.crop((left, top, left + PATCH_SIDE, top + PATCH_SIDE))
        patches.append(np.asarray(patch.resize((SIDE, SIDE))))
    return _table("photos", np.stack(patches))


def _table(split: str, pixels: NDArray[np.uint8], **columns: Any) -> Table:
    images = []
    for image in pixels:
        Image.fromarray(image).save(buffer := io.BytesIO(), format="PNG")
        images.append(buffer.getvalue())
    vectors = list(pixels.reshape(len(pixels), -1).astype(np.float32))
    arrow = pa.table({"image": images, "pixels": vectors, **columns})
    names = {column: [str(digit) for digit in range(10)] for column in columns}
    return Table.of(f"digits:{split}", arrow, media={"image": "image"}, class_names=names)
