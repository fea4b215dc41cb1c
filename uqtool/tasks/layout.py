"""Settling, from the data and the model, the task, the columns, the classes and the splits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from uqtool.backbones.spec import OwnHead
from uqtool.data.columns import guess_input_columns, guess_label_columns, guess_task
from uqtool.data.labels import Labels, distinct_names, parse_label_map
from uqtool.data.matching import choose_classes
from uqtool.data.sampling import strata_of_numbers
from uqtool.data.schema import InputSchema, TargetSchema, read_targets
from uqtool.data.sources import Source
from uqtool.data.splits import first_table
from uqtool.data.table import Table, is_list, plain
from uqtool.errors import InputError
from uqtool.heads.base import Linear
from uqtool.messages import note, warn
from uqtool.options.commands import ScoringOptions
from uqtool.options.values import Modality, Task

MOST_CLASSES = 30_000


@dataclass(frozen=True)
class Layout:
    """Which columns hold what."""

    task: Task
    modality: Modality
    inputs: list[str]
    labels: list[str]
    label_map: dict[str, str]

    def strata(self, table: Table) -> Any:
        columns = self.label_columns(table)
        if self.task == "regression":
            return strata_of_numbers(read_targets(table, columns)[:, 0])
        return [plain(each) for each in Labels.read(table, columns[0], self.label_map).complete()]

    def label_columns(self, table: Table) -> list[str]:
        return TargetSchema(columns=self.labels).find_columns(table, [], self.inputs)


def find_layout(
    source: Source, modality: Modality | None, task: Task | None, options: ScoringOptions
) -> Layout:
    """With no `modality`, there is no backbone: the inputs are embeddings or a table's columns."""
    table = first_table(source)
    inputs = [table.require(name, "--input-column") for name in options.input_column]
    labels = [table.require(name, "--label-column") for name in options.label_column]
    groups = [c for name in [options.group_column] if name and (c := table.find(name))]
    labels = labels or guess_label_columns(table, [*inputs, *groups])
    if len({*inputs, *labels}) < len(inputs) + len(labels):
        raise InputError(
            "A column is named twice by --input-column and --label-column. Use it once."
        )
    task = task or guess_task(table, labels)
    if task == "classification" and len(labels) > 1:
        raise InputError("Classification takes one --label-column. Fit a head for each.")
    if task == "regression" and (options.label_map or options.ood_label):
        raise InputError("--label-map and --ood-label are for classes. Pass --task classification.")
    if modality is None:
        has_vectors = any(is_list(table.type(column)) for column in inputs or table.columns)
        modality = "vector" if has_vectors else "table"
    inputs = inputs or guess_input_columns(table, modality, labels)
    return Layout(task, modality, inputs, labels, parse_label_map(options.label_map))


def describe_task(
    layout: Layout, fitting: list[Table], test: Table, own: OwnHead | None
) -> tuple[dict[str, Any], Linear | None]:
    """Return the manifest's fields, and the model's own head if it predicts these targets."""
    inputs = InputSchema.describe(layout.modality, layout.inputs, fitting or [test], [test])
    targets = TargetSchema(columns=layout.labels, label_map=layout.label_map)
    described = {"task": layout.task, "inputs": inputs, "targets": targets}
    if layout.task == "regression":
        applies = own and own.problem == "regression" and len(own.bias) == len(layout.labels)
        layer = Linear(weight=own.weight, bias=own.bias) if own and applies else None
        return described | {"labels": layout.labels}, layer

    layer, names = _own_classifier(own)
    parts = [
        Labels.read(t, layout.label_columns(t)[0], layout.label_map) for t in fitting or [test]
    ]
    if not fitting or (len(fitting) == 1 and fitting[0].arrow is test.arrow):
        parts.append(Labels.read(test, layout.label_columns(test)[0], layout.label_map))
    classes = choose_classes(parts, names, own.synonyms if own and names else ())
    if len(classes.names) > MOST_CLASSES:
        raise InputError(
            f"{layout.labels[0]!r} has {len(classes.names):,} classes, and the limit is "
            f"{MOST_CLASSES:,}. Check --label-column, or pass --task regression."
        )
    targets.aliases = classes.aliases
    return described | {"labels": classes.names}, layer if classes.are_the_models else None


def refuse_constant_targets(targets: Any, labels: list[str]) -> None:
    if targets.ndim == 1 and len(np.unique(targets)) < 2:
        raise InputError(
            f"Every fitting row has the class {labels[targets[0]]!r}. Give rows of at least two "
            "classes, or check --label-column and --max-rows."
        )
    if targets.ndim == 2 and (constant := np.ptp(targets, axis=0) == 0).any():
        raise InputError(
            f"The target {labels[constant.argmax()]!r} is the same in every fitting row. "
            "Check --label-column."
        )


def _own_classifier(own: OwnHead | None) -> tuple[Linear | None, list[str] | None]:
    if own is None:
        return None, None
    if own.problem == "regression" or (
        own.problem == "multi_label_classification" and len(own.bias) > 1
    ):
        warn(f"The model's own head is for {own.problem.replace('_', ' ')}, so it is not used.")
        return None, None
    if len(own.bias) > 1:
        return Linear(weight=own.weight, bias=own.bias), distinct_names(own.labels)
    note("The model's one logit z is read as the pair (0, z).")
    weight, bias = (torch.cat([torch.zeros_like(each), each]) for each in (own.weight, own.bias))
    return Linear(weight=weight, bias=bias), ["LABEL_0", "LABEL_1"]
