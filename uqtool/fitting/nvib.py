"""NVIB's step in a fit: from a set-up to a prior and its taus."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from uqtool.backbones.extractor import Extractor
from uqtool.checkpoint import Tensors, tensors_digest
from uqtool.data.overlap import Seen
from uqtool.data.rows import Rows
from uqtool.data.splits import first_table
from uqtool.decisions.conformal import rows_needed
from uqtool.errors import InputError
from uqtool.fitting.heads import refuse_constant_targets
from uqtool.fitting.nvib_objectives import ClassObjective, Objective, TextObjective
from uqtool.fitting.nvib_tuning import GivenTaus, Tuner, units_of
from uqtool.fitting.related import keep_related_together
from uqtool.fitting.setup import Setup, text_predictor
from uqtool.messages import note
from uqtool.metrics.scripts import bleu_tokeniser
from uqtool.models.manifest import Decisions, Method, NvibRecord
from uqtool.nvib import attach
from uqtool.nvib.search import FEWEST_ROWS
from uqtool.sampling import split
from uqtool.tasks.reader import rows_digest


class Regularised(NamedTuple):
    setup: Setup  # with the rows that were used, and any that the prior's data adds to the report
    method: Method
    record: NvibRecord
    prior: Tensors


def regularise(setup: Setup, extractor: Extractor, given: GivenTaus) -> Regularised:
    options, task, classifies = setup.options, setup.task, setup.generation is None
    metrics = (task.primary, "accuracy" if classifies else "nll")
    if (metric := options.metric or task.primary) not in metrics:
        raise InputError(f"--metric must be {' or '.join(metrics)} for {task.name}.")
    needs_probe = classifies and setup.own_head is None
    # The network is checked first, as it may have no attention.
    model = extractor.changed(None) if classifies else text_predictor(setup, {"fitted": extractor})
    loaded = model.backbone if isinstance(model, Extractor) else model.generator()
    nvib = attach(loaded.network, loaded.probe)
    wanted = options.search_rows * (1 + needs_probe)
    setup = _with_roles(setup, wanted, searches=not given)
    validation = pool = setup.fitting.sample(wanted, options.seed)
    if classifies:
        refuse_constant_targets(pool.targets, task.labels)
    if needs_probe:
        probe_rows, validation = map(
            pool.take, split(pool.strata(), len(pool) // 2, options.seed, pool.relations)
        )
    if not given and (count := len(units_of(validation))) < FEWEST_ROWS:
        raise InputError(
            f"The search has {count} unrelated validation rows and needs {FEWEST_ROWS}. Give more "
            "rows, or set --tau-alpha or --tau-sigma yourself."
        )
    prior_rows, in_domain = _prior_rows(setup)
    plan = setup.plan
    if in_domain is not None and in_domain.name not in plan.shift:
        plan = replace(plan, shift=plan.shift | {in_domain.name: in_domain})

    objective: Objective
    if isinstance(model, Extractor):
        objective = ClassObjective(setup, model, metric, setup.own_head or probe_rows)
    else:
        objective = TextObjective(
            model, metric, bleu_tokeniser(() if pool.targets is None else pool.targets)
        )
    tuner, details = Tuner(objective, nvib, validation, options.seed), {}
    taus = tuner.fixed(given)
    tuner.estimate_prior(prior_rows)
    prior = {name: each.cpu() for name, each in tuner.nvib.prior_tensors().items()}
    if not given:
        key = (
            extractor.key,
            tensors_digest(prior),
            rows_digest(task, pool),
            task.labels,
            [each.tolist() for each in units_of(validation)],
        )
        result = tuner.search(options.trials, repr((key, metric, setup.generation, options.seed)))
        taus, details["search"] = result.taus, result.to_json()
    if strange := ({plan.test.name: plan.test} if in_domain else {}) | plan.ood:
        details["prior_mass_ood"] = tuner.mass_as_outlier_score(in_domain or plan.test, strange)
    record = NvibRecord(
        taus=taus.to_json(),
        layers=tuner.nvib.layer_counts,
        prior_data=prior_rows.name,
        prior_rows=len(prior_rows),
        prior_mass=tuner.mass_by_layer(taus),
    )
    settings = {"metric": metric, "trials": 0 if given else options.trials}
    method = Method(name="nvib", settings=settings, details=details)
    seen = Seen.of([prior_rows], setup.layout.grouping.split_by)
    return Regularised(replace(setup, plan=plan, also_seen=seen), method, record, prior)


def _with_roles(setup: Setup, wanted: int, *, searches: bool) -> Setup:
    """Sample the rows to use. A searched classifier keeps a third back for its conformal scores."""
    options, calibrates = setup.options, searches and setup.generation is None
    least = rows_needed(Decisions().overridden(options).coverage)
    if options.prior_data is None:
        wanted = max(wanted, options.prior_rows)
    count = wanted + max(wanted // 2, least) if calibrates else wanted
    setup = keep_related_together(replace(setup, fitting=setup.fitting.sample(count, options.seed)))
    if not calibrates:
        return setup
    if (rows := len(setup.fitting)) < least + FEWEST_ROWS:
        raise InputError(
            f"There are {rows} validation rows. The search needs {FEWEST_ROWS}, and the prediction "
            f"sets {least} more. Give more rows, or set --tau-alpha or --tau-sigma yourself."
        )
    return setup.calibrating_on(max(least, min(rows // 3, rows - FEWEST_ROWS)))


def _prior_rows(setup: Setup) -> tuple[Rows, Rows | None]:
    """Return the prior's rows and, where its source has them, other labelled rows to score."""
    reader, source, fitting, options = setup.reader, setup.opened.data, setup.fitting, setup.options
    other = source if options.prior_data is None else reader.sources.open(options.prior_data)
    if other is source or (other.address is not None and other.address == source.address):
        return replace(fitting, name=source.name).sample(options.prior_rows, options.seed), None
    table = first_table(other)
    rows = reader.unlabelled(other.name, table)
    if setup.generation is not None:
        with suppress(InputError):  # references are welcome, but the prior needs none
            rows = reader.labelled(other.name, table, main=False)
    rows = rows.sample(options.prior_rows, options.seed)
    for name in ("test", "validation"):
        if name in other.splits and other.splits[name]() is not table:
            try:
                in_domain = reader.labelled(other.name, other.splits[name](), main=False)
            except InputError as error:
                note(f"The {name} split of {other.name} is not scored: {error}")
            else:
                return rows, in_domain.sample(options.max_rows, options.seed)
    return rows, None
