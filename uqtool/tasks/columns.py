"""Which columns hold what: those that the options name, and a row's label and inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from uqtool.backbones.generator import Generation
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.spec import OwnHead
from uqtool.data.guessing import guess_input_columns, guess_label_columns
from uqtool.data.labels import Labels, parse_label_map
from uqtool.data.matching import Classes
from uqtool.data.misleading import without_running_numbers
from uqtool.data.other_tasks import (
    check_not_scores,
    check_single_labels,
    refuse_choices,
    refuse_label_lists,
)
from uqtool.data.relations import Grouping, named_grouping, with_guessed_groups
from uqtool.data.rounds import own_columns
from uqtool.data.schema import TargetSchema
from uqtool.data.scores import LoggedScores
from uqtool.data.table import Table, is_list
from uqtool.data.tabular import describe_dates
from uqtool.errors import InputError
from uqtool.options.groups import ScoringOptions
from uqtool.options.values import Modality, flag


@dataclass(frozen=True)
class ColumnRoles:
    """Which columns hold what."""

    task: str
    modality: Modality
    inputs: list[str]
    targets: TargetSchema
    grouping: Grouping
    categorical: Sequence[str] = ()  # inputs that the user calls so
    classes: Classes | None = None  # of the checkpoint that is fitted again
    scores: LoggedScores | None = None  # if the inputs are a model's outputs
    own_head: OwnHead | None = None  # which passes those on as they are
    prompting: dict[str, Any] | None = None  # the settings of the task's own reader
    generation: Generation | None = None

    def label_columns(self, table: Table) -> list[str]:
        return self.targets.find_columns(table, [], self.inputs)


def target_schema(labels: list[str], options: ScoringOptions) -> TargetSchema:
    return TargetSchema(columns=labels, label_map=parse_label_map(options.label_map))


def grouping_of(table: Table, options: ScoringOptions, taken: Sequence[str]) -> Grouping:
    """Return the groups that the user named, or else those guessed from the other columns."""
    named = named_grouping(table, options.split_by, options.time_column)
    return with_guessed_groups(named, table, taken, None)


def naming_tables(fitting: list[Table], test: Table) -> list[Table]:
    """Return the tables that say which labels exist: the test rows too, if split from one file."""
    return [*fitting, test] if all(each.arrow is test.arrow for each in fitting) else fitting


def named_columns(table: Table, options: ScoringOptions) -> list[list[str]]:
    names = ("input_column", "label_column", "ignore_column", "categorical_column")
    inputs, labels, ignored, categorical = found = [
        [table.require(column, flag(name)) for column in getattr(options, name)] for name in names
    ]
    ignored += [each for each in own_columns(table) if each not in (*ignored, *inputs, *labels)]
    roles = [*(inputs or categorical), *labels, *ignored]
    if len(set(roles)) < len(roles):
        raise InputError(
            f"The column {max(roles, key=roles.count)!r} is named twice, as an input, a label or "
            "one to ignore. Use it once."
        )
    if inputs and (unused := [column for column in categorical if column not in inputs]):
        raise InputError(f"--categorical-column {unused[0]} is no --input-column. Add it there.")
    return found


def single_labels(
    table: Table, model: ModelFiles | None, options: ScoringOptions, *, are_numbers: bool
) -> list[str]:
    """Return the columns of one class or number a row, having refused what holds something else."""
    inputs, labels, ignored, categorical = named_columns(table, options)
    segments = [c for name in [options.group_column] if name and (c := table.find(name))]
    grouping = named_grouping(table, options.split_by, options.time_column)
    modality = model.modality if model else None
    if modality == "text" and not inputs:
        refuse_choices(table, [*labels, *ignored])
    if modality in ("image", "audio"):  # first, as an id may pass for a label
        inputs = inputs or guess_input_columns(
            table, modality, [*labels, *ignored, *grouping.columns]
        )
    taken = [*inputs, *ignored, *categorical, *segments, *grouping.columns]
    labels = labels or guess_label_columns(table, taken, has_model=modality is not None)
    refuse_label_lists(table, labels)
    if not are_numbers:
        check_single_labels(table, labels[0], is_asked=options.task is not None)
    return labels


def with_inputs(
    table: Table,
    task: str,
    modality: Modality | None,
    labels: list[str],
    options: ScoringOptions,
    *,
    classifies: bool = False,
) -> ColumnRoles:
    """With no `modality`, there is no backbone: the inputs are embeddings or a table's columns."""
    inputs, _, ignored, categorical = named_columns(table, options)
    grouping = named_grouping(table, options.split_by, options.time_column)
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
    # An ignored id is no feature, but the rows that share it are still related.
    grouping = with_guessed_groups(
        grouping, table, [*inputs, *labels, *categorical], labels[0] if classifies else None
    )
    if not inputs:
        time = grouping.time_column
        left_out = grouping.split_by if time and describe_dates([table], time) else grouping.columns
        inputs = guess_input_columns(table, modality, [*taken, *left_out], categorical)
        classes = Labels.of(table, labels, {}).values if classifies else None
        inputs = without_running_numbers(table, inputs, classes)
    if classifies and modality in ("table", "vector"):
        check_not_scores(table, inputs, labels, is_asked=bool(options.input_column))
    return ColumnRoles(
        task, modality, inputs, target_schema(labels, options), grouping, categorical
    )
