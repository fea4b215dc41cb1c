"""Projections that are linear in effect but not by type, each as a plain layer in its place.

Among them are adapters, 1 × 1 convolutions, a layer with its batch norm, and a weight that an
attention module multiplies by itself.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from uqtool.nvib.redirect import intercept, override

# Probes this large keep a bias from rounding the weights away, and show any clipping.
PROBE_SIZE = 64


class Projection(NamedTuple):
    weight: Tensor  # (outputs, width)
    bias: Tensor | None

    @classmethod
    def of(cls, layer: Any) -> "Projection":
        """Return a layer's weight and bias. GPT-2's Conv1D holds its weight transposed."""
        return cls(layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)


def rounding(tensor: Tensor) -> float:
    return max(1e-4, 4 * torch.finfo(tensor.dtype).eps)


def is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    return bool((found - expected).abs().max() <= rounding(expected) * expected.abs().max())


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, StandIn) or type(layer).forward in (nn.Linear.forward, Conv1D.forward)


class StandIn(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def projection(self) -> Projection:
        raise NotImplementedError

    def route(self, wiring: ExitStack, module: nn.Module) -> None:
        """Take the layer's place in this attention module, until `wiring` closes."""
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        return self.projection().weight

    @property
    def bias(self) -> Tensor | None:
        return self.projection().bias

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, *self.projection())


class Probed(StandIn):
    """Its weight is what the layer makes of each unit vector."""

    def __init__(self, layer: nn.Module, inputs: Tensor, axis: int) -> None:
        super().__init__(layer)
        self.axis, self.width, self.axes = axis, inputs.shape[axis], inputs.ndim
        self._copy: Projection | None = self._probe(inputs)
        own = [getattr(layer, name, None) for name in Projection._fields]
        if torch.is_tensor(own[0]) and own[0].is_floating_point() and hasattr(layer, "bias"):
            expected = self.forward(inputs.movedim(axis, -1))
            with suppress(RuntimeError, IndexError):  # its weight has another shape
                if is_close(linear(inputs.movedim(axis, -1), *self._own()), expected):
                    self._copy = None

    @classmethod
    @torch.no_grad()
    def of(cls, layer: nn.Module, inputs: Tensor) -> "Probed | None":
        """Return none unless the layer is linear in each token, channels last or first."""
        for axis in (-1, 1):
            with suppress(RuntimeError, ValueError, TypeError, IndexError, AttributeError):
                found, tried = cls(layer, inputs, axis), (inputs, PROBE_SIZE * inputs)
                if all(is_close(found.run(x), type(layer).forward(layer, x)) for x in tried):
                    return found
        return None

    def projection(self) -> Projection:
        if self._copy is None:
            return self._own()
        like = next((x for x in self.layer.parameters() if x.is_floating_point()), self._copy[0])
        if (like.device, like.dtype) != (self._copy.weight.device, self._copy.weight.dtype):
            self._copy = self._probe(like)
        return self._copy

    def route(self, wiring: ExitStack, module: nn.Module) -> None:
        override(wiring, self.layer, "forward", self.run)

    def run(self, inputs: Tensor) -> Tensor:
        inner = [each for each in self.layer.modules() if each is not self.layer]
        if any(each._forward_pre_hooks or each._forward_hooks for each in inner):
            with torch.no_grad():  # only for whatever reads features there
                type(self.layer).forward(self.layer, inputs)
        return self(inputs.movedim(self.axis, -1)).movedim(-1, self.axis).contiguous()

    def _own(self) -> Projection:
        return Projection(self.layer.weight.flatten(1), self.layer.bias)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _probe(self, like: Tensor) -> Projection:
        """The last probe is zero."""
        probes = PROBE_SIZE * torch.eye(self.width + 1, self.width).to(like)
        shaped = probes.view(len(probes), *[1] * (self.axes - 2), -1).movedim(-1, self.axis)
        outputs = type(self.layer).forward(self.layer, shaped.contiguous()).flatten(1)
        return Projection(((outputs[:-1] - outputs[-1]) / PROBE_SIZE).T.contiguous(), outputs[-1])


class Borrowed(StandIn):
    """A linear layer's weight, which the module uses with a bias of its own."""

    def __init__(self, layer: nn.Module, bias: Tensor | None) -> None:
        super().__init__(layer)
        self._bias = None if bias is None else bias.detach()

    def projection(self) -> Projection:
        weight = self.layer.weight
        return Projection(weight, None if self._bias is None else self._bias.to(weight))

    def route(self, wiring: ExitStack, module: nn.Module) -> None:
        intercept(wiring, module, _Borrowing([self.layer], self._itself))

    def _itself(self, *_: Any) -> "Borrowed":  # unlike a lambda, it follows a deep copy
        return self


class _Borrowing(TorchFunctionMode):
    """Hands a product with a layer's weight, under another bias, to what `find` returns."""

    def __init__(self, layers: list[Any], find: Callable[..., StandIn]) -> None:
        super().__init__()
        self.layers, self.find = layers, find

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
            for layer in self.layers:
                if given["weight"] is layer.weight and given.get("bias") is not layer.bias:
                    return self.find(layer, given.get("bias"))(given["input"])
        return func(*args, **(kwargs or {}))


class StandIns:
    """Finds a module's stand-ins as it runs with gradients on, and lets them do the work."""

    def __init__(self, module: nn.Module, hooks: ExitStack, met: Callable[[StandIn], None]) -> None:
        self.found: dict[nn.Module, Any] = {}
        self._met = met
        for layer in module.modules():
            if layer is not module and _may_be_linear(layer):
                override(hooks, layer, "forward", partial(self._tried, layer, layer.forward))
        plain = [each for each in module.modules() if isinstance(each, nn.Linear)]
        intercept(hooks, module, _Borrowing(plain, partial(self._once, Borrowed)))

    def _tried(self, layer: nn.Module, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Without gradients, a layer around this one is being probed.
        is_simple = len(args) == 1 and torch.is_tensor(args[0]) and args[0].is_floating_point()
        is_tried = is_simple and not kwargs and torch.is_grad_enabled()
        found = is_tried and self._once(Probed.of, layer, args[0])
        return found.run(*args) if found else stock(*args, **kwargs)

    def _once(self, make: Callable[..., Any], layer: nn.Module, given: Tensor | None) -> Any:
        if layer not in self.found:
            self.found[layer] = make(layer, given)
            if self.found[layer] is not None:
                self._met(self.found[layer])
        return self.found[layer]


def _may_be_linear(layer: nn.Module) -> bool:
    """On a small probe, a wider convolution could pass for one that reads each token alone."""
    sizes = [getattr(x, name, 1) for x in layer.modules() for name in ("kernel_size", "stride")]
    is_pointwise = all(size in (1, (1,), (1, 1)) for size in sizes)
    has_matrix = any(each.ndim > 1 for each in (*layer.parameters(), *layer.buffers()))
    return has_matrix and is_pointwise and not is_linear(layer)
