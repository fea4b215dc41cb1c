"""What a checkpoint or a report must not hold, and this machine keeps: paths and whole hashes.

A checkpoint names a local file by a relative path, which starts with `.` as no Hub id does.
"""

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save

from uqtool.errors import InputError
from uqtool.predictor.manifest import Manifest
from uqtool.storage import checkpoint
from uqtool.storage.cache_folder import cache_folder, cache_root
from uqtool.storage.checkpoint import Tensors
from uqtool.storage.places import input_paths, without_split
from uqtool.storage.writing import replacing_file

Change = Callable[[str], str]


def without_paths(manifest: Manifest, folder: Path) -> tuple[Manifest, dict[str, str]]:
    """Return the manifest to store in `folder`, and the absolute paths that were taken from it."""
    paths: dict[str, str] = {}

    def relative(start: Path | None, climbs: bool = False) -> Change:
        def change(place: str) -> str:
            if not Path(place).is_absolute():
                return place
            name = _relative(Path(place), start, climbs)
            while paths.setdefault(name, place) != place:  # two files of one name
                name = f"./{name}"
            return name

        return change

    model = relative(None if manifest.bundled else folder.resolve(), climbs=True)
    return _with_places(manifest, model, relative(Path.cwd())), paths


def with_paths(manifest: Manifest, folder: Path) -> Manifest:
    """Return the manifest with each of its files where this machine has it."""
    known: dict[str, str] = {}
    with suppress(OSError, ValueError):
        known = json.loads((cache_root() / "paths" / checkpoint.identity(folder)).read_bytes())
    here = folder.resolve()

    def finder(variable: str, starts: list[Path]) -> Change:
        def find(place: str) -> str:
            if not (place.startswith(".") or _is_absolute(place)):
                return place
            roots = [Path(root).expanduser() for root in [os.environ.get(variable)] if root]
            name = PureWindowsPath(place).name  # Windows reads both kinds of separator
            is_foreign = not (place.startswith(".") or Path(place).is_absolute())
            found = [known.get(place), *(x / (name if is_foreign else place) for x in starts)]
            found += [root / name for root in roots]
            paths = [os.path.abspath(each) for each in found if each]  # noqa: PTH100
            present = (each for each in paths if os.path.exists(without_split(each)[0]))  # noqa: PTH110
            return next(present, paths[0])

        return find

    data = finder("UQTOOL_DATA", [Path.cwd(), *here.parents])
    return _with_places(manifest, finder("UQTOOL_MODELS", [here]), data)


def remember(folder: Path, paths: dict[str, str], hashes: Tensors) -> None:
    """Keep, for the checkpoint in `folder`, what was left out of it."""
    name = checkpoint.identity(folder)
    contents = {"paths": paths and json.dumps(paths).encode(), "fitted": hashes and save(hashes)}
    for part, content in contents.items():
        # With a read-only cache, the checkpoint is as it would be on another machine.
        with suppress(OSError, InputError):
            if content:
                with replacing_file(cache_folder(part) / name, private=True) as draft:
                    draft.write_bytes(content)


def remembered_hashes(folder: Path) -> Tensors:
    path = cache_root() / "fitted" / checkpoint.identity(folder)
    try:
        hashes = load_file(path)
    except (OSError, SafetensorError):
        return {}
    with suppress(OSError):
        os.utime(path)  # the least recently used files go first
    return hashes


def _relative(path: Path, start: Path | None, climbs: bool) -> str:
    """Return the way from `start`, or the name alone where that would spell out the whole path."""
    shared = start and next((each for each in path.parents if start.is_relative_to(each)), None)
    above_home = Path("~").expanduser().parents
    if not shared or shared == shared.parent or shared in above_home:
        return f"./{path.name}"
    way = Path(os.path.relpath(path, start)).as_posix()
    return f"./{way}" if shared == start else way if climbs else f"./{path.name}"


def _is_absolute(place: str) -> bool:
    """On any system: earlier releases stored absolute paths."""
    return PurePosixPath(place).is_absolute() or bool(re.match(r"[A-Za-z]:[\\/]|\\\\", place))


def _with_places(manifest: Manifest, model: Change, data: Change) -> Manifest:
    changes: dict[str, object] = {}
    if (spec := manifest.backbone) is not None:
        name = "weights" if spec.weights else "model"
        changes["backbone"] = spec.model_copy(update={name: model(getattr(spec, name))})
    if (record := manifest.data) is not None:
        origin = record.test
        places = {
            "address": origin.address and data(origin.address),
            "addresses": list(map(data, origin.addresses)),
            "labels_file": origin.labels_file and data(origin.labels_file),
        }
        changes["data"] = record.model_copy(update={"test": origin.model_copy(update=places)})
    return manifest.model_copy(update=changes)


def private_folders(options: object, manifest: Manifest) -> list[Path]:
    from huggingface_hub.constants import HF_HUB_CACHE

    paths = [path for _, path in input_paths(options)]
    stored = [manifest.backbone.model, manifest.backbone.weights] if manifest.backbone else []
    if manifest.data is not None:
        origin = manifest.data.test
        stored += [origin.address, origin.labels_file, *origin.addresses]
    paths += [Path(each) for each in stored if each and Path(each).is_absolute()]
    parents = [each.parent for path in paths for each in (path.absolute(), path.resolve())]
    return [
        *parents,
        Path.cwd(),
        Path("~").expanduser(),
        cache_root().absolute(),
        Path(HF_HUB_CACHE),
    ]


def without_folders(value: Any, folders: Iterable[Path]) -> Any:
    """Cut the folders off every path in the texts of a JSON value."""
    names = sorted({str(each).rstrip("/\\") for each in folders}, key=len, reverse=True)
    pattern = re.compile(rf"(?<![\w/\\.:-])({'|'.join(map(re.escape, filter(None, names)))})[/\\]")

    def cut(each: Any) -> Any:
        if isinstance(each, dict):
            return {key: cut(inner) for key, inner in each.items()}
        if isinstance(each, list):
            return list(map(cut, each))
        return pattern.sub("", each) if isinstance(each, str) else each

    return cut(value)
