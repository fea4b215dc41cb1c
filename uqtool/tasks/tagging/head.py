"""A classifier of words, under which a logistic regression judges whole entities."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.backbones.features import Features
from uqtool.data.names import normalise_name
from uqtool.heads.base import FitData, Frozen, Head, Linear
from uqtool.heads.baselines import fit_baselines
from uqtool.heads.binary.head import fit_logistic
from uqtool.heads.core.chunks import chunks
from uqtool.heads.core.folds import standings
from uqtool.heads.depth.head import AnyHead
from uqtool.heads.predictions import ClassPrediction, as_array, concatenate
from uqtool.heads.vbll.discriminative import fit_discriminative
from uqtool.metrics.estimates import Array
from uqtool.tasks.tagging.entities import LEAST, Scheme, are_among

SAMPLE_WORDS, MOSTLY = 20_000, 0.8
FEWEST_ENTITIES = 20  # right ones, and half as many wrong ones, to fit their confidence on


class OwnTags(Linear):
    """A model's own layer, with what turns the tags of its scheme into BIO."""

    follows: Tensor  # (its tags, its tags): the second may go on with the first's entity
    going_on: Tensor  # (its tags, BIO tags): what each then is
    opening: Tensor  # the same, where it does not go on

    @classmethod
    def of(cls, layer: Linear, marks: list[tuple[str, str]], tags: list[str]) -> "OwnTags":
        """`marks` are each of its tags' mark, as BIOES has it, and type."""
        names, keys = [*map(normalise_name, tags)], [(m, normalise_name(x)) for m, x in marks]

        def as_bio(inside: str) -> Tensor:
            bio = [f"{inside if m in 'IE' else 'b'}-{x}" if x else "o" for m, x in keys]
            return torch.eye(len(tags), dtype=torch.float64)[[*map(names.index, bio)]]

        follows = [[a in "BI" and b in "IE" and x == y for b, y in keys] for a, x in keys]
        parts = {"follows": torch.tensor(follows).double(), "going_on": as_bio("i")}
        return cls(weight=layer.weight, bias=layer.bias, opening=as_bio("b"), **parts)

    def as_bio(self, words: Tensor, rows: Tensor) -> Tensor:  # log-probabilities, (words, tags)
        own = self(words).double().softmax(dim=1)
        is_inner = rows == pad(rows, (1, 0), value=-1)[:-1]  # not its sentence's first word
        goes_on = (own @ self.follows).roll(1, 0) * is_inner[:, None]
        bio = (own * goes_on) @ self.going_on + (own * (1 - goes_on).relu()) @ self.opening
        return (bio + LEAST).log().to(words.dtype)

    def is_bio(self, words: Features) -> bool:
        """Tags alone do not tell IOB1 from BIO: a model of IOB1 opens most entities with I-."""
        identity = torch.eye(len(self.bias)).to(self.going_on)
        if self.going_on.shape != identity.shape or not self.going_on.equal(identity):
            return False
        assert words.units is not None and words.unit_rows is not None
        rows = words.unit_rows[:SAMPLE_WORDS].to(self.bias.device)
        units = words.units[:SAMPLE_WORDS, : self.weight.shape[1]].to(self.bias.device)
        top = self(units).argmax(dim=1)
        goes_on = (self.follows[top.roll(1), top] > 0) & (rows == rows.roll(1))
        is_inside, is_entity = self.follows.any(dim=0)[top], self.follows.any(dim=1)[top]
        opens = is_entity & ~goes_on
        return bool(opens.sum() < FEWEST_ENTITIES or is_inside[opens].double().mean() < MOSTLY)

    def nearest_layer(self) -> Linear:
        """Return a plain layer for the BIO tags, on which a prior can be centred."""
        nearest = (self.going_on + self.opening).argmax(dim=0)
        return Linear(weight=self.weight[nearest], bias=self.bias[nearest])


def conversion(own: Linear | None, words: Callable[[], Features]) -> OwnTags | None:
    """Return the model's own layer, if its tags must be turned into BIO."""
    return own if isinstance(own, OwnTags) and not own.is_bio(words()) else None


def plain_layer(own: Linear, converted: OwnTags | None) -> Linear:
    """Return what a baseline applies: to the features, or to the converted log-probabilities."""
    if converted is None:
        return Linear(weight=own.weight, bias=own.bias)
    identity = torch.eye(converted.opening.shape[1]).to(own.weight)
    return Linear(weight=identity, bias=torch.zeros_like(identity[0]))


class TagHead(Frozen):
    kind: ClassVar[str] = "tags"

    words: AnyHead
    width: Tensor  # how many of a word's features it reads
    entity: Linear | None  # else an entity's confidence is the mean of its words'
    own: OwnTags | None  # makes what `words` reads, for a model of another scheme than BIO

    @classmethod
    def of(
        cls, head: Head, width: int, entity: Linear | None = None, own: OwnTags | None = None
    ) -> "TagHead":
        words = AnyHead.of(head)
        size = torch.tensor(width, device=words.name.device)
        return cls(words=words, width=size, entity=entity, own=own)

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self._width = int(self.width)  # a graph cannot slice by a tensor

    def forward(self, words: Tensor, rows: Tensor) -> ClassPrediction:
        words = words[:, : self._width]
        words = words if self.own is None else self.own.as_bio(words, rows)
        parts = [words] if torch.compiler.is_compiling() else chunks(words)
        return concatenate([self.words.head(part) for part in parts])


def fit_tags(
    data: FitData, words: Features, counts: Array, scheme: Scheme
) -> tuple[dict[str, TagHead], ClassPrediction, dict[str, Any]]:
    """`data` has a row for each of the `words`, and `counts` are those of its held-out sentences.

    Return the heads, the fitted one's prediction for the held-out words, and what was chosen.
    """
    width = data.features.shape[1] // 2
    own, converted = data.own_head, conversion(data.own_head, lambda: words)
    plain = replace(
        data, features=data.features[:, :width], own_head=own and plain_layer(own, converted)
    )
    if converted is not None:
        assert words.unit_rows is not None
        rows, own = words.unit_rows.to(data.features.device), converted.nearest_layer()
        plain = replace(plain, features=converted.as_bio(plain.features, rows))
    original, baseline = fit_baselines(plain)
    heads = {
        "original": TagHead.of(original, width, own=converted),
        "temperature": TagHead.of(baseline.head, width, own=converted),
    }
    own = own and Linear(weight=pad(own.weight, (0, width)), bias=own.bias)
    fit = fit_discriminative(replace(data, own_head=own))
    wanted = scheme.entities(as_array(data.targets[fit.held_out_rows]))

    def f1(held_out: Any) -> float:
        found = scheme.entities(scheme.decode(as_array(held_out.log_probs), counts))
        return 2 * are_among(found, wanted).sum() / max(len(found.start) + len(wanted.start), 1)

    ours, theirs = standings(data, [fit, baseline])
    details: dict[str, Any] = {"held_out_nll": ours.nll, "baseline_nll": theirs.nll}
    # A head can gain on the words, most of which are in no entity, and lose on the entities.
    gains = theirs.gap > (0 if data.own_head is None else theirs.gap_error)
    if gains and f1(fit.held_out) >= f1(baseline.held_out):
        details, width, converted = fit.details | details, 2 * width, None
    else:
        fit, details = baseline, details | {"kept_baseline": True}
    assert isinstance(fit.held_out, ClassPrediction)
    log_probs, entity = as_array(fit.held_out.log_probs), None
    tags = scheme.decode(log_probs, counts)
    right = are_among(scheme.entities(tags), wanted)
    if min(right.sum(), 2 * (~right).sum()) >= FEWEST_ENTITIES:
        signs = scheme.evidence(log_probs, tags, counts)[1]
        entity = fit_logistic(*(torch.tensor(x).to(data.targets.device) for x in (signs, right)))
    return {"fitted": TagHead.of(fit.head, width, entity, converted)} | heads, fit.held_out, details
