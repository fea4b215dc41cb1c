"""Where on this machine the name of some data, or of a model, leads."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from uqtool.options.values import DATA_OPTIONS, Several

NAMED = re.compile(r"\s*([^=/\\]+?)\s*=\s*(.+)")  # NAME=DATA
WITH_SPLIT = re.compile(r"(.+):([^/\\]+)")
INPUT_OPTIONS = (
    *DATA_OPTIONS,
    *("labels", "ood", "shift"),
    *("model", "checkpoint", "weights", "baseline"),
)


def local_path(place: str) -> Path:
    return Path(place).expanduser() if re.match(r"~($|[/\\])", place) else Path(place)


def input_paths(options: object) -> Iterator[tuple[str, Path]]:
    """Yield each file or folder that a command reads, with the option that names it."""
    for name in INPUT_OPTIONS:
        for path in paths_in(getattr(options, name, None)):
            yield name, path


def paths_in(given: Any) -> Iterator[Path]:
    if isinstance(given, Mapping):
        given = list(given.values())
    if isinstance(given, list | Several):
        for each in given[:1000]:  # a longer list holds rows
            yield from paths_in(each) if isinstance(each, str | os.PathLike | Mapping) else ()
    elif isinstance(given, str | os.PathLike) and (place := os.fspath(given)):
        forms = [place, *([named[2]] if (named := NAMED.fullmatch(place)) else [])]
        forms += [split[1] for each in forms if (split := WITH_SPLIT.fullmatch(each))]
        roots = dict.fromkeys(["", os.environ.get("UQTOOL_DATA", "")])
        paths = (Path(root, local_path(form)) for form in forms for root in roots)
        yield from filter(os.path.exists, paths)  # which, unlike `Path.exists`, never raises
