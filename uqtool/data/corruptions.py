"""Graded damage to images and texts, the same for a given input on every run."""

import io
import random
import string
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from uqtool.data.inputs import Items, digest_all
from uqtool.errors import InputError
from uqtool.messages import listing
from uqtool.options.values import Modality

SEVERITIES = (1, 2, 3, 4, 5)
NOISE_STD = (0.02, 0.04, 0.06, 0.09, 0.13)  # of the full range
BLUR_RADIUS = (0.01, 0.0175, 0.025, 0.035, 0.05)  # of the shorter side
CONTRAST_KEPT = (0.75, 0.5, 0.35, 0.2, 0.1)
JPEG_QUALITY = (80, 60, 40, 20, 10)
TYPO_RATE = (0.05, 0.1, 0.2, 0.35, 0.5)  # of the words


def _noise(image: Image.Image, level: int, seed: int) -> Image.Image:
    pixels = np.asarray(image, dtype=np.float32)
    noise = np.random.default_rng(seed).standard_normal(pixels.shape, dtype=np.float32)
    noisy = pixels + 255 * NOISE_STD[level] * noise
    return Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8))


def _blur(image: Image.Image, level: int, seed: int) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(BLUR_RADIUS[level] * min(image.size)))


def _contrast(image: Image.Image, level: int, seed: int) -> Image.Image:
    return ImageEnhance.Contrast(image).enhance(CONTRAST_KEPT[level])


def _jpeg(image: Image.Image, level: int, seed: int) -> Image.Image:
    image.save(buffer := io.BytesIO(), format="JPEG", quality=JPEG_QUALITY[level])
    return Image.open(buffer).convert("RGB")


def _typos(texts: tuple[str, ...], level: int, seed: int) -> tuple[str, ...]:
    generator = random.Random(seed)

    def mistype(word: str) -> str:
        # Every word draws the same numbers at each level, so higher levels only add typos.
        chance, place, kind = generator.random(), generator.random(), generator.randrange(4)
        letter = generator.choice(string.ascii_lowercase)
        if len(word) < 2 or chance >= TYPO_RATE[level]:
            return word
        at = int(place * (len(word) - 1))
        pair = word[at : at + 2]
        typed = (pair[::-1], pair[0], pair[0] + letter, pair[0] + letter + pair[1])[kind]
        return word[:at] + typed + word[at + 2 :]

    return tuple(" ".join(map(mistype, text.split(" "))) for text in texts)


CORRUPTIONS: dict[Modality, dict[str, Callable[[Any, int, int], Any]]] = {
    "image": {"noise": _noise, "blur": _blur, "contrast": _contrast, "jpeg": _jpeg},
    "text": {"typos": _typos},
}


def corrupted(items: Items, name: str, severity: int) -> Items:
    known = CORRUPTIONS.get(items.modality, {})
    if name not in known or severity not in SEVERITIES:
        raise InputError(
            f"There is no corruption {name!r} of severity {severity} for {items.modality} inputs. "
            + (f"Choose from {listing(known)}, at 1 to 5." if known else "Give shifted data.")
        )
    damage = known[name]

    def raw(position: int) -> Any:
        seed = int.from_bytes(items.digests[position][:8])
        return damage(items[position], severity - 1, seed)

    result = Items(items.modality, len(items), raw, items.where)
    if items.modality == "image":  # a cached row then needs no decoding
        tag = f"/{name}/{severity}".encode()
        vars(result)["digests"] = digest_all(digest + tag for digest in items.digests)
    return result
