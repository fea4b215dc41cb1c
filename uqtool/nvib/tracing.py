"""Following keys, values and queries back to the linear layer that made them, by autograd."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uqtool.nvib.projections import Projection, StandIns, is_linear
from uqtool.nvib.redirect import Obstacle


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
    offset: Tensor | None = None  # that the module adds to them

    def select(self, tensor: Tensor, axis: int) -> Tensor:
        axis %= tensor.ndim
        blocks = tensor.unflatten(axis, (self.blocks, -1))
        picked = blocks.narrow(axis + 1, self.columns.start, len(self.columns))
        return picked.flatten(axis, axis + 1)

    def projection(self) -> Projection:
        weight, bias = Projection.of(self.linear)
        bias = None if bias is None else self.select(bias, 0)
        if self.offset is not None:
            bias = self.offset.to(weight) + (0 if bias is None else bias)
        return Projection(self.select(weight, 0), bias)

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

    def __init__(self, module: nn.Module, hooks: ExitStack, *, plain_only: bool) -> None:
        self.steps: list[_Step] = []

        def watch(layer: nn.Module) -> None:
            hooks.enter_context(layer.register_forward_hook(self._cut))

        self._replaced = {} if plain_only else StandIns(module, hooks, watch).found
        for layer in module.modules():
            if is_linear(layer) or "Norm" in type(layer).__name__:
                watch(layer)

    @property
    def rows(self) -> int:
        return len(self.steps[0].inputs) if self.steps else 1

    def trace(self, tensor: Tensor, what: str, *, may_recur: bool = False) -> Traced:
        """Return the source of a (rows, heads, tokens, head_dim) tensor, which `what` names.

        With `may_recur`, its layer may go on to project something else, such as positions.
        """
        step, used = self._nearest(tensor, what)
        last, normed = step, None
        if not is_linear(step.layer):
            normed = step.inputs
            step, used = self._nearest(normed, what)
        if not is_linear(step.layer) or used.sum() * step.leaf[..., 0].numel() != tensor.numel():
            raise Obstacle(f"does not make its {what} from its inputs one for one")
        uses = [each for each in self.steps if each.layer is step.layer]
        if uses[0] is not step or (uses[1:] and not may_recur):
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

    def refuse_other_uses(self, values: Source, output: Any) -> None:
        """Attention's result is cut from the graph, so no gradient may reach the values."""

        def reads(tensor: Any, step: _Step) -> bool:
            if not (torch.is_tensor(tensor) and tensor.requires_grad):
                return False
            noise = tensor.detach().sin() + 1
            (found,) = torch.autograd.grad(tensor, step.leaf, noise, True, materialize_grads=True)
            return bool((values.select(found, -1) if step.layer is values.linear else found).any())

        reached: list[_Step] = []
        for step in self.steps:
            if step.layer is values.linear or any(reads(step.inputs, each) for each in reached):
                reached.append(step)
        outputs = output if isinstance(output, tuple) else [output]
        if any(reads(each, step) for each in outputs for step in reached):
            raise Obstacle("also uses its values outside attention")

    def _cut(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        is_replaced = self._replaced.get(layer) and not is_linear(layer)
        if is_replaced or not (args and torch.is_tensor(output) and torch.is_grad_enabled()):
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
            raise Obstacle(f"does not take its {what} from one linear map of each token")
        return found[0]


def _blocks(used: Tensor, what: str) -> tuple[int, range]:
    """Describe a mask of outputs as one run of columns in each of some equal blocks."""
    starts = (used & ~torch.cat([used.new_zeros(1), used[:-1]])).nonzero()[:, 0]
    blocks, start = len(starts), int(starts[0])
    if len(used) % blocks or not (used.view(blocks, -1) == used[: len(used) // blocks]).all():
        raise Obstacle(f"scatters its {what} over a layer's outputs")
    return blocks, range(start, start + int(used.sum()) // blocks)
