"""Images and sound: finding the files that a table names, and decoding them."""

import io
import os
import re
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from uqtool.data.labels import cell_text
from uqtool.data.names import SPLIT_NAMES, is_hidden
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import listing, note
from uqtool.options.values import Modality

LARGEST_IMAGE = 150_000_000  # pixels
LONGEST_SOUND = 500_000_000  # samples, over all channels
SUFFIXES: dict[Modality, str] = {
    "image": "jpg jpeg jpe jfif png bmp gif tif tiff webp avif ppm pgm",
    "audio": "wav flac ogg mp3 aif aiff opus",
    "text": "txt",
}
_MODALITIES = {suffix: kind for kind, each in SUFFIXES.items() for suffix in each.split()}

DEEPEST = 3  # folders below the table's
MOST_ENTRIES = 5_000_000
SAMPLE_CELLS = 9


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


class NamedFiles:
    """A cell is a path from the table's folder or, failing that, the end of one."""

    def __init__(self, table: Table, modality: Modality) -> None:
        self.table, self.modality = table, modality

    def named_by(self, column: str) -> bool:
        if self.table.type(column).num_fields:
            return False
        cells = [self.table.cell(column, row) for row in range(min(len(self.table), SAMPLE_CELLS))]
        names = {name for cell in cells if (name := cell_text(cell))}
        # Classes recur, and a few of them may well be the names of files.
        found = [name for name in names if self._candidates(name)]
        return (
            2 * len(found) > len(cells)
            and len(self.table.column(column).unique()) > len(self.table) / 20
        )

    def find(self, cell: str, where: str) -> Path:
        direct = self.table.folder / cell.strip().replace("\\", "/")
        if os.path.isfile(direct) or not (found := self._candidates(cell)):  # noqa: PTH113
            return direct
        if len(found) > 1:
            raise InputError(
                f"{where}: {cell!r} could mean {listing(found, 3)}. Write its folder and its "
                "extension in the cell."
            )
        top = found[0].relative_to(self.table.folder).parts[:-1][:1]
        note(
            f"{self.table.name}: its files were found by their names.",
            cells=f"The first is in {self.table.folder.joinpath(*top)}.",
        )
        return found[0]

    def _candidates(self, cell: str) -> Sequence[Path]:
        *folders, name = cell.strip().replace("\\", "/").split("/")
        found = self._index.get(name) or self._index.get(_unpadded(name)) or []
        return [file for file in found if [*file.parts[-len(folders) - 1 : -1]] == folders]

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        """Every split may have a 1.jpg, so train.csv looks only in a folder of its own split."""
        files = [] if self.table.file is None else self._files()
        own = _splits_in(self.table.file.stem if self.table.file else "")
        is_own = {
            folder: bool(own & _splits_in(str(folder.relative_to(self.table.folder))))
            for folder in {file.parent for file in files}
        }
        index = defaultdict(list)
        for file in [file for file in files if is_own[file.parent]] or files:
            for key in {file.name, file.stem, _unpadded(file.stem)}:
                index[key].append(file)
        return index

    def _files(self) -> list[Path]:
        files, entries = [], 0
        for place, folders, names in os.walk(self.table.folder, followlinks=True):
            depth = len(Path(place).relative_to(self.table.folder).parts)
            folders[:] = [each for each in folders if depth < DEEPEST and not is_hidden(each)]
            wanted = (n for n in names if modality_of(n) == self.modality and not is_hidden(n))
            files += [Path(place, name) for name in wanted]
            if (entries := entries + len(names) + len(folders)) > MOST_ENTRIES:
                raise InputError(
                    f"{self.table.folder} holds over {MOST_ENTRIES:,} files, too many to search. "
                    f"Write whole paths in {self.table.name}."
                )
        return sorted(files)


def _unpadded(name: str) -> str:
    """Spreadsheets drop leading zeros. The slash keeps the result apart from every real name."""
    return f"/{name.lstrip('0')}"


def _splits_in(name: str) -> set[str]:
    return {SPLIT_NAMES[w] for w in re.findall("[a-z]+", name.lower()) if w in SPLIT_NAMES}
