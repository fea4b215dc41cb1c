"""timm models: from the Hub, from a folder, or an architecture with a file of weights."""

from collections.abc import Callable
from contextlib import suppress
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
from uqtool.backbones.loading.locate import Located
from uqtool.backbones.preprocessing import ImagePreprocessor
from uqtool.backbones.spec import BackboneSpec
from uqtool.errors import InputError


def load_timm(spec: BackboneSpec, located: Located) -> Backbone:
    if spec.weights is not None:
        return _from_file(spec.model, spec.weights, spec.image_size)
    create = partial(timm.create_model, f"local-dir:{located.folder}", pretrained=True)
    return from_timm(_at_size(create, spec.image_size), spec.image_size)


def from_timm(network: Any, image_size: int | None = None) -> Backbone:
    settings = resolve_model_data_config(network)
    channels, *size = settings["input_size"]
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


def _at_size(create: Callable[..., Any], image_size: int | None) -> Any:
    if image_size is not None:
        with suppress(TypeError):  # a convolutional network takes any size as it is
            return create(img_size=image_size)  # resamples position embeddings
    return create()


def _from_file(architecture: str, file: str, image_size: int | None) -> Backbone:
    if not timm.is_model(architecture):
        raise InputError(
            f"--weights needs a timm architecture as MODEL, such as resnet18, not {architecture}."
        )
    state = timm.models.load_state_dict(file)
    known = timm.models.get_pretrained_cfg(architecture)
    heads = (known.classifier if known else None) or ()
    head = state.get(f"{heads if isinstance(heads, str) else next(iter(heads), '')}.weight")
    classes = 0 if head is None else len(head)
    overlay = {"file": file, "num_classes": classes, "custom_load": False, "label_offset": 0}
    create = partial(
        timm.create_model,
        architecture,
        pretrained=True,
        pretrained_cfg_overlay=overlay,
        num_classes=classes,
    )
    network = _at_size(create, image_size)
    built = network.state_dict()
    resampled = [k for k in built.keys() & state.keys() if built[k].numel() != state[k].numel()]
    if resampled and image_size is None:
        raise InputError(
            f"{file} was not trained at the usual image size of {architecture}: its "
            f"{min(resampled)} has another shape. Pass the size it was trained at as --image-size."
        )
    backbone = from_timm(network, image_size)
    if "." not in architecture:
        used = backbone.preprocessor.settings
        backbone.warnings.append(
            f"A file of weights does not say how to prepare images, so timm's default for "
            f"{architecture} is used: mean {used['mean']}, {used['interpolation']} resizing, crop "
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
