"""sentence-transformers folders: the pooling, dense and normalising steps that they list."""

from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from uqtool.backbones.loading.locate import Located
from uqtool.backbones.pooling import pool_tokens
from uqtool.backbones.preprocessing import TextPreprocessor
from uqtool.errors import InputError

# In the order in which the library joins them: its flag, its newer name, and ours.
POOLING_MODES = (
    ("pooling_mode_cls_token", "cls", "cls"),
    ("pooling_mode_max_tokens", "max", "max"),
    ("pooling_mode_mean_tokens", "mean", "mean"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean-sqrt-length"),
    ("pooling_mode_weightedmean_tokens", "weightedmean", "weighted-mean"),
    ("pooling_mode_lasttoken", "lasttoken", "last"),
)
ACTIVATIONS = {each.__name__: each for each in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)}


class Normalise(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=1)


class SentencePooling(nn.Module):
    def __init__(self, located: Located) -> None:
        super().__init__()
        self.modes: list[str] = []
        self.steps = nn.Sequential()
        for module in located.json("modules.json"):
            kind = module["type"].rpartition(".")[2]
            config = located.json(f"{module['path'] or '.'}/config.json")
            if kind == "Pooling" and (config.get("include_prompt", True) or not prompt(located)):
                self.modes = _modes(config)
            elif kind == "Dense":
                self.steps += _dense(located, module["path"], config)
            elif kind == "Normalize":
                self.steps.append(Normalise())
            elif kind != "Transformer" or module["path"]:
                raise InputError(
                    f"{located.folder} lists a step that uqtool cannot follow: {module['type']}. "
                    "Compute its embeddings with sentence-transformers, and give those as --data."
                )

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        pooled = torch.cat([pool_tokens(tokens, mask, mode) for mode in self.modes], dim=1)
        return self.steps(pooled.to(tokens.dtype))

    def __str__(self) -> str:
        steps = [type(step).__name__.lower() for step in self.steps]
        return ", ".join([f"{' and '.join(self.modes)} pooling", *steps])


def prompt(located: Located) -> str:
    config = located.json("config_sentence_transformers.json")
    return config.get("prompts", {}).get(config.get("default_prompt_name"), "")


def follow_text_settings(
    located: Located, preprocessor: TextPreprocessor, keep_length: bool
) -> None:
    config = located.json("sentence_bert_config.json")
    preprocessor.prefix = prompt(located)
    preprocessor.lower_case = config.get("do_lower_case", False)
    if config.get("max_seq_length") and not keep_length:
        preprocessor.max_length = preprocessor.settings["max_length"] = config["max_seq_length"]


def _modes(config: dict[str, Any]) -> list[str]:
    named = config.get("pooling_mode")
    if named is None:
        return [ours for flag, _, ours in POOLING_MODES if config.get(flag)] or ["mean"]
    ours_by_name = {name: ours for _, name, ours in POOLING_MODES}
    return [ours_by_name[name] for name in ([named] if isinstance(named, str) else named)]


def _dense(located: Located, path: str, config: dict[str, Any]) -> nn.Sequential:
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    reads_sentence = config.get("module_input_name", "sentence_embedding") == "sentence_embedding"
    if activation not in ACTIVATIONS or config.get("use_residual") or not reads_sentence:
        raise InputError(f"{located.folder / path}: uqtool cannot follow this dense step.")
    file = next((each for each in located.weights if each.parent == located.folder / path), None)
    if file is None:
        raise InputError(
            f"{located.folder / path} has no model.safetensors. If its weights are pickled and "
            "you trust their source, pass --allow-pickle."
        )
    state = (
        load_file(file) if file.suffix == ".safetensors" else torch.load(file, weights_only=True)
    )
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    linear.load_state_dict({name.removeprefix("linear."): value for name, value in state.items()})
    return nn.Sequential(linear.requires_grad_(False), ACTIVATIONS[activation]())
