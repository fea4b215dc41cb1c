"""`predict`: one output row for each input row, in order."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from uqtool import distributed
from uqtool.data.inputs import Inputs, Items
from uqtool.data.labels import Labels
from uqtool.data.sampling import sample
from uqtool.data.sources import Reader
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.files import check_new_file, replacing_file
from uqtool.models.heads import Predictor
from uqtool.models.loaders import checked_module
from uqtool.models.output import WRITERS, to_arrow
from uqtool.models.stored import Stored, runtime_of
from uqtool.models.text import Writer
from uqtool.options.commands import LoadOptions, PredictOptions
from uqtool.tasks.generation import apply_generation_options


def predict(options: PredictOptions) -> dict[str, Any]:
    out = Path(options.out).expanduser()
    if out.suffix.lower() not in WRITERS:
        raise InputError(f"--out {out} must end in one of: {', '.join(WRITERS)}.")
    check_new_file(out, options.overwrite)
    model = open_model(options)
    manifest = model.manifest
    checked_module(manifest, None)
    source = Reader(encoding=options.encoding, decimal=options.decimal).open(options.data)
    if source.address == str(out.resolve()):
        raise InputError(f"--out {out} is the input. Write the predictions to another file.")
    table = source.scored_table()
    positions = sample(np.zeros(len(table)), options.max_rows, options.seed)
    table = table.take(positions)
    kept = list(dict.fromkeys(table.require(name, "--keep-column") for name in options.keep_column))
    inputs = manifest.inputs.read(table, options.input_column, manifest.targets.columns)

    batches = prediction_batches(model, inputs, source.name, positions, table, kept)
    if distributed.is_first():
        with replacing_file(out) as draft:
            WRITERS[out.suffix.lower()](draft, batches, manifest.labels)
    else:
        for _ in batches:
            pass
    distributed.wait_for_all()
    return {"rows": len(table), "out": str(out)}


def open_model(options: LoadOptions) -> Predictor | Writer:
    stored = Stored.read(options.checkpoint)
    manifest = stored.manifest
    if manifest.generation and (options.coverage or options.target_error or options.ood_score):
        raise InputError("--coverage, --target-error and --ood-score do not apply to written text.")
    manifest.decisions = manifest.decisions.overridden(options)
    model = stored.model(runtime_of(options))
    apply_generation_options(model, options)
    return model


def prediction_batches(
    model: Predictor | Writer,
    inputs: Inputs,
    name: str,
    positions: Any,
    table: Table | None = None,
    kept: list[str] | None = None,
    cached: bool = True,
) -> Iterator[pa.Table]:
    are_files = isinstance(inputs, Items) and isinstance(inputs.raw(0), Path)
    start = 0
    for columns in model.predictions(inputs, name, cached):
        rows = np.arange(start, start + len(next(iter(columns.values()))))
        start += len(rows)
        leading: dict[str, Any] = {"row": pa.array(positions[rows])}
        if are_files:
            assert isinstance(inputs, Items)
            leading["path"] = pa.array([_text(str(inputs.raw(int(row)))) for row in rows])
        elif table is not None and "path" in table.columns and table.lines is None:
            leading["path"] = table.take(rows).column("path")
        for column in kept or ():
            assert table is not None
            taken = column in leading or column in columns
            leading[f"input.{column}" if taken else column] = _copied(table.take(rows), column)
        yield pa.table(leading | {key: to_arrow(values) for key, values in columns.items()})


def _copied(table: Table, column: str) -> Any:
    if column in table.class_names:
        return pa.array(Labels.read(table, column, {}).values, pa.string())
    return table.column(column)


def _text(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()
