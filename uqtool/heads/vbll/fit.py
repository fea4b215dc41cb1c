"""`--head vbll`: the linear head, or the same head under the hidden layer that is asked for."""

from collections.abc import Callable
from dataclasses import replace

from uqtool.heads.base import Fit, FitData
from uqtool.heads.core.noise import estimating_the_mean
from uqtool.heads.core.selection import has_worse_means, simplest_best
from uqtool.heads.predictions import GaussianPrediction
from uqtool.heads.vbll.amounts import with_amounts
from uqtool.heads.vbll.discriminative import fit_discriminative
from uqtool.heads.vbll.hidden.classifier import fit_layered_classifier
from uqtool.heads.vbll.hidden.regression import fit_layered_regression
from uqtool.heads.vbll.pooled import fit_pooled

FEWEST_ROWS_FOR_A_LAYER = 20  # fewer cannot show that a layer helps
FEWEST_ROWS_FOR_A_NETWORK = 200
MOST_NUMBERS_FOR_A_LAYER = 500_000  # rows × targets; a layer holds all its units' outputs
MOST_COLUMNS_FOR_A_LAYER = 256  # random units cannot cover more


def fit_vbll(data: FitData) -> Fit:
    if data.classifies:
        pools = data.is_fused and data.settings.hidden in ("auto", "none")
        return fit_pooled(data) if pools else _fit_layers(data)
    return with_amounts(data, estimating_the_mean(data, _fit_layers), _fit_layers)


def _fit_layers(data: FitData) -> Fit:
    fit: Callable[[FitData, str], Fit] = (
        _fit_classifier if data.classifies else fit_layered_regression
    )
    fits: list[Fit] = []
    for hidden in _layers_to_try(data):
        if fits and simplest_best(data, fits) is not fits[-1]:
            break  # the last layer did not help, and the next costs more
        result = fit(data, hidden)
        is_gaussian = isinstance(result.held_out, GaussianPrediction)
        if fits and is_gaussian and has_worse_means(data, result, fits[-1]):
            break
        fits.append(replace(result, details={"hidden": hidden, **result.details}))
    return simplest_best(data, fits)


def _layers_to_try(data: FitData) -> tuple[str, ...]:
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
