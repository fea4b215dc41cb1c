"""timm models: from the Hub, from a folder, or an architecture with a file of weights."""

from functools import partial
from typing import Any

import timm
import torch
from timm.data import (
    ImageNetInfo,
    create_transform,
    infer_imagenet_subset,
    resolve_model_data_config,
)

from uqtool.backbones.backbone import Backbone
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.loading.timm_weights import at_size, build
from uqtool.backbones.preprocessing import ImagePreprocessor
from uqtool.backbones.spec import BackboneSpec
from uqtool.errors import InputError


def load_timm(spec: BackboneSpec, located: ModelFiles) -> Backbone:
    if spec.weights is not None:
        return _from_file(spec)
    create = partial(timm.create_model, f"local-dir:{located.folder}", pretrained=True)
    return from_timm(at_size(create, spec.image_size), spec.image_size)


def from_timm(
    network: Any, image_size: int | None = None, stored: dict[str, Any] | None = None
) -> Backbone:
    settings = resolve_model_data_config(network) | (stored or {})
    channels, *size = settings["input_size"]
    if channels not in (1, 3):
        raise InputError(
            f"This model takes images of {channels} channels, and uqtool reads files as grey or "
            "RGB. Pass the network and a DataLoader to uqtool.fit_head in Python."
        )
    for name in ("mean", "std"):
        if len(values := settings[name]) not in (1, channels):  # those of RGB, for other channels
            settings[name] = (sum(values) / len(values),) * channels
    settings["input_size"] = (channels, *([image_size] * 2 if image_size else size))
    transform = create_transform(**settings)
    preprocessor = ImagePreprocessor(
        settings={name: list(v) if isinstance(v, tuple) else v for name, v in settings.items()},
        transform=lambda images: {"pixel_values": torch.stack([transform(i) for i in images])},
        grey=channels == 1,
    )
    backbone = Backbone(
        network,
        preprocessor,
        lambda batch: network(batch["pixel_values"]),
        architecture=network.pretrained_cfg.get("architecture", type(network).__name__),
    )
    if network.num_classes > 0:
        backbone.require_head(*_labels(network))
    return backbone


def _from_file(spec: BackboneSpec) -> Backbone:
    network, stored, warnings = build(spec)
    backbone = from_timm(network, spec.image_size, stored)
    backbone.warnings += warnings
    used = backbone.preprocessor.settings
    if "mean" not in stored and ("." not in spec.model or used["input_size"][0] != 3):
        backbone.warnings.append(
            "The file of weights does not say how to prepare images, so timm's default for "
            f"{spec.model} is used: mean {used['mean']}, {used['interpolation']} resizing, crop "
            f"{used['crop_pct']}. For another, give MODEL with its tag, as in resnet50.tv_in1k."
        )
    return backbone


def _labels(network: Any) -> tuple[list[str] | None, list[list[str]] | None]:
    names = network.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        names = [names.get(str(i), names.get(i, f"LABEL_{i}")) for i in range(network.num_classes)]
    if names and len(names) == network.num_classes:
        return [str(name) for name in names], None
    if (subset := infer_imagenet_subset(network)) is None:
        return None, None
    info = ImageNetInfo(subset)
    indices = range(network.num_classes)
    return (
        [info.index_to_description(index) for index in indices],
        [[info.index_to_label_name(index)] for index in indices],
    )
