"""Writing that a kill or a full disk cannot leave half done, over uqtool's own files alone."""

import errno
import json
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from uqtool.errors import InputError

PRIVATE = 0o600
DRAFTS = f".{'[0-9a-f]' * 32}.part"

MANIFEST = "uqtool.json"
REPORT_FILES = ("report.json", "report.html", "rows.parquet")
LARGEST_REPORT = 2**28  # bytes
HEAD_BYTES = 2**20

_SUMMARY = re.compile(r"## .*(\n(|- .*|\| .* \||### (Warnings|What to try next)))*")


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
def replacing_file(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once it is whole.

    It has the permissions of the file that it replaces. Only its owner can read a `private` one.
    """
    if is_stream(path):
        with _draft(Path(tempfile.gettempdir()), private=True) as draft:
            yield draft
            # Opened anew, a redirected stdout would be written at a second position.
            own = standard_stream(path)
            with open(own or path, "ab", closefd=not own) as stream, draft.open("rb") as source:
                shutil.copyfileobj(source, stream)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    in_place = path.exists() and not os.access(path.parent, os.W_OK)
    folder = Path(tempfile.gettempdir()) if in_place else path.parent
    with _draft(folder, private=private or path.exists()) as draft:
        yield draft
        flush(draft)
        if not (private or in_place):
            keep_permissions(path, draft)
        try:
            draft.replace(path)
        except OSError as error:
            if not in_place and error.errno != errno.EBUSY:  # as a file mounted on its own is
                raise
            shutil.copyfile(draft, path)


def keep_permissions(old: Path, new: Path) -> None:
    """Give a file the mode and the group of the one that it is to replace, if there is one."""
    with suppress(OSError):  # some mounted file systems have neither
        if (group := old.stat().st_gid) != new.stat().st_gid:
            new.chmod(PRIVATE)  # and so it stays, if the group cannot be kept
            shutil.chown(new, group=group)
        shutil.copymode(old, new)


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def _draft(folder: Path, *, private: bool) -> Iterator[Path]:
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
            draft.touch(PRIVATE if private else 0o666)
            lock = stack.enter_context(draft.open("wb"))
            with suppress(OSError):  # some network file systems have no locks
                flock(lock, LOCK_EX)
        yield draft


def is_report_file(path: Path) -> bool:
    if path.name not in REPORT_FILES or not path.is_file():
        return False
    if path.suffix == ".html":
        return "<title>uqtool report on " in _head(path)[:1000]
    if path.suffix == ".parquet":
        return {"set", "model", "hash"} <= _parquet_columns(path)
    try:
        report = path.stat().st_size < LARGEST_REPORT and json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    return isinstance(report, dict) and {"format", "verdict", "models", "run"} <= report.keys()


def is_junit(path: Path) -> bool:
    suites = re.findall(r"<testsuite [^>]*>", _head(path))
    return len(suites) == 1 and ' name="uqtool"' in suites[0]


def is_summary(path: Path) -> bool:
    text = _head(path)
    return " rows, 95% intervals |" in text and bool(_SUMMARY.fullmatch(text))


def is_serving_settings(path: Path) -> bool:
    return path.is_file() and _head(path).startswith('{\n "labels": [')


def is_suspects(path: Path) -> bool:
    return {"file", "line", "chance", "suggested"} <= _column_names(path)


def is_predictions(path: Path) -> bool:
    names = _column_names(path)
    return "row" in names and ("is_ood" in names or {"prediction", "confidence"} <= names)


def is_output_folder(folder: Path) -> bool:
    """Say whether this is a checkpoint, or holds a report and nothing else."""
    if (folder / MANIFEST).is_file():
        return True
    others = (each for each in folder.glob("[!.]*") if each.name not in REPORT_FILES)
    return is_report_file(folder / "report.json") and not any(others)


def _column_names(path: Path) -> set[str]:
    if path.suffix.lower() == ".parquet":
        return _parquet_columns(path)
    return set(re.findall(r"\w+", _head(path).partition("\n")[0]))


def _head(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(HEAD_BYTES)


def _parquet_columns(path: Path) -> set[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return set(pq.read_schema(path).names)
    except (pa.ArrowException, OSError):
        return set()
