"""Telling the files that uqtool wrote, in this release or an earlier one, from its users'."""

import json
import re
from pathlib import Path

MANIFEST = "uqtool.json"
REPORT_FILES = ("report.json", "report.html", "rows.parquet")
LARGEST_REPORT = 2**28  # bytes
HEAD_BYTES = 2**20

_SUMMARY = re.compile(r"## .*(\n(|- .*|\| .* \||### (Warnings|What to try next)))*")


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
