"""Finding the attention that NVIB can rewrite, by running the model once and watching.

The pattern is keys and values that are linear in the same vectors. Between their projection and
the kernel, keys may be normalised and rotated.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from uqtool.errors import InputError
from uqtool.nvib.padding import allowed
from uqtool.nvib.redirect import KernelCall, may_call_kernel, override, redirect, uses_interface
from uqtool.nvib.sources import Obstacle, Projection, Source, Traced, Tracer
from uqtool.versions import private

UNSUPPORTED_OPTIONS = {"softcap": "caps its scores", "s_aux": "has attention sinks"}
PROBE_TOKENS = 5


@dataclass(frozen=True)
class Site:
    """One attention module, and how its parts are laid out."""

    path: str
    module: Any
    group: str
    key: Source
    value: Source
    query: Source | None  # only if it is rotated or scaled on its way to the kernel
    heads: int
    head_dim: int
    scaling: float  # of the product of a query and a key, as their sources give them


@dataclass(frozen=True)
class Survey:
    sites: list[Site]
    passed_over: list[str]  # classes that ran and look like attention, but call no kernel


def survey(model: nn.Module, run: Callable[[], object] | None = None) -> Survey:
    """`run` calls the model on any input. Attention that it does not reach is not found."""
    surveyor, name = _Surveyor(model), type(model).__name__
    try:
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as hooks:
            surveyor.watch(hooks)
            (run or partial(_run_on_made_up_input, model))()
    except Obstacle as obstacle:
        path, module = surveyor.current
        raise InputError(
            f"NVIB cannot rewrite {name}: {path} ({type(module).__name__}) {obstacle}."
        ) from None
    sites = [surveyor.sites[path] for path, _ in model.named_modules() if path in surveyor.sites]
    if not sites:
        cause = "it has no known attention layer"
        if surveyor.others:
            cause = f"its {next(iter(surveyor.others))} computes attention in its own way"
        raise InputError(f"NVIB cannot rewrite {name}: {cause}. Use fit-head on it.")
    return Survey(sites, list(surveyor.others))


class _Surveyor:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.current = model, ("", model)
        self.sites: dict[str, Site] = {}
        self.others: dict[str, None] = {}

    def watch(self, hooks: ExitStack) -> None:
        for path, module in self.model.named_modules():
            if may_call_kernel(module):
                kernel = "sdpa"
                if uses_interface(module):
                    kernel = private(module.config, "_attn_implementation") or "eager"
                tracer = Tracer(module, hooks)
                redirect(hooks, module, partial(self._attend, path, module, kernel, tracer))
                traced = partial(self._forward, path, module, module.forward, tracer)
                override(hooks, module, "forward", traced)
            elif _is_other_attention(module):
                note = lambda each, _: self.others.setdefault(type(each).__name__)  # noqa: E731
                hooks.enter_context(module.register_forward_pre_hook(note))

    def _forward(
        self, path: str, module: nn.Module, stock: Any, tracer: Tracer, /, *args: Any, **kwargs: Any
    ) -> Any:
        self.current = path, module
        with torch.enable_grad():
            output = stock(*args, **kwargs)
        tracer.steps.clear()
        if path not in self.sites:
            self.others.setdefault(type(module).__name__)
        return output

    def _attend(
        self, path: str, module: nn.Module, kernel: str, tracer: Tracer, call: KernelCall
    ) -> Tensor:
        if kernel not in ("sdpa", "eager"):
            raise Obstacle(f"runs {kernel}. Load the model with attn_implementation='sdpa'")
        for option, words in UNSUPPORTED_OPTIONS.items():
            if call.options.get(option) is not None:
                raise Obstacle(words)
        if call.query.ndim != 4:
            raise Obstacle("has other axes than rows, heads and tokens")
        if call.key.shape != call.value.shape:
            raise Obstacle("has keys and values of different shapes")
        group = "encoder"
        if _is_causal(call, module, kernel):
            group = "decoder"
        elif any(each.group == "decoder" for each in self.sites.values()):
            group = "cross"
        if path not in self.sites:  # ALBERT runs one module at every depth
            self.sites[path] = _site(path, module, group, call, tracer)
        elif group != "encoder":
            raise Obstacle("runs at several depths of a decoder")
        # Later layers are judged by their form, so any plausible output serves.
        query, key, value = (each.detach() for each in call[:3])
        return scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(1, 2)


def _site(path: str, module: nn.Module, group: str, call: KernelCall, tracer: Tracer) -> Site:
    key, value = tracer.trace(call.key, "keys"), tracer.trace(call.value, "values")
    if value.source.norm is not None or not torch.equal(value.made, call.value):
        raise Obstacle("changes its values after their projection")
    if not torch.equal(key.inputs, value.inputs):
        raise Obstacle("makes its keys and its values from different vectors")
    _check_fused(key.source, value.source)

    query, factor = None, 1.0
    try:
        traced = tracer.trace(call.query, "queries")
        query_gain = _gain(traced, call.query, "queries")
    except Obstacle:
        if not torch.equal(key.made, call.key):  # with linear keys, any query will do
            raise
    else:
        for each in (key.source, value.source):
            if each.linear is traced.source.linear and each.columns == traced.source.columns:
                raise Obstacle("uses the same outputs as queries and as keys or values")
        key_gain = _gain(key, call.key, "keys")
        # A gain that both share is part of the rotation, as in YaRN.
        if not math.isclose(query_gain, key_gain, rel_tol=_rounding(call.key)):
            factor = query_gain * key_gain
        if not (torch.equal(traced.made, call.query) and torch.equal(key.made, call.key)):
            query = traced.source
    _, heads, _, head_dim = call.query.shape
    scaling = factor * (head_dim**-0.5 if call.scaling is None else float(call.scaling))
    return Site(path, module, group, key.source, value.source, query, heads, head_dim, scaling)


def _check_fused(key: Source, value: Source) -> None:
    """In each block of a layer's outputs, the keys and values must come last, and together."""
    for source in (key, value):
        spans = [each.columns for each in (key, value) if each.linear is source.linear]
        size = len(Projection.of(source.linear).weight) // source.blocks
        shared = len(spans) == 1 or key.blocks == value.blocks
        if not shared or min(each.start for each in spans) + sum(map(len, spans)) != size:
            raise Obstacle("orders the outputs of a fused layer in an unknown way")


def _gain(traced: Traced, given: Tensor, what: str) -> float:
    """Return the one factor by which every vector's length has changed, as under a rotation."""
    before, after = (each.detach().double().norm(dim=-1) for each in (traced.made, given))
    gain = float(after.sum() / before.sum())
    if not (after - gain * before).abs().max() <= _rounding(given) * after.max():
        raise Obstacle(f"changes its {what} by more than a rotation")
    return gain


def _rounding(tensor: Tensor) -> float:
    return max(1e-4, 4 * torch.finfo(tensor.dtype).eps)


def _is_causal(call: KernelCall, module: nn.Module, kernel: str) -> bool:
    queries, keys = call.query.shape[2], call.key.shape[2]
    if queries != keys:
        return False
    if call.mask is not None:
        return call.mask.shape[-2] == queries and not allowed(call.mask).triu(1).any()
    declared = getattr(module, "is_causal", True) if call.causal is None else call.causal
    return kernel == "sdpa" and bool(declared)


def _is_other_attention(module: nn.Module) -> bool:
    """Some families wrap the layer that does the work in others with a like name."""
    named = ["Attention" in type(each).__name__ for each in module.modules()]
    return named[0] and sum(named) == 1 and not any(map(may_call_kernel, module.modules()))


def _run_on_made_up_input(model: Any) -> None:
    weight = next(model.parameters())
    if getattr(model, "main_input_name", None) == "input_ids":
        tokens = torch.arange(3, 3 + PROBE_TOKENS, device=weight.device)[None]
        has_decoder = getattr(model.config, "is_encoder_decoder", False)
        model(tokens, **({"decoder_input_ids": tokens} if has_decoder else {}))
        return
    if hasattr(model, "config"):
        channels, size = model.config.num_channels, (model.config.image_size,) * 2
    else:
        channels = getattr(model, "in_chans", 3)
        size = getattr(getattr(model, "patch_embed", None), "img_size", None) or (224, 224)
    noise = torch.randn(1, channels, *size, generator=torch.Generator().manual_seed(0))
    model(noise.to(weight))
