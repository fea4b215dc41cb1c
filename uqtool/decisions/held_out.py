"""How a head did on rows that it was not fitted on, from which sets and abstention follow.

A *claim* is what a model asserts and may withhold: a class, an answer, an entity. A *truth* is what
a set or an interval must hold. A set's threshold controls the expected share of a row's truths that
it misses (Angelopoulos and others, arXiv 2208.02814); with one a row, it is the conformal quantile.
Sets use the LAC score (arXiv 1609.00451), and intervals the error in deviations (arXiv 1604.04173).
"""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from uqtool.decisions.ood import SCORES
from uqtool.decisions.selection import RiskController
from uqtool.heads.base import Fit, FitData, Frozen
from uqtool.heads.predictions import ClassPrediction, Prediction, as_array
from uqtool.metrics.estimates import Array, Groups, design_effect, some
from uqtool.sampling import numbered

TIE = 1e-6  # in log probability


class Claims(NamedTuple):
    row: Array
    confidence: Array
    correct: Array | None  # None without targets


class Truths(NamedTuple):
    row: Array
    nonconformity: Array  # (truths,) or (truths, targets): an NLL, or an error in deviations
    labels: Array | None = None  # each one's class, for --coverage-by class


def claims_of(prediction: Prediction, targets: Array | None) -> Claims | None:
    """Return each row's likeliest class. A number is no claim."""
    if not isinstance(prediction, ClassPrediction):
        return None
    top, predicted = map(as_array, prediction.log_probs.max(dim=1))
    return Claims(
        np.arange(len(top)), np.exp(top), None if targets is None else predicted == targets
    )


def truths_of(prediction: Prediction, targets: Array) -> Truths:
    """Return each row's class, or its numbers."""
    rows = np.arange(len(targets))
    if isinstance(prediction, ClassPrediction):
        return Truths(rows, -as_array(prediction.log_probs)[rows, targets], targets)
    return Truths(rows, as_array(prediction.nonconformity(prediction.mean.new_tensor(targets))))


class HeldOut(Frozen):
    """A `_rows` field is None where each row has exactly one."""

    nonconformity: Tensor  # (truths, targets)
    labels: Tensor | None  # (truths,)
    truth_rows: Tensor | None  # (truths,)
    confidence: Tensor | None  # (claims,)
    correct: Tensor | None  # (claims,)
    claim_rows: Tensor | None  # (claims,)
    groups: Tensor | None  # (rows,), equal for related rows; always there beside a `_rows`
    segments: Tensor | None  # (rows,), by --coverage-by
    flagged: Tensor | None  # (rows, SCORES): as an outlier, by each score
    known: Tensor | None  # (classes,): those that a set may hold, if not all

    @classmethod
    def of(
        cls,
        rows: int,
        claims: Claims | None,
        truths: Truths | None,
        groups: Groups = None,
        segments: Array | None = None,
        flagged: Array | None = None,
        known: Array | None = None,
    ) -> "HeldOut":
        """Store the rows in order of their scores, so that none can be matched with its line."""
        truths = truths or Truths(np.zeros(0, dtype=np.int64), np.zeros(0))
        scores = truths.nonconformity
        scores = scores if scores.ndim == 2 else scores[:, None]
        if known is not None:
            scores = np.where(known[truths.labels, None], scores, np.inf)
        sureness = np.bincount(claims.row, claims.confidence, rows) if claims else np.zeros(rows)
        order = np.lexsort((sureness, np.bincount(truths.row, scores[:, 0], rows)))
        places = order.argsort()

        def by_row(row: Array, key: Array, *columns: Array | None) -> list[Array | None]:
            at = np.lexsort((key, places[row]))
            is_one_each = np.array_equal(places[row][at], np.arange(rows))
            return [*(some(x, at) for x in columns), None if is_one_each else places[row][at]]

        of_truths = by_row(truths.row, scores[:, 0], scores, truths.labels)
        of_claims = by_row(*claims[:2], *claims[1:]) if claims else [None] * 3
        if any(each is not None for each in (groups, of_truths[-1], of_claims[-1])):
            groups = numbered(np.arange(rows) if groups is None else groups[order])
        parts = [*of_truths, *of_claims, groups, some(segments, order), some(flagged, order), known]
        tensors: Any = (x if x is None else torch.tensor(x) for x in parts)
        return cls(**dict(zip(cls.__annotations__, tensors, strict=True)))

    @classmethod
    def of_rows(cls, prediction: Prediction, targets: Tensor, **more: Any) -> "HeldOut":
        """For one class or number a row. `more` are as for `of`, in tensors."""
        truth, more = as_array(targets), {k: as_array(x) for k, x in more.items() if x is not None}
        return cls.of(
            len(truth), claims_of(prediction, truth), truths_of(prediction, truth), **more
        )

    @property
    def rows(self) -> int:
        return len(self.nonconformity if self.groups is None else self.groups)

    def rows_of(self, kind: Literal["truth", "claim"]) -> Array:
        rows = self.truth_rows if kind == "truth" else self.claim_rows
        return np.arange(self.rows) if rows is None else as_array(rows)

    def claim_counts(self) -> Array:  # (rows,)
        return np.bincount(self.rows_of("claim"), minlength=self.rows)

    def ranking(self, score: str = "combined") -> RiskController | None:
        """Return the claims that could stand: those whose rows this outlier score does not flag."""
        assert self.confidence is not None and self.correct is not None
        rows = self.rows_of("claim")
        groups = None if self.groups is None else self.groups[rows]
        flagged = None if self.flagged is None else self.flagged[rows, SCORES.index(score)]
        return RiskController.of(self.confidence, self.correct, groups, flagged)

    def quantile(self, coverage: float, among: Any = slice(None)) -> Tensor | None:  # (targets,)
        """Return the lowest score at which (summed missed shares + 1) / (rows + 1) ≤ 1 − coverage.

        A group may count as one row. None means that too few rows have one of the truths `among`.
        """
        scores = as_array(self.nonconformity)[among]
        owners, row, sizes = np.unique(self.rows_of("truth")[among], False, True, True)
        if len(sizes) < rows_needed(coverage):
            return None
        order = scores.argsort(axis=0, kind="stable")
        held, ordered = (1 / sizes)[row[order]].cumsum(axis=0), np.sort(scores, axis=0)
        # A row of an unseen class has an infinite score. Making up for many of those would put
        # every class in every set, so the other rows keep half of the misses allowed.
        finite, most = int(np.isfinite(scores).all(axis=1).sum()), math.inf
        if finite < len(scores):
            most = min(finite, math.ceil((finite + 1) * (1 + coverage) / 2))

        def at(inflation: float) -> Array:
            places = (held < min((len(sizes) + inflation) * coverage, most) - 1e-9).sum(axis=0)
            return np.take_along_axis(ordered, places.clip(max=len(held) - 1)[None], axis=0)[0]

        shares = np.bincount(row, (scores <= at(1)).mean(axis=1)) / sizes
        groups = None if self.groups is None else as_array(self.groups)[owners]
        return self.nonconformity.new_tensor(at(design_effect(shares, groups)))


def with_lone_rows(data: FitData, fit: Fit) -> tuple[Tensor, Any]:
    """Return the held-out rows and predictions, with some of the rows that no fold could hold out.

    Those stand for new classes, which occur about as often as a fitting row is alone in its class.
    """
    rows, prediction, lone = fit.held_out_rows, fit.held_out, data.lone_rows()
    lone[rows] = False
    if not lone.any() or data.relations.times is not None:
        return rows, prediction
    added = lone.nonzero()[:, 0][:: max(1, int((~lone).sum()) // len(rows))]
    alone = data.take(added)
    predicted = fit.head.read(alone.features, alone.layers)
    assert isinstance(prediction, ClassPrediction) and isinstance(predicted, ClassPrediction)
    unseen = predicted.log_probs.scatter(1, alone.targets[:, None], -torch.inf).log_softmax(dim=1)
    log_probs = torch.cat([prediction.log_probs, unseen])
    return torch.cat([rows, added]), ClassPrediction(log_probs=log_probs)


def known_classes(data: FitData) -> Array | None:  # (classes,), boolean
    """Mark the classes that have fitting rows, unless the head knows them all."""
    if not data.classifies or data.own_head is not None or (known := data.class_counts() > 0).all():
        return None
    return as_array(known)


def renumbered(groups: Tensor | None) -> Tensor | None:
    return None if groups is None else groups.new_tensor(numbered(groups.cpu().numpy()))


def rows_needed(coverage: float) -> int:
    return math.ceil(coverage / (1 - coverage) - 1e-9)


def prediction_sets(
    prediction: ClassPrediction, quantile: Tensor, known: Tensor | None = None
) -> Tensor:  # (rows, classes), bool
    """The top class is always in, so no set is empty and coverage can only be higher."""
    log_probs = prediction.log_probs
    likely = log_probs >= -quantile
    return (likely if known is None else likely & known) | (
        log_probs >= log_probs.amax(dim=1, keepdim=True) - TIE
    )


def outlier_sets(
    prediction: ClassPrediction, lenient: Tensor, known: Tensor | None = None
) -> Tensor:  # (rows, classes), bool
    """No held-out row vouches for an outlier, so its set is wider, and never a single class."""
    second = prediction.log_probs.topk(2, dim=1).values[:, 1:]
    return prediction_sets(prediction, torch.maximum(lenient, -second), known)
