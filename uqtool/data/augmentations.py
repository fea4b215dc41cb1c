"""Damaged copies of fitting rows, from which a second head learns to read corrupted inputs.

No kind here may be one of `corruptions.py`, which reports score.
"""

import random
import zlib
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from uqtool.data.inputs import Items, digest_all

STRENGTHS = (0.2, 0.4, 0.6, 0.8, 1.0)
VERSION = b"/damage-2/"  # cached features go by it
KINDS_A_COPY = 2
LARGEST_SIDE = 448  # the shorter; a model would shrink finer damage away, and it is slow to make
MOST_WORDS_CHANGED = 0.3

Damage = Callable[[Any, float, random.Random], Any]  # an input, a strength and a random generator
Sound = tuple[Any, int]


class Copies(NamedTuple):
    items: Items
    kinds: list[list[int]]  # of damage in each, by number


def _numpy_rng(rng: random.Random) -> np.random.Generator:
    return np.random.default_rng(rng.getrandbits(32))


def _from_pixels(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8))


def _coarse_size(image: Image.Image, strength: float) -> tuple[int, int]:
    share = 1 / (1 + 3 * strength * max(1, min(image.size) / 64))
    return max(1, round(image.width * share)), max(1, round(image.height * share))


def _pixelate(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    coarse = image.resize(_coarse_size(image, strength), Image.Resampling.BOX)
    return coarse.resize(image.size, Image.Resampling.NEAREST)


def _resample(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    coarse = image.resize(_coarse_size(image, strength), Image.Resampling.BILINEAR)
    return coarse.resize(image.size, Image.Resampling.BILINEAR)


def _speckle(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    pixels = np.asarray(image)
    gains = 1 + strength * (_numpy_rng(rng).random(pixels.shape, np.float32) - 0.5)
    return _from_pixels(pixels * gains)


def _dither(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    palette = image.quantize(round(2 ** (6 - 4 * strength)), Image.Quantize.FASTOCTREE)
    return image.quantize(palette=palette, dither=Image.Dither.FLOYDSTEINBERG).convert("RGB")


def _brightness(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(4 ** (strength * rng.choice((-1, 1))))


def _haze(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    grey = rng.randint(20, 235)
    colour = tuple(grey + rng.randint(-20, 20) for _ in range(3))
    return Image.blend(image, Image.new("RGB", image.size, colour), 0.85 * strength)


def _posterise(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    return ImageOps.posterize(image, round(6 - 5 * strength))


def _cover(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    side, covered = round(0.6 * strength * min(image.size)), image.copy()
    left, top = (rng.randint(0, each - side) for each in image.size)
    covered.paste(tuple(rng.choices(range(256), k=3)), (left, top, left + side, top + side))
    return covered


def _rotate(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    return image.rotate(40 * strength * rng.choice((-1, 1)), Image.Resampling.BILINEAR)


def _zoom(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    width, height = ((1 - 0.4 * strength) * side for side in image.size)
    left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
    box = left, top, min(left + width, image.width), min(top + height, image.height)
    return image.resize(image.size, Image.Resampling.BILINEAR, box)


def _colour_cast(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    gains = np.array([3 ** (strength * rng.uniform(-1, 1)) for _ in range(3)], np.float32)
    return _from_pixels(np.asarray(image) * gains)


def _saturate(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    return ImageEnhance.Color(image).enhance(1 + strength * rng.choice((-1, 3)))


def _sharpen(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    return ImageEnhance.Sharpness(image).enhance(1 + 8 * strength)


def _stripes(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    down, across = np.indices((image.height, image.width), np.float32) / min(image.size)
    angle, cycles = rng.uniform(0, np.pi), rng.uniform(2, 16)
    wave = np.sin(2 * np.pi * (cycles * (down * np.sin(angle) + across * np.cos(angle)) + angle))
    heights = 40 * strength * _numpy_rng(rng).uniform(0.3, 1, 3)
    return _from_pixels(np.asarray(image) + wave[..., None] * heights)


def _hiss(sound: Sound, strength: float, rng: random.Random) -> Sound:
    samples, rate = sound
    noise = _numpy_rng(rng).standard_normal(len(samples), np.float32)
    return samples + noise * samples.std() * 100 ** (strength - 1), rate


def _clip(sound: Sound, strength: float, rng: random.Random) -> Sound:
    samples, rate = sound
    limit = np.abs(samples).max() * 50**-strength
    return samples.clip(-limit, limit), rate


def _silence(sound: Sound, strength: float, rng: random.Random) -> Sound:
    samples, length = sound[0].copy(), int(0.5 * strength * len(sound[0]))
    start = rng.randint(0, len(samples) - length)
    samples[start : start + length] = 0
    return samples, sound[1]


def _words(text: str) -> tuple[list[str], str]:
    """Return the words and their separator. In a script without spaces, they are characters."""
    words = text.split()
    return (words, " ") if text.isascii() or len(words) > len(text) / 12 else (list(text), "")


def _text_kinds(known: Iterable[str]) -> dict[str, Damage]:
    # By consistent hashing, a fold or another round mostly draws the words that are in the cache.
    ring = sorted(
        (zlib.crc32(f"{count}{word}".encode(errors="replace")), word)
        for word, total in Counter(known).items()
        for count in range(total)
    ) or [(0, "")]

    def random_word(rng: random.Random) -> str:
        return ring[bisect(ring, (rng.getrandbits(32), "")) % len(ring)][1]

    def split(word: str, rng: random.Random) -> str:
        at = rng.randint(1, max(len(word) - 1, 1))
        return f"{word[:at]} {word[at:]}".rstrip()

    def kind(edit: Callable[[str, str, random.Random], str]) -> Damage:
        def one(text: str, strength: float, rng: random.Random) -> str:
            words, space = _words(text)
            edited = (
                edit(space, word, rng)
                if rng.random() < MOST_WORDS_CHANGED * strength
                else space + word
                for word in words
            )
            return "".join(edited).strip() or text

        return lambda texts, *how: tuple(one(text, *how) for text in texts)

    return {
        "drop": kind(lambda space, word, rng: ""),
        "replace": kind(lambda space, word, rng: space + random_word(rng)),
        "insert": kind(lambda space, word, rng: space + word + space + random_word(rng)),
        "split": kind(lambda space, word, rng: space + split(word, rng)),
        "join": kind(lambda space, word, rng: word),
        "cut": kind(
            lambda space, word, rng: space + word[: round(rng.uniform(0.5, 0.8) * len(word))]
        ),
    }


_KINDS: dict[str, tuple[Damage, ...]] = {
    "image": (
        *(_pixelate, _resample, _speckle, _dither, _brightness, _haze, _posterise),
        *(_cover, _rotate, _zoom, _colour_cast, _saturate, _sharpen, _stripes),
    ),
    "audio": (_hiss, _clip, _silence),
}


def damaged(items: Items, rows: Sequence[int], without: Collection[str] = ()) -> Copies:
    """Return a copy of each of these rows, the same on every run. A row may be named again.

    `without` names kinds to leave out, as a measurement of unfamiliar damage must.
    """
    keys, made = [], dict.fromkeys(rows, 0)
    for row in rows:
        keys.append(items.digests[row] + VERSION + str(made[row]).encode())
        made[row] += 1
    if items.modality == "text":
        kinds = _text_kinds(w for row in made for text in items[row] for w in _words(text)[0])
    else:
        kinds = {each.__name__[1:]: each for each in _KINDS[items.modality]}

    def plan(key: bytes) -> tuple[list[str], random.Random]:
        rng = random.Random(key)
        order = rng.sample([*kinds], len(kinds))
        return [name for name in order if name not in without][:KINDS_A_COPY], rng

    def raw(position: int) -> Any:
        (names, rng), copy = plan(keys[position]), items[rows[position]]
        if items.modality == "image" and min(copy.size) > LARGEST_SIDE:
            copy = ImageOps.cover(copy, (LARGEST_SIDE, LARGEST_SIDE))
        for name in names:
            copy = kinds[name](copy, rng.choice(STRENGTHS), rng)
        return copy

    copies = Items(items.modality, len(rows), raw, lambda position: items.where(rows[position]))
    if items.modality != "text":  # a cached row then needs no decoding
        vars(copies)["digests"] = digest_all(key + "+".join(plan(key)[0]).encode() for key in keys)
    return Copies(copies, [[*map([*kinds].index, plan(key)[0])] for key in keys])
