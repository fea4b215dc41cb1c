"""A tiny random model of every family, and batches for it."""

import copy
from contextlib import contextmanager
from functools import cache, partial

import pandas as pd
import peft
import timm
import torch
import transformers
from transformers import AutoConfig

from uqtool.nvib import Setting, attach
from uqtool.nvib.parameters import NvibParameters

VOCABULARY, PAD, END = 40, 1, 2
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": END}
_SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _TOKENS | _SIZE | {"intermediate_size": 48}
_IMAGE = _SIZE | {"image_size": 16, "patch_size": 8}
_LLAMA = _TEXT | {"num_key_value_heads": 2}
_BART = _TOKENS | {
    "d_model": 32, "encoder_layers": 2, "decoder_layers": 3, "encoder_attention_heads": 4,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48,
    "decoder_start_token_id": 0, "forced_eos_token_id": None, "max_position_embeddings": 64,
}  # fmt: skip
_T5 = _TOKENS | {
    "d_model": 32, "d_kv": 4, "d_ff": 48, "num_layers": 3, "num_decoder_layers": 2,
    "num_heads": 4, "decoder_start_token_id": 0,
}  # fmt: skip
_YARN = {
    "rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8192,
}  # fmt: skip
_ENDS = {"cls_token_id": 0, "sep_token_id": END}
_TOWER = {"vision_config": _IMAGE | {"intermediate_size": 48}}
_WHISPER = {"num_mel_bins": 4, "max_source_positions": 6, "begin_suppress_tokens": None}
_WAV2VEC2 = {
    "intermediate_size": 48, "conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (6, 3),
    "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2,
}  # fmt: skip
_HYBRID = {"num_hidden_layers": 5, "layer_types": ["conv", "full_attention"] * 2 + ["conv"]}
_DEBERTA = _TEXT | {
    "relative_attention": True, "pos_att_type": ["c2p", "p2c"], "pooler_hidden_size": 32,
    "max_relative_positions": 4,
}  # fmt: skip
_EXPERTS = {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 5}
_LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 12, "q_lora_rank": 12, "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4, "v_head_dim": 8, "first_k_dense_replace": 2,
}  # fmt: skip
_TIMM = {
    "timm": timm.models.VisionTransformer,
    "timm-beit": partial(timm.models.Beit, use_rel_pos_bias=True),
    "timm-eva": partial(timm.models.Eva, use_rot_pos_emb=True),
}

CONFIGS = {
    "bert": ("SequenceClassification", _TEXT),
    "roberta": ("SequenceClassification", _TEXT),
    "xlm-roberta": ("SequenceClassification", _TEXT),
    "distilbert": ("SequenceClassification", _TOKENS | _SIZE | {"hidden_dim": 48}),
    "vit": ("ImageClassification", _IMAGE | {"intermediate_size": 48}),
    "dinov2": ("ImageClassification", _IMAGE),
    "timm": ("ImageClassification", None),
    "bart": ("Seq2SeqLM", _BART),
    "marian": ("Seq2SeqLM", _BART),
    "t5": ("Seq2SeqLM", _T5),
    "gpt2": ("CausalLM", _TOKENS | _SIZE | {"scale_attn_by_inverse_layer_idx": True}),
    "llama": ("CausalLM", _LLAMA),
    "mistral": ("CausalLM", _LLAMA | {"sliding_window": 5}),
    "qwen2": ("CausalLM", _LLAMA | {"rope_parameters": _YARN}),
    "albert": ("SequenceClassification", _TEXT | {"embedding_size": 16}),
    "electra": ("SequenceClassification", _TEXT | {"embedding_size": 16}),
    "modernbert": ("SequenceClassification", _TEXT | {"local_attention": 4} | _ENDS),
    "clip": ("ImageClassification", _TOWER),
    "siglip": ("ImageClassification", _TOWER),
    "deit": ("ImageClassification", _IMAGE | {"intermediate_size": 48}),
    "whisper": ("SpeechSeq2Seq", _BART | _WHISPER),
    "wav2vec2": ("AudioClassification", _SIZE | _WAV2VEC2),
    "mt5": ("Seq2SeqLM", _T5),
    "mbart": ("Seq2SeqLM", _BART),
    "pegasus": ("Seq2SeqLM", _BART),
    "gemma": ("CausalLM", _LLAMA | {"head_dim": 16}),
    "phi": ("CausalLM", _TEXT),  # rotates half of each head
    "phi3": ("CausalLM", _LLAMA),  # one matrix, with fewer keys than queries
    "gpt_neox": ("CausalLM", _TEXT),  # one matrix, ordered by head
    "qwen3": ("CausalLM", _LLAMA | {"head_dim": 8}),  # normalises each head's keys
    "gemma3_text": ("CausalLM", _LLAMA | {"head_dim": 8, "sliding_window": 5}),
    "olmo2": ("CausalLM", _LLAMA),  # normalises all heads' keys as one
    "lfm2": ("CausalLM", _LLAMA | _HYBRID),
    "mpnet": ("SequenceClassification", _TEXT),  # by hand, with a bias by distance
    "deberta": ("SequenceClassification", _DEBERTA),  # adds its values' bias itself
    "deberta-v2": ("SequenceClassification", _DEBERTA | {"share_att_key": True}),
    "bloom": ("CausalLM", _TOKENS | _SIZE),  # ALiBi, counted from the first key
    "mpt": ("CausalLM", _TOKENS | {"d_model": 32, "n_layers": 2, "n_heads": 4}),  # from the last
    "gptj": ("CausalLM", _TOKENS | _SIZE | {"rotary_dim": 4}),
    "gemma2": ("CausalLM", _LLAMA | {"head_dim": 8, "attn_logit_softcapping": 2.0}),
    "gpt_oss": ("CausalLM", _LLAMA | _EXPERTS),  # sinks
    "deepseek_v3": ("CausalLM", _TEXT | _LATENT),
    "falcon": ("CausalLM", _TOKENS | _SIZE),  # linear layers of its own class
    "timm-beit": ("ImageClassification", None),  # multiplies by a weight itself
    "timm-eva": ("ImageClassification", None),
    "lora": ("CausalLM", _LLAMA),  # with an unmerged adapter
}
FAMILIES = list(CONFIGS)
GENERATORS = [name for name, (task, _) in CONFIGS.items() if task.endswith("LM")]
# No fused kernel can serve these, so they take one route on every device.
DENSE = ("mpnet", "deberta", "deberta-v2", "bloom", "mpt", "gpt_oss", "deepseek_v3")
LENGTHS, TARGET_LENGTHS = (9, 4, 6), (3, 6, 1)


def build(family, task=None, **options):
    """Return a fresh copy of the family's model. Copying costs less than building."""
    model = copy.deepcopy(stock(family, task, **options))
    torch.manual_seed(0)
    return model


def stock(family, task=None, **options):
    """Return the family's model, which tests share and so must leave as it is."""
    return _built(family, task, **options)


@cache
def _built(family, task, **options):
    torch.manual_seed(0)
    if family in _TIMM:
        size = {"img_size": 16, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 4}
        model = _TIMM[family](**size, num_classes=3, **options)
    else:
        usual_task, config = CONFIGS[family]
        auto = getattr(transformers, f"AutoModelFor{task or usual_task}")
        # The automatic class cannot choose between DeiT's two classifiers.
        make = transformers.DeiTForImageClassification if family == "deit" else auto.from_config
        if family == "gpt_oss":  # whose grouped product takes no float64
            options = options | {"experts_implementation": "eager"}
        kind = "llama" if family == "lora" else family
        model = make(AutoConfig.for_model(kind, **config), **options)
        if family == "lora":
            model = peft.inject_adapter_in_model(
                peft.LoraConfig(r=2, target_modules=".*_proj"), model
            )
    # The stock initialisation has zero biases and near-uniform attention, which hide mistakes.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.normal_(0, 0.2)
    return model.double().eval()


def batch(family, rows=(0, 1, 2)):
    """Return some of three fixed rows, padded to their longest; on the left for decoders."""
    generator = torch.Generator().manual_seed(1)
    task = CONFIGS[family][0]
    if task == "ImageClassification":
        images = torch.randn(3, 3, 16, 16, generator=generator, dtype=torch.float64)
        return {"x" if family in _TIMM else "pixel_values": images[list(rows)]}
    if task == "AudioClassification":
        sounds = torch.randn(3, 80, generator=generator, dtype=torch.float64)
        return {"input_values": sounds[list(rows)]}

    def padded(lengths, value, side):
        texts = [torch.randint(3, VOCABULARY, (each,), generator=generator) for each in lengths]
        return torch.nn.utils.rnn.pad_sequence([texts[row] for row in rows], True, value, side)

    if task == "SpeechSeq2Seq":
        spectra = torch.randn(3, 4, 12, generator=generator, dtype=torch.float64)[list(rows)]
        return {"input_features": spectra, "labels": padded(TARGET_LENGTHS, -100, "right")}
    ids = padded(LENGTHS, PAD, "left" if task == "CausalLM" else "right")
    inputs = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
    if task == "CausalLM":
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    if task == "Seq2SeqLM":
        inputs["labels"] = padded(TARGET_LENGTHS, -100, "right")
    return inputs


def real_tokens(inputs, group):
    """Return the mask of a group's real queries, or a slice of everything for images."""
    if "labels" in inputs and group != "encoder":
        return inputs["labels"] != -100
    return inputs["attention_mask"].bool() if "attention_mask" in inputs else ...


@torch.no_grad()
def logits(model, inputs):
    """Return the logits (rows or real tokens, classes)."""
    output = model(**inputs)
    output = getattr(output, "logits", output)
    return output[real_tokens(inputs, "decoder")] if output.ndim == 3 else output


def by_group(mass):
    """Return the mean prior mass of each group's layers."""
    masses = pd.Series(mass.by_layer())
    return masses.groupby(lambda layer: layer.partition(".")[0]).mean().to_dict()


def generate(model, inputs, **options):
    prompt = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    return model.generate(
        **prompt, min_new_tokens=7, max_new_tokens=7, return_dict_in_generate=True,
        output_logits=True, **options,
    )  # fmt: skip


def regularised(family, prior_mass=0.2, tau_sigma=0.6, **options):
    model, nvib = copy.deepcopy(_at_identity(family, **options))
    nvib.taus = _taus(family, Setting(prior_mass, tau_sigma), **options)
    return model, nvib


@contextmanager
def borrowed(family, prior_mass=0.2, tau_sigma=0.6):
    """Yield what `regularised` returns, uncopied, to a test that changes only the taus."""
    model, nvib = _at_identity(family)
    with nvib.using(_taus(family, Setting(prior_mass, tau_sigma))):
        yield model, nvib


@cache
def _at_identity(family, **options):
    """Return an attached model with its prior. At identity it has no hooks, so copies are apart."""
    model, inputs = build(family, **options), batch(family)
    nvib = attach(model, lambda: model(**inputs))
    with nvib.estimate_prior():
        model(**inputs)
    return model, nvib


@cache
def _taus(family, setting, **options):
    model, nvib = _at_identity(family, **options)
    return nvib.solve(dict.fromkeys(nvib.groups, setting), lambda: model(**batch(family)))


def tune(family, model, nvib):
    """Move every number of the gradient fit at random, and return its parameters."""
    parameters = NvibParameters(nvib)
    torch.manual_seed(0)
    parameters.level(lambda: model(**batch(family)))
    with torch.no_grad():
        for group in parameters.parameter_groups():
            for values in group["params"]:
                values.normal_(0, 0.5)
        nvib.taus = parameters.settings()
    return parameters
