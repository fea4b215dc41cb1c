"""Finding a network's stages, the activations through which everything passes, by watching it run.

In a residual network those are the outputs of its blocks. Autograd's graph shows them whatever the
modules are called: they are the nodes that lie on every path from the output back to the input.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Stage(NamedTuple):
    """One activation on every path from the input to the features."""

    module: str
    call: int  # a module may run several times in a pass
    channels_first: bool
    shape: tuple[int, ...]  # of one row's positions, and then its channels


def first_tensor(output: Any) -> Tensor | None:
    output = output[0] if isinstance(output, tuple | list) and output else output
    return output if isinstance(output, Tensor) else None


def find_stages(network: nn.Module, run: Callable[[], Tensor], rows: int) -> list[Stage]:
    """Return the stages in order, with weights between each and the next. None may be trained."""
    seen: list[tuple[Any, int, Stage]] = []
    calls: Counter[str] = Counter()
    weighted: list[nn.Module] = []

    def watch(name: str, module: nn.Module, _: object, output: Any) -> Any:
        calls[name] += 1
        if not isinstance(module, nn.Embedding) and _out_width(module):
            weighted.append(module)
        x = first_tensor(output)
        if x is None or x.dim() not in (3, 4) or len(x) != rows or not x.is_floating_point():
            return None
        if is_start := not seen and x is output:
            x = x.detach().requires_grad_().clone()
        if x.grad_fn is not None:
            first = _has_channels_first(x, weighted[-1] if weighted else None)
            shape = tuple((x.movedim(1, -1) if first else x).shape[1:])
            seen.append((x.grad_fn, len(weighted), Stage(name, calls[name], first, shape)))
        return x if is_start else None

    with ExitStack() as hooks, torch.enable_grad():
        for name, module in network.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(watch, name)))
        stages = _on_every_path(run().grad_fn)
    # Of those with no weights between them, the last is past the activation and the norm.
    latest = {n: each for node, n, each in seen if node in stages and max(each.shape[:-1]) > 1}
    return list(latest.values())


def _on_every_path(end: Any) -> set[Any]:
    """Return the nodes that nothing bypasses, by walking back to each after all of its users."""
    if end is None:
        return set()
    users: Counter[Any] = Counter()
    unvisited = [end]
    while unvisited:
        for source in _sources(unvisited.pop()):
            if source not in users:
                unvisited.append(source)
            users[source] += 1
    found, waiting, ready = set(), {end}, [end]
    while ready:
        waiting.remove(node := ready.pop())
        if not waiting:  # else a path to one of those goes round this node
            found.add(node)
        for source in _sources(node):
            waiting.add(source)
            users[source] -= 1
            if not users[source]:
                ready.append(source)
    return found


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def _out_width(module: nn.Module) -> int:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None and isinstance(getattr(module, "out_channels", None), int):
        weight = getattr(module, "weight", None)  # under a weight norm
    if not isinstance(weight, Tensor) or weight.dim() < 2:
        return 0
    return getattr(module, "nf", len(weight))  # GPT-2's linear layers are transposed


def _has_channels_first(x: Tensor, latest: nn.Module | None) -> bool:
    """The latest layer with weights says how many channels there are."""
    width = _out_width(latest) if latest else 0
    if (x.shape[1] == width) != (x.shape[-1] == width):
        return x.shape[1] == width
    if x.shape[1] == width:
        return isinstance(latest, nn.Conv1d | nn.Conv2d)
    return x.dim() == 4 and not x.shape[1] == x.shape[2] != x.shape[3]
