"""The checkpoint folder: a JSON manifest and safetensors files, each held to its checksum."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from uqtool.errors import InputError
from uqtool.storage.writing import MANIFEST, REPORT_FILES, check_writable, flush, keep_permissions

if TYPE_CHECKING:  # paths are checked before torch is imported
    from torch import Tensor

FORMAT = 1
BUNDLE = "backbone"
TENSOR_FILES = ("head.safetensors", "nvib.safetensors", "split.safetensors")
# A checkpoint is drafted inside its folder, which may be a mount point. Renaming the draft commits
# it, and readers prefer its files until each has been moved up.
DRAFT, COMMITTED, LOCK = ".writing", ".committed", ".lock"

Tensors = dict[str, "Tensor"]


def file_of(folder: Path, name: str) -> Path:
    """Return where one of the checkpoint's files is, even if a kill cut its writing short."""
    if not folder.exists() and folder.name:  # uqtool 0.1 moved the old folder aside
        aside = folder.resolve().with_name(f".{folder.name}.previous")
        folder = aside if aside.exists() else folder
    return folder / COMMITTED / name if (folder / COMMITTED / name).exists() else folder / name


def is_checkpoint(path: Path) -> bool:
    return any(file_of(path, name).is_file() for name in (MANIFEST, *TENSOR_FILES))


def names_checkpoint(model: object) -> bool:
    """Say whether a command's MODEL, which may be a Hub id or a module, is a checkpoint."""
    return isinstance(model, str) and is_checkpoint(Path(model).expanduser())


def check_target(path: Path, overwrite: bool, *, bundles: bool = False) -> None:
    check_writable(path / ".new-file", "--out")
    if is_checkpoint(path):
        if not overwrite:
            raise InputError(f"{path} holds a checkpoint. Pass --overwrite, or another --out.")
    elif any(each.name != "lost+found" for each in path.glob("[!.]*")):
        raise InputError(f"{path} holds other files, and no checkpoint. Give --out a new folder.")
    if bundles and (path / BUNDLE).exists() and not is_bundle(path / BUNDLE):
        raise InputError(f"{path / BUNDLE} is in the way of --bundle. Move it, or change --out.")


def is_bundle(folder: Path) -> bool:
    return (folder / ".bundled").exists()


@contextmanager
def writing(
    path: Path, manifest: Mapping[str, Any], files: Mapping[str, Tensors], *, overwrite: bool
) -> Iterator[Path]:
    """Yield the draft, for the report and the bundle. The user's own files stay where they are."""
    from filelock import FileLock

    path.mkdir(parents=True, exist_ok=True)
    with FileLock(path / LOCK):
        _move_up(path)
        # Another job may have finished first.
        check_target(path, overwrite, bundles=bool(manifest.get("bundled")))
        shutil.rmtree(draft := path / DRAFT, ignore_errors=True)
        draft.mkdir(0o700)
        try:
            _write(draft, manifest, files)
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                flush(file)
            for each in draft.iterdir():
                keep_permissions(path / each.name, each)
            shutil.copymode(path, draft)
            draft.rename(path / COMMITTED)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        _move_up(path)


def _write(folder: Path, manifest: Mapping[str, Any], files: Mapping[str, Tensors]) -> None:
    from safetensors.torch import save

    checksums = {}
    for name, tensors in files.items():
        content = save({key: each.cpu().contiguous().clone() for key, each in tensors.items()})
        (folder / name).write_bytes(content)
        checksums[name] = hashlib.sha256(content).hexdigest()
    stored = {"format": FORMAT, **manifest, "files": checksums}
    stored["checksum"] = _checksum(stored)
    text = json.dumps(stored, indent=1, allow_nan=False)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")


def _move_up(folder: Path) -> None:
    """Finish a committed write. Any step of this can be repeated after a kill."""
    if not (new := folder / COMMITTED).exists():
        return
    if (new / MANIFEST).exists():
        manifest = json.loads((new / MANIFEST).read_bytes())
        for name in set(TENSOR_FILES) - manifest["files"].keys():
            (folder / name).unlink(missing_ok=True)
        if is_bundle(folder / BUNDLE) and ((new / BUNDLE).exists() or not manifest.get("bundled")):
            shutil.rmtree(folder / DRAFT, ignore_errors=True)
            shutil.rmtree((folder / BUNDLE).rename(folder / DRAFT))
        for name in (BUNDLE, *TENSOR_FILES, *REPORT_FILES, MANIFEST):
            if (new / name).exists():
                (new / name).replace(folder / name)
    shutil.rmtree(new)


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensors]]:
    """Return the manifest, and the tensors of each file."""
    for _ in range(2):  # another job may replace the checkpoint between two of its files
        with suppress(InputError, FileNotFoundError):
            return _read(path)
    return _read(path)


def manifest_path(folder: Path) -> Path:
    if not (path := file_of(folder, MANIFEST)).is_file():
        cause = f"it has no {MANIFEST}" if folder.exists() else "no such folder exists"
        raise InputError(
            f"There is no checkpoint at {folder}: {cause}. Name the folder that fit-head or "
            "nvib-regularise wrote."
        )
    return path


def identity(folder: Path) -> str:
    """Return a name for this checkpoint's content, wherever it lies."""
    return _checksum(json.loads(manifest_path(folder).read_bytes()))


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensors]]:
    from safetensors.torch import load

    path = manifest_path(folder)
    again = "Restore it from a copy, or fit again."
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is truncated or damaged. {again}") from error
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{folder} has the newer format {version}, and this uqtool reads up to {FORMAT}. "
            "Upgrade uqtool."
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise InputError(f"{path} was edited after it was written. {again}")
    files = {}
    for name, checksum in manifest.pop("files").items():
        if name not in TENSOR_FILES or not file_of(folder, name).is_file():
            raise InputError(f"{folder / name} is missing. {again}")
        content = file_of(folder, name).read_bytes()
        if hashlib.sha256(content).hexdigest() != checksum:
            raise InputError(f"{folder / name} is truncated or was changed. {again}")
        files[name] = load(content)
    del manifest["format"]
    return manifest, files


def _checksum(manifest: Mapping[str, Any]) -> str:
    """Of the content, so that an editor's line endings and indentation do not count."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def tensors_digest(tensors: Tensors) -> str:
    parts = (name.encode() + tensors[name].cpu().numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(b"".join(parts)).hexdigest()
