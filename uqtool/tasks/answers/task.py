"""Judging answers: the head, the grades, and what a report shows of them."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.extractor import Extractor
from uqtool.backbones.features import Features, FeatureSource
from uqtool.backbones.spec import OwnHead
from uqtool.data.inputs import Inputs, Items
from uqtool.data.readers.objects import table_in_memory
from uqtool.data.rows import Rows
from uqtool.data.schema import InputSchema
from uqtool.data.table import Table
from uqtool.decisions.correction import Correction, Units
from uqtool.decisions.held_out import Claims
from uqtool.decisions.policy import Rules
from uqtool.errors import InputError
from uqtool.heads.base import FitData, Linear
from uqtool.heads.binary.fit import BinaryFit, View, calibrated, fit_baseline, fit_layer, layout_of
from uqtool.heads.binary.head import BinaryHead, BinaryPrediction, fit_logistic
from uqtool.heads.core.folds import held_out_rows, make_folds
from uqtool.heads.predictions import as_array
from uqtool.messages import listing, percent
from uqtool.metrics import classification
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.tasks.answers.answering import STATISTICS
from uqtool.tasks.answers.columns import are_questions, find_answer_roles
from uqtool.tasks.answers.grading import REASONING_STARTS, final_reference, is_right
from uqtool.tasks.answers.logprobs import LogprobReader, read_logged
from uqtool.tasks.answers.reader import AnswerReader
from uqtool.tasks.answers.rows import (
    LETTERS,
    Prompting,
    Question,
    read_grades,
    read_keys,
    read_references,
)
from uqtool.tasks.answers.spans import SpanReader, extracts, read_passages
from uqtool.tasks.base import Batch, Task, Trait
from uqtool.tasks.columns import ColumnRoles
from uqtool.tasks.fits import FitInputs, TaskFit, binary_fit
from uqtool.tasks.results import (
    Facts,
    Gallery,
    Report,
    Scored,
    Wording,
    objects,
    reworded,
    texts_from_bytes,
)

FEWEST_OF_A_GRADE = 3
RULES = {
    "contains": "its final answer asserts a reference, as whole words or as a number's value",
    "exact": "it is a reference, but for case, punctuation and articles",
    "f1": "its words overlap a reference's with an F1 of 0.5",
}
WORDED = reworded(
    accuracy={"meaning": "The share of answers that are graded right."},
    ece={"meaning": "The gap between confidence and being right, over 15 bins."},
    auroc={
        "meaning": "How often a right answer outranks a wrong one; 0.5 is chance.",
        "rank": "brief",
    },
)
SHOWN_OF_EACH_KIND = 2


@dataclass(frozen=True)
class Answered:
    questions: Sequence[Question]
    texts: list[str]
    layers: dict[str, Tensor]  # what the reader gave beside them
    chance: BinaryPrediction


class Answers(Task):
    head_type = BinaryHead
    traits = frozenset[Trait]({"head", "claims", "label names", "prompts", "generation"})
    fixed_options = ("prompt", "answer_column", "logprobs_column", "grade", "max_new_tokens")

    is_made_for = staticmethod(extracts)
    recognises = staticmethod(are_questions)
    find_roles = staticmethod(find_answer_roles)

    @classmethod
    def describe(
        cls, roles: ColumnRoles, fitting: list[Table], test: Table, own: OwnHead | None
    ) -> tuple[Self, Linear]:
        """The model's own confidence is the answer's probability, the last statistic."""
        raw = Linear(weight=torch.eye(STATISTICS)[-1:], bias=torch.zeros(1))
        return cls(roles.task, [], roles.targets), raw

    @classmethod
    def reader(cls, source: FeatureSource, settings: Any) -> FeatureSource:
        if (prompting := Prompting(**settings)).logprobs:
            return LogprobReader()
        assert isinstance(source, Extractor)
        return SpanReader(source) if prompting.extracts else AnswerReader(source, prompting)

    def refit_options(self, schema: InputSchema, table: Table, options: Any) -> dict[str, Any]:
        """A chat's prompt follows from the columns again."""
        prompting, grade = _prompting(schema), self.schema.grade
        is_derived = prompting.chat or prompting.messages or options.input_column
        is_derived = is_derived or prompting.extracts or prompting.logprobs
        return {
            "answer_column": prompting.answer,
            "grade": None if grade == "given" else grade,
            "logprobs_column": prompting.logprobs,
            "max_new_tokens": prompting.max_new_tokens or None,
            "prompt": None if is_derived else prompting.template,
        }

    def read_inputs(
        self, schema: InputSchema, table: Table, given: Sequence[str], labels: Sequence[str]
    ) -> Inputs:
        if (prompting := _prompting(schema)).logprobs:
            return read_logged(prompting, table, given)
        if prompting.extracts:
            return read_passages(prompting, table, given)
        return prompting.read(table, given)

    def inputs_in_memory(self, schema: InputSchema, objects: Sequence[Any]) -> Inputs:
        if _prompting(schema).logprobs and not (
            isinstance(objects[0], Mapping) and schema.columns[0] in objects[0]
        ):
            objects = [{schema.columns[0]: json.dumps(each)} for each in objects]
        if not isinstance(objects[0], Mapping) and len(schema.columns) > 1:
            raise InputError(f"Pass each input as a dict with {listing(schema.columns)}.")
        rows = objects if isinstance(objects[0], Mapping) else {schema.columns[0]: objects}
        return self.read_inputs(schema, table_in_memory("the inputs", rows), (), ())

    def read_targets(self, table: Table, columns: list[str], label_map: dict[str, str]) -> Array:
        if self.schema.choices:
            return np.array(read_keys(table, columns[0], self.schema.choices))
        if self.schema.grade == "given":
            return np.array(read_grades(table, columns[0], label_map))
        return objects(read_references(table, columns[0], **self.schema.settings))

    def fit(self, given: FitInputs) -> TaskFit:
        questions, layers = _questions(given.inputs), given.data.layers
        texts = _texts(questions, given.features)
        correct = self._graded(questions, texts, layers, given.targets)
        unfinished = sum(bool(REASONING_STARTS.fullmatch(each)) for each in texts)
        if 2 * unfinished > len(texts):
            raise InputError(
                f"The model was still reasoning when {unfinished} of the {len(texts)} answers were "
                "cut off. Raise --max-new-tokens."
            )
        if min(right := int(correct.sum()), len(correct) - right) < FEWEST_OF_A_GRADE:
            raise InputError(
                f"{right} of the {len(correct)} answers are graded right, so there is nothing to "
                f"tell apart. The first is {texts[0]!r}, against {self._truth(given.targets[0])!r}"
                ". Check --prompt, --grade and --label-column, or give more rows."
            )
        data = replace(given.data, targets=torch.tensor(correct[:, None]).to(given.data.targets))
        fit = binary_fit(fit_baseline(data), _candidates(data), held_out_rows(make_folds(data)))
        rows = as_array(fit.held_out_rows)
        asked, said = [questions[row] for row in rows], [texts[row] for row in rows]
        layers = {name: x[rows] for name, x in layers.items()}
        return replace(fit, held_out=Answered(asked, said, layers, fit.held_out))

    def plain_head(self, own: Linear, features: Callable[[], Features]) -> BinaryHead:
        return BinaryHead.of(centre=own)

    def predict(self, head: BinaryHead, batch: Batch) -> Answered:
        features, questions = batch.features, _questions(batch.inputs)
        chance = head(features.last, features.layers)
        return Answered(questions, _texts(questions, features), features.layers, chance)

    def claims(self, prediction: Answered, targets: Array | None) -> Claims:
        texts, confidence = prediction.texts, as_array(prediction.chance.logits.sigmoid())[:, 0]
        graded = partial(self._graded, prediction.questions, texts, prediction.layers)
        correct = None if targets is None else graded(targets)
        return Claims(np.arange(len(texts)), confidence, correct)

    def units(self, prediction: Answered, targets: Array) -> Units:
        correct = prediction.chance.logits.new_tensor(self.claims(prediction, targets).correct)
        return Units(prediction.chance, correct[:, None])

    def corrected(self, prediction: Answered, correction: Correction) -> Answered:
        return replace(prediction, chance=correction(prediction.chance))

    def row_scores(self, prediction: Answered, targets: Array | None, rules: Rules) -> Frame:
        _, confidence, correct = self.claims(prediction, targets)
        if correct is None:
            return {"confidence": confidence}
        losses = classification.losses(as_array(prediction.chance.logits), correct[:, None])
        return {"confidence": confidence, "correct": correct, **losses}

    def suspects(self, prediction: Answered, targets: Array) -> dict[str, Any]:
        """A grade that the head disputes is often a reference that is wrong or incomplete."""
        _, confidence, correct = self.claims(prediction, targets)
        assert correct is not None
        chances = np.where(correct, confidence, 1 - confidence)
        row = np.flatnonzero(chances < 0.5)
        return {
            "row": row,
            "answer": np.array(prediction.texts, dtype=object)[row],
            "label": np.where(correct[row], "right", "wrong"),
            "chance": chances[row],
        }

    def decoded(self, prediction: Answered) -> list[str]:
        if (choice := prediction.layers.get("choice")) is None:
            return prediction.texts
        return [
            f"{LETTERS[at]}. {x}" for at, x in zip(choice.tolist(), prediction.texts, strict=True)
        ]

    def columns(self, prediction: Answered, rules: Rules, outliers: Frame) -> dict[str, Any]:
        layers, confidence = prediction.layers, self.claims(prediction, None).confidence
        aleatoric, epistemic = map(as_array, prediction.chance.uncertainties())
        truncated = layers.get("truncated", torch.zeros(len(confidence), dtype=torch.bool))
        found: dict[str, Any] = {"prediction": prediction.texts}
        if "choice" in layers:
            found["choice"] = [LETTERS[at] for at in layers["choice"].tolist()]
        if "span" in layers:
            found |= dict(zip(("start", "end"), as_array(layers["span"]).T, strict=True))
        found |= {
            "confidence": confidence,
            "sequence_probability": as_array(layers["statistics"][:, 0].double().exp()),
            "truncated": as_array(truncated),
            "aleatoric": aleatoric,
            "epistemic": epistemic,
            **outliers,
        }
        if rules.abstain_below is not None:
            found["abstain"] = as_array(rules.abstains(prediction.chance.logits[:, 0].sigmoid()))
        return found

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        return classification.answer_statistics(frame)

    def curves(self, scored: Scored) -> dict[str, Any]:
        return scored.confidence_curves()

    def tallies(self, scored: Scored) -> dict[str, Any]:
        return {"grade": "choice" if self.schema.choices else self.schema.grade}

    @classmethod
    def wording(cls, figures: Report) -> Wording:
        return Wording(WORDED, original="the raw confidence", scaling="Platt scaling")

    @classmethod
    def findings(cls, report: Report) -> Iterator[str]:
        if rule := RULES.get(report["grade"]):
            yield f"An answer counts as right if {rule}. Check the grades on the examples shown."

    def gallery(self, scored: Scored) -> Gallery:
        frame = scored.frames["fitted"]
        order = np.argsort(-frame["confidence"], kind="stable")
        wrong, right = order[~frame["correct"][order]], order[frame["correct"][order]]
        kinds = (wrong, right, right[::-1])
        reading = (
            "The surest of those graded wrong, then the surest and the least sure of those graded "
            "right. Check that you agree with the grades: every figure rests on them."
        )
        rows = dict.fromkeys(row for each in kinds for row in each[:SHOWN_OF_EACH_KIND])
        return Gallery("Graded answers", reading, np.array([*rows]), is_essential=True)

    def facts(self, rows: Rows, scored: Scored, row: int) -> Facts:
        frame = scored.frames["fitted"]
        facts = [
            ("said", scored.outputs["fitted"][row]),
            ("chance", percent(frame["confidence"][row], 1)),
        ]
        if rows.targets is None:
            return facts
        if self.schema.grade != "given":
            facts.append(("reference", self._truth(rows.targets[row])))
        return [*facts, ("graded", "right" if frame["correct"][row] else "wrong")]

    def _graded(
        self,
        questions: Sequence[Question],
        texts: list[str],
        layers: Mapping[str, Tensor],
        targets: Array,
    ) -> Array:
        grade = self.schema.grade
        if grade is None:
            return as_array(layers["choice"]) == targets
        if grade == "given":
            return targets
        rows = zip(texts, targets, questions, strict=True)
        return np.array(
            [bool(truth) and is_right(x, truth, grade, q.before + q.after) for x, truth, q in rows]
        )

    def _truth(self, target: Any) -> str:
        if self.schema.choices:
            return LETTERS[target]
        if self.schema.grade == "given":
            return str(target)
        return listing(map(final_reference, target), 3)


def _prompting(schema: InputSchema) -> Prompting:
    return Prompting.model_validate(schema.prompting)


def _questions(inputs: Inputs) -> list[Question]:
    assert isinstance(inputs, Items)
    return [inputs[row] for row in range(len(inputs))]


def _texts(questions: Sequence[Question], features: Features) -> list[str]:
    if "choice" in features.layers:
        chosen = zip(questions, features.layers["choice"].tolist(), strict=True)
        return [question.choices[at] for question, at in chosen]
    if "span" in features.layers:
        spans = zip(questions, features.layers["span"].tolist(), strict=True)
        return [question.context[start:end] for question, (start, end) in spans]
    if "text" in features.layers:
        return texts_from_bytes(features.layers["text"])
    return [each.answer or "" for each in questions]


def _candidates(data: FitData) -> list[BinaryFit]:
    """The statistics alone, and as the centre of a prior over the states."""
    statistics = data.layers["statistics"]

    def centre(rows: Tensor) -> Linear:
        return fit_logistic(statistics[rows], data.targets[rows, 0])

    if "depths" not in data.layers:
        return [calibrated(data, centre)]
    # The prompt's mean comes first, and gets no weight. Then the answer's mean and last states.
    layout = layout_of([data.layers["depths"].shape[1] // 2] * 2).to(statistics.device)
    states = View.fused(data, layout, statistics.new_tensor([0, 0.5, 0.5]))
    return [calibrated(data, centre), fit_layer(data, states, centre)]
