"""Fitting any head on the last layer and on the fused depths, and keeping the better."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch

from uqtool.heads.base import Fit, FitData, Fitter
from uqtool.heads.core.chunks import even_sample
from uqtool.heads.core.folds import (
    has_worse_means,
    held_out_for,
    held_out_rows,
    make_folds,
    standings,
)
from uqtool.heads.depth.candidates import (
    Candidate,
    Depths,
    cross_fitted,
    fit_candidates,
    sample_rows,
)
from uqtool.heads.depth.folded import can_be_folded, folded
from uqtool.heads.depth.fusion import BlockScaler
from uqtool.heads.depth.head import AnyHead, DepthHead
from uqtool.heads.depth.second import HalfLinear, SecondHead
from uqtool.heads.depth.second_fit import fit_second_head
from uqtool.heads.pool.votes import with_votes
from uqtool.heads.predictions import ClassPrediction
from uqtool.heads.vbll.fit import PooledHead

FOLDING_ROWS = 1_500


def fit_with_depths(data: FitData, fitter: Fitter, depths: Depths) -> Fit:
    last, *others = fit_candidates(data, fitter, depths)
    best, details = _choose(data, last, others)
    best = cross_fitted(data, depths, best)
    votes, fit = with_votes(data, best.fit)
    head = DepthHead(
        layout=depths.layout,
        last=AnyHead.of(last.fit.head),
        fusion=best.fusion,
        fused=None if best is last else AnyHead.of(fit.head),
        votes=votes,
    )
    if votes is not None and data.unlabelled.reader is not None:
        head = head.changed(voters_row=deepcopy(data.unlabelled.reader).to(data.features.device))
    if depths.copies is not None:
        data.progress("a second head, on damaged copies")
        head, fit = _with_second_head(data, depths, best, head, fit)
        details["second_head"] = head.second is not None
    if head.fused is None and head.votes is None and head.second is None:
        return fit.with_details(**details)
    if isinstance(fit.held_out, ClassPrediction):
        own = held_out_for(last.fit, fit.held_out_rows)
        fit = replace(fit, held_out=replace(fit.held_out, ood_score=own.outlier_score))
    return replace(fit, head=head, details=fit.details | details, fold_heads=())


def _choose(
    data: FitData, last: Candidate, others: list[Candidate]
) -> tuple[Candidate, dict[str, Any]]:
    """Keep the last layer unless another is clearly better."""
    if not data.classifies:
        others = [each for each in others if not has_worse_means(data, each.fit, last.fit)]
    ranks = standings(data, [each.fit for each in (last, *others)])
    lowest = min(range(len(ranks)), key=lambda index: ranks[index].nll)
    best = last if ranks[0].ties_with_best else others[lowest - 1]
    found: dict[str, Any] = {"last_layer_nll": ranks[0].nll}
    if others:
        found["fused_nll"] = min(each.nll for each in ranks[1:])
    if best.fusion is not None:
        found |= {"weights": best.fusion.scaler.weights.tolist(), "names": best.data.prior_rows > 0}
    return best, {"depths": found}


def _with_second_head(
    data: FitData, depths: Depths, best: Candidate, head: DepthHead, fit: Fit
) -> tuple[DepthHead, Fit]:
    """`fit` is the candidate's, with any votes."""
    assert depths.copies is not None
    rows, sample = held_out_rows(make_folds(data)), depths.blocks(data, sample_rows(data))
    scaler, basis = (
        best.fusion.on_even_rows(sample) if best.fusion else (BlockScaler.even(sample), None)
    )
    found = fit_second_head(data, depths, scaler, best, held_out_for(fit, rows))
    if found is None:
        return head, fit
    ridge, mix, held_out = found
    weight, bias = ridge.weight, ridge.bias
    if best.fusion and basis is not None and can_be_folded(fit.head, basis.shape[1]):
        assert isinstance(fit.head, PooledHead)
        # Copies lie outside the span of the fitting rows, as new rows do.
        some = even_sample(len(depths.copies.last), FOLDING_ROWS)
        new = best.fusion(depths.layout(depths.copies.last[some], depths.copies.depths[some]))
        small, layer = folded(fit.head, new)
        weight = torch.cat([weight, layer.weight[:, :-1].float() @ basis.T])
        bias = torch.cat([bias, layer.bias.float()])
        head = head.changed(fusion=None, fused=AnyHead.of(small))
    classes = rows.new_tensor(len(ridge.bias) - 1)
    second = SecondHead(scaler=scaler, layer=HalfLinear.of(weight, bias), classes=classes, mix=mix)
    return head.changed(second=second), replace(fit, held_out_rows=rows, held_out=held_out)
