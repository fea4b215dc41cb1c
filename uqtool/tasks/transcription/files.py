"""LibriSpeech's and LJSpeech's folders, whose transcripts are in no table with a header."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from uqtool.data.numbers import is_number
from uqtool.data.readers.delimited import read_text
from uqtool.data.readers.folders import visible
from uqtool.data.table import Table


def open_layout(path: Path, reader: Any) -> dict[str, Callable[[], Table]] | None:
    if not path.is_dir():
        return None
    is_ljspeech = (path / "wavs").is_dir() and (path / "metadata.csv").is_file()
    if not (rows := _ljspeech(path, reader.encoding) if is_ljspeech else _librispeech(path)):
        return None
    details: dict[str, Any] = {"media": {"path": "audio"}, "folder": path, "is_listing": True}
    return {"all": partial(Table.of, str(path), pa.Table.from_pylist(rows), **details)}


def _ljspeech(folder: Path, encoding: str | None) -> list[dict[str, str]]:
    """Return no rows if the file has a header, as it is then a table like any other."""
    text = read_text(folder / "metadata.csv", encoding)
    lines = [x.rstrip("| ").split("|") for x in text.splitlines() if x.strip("| \t")]
    names = [x[0].strip().removeprefix("wavs/").removesuffix(".wav") for x in lines]
    paths = [folder / "wavs" / f"{name}.wav" for name in names]
    # A clip's name has a number, so a first clip that is missing is not taken for a header.
    if not (lines and lines[0][1:] and (paths[0].is_file() or re.search(r"\d", names[0]))):
        return []
    at = _transcript_field(lines)
    rows = [
        {"path": str(path), "text": fields[min(at, len(fields) - 1)] if fields[1:] else ""}
        for path, fields in zip(paths, lines, strict=True)
    ]
    return rows if any(map(Path.is_file, paths)) else []


def _transcript_field(lines: list[list[str]]) -> int:
    """The normalised text follows the raw one. A speaker or a duration may stand on either side."""
    values = [{x[at] for x in lines if x[at:]} for at in range(max(map(len, lines)))]
    words = [at for at in range(1, len(values)) if not all(map(is_number, values[at]))]
    varied = [at for at in words if len(values[at]) > 1]
    mostly_distinct = [at for at in varied if 2 * len(values[at]) > len(lines)]
    return (mostly_distinct or varied or words or [len(values) - 1])[-1]


def _librispeech(folder: Path) -> list[dict[str, str]]:
    """It is the folder of a chapter, a speaker, a subset or them all."""
    inner = folder
    for _ in range(3):  # so that a large folder of another kind is not searched
        if (first := next(filter(Path.is_dir, visible(inner)), None)) is None:
            break
        inner = first
    files = sorted(folder.rglob("*.trans.txt")) if any(inner.glob("*.trans.txt")) else []
    return [
        {"path": str(file.with_name(f"{name}.flac")), "text": text, "speaker": name.split("-")[0]}
        for file in files
        for name, _, text in (x.strip().partition(" ") for x in read_text(file, None).splitlines())
        if name
    ]
