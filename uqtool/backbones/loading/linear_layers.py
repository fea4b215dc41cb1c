"""Running linear layers in oneDNN, on the processors where torch's default kernel is slow."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

FEWEST_WEIGHTS, FEWEST_TOKENS = 2**16, 8  # below these, the call costs more than it saves


def speed_up_linear_layers(network: nn.Module) -> None:
    for layer in network.modules() if is_onednn_faster() else ():
        is_large = type(layer) is nn.Linear and layer.weight.numel() >= FEWEST_WEIGHTS
        if isinstance(layer, nn.Linear) and is_large and "forward" not in vars(layer):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


@cache
def is_onednn_faster() -> bool:
    """MKL uses AVX-512 only on Intel's processors, and so runs at half the speed on AMD's."""
    found: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # torch 2.10 lacks it
    is_wide_amd = "AMD" in found.get("cpu_name", "") and found.get("avx512_f")
    has_both = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return bool(is_wide_amd and has_both)


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    """The kernel has no gradient, and nothing that traces, casts or watches a model knows it."""
    weight, bias = layer.weight, layer.bias
    if (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.is_autocast_enabled("cpu")
        or torch.overrides.has_torch_function((x, weight))
        or not (torch.backends.mkldnn.enabled and x.is_cpu and weight.is_contiguous())
        or not x.dtype == weight.dtype == torch.float32
        or x.numel() < FEWEST_TOKENS * layer.in_features
    ):
        return linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
