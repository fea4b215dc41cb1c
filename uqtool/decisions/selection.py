"""Thresholds on a score that promise an error rate or a recall, with 95% confidence.

Error rates use exact binomial tests in a fixed sequence (Angelopoulos and others, arXiv
2110.01052). Recall uses an order statistic (Tong, Feng and Li, arXiv 1608.03109). Related rows
count for less, by their design effect.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import betainc, betaincinv

from uqtool.metrics.estimates import Array, Groups, design_effect, some

RISK = 0.05  # that a promise is broken
CANDIDATES = 100
EARLY_SHARE = 0.15  # of the risk, kept for a start that trusts the probabilities less
LEAST_USEFUL = 0.05  # of the rows that could be accepted
MOST_GROWTH = 1000


@dataclass(frozen=True)
class RiskController:
    """Held-out rows, of which those with the highest scores would be accepted."""

    scores: Array
    wrong: Array  # if it were accepted
    expected: Array  # the model's own chance of that
    groups: Groups = None
    risk: float = RISK

    def lowest_safe_score(self, target: float) -> float:
        """Return the lowest score from which at most `target` are wrong; infinite if none is.

        A fixed sequence stops at its first failure, so it must not start among the few surest
        rows, which are too few to pass. It starts where the model's own probabilities, which say
        nothing of the labels, make a pass likeliest.
        """
        thresholds, rows, mistakes, expected = self._candidates
        allowed = _chance_of_so_few(mistakes, rows, target)
        margin = (target * rows - expected - 1) / np.sqrt(rows)
        start = int(margin.argmax())
        shares = np.zeros(len(rows))
        shares[start] = 1 - EARLY_SHARE
        early = rows.searchsorted(max(rows[start] / 2, 2 * fewest_rows(target)))
        shares[min(start, early)] += EARLY_SHARE
        lowest, level = math.inf, 0.0
        for threshold, chance, share in zip(thresholds, allowed, shares, strict=True):
            level += self.risk * share  # a pass hands it on, as in Wiens's fallback procedure
            lowest, level = (float(threshold), level) if 0 < level >= chance else (lowest, 0.0)
        return lowest

    def growth_needed(self, target: float, useful: float) -> float | None:
        """Return by what factor the rows must grow to promise the target on `useful` of them."""
        _, rows, mistakes, expected = self._candidates
        enough = rows >= min(useful * rows[-1], rows[-1])
        rates, rows = ((mistakes + expected) / 2 / rows)[enough], rows[enough]
        for growth in np.geomspace(1.25, MOST_GROWTH, 60):
            # Half the usual risk, so that the larger sample would more likely pass than not.
            if (_chance_of_so_few(growth * rows * rates, growth * rows, target) <= RISK / 2).any():
                return float(growth)
        return None

    def lowest_promise(self, useful: float) -> float:
        """Return the lowest target, in hundredths, that `useful` of these rows can promise."""
        _, rows, mistakes, _ = self._candidates
        bounds = betaincinv(mistakes + 1, (rows - mistakes).clip(min=1e-9), 1 - RISK / 5)
        targets = np.arange(math.ceil(100 * bounds[rows >= useful * rows[-1]].min()), 100) / 100
        return next((float(x) for x in targets if self.lowest_safe_score(x) < math.inf), 1.0)

    @cached_property
    def _candidates(self) -> tuple[Array, Array, Array, Array]:
        """Return falling thresholds, and each one's effective rows, mistakes and expected ones."""
        order = np.argsort(self.scores)[::-1]
        ordered, wrong, groups = self.scores[order], self.wrong[order], some(self.groups, order)
        even = np.linspace(1, len(ordered), CANDIDATES + 1)[1:]
        few = np.geomspace(1, len(ordered), CANDIDATES)  # a rare class lies among the first rows
        counts = np.concatenate([even, few[few < len(ordered) / 5]]).round().astype(int)
        thresholds = np.unique(ordered[counts - 1])[::-1]
        rows = len(ordered) - ordered[::-1].searchsorted(thresholds)  # at or above each
        mistakes, expected = np.cumsum([wrong, self.expected[order]], axis=1, dtype=float)[
            :, rows - 1
        ]
        own = [design_effect(wrong[:count], some(groups, slice(count))) for count in rows]
        inflation = np.maximum(design_effect(wrong, groups), own)
        return thresholds, rows / inflation, mistakes / inflation, expected / inflation


def highest_safe_score(positives: Array, recall: float, groups: Groups = None) -> float | None:
    """Return the highest threshold that `recall` of new positives reach, if the rows show one."""
    order = np.argsort(positives, kind="stable")
    missed = np.argsort(order) < (1 - recall) * len(order)
    inflation = design_effect(missed, groups)
    misses = np.arange(len(order))
    safe = _chance_of_so_few(misses / inflation, len(order) / inflation, 1 - recall) <= RISK
    return float(positives[order[safe][-1]]) if safe.any() else None


def fewest_rows(error: float) -> int:
    """Return how many rows, all of them right, it takes to promise this error rate."""
    return math.ceil(math.log(RISK) / math.log1p(-error))


def _chance_of_so_few(mistakes: Array, rows: Array | float, rate: float) -> Array:
    """Return the binomial distribution function, for counts that need not be whole."""
    return np.where(
        mistakes < rows, betainc(np.clip(rows - mistakes, 1e-9, None), mistakes + 1, 1 - rate), 1
    )
