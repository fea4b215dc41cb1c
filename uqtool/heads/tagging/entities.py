"""From each word's probabilities to valid BIO tags and their entities. Sentences lie end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from uqtool.metrics.estimates import Array

LEAST = 1e-9  # of a probability, and of its complement


class Entities(NamedTuple):
    start: Array  # in words, among all the sentences'
    end: Array  # after the last
    tag: Array  # of the first word


@dataclass(frozen=True)
class Scheme:
    """Tags without entities, such as parts of speech, have no opening tags."""

    opener: Array  # (tags,): B-x for I-x, and else -1
    continuer: Array  # (tags,): I-x for B-x, and else -1

    @classmethod
    def of(cls, tags: Sequence[str]) -> "Scheme":
        places = {tag: place for place, tag in enumerate(tags)}
        opener, continuer = (
            np.array([places.get(f"{other}{x[1:]}", -1) if x[:2] == own else -1 for x in tags])
            for own, other in (("I-", "B"), ("B-", "I"))
        )
        return cls(opener, continuer)

    @property
    def has_entities(self) -> bool:
        return bool((self.opener >= 0).any())

    def decode(self, log_probs: Array, counts: Array) -> Array:  # (words, tags) -> (words,)
        """Return the likeliest sequence in which every I-x follows B-x or I-x (Viterbi)."""
        if not self.has_entities:
            return log_probs.argmax(axis=1)
        inner, order = np.flatnonzero(self.opener >= 0), np.argsort(-counts, kind="stable")
        starts, longer = (counts.cumsum() - counts)[order], -counts[order]
        best, before = log_probs.copy(), np.zeros(log_probs.shape, dtype=np.int32)
        best[starts[counts[order] > 0, None], inner] = -np.inf
        steps = [starts[: longer.searchsorted(-at)] + at for at in range(1, counts.max(initial=0))]
        for words in steps:
            last = best[words - 1]
            origin = np.repeat(last.argmax(axis=1)[:, None], len(self.opener), axis=1)
            origin[:, inner] = np.where(
                last[:, inner] > last[:, self.opener[inner]], inner, self.opener[inner]
            )
            before[words] = origin
            best[words] += np.take_along_axis(last, origin, axis=1)
        tags = best.argmax(axis=1)  # right for each sentence's last word
        for words in reversed(steps):
            tags[words - 1] = before[words, tags[words]]
        return tags

    def entities(self, tags: Array) -> Entities:
        start = np.flatnonzero(self.continuer[tags] >= 0)
        stops = np.append(np.flatnonzero(self.opener[tags] < 0), len(tags))
        return Entities(start, stops[stops.searchsorted(start, side="right")], tags[start])

    def evidence(self, log_probs: Array, tags: Array, counts: Array) -> tuple[Array, Array]:
        """Return each entity's mean word probability, and three signs of its being right.

        They are its log length, its weakest word's log-odds, and those of the whole span: its
        words' probabilities, times the chance that the next word does not continue it.
        """
        start, end, tag = self.entities(tags)
        own = np.append(log_probs[np.arange(len(tags)), tags], 0)
        edges = np.column_stack([start, end]).ravel()

        def over_words(reduce: np.ufunc, values: Array) -> Array:
            return reduce.reduceat(values, edges)[::2] if len(edges) else np.zeros(0)

        goes_on = np.exp(log_probs[end.clip(max=len(tags) - 1), self.continuer[tag]])
        whole = np.exp(over_words(np.add, own)) * (1 - goes_on * ~np.isin(end, counts.cumsum()))
        chances = np.clip([np.exp(over_words(np.minimum, own)), whole], LEAST, 1 - LEAST)
        signs = np.column_stack([np.log(end - start), *np.log(chances / (1 - chances))])
        return over_words(np.add, np.exp(own)) / (end - start), signs


def are_among(found: Entities, truth: Entities) -> Array:
    """Mark the entities whose span and type are both true."""
    if not len(truth.start):
        return np.zeros(len(found.start), dtype=bool)
    at = truth.start.searchsorted(found.start).clip(max=len(truth.start) - 1)
    return np.all([theirs[at] == ours for ours, theirs in zip(found, truth, strict=True)], axis=0)
