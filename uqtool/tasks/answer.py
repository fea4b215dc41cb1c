"""A language model's answer, and the chance that it is right."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.answering import STATISTICS
from uqtool.backbones.answers import AnswerReader
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.loading.locate import Located
from uqtool.backbones.sources import FeatureSource
from uqtool.backbones.spec import Features, OwnHead
from uqtool.data.inputs import Inputs, Items
from uqtool.data.questions import Prompting
from uqtool.data.references import read_grades, read_keys, read_references
from uqtool.data.rows import Rows
from uqtool.data.schema import TargetSchema
from uqtool.data.table import Table
from uqtool.decisions.outcomes import Claims, Truths
from uqtool.errors import InputError
from uqtool.heads.base import FitData, Linear
from uqtool.heads.binary.fit import BinaryFit, View, best_of, calibrated, fit_layer, layout_of
from uqtool.heads.binary.head import BinaryHead, BinaryPrediction
from uqtool.heads.binary.logistic import fit_logistic
from uqtool.heads.core.folds import held_out_rows, make_folds
from uqtool.messages import listing
from uqtool.metrics import classification, events
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.grading import is_right
from uqtool.metrics.summary import Summary
from uqtool.report.words import percent
from uqtool.tasks.answer_layout import are_questions, find_answer_layout
from uqtool.tasks.base import NO_GENERATION, Facts, Gallery, Layout, Rules, as_array
from uqtool.tasks.scored import Scored
from uqtool.tasks.structured import ONE_TARGET, Material, StructuredFit, objects
from uqtool.texts import LETTERS

FEWEST_OF_A_GRADE = 3
SHOWN_OF_EACH_KIND = 2


@dataclass(frozen=True)
class Answers:
    texts: list[str]
    layers: dict[str, Tensor]  # what the reader gave beside them
    chance: BinaryPrediction


@dataclass
class Answer:
    name: str
    labels: list[str]
    schema: TargetSchema

    primary: ClassVar[str] = "nll"
    estimated: ClassVar[str] = "accuracy"
    head_type: ClassVar[Any] = BinaryHead
    refused: ClassVar[Mapping[str, str]] = (
        ONE_TARGET
        | dict.fromkeys(
            NO_GENERATION.keys() - {"max_new_tokens"}, "would change the one greedy answer"
        )
        | dict.fromkeys(
            ("coverage", "corrupt", "pooling", "last_layer", "no_own_head"),
            "does not apply to answers",
        )
    )

    @staticmethod
    def recognises(table: Table, model: Located | None, options: Any) -> bool:
        return are_questions(table, model, options)

    @staticmethod
    def find_layout(table: Table, model: Located | None, options: Any) -> Layout:
        return find_answer_layout(table, model, options)

    @staticmethod
    def source(features: FeatureSource, prompting: Prompting | None) -> FeatureSource:
        assert isinstance(features, Extractor) and prompting is not None
        return AnswerReader(
            features, **prompting.model_dump(include={"chat", "max_new_tokens", "date"})
        )

    @classmethod
    def describe(
        cls, layout: Layout, fitting: list[Table], test: Table, own: OwnHead | None
    ) -> tuple[Self, None]:
        return cls(layout.task, [], layout.targets), None

    @staticmethod
    def table_strata(layout: Layout, table: Table) -> Array:
        return np.zeros(len(table))

    def label_columns(self, table: Table, given: Sequence[str], inputs: Sequence[str]) -> list[str]:
        return self.schema.find_columns(table, given, inputs)

    def read_targets(self, table: Table, columns: list[str], label_map: dict[str, str]) -> Array:
        if self.schema.choices:
            return np.array(read_keys(table, columns[0], self.schema.choices))
        if self.schema.grade == "given":
            return np.array(read_grades(table, columns[0], label_map or self.schema.label_map))
        return objects(read_references(table, columns[0]))

    def strata(self, targets: Array) -> Array:
        return np.zeros(len(targets))

    def identify(self, targets: Array) -> list[Any]:
        return targets.tolist()

    def fit(self, given: Material) -> StructuredFit:
        texts, layers = _texts(given.inputs, given.features), given.data.layers
        correct = self._graded(texts, layers, given.targets)
        if min(right := int(correct.sum()), len(correct) - right) < FEWEST_OF_A_GRADE:
            raise InputError(
                f"{right} of the {len(correct)} answers are graded right, so there is nothing to "
                f"tell apart. The first is {texts[0]!r}, against {self._truth(given.targets[0])!r}"
                ". Check --prompt, --grade and --label-column, or give more rows."
            )
        data = replace(given.data, targets=torch.tensor(correct[:, None]).to(given.data.targets))
        raw = Linear(weight=torch.eye(STATISTICS)[-1:], bias=torch.zeros(1)).to(
            data.features.device
        )
        baseline = calibrated(data, lambda _: raw)
        best = best_of(baseline, _candidates(data))
        rows = as_array(held_out_rows(make_folds(data)))
        chance = BinaryPrediction(best.logits, torch.ones_like(best.logits))
        return StructuredFit(
            heads={
                "fitted": best.head(),
                "original": self.plain_head(raw),
                "temperature": baseline.head(),
            },
            held_out_rows=rows,
            held_out=Answers(
                [texts[row] for row in rows], {k: x[rows] for k, x in layers.items()}, chance
            ),
            details=best.details,
        )

    def plain_head(self, own: Linear) -> BinaryHead:
        return BinaryHead.of(centre=own)

    def predict(
        self,
        head: BinaryHead,
        inputs: Inputs,
        features: Features,
        far: Tensor,
        targets: Array | None,
    ) -> Answers:
        return Answers(
            _texts(inputs, features), features.layers, head(features.last, features.layers)
        )

    def claims(self, prediction: Answers, targets: Array | None) -> Claims:
        texts, confidence = prediction.texts, as_array(prediction.chance.logits.sigmoid())[:, 0]
        correct = None if targets is None else self._graded(texts, prediction.layers, targets)
        return Claims(np.arange(len(texts)), confidence, correct)

    def truths(self, prediction: Answers, targets: Array) -> Truths:
        return Truths(np.zeros(0, dtype=np.int64), np.zeros(0))

    def row_scores(self, prediction: Answers, targets: Array | None, rules: Rules) -> Frame:
        _, confidence, correct = self.claims(prediction, targets)
        if correct is None:
            return {"confidence": confidence}
        losses = events.losses(as_array(prediction.chance.logits), correct[:, None])
        return {"confidence": confidence, "correct": correct, **losses}

    def said(self, prediction: Answers) -> list[str]:
        if (choice := prediction.layers.get("choice")) is None:
            return prediction.texts
        return [
            f"{LETTERS[at]}. {x}" for at, x in zip(choice.tolist(), prediction.texts, strict=True)
        ]

    def columns(
        self, prediction: Answers, rules: Rules, outliers: Frame, far: Array
    ) -> dict[str, Any]:
        layers, confidence = prediction.layers, self.claims(prediction, None).confidence
        aleatoric, epistemic = map(as_array, prediction.chance.uncertainties())
        found: dict[str, Any] = {"prediction": prediction.texts}
        if "choice" in layers:
            found["choice"] = [LETTERS[at] for at in layers["choice"].tolist()]
        found |= {
            "confidence": confidence,
            "sequence_probability": as_array(layers["statistics"][:, 0].double().exp()),
            "truncated": as_array(layers["truncated"])
            if "truncated" in layers
            else np.zeros_like(far),
            "aleatoric": aleatoric,
            "epistemic": epistemic,
            **outliers,
        }
        if rules.abstain_below is not None:
            found["abstain"] = ~(confidence >= rules.abstain_below) | outliers["is_ood"]
        return found

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        return events.answer_statistics(frame)

    def slices(self, scored: Scored, seed: int) -> dict[tuple[str, ...], Summary]:
        return {}

    def curves(self, scored: Scored) -> dict[str, Any]:
        frames, groups = scored.frames, scored.groups
        return {
            "reliability": {
                m: classification.reliability_curve(f, groups) for m, f in frames.items()
            },
            "risk_coverage": {m: classification.risk_curve(f) for m, f in frames.items()},
        }

    def tallies(self, scored: Scored) -> dict[str, Any]:
        return {"grade": "choice" if self.schema.choices else self.schema.grade}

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
        truth = (
            [] if self.schema.grade == "given" else [("reference", self._truth(rows.targets[row]))]
        )
        return [*facts, *truth, ("graded", "right" if frame["correct"][row] else "wrong")]

    def _graded(self, texts: list[str], layers: Mapping[str, Tensor], targets: Array) -> Array:
        grade = self.schema.grade
        if grade is None:
            return as_array(layers["choice"]) == targets
        if grade == "given":
            return targets
        return np.array([is_right(*pair, grade) for pair in zip(texts, targets, strict=True)])

    def _truth(self, target: Any) -> str:
        if self.schema.choices:
            return LETTERS[target]
        return str(target) if self.schema.grade == "given" else listing(target, 3)


def _texts(inputs: Inputs, features: Features) -> list[str]:
    assert isinstance(inputs, Items)
    if "choice" in features.layers:
        return [
            inputs[row].choices[at] for row, at in enumerate(features.layers["choice"].tolist())
        ]
    if "text" in features.layers:
        rows = as_array(features.layers["text"])
        return [each.tobytes().rstrip(b"\0").decode(errors="replace") for each in rows]
    return [inputs[row].answer for row in range(len(inputs))]


def _candidates(data: FitData) -> list[BinaryFit]:
    """The statistics alone, and as the centre of a prior over the states."""
    statistics = data.layers["statistics"]

    def centre(rows: Tensor) -> Linear:
        return fit_logistic(statistics[rows], data.targets[rows, 0])

    # The prompt's mean comes first, and gets no weight. Then the answer's mean and last states.
    layout = layout_of([data.layers["depths"].shape[1] // 2] * 2).to(statistics.device)
    states = View.fused(data, layout, statistics.new_tensor([0, 0.5, 0.5]))
    return [calibrated(data, centre), fit_layer(data, states, centre)]
