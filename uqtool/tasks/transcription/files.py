"""LibriSpeech's and LJSpeech's folders, whose transcripts are in no table with a header."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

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
    lines = [x.split("|") for x in text.splitlines() if x.strip()]
    rows = [{"path": str(folder / "wavs" / f"{x[0]}.wav"), "text": x[-1]} for x in lines]
    return rows if rows and lines[0][1:] and Path(rows[0]["path"]).is_file() else []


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
        for name, _, text in (x.partition(" ") for x in read_text(file, None).splitlines() if x)
    ]
