"""Sending a module's call of its attention kernel elsewhere, while its own code still runs."""

import copy
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface

from uqtool.errors import InputError, private

_IMPLEMENTATION = "uqtool_nvib"
_HANDLER = "_nvib_kernel"


class Obstacle(Exception):
    """Why a module cannot be rewritten, in words that follow its name."""


class KernelCall(NamedTuple):
    query: Tensor  # (rows, heads, queries, head_dim)
    key: Tensor  # (rows, key_heads, keys, head_dim)
    value: Tensor
    mask: Tensor | None
    scaling: float | None
    causal: bool | None  # none if the call leaves it to the module
    options: dict[str, Any]


Handler = Callable[[KernelCall], Tensor]  # returns (rows, queries, heads, head_dim)


class Axes(NamedTuple):
    """Where a call has its heads, if its rows and heads are one axis, or its windows another."""

    heads: int  # how many there are, of three axes; or which they are, of five

    def usual(self, call: KernelCall) -> KernelCall:
        def arranged(each: Tensor) -> Tensor:
            each = each.expand(*call.query.shape[:-2], -1, -1)
            if each.ndim == 3:
                return each.unflatten(0, (-1, self.heads))
            return each.movedim(self.heads, 2).flatten(0, 1)

        query, key, value, mask = (x if x is None else arranged(x) for x in call[:4])
        return KernelCall(query, key, value, mask, *call[4:])  # type: ignore[arg-type]

    def answer(self, handler: Handler, call: KernelCall) -> Tensor:
        output = handler(self.usual(call)).transpose(1, 2)
        if call.query.ndim == 3:
            return output.flatten(0, 1).transpose(1, 2)
        return output.unflatten(0, (len(call.query), -1)).movedim(2, self.heads).transpose(1, 2)


def allowed(mask: Tensor) -> Tensor:
    """Return where a boolean or additive mask lets a query attend."""
    return mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2


def uses_interface(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in _names_in_forward(module) and hasattr(module, "config")


def may_call_kernel(module: nn.Module) -> bool:
    """Return whether its code names a kernel. Only a run can tell whether it calls it."""
    return uses_interface(module) or "scaled_dot_product_attention" in _names_in_forward(module)


def redirect(wiring: ExitStack, module: Any, handler: Handler) -> None:
    """Answer the module's kernel calls with `handler`, until `wiring` closes."""
    if uses_interface(module):
        # Only this module sees the copy. The model's own configuration still names its kernel,
        # so it goes on making the masks for that kernel.
        config = copy.copy(module.config)
        if private(config, "_attn_implementation_internal") == "sdpa":
            handler = partial(_uncapped, handler)
        config._attn_implementation_internal = _IMPLEMENTATION
        override(wiring, module, "config", config)
        override(wiring, module, _HANDLER, handler)
        return
    if hasattr(module, "fused_attn"):  # timm's switch between torch's kernel and its own code
        override(wiring, module, "fused_attn", True)
    intercept(wiring, module, _Caught(handler))


def _uncapped(handler: Handler, call: KernelCall) -> Tensor:
    """Where transformers lets a model with capped scores run on sdpa, it drops the cap."""
    return handler(call._replace(options=call.options | {"softcap": None}))


def override(wiring: ExitStack, module: nn.Module, name: str, value: Any) -> None:
    """Set an attribute of one instance until `wiring` closes."""
    if name in vars(module):
        wiring.callback(setattr, module, name, getattr(module, name))
    else:
        wiring.callback(delattr, module, name)
    setattr(module, name, value)


def intercept(wiring: ExitStack, module: nn.Module, mode: TorchFunctionMode) -> None:
    """Show `mode` every torch function that the module calls, until `wiring` closes."""
    # A closure would not do: a deep copy of the model would share it, and run the original.
    override(wiring, module, "forward", partial(_run_under, mode, module.forward))


def _run_under(mode: TorchFunctionMode, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return forward(*args, **kwargs)


def _names_in_forward(module: nn.Module) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code.co_names if code else ()


def _refuse_dropout(share: float) -> None:
    if share:
        raise InputError("NVIB attention has no dropout. Call model.eval() first.")


def _from_interface(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    _refuse_dropout(dropout)
    call = KernelCall(query, key, value, attention_mask, scaling, is_causal, options)
    return getattr(module, _HANDLER)(call).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _from_interface)


class _Caught(TorchFunctionMode):
    """Without an attention interface, the call of torch's kernel is caught on the way."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        chosen = self._attend if func is scaled_dot_product_attention else func
        return chosen(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        _refuse_dropout(dropout_p)
        mask = None if attn_mask is None else attn_mask[(None,) * (query.ndim - attn_mask.ndim)]
        call = KernelCall(query, key, value, mask, scale, is_causal, {})
        return self.handler(call).transpose(1, 2)
