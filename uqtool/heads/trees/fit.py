"""The default head: the Bayesian last layer, which on a table is pooled with boosted trees.

Layers are tried from the cheapest up, and a costly one only where layers have beaten the trees.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from uqtool.heads.base import Fit, FitData
from uqtool.heads.core.chunks import indicators
from uqtool.heads.core.folds import standings
from uqtool.heads.core.noise import estimating_the_mean
from uqtool.heads.trees.classes import pool_classes
from uqtool.heads.trees.numbers import pool_numbers
from uqtool.heads.vbll.fit import fit_layers, fit_vbll, layers_to_try
from uqtool.heads.vbll.hurdle import could_be_amounts, fit_amounts
from uqtool.options.heads import Hidden

NEGLIGIBLE_SHARE = 0.1
NEGLIGIBLE_GAIN = 0.002  # of the NLL of classes; for numbers, in NLL itself
MOST_QUICK_FEATURES = 32  # a random layer's cost grows with their square


def fit_default(data: FitData) -> Fit:
    if data.boosted is None or data.settings.hidden != "auto":
        return fit_vbll(data)
    pairs = list(_for_classes(data) if data.classifies else _for_numbers(data))
    ranks = standings(data, [pool for _, pool in pairs])
    layer, pool = next(
        pair
        for pair, rank in zip(pairs, ranks, strict=True)
        if rank.gap <= NEGLIGIBLE_GAIN * (rank.nll if data.classifies else 1)
    )
    if layer is None or _trees_share(pool) > NEGLIGIBLE_SHARE:
        return pool
    return layer if standings(data, [layer, pool])[0].ties_with_best else pool


def _for_classes(data: FitData) -> Iterator[tuple[Fit | None, Fit]]:
    """Yield each layer, if it can serve alone, and its pool with the trees."""
    layer = fit_layers(_with_layer(data, "none"))
    yield layer, pool_classes(data, data.boosted, layer)
    if "random" not in layers_to_try(data):
        return
    if data.features.shape[1] > MOST_QUICK_FEATURES:
        # Trees are at home with categories. It is smooth effects of numbers that they miss.
        numbers = (~indicators(data.features)).nonzero()[:, 0]
        if not len(numbers):
            return
        layer = fit_layers(_with_layer(replace(data, features=data.features[:, numbers]), "random"))
        yield None, (pool := pool_classes(data, data.boosted, layer, numbers))
        if _trees_share(pool) > 0.5 or len(numbers) == data.features.shape[1]:
            return
    layer = fit_layers(_with_layer(data, "random"))
    yield layer, pool_classes(data, data.boosted, layer)


def _for_numbers(data: FitData) -> Iterator[tuple[Fit | None, Fit]]:
    layer = fit_vbll(_with_layer(data, "none"))
    yield layer, pool_numbers(data, data.boosted, layer)
    for hidden in layers_to_try(data)[:0:-1]:
        tried = _with_layer(data, hidden)
        if could_be_amounts(data):
            layer = fit_amounts(tried, fit_layers)
        else:
            layer = estimating_the_mean(tried, fit_layers)
        yield layer, (pool := pool_numbers(data, data.boosted, layer))
        if _trees_share(pool) >= 0.5:
            return


def _with_layer(data: FitData, hidden: Hidden) -> FitData:
    return replace(data, settings=replace(data.settings, hidden=hidden))


def _trees_share(pool: Fit) -> float:
    return float(np.mean(pool.details["trees_share"]))
