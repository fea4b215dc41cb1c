"""How often gates and guarantees fail, in simulation: python -m benchmarks.gates [CASE ...]"""

import argparse
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

import uqtool
from benchmarks import guarantees, promises, structured_promises
from benchmarks.populations import POPULATIONS, Population
from uqtool.decisions.held_out import HeldOut, prediction_sets
from uqtool.heads.predictions import ClassPrediction
from uqtool.metrics.classification import row_scores, statistics
from uqtool.metrics.estimates import Frame
from uqtool.metrics.summary import paired_changes, summarise, unpaired_change
from uqtool.report.gates import Requirement, regression_gates

RUNS = 400
NEW_GROUPS = 4000
TARGET_ERROR = 0.2


class World:
    """Rows of ten classes, each seen by any number of equally good, calibrated models."""

    def __init__(self, rows: int, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.labels = torch.randint(10, (rows,), generator=self.generator)
        self.shared_noise = self._noise()

    def logits(self) -> torch.Tensor:
        """Return the exact posterior given a noisy one-hot view: about 85% right."""
        signal = 2.7
        noise = 0.8 * self.shared_noise + 0.6 * self._noise()
        return signal * (signal * torch.eye(10)[self.labels] + noise)

    def scores(self, scale: float = 1) -> Frame:
        found = row_scores((scale * self.logits()).log_softmax(dim=1), self.labels)
        return {name: values.numpy() for name, values in found.items()}

    def _noise(self) -> torch.Tensor:
        return torch.randn(len(self.labels), 10, generator=self.generator, dtype=torch.float64)


def requirement(text: str, rows: int, scale: float, runs: int) -> Counter[str]:
    figures = (
        statistics(World(rows, seed).scores(scale))["ece"].interval(1) for seed in range(runs)
    )
    return Counter(Requirement.parse(text).decide({"ece": each}).status for each in figures)


def trips_baseline(scale: float, runs: int, *, paired: bool = True, rows: int = 500) -> float:
    tripped = 0
    for seed in range(runs):
        world = World(rows, seed)
        new, old = world.scores(scale), (world if paired else World(rows, runs + seed)).scores()
        figures = summarise({"new": new, "old": old}, statistics, seed)[0]
        changes = paired_changes(new, old, statistics, seed)
        if not paired:
            changes = {k: unpaired_change(k, figures["new"][k], figures["old"][k]) for k in changes}
        gates = regression_gates(changes, figures["new"], figures["old"])
        tripped += any(gate.status != "pass" for gate in gates)
    return tripped / runs


def coverage(held_out: int, runs: int) -> float:
    covered = 0.0
    for seed in range(runs):
        known, new = World(held_out, seed), World(500, runs + seed)
        quantile = HeldOut.of_rows(
            ClassPrediction.from_logits(2 * known.logits()), known.labels
        ).quantile(0.9)
        sets = prediction_sets(ClassPrediction.from_logits(2 * new.logits()), quantile)
        covered += float(sets.gather(1, new.labels[:, None]).double().mean())
    return covered / runs


def promised_and_delivered(population: Population, seed: int, **options: Any) -> dict[str, float]:
    """Fit as a user would, and hold the report against rows of new groups."""
    generator = np.random.default_rng(seed)
    rows, new = population.sample(generator), population.new_rows(generator, NEW_GROUPS)
    with promises.quiet_folder() as out:
        task = "classification" if population.classes else "regression"
        report = uqtool.fit_head(
            data=rows, task=task, out=out, quiet=True, seed=seed, **population.options | options
        )
        try:
            found = uqtool.load(out, target_error=TARGET_ERROR).predict(new)
        except uqtool.InputError:  # it cannot be promised, or the target is a number
            found = uqtool.load(out).predict(new).assign(abstain=True)
    if population.classes:
        right, answered = found.prediction == new.label, ~found.abstain
        covered = [
            label in each for label, each in zip(new.label, found.prediction_set, strict=True)
        ]
        truth = {"score": right.mean(), "answered": answered.mean()}
        truth["errs_too_often"] = answered.any() and 1 - right[answered].mean() > TARGET_ERROR
    else:
        covered = new.label.between(found.low, found.high)
        truth = {"score": np.sqrt(np.square(found["mean"] - new.label).mean())}
    figures = report["models"]["fitted"]
    score = figures["accuracy" if population.classes else "rmse"]
    return truth | {
        "reported": score["value"],
        "in_interval": score["low"] <= truth["score"] <= score["high"],
        "coverage": np.mean(covered),
        "reported_coverage": figures["coverage"]["value"],
    }


def related_rows(names: list[str], runs: int, **options: Any) -> None:
    for name in names:
        found = [promised_and_delivered(POPULATIONS[name], seed, **options) for seed in range(runs)]
        means = pd.DataFrame(found).astype(float).mean()
        print(
            f"{name}: {', '.join(f'{key} {value:.3f}' for key, value in means.items())}", flush=True
        )


def gates() -> None:
    for scale, name in ((1, "calibrated"), (2, "doubled logits")):
        for text, rows in (("ece<=0.02", 500), ("ece<=0.05", 500), ("ece<=0.05", 2000)):
            print(f"{name}, {text}, {rows} rows: {dict(requirement(text, rows, scale, RUNS))}")
        for paired in (True, False):
            rate = trips_baseline(scale, RUNS, paired=paired)
            print(f"{name} against an equal baseline, 500 rows, paired={paired}: {rate:.1%} fail")
    print(f"90% sets from 200 held-out rows cover {coverage(200, RUNS):.1%}")


SIMULATIONS = {  # each is given --runs, which only whole fits need
    "gates": lambda _: gates(),
    "thresholds": lambda _: promises.thresholds(RUNS),
    "abstention": lambda _: promises.abstention(RUNS),
    "by-class": lambda _: promises.by_class(RUNS),
    "fitted-promises": promises.through_the_commands,
    "structured": lambda _: structured_promises.main(RUNS),
    "drift": promises.drift,
    **{name: partial(guarantees.main, name) for name in guarantees.POPULATIONS},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*SIMULATIONS, *POPULATIONS], metavar="CASE")
    parser.add_argument("--runs", type=int, default=50, help="fits for each population")
    parser.add_argument("--split-by", help="none shows what independent splits would report")
    parser.add_argument("--folds", type=int)
    given = parser.parse_args()
    for name in (name for name in given.cases if name in SIMULATIONS):
        SIMULATIONS[name](given.runs)
    names = [name for name in given.cases if name not in SIMULATIONS]
    related_rows(names, given.runs, split_by=given.split_by, folds=given.folds)


if __name__ == "__main__":
    main()
