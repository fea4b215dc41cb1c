"""Fitting any head on the last layer and on the fused depths, and keeping the better."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from uqtool.errors import FitError
from uqtool.heads.base import Fit, FitData, Fitter
from uqtool.heads.core.chunks import chunks
from uqtool.heads.core.folds import Fold, held_out_rows, make_folds
from uqtool.heads.core.memory import TooLargeError
from uqtool.heads.core.selection import has_worse_means, standings
from uqtool.heads.depth.evidence import block_weights, evidence_rows
from uqtool.heads.depth.fusion import Blocks, BlockScaler, Fusion, unit
from uqtool.heads.depth.head import DepthHead, Layout, Nested, with_outlier_score
from uqtool.heads.depth.row_temperature import Examples, RowTemperature, fit_row_temperature
from uqtool.heads.depth.strangeness import Strangeness
from uqtool.heads.predictions import ClassPrediction
from uqtool.heads.vbll.discriminative import fit_discriminative

SAMPLE_ROWS = 5_000  # on which the basis and the strangeness are fitted
RANK, LARGEST_RANK = 1_024, 2_048
MANY_ROWS = 20_000  # from which the rank follows the last layer's width
FEW_ROWS_A_CLASS = 10
LEAST_NAME_RANK = 0.75  # 0.5 is chance


class Extra(NamedTuple):
    """Further inputs that went through the backbone."""

    last: Tensor
    depths: Tensor
    origin: Tensor  # a name's class, or the fitting row that a copy was made from


@dataclass(frozen=True, kw_only=True)
class Depths:
    layout: Layout
    names: Extra | None = None
    copies: Extra | None = None  # a classifier needs them
    allocate: Callable[[int, Tensor], Tensor] = lambda rows, like: like.new_empty(
        rows, like.shape[1]
    )

    def blocks(self, data: FitData, rows: Tensor) -> Blocks:
        return [each[rows] for each in self.layout(data.features, data.layers["depths"])]

    def to_gauge(self, data: FitData, rows: Tensor) -> Blocks:
        blocks = self.layout(data.features, data.layers["depths"])
        return [each[rows] for each in self.layout.to_gauge(blocks)]


class Candidate(NamedTuple):
    fit: Fit
    data: FitData  # as the head saw it
    fusion: Fusion | None = None


def fit_with_depths(data: FitData, fitter: Fitter, depths: Depths) -> Fit:
    """`data.layers["depths"]` holds the taps' values side by side."""
    sample = torch.from_numpy(np.random.default_rng(data.seed).permutation(len(data.targets)))
    sample = sample[:SAMPLE_ROWS].to(data.targets.device)
    # `auto` runs twice or more, and has one budget.
    settings = replace(data.settings, time_budget=data.settings.time_budget / 2)
    data = replace(data, settings=settings)
    last = Candidate(fitter(data), data)
    best, details = _choose(data, [last, *_fused_candidates(data, fitter, depths, sample)])
    if best is last and not data.classifies:
        return replace(last.fit, details=last.fit.details | details)

    fit, strangeness, temperature = best.fit, None, None
    if data.classifies:
        data.progress("a temperature for each row")
        fit, strangeness, temperature = _with_row_temperature(data, depths, sample, best, last.fit)
        details["row_temperature"] = bool(temperature.slopes.any())
    head = DepthHead(
        layout=depths.layout,
        last=Nested.of(last.fit.head),
        fusion=best.fusion,
        fused=None if best is last else Nested.of(fit.head),
        strangeness=strangeness,
        temperature=temperature,
    )
    return replace(fit, head=head, details=fit.details | details, fold_heads=())


def _fused_candidates(
    data: FitData, fitter: Fitter, depths: Depths, sample: Tensor
) -> Iterator[Candidate]:
    # The folds cannot see what it would cost to forget a class that only the model's head knows.
    knows_more = data.classifies and data.own_head and (data.groups_by_class() < 2).any()
    if knows_more or data.settings.prior_centre == "checkpoint":
        return
    data.progress("weighing the depths")
    rows = evidence_rows(data)
    blocks = depths.blocks(data, rows)
    parts = BlockScaler.fit(blocks, blocks[0].new_ones(len(blocks))).parts(blocks)
    weights = block_weights(parts, data.targets[rows])
    names = _meaningful(depths, BlockScaler.fit(blocks, weights), blocks, data.targets[rows])
    choices = [weights]
    if names and len(data.targets) <= FEW_ROWS_A_CLASS * len(names.origin):
        choices.insert(0, torch.eye(len(weights), device=weights.device)[0])
    for each in choices:
        fusion, fused = _fuse(data, depths, sample, each, names)
        try:
            yield Candidate(fitter(fused), fused, fusion)
        except (TooLargeError, FitError):  # the last layer's head stands
            continue


def _meaningful(
    depths: Depths, scaler: BlockScaler, blocks: Blocks, labels: Tensor
) -> Extra | None:
    """Return the names if, for a class's rows, its own name ranks well above the others."""
    if (names := depths.names) is None:
        return None
    rows, spelt = scaler(blocks), scaler(depths.layout(names.last, names.depths))
    members = (names.origin[:, None] == labels).float()
    present = members.any(dim=1)
    centres = unit(members[present] @ rows)
    scores = (centres - centres.mean(dim=0)) @ unit(spelt - spelt.mean(dim=0)).T
    beaten = (scores < scores[:, present].diagonal()[:, None]).sum(dim=1) / (len(spelt) - 1)
    return names if beaten.mean() >= LEAST_NAME_RANK else None


def _fuse(
    data: FitData, depths: Depths, sample: Tensor, weights: Tensor, names: Extra | None
) -> tuple[Fusion, FitData]:
    data.progress("fusing the depths")
    count, width = data.features.shape
    last, values = data.features[sample], data.layers["depths"][sample]
    if names is not None:
        last, values = torch.cat([last, names.last]), torch.cat([values, names.depths])
    rank = RANK if count < MANY_ROWS else min(max(RANK, width), LARGEST_RANK)
    fusion, known = Fusion.fit(depths.layout(last, values), weights, rank)

    anchors = len(known) - len(sample)
    features = depths.allocate(count + anchors, known)
    features[sample], features[count:] = known[: len(sample)], known[len(sample) :]
    every_row = torch.arange(count, device=sample.device)
    for rows in chunks(every_row[~torch.isin(every_row, sample)]) if count > len(sample) else ():
        features[rows] = fusion(depths.blocks(data, rows))
        features[rows, -1] = 0
    targets = data.targets if names is None else torch.cat([data.targets, names.origin])
    changes: dict[str, Any] = {"layers": {}, "own_head": None, "is_fused": True}
    return fusion, replace(data, features=features, targets=targets, anchors=anchors, **changes)


def _choose(data: FitData, candidates: list[Candidate]) -> tuple[Candidate, dict[str, Any]]:
    """Keep the last layer, which comes first, unless another is clearly better."""
    last, *others = candidates
    if not data.classifies:
        others = [each for each in others if not has_worse_means(data, each.fit, last.fit)]
    ranks = standings(data, [each.fit for each in (last, *others)])
    lowest = min(range(len(ranks)), key=lambda index: ranks[index].nll)
    best = last if ranks[0].ties_with_best else others[lowest - 1]
    found: dict[str, Any] = {"last_layer_nll": ranks[0].nll}
    if others:
        found["fused_nll"] = min(each.nll for each in ranks[1:])
    if best.fusion is not None:
        found |= {"weights": best.fusion.scaler.weights.tolist(), "names": best.data.anchors > 0}
    return best, {"depths": found}


def _with_row_temperature(
    data: FitData, depths: Depths, sample: Tensor, best: Candidate, last: Fit
) -> tuple[Fit, Strangeness, RowTemperature]:
    """A copy is scored by the models that held out its source, so by VBLL's if a head has none."""
    assert depths.copies is not None
    folds, layout, copies = make_folds(data), depths.layout, depths.copies
    rows = held_out_rows(folds)
    strangeness, gauges = _fit_strangeness(data, depths, sample, folds)
    teacher = best.fit if best.fit.fold_heads else fit_discriminative(best.data)
    signals, damaged = [], []
    for fold, gauge, head in zip(folds, gauges, teacher.fold_heads, strict=True):
        signals += [gauge(depths.to_gauge(data, x)) for x in chunks(fold.held_out)]
        mine = torch.isin(copies.origin, fold.held_out)
        blocks = layout(copies.last[mine], copies.depths[mine])
        log_probs = head(best.fusion(blocks) if best.fusion else blocks[0]).log_probs
        labels = data.targets[copies.origin[mine]]
        damaged.append(Examples(log_probs, gauge(layout.to_gauge(blocks)), labels))

    held_out = _predictions_for(best.fit, rows)
    guarded = Examples(held_out.log_probs, torch.cat(signals), data.targets[rows])
    clean = guarded._replace(log_probs=_predictions_for(teacher, rows).log_probs)
    joined = Examples(*map(torch.cat, zip(*damaged, strict=True)))
    temperature = fit_row_temperature(clean, joined, guarded)
    held_out = temperature(held_out, guarded.signals)
    held_out = with_outlier_score(held_out, _predictions_for(last, rows))
    return replace(best.fit, held_out_rows=rows, held_out=held_out), strangeness, temperature


def _fit_strangeness(
    data: FitData, depths: Depths, sample: Tensor, folds: list[Fold]
) -> tuple[Strangeness, list[Strangeness]]:
    # By time, or with many rows, the sample may hold few of a fold's rows.
    ends = [each[:RANK] for fold in folds for each in (fold.train, fold.held_out)]
    rows = torch.cat([sample, *ends]).unique()
    inside = [
        (
            torch.isin(rows, each.train).nonzero()[:, 0],
            torch.isin(rows, each.held_out).nonzero()[:, 0],
        )
        for each in folds
    ]
    return Strangeness.by_fold(depths.to_gauge(data, rows), inside)


def _predictions_for(fit: Fit, rows: Tensor) -> ClassPrediction:
    """A head that needs no folds holds out more rows than they do, and in another order."""
    ordered, places = fit.held_out_rows.sort()
    wanted = places[torch.searchsorted(ordered, rows)]
    return ClassPrediction(**{k: x[wanted] for k, x in vars(fit.held_out).items() if x is not None})
