"""Damage to images that neither a fit nor `--corrupt` uses, and that informed no choice."""

from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy import ndimage

from uqtool.data.inputs import Items, items_in_memory

Chance = np.random.Generator
STRENGTHS = (0.5, 1.0)


def _impulses(pixels: np.ndarray, strength: float, chance: Chance) -> np.ndarray:
    is_hit = chance.random(pixels.shape) < 0.05 * strength
    return np.where(is_hit, 255 * chance.integers(2, size=pixels.shape), pixels)


def _motion(pixels: np.ndarray, strength: float, chance: Chance) -> np.ndarray:
    return ndimage.uniform_filter1d(pixels, round(0.2 * strength * len(pixels)), chance.integers(2))


def _fog(pixels: np.ndarray, strength: float, chance: Chance) -> np.ndarray:
    cloud = ndimage.gaussian_filter(chance.random(pixels.shape[:2]), len(pixels) / 8)
    cloud = 0.9 * strength * (cloud - cloud.min()) / np.ptp(cloud)
    return pixels + cloud[..., None] * (255 - pixels)


def _warp(pixels: np.ndarray, strength: float, chance: Chance) -> np.ndarray:
    side = len(pixels)
    moves = ndimage.gaussian_filter(chance.normal(size=(2, *pixels.shape[:2])), (0, 3, 3))
    places = np.indices(pixels.shape).astype(float)
    places[:2] += (0.04 * strength * side * moves / moves.std())[..., None]
    return ndimage.map_coordinates(pixels, places, order=1, mode="nearest")


KINDS: tuple[Callable[[np.ndarray, float, Chance], np.ndarray], ...] = (
    _impulses,
    _motion,
    _fog,
    _warp,
)


def otherwise_damaged(items: Items) -> list[Items]:
    """Return a copy of the images for each kind and strength."""
    chance = np.random.default_rng(0)
    clean = [np.asarray(items[row], float) for row in range(len(items))]
    return [
        items_in_memory(
            [Image.fromarray(kind(x, strength, chance).round().astype(np.uint8)) for x in clean],
            "image",
        )
        for kind in KINDS
        for strength in STRENGTHS
    ]
