"""transformers models for images, text and sound, with a trained head or without."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from uqtool.backbones.backbone import Backbone
from uqtool.backbones.depths import real_frames
from uqtool.backbones.last_layer import pool_tokens
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.loading.pretrained import (
    head_outputs,
    read_config,
    read_network,
    read_preprocessor,
)
from uqtool.backbones.loading.sentence import SentencePooling, follow_text_settings
from uqtool.backbones.preprocessing import Batch, Preprocessor, TextPreprocessor
from uqtool.backbones.spec import BackboneSpec, Runtime
from uqtool.errors import InputError
from uqtool.messages import listing
from uqtool.options.values import Modality, Pooling

CLASSIFIERS: dict[Modality, str] = {
    "image": "ForImageClassification",
    "text": "ForSequenceClassification",
    "audio": "ForAudioClassification",
}
IMAGE_TOWERS = ("clip_vision_model", "siglip_vision_model", "siglip2_vision_model")
GENERATORS = {"SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM", "CAUSAL_LM": "AutoModelForCausalLM"}

# What only pretraining needs, and stored constants. No user misses these.
SPARE = re.compile(
    r"(^|\.)(cls|lm_head|lm_predictions|mask_predictions|vocab_\w+|\w*pooler|quantizer"
    r"|project_(q|hid)|proj_out|(generator|discriminator)_\w+|mask_token|masked_spec_embed|lm_loss"
    r"|predictions|final_logits_bias|position_ids|inv_freq|masked_bias|attn\.bias|text_model"
    r"|text_projection|logit_(scale|bias))(\.|$)|^head\.(dense|norm)\."
)
WEIGHT_FILES = (".pkl", ".joblib", ".pt", ".pth", ".bin", ".safetensors")
TRAINER_FILES = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|(pytorch|openvino|adapter)_model|model\b"
    r"|consolidated).*"
)


def load_transformers(spec: BackboneSpec, located: ModelFiles, runtime: Runtime) -> Backbone:
    config = read_config(located, runtime)
    warnings = []
    if getattr(config, "auto_map", None) and not runtime.trust_remote_code:
        warnings.append(
            f"The model brings its own code, but transformers' {config.model_type} was run. "
            "If the two differ and you trust that code, pass --trust-remote-code."
        )
    if (kind := _classifier_class(config, located)) and spec.pooling is None:
        network, missing = read_network(kind, located, runtime, config)
        if not missing:
            backbone = classifier(network, _classifier_inputs(spec, located, runtime, network))
            backbone.warnings += warnings + unused_weights(network, located)
            return backbone
        warnings.append(
            f"The model's files lack {listing(sorted(missing), 4)}, so it has no trained head. "
            "Its pooled tokens are used instead."
        )
    if not (kind and located.base):  # an adapter's weights are named as in its own class
        kind = _headless_class(config, located)
    if getattr(config, "mask_ratio", 0):
        config.mask_ratio = 0.0  # a masked autoencoder hides random patches even in eval mode
    network, missing = read_network(kind, located, runtime, config)
    preprocessor = read_preprocessor(spec, located, runtime, network)
    sentence = None
    if located.json("modules.json") and isinstance(preprocessor, TextPreprocessor):
        follow_text_settings(spec, located, preprocessor)
        sentence = SentencePooling(located, spec.loader) if spec.pooling is None else None
    backbone = headless(network, preprocessor, located.modality, spec.pooling, sentence)
    _refuse_random_features(backbone, network, missing)
    backbone.warnings += warnings + ([] if spec.pooling else unused_weights(network, located))
    return backbone


def classifier(network: Any, preprocessor: Preprocessor) -> Backbone:
    call = _caller(network)
    name, config = type(network).__name__, network.config

    def run(batch: Batch) -> Tensor:
        output = call(batch)
        return output.logits if hasattr(output, "logits") else output[0]  # as PP-LCNet has them

    backbone = Backbone(network, preprocessor, run, architecture=name)
    if config.is_encoder_decoder and isinstance(preprocessor, TextPreprocessor):
        backbone.counted_token = getattr(config, "eos_token_id", None)
    names = config.id2label or {}  # PVT may have only their number
    labels = [str(names.get(i, f"LABEL_{i}")) for i in range(config.num_labels)]
    backbone.require_head(labels, None, getattr(config, "problem_type", None))
    return backbone


def headless(
    network: Any,
    preprocessor: Preprocessor,
    modality: Modality,
    pooling: Pooling | None = None,
    sentence: SentencePooling | None = None,
) -> Backbone:
    name = type(network).__name__
    tower, projection = _tower(network, modality)
    call = _caller(tower)
    has_class_token = any(
        parameter.endswith(("cls_token", "class_embedding"))
        for parameter, _ in tower.named_parameters()
    )
    mode = pooling or ("cls" if has_class_token and modality == "image" else "mean")
    # A contrastive model is trained on its projection, and a convolutional one pools for itself.
    has_text_side = hasattr(network, "text_model") and tower is not network
    contrastive = pooling is None and (has_text_side or network.config.model_type in IMAGE_TOWERS)

    def run(batch: Batch) -> Tensor:
        output = call(batch, **(sentence.arguments if sentence else {}))
        if contrastive:
            return projection(output.pooler_output)
        if sentence is not None:
            return sentence(output, batch["attention_mask"])
        hidden = output.last_hidden_state
        if hidden.dim() == 4:
            pooled = getattr(output, "pooler_output", None)
            if pooled is not None and pooling is None:
                return pooled.flatten(1)
            hidden = hidden.flatten(2).transpose(1, 2)
        mask = batch.get("attention_mask")
        if modality == "audio" and mask is not None:
            mask = real_frames(mask, hidden)
        return pool_tokens(hidden, mask, mode)

    words = "the image embedding" if contrastive else sentence or f"{mode} pooling (--pooling)"
    backbone = Backbone(tower, preprocessor, run, architecture=name, pooled=str(words))
    backbone.after = nn.ModuleList([projection, sentence or nn.Identity()])  # to move with it
    backbone.after.to(next(tower.parameters()))
    return backbone


def _classifier_class(config: Any, located: ModelFiles) -> Any:
    auto = getattr(transformers, f"AutoModel{CLASSIFIERS[located.modality]}")
    if located.base is not None:
        if own_labels := located.json("config.json").get("id2label"):
            config.id2label = {int(index): label for index, label in own_labels.items()}
        if (outputs := head_outputs(located)) and outputs != config.num_labels:
            config.num_labels = outputs
        if outputs or located.json("adapter_config.json").get("task_type") == "SEQ_CLS":
            return auto
    for name in config.architectures or ():
        if any(ending in name for ending in CLASSIFIERS.values()):
            # By name, since a distilled model's class is not the automatic one.
            return auto if "auto_map" in config.to_dict() else getattr(transformers, name, auto)
    return None


def _classifier_inputs(
    spec: BackboneSpec, located: ModelFiles, runtime: Runtime, network: Any
) -> Preprocessor:
    config = network.config.get_text_config()
    had_padding = getattr(config, "pad_token_id", None) is not None
    preprocessor = read_preprocessor(spec, located, runtime, network)
    if isinstance(preprocessor, TextPreprocessor) and not had_padding:
        closing = preprocessor(preprocessor.probes()[:1])["input_ids"][0, -1]
        if closing == config.pad_token_id:
            config.pad_token_id = -1  # it was trained on that token, and must not start to skip it
    return preprocessor


def _headless_class(config: Any, located: ModelFiles) -> Any:
    adapter = located.json("adapter_config.json")
    trained_on = (adapter.get("auto_mapping") or {}).get("base_model_class")
    # The automatic class would add a decoder to T5's encoder, and drop CLIP's projection.
    parts = [
        n for n in config.architectures or () if n.endswith(("EncoderModel", "WithProjection"))
    ]
    name = GENERATORS.get(adapter.get("task_type")) or trained_on or next(iter(parts), "AutoModel")
    return getattr(transformers, name, transformers.AutoModel)


def _tower(network: Any, modality: Modality) -> tuple[Any, nn.Module]:
    """Return the part of the network that reads the input, and its projection if it has one."""
    if modality == "image" and hasattr(network, "vision_model"):
        return network.vision_model, getattr(network, "visual_projection", nn.Identity())
    if network.config.is_encoder_decoder and modality != "image":
        return network.get_encoder(), nn.Identity()
    body = network.base_model  # of a wrapped timm model, it takes other arguments
    return body if isinstance(body, transformers.PreTrainedModel) else network, nn.Identity()


def _caller(network: Any) -> Callable[..., Any]:
    accepted = inspect.signature(network.forward).parameters
    wanted = {"interpolate_pos_encoding": True, "use_cache": False}
    extra = {name: value for name, value in wanted.items() if name in accepted}
    optional = ("token_type_ids", "attention_mask", "pixel_mask")

    def call(batch: Batch, **more: Any) -> Any:
        inputs = {k: v for k, v in batch.items() if k in accepted or k not in optional}
        return network(**inputs, **extra, **more)

    return call


def _refuse_random_features(backbone: Backbone, network: nn.Module, missing: set[str]) -> None:
    """A weight that the files lacked is random. It is harmless only if no feature depends on it."""
    random = {name: each for name, each in network.named_parameters() if name in missing}
    if not random:
        return
    for parameter in random.values():
        parameter.requires_grad_(True)
    with torch.enable_grad():
        features = backbone.run(backbone.probe_batch())
    network.requires_grad_(False)
    if features.requires_grad:
        raise InputError(
            f"The model's files lack {listing(sorted(random), 5)}, so its features would be "
            "random. Save the whole model again, with the config.json that belongs to it."
        )


def unused_weights(network: Any, located: ModelFiles) -> list[str]:
    """Return a warning, if one is due."""
    names = [name for name in network.unused_weights if not SPARE.search(name)]
    # A decoder is spare, unless it is the whole model, as in OPT.
    if network.config.is_encoder_decoder or not hasattr(network.base_model, "decoder"):
        names = [name for name in names if "decoder" not in name.split(".")]
    files = {
        file.name
        for file in located.folder.iterdir()
        if file.suffix in WEIGHT_FILES and not TRAINER_FILES.fullmatch(file.name)
    }
    if (located.folder / "config_setfit.json").exists():  # from the Hub, no pickle is fetched
        files.add("model_head.pkl")
    if not (unused := [*sorted(files), *names]):
        return []
    return [
        f"The model's trained weights in {listing(unused, 4)} are not used, so no figure here is "
        "of the model with them. To include a head of your own, pass the whole module to "
        "uqtool.fit_head."
    ]
