"""Settling, from the data and the model, the task and the columns."""

from collections.abc import Callable

from uqtool.backbones.spec import OwnHead
from uqtool.data.columns import guess_input_columns
from uqtool.data.labels import Labels, parse_label_map
from uqtool.data.leaks import without_running_numbers
from uqtool.data.other_tasks import (
    check_not_scores,
    check_single_labels,
    refuse_choices,
    refuse_label_lists,
)
from uqtool.data.relations import named_grouping, with_guessed_groups
from uqtool.data.schema import TargetSchema
from uqtool.data.sources import Source
from uqtool.data.splits import first_table
from uqtool.data.table import Table, is_list
from uqtool.data.targets import guess_label_columns, guess_task
from uqtool.errors import InputError
from uqtool.options.commands import ScoringOptions
from uqtool.options.declare import flag
from uqtool.options.values import Modality
from uqtool.tasks.base import Layout
from uqtool.tasks.logged_layout import find_logged_layout, logged_kind
from uqtool.tasks.table import find_head_task


def find_layout(
    source: Source,
    modality: Modality | None,
    task: str | None,
    options: ScoringOptions,
    own_head: Callable[[], OwnHead | None] = lambda: None,
) -> Layout:
    """With no `modality`, there is no backbone: the inputs are embeddings or a table's columns.

    `own_head` loads the model, so it is called only where the labels leave the task in doubt.
    """
    table = first_table(source)
    if kind := logged_kind(options):
        return find_logged_layout(table, kind, options)
    inputs, labels, ignored, categorical = _named_columns(table, options)
    segments = [c for name in [options.group_column] if name and (c := table.find(name))]
    grouping = named_grouping(table, options.split_by, getattr(options, "time_column", None))
    if modality == "text" and not inputs:
        refuse_choices(table, [*labels, *ignored])
    if modality in ("image", "audio"):  # first, as an id may pass for a label
        inputs = inputs or guess_input_columns(
            table, modality, [*labels, *ignored, *grouping.columns]
        )
    taken = [*inputs, *ignored, *categorical, *segments, *grouping.columns]
    labels = labels or guess_label_columns(table, taken, has_model=modality is not None)

    refuse_label_lists(table, labels)
    if task != "regression":
        check_single_labels(table, labels[0], is_asked=task is not None)
    task = task or guess_task(table, labels, lambda: _outputs(own_head()))
    classifies = find_head_task(task).problem == "classification"
    if modality is None:
        free = inputs or [column for column in table.columns if column not in ignored]
        modality = "vector" if any(is_list(table.type(column)) for column in free) else "table"
    if categorical and modality != "table":
        raise InputError(
            f"--categorical-column is for tables, not {modality} inputs. Leave it out."
        )

    taken = [*labels, *ignored]
    if modality != "table":
        inputs = inputs or guess_input_columns(table, modality, [*taken, *grouping.columns])
    grouping = with_guessed_groups(
        grouping, table, [*inputs, *taken, *categorical], labels[0] if classifies else None
    )
    if not inputs:
        inputs = guess_input_columns(table, modality, [*taken, *grouping.columns], categorical)
        if classifies:
            inputs = without_running_numbers(table, inputs, Labels.of(table, labels, {}).values)
    if classifies and modality in ("table", "vector"):
        check_not_scores(table, inputs, labels, is_asked=bool(options.input_column))
    targets = TargetSchema(columns=labels, label_map=parse_label_map(options.label_map))
    return Layout(task, modality, inputs, targets, grouping, categorical)


def _named_columns(table: Table, options: ScoringOptions) -> list[list[str]]:
    names = ("input_column", "label_column", "ignore_column", "categorical_column")
    inputs, labels, ignored, categorical = found = [
        [table.require(column, flag(name)) for column in getattr(options, name, ())]
        for name in names
    ]
    roles = [*(inputs or categorical), *labels, *ignored]
    if len(set(roles)) < len(roles):
        raise InputError(
            f"The column {max(roles, key=roles.count)!r} is named twice, as an input, a label or "
            "one to ignore. Use it once."
        )
    if inputs and (unused := [column for column in categorical if column not in inputs]):
        raise InputError(f"--categorical-column {unused[0]} is no --input-column. Add it there.")
    return found


def _outputs(own: OwnHead | None) -> tuple[int, str | None]:
    if own is None:
        return 0, None
    return len(own.bias), "regression" if own.may_regress else own.problem
