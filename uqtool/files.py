"""Where the cache lives, and writing that a kill or a full disk cannot leave half done."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import DTypeLike

from uqtool.errors import InputError


def cache_folder(part: str) -> Path:
    folder = cache_root() / part
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_root() -> Path:
    return Path(os.environ.get("UQTOOL_CACHE") or platformdirs.user_cache_dir("uqtool"))


def scratch_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.memmap:
    """Return an array on disk, whose file goes when the array does."""
    with tempfile.TemporaryFile(dir=cache_folder("scratch")) as scratch:
        return np.memmap(scratch, dtype, "w+", shape=shape)


def check_writable(path: Path, option: str) -> None:
    """Refuse now what would fail only after the slow work."""
    parent = next(each for each in path.resolve().parents if each.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot write {path}: {parent} is no writable folder. Change {option}.")


def check_new_file(path: Path, overwrite: bool) -> None:
    check_writable(path, "--out")
    if path.is_dir():
        raise InputError(f"--out {path} is a folder. Name a file.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Pass --overwrite, or another --out.")


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once it is whole."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield draft
        _flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which replaces `path` once it is whole. One writer at a time.

    The swap is two renames. A kill between them leaves the old folder for `surviving_folder`.
    """
    from filelock import FileLock

    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, previous = _beside(path, "writing"), _beside(path, "previous")
    with FileLock(_beside(path, "lock")):
        if previous.exists() and not path.exists():
            previous.rename(path)
        for leftover in (draft, previous):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir()
        try:
            yield draft
            for file in draft.rglob("*"):
                if file.is_file() and not file.is_symlink():
                    _flush(file)
            if path.exists():
                path.rename(previous)
            draft.rename(path)
            shutil.rmtree(previous, ignore_errors=True)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def surviving_folder(path: Path) -> Path:
    previous = _beside(path.resolve(), "previous") if path.name else path
    return previous if not path.exists() and previous.exists() else path


def _beside(path: Path, role: str) -> Path:
    return path.with_name(f".{path.name}.{role}")


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
