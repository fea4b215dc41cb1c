"""`--hidden random`: random units, whose inputs are scaled by the evidence of the readout."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from uqtool.heads.base import FitData
from uqtool.heads.core.solvers import Draws, lbfgs, step_limit, with_gradient
from uqtool.heads.vbll.hidden.layers import (
    KNOTS,
    HiddenLayer,
    Trained,
    Warper,
    layer_design,
    student_weights,
)
from uqtool.heads.vbll.hidden.readout import Evidence, evidence

STEPS = 25
MOST_ROWS = 2_000  # enough to learn one scale a column
ROWS_TO_SHARE = 25  # for each number learnt
ROBUST_ROUNDS = 3
REWEIGHTINGS = 5  # in each round
SCALE_PRIOR_VARIANCE = 4.0
BEND_UNIT = 0.5  # under that prior, a warp's log slope changes by about 1 at each knot


@dataclass
class _RandomFit:
    x: Tensor
    y: Tensor
    warper: Warper | None
    point: Tensor  # bends, log scales, log skip gain, log ridge


class RandomTrainer:
    """Fixed random units. Only the inputs' scales and warps, the skip and the ridge are learnt."""

    default_units, stored_draws = 256, 1

    def __init__(self, data: FitData, x: Tensor, y: Tensor, masks: Tensor) -> None:
        self.data, self.wanted = data, len(masks)
        draws, width = Draws(data.seed, x.device), x.shape[1]
        units = data.settings.hidden_units or self.default_units
        self.directions = draws.normal(width, units).double() / math.sqrt(width)
        self.bias = 1.5 * draws.uniform(1, units).double()
        self.sizes = [width * KNOTS, width + 1, 1] if data.tabular else [0, 2, 1]
        start = x.new_zeros(sum(self.sizes))
        # Sharing k numbers flatters the held-out NLL by about k/N. With many rows that is less
        # than a fold loses by being smaller, and it saves all but one of the fits.
        shared = len(data.groups().unique()) >= ROWS_TO_SHARE * len(start)
        shared &= data.relations.times is None
        order = draws.normal(len(x)).argsort()
        samples = [order[mask[order]][:MOST_ROWS] for mask in (masks[-1:] if shared else masks)]
        self.fits = [
            _RandomFit(x[rows], y[rows], Warper(x[rows]) if data.tabular else None, start)
            for rows in samples
        ]

    def train(self, *, student: bool) -> list[Trained]:
        """Train on from the last call. Student-t noise starts from the Gaussian solution."""
        steps, trained = step_limit(self.data, STEPS), []
        for number, fit in enumerate(self.fits, start=1):
            self.data.progress(f"random layer, fit {number} of {len(self.fits)}")
            weights = fit.x.new_ones(len(fit.x))
            if student:
                for _ in range(ROBUST_ROUNDS):
                    for _ in range(REWEIGHTINGS):
                        weights = student_weights(self._evidence(fit, fit.point, weights).squares)
                    fit.point = self._minimise(fit, weights, math.ceil(steps / ROBUST_ROUNDS))
            else:
                fit.point = self._minimise(fit, weights, steps)
            bends, weight, skip, log_ridge = self._unpack(fit.point)
            warp = fit.warper.freeze(bends) if fit.warper else None
            layer = HiddenLayer(warp=warp, weight=weight, skip=skip)
            trained.append(Trained(layer, log_ridge))
        return trained * (self.wanted // len(trained))

    def _evidence(self, fit: _RandomFit, point: Tensor, weights: Tensor) -> Evidence:
        bends, weight, skip, log_ridge = self._unpack(point)
        x = fit.warper(bends) if fit.warper else fit.x
        return evidence(layer_design(x, weight, skip)[0], fit.y, weights, log_ridge)

    def _minimise(self, fit: _RandomFit, weights: Tensor, steps: int) -> Tensor:
        unit = math.sqrt(len(fit.y)) * fit.y.shape[1]  # makes the first step about 1 long

        def loss(point: Tensor) -> Tensor:
            penalty = point[:-1].square().sum() / (2 * SCALE_PRIOR_VARIANCE)
            return (self._evidence(fit, point, weights).loss + penalty) / unit

        return lbfgs(with_gradient(loss), fit.point, 1e-4, steps)

    def _unpack(self, point: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        bends, log_scales, log_ridge = point.split(self.sizes)
        # The bounds keep every trial step's Gram matrix factorisable.
        scales = (4 * (log_scales / 4).tanh()).exp()
        weight = torch.cat([scales[:-1, None] * self.directions, self.bias])[None]
        skip = scales[-1] / math.sqrt(len(self.directions))
        return BEND_UNIT * bends.view(-1, KNOTS), weight, skip, 9 * (log_ridge[0] / 9).tanh() - 3
