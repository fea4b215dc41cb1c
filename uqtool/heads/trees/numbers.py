"""A table's numbers: the forest's mean pooled with a Bayesian last layer's, and each row's spread.

The spread is fitted on the pool's held-out errors: first as a product of powers of a few signals,
then times a small forest's factor.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from uqtool.heads.base import Fit, FitData, Frozen, Head
from uqtool.heads.core.folds import SMALLEST_GAIN, Fold, held_out_for, shared_rows, simplest_best
from uqtool.heads.core.hurdle import AmountPrediction
from uqtool.heads.core.noise import Noise, has_ties
from uqtool.heads.depth.head import AnyHead
from uqtool.heads.predictions import GaussianPrediction, NumberPrediction
from uqtool.heads.trees.baseline import BAGS, BoostedRegressor
from uqtool.heads.trees.boosting import grow
from uqtool.heads.trees.forest import Bins, Forest
from uqtool.metrics.estimates import Array
from uqtool.sampling import Relations, folds

SHARES = 21
ERROR_POWER = 1.5  # under squared errors, a few rows would set the share
OFTEN_ZERO = 0.1
POWER_PENALTY = 4.0  # against the summed NLL
LARGEST_ERROR = 8.0  # in its row's spreads: one wrong label must not widen its neighbours much
FEWEST_FOR_A_FOREST = 300
SPREAD_TREES = {"num_leaves": 6, "min_data_in_leaf": 30}
SPREAD_RATE = 0.1


class Pool(NamedTuple):
    """Every tensor is (rows, targets)."""

    mean: Tensor
    disagreement: Tensor  # the trees' mean less the layer's
    spread: Tensor  # the variance among the bags
    layer: NumberPrediction

    @classmethod
    def of(cls, trees: Tensor, bags: Tensor, layer: NumberPrediction, share: Tensor) -> "Pool":
        spread = (bags - bags.mean(dim=1, keepdim=True)).square().mean(dim=1)
        return cls(layer.mean + share * (trees - layer.mean), trees - layer.mean, spread, layer)

    def doubt(self) -> Tensor:
        """Return the layer's epistemic variance over its noise's, which grows far from the rows."""
        assert self.layer.epistemic is not None
        return self.layer.epistemic / self.layer.aleatoric

    def signals(self, unit: Tensor, is_amount: Tensor) -> Tensor:  # (rows, targets, 4)
        size = (self.mean.abs() / unit + 0.1) * is_amount + ~is_amount
        found = (size, self.layer.aleatoric.sqrt() / unit, 1 + self.disagreement.abs() / unit)
        return torch.stack([torch.ones_like(size), *(x.clamp_min(1e-6).log() for x in found)], 2)


class Spread(Frozen):
    unit: Tensor  # (targets,): a typical error
    is_amount: Tensor
    powers: Tensor  # (targets, signals)
    forest: Forest | None = None

    def without_forest(self, pool: Pool) -> Tensor:
        logs = (pool.signals(self.unit, self.is_amount) * self.powers).sum(dim=2)
        return self.unit * logs.exp() * (1 + pool.doubt()).sqrt()

    def forward(self, pool: Pool, features: Tensor) -> Tensor:  # (rows, targets)
        factor = 1 if self.forest is None else self.forest(features).mean(dim=1).exp()
        return self.without_forest(pool) * factor


class Shape(Frozen):
    """Gaussian or Student-t noise, or else the layer's own distribution of an amount."""

    noise: Noise | None = None
    dispersion: Tensor | None = None  # (2,): an amount's relative variance's factor and power

    def forward(self, pool: Pool, spread: Tensor) -> NumberPrediction:
        variance = spread.square()
        doubt = pool.doubt() + pool.spread / variance
        share = doubt / (1 + doubt)
        if self.noise is not None:
            parts = {"aleatoric": variance * (1 - share), "epistemic": variance * share}
            return self.noise(GaussianPrediction(mean=pool.mean, **parts))
        layer = pool.layer
        assert isinstance(layer, AmountPrediction) and self.dispersion is not None
        size, own = pool.mean / layer.positive, layer.noise + layer.doubt
        relative = self.dispersion[0] * own * (variance / size.square() / own) ** self.dispersion[1]
        return layer.changed(size=size, noise=relative * (1 - share), doubt=relative * share)


class TreeRegressionHead(Head):
    kind = "trees-regression"

    trees: BoostedRegressor
    layer: AnyHead
    share: Tensor  # (targets,): the trees'
    spread: Spread
    shape: Shape

    def forward(self, features: Tensor) -> NumberPrediction:
        bags = self.trees.votes(features)
        pool = Pool.of(bags.mean(dim=1), bags, self.layer.head(features), self.share)
        return self.shape(pool, self.spread(pool, features))


def _trees_share(trees: Tensor, layer: Tensor, targets: Tensor) -> Tensor:  # (targets,)
    """Return the share of these two means that has the least held-out error."""
    shares = torch.arange(SHARES).to(trees) / (SHARES - 1)
    errors = targets - layer - shares[:, None, None] * (trees - layer)
    return shares[errors.abs().pow(ERROR_POWER).mean(dim=1).argmin(dim=0)]


def pool_numbers(data: FitData, layer: Fit) -> Fit:
    rows, trees = shared_rows(data.boosted.fit, layer), data.boosted.fit.head
    assert isinstance(trees, BoostedRegressor)
    own, other = held_out_for(data.boosted.fit, rows).mean, held_out_for(layer, rows)
    scored = data.take(rows)
    share = _trees_share(own, other.mean, scored.targets)
    pool = Pool.of(own, trees.votes(scored.features), other, share)
    spread, spreads = _fit_spread(scored, pool, trees.forest.bins, trees.link.is_log)

    def shaped(shape: Shape, name: dict[str, object]) -> Fit:
        parts: Any = {"share": share, "spread": spread, "shape": shape}
        return Fit(
            head=TreeRegressionHead(trees=trees, layer=AnyHead.of(layer.head), **parts),
            held_out_rows=rows,
            held_out=shape(pool, spreads),
            details={"hidden": layer.details["hidden"], "trees_share": share.tolist(), **name},
            warnings=layer.warnings,
        )

    plain = GaussianPrediction(mean=pool.mean, aleatoric=spreads.square())
    kinds = {"gaussian": [False], "student-t": [True], "auto": [False, True][: 2 - has_ties(data)]}
    noises = [Noise.fit(plain, scored.targets, student=x) for x in kinds[data.settings.noise]]
    fits = [shaped(Shape(noise=each), each.details()) for each in noises]
    if isinstance(other, AmountPrediction):
        shape = _fit_amounts(pool, spreads, scored.targets)
        fits.append(shaped(shape, {"noise": layer.details["noise"]}))
        # A density could win by a spike on a value that many rows share.
        if other.is_count.any() or (scored.targets == 0).double().mean() >= OFTEN_ZERO:
            return fits[-1]
    return simplest_best(data, fits)


def _fit_spread(data: FitData, pool: Pool, bins: Bins, is_amount: Tensor) -> tuple[Spread, Tensor]:
    """Return the model of the errors' size, and what it says of rows that its forest never saw."""
    errors = (data.targets - pool.mean).abs() / (1 + pool.doubt()).sqrt()
    unit = errors.mean(dim=0) + 1e-6 * data.targets.std(dim=0) + 1e-100
    signals = pool.signals(unit, is_amount)
    powers = torch.stack(list(map(_fit_powers, signals.unbind(1), (errors / unit).T)))
    spread = Spread(unit=unit, is_amount=is_amount, powers=powers)
    plain = spread.without_forest(pool)
    if len(data.groups().unique()) < FEWEST_FOR_A_FOREST:
        return spread, plain
    ratios = ((data.targets - pool.mean).abs() / plain).clamp(1e-3, LARGEST_ERROR)
    # Within the rows that were held out by time, each period is as good a witness as another.
    data = replace(data, relations=Relations(data.relations.groups))
    pairs = folds([0] * len(ratios), BAGS, data.seed, data.relations)
    split = [Fold(*(torch.from_numpy(x).to(ratios.device) for x in pair)) for pair in pairs]
    forest, logs = grow(data, bins, split, ratios, "gamma", SPREAD_RATE, **SPREAD_TREES)
    gain = (ratios.mean(dim=0).log() + 1 - (logs + ratios / logs.exp()).mean(dim=0)).mean()
    if gain < SMALLEST_GAIN:
        return spread, plain
    return spread.changed(forest=forest), plain * logs.exp()


def _fit_powers(signals: Tensor, errors: Tensor) -> Tensor:  # (rows, signals), (rows,)
    """Maximise a Laplace likelihood, which is convex here and less moved by outliers."""
    x, y = signals.cpu().numpy(), errors.clamp_min(1e-3).cpu().numpy()
    penalty = POWER_PENALTY * (torch.arange(x.shape[1]) > 0).numpy()

    def loss(powers: Array) -> tuple[float, Array]:
        ratios = y * np.exp(-(logs := x @ powers))
        value = (logs + ratios).sum() + penalty @ powers**2 / 2
        return value / len(y), ((1 - ratios) @ x + penalty * powers) / len(y)

    return signals.new_tensor(scipy.optimize.minimize(loss, 0 * penalty, jac=True).x)


def _fit_amounts(pool: Pool, spreads: Tensor, targets: Tensor) -> Shape:
    def shape(point: Array) -> Shape:
        return Shape(dispersion=spreads.new_tensor([np.exp(point[0]), point[1]]))

    def loss(point: Array) -> float:
        return float(shape(point)(pool, spreads).nll(targets).mean())

    found = scipy.optimize.minimize(
        loss, [0.3, 0.7], method="Nelder-Mead", bounds=[(-8, 8), (0, 1)], tol=1e-2
    )
    return shape(found.x)
