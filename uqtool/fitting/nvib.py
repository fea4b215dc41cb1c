"""NVIB's step in a fit: from a set-up to a prior, and the taus or the numbers that set it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import torch

from uqtool import distributed
from uqtool.backbones.extractor import Extractor
from uqtool.checkpoint import Tensors
from uqtool.data.overlap import Seen
from uqtool.decisions.conformal import rows_needed
from uqtool.errors import InputError
from uqtool.fitting.heads import fit_data, refuse_constant_targets
from uqtool.fitting.nvib_gradient import drift, fit_by_gradient
from uqtool.fitting.nvib_learners import ClassLearner, Learner, TextLearner
from uqtool.fitting.nvib_objectives import ClassObjective, Objective, TextObjective
from uqtool.fitting.nvib_old_domain import OldDomain, read_old_domain
from uqtool.fitting.nvib_tuning import Tuner, given_taus, units_of
from uqtool.fitting.related import keep_related_together
from uqtool.fitting.setup import Setup, text_predictor
from uqtool.heads.base import Fit, FitData, Fitter, Linear
from uqtool.heads.baselines import fit_baselines
from uqtool.heads.probe import PointEstimate, point_estimate
from uqtool.metrics.scripts import bleu_tokeniser
from uqtool.models.manifest import Decisions, Method, NvibRecord
from uqtool.models.stored import TUNED
from uqtool.models.text import token_temperature
from uqtool.nvib import State, Taus, attach
from uqtool.nvib.pattern_search import FEWEST_ROWS
from uqtool.nvib.state import to_tensors
from uqtool.sampling import Positions, split

DEFAULT_TRIALS = 20
HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Choice:
    state: State
    prior_rows: tuple[str, int]  # their source, and how many
    details: dict[str, Any]
    head: Fitter | Literal["original", "temperature"] = "temperature"  # of a classifier
    temperature: float | None = None  # of a writer, if it is known already


@dataclass(frozen=True)
class Regularised:
    setup: Setup  # with the rows that were used, and any that the prior's data adds to the report
    method: Method
    record: NvibRecord
    tensors: Tensors
    head: Fitter | Literal["original", "temperature"]
    token_temperatures: dict[str, float]


def regularise(setup: Setup, extractor: Extractor) -> Regularised:
    return _Regulariser(setup, extractor).run()


class _Regulariser:
    def __init__(self, setup: Setup, extractor: Extractor) -> None:
        self.options, self.extractor, task = setup.options, extractor, setup.task
        distributed.require_same(extractor.key.encode(), setup.fitting.inputs.digests.tobytes())
        self.given, self.way = given_taus(self.options), self.options.way
        self.classifies = setup.generation is None
        metrics = (task.primary, "accuracy" if self.classifies else "nll")
        self.metric = self.options.metric or task.primary
        if self.metric not in metrics:
            raise InputError(f"--metric must be {' or '.join(metrics)} for {task.name}.")
        # The network is checked first, as it may have no attention. This copy of it is let go
        # before the report loads others.
        self.model = extractor.changed(None)
        self.writer = None if self.classifies else text_predictor(setup, {"fitted": extractor})
        loaded = self.model.backbone if self.writer is None else self.writer.generator()
        self.nvib = attach(loaded.network, loaded.probe)
        self.needs_probe = self.classifies and setup.own_head is None
        wanted = self.options.search_rows * (1 + self.needs_probe)
        self.setup = self._with_roles(setup, wanted)
        self.pool = self.setup.fitting.sample(wanted, self.options.seed)
        if self.way == "gradient":
            self.setup = replace(self.setup, fitting=self.pool)
        if self.classifies:
            refuse_constant_targets(self.pool.targets, task.labels)
        self.probe_rows = self.validation = self.pool
        if self.needs_probe and self.way != "gradient":
            halves = self._split(len(self.pool) // 2)
            self.probe_rows, self.validation = map(self.pool.take, halves)
        if not self.given and (count := len(units_of(self.validation))) < FEWEST_ROWS:
            raise InputError(
                f"The {'search' if self.way == 'search' else 'fit'} has {count} unrelated "
                f"validation rows and needs {FEWEST_ROWS}. Give more rows, or set --tau-alpha or "
                "--tau-sigma yourself."
            )

    def run(self) -> Regularised:
        setup, plan, options = self.setup, self.setup.plan, self.options
        old = read_old_domain(setup, must_measure=self.way == "gradient")
        in_domain = old.unseen if old and old.is_scored else None
        if in_domain is not None and in_domain.name not in plan.shift:
            plan = replace(plan, shift=plan.shift | {in_domain.name: in_domain})
        tuner = self.tuner  # checks the rewritten attention
        choice = self._fit(old) if self.way == "gradient" else self._choose_taus(old)

        details, state = dict(choice.details), choice.state
        if in_domain is not None:
            details["old_domain"] = details.get("old_domain", {}) | {"name": in_domain.name}
        if strange := ({plan.test.name: plan.test} if in_domain else {}) | plan.ood:
            details |= tuner.mass_as_outlier_score(in_domain or plan.test, strange)
        tensors = self.nvib.prior_tensors()
        if not isinstance(state, Taus):
            tensors |= {TUNED + name: each for name, each in to_tensors(state).items()}
        record = NvibRecord(
            taus=self.nvib.mean_taus(state).to_json(),
            tuned=not isinstance(state, Taus),
            layers=self.nvib.layer_counts,
            prior_data=choice.prior_rows[0],
            prior_rows=choice.prior_rows[1],
            prior_mass=tuner.mass_by_layer(state),
        )
        temperatures = self._token_temperatures(choice)
        if "fitted" in temperatures:
            details["temperature"] = temperatures["fitted"]
        settings = {
            "way": self.way,
            "metric": "nll" if self.way == "gradient" else self.metric,
            "trials": (options.trials or DEFAULT_TRIALS) if self.way == "search" else 0,
        }
        seen = Seen.of([old.rows] if old else [], setup.layout.grouping)
        return Regularised(
            replace(setup, plan=plan, also_seen=seen).without_fitted_rows(),
            Method(name="nvib", settings=settings, details=details),
            record,
            tensors,
            choice.head,
            temperatures,
        )

    @cached_property
    def tuner(self) -> Tuner:
        objective: Objective
        if self.writer is None:
            head = self.setup.own_head or self.probe_rows
            objective = ClassObjective(self.setup, self.model, self.metric, head)
        else:
            tokeniser = bleu_tokeniser(() if self.pool.targets is None else self.pool.targets)
            objective = TextObjective(self.writer, self.metric, tokeniser)
        return Tuner(objective, self.nvib, self.validation, self.options.seed)

    def _fit(self, old: OldDomain | None) -> Choice:
        setup, seed = self.setup, self.options.seed
        least = self._conformal_rows if self.classifies else 0
        kept, held_out = self._split(max(least, round(HELD_OUT_SHARE * len(self.pool))))
        rows, learner = self.pool.take(kept), self._learner(kept)
        completed = self.tuner.objective.with_references
        anchors = None if old is None else completed(old.rows)
        fit = fit_by_gradient(learner, self.nvib, rows, self.pool.take(held_out), anchors, seed)
        prior_rows, details = (setup.opened.data.name, fit.prior_rows), {"fit": fit.details}
        if fit.tuned is None:
            return Choice(Taus(), prior_rows, details)
        self.tuner.objective.check_generation(self.nvib, fit.tuned)
        if old is not None and old.unseen is not None:
            unseen = completed(old.unseen.sample(3 * self.tuner.objective.measured_rows, seed))
            details["old_domain"] = {"name": unseen.name} | drift(learner, self.nvib, fit, unseen)
        if isinstance(learner, ClassLearner):
            return Choice(fit.tuned, prior_rows, details, partial(_scaled, learner.head, held_out))
        return Choice(fit.tuned, prior_rows, details, temperature=fit.temperature)

    def _learner(self, kept: Positions) -> Learner:
        if self.writer is not None:
            return TextLearner(self.writer.generator())
        if (head := self.setup.own_head) is None:
            features = self.model.features(self.pool.inputs, self.pool.name)  # type: ignore[arg-type]
            head = point_estimate(fit_data(self.setup, self.pool, features).take(kept)).layer
        return ClassLearner(self.model, head)

    def _choose_taus(self, old: OldDomain | None) -> Choice:
        setup, tuner, options = self.setup, self.tuner, self.options
        taus, details = tuner.fixed(self.given), {}
        own = replace(setup.fitting, name=setup.opened.data.name)
        rows = old.rows if old else own.sample(options.prior_rows, options.seed)
        tuner.estimate_prior(rows)
        if not self.given:
            result = tuner.search(options.trials or DEFAULT_TRIALS)
            taus, details["search"] = result.taus, result.to_json()
        if not taus.is_identity:
            tuner.objective.check_generation(self.nvib, taus)
        head: Any = "original" if self.given else "temperature"
        return Choice(taus, (rows.name, len(rows)), details, head)

    def _token_temperatures(self, choice: Choice) -> dict[str, float]:
        if self.writer is None:
            return {}
        generator, seed = self.writer.generator(), self.options.seed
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

    def _with_roles(self, setup: Setup, wanted: int) -> Setup:
        """Sample the rows to use. A searched classifier keeps a third back for its sets."""
        options, least = self.options, self._conformal_rows
        calibrates = self.way == "search" and self.classifies
        if options.prior_data is None and self.way != "gradient":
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


def _scaled(layer: Linear, held_out: Positions, data: FitData) -> Fit:
    """The temperature and the sets may use only rows that NVIB was not fitted on."""
    rows = torch.as_tensor(held_out, device=data.targets.device)
    point = PointEstimate(layer=layer, held_out_rows=rows, held_out=layer(data.features[rows]))
    return fit_baselines(data, point)[1]
