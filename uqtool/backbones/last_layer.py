"""Where a row's features come from: the input of a classifier's last layer, or pooled tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from uqtool.backbones.preprocessing import Batch

# A linear layer commutes with each of these, so a model may apply it before or after.
# A decoder whose texts close with its padding token reads the position before the last.
REDUCTIONS = ("whole", "mean", "last", "cls", "second-last")
CANDIDATES = 4  # of the last layers to have run


def pool_tokens(
    tokens: Tensor,  # (rows, positions, width)
    mask: Tensor | None,  # (rows, positions), 0 for padding; ignored if it is for other positions
    mode: str,
) -> Tensor:  # (rows, width)
    if mask is None or mask.shape != tokens.shape[:2]:
        mask = torch.ones(tokens.shape[:2], device=tokens.device)
    real = mask > 0
    rank = real.cumsum(dim=1) * real  # 1 for the first real token, 0 for padding
    if mode in ("cls", "last", "second-last"):
        position = real.int().argmax(dim=1) if mode == "cls" else rank.argmax(dim=1)
        if mode == "second-last":
            position = (position - 1).clamp_min(0)
        return tokens.gather(1, position[:, None, None].expand(-1, 1, tokens.shape[2]))[:, 0]
    if mode == "max":
        return tokens.masked_fill(~real[:, :, None], -torch.inf).amax(dim=1)
    weights = (rank if mode == "weighted-mean" else real).float()[:, :, None]
    total = (tokens.float().where(real[:, :, None], 0) * weights).sum(dim=1)
    count = weights.sum(dim=1)
    return total / (count.sqrt() if mode == "mean-sqrt-length" else count)


@dataclass(frozen=True)
class LastLayer:
    """The layer whose output is the logits, or two whose outputs are averaged."""

    names: tuple[str, ...]
    reduction: str

    def __str__(self) -> str:
        words = {"whole": "", "mean": " (mean over positions)", "cls": " (first position)"}
        reduced = words.get(self.reduction, f" ({self.reduction} position)")
        return f"the input of {' and '.join(self.names) or 'the module'}{reduced}"

    def features(self, network: nn.Module, inputs: Mapping[str, Tensor], batch: Batch) -> Tensor:
        parts = [
            _reduce(network.get_submodule(name), inputs[name], self.reduction, batch)
            for name in self.names
        ]
        return torch.cat(parts, dim=1)

    def weights(self, network: nn.Module) -> tuple[Tensor, Tensor]:  # (outputs, width), (outputs,)
        layers: list[Any] = [network.get_submodule(name) for name in self.names]
        weight = torch.cat([layer.weight.detach().flatten(1) for layer in layers], dim=1).float()
        bias = sum((x.bias.detach() for x in layers if x.bias is not None), 0 * weight[:, 0])
        return weight / len(layers), bias / len(layers)

    def error(self, network: nn.Module, features: Tensor, logits: Tensor) -> float:
        """Return how far the features miss the logits, relative to their part in the logits."""
        weight, bias = self.weights(network)
        rebuilt = features.float() @ weight.T
        rounding = 1e-3 * logits.abs().max()
        return float(
            (rebuilt + bias - logits).abs().max() / (rebuilt.abs().max() + rounding + 1e-30)
        )


@contextmanager
def watching(network: nn.Module, names: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """Yield each named layer's latest input, in the order in which they last ran."""
    inputs: dict[str, Tensor] = {}

    def keep(name: str, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        if arguments:
            inputs.pop(name, None)
            inputs[name] = arguments[0]

    with ExitStack() as hooks:
        for name in names:
            hook = partial(keep, name)
            hooks.enter_context(network.get_submodule(name).register_forward_pre_hook(hook))
        yield inputs


def find_last_layer(
    network: nn.Module, run: Callable[[Batch], Tensor], batch: Batch, tolerance: float
) -> LastLayer | None:
    """Return the layer whose input reproduces `run`'s logits, if any does."""
    linear = [name for name, layer in network.named_modules() if _is_linear(layer)]
    with watching(network, linear) as inputs:
        logits = run(batch).float()
    logits = logits.reshape(len(logits), -1)
    outputs = {name: len(network.get_parameter(f"{name}.weight".lstrip("."))) for name in inputs}
    fitting = [name for name in inputs if outputs[name] == logits.shape[1]][-CANDIDATES:]
    groups = [(name,) for name in reversed(fitting)] + [tuple(fitting[-2:])] * (len(fitting) > 1)
    for candidate in (LastLayer(names, each) for names in groups for each in REDUCTIONS):
        try:
            features = candidate.features(network, inputs, batch)
        except ValueError:
            continue
        if len(features) == len(logits) and candidate.error(network, features, logits) < tolerance:
            return candidate
    return None


def _is_linear(layer: nn.Module) -> bool:
    pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.groups == 1
    return (pointwise or isinstance(layer, nn.Linear)) and "weight" in layer._parameters


def _reduce(layer: nn.Module, inputs: Tensor, reduction: str, batch: Batch) -> Tensor:
    if isinstance(layer, nn.Conv2d):
        inputs = inputs.movedim(1, -1)
    positions = inputs.reshape(inputs.shape[0], -1, inputs.shape[-1])
    if reduction != "whole":
        return pool_tokens(positions, batch.get("attention_mask"), reduction)
    if positions.shape[1] > 1:
        raise ValueError("The layer reads several positions.")
    return positions[:, 0]
