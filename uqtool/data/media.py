"""Decoding images and sound."""

import io
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from uqtool.errors import InputError
from uqtool.options.values import Modality

LARGEST_IMAGE = 150_000_000  # pixels
LONGEST_SOUND = 500_000_000  # samples, over all channels
SUFFIXES: dict[Modality, str] = {
    "image": "jpg jpeg jpe jfif png bmp gif tif tiff webp avif ppm pgm",
    "audio": "wav flac ogg mp3 aif aiff opus",
    "text": "txt",
}
_MODALITIES = {suffix: kind for kind, each in SUFFIXES.items() for suffix in each.split()}


class Sound(NamedTuple):
    samples: NDArray[np.float32]  # one channel
    rate: int


def modality_of(file_name: str) -> Modality | None:
    _, dot, suffix = file_name.strip().lower().rpartition(".")
    return _MODALITIES.get(suffix) if dot else None


def decode_image(source: Any, where: str) -> Image.Image:
    """Return an upright RGB image from a path, encoded bytes, an array or a PIL image."""
    try:
        if isinstance(source, Image.Image):
            return _upright_rgb(source)
        if isinstance(source, np.ndarray):
            return _upright_rgb(Image.fromarray(source))
        with _open(source, where, "a PIL image, a uint8 array (height, width, channels)") as file:
            return _upright_rgb(Image.open(file))
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{where} has over {LARGEST_IMAGE:,} pixels. Scale it down.") from error
    except (OSError, SyntaxError, TypeError, ValueError, struct.error) as error:
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(
            f"{where} is not a whole image ({cause}). Replace or remove it."
        ) from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    if image.width * image.height > LARGEST_IMAGE:
        raise Image.DecompressionBombError
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        # `convert` would clip these depths at 255 and leave the picture white or black.
        pixels: NDArray[Any] = np.nan_to_num(np.asarray(image, dtype=np.float32))
        unit = image.mode == "F" and pixels.max() <= 1
        deep = image.mode.startswith("I;16") or pixels.max() > 255
        pixels = pixels * 255 if unit else pixels / 257 if deep else pixels
        image = Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def decode_sound(source: Any, where: str) -> Sound:
    """Return one channel from a path, encoded bytes or a pair (samples, rate)."""
    if isinstance(source, Mapping) and {"array", "sampling_rate"} <= source.keys():
        source = (source["array"], source["sampling_rate"])
    samples, rate = _given_sound(*source) if isinstance(source, tuple) else _read(source, where)
    if not samples.size:
        raise InputError(f"{where} holds no sound. Replace or remove it.")
    return Sound(samples.mean(axis=1) if samples.ndim == 2 else samples, rate)


def _given_sound(values: Any, rate: int) -> tuple[NDArray[np.float32], int]:
    samples = np.asarray(values)
    if samples.dtype.kind == "i":  # PCM, as scipy reads it
        samples = samples / -float(np.iinfo(samples.dtype).min)
    # Libraries disagree on which axis is time, but there are always fewer channels.
    if samples.ndim == 2 and len(samples) < samples.shape[1]:
        samples = samples.T
    return samples.astype(np.float32), int(rate)


def _read(source: Any, where: str) -> tuple[NDArray[np.float32], int]:
    import soundfile

    try:
        with (
            _open(source, where, "a pair (samples, rate)") as file,
            soundfile.SoundFile(file) as sound,
        ):
            if sound.frames * sound.channels > LONGEST_SOUND:
                raise InputError(f"{where} has over {LONGEST_SOUND:,} samples. Cut it into clips.")
            return sound.read(dtype="float32", always_2d=True), sound.samplerate
    except soundfile.SoundFileError as error:
        cause = getattr(error, "error_string", error)
        raise InputError(
            f"{where} is not a whole sound file ({cause}). Replace or remove it."
        ) from error


def _open(source: Any, where: str, in_memory: str) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not isinstance(source, Path):
        raise InputError(f"{where} is a {type(source).__name__}. Give {in_memory} or a path.")
    try:
        return source.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {source} ({error.strerror}). Check the path.") from error
