"""The built-in `digits`: scikit-learn's handwritten digits, and photo patches as outliers."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from uqtool.data.table import Table

SIDE = 8
PATCHES = 300
PATCH_SIDE = 64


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
