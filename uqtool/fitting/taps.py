"""What a head needs to read the depths: the taps, the class names and damaged copies of rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.batching import allocate
from uqtool.backbones.depths import Tap, plan_taps
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.features import Features, FeatureSource
from uqtool.data.augmentations import damaged
from uqtool.data.inputs import Inputs, Items, items_in_memory
from uqtool.data.rows import Rows
from uqtool.errors import InputError
from uqtool.fitting.setup import Setup
from uqtool.heads.base import Fit, FitData, Fitter
from uqtool.heads.core.folds import held_out_rows, make_folds
from uqtool.heads.depth.candidates import Depths, Extra
from uqtool.heads.depth.fit import fit_with_depths
from uqtool.heads.depth.head import BlockWidths
from uqtool.messages import recording, transcript
from uqtool.tasks.zero_shot import spelt_out

MOST_COPIES = 1_000
FEWEST_ROWS = 20  # fewer cannot show that the depths help
WITHOUT_DISTANCE = ("grid", "covariance")  # too wide for a distance, and the others say as much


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
    return BlockWidths(
        widths=torch.tensor([tap.width for tap in source.taps]),
        has_distance=torch.tensor([tap.statistic not in WITHOUT_DISTANCE for tap in source.taps]),
    )


def read_depths(source: FeatureSource, items: Inputs, labels: list[str], data: FitData) -> Depths:
    depths = Depths(layout=layout_of(source).to(data.features.device), allocate=allocate)
    if not (data.classifies and isinstance(source, Extractor) and isinstance(items, Items)):
        return depths
    names = _names(source, items, labels, data)
    return replace(depths, names=names, copies=_copies(source, items, data))


def _copies(source: Extractor, items: Items, data: FitData) -> Extra:
    """Choose by content, so that another fold or seed finds the same copies in the cache."""
    rows = held_out_rows(make_folds(data)).cpu().numpy()
    rows = np.sort(rows[items.take(rows).digests.argsort(kind="stable")[:MOST_COPIES]])
    try:
        return _read(source, damaged(items, rows.tolist()), "damaged copies", rows, data)
    except InputError:  # such as a text that became too short for the model
        return _read(source, items.take(rows), "the fitting rows", rows, data)


def _names(source: Extractor, items: Items, labels: list[str], data: FitData) -> Extra | None:
    classes = data.targets.unique()
    if (found := features_of_names(source, items, [labels[k] for k in classes.tolist()])) is None:
        return None
    found = found.to(str(data.features.device))
    return Extra(found.last, found.layers["depths"], classes)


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


def _read(source: Extractor, items: Items, name: str, index: np.ndarray, data: FitData) -> Extra:
    with recording(transcript().quiet, silent=True):  # these are not the user's rows to warn of
        features = source.features(items, name).to(str(data.features.device))
    places: Tensor = data.targets.new_tensor(index)
    return Extra(features.last, features.layers["depths"], places)


def _described(details: dict[str, Any], taps: Sequence[Tap]) -> dict[str, Any]:
    found = dict(details["depths"])
    blocks = [
        {"module": "the last layer", "depth": 1.0, "statistic": "features"},
        *({"module": x.module, "depth": x.depth, "statistic": x.statistic} for x in taps),
    ]
    weights = found.pop("weights", [1.0] + [0.0] * len(taps))
    used = [each | {"weight": w} for each, w in zip(blocks, weights, strict=True) if w > 0]
    return found | {"used": [*used[1:], used[0]] if weights[0] else used}
