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
from uqtool.heads.predictions import ClassPrediction, Prediction, as_array, optional_array
from uqtool.metrics.estimates import Array, Groups, design_effect, some
from uqtool.sampling import numbered

UNFOUND = 1e6  # the score of a truth that the model never proposed, and so no set can hold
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
        classes = prediction.log_probs.shape[1]  # a label beyond them is in no set
        own = as_array(prediction.log_probs)[rows, targets.clip(max=classes - 1)]
        return Truths(rows, np.where(targets < classes, -own, np.inf), targets)
    return Truths(rows, as_array(prediction.nonconformity(prediction.mean.new_tensor(targets))))


class HeldOut(Frozen):
    """A `_rows` field is None where each row has exactly one."""

    nonconformity: Tensor  # (truths, targets)
    labels: Tensor | None = None  # (truths,)
    truth_rows: Tensor | None = None  # (truths,)
    confidence: Tensor | None = None  # (claims,)
    correct: Tensor | None = None  # (claims,)
    claim_rows: Tensor | None = None  # (claims,)
    groups: Tensor | None = None  # (rows,), equal for related rows; always beside a `_rows`
    segments: Tensor | None = None  # (rows,), by --coverage-by
    flagged: Tensor | None = None  # (rows, SCORES): as an outlier, by each score
    known: Tensor | None = None  # (classes,): those that a set may hold, if not all
    updates: Tensor | None = None  # (rows,): the update that brought each, or 0 for the fit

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
        updates: Array | None = None,
    ) -> "HeldOut":
        """Store the rows in order of their scores, so that none can be matched with its line."""
        truths = truths or Truths(np.zeros(0, dtype=np.int64), np.zeros(0))
        scores = truths.nonconformity
        scores = scores if scores.ndim == 2 else scores[:, None]
        if known is not None:
            scores = np.where(np.append(known, False)[truths.labels, None], scores, np.inf)
        sureness = np.bincount(claims.row, claims.confidence, rows) if claims else np.zeros(rows)
        order = np.lexsort((sureness, np.bincount(truths.row, scores[:, 0], rows)))
        places = order.argsort()

        def by_row(name: str, row: Array, key: Array, **columns: Array | None) -> dict[str, Any]:
            at = np.lexsort((key, places[row]))
            is_one_each = np.array_equal(places[row][at], np.arange(rows))
            ordered = {column: some(values, at) for column, values in columns.items()}
            return ordered if is_one_each else ordered | {name: places[row][at]}

        of_truths = {"nonconformity": scores, "labels": truths.labels}
        found = by_row("truth_rows", truths.row, scores[:, 0], **of_truths)
        if claims:
            of_claims = {"confidence": claims.confidence, "correct": claims.correct}
            found |= by_row("claim_rows", claims.row, claims.confidence, **of_claims)
        if groups is not None or "truth_rows" in found or "claim_rows" in found:
            found["groups"] = numbered(np.arange(rows) if groups is None else groups[order])
        of_rows = {"segments": segments, "flagged": flagged, "updates": updates}
        found |= {name: some(values, order) for name, values in of_rows.items()} | {"known": known}
        return cls(**{name: torch.tensor(x) for name, x in found.items() if x is not None})

    @classmethod
    def of_rows(cls, prediction: Prediction, targets: Tensor, **more: Any) -> "HeldOut":
        """For one class or number a row. `more` are as for `of`, in tensors."""
        truth, more = as_array(targets), {k: as_array(x) for k, x in more.items() if x is not None}
        return cls.of(
            len(truth), claims_of(prediction, truth), truths_of(prediction, truth), **more
        )

    def followed_by(self, new: "HeldOut", update: int) -> "HeldOut":
        """Add the rows of an update. What only one of the two has is dropped."""
        first, second = self._arrays(), new._arrays()
        second["updates"] = np.full(new.rows, update)
        for name in ("truth_rows", "claim_rows", "groups"):
            second[name] = second[name] + self.rows
        joined = {k: np.concatenate([x, second[k]]) for k, x in first.items() if k in second}
        return self._of_arrays(joined)

    def take(self, rows: Array) -> "HeldOut":
        """The rows must rise."""
        found = self._arrays()
        truths, claims = (np.isin(found[name], rows) for name in ("truth_rows", "claim_rows"))
        places: dict[str, Any] = dict.fromkeys(("nonconformity", "labels", "truth_rows"), truths)
        places |= dict.fromkeys(("confidence", "correct", "claim_rows"), claims)
        found = {name: each[places.get(name, rows)] for name, each in found.items()}
        found |= {name: rows.searchsorted(found[name]) for name in ("truth_rows", "claim_rows")}
        return self._of_arrays(found)

    def _arrays(self) -> dict[str, Array]:
        """Return the fields that go by row, with the implied ones spelt out."""
        rows = np.arange(self.rows)
        implied = {"truth_rows": rows, "claim_rows": rows, "groups": rows, "updates": 0 * rows}
        stored = {name: as_array(x) for name, x in self.named_buffers() if name != "known"}
        if "flagged" in stored:  # an earlier release knew fewer scores
            missing = len(SCORES) - stored["flagged"].shape[1]
            stored["flagged"] = np.pad(stored["flagged"], ((0, 0), (0, missing)))
        return implied | stored

    def _of_arrays(self, found: dict[str, Array]) -> "HeldOut":
        rows, claims = len(found["updates"]), None
        if "confidence" in found:
            claims = Claims(found["claim_rows"], found["confidence"], found["correct"])
        truths = Truths(found["truth_rows"], found["nonconformity"], found.get("labels"))
        more = {name: found.get(name) for name in ("segments", "flagged", "updates")}
        more["groups"] = found["groups"] if len(np.unique(found["groups"])) < rows else None
        joined = self.of(rows, claims, truths, **more)
        joined.known = self.known
        return joined.to(self.nonconformity.device)

    @property
    def rows(self) -> int:
        return len(self.nonconformity if self.groups is None else self.groups)

    def rows_of(self, kind: Literal["truth", "claim"]) -> Array:
        rows = self.truth_rows if kind == "truth" else self.claim_rows
        return np.arange(self.rows) if rows is None else as_array(rows)

    def claim_counts(self) -> Array:  # (rows,)
        return np.bincount(self.rows_of("claim"), minlength=self.rows)

    def ceiling(self) -> float:
        """Return the highest coverage that these rows can promise, with every set at its widest."""
        _, row, sizes = np.unique(self.rows_of("truth"), False, True, True)
        is_found = as_array(self.nonconformity)[:, 0] != UNFOUND
        return float((is_found / sizes[row]).sum() / (len(sizes) + 1))

    def ranking(self, score: str = "combined") -> RiskController | None:
        """Return the claims that could stand: those whose rows this outlier score does not flag."""
        assert self.confidence is not None and self.correct is not None
        rows, kept = self.rows_of("claim"), np.ones(len(self.correct), dtype=bool)
        if self.flagged is not None:
            kept = ~as_array(self.flagged)[rows, SCORES.index(score)]
        if not kept.any():
            return None
        scores, wrong = as_array(self.confidence)[kept], ~as_array(self.correct)[kept]
        groups = some(optional_array(self.groups), rows[kept])
        return RiskController(scores, wrong, 1 - scores, groups)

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
        groups = some(optional_array(self.groups), owners)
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
