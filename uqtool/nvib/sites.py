"""Finding the attention that NVIB can rewrite, by running the model once and watching.

The pattern is keys and values that are linear in the same vectors. Between their projection and
the kernel, keys may be normalised and rotated.
"""

import math
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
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
    found, name = _Findings(plain_only, current=("", model)), type(model).__name__
    try:
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as hooks:
            for path, module in model.named_modules():
                if may_call_kernel(module) or (not plain_only and _is_other_attention(module)):
                    _Watcher(found, path, module, hooks)
            run()
    except Obstacle as obstacle:
        path, module = found.current
        raise InputError(
            f"NVIB cannot rewrite {name}: {path} ({type(module).__name__}) {obstacle}."
        ) from None
    sites = [found.sites[path] for path, _ in model.named_modules() if path in found.sites]
    if not sites:
        cause = "it has no known attention layer"
        if found.others:
            cause = "its {} {}".format(*next(iter(found.others.items())))
        raise InputError(f"NVIB cannot rewrite {name}: {cause}. Use fit-head on it.")
    return sites, list(found.others)


@dataclass
class _Findings:
    plain_only: bool
    current: tuple[str, nn.Module]  # the latest to start of those that may call a kernel
    sites: dict[str, Site] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)  # by class, with the cause


class _Watcher:
    """Adds one module to the findings as it runs, until `hooks` closes."""

    def __init__(self, found: _Findings, path: str, module: Any, hooks: ExitStack) -> None:
        self.found, self.path, self.module = found, path, module
        self.tracer = Tracer(module, hooks, plain_only=found.plain_only)
        self.kernel, forward = "eager", self._by_hand
        if may_call_kernel(module):
            self.kernel, forward = "sdpa", self._with_kernel
            if uses_interface(module):
                self.kernel = private(module.config, "_attn_implementation") or "eager"
            redirect(hooks, module, self._attend)
        self.stock_forward = module.forward
        override(hooks, module, "forward", forward)

    def _with_kernel(self, /, *args: Any, **kwargs: Any) -> Any:
        found = self.found
        found.current = self.path, self.module
        with torch.enable_grad():
            output = self.stock_forward(*args, **kwargs)
            if self.path not in found.sites:
                self._pass_over("computes attention in its own way")
            elif not found.plain_only:
                self.tracer.refuse_other_uses(found.sites[self.path].value, output)
        self.tracer.steps.clear()
        return output

    def _by_hand(self, /, *args: Any, **kwargs: Any) -> Any:
        """Whatever is only named like attention is left as it is, and does not stop the rest."""
        with torch.enable_grad():
            with Recording() as recording:
                output = self.stock_forward(*args, **kwargs)
            try:
                form, call = recording.call(self.tracer.rows)
                self._add(call, self._is_causal(call), form)
                self.tracer.refuse_other_uses(self.found.sites[self.path].value, output)
            except Obstacle as obstacle:
                self._pass_over(str(obstacle))
        self.tracer.steps.clear()
        return output

    def _pass_over(self, cause: str) -> None:
        self.found.sites.pop(self.path, None)
        self.found.others.setdefault(type(self.module).__name__, cause)

    def _attend(self, call: KernelCall) -> Tensor:
        if self.kernel not in ("sdpa", "eager"):
            raise Obstacle(f"runs {self.kernel}. Load the model with attn_implementation='sdpa'")
        sites, is_causal = self.found.sites, self._is_causal(call)
        layouts = {3: [Axes(max(len(call.query) // self.tracer.rows, 1))], 5: [Axes(2), Axes(1)]}
        for axes in layouts.get(call.query.ndim, ()):
            with suppress(Obstacle, RuntimeError):
                self._add(axes.usual(call), is_causal)
                sites[self.path] = replace(sites[self.path], axes=axes)
                break
        else:
            self._add(call, is_causal)
        # Later layers are judged by their form, so any plausible output serves.
        query, key, value = (each.detach() for each in call[:3])
        return scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(1, 2)

    def _is_causal(self, call: KernelCall) -> bool:
        queries, keys = call.query.shape[-2], call.key.shape[-2]
        if queries != keys:
            return False
        if call.mask is not None:
            return call.mask.shape[-2] == queries and not allowed(call.mask).triu(1).any()
        declared = getattr(self.module, "is_causal", True) if call.causal is None else call.causal
        return self.kernel == "sdpa" and bool(declared)

    def _add(self, call: KernelCall, is_causal: bool, form: Form | None = None) -> None:
        if call.query.ndim != 4:
            raise Obstacle("has other axes than rows, heads and tokens")
        if call.key.shape[:-1] != call.value.shape[:-1] or len(call.key) != len(call.query):
            raise Obstacle("has keys and values of different shapes")
        sites, group = self.found.sites, "encoder"
        if is_causal:
            group = "decoder"
        elif any(each.group == "decoder" for each in sites.values()):
            group = "cross"
        if self.path not in sites:  # ALBERT runs one module at every depth
            sites[self.path] = _site(self.path, self.module, group, call, self.tracer, form)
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


def _is_other_attention(module: nn.Module) -> bool:
    """Return whether it is the innermost one with layers and no kernel. Some families nest them."""
    named = [
        each
        for each in module.modules()
        if ATTENTION_NAME.search(type(each).__name__) and any(x.ndim > 1 for x in each.parameters())
    ]
    return named == [module] and not any(map(may_call_kernel, module.modules()))
