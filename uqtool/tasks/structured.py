"""Tasks whose row has an answer, a tag for each word or several labels, and not one target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor

from uqtool.backbones.depths import Tap
from uqtool.backbones.loading.locate import Located
from uqtool.backbones.sources import FeatureSource
from uqtool.backbones.spec import Features
from uqtool.data.inputs import Inputs
from uqtool.data.questions import Prompting
from uqtool.data.table import Table
from uqtool.decisions.outcomes import Claims, Truths
from uqtool.heads.base import FitData, Linear
from uqtool.heads.frozen import Frozen
from uqtool.metrics.estimates import Array, Frame
from uqtool.options.heads import HeadSettings
from uqtool.tasks.base import Layout, Rules, Task

ONE_TARGET = dict.fromkeys(
    (
        *("positive", "target_recall", "target_precision", "miss_cost", "coverage_by", "adapt"),
        *("ood_label", "fgsm", "suspects", "learning_curve"),
        *("probability_column", "logit_column", "prediction_column"),
        *("head", *(each.name for each in fields(HeadSettings))),
    ),
    "is for one class or number a row",
)


@dataclass(frozen=True, kw_only=True)
class Material:
    """What a head is fitted on."""

    data: FitData  # a row's own features, its relations and the model's head; no targets
    inputs: Inputs
    features: Features
    targets: Array
    taps: Sequence[Tap]  # at which the features have depths
    names: Features | None  # of the labels, read as texts


@dataclass(frozen=True, kw_only=True)
class StructuredFit:
    heads: Mapping[str, Frozen]  # `fitted`, `original` and `temperature`
    held_out_rows: Array
    held_out: Any  # the fitted head's prediction for those rows, in that order
    details: dict[str, Any]


class StructuredTask(Task, Protocol):
    """It reads the backbone, and fits and runs its head, in its own way."""

    head_type: ClassVar[Any]  # a `Frozen` with a `kind`

    @property
    def estimated(self) -> str:
        """The metric of its claims that their confidence foretells."""

    @staticmethod
    def recognises(table: Table, model: Located | None, options: Any) -> bool:
        """Say whether these rows are for this task, where none was named."""

    @staticmethod
    def find_layout(table: Table, model: Located | None, options: Any) -> Layout: ...

    @staticmethod
    def source(features: FeatureSource, prompting: Prompting | None) -> FeatureSource:
        """Return how this task reads the backbone that gives a row these features."""

    def fit(self, given: Material) -> StructuredFit: ...

    def plain_head(self, own: Linear) -> Frozen:
        """Return the model's own head, as `predict` takes one."""

    def predict(
        self, head: Any, inputs: Inputs, features: Features, far: Tensor, targets: Array | None
    ) -> Any:
        """`far` marks the rows beyond the fences. `targets` only say what is not to be scored."""

    def claims(self, prediction: Any, targets: Array | None) -> Claims: ...

    def truths(self, prediction: Any, targets: Array) -> Truths: ...

    def row_scores(self, prediction: Any, targets: Array | None, rules: Rules) -> Frame: ...

    def said(self, prediction: Any) -> list[str]:
        """Return each row's prediction as the page writes it."""

    def columns(
        self, prediction: Any, rules: Rules, outliers: Frame, far: Array
    ) -> dict[str, Any]: ...


def objects(values: Sequence[Any]) -> Array:
    """Return an array with one entry a value, even if the values are sequences of one length."""
    return np.fromiter(values, dtype=object, count=len(values))
