"""Opening a checkpoint with the rows that it is to score: those given, or its own test rows."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from uqtool.data.relations import Grouping, named_grouping, with_guessed_groups
from uqtool.data.rounds import no_class_label, own_columns
from uqtool.data.rows import Rows
from uqtool.data.sources import WHOLE, Reader, Source
from uqtool.data.splits import Origin, open_labelled, undivided, with_labels
from uqtool.data.table import Table
from uqtool.decisions.reference import required
from uqtool.errors import InputError
from uqtool.messages import listing, note, warn
from uqtool.options.parse import refuse_given
from uqtool.options.values import Several, flag
from uqtool.predictor.loaders import checked_module, through_module
from uqtool.predictor.manifest import Manifest
from uqtool.predictor.predictor import Predictor
from uqtool.predictor.stored import SPLIT_FILE, Stored
from uqtool.storage.places import without_split
from uqtool.tasks.plan import Plan, RowReader, make_plan, rows_digest

NEED_LABELS = ("baseline", "ood", "ood_label", "shift", "group_column", "corrupt", "fgsm")


def open_with_rows(
    stored: Stored, options: Any, module: nn.Module | None
) -> tuple[Manifest, Predictor, Plan]:
    """The plan still holds any rows that were fitted on."""
    refuse_given(
        options, ["ignore_column", "classes"], "has no effect, as a checkpoint knows its own"
    )
    if (features := checked_module(stored.manifest, module)) is not None:
        options = through_module(features, options)
    manifest, predictor = stored.open(options)
    reader = RowReader(manifest.inputs, predictor.task, options)
    label = options.ood_label or (manifest.data.ood_label if manifest.data else None)
    if options.data is None:
        test, outliers = _remembered(stored, reader, options)
    else:
        source = open_labelled(options.data, options).changed(reader.gathered)
        table = source.scored_table()
        if _lacks_labels(table, reader, predictor):
            test, outliers = reader.unlabelled(source.name, table, main=True), {}
        else:
            if predictor.task.classifies and own_columns(table):
                label = label or no_class_label(table, reader.label_columns(table), manifest.labels)
            columns = reader.label_columns(table) if label else []
            splits = undivided(source, options, columns, label)
            test, outliers = reader.labelled(source.name, *splits.test), splits.outliers
    test = test.sample(options.max_rows, options.seed)
    for warning in manifest.warnings:
        warn(warning)
    grouping = manifest.data.grouping if manifest.data else Grouping()
    if options.split_by:
        grouping, test = named_grouping(test.tables[0], options.split_by, None), test.grouped(None)
    elif options.data is not None and not grouping.split_by:
        labels = [] if test.targets is None else reader.label_columns(test.tables[0])
        classes = labels[0] if labels and predictor.task.classifies else None
        grouping = grouping.model_copy(update={"time_column": None})
        grouping = with_guessed_groups(
            grouping, test.tables[0], [*labels, *manifest.inputs.columns], classes
        )
    plan = make_plan(reader, options, test, grouping, outliers, manifest.decisions.coverage_by)
    is_own_split = options.data is None and manifest.data is not None and manifest.data.is_split
    return manifest, predictor, replace(plan, is_own_split=is_own_split)


def without_seen_rows(stored: Stored, plan: Plan) -> Plan:
    """The fit's own test rows are among them only if an update was given those."""
    in_test = not plan.is_own_split or bool(stored.manifest.updates)
    return plan.without(stored.seen(), in_test=in_test)


def _lacks_labels(table: Table, reader: RowReader, predictor: Predictor) -> bool:
    """Say whether the rows are to be judged as a batch, having refused what then cannot be."""
    options, inputs = reader.options, reader.options.input_column or reader.schema.columns
    if predictor.detector is None or options.label_column or options.labels:
        return False
    if not predictor.task.schema.are_absent(table, inputs, predictor.task.label_names):
        return False
    wanted = listing(map(repr, predictor.task.schema.columns))
    lacks = f"{table.name} has no labels in a column {wanted} (--label-column)"
    required(predictor.reference, f"{lacks}. Judging such a batch")
    for name in NEED_LABELS:
        if getattr(options, name, None):
            raise InputError(f"{lacks}, and {flag(name)} needs them.")
    # The labels may be in a column of another name.
    has_others = len(table.columns) > len(inputs) and not table.is_listing
    (warn if has_others else note)(f"{lacks}, so its figures are estimates.")
    return True


def _remembered(stored: Stored, reader: RowReader, options: Any) -> tuple[Rows, dict[str, Table]]:
    manifest, split = stored.manifest, stored.files[SPLIT_FILE]
    assert manifest.data is not None
    origin = manifest.data.test
    if manifest.data.folds:
        raise InputError(
            f"This head was fitted on every row of {manifest.data.name} (--folds), so none is left "
            "to score. Pass new rows as --data. The out-of-fold figures are in "
            f"{stored.folder / 'report.html'}."
        )
    if options.ood_label or options.labels:
        raise InputError("--ood-label and --labels describe --data. Pass that too.")
    source = _reopened(origin)
    changed = InputError(
        f"{origin.address or origin.name} has changed since the fit, so its test rows cannot be "
        "told from its fitting rows. Pass the rows to score as --data."
    )
    if origin.labels_file is not None:
        source = with_labels(source, origin.labels_file, origin)
    if origin.split not in source.splits:
        raise changed
    whole = reader.gathered(source.splits[origin.split]())
    tables = {
        key: replace(whole, rows=positions.numpy())
        for key, positions in split.items()
        if key.endswith("_positions")
    }
    if any(int(table.rows.max()) >= len(whole.arrow) for table in tables.values()):
        raise changed
    test = reader.labelled(origin.name, tables["test_positions"])
    if rows_digest(reader.task, test) != manifest.data.test_digest and not (
        options.label_map or options.label_column or options.input_column
    ):
        raise changed
    if "test_groups" in split:
        test = test.grouped(split["test_groups"].numpy())
    outliers = tables.get("outlier_positions")
    return test, {manifest.data.ood_label or "": outliers} if outliers else {}


def _reopened(origin: Origin) -> Source:
    if not (place := origin.address or ", ".join(origin.addresses)):
        raise InputError(
            "This checkpoint was fitted on data in memory. Pass the rows to score as --data."
        )
    sources = Reader(encoding=origin.encoding, decimal=origin.decimal)
    try:
        if origin.addresses:
            return sources.open(Several(origin.addresses), fitting=origin.split != WHOLE)
        # On another machine the same data may be found by its short name.
        moved = Path(place).is_absolute() and not Path(without_split(place)[0]).exists()
        return sources.open(origin.name if moved else place)
    except InputError as error:
        raise InputError(
            f"The checkpoint's test rows were in {place}, which cannot be read now. "
            f"Pass the rows to score as --data. ({error})"
        ) from error
