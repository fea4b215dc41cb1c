"""What a head needs to read the depths: the taps, the class names and damaged copies of rows."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from uqtool.backbones.batching import allocate
from uqtool.backbones.depths import Tap, plan_taps
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.features import Features, FeatureSource
from uqtool.data.augmentations import damaged
from uqtool.data.inputs import Inputs, Items, items_in_memory
from uqtool.data.rows import Rows
from uqtool.errors import InputError, UnreadableRowsError
from uqtool.fitting.setup import Setup
from uqtool.heads.base import Fit, FitData, Fitter
from uqtool.heads.core.folds import held_out_rows, make_folds
from uqtool.heads.depth.candidates import Depths, Extra
from uqtool.heads.depth.fit import fit_with_depths
from uqtool.heads.depth.head import BlockWidths
from uqtool.heads.predictions import as_array
from uqtool.messages import recording, transcript
from uqtool.tasks.zero_shot import spelt_out

MOST_COPIES, MOST_COPIES_A_ROW = 3_000, 4
FEWEST_ROWS = 20  # fewer cannot show that the depths help


def tap_depths(setup: Setup) -> None:
    if isinstance(extractor := setup.source, Extractor) and _wants_depths(setup):
        modality, rows = extractor.located.modality, len(setup.fitting)
        extractor.tap(plan_taps(extractor.info.stages, modality, rows))


def with_depths(setup: Setup, rows: Rows, fitter: Fitter) -> Fitter:
    """Return the fitter for these rows' features: the one given, unless the backbone is tapped."""
    if not reads_depths(setup):
        return fitter
    return partial(fit_tapped, setup.source, rows.inputs, setup.task.labels, fitter)


def reads_depths(setup: Setup) -> bool:
    return bool(setup.source.taps) and _wants_depths(setup)


def _wants_depths(setup: Setup) -> bool:
    """Not where the head is the model's own by definition, or its calibration is switched off."""
    options = setup.options
    is_own = options.head in ("temperature", "laplace") and setup.own_head is not None
    is_plain = options.last_layer or is_own or options.prior_precision
    return not is_plain and len(setup.fitting) >= FEWEST_ROWS


def fit_tapped(
    source: FeatureSource, items: Inputs, labels: list[str], fitter: Fitter, data: FitData
) -> Fit:
    fit = fit_with_depths(data, fitter, read_depths(source, items, labels, data))
    return replace(fit, details=fit.details | {"depths": _described(fit.details, source.taps)})


def layout_of(source: FeatureSource) -> BlockWidths:
    return BlockWidths(widths=torch.tensor([tap.width for tap in source.taps]))


def read_depths(source: FeatureSource, items: Inputs, labels: list[str], data: FitData) -> Depths:
    depths = Depths(layout=layout_of(source).to(data.features.device), allocate=allocate)
    if not (data.classifies and isinstance(source, Extractor) and isinstance(items, Items)):
        return depths
    classes = data.targets.unique()
    names = features_of_names(source, items, [labels[k] for k in classes.tolist()])
    if names is not None:
        names = names.to(str(data.features.device))
        depths = replace(depths, names=Extra(names.last, names.layers["depths"], classes))
    return with_copies(depths, source, items, data)


def with_copies(
    depths: Depths, source: Extractor, items: Items, data: FitData, without: Collection[str] = ()
) -> Depths:
    """Choose by content, so that another fold or seed finds the same copies in the cache."""
    order, labels = items.digests.argsort(kind="stable"), as_array(data.targets)
    is_held_out = np.isin(order, as_array(held_out_rows(make_folds(data))))
    # Among very many rows, few are held out, and a class may be rare.
    needed = [order[is_held_out][: MOST_COPIES // 3]]
    needed += [order[np.unique(labels[order], return_index=True)[1]][: MOST_COPIES // 3]]
    rows = np.sort(pd.unique(np.concatenate([*needed, order[:MOST_COPIES]]))[:MOST_COPIES])
    rows = rows.repeat(min(MOST_COPIES_A_ROW, MOST_COPIES // len(rows)))
    copies, kinds = damaged(items, rows.tolist(), without)
    with recording(transcript().quiet, silent=True):  # these are not the user's rows to warn of
        try:
            found = source.features(copies, "damaged copies")
        except UnreadableRowsError as error:  # texts that became too short for the model
            kept = np.setdiff1d(np.arange(len(rows)), [*error.problems])
            rows, kinds = rows[kept], [kinds[each] for each in kept]
            found = source.features(copies.take(kept), "damaged copies")
    found = found.to(str(data.features.device))
    read = Extra(found.last, found.layers["depths"], data.targets.new_tensor(rows))
    return replace(depths, copies=read, kinds=data.targets.new_tensor(kinds))


def features_of_names(source: FeatureSource, items: Inputs, labels: list[str]) -> Features | None:
    """Read the labels as texts, if the model reads single texts and the labels are words."""
    if not (isinstance(items, Items) and items.modality == "text" and len(items[0]) == 1):
        return None
    if (spelt := spelt_out(labels)) is None:
        return None
    try:
        with recording(transcript().quiet, silent=True):
            return source.features(items_in_memory(spelt, "text"), "the class names")
    except InputError:  # too short for the model
        return None


def _described(details: dict[str, Any], taps: Sequence[Tap]) -> dict[str, Any]:
    found = dict(details["depths"])
    blocks = [
        {"module": "the last layer", "depth": 1.0, "statistic": "features"},
        *({"module": x.module, "depth": x.depth, "statistic": x.statistic} for x in taps),
    ]
    weights = found.pop("weights", [1.0] + [0.0] * len(taps))
    used = [each | {"weight": w} for each, w in zip(blocks, weights, strict=True) if w > 0]
    return found | {"used": [*used[1:], used[0]] if weights[0] else used}
