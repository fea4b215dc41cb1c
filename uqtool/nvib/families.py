"""The attention classes that NVIB can rewrite, and how to find them in a model."""

import re
from dataclasses import dataclass

from torch import nn
from transformers.pytorch_utils import Conv1D

from uqtool.errors import InputError
from uqtool.versions import private


@dataclass(frozen=True)
class Family:
    """Where an attention class keeps its parts, by attribute name."""

    projections: tuple[str, ...]  # query, key and value; or one name if a matrix holds all three
    head_dim: str = "head_dim"
    scaling: str = "scaling"
    rotary: bool = False
    timm: bool = False  # calls torch's kernel itself, not transformers' attention interface


_BERT = Family(("query", "key", "value"), head_dim="attention_head_size")
_PLAIN = Family(("q_proj", "k_proj", "v_proj"))
_LLAMA = Family(("q_proj", "k_proj", "v_proj"), rotary=True)

FAMILIES = {
    "BertSelfAttention": _BERT,
    "RobertaSelfAttention": _BERT,
    "XLMRobertaSelfAttention": _BERT,
    "DistilBertSelfAttention": Family(("q_lin", "k_lin", "v_lin"), head_dim="attention_head_size"),
    "ViTAttention": _PLAIN,
    "Dinov2Attention": _PLAIN,
    "BartAttention": _PLAIN,
    "MarianAttention": _PLAIN,
    "T5Attention": Family(("q", "k", "v"), head_dim="key_value_proj_dim"),
    "GPT2Attention": Family(("c_attn",)),
    "LlamaAttention": _LLAMA,
    "MistralAttention": _LLAMA,
    "Qwen2Attention": _LLAMA,
    "Attention": Family(("qkv",), scaling="scale", timm=True),
}

_SUPPORTED = (
    "BERT, RoBERTa, XLM-RoBERTa, DistilBERT, ViT, DINOv2, BART, Marian, T5, GPT-2, Llama, "
    "Mistral, Qwen2 or a timm ViT"
)
_CROSS_PATH = re.compile(r"\.(encoder_attn|EncDecAttention)$")


def find_attention(model: nn.Module) -> list[tuple[str, nn.Module, Family]]:
    """Return the group, module and family of every attention layer, or refuse the model."""
    found = []
    for path, module in model.named_modules():
        # Some families wrap the layer that does the work in others with a like name.
        if not _is_attention(module) or sum(map(_is_attention, module.modules())) > 1:
            continue
        if obstacle := _obstacle(model, module):
            raise InputError(f"NVIB cannot rewrite {type(model).__name__}: {path} {obstacle}.")
        causal = getattr(module, "is_causal", False)
        group = "cross" if _CROSS_PATH.search(path) else "decoder" if causal else "encoder"
        found.append((group, module, FAMILIES[type(module).__name__]))
    if not found:
        raise InputError(
            f"NVIB cannot rewrite {type(model).__name__}: it has no known attention layer. "
            f"Use {_SUPPORTED}."
        )
    return found


def _is_attention(module: nn.Module) -> bool:
    return "Attention" in type(module).__name__


def _obstacle(model: nn.Module, module: nn.Module) -> str | None:
    kind = type(module)
    family = FAMILIES.get(kind.__name__)
    if family is None or not kind.__module__.startswith(
        "timm.layers." if family.timm else "transformers.models."
    ):
        return f"is an unknown {kind.__name__}. Use {_SUPPORTED}"
    if family.timm:
        bases = {base.__name__ for part in model.modules() for base in type(part).__mro__}
        if "VisionTransformer" not in bases:
            return f"is not part of a VisionTransformer. Use {_SUPPORTED}"
        if not isinstance(module.k_norm, nn.Identity):
            return "normalises its keys, so they are not linear in its input. Use a plain ViT"
    elif (kernel := private(module.config, "_attn_implementation")) not in (
        None,
        "sdpa",
        "eager",
    ):
        return f"runs {kernel}. Load the model with attn_implementation='sdpa'"
    if getattr(module, "is_cross_attention", False):
        return "is an added cross-attention. Use the model without add_cross_attention"
    for name in family.projections:
        if type(getattr(module, name, None)) not in (nn.Linear, Conv1D):
            return f"has no plain linear layer {name}. Merge any adapter, and do not quantise"
    return None
