"""sentence-transformers folders: the pooling, dense and normalising steps that they list."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import getitem
from typing import Any, NoReturn

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from uqtool.backbones.last_layer import pool_tokens
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.preprocessing import TextPreprocessor, render
from uqtool.backbones.spec import BackboneSpec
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
OUTPUTS = ("last_hidden_state", "hidden_states", "pooler_output")
ACTIVATIONS = {each.__name__: each for each in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)}


class Normalise(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=1)


class SentencePooling(nn.Module):
    def __init__(self, located: ModelFiles, loader: int) -> None:
        super().__init__()
        self.modes: list[str] = []
        self.steps = nn.Sequential()
        self.path, self.width = ["last_hidden_state"], None
        if loader > 1:
            self.path = _output_path(located)
            self.width = located.json("config_sentence_transformers.json").get("truncate_dim")
        self.arguments = {"output_hidden_states": True} if "hidden_states" in self.path else {}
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
                _cannot_follow(located, module["type"])

    def forward(self, output: Any, mask: Tensor) -> Tensor:
        tokens = reduce(getitem, self.path, output)
        pooled = [pool_tokens(tokens, mask, mode) for mode in self.modes] or [tokens]
        return self.steps(torch.cat(pooled, dim=1).to(tokens.dtype))[:, : self.width]

    def __str__(self) -> str:
        steps = [type(step).__name__.lower() for step in self.steps]
        first = f"{' and '.join(self.modes)} pooling" if self.modes else self.path[0]
        return ", ".join([first, *steps]) + (f", cut to {self.width}" if self.width else "")


def prompt(located: ModelFiles) -> str:
    config = located.json("config_sentence_transformers.json")
    return config.get("prompts", {}).get(config.get("default_prompt_name"), "")


def follow_text_settings(
    spec: BackboneSpec, located: ModelFiles, preprocessor: TextPreprocessor
) -> None:
    config = located.json("sentence_bert_config.json")
    preprocessor.prefix = prompt(located)
    preprocessor.lower_case = config.get("do_lower_case", False)
    length = config.get("max_seq_length")
    if spec.loader > 1:
        given = config.get("processing_kwargs") or {}
        text = given.get("common", {}) | given.get("text", {})
        length = text.pop("max_length", length)
        if others := [*text.keys() - {"padding", "truncation"}, *given.get("chat_template", ())]:
            _cannot_follow(located, f"processing_kwargs with {others[0]}")
        if message := config.get("modality_config", {}).get("message"):
            preprocessor.template = partial(_as_chat, preprocessor, message.get("format"))
    if length and spec.max_length is None:
        preprocessor.max_length = preprocessor.settings["max_length"] = length


def _output_path(located: ModelFiles) -> list[Any]:
    modalities = located.json("sentence_bert_config.json").get("modality_config") or {}
    if not (entry := modalities.get("message") or modalities.get("text")):
        return ["last_hidden_state"]
    path = entry["method_output_name"]
    path = [path] if isinstance(path, str) else path
    if entry["method"] != "forward" or not path or path[0] not in OUTPUTS:
        _cannot_follow(located, f"a modality_config of {entry['method']} and {path}")
    return path


def _as_chat(preprocessor: TextPreprocessor, form: str | None, texts: Sequence[str]) -> str:
    """The prompt is a system message, and a pair is a query and a document."""
    roles = ["user"] if len(texts) == 1 else ["query", "document"]
    system = [("system", preprocessor.prefix)] if preprocessor.prefix else []
    said = [*system, *zip(roles, texts, strict=True)]
    return render(preprocessor.tokenizer, said, in_parts=form == "structured")


def _cannot_follow(located: ModelFiles, what: str) -> NoReturn:
    raise InputError(
        f"{located.folder} lists a step that uqtool cannot follow: {what}. Compute its embeddings "
        "with sentence-transformers, and give those as --data."
    )


def _modes(config: dict[str, Any]) -> list[str]:
    named = config.get("pooling_mode")
    if named is None:
        return [ours for flag, _, ours in POOLING_MODES if config.get(flag)] or ["mean"]
    ours_by_name = {name: ours for _, name, ours in POOLING_MODES}
    return [ours_by_name[name] for name in ([named] if isinstance(named, str) else named)]


def _dense(located: ModelFiles, path: str, config: dict[str, Any]) -> nn.Sequential:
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
        load_file(file)
        if file.suffix == ".safetensors"
        else torch.load(file, map_location="cpu", weights_only=True)
    )
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    linear.load_state_dict({name.removeprefix("linear."): value for name, value in state.items()})
    return nn.Sequential(linear.requires_grad_(False), ACTIVATIONS[activation]())
