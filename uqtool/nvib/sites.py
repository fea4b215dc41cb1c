"""Finding the attention that NVIB can rewrite, by running the model once and watching.

The pattern is keys and values that are linear in the same vectors. Between their projection and
the kernel, keys may be normalised and rotated.
"""

import math
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from uqtool.errors import InputError, private
from uqtool.nvib.by_hand import Form, Recording
from uqtool.nvib.projections import Projection, StandIn, is_close, rounding
from uqtool.nvib.redirect import (
    Axes,
    Handler,
    KernelCall,
    Obstacle,
    allowed,
    may_call_kernel,
    override,
    redirect,
    uses_interface,
)
from uqtool.nvib.tracing import Source, Traced, Tracer

ATTENTION_NAME = re.compile("Attention|Attn|MHS?A")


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
    by_hand: Form | None = None
    axes: Axes | None = None

    def redirect(self, wiring: ExitStack, handler: Handler) -> None:
        """Send the module's attention to `handler`, and its projections through their sources."""
        handler = handler if self.axes is None else partial(self.axes.answer, handler)
        (redirect if self.by_hand is None else self.by_hand.redirect)(wiring, self.module, handler)
        for layer in {each.linear for each in (self.key, self.value, self.query) if each}:
            if isinstance(layer, StandIn):
                layer.route(wiring, self.module)


def survey(
    model: nn.Module, run: Callable[[], object], *, plain_only: bool = False
) -> tuple[list[Site], list[str]]:
    """Return the sites, and the classes that ran and look like attention but are left alone.

    `run` calls the model on any input. Attention that it does not reach is not found. With
    `plain_only`, only calls of a kernel on plain linear layers are.
    """
    surveyor, name = _Surveyor(model, plain_only), type(model).__name__
    try:
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as hooks:
            surveyor.watch(hooks)
            run()
    except Obstacle as obstacle:
        path, module = surveyor.current
        raise InputError(
            f"NVIB cannot rewrite {name}: {path} ({type(module).__name__}) {obstacle}."
        ) from None
    sites = [surveyor.sites[path] for path, _ in model.named_modules() if path in surveyor.sites]
    if not sites:
        cause = "it has no known attention layer"
        if surveyor.others:
            cause = "its {} {}".format(*next(iter(surveyor.others.items())))
        raise InputError(f"NVIB cannot rewrite {name}: {cause}. Use fit-head on it.")
    return sites, list(surveyor.others)


class _Surveyor:
    def __init__(self, model: nn.Module, plain_only: bool) -> None:
        self.model, self.plain_only, self.current = model, plain_only, ("", model)
        self.sites: dict[str, Site] = {}
        self.others: dict[str, str] = {}  # by class, with the cause

    def watch(self, hooks: ExitStack) -> None:
        for path, module in self.model.named_modules():
            has_kernel = may_call_kernel(module)
            if not has_kernel and (self.plain_only or not _is_other_attention(module)):
                continue
            tracer = Tracer(module, hooks, plain_only=self.plain_only)
            if has_kernel:
                kernel = "sdpa"
                if uses_interface(module):
                    kernel = private(module.config, "_attn_implementation") or "eager"
                redirect(hooks, module, partial(self._attend, path, module, kernel, tracer))
            forward = self._forward if has_kernel else self._by_hand
            override(
                hooks, module, "forward", partial(forward, path, module, module.forward, tracer)
            )

    def _forward(
        self, path: str, module: nn.Module, stock: Any, tracer: Tracer, /, *args: Any, **kwargs: Any
    ) -> Any:
        self.current = path, module
        with torch.enable_grad():
            output = stock(*args, **kwargs)
            if path in self.sites and not self.plain_only:
                tracer.refuse_other_uses(self.sites[path].value, output)
        tracer.steps.clear()
        if path not in self.sites:
            self.others.setdefault(type(module).__name__, "computes attention in its own way")
        return output

    def _by_hand(
        self, path: str, module: nn.Module, stock: Any, tracer: Tracer, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Whatever is only named like attention is left as it is, and does not stop the rest."""
        with torch.enable_grad():
            with Recording() as recording:
                output = stock(*args, **kwargs)
            try:
                form, call = recording.call(tracer.rows)
                self._add(path, module, call, _is_causal(call, module, "eager"), tracer, form)
                tracer.refuse_other_uses(self.sites[path].value, output)
            except Obstacle as obstacle:
                self.sites.pop(path, None)
                self.others.setdefault(type(module).__name__, str(obstacle))
        tracer.steps.clear()
        return output

    def _attend(
        self, path: str, module: nn.Module, kernel: str, tracer: Tracer, call: KernelCall
    ) -> Tensor:
        if kernel not in ("sdpa", "eager"):
            raise Obstacle(f"runs {kernel}. Load the model with attn_implementation='sdpa'")
        is_causal = _is_causal(call, module, kernel)
        layouts = {3: [Axes(max(len(call.query) // tracer.rows, 1))], 5: [Axes(2), Axes(1)]}
        for axes in layouts.get(call.query.ndim, ()):
            with suppress(Obstacle, RuntimeError):
                self._add(path, module, axes.usual(call), is_causal, tracer)
                self.sites[path] = replace(self.sites[path], axes=axes)
                break
        else:
            self._add(path, module, call, is_causal, tracer)
        # Later layers are judged by their form, so any plausible output serves.
        query, key, value = (each.detach() for each in call[:3])
        return scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(1, 2)

    def _add(
        self,
        path: str,
        module: nn.Module,
        call: KernelCall,
        is_causal: bool,
        tracer: Tracer,
        form: Form | None = None,
    ) -> None:
        if call.query.ndim != 4:
            raise Obstacle("has other axes than rows, heads and tokens")
        if call.key.shape[:-1] != call.value.shape[:-1] or len(call.key) != len(call.query):
            raise Obstacle("has keys and values of different shapes")
        group = "encoder"
        if is_causal:
            group = "decoder"
        elif any(each.group == "decoder" for each in self.sites.values()):
            group = "cross"
        if path not in self.sites:  # ALBERT runs one module at every depth
            self.sites[path] = _site(path, module, group, call, tracer, form)
        elif group != "encoder":
            raise Obstacle("runs at several depths of a decoder")


def _site(
    path: str, module: nn.Module, group: str, call: KernelCall, tracer: Tracer, form: Form | None
) -> Site:
    trace = partial(tracer.trace, may_recur=form is not None)
    value = _with_offset(trace(call.value, "values"), call.value)
    call = call._replace(scaling=call.scaling or call.query.shape[-1] ** -0.5)
    try:
        key = trace(call.key, "keys")
    except Obstacle:
        # In latent attention, only a key's first channels come from what makes the values. The
        # others are rotated, and count as a position term.
        if not 0 < (width := value.source.columns.start) < call.key.shape[-1]:
            raise
        call = call._replace(query=call.query[..., :width], key=call.key[..., :width])
        key = trace(call.key, "keys")
    if not torch.equal(key.inputs, value.inputs):
        raise Obstacle("makes its keys and its values from different vectors")
    _check_fused(key.source, value.source)

    query, factor = None, 1.0
    try:
        traced = trace(call.query, "queries")
        query_gain = _gain(traced, call.query, "queries")
    except Obstacle:
        if not torch.equal(key.made, call.key):  # with linear keys, any query will do
            raise
    else:
        for each in (key.source, value.source):
            if each.linear is traced.source.linear and each.columns == traced.source.columns:
                raise Obstacle("uses the same outputs as queries and as keys or values")
        key_gain = _gain(key, call.key, "keys")
        # A gain that both share is part of the rotation, as in YaRN, if there is one.
        is_shared = math.isclose(query_gain, key_gain, rel_tol=rounding(call.key))
        if not is_shared or (form and is_close(key_gain * key.made, call.key)):
            factor = query_gain * key_gain
        if not (torch.equal(traced.made, call.query) and torch.equal(key.made, call.key)):
            query = traced.source
    _, heads, _, head_dim = call.query.shape
    scaling = factor * float(call.scaling or 1)
    sources = key.source, value.source, query
    return Site(path, module, group, *sources, heads, head_dim, scaling, form)


def _with_offset(value: Traced, given: Tensor) -> Traced:
    """A module may add its values' bias itself."""
    if value.source.norm is None and torch.equal(value.made, given):
        return value
    offset = (given.detach() - value.made).mean(dim=(0, 2), keepdim=True)
    is_shown = given[:, 0, :, 0].numel() > 1  # one token could differ by anything
    if value.source.norm is not None or not (is_shown and is_close(value.made + offset, given)):
        raise Obstacle("changes its values after their projection")
    return value._replace(source=replace(value.source, offset=offset.flatten()))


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
    if not (after - gain * before).abs().max() <= rounding(given) * after.max():
        raise Obstacle(f"changes its {what} by more than a rotation")
    return gain


def _is_causal(call: KernelCall, module: nn.Module, kernel: str) -> bool:
    queries, keys = call.query.shape[-2], call.key.shape[-2]
    if queries != keys:
        return False
    if call.mask is not None:
        return call.mask.shape[-2] == queries and not allowed(call.mask).triu(1).any()
    declared = getattr(module, "is_causal", True) if call.causal is None else call.causal
    return kernel == "sdpa" and bool(declared)


def _is_other_attention(module: nn.Module) -> bool:
    """Return whether it is the innermost one with layers and no kernel. Some families nest them."""
    named = [
        each
        for each in module.modules()
        if ATTENTION_NAME.search(type(each).__name__) and any(x.ndim > 1 for x in each.parameters())
    ]
    return named == [module] and not any(map(may_call_kernel, module.modules()))
