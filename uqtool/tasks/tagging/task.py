"""Tagging: its targets, its fit on words, and what a report shows of words and entities."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from torch import Tensor

from uqtool.backbones.extractor import Extractor
from uqtool.backbones.features import Features, FeatureSource
from uqtool.backbones.spec import OwnHead
from uqtool.data.guessing import first_named, only_one, usually_named
from uqtool.data.inputs import Inputs, Items
from uqtool.data.labels import ClassFinder
from uqtool.data.rows import Rows
from uqtool.data.schema import InputSchema
from uqtool.data.table import Table
from uqtool.decisions.correction import Correction, Units
from uqtool.decisions.held_out import Claims, Truths
from uqtool.decisions.policy import Rules
from uqtool.errors import InputError
from uqtool.heads.base import Linear
from uqtool.heads.baselines import unscaled
from uqtool.heads.predictions import as_array, as_frame
from uqtool.messages import listing, percent
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.summary import Summary
from uqtool.metrics.units import binned
from uqtool.tasks.base import Batch, Task, Trait
from uqtool.tasks.columns import ColumnRoles, naming_tables
from uqtool.tasks.fits import FitInputs, TaskFit
from uqtool.tasks.results import (
    Facts,
    Gallery,
    Report,
    Scored,
    Slices,
    Wording,
    fitted_values,
    lists,
    mistakes,
    named_sets,
    objects,
    reworded,
)
from uqtool.tasks.tagging.columns import (
    TAG_NAMES,
    TAG_RANKS,
    are_tagged,
    choose_tags,
    find_tag_roles,
)
from uqtool.tasks.tagging.entities import Entities, Scheme, are_among
from uqtool.tasks.tagging.head import TagHead, conversion, fit_tags, plain_layer
from uqtool.tasks.tagging.prediction import (
    ENTITY,
    Tagged,
    entity_statistics,
    scored_words,
    tag_statistics,
    true_tags,
)
from uqtool.tasks.tagging.reader import WordReader
from uqtool.tasks.tagging.rows import (
    SKIPPED,
    as_bio,
    read_sentences,
    read_tags,
    sentences_in_memory,
    words_column,
)

WORDED = reworded(
    accuracy={
        "label": "Word accuracy",
        "meaning": "The share of words tagged rightly.",
        "rank": "headline",
    },
    nll={"label": "Word NLL"},
    ece={"label": "Word ECE", "rank": "detail"},
    recall={
        "label": "Entity recall",
        "meaning": "The share of entities found, with their exact span and type.",
    },
    precision={
        "label": "Entity precision",
        "meaning": "The share of entities said that are exactly right.",
    },
    f1={"label": "Entity F1", "meaning": "Recall and precision in one.", "rank": "brief"},
    entity_ece={
        "label": "Entity ECE",
        "meaning": "The gap between entities' confidence and their precision.",
        "rank": "brief",
    },
    coverage={"meaning": "The share of sentences in which every word's set holds its tag."},
    set_size={"meaning": "The mean number of tags in a word's set."},
    answered={"meaning": "The share of entities said that do not abstain."},
    answered_error={"meaning": "The share of those that are wrong."},
    entity_nll={
        "label": "Entity NLL",
        "meaning": "Surprise at whether each entity found is exactly right.",
    },
)


class Tagging(Task):
    head_type = TagHead
    label_names = TAG_NAMES
    traits = frozenset[Trait]({"head", "claims", "truths", "label names", "own head", "graph"})

    recognises = staticmethod(are_tagged)
    find_roles = staticmethod(find_tag_roles)

    @classmethod
    def reader(cls, source: FeatureSource, settings: Any) -> FeatureSource:
        assert isinstance(source, Extractor)
        return WordReader(source)

    def refit_options(self, schema: InputSchema, table: Table, options: Any) -> dict[str, Any]:
        if options.ignore_column:
            return {}
        return {"input_column": [words_column(table, schema.columns)]}

    def read_inputs(
        self, schema: InputSchema, table: Table, given: Sequence[str], labels: Sequence[str]
    ) -> Inputs:
        column = words_column(table, given or schema.columns, bool(given))
        return Items("words", len(table), read_sentences(table, column).__getitem__, table.where)

    def inputs_in_memory(self, schema: InputSchema, objects: Sequence[Any]) -> Inputs:
        return sentences_in_memory(objects)

    def graph_inputs(
        self, reader: WordReader, texts: list[str]
    ) -> tuple[Inputs, dict[str, Tensor]]:
        """The graph reads one window."""
        sentences = [text.split() for text in texts]
        while len([*reader.tagger.windows(sentences_in_memory(sentences)[0])]) > 1:
            sentences[0].pop()
        inputs = sentences_in_memory(sentences)
        windows = [x for row in range(len(inputs)) for x in reader.tagger.windows(inputs[row])]
        return inputs, reader.tagger.tensors(windows)

    @cached_property
    def scheme(self) -> Scheme:
        return Scheme.of(self.labels)

    @property
    def estimated(self) -> str:
        return "precision" if self.scheme.has_entities else "accuracy"

    @classmethod
    def describe(
        cls, roles: ColumnRoles, fitting: list[Table], test: Table, own: OwnHead | None
    ) -> tuple[Self, Linear | None]:
        blank, found = cls(roles.task, [], roles.targets), set[str]()
        for table in naming_tables(fitting, test):
            tags, words = blank.label_columns(table, [], roles.inputs)
            found.update(*read_tags(table, tags, words, roles.targets.label_map))
        labels, layer = choose_tags(found, own)
        return replace(blank, labels=labels), layer

    def label_columns(self, table: Table, given: Sequence[str], inputs: Sequence[str]) -> list[str]:
        """The words come too, since spans and tags mean nothing without them."""
        column = first_named(table, given or self.schema.columns)
        if column is None and not given and (found := usually_named(table, TAG_RANKS)):
            column = only_one(table, found, "the tags", "--label-column")
        column = column or table.require([*given, *self.schema.columns][0], "--label-column")
        return [column, words_column(table, inputs)]

    def read_targets(self, table: Table, columns: list[str], label_map: dict[str, str]) -> Array:
        rows = read_tags(table, columns[0], columns[1], label_map)
        rows = list(map(as_bio, rows)) if self.scheme.has_entities else rows
        find = ClassFinder(self.labels, {})
        places = {tag: -1 if tag == SKIPPED else find(tag) for tag in set().union(*rows)}
        for at, row in enumerate(rows):
            if unknown := [tag for tag in row if places[tag] is None]:
                raise InputError(
                    f"{table.where(at)}: the model has no tag {unknown[0]!r}. Its tags are "
                    f"{listing(self.labels)}. Correct the file, or rename it with --label-map."
                )
            if set(row) == {SKIPPED}:
                raise InputError(f"{table.where(at)}: every tag is {SKIPPED}. Remove the row.")
        return objects([np.array([places[tag] for tag in row]) for row in rows])

    def identify(self, targets: Array) -> list[Any]:
        names = [*self.labels, SKIPPED]
        return [[names[tag] for tag in row] for row in targets]

    def fit(self, given: FitInputs) -> TaskFit:
        sentences, words = scored_words(given.inputs, given.features, given.targets)
        data, rows = given.by_unit(true_tags(given.targets), words)
        data = replace(data, task="classification", classes=len(self.labels))
        counts = words.counts[as_array(rows)]
        heads, found, details = fit_tags(data, words, counts, self.scheme)
        owners = rows.new_tensor(np.repeat(np.arange(len(rows)), counts))
        head, scored = heads.pop("fitted"), [sentences[row] for row in rows.tolist()]
        held_out = Tagged(head, self.scheme, found, owners, scored)
        return TaskFit(
            head=head, held_out_rows=rows, held_out=held_out, details=details, baselines=heads
        )

    def plain_head(self, own: Linear, features: Callable[[], Features]) -> TagHead:
        converted = conversion(own, features)
        return TagHead.of(unscaled(plain_layer(own, converted)), own.weight.shape[1], own=converted)

    def predict(self, head: TagHead, batch: Batch) -> Tagged:
        sentences, words = scored_words(batch.inputs, batch.features, batch.targets)
        assert words.unit_rows is not None
        found = head(words.units, words.unit_rows)
        return Tagged(head, self.scheme, found, words.unit_rows, sentences)

    def units(self, prediction: Tagged, targets: Array) -> Units:
        return Units(prediction.words, prediction.rows.new_tensor(true_tags(targets)))

    def corrected(self, prediction: Tagged, correction: Correction) -> Tagged:
        return replace(prediction, words=correction(prediction.words))

    def outputs(self, prediction: Tagged) -> dict[str, Tensor]:
        return {"probabilities": prediction.words.log_probs.exp()}

    def decided(self, prediction: Tagged, rules: Rules) -> dict[str, Tensor]:
        return prediction.decided(rules)

    def suspects(self, prediction: Tagged, targets: Array) -> dict[str, Any]:
        truth, names = true_tags(targets), np.array(self.labels, dtype=object)
        chances = np.exp(-prediction.nll(truth))
        at = np.flatnonzero((prediction.found.tags != truth) & (chances < 0.5))
        words = np.array([x for each in prediction.sentences for x in each.words], dtype=object)
        return {
            "row": prediction.row[at],
            "word": words[at],
            "label": names[truth[at]],
            "chance": chances[at],
            "suggested": names[prediction.found.tags[at]],
        }

    def claims(self, prediction: Tagged, targets: Array | None) -> Claims:
        """The entities or, if the tags make none, the words."""
        found, truth = prediction.found, None if targets is None else true_tags(targets)
        if not self.scheme.has_entities:
            right = None if truth is None else found.tags == truth
            return Claims(prediction.row, prediction.confidence, right)
        right = None if truth is None else are_among(found.entities, self.scheme.entities(truth))
        return Claims(prediction.row[found.entities.start], found.confidence, right)

    def truths(self, prediction: Tagged, targets: Array) -> Truths:
        """Sentences are exchangeable and words are not, so each sentence's worst word counts."""
        counts = prediction.found.counts
        worst = np.maximum.reduceat(prediction.nll(true_tags(targets)), counts.cumsum() - counts)
        return Truths(np.arange(len(counts)), worst)

    def row_scores(self, prediction: Tagged, targets: Array | None, rules: Rules) -> Frame:
        found, row, rows = prediction.found, prediction.row, len(prediction.found.counts)
        if targets is None:
            return {"words": found.counts}
        truth, claims = true_tags(targets), self.claims(prediction, targets)
        assert claims.correct is not None
        frame = {
            "word_nll": np.bincount(row, prediction.nll(truth), rows),
            "word_bins": binned(prediction.confidence, found.tags == truth, row, rows),
            "surest_mistake": np.zeros(rows),
        }
        np.maximum.at(frame["surest_mistake"], claims.row, claims.confidence * ~claims.correct)
        if self.scheme.has_entities:
            chance = np.where(claims.correct, claims.confidence, 1 - claims.confidence)
            frame["entity_nll"] = np.bincount(claims.row, -np.log(chance.clip(min=1e-12)), rows)
            frame["entity_bins"] = binned(claims.confidence, claims.correct, claims.row, rows)
            right = Entities(*(each[claims.correct] for each in found.entities))
            counts = np.zeros((rows, len(self.labels), 3))
            for kind, each in enumerate((right, found.entities, self.scheme.entities(truth))):
                np.add.at(counts[..., kind], (row[each.start], each.tag), 1)
            frame["entity_counts"] = counts[:, self.scheme.continuer >= 0].reshape(rows, -1)
        if rules.quantile is not None:
            inside = as_array(prediction.decided(rules)["prediction_set"])
            frame["covered"] = np.bincount(row, ~inside[np.arange(len(truth)), truth], rows) == 0
            frame["set_tags"] = np.bincount(row, inside.sum(axis=1), rows)
        return frame

    def decoded(self, prediction: Tagged) -> list[str]:
        if not self.scheme.has_entities:
            return [" ".join(each) for each in prediction.tag_lists(self.labels).to_pylist()]
        return [
            "; ".join(f"{x['text']} ({x['type']}, {percent(x['confidence'])})" for x in each)
            or "no entity"
            for each in prediction.entities(self.labels)
        ]

    def columns(self, prediction: Tagged, rules: Rules, outliers: Frame) -> dict[str, Any]:
        found, decided = prediction.found, as_frame(prediction.decided(rules))
        sets = named_sets(self.labels, decided["prediction_set"], prediction.log_probs)
        columns = {
            "tokens": [each.words for each in prediction.sentences],
            "prediction": prediction.tag_lists(self.labels),
            "confidence": lists(decided["confidence"], found.counts),
            "prediction_set": lists(sets, found.counts),
        }
        abstains = decided.get("abstain")
        if self.scheme.has_entities:
            kind = pa.struct(ENTITY | ({} if abstains is None else {"abstain": pa.bool_()}))
            entities = prediction.entities(self.labels, abstains)
            columns["entities"] = pa.array(entities, pa.list_(kind))
        elif abstains is not None:
            columns["abstain_words"] = lists(abstains, found.counts)
        return columns | outliers

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        return tag_statistics(frame)

    def slices(self, scored: Scored, seed: int) -> dict[tuple[str, ...], Summary]:
        kinds = [self.labels[at][2:] for at in np.flatnonzero(self.scheme.continuer >= 0)]
        return {
            ("entity", kind): scored.summarised(
                ["entity_counts"], slice(3 * at, 3 * at + 3), entity_statistics, seed
            )
            for at, kind in enumerate(kinds)
        }

    def curves(self, scored: Scored) -> dict[str, Any]:
        key = "entity_bins" if self.scheme.has_entities else "word_bins"
        return scored.binned_curves(key, with_risk=True)

    @classmethod
    def wording(cls, figures: Report) -> Wording:
        wording = Wording(WORDED, "words", "whole sentences")
        if "accuracy" in figures and "entity_ece" not in figures:
            return wording
        slices = {"entity": Slices("By type of entity", "Type", ("f1", "recall", "precision"))}
        return wording._replace(
            claims="entities", ece="entity_ece", performance=["f1"], slices=slices
        )

    @classmethod
    def summary(cls, report: Report) -> str | None:
        figures = fitted_values(report)
        if "entity_ece" not in figures:
            return None
        if None in (figures["recall"], figures["precision"]):
            return "It finds no entity, or these rows have none."
        finds = f"It finds {percent(figures['recall'])} of the entities"
        if figures.get("answered_error") is None:
            return (
                f"{finds}, and {percent(figures['precision'])} of what it finds is exactly right."
            )
        return (
            f"{finds}. It stands by {percent(figures['answered'])} of what it finds, and errs on "
            f"{percent(figures['answered_error'])} of that."
        )

    @classmethod
    def findings(cls, report: Report) -> Iterator[str]:
        if {"entity_ece", "answered"} <= report["models"]["fitted"].keys():
            yield "The target error is of the entities found. It says nothing of those missed."

    def gallery(self, scored: Scored) -> Gallery:
        surest = scored.frames["fitted"]["surest_mistake"]
        return mistakes(surest, surest > 0)

    def facts(self, rows: Rows, scored: Scored, row: int) -> Facts:
        said = ("said", scored.outputs["fitted"][row])
        if rows.targets is None:
            return [said]
        assert isinstance(rows.inputs, Items)
        tags = rows.targets[row]
        if not self.scheme.has_entities:
            return [said, ("label", " ".join(self.labels[tag] for tag in tags[tags >= 0]))]
        words = objects(rows.inputs[row].words)[tags >= 0]
        entities = zip(*self.scheme.entities(tags[tags >= 0]), strict=True)
        named = (f"{' '.join(words[a:b])} ({self.labels[tag][2:]})" for a, b, tag in entities)
        return [said, ("label", "; ".join(named) or "no entity")]
