"""The default way to set NVIB: fit its variances and its prior, if held-out rows confirm a gain."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.nn.functional import cross_entropy

from uqtool import distributed
from uqtool.backbones.token_scores import best_temperature, nll_curve
from uqtool.data.rows import Rows
from uqtool.fitting.nvib.models import Classifier, Model, Outputs, in_row_order, units_of
from uqtool.fitting.nvib.search import Confirmation, finite_or_none
from uqtool.memory import BackOff
from uqtool.messages import progress, status
from uqtool.metrics.estimates import Array
from uqtool.nvib import Nvib
from uqtool.nvib.parameters import NvibParameters
from uqtool.nvib.state import Tuned
from uqtool.sampling import Positions

PRIOR_STEPS = 8  # the prior is estimated on as many rows as these steps hold
EPOCHS, MOST_EPOCHS, WANTED_STEPS = 2, 4, 40
TEMPERATURE_RATE = 0.02
ROWS_PER_REPLAY_ROW = 4
REPLAY_WEIGHT = 0.5
WARM_UP = 0.25  # of the first epoch
CONFIDENCE = 0.9
SHRINKAGE, MOST_SHRINKAGE = 0.56, 0.3  # over the root of the steps in an epoch

Loss = tuple[Tensor, int, list[Any]]  # a sum, its number of terms, and each row's curve if wanted


@dataclass(frozen=True)
class GradientFit:
    tuned: dict[str, Tuned] | None  # none if identity won
    temperature: float  # of the tuned model, on the held-out rows
    original_temperature: float
    prior_rows: int
    details: dict[str, Any]


def fit_by_gradient(
    model: Model, nvib: Nvib, rows: Rows, held_out: Rows, replay_rows: Rows | None, seed: int
) -> GradientFit:
    model.reader.network.requires_grad_(False)
    # A label says far less than a text's tokens, so a classifier's held-out rows are too few to
    # confirm a gain. Each fitting row is held out too, until its first step (progressive
    # validation: Blum, Kalai and Langford, 1999), unless a related row came before it.
    is_progressive = isinstance(model, Classifier) and not rows.relations
    first_epoch = np.random.default_rng(seed).permutation(len(rows))  # as `Descent.run` draws it
    later = np.sort(first_epoch[round(WARM_UP * len(rows)) :])
    some = rows.take(later) if is_progressive else rows.sample(PRIOR_STEPS * model.step_rows, seed)

    with status("Estimating the prior"):
        with nvib.estimate_prior(sharded=True):
            start = best_temperature(original := model.scores(some))
        parameters = NvibParameters(nvib)
        parameters.level(lambda: model.run(some.sample(model.step_rows, seed)))
        # Every process must start from the same numbers, to the last bit.
        parameters.start = distributed.shared_out(1, lambda _: [parameters.start])[0]
    steps, prequential_losses = Descent(model, parameters, start, seed).run(rows, replay_rows)
    # Adam moves every number about as far, however little the rows say of it. That excess does
    # nothing for the new domain, and is most of what the old one loses.
    parameters.shrink(min(MOST_SHRINKAGE, SHRINKAGE / math.sqrt(len(rows) / model.step_rows)))

    with status("Checking the gain on held-out rows"), torch.no_grad():
        before, tuned = model.scores(held_out), parameters.settings()
        with nvib.using(tuned):
            after = model.scores(held_out)
    pairs = [paired_losses(before, after, units_of(held_out))]
    if is_progressive:
        on_the_way = np.array([prequential_losses[row] for row in later])
        pairs.append(paired_losses(original, on_the_way, units_of(some)))
    check = confirm(len(held_out) + (len(later) if is_progressive else 0), *np.hstack(pairs))
    numbers = sum(each.numel() for layer in tuned.values() for each in layer)
    details = {"rows": len(rows), "steps": steps, "numbers": numbers, "confirmation": asdict(check)}
    kept = tuned if check.confirmed else None
    return GradientFit(kept, best_temperature(after), start, len(some), details)


class Descent:
    """Adam on a few numbers in a frozen network, from the original's best `temperature`."""

    def __init__(
        self, model: Model, parameters: NvibParameters, temperature: float, seed: int
    ) -> None:
        self.model, self.parameters = model, parameters
        self.temperature, self.seed = temperature, seed
        self._log_temperature = torch.tensor(math.log(temperature), requires_grad=True)
        own = {"params": [self._log_temperature], "lr": TEMPERATURE_RATE}
        self._groups = [*parameters.parameter_groups(), own]
        self._values = [each for group in self._groups for each in group["params"]]
        self._back_off = BackOff()

    def run(self, rows: Rows, replay_rows: Rows | None) -> tuple[int, dict[int, Array]]:
        """Return the number of steps, and a classifier's `nll_curve` before each row's first.

        The steps lower the rows' NLL, and keep the predictions for `replay_rows` as they were.
        """
        size, generator = self.model.step_rows, np.random.default_rng(self.seed)
        per_epoch = math.ceil(len(rows) / size)
        steps = per_epoch * min(MOST_EPOCHS, max(EPOCHS, WANTED_STEPS // per_epoch))
        new = _shuffled(len(rows), size, generator)
        old = _shuffled(len(replay_rows or ()), size // ROWS_PER_REPLAY_ROW, generator.spawn(1)[0])
        prequential_losses: dict[int, Array] = {}
        optimiser = torch.optim.Adam(self._groups, betas=(0.8, 0.95), eps=1e-12)
        # Level for the first half, then down to zero.
        rates = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda i: min(1, 2 - 2 * i / steps))
        with progress("Fitting NVIB", steps) as advance:
            for step in range(steps):
                positions = next(new)
                gradient, found = self._gradient(rows.take(positions), self._nll)
                if step < per_epoch:
                    prequential_losses.update(zip(positions, found, strict=True))
                if replay_rows:
                    held = self._gradient(replay_rows.take(next(old)), self._divergence)[0]
                    gradient += REPLAY_WEIGHT * held
                # Half precision can overflow, and then the step is left out.
                gradient = (gradient / gradient.norm().clamp(min=1)).nan_to_num(0, 0, 0)
                parts = gradient.split([each.numel() for each in self._values])
                for values, part in zip(self._values, parts, strict=True):
                    values.grad = part.view_as(values).to(values)
                optimiser.step()
                rates.step()
                advance(1)
        return steps, prequential_losses

    def _gradient(self, rows: Rows, loss: Callable[[Rows], Loss]) -> tuple[Tensor, list[Any]]:
        """Return the flat gradient of the mean loss of a prediction, and the rows' curves."""

        @torch.enable_grad()
        def of_batch(some: Rows) -> Loss:
            total, count, curves = loss(some)
            parts = torch.autograd.grad(total, self._values, materialize_grads=True)
            return torch.cat([each.flatten().cpu().double() for each in parts]), count, curves

        found = self.model.over_batches(rows, of_batch, self._back_off)
        gradients, counts, _ = zip(*(result for _, result in found), strict=True)
        curves = in_row_order((positions, result[-1]) for positions, result in found)
        return torch.stack(gradients).sum(dim=0) / max(1, sum(counts)), curves

    def _fitted(self, rows: Rows) -> Outputs:
        with self.parameters.applied():
            outputs = self.model.logits(rows)
        return outputs._replace(logits=outputs.logits.float() * (-self._log_temperature).exp())

    def _nll(self, rows: Rows) -> Loss:
        logits, labels, _ = outputs = self._fitted(rows)
        assert labels is not None
        curves = outputs.by_row(
            nll_curve if isinstance(self.model, Classifier) else lambda *_: None
        )
        return cross_entropy(logits, labels, reduction="sum"), len(logits), curves

    def _divergence(self, rows: Rows) -> Loss:
        with torch.no_grad():
            original = self.model.logits(rows).logits.float() / self.temperature
        return divergence(original, self._fitted(rows).logits), len(original), [None] * len(rows)


def paired_losses(before: Array, after: Array, units: list[Positions]) -> Array:  # (3, units)
    """Return each unit's NLL under two models, each at its best temperature, and its labels."""
    best = [each[:, each[:, :-1].sum(axis=0).argmin()] for each in (before, after)]
    return np.array([[each[unit].sum() for unit in units] for each in (*best, before[:, -1])])


def confirm(rows: int, identity: Array, fitted: Array, counts: Array) -> Confirmation:
    """Return the gain in NLL for one label, and its bound by a paired t-test over the units."""
    total = max(counts.sum(), 1)
    gain = float((identity - fitted).sum() / total)
    bound = math.nan
    if len(counts) > 1:
        error = np.std(identity - fitted - gain * counts, ddof=1) * math.sqrt(len(counts)) / total
        bound = float(gain - stats.t.ppf(CONFIDENCE, len(counts) - 1) * error)
    figures = float(identity.sum() / total), float(fitted.sum() / total), gain, bound
    before, after, gained, at_least = map(finite_or_none, figures)
    return Confirmation(rows, before, after, gained, at_least, CONFIDENCE, bound > 0)


def drift(model: Model, nvib: Nvib, fit: GradientFit, rows: Rows) -> dict[str, Any]:
    """Return how far the predictions for these rows have moved. It needs no labels."""

    def compare(some: Rows) -> tuple[float, ...]:
        assert fit.tuned is not None
        before = model.logits(some).logits.float() / fit.original_temperature
        with nvib.using(fit.tuned):
            after = model.logits(some).logits.float() / fit.temperature
        changed = (before.argmax(dim=1) != after.argmax(dim=1)).sum()
        return float(divergence(before, after)), float(changed), len(before)

    found = [each for _, each in model.over_batches(rows, compare)]
    nats, changed, count = np.sum(found, axis=0).tolist()
    return {
        "rows": len(rows),
        "divergence": nats / max(count, 1),
        "changed": changed / max(count, 1),
    }


def divergence(original: Tensor, changed: Tensor) -> Tensor:  # logits (predictions, classes)
    """Return KL(original ‖ changed), summed over the predictions."""
    before, after = original.log_softmax(dim=1), changed.log_softmax(dim=1)
    return (before.exp() * (before - after)).sum()


def _shuffled(rows: int, size: int, generator: np.random.Generator) -> Iterator[Positions]:
    while True:
        yield from map(np.sort, np.array_split(generator.permutation(rows), math.ceil(rows / size)))
