"""Writing a report's three files, and reading them back as a baseline."""

import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from uqtool.errors import InputError
from uqtool.report.render import render_page
from uqtool.sampling import numbered

FORMAT = 1
KEY_COLUMNS = ("set", "model", "hash", "cells_hash")
KEYED_DIGITS = 20  # earlier releases wrote rows' own hashes, of 16


@dataclass(frozen=True)
class RowScores:
    hashes: list[str]
    frames: dict[str, dict[str, NDArray[Any]]]  # by model, then by score
    cell_hashes: list[str] | None = None  # of a table


@dataclass(frozen=True)
class Bundle:
    report: dict[str, Any]
    row_scores: dict[str, RowScores]  # by set: `test`, `shift.NAME` or `ood.NAME`
    curves: dict[str, Any]
    examples: list[dict[str, Any]]


def keyed(hashes: list[str]) -> list[str]:
    """Return hashes that pair two reports on the same rows, and that a guessed row cannot match."""
    key = hashlib.sha256("".join(sorted(hashes)).encode()).hexdigest()
    return [hashlib.sha256(f"{key}{each}".encode()).hexdigest()[:KEYED_DIGITS] for each in hashes]


def report_files(folder: Path, bundle: Bundle) -> dict[Path, bytes]:
    """`report.json` comes last, and names the `rows.parquet` that belongs to it."""
    page = render_page(bundle.report, bundle.curves, bundle.examples)
    pq.write_table(_to_table(bundle.row_scores), rows := io.BytesIO(), compression="zstd")
    bundle.report["rows_sha256"] = hashlib.sha256(rows.getbuffer()).hexdigest()
    text = json.dumps(bundle.report, indent=1, allow_nan=False) + "\n"
    return {
        folder / "rows.parquet": rows.getvalue(),
        folder / "report.html": page.encode(errors="replace"),
        folder / "report.json": text.encode(),
    }


def read_report(path: Path) -> tuple[dict[str, Any], dict[str, RowScores]]:
    """Return the report, and its rows' scores if the file beside it is still its own."""
    path = path.expanduser()
    path = path / "report.json" if path.is_dir() else path
    try:
        report = json.loads(path.read_bytes())
        is_newer = report["format"] > FORMAT
        if not is_newer and not (report["task"] and report["models"]["fitted"].items()):
            raise ValueError
    except OSError as error:
        raise InputError(f"Cannot read the baseline {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not a whole uqtool report. Give a report.json.") from error
    if is_newer:
        raise InputError(f"{path} has the newer format {report['format']}. Upgrade uqtool.")
    rows = path.with_name("rows.parquet")
    content = rows.read_bytes() if rows.is_file() else b""
    if hashlib.sha256(content).hexdigest() != report.get("rows_sha256"):
        return report, {}
    return report, _from_table(pq.read_table(pa.BufferReader(content)))


def _to_table(row_scores: dict[str, RowScores]) -> pa.Table:
    parts = []
    for name, scores in row_scores.items():
        # In the order of their hashes, the rows cannot be matched with the lines of their file.
        order, rows = np.argsort(scores.hashes, kind="stable"), len(scores.hashes)
        for model, frame in scores.frames.items():
            keys = {
                "set": pa.repeat(name, rows),
                "model": pa.repeat(model, rows),
                "hash": pa.array(scores.hashes).take(order),
            }
            if scores.cell_hashes:
                keys["cells_hash"] = pa.array(scores.cell_hashes).take(order)
            kept = _shareable({key: values[order] for key, values in frame.items()})
            parts.append(pa.table(keys | {key: _column(values) for key, values in kept.items()}))
    # A sum over nothing, as over a set with no entities, may be an integer.
    return pa.concat_tables(parts, promote_options="permissive")


def _shareable(frame: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Return the scores without whatever would give back a row's target, or its place."""
    kept = {key: values for key, values in frame.items() if key not in ("mean", "low")}
    if "group" in frame:
        kept["group"] = numbered(frame["group"])
    if "mean" in frame:  # where that stops at zero, the error is the target
        fraction, exponent = np.frexp(frame["error"])
        rough = np.ldexp((16 * fraction).round() / 16, exponent)
        kept["error"] = np.where(frame["mean"] == 0, rough, frame["error"])
    return kept


def _column(values: NDArray[Any]) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values)
    offsets = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, values.ravel())


def _from_table(table: pa.Table) -> dict[str, RowScores]:
    """Only the fitted model's scores are read: they are all that a comparison needs."""
    table = table.filter(table["model"].to_numpy() == "fitted")
    found = {}
    for name in table["set"].unique().to_pylist():
        part = table.filter(table["set"].to_numpy() == name)
        scores = [
            key for key in part.column_names if key not in KEY_COLUMNS and not part[key].null_count
        ]
        frame = {key: np.array(part[key].to_pylist()) for key in scores}
        hashes = part["hash"].to_pylist()
        hashes = hashes if len(hashes[0]) == KEYED_DIGITS else keyed(hashes)
        cells = part["cells_hash"].to_pylist() if "cells_hash" in part.column_names else None
        found[name] = RowScores(hashes, {"fitted": frame}, cells)
    return found
