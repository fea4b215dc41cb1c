"""What every task does. Each is a plain class, rebuilt from the manifest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
from torch import Tensor

from uqtool.backbones.spec import OwnHead
from uqtool.data.matching import Classes
from uqtool.data.questions import Prompting
from uqtool.data.relations import Grouping
from uqtool.data.rows import Rows
from uqtool.data.schema import TargetSchema
from uqtool.data.scores import LoggedScores
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.heads.base import Linear
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.summary import Summary
from uqtool.options.declare import flag
from uqtool.options.groups import GenerationOptions
from uqtool.options.parse import given_options, warn_if_given
from uqtool.options.values import Modality, Problem
from uqtool.tasks.scored import Scored

NO_GENERATION = {f.name: "is for models that write text" for f in fields(GenerationOptions)}
NO_ANSWERS = dict.fromkeys(("prompt", "answer_column", "grade"), "is for --task answer")
Facts = list[tuple[str, str]]


@dataclass(frozen=True)
class Layout:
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
    prompting: Prompting | None = None  # if the inputs are questions

    def label_columns(self, table: Table) -> list[str]:
        return self.targets.find_columns(table, [], self.inputs)


class Gallery(NamedTuple):
    title: str
    reading: str
    order: Array  # the rows to show, of which the page takes the first few
    is_essential: bool = False  # for the user to read, so the terminal shows it too


def mistakes(order: Array) -> Gallery:
    reading = "Check these labels first: a confident mistake is often a wrong label."
    return Gallery("The most confident mistakes", reading, order)


class Rules(NamedTuple):
    """How a prediction becomes a decision. A baseline has only the coverage and `positive`."""

    coverage: float
    quantile: Tensor | None = None  # of the conformal scores; may differ by class or by row
    abstain_below: float | None = None
    known: Tensor | None = None  # (classes,): those that a set may hold, if not all
    positive: int | None = None
    threshold: float | None = None  # the log-odds from which a row is called positive
    lenient: Tensor | None = None  # the quantile for outliers
    flagged: Tensor | None = None  # (rows,): the outliers

    def for_rows(self, flagged: Tensor | None, segments: Tensor | None) -> "Rules":
        """Also moves the tensors to the rows' device, as a loaded model may have moved."""
        if flagged is None or self.quantile is None:
            return self
        tensors = {
            k: x.to(flagged.device) for k, x in self._asdict().items() if isinstance(x, Tensor)
        }
        if segments is not None:
            tensors["quantile"] = tensors["quantile"][segments.to(flagged.device)]
        return self._replace(**tensors, flagged=flagged)  # type: ignore[arg-type]


class Task(Protocol):
    name: str
    labels: list[str]  # the classes in order, or the targets' names
    schema: TargetSchema
    refused: ClassVar[Mapping[str, str]]  # options that do not apply, and why

    def __init__(self, name: str, labels: list[str], schema: TargetSchema) -> None: ...

    @classmethod
    def describe(
        cls, layout: Layout, fitting: list[Table], test: Table, own: OwnHead | None
    ) -> tuple[Self, Linear | None]:
        """Return the task of these rows, and the model's own head if it predicts their targets."""

    @staticmethod
    def table_strata(layout: Layout, table: Table) -> Any:
        """Return each row's stratum, for the split that comes before `describe`."""

    @property
    def primary(self) -> str:
        """The metric that the verdict compares."""

    def label_columns(self, table: Table, given: Sequence[str], inputs: Sequence[str]) -> list[str]:
        """Return this table's columns of targets: the given ones, or else the task's own."""

    def read_targets(
        self, table: Table, columns: list[str], label_map: dict[str, str]
    ) -> Array: ...

    def strata(self, targets: Array) -> Array: ...

    def identify(self, targets: Array) -> list[Any]:
        """Return each target in a form that is the same for every model."""

    def statistics(self, frame: Frame) -> dict[str, Statistic]: ...

    def slices(self, scored: Scored, seed: int) -> dict[tuple[str, ...], Summary]:
        """Return the figures by class or by target, under their place in the report."""

    def curves(self, scored: Scored) -> dict[str, Any]: ...

    def tallies(self, scored: Scored) -> dict[str, Any]:
        """Return further entries of the report, such as the commonest confusions."""

    def gallery(self, scored: Scored) -> Gallery | None:
        """Return the test rows most worth a look."""

    def facts(self, rows: Rows, scored: Scored, row: int) -> Facts:
        """Return what the page says beside a row, which may have no target."""


class HeadTask(Task, Protocol):
    """A task that a head on frozen features serves."""

    problem: ClassVar[Problem]  # chooses the heads

    def row_scores(
        self, prediction: Any, targets: Tensor | None, rules: Rules
    ) -> dict[str, Tensor]:
        """Return what `statistics`, `curves` and `facts` read. Outliers have no targets."""

    def totals(self, prediction: Any, targets: Tensor) -> Frame:
        """Return sums that are too large to keep by row. `statistics` gets them in its frame."""

    def columns(self, prediction: Any, rules: Rules, outliers: Frame) -> dict[str, Any]:
        """Return what `predict` writes, with the outlier columns in their place."""

    def outputs(self, prediction: Any) -> dict[str, Tensor]:
        """Return what the module's `forward` and the exported graph give."""

    def decided(self, prediction: Any, rules: Rules) -> dict[str, Tensor]:
        """Return the decisions among `columns` as tensors, which the exported graph gives too."""

    def attack_loss(self, prediction: Any, targets: Tensor) -> Tensor: ...


def refuse_options(task: type[Task], options: object) -> None:
    warn_if_given(options, getattr(task, "idle", ()), "on this task")
    for name in given_options(options, task.refused):
        raise InputError(f"{flag(name)} {task.refused[name]}. Leave it out.")


def naming_tables(fitting: list[Table], test: Table) -> list[Table]:
    """Return the tables that say which labels exist: the test rows too, if split from one file."""
    return [*fitting, test] if all(each.arrow is test.arrow for each in fitting) else fitting


def lists(values: Any, counts: Array) -> pa.Array:
    """Return consecutive values as one list for each count."""
    return pa.ListArray.from_arrays(np.append(0, counts.cumsum()).astype(np.int32), values)


def named_sets(
    labels: Sequence[str], inside: Array, chances: Array
) -> pa.Array:  # (rows, labels) each
    """Return the labels inside each row's set, the likeliest first."""
    row, label = inside.nonzero()
    order = np.lexsort((-chances[row, label], row))
    return lists(pa.array(labels, pa.string()).take(label[order]), inside.sum(axis=1))


def as_array(values: Tensor | None, like: Tensor | None = None) -> Array:
    """A part that the head lacks becomes NaN, in the shape of `like`."""
    if values is None:
        assert like is not None
        values = like.new_full(like.shape, float("nan"))
    return values.detach().cpu().numpy()
