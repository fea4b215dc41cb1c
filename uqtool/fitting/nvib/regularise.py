"""NVIB's step in a fit: from a set-up to a prior, and the taus or the numbers that set it."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from uqtool import distributed
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.features import Features
from uqtool.backbones.token_scores import open_generator, token_temperature
from uqtool.data.copies import find_groups
from uqtool.data.overlap import FittedRowHashes
from uqtool.data.rows import Rows
from uqtool.data.splits import first_table
from uqtool.decisions.held_out import rows_needed
from uqtool.decisions.policy import Decisions
from uqtool.errors import InputError
from uqtool.fitting.fit import fit_inputs
from uqtool.fitting.nvib.gradient import drift, fit_by_gradient
from uqtool.fitting.nvib.models import (
    Classifier,
    Model,
    TextGenerator,
    UnitModel,
    in_row_order,
    units_of,
)
from uqtool.fitting.nvib.search import FEWEST_ROWS, given_taus, search_taus, solve_once, taus_for
from uqtool.fitting.related import keep_related_together
from uqtool.fitting.setup import Setup
from uqtool.heads.base import Fit, FitData, Linear
from uqtool.heads.baselines import PointEstimate, fit_baselines, point_estimate
from uqtool.messages import listing, note, progress, status
from uqtool.metrics.detection import auroc
from uqtool.metrics.estimates import Array
from uqtool.nvib import GROUPS, Setting, State, Taus, attach
from uqtool.nvib.state import to_tensors
from uqtool.options.parse import refuse_given
from uqtool.predictor.manifest import Method, NvibRecord
from uqtool.predictor.stored import TUNED
from uqtool.sampling import Positions, split
from uqtool.storage.checkpoint import Tensors
from uqtool.tasks.fits import HeadMethod, refuse_constant_targets

DEFAULT_TRIALS = 20
HELD_OUT_SHARE = 0.2
CHECKED_ROWS = 4
CHECKED_LOGITS = 1024  # of each prediction, which show any change as well as all would
PROBING_MASS = 0.1


class OldDomain(NamedTuple):
    rows: Rows
    unseen: Rows | None = None
    is_scored: bool = False  # the unseen rows have what the report needs


@dataclass(frozen=True)
class Choice:
    state: State
    prior_rows: tuple[str, int]  # their source, and how many
    details: dict[str, Any]
    head: HeadMethod = "temperature"  # of a classifier
    temperature: float | None = None  # of a generator, if it is known already


@dataclass(frozen=True)
class Regularised:
    setup: Setup  # with the rows that were used, and any that the prior's data adds to the report
    method: Method
    record: NvibRecord
    tensors: Tensors
    head: HeadMethod
    token_temperatures: dict[str, float]


def regularise(setup: Setup, extractor: Extractor) -> Regularised:
    """Return NVIB's prior and state for the model, and what the rest of the fit needs."""
    return _Regulariser(setup, extractor).run()


class _Regulariser:
    def __init__(self, setup: Setup, extractor: Extractor) -> None:
        self.options, task = setup.options, setup.task
        distributed.require_same(extractor.key.encode(), setup.fitting.inputs.digests.tobytes())
        self.given, self.fit_method = given_taus(self.options), self.options.fit_method
        self.trials = (self.options.trials or DEFAULT_TRIALS) if self.fit_method == "search" else 0
        self.classifies = task.classifies
        self.has_units = not self.classifies and setup.roles.generation is None
        metrics = (task.primary, "accuracy" if self.classifies else "nll")
        self.metric = self.options.metric or task.primary
        if self.metric not in metrics:
            raise InputError(
                f"--metric must be {' or '.join(dict.fromkeys(metrics))} for {task.name}."
            )
        # The network is checked first, as it may have no attention. This copy of it is let go
        # before the report loads others.
        self.extractor = extractor.changed(None)
        self.model: Model
        if self.has_units:
            refuse_given(self.options, ["prior_data"], "is for classes and generated text")
            source = task.reader(self.extractor, setup.roles.prompting)
            self.model = UnitModel(source.runnable, source, task, None, setup.device)
        elif setup.roles.generation is None:
            self.model = Classifier(self.extractor.backbone, extractor.runtime)
        else:
            self.model = TextGenerator(open_generator(extractor, setup.roles.generation))
        self.nvib = attach(self.model.reader.network, self.model.reader.probe)
        self.needs_probe = self.classifies and setup.own_head is None
        wanted = self.options.search_rows * (1 + self.needs_probe)
        if self.has_units:
            self.setup, self.pool = self._with_rows_for_a_head(setup, wanted)
            self.model = replace(self.model, head=self._scaled_head())
        else:
            self.setup = self._with_roles(setup, wanted)
            self.pool = self.setup.fitting.sample(wanted, self.options.seed)
            if self.fit_method == "gradient":
                self.setup = replace(self.setup, fitting=self.pool)
        if self.classifies:
            refuse_constant_targets(self.pool.targets, task.labels)
        self.probe_rows = self.validation = self.pool
        if self.needs_probe and self.fit_method != "gradient":
            halves = self._split(len(self.pool) // 2)
            self.probe_rows, self.validation = map(self.pool.take, halves)
        self.measured = self.validation.sample(self.model.measured_rows, self.options.seed)
        if not self.given and (count := len(units_of(self.validation))) < FEWEST_ROWS:
            raise InputError(
                f"The {'search' if self.fit_method == 'search' else 'fit'} has {count} unrelated "
                f"validation rows and needs {FEWEST_ROWS}. Give more rows, or set --tau-alpha or "
                "--tau-sigma yourself."
            )

    def run(self) -> Regularised:
        setup, plan = self.setup, self.setup.plan
        old = read_old_domain(setup, must_measure=self.fit_method == "gradient")
        in_domain = old.unseen if old and old.is_scored else None
        if in_domain is not None and in_domain.name not in plan.shift:
            plan = replace(plan, shift=plan.shift | {in_domain.name: in_domain})
        self._check_identity()
        choice = self._fit(old) if self.fit_method == "gradient" else self._choose_taus(old)

        details, state = dict(choice.details), choice.state
        if isinstance(self.model, TextGenerator) and state != Taus():
            with self.nvib.using(state):
                self.model.check_cache()
        if in_domain is not None:
            details["old_domain"] = details.get("old_domain", {}) | {"name": in_domain.name}
        if strange := ({plan.test.name: plan.test} if in_domain else {}) | plan.ood:
            details |= self._mass_as_outlier_score(in_domain or plan.test, strange)
        tensors = self.nvib.prior_tensors()
        if not isinstance(state, Taus):
            tensors |= {TUNED + name: each for name, each in to_tensors(state).items()}
        record = NvibRecord(
            taus=self.nvib.mean_taus(state).to_json(),
            tuned=not isinstance(state, Taus),
            layers=self.nvib.layer_counts,
            plain_only=False,
            prior_data=choice.prior_rows[0],
            prior_rows=choice.prior_rows[1],
            prior_mass=self._mass_by_layer(state),
        )
        temperatures = self._token_temperatures(choice)
        if "fitted" in temperatures:
            details["temperature"] = temperatures["fitted"]
        settings = {
            "way": self.fit_method,
            "metric": "nll" if self.fit_method == "gradient" else self.metric,
            "trials": self.trials,
        }
        used = [self.pool] if self.has_units else [old.rows] if old else []
        seen = FittedRowHashes.of(used, setup.roles.grouping)
        return Regularised(
            replace(setup, plan=plan, also_seen=seen).without_fitted_rows(),
            Method(name="nvib", settings=settings, details=details),
            record,
            tensors,
            choice.head,
            temperatures,
        )

    def _check_identity(self) -> None:
        model, nvib = self.model, self.nvib
        few = self.validation.sample(CHECKED_ROWS, self.options.seed)

        def kept(some: Rows) -> Tensor:
            return model.logits(some).logits[:, :CHECKED_LOGITS].clone()

        moved = nvib.check_identity(
            lambda: torch.cat([x for _, x in model.over_batches(few, kept, shared=False)])
        )
        counts = ", ".join(f"{count} {group}" for group, count in nvib.layer_counts.items())
        note(
            f"Rewrote {len(nvib.layers)} attention layers ({counts}). At identity the output "
            f"moves by {moved:.1g}."
        )
        if nvib.passed_over:
            note(f"Left as they were, having no usual attention: {listing(nvib.passed_over)}.")

    def _fit(self, old: OldDomain | None) -> Choice:
        setup, pool, seed = self.setup, self.pool, self.options.seed
        least = self._conformal_rows if self.classifies else 0
        kept, held_out = self._split(max(least, round(HELD_OUT_SHARE * len(pool))))
        model, head = self.model, setup.own_head if self.classifies else None
        if isinstance(model, Classifier):
            if head is None:
                features = self.extractor.features(pool.inputs, pool.name)  # type: ignore[arg-type]
                head = point_estimate(setup.data_of(pool, features).take(kept)).layer
            model = replace(model, head=head)
        replay_rows = None if old is None else model.with_references(old.rows)
        rows = pool.take(kept), pool.take(held_out)
        fit = fit_by_gradient(model, self.nvib, *rows, replay_rows, seed)
        prior_rows, details = (setup.opened.data.name, fit.prior_rows), {"fit": fit.details}
        if fit.tuned is None:
            return Choice(Taus(), prior_rows, details)
        if old is not None and old.unseen is not None:
            unseen = model.with_references(old.unseen.sample(3 * model.measured_rows, seed))
            details["old_domain"] = {"name": unseen.name} | drift(model, self.nvib, fit, unseen)
        if head is not None:
            return Choice(fit.tuned, prior_rows, details, partial(_scaled, head, held_out))
        return Choice(fit.tuned, prior_rows, details, temperature=fit.temperature)

    def _choose_taus(self, old: OldDomain | None) -> Choice:
        setup, model, nvib, seed = self.setup, self.model, self.nvib, self.options.seed
        taus = taus_for(self.given, nvib.groups)
        own = replace(setup.fitting, name=setup.opened.data.name)
        rows = model.with_references(old.rows if old else own.sample(self.options.prior_rows, seed))
        mine = rows.take(distributed.my_share(len(rows)))
        with (
            progress("Estimating the prior", len(mine)) as advance,
            nvib.estimate_prior(sharded=True),
        ):
            for batch in model.batches(mine) if len(mine) else ():
                model.run(mine.take(batch))
                advance(len(batch))
        if self.given:
            return Choice(taus, (rows.name, len(rows)), {}, "original")
        result = search_taus(
            model, self._with_head, nvib, self.validation, self.metric, self.trials, seed
        )
        return Choice(result.taus, (rows.name, len(rows)), {"search": result.to_json()})

    def _with_head(self) -> Model:
        """Return the model with its own head, or with a probe on its features as they are now."""
        model, rows, head = self.model, self.probe_rows, self.setup.own_head
        if not isinstance(model, Classifier):
            return model
        if head is None:
            found = model.over_batches(rows, lambda some: model.logits(some).logits.cpu())
            features = Features(torch.stack(in_row_order(found)))
            head = point_estimate(replace(self.setup, device="cpu").data_of(rows, features)).layer
        return replace(model, head=head)

    def _mass_by_layer(self, state: State) -> dict[str, float]:
        if isinstance(state, Taus) and all(state[group].alpha == math.inf for group in GROUPS):
            return {layer.name: 0.0 for layer in self.nvib.layers}
        with self.nvib.using(state), self.nvib.measure() as mass:
            self.model.run(self.measured)
        return mass.by_layer()

    def _mass_as_outlier_score(self, known: Rows, others: dict[str, Rows]) -> dict[str, Any]:
        """Return how well a row's prior mass, in the first group, tells each set from `known`."""
        model, nvib, group = self.model, self.nvib, self.nvib.groups[0]
        taus = solve_once(model, nvib, self.measured, {group: Setting(PROBING_MASS)})

        def masses(rows: Rows) -> Array | None:
            rows = rows.sample(3 * model.measured_rows, self.options.seed)
            with nvib.using(taus), nvib.measure() as mass:
                model.run(rows)
            # Windows, and layers that run more than once, have rows of their own.
            found = mass.by_row(group)
            return found.numpy() if found is not None and len(found) == len(rows) else None

        with status("Trying prior mass as an outlier score"):
            reference, found = masses(known), {name: masses(x) for name, x in others.items()}
        if reference is None:
            return {}
        aurocs = {name: auroc(reference, x) for name, x in found.items() if x is not None}
        return {"prior_mass_ood": {"known": known.name, "auroc": aurocs}}

    def _token_temperatures(self, choice: Choice) -> dict[str, float]:
        if not isinstance(self.model, TextGenerator):
            return {}
        generator, seed = self.model.reader, self.options.seed
        found = {"temperature": token_temperature(generator, self.pool, seed)}
        if self.given:
            return found
        if choice.temperature is not None or choice.state == Taus():
            return {"fitted": choice.temperature or found["temperature"]} | found
        with self.nvib.using(choice.state):
            return {"fitted": token_temperature(generator, self.pool, seed)} | found

    def _split(self, count: int) -> tuple[Positions, Positions]:
        return split(self.pool.strata(), count, self.options.seed, self.pool.relations)

    @property
    def _conformal_rows(self) -> int:
        return rows_needed(Decisions().overridden(self.options).coverage)

    def _with_rows_for_a_head(self, setup: Setup, wanted: int) -> tuple[Setup, Rows]:
        """Return NVIB's rows too. The task's head gets the others, as its folds must be unseen."""
        setup = keep_related_together(setup).without_fitted_rows()
        if self.given:
            return setup, setup.fitting.sample(wanted, self.options.seed)
        divided = setup.calibrating_on(min(wanted, len(setup.fitting) // 2))
        assert divided.calibration is not None
        pool = replace(divided.calibration, name=setup.fitting.name)
        return replace(divided, calibration=None), pool

    def _scaled_head(self) -> Any:
        """Return the task's baseline, which has seen none of NVIB's rows."""
        setup = self.setup
        given = fit_inputs(setup, setup.fitting, setup.source, "temperature")
        return setup.task.fit(given).baselines["temperature"]

    def _with_roles(self, setup: Setup, wanted: int) -> Setup:
        """Return the set-up on a sample. A searched classifier keeps a third back for its sets."""
        options, least = self.options, self._conformal_rows
        calibrates = self.fit_method == "search" and self.classifies
        if options.prior_data is None and self.fit_method != "gradient":
            wanted = max(wanted, options.prior_rows)
        count = wanted + max(wanted // 2, least) if calibrates else wanted
        fitting = setup.fitting.sample(count, options.seed)
        setup = keep_related_together(replace(setup, fitting=fitting)).without_fitted_rows()
        if self.given or not self.classifies:
            return setup
        if (rows := len(setup.fitting)) < least + (FEWEST_ROWS if calibrates else least):
            raise InputError(
                f"There are {rows} validation rows. The {'search' if calibrates else 'fit'} needs "
                f"{FEWEST_ROWS}, and the prediction sets {least} more. Give more rows, or set "
                "--tau-alpha or --tau-sigma yourself."
            )
        if not calibrates:
            return setup
        return setup.calibrating_on(max(least, min(rows // 3, rows - FEWEST_ROWS)))


def read_old_domain(setup: Setup, *, must_measure: bool) -> OldDomain | None:
    """Return the rows of --prior-data: some for the prior or the fit, and others to measure on.

    With `must_measure`, a source that has no other split gives up half of its rows.
    """
    reader, source, options = setup.reader, setup.opened.data, setup.options
    other = source if options.prior_data is None else reader.sources.open(options.prior_data)
    if other is source or (other.address is not None and other.address == source.address):
        return None
    table = first_table(other)
    rows, is_labelled = reader.unlabelled(other.name, table), False
    if must_measure or setup.roles.generation is not None:
        with suppress(InputError):  # labels are welcome, but not needed
            rows, is_labelled = reader.labelled(other.name, table, main=False), True
        if setup.classifies and is_labelled:  # a label that is no class cannot be fitted on
            rows = rows.take(np.flatnonzero(rows.strata() < len(setup.task.labels)))
    for name in ("test", "validation"):
        if name in other.splits and other.splits[name]() is not table:
            try:
                unseen = reader.labelled(other.name, other.splits[name](), main=False)
            except InputError as error:
                note(f"The {name} split of {other.name} is not scored.", cells=str(error))
            else:
                used = rows.sample(options.prior_rows, options.seed)
                return OldDomain(used, unseen.sample(options.max_rows, options.seed), True)
    if not must_measure:
        return OldDomain(rows.sample(options.prior_rows, options.seed))
    rows = rows.sample(2 * options.prior_rows, options.seed)
    rows = rows.grouped(find_groups([rows], [], tabular=False, classes=False).groups)
    used, unseen = map(
        rows.take, split(rows.strata(), len(rows) // 2, options.seed, rows.relations)
    )
    if not len(used):
        raise InputError(f"--prior-data {other.name} needs two different rows. Give it more.")
    return OldDomain(used, unseen.sample(options.max_rows, options.seed), is_labelled)


def _scaled(layer: Linear, held_out: Positions, data: FitData) -> Fit:
    """Return the layer with a temperature and sets from rows that NVIB was not fitted on."""
    rows = torch.as_tensor(held_out, device=data.targets.device)
    point = PointEstimate(layer=layer, held_out_rows=rows, held_out=layer(data.features[rows]))
    return fit_baselines(data, point)[1]
