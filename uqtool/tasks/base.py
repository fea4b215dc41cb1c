"""What every task does. Each is a subclass of `Task`, rebuilt from the manifest.

    rows → reader → features → head → prediction → claims and truths → decisions → report

The defaults serve one class or number a row, so a task overrides only what is its own.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.features import Features, FeatureSource
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.spec import OwnHead
from uqtool.data.inputs import Inputs, items_in_memory
from uqtool.data.rows import Rows
from uqtool.data.schema import InputSchema, TargetSchema
from uqtool.data.table import Table
from uqtool.decisions.correction import Correctable, Correction, Units
from uqtool.decisions.held_out import Claims, Truths, claims_of, truths_of
from uqtool.decisions.policy import Rules
from uqtool.heads.base import Frozen, Linear
from uqtool.heads.baselines import unscaled
from uqtool.heads.predictions import ClassPrediction, as_frame
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.summary import Summary
from uqtool.options.groups import Options
from uqtool.options.heads import HeadSettings
from uqtool.options.parse import refuse_given
from uqtool.options.values import Problem
from uqtool.tasks.columns import ColumnRoles, single_labels, with_inputs
from uqtool.tasks.fits import FitInputs, TaskFit, fit_with_baselines
from uqtool.tasks.results import Facts, Gallery, Report, Scored, Wording

Trait = Literal[
    "head",  # is fitted, so that it has held-out rows and an outlier score
    "claims",  # that it may withhold
    "truths",  # that sets or intervals must hold
    "label names",
    "one target",  # a class or numbers for each row, which any --head predicts
    "one class",
    "row features",  # pooled from an image, a text, a sound or a table's row
    "own head",  # the model's may predict the targets
    "prompts",
    "generation",
    "decoding",  # is the user's to set
    "boxes",
    "speech",
    "graph",  # the reader can be traced, for `forward` and `export`
]
ONE_TARGET: tuple[Trait, ...] = (
    "head",
    "truths",
    "one target",
    "row features",
    "own head",
    "graph",
)
# What each option needs of a task, and why it is refused without that.
NEEDS: dict[Trait, tuple[str, Sequence[str]]] = {
    "head": ("needs a fitted head, so for generated text use --shift", ("ood", "ood_score")),
    "claims": ("is for tasks whose predictions are right or wrong", ("target_error",)),
    "truths": ("is for tasks with sets or intervals", ("coverage", "coverage_by")),
    "label names": ("is for tasks whose labels have names", ("label_map",)),
    "one target": (
        "is for one class or number a row",
        (
            *("fgsm", "probability_column", "logit_column", "prediction_column", "head"),
            *(each.name for each in fields(HeadSettings)),
        ),
    ),
    "one class": (
        "is for one class a row (--task classification)",
        (
            *("positive", "target_recall", "target_precision", "miss_cost"),
            *("ood_label", "adapt", "classes", "unlabelled"),
        ),
    ),
    "row features": ("is for tasks that pool a row's features", ("pooling", "last_layer")),
    "own head": ("is for tasks that a model's own head can serve", ("no_own_head",)),
    "prompts": ("is for --task answer", ("prompt", "answer_column", "logprobs_column", "grade")),
    "boxes": ("is for --task detection", ("box_format",)),
    "speech": ("is for --task transcription", ("language",)),
    "generation": ("is for models that generate text", ("max_new_tokens",)),
    "decoding": (
        "is for summaries, translations and continuations",
        ("prefix", "num_beams", "min_new_tokens"),
    ),
}


class Batch(NamedTuple):
    """Some rows, as a head is given them."""

    features: Features  # within their bounds
    out_of_range: Tensor | None = None  # (rows,): those that were not
    spread: Tensor | None = None  # (targets,): how unsure such a row's numbers are
    flagged: Tensor | None = None  # (rows,): whatever their score, as out of range or for a new gap
    inputs: Any = None  # unless only tensors were given
    targets: Array | None = None  # only to say which units are not to be scored


@dataclass
class Task:
    name: str
    labels: list[str]  # the classes in order, or the targets' names
    schema: TargetSchema

    traits: ClassVar[Set[Trait]]
    problem: ClassVar[Problem | None] = None  # with "one target": it chooses among the heads
    head_type: ClassVar[Any] = None  # without: the `Frozen` that `fit` makes, with a `kind`
    label_names: ClassVar[Sequence[str]] = ()  # that another file may give its labels' column
    coverage: ClassVar[float] = 0.9  # unless the user asks for another
    fixed_options: ClassVar[Sequence[str]] = ()  # that a checkpoint cannot change

    @classmethod
    def refuse_options(cls, options: Options) -> None:
        for trait, (reason, names) in NEEDS.items():
            if trait not in cls.traits:
                refuse_given(options, names, reason)

    @property
    def classifies(self) -> bool:
        return self.problem == "classification"

    # Settling the task

    @classmethod
    def is_made_for(cls, model: ModelFiles | None) -> bool:
        """Say whether the model's own head does this task, where its architecture tells."""
        return False

    @classmethod
    def recognises(cls, table: Table, model: ModelFiles | None, options: Any) -> bool:
        """Say whether these rows are for this task, where none was named."""
        return False

    @classmethod
    def find_roles(
        cls, name: str, table: Table, model: ModelFiles | None, options: Any
    ) -> ColumnRoles:
        modality, classifies = model.modality if model else None, cls.problem == "classification"
        labels = single_labels(table, model, options, are_numbers=not classifies)
        return with_inputs(table, name, modality, labels, options, classifies=classifies)

    @classmethod
    def table_strata(cls, roles: ColumnRoles, table: Table) -> Any:
        """Return each row's stratum, for the split that comes before `describe`."""
        return np.zeros(len(table))

    @classmethod
    def describe(
        cls, roles: ColumnRoles, fitting: list[Table], test: Table, own: OwnHead | None
    ) -> tuple[Self, Linear | None]:
        """Return the task of these rows, and the model's own head if it predicts their targets."""
        return cls(roles.task, [], roles.targets), None

    def refit_options(self, schema: InputSchema, table: Table, options: Any) -> dict[str, Any]:
        """Return the options that make a new fit read its own form of input as this one did."""
        return {}

    # Reading rows

    @classmethod
    def gathered(cls, table: Table, inputs: Sequence[str]) -> Table:
        """Return the task's own rows, where a file spreads each over several of its lines."""
        return table

    def read_inputs(
        self, schema: InputSchema, table: Table, given: Sequence[str], labels: Sequence[str]
    ) -> Inputs:
        """`given` are the columns that the user named, and `labels` those that hold no input."""
        return schema.read(table, given, labels)

    def inputs_in_memory(self, schema: InputSchema, objects: Sequence[Any]) -> Inputs:
        return items_in_memory(objects, schema.modality, len(schema.columns))

    def label_columns(self, table: Table, given: Sequence[str], inputs: Sequence[str]) -> list[str]:
        """Return this table's columns of targets: the given ones, or else the task's own."""
        return self.schema.find_columns(table, given, inputs)

    def read_targets(self, table: Table, columns: list[str], label_map: dict[str, str]) -> Array:
        raise NotImplementedError

    def strata(self, targets: Array) -> Array:
        return targets if self.classifies else np.zeros(len(targets), dtype=np.int64)

    def identify(self, targets: Array) -> list[Any]:
        """Return each target in a form that is the same for every model."""
        return targets.tolist()

    @classmethod
    def reader(cls, source: FeatureSource, settings: Any) -> FeatureSource:
        """Return how this task reads the model. `settings` are its `prompting` or `generation`."""
        return source

    def scored_features(self, reader: Any, rows: Rows) -> Features | None:
        """Return what a report scores, if that takes the targets too."""
        return None

    # Fitting and predicting

    def fit(self, given: FitInputs) -> TaskFit:
        return fit_with_baselines(given, self.labels, self.primary)

    def plain_head(self, own: Linear, features: Callable[[], Features]) -> Frozen:
        """Return the model's own head, as `predict` takes one. `features` are the scored rows'."""
        return unscaled(own)

    def predict(self, head: Any, batch: Batch) -> Any:
        found = head.read(batch.features.last, batch.features.layers)
        if batch.out_of_range is None:
            return found
        return found.with_flat_prediction(batch.out_of_range, batch.spread)

    def claims(self, prediction: Any, targets: Array | None) -> Claims | None:
        return claims_of(prediction, targets) if "claims" in self.traits else None

    def truths(self, prediction: Any, targets: Array) -> Truths | None:
        return truths_of(prediction, targets) if "truths" in self.traits else None

    def units(self, prediction: Any, targets: Array) -> Units | None:
        """Return the part of a prediction that `update` recalibrates, with its truth."""
        if not isinstance(prediction, Correctable):
            return None
        device = next(iter(vars(prediction).values())).device
        found = Units(prediction, torch.tensor(targets, device=device))
        return found.take(found.targets < len(self.labels)) if self.classifies else found

    def corrected(self, prediction: Any, correction: Correction) -> Any:
        """Return the prediction with that part recalibrated."""
        return correction(prediction)

    def logits(self, head: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each unit's logits and its class, on which NVIB is fitted."""
        assert batch.targets is not None
        units = self.units(self.predict(head, batch), batch.targets)
        assert units is not None
        if isinstance(units.prediction, ClassPrediction):
            return units.prediction.log_probs, units.targets
        odds = units.prediction.logits.flatten()
        return torch.stack([0 * odds, odds], dim=1), units.targets.flatten().long()

    def suspects(self, prediction: Any, targets: Array) -> dict[str, Any]:
        """Return the labels that the prediction disputes: each one's `row`, `chance` and more."""
        raise NotImplementedError

    def outputs(self, prediction: Any) -> dict[str, Tensor]:
        """Return what the module's `forward` and the exported graph give."""
        raise NotImplementedError

    def decided(self, prediction: Any, rules: Rules) -> dict[str, Tensor]:
        """Return the decisions as tensors, which the exported graph gives too."""
        raise NotImplementedError

    def columns(self, prediction: Any, rules: Rules, outliers: Frame) -> dict[str, Any]:
        """Return what `predict` writes, with the outlier columns in their place."""
        return as_frame(self.outputs(prediction) | self.decided(prediction, rules)) | outliers

    def graph_inputs(self, reader: Any, texts: list[str]) -> tuple[Inputs, dict[str, Tensor]]:
        """For a form of input of its own: return rows of these texts, and the graph's inputs."""
        raise NotImplementedError

    def attack_loss(self, prediction: Any, targets: Tensor) -> Tensor:
        return prediction.nll(targets).sum()

    # Reporting

    @property
    def primary(self) -> str:
        """The metric that the verdict compares."""
        return "nll"

    @property
    def estimated(self) -> str:
        """The metric of its claims that their confidence foretells."""
        return "accuracy"

    def row_scores(self, prediction: Any, targets: Array | None, rules: Rules) -> Frame:
        """Return what `statistics`, `curves` and `facts` read. Outliers have no targets."""
        raise NotImplementedError

    def totals(self, prediction: Any, targets: Array) -> Frame:
        """Return sums that are too large to keep by row. `statistics` gets them in its frame."""
        return {}

    def decoded(self, prediction: Any) -> list[str] | None:
        """Return each row's prediction in words, for `facts`."""
        return None

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        raise NotImplementedError

    def slices(self, scored: Scored, seed: int) -> dict[tuple[str, ...], Summary]:
        """Return the figures by class or by target, under their place in the report."""
        return {}

    def curves(self, scored: Scored) -> dict[str, Any]:
        return {}

    def tallies(self, scored: Scored) -> dict[str, Any]:
        """Return further entries of the report, such as the commonest confusions."""
        return {}

    def gallery(self, scored: Scored) -> Gallery | None:
        """Return the test rows most worth a look."""
        return None

    def facts(self, rows: Rows, scored: Scored, row: int) -> Facts:
        """Return what the page says beside a row, which may have no target."""
        return [("said", scored.outputs["fitted"][row])] if scored.outputs else []

    def illustration(self, rows: Rows, scored: Scored, row: int) -> dict[str, Any]:
        """Return an `image`, or `words` with their confidence, to show in place of the input."""
        return {}

    @classmethod
    def wording(cls, figures: Report) -> Wording:
        """`figures` are the fitted model's, and empty before anything is scored."""
        return Wording()

    @classmethod
    def summary(cls, report: Report) -> str | None:
        """Return what the model can do, in a sentence, if the usual one would not serve."""
        return None

    @classmethod
    def findings(cls, report: Report) -> Iterator[str]:
        yield from ()
