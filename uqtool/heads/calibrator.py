"""Calibrating logged scores: a rising, piecewise linear map of each class's log-probability.

With one slope it is temperature scaling. Priors, whose widths are chosen on held-out rows, let it
bend towards isotonic regression, and let the classes differ as in vector scaling.
"""

import itertools
import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from uqtool.heads.base import Fit, FitData, Head
from uqtool.heads.core.chunks import even_sample
from uqtool.heads.core.folds import held_out_rows, make_folds
from uqtool.heads.core.solvers import lbfgs, with_gradient
from uqtool.heads.predictions import ClassPrediction, concatenate
from uqtool.options.values import LEAST_PROBABILITY

PIECES = 10
BENDS = (0.03, 0.3, 1.0)  # prior deviations of the change in log-slope at a knot
CLASS_SPREADS = (0.01, 0.1, 0.3, 1.0)  # and of a class's own log-slopes
BIAS_SPREAD = 5.0  # times the latter
SLOPE_SPREAD = 2.0  # of the mean log-slope, which keeps it finite where no row is wrong
MOST_SCORES = 2**19  # rows × classes, to fit on
WORTHWHILE_GAIN = 1.0  # in total NLL, for a wider prior
LOWEST = -1e4
TOLERANCE, MOST_STEPS = 1e-6, 100


class CalibratorHead(Head):
    kind = "calibrator"

    knots: Tensor  # (pieces + 1,), rising to 0
    slopes: Tensor  # (classes, pieces), positive
    bias: Tensor  # (classes,)

    def forward(self, features: Tensor) -> ClassPrediction:  # log-probabilities (rows, classes)
        logits = (_pieces(features, self.knots) * self.slopes).sum(dim=2) + self.bias
        return ClassPrediction.from_logits(logits)


def fit_calibrator(data: FitData) -> Fit:
    knots, folds = _knots(data), make_folds(data)
    rows = held_out_rows(folds)
    best = None
    for spread, bend in itertools.product(CLASS_SPREADS, BENDS):
        data.progress(f"bend {bend:g}, class spread {spread:g}")
        heads = [_fit(data, fold.train, knots, bend, spread) for fold in folds]
        parts = [head(data.features[f.held_out]) for head, f in zip(heads, folds, strict=True)]
        held_out = concatenate(parts)
        nll = float(held_out.nll(data.targets[rows]).sum())
        if best is None or nll < best[0] - WORTHWHILE_GAIN:
            best = nll, bend, spread, held_out
    assert best is not None
    _, bend, spread, held_out = best
    head = _fit(data, data.all_rows(), knots, bend, spread)
    if data.classes == 2:
        # A rising map keeps two classes' order, so a threshold gains nothing from having seen
        # these rows. The folds' maps would scatter tied scores to both sides of it.
        rows, held_out = data.all_rows(), head(data.features)
    details = {"bend": bend, "class_spread": spread}
    return Fit(head=head, held_out_rows=rows, held_out=held_out, details=details)


def _pieces(log_probs: Tensor, knots: Tensor) -> Tensor:  # (rows, classes, pieces)
    """Return how far into each piece a score reaches, counting down from 0."""
    x = log_probs.double()[..., None]
    return torch.minimum(torch.maximum(x, knots[:-1]), knots[1:]) - knots[1:]


def _knots(data: FitData) -> Tensor:
    """Put the knots among the scores that decide: the truth's, and its best rival's."""
    some = even_sample(data.features.numel(), MOST_SCORES)
    x, labels = data.features[some].double(), data.targets[some, None]
    rivals = x.scatter(1, labels, -torch.inf).amax(dim=1)
    # A mistake says most about the map, so the truth's low scores count as much as all others.
    wrong = x.gather(1, labels)[:, 0][x.argmax(dim=1) != labels[:, 0]]
    levels = torch.linspace(0, 1, PIECES // 2 + 2, dtype=x.dtype, device=x.device)[1:-1]
    inner = [
        each.quantile(levels) for each in (torch.cat([x.amax(dim=1), rivals]), wrong) if len(each)
    ]
    # A logged zero says only that the score was below the least that the log can show.
    is_zero = x <= math.log(LEAST_PROBABILITY) + 0.1
    is_floored = is_zero.any() and x.min() > math.log(LEAST_PROBABILITY) - 0.1
    lowest = float(x[~is_zero].min()) - math.log(2) if is_floored else LOWEST
    ends = x.new_tensor([lowest, 0])
    return torch.cat([ends, *inner]).clamp(lowest, 0).round(decimals=3).unique()


def _fit(data: FitData, rows: Tensor, knots: Tensor, bend: float, spread: float) -> CalibratorHead:
    rows = rows[even_sample(len(rows) * data.classes, MOST_SCORES)]
    pieces, labels = _pieces(data.features[rows], knots), data.targets[rows]
    by_class = pieces.transpose(0, 1).contiguous()
    count = len(knots) - 1
    # As in Platt's method, two imagined mistakes keep the surest rows short of certainty.
    doubt = 2 / (len(rows) + 4) * data.classes / (data.classes - 1)

    # Every number has a standard normal prior. The first row is what the classes share.
    def unpack(point: Tensor) -> tuple[Tensor, Tensor]:
        walk = point[:, :count].cumsum(dim=1)
        shared = SLOPE_SPREAD * point[0, count] + bend * (walk[0] - walk[0].mean())
        own = spread * (point[1:, :1] + (walk[1:] - walk[1:, :1]) / count**0.5)
        return (shared + own).clamp(max=10).exp(), BIAS_SPREAD * spread * point[1:, count]

    def loss(at: Tensor) -> Tensor:
        point = at * unit
        slopes, bias = unpack(point)
        logits = by_class.bmm(slopes[..., None])[..., 0].T + bias
        value = cross_entropy(logits, labels, reduction="sum", label_smoothing=doubt)
        return value + point.square().sum() / 2

    # Scaled by a guess at the curvature, which is about one for each row that a number touches.
    own = (1 + spread**2 * len(rows) / data.classes) ** -0.5
    unit = pieces.new_full((data.classes + 1, count + 1), own)
    unit[1:, count] = (1 + (BIAS_SPREAD * spread) ** 2 * len(rows) / data.classes / 10) ** -0.5
    unit[0] = (1 + bend**2 * len(rows) / 10) ** -0.5
    unit[0, count] = len(rows) ** -0.5 / SLOPE_SPREAD
    best = lbfgs(with_gradient(loss), torch.zeros_like(unit), TOLERANCE, MOST_STEPS)
    slopes, bias = unpack(best * unit)
    return CalibratorHead(knots=knots, slopes=slopes, bias=bias)
