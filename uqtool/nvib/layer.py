"""Rewiring one attention module, whose own forward code still runs.

Hooks gate what the key and value projections read, and the module's call of its attention
kernel is redirected to the folded form.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface
from transformers.cache_utils import Cache

from uqtool.errors import InputError
from uqtool.nvib.attention import Call, attend
from uqtool.nvib.cache import cached_key_bias
from uqtool.nvib.families import Family
from uqtool.nvib.fold import Folded, Projection, fold
from uqtool.nvib.prior import Prior
from uqtool.nvib.taus import Tau
from uqtool.versions import private

_IMPLEMENTATION = "uqtool_nvib"
LAYER_ATTRIBUTE = "_nvib_layer"

# Sees each call, with the vectors (rows, new keys, width) that were projected for it, if any.
Observer = Callable[["Layer", Call, Tensor | None], None]


class Layer:
    """One attention module's NVIB state. It is no nn.Module, so the state dict never sees it."""

    def __init__(
        self, module: nn.Module, family: Family, group: str, index: int, depth: int
    ) -> None:
        self.module: Any = module
        self.family = family
        self.group, self.index, self.depth = group, index, depth
        self.name = f"{group}.{index}"
        self.scaling = float(private(module, family.scaling))
        self.head_dim: int = private(module, family.head_dim)
        self.projections: list[Any] = [getattr(module, name) for name in family.projections]
        self.width = self._weights()[1].weight.shape[1]
        self.prior: Prior | None = None
        self.tau = Tau()
        self.observer: Observer | None = None
        self.folded = Folded()
        self._folded_for: tuple[torch.device, torch.dtype] | None = None
        self._wiring: ExitStack | None = None
        self._cache: Cache | None = None
        self._forget_call()

    def configure(self, prior: Prior | None, tau: Tau, observer: Observer | None) -> None:
        """Set the layer's state. At identity and unobserved, the module is left as it came."""
        if prior is not self.prior or tau != self.tau:
            self._folded_for = None
        self.prior, self.tau, self.observer = prior, tau, observer
        wanted = observer is not None or not tau.is_identity
        if wanted and self._wiring is None:
            self._wiring = self._wire()
        elif not wanted and self._wiring is not None:
            self._wiring.close()
            self._wiring = None

    def _weights(self) -> list[Projection]:
        """Return views of the query, key and value weights."""
        parts = [_projection(each) for each in self.projections]
        if len(parts) == 3:
            return parts
        weight, bias = parts[0]
        biases = [None] * 3 if bias is None else bias.chunk(3)
        return [Projection(*pair) for pair in zip(weight.chunk(3), biases, strict=True)]

    def _wire(self) -> ExitStack:
        wiring = ExitStack()
        module = self.module
        if self.family.timm:
            _override(wiring, module, "fused_attn", True)
        else:
            # Only this module sees the copy. The model's own configuration still names its
            # kernel, so it goes on making the masks for that kernel.
            config = copy.copy(module.config)
            private(config, "_attn_implementation_internal")
            config._attn_implementation_internal = _IMPLEMENTATION
            _override(wiring, module, "config", config)
        self._stock_forward = module.forward
        _override(wiring, module, "forward", self._forward)
        if len(self.projections) == 1:
            _override(wiring, self.projections[0], "forward", self._project_fused)
        else:
            query, key, value = self.projections
            wiring.enter_context(key.register_forward_pre_hook(self._before_key))
            wiring.enter_context(value.register_forward_pre_hook(self._before_value))
            if self.family.rotary:
                wiring.enter_context(query.register_forward_hook(self._after_query))
        return wiring

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        weight = self.projections[-1].weight
        if torch.is_autocast_enabled(weight.device.type):
            # Autocast would also round the key bias, which needs float32.
            dtype = torch.get_autocast_dtype(weight.device.type)
            raise InputError(
                f"NVIB attention does not run under autocast. Call model.to({dtype}) instead."
            )
        if self._folded_for != (weight.device, weight.dtype):
            self.folded = self._fold()
            self._folded_for = (weight.device, weight.dtype)
        if self.group != "encoder":
            # Families name and place the cache argument differently.
            arguments = (*args, *kwargs.values())
            self._cache = next((each for each in arguments if isinstance(each, Cache)), None)
        try:
            if self.family.timm:
                with _RedirectKernel(self):
                    return self._stock_forward(*args, **kwargs)
            return self._stock_forward(*args, **kwargs)
        finally:
            self._forget_call()

    def _forget_call(self) -> None:
        self._cache = None
        self._inputs: Tensor | None = None
        self._gated: Tensor | None = None
        self._key_bias: Tensor | None = None
        self._unrotated: Tensor | None = None

    def _fold(self) -> Folded:
        if self.prior is None:
            return Folded()
        query, key, value = self._weights()
        heads, key_heads = (len(each.weight) // self.head_dim for each in (query, key))
        return fold(
            self.prior, self.tau, key, value, heads=heads, key_heads=key_heads, scaling=self.scaling
        )

    def _gate(self, inputs: Tensor) -> Tensor:
        self._inputs = inputs
        blur = self.folded.blur
        if blur is None:
            return inputs
        self._key_bias = blur.key_bias(inputs)
        return inputs * blur.gate

    def _before_key(self, _: nn.Module, args: tuple[Tensor]) -> Tensor:
        self._gated = self._gate(args[0])
        return self._gated

    def _before_value(self, _: nn.Module, args: tuple[Tensor]) -> Tensor | None:
        # Every family projects its keys first, and its values from the same vectors.
        gated, self._gated = self._gated, None
        return gated

    def _after_query(self, _: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        self._unrotated = output.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def _project_fused(self, inputs: Tensor) -> Tensor:
        # Gating the inputs, not the weights, spares a second copy of the weights.
        gated = self._gate(inputs)
        weight, bias = _projection(self.projections[0])
        shape, width = (*inputs.shape[:-1], len(weight)), len(weight) // 3
        # Both products add into one tensor, as joining them afterwards costs 2% of a small ViT.
        output = weight.new_zeros(shape) if bias is None else bias.expand(shape).clone()
        rows = output.view(-1, len(weight))
        rows[:, :width].addmm_(inputs.flatten(0, -2), weight[:width].T)
        rows[:, width:].addmm_(gated.flatten(0, -2), weight[width:].T)
        return output

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        mask: Tensor | None,
        causal: bool,
        dropout: float,
        position_bias: Tensor | None = None,
    ) -> Tensor:  # (rows, queries, heads, head_dim)
        if dropout:
            raise InputError("NVIB attention has no dropout. Call model.eval() first.")
        key_bias = None
        if self.folded.blur is not None and self._cache is not None:
            key_bias = cached_key_bias(
                self._cache,
                self._key_bias,
                keys=key.shape[2],
                cross=self.group == "cross",
                index=self.index,
                depth=self.depth,
            )
        elif self._key_bias is not None:
            key_bias = self._key_bias[:, None, None, :]
        call = Call(
            query,
            key,
            value,
            self.scaling,
            unrotated_query=query if self._unrotated is None else self._unrotated,
            key_bias=key_bias,
            mask=mask,
            position_bias=position_bias,
            causal=causal and mask is None and query.shape[2] > 1,
        )
        if self.observer is not None:
            self.observer(self, call, self._inputs)
        return attend(call, self.folded)


def _projection(module: Any) -> Projection:
    """GPT-2's Conv1D holds its weight transposed."""
    weight = module.weight if isinstance(module, nn.Linear) else module.weight.T
    return Projection(weight, module.bias)


def _override(wiring: ExitStack, module: nn.Module, name: str, value: Any) -> None:
    """Set an attribute of one instance until `wiring` closes."""
    if name in vars(module):
        wiring.callback(setattr, module, name, getattr(module, name))
    else:
        wiring.callback(delattr, module, name)
    setattr(module, name, value)


def _transformers_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer: Layer = getattr(module, LAYER_ATTRIBUTE)
    causal = layer.group == "decoder" if is_causal is None else is_causal
    output = layer.attend(
        query,
        key,
        value,
        mask=attention_mask,
        causal=causal,
        dropout=dropout,
        position_bias=position_bias,
    )
    return output, None


AttentionInterface.register(_IMPLEMENTATION, _transformers_attention)


class _RedirectKernel(TorchFunctionMode):
    """timm has no attention interface, so its call of torch's kernel is caught on the way."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not scaled_dot_product_attention:
            return func(*args, **kwargs)
        return self.layer.attend(
            *args,
            mask=kwargs.get("attn_mask"),
            causal=kwargs.get("is_causal", False),
            dropout=kwargs.get("dropout_p", 0.0),
        ).transpose(1, 2)
