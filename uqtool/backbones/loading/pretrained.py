"""Reading transformers folders: weights with what they lack, tokenizers and processors."""

from typing import Any

import torch
import transformers

from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.preprocessing import (
    LONGEST_SOUND,
    ImagePreprocessor,
    Preprocessor,
    SoundPreprocessor,
    TextPreprocessor,
)
from uqtool.backbones.spec import BackboneSpec, Runtime
from uqtool.errors import InputError
from uqtool.messages import listing

FALLBACK_LENGTH = 512  # tokens, for a model that states no limit
LARGEST_ON_THE_HOST = 2**31  # bytes of weights
FEWEST_WORDS = 4  # as DNA has
UNSET_LENGTH = 10**6  # tokenizers write 1e30 for no limit

HEAD_NAMES = ("classifier", "score", "out_proj")
PREFIX = "base_model.model."


def read_model(
    auto_class: str, spec: BackboneSpec, located: ModelFiles, runtime: Runtime
) -> tuple[Any, Preprocessor, set[str]]:
    """Return the network, its preprocessor, and the names of the weights that its files lack."""
    config = read_config(located, runtime)
    network, missing = read_network(getattr(transformers, auto_class), located, runtime, config)
    return network, read_preprocessor(spec, located, runtime, network), missing


def read_config(located: ModelFiles, runtime: Runtime) -> Any:
    # Its report of missing weights is replaced by ours, which says what follows from them.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source = located.base or located
    stored = source.json("config.json")
    known = stored.get("model_type") in transformers.CONFIG_MAPPING
    if "auto_map" in stored and not known and not runtime.trust_remote_code:
        raise InputError(
            f"{source.folder} brings its own Python code. If you have read and trust it, pass "
            "--trust-remote-code."
        )
    return transformers.AutoConfig.from_pretrained(
        source.folder, trust_remote_code=runtime.trust_remote_code
    )


def read_network(
    kind: Any, located: ModelFiles, runtime: Runtime, config: Any
) -> tuple[Any, set[str]]:
    """Return the network, and the names of the weights that its files did not supply."""
    is_auto = kind.__name__.startswith("Auto")
    source = located.base or located
    # A small model waits in float32 on the CPU, where it can be examined most exactly.
    is_large = sum(each.stat().st_size for each in source.weights) > LARGEST_ON_THE_HOST
    placement: dict[str, Any] = {"dtype": torch.float32}
    if is_large or getattr(config, "quantization_config", None):
        placement = {"dtype": getattr(torch, runtime.dtype), "device_map": runtime.device}
    network, information = kind.from_pretrained(
        source.folder,
        config=config,
        **placement,
        use_kernels=False,  # or transformers would fetch code from the Hub for a GPU
        output_loading_info=True,
        use_safetensors=any(
            each.parent == source.folder and each.suffix == ".safetensors"
            for each in source.weights
        ),
        ignore_mismatched_sizes=True,
        **({"trust_remote_code": runtime.trust_remote_code} if is_auto else {}),
    )
    missing = {*information["missing_keys"], *(key for key, *_ in information["mismatched_keys"])}
    network.unused_weights = sorted(information["unexpected_keys"])
    if located.base is not None:
        network, missing = merge_adapter(network, missing, located)
    # After one short text, BigBird gives up its sparse attention for good.
    for body in [each for each in network.modules() if hasattr(each, "set_attention_type")][:1]:
        attention = body.attention_type
        body.register_forward_pre_hook(lambda x, _, kind=attention: x.set_attention_type(kind))
    return network.eval().requires_grad_(False), missing


def read_preprocessor(
    spec: BackboneSpec, located: ModelFiles, runtime: Runtime, network: Any
) -> Preprocessor:
    brings_own = any(f.name.startswith(("tokenizer", "preprocessor")) for f in located.settings)
    folder = (located if brings_own or located.base is None else located.base).folder
    trust: dict[str, Any] = {"trust_remote_code": runtime.trust_remote_code}
    if located.modality == "image":
        processor = transformers.AutoImageProcessor.from_pretrained(folder, **trust)
        return image_preprocessor(processor, network, spec.image_size)
    if located.modality == "audio":
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, **trust)
        settings = {"sampling_rate": extractor.sampling_rate, "longest_seconds": LONGEST_SOUND}
        return SoundPreprocessor(settings=settings, extractor=extractor)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **trust)
    # With no vocabulary file, transformers builds a tokenizer of the special tokens alone.
    if len(tokenizer) - len(tokenizer.get_added_vocab()) < FEWEST_WORDS:
        raise InputError(
            f"{folder} has no vocabulary for its tokenizer, so every word would be unknown. Copy "
            "in tokenizer.json or the vocabulary's files, or `save_pretrained` the tokenizer there."
        )
    return text_preprocessor(tokenizer, network, spec.max_length)


def image_preprocessor(processor: Any, network: Any, size: int | None) -> ImagePreprocessor:
    if size is not None:
        _resize(processor, size)
    described = processor.to_dict()
    return ImagePreprocessor(
        settings={name: value for name, value in described.items() if _is_plain(value)},
        transform=lambda images: processor(images=images, return_tensors="pt"),
        grey=getattr(network.config, "num_channels", 3) == 1,
    )


def text_preprocessor(tokenizer: Any, network: Any, max_length: int | None) -> TextPreprocessor:
    positions = _positions(network)
    if max_length is not None and max_length > (positions or max_length):
        raise InputError(f"--max-length {max_length} is too long: this model fits {positions}.")
    if max_length is not None and max_length <= tokenizer.num_special_tokens_to_add(pair=True):
        raise InputError(f"--max-length {max_length} leaves no room for text. Raise it.")
    stated = [n for n in (tokenizer.model_max_length, positions) if n and n < UNSET_LENGTH]
    max_length = max_length or min(stated, default=FALLBACK_LENGTH)
    if tokenizer.pad_token is None:  # any token will do: the mask tells padding from text
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    text_config = network.config.get_text_config()
    if getattr(text_config, "pad_token_id", None) is None:
        text_config.pad_token_id = tokenizer.pad_token_id
    return TextPreprocessor(
        settings={"tokenizer": type(tokenizer).__name__, "max_length": max_length},
        tokenizer=tokenizer,
        max_length=max_length,
    )


def _positions(network: Any) -> int | None:
    positions = getattr(network.config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    for name, layer in network.named_modules():
        # RoBERTa numbers its positions from after the padding index.
        if name.endswith("position_embeddings") and hasattr(layer, "padding_idx"):
            return positions - (0 if layer.padding_idx is None else layer.padding_idx + 1)
    return positions


def _resize(processor: Any, size: int) -> None:
    """Scale the processor's sizes alike, so that its crop keeps the same share of the picture."""
    sizes = {
        name: {key: value for key, value in dict(each).items() if value}
        for name in ("size", "crop_size")
        if (each := getattr(processor, name, None))
    }
    if not sizes:
        raise InputError(f"{type(processor).__name__} has no size to set. Leave --image-size out.")
    crops = getattr(processor, "do_center_crop", False) and "crop_size" in sizes
    factor = size / min(sizes["crop_size" if crops else "size"].values())
    for name, each in sizes.items():
        scaled = {key: round(value * factor) for key, value in each.items()}
        setattr(processor, name, type(getattr(processor, name))(**scaled))


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float)


def saved_shapes(located: ModelFiles) -> dict[str, tuple[int, ...]]:
    """Return the shape of each weight in the adapter, under its name in the base model."""
    weights = _peft().utils.load_peft_weights(str(located.folder), device="cpu")
    return {k.removeprefix(PREFIX): tuple(v.shape) for k, v in weights.items()}


def head_outputs(located: ModelFiles) -> int | None:
    """Return the size of the head that the adapter saved, which its base cannot know."""
    sizes = [
        shape[0]
        for name, shape in saved_shapes(located).items()
        if name.endswith(".weight") and name.split(".")[-2] in HEAD_NAMES
    ]
    return min(sizes, default=None)


def merge_adapter(network: Any, missing: set[str], located: ModelFiles) -> tuple[Any, set[str]]:
    """Return the merged network, and the weights that neither base nor adapter supplied."""
    peft = _peft()
    config = peft.PeftConfig.from_pretrained(str(located.folder))
    if config.is_prompt_learning:
        raise InputError(f"{located.folder} is a prompt adapter, which uqtool cannot merge.")
    saved = saved_shapes(located)
    missing = missing - saved.keys()
    if missing and (config.task_type == "SEQ_CLS" or head_outputs(located)):
        raise InputError(
            f"Neither the adapter {located.folder} nor its base holds {listing(sorted(missing))}, "
            "so they would be random. Add them to `modules_to_save`, and save the adapter again."
        )
    config.task_type = None  # the wrapper for a task would only add what was saved anyway
    own = set(network.state_dict())
    adapted = peft.PeftModel.from_pretrained(network, str(located.folder), config=config)
    # peft only warns of a weight that finds no layer, or of a layer that gets no weight.
    state = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    needed = {name.removeprefix(PREFIX) for name in state}
    stray = {name for name in saved.keys() - needed if name.replace(".base_layer", "") not in own}
    if unmatched := sorted(stray) or sorted(needed - saved.keys()):
        raise InputError(
            f"The weights of the adapter {located.folder} do not match the layers of "
            f"{type(network).__name__} ({listing(unmatched, 3)}). Merge it with "
            "`merge_and_unload`, and save the result."
        )
    return adapted.merge_and_unload(), missing


def _peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise InputError("Adapter folders need the peft package: pip install peft") from error
    return peft
