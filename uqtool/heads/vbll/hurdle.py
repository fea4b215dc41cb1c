"""A hurdle model for skewed amounts, counts and mostly-zero targets.

One VBLL head gives the chance of zero, and another the logarithm of a positive amount. Held-out
rows then turn that logarithm into a mean (Duan's smearing, JASA 78, 1983), and size the noise.
"""

import math
from dataclasses import replace
from typing import TypeVar

import scipy
import torch
from torch import Tensor

from uqtool.heads.base import Fit, FitData, Fitter, Frozen, Head
from uqtool.heads.core.folds import MANY_ROWS, has_worse_means, make_folds, simplest_best
from uqtool.heads.core.hurdle import AmountPrediction
from uqtool.heads.predictions import ClassPrediction, NumberPrediction
from uqtool.heads.vbll.discriminative import DiscriminativeHead
from uqtool.heads.vbll.hidden.classifier import LayeredClassifierHead
from uqtool.heads.vbll.hidden.regression import LayeredRegressionHead
from uqtool.heads.vbll.regression import RegressionHead
from uqtool.options.heads import Hidden

Kind = TypeVar("Kind", bound=Head)

FEWEST_ROWS = 15  # of positive amounts, and of zeros to learn from; unrelated ones
FEWEST_FOR_A_LAYER = 100  # of the rarer outcome
LEAST_SKEW = 0.75
LARGEST_COUNT = 50  # as a median; beyond it, whole numbers are as good as continuous
MOST_DOUBT = 1.0  # in the variance of a logarithm
CLEARLY_WORSE = 2.0  # standard errors


class AmountNoise(Frozen):
    """Turns a predicted logarithm into a positive amount, with variance a·mean² + b·mean."""

    ends: Tensor  # (2,): the exponential must not carry a logarithm far past those seen
    smearing: Tensor
    dispersion: Tensor  # (2,): a and b
    step: Tensor
    is_gamma: Tensor
    is_count: Tensor

    def forward(self, positive: Tensor, log_size: Tensor, doubt: Tensor) -> AmountPrediction:
        bounded = torch.minimum(torch.maximum(log_size, self.ends[0]), self.ends[1])
        size = bounded.exp() * self.smearing
        return AmountPrediction.of(
            positive=positive,
            size=size,
            noise=self.dispersion[0] + self.dispersion[1] / size,
            doubt=doubt.clamp_max(MOST_DOUBT).exp() - 1,
            step=self.step,
            is_gamma=self.is_gamma,
            is_count=self.is_count,
        )


class HurdleHead(Head):
    kind = "vbll-amount"

    linear_hurdle: DiscriminativeHead | None
    layered_hurdle: LayeredClassifierHead | None
    positive_share: Tensor  # serves where zeros are too few for either
    linear_size: RegressionHead | None
    layered_size: LayeredRegressionHead | None
    noise: AmountNoise

    def forward(self, features: Tensor) -> AmountPrediction:
        hurdle = self.linear_hurdle or self.layered_hurdle
        size = self.linear_size or self.layered_size
        assert size is not None
        logs = size(features)
        positive = _chance(hurdle(features)) if hurdle else self.positive_share
        return self.noise(positive, logs.mean, logs.epistemic)


def with_amounts(data: FitData, plain: Fit, fit: Fitter) -> Fit:
    """Return the hurdle model in place of `plain` where held-out rows favour it."""
    if not could_be_amounts(data):
        return plain
    amounts = fit_amounts(data, fit)
    is_better = simplest_best(data, [plain, amounts]) is amounts
    if not is_better or has_worse_means(data, amounts, plain, CLEARLY_WORSE):
        return plain
    # Student-t is no choice to offer where the skew comes from zeros.
    return amounts if (data.targets == 0).any() else replace(amounts, warnings=plain.warnings)


def could_be_amounts(data: FitData) -> bool:
    y = data.targets[:, 0]
    if data.settings.noise != "auto" or data.targets.shape[1] > 1 or (y < 0).any():
        return False
    if len(data.groups()[y > 0].unique()) < FEWEST_ROWS or len(y[y > 0].unique()) < 2:
        return False
    skew = ((y - y.mean()) / y.std()).pow(3).mean()
    return bool(skew > LEAST_SKEW or (y == 0).sum() >= FEWEST_ROWS)


def fit_amounts(data: FitData, fit: Fitter) -> Fit:
    y = data.targets
    # With many rows each part would hold out a fold of its own, and the two would hardly meet.
    fold = make_folds(data)[0] if len(y) > MANY_ROWS else None
    fitting = data.all_rows() if fold is None else fold.train
    above = fitting[y[fitting, 0] > 0]
    part = replace(data.with_settings(noise="gaussian"), own_head=None)
    size, hurdle = fit(replace(part.take(above), targets=y[above].log())), None
    share = y.new_tensor((len(above) + 0.5) / (len(fitting) + 1))
    if len(data.groups()[fitting[y[fitting, 0] == 0]].unique()) >= FEWEST_ROWS:
        settings = replace(data.settings, hidden=_hurdle_layer(data, len(above), len(fitting)))
        classes = replace(part.take(fitting), task="classification", classes=2, settings=settings)
        hurdle = fit(replace(classes, targets=(y[fitting, 0] > 0).long()))

    if fold is not None:
        rows, logs = fold.held_out, size.head(data.features[fold.held_out])
        positive = (
            _chance(hurdle.head(data.features[rows])) if hurdle else share.expand(len(rows), 1)
        )
        held_out = positive, logs.mean, logs.epistemic
    else:
        rows, held_out = _held_out(data, above, size, hurdle, share)
    noise = _fit_noise(y, y[rows], *held_out)
    head = HurdleHead(
        linear_hurdle=_if_kind(hurdle, DiscriminativeHead),
        layered_hurdle=_if_kind(hurdle, LayeredClassifierHead),
        positive_share=share,
        linear_size=_if_kind(size, RegressionHead),
        layered_size=_if_kind(size, LayeredRegressionHead),
        noise=noise,
    )
    family = ("gamma" if noise.is_gamma else "lognormal") + (" counts" if noise.is_count else "")
    details = {"hidden": size.details["hidden"], "noise": family + (", or zero" if hurdle else "")}
    return Fit(head=head, held_out_rows=rows, held_out=noise(*held_out), details=details)


def _hurdle_layer(data: FitData, positives: int, rows: int) -> Hidden:
    if data.settings.hidden == "auto" and min(positives, rows - positives) < FEWEST_FOR_A_LAYER:
        return "none"
    return "random" if data.settings.hidden == "trained" else data.settings.hidden


def _held_out(
    data: FitData, above: Tensor, size: Fit, hurdle: Fit | None, share: Tensor
) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
    """Return the rows that both parts kept from their fits. The size never saw a zero."""
    assert isinstance(size.held_out, NumberPrediction)
    logs, sized = size.head(data.features), above[size.held_out_rows]
    log_size, doubt = logs.mean.clone(), logs.epistemic.clone()
    log_size[sized], doubt[sized] = size.held_out.mean, size.held_out.epistemic
    positive, is_kept = torch.full_like(log_size, float(share)), data.targets[:, 0] == 0
    is_kept[sized] = True
    rows = is_kept.nonzero()[:, 0]
    if hurdle is not None:
        assert isinstance(hurdle.held_out, ClassPrediction)
        positive[hurdle.held_out_rows] = _chance(hurdle.held_out)
        rows = hurdle.held_out_rows[is_kept[hurdle.held_out_rows]]
    return rows, (positive[rows], log_size[rows], doubt[rows])


def _fit_noise(
    every: Tensor, y: Tensor, positive: Tensor, log_size: Tensor, doubt: Tensor
) -> AmountNoise:
    seen, is_above = every[every > 0], y[:, 0] > 0
    y, positive, log_size, doubt = (each[is_above] for each in (y, positive, log_size, doubt))
    # The least and the largest amount are one row's each, so they are stored only roughly.
    middle = seen.log().mean()
    least, most = (middle + (2 * (each.log() - middle)).round() / 2 for each in seen.aminmax())
    ends = torch.stack([least - 1, most + 0.75])
    typical = log_size.clamp(*ends).exp()
    # Weighed by the root of its size, a row's ratio counts between once and by its amount.
    smearing = (y / typical.sqrt()).sum() / typical.sqrt().sum()
    is_count = (seen == seen.round()).all() & (seen.median() <= LARGEST_COUNT)
    unit = torch.stack([torch.ones_like(smearing), y.median()])

    def noise(logs: list[float], is_gamma: bool) -> AmountNoise:
        return AmountNoise(
            ends=ends,
            smearing=smearing,
            dispersion=unit * unit.new_tensor(logs).exp(),
            step=torch.ones_like(smearing) if is_count else least.exp(),
            is_gamma=torch.tensor(is_gamma, device=y.device),
            is_count=is_count,
        )

    def loss(logs: list[float], is_gamma: bool) -> float:
        return float(noise(logs, is_gamma)(positive, log_size, doubt).nll(y).mean())

    start = math.log(float((y / typical).log().var().clamp(1e-8, 4).expm1()) / 2)
    found = {
        is_gamma: scipy.optimize.minimize(
            loss, [start, start], (is_gamma,), "Nelder-Mead", bounds=[(-20, 12)] * 2, tol=1e-3
        )
        for is_gamma in (False, True)
    }
    is_gamma = min(found, key=lambda each: found[each].fun)
    return noise(found[is_gamma].x, is_gamma)


def _chance(prediction: ClassPrediction) -> Tensor:  # (rows, 1)
    return prediction.log_probs[:, 1:].exp().clamp(1e-9, 1 - 1e-9)


def _if_kind(fit: Fit | None, kind: type[Kind]) -> Kind | None:
    return fit.head if fit and isinstance(fit.head, kind) else None
