"""Adam on a few numbers inside a frozen network, which old rows may hold to its old behaviour."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from uqtool import distributed
from uqtool.backbones.batching import BackOff
from uqtool.data.rows import Rows
from uqtool.fitting.nvib_learners import Learner, Outputs
from uqtool.messages import progress
from uqtool.metrics.estimates import Array
from uqtool.models.temperature import nll_curve
from uqtool.sampling import Positions

EPOCHS, MOST_EPOCHS, WANTED_STEPS = 2, 4, 40
TEMPERATURE_RATE = 0.02
ROWS_PER_ANCHOR = 4
ANCHOR_WEIGHT = 0.5


class Adjustable(Protocol):
    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the numbers to move and their rates, as torch's optimisers take them."""

    def applied(self) -> AbstractContextManager[object]:
        """Run the network with their present values. Outside, it is the original."""


def curves(learner: Learner, rows: Rows) -> Array:  # (rows, temperatures + 1)
    """Return each row's `nll_curve`, with the network as it is now."""

    def score(some: Rows) -> list[Array]:
        logits, labels, counts = learner.outputs(some)
        assert labels is not None
        return list(map(nll_curve, logits.split(counts), labels.split(counts)))

    with torch.no_grad():
        found = over_batches(learner, rows, score)
    order = np.concatenate([positions for positions, _ in found])
    return np.stack([row for _, part in found for row in part])[order.argsort()]


def over_batches(
    learner: Learner, rows: Rows, run: Callable[[Rows], Any], back_off: BackOff | None = None
) -> list[tuple[Positions, Any]]:
    """Return each batch's positions and result. Processes share the batches, and all get all."""
    batches, retry = learner.batches(rows), back_off or BackOff()

    def in_parts(batch: Positions) -> Any:
        return retry(lambda part: (batch[part], run(rows.take(batch[part]))), len(batch))

    found = distributed.shared_out(len(batches), lambda mine: [in_parts(batches[i]) for i in mine])
    return [part for parts in found for part in parts]


def divergence(original: Tensor, changed: Tensor) -> Tensor:  # logits (predictions, classes)
    """Return KL(original ‖ changed), summed over the predictions."""
    before, after = original.log_softmax(dim=1), changed.log_softmax(dim=1)
    return (before.exp() * (before - after)).sum()


@dataclass
class Descent:
    learner: Learner
    adjustable: Adjustable
    temperature: float  # the original's best, where the fitted one starts
    seed: int

    def __post_init__(self) -> None:
        self._log_temperature = torch.tensor(math.log(self.temperature), requires_grad=True)
        self._groups = [
            *self.adjustable.parameter_groups(),
            {"params": [self._log_temperature], "lr": TEMPERATURE_RATE},
        ]
        self._values = [each for group in self._groups for each in group["params"]]
        self._back_off = BackOff()

    def run(self, rows: Rows, anchors: Rows | None = None) -> int:
        """Lower the rows' NLL, and keep the anchors' predictions as they were. Return the steps."""
        size, generator = self.learner.step_rows, np.random.default_rng(self.seed)
        per_epoch = math.ceil(len(rows) / size)
        steps = per_epoch * min(MOST_EPOCHS, max(EPOCHS, WANTED_STEPS // per_epoch))
        new = _shuffled(rows, size, generator)
        old = anchors and _shuffled(anchors, size // ROWS_PER_ANCHOR, generator.spawn(1)[0])
        optimiser = torch.optim.Adam(self._groups, betas=(0.8, 0.95), eps=1e-12)
        # Level for the first half, then down to zero.
        rates = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda i: min(1, 2 - 2 * i / steps))
        with progress("Fitting NVIB", steps) as advance:
            for _ in range(steps):
                gradient = self._gradient(next(new), self._nll)
                if old:
                    gradient += ANCHOR_WEIGHT * self._gradient(next(old), self._divergence)
                # Half precision can overflow, and then the step is left out.
                gradient = (gradient / gradient.norm().clamp(min=1)).nan_to_num(0, 0, 0)
                parts = gradient.split([each.numel() for each in self._values])
                for values, part in zip(self._values, parts, strict=True):
                    values.grad = part.view_as(values).to(values)
                optimiser.step()
                rates.step()
                advance(1)
        return steps

    def _gradient(self, rows: Rows, loss: Callable[[Rows], tuple[Tensor, int]]) -> Tensor:
        """Return the flat gradient of the loss for one prediction, on average."""

        @torch.enable_grad()
        def of_batch(some: Rows) -> tuple[Tensor, int]:
            total, count = loss(some)
            parts = torch.autograd.grad(total, self._values, materialize_grads=True)
            return torch.cat([each.flatten().cpu().double() for each in parts]), count

        found = [each for _, each in over_batches(self.learner, rows, of_batch, self._back_off)]
        return torch.stack([x for x, _ in found]).sum(dim=0) / max(1, sum(n for _, n in found))

    def _fitted(self, rows: Rows) -> Outputs:
        with self.adjustable.applied():
            outputs = self.learner.outputs(rows)
        return outputs._replace(logits=outputs.logits.float() * (-self._log_temperature).exp())

    def _nll(self, rows: Rows) -> tuple[Tensor, int]:
        logits, labels, _ = self._fitted(rows)
        assert labels is not None
        return cross_entropy(logits, labels, reduction="sum"), len(logits)

    def _divergence(self, rows: Rows) -> tuple[Tensor, int]:
        with torch.no_grad():
            original = self.learner.outputs(rows).logits.float() / self.temperature
        return divergence(original, self._fitted(rows).logits), len(original)


def _shuffled(rows: Rows, size: int, generator: np.random.Generator) -> Iterator[Rows]:
    while True:
        for part in np.array_split(generator.permutation(len(rows)), math.ceil(len(rows) / size)):
            yield rows.take(np.sort(part))
