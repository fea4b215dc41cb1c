"""The solvers: preconditioned L-BFGS, sweeps over shuffled blocks, and seeded gradient descent."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from uqtool.errors import FitError
from uqtool.heads.base import FitData, Linear
from uqtool.heads.core.chunks import CHUNK_ROWS
from uqtool.heads.core.coordinates import Block, Design
from uqtool.heads.core.folds import MOST_SEARCH_ROWS

HISTORY = 8
MAX_STEPS = 500
MAX_HALVINGS = 30

HUGE = 2**35  # rows × features × classes
SWEEPS = 3
FEWEST_STEPS = 24  # in a sweep
NEWTON_STEPS = 1.5  # what the steps of a sweep add up to, at their first rate
CURVATURE_ROWS = 10_000

REPORT_EVERY = 10  # steps
BETA2 = 0.95  # Adam's β₂, short because a shrinking posterior's gradients fall by many orders

Objective = Callable[[Tensor], tuple[float, Tensor]]  # point -> value, gradient
Loss = Callable[[int], Tensor]  # step -> scalar
Progress = Callable[[str], None]
Rates = Sequence[tuple[Sequence[Tensor], float]]  # parameters, and their peak learning rate


def with_gradient(loss: Callable[[Tensor], Tensor]) -> Objective:
    @torch.enable_grad()
    def objective(point: Tensor) -> tuple[float, Tensor]:
        point = point.detach().requires_grad_()
        value = loss(point)
        return float(value.detach()), torch.autograd.grad(value, point)[0]

    return objective


def lbfgs(
    objective: Objective,
    start: Tensor,
    tolerance: float,  # stop at this relative decrease
    max_steps: int = MAX_STEPS,
) -> Tensor:
    """Minimise a problem that arrives preconditioned, with its own gradient.

    torch.optim.LBFGS shrinks its first step by the gradient's size and stops on absolute changes.
    Both waste most of the ten or so evaluations that a problem with unit curvature needs.
    """
    point = start
    value, gradient = objective(point)
    gradient = gradient.flatten()  # as are the steps, so that a product is one call
    if not math.isfinite(value):
        raise FitError("The head's objective is not finite. Check the features for huge values.")
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=HISTORY)

    for _ in range(max_steps):
        step = -_inverse_hessian_times(gradient, history)
        for _ in range(MAX_HALVINGS):
            reached = point + step.view_as(point)
            new_value, new_gradient = objective(reached)
            if new_value <= value + 1e-4 * gradient.dot(step).item():
                break
            step /= 2
        else:
            break  # what is left to gain is below rounding
        change = new_gradient.flatten() - gradient
        if (curvature := step.dot(change).item()) > 0:
            history.append((step, change, curvature))
        converged = value - new_value <= tolerance * abs(new_value)
        point, value, gradient = reached, new_value, new_gradient.flatten()
        if converged:
            break
    return point


def _inverse_hessian_times(vector: Tensor, history: deque[tuple[Tensor, Tensor, float]]) -> Tensor:
    result = vector.clone()
    weights = []
    for step, change, curvature in reversed(history):
        weights.append(step.dot(result).item() / curvature)
        result.sub_(change, alpha=weights[-1])
    if history:
        _, change, curvature = history[-1]
        result *= curvature / change.dot(change).item()
    for (step, change, curvature), weight in zip(history, reversed(weights), strict=True):
        result.add_(step, alpha=weight - change.dot(result).item() / curvature)
    return result


def is_huge(data: FitData) -> bool:
    return len(data.targets) > MOST_SEARCH_ROWS and data.features.numel() * data.classes >= HUGE


def blocks_of(
    design: Design, rows: Tensor | None = None, centre: Linear | None = None
) -> Iterable[Block]:
    """Return the rows as the solver for a problem of this size takes them."""
    rows = design.data.all_rows() if rows is None else rows
    return Sweeps(design, rows, centre) if is_huge(design.data) else design.blocks(rows, centre)


class Sweeps:
    """Some rows of a design, in a new order on each pass."""

    def __init__(self, design: Design, rows: Tensor, centre: Linear | None) -> None:
        self.design, self.rows, self.centre = design, rows, centre
        self.steps = max(FEWEST_STEPS, -(-len(rows) // CHUNK_ROWS))
        self._generator = torch.Generator().manual_seed(design.data.seed)

    def __iter__(self) -> Iterator[Block]:
        order = torch.randperm(len(self.rows), generator=self._generator)
        for rows in self.rows[order.to(self.rows.device)].tensor_split(self.steps):
            yield from self.design.blocks(rows, self.centre)

    def descend(
        self,
        mean: Tensor,  # (classes, columns), where to start
        s: float,
        chances: Callable[[Block, Tensor], Tensor],  # under this mean: (classes, rows)
    ) -> Tensor:
        """Minimise the cross-entropy plus ‖mean‖²/2s, with a rate that falls to zero."""
        some = min(self.steps, -(-self.steps * CURVATURE_ROWS // len(self.rows)))
        curvature = torch.full_like(mean, 1 / s)
        for block in islice(self, some):
            probs = chances(block, mean)
            curvature.addmm_(probs * (1 - probs), block.squares, alpha=self.steps / some)
        # A class has few rows in that sample, and too low a curvature would throw its weights out.
        curvature = curvature.maximum(curvature.mean(dim=0))
        mean, left = mean.clone(), SWEEPS * self.steps
        for _ in range(SWEEPS):
            for block in self:
                gradient = (mean / (s * self.steps)).addmm_(chances(block, mean), block.z)
                gradient.index_add_(0, block.labels, block.z, alpha=-1)
                rate = NEWTON_STEPS * left / (SWEEPS * self.steps)
                mean.addcdiv_(gradient, curvature, value=-rate)
                left -= 1
        return mean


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


def descend(loss: Loss, rates: Rates, steps: int, name: str, progress: Progress) -> None:
    """Run Adam to the end of a cosine schedule."""
    for _ in descent(loss, rates, steps, name, progress):
        pass


def descent(loss: Loss, rates: Rates, steps: int, name: str, progress: Progress) -> Iterator[int]:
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
