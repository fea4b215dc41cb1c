"""`--head vbll`: the linear head, or the same head under the hidden layer that is asked for."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from uqtool.heads.base import Fit, FitData, Head, Linear
from uqtool.heads.core.calibration import fit_shares
from uqtool.heads.core.folds import has_worse_means, simplest_best
from uqtool.heads.core.noise import estimating_the_mean
from uqtool.heads.predictions import ClassPrediction, GaussianPrediction
from uqtool.heads.vbll.discriminative import DiscriminativeHead, fit_discriminative
from uqtool.heads.vbll.generative import GenerativeHead, fit_generative
from uqtool.heads.vbll.hidden.classifier import fit_layered_classifier
from uqtool.heads.vbll.hidden.regression import fit_layered_regression
from uqtool.heads.vbll.hurdle import with_amounts
from uqtool.options.heads import Hidden

FEWEST_ROWS_FOR_A_LAYER = 20  # fewer cannot show that a layer helps
FEWEST_ROWS_FOR_A_NETWORK = 200
MOST_NUMBERS_FOR_A_LAYER = 500_000  # rows × targets; a layer holds all its units' outputs
MOST_COLUMNS_FOR_A_LAYER = 256  # random units cannot cover more


class PooledHead(Head):
    """The default classifier on fused depths: both VBLL heads, with pooled log probabilities.

    The generative one gains from few rows and from images' many weak features, and the
    discriminative one from many classes. Class names, if there are any, vote too. The
    discriminative posterior says what part of the doubt is epistemic.
    """

    kind = "vbll-pooled"

    discriminative: DiscriminativeHead
    generative: GenerativeHead
    names: Linear | None
    shares: Tensor  # one for each of those

    def forward(self, features: Tensor) -> ClassPrediction:
        first, second = self.discriminative(features), self.generative(features)
        return first.with_logits(_votes(first, second, self.names, features) @ self.shares)


def fit_pooled(data: FitData) -> Fit:
    first, second = fit_discriminative(data), fit_generative(data)
    rows, names = first.held_out_rows, _name_votes(data)
    assert isinstance(first.held_out, ClassPrediction)
    assert isinstance(second.held_out, ClassPrediction)
    votes = _votes(first.held_out, second.held_out, names, data.features[rows])
    shares = fit_shares(votes, data.targets[rows], torch.tensor([0.5, 0.5, 0.0][: votes.shape[2]]))

    def pooled(discriminative: Head, generative: Head) -> PooledHead:
        assert isinstance(discriminative, DiscriminativeHead)
        assert isinstance(generative, GenerativeHead)
        return PooledHead(
            discriminative=discriminative, generative=generative, names=names, shares=shares
        )

    named = dict(zip(("discriminative", "generative", "names"), shares.tolist(), strict=False))
    return Fit(
        head=pooled(first.head, second.head),
        held_out_rows=rows,
        held_out=first.held_out.with_logits(votes @ shares),
        fold_heads=tuple(map(pooled, first.fold_heads, second.fold_heads)),
        details={"hidden": "none", **second.details, **first.details, "pool": named},
    )


def _name_votes(data: FitData) -> Linear | None:
    """A row's likeness to each name, on about the scale of log probabilities."""
    if not data.prior_rows:
        return None
    spelt, classes = data.features[-data.prior_rows :], data.targets[-data.prior_rows :]
    weight = spelt.new_zeros(data.classes, spelt.shape[1])
    weight[classes] = normalize(spelt - spelt.mean(dim=0))
    spread = (data.observed().features[:10_000] @ weight.T).std().clamp_min(1e-6)
    return Linear(weight=weight / spread, bias=weight.new_zeros(data.classes))


def _votes(
    first: ClassPrediction, second: ClassPrediction, names: Linear | None, features: Tensor
) -> Tensor:  # (rows, classes, voters)
    votes = [first.log_probs, second.log_probs]
    return torch.stack(votes if names is None else [*votes, names(features).double()], dim=2)


def fit_vbll(data: FitData) -> Fit:
    if data.classifies:
        pools = data.is_fused and data.settings.hidden in ("auto", "none")
        return fit_pooled(data) if pools else fit_layers(data)
    return with_amounts(data, estimating_the_mean(data, fit_layers), fit_layers)


def fit_layers(data: FitData) -> Fit:
    fit = _fit_classifier if data.classifies else fit_layered_regression
    fits: list[Fit] = []
    for hidden in layers_to_try(data):
        if fits and simplest_best(data, fits) is not fits[-1]:
            break  # the last layer did not help, and the next costs more
        result = fit(data, hidden)
        is_gaussian = isinstance(result.held_out, GaussianPrediction)
        if fits and is_gaussian and has_worse_means(data, result, fits[-1]):
            break
        fits.append(replace(result, details={"hidden": hidden, **result.details}))
    return simplest_best(data, fits)


def layers_to_try(data: FitData) -> tuple[Hidden, ...]:
    if data.settings.hidden != "auto":
        return (data.settings.hidden,)
    rows, width = data.features.shape
    affordable = (
        width <= MOST_COLUMNS_FOR_A_LAYER and data.targets.numel() <= MOST_NUMBERS_FOR_A_LAYER
    )
    if not data.tabular or rows < FEWEST_ROWS_FOR_A_LAYER or not affordable:
        return ("none",)
    if data.classifies or rows < FEWEST_ROWS_FOR_A_NETWORK:
        return "none", "random"
    return "none", "random", "trained"


def _fit_classifier(data: FitData, hidden: str) -> Fit:
    return fit_discriminative(data) if hidden == "none" else fit_layered_classifier(data, hidden)
