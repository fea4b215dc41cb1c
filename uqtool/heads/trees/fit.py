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
from uqtool.heads.depth.head import AnyHead
from uqtool.heads.trees.classes import SubsetHead, pool_classes
from uqtool.heads.trees.numbers import pool_numbers
from uqtool.heads.vbll.fit import fit_layers, fit_vbll, layers_to_try
from uqtool.heads.vbll.hurdle import could_be_amounts, fit_amounts

MINOR_SHARE = 0.25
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
    if _trees_share(pool) > MINOR_SHARE:
        return pool
    alone = standings(data, [layer, pool])[0]  # trees cost time in every prediction
    limit = 2 * NEGLIGIBLE_GAIN * (alone.nll if data.classifies else 1)
    return layer if alone.gap <= limit else pool


def _for_classes(data: FitData) -> Iterator[tuple[Fit, Fit]]:
    """Yield each layer, and its pool with the trees."""
    layer = fit_layers(data.with_settings(hidden="none"))
    yield layer, pool_classes(data, layer)
    numbers, width = (~indicators(data.features)).nonzero()[:, 0], data.features.shape[1]
    if width > MOST_QUICK_FEATURES and len(numbers) < width:
        # Trees are at home with categories. It is smooth effects of numbers that they miss.
        narrow = replace(data, features=data.features[:, numbers])
        if not len(numbers) or "random" not in layers_to_try(narrow):
            return
        layer = fit_layers(narrow.with_settings(hidden="random"))
        layer = replace(layer, head=SubsetHead(features=numbers, inner=AnyHead.of(layer.head)))
        yield layer, (pool := pool_classes(data, layer))
        if _trees_share(pool) >= 0.5:
            return
    if "random" in layers_to_try(data):
        layer = fit_layers(data.with_settings(hidden="random"))
        yield layer, pool_classes(data, layer)


def _for_numbers(data: FitData) -> Iterator[tuple[Fit, Fit]]:
    layer = fit_vbll(data.with_settings(hidden="none"))
    yield layer, pool_numbers(data, layer)
    for hidden in layers_to_try(data)[:0:-1]:
        tried = data.with_settings(hidden=hidden)
        if could_be_amounts(data):
            layer = fit_amounts(tried, fit_layers)
        else:
            layer = estimating_the_mean(tried, fit_layers)
        yield layer, (pool := pool_numbers(data, layer))
        if _trees_share(pool) >= 0.5:
            return


def _trees_share(pool: Fit) -> float:
    return float(np.mean(pool.details["trees_share"]))
