"""Fitting a binary head: each choice by out-of-fold NLL, and the baseline if none beats it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from uqtool.heads.base import FitData, Linear
from uqtool.heads.binary.head import (
    BinaryHead,
    Platt,
    base_logits,
    log_loss,
    plain_inputs,
    softened,
)
from uqtool.heads.core.chunks import chunks
from uqtool.heads.core.coordinates import ROWS_THAT_SPAN, Coordinates, Scaler
from uqtool.heads.core.folds import held_out_rows, make_folds
from uqtool.heads.core.solvers import lbfgs
from uqtool.heads.depth.candidates import RANK, sample_rows
from uqtool.heads.depth.fusion import BlockScaler, Fusion, block_weights, evidence_rows
from uqtool.heads.depth.head import BlockWidths
from uqtool.heads.vbll.bound import Posterior

BIAS_VARIANCE = 100.0
TOLERANCE = 1e-5

PRIOR_VARIANCES = (1.0, 3.0, 10.0, 30.0, 100.0, 300.0)
CENTRED_VARIANCES = (0.01, 0.1, 0.3, *PRIOR_VARIANCES)
PROBE_VARIANCES = (0.1, 0.3, *PRIOR_VARIANCES, 1e3, 1e4)

Centre = Callable[[Tensor], Linear]  # the plain part, fitted on these rows


@dataclass(frozen=True)
class BinaryBound:
    """The variational bound of a Bayesian logistic layer, for all its labels at once.

    F = Σ [softplus(μ + v/2) − yμ] + KL(q ‖ prior),   μ = offset + z·m,   v = z²·d

    It is convex in m and log d. With d = 0 and no KL for it, it is the loss of a ridge probe.
    """

    z: Tensor  # (rows, rank + 1), ending in a constant
    truth: Tensor  # (rows, labels), float32
    offset: Tensor  # (rows, labels)
    is_bayesian: bool = True

    def solve(self, s: float, start: Posterior | None = None) -> Posterior:
        prior = self.z.new_full((self.truth.shape[1], self.z.shape[1]), s)
        prior[:, -1] = BIAS_VARIANCE
        m, squares = torch.zeros_like(prior) if start is None else start.mean, self.z.square()
        chances = (self.z @ m.T + self.offset).sigmoid().T
        # In these units both halves of the problem have a curvature near 1.
        unit = (1 / prior + (chances * (1 - chances)) @ squares).rsqrt()
        if not self.is_bayesian:
            m = lbfgs(lambda at: self._probe(at, unit, prior), m / unit, TOLERANCE) * unit
            return Posterior(mean=m, variance=0 * m, prior_variance=m.new_zeros(()))
        units = torch.stack([unit, torch.full_like(unit, 2**0.5)])

        def unpack(point: Tensor) -> tuple[Tensor, Tensor]:
            m, log_d = point * units
            return m, log_d.minimum(prior.log() + 1).exp()  # keeps a long trial step finite

        def objective(point: Tensor) -> tuple[float, Tensor]:
            m, d = unpack(point)
            value = ((m.square() + d) / prior - 1 - (d / prior).log()).sum(dtype=torch.float64) / 2
            by_mean, precision = m / prior, 1 / prior
            parts = map(chunks, (self.z, squares, self.truth, self.offset))
            for z, square, truth, offset in zip(*parts, strict=True):
                mean = offset.addmm(z, m.T)
                widened = mean.addmm(square, d.T, alpha=0.5)
                value += (softplus(widened) - truth * mean).sum(dtype=torch.float64)
                chances = widened.sigmoid_()
                by_mean.addmm_((chances - truth).T, z)
                precision.addmm_(chances.T, square)
            return float(value), torch.stack([by_mean, (d * precision - 1) / 2]) * units

        first = torch.stack([m, -(1 / prior + chances @ squares).log()]) / units
        m, d = unpack(lbfgs(objective, first, TOLERANCE))
        return Posterior(mean=m, variance=d, prior_variance=m.new_tensor(s))

    def _probe(self, point: Tensor, unit: Tensor, prior: Tensor) -> tuple[float, Tensor]:
        m = point * unit
        logits = self.offset.addmm(self.z, m.T)
        value = (softplus(logits) - self.truth * logits).sum(dtype=torch.float64)
        gradient = (m / prior).addmm_((logits.sigmoid_() - self.truth).T, self.z)
        return float(value + (m.square() / prior).sum() / 2), gradient * unit


@dataclass(frozen=True)
class BinaryFit:
    """Every fit of one set of rows holds out the same ones, in the same order."""

    head: Callable[[], BinaryHead]  # only the chosen one is fitted on all the rows
    logits: Tensor  # held out, and calibrated
    losses: Tensor  # (held-out rows,)
    details: dict[str, Any]

    @property
    def nll(self) -> float:
        return float(self.losses.mean())


@dataclass(frozen=True)
class View:
    """The rows as a layer reads them."""

    parts: dict[str, Any]  # of the head, which make `z`
    rows: Tensor
    z: Tensor
    unseen: Tensor

    @classmethod
    def of(
        cls, rows: Tensor, scaler: Scaler, basis_rows: Any = slice(None), **parts: Any
    ) -> "View":
        coordinates = Coordinates.fit(rows[basis_rows], scaler)
        z, unseen = map(torch.cat, zip(*map(coordinates, chunks(rows)), strict=True))
        return cls(parts | {"coordinates": coordinates}, rows, z, unseen)

    def for_fold(self, train: Tensor) -> "View":
        """Held-out rows that helped to span the basis would seem less strange than new ones."""
        if len(train) >= ROWS_THAT_SPAN * self.rows.shape[1]:
            return self
        return View.of(self.rows, self.parts["coordinates"].scaler, train)

    @classmethod
    def last_layer(cls, data: FitData, *, unit_length: bool) -> "View":
        scaler = Scaler.fit(data.features, tabular=data.tabular, unit_length=unit_length)
        return cls.of(data.features, scaler)

    @classmethod
    def fused(cls, data: FitData, layout: BlockWidths, weights: Tensor) -> "View":
        blocks, some = layout(data.features, data.layers["depths"]), sample_rows(data)
        fusion, _ = Fusion.fit([each[some] for each in blocks], weights, RANK)
        parts = zip(*map(chunks, blocks), strict=True)
        # The last column, what the basis misses, would tell the sampled rows from all others.
        rows = torch.cat([fusion(list(each)) for each in parts])
        rows[:, -1] = rows[:, -1].min()
        scaler = Scaler.fit(rows, tabular=False, unit_length=False)
        return cls.of(rows, scaler, layout=layout, fusion=fusion)


def layout_of(widths: Sequence[int]) -> BlockWidths:
    return BlockWidths(widths=torch.tensor(widths))


def weigh_depths(data: FitData, layout: BlockWidths, targets: Tensor) -> Tensor:
    some = evidence_rows(data)
    blocks = [each[some] for each in layout(data.features, data.layers["depths"])]
    parts = BlockScaler.fit(blocks, blocks[0].new_ones(len(blocks))).parts(blocks)
    return block_weights(parts, targets[some].double())


def calibrated(data: FitData, centre: Centre) -> BinaryFit:
    """The plain part alone, with Platt scaling."""
    folds, inputs = make_folds(data), plain_inputs(data.features, data.layers)
    logits = torch.cat([centre(fold.train)(inputs[fold.held_out]) for fold in folds])
    return _with_platt(data, logits, lambda: BinaryHead(centre=centre(data.all_rows())), {})


def fit_layer(
    data: FitData, view: View, centre: Centre | None, *, is_bayesian: bool = True
) -> BinaryFit:
    """Widen the prior until the held-out NLL stops falling."""
    folds, inputs = make_folds(data), plain_inputs(data.features, data.layers)
    truth = data.targets.float()

    def plain_part(rows: Tensor) -> Linear:
        if centre is not None:
            return centre(rows)
        bias = base_logits(truth[rows]).to(inputs.dtype)
        return Linear(weight=bias.new_zeros(len(bias), inputs.shape[1]), bias=bias)

    def bound(seen: View, rows: Tensor, plain: Linear) -> BinaryBound:
        return BinaryBound(seen.z[rows], truth[rows], plain(inputs[rows]).float(), is_bayesian)

    def refit(s: float, start: Posterior | None) -> BinaryHead:
        data.progress("refitting on all rows")
        plain = plain_part(data.all_rows())
        posterior = bound(view, data.all_rows(), plain).solve(s, start)
        return BinaryHead(**view.parts, centre=plain, posterior=posterior)

    plains = [plain_part(fold.train) for fold in folds]
    views = [view.for_fold(fold.train) for fold in folds]
    found: list[Posterior | None] = [None] * len(folds)
    grid = PROBE_VARIANCES if not is_bayesian else CENTRED_VARIANCES if centre else PRIOR_VARIANCES
    best = None
    for s in grid:
        data.progress(f"prior variance {s:g}")
        logits = []
        for at, (fold, plain, seen) in enumerate(zip(folds, plains, views, strict=True)):
            found[at] = posterior = bound(seen, fold.train, plain).solve(s, found[at])
            mean, variance = posterior(seen.z[fold.held_out], seen.unseen[fold.held_out])
            logits.append(softened(mean + plain(inputs[fold.held_out]), variance).logits)
        head = partial(refit, s, found[-1] if views[-1] is view else None)
        fit = _with_platt(data, torch.cat(logits), head, {"prior_variance": s})
        if best is None or fit.nll < best.nll:
            best = fit
        elif s >= 1:
            break
    assert best is not None
    return best


def best_of(baseline: BinaryFit, candidates: Sequence[BinaryFit]) -> BinaryFit:
    """Keep the baseline unless a candidate gains more than a standard error on it."""
    best = min(candidates, key=lambda each: each.nll)
    gains = baseline.losses - best.losses
    figures = {"held_out_nll": best.nll, "baseline_nll": baseline.nll}
    if gains.mean() > gains.std() / len(gains) ** 0.5:
        return replace(best, details=best.details | figures)
    return replace(baseline, details=figures | {"kept_baseline": True})


def _with_platt(
    data: FitData, logits: Tensor, head: Callable[[], BinaryHead], details: dict[str, Any]
) -> BinaryFit:
    truth = data.targets[held_out_rows(make_folds(data))]
    platt = Platt.fit(logits, truth)
    scaled = platt(logits)
    losses = log_loss(scaled, truth).sum(dim=1)
    return BinaryFit(lambda: head().changed(platt=platt), scaled, losses, details)


def fit_baseline(data: FitData) -> BinaryFit:
    """The model's own head or else a linear probe, with Platt scaling."""
    if (own := data.own_head) is None:
        return fit_layer(data, View.last_layer(data, unit_length=False), None, is_bayesian=False)
    return calibrated(data, lambda _: own)
