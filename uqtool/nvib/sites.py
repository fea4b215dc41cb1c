"""Finding the attention that NVIB can rewrite, by running the model once and watching.

The pattern is keys and values that are linear in the same vectors. Between their projection and
the kernel, keys may be normalised and rotated.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.pytorch_utils import Conv1D

from uqtool.errors import InputError, private
from uqtool.nvib.redirect import (
    KernelCall,
    allowed,
    may_call_kernel,
    override,
    redirect,
    uses_interface,
)

UNSUPPORTED_OPTIONS = {"softcap": "caps its scores", "s_aux": "has attention sinks"}


class Obstacle(Exception):
    """Why a module cannot be rewritten, in words that follow its name."""


class Projection(NamedTuple):
    weight: Tensor  # (outputs, width)
    bias: Tensor | None

    @classmethod
    def of(cls, linear: Any) -> "Projection":
        """Return a layer's weight and bias. GPT-2's Conv1D holds its weight transposed."""
        return cls(linear.weight.T if isinstance(linear, Conv1D) else linear.weight, linear.bias)


@dataclass(frozen=True)
class Source:
    """Some outputs of a linear layer, and the norm that they then pass, if any.

    A fused layer's outputs come in equal blocks (one in all, or one for each key head), and these
    are the same `columns` of each block.
    """

    linear: Any
    blocks: int
    columns: range
    norm: Any = None
    heads_first: bool = False  # the norm reads (rows, heads, tokens, head_dim)
    norm_width: int = 0  # its last axis: one head, or them all

    def select(self, tensor: Tensor, axis: int) -> Tensor:
        axis %= tensor.ndim
        blocks = tensor.unflatten(axis, (self.blocks, -1))
        picked = blocks.narrow(axis + 1, self.columns.start, len(self.columns))
        return picked.flatten(axis, axis + 1)

    def projection(self) -> Projection:
        weight, bias = Projection.of(self.linear)
        return Projection(self.select(weight, 0), None if bias is None else self.select(bias, 0))

    def as_heads(self, output: Tensor, like: Tensor) -> Tensor:  # (rows, heads, tokens, head_dim)
        """Arrange an output of the norm, or else of the linear layer, as the kernel takes it."""
        if self.heads_first:
            return output.reshape(like.shape)
        output = output if self.norm is not None else self.select(output, -1)
        return output.reshape(like.transpose(1, 2).shape).transpose(1, 2)

    def normalised(self, vector: Tensor) -> Tensor:  # (heads, head_dim), both
        by_head = (1, -1, 1) if self.heads_first else (1, 1, -1)
        shape = by_head if self.norm_width == vector.shape[1] else (1, 1)
        inputs = vector.to(self.linear.weight.dtype).reshape(*shape, self.norm_width)
        return self.norm.forward(inputs).reshape(vector.shape).to(vector.dtype)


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


def survey(model: nn.Module, run: Callable[[], object]) -> tuple[list[Site], list[str]]:
    """Return the sites, and the classes that ran and look like attention but call no kernel.

    `run` calls the model on any input. Attention that it does not reach is not found.
    """
    surveyor, name = _Surveyor(model), type(model).__name__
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
            cause = f"its {next(iter(surveyor.others))} computes attention in its own way"
        raise InputError(f"NVIB cannot rewrite {name}: {cause}. Use fit-head on it.")
    return sites, list(surveyor.others)


class _Step(NamedTuple):
    layer: nn.Module
    inputs: Tensor
    leaf: Tensor  # the output, cut from all before it
    handed_on: Tensor  # its copy, which the module may write to


class Traced(NamedTuple):
    source: Source
    inputs: Tensor  # of the linear layer
    made: Tensor  # what the source gave, arranged as the kernel takes it


class Tracer:
    """Cuts autograd's graph at each linear layer and norm, so a gradient finds the nearest ones."""

    def __init__(self, module: nn.Module, hooks: ExitStack) -> None:
        self.steps: list[_Step] = []
        for layer in module.modules():
            if _is_linear(layer) or "Norm" in type(layer).__name__:
                hooks.enter_context(layer.register_forward_hook(self._cut))

    def trace(self, tensor: Tensor, what: str) -> Traced:
        """Return the source of a (rows, heads, tokens, head_dim) tensor, which `what` names."""
        step, used = self._nearest(tensor, what)
        last, normed = step, None
        if not _is_linear(step.layer):
            normed = step.inputs
            step, used = self._nearest(normed, what)
        if not _is_linear(step.layer) or used.sum() * step.leaf[..., 0].numel() != tensor.numel():
            raise Obstacle(f"does not make its {what} from its inputs one for one")
        if sum(each.layer is step.layer for each in self.steps) > 1:
            raise Obstacle(f"uses the layer that makes its {what} twice")
        source = Source(step.layer, *_blocks(used, what))
        if normed is not None:
            projected = source.as_heads(step.leaf, tensor)
            in_order = torch.equal(normed.flatten(), projected.transpose(1, 2).flatten())
            if not in_order and not torch.equal(normed, projected):
                raise Obstacle(f"changes its {what} before it normalises them")
            source = replace(
                source, norm=last.layer, heads_first=not in_order, norm_width=normed.shape[-1]
            )
        made = source.as_heads(last.leaf, tensor)
        if not torch.equal(made, source.as_heads(last.handed_on, tensor)):
            raise Obstacle(f"overwrites its {what}")
        return Traced(source, step.inputs.detach(), made.detach())

    def _cut(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if not (args and torch.is_tensor(output)):
            return None
        leaf = output.detach().requires_grad_()
        self.steps.append(_Step(layer, args[0], leaf, leaf.clone()))
        return self.steps[-1].handed_on

    def _nearest(self, tensor: Tensor, what: str) -> tuple[_Step, Tensor]:
        """Return the one step that the tensor was made from, and which of its outputs."""
        found = []
        if tensor.requires_grad and self.steps:
            noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
            leaves = [step.leaf for step in self.steps]
            gradients = torch.autograd.grad(
                tensor, leaves, noise.to(tensor), retain_graph=True, allow_unused=True
            )
            found = [
                (step, each.flatten(0, -2).ne(0).any(dim=0).cpu())
                for step, each in zip(self.steps, gradients, strict=True)
                if each is not None and each.any()
            ]
        if len(found) != 1:
            raise Obstacle(
                f"does not take its {what} from one plain linear layer. If it is quantised or has "
                "an adapter, load the plain weights and merge the adapter"
            )
        return found[0]


def _is_linear(layer: nn.Module) -> bool:
    return type(layer).forward in (nn.Linear.forward, Conv1D.forward)


def _blocks(used: Tensor, what: str) -> tuple[int, range]:
    """Describe a mask of outputs as one run of columns in each of some equal blocks."""
    starts = (used & ~torch.cat([used.new_zeros(1), used[:-1]])).nonzero()[:, 0]
    blocks, start = len(starts), int(starts[0])
    if len(used) % blocks or not (used.view(blocks, -1) == used[: len(used) // blocks]).all():
        raise Obstacle(f"scatters its {what} over a layer's outputs")
    return blocks, range(start, start + int(used.sum()) // blocks)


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
    """Return whether it is an innermost `Attention` with no kernel. Some families nest them."""
    named = ["Attention" in type(each).__name__ for each in module.modules()]
    return named[0] and sum(named) == 1 and not any(map(may_call_kernel, module.modules()))
