"""A checkpoint given as the model: what its fit settled holds, unless an option says otherwise."""

from dataclasses import replace
from typing import Any

import numpy as np

from uqtool.data.guessing import first_named
from uqtool.data.labels import ClassFinder, Labels, parse_label_map
from uqtool.data.matching import Classes
from uqtool.data.names import LABEL_NAMES
from uqtool.data.rows import Rows, take_tables
from uqtool.data.splits import FEWEST_ROWS, first_table
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.fitting.setup import RunInputs, Setup
from uqtool.messages import listing, note, recording, retract, warn
from uqtool.options.values import MODALITIES, flag
from uqtool.predictor.manifest import Manifest
from uqtool.tasks.logged import logged_kind


def inherited(opened: RunInputs) -> tuple[RunInputs, Classes | None]:
    """Return the options with the checkpoint's filled in, and its classes if they still apply."""
    if opened.parent is None or (manifest := opened.parent.manifest).generation:
        return opened, None
    table, schema, task = first_table(opened.data), manifest.inputs, manifest.build_task()
    if opened.options.task in (None, manifest.task):
        own = task.refit_options(schema, table, opened.options)
        opened = opened.with_options(**_left_open(opened.options, own))
    options = opened.options
    rows = f"{manifest.data.fit_rows:,} rows of {manifest.data.name}" if manifest.data else "rows"
    afresh = f"This fit starts afresh: it learns nothing from the {rows} behind {options.model}."
    if (labels := _same_labels(manifest, table, options)) is None:
        warn(
            f"{afresh} Its labels differ, so that checkpoint's classes and decisions are not kept."
        )
        return opened, None

    stored: dict[str, Any] = {"task": manifest.task, "label_column": labels}
    stored["label_map"] = [f"{a}={b}" for a, b in manifest.targets.label_map.items()]
    if schema.modality in MODALITIES and not options.ignore_column:
        is_known = options.input_column or schema.is_tabular
        stored["input_column"] = (
            schema.columns if is_known else schema.find_columns(table, (), labels)
        )
    if not (options.input_column or options.ignore_column):
        stored["categorical_column"] = [c.name for c in schema.encoding if c.categories]
    if manifest.original == "zero-shot":
        stored["classes"] = manifest.labels
    if manifest.data is not None:
        grouping = manifest.data.grouping
        stored["split_by"] = (grouping.split_by or ["none"]) * grouping.is_named
        stored["time_column"] = grouping.time_column
        if (outlier := manifest.data.ood_label) and outlier in Labels.of(table, labels, {}).values:
            stored["ood_label"] = outlier
    decisions = manifest.decisions.overridden(options).model_dump(
        exclude_defaults=True, exclude={"segments"}
    )
    if (scores := schema.scores) is not None and not logged_kind(options):
        stored[f"{scores.kind}_column"] = stored.pop("input_column")
    kept = _left_open(options, stored | decisions)
    if manifest.method.name != "nvib":
        same = ["its classes"] * (manifest.task == "classification")
        same += [f"{flag(name)} {kept[name]}" for name in decisions if name in kept]
        note(f"{options.model} lends {listing([*same, 'its columns'])}.")
        if not _holds_fitted_rows(opened):
            warn(f"{afresh} To learn from old and new rows, give --data once for each.")
    classes = None
    if manifest.task == "classification":
        are_its_own = manifest.original == "checkpoint"
        classes = Classes(manifest.labels, dict(manifest.targets.aliases), are_its_own)
    return opened.with_options(**kept), classes


def _left_open(options: Any, stored: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in stored.items() if getattr(options, name) in (None, [])}


def _holds_fitted_rows(opened: RunInputs) -> bool:
    assert opened.parent is not None
    manifest, table = opened.parent.manifest, first_table(opened.data)
    try:
        with recording(quiet=True, silent=True):  # the fit itself will say what is wrong
            inputs = manifest.read_inputs(table)
            rows = Rows(table.name, (table,), inputs)
            return bool(opened.parent.seen().matches(rows)[0].any())
    except InputError:
        return False


def _same_labels(manifest: Manifest, table: Table, options: Any) -> list[str] | None:
    """Return the columns that hold the checkpoint's targets, unless these rows have other ones."""
    names = options.label_column or manifest.targets.columns
    columns = [column for name in names if (column := table.find(name))]
    if options.task not in (None, manifest.task):
        return None
    if manifest.task != "classification":
        return columns if len(columns) == len(names) and names == manifest.targets.columns else None
    if len(columns) < len(names):
        columns = [column] if (column := first_named(table, LABEL_NAMES)) else []
    if not columns:
        return None
    label_map = parse_label_map(options.label_map) or manifest.targets.label_map
    labels = [each for each in Labels.of(table, columns, label_map).values if each]
    find = ClassFinder(manifest.labels, manifest.targets.aliases)
    known = {label for label in set(labels) if find(label) is not None}
    return columns if 2 * sum(label in known for label in labels) >= len(labels) else None


def without_tuned_rows(setup: Setup) -> Setup:
    """No fold can hold out a row whose label the backbone's own NVIB has learnt."""
    parent = setup.opened.parent
    if parent is None or parent.manifest.nvib is None or not parent.manifest.nvib.tuned:
        return setup
    is_tuned_on = setup.also_seen.matches(setup.fitting)[0]
    if not is_tuned_on.any():
        return setup
    found = f"The NVIB of {parent.folder} was fitted on {is_tuned_on.sum():,} of the"
    found += f" {len(is_tuned_on):,} fitting rows"
    if (~is_tuned_on).sum() < FEWEST_ROWS:
        raise InputError(
            f"{found}, so a head would be too sure of them. Fit it on other rows, or on the "
            "original model."
        )
    note(f"{found}, so they are left out.")
    kept = take_tables(setup.fitting.tables, np.flatnonzero(~is_tuned_on))
    retract(setup.said)
    return setup.divided(replace(setup.splits, fitting=list(kept)))
