"""The user's private cache folder: where it is, which files there are uqtool's, and its bound."""

import math
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import platformdirs
from numpy.typing import DTypeLike, NDArray

from uqtool.errors import InputError

LARGEST_IN_MEMORY = 2**26  # bytes
DEFAULT_GIGABYTES = 25.0  # ImageNet's features, with their depths, take 21
# The folder may be shared with files that are not uqtool's. Those in `paths` stay too: without
# them, a checkpoint might not find its model.
DISPOSABLE = {
    "features": r"[0-9a-f]{32}/(card|[0-9a-f]{32}\.(shard|resume)|\.[0-9a-f]{32}\.part)",
    "fitted": r"[0-9a-f]{64}",
    "hashes": r"[0-9a-f]{64}",
}


def cache_root() -> Path:
    return Path(os.environ.get("UQTOOL_CACHE") or platformdirs.user_cache_dir("uqtool"))


def cache_folder(part: str, *, for_writing: bool = False) -> Path:
    folder = cache_root() / part
    try:
        for each in (folder.parent, folder):
            each.mkdir(0o700, parents=True, exist_ok=True)
        if for_writing:
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"The cache cannot be kept in {cache_root()} ({error.strerror}). Set UQTOOL_CACHE to a "
            "folder that can be written."
        ) from error
    return folder


def clear() -> None:
    for file in list(_disposable_files()):
        file.unlink(missing_ok=True)
        if file.parent.name not in DISPOSABLE:
            with suppress(OSError):  # until it is empty
                file.parent.rmdir()


def trim(used_since: float) -> None:
    """Delete the least recently used files, down to the bound. Those in use are spared."""
    found = []
    for file in _disposable_files():
        with suppress(FileNotFoundError):  # another job may be trimming too
            found.append((file.stat(), file))
    excess = sum(status.st_size for status, _ in found) - largest_size()
    for status, file in sorted(found, key=lambda each: each[0].st_mtime):
        if excess > 0 and status.st_mtime < used_since and file.name != "card":
            file.unlink(missing_ok=True)
            excess -= status.st_size


def largest_size() -> float:
    """Return the cache's bound in bytes."""
    given = os.environ.get("UQTOOL_CACHE_GB") or str(DEFAULT_GIGABYTES)
    if not re.fullmatch(r"\d*\.?\d+", given):
        raise InputError(f"UQTOOL_CACHE_GB is {given!r}. Set it to a number of gigabytes.")
    return 1e9 * float(given)


def _disposable_files() -> Iterator[Path]:
    for part, pattern in DISPOSABLE.items():
        folder = cache_root() / part
        for file in folder.glob("*/*" if "/" in pattern else "*"):
            if re.fullmatch(pattern, file.relative_to(folder).as_posix()) and file.is_file():
                yield file


def scratch_file() -> IO[bytes]:
    return tempfile.TemporaryFile(dir=cache_folder("scratch", for_writing=True))


def scratch_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.memmap:
    """Return an array on disk, whose file goes when the array does."""
    with scratch_file() as scratch:
        return np.memmap(scratch, dtype, "w+", shape=shape)


def large_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an empty array: in memory if it is small, and else on disk."""
    is_small = math.prod(shape) * np.dtype(dtype).itemsize <= LARGEST_IN_MEMORY
    return np.empty(shape, dtype) if is_small else np.asarray(scratch_array(shape, dtype))
