"""A task that the source knows nothing of, written as one class."""

import numpy as np
import pandas as pd
import torch

from uqtool.decisions.conformal import intervals
from uqtool.metrics.estimates import Statistic


class Durations:
    """Times written as `3:25`, learnt on a log scale and predicted in seconds."""

    problem, primary, refused = "regression", "nll", {"target_error": "is for classifiers"}

    def __init__(self, name, labels, schema):
        self.name, self.labels, self.schema = name, labels, schema

    @classmethod
    def describe(cls, layout, fitting, test, own):
        return cls(layout.task, layout.targets.columns, layout.targets), None

    @staticmethod
    def table_strata(layout, table):
        return np.zeros(len(table))

    def label_columns(self, table, given, inputs):
        return self.schema.find_columns(table, given, inputs)

    def read_targets(self, table, columns, label_map):
        parts = [cell.split(":") for cell in table.column(columns[0]).to_pylist()]
        return np.log([[60 * int(minutes) + int(seconds)] for minutes, seconds in parts])

    def strata(self, targets):
        return np.zeros(len(targets))

    def identify(self, targets):
        return targets.tolist()

    def row_scores(self, prediction, targets, rules):
        if targets is None:
            return {}
        scores = {"nll": prediction.nll(targets) + targets}  # the density of the seconds
        if rules.quantile is not None:
            scores["covered"] = targets <= intervals(prediction, rules.quantile)[1]
        return scores

    def totals(self, prediction, targets):
        return {}

    def statistics(self, frame):
        covered = {"coverage": Statistic.share(frame["covered"])} if "covered" in frame else {}
        return {"nll": Statistic.mean(frame["nll"]), **covered}

    def columns(self, prediction, rules, outliers):
        found = torch.cat([prediction.mean, intervals(prediction, rules.quantile)[1]], dim=1).exp()
        return dict(zip(("seconds", "at_most"), found.numpy().T, strict=True)) | outliers

    def outputs(self, prediction):
        return {"seconds": prediction.mean.exp()}

    def decided(self, prediction, rules):
        return {"at_most": intervals(prediction, rules.quantile)[1].exp()}

    def tallies(self, scored):
        return {}

    def attack_loss(self, prediction, targets):
        return prediction.nll(targets).sum()

    def slices(self, scored, seed):
        return {}

    def curves(self, scored):
        return {}

    def gallery(self, scored):
        return None

    def facts(self, rows, scored, row):
        return []


def durations(rows=300, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 3))
    seconds = np.exp(5 + 0.5 * x[:, 0] - 0.5 * x[:, 1] + 0.1 * x[:, 2]).round().astype(int)
    written = [f"{each // 60}:{each % 60:02}" for each in seconds]
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "label": written})
