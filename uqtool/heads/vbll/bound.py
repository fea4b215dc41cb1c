"""The discriminative VBLL bound (arXiv 2404.11599), its solver, and the choice of its prior.

Each class has weights w_k ~ N(m_k, diag d_k) over shared coordinates, and the prior is N(0, sI).
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from uqtool.heads.base import FitData, Frozen
from uqtool.heads.core.calibration import Calibration, fit_calibration
from uqtool.heads.core.coordinates import Block
from uqtool.heads.core.folds import Fold, held_out_rows
from uqtool.heads.core.solvers import Sweeps, lbfgs
from uqtool.heads.predictions import ClassPrediction, softening

FOLD_TOLERANCE = 1e-4
FINAL_TOLERANCE = 1e-5

PRIOR_VARIANCES = (1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)
WORTHWHILE_GAIN = 1e-3  # in held-out NLL


class Posterior(Frozen):
    mean: Tensor  # (classes, rank + 1)
    variance: Tensor  # (classes, rank + 1)
    prior_variance: Tensor

    def forward(self, z: Tensor, unseen: Tensor) -> tuple[Tensor, Tensor]:  # (rows, classes) each
        """Return the logits' means and variances. Unseen directions keep the prior's variance."""
        return z @ self.mean.T, z.square() @ self.variance.T + self.prior_variance * unseen[:, None]

    def rotated(self, rotation: Tensor) -> "Posterior":  # (rank, another rank)
        """Return about the same posterior in another basis, as a start for the solver."""
        turn = torch.block_diag(rotation, rotation.new_ones(1, 1))
        variance = self.variance @ turn.square() + self.variance.amin() * 1e-3
        return self.changed(mean=self.mean @ turn, variance=variance)


class Bound:
    """The negative evidence lower bound on a set of rows, convex in m and log d:

    F = Σ_n [LSE_k(μ_nk + v_nk/2) − μ_n,y_n] + KL(q ‖ prior),   μ = offset + z·m,   v = z²·d
    """

    def __init__(self, blocks: Iterable[Block], classes: int) -> None:
        self.blocks = blocks
        first = next(iter(blocks))
        self.class_sums = first.z.new_zeros(classes, first.z.shape[1])
        self.class_squares = torch.zeros_like(self.class_sums)
        for block in blocks:
            self.class_sums.index_add_(0, block.labels, block.z)
            self.class_squares.index_add_(0, block.labels, block.squares)
        # Under an offset, classes with no rows sit out, and so keep what the offset knows of them.
        self.absent = self.class_squares.sum(dim=1) == 0

    def evaluate(self, m: Tensor, d: Tensor, s: float) -> tuple[float, Tensor, Tensor]:
        """Return F, and its gradients in m and in log d."""
        value = ((m.square() + d) / s - 1 - (d / s).log()).sum(dtype=torch.float64) / 2
        # log_probs holds μ + v/2 − LSE, so each label's own v/2 has to be added back.
        value += (self.class_squares * d).sum(dtype=torch.float64) / 2
        by_mean, precision = m / s - self.class_sums, torch.full_like(d, 1 / s)
        for block in self.blocks:
            log_probs = self._log_probs(block, m, d)
            value -= log_probs.gather(1, block.labels[:, None]).sum(dtype=torch.float64)
            probs = log_probs.exp_().T
            by_mean.addmm_(probs, block.z)
            precision.addmm_(probs, block.squares)
        return float(value), by_mean, (d * precision - 1) / 2

    def solve(self, s: float, start: Posterior | None, tolerance: float) -> Posterior:
        if isinstance(self.blocks, Sweeps):
            return self._sweep(self.blocks, s, start)
        if start is None:
            m = torch.zeros_like(self.class_sums)
            d = 1 / (1 / s + self.class_squares.mean(dim=0)).expand_as(m)
        else:
            m, d = start.mean, start.variance
        precision, curvature = torch.full_like(m, 1 / s), torch.full_like(m, 1 / s)
        for block in self.blocks:
            probs = self._log_probs(block, m, d).exp_().T
            precision.addmm_(probs, block.squares)
            curvature.addmm_(probs * (1 - probs), block.squares)
        d = 1 / precision
        # In these units both halves of the problem have a curvature near 1.
        unit = torch.stack([curvature.rsqrt(), torch.full_like(m, math.sqrt(2))])

        def unpack(point: Tensor) -> tuple[Tensor, Tensor]:
            m, log_d = point * unit
            # The optimum has d ≤ s; the cap only keeps a long trial step finite.
            return m, log_d.clamp_max(math.log(s) + 1).exp()

        def objective(point: Tensor) -> tuple[float, Tensor]:
            value, *gradients = self.evaluate(*unpack(point), s)
            return value, torch.stack(gradients) * unit

        m, d = unpack(lbfgs(objective, torch.stack([m, d.log()]) / unit, tolerance))
        return Posterior(mean=m, variance=d, prior_variance=m.new_tensor(s))

    def _sweep(self, blocks: Sweeps, s: float, start: Posterior | None) -> Posterior:
        """At the optimum a class's probabilities add up to its rows, which all but fixes d."""
        d = 1 / (1 / s + self.class_squares)
        m = torch.zeros_like(d) if start is None else start.mean
        m = blocks.descend(m, s, lambda block, at: self._log_probs(block, at, d).exp_().T)
        return Posterior(mean=m, variance=d, prior_variance=m.new_tensor(s))

    def _log_probs(self, block: Block, m: Tensor, d: Tensor) -> Tensor:
        logits = (block.z @ m.T).addmm_(block.squares, d.T, alpha=0.5)
        if block.offset is not None:
            logits.add_(block.offset).masked_fill_(self.absent, -math.inf)
        return logits.log_softmax(dim=1)


@dataclass(frozen=True, kw_only=True)
class PriorChoice:
    prior_variance: float
    calibration: Calibration
    posteriors: list[Posterior]  # one a fold
    held_out: ClassPrediction
    nll: float


def fold_growth(data: FitData, fold: Fold) -> float:
    """A fold has fewer rows than the refit. A prior this much wider gives it logits as large."""
    return math.sqrt(len(data.targets) / len(fold.train))


def choose_prior(
    data: FitData,
    folds: list[Fold],
    bounds: list[Bound],
    held_out_logits: Callable[[int, Posterior], tuple[Tensor, Tensor]],  # a fold's, with variances
    prior_variances: Sequence[float],
    class_counts: Tensor,
    last: PriorChoice | None = None,  # to start from
) -> PriorChoice:
    """Widen the prior until the held-out NLL stops falling."""
    labels = data.targets[held_out_rows(folds)]
    best: PriorChoice | None = None

    for s in prior_variances:
        data.progress(f"prior variance {s:g}")
        posteriors, fold_logits, fold_taus = [], [], []
        for index, (fold, bound) in enumerate(zip(folds, bounds, strict=True)):
            growth = fold_growth(data, fold)
            start = last.posteriors[index] if last else None
            posteriors.append(bound.solve(s * growth, start, FOLD_TOLERANCE))
            mean, variance = held_out_logits(index, posteriors[-1])
            fold_taus.append(softening(variance / growth))
            fold_logits.append(mean / fold_taus[-1][:, None])

        logits = torch.cat(fold_logits)
        calibration = fit_calibration(logits, labels, class_counts)
        last = PriorChoice(
            prior_variance=s,
            calibration=calibration,
            posteriors=posteriors,
            held_out=ClassPrediction.split(calibration(logits), torch.cat(fold_taus)),
            nll=calibration.nll(logits, labels),
        )
        gain = best.nll - last.nll if best else math.inf
        if gain > 0:
            best = last
        if gain < WORTHWHILE_GAIN and s > 1:
            break
    assert best is not None
    return best
