"""Damaged copies of fitting rows, from which a head learns how far to trust a strange input.

No kind here may be one of `corruptions.py`, which reports score.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from uqtool.data.inputs import Items, digest_all

STRENGTHS = (0.2, 0.4, 0.6, 0.8, 1.0)
VERSION = b"/damage-1/"  # cached features go by it
MOST_WORDS_CHANGED = 0.6

Damage = Callable[[Any, float, random.Random], Any]  # an input, a strength and a source of chance


def _pixelate(image: Image.Image, strength: float, chance: random.Random) -> Image.Image:
    share = 1 / (1 + 3 * strength * max(1, min(image.size) / 64))
    small = [max(1, round(side * share)) for side in image.size]
    coarse = image.resize((small[0], small[1]), Image.Resampling.BOX)
    return coarse.resize(image.size, Image.Resampling.NEAREST)


def _brightness(image: Image.Image, strength: float, chance: random.Random) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(4 ** (strength * chance.choice((-1, 1))))


def _cover(image: Image.Image, strength: float, chance: random.Random) -> Image.Image:
    side, covered = round(0.6 * strength * min(image.size)), image.copy()
    left, top = (chance.randint(0, each - side) for each in image.size)
    covered.paste(tuple(chance.choices(range(256), k=3)), (left, top, left + side, top + side))
    return covered


def _rotate(image: Image.Image, strength: float, chance: random.Random) -> Image.Image:
    return image.rotate(40 * strength * chance.choice((-1, 1)), Image.Resampling.BILINEAR)


def _posterise(image: Image.Image, strength: float, chance: random.Random) -> Image.Image:
    return ImageOps.posterize(image, round(6 - 5 * strength))


def _colour_cast(image: Image.Image, strength: float, chance: random.Random) -> Image.Image:
    gains = np.array([3 ** (strength * chance.uniform(-1, 1)) for _ in range(3)], np.float32)
    return Image.fromarray((np.asarray(image) * gains).clip(0, 255).astype(np.uint8))


def _hiss(sound: tuple[Any, int], strength: float, chance: random.Random) -> tuple[Any, int]:
    samples, rate = sound
    noise = np.random.default_rng(chance.getrandbits(32)).standard_normal(len(samples), np.float32)
    return samples + noise * samples.std() * 100 ** (strength - 1), rate


def _clip(sound: tuple[Any, int], strength: float, chance: random.Random) -> tuple[Any, int]:
    samples, rate = sound
    limit = np.abs(samples).max() * 50**-strength
    return samples.clip(-limit, limit), rate


def _silence(sound: tuple[Any, int], strength: float, chance: random.Random) -> tuple[Any, int]:
    samples, length = sound[0].copy(), int(0.5 * strength * len(sound[0]))
    start = chance.randint(0, len(samples) - length)
    samples[start : start + length] = 0
    return samples, sound[1]


def _words(text: str) -> tuple[list[str], str]:
    """Return the words and what joins them. In a script without spaces, they are characters."""
    words = text.split()
    return (words, " ") if text.isascii() or len(words) > len(text) / 12 else (list(text), "")


def _text_kinds(strangers: Sequence[str]) -> list[Damage]:
    def edit(keeps: bool, adds: bool) -> Damage:
        def one(text: str, strength: float, chance: random.Random) -> str:
            words, joint = _words(text)
            edited = []
            for word in words:
                is_hit = chance.random() < MOST_WORDS_CHANGED * strength
                edited += [word] * (keeps or not is_hit)
                edited += [chance.choice(strangers)] if adds and is_hit else []
            return joint.join(edited).strip() or text

        return lambda texts, *how: tuple(one(text, *how) for text in texts)

    return [edit(False, False), edit(False, True), edit(True, True)]  # drop, replace, insert


KINDS: dict[str, list[Damage]] = {
    "image": [_pixelate, _brightness, _cover, _rotate, _posterise, _colour_cast],
    "audio": [_hiss, _clip, _silence],
}


def damaged(items: Items, rows: Sequence[int]) -> Items:
    """Return a copy of each of these rows, the same on every run. A row may be named again."""
    keys, made = [], dict.fromkeys(rows, 0)
    for row in rows:
        keys.append(items.digests[row] + VERSION + str(made[row]).encode())
        made[row] += 1
    if items.modality == "text":
        kinds = _text_kinds([w for row in made for text in items[row] for w in _words(text)[0]])
    else:
        kinds = KINDS[items.modality]

    def raw(position: int) -> Any:
        chance = random.Random(keys[position])
        return chance.choice(kinds)(items[rows[position]], chance.choice(STRENGTHS), chance)

    copies = Items(items.modality, len(rows), raw, lambda position: items.where(rows[position]))
    if items.modality != "text":  # a cached row then needs no decoding
        vars(copies)["digests"] = digest_all(keys)
    return copies
