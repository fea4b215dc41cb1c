"""Adam on a few numbers inside a frozen network, which old rows may hold to its old behaviour."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from uqtool import distributed
from uqtool.data.rows import Rows
from uqtool.fitting.nvib_learners import Learner, Outputs
from uqtool.messages import progress
from uqtool.metrics.estimates import Array
from uqtool.models.temperature import nll_curve
from uqtool.retries import BackOff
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


class Progress(NamedTuple):
    steps: int
    # By row: a classifier's `nll_curve` just before the first step that learnt from the row.
    first_sights: dict[int, Array | None]


Loss = tuple[Tensor, int, Sequence[Array | None]]  # a sum, its terms, and each row's curve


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

    def run(self, rows: Rows, anchors: Rows | None = None) -> Progress:
        """Lower the rows' NLL, and keep the anchors' predictions as they were."""
        size, generator = self.learner.step_rows, np.random.default_rng(self.seed)
        per_epoch = math.ceil(len(rows) / size)
        steps = per_epoch * min(MOST_EPOCHS, max(EPOCHS, WANTED_STEPS // per_epoch))
        new, first_sights = _shuffled(len(rows), size, generator), []
        old = _shuffled(len(anchors or ()), size // ROWS_PER_ANCHOR, generator.spawn(1)[0])
        optimiser = torch.optim.Adam(self._groups, betas=(0.8, 0.95), eps=1e-12)
        # Level for the first half, then down to zero.
        rates = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda i: min(1, 2 - 2 * i / steps))
        with progress("Fitting NVIB", steps) as advance:
            for step in range(steps):
                positions = next(new)
                gradient, found = self._gradient(rows.take(positions), self._nll)
                first_sights += list(zip(positions, found, strict=True)) * (step < per_epoch)
                if anchors:
                    held = self._gradient(anchors.take(next(old)), self._divergence)[0]
                    gradient += ANCHOR_WEIGHT * held
                # Half precision can overflow, and then the step is left out.
                gradient = (gradient / gradient.norm().clamp(min=1)).nan_to_num(0, 0, 0)
                parts = gradient.split([each.numel() for each in self._values])
                for values, part in zip(self._values, parts, strict=True):
                    values.grad = part.view_as(values).to(values)
                optimiser.step()
                rates.step()
                advance(1)
        return Progress(steps, dict(first_sights))

    def _gradient(
        self, rows: Rows, loss: Callable[[Rows], Loss]
    ) -> tuple[Tensor, list[Array | None]]:
        """Return the flat gradient of the loss for one prediction, on average."""

        @torch.enable_grad()
        def of_batch(some: Rows) -> Loss:
            total, count, found = loss(some)
            parts = torch.autograd.grad(total, self._values, materialize_grads=True)
            return torch.cat([each.flatten().cpu().double() for each in parts]), count, found

        positions, results = zip(
            *over_batches(self.learner, rows, of_batch, self._back_off), strict=True
        )
        gradients, counts, parts = zip(*results, strict=True)
        by_row = [each for part in parts for each in part]
        in_order = [by_row[at] for at in np.concatenate(positions).argsort()]
        return torch.stack(gradients).sum(dim=0) / max(1, sum(counts)), in_order

    def _fitted(self, rows: Rows) -> Outputs:
        with self.adjustable.applied():
            outputs = self.learner.outputs(rows)
        return outputs._replace(logits=outputs.logits.float() * (-self._log_temperature).exp())

    def _nll(self, rows: Rows) -> Loss:
        logits, labels, counts = self._fitted(rows)
        assert labels is not None
        found: list[Any] = [None] * len(rows)
        if self.learner.classifies:
            found = list(map(nll_curve, logits.split(counts), labels.split(counts)))
        return cross_entropy(logits, labels, reduction="sum"), len(logits), found

    def _divergence(self, rows: Rows) -> Loss:
        with torch.no_grad():
            original = self.learner.outputs(rows).logits.float() / self.temperature
        return divergence(original, self._fitted(rows).logits), len(original), [None] * len(rows)


def first_epoch(rows: int, seed: int) -> Positions:
    """Return the order in which a descent with this seed first meets its rows."""
    return np.random.default_rng(seed).permutation(rows)


def _shuffled(rows: int, size: int, generator: np.random.Generator) -> Iterator[Positions]:
    while True:
        yield from map(np.sort, np.array_split(generator.permutation(rows), math.ceil(rows / size)))
