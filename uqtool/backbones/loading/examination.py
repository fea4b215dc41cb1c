"""Trying a backbone on a few inputs, to learn how rows may share a batch and what to refuse."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from uqtool.backbones.backbone import Backbone
from uqtool.backbones.batching import is_same_in_a_batch
from uqtool.backbones.depths import find_early_layer, plan_taps
from uqtool.backbones.precision import agree
from uqtool.backbones.preprocessing import Batch, ImagePreprocessor, TextPreprocessor
from uqtool.backbones.spec import BackboneInfo
from uqtool.backbones.stages import Stage, find_stages
from uqtool.errors import InputError

SHAPE_ERRORS = (RuntimeError, ValueError, TypeError, IndexError)
SMALL_SIDE = 320  # pixels, at least, of a made-up image that was scaled down
STRIDE = 32  # of most convolutional networks


@contextmanager
def on_small_images(backbone: Backbone) -> Iterator[None]:
    """Scale large images down if the network allows, since examining it takes some twenty."""
    preprocessor = backbone.preprocessor
    # Attention in windows changes its layout with the size, and Swin's does so for good.
    has_windows = any(hasattr(each, "window_size") for each in backbone.modules())
    if has_windows or not isinstance(preprocessor, ImagePreprocessor):
        yield
        return
    transform, probes = preprocessor.transform, preprocessor.probes()
    pixels = preprocessor(probes[:1]).get("pixel_values", torch.zeros(1))
    step = max(pixels.shape[-2:]) // SMALL_SIDE
    if step > 1:
        preprocessor.transform = lambda images: _every_nth_pixel(transform(images), step)
        try:
            with torch.no_grad():
                _run_singly(backbone, probes)
        except Exception:  # each architecture has its own way to refuse another size
            preprocessor.transform = transform
    try:
        yield
    finally:
        preprocessor.transform = transform


def _every_nth_pixel(batch: Mapping[str, Any], step: int) -> Batch:
    small = dict(batch)
    for name in small.keys() & {"pixel_values", "pixel_mask"}:
        height, width = (side - side % (STRIDE * step) for side in small[name].shape[-2:])
        small[name] = small[name][..., :height:step, :width:step].contiguous()
    return small


@torch.no_grad()
def examine(backbone: Backbone, modality: str) -> BackboneInfo:
    """Settle the padding and the layers to read on made-up inputs, and describe the model."""
    preprocessor = backbone.preprocessor
    probes = preprocessor.probes()
    alone = _run_singly(backbone, probes)
    if alone.dim() != 2:
        raise InputError(
            f"{backbone.architecture} gives each input an array of shape {tuple(alone.shape[1:])}, "
            "not one vector. Save it with pooling (in timm, global_pool='avg')."
        )
    _require_repeatable(backbone, probes[0], alone[0])
    if len(probes) > 1:
        _require_response(backbone, alone)
    if isinstance(preprocessor, TextPreprocessor):
        _choose_padding(backbone, ("right", "left"), probes, alone)
        preprocessor.fewest_tokens = _fewest_tokens(backbone)
    if isinstance(preprocessor, ImagePreprocessor):
        _choose_padding(backbone, ("right",), probes, alone)
        batch = backbone.probe_batch(3)
        backbone.early_layer = find_early_layer(backbone.network, backbone.run, batch)
    return BackboneInfo(
        architecture=backbone.architecture,
        features=str(backbone.last_layer or backbone.pooled),
        width=alone.shape[1],
        preprocessing=preprocessor.settings,
        own_head=backbone.own_head,
        warnings=tuple(backbone.warnings),
        stages=tuple(usable_stages(backbone, modality)),
    )


def usable_stages(backbone: Backbone, modality: str) -> list[Stage]:
    """Return none unless every tap pools, and gives a row the same values in any batch."""
    probes = backbone.preprocessor.probes()
    rows = 1 if modality == "audio" else 3
    batch = backbone.probe_batch(rows)
    try:
        stages = find_stages(backbone.network, lambda: backbone(batch).last, rows)
        if modality == "text":  # where tokens are merged, the mask no longer applies
            tokens = batch["input_ids"].shape[1]
            stages = [each for each in stages if len(each.shape) == 2 and each.shape[0] >= tokens]
        backbone.taps = plan_taps(stages, modality)
        alone = _run_singly(backbone, probes)
        is_padded = backbone.preprocessor.padding != "none"
        together = _run(backbone, probes) if is_padded else alone
        return stages if agree(backbone, together, alone) else []
    except (*SHAPE_ERRORS, KeyError):
        return []
    finally:
        backbone.taps = ()


@torch.no_grad()
def examine_long_text(backbone: Backbone, *texts: Any) -> None:
    """Look again at the texts that a `SecondLook` picked."""
    alone = _run_singly(backbone, texts)
    if not alone.isfinite().all():
        return  # the pass itself will name the row
    if (side := backbone.preprocessor.padding) != "none":
        _choose_padding(backbone, [side], texts, alone)
    if backbone.preprocessor.padding == "none":  # else the longest has agreed with itself already
        _require_repeatable(backbone, texts[0], alone[0])


def _run_singly(backbone: Backbone, items: Sequence[Any]) -> Tensor:  # (rows, width)
    return torch.cat([_run(backbone, [item]) for item in items])


def _run(backbone: Backbone, items: Sequence[Any]) -> Tensor:  # (rows, width)
    """Join the last layer and the depths, on one scale so that neither hides the other."""
    features = backbone(backbone.prepare(items))
    if (depths := features.layers.get("depths")) is None:
        return features.last
    return torch.cat([normalize(features.last), normalize(depths)], dim=1)


def _require_repeatable(backbone: Backbone, item: Any, features: Tensor) -> None:
    if not agree(backbone, _run_singly(backbone, [item])[0], features):
        raise InputError(
            f"{backbone.architecture} gives one input different features each time, or ones that "
            "are not finite, so nothing can be fitted on them. If its configuration has a seed, "
            "set it."
        )


def _require_response(backbone: Backbone, features: Tensor) -> None:
    if (features - features[0]).abs().max() <= 1e-6 * features.abs().max():
        raise InputError(
            f"{backbone.architecture} gives different inputs the same features, so nothing can be "
            "fitted on them. Check its weights, and whether it needs a kernel of its own."
        )


def _choose_padding(
    backbone: Backbone, sides: Sequence[Any], items: Sequence[Any], alone: Tensor
) -> None:
    """Take the first side on which padding changes no feature, or else pad nothing."""
    for side in sides:
        backbone.preprocessor.padding = side
        if is_same_in_a_batch(backbone, partial(_run, backbone), items, alone):
            return
    backbone.preprocessor.padding = "none"


def _fewest_tokens(backbone: Backbone) -> int:
    """Return the shortest length that runs: a model that pools tokens needs several."""
    batch = backbone.probe_batch()
    length = batch["input_ids"].shape[1]
    for count in range(1, length):
        with suppress(*SHAPE_ERRORS):
            backbone({name: values[:, -count:] for name, values in batch.items()})
            return count
    return length
