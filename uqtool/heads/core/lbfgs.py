"""L-BFGS for problems that arrive preconditioned, with their own gradient.

torch.optim.LBFGS shrinks its first step by the gradient's size and stops on absolute changes.
Both waste most of the ten or so evaluations that a problem with unit curvature needs.
"""

import math
from collections import deque
from collections.abc import Callable

from torch import Tensor

from uqtool.errors import FitError

HISTORY = 8
MAX_STEPS = 500
MAX_HALVINGS = 30


def minimise(
    objective: Callable[[Tensor], tuple[float, Tensor]],  # point -> value, gradient
    start: Tensor,
    tolerance: float,  # stop at this relative decrease
    max_steps: int = MAX_STEPS,
) -> Tensor:
    point = start
    value, gradient = objective(point)
    if not math.isfinite(value):
        raise FitError("The head's objective is not finite. Check the features for huge values.")
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=HISTORY)

    for _ in range(max_steps):
        step = -_inverse_hessian_times(gradient, history)
        for _ in range(MAX_HALVINGS):
            new_value, new_gradient = objective(point + step)
            if new_value <= value + 1e-4 * _dot(gradient, step):
                break
            step /= 2
        else:
            break  # what is left to gain is below rounding
        change = new_gradient - gradient
        if (curvature := _dot(step, change)) > 0:
            history.append((step, change, curvature))
        converged = value - new_value <= tolerance * abs(new_value)
        point, value, gradient = point + step, new_value, new_gradient
        if converged:
            break
    return point


def _inverse_hessian_times(vector: Tensor, history: deque[tuple[Tensor, Tensor, float]]) -> Tensor:
    result = vector.clone()
    weights = []
    for step, change, curvature in reversed(history):
        weights.append(_dot(step, result) / curvature)
        result.sub_(change, alpha=weights[-1])
    if history:
        _, change, curvature = history[-1]
        result *= curvature / _dot(change, change)
    for (step, change, curvature), weight in zip(history, reversed(weights), strict=True):
        result.add_(step, alpha=weight - _dot(change, result) / curvature)
    return result


def _dot(left: Tensor, right: Tensor) -> float:
    return float(left.flatten() @ right.flatten())
