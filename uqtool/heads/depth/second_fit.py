"""Fitting the second head: a ridge on rows and their damaged copies, and then its mix."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot, pad

from uqtool.heads.base import FitData, Linear
from uqtool.heads.core.chunks import chunks, even_sample
from uqtool.heads.core.folds import held_out_for, make_folds
from uqtool.heads.depth.candidates import Candidate, Depths
from uqtool.heads.depth.fusion import BlockScaler
from uqtool.heads.depth.second import Mix, measured
from uqtool.heads.predictions import ClassPrediction
from uqtool.heads.vbll.discriminative import fit_discriminative

RIDGE = 1.5
MOST_CLASSES = 256  # of more, the copies are too few to teach anything but doubt
TURNS = 3  # in each, a third of the kinds of damage are unfamiliar to the ridge
UNFAMILIAR_SHARE = 2 / 3  # of the copies' weight
LEAST_SPREAD = 0.01  # of a measure
PRODUCT_ROWS = 1024

PENALTY = 15.0  # on the squared slopes, against the NLL summed over so many rows at most:
COUNTED_ROWS = 1_000
MOST_CLEAN_ROWS = 3_000
COPY_WEIGHTS = (1.0, 0.5, 0.25, 0.125, 0.0625, 0.03125)
ALLOWED_COST = 0.005  # in the NLL of clean rows
FIRST_SLOPE = 0.02
LARGEST_OFFSET = 0.5  # of the clean head; rows with no mistake would take it to infinity
RIDGE_SCALES = (1.0, 200.0)


class Examples(NamedTuple):
    """Rows, as both heads see them when fitted without them."""

    log_probs: Tensor
    measures: Tensor
    ridge: Tensor
    labels: Tensor

    def mixed(self, mix: Mix, clean: ClassPrediction | None = None) -> ClassPrediction:
        return mix(clean or ClassPrediction(log_probs=self.log_probs), self.measures, self.ridge)

    def take(self, rows: Tensor | slice) -> "Examples":
        return Examples(*(each[rows] for each in self))

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> "Examples":
        return cls(*map(torch.cat, zip(*parts, strict=True)))


class Ridge:
    """Predicts a marker, which is 1 for a copy, and the classes, from any subset of its rows."""

    def __init__(self, x: Tensor, is_copy: Tensor, labels: Tensor, classes: int) -> None:
        self.x, self.kernel = x, x.new_empty(len(x), len(x))
        marks = one_hot(labels, classes) - 1 / classes if classes else x[:, :0]
        self.targets = torch.cat([is_copy[:, None], marks], dim=1).float()
        for start in range(0, len(x), PRODUCT_ROWS):  # half of the products give them all
            part, rest = slice(start, start + PRODUCT_ROWS), slice(start, None)
            self.kernel[part, rest] = products = x[part] @ x[rest].T + 1
            self.kernel[rest, part] = products.T
        self.kernel.diagonal().add_(RIDGE)

    def on(self, is_used: Tensor) -> Linear:
        rows, dual = is_used.nonzero()[:, 0], torch.zeros_like(self.targets)
        factor = torch.linalg.cholesky(self.kernel[rows[:, None], rows])
        dual[rows] = torch.cholesky_solve(self.targets[rows], factor)
        return Linear(weight=dual.T @ self.x, bias=dual.sum(dim=0))


def fit_second_head(
    data: FitData,
    depths: Depths,
    scaler: BlockScaler,
    best: Candidate,  # the clean head
    held_out: ClassPrediction,  # of the head that is to be stored, in the order of the folds
) -> tuple[Linear, Mix, ClassPrediction] | None:
    """Return the ridge, the mix and the held-out rows under it, unless clean rows would lose."""
    copies = depths.copies
    assert copies is not None and depths.kinds is not None
    # A copy is scored by the model that held out its source: VBLL's, if a head keeps none.
    teacher = best.fit if best.fit.fold_heads else fit_discriminative(best.data)
    folds, taken = make_folds(data), copies.origin.unique()
    blocks = depths.layout(copies.last, copies.depths)
    damaged, lengths = measured(scaler, blocks)
    origin = torch.cat([taken, copies.origin])
    is_copy = torch.arange(len(origin), device=origin.device) >= len(taken)
    x = torch.cat([scaler(depths.blocks(data, taken)), damaged])
    ridge = Ridge(x, is_copy, data.targets[origin], _known_classes(data))

    def examples(layer: Linear, x: Tensor, lengths: Tensor, logs: Tensor, rows: Tensor) -> Examples:
        outputs = layer(x)
        measures = torch.cat([lengths, outputs[:, :1]], dim=1)
        return Examples(logs, measures, outputs[:, 1:], data.targets[rows])

    # A copy stays in its source's fold, or the ridge would have seen the rows that it is scored on.
    clean, familiar, unfamiliar = [], [], []
    for number, (fold, model) in enumerate(zip(folds, teacher.fold_heads, strict=True)):
        is_fitted, mine = torch.isin(origin, fold.train), torch.isin(copies.origin, fold.held_out)
        layer = ridge.on(is_fitted)
        for rows in chunks(fold.held_out):
            found = measured(scaler, depths.blocks(data, rows))
            clean.append(examples(layer, *found, held_out_for(teacher, rows).log_probs, rows))
        if not mine.any():
            continue
        log_probs = model(best.inputs([each[mine] for each in blocks])).log_probs
        scored = damaged[mine], lengths[mine], log_probs, copies.origin[mine]
        familiar.append(examples(layer, *scored))
        for turn in range(number, max(TURNS, len(folds)), len(folds)):
            is_new = (depths.kinds % TURNS == turn % TURNS).any(dim=1)
            layer = ridge.on(is_fitted & ~pad(is_new, (len(taken), 0)))
            unfamiliar.append(examples(layer, *scored).take(is_new[mine]))

    guarded = (own := Examples.join(clean))._replace(log_probs=held_out.log_probs)
    if (mix := fit_mix(own, Examples.join(familiar), Examples.join(unfamiliar), guarded)) is None:
        return None
    return ridge.on(torch.ones_like(is_copy)), mix, guarded.mixed(mix, held_out)


def _known_classes(data: FitData) -> int:
    """A class with no row may be known by the model's head or by name, and never to the ridge."""
    knows_more = data.own_head is not None or data.unlabelled is not None
    lacks_one = knows_more and bool((data.class_counts() == 0).any())
    return 0 if lacks_one or data.classes > MOST_CLASSES else data.classes


def fit_mix(
    clean: Examples, familiar: Examples, unfamiliar: Examples, guarded: Examples
) -> Mix | None:
    """Give the copies all the weight that costs the `guarded` rows next to nothing.

    That also guards against damage that changes the label.
    """
    spread, centre = torch.std_mean(clean.measures.double(), dim=0, correction=0)
    usual = torch.stack([centre, spread.clamp_min(LEAST_SPREAD)])
    clean = clean.take(even_sample(len(clean.labels), MOST_CLEAN_ROWS))
    limit = cross_entropy(guarded.log_probs, guarded.labels) + ALLOWED_COST
    for weight in COPY_WEIGHTS:
        shares = (1, weight * (1 - UNFAMILIAR_SHARE), weight * UNFAMILIAR_SHARE)
        mix = _minimise((clean, familiar, unfamiliar), shares, usual)
        if guarded.mixed(mix).nll(guarded.labels).mean() <= limit:
            return mix
    return None


def _minimise(parts: Sequence[Examples], shares: Sequence[float], usual: Tensor) -> Mix:
    clean, measures, ridge, labels = Examples.join(parts)
    count = min(COUNTED_ROWS, len(parts[0].labels))
    sizes = [len(each.labels) for each in parts]
    weights = torch.cat(
        [clean.new_full((n,), count * x / max(n, 1)) for n, x in zip(sizes, shares, strict=True)]
    )
    signals = Mix(usual=usual, offsets=usual[:, 0], slopes=usual).signals(measures)
    has_classes, truth = bool(ridge.shape[1]), one_hot(labels, clean.shape[1])
    ridge = ridge.double() if has_classes else torch.zeros_like(clean)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = clean.new_tensor(values)
        (a, b), slopes = point[:2].exp(), point[2:].view(-1, 2)
        g, h = (-signals @ slopes).exp().T
        logits = (a * g)[:, None] * clean + (b * h * (1 - g))[:, None] * ridge
        log_probs = logits.log_softmax(dim=1)
        errors = log_probs.exp() - truth
        first = weights * a * (errors * clean).sum(dim=1)
        second = weights * b * h * (errors * ridge).sum(dim=1)
        by_gate = torch.stack([g * (first - second), (1 - g) * second], dim=1)
        offsets = torch.stack([g @ first, by_gate[:, 1].sum()])
        gradient = torch.cat([offsets, (2 * PENALTY * slopes - signals.T @ by_gate).flatten()])
        value = PENALTY * slopes.square().sum() - weights @ (log_probs * truth).sum(dim=1)
        return float(value), gradient.cpu().numpy()

    # Without the ridge's classes, only an offset can make up for what g takes from ordinary rows.
    reach, scales = 0 if has_classes else LARGEST_OFFSET, np.log(RIDGE_SCALES)
    bounds = [(-reach, reach), tuple(scales), *[(0, None)] * (2 * signals.shape[1])]
    start = [0, scales.mean(), *[FIRST_SLOPE, 0] * signals.shape[1]]
    found = scipy.optimize.minimize(loss, start, jac=True, bounds=bounds, options={"ftol": 1e-6})
    point = clean.new_tensor(found.x)
    return Mix(usual=usual, offsets=point[:2].clone(), slopes=point[2:].view(-1, 2).clone())
