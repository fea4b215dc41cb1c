"""`nvib-regularise`: give a transformer's attention a prior, fit or search it, and report."""

from dataclasses import replace
from functools import partial
from typing import Any

from uqtool.backbones.extractor import Variant
from uqtool.backbones.features import FeatureSource, Runnable
from uqtool.backbones.precision import round_weights
from uqtool.commands.saving import manifest_of, save
from uqtool.decisions.policy import Decisions
from uqtool.errors import InputError
from uqtool.evaluation.assessment import assess
from uqtool.fitting.checks import with_guarantees
from uqtool.fitting.fit import fit
from uqtool.fitting.nvib.regularise import regularise
from uqtool.fitting.nvib.search import given_taus
from uqtool.fitting.setup import RunInputs, Setup, open_inputs, set_up
from uqtool.heads.base import Linear
from uqtool.heads.baselines import unscaled
from uqtool.messages import note
from uqtool.options.commands import NvibOptions
from uqtool.options.tasks import TASKS
from uqtool.predictor.predictor import Member, Predictor, generators
from uqtool.predictor.stored import NVIB_FILE, nvib_variant
from uqtool.tasks.registry import find_task

PRECISIONS = ("bfloat16", "int8")


def nvib_regularise(options: NvibOptions) -> dict[str, Any]:
    given, opened = given_taus(options), open_inputs(options.model, options)
    assert opened.extractor is not None
    plain = opened.extractor.changed(None)
    if opened.parent is not None:
        note(f"Starting from the backbone of {options.model}, without its head or its taus.")
    setup = set_up_for_nvib(replace(opened, extractor=plain, parent=None))
    result = regularise(setup, plain)
    setup, method, temperatures = result.setup, result.method, result.token_temperatures

    variant = nvib_variant(result.record, result.tensors)
    regularised = plain.changed(variant) if variant else plain
    rounded = {
        precision: plain.changed(Variant(precision, partial(_round, precision)))
        for precision in (() if options.no_quantised else PRECISIONS)
    }
    if (generation := setup.roles.generation) is None:
        read = partial(setup.task.reader, settings=setup.roles.prompting)
        fitted = fit(setup, result.head, read(regularised) if variant else None)
        fitted.predictor.policy.refuse_unmet(len(setup.fitting))
        method = method.model_copy(update={"details": method.details | fitted.fit.details})
        is_scaled = bool(variant and not given and setup.classifies)
        others = {name: read(each) for name, each in rounded.items()}
        predictor = _with_ablations(fitted.predictor, others, alone=is_scaled)
    else:
        fitted = None
        sources = {"fitted": regularised, "original": plain, "temperature": plain, **rounded}
        members = generators(setup.task, sources, generation, temperatures)
        predictor = Predictor(task=setup.task, members=members, decisions=Decisions())
    more = {"nvib": result.record, "token_temperatures": temperatures, "bundled": options.bundle}
    manifest = manifest_of(setup, method, fitted, **more)
    assessment = assess(predictor, manifest, setup.plan, options, "nvib-regularise")
    return save(setup, manifest, fitted, {NVIB_FILE: result.tensors}, assessment)


def set_up_for_nvib(opened: RunInputs) -> Setup:
    # A language model's questions and answers are also texts to write, which is the default.
    is_asked = opened.options.task == "answer"
    roles = opened.find_roles([name for name in TASKS if is_asked or name != "answer"])
    if find_task(roles.task).problem == "regression":
        raise InputError(
            "nvib-regularise does no regression, which has no logits. Use fit-head, or pass "
            "--task classification."
        )
    return with_guarantees(set_up(opened, roles, validation_only=True))


def _with_ablations(
    predictor: Predictor, rounded: dict[str, FeatureSource], *, alone: bool
) -> Predictor:
    """Add NVIB without its temperature, and the original under each rounding."""
    members = dict(predictor.members)
    if alone:
        layer = members["fitted"].head.layer
        assert isinstance(layer, Linear)
        members["nvib-alone"] = Member(members["fitted"].source, unscaled(layer))
    members |= {name: Member(each, members["original"].head) for name, each in rounded.items()}
    return replace(predictor, members=members)


def _round(precision: str, model: Runnable) -> None:
    round_weights(model.network, precision)
