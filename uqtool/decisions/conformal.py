"""Prediction sets, intervals and abstention, from how a head did on rows it was not fitted on.

Sets use the LAC score, the true class's probability (Sadinle, Lei and Wasserman, arXiv 1609.00451).
Intervals use the error over the row's own deviation (Lei and others, arXiv 1604.04173).
"""

import math

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor

from uqtool.errors import InputError
from uqtool.heads.frozen import Frozen
from uqtool.heads.predictions import ClassPrediction, NumberPrediction, Prediction

THRESHOLDS_TRIED = 40
RISK_CONFIDENCE = 0.95
ONE_DEVIATION = 0.6827  # the share of a Gaussian within it


class ConformalScores(Frozen):
    nonconformity: Tensor  # (rows, targets): a class's NLL, or an error in deviations
    confidence: Tensor | None  # (rows,)
    correct: Tensor | None  # (rows,)

    @classmethod
    def of(cls, prediction: Prediction, targets: Tensor) -> "ConformalScores":
        if isinstance(prediction, NumberPrediction):
            errors = (targets - prediction.mean).abs() / _deviation(prediction)
            return cls(nonconformity=errors, confidence=None, correct=None)
        top, predicted = prediction.log_probs.max(dim=1)
        nll = prediction.nll(targets)[:, None]
        return cls(nonconformity=nll, confidence=top.exp(), correct=predicted == targets)

    def quantile(self, coverage: float) -> Tensor:  # (targets,)
        """Return the ⌈(n + 1)·coverage⌉-th smallest nonconformity."""
        rows = len(self.nonconformity)
        rank = math.ceil((rows + 1) * coverage - 1e-9)
        if rank > rows:
            raise InputError(
                f"--coverage {coverage:g} needs {math.ceil(coverage / (1 - coverage) - 1e-9)} "
                f"held-out rows, and there are {rows}. Lower it, or fit on more rows."
            )
        return self.nonconformity.kthvalue(rank, dim=0).values

    def threshold(self, target_error: float) -> float:
        """Return the lowest confidence above which the error rate is provably within the target.

        Each candidate gets a Clopper-Pearson bound, at a level shared out among them all. Where
        none qualifies the result is infinite, and every row abstains.
        """
        assert self.confidence is not None and self.correct is not None
        confidence, wrong = self.confidence.cpu().numpy(), ~self.correct.cpu().numpy()
        level = 1 - (1 - RISK_CONFIDENCE) / THRESHOLDS_TRIED
        shares = np.arange(THRESHOLDS_TRIED) / THRESHOLDS_TRIED
        for candidate in np.quantile(confidence, shares, method="lower"):
            answered = confidence >= candidate
            rows, mistakes = int(answered.sum()), int(wrong[answered].sum())
            if mistakes < rows and betaincinv(mistakes + 1, rows - mistakes, level) <= target_error:
                return float(candidate)
        return math.inf


def prediction_sets(
    prediction: ClassPrediction, quantile: Tensor
) -> Tensor:  # (rows, classes), bool
    """The top class is always in, so no set is empty and coverage can only be higher."""
    log_probs = prediction.log_probs
    return log_probs >= torch.minimum(-quantile, log_probs.amax(dim=1, keepdim=True))


def intervals(prediction: NumberPrediction, quantile: Tensor) -> tuple[Tensor, Tensor]:
    reach = quantile * _deviation(prediction)
    return prediction.mean - reach, prediction.mean + reach


def _deviation(prediction: NumberPrediction) -> Tensor:
    # From quantiles, since heavy tails can make the variance say little of a typical error.
    low, high = prediction.interval(ONE_DEVIATION)
    return (high - low) / 2
