"""`predict`: one output row for each input row, in order."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uqtool import distributed
from uqtool.backbones.feature_cache import only_for_resuming
from uqtool.data.inputs import Inputs, Items
from uqtool.data.rows import Rows
from uqtool.data.sources import Reader
from uqtool.data.table import Table
from uqtool.decisions.policy import unmet_target
from uqtool.errors import InputError, UnreadableRowsError
from uqtool.messages import note, warn
from uqtool.options.commands import PredictOptions
from uqtool.predictor.loaders import checked_module
from uqtool.predictor.output import prediction_batches, write_table
from uqtool.predictor.predictor import Predictor
from uqtool.predictor.stored import Stored, open_zero_shot
from uqtool.sampling import sample


@only_for_resuming()
def predict(options: PredictOptions) -> dict[str, Any]:
    out = Path(options.out).expanduser()
    stored = None if options.classes else Stored.read(options.checkpoint)
    manifest, model = stored.open(options) if stored else open_zero_shot(options)
    checked_module(manifest, None)
    source = Reader(encoding=options.encoding, decimal=options.decimal).open(options.data)
    table = source.scored_table()
    if out.exists() and any(out.samefile(t.file) for t in table.parts or [table] if t.file):
        raise InputError(f"--out {out} is the input. Write the predictions to another file.")
    records = table.record_numbers()
    if len(gaps := np.flatnonzero(records != np.arange(len(table)))):
        warn(
            f"{records[-1] + 1 - len(table)} empty records get no prediction, the first before "
            f"{table.where(gaps[0])}. The column row counts them, so join on it, not by position."
        )
    kept = list(dict.fromkeys(table.require(name, "--keep-column") for name in options.keep_column))
    table = model.task.gathered(table, options.input_column or manifest.inputs.columns)
    positions = sample(np.zeros(len(table)), options.max_rows, options.seed)
    table = table.take(positions)
    read = partial(manifest.read_inputs, given=options.input_column)
    inputs, errors = (
        _readable(table, read, model) if options.skip_unreadable else (read(table), None)
    )
    if stored and manifest.data and manifest.data.folds:  # no row of its data was kept from it
        readable = table.take(np.setdiff1d(np.arange(len(table)), list(errors or ())))
        fitted_on = int(stored.seen().matches(Rows(source.name, (readable,), inputs))[0].sum())
        if fitted_on:
            note(
                f"The head was fitted on {fitted_on} of these {len(table)} rows, so its "
                "predictions for them are better than new rows will get. Do not measure it on them."
            )

    lines = sum(len(table.source_rows[x]) for x in table.rows) if table.source else len(table)
    summary: dict[str, Any] = {"rows": lines, "out": str(out)}
    if options.adapt:
        model = model.adapted(inputs, source.name)
        summary["adapted"] = model.shift is not None
    if unmet := unmet_target(model.thresholds(manifest.fit_rows)):
        warn(unmet)
    rows = records[positions]
    batches = prediction_batches(model, inputs, source.name, rows, table, kept, errors=errors)
    if distributed.is_first():
        write_table(out, _counting(batches, summary), manifest.labels)
    else:
        for _ in batches:  # this process has its share of the rows to read
            pass
    distributed.wait_for_all()
    return summary | ({} if errors is None else {"unreadable": len(errors)})


def _counting(batches: Iterator[pa.Table], summary: dict[str, Any]) -> Iterator[pa.Table]:
    """Add up, in `summary`, the shares of rows that are flagged and that abstain."""
    counts: Counter[str] = Counter()
    for batch in batches:
        for column, name in (("is_ood", "flagged"), ("abstain", "abstained")):
            if column in batch.column_names:
                counts[name] += pc.sum(batch[column]).as_py()
                summary[name] = counts[name] / summary["rows"]
        yield batch


def _readable(
    table: Table, read: Callable[[Table], Inputs], model: Predictor
) -> tuple[Inputs, dict[int, str]]:
    """Return the rows that can be read and, by position, what is wrong with each of the others."""
    errors: dict[int, str] = {}
    inputs: Inputs | None
    left = np.arange(len(table))
    while len(left):
        try:
            inputs = read(table.take(left))
            problems = _problems(inputs, model) if isinstance(inputs, Items) else {}
        except UnreadableRowsError as error:
            inputs, problems = None, error.problems
        errors |= {int(left[row]): problem for row, problem in problems.items()}
        good = np.setdiff1d(np.arange(len(left)), list(problems))
        if len(left := left[good]) and inputs is not None:
            if errors:
                warn(
                    f"{len(errors)} of {len(table)} rows cannot be read. The column error says why."
                )
            return inputs.take(good) if problems else inputs, errors
    raise UnreadableRowsError(dict(sorted(errors.items())))


def _problems(inputs: Items, model: Predictor) -> dict[int, str]:
    """By position: the rows that cannot be decoded, and the others that the model cannot take."""
    problems = inputs.unreadable()
    decoded = np.setdiff1d(np.arange(len(inputs)), list(problems))
    refused = model.members["fitted"].source.unreadable(inputs.take(decoded))
    return problems | {int(decoded[row]): problem for row, problem in refused.items()}
