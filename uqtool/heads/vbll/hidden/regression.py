"""VBLL regression beyond its closed form: under a hidden layer, with Student-t noise, or both."""

from functools import cache, partial

from torch import Tensor
from torch.nn.functional import pad

from uqtool.heads.base import Fit, FitData, Head
from uqtool.heads.core.coordinates import Standardiser
from uqtool.heads.core.footprint import require_memory
from uqtool.heads.core.noise import Noise, StandardisedRows, choose_noise, in_units
from uqtool.heads.predictions import NumberPrediction
from uqtool.heads.vbll.hidden.layers import HiddenLayer, Trained
from uqtool.heads.vbll.hidden.random import RandomTrainer
from uqtool.heads.vbll.hidden.readout import Readout, solve
from uqtool.heads.vbll.hidden.trained import NetworkTrainer, VariationalTrainer
from uqtool.heads.vbll.regression import fit_regression

TRAINERS: dict[str, type[RandomTrainer | NetworkTrainer | VariationalTrainer]] = {
    "random": RandomTrainer,
    "trained": NetworkTrainer,
    "variational": VariationalTrainer,
}


class LayeredRegressionHead(Head):
    kind = "vbll-regression-layered"

    columns: Standardiser
    layer: HiddenLayer | None
    readout: Readout
    targets: Standardiser
    noise: Noise

    def forward(self, features: Tensor) -> NumberPrediction:
        design = _design(self.layer, self.columns(features))
        return self.noise(in_units(self.readout(design), self.targets))


def _design(layer: HiddenLayer | None, x: Tensor) -> Tensor:  # (draws, rows, columns)
    return pad(x[None], (0, 1), value=1.0) if layer is None else layer(x)


def fit_layered_regression(data: FitData, hidden: str) -> Fit:
    # Made on first use, since the plain linear head needs none of it.
    problem = cache(lambda: _Problem(data, hidden))

    def fit(student: bool) -> Fit:
        if hidden == "none" and not student:
            return fit_regression(data)
        return problem().fit(student=student)

    return choose_noise(data, fit)


class _Problem(StandardisedRows):
    def __init__(self, data: FitData, hidden: str) -> None:
        _check_memory(data, hidden)
        super().__init__(data)
        trainer = TRAINERS.get(hidden)
        self.trainer = trainer(data, self.x, self.y, self.masks) if trainer else None

    def fit(self, *, student: bool) -> Fit:
        if self.trainer is None:
            layers = [Trained(None, self.x.new_zeros(()))] * len(self.masks)
        else:
            layers = self.trainer.train(student=student)
        parts = []
        for number, (fold, each) in enumerate(zip(self.folds, layers, strict=False), start=1):
            self.data.progress(f"fold {number} of {len(self.folds)}")
            readout = self._solve(each, fold.train, student)
            parts.append(readout(_design(each.layer, self.x[fold.held_out])))
        self.data.progress("refitting on all rows")
        readout = self._solve(layers[-1], self.masks[-1], student)
        head = partial(LayeredRegressionHead, layer=layers[-1].layer, readout=readout)
        return self.fit_with_noise(parts, head, student=student)

    def _solve(self, trained: Trained, rows: Tensor, student: bool) -> Readout:
        design = _design(trained.layer, self.x[rows])
        return solve(design, self.y[rows], trained.log_ridge, student=student)


def _check_memory(data: FitData, hidden: str) -> None:
    (rows, columns), draws, what = data.features.shape, 1, "Student-t noise"
    if trainer := TRAINERS.get(hidden):
        columns += data.settings.hidden_units or trainer.default_units
        draws, what = trainer.stored_draws, f"A {hidden} layer"
    needed = 8 * draws * columns * (2 * rows + data.targets.shape[1] * (2 * rows + 5 * columns))
    require_memory(data, what, needed, "Use --hidden none --noise gaussian, or --max-rows.")
