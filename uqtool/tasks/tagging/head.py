"""A classifier of words, under which a logistic regression judges whole entities."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.heads.base import FitData, Frozen, Head, Linear
from uqtool.heads.baselines import fit_baselines
from uqtool.heads.binary.head import fit_logistic
from uqtool.heads.core.chunks import chunks
from uqtool.heads.core.folds import standings
from uqtool.heads.depth.head import AnyHead
from uqtool.heads.predictions import ClassPrediction, concatenate
from uqtool.heads.vbll.discriminative import fit_discriminative
from uqtool.metrics.estimates import Array
from uqtool.tasks.tagging.entities import Entities, Scheme, are_among

FEWEST_ENTITIES = 20  # right ones, and half as many wrong ones, to fit their confidence on


@dataclass(frozen=True)
class Decoded:
    """Sentences lie end to end."""

    counts: Array  # (sentences,) of words
    words: ClassPrediction
    tags: Array
    entities: Entities
    confidence: Array  # (entities,)


class TagHead(Frozen):
    kind: ClassVar[str] = "tags"

    words: AnyHead
    width: Tensor  # how many of a word's features it reads
    entity: Linear | None  # else an entity's confidence is the mean of its words'

    @classmethod
    def of(cls, head: Head, width: int, entity: Linear | None = None) -> "TagHead":
        words = AnyHead.of(head)
        return cls(words=words, width=torch.tensor(width, device=words.name.device), entity=entity)

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self._width = int(self.width)  # a graph cannot slice by a tensor

    def forward(self, words: Tensor) -> ClassPrediction:
        words = words[:, : self._width]
        parts = [words] if torch.compiler.is_compiling() else chunks(words)
        return concatenate([self.words.head(part) for part in parts])

    def decoded(self, words: ClassPrediction, counts: Array, scheme: Scheme) -> Decoded:
        log_probs = words.log_probs.cpu().numpy()
        tags = scheme.decode(log_probs, counts)
        confidence, signs = scheme.evidence(log_probs, tags, counts)
        if self.entity is not None:
            confidence = (
                self.entity(self.entity.bias.new_tensor(signs))[:, 0].sigmoid().cpu().numpy()
            )
        return Decoded(counts, words, tags, scheme.entities(tags), confidence)


def fit_tags(
    data: FitData, counts: Array, scheme: Scheme
) -> tuple[dict[str, TagHead], ClassPrediction, dict[str, Any]]:
    """`data` has a row for each word, and `counts` are those of its held-out sentences.

    Return the heads, the fitted one's prediction for the held-out words, and what was chosen.
    """
    width = data.features.shape[1] // 2
    original, baseline = fit_baselines(replace(data, features=data.features[:, :width]))
    heads = {
        "original": TagHead.of(original, width),
        "temperature": TagHead.of(baseline.head, width),
    }
    own = data.own_head and Linear(
        weight=pad(data.own_head.weight, (0, width)), bias=data.own_head.bias
    )
    fit = fit_discriminative(replace(data, own_head=own))
    truth = data.targets[fit.held_out_rows]

    def f1(head: Head, held_out: Any) -> float:
        found = TagHead.of(head, width).decoded(held_out, counts, scheme).entities
        wanted = scheme.entities(truth.cpu().numpy())
        return 2 * are_among(found, wanted).sum() / max(len(found.start) + len(wanted.start), 1)

    ours, theirs = standings(data, [fit, baseline])
    details: dict[str, Any] = {"held_out_nll": ours.nll, "baseline_nll": theirs.nll}
    # A head can gain on the words, most of which are in no entity, and lose on the entities.
    gains = theirs.gap > (0 if data.own_head is None else theirs.gap_error)
    if gains and f1(fit.head, fit.held_out) >= f1(baseline.head, baseline.held_out):
        details, width = fit.details | details, 2 * width
    else:
        fit, details = baseline, details | {"kept_baseline": True}
    assert isinstance(fit.held_out, ClassPrediction)
    head = TagHead.of(fit.head, width)
    tagging = head.decoded(fit.held_out, counts, scheme)
    right = are_among(tagging.entities, scheme.entities(truth.cpu().numpy()))
    if min(right.sum(), 2 * (~right).sum()) >= FEWEST_ENTITIES:
        signs = scheme.evidence(fit.held_out.log_probs.cpu().numpy(), tagging.tags, counts)[1]
        entity = fit_logistic(*(torch.tensor(each, device=truth.device) for each in (signs, right)))
        head = TagHead.of(fit.head, width, entity)
    return {"fitted": head} | heads, fit.held_out, details
