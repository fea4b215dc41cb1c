"""Rewiring one attention module, whose own forward code still runs.

What the key and value projections read is gated, and the module's call of its attention kernel
is redirected to the folded form.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache

from uqtool.errors import InputError, private
from uqtool.nvib.attention import Call, attend
from uqtool.nvib.by_hand import mask_of
from uqtool.nvib.fold import Folded, fold
from uqtool.nvib.projections import Projection
from uqtool.nvib.redirect import KernelCall, override
from uqtool.nvib.sites import Site
from uqtool.nvib.state import Prior, Tau, Tuned

LAYER_ATTRIBUTE = "_nvib_layer"

# Sees each call, with the vectors (rows, new keys, width) that were projected for it, if any.
Observer = Callable[["Layer", Call, Tensor | None], None]


class Layer:
    """One attention module's NVIB state. It is no nn.Module, so the state dict never sees it."""

    def __init__(self, site: Site, number: int, places: tuple[int, ...]) -> None:
        self.site, self.group, self.name = site, site.group, f"{site.group}.{number}"
        self.number = number  # in its group
        self.places = places  # of the group's layers in the KV cache; a hybrid has others between
        self.width = Projection.of(site.key.linear).weight.shape[1]
        self.prior: Prior | None = None
        self.setting: Tau | Tuned = Tau()
        self.observer: Observer | None = None
        self.folded = Folded()
        self._folded_for: tuple[torch.device, torch.dtype] | None = None
        self._wiring: ExitStack | None = None
        self._cache: Cache | None = None
        self._forget_call()

    def configure(
        self, prior: Prior | None, setting: Tau | Tuned, observer: Observer | None
    ) -> None:
        """Set the layer's state. At identity and unobserved, the module is left as it came."""
        is_same = setting is self.setting or (isinstance(setting, Tau) and setting == self.setting)
        if prior is not self.prior or not is_same:
            self._folded_for, self.folded = None, Folded()
        self.prior, self.setting, self.observer = prior, setting, observer
        wanted = observer is not None or isinstance(setting, Tuned) or not setting.is_identity
        if wanted and self._wiring is None:
            self._wiring = self._wire()
        elif not wanted and self._wiring is not None:
            self._wiring.close()
            self._wiring = None

    def _wire(self) -> ExitStack:
        wiring, site = ExitStack(), self.site
        site.redirect(wiring, self._attend)
        self._stock_forward = site.module.forward
        override(wiring, site.module, "forward", self._forward)
        first_gated: dict[nn.Module, int] = {}
        for each in (site.key, site.value):
            start = each.columns.start
            first_gated[each.linear] = min(start, first_gated.get(each.linear, start))
        for linear, start in first_gated.items():
            if start:
                fused = partial(self._project_fused, linear, site.key.blocks, start)
                override(wiring, linear, "forward", fused)
            else:
                wiring.enter_context(linear.register_forward_pre_hook(self._before_projection))
        if site.query is not None:
            last = site.query.linear if site.query.norm is None else site.query.norm
            wiring.enter_context(last.register_forward_hook(self._after_query))
        return wiring

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        weight = self.site.value.linear.weight
        if torch.is_autocast_enabled(weight.device.type):
            # Autocast would also round the key bias, which needs float32.
            dtype = torch.get_autocast_dtype(weight.device.type)
            raise InputError(
                f"NVIB attention does not run under autocast. Call model.to({dtype}) instead."
            )
        if self.prior is not None and self._folded_for != (weight.device, weight.dtype):
            self.folded = fold(self.prior, self.setting, self.site)
            self._folded_for = (weight.device, weight.dtype)
        if self.group != "encoder":
            # Families name and place the cache argument differently.
            arguments = (*args, *kwargs.values())
            self._cache = next((each for each in arguments if isinstance(each, Cache)), None)
        try:
            return self._stock_forward(*args, **kwargs)
        finally:
            self._forget_call()

    def _forget_call(self) -> None:
        self._cache = None
        self._inputs: Tensor | None = None
        self._gated: Tensor | None = None
        self._key_bias: Tensor | None = None
        self._query: Tensor | None = None
        self._projected: list[nn.Module] = []

    def _gate(self, linear: nn.Module, inputs: Tensor) -> Tensor:
        if self.site.by_hand and linear in self._projected:  # it now projects positions
            return inputs
        self._projected.append(linear)
        if self._gated is not None:  # keys and values are made from the same vectors
            gated, self._gated = self._gated, None
            return gated
        self._inputs = self._gated = inputs
        if (blur := self.folded.blur) is not None:
            self._key_bias, self._gated = blur.key_bias(inputs), inputs * blur.gate
        return self._gated

    def _before_projection(self, linear: nn.Module, args: tuple[Tensor]) -> Tensor:
        return self._gate(linear, args[0])

    def _after_query(self, _: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        if self._query is None:  # a norm that serves the keys too serves them second
            self._query = output

    def _project_fused(self, linear: nn.Module, blocks: int, start: int, inputs: Tensor) -> Tensor:
        """In each block, the outputs from `start` on read the gated inputs."""
        # Gating the inputs, not the weights, spares a second copy of the weights.
        plain, gated = inputs.flatten(0, -2), self._gate(linear, inputs).flatten(0, -2)
        weight, bias = Projection.of(linear)
        shape = (*inputs.shape[:-1], len(weight))
        if blocks == 1:
            biases = (None, None) if bias is None else (bias[:start], bias[start:])
            parts = map(
                nn.functional.linear, (plain, gated), (weight[:start], weight[start:]), biases
            )
            return torch.cat([*parts], dim=1).view(shape)
        weights = weight.unflatten(0, (blocks, -1)).mT
        first = plain.expand(blocks, -1, -1).bmm(weights[..., :start])
        rest = gated.expand(blocks, -1, -1).bmm(weights[..., start:])
        output = torch.cat([first.transpose(0, 1), rest.transpose(0, 1)], dim=2).reshape(shape)
        return output if bias is None else output.add_(bias)

    def _attend(self, given: KernelCall) -> Tensor:  # (rows, queries, heads, head_dim)
        rows, _, queries, head_dim = given.query.shape
        key_bias = None if self._key_bias is None else self._key_bias.reshape(rows, -1)
        if self.folded.blur is not None and self._cache is not None:
            if key_bias is not None and self.group == "decoder":
                key_bias = key_bias[:, -queries:]  # latent attention projects its whole cache again
            key_bias = cached_key_bias(self._cache, key_bias, given.key.shape[2], self)
        elif key_bias is not None:
            key_bias = key_bias[:, None, None, :]
        unrotated = given.query[..., : self.site.head_dim]
        if self.site.query is not None and self._query is not None:
            unrotated = self.site.query.as_heads(self._query, unrotated)
        scores, sinks = given.options.get("scores"), given.options.get("s_aux")
        if sinks is not None and self.folded.blur is not None:
            sinks = sinks + self.folded.blur.usual_bias
        call = Call(
            given.query,
            given.key,
            given.value,
            head_dim**-0.5 if given.scaling is None else given.scaling,
            unrotated_query=unrotated.to(given.value.dtype),  # a module may have widened it
            key_bias=key_bias,
            mask=given.mask,
            position_bias=given.options.get("position_bias"),
            causal=self.group == "decoder" and given.mask is None and queries > 1,
            scores=scores,
            cap=given.options.get("softcap"),
            sinks=sinks,
            is_self_causal=self.group == "decoder",
        )
        if self.observer is not None:
            inputs = None if self._inputs is None else self._inputs.reshape(rows, -1, self.width)
            if inputs is not None and self.group == "decoder":
                inputs = inputs[:, -queries:]
            seen = call if scores is None else replace(call, mask=mask_of(scores))
            self.observer(self, seen, inputs)
        return attend(call, self.folded)


class _Biases(DynamicLayer):
    """Key biases, at the end of the KV cache, where they are reordered and cropped with keys."""


def cached_key_bias(
    cache: Cache,
    new: Tensor | None,  # (rows, new keys); none when the keys all came from the cache
    keys: int,
    layer: Layer,
) -> Tensor:  # (rows, 1, 1, keys)
    """Store the new keys' bias, and return that of all the keys the layer now reads."""
    if isinstance(cache, EncoderDecoderCache):
        cache = (
            cache.cross_attention_cache if layer.group == "cross" else cache.self_attention_cache
        )
    own = cache.layers[layer.places[layer.number]]
    if not isinstance(own, DynamicLayer) or private(own, "is_compileable"):
        raise InputError(
            f"NVIB cannot keep its key bias beside a {type(own).__name__}. "
            "Generate with cache_implementation='dynamic'."
        )
    if not isinstance(cache.layers[-1], _Biases):
        cache.layers += [DynamicLayer() for _ in range(len(cache.layers), max(layer.places) + 1)]
        cache.layers += [_Biases() for _ in layer.places]
    biases: Any = cache.layers[layer.number - len(layer.places)]
    if new is not None:
        column = new[:, None, :, None]
        biases.update(column, column[..., :0])
    if biases.get_seq_length() != own.get_seq_length():
        raise InputError("The KV cache was filled under other taus. Start with an empty cache.")
    # A sliding window reads only the latest keys.
    return biases.keys[:, :, -keys:].mT
