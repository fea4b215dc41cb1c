"""Seeded stochastic gradient descent, for the heads whose objective is not convex."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from uqtool.errors import FitError
from uqtool.heads.base import FitData

REPORT_EVERY = 10  # steps
BETA2 = 0.95  # Adam's β₂, short because a shrinking posterior's gradients fall by many orders

Rates = Sequence[tuple[Sequence[Tensor], float]]  # parameters, and their peak learning rate


class Draws:
    """Random numbers from one seed. They are drawn on the CPU, so every device gets the same."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.generator, self.device = torch.Generator().manual_seed(seed), device

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device)

    def uniform(self, *shape: int) -> Tensor:  # on (−1, 1)
        return (2 * torch.rand(shape, generator=self.generator) - 1).to(self.device)

    def antithetic(self, count: int, *shape: int) -> Tensor:  # (count, *shape)
        half = self.normal((count + 1) // 2, *shape)
        return torch.cat([half, -half])[:count]

    def rows(self, rows: int, most: int) -> Tensor | slice:
        """Return an index of all the rows, or of a sample if they are more than `most`."""
        if rows <= most:
            return slice(None)
        return torch.randperm(rows, generator=self.generator)[:most].to(self.device)


def shared_product(x: Tensor, matrices: Tensor) -> Tensor:  # (rows, d), (fits, d, columns)
    """Return x @ matrices as one product. Broadcasting would copy x for every fit."""
    product = x @ matrices.transpose(0, 1).flatten(1)
    return product.unflatten(1, (len(matrices), -1)).transpose(0, 1)


def step_limit(data: FitData, default: int) -> int:
    return min(default, data.settings.max_steps or default)


def descend(
    loss: Callable[[int], Tensor],  # step -> scalar
    rates: Rates,
    steps: int,
    name: str,
    progress: Callable[[str], None],
) -> None:
    """Run Adam to the end of a cosine schedule."""
    for _ in descent(loss, rates, steps, name, progress):
        pass


def descent(
    loss: Callable[[int], Tensor],
    rates: Rates,
    steps: int,
    name: str,
    progress: Callable[[str], None],
) -> Iterator[int]:
    """Yield the count of steps after each one, so that the caller can watch and stop early."""
    parameters = [each for group, _ in rates for each in group]
    peaks = [rate for group, rate in rates for _ in group]
    # Importing torch.optim's machinery takes longer than most of these fits.
    firsts = [torch.zeros_like(each) for each in parameters]
    seconds = [torch.zeros_like(each) for each in parameters]

    for step in range(1, steps + 1):
        if step % REPORT_EVERY == 1:
            progress(f"{name}, step {step} of {steps}")
        for each in parameters:
            each.requires_grad_()
        with torch.enable_grad():
            value = loss(step)
            gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
        if not (value + sum(each.sum() for each in gradients)).isfinite():
            raise FitError(
                f"The {name} diverged at step {step}. Check the data for huge values, "
                "return its settings to their defaults, or use another --head."
            )
        decay = (1 + math.cos(math.pi * (step - 1) / steps)) / 2
        correction = math.sqrt(1 - BETA2**step) / (1 - 0.9**step)
        for each, gradient, first, second, peak in zip(
            parameters, gradients, firsts, seconds, peaks, strict=True
        ):
            gradient = gradient.detach()  # torch 2.9 tracks the zeros of an unused parameter
            first.lerp_(gradient, 0.1)
            second.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
            each.requires_grad_(False)
            each.addcdiv_(first, second.sqrt().add_(1e-8), value=-peak * decay * correction)
        yield step
