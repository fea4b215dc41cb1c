"""`nvib-regularise`: give a transformer's attention a prior, fit or search it, and report."""

from dataclasses import replace
from functools import partial
from typing import Any

from uqtool.backbones.extractor import Extractor, Runnable, Variant
from uqtool.backbones.generator import generator_class
from uqtool.backbones.rounding import round_weights
from uqtool.data.splits import first_table
from uqtool.errors import InputError
from uqtool.evaluation.assessment import assess
from uqtool.fitting.heads import fit_heads
from uqtool.fitting.nvib.regularise import regularise
from uqtool.fitting.nvib.search import given_taus
from uqtool.fitting.promises import with_promises
from uqtool.fitting.setup import Opened, Setup, open_inputs, set_up, text_predictor
from uqtool.heads.base import Linear
from uqtool.heads.baselines import unscaled
from uqtool.messages import note
from uqtool.models.base import Predictor
from uqtool.models.heads import HeadPredictor, Member
from uqtool.models.policy import refuse_unmet
from uqtool.models.stored import NVIB_FILE, nvib_variant
from uqtool.options.commands import NvibOptions
from uqtool.tasks.layout import find_layout
from uqtool.tasks.text_layout import find_text_layout
from uqtool.workflows.saving import manifest_of, save

PRECISIONS = ("bfloat16", "int8")


def nvib_regularise(options: NvibOptions) -> dict[str, Any]:
    given, opened = given_taus(options), open_inputs(options.model, options)
    assert opened.extractor is not None
    plain = opened.extractor.changed(None)
    if opened.parent is not None:
        note(f"Starting from the backbone of {options.model}, without its head or its taus.")
    setup = set_up_for_nvib(replace(opened, extractor=plain, parent=None), plain)
    result = regularise(setup, plain)
    setup, method, temperatures = result.setup, result.method, result.token_temperatures

    variant = nvib_variant(result.record, result.tensors)
    regularised = plain.changed(variant) if variant else plain
    rounded = {
        precision: plain.changed(Variant(precision, partial(_round, precision)))
        for precision in (() if options.no_quantised else PRECISIONS)
    }
    predictor: Predictor
    if setup.generation is None:
        fitted = fit_heads(setup, result.head, regularised)
        assert isinstance(fitted.predictor, HeadPredictor)
        refuse_unmet(fitted.predictor.thresholds(len(setup.fitting)))
        method = method.model_copy(update={"details": method.details | fitted.fit.details})
        predictor = _with_ablations(fitted.predictor, rounded, alone=bool(variant and not given))
    else:
        fitted = None
        members = {"fitted": regularised, "original": plain, "temperature": plain, **rounded}
        predictor = text_predictor(setup, members, temperatures)
    more = {"nvib": result.record, "token_temperatures": temperatures, "bundled": options.bundle}
    manifest = manifest_of(setup, method, fitted, **more)
    assessment = assess(predictor, manifest, setup.plan, options, "nvib-regularise")
    return save(setup, manifest, fitted, {NVIB_FILE: result.tensors}, assessment)


def set_up_for_nvib(opened: Opened, extractor: Extractor) -> Setup:
    options, located = opened.options, extractor.located
    if generator_class(located) is not None and options.task != "classification":
        found = find_text_layout(first_table(opened.data), located, options.task, options)
        return set_up(opened, *found, validation_only=True)
    if options.task not in (None, "classification"):
        raise InputError(
            f"{options.model} does not write text, so it cannot do --task {options.task}."
        )
    layout = find_layout(opened.data, located.modality, options.task, options, opened.own_head)
    if layout.task != "classification":
        raise InputError(
            f"nvib-regularise does no {layout.task}. Use fit-head, or pass --task classification."
        )
    return with_promises(set_up(opened, layout, validation_only=True))


def _with_ablations(
    predictor: HeadPredictor, rounded: dict[str, Extractor], *, alone: bool
) -> HeadPredictor:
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
