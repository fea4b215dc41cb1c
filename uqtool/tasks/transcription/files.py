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
    if (path / "wavs").is_dir() and (listed := path / "metadata.csv").is_file():
        lines = [x.split("|") for x in read_text(listed, reader.encoding).splitlines() if x.strip()]
        rows = [{"path": str(path / "wavs" / f"{x[0]}.wav"), "text": x[-1]} for x in lines]
        if not (rows and lines[0][1:] and Path(rows[0]["path"]).is_file()):  # it has a header
            return None
    else:  # the folder of a chapter, a speaker, a subset or them all
        inner = path
        for _ in range(3):  # so that a large folder of another kind is not searched
            inner = next((x for x in visible(inner) if x.is_dir()), inner)
        files = sorted(path.rglob("*.trans.txt")) if any(inner.glob("*.trans.txt")) else []
        rows = [
            {
                "path": str(file.with_name(f"{name}.flac")),
                "text": text,
                "speaker": name.split("-")[0],
            }
            for file in files
            for name, _, text in (x.partition(" ") for x in read_text(file, None).splitlines() if x)
        ]
    details: dict[str, Any] = {"media": {"path": "audio"}, "folder": path, "is_listing": True}
    return (
        {"all": partial(Table.of, str(path), pa.Table.from_pylist(rows), **details)}
        if rows
        else None
    )
