"""Small random checkpoints of every architecture, saved as their libraries save real ones."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import tokenizers
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from benchmarks.sweep_configs import VOCABULARY, shrunk_config

CLASSES = 5
SMALL_IMAGES = (3, 96, 96)
MANY_PARAMETERS = 10**8
ARCHITECTURES = {
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "text": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "audio": modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
}
SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
WORDS = ["the", "cat", "sat", "on", "mat", "and", "then", "dog", "ran", "to", "old", "red", "a"]


@dataclass(frozen=True)
class Saved:
    member: str
    rows: list[Any]
    logits: Tensor  # from the library's own calls, a row at a time


def cases() -> Iterator[tuple[str, str]]:
    """Yield each group with a timm family, or with a transformers `model type:class`."""
    for family in timm.list_modules():
        if timm.list_models(module=family):
            yield "timm", family
    for group, table in ARCHITECTURES.items():
        for kind, names in table.items():
            for name in [names] if isinstance(names, str) else names:
                yield group, f"{kind}:{name}"


@torch.no_grad()
def save(group: str, case: str, folder: Path) -> Saved:
    """Write `folder/classifier`, and for transformers the model without its head as well."""
    torch.manual_seed(0)
    if group == "timm":
        return _save_timm_family(case, folder / "classifier")
    kind, name = case.split(":")
    config = shrunk_config(kind, name, CLASSES)
    network = getattr(transformers, name)(config).eval()
    processor, prepare, rows = _processor(group, config)
    _enliven(network, (lambda: network(**prepare(rows))) if group == "image" else None)
    network.save_pretrained(folder / "classifier")
    processor.save_pretrained(folder / "classifier")
    if network.base_model is not network and hasattr(network.base_model, "save_pretrained"):
        network.base_model.save_pretrained(folder / "base")
        processor.save_pretrained(folder / "base")
    # The folder is what counts, and some models do not come back from it quite as they were.
    network = type(network).from_pretrained(folder / "classifier")
    if group == "text":  # some model types put their own class in place of the saved tokenizer's
        prepare = partial(
            transformers.AutoTokenizer.from_pretrained(folder / "classifier"), return_tensors="pt"
        )
    outputs = [network(**prepare([row])) for row in rows]
    return Saved(name, rows, torch.cat([each.get("logits", each[0]) for each in outputs]))


def _save_timm_family(family: str, folder: Path) -> Saved:
    member, parameters = _smallest_member(family)
    known = timm.models.get_pretrained_cfg(member)
    small = {"input_size": max(SMALL_IMAGES, (known and known.min_input_size) or ())}
    for options in [{"depth": 2}, {}] if parameters > MANY_PARAMETERS else [{}]:
        with contextlib.suppress(RuntimeError, AssertionError, ValueError, TypeError):
            return _save_timm(member, folder, pretrained_cfg_overlay=small, **options)
    return _save_timm(member, folder)  # it runs only at its own size


def _save_timm(member: str, folder: Path, **options: Any) -> Saved:
    network: Any = timm.create_model(member, num_classes=CLASSES, **options).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    rows = _images()
    pixels = torch.stack([transform(image) for image in rows])
    _enliven(network, lambda: network(pixels))
    logits = torch.cat([network(each[None]) for each in pixels])
    drift = (network(pixels) - logits).abs().max() / (logits - logits[0]).abs().max()
    assert drift < 1e-3, "these random weights blow rounding errors up"
    # timm's own saving fails on a layer that has two names, as in CoaT.
    state = {name: each.clone() for name, each in network.state_dict().items()}
    network.state_dict = lambda: state
    timm.models.save_for_hf(network, folder, safe_serialization=True)
    saved = json.loads((folder / "config.json").read_text())["pretrained_cfg"]
    assert saved["input_size"] == list(pixels.shape[1:]), "the model is tied to another size"
    return Saved(member, rows, logits)


def _smallest_member(family: str) -> tuple[str, float]:
    """Return the classifier with the fewest parameters, leaving out timm's own test models."""
    smallest, fewest, count = "", math.inf, 0

    def tally(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal count
        count += parameter.numel()
        if count >= fewest:
            raise OverflowError

    members = timm.list_models(module=family, exclude_filters="test_*")
    with nn.modules.module.register_module_parameter_registration_hook(tally):
        for member in sorted(
            members, key=lambda name: not any(s in name for s in ("tiny", "nano"))
        ):
            count = 0
            with contextlib.suppress(OverflowError), torch.device("meta"):
                if timm.create_model(member, num_classes=CLASSES).num_classes:
                    smallest, fewest = member, count
    return smallest, fewest


def _enliven(network: nn.Module, run: Callable[[], object] | None) -> None:
    """Make the logits depend on the input: fresh models have zeroed and barely scaled layers."""
    for name, parameter in network.named_parameters():
        if not parameter.is_floating_point() or not parameter.requires_grad:  # such as sinusoids
            continue
        if parameter.dim() == 1 and name.endswith("weight") and parameter.abs().max() < 0.15:
            parameter.fill_(0.3)
        elif parameter.dim() == 1 and "bias" in name:
            parameter.add_(0.02 * torch.randn_like(parameter))
        elif parameter.dim() > 1 and name.endswith("weight"):
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        elif parameter.abs().max() < 1e-3:  # a layer scale
            parameter.normal_(0, 0.1)
    norms = [
        each for each in network.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)
    ]
    if norms and run is not None:
        with contextlib.ExitStack() as hooks:
            for norm in norms:
                hooks.enter_context(norm.register_forward_pre_hook(_fit_statistics))
            run()


def _fit_statistics(norm: Any, arguments: tuple[Tensor]) -> None:
    variance, mean = torch.var_mean(arguments[0].transpose(0, 1).flatten(1), dim=1)
    norm.running_mean.copy_(mean)
    # Three pictures would leave some channels with almost no variance.
    norm.running_var.copy_(variance + 0.5 * variance.mean())


def _processor(group: str, config: Any) -> tuple[Any, Callable[[list[Any]], Any], list[Any]]:
    """Return the processor, the call of it, and rows of different sizes."""
    generator = np.random.default_rng(0)
    if group == "text":
        tokenizer = _tokenizer()
        # The longest comes first, since a short text changes BigBird's attention for good.
        texts = [" ".join(generator.choice(WORDS, length)) for length in (150, 21, 3)]
        return tokenizer, lambda rows: tokenizer(rows, return_tensors="pt"), texts
    if group == "audio":
        extractor = transformers.FEATURE_EXTRACTOR_MAPPING[type(config)]()
        if config.model_type == "wav2vec2-bert":  # it cannot read what its listed one makes
            extractor = transformers.SeamlessM4TFeatureExtractor()
        sounds = [
            (
                np.sin(np.arange(length) * pitch).astype(np.float32)
                + generator.normal(0, 0.1, length).astype(np.float32),
                16_000,
            )
            for length, pitch in ((8000, 0.05), (12_000, 0.3), (5000, 1.1))
        ]
        return (
            extractor,
            lambda rows: extractor(rows[0][0], sampling_rate=16_000, return_tensors="pt"),
            sounds,
        )
    processor = _image_processor(config)
    return processor, lambda rows: processor(images=rows, return_tensors="pt"), _images()


def _image_processor(config: Any) -> Any:
    if config.model_type == "timm_wrapper":
        return transformers.TimmWrapperImageProcessor(pretrained_cfg=config.pretrained_cfg)
    classes = transformers.IMAGE_PROCESSOR_MAPPING.get(type(config), {})
    # The automatic loader prefers torchvision's, whose resizing rounds differently from Pillow's.
    kind = classes.get("torchvision") or classes.get("pil") or transformers.ViTImageProcessor
    if config.model_type == "imagegpt":
        palette = np.random.default_rng(0).uniform(-1, 1, (VOCABULARY - 1, 3))
        return kind(clusters=palette, size={"height": 8, "width": 8})
    if config.model_type == "donut-swin":  # its own reads whole pages
        return kind(size={"height": 224, "width": 224})
    if config.model_type == "textnet":  # its own keeps each picture's shape, at 640 pixels
        return kind(size={"shortest_edge": 96}, do_center_crop=True, crop_size=96)
    if config.model_type == "efficientnet":
        return kind(size={"height": 128, "width": 128})
    return kind()


def _images() -> list[Image.Image]:
    generator = np.random.default_rng(1)
    return [
        Image.fromarray(generator.integers(256, size=(cells, cells, 3), dtype=np.uint8)).resize(
            size
        )
        for cells, size in ((2, (80, 60)), (7, (50, 90)), (30, (64, 64)))
    ]


def _tokenizer() -> Any:
    vocabulary = {word: index for index, word in enumerate([*SPECIAL.values(), *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL)
