"""A tag for each word, and the entities that the tags make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from uqtool.backbones.extractor import Extractor
from uqtool.backbones.loading.locate import Located
from uqtool.backbones.sources import FeatureSource
from uqtool.backbones.spec import Features, OwnHead
from uqtool.backbones.tagger import WordReader
from uqtool.data.columns import first_named
from uqtool.data.inputs import Inputs, Items
from uqtool.data.labels import ClassFinder
from uqtool.data.questions import Prompting
from uqtool.data.rows import Rows
from uqtool.data.schema import TargetSchema
from uqtool.data.table import Table
from uqtool.data.tags import SKIPPED, as_bio, read_tags
from uqtool.data.words import words_column
from uqtool.decisions.outcomes import Claims, Truths
from uqtool.errors import InputError
from uqtool.heads.base import Linear
from uqtool.heads.baselines import unscaled
from uqtool.heads.core.folds import make_folds
from uqtool.heads.tagging.entities import Entities, Scheme, are_among
from uqtool.heads.tagging.head import TagHead, fit_tags
from uqtool.messages import listing
from uqtool.metrics import classification, tagging
from uqtool.metrics.calibration import BINS, reliability
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.summary import Summary, summarise
from uqtool.report.words import percent
from uqtool.sampling import Relations
from uqtool.tasks.base import (
    NO_ANSWERS,
    NO_GENERATION,
    Facts,
    Gallery,
    Layout,
    Rules,
    as_array,
    lists,
    mistakes,
    named_sets,
    naming_tables,
)
from uqtool.tasks.scored import Scored
from uqtool.tasks.structured import ONE_TARGET, Material, StructuredFit, objects
from uqtool.tasks.tag_set import TAG_NAMES, are_tagged, choose_tags, find_tag_layout
from uqtool.tasks.tagged import ENTITY, Tagged, scored_words, true_tags


@dataclass
class Tokens:
    name: str
    labels: list[str]
    schema: TargetSchema

    primary: ClassVar[str] = "nll"
    label_names: ClassVar[Sequence[str]] = TAG_NAMES  # that another file may give its tags
    head_type: ClassVar[Any] = TagHead
    refused: ClassVar[Mapping[str, str]] = (
        ONE_TARGET
        | NO_GENERATION
        | NO_ANSWERS
        | dict.fromkeys(("corrupt", "pooling", "last_layer"), "does not apply to tagged words")
    )

    @staticmethod
    def recognises(table: Table, model: Located | None, options: Any) -> bool:
        return are_tagged(table, model, options)

    @staticmethod
    def find_layout(table: Table, model: Located | None, options: Any) -> Layout:
        return find_tag_layout(table, model, options)

    @cached_property
    def scheme(self) -> Scheme:
        return Scheme.of(self.labels)

    @property
    def estimated(self) -> str:
        return "precision" if self.scheme.has_entities else "accuracy"

    @staticmethod
    def source(features: FeatureSource, prompting: Prompting | None) -> FeatureSource:
        assert isinstance(features, Extractor)
        return WordReader(features)

    @classmethod
    def describe(
        cls, layout: Layout, fitting: list[Table], test: Table, own: OwnHead | None
    ) -> tuple[Self, Linear | None]:
        blank, found = cls(layout.task, [], layout.targets), set()
        for table in naming_tables(fitting, test):
            tags, words = blank.label_columns(table, [], layout.inputs)
            found |= {
                tag
                for row in read_tags(table, tags, words, layout.targets.label_map)
                for tag in row
            }
        labels, are_own = choose_tags(found, own)
        layer = Linear(weight=own.weight, bias=own.bias) if own and are_own else None
        return replace(blank, labels=labels), layer

    @staticmethod
    def table_strata(layout: Layout, table: Table) -> Array:
        return np.zeros(len(table))

    def label_columns(self, table: Table, given: Sequence[str], inputs: Sequence[str]) -> list[str]:
        """The words come too, since spans and tags mean nothing without them."""
        column = first_named(table, given or [*self.schema.columns, *TAG_NAMES])
        column = column or table.require([*given, *self.schema.columns][0], "--label-column")
        return [column, words_column(table, inputs)]

    def read_targets(self, table: Table, columns: list[str], label_map: dict[str, str]) -> Array:
        rows = read_tags(table, columns[0], columns[1], label_map or self.schema.label_map)
        rows = list(map(as_bio, rows)) if self.scheme.has_entities else rows
        find = ClassFinder(self.labels, {})
        places = {
            tag: -1 if tag == SKIPPED else find(tag) for tag in {x for row in rows for x in row}
        }
        for at, row in enumerate(rows):
            if unknown := [tag for tag in row if places[tag] is None]:
                raise InputError(
                    f"{table.where(at)}: the model has no tag {unknown[0]!r}. Its tags are "
                    f"{listing(self.labels)}. Correct the file, or rename it with --label-map."
                )
            if set(row) == {SKIPPED}:
                raise InputError(f"{table.where(at)}: every tag is {SKIPPED}. Remove the row.")
        return objects([np.array([places[tag] for tag in row]) for row in rows])

    def strata(self, targets: Array) -> Array:
        return np.zeros(len(targets))

    def identify(self, targets: Array) -> list[Any]:
        names = [*self.labels, SKIPPED]
        return [[names[tag] for tag in row] for row in targets]

    def fit(self, given: Material) -> StructuredFit:
        sentences, words = scored_words(given.inputs, given.features, given.targets)
        device, folds = given.data.features.device, make_folds(given.data)

        def places(rows: Tensor) -> Tensor:
            return torch.from_numpy(words.places(as_array(rows))).to(device)

        data = replace(
            given.data,
            task="classification",
            features=words.words.to(device),
            targets=torch.from_numpy(true_tags(given.targets)).to(device),
            classes=len(self.labels),
            relations=Relations(np.repeat(as_array(given.data.groups()), words.counts)),
            folds=tuple((places(each.train), places(each.held_out)) for each in folds),
        )
        rows = np.concatenate([as_array(each.held_out) for each in folds])
        heads, found, details = fit_tags(data, words.counts[rows], self.scheme)
        held_out = Tagged([sentences[row] for row in rows], found)
        return StructuredFit(heads=heads, held_out_rows=rows, held_out=held_out, details=details)

    def plain_head(self, own: Linear) -> TagHead:
        return TagHead.of(unscaled(own), own.weight.shape[1])

    def predict(
        self, head: TagHead, inputs: Inputs, features: Features, far: Tensor, targets: Array | None
    ) -> Tagged:
        sentences, words = scored_words(inputs, features, targets)
        return Tagged(sentences, head(words.words, words.counts, self.scheme))

    def claims(self, prediction: Tagged, targets: Array | None) -> Claims:
        """The entities or, if the tags make none, the words."""
        found, truth = prediction.found, None if targets is None else true_tags(targets)
        if not self.scheme.has_entities:
            return Claims(
                prediction.row,
                prediction.confidence,
                None if truth is None else found.tags == truth,
            )
        right = None if truth is None else are_among(found.entities, self.scheme.entities(truth))
        return Claims(prediction.row[found.entities.start], found.confidence, right)

    def truths(self, prediction: Tagged, targets: Array) -> Truths:
        """Sentences are exchangeable and words are not, so each sentence's worst word counts."""
        counts = prediction.found.counts
        worst = np.maximum.reduceat(prediction.nll(true_tags(targets)), counts.cumsum() - counts)
        return Truths(np.arange(len(counts)), worst)

    def row_scores(self, prediction: Tagged, targets: Array | None, rules: Rules) -> Frame:
        found, row, rows = prediction.found, prediction.row, len(prediction.sentences)
        if targets is None:
            return {"words": found.counts}
        truth, claims = true_tags(targets), self.claims(prediction, targets)
        assert claims.correct is not None
        frame = {
            "word_nll": np.bincount(row, prediction.nll(truth), rows),
            "word_bins": tagging.binned(prediction.confidence, found.tags == truth, row, rows),
            "surest_mistake": np.zeros(rows),
        }
        np.maximum.at(frame["surest_mistake"], claims.row, claims.confidence * ~claims.correct)
        if self.scheme.has_entities:
            chance = np.where(claims.correct, claims.confidence, 1 - claims.confidence).clip(
                min=1e-12
            )
            frame["entity_nll"] = np.bincount(claims.row, -np.log(chance), rows)
            frame["entity_bins"] = tagging.binned(
                claims.confidence, claims.correct, claims.row, rows
            )
            right = Entities(*(each[claims.correct] for each in found.entities))
            counts = np.zeros((rows, len(self.labels), 3))
            for kind, each in enumerate((right, found.entities, self.scheme.entities(truth))):
                cells = row[each.start] * len(self.labels) + each.tag
                counts[..., kind] = np.bincount(cells, minlength=counts[..., 0].size).reshape(
                    rows, -1
                )
            frame["entity_counts"] = counts[:, self.scheme.continuer >= 0].reshape(rows, -1)
        if rules.quantile is not None:
            inside = prediction.sets(rules)
            frame["covered"] = np.bincount(row, ~inside[np.arange(len(truth)), truth], rows) == 0
            frame["set_tags"] = np.bincount(row, inside.sum(axis=1), rows)
        return frame

    def said(self, prediction: Tagged) -> list[str]:
        if not self.scheme.has_entities:
            return [" ".join(each) for each in prediction.tag_lists(self.labels).to_pylist()]
        return [
            "; ".join(f"{x['text']} ({x['type']}, {percent(x['confidence'])})" for x in each)
            or "no entity"
            for each in prediction.entities(self.labels)
        ]

    def columns(
        self, prediction: Tagged, rules: Rules, outliers: Frame, far: Array
    ) -> dict[str, Any]:
        found, least = prediction.found, rules.abstain_below
        sets = named_sets(self.labels, prediction.sets(rules), as_array(found.words.log_probs))
        columns = {
            "tokens": [each.words for each in prediction.sentences],
            "prediction": prediction.tag_lists(self.labels),
            "confidence": lists(prediction.confidence, found.counts),
            "prediction_set": lists(sets, found.counts),
        }
        claims = self.claims(prediction, None)
        flagged = outliers["is_ood"][claims.row]
        abstains = None if least is None else ~(claims.confidence >= least) | flagged
        if self.scheme.has_entities:
            entities = [x for each in prediction.entities(self.labels) for x in each]
            parts = pa.array(entities, pa.struct(ENTITY)).flatten()
            fields = dict(zip(ENTITY, parts, strict=True)) | (
                {} if abstains is None else {"abstain": pa.array(abstains)}
            )
            joined = pa.StructArray.from_arrays([*fields.values()], [*fields])
            columns["entities"] = lists(joined, np.bincount(claims.row, minlength=len(far)))
        elif abstains is not None:
            columns["abstain_words"] = lists(abstains, found.counts)
        return columns | outliers

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        return tagging.statistics(frame)

    def slices(self, scored: Scored, seed: int) -> dict[tuple[str, ...], Summary]:
        kinds = [
            tag[2:] for tag, own in zip(self.labels, self.scheme.continuer, strict=True) if own >= 0
        ]
        return {
            ("entity", kind): summarise(
                {
                    m: {"counts": f["entity_counts"][:, 3 * at : 3 * at + 3]}
                    for m, f in scored.frames.items()
                },
                lambda frame: tagging.entity_statistics(frame["counts"]),
                seed,
                scored.groups,
            )
            for at, kind in enumerate(kinds)
        }

    def curves(self, scored: Scored) -> dict[str, Any]:
        key = "entity_bins" if self.scheme.has_entities else "word_bins"
        sums = {m: f[key].sum(axis=0).reshape(BINS, -1) for m, f in scored.frames.items()}
        return {
            "reliability": {model: reliability(each) for model, each in sums.items()},
            "risk_coverage": {m: classification.binned_risk_curve(x) for m, x in sums.items()},
        }

    def tallies(self, scored: Scored) -> dict[str, Any]:
        return {}

    def gallery(self, scored: Scored) -> Gallery:
        surest = scored.frames["fitted"]["surest_mistake"]
        return mistakes(np.argsort(-surest, kind="stable")[: np.count_nonzero(surest)])

    def facts(self, rows: Rows, scored: Scored, row: int) -> Facts:
        said = ("said", scored.outputs["fitted"][row])
        if rows.targets is None:
            return [said]
        assert isinstance(rows.inputs, Items)
        tags = rows.targets[row]
        words = np.array(rows.inputs[row].words, dtype=object)[tags >= 0]
        entities = zip(*self.scheme.entities(tags[tags >= 0]), strict=True)
        named = "; ".join(
            f"{' '.join(words[a:b])} ({self.labels[tag][2:]})" for a, b, tag in entities
        )
        plain = " ".join(self.labels[tag] for tag in tags[tags >= 0])
        return [said, ("label", (named or "no entity") if self.scheme.has_entities else plain)]
