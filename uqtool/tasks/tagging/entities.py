"""From each word's probabilities to valid BIO tags and their entities. Sentences lie end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uqtool.heads.base import Linear
from uqtool.metrics.estimates import Array

LEAST = 1e-9  # of a probability, and of its complement
LONGEST_WINDOW = 512  # tokens
FORBIDDEN = -1e9  # as a log-probability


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


def traced_decoding(
    log_probs: Tensor,  # (words, tags)
    rows: Tensor,  # (words,)
    scheme: Scheme,
    judge: Linear | None,  # of an entity's `evidence`
) -> tuple[Tensor, Tensor]:  # (words,) each
    """Return the tags, and each entity's confidence at its first word, with no loop over words.

    A graph cannot loop, so Viterbi's max-plus products are taken by doubling, over one window.
    """
    if not scheme.has_entities:
        return log_probs.argmax(dim=1), torch.zeros_like(log_probs[:, 0])
    opener, continuer = map(rows.new_tensor, (scheme.opener, scheme.continuer))
    every, place = rows.new_tensor(range(len(opener))), torch.ones_like(rows).cumsum(dim=0) - 1

    def shifted(values: Tensor, by: Tensor | int) -> tuple[Tensor, Tensor]:
        """Return the values of the words so far on, and whether those are in the same sentence."""
        at = torch.minimum((place + by).clamp(min=0), place.max())
        return values[at], (at == place + by) & (rows[at] == rows)

    def product(left: Tensor, right: Tensor) -> Tensor:
        return (left[..., None] + right[:, None]).amax(dim=2)

    continues = (every[:, None] == every) | (every[:, None] == opener)
    is_allowed = (opener < 0) | (continues & shifted(rows, -1)[1][:, None, None])
    before = after = log_probs[:, None] + FORBIDDEN * (~is_allowed).double()
    for step in (2**power for power in range((LONGEST_WINDOW - 1).bit_length())):
        earlier, has_earlier = shifted(before, -step)
        later, has_later = shifted(after, step)
        before = product(earlier, before).where(has_earlier[:, None, None], before)
        after = product(after, later).where(has_later[:, None, None], after)
    rest, has_rest = shifted(after.amax(dim=2), 1)
    tags = (before.amax(dim=1) + rest * has_rest[:, None]).argmax(dim=1)

    own, span = log_probs.gather(1, tags[:, None])[:, 0], (opener[tags] < 0).long().cumsum(dim=0)
    together = (span[:, None] == span).double()
    length = together.sum(dim=1)
    confidence = (together * own.exp()).sum(dim=1) / length
    if judge is not None:
        following, has_next = shifted(log_probs, length.long())
        goes_on = following.gather(1, continuer[tags].clamp(min=0)[:, None])[:, 0].exp() * has_next
        whole = (together * own).sum(dim=1).exp() * (1 - goes_on)
        chances = torch.stack([(together * own).amin(dim=1).exp(), whole], dim=1)
        chances = torch.minimum(chances.maximum(own.new_tensor(LEAST)), own.new_tensor(1 - LEAST))
        signs = torch.cat([length.log()[:, None], (chances / (1 - chances)).log()], dim=1)
        confidence = judge(signs)[:, 0].sigmoid()
    return tags, confidence * (continuer[tags] >= 0)
