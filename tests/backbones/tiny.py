"""Tiny random checkpoints, saved as their libraries save real ones, and rows for them."""

import json

import numpy as np
import timm
import tokenizers
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

from uqtool.backbones.extractor import Extractor, pinned
from uqtool.backbones.spec import LOADER, BackboneSpec, Runtime
from uqtool.data.inputs import items_in_memory

TEXTS = ["the cat sat on the mat", "a dog", "the old red dog ran to the barn and then sat"]
SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
WORDS = sorted({word for text in TEXTS for word in text.split()})

_TOKENS = {"vocab_size": 32, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
SIZE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = _TOKENS | SIZE | {"intermediate_size": 24, "max_position_embeddings": 34}
VISION = SIZE | {"intermediate_size": 24, "image_size": 16, "patch_size": 8}
_SEQ2SEQ = _TOKENS | {
    "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24,
    "decoder_start_token_id": 0,
}  # fmt: skip
CONFIGS = {
    "bert": _TEXT,
    "roberta": _TEXT,
    "deberta-v2": _TEXT | {"pooler_hidden_size": 16},
    "fnet": _TEXT,
    "convbert": _TEXT | {"embedding_size": 16},
    "funnel": _TOKENS | {
        "d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 24, "block_sizes": [1, 1, 1],
        "architectures": ["FunnelModel"],
    },
    "canine": _TEXT | {"num_hash_buckets": 64, "local_transformer_stride": 8},
    "big_bird": _TEXT | {
        "max_position_embeddings": 64, "block_size": 4, "num_random_blocks": 1,
        "num_hidden_layers": 2,
    },
    "reformer": _TOKENS | {
        "hidden_size": 16, "attn_layers": ["lsh"], "axial_pos_embds": False, "num_buckets": 4,
        "feed_forward_size": 24, "lsh_attn_chunk_length": 24, "max_position_embeddings": 120,
    },
    "distilbert": _TOKENS | SIZE | {"hidden_dim": 24},
    "gpt2": _TOKENS | SIZE,
    "llama": _TEXT,
    "phi3": _TEXT,
    "opt": _TOKENS | SIZE | {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "rwkv": _TOKENS | {"hidden_size": 16, "num_hidden_layers": 2, "context_length": 34},
    "gemma3": {
        "text_config": _TEXT | {"head_dim": 8, "num_key_value_heads": 2, "num_hidden_layers": 2},
        "vision_config": VISION | {"num_hidden_layers": 4}, "mm_tokens_per_image": 4,
    },
    "llava": {
        "text_config": _TEXT | {"model_type": "llama", "num_hidden_layers": 2},
        "vision_config": VISION | {"model_type": "clip_vision_model", "num_hidden_layers": 4},
    },
    "xlnet": _TOKENS | {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 24},
    "bart": _SEQ2SEQ,
    "pegasus": _SEQ2SEQ,
    "t5": _TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2,
                     "decoder_start_token_id": 1},
    "vit": VISION,
    "vit_mae": VISION,
    "yolos": VISION | {"image_size": [16, 16], "num_hidden_layers": 2},
    "deit": VISION,
    "dinov2": VISION,
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "pp_lcnet": {"block_configs": [[[3, 16, 16, 1, False]]] * 5, "class_expand": 8},
    "pvt": {"image_size": 16, "num_encoder_blocks": 1, "depths": [1], "hidden_sizes": [16],
            "sequence_reduction_ratios": [1]},
    "clip": {"text_config": _TEXT, "vision_config": VISION, "projection_dim": 12},
    "siglip": {"text_config": _TEXT, "vision_config": VISION},
    "clip_vision_model": VISION | {"projection_dim": 12},
    "whisper": _SEQ2SEQ | {"begin_suppress_tokens": None, "classifier_proj_size": 8},
    "wav2vec2": SIZE | {
        "intermediate_size": 24, "conv_dim": [8, 8], "conv_kernel": [40, 16],
        "conv_stride": [20, 8], "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2,
    },
}  # fmt: skip


def tokenizer(template="<s> $A </s>", pad="<pad>", more=(), **options):
    vocabulary = {word: index for index, word in enumerate([*SPECIAL.values(), *WORDS, *more])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, pair=f"{template} $B:1 </s>:1", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    special = SPECIAL | {"pad_token": pad}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special, **options)


def image_processor(**options):
    return transformers.ViTImageProcessor(**{"size": {"height": 16, "width": 16}} | options)


def randomise(network):
    """Fresh models have zeroed biases and heads, which would hide mistakes."""
    with torch.no_grad():
        for parameter in network.parameters():
            spread = 0.1 if parameter.dim() < 2 else parameter[0].numel() ** -0.5
            parameter.mul_(parameter.dim() < 2).add_(spread * torch.randn_like(parameter))
    return network.eval().requires_grad_(False)


def save(folder, kind, task="ForSequenceClassification", processor=None, **settings):
    """Save a transformers model and return it. `task` ends an Auto class's name, or is a class."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | {"num_labels": 3} | settings)
    build = getattr(transformers, f"AutoModel{task}").from_config if isinstance(task, str) else task
    network = randomise(build(config))
    network.save_pretrained(folder)
    (processor or tokenizer()).save_pretrained(folder)
    return network


def save_deep_resnet(folder):
    """Its last layer is too narrow to say where in an image anything is."""
    shape = {"hidden_sizes": [8, 8, 4], "depths": [2, 2, 1], "layer_type": "basic"}
    processor = image_processor(size={"height": 64, "width": 64})
    return save(folder, "resnet", "ForImageClassification", processor, **shape)


def timm_model(name, **options):
    torch.manual_seed(0)
    network = randomise(timm.create_model(name, **{"num_classes": 3} | options))
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # or the input fades out in a deep network
            layer.running_var.fill_(0.4)
    return network


def save_timm(folder, name="test_resnet", **options):
    network = timm_model(name, **options)
    timm.models.save_for_hf(network, folder, model_args=options, safe_serialization=True)
    return network


def save_small_timm(folder, name="test_resnet", **options):
    """It takes images of 64 pixels a side."""
    small = {"input_size": (3, 64, 64)}
    return save_timm(folder, name, **{"pretrained_cfg_overlay": small} | options)


def timm_pixels(network, rows):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return torch.stack([transform(image) for image in rows])


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def images(count=3):
    noise = np.random.default_rng(0).integers(256, size=(count, 4, 4, 3), dtype=np.uint8)
    return [Image.fromarray(each).resize((40 + 9 * i, 48)) for i, each in enumerate(noise)]


def extractor(model, runtime=None, **options):
    runtime = runtime or Runtime()
    return Extractor(
        *pinned(BackboneSpec(model=str(model), **{"loader": LOADER} | options), runtime), runtime
    )


def features(model, rows, **options):
    return model.features(items_in_memory(rows, model.located.modality), "rows", **options).last


def logits(model, rows):
    """Return the features times the stored head."""
    head = model.info.own_head
    return features(model, rows) @ head.weight.T + head.bias


def outputs_alone(network, texts=TEXTS, encode=None):
    """Return the library's output for each text or pair, with no padding."""
    encode = encode or tokenizer()
    rows = [(text,) if isinstance(text, str) else text for text in texts]
    return [network(**encode(*row, return_tensors="pt")) for row in rows]


def logits_alone(network, texts=TEXTS, encode=None):
    return torch.cat([each.logits for each in outputs_alone(network, texts, encode)])


def assert_same(found, expected):
    assert (expected - expected[0]).abs().max() > 1e-3, "the rows do not differ, so prove nothing"
    assert_close(found, expected, atol=2e-5, rtol=1e-4)
