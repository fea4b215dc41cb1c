"""`nvib-regularise`: give a transformer's attention a prior, choose its taus, and report."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from uqtool import checkpoint
from uqtool.backbones.extractor import Extractor, Variant
from uqtool.backbones.generator import generator_class
from uqtool.backbones.rounding import round_weights
from uqtool.backbones.spec import Runtime
from uqtool.data.sampling import split
from uqtool.data.sources import Source
from uqtool.data.splits import Splits, divide, first_table, open_labelled
from uqtool.errors import InputError
from uqtool.evaluation.assessment import assess
from uqtool.fitting.heads import record_split, save
from uqtool.fitting.nvib_calibration import calibrate
from uqtool.fitting.nvib_objectives import METRICS, Classifier, Objective, TextWriter
from uqtool.fitting.nvib_tuning import Tuner, given_taus
from uqtool.heads.base import Linear
from uqtool.messages import note
from uqtool.models.manifest import Decisions, Manifest, Method, NvibRecord
from uqtool.models.stored import (
    HEAD_FILE,
    NVIB_FILE,
    Stored,
    head_tensors,
    nvib_variant,
    open_backbone,
    refuse_model_options,
    runtime_of,
    tensors_digest,
)
from uqtool.models.text import Writer
from uqtool.nvib.search import FEWEST_ROWS
from uqtool.options.commands import NvibOptions
from uqtool.tasks.generation import describe_text_task, refuse_generation_options
from uqtool.tasks.layout import describe_task, find_layout, refuse_constant_targets
from uqtool.tasks.plan import make_plan
from uqtool.tasks.reader import RowReader, Rows

PRECISIONS = ("bfloat16", "int8")


def nvib_regularise(options: NvibOptions) -> dict[str, Any]:
    checkpoint.check_target(Path(options.out).expanduser(), options.overwrite)
    given, source = given_taus(options), open_labelled(options.data, options)
    extractor = _open_model(options, runtime_of(options))
    manifest, division, own = _describe(source, extractor, options)
    metric = options.metric or METRICS[manifest.task][0]
    if metric not in METRICS[manifest.task]:
        raise InputError(
            f"--metric must be {' or '.join(METRICS[manifest.task])} for {manifest.task}."
        )

    reader = RowReader(manifest, options)
    needs_probe = manifest.original == "probe"
    fitting = reader.labelled("the validation rows", division.fitting[0])
    validation = pool = fitting.sample(options.search_rows * (1 + needs_probe), options.seed)
    if manifest.task == "classification":
        refuse_constant_targets(pool.targets, manifest.labels)
    if needs_probe:
        probe_rows, validation = map(pool.take, split(pool.targets, len(pool) // 2, options.seed))  # type: ignore[arg-type]
    if not given and len(validation) < FEWEST_ROWS:
        raise InputError(
            f"The search has {len(validation)} validation rows and needs {FEWEST_ROWS}. Give more "
            "rows, or set --tau-alpha or --tau-sigma yourself."
        )
    prior_rows, in_domain = _prior_rows(reader, source, fitting, options)
    test, split_tensors = record_split(reader, source.name, division, pool.inputs)
    plan = make_plan(reader, options, test, division.outliers)
    if in_domain is not None:
        plan.shift.setdefault(in_domain.name, in_domain)

    objective: Objective
    if manifest.generation is None:
        objective = Classifier(extractor.changed(None), manifest, metric, own or probe_rows)
    else:
        objective = TextWriter(extractor, manifest, metric)
    tuner = Tuner(objective, validation, options.seed)
    taus = tuner.fixed(given)
    tuner.estimate_prior(
        objective.with_references(prior_rows) if isinstance(objective, TextWriter) else prior_rows
    )
    prior = {name: each.cpu() for name, each in tuner.nvib.prior_tensors().items()}
    manifest.method.settings = {"metric": metric, "trials": 0 if given else options.trials}
    if not given:
        key = (extractor.key, tensors_digest(prior), pool.digest(manifest.labels), manifest.labels)
        result = tuner.search(
            options.trials, repr((key, metric, manifest.generation, options.seed))
        )
        taus, manifest.method.details["search"] = result.taus, result.to_json()
    strange = ({test.name: test} if in_domain else {}) | plan.ood
    if strange:
        manifest.method.details["prior_mass_ood"] = tuner.mass_as_outlier_score(
            in_domain or test, strange
        )
    manifest.nvib = NvibRecord(
        taus=taus.to_json(),
        layers=tuner.nvib.layer_counts,
        prior_data=prior_rows.name,
        prior_rows=len(prior_rows),
        prior_mass=tuner.mass_by_layer(taus),
    )
    del tuner, objective

    variant = nvib_variant(manifest.nvib.taus, prior)
    models = {"fitted": extractor.changed(variant) if variant else extractor, "original": extractor}
    for precision in () if options.no_quantised else PRECISIONS:
        models[precision] = extractor.changed(
            Variant(precision, partial(round_weights, precision=precision))
        )
    files, scorer = {NVIB_FILE: prior}, Writer(manifest, models) if manifest.generation else None
    if scorer is None:
        predictor = calibrate(manifest, models, pool, own, with_temperature=not given)
        files[HEAD_FILE] = head_tensors(predictor)
    assessment = assess(scorer or predictor, plan, options, "nvib-regularise")
    return save(options, manifest, files, split_tensors, extractor, assessment)


def _open_model(options: NvibOptions, runtime: Runtime) -> Extractor:
    if not checkpoint.is_checkpoint(Path(options.model).expanduser()):
        return open_backbone(options.model, options, runtime)
    parent = Stored.read(options.model)
    if (extractor := parent.extractor(runtime)) is None:
        raise InputError(f"The checkpoint {options.model} has no backbone, and so no attention.")
    refuse_model_options(options, parent.manifest.backbone)
    note(f"Starting from the backbone of {options.model}, without its head or its taus.")
    return extractor.changed(None)


def _describe(
    source: Source, extractor: Extractor, options: NvibOptions
) -> tuple[Manifest, Splits, Linear | None]:
    own, writes = None, generator_class(extractor.located) is not None
    if options.task not in (None, "classification") and not writes:
        raise InputError(
            f"{options.model} does not write text, so it cannot do --task {options.task}."
        )
    if writes and options.task != "classification":
        described = describe_text_task(
            first_table(source), extractor.located, options.task, options
        )
        column = next(iter(described["targets"].columns), None)
        division = divide(
            source,
            options.test_data,
            options,
            column,
            lambda table: np.zeros(len(table)),
            validation_only=True,
        )
    else:
        refuse_generation_options(options)
        layout = find_layout(source, extractor.located.modality, options.task, options)  # type: ignore[arg-type]
        if layout.task == "regression":
            raise InputError(
                "nvib-regularise does no regression. Use fit-head, or pass --task classification."
            )
        division = divide(
            source,
            options.test_data,
            options,
            layout.labels[0],
            layout.strata,
            validation_only=True,
        )
        described, own = describe_task(
            layout, division.fitting, division.test, extractor.card.own_head
        )
        described |= {
            "preprocessing": extractor.card.preprocessing,
            "original": "checkpoint" if own else "probe",
        }
    manifest = Manifest(
        **described,
        method=Method(name="nvib"),
        backbone=extractor.spec,
        bundled=options.bundle,
        decisions=Decisions().overridden(options),
        seed=options.seed,
    )
    return manifest, division, own


def _prior_rows(
    reader: RowReader, source: Source, fitting: Rows, options: NvibOptions
) -> tuple[Rows, Rows | None]:
    """Return the prior's rows and, where its source has them, other labelled rows to score."""
    other = source if options.prior_data is None else reader.sources.open(options.prior_data)
    if other is source or (other.address is not None and other.address == source.address):
        return replace(fitting, name=source.name).sample(options.prior_rows, options.seed), None
    table = first_table(other)
    rows = reader.unlabelled(other.name, table)
    if reader.manifest.generation is not None:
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
