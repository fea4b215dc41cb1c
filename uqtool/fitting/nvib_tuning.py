"""Attaching NVIB to a model, estimating its prior, and choosing and measuring its taus."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from uqtool import distributed
from uqtool.data.rows import Rows
from uqtool.errors import InputError
from uqtool.fitting.nvib_objectives import Objective
from uqtool.messages import listing, note, progress, status
from uqtool.metrics.estimates import Array
from uqtool.metrics.ood import auroc
from uqtool.nvib import GROUPS, Nvib, Setting, State, Tau, Taus, search
from uqtool.nvib.pattern_search import SearchResult
from uqtool.options.commands import NvibOptions
from uqtool.sampling import numbered

CHECKED_ROWS = 4
PROBING_MASS = 0.1

GivenTaus = dict[str | None, dict[str, float]]


def given_taus(options: NvibOptions) -> GivenTaus:
    """Return the values of --tau-alpha and --tau-sigma by group; `None` stands for every group."""
    given: GivenTaus = {}
    for name, entries in (("alpha", options.tau_alpha), ("sigma", options.tau_sigma)):
        for entry in entries:
            group, _, number = entry.strip().lower().rpartition("=")
            values = given.setdefault(group.strip() or None, {})
            try:
                if name in values or group.strip() not in ("", *GROUPS):
                    raise ValueError
                values[name] = float(number.replace(".inf", "inf"))
            except ValueError:
                raise InputError(
                    f"--tau-{name} {entry} must be NUMBER or GROUP=NUMBER, once for each group: "
                    f"{', '.join(GROUPS)}."
                ) from None
            Tau(**values)
    return given


def units_of(rows: Rows) -> list[Array]:
    """Return what the search takes for one row: each group of related rows, the earliest first."""
    groups, times = rows.relations.groups, rows.relations.times
    order = np.arange(len(rows)) if times is None else times.argsort(kind="stable")
    codes = np.arange(len(rows)) if groups is None else numbered(groups[order])
    return np.split(order[codes.argsort(kind="stable")], np.bincount(codes).cumsum()[:-1])


class Tuner:
    def __init__(self, objective: Objective, nvib: Nvib, validation: Rows, seed: int) -> None:
        self.objective, self.validation, self.seed = objective, validation, seed
        self.measured = validation.sample(objective.measured_rows, seed)
        self.nvib = nvib
        few = validation.sample(CHECKED_ROWS, seed)
        check = self.nvib.check_identity(lambda: next(objective.passes(few)))
        counts = ", ".join(f"{count} {group}" for group, count in self.nvib.layer_counts.items())
        note(
            f"Rewrote {check.layers_rewritten} attention layers ({counts}). At identity the "
            f"output moves by {check.largest_difference:.1g}."
        )
        if nvib.passed_over:
            note(f"Left as they were, having no usual attention: {listing(nvib.passed_over)}.")

    def estimate_prior(self, rows: Rows) -> None:
        mine = self.objective.with_references(rows).take(distributed.my_share(len(rows)))
        with (
            progress("Estimating the prior", len(mine)) as advance,
            self.nvib.estimate_prior(sharded=True),
        ):
            for output in self.objective.passes(mine) if len(mine) else ():
                advance(len(output))

    def fixed(self, given: GivenTaus) -> Taus:
        if absent := [group for group in given if group and group not in self.nvib.groups]:
            raise InputError(
                f"This model has no {absent[0]} attention, only {', '.join(self.nvib.groups)}."
            )
        return Taus.of({g: Tau(**given.get(None, {}) | given.get(g, {})) for g in self.nvib.groups})

    def search(self, trials: int) -> SearchResult:
        units = units_of(self.validation)

        def score(taus: Taus, indices: list[int]) -> Array:
            rows = np.sort(np.concatenate([units[index] for index in indices]))
            with self.nvib.using(taus):
                found = self.objective.statistics(taus, self.validation.take(rows))
            return np.stack([found[rows.searchsorted(units[i])].mean(axis=0) for i in indices])

        with progress("Searching the taus", trials + 1) as advance:
            return search(
                score,
                self._solve,
                groups=self.nvib.groups,
                rows=len(units),
                in_order=self.validation.relations.times is not None,
                trials=trials,
                reduce=self.objective.loss,
                seed=self.seed,
                progress=lambda trial: advance(1),
            )

    def mass_by_layer(self, taus: State) -> dict[str, float]:
        if isinstance(taus, Taus) and all(taus[group].alpha == math.inf for group in GROUPS):
            counts = self.nvib.layer_counts.items()
            return {f"{group}.{index}": 0.0 for group, count in counts for index in range(count)}
        with self.nvib.using(taus), self.nvib.measure() as mass:
            self._run(self.measured)
        return mass.by_layer()

    def mass_as_outlier_score(self, known: Rows, others: Mapping[str, Rows]) -> dict[str, Any]:
        """Return how well a row's prior mass, in the first group, tells each set from `known`."""
        group = self.nvib.groups[0]
        taus = self._solve({group: Setting(PROBING_MASS)})

        def masses(rows: Rows) -> Array | None:
            rows = rows.sample(3 * self.objective.measured_rows, self.seed)
            with self.nvib.using(taus), self.nvib.measure() as mass:
                self._run(rows)
            # Windows, and layers that run more than once, have rows of their own.
            return mass.by_row(group).numpy() if mass.row_counts(group) == {len(rows)} else None

        with status("Trying prior mass as an outlier score"):
            reference, found = masses(known), {name: masses(x) for name, x in others.items()}
        if reference is None:
            return {}
        aurocs = {name: auroc(reference, x) for name, x in found.items() if x is not None}
        return {"prior_mass_ood": {"known": known.name, "auroc": aurocs}}

    def _solve(self, settings: Mapping[str, Setting]) -> Taus:
        # By one process, so that all get exactly the same taus.
        solve = lambda _: [self.nvib.solve(settings, lambda: self._run(self.measured))]  # noqa: E731
        return distributed.shared_out(1, solve)[0]

    def _run(self, rows: Rows) -> None:
        deque(self.objective.passes(rows), maxlen=0)
