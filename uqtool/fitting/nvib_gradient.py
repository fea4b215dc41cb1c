"""The default way to set NVIB: fit its variances and its prior, if held-out rows confirm a gain."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import stats

from uqtool import distributed
from uqtool.data.rows import Rows
from uqtool.fitting.nvib_descent import Descent, curves, divergence, first_epoch, over_batches
from uqtool.fitting.nvib_learners import Learner
from uqtool.fitting.nvib_tuning import units_of
from uqtool.messages import status
from uqtool.metrics.estimates import Array
from uqtool.models.temperature import best_temperature
from uqtool.nvib import Nvib
from uqtool.nvib.parameters import NvibParameters
from uqtool.nvib.state import Tuned
from uqtool.retries import BackOff
from uqtool.sampling import Positions

PRIOR_STEPS, LEVELLING_STEPS = 8, 1  # as many rows as so many steps hold
WARM_UP = 0.25  # of the first epoch
CONFIDENCE = 0.9


@dataclass(frozen=True)
class GradientFit:
    tuned: dict[str, Tuned] | None  # none if identity won
    temperature: float  # of the tuned model, on the held-out rows
    original_temperature: float
    prior_rows: int
    details: dict[str, Any]


def fit_by_gradient(
    learner: Learner, nvib: Nvib, rows: Rows, held_out: Rows, anchors: Rows | None, seed: int
) -> GradientFit:
    learner.network.requires_grad_(False)
    # A label says far less than a text's tokens, so a classifier's held-out rows are too few to
    # confirm a gain. Each fitting row is held out too, until its first step (progressive
    # validation: Blum, Kalai and Langford, 1999), unless a related row came before it.
    is_progressive = learner.classifies and not rows.relations
    later = np.sort(first_epoch(len(rows), seed)[round(WARM_UP * len(rows)) :])
    some = (
        rows.take(later) if is_progressive else rows.sample(PRIOR_STEPS * learner.step_rows, seed)
    )

    def run(batch: Positions, part: slice) -> None:
        learner.outputs(few.take(batch[part]))

    with status("Estimating the prior"):
        with nvib.estimate_prior(sharded=True):
            start = best_temperature(original := curves(learner, some))
        parameters, few = (
            NvibParameters(nvib),
            some.sample(LEVELLING_STEPS * learner.step_rows, seed),
        )
        parameters.level(
            lambda: [BackOff()(partial(run, each), len(each)) for each in learner.batches(few)]
        )
        parameters.start = distributed.shared_out(1, lambda _: [parameters.start])[
            0
        ]  # to the last bit
    steps, first_sights = Descent(learner, parameters, start, seed).run(rows, anchors)

    with status("Checking the gain on held-out rows"), torch.no_grad():
        before, tuned = curves(learner, held_out), parameters.settings()
        with nvib.using(tuned):
            after = curves(learner, held_out)
    pairs = [paired_losses(before, after, units_of(held_out))]
    if is_progressive:
        on_the_way = np.array([first_sights[row] for row in later])
        pairs.append(paired_losses(original, on_the_way, units_of(some)))
    check = {"rows": len(held_out) + is_progressive * len(later)} | confirm(*np.hstack(pairs))
    numbers = sum(each.numel() for layer in tuned.values() for each in layer)
    details = {"rows": len(rows), "steps": steps, "numbers": numbers, "confirmation": check}
    kept = tuned if check["confirmed"] else None
    return GradientFit(kept, best_temperature(after), start, len(some), details)


def paired_losses(before: Array, after: Array, units: list[Positions]) -> Array:  # (3, units)
    """Return each unit's NLL under two models, each at its best temperature, and its labels."""
    best = [each[:, each[:, :-1].sum(axis=0).argmin()] for each in (before, after)]
    return np.array([[each[unit].sum() for unit in units] for each in (*best, before[:, -1])])


def confirm(identity: Array, fitted: Array, counts: Array) -> dict[str, Any]:
    """Test the gain in NLL for one label, by a paired t-test over the units."""
    total = max(counts.sum(), 1)
    gain = float((identity - fitted).sum() / total)
    bound = math.nan
    if len(counts) > 1:
        error = np.std(identity - fitted - gain * counts, ddof=1) * math.sqrt(len(counts)) / total
        bound = float(gain - stats.t.ppf(CONFIDENCE, len(counts) - 1) * error)
    figures = {
        "identity_loss": identity.sum() / total,
        "loss": fitted.sum() / total,
        "gain": gain,
        "gain_at_least": bound,
    }
    return {
        **{name: float(x) if math.isfinite(x) else None for name, x in figures.items()},
        "confidence": CONFIDENCE,
        "confirmed": bound > 0,
    }


@torch.no_grad()
def drift(learner: Learner, nvib: Nvib, fit: GradientFit, rows: Rows) -> dict[str, Any]:
    """Return how far the predictions for these rows have moved. It needs no labels."""

    def compare(some: Rows) -> tuple[float, ...]:
        assert fit.tuned is not None
        before = learner.outputs(some).logits.float() / fit.original_temperature
        with nvib.using(fit.tuned):
            after = learner.outputs(some).logits.float() / fit.temperature
        changed = (before.argmax(dim=1) != after.argmax(dim=1)).sum()
        return float(divergence(before, after)), float(changed), len(before)

    found = [each for _, each in over_batches(learner, rows, compare)]
    nats, changed, count = np.sum(found, axis=0).tolist()
    return {
        "rows": len(rows),
        "divergence": nats / max(count, 1),
        "changed": changed / max(count, 1),
    }
