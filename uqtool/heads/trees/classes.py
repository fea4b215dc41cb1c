"""A table's classes: the forest's log probabilities, pooled with a Bayesian last layer's."""

import torch
from torch import Tensor

from uqtool.heads.base import Fit, FitData, Head
from uqtool.heads.core.calibration import fit_shares
from uqtool.heads.core.folds import held_out_for, shared_rows
from uqtool.heads.depth.head import AnyHead
from uqtool.heads.predictions import ClassPrediction, Prediction, softening
from uqtool.heads.trees.baseline import BoostedClassifier

START = (0.75, 0.25)  # the shares that a few held-out rows can hardly move
FLOOR = -20.0  # of a log probability, so that one voter cannot veto a class


class SubsetHead(Head):
    """A head that reads only some of the features."""

    kind = "subset"

    features: Tensor
    inner: AnyHead

    def forward(self, features: Tensor) -> Prediction:
        return self.inner.head(features[:, self.features])


class TreeClassifierHead(Head):
    kind = "trees-classifier"

    trees: BoostedClassifier
    layer: AnyHead
    shares: Tensor  # (2,): the trees' and the layer's

    def forward(self, features: Tensor) -> ClassPrediction:
        bags = self.trees.votes(features)
        return _pooled(bags.mean(dim=1), bags, self.layer.head(features), self.shares)


def _votes(trees: Tensor, layer: ClassPrediction) -> Tensor:  # (rows, classes, 2)
    return torch.stack([trees, layer.log_probs], dim=2).clamp_min(FLOOR)


def _pooled(trees: Tensor, bags: Tensor, layer: ClassPrediction, shares: Tensor) -> ClassPrediction:
    """The bags' spread and the layer's posterior say what part of the doubt is epistemic."""
    assert layer.aleatoric is not None and layer.epistemic is not None
    logits = bags - bags.mean(dim=2, keepdim=True)
    spread = (logits - logits.mean(dim=1, keepdim=True)).square().mean(dim=1)
    tau = softening(spread) + layer.epistemic / layer.aleatoric.clamp_min(1e-30)
    return ClassPrediction.split(_votes(trees, layer) @ shares, tau)


def pool_classes(data: FitData, layer: Fit) -> Fit:
    rows, trees = shared_rows(data.boosted.fit, layer), data.boosted.fit.head
    assert isinstance(trees, BoostedClassifier)
    own, other = held_out_for(data.boosted.fit, rows).log_probs, held_out_for(layer, rows)
    shares = fit_shares(_votes(own, other), data.targets[rows], torch.tensor(START))
    return Fit(
        head=TreeClassifierHead(trees=trees, layer=AnyHead.of(layer.head), shares=shares),
        held_out_rows=rows,
        held_out=_pooled(own, trees.votes(data.features[rows]), other, shares),
        details=layer.details | {"trees_share": float(shares[0] / shares.sum().clamp_min(1e-12))},
    )
