"""`predict`: one output row for each input row, in order."""

from pathlib import Path
from typing import Any

import numpy as np

from uqtool import distributed
from uqtool.data.rows import Rows
from uqtool.data.sources import Reader
from uqtool.errors import InputError
from uqtool.files import check_new_file, replacing_file
from uqtool.messages import warn
from uqtool.models.loaders import checked_module
from uqtool.models.output import WRITERS, prediction_batches
from uqtool.models.stored import Stored
from uqtool.options.commands import PredictOptions
from uqtool.sampling import sample


def predict(options: PredictOptions) -> dict[str, Any]:
    out = Path(options.out).expanduser()
    if out.suffix.lower() not in WRITERS:
        raise InputError(f"--out {out} must end in one of: {', '.join(WRITERS)}.")
    check_new_file(out, options.overwrite)
    stored = Stored.read(options.checkpoint)
    manifest, model = stored.open(options)
    checked_module(manifest, None)
    source = Reader(encoding=options.encoding, decimal=options.decimal).open(options.data)
    if source.address == str(out.resolve()):
        raise InputError(f"--out {out} is the input. Write the predictions to another file.")
    table = source.scored_table()
    positions = sample(np.zeros(len(table)), options.max_rows, options.seed)
    table = table.take(positions)
    kept = list(dict.fromkeys(table.require(name, "--keep-column") for name in options.keep_column))
    inputs = manifest.inputs.read(table, options.input_column, manifest.targets.columns)
    if manifest.data and manifest.data.folds:  # no row of its data was kept from it
        fitted_on = int(stored.seen().matches(Rows(source.name, (table,), inputs))[0].sum())
        if fitted_on:
            warn(
                f"The head was fitted on {fitted_on} of these {len(table)} rows, so its "
                "predictions for them are better than new rows will get. Do not measure it on them."
            )

    batches = prediction_batches(model, inputs, source.name, positions, table, kept)
    if distributed.is_first():
        with replacing_file(out) as draft:
            WRITERS[out.suffix.lower()](draft, batches, manifest.labels)
    else:
        for _ in batches:
            pass
    distributed.wait_for_all()
    return {"rows": len(table), "out": str(out)}
