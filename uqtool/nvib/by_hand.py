"""Attention that is written by hand: a product of queries and keys, a softmax, and a product.

The module's own code makes the scores, with any position terms and masks. Its softmax and its
second product together are then answered as one call of a kernel.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqtool.nvib.projections import is_close
from uqtool.nvib.redirect import Handler, KernelCall, Obstacle, intercept

PRODUCTS = (
    *(torch.matmul, torch.bmm, torch.baddbmm),
    *(Tensor.matmul, Tensor.bmm, Tensor.baddbmm, Tensor.__matmul__),
)
SOFTMAXES = (nn.functional.softmax, torch.softmax, Tensor.softmax)
MASKED = -5000  # a score below this; some families mask by adding only -10,000

Operands = tuple[Tensor, Tensor]


class Form(NamedTuple):
    product: int  # that of the queries and the keys, counted back from the softmax
    heads: int
    scaling: float  # of that product, in the scores

    def call(self, products: list[Operands], scores: Tensor, value: Tensor) -> KernelCall:
        query, key = products[self.product]
        query, key, value = (
            each if each.ndim != 3 else each.unflatten(0, (-1, self.heads))
            for each in (query, key.mT, value)
        )
        options = {"scores": scores.reshape(*query.shape[:-1], -1)}
        return KernelCall(query, key, value, None, self.scaling, False, options)

    def redirect(self, wiring: ExitStack, module: nn.Module, handler: Handler) -> None:
        """Answer the module's attention with `handler`, until `wiring` closes."""
        intercept(wiring, module, _Answered(self, handler))


def mask_of(scores: Tensor) -> Tensor:
    return scores[:, :1] > MASKED


def _operands(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Operands | None:
    """Return those of a product of two batches of matrices. A weight is only one matrix."""
    if func not in PRODUCTS:
        return None
    named = (kwargs[name] for name in ("other", "mat2", "batch1", "batch2") if name in kwargs)
    left, right = (*args, *named)[-2:]
    return (left, right) if min(left.ndim, right.ndim) > 2 else None


class _Answered(TorchFunctionMode):
    def __init__(self, form: Form, handler: Handler) -> None:
        super().__init__()
        self.form, self.handler, self.is_done = form, handler, False
        self.products: list[Operands] = []
        self.scores: Tensor | None = None

    def __exit__(self, *error: Any) -> None:
        self.products, self.scores, self.is_done = [], None, False  # for the module's next call
        super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.scores is None and func in SOFTMAXES:
            # Any other use of the weights would be wrong, and so fails the check of identity.
            self.scores = args[0]
            return args[0].new_full((), math.nan).expand_as(args[0])
        if not self.is_done and (operands := _operands(func, args, kwargs)):
            if self.scores is not None:
                self.is_done = True
                output = self.handler(self.form.call(self.products, self.scores, operands[1]))
                return output.transpose(1, 2).reshape(*operands[0].shape[:-1], -1).contiguous()
            self.products.append(operands)
        return func(*args, **kwargs)


class Recording(TorchFunctionMode):
    """Watches one run of a module, which goes on as it would."""

    def __init__(self) -> None:
        super().__init__()
        self.products: list[Operands] = []
        self.results: list[tuple[Tensor, float]] = []  # each cut from the graph, and its factor
        self.softmaxes: list[Operands] = []  # the scores and the weights
        self.mixed: list[Operands] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if func in SOFTMAXES:
            self.softmaxes.append((args[0], result))
        elif (operands := _operands(func, args, kwargs)) and self.softmaxes:
            self.mixed.append(operands)
            return result.detach()
        elif operands:
            self.products.append(operands)
            self.results.append((result.detach().requires_grad_(), kwargs.get("alpha", 1)))
            return self.results[-1][0].clone()
        return result

    def call(self, rows: int) -> tuple[Form, KernelCall]:
        if len(self.softmaxes) != 1 or not self.products or len(self.mixed) != 1:
            raise Obstacle("computes attention in its own way, not by one softmax of a product")
        ((scores, weights),), ((used, value),) = self.softmaxes, self.mixed
        is_usual = is_close(weights, scores.softmax(dim=-1, dtype=weights.dtype))
        if weights._version or not (is_usual and is_close(used.flatten(), weights.flatten())):
            raise Obstacle("changes its attention weights, or uses them in its own way")
        noise = torch.rand(scores.shape, generator=torch.Generator().manual_seed(0)).to(scores) + 1
        for at, (result, factor) in enumerate(self.results, start=-len(self.results)):
            is_shaped = result.numel() == scores.numel() and result.shape[-2:] == scores.shape[-2:]
            if is_shaped and (slope := _slope(scores, result, noise)):
                form = Form(at, max(len(result) // rows, 1), slope * factor)
                if result.ndim == 3 and len(result) % rows:
                    break
                call = form.call(self.products, scores, value)
                return form, call._replace(mask=mask_of(call.options["scores"]))
        raise Obstacle("does not take its scores from queries and keys by one factor")


def _slope(scores: Tensor, product: Tensor, noise: Tensor) -> float | None:
    """Return the one factor by which each unmasked score follows its own entry of the product."""
    if not scores.requires_grad:
        return None
    (gradient,) = torch.autograd.grad(scores, product, noise, retain_graph=True, allow_unused=True)
    if gradient is None or not gradient.any():
        return None
    slopes = (gradient.reshape(noise.shape) / noise)[gradient.reshape(noise.shape) != 0]
    return float(slopes.double().mean()) if is_close(slopes, slopes[:1].expand_as(slopes)) else None
