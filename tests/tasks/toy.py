"""Three tasks that the source knows nothing of, each written as one class."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from uqtool.backbones.features import Features, Precomputed
from uqtool.decisions.held_out import Claims, Truths
from uqtool.heads.binary.fit import View, fit_baseline, fit_layer
from uqtool.heads.binary.head import BinaryHead
from uqtool.heads.predictions import as_array, as_frame
from uqtool.metrics import classification
from uqtool.metrics.estimates import Statistic
from uqtool.tasks.base import ONE_TARGET, Task
from uqtool.tasks.classification import Classification
from uqtool.tasks.columns import named_columns, with_inputs
from uqtool.tasks.fits import binary_fit


class Durations(Task):
    """One number a row: times written as `3:25`, learnt on a log scale."""

    problem, traits = "regression", frozenset(ONE_TARGET)

    @classmethod
    def describe(cls, roles, fitting, test, own):
        return cls(roles.task, roles.targets.columns, roles.targets), None

    def read_targets(self, table, columns, label_map):
        parts = [cell.split(":") for cell in table.column(columns[0]).to_pylist()]
        return np.log([[60 * int(minutes) + int(seconds)] for minutes, seconds in parts])

    def outputs(self, prediction):
        return {"seconds": prediction.mean[:, 0].exp()}

    def decided(self, prediction, rules):
        return {"at_most": prediction.within(rules.quantile)[1][:, 0].exp()}

    def suspects(self, prediction, targets):
        below = as_array(prediction.cdf(torch.tensor(targets)))[:, 0]
        return {"row": np.flatnonzero(below > 0.95), "chance": 1 - below[below > 0.95]}

    def row_scores(self, prediction, targets, rules):
        if targets is None:
            return {}
        targets = torch.tensor(targets)
        scores = {"nll": prediction.nll(targets) + targets}  # the density of the seconds
        if rules.quantile is not None:
            scores["covered"] = targets <= prediction.within(rules.quantile)[1]
        return as_frame(scores)

    def statistics(self, frame):
        covered = {"coverage": Statistic.share(frame["covered"])} if "covered" in frame else {}
        return {"nll": Statistic.mean(frame["nll"]), **covered}


class Ratings(Classification):
    """One class a row: `4/5`, of which it also gives the expected number."""

    def outputs(self, prediction):
        return super().outputs(prediction) | {"stars": self._stars(prediction)}

    def columns(self, prediction, rules, outliers):
        stars = as_array(self._stars(prediction))
        return super().columns(prediction, rules, outliers) | {"stars": stars}

    def _stars(self, prediction):
        chances = prediction.log_probs.exp()
        return chances @ chances.new_tensor([int(each[0]) for each in self.labels])


class SensorReader(Precomputed):
    def forward(self, first, batch):
        rows = super().forward(first, batch).last
        owners = torch.arange(rows.shape[0]).repeat_interleave(rows.shape[1])
        readings = rows.nan_to_num().flatten()
        units = torch.stack([readings, readings.square()], dim=1)
        return Features(rows, units=units, unit_rows=owners)


class Faults(Task):
    """Several units a row: each column is a sensor, and `oxo` says that the second is faulty."""

    head_type, traits = BinaryHead, frozenset({"head", "claims", "truths", "graph"})

    @classmethod
    def find_roles(cls, name, table, model, options):
        return with_inputs(
            table, name, None, named_columns(table, options)[1] or ["marks"], options
        )

    @classmethod
    def reader(cls, source, settings):
        return SensorReader()

    def read_targets(self, table, columns, label_map):
        return np.array([list(cell) for cell in table.column(columns[0]).to_pylist()]) == "x"

    def fit(self, given):
        data, rows = given.by_unit(given.targets.reshape(-1, 1).astype(float))
        layer = fit_layer(data, View.last_layer(data, unit_length=False), None)
        fit = binary_fit(fit_baseline(data), [layer], rows)
        return replace(fit, held_out=fit.held_out.logits.view(len(rows), -1))

    def predict(self, head, batch):
        """Return logits, (rows, sensors)."""
        logits = head.read(batch.features.units, {}).logits
        return logits.view(batch.features.last.shape)

    def claims(self, logits, targets):
        called = as_array(logits > 0)
        correct = None if targets is None else targets[called]
        return Claims(called.nonzero()[0], as_array(logits.sigmoid())[called], correct)

    def truths(self, logits, targets):
        return Truths(targets.nonzero()[0], np.logaddexp(0, -as_array(logits)[targets]))

    def suspects(self, logits, targets):
        chances = as_array(logits.sigmoid())
        disputed = targets & (chances < 0.5)
        return {"row": disputed.nonzero()[0], "chance": chances[disputed]}

    def outputs(self, logits):
        return {"chances": logits.sigmoid()}

    def decided(self, logits, rules):
        return {"to_check": logits.sigmoid() >= (-rules.quantile).exp()}

    def row_scores(self, logits, targets, rules):
        if targets is None:
            return {}
        return classification.losses(as_array(logits), targets)

    def statistics(self, frame):
        return {name: Statistic.mean(frame[name]) for name in ("nll", "brier")}


def durations(rows=300, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 3))
    seconds = np.exp(5 + 0.5 * x[:, 0] - 0.5 * x[:, 1] + 0.1 * x[:, 2]).round().astype(int)
    written = [f"{each // 60}:{each % 60:02}" for each in seconds]
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "label": written})


def ratings(rows=300, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 3))
    stars = (3 + 1.5 * x[:, 0] - x[:, 1] + 0.5 * x[:, 2]).round().clip(1, 5)
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "label": [f"{each:.0f}/5" for each in stars]})


def faults(rows=300, seed=0):
    """A sensor that reads far from zero is faulty, unless it is lucky."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(rows, 3))
    is_faulty = x**2 + generator.logistic(0, 0.3, x.shape) > 1
    marks = ["".join(row) for row in np.where(is_faulty, "x", "o")]
    return pd.DataFrame(x, columns=["a", "b", "c"]).assign(marks=marks)
