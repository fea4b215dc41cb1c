"""The guarantees of answers, entities and sets of labels, in simulation."""

import numpy as np
from scipy.special import expit

from uqtool.decisions.held_out import Claims, HeldOut, Truths

NEW_ROWS = 100_000


def claims(generator: np.random.Generator, rows: int, most: int) -> Claims:
    """A row's claims err together, and crowded rows more often, which confidence does not know."""
    counts = generator.integers(1, most + 1, rows)
    row = np.repeat(np.arange(rows), counts)
    logits = generator.normal(2, 2, len(row))
    hardship = generator.normal(0, 1, rows) + 0.3 * (counts - counts.mean())
    return Claims(row, expit(logits), generator.random(len(row)) < expit(logits - hardship[row]))


def truths(generator: np.random.Generator, rows: int, most: int) -> Truths:
    counts = generator.integers(1, most + 1, rows)
    row = np.repeat(np.arange(rows), counts)
    return Truths(row, generator.exponential(counts[row]) * generator.exponential(1, rows)[row])


def broken_and_answered(runs: int, most: int, *, one_a_row: bool = False) -> tuple[float, float]:
    """At a target error of 0.1, from 600 held-out rows."""
    generator = np.random.default_rng(0)
    new, found = claims(generator, NEW_ROWS, most), []
    assert new.correct is not None
    for _ in range(runs):
        some = claims(generator, 600, most)
        ranking = HeldOut.of(600, some, truths(generator, 600, 1)).ranking()
        if one_a_row:
            first = np.unique(some.row, return_index=True)[1]
            ranking = HeldOut.of(600, Claims(*(each[first] for each in some)), None).ranking()
        kept = new.confidence >= ranking.lowest_safe_score(0.1)
        found.append(((~new.correct[kept]).sum() > 0.1 * kept.sum(), kept.mean()))
    broken, answered = np.mean(found, axis=0)
    return broken, answered


def held_share(runs: int, most: int) -> float:
    """At a coverage of 0.9, from 60 held-out rows."""
    generator = np.random.default_rng(0)
    new, found = truths(generator, NEW_ROWS, most), []
    weights = 1 / np.bincount(new.row)[new.row] / NEW_ROWS
    for _ in range(runs):
        held_out = HeldOut.of(60, claims(generator, 60, 1), truths(generator, 60, most))
        found.append(weights @ (new.nonconformity <= float(held_out.quantile(0.9))))
    return float(np.mean(found))


def main(runs: int) -> None:
    for name, most, one_a_row in (
        ("answers", 1, False),
        ("entities", 8, False),
        ("one entity a sentence", 8, True),
    ):
        broken, answered = broken_and_answered(runs, most, one_a_row=one_a_row)
        print(f"{name}, target error 0.1: broken in {broken:.1%} of runs, {answered:.1%} answered")
    for name, most in (("whole sentences", 1), ("a row's labels", 4)):
        print(f"{name}, coverage 0.9: {held_share(runs, most):.3f}")
