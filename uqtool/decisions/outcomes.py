"""Sets and abstention where a row has several claims or truths, from held-out rows.

A set's threshold controls the expected share of a row's truths that it misses (Angelopoulos and
others, arXiv 2208.02814). With one truth a row, that is the usual conformal quantile.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uqtool.decisions.conformal import flagged_by, rows_needed
from uqtool.decisions.selection import Ranking
from uqtool.errors import InputError
from uqtool.heads.frozen import Frozen
from uqtool.metrics.estimates import Array, design_effect, some
from uqtool.sampling import numbered


class Claims(NamedTuple):
    """What a model asserts, and may abstain from: answers, entities or labels."""

    row: Array
    confidence: Array
    correct: Array | None


class Truths(NamedTuple):
    """What a row's sets should hold."""

    row: Array
    nll: Array


class Outcomes(Frozen):
    groups: Tensor  # (held-out rows,), equal for related ones
    confidence: Tensor  # (claims,)
    correct: Tensor  # (claims,)
    claim_rows: Tensor  # (claims,)
    nll: Tensor  # (truths,)
    truth_rows: Tensor  # (truths,)
    flagged: Tensor | None  # (held-out rows, SCORES): as an outlier, by each score

    @classmethod
    def of(
        cls, claims: Claims, truths: Truths, groups: Array, flagged: Tensor | None = None
    ) -> "Outcomes":
        """Store everything in order of its scores, so that no row can be matched with its line."""
        assert claims.correct is not None
        totals = np.bincount(claims.row, claims.confidence, len(groups))
        order = np.lexsort((totals, np.bincount(truths.row, truths.nll, len(groups))))
        place, by_confidence, by_nll = (x.argsort() for x in (order, claims.confidence, truths.nll))
        return cls(
            groups=torch.tensor(numbered(groups[order])),
            confidence=torch.tensor(claims.confidence[by_confidence]),
            correct=torch.tensor(claims.correct[by_confidence]),
            claim_rows=torch.tensor(place[claims.row[by_confidence]]),
            nll=torch.tensor(truths.nll[by_nll]),
            truth_rows=torch.tensor(place[truths.row[by_nll]]),
            flagged=None if flagged is None else flagged.cpu()[order],
        )

    def claim_counts(self) -> Array:  # (held-out rows,)
        return np.bincount(self.claim_rows.cpu().numpy(), minlength=len(self.groups))

    def ranking(self, score: str = "combined") -> Ranking | None:
        """Return the claims that could stand: those whose rows this outlier score does not flag."""
        rows, flagged = self.claim_rows, flagged_by(self.flagged, score)
        flagged = None if flagged is None else flagged[rows]
        return Ranking.of(self.confidence, self.correct, self.groups[rows], flagged)

    def quantile(self, coverage: float) -> float:
        """Return the lowest NLL at which (summed missed shares + 1) / (rows + 1) ≤ 1 − coverage."""
        nll, rows, groups = (
            x.cpu().numpy() for x in (self.nll, self.truth_rows, self.groups[self.truth_rows])
        )
        _, first, rows, sizes = np.unique(rows, True, True, True)
        if len(sizes) < rows_needed(coverage):
            raise InputError(
                f"--coverage {coverage:g} needs {rows_needed(coverage)} held-out rows with labels, "
                f"and there are {len(sizes)}. Lower it, or fit on more rows."
            )
        order = np.argsort(nll, kind="stable")
        held = (1 / sizes[rows[order]]).cumsum()

        def at(inflation: float) -> float:
            place = held.searchsorted((len(sizes) + inflation) * coverage - 1e-9)
            return float(nll[order[place]]) if place < len(order) else math.inf

        shares = np.bincount(rows, nll <= at(1)) / sizes
        return min(at(design_effect(shares, some(groups, first))), float(nll.max()))
