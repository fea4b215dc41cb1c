"""Prediction sets, intervals and abstention, from how a head did on rows it was not fitted on.

Sets use the LAC score, the true class's probability (Sadinle, Lei and Wasserman, arXiv 1609.00451).
Intervals use the error over the row's own deviation (Lei and others, arXiv 1604.04173).
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from uqtool.decisions.ood import SCORES
from uqtool.decisions.selection import Ranking
from uqtool.errors import InputError
from uqtool.heads.base import Fit, FitData
from uqtool.heads.frozen import Frozen
from uqtool.heads.predictions import ClassPrediction, NumberPrediction, Prediction
from uqtool.metrics.estimates import design_effect
from uqtool.sampling import numbered

TIE = 1e-6  # in log probability


class ConformalScores(Frozen):
    nonconformity: Tensor  # (rows, targets): a class's NLL, or an error in deviations
    confidence: Tensor | None  # (rows,)
    correct: Tensor | None  # (rows,)
    groups: Tensor | None  # (rows,), equal for related rows
    known: Tensor | None  # (classes,): those that a set may hold, if not all
    labels: Tensor | None  # (rows,)
    segments: Tensor | None  # (rows,), by --coverage-by
    flagged: Tensor | None  # (rows, SCORES): as an outlier, by each score

    @classmethod
    def of(
        cls,
        prediction: Prediction,
        targets: Tensor,
        groups: Tensor | None = None,
        known: Tensor | None = None,
        segments: Tensor | None = None,
    ) -> "ConformalScores":
        confidence = correct = None
        if isinstance(prediction, NumberPrediction):
            scores = prediction.nonconformity(targets)
        else:
            top, predicted = prediction.log_probs.max(dim=1)
            scores, confidence, correct = (
                prediction.nll(targets)[:, None],
                top.exp(),
                predicted == targets,
            )
            if known is not None:
                scores = scores.where(known[targets, None], torch.inf)
        return cls(
            nonconformity=scores,
            confidence=confidence,
            correct=correct,
            groups=groups,
            known=known,
            labels=None if correct is None else targets,
            segments=segments,
            flagged=None,
        )

    def take(self, rows: Tensor) -> "ConformalScores":
        parts = {k: x if x is None or k == "known" else x[rows] for k, x in self._buffers.items()}
        return ConformalScores(**parts)  # type: ignore[arg-type]

    @classmethod
    def out_of_fold(
        cls,
        data: FitData,
        fit: Fit,
        segments: Tensor | None = None,
        flags: Callable[[Tensor], Tensor] | None = None,  # of these fitting rows
    ) -> "ConformalScores":
        """Score the held-out rows, and let rows that no fold could hold out stand for new classes.

        New rows have an unseen class about as often as fitting rows are alone in theirs.
        """
        rows, prediction = fit.held_out_rows, fit.held_out
        lone = data.lone_rows()
        lone[rows] = False
        if lone.any() and data.relations.times is None:
            assert isinstance(prediction, ClassPrediction)
            added = lone.nonzero()[:, 0][:: max(1, int((~lone).sum()) // len(rows))]
            alone = data.take(added)
            predicted = fit.head.read(alone.features, alone.layers)
            assert isinstance(predicted, ClassPrediction)
            log_probs = predicted.log_probs
            unseen = log_probs.scatter(1, data.targets[added, None], -torch.inf).log_softmax(dim=1)
            rows, prediction = (
                torch.cat([rows, added]),
                ClassPrediction(log_probs=torch.cat([prediction.log_probs, unseen])),
            )
        groups = None if data.relations.groups is None else data.groups()[rows]
        segments = None if segments is None else segments[rows]
        found = cls.of(prediction, data.targets[rows], groups, _known_classes(data), segments)
        found.flagged = None if flags is None else flags(rows)
        return found

    @classmethod
    def on_new_rows(
        cls, data: FitData, new: FitData, prediction: Prediction, segments: Tensor | None
    ) -> "ConformalScores":
        groups = None if new.relations.groups is None else new.groups()
        return cls.of(prediction, new.targets, groups, _known_classes(data), segments)

    def quantile(self, coverage: float) -> Tensor:  # (targets,)
        """Return the ⌈(n + 1)·coverage⌉-th smallest score, where a group may count as one row."""
        scores, rows = self.nonconformity, len(self.nonconformity)
        if rows < rows_needed(coverage):
            raise InputError(
                f"--coverage {coverage:g} needs {rows_needed(coverage)} held-out rows, and there "
                f"are {rows}. Lower it, or fit on more rows."
            )
        # A row of an unseen class has an infinite score. Making up for many of those would put
        # every class in every set, so the other rows keep half of the misses allowed.
        finite = int(scores.isfinite().all(dim=1).sum())
        highest = (
            min(finite, math.ceil((finite + 1) * (1 + coverage) / 2)) if finite < rows else rows
        )

        def at(inflation: float) -> Tensor:
            rank = math.ceil((rows + inflation) * coverage - 1e-9)
            return scores.kthvalue(max(1, min(rank, highest)), dim=0).values

        if self.groups is None:
            return at(1)
        inside = (scores <= at(1)).double().mean(dim=1)
        return at(design_effect(inside.cpu().numpy(), self.groups.cpu().numpy()))

    def unordered(self) -> "ConformalScores":
        """Return the rows in order of their scores, so that none can be matched with its line."""
        found = self.take(self.nonconformity[:, 0].argsort(stable=True))
        found.groups = renumbered(found.groups)
        return found

    def ranking(self, score: str) -> Ranking | None:
        """Return the rows that could be answered: those that this outlier score does not flag."""
        assert self.confidence is not None and self.correct is not None
        return Ranking.of(
            self.confidence, self.correct, self.groups, flagged_by(self.flagged, score)
        )


def flagged_by(flags: Tensor | None, score: str) -> Tensor | None:  # (rows,)
    return None if flags is None else flags[:, SCORES.index(score)]


def renumbered(groups: Tensor | None) -> Tensor | None:
    return None if groups is None else groups.new_tensor(numbered(groups.cpu().numpy()))


def rows_needed(coverage: float) -> int:
    return math.ceil(coverage / (1 - coverage) - 1e-9)


def _known_classes(data: FitData) -> Tensor | None:  # (classes,), boolean
    """Mark the classes that have fitting rows, unless the head knows them all."""
    if not data.classifies or data.own_head is not None or (known := data.class_counts() > 0).all():
        return None
    return known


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


def intervals(prediction: NumberPrediction, quantile: Tensor) -> tuple[Tensor, Tensor]:
    return prediction.within(quantile)
