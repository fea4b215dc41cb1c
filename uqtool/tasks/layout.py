"""Settling, from the data and the model, the task and the columns."""

from collections.abc import Callable

from uqtool.backbones.loading.locate import Located
from uqtool.backbones.spec import OwnHead
from uqtool.data.columns import guess_input_columns
from uqtool.data.other_tasks import (
    check_single_labels,
    refuse_choices,
    refuse_label_lists,
)
from uqtool.data.relations import named_grouping
from uqtool.data.sources import Source
from uqtool.data.splits import first_table
from uqtool.data.targets import guess_label_columns, guess_task
from uqtool.messages import note
from uqtool.options.groups import ScoringOptions
from uqtool.options.values import Modality
from uqtool.tasks.base import Layout, refuse_options
from uqtool.tasks.columns import named_columns, with_inputs
from uqtool.tasks.logged_layout import find_logged_layout, logged_kind
from uqtool.tasks.table import STRUCTURED_TASKS, find_head_task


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
    inputs, labels, ignored, categorical = named_columns(table, options)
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
    return with_inputs(table, task, modality, labels, options, classifies=classifies)


def find_structured_layout(
    source: Source, model: Located | None, task: str | None, options: ScoringOptions
) -> Layout | None:
    """Return the layout of answers, tagged words or several labels, if the rows hold those."""
    table = first_table(source)
    for name, kind in STRUCTURED_TASKS.items():
        if name == task or (
            task is None and not logged_kind(options) and kind.recognises(table, model, options)
        ):
            note(f"Task: {name} (--task).")
            refuse_options(kind, options)
            return kind.find_layout(table, model, options)
    return None


def _outputs(own: OwnHead | None) -> tuple[int, str | None]:
    if own is None:
        return 0, None
    return len(own.bias), "regression" if own.may_regress else own.problem
