"""The forest alone: what a table's users would fit, and what the default head builds on."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.heads.base import Fit, FitData, Frozen, Head
from uqtool.heads.core.coordinates import Standardiser
from uqtool.heads.core.folds import Fold, held_out_rows, make_folds
from uqtool.heads.predictions import ClassPrediction, GaussianPrediction
from uqtool.heads.trees.boosting import MANY_ROWS, Objective, grow
from uqtool.heads.trees.forest import Bins, Forest
from uqtool.heads.vbll.hurdle import could_be_amounts

BAGS = 5
FEWEST_ROWS = 50  # with fewer, a tree has hardly two leaves
MOST_OUTPUTS, MOST_TREE_COLUMNS = 30, 1000  # classes or targets; and those times the columns
CLASS_RATE, NUMBER_RATE = 0.05, 0.06


class BoostedClassifier(Head):
    kind = "boosted-classifier"

    forest: Forest

    def votes(self, features: Tensor) -> Tensor:  # (rows, bags, classes)
        return _log_probs(self.forest(features))

    def forward(self, features: Tensor) -> ClassPrediction:
        return ClassPrediction.from_logits(self.votes(features).mean(dim=1))


def _log_probs(raw: Tensor) -> Tensor:
    return (pad(raw, (1, 0)) if raw.shape[-1] == 1 else raw).log_softmax(dim=-1)


class Link(Frozen):
    """From the trees' sums to the targets' units."""

    targets: Standardiser
    is_log: Tensor

    def forward(self, raw: Tensor) -> Tensor:
        return raw.exp().where(self.is_log, raw) * self.targets.deviation + self.targets.mean


class BoostedRegressor(Head):
    kind = "boosted-regressor"

    forest: Forest
    link: Link
    noise_variance: Tensor  # (targets,)

    def votes(self, features: Tensor) -> Tensor:  # (rows, bags, targets)
        return self.link(self.forest(features))

    def forward(self, features: Tensor) -> GaussianPrediction:
        mean = self.votes(features).mean(dim=1)
        return GaussianPrediction(mean=mean, aleatoric=self.noise_variance.expand_as(mean))


class Boosted(NamedTuple):
    fit: Fit
    folds: list[Fold]


def suits_trees(data: FitData) -> bool:
    if data.tree_inputs is None or len(data.targets) < FEWEST_ROWS:
        return False
    outputs = (data.classes if data.classes > 2 else 1) * data.targets[0].numel()
    columns = len(data.tree_inputs.categories)
    return outputs <= MOST_OUTPUTS and outputs * columns <= MOST_TREE_COLUMNS


def fit_boosted(data: FitData) -> Boosted:
    assert data.tree_inputs is not None
    is_bagged = len(data.targets) <= MANY_ROWS and data.relations.times is None
    folds = make_folds(data, BAGS if is_bagged else None)
    bins, rows = Bins.fit(data.features, data.tree_inputs), held_out_rows(folds)
    haste = 1 if len(data.targets) <= MANY_ROWS else 3
    if data.classifies:
        objective: Objective = "multiclass" if data.classes > 2 else "binary"
        haste *= 2 if data.classes > 2 else 1  # each round then has a tree for each class
        forest, raw = grow(data, bins, folds, data.targets, objective, haste * CLASS_RATE)
        classes = ClassPrediction(log_probs=_log_probs(raw[rows]))
        fit = Fit(head=BoostedClassifier(forest=forest), held_out_rows=rows, held_out=classes)
        return Boosted(fit, folds)

    scale, is_log = Standardiser.fit(data.targets), could_be_amounts(data)
    if is_log:  # a Poisson loss estimates the mean of any amount, whole or not
        scale = Standardiser(mean=torch.zeros_like(scale.mean), deviation=scale.mean)
    link = Link(targets=scale, is_log=torch.tensor(is_log, device=rows.device))
    objective, rate = ("poisson", 2 * NUMBER_RATE) if is_log else ("regression", NUMBER_RATE)
    forest, raw = grow(data, bins, folds, scale(data.targets), objective, haste * rate)
    mean = link(raw[rows])
    noise = (data.targets[rows] - mean).square().mean(dim=0) + 1e-12 * scale.deviation.square()
    head = BoostedRegressor(forest=forest, link=link, noise_variance=noise)
    numbers = GaussianPrediction(mean=mean, aleatoric=noise.expand_as(mean))
    return Boosted(Fit(head=head, held_out_rows=rows, held_out=numbers), folds)
