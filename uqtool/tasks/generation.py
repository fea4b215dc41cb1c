"""Text that a model writes: summaries, translations and continuations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from uqtool.backbones.spec import OwnHead
from uqtool.data.columns import possible_references, stand_in_columns
from uqtool.data.inputs import read_texts
from uqtool.data.names import REFERENCE_NAMES
from uqtool.data.rows import Rows
from uqtool.data.schema import TargetSchema
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import listing, warn
from uqtool.metrics import generation
from uqtool.metrics.calibration import BINS, reliability
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.summary import Summary
from uqtool.options.values import TARGETS
from uqtool.tasks.base import Facts, Gallery, Layout
from uqtool.tasks.scored import Scored

PRIMARY = {"summarisation": "rouge_l", "translation": "bleu", "language-modelling": "perplexity"}
SHOWN_AT_EACH_END = 2


@dataclass
class TextGeneration:
    name: str
    labels: list[str]
    schema: TargetSchema  # a language model has no column of references

    refused: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("ood", "ood_label", "ood_score"),
        "needs an outlier score, which written text lacks; --shift scores other data",
    ) | dict.fromkeys((*TARGETS, "positive", "coverage_by"), "does not apply to written text")
    idle: ClassVar[Sequence[str]] = ("coverage", "label_map")

    @classmethod
    def describe(
        cls, layout: Layout, fitting: list[Table], test: Table, own: OwnHead | None
    ) -> tuple[Self, None]:
        return cls(layout.task, [], layout.targets), None

    @staticmethod
    def table_strata(layout: Layout, table: Table) -> Array:
        return np.zeros(len(table))

    @property
    def primary(self) -> str:
        return PRIMARY[self.name]

    def label_columns(self, table: Table, given: Sequence[str], inputs: Sequence[str]) -> list[str]:
        if not self.schema.columns:
            refuse_references(given)
            return []
        if given or all(map(table.find, self.schema.columns)):
            return self.schema.find_columns(table, given, inputs)
        taken = [column for name in inputs if (column := table.find(name))]
        taken = taken or stand_in_columns(
            table, "text", inputs, list(filter(None, map(table.find, REFERENCE_NAMES)))
        )
        column, lacks = (
            reference_column(table, taken),
            f"{table.name} has no {self.schema.columns[0]!r}",
        )
        warn(f"{lacks}, so its references are read from {column!r} (--label-column).")
        return [column]

    def read_targets(self, table: Table, columns: list[str], label_map: dict[str, str]) -> Array:
        return np.array(read_texts(table, columns[0]), dtype=object)

    def strata(self, targets: Array) -> Array:
        return np.zeros(len(targets))

    def identify(self, targets: Array) -> list[str]:
        return targets.tolist()

    def text_scores(
        self, outputs: Sequence[str], references: Sequence[str], tokeniser: str
    ) -> Frame:
        if self.primary == "bleu":
            return {"bleu_counts": generation.bleu_counts(outputs, references, tokeniser)}
        return {"rouge_l": generation.rouge_l(outputs, references)}

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        return generation.statistics(frame)

    def slices(self, scored: Scored, seed: int) -> dict[tuple[str, ...], Summary]:
        return {}

    def curves(self, scored: Scored) -> dict[str, Any]:
        sums = {m: f["token_bins"].sum(axis=0).reshape(BINS, -1) for m, f in scored.frames.items()}
        return {"reliability": {model: reliability(each) for model, each in sums.items()}}

    def tallies(self, scored: Scored) -> dict[str, Any]:
        return {}

    def gallery(self, scored: Scored) -> Gallery | None:
        if not scored.outputs:
            return None
        gains = self._gains(scored)
        order = np.argsort(
            gains if gains.any() else self._overlaps(scored, "fitted"), kind="stable"
        )
        ends = dict.fromkeys([*order[::-1][:SHOWN_AT_EACH_END], *order[:SHOWN_AT_EACH_END]])
        reading = "The best rows, then the worst."
        if gains.any():
            reading = "The rows that gained most, then those that lost most."
        return Gallery("What the model wrote", reading, np.array([*ends]))

    def facts(self, rows: Rows, scored: Scored, row: int) -> Facts:
        assert rows.targets is not None
        models = ["original", "fitted"] if self._gains(scored).any() else ["fitted"]
        return [("reference", rows.targets[row]), *((m, scored.outputs[m][row]) for m in models)]

    def _gains(self, scored: Scored) -> Array:
        return self._overlaps(scored, "fitted") - self._overlaps(scored, "original")

    def _overlaps(self, scored: Scored, model: str) -> Array:
        statistic = self.statistics(scored.frames[model])[self.primary]
        return statistic.reduce(statistic.columns)


def reference_column(table: Table, inputs: Sequence[str]) -> str:
    columns = possible_references(table, inputs)
    if len(columns) != 1:
        found = f"could have them in {listing(map(repr, columns))}" if columns else "has none"
        raise InputError(
            f"The model needs reference texts, and {table.name} {found}. Name them with "
            "--label-column."
        )
    return columns[0]


def refuse_references(given: object) -> None:
    if given:
        raise InputError(
            "A language model is scored on its input's own tokens, so labels or answers would go "
            "unread. Leave --label-column and --labels out; to score answers, join each to its "
            "question in one column."
        )
