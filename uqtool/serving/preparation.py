"""How to prepare texts and images without torch, each checked against the model's own way."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from uqtool.backbones.preprocessing import ImagePreprocessor, TextPreprocessor

FILTERS = ("BILINEAR", "BICUBIC", "LANCZOS", "NEAREST")
PROBE_SIZES = ((203, 117), (90, 161))
LARGEST_ERROR = 0.5  # in pixel levels of 255, on average


def tokenizer_file(preprocessor: TextPreprocessor, columns: int) -> bytes | None:
    """Return a `tokenizers` file that cuts and pads as uqtool does, if there can be one."""
    from tokenizers import Tokenizer, normalizers

    source = preprocessor.tokenizer
    if preprocessor.template is not None or not hasattr(source, "backend_tokenizer"):
        return None
    tokenizer = Tokenizer.from_str(source.backend_tokenizer.to_str())
    if preprocessor.lower_case:
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.enable_truncation(preprocessor.max_length, direction=source.truncation_side)
    side = "left" if preprocessor.padding == "left" else "right"
    tokenizer.enable_padding(direction=side, pad_id=source.pad_token_id, pad_token=source.pad_token)
    texts = [text for (text,) in preprocessor.probes()]
    texts += ["Très BIEN, 42!", "barn " * min(preprocessor.max_length, 10_000)]
    rows = [(preprocessor.prefix + text, text)[:columns] for text in texts]
    found = tokenizer.encode_batch([row if columns > 1 else row[0] for row in rows])
    expected = preprocessor([(text,) * columns for text in texts])["input_ids"].tolist()
    return tokenizer.to_str().encode() if [each.ids for each in found] == expected else None


def image_steps(preprocessor: ImagePreprocessor) -> dict[str, Any] | None:
    """Return the plain resize, crop and scaling that give the model's pixels, if any do."""
    noise = np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8)
    side = preprocessor([Image.fromarray(noise)])["pixel_values"].shape[-1]
    # Libraries round a crop differently, which shows only at one width in four.
    sizes = [*PROBE_SIZES, *((side + extra, side) for extra in range(1, 7))]
    images = [Image.fromarray(noise).resize(size) for size in sizes]
    expected = [preprocessor([image])["pixel_values"][0].numpy() for image in images]
    if len({each.shape for each in expected}) > 1:
        return None
    black, white = (each.flatten().numpy() for each in preprocessor.pixel_range())
    crop, level = expected[0].shape[:0:-1], np.abs(white - black).mean() / 255
    shared = {"mode": "L" if preprocessor.grey else "RGB", "crop": list(crop)}
    shared |= {"scale": ((white - black) / 255).tolist(), "offset": black.tolist()}

    def error(steps: dict[str, Any]) -> float:
        pairs = zip(images, expected, strict=True)
        return max(np.abs(prepare_image(image, steps) - x).mean() for image, x in pairs) / level

    choices = itertools.product(_sizes(preprocessor.settings, crop), FILTERS, (0, 0.25))
    best = min(
        (
            shared | {"resize": size, "filter": name, "crop_bias": bias}
            for size, name, bias in choices
        ),
        key=error,
    )
    return best if error(best) <= LARGEST_ERROR else None


def prepare_image(image: Image.Image, steps: dict[str, Any]) -> np.ndarray:
    """`resize` is the shorter side, or both. `crop_bias` settles a crop on half pixels."""
    size = steps["resize"]
    if isinstance(size, int):
        size = [size * side // min(image.size) for side in image.size]
    resized = image.convert(steps["mode"]).resize(size, Image.Resampling[steps["filter"]])
    left, top = (
        round((a - b) / 2 - steps["crop_bias"]) for a, b in zip(size, steps["crop"], strict=True)
    )
    cropped = resized.crop((left, top, left + steps["crop"][0], top + steps["crop"][1]))
    pixels = np.atleast_3d(np.asarray(cropped)) * steps["scale"] + steps["offset"]
    return pixels.transpose(2, 0, 1).astype(np.float32)


def _sizes(settings: dict[str, Any], crop: tuple[int, ...]) -> Iterator[int | list[int]]:
    size = settings.get("size")
    stated = [x for x in (size.values() if isinstance(size, dict) else ()) if isinstance(x, int)]
    widened = [math.floor(side / (settings.get("crop_pct") or 1)) for side in crop]
    yield from dict.fromkeys([min(crop), min(widened), *stated])
    yield from (list(crop), widened)
    if isinstance(size, dict) and size.get("height") and size.get("width"):
        yield [size["width"], size["height"]]
