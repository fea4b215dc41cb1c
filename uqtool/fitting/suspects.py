"""`--suspects`: the fitting rows whose labels their out-of-fold predictions most dispute."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from uqtool.data.inputs import Items
from uqtool.data.rows import Rows
from uqtool.heads.base import Fit
from uqtool.heads.predictions import ClassPrediction
from uqtool.messages import note
from uqtool.tasks.base import as_array

UNLIKELY = 0.01  # the chance of a number this far out, on either side


def suspect_labels(rows: Rows, labels: list[str], fit: Fit) -> pa.Table:
    """`chance` is what a head that never saw the row gave to its label; the lowest comes first."""
    scored, prediction = as_array(fit.held_out_rows), fit.held_out
    assert rows.targets is not None
    if len(scored) < len(rows):
        note(f"{len(scored):,} of the {len(rows):,} fitting rows were held out, and so checked.")
    targets, names = rows.targets[scored], np.array(labels, dtype=object)
    columns: dict[str, Any]
    if isinstance(prediction, ClassPrediction):
        probabilities = as_array(prediction.log_probs.exp())
        suggested, chance = (
            probabilities.argmax(axis=1),
            probabilities[np.arange(len(scored)), targets],
        )
        disputed = suggested != targets
        columns = {"label": names[targets], "chance": chance, "suggested": names[suggested]}
        columns["confidence"] = probabilities.max(axis=1)
    else:
        below = as_array(prediction.cdf(prediction.mean.new_tensor(targets)))
        tails = 2 * np.minimum(below, 1 - below)
        worst = np.arange(len(scored)), tails.argmin(axis=1)
        chance, disputed = tails[worst], tails[worst] < UNLIKELY
        columns = {"target": names[worst[1]], "label": targets[worst], "chance": chance}
        columns["suggested"] = as_array(prediction.mean)[worst]
    order = np.flatnonzero(disputed)[np.argsort(chance[disputed], kind="stable")]
    places = [_place(rows, int(row)) for row in scored[order]]
    leading = {
        name: pa.array([each[name] for each in places], kind)
        for name, kind in (("file", pa.string()), ("line", pa.int64()), ("row", pa.int64()))
    }
    if isinstance(rows.inputs, Items) and rows.inputs.modality == "text":
        columns["text"] = np.empty(len(scored), dtype=object)
        columns["text"][order] = [" ‖ ".join(rows.inputs[row]) for row in scored[order]]
    return pa.table(leading | {name: pa.array(x[order].tolist()) for name, x in columns.items()})


def _place(rows: Rows, row: int) -> dict[str, Any]:
    """`line` counts from 1, as an editor does, and `row` from 0, as pandas does."""
    table, position = rows.table_of(row).origin(0)
    index = int(table.rows[position])
    if table.is_listing:
        file = str(table.cell("path", position))
    else:
        file = table.name if table.file is None else str(Path(table.file))
    return {
        "file": file.encode(errors="backslashreplace").decode(),
        "line": None if table.lines is None else int(table.lines[index]),
        "row": index if table.records is None else int(table.records[index]),
    }
