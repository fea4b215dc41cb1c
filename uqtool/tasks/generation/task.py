"""Generation has no head: its reader gives the scores. A language model has no references."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from uqtool.backbones.extractor import Extractor
from uqtool.backbones.features import Features, FeatureSource
from uqtool.backbones.generator import Generation, generator_class, is_causal
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.data.guessing import (
    first_named,
    guess_input_columns,
    only_one,
    possible_references,
    stand_in_columns,
)
from uqtool.data.inputs import read_texts
from uqtool.data.names import REFERENCE_NAMES, normalise_name
from uqtool.data.other_tasks import refuse_choices
from uqtool.data.relations import named_grouping, with_guessed_groups
from uqtool.data.rows import Rows
from uqtool.data.schema import TargetSchema
from uqtool.data.table import Table
from uqtool.decisions.policy import Rules
from uqtool.errors import InputError
from uqtool.heads.predictions import as_array, as_frame
from uqtool.messages import listing, note, warn
from uqtool.metrics import generation
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.tasks.base import Batch, Task, Trait
from uqtool.tasks.columns import ColumnRoles, named_columns
from uqtool.tasks.generation.reader import TextReader
from uqtool.tasks.results import Facts, Gallery, Scored, texts_from_bytes

LANGUAGE = re.compile(r"(?!id$)[a-z]{2}")
ANSWER_NAMES = ("answer", "answers", "target", "targets", "completion", "response", "output")
TRANSLATORS = ("marian", "m2m_100", "mbart", "fsmt")

PRIMARY = {"summarisation": "rouge_l", "translation": "bleu", "language-modelling": "perplexity"}
SHOWN_AT_EACH_END = 2


def find_text_roles(
    table: Table, located: ModelFiles, task: str | None, options: Any
) -> ColumnRoles:
    if task is not None and is_causal(located) != (task == "language-modelling"):
        suitable = "language-modelling" if is_causal(located) else "summarisation or translation"
        raise InputError(f"This model cannot do --task {task}. It can do {suitable}.")
    if len(options.input_column) > 1 or len(options.label_column) > 1:
        raise InputError("This model reads one --input-column, against one --label-column.")
    references = [table.require(name, "--label-column") for name in options.label_column]
    inputs = [table.require(name, "--input-column") for name in options.input_column]
    grouping = named_grouping(table, options.split_by, options.time_column)
    unread = [*grouping.columns, *named_columns(table, options)[2]]
    languages = [column for column in table.columns if LANGUAGE.fullmatch(normalise_name(column))]
    if not inputs and len(languages) == 2:
        free = [column for column in languages if column not in references]
        english = [column for column in free if normalise_name(column) == "en"]
        inputs = [only_one(table, english or free, "the texts to translate", "--input-column")]
        note(f"{table.name}: input from {inputs[0]} (--input-column).")
    if not inputs:
        refuse_choices(table, references)
    inputs = inputs or guess_input_columns(table, "text", [*references, *unread])[:1]

    config = (located.base or located).json("config.json")
    if is_causal(located):
        refuse_references(references or options.labels)
        task = "language-modelling"
        if answers := first_named(table, ANSWER_NAMES, inputs):
            warn(f"A language model is scored on {inputs[0]!r} alone, so {answers!r} is not read.")
    else:
        if not references:
            references = [reference_column(table, [*inputs, *unread])]
            note(f"Reference column: {references[0]} (--label-column).")
        are_languages = {*inputs, *references} <= {*languages}
        translates = are_languages or config.get("model_type") in TRANSLATORS
        task = task or ("translation" if translates else "summarisation")
    source, target = normalise_name(inputs[0]), normalise_name("".join(references))
    own = _own_settings(config, task, source, target, options.prefix)
    generation = own.overridden(options, located)
    if generation.prefix:
        note(f"Each text is prefixed with {generation.prefix!r} (--prefix).")
    grouping = with_guessed_groups(grouping, table, [*inputs, *references], None)
    targets = TargetSchema(columns=references)
    return ColumnRoles(task, "text", inputs, targets, grouping, generation=generation)


def _own_settings(
    config: dict[str, Any], task: str, source: str, target: str, prefix: str | None
) -> Generation:
    by_task = config.get("task_specific_params") or {}
    keys = {"summarisation": "summarization", "translation": f"translation_{source}_to_{target}"}
    key = keys.get(task)
    if task == "translation" and key not in by_task:
        offered = {
            name: each.get("prefix") for name, each in by_task.items() if "translation" in name
        }
        if offered and prefix is None:
            raise InputError(
                f"The model needs to be told which way to translate. Pass one of its prefixes as "
                f"--prefix: {listing(map(repr, offered.values()))}."
            )
        key = next((name for name, own in offered.items() if own == prefix), None)
    settings = dict(by_task.get(key) or {})
    return Generation(prefix=settings.pop("prefix", ""), settings=settings)


def reference_column(table: Table, inputs: Sequence[str]) -> str:
    if not (columns := possible_references(table, inputs)):
        raise InputError(
            f"The model needs reference texts, and {table.name} has none. Name them with "
            "--label-column."
        )
    return only_one(table, columns, "the references", "--label-column")


def refuse_references(given: object) -> None:
    if given:
        raise InputError(
            "A language model is scored on its input's own tokens, so labels or answers would go "
            "unread. Leave --label-column and --labels out; to score answers, join each to its "
            "question in one column."
        )


class TextGeneration(Task):
    traits = frozenset[Trait]({"generation", "decoding"})

    @classmethod
    def recognises(cls, table: Table, model: ModelFiles | None, options: Any) -> bool:
        return model is not None and generator_class(model) is not None

    @classmethod
    def find_roles(
        cls, name: str, table: Table, model: ModelFiles | None, options: Any
    ) -> ColumnRoles:
        if model is None or generator_class(model) is None:
            raise InputError(f"This model does not write text, so it cannot do --task {name}.")
        return find_text_roles(table, model, options.task, options)

    @classmethod
    def reader(cls, source: FeatureSource, settings: Any) -> FeatureSource:
        assert isinstance(source, Extractor)
        return TextReader(source, settings)

    def scored_features(self, reader: TextReader, rows: Rows) -> Features:
        return reader.scores(rows, self.primary)

    def predict(self, head: None, batch: Batch) -> dict[str, Tensor]:
        return batch.features.layers

    def row_scores(self, prediction: dict[str, Tensor], targets: Any, rules: Rules) -> Frame:
        return as_frame({key: x for key, x in prediction.items() if key != "output"})

    def decoded(self, prediction: dict[str, Tensor]) -> list[str] | None:
        return texts_from_bytes(prediction["output"]) if "output" in prediction else None

    def columns(
        self, prediction: dict[str, Tensor], rules: Rules, outliers: Frame
    ) -> dict[str, Any]:
        confidence = as_array(prediction["confidence"])
        return {"prediction": self.decoded(prediction), "confidence": confidence}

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
        if not taken:
            references = list(filter(None, map(table.find, REFERENCE_NAMES)))
            taken = stand_in_columns(table, "text", inputs, references)
        column = reference_column(table, taken)
        lacks = f"{table.name} has no {self.schema.columns[0]!r}"
        note(f"{lacks}, so its references are read from {column!r} (--label-column).")
        return [column]

    def read_targets(self, table: Table, columns: list[str], label_map: dict[str, str]) -> Array:
        return np.array(read_texts(table, columns[0]), dtype=object)

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        return generation.statistics(frame)

    def curves(self, scored: Scored) -> dict[str, Any]:
        return scored.binned_curves("token_bins", with_risk=False)

    def gallery(self, scored: Scored) -> Gallery | None:
        if not scored.outputs:
            return None
        gains = self._gains(scored)
        scores, reading = gains, "The rows that gained most, then those that lost most."
        if not gains.any():
            scores, reading = self._overlaps(scored, "fitted"), "The best rows, then the worst."
        order = np.argsort(scores, kind="stable")
        ends = dict.fromkeys([*order[::-1][:SHOWN_AT_EACH_END], *order[:SHOWN_AT_EACH_END]])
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
