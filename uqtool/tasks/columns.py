"""The columns that the options name, and a row's inputs once its labels are settled."""

from uqtool.data.columns import guess_input_columns
from uqtool.data.labels import Labels, parse_label_map
from uqtool.data.leaks import without_running_numbers
from uqtool.data.other_tasks import check_not_scores
from uqtool.data.relations import named_grouping, with_guessed_groups
from uqtool.data.schema import TargetSchema
from uqtool.data.table import Table, is_list
from uqtool.errors import InputError
from uqtool.options.declare import flag
from uqtool.options.groups import ScoringOptions
from uqtool.options.values import Modality
from uqtool.tasks.base import Layout


def named_columns(table: Table, options: ScoringOptions) -> list[list[str]]:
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


def with_inputs(
    table: Table,
    task: str,
    modality: Modality | None,
    labels: list[str],
    options: ScoringOptions,
    *,
    classifies: bool = False,
) -> Layout:
    """With no `modality`, there is no backbone: the inputs are embeddings or a table's columns."""
    inputs, _, ignored, categorical = named_columns(table, options)
    grouping = named_grouping(table, options.split_by, getattr(options, "time_column", None))
    if modality is None:
        free = inputs or [column for column in table.columns if column not in (*ignored, *labels)]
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
