"""Sentences with a head's tags, read as words, sets and entities."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from uqtool.backbones.spec import Features
from uqtool.backbones.tagger import Words
from uqtool.data.inputs import Inputs, Items
from uqtool.heads.tagging.head import Tagging
from uqtool.metrics.estimates import Array
from uqtool.tasks.base import (
    Rules,
    as_array,
    lists,
)
from uqtool.texts import Sentence

ENTITY = {
    "text": pa.string(),
    "type": pa.string(),
    "start": pa.int64(),
    "end": pa.int64(),
    "confidence": pa.float64(),
}


class Tagged(NamedTuple):
    sentences: list[Sentence]  # without the words that are not to be scored
    found: Tagging

    @property
    def row(self) -> Array:  # of each word
        return np.repeat(np.arange(len(self.sentences)), self.found.counts)

    @property
    def confidence(self) -> Array:  # of each word
        return np.exp(-self.nll(self.found.tags))

    def nll(self, tags: Array) -> Array:
        return -as_array(self.found.words.log_probs)[np.arange(len(tags)), tags]

    def sets(self, rules: Rules) -> Array:  # (words, tags)
        assert rules.quantile is not None
        inside = as_array(self.found.words.log_probs) >= -float(rules.quantile)
        inside[np.arange(len(inside)), self.found.tags] = True
        return inside

    def tag_lists(self, labels: list[str]) -> pa.Array:
        return lists(pa.array(labels).take(self.found.tags), self.found.counts)

    def entities(self, labels: list[str]) -> list[list[dict[str, Any]]]:
        found, row = self.found, self.row
        spans = [span for each in self.sentences for span in each.spans]
        rows: list[list[dict[str, Any]]] = [[] for _ in self.sentences]
        for first, stop, tag, confidence in zip(*found.entities, found.confidence, strict=True):
            start, end = spans[first][0], spans[stop - 1][1]
            values = (
                self.sentences[row[first]].text[start:end],
                labels[tag][2:],
                start,
                end,
            )
            rows[row[first]].append(dict(zip(ENTITY, (*values, float(confidence)), strict=True)))
        return rows


def scored_words(
    inputs: Inputs, features: Features, targets: Array | None
) -> tuple[list[Sentence], Words]:
    assert isinstance(inputs, Items) and isinstance(features, Words)
    sentences = [inputs[row] for row in range(len(inputs))]
    if targets is None or (is_scored := np.concatenate(list(targets)) >= 0).all():
        return sentences, features
    sentences = [
        each._replace(spans=tuple(x for x, tag in zip(each.spans, tags, strict=True) if tag >= 0))
        for each, tags in zip(sentences, targets, strict=True)
    ]
    counts = np.array([len(each.spans) for each in sentences])
    return sentences, replace(
        features, words=features.words[torch.from_numpy(is_scored)], counts=counts
    )


def true_tags(targets: Array) -> Array:
    tags = np.concatenate(list(targets))
    return tags[tags >= 0]
