"""Where the cache lives, and writing that a kill or a full disk cannot leave half done."""

import errno
import math
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import platformdirs
from numpy.typing import DTypeLike, NDArray

from uqtool.errors import InputError

LARGEST_IN_MEMORY = 2**26  # bytes
DRAFTS = f".{'[0-9a-f]' * 32}.part"


def cache_folder(part: str, *, for_writing: bool = False) -> Path:
    folder = cache_root() / part
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if for_writing:
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"The cache cannot be kept in {cache_root()} ({error.strerror}). Set UQTOOL_CACHE to a "
            "folder that can be written."
        ) from error
    return folder


def cache_root() -> Path:
    return Path(os.environ.get("UQTOOL_CACHE") or platformdirs.user_cache_dir("uqtool"))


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


def check_writable(path: Path, option: str) -> None:
    """Refuse now what would fail only after the slow work."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, where a file is to be written. Change {option}.")
    if path.exists() and os.access(path, os.W_OK):
        return
    parent = next(each for each in path.resolve().parents if each.exists())
    try:
        tempfile.TemporaryFile(dir=parent).close()
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {parent} is no writable folder ({error.strerror}). Change "
            f"{option}."
        ) from error


def is_stream(path: Path) -> bool:
    """Say whether a path is only added to: a pipe, a device, an open file or a CI summary."""
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary and path.resolve() == Path(summary).resolve():
        return True
    is_open_file = path.parent.name == "fd" and path.is_symlink()
    return path.exists() and (not path.is_file() or is_open_file or bool(standard_stream(path)))


def standard_stream(path: Path) -> int | None:
    """Return 1 or 2 if the path leads to this process's stdout or stderr."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Replace none of the files until all are on the disk. The last is replaced last."""
    with ExitStack() as stack:
        for path, content in reversed([*contents.items()]):
            draft = stack.enter_context(replacing_file(path))
            draft.write_bytes(content)
            flush(draft)


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once it is whole."""
    if is_stream(path):
        with _draft(Path(tempfile.gettempdir())) as draft:
            yield draft
            # Opened anew, a redirected stdout would be written at a second position.
            own = standard_stream(path)
            with open(own or path, "ab", closefd=not own) as stream, draft.open("rb") as source:
                shutil.copyfileobj(source, stream)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    in_place = path.exists() and not os.access(path.parent, os.W_OK)
    with _draft(Path(tempfile.gettempdir()) if in_place else path.parent) as draft:
        yield draft
        flush(draft)
        try:
            draft.replace(path)
        except OSError as error:
            if not in_place and error.errno != errno.EBUSY:  # as a file mounted on its own is
                raise
            shutil.copyfile(draft, path)


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    """A draft is locked while its job lives, so that later jobs can delete a killed one's."""
    draft = folder / f".{uuid.uuid4().hex}.part"
    with ExitStack() as stack:
        stack.callback(draft.unlink, missing_ok=True)
        if sys.platform != "win32":
            from fcntl import LOCK_EX, LOCK_NB, flock

            for other in folder.glob(DRAFTS):
                with suppress(OSError), other.open("rb+") as file:
                    flock(file, LOCK_EX | LOCK_NB)
                    other.unlink()
            lock = stack.enter_context(draft.open("wb"))
            with suppress(OSError):  # some network file systems have no locks
                flock(lock, LOCK_EX)
        yield draft
