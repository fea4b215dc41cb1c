"""Keeping this machine's folders out of a report, which is made to be passed around."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from uqtool.cache import cache_root
from uqtool.data.places import input_paths
from uqtool.models.manifest import Manifest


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
