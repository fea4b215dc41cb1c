"""Sentences with a head's tags: read as words, sets and entities, and scored by sentence."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from uqtool.backbones.features import Features
from uqtool.decisions.policy import Rules
from uqtool.heads.predictions import ClassPrediction, as_array
from uqtool.metrics import ranking
from uqtool.metrics.calibration import BINS, COUNT, HITS
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.generation import pooled_ece
from uqtool.metrics.units import mean_over
from uqtool.tasks.results import lists
from uqtool.tasks.tagging.entities import Entities, Scheme, traced_decoding
from uqtool.tasks.tagging.head import TagHead
from uqtool.tasks.tagging.sentences import Sentence

ENTITY = {
    "text": pa.string(),
    "type": pa.string(),
    "start": pa.int64(),
    "end": pa.int64(),
    "confidence": pa.float64(),
}


class Decoded(NamedTuple):
    counts: Array  # (sentences,) of words
    tags: Array
    entities: Entities
    confidence: Array  # (entities,)


@dataclass(frozen=True)
class Tagged:
    """Sentences lie end to end, without the words that are not to be scored."""

    head: TagHead
    scheme: Scheme
    words: ClassPrediction
    rows: Tensor  # of each word
    sentences: Sequence[Sentence] = ()  # unless only tensors were given

    @cached_property
    def row(self) -> Array:
        return as_array(self.rows)

    @cached_property
    def log_probs(self) -> Array:  # (words, tags)
        return as_array(self.words.log_probs)

    @cached_property
    def found(self) -> Decoded:
        counts = np.bincount(self.row)
        tags = self.scheme.decode(self.log_probs, counts)
        confidence, signs = self.scheme.evidence(self.log_probs, tags, counts)
        if (judge := self.head.entity) is not None:
            confidence = as_array(judge(judge.bias.new_tensor(signs))[:, 0].sigmoid())
        return Decoded(counts, tags, self.scheme.entities(tags), confidence)

    @property
    def confidence(self) -> Array:  # of each word
        return np.exp(-self.nll(self.found.tags))

    def nll(self, tags: Array) -> Array:
        return -self.log_probs[np.arange(len(tags)), tags]

    def decided(self, rules: Rules) -> dict[str, Tensor]:  # (words, ...) each
        """An entity's confidence and abstention stand at its first word."""
        log_probs = self.words.log_probs
        if torch.compiler.is_compiling():
            tags, confidence = traced_decoding(log_probs, self.rows, self.scheme, self.head.entity)
        else:
            tags = self.rows.new_tensor(self.found.tags)
            confidence = log_probs.new_zeros(len(log_probs))
            confidence[self.found.entities.start] = log_probs.new_tensor(self.found.confidence)
        found = {"prediction": tags, "confidence": log_probs.gather(1, tags[:, None])[:, 0].exp()}
        if rules.quantile is not None:
            least = -rules.quantile[self.rows] if rules.quantile.ndim == 2 else -rules.quantile
            is_tag = tags[:, None] == torch.arange(log_probs.shape[1], device=tags.device)
            found["prediction_set"] = (log_probs >= least) | is_tag
        if self.scheme.has_entities:
            found["entity_confidence"] = confidence
        if rules.abstain_below is not None:
            claimed = found.get("entity_confidence", found["confidence"])
            found["abstain"] = rules.abstains(claimed, self.rows) & (claimed > 0)
        return found

    def tag_lists(self, labels: list[str]) -> pa.Array:
        return lists(pa.array(labels).take(self.found.tags), self.found.counts)

    def entities(self, labels: list[str], abstains: Array | None = None) -> list[list[Any]]:
        """Return each sentence's, with the fields of `ENTITY`. `abstains` goes by word."""
        found, row = self.found, self.row
        spans = [span for each in self.sentences for span in each.spans]
        rows: list[list[dict[str, Any]]] = [[] for _ in self.sentences]
        for first, stop, tag, confidence in zip(*found.entities, found.confidence, strict=True):
            start, end = spans[first][0], spans[stop - 1][1]
            text = self.sentences[row[first]].text[start:end]
            values = text, labels[tag][2:], start, end, float(confidence)
            entity = dict(zip(ENTITY, values, strict=True))
            if abstains is not None:
                entity["abstain"] = bool(abstains[first])
            rows[row[first]].append(entity)
        return rows


def scored_words(
    inputs: Any, features: Features, targets: Array | None
) -> tuple[list[Sentence], Features]:
    """Return the rows without the words whose tag says to skip them."""
    sentences = [] if inputs is None else [inputs[row] for row in range(len(inputs))]
    if targets is None or (is_scored := np.concatenate(list(targets)) >= 0).all():
        return sentences, features
    sentences = [
        each._replace(spans=tuple(x for x, tag in zip(each.spans, tags, strict=True) if tag >= 0))
        for each, tags in zip(sentences, targets, strict=True)
    ]
    return sentences, features.with_units(torch.from_numpy(is_scored).to(features.last.device))


def true_tags(targets: Array) -> Array:
    tags = np.concatenate(list(targets))
    return tags[tags >= 0]


def tag_statistics(frame: Frame) -> dict[str, Statistic]:
    bins = frame["word_bins"].reshape(-1, BINS, 5)
    words = bins[:, :, COUNT].sum(axis=1)
    found = {
        "accuracy": ranking.ratio(bins[:, :, HITS].sum(axis=1), words),
        "nll": mean_over(frame["word_nll"], words),
        "ece": pooled_ece(bins, words),
    }
    if "entity_bins" in frame:
        bins = frame["entity_bins"].reshape(-1, BINS, 5)
        found |= entity_statistics(frame)
        entities = bins[:, :, COUNT].sum(axis=1)
        found["entity_nll"] = mean_over(frame["entity_nll"], entities)
        found["entity_ece"] = pooled_ece(bins, entities)
    if "covered" in frame:
        found["coverage"] = Statistic.share(frame["covered"])
        found["set_size"] = mean_over(frame["set_tags"], words)
    return found


def entity_statistics(frame: Frame) -> dict[str, Statistic]:
    counts = frame["entity_counts"]  # (rows, types × 3)
    right, said, true = counts.reshape(len(counts), -1, 3).sum(axis=1).T
    return {
        "precision": ranking.ratio(right, said),
        "recall": ranking.ratio(right, true),
        "f1": ranking.ratio(2 * right, said + true),
    }
