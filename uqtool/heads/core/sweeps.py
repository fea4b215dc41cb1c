"""A few preconditioned sweeps over shuffled blocks, where L-BFGS would need dozens of passes."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor

from uqtool.heads.base import FitData, Linear
from uqtool.heads.core.chunks import CHUNK_ROWS
from uqtool.heads.core.design import Block, Design
from uqtool.heads.core.folds import MOST_SEARCH_ROWS

HUGE = 2**35  # rows × features × classes
SWEEPS = 3
FEWEST_STEPS = 24  # in a sweep
NEWTON_STEPS = 1.5  # what the steps of a sweep add up to, at their first rate
CURVATURE_ROWS = 10_000


def is_huge(data: FitData) -> bool:
    return len(data.targets) > MOST_SEARCH_ROWS and data.features.numel() * data.classes >= HUGE


def blocks_of(
    design: Design, rows: Tensor | None = None, centre: Linear | None = None
) -> Iterable[Block]:
    """Return the rows as the solver for a problem of this size takes them."""
    if not is_huge(design.data):
        return design.blocks(rows, centre)
    every = torch.arange(len(design.data.targets), device=design.z.device)
    return Sweeps(design, every if rows is None else rows, centre)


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
                mean.addcdiv_(
                    gradient, curvature, value=-NEWTON_STEPS * left / (SWEEPS * self.steps)
                )
                left -= 1
        return mean
