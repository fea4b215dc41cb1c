"""Finding a task: by its name, or from the rows and the model."""

from collections.abc import Callable, Collection
from importlib import import_module

from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.spec import OwnHead
from uqtool.data.guessing import guess_task
from uqtool.data.table import Table
from uqtool.messages import note
from uqtool.options.commands import EvaluateOptions
from uqtool.options.groups import ScoringOptions
from uqtool.options.tasks import TASKS
from uqtool.tasks.base import Task
from uqtool.tasks.columns import ColumnRoles, single_labels, with_inputs
from uqtool.tasks.logged import find_logged_roles, logged_kind
from uqtool.tasks.results import Report, Wording


def find_task(name: str) -> type[Task]:
    module, _, kind = TASKS[name].partition(":")
    return getattr(import_module(module), kind)


def wording_of(report: Report) -> Wording:
    return find_task(report["task"]).wording(report["models"]["fitted"])


def find_roles(
    table: Table,
    model: ModelFiles | None,
    options: ScoringOptions,
    own_head: Callable[[], OwnHead | None],
    among: Collection[str],
) -> ColumnRoles:
    """Return the task and its columns. `own_head` loads the model, so it is the last resort."""
    if scores := logged_kind(options):
        if options.task is not None:
            find_task(options.task).refuse_options(options)
        return find_logged_roles(table, scores, options)
    for name in (name for name in TASKS if name in among and options.task in (None, name)):
        kind = find_task(name)
        if options.task or kind.recognises(table, model, options):
            kind.refuse_options(options)
            roles = kind.find_roles(name, table, model, options)
            note(f"Task: {roles.task} (--task).")
            return roles

    def outputs() -> tuple[int, str | None]:
        if (own := own_head()) is None:
            return 0, None
        return len(own.bias), "regression" if own.may_regress else own.problem

    modality = model.modality if model else None
    # A plain model does only what it was made for.
    own = own_head() if isinstance(options, EvaluateOptions) else None
    are_numbers = bool(own and own.problem == "regression")
    labels = single_labels(table, model, options, are_numbers=are_numbers)
    name = "regression" if are_numbers else guess_task(table, labels, outputs)
    return with_inputs(table, name, modality, labels, options, classifies=name == "classification")
