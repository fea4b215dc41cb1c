"""Settling, from the data and the model, the task and the columns."""

from uqtool.data.columns import guess_input_columns, guess_label_columns, guess_task
from uqtool.data.labels import Labels, parse_label_map
from uqtool.data.leaks import without_running_numbers
from uqtool.data.relations import named_grouping, with_guessed_groups
from uqtool.data.schema import TargetSchema
from uqtool.data.sources import Source
from uqtool.data.splits import first_table
from uqtool.data.table import is_list
from uqtool.errors import InputError
from uqtool.options.commands import ScoringOptions
from uqtool.options.values import Modality
from uqtool.tasks.base import Layout
from uqtool.tasks.table import find_head_task


def find_layout(
    source: Source, modality: Modality | None, task: str | None, options: ScoringOptions
) -> Layout:
    """With no `modality`, there is no backbone: the inputs are embeddings or a table's columns."""
    table = first_table(source)
    inputs = [table.require(name, "--input-column") for name in options.input_column]
    labels = [table.require(name, "--label-column") for name in options.label_column]
    segments = [c for name in [options.group_column] if name and (c := table.find(name))]
    grouping = named_grouping(table, options.split_by, getattr(options, "time_column", None))
    labels = labels or guess_label_columns(table, [*inputs, *segments, *grouping.columns])
    if len({*inputs, *labels}) < len(inputs) + len(labels):
        raise InputError(
            "A column is named twice by --input-column and --label-column. Use it once."
        )
    task = task or guess_task(table, labels)
    if modality is None:
        has_vectors = any(is_list(table.type(column)) for column in inputs or table.columns)
        modality = "vector" if has_vectors else "table"
    targets = TargetSchema(columns=labels, label_map=parse_label_map(options.label_map))
    classes = labels[0] if find_head_task(task).problem == "classification" else None
    if modality != "table":
        inputs = inputs or guess_input_columns(table, modality, [*labels, *grouping.columns])
    grouping = with_guessed_groups(grouping, table, [*inputs, *labels], classes)
    if not inputs:
        inputs = guess_input_columns(table, modality, [*labels, *grouping.columns])
        if classes:
            inputs = without_running_numbers(table, inputs, Labels.read(table, classes, {}).values)
    return Layout(task, modality, inputs, targets, grouping)
