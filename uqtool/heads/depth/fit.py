"""Fitting any head on the last layer and on the fused depths, and keeping the better."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch

from uqtool.heads.base import Fit, FitData, Fitter
from uqtool.heads.core.chunks import chunks
from uqtool.heads.core.folds import (
    Fold,
    has_worse_means,
    held_out_for,
    held_out_rows,
    make_folds,
    standings,
)
from uqtool.heads.depth.candidates import (
    RANK,
    Candidate,
    Depths,
    cross_fitted,
    fit_candidates,
    sample_rows,
)
from uqtool.heads.depth.head import AnyHead, DepthHead, with_outlier_score
from uqtool.heads.depth.row_temperature import (
    Examples,
    LayerDistances,
    RowTemperature,
    fit_row_temperature,
)
from uqtool.heads.pool.votes import with_votes
from uqtool.heads.predictions import ClassPrediction
from uqtool.heads.vbll.discriminative import fit_discriminative


def fit_with_depths(data: FitData, fitter: Fitter, depths: Depths) -> Fit:
    last, *others = fit_candidates(data, fitter, depths)
    best, details = _choose(data, last, others)
    best = cross_fitted(data, depths, best)
    votes, fit = with_votes(data, best.fit)
    if best is last and depths.copies is None and votes is None:
        return replace(fit, details=fit.details | details)
    reader = None if votes is None else deepcopy(data.unlabelled.reader)  # as it will be moved
    layer_distances, temperature = None, None
    if depths.copies is not None:
        data.progress("a temperature for each row")
        fit, layer_distances, temperature = _with_row_temperature(data, depths, best, fit)
        details["row_temperature"] = bool(temperature.slopes.any())
    if isinstance(fit.held_out, ClassPrediction):
        own = held_out_for(last.fit, fit.held_out_rows)
        fit = replace(fit, held_out=with_outlier_score(fit.held_out, own))
    head = DepthHead(
        layout=depths.layout,
        last=AnyHead.of(last.fit.head),
        fusion=best.fusion,
        fused=None if best is last else AnyHead.of(fit.head),
        layer_distances=layer_distances,
        votes=votes,
        voters_row=reader and reader.to(data.features.device),
        temperature=temperature,
    )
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


def _with_row_temperature(
    data: FitData, depths: Depths, best: Candidate, fit: Fit
) -> tuple[Fit, LayerDistances, RowTemperature]:
    """`fit` is the candidate's, with any votes."""
    assert depths.copies is not None
    folds, layout, copies = make_folds(data), depths.layout, depths.copies
    rows = held_out_rows(folds)
    layer_distances, fold_distances = _fit_layer_distances(data, depths, folds)
    teacher, models = _teacher(best)
    signals, damaged = [], []
    for fold, distances, model in zip(folds, fold_distances, models, strict=True):
        signals += [distances(depths.for_distances(data, part)) for part in chunks(fold.held_out)]
        if (mine := torch.isin(copies.origin, fold.held_out)).any():
            blocks = layout(copies.last[mine], copies.depths[mine])
            log_probs, labels = vars(model(blocks))["log_probs"], data.targets[copies.origin[mine]]
            damaged.append(Examples(log_probs, distances(layout.for_distances(blocks)), labels))

    held_out = held_out_for(fit, rows)
    guarded = Examples(held_out.log_probs, torch.cat(signals), data.targets[rows])
    clean = guarded._replace(log_probs=held_out_for(teacher, rows).log_probs)
    joined = Examples(*map(torch.cat, zip(*damaged, strict=True)))
    temperature = fit_row_temperature(clean, joined, guarded)
    held_out = temperature(held_out, guarded.signals)
    return replace(fit, held_out_rows=rows, held_out=held_out), layer_distances, temperature


def _teacher(best: Candidate) -> tuple[Fit, Sequence[Candidate]]:
    """A copy is scored by the model that held out its source: VBLL's, if a head keeps none."""
    fit = best.fit if best.fit.fold_heads else fit_discriminative(best.data)
    return fit, [replace(best, fit=replace(fit, head=each)) for each in fit.fold_heads]


def _fit_layer_distances(
    data: FitData, depths: Depths, folds: list[Fold]
) -> tuple[LayerDistances, list[LayerDistances]]:
    # By time, or with many rows, the sample may hold few of a fold's rows.
    ends = [each[:RANK] for fold in folds for each in (fold.train, fold.held_out)]
    rows = torch.cat([sample_rows(data), *ends]).unique()
    inside = [
        (
            torch.isin(rows, each.train).nonzero()[:, 0],
            torch.isin(rows, each.held_out).nonzero()[:, 0],
        )
        for each in folds
    ]
    return LayerDistances.by_fold(depths.for_distances(data, rows), inside)
