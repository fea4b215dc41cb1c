"""`inspect`: what uqtool finds in a model or a checkpoint, and what applies to it."""

from collections.abc import Callable
from typing import Any

import torch

from uqtool.backbones.depths import plan_taps
from uqtool.backbones.features import Runnable
from uqtool.backbones.generator import generator_class, is_causal, load_generator
from uqtool.backbones.units import architecture_of
from uqtool.errors import InputError
from uqtool.nvib import attach
from uqtool.options.commands import InspectOptions
from uqtool.options.tasks import TASKS
from uqtool.options.values import DEFAULT_CHECKPOINT
from uqtool.predictor.stored import Stored, open_backbone, runtime_of
from uqtool.storage.checkpoint import names_checkpoint
from uqtool.tasks.registry import find_task


def inspect(options: InspectOptions) -> dict[str, Any]:
    runtime = runtime_of(options)
    if options.model == DEFAULT_CHECKPOINT or names_checkpoint(options.model):
        stored = Stored.read(options.model)
        found = {"checkpoint": str(stored.folder), **stored.manifest.model_dump(mode="json")}
        try:
            if stored.extractor(runtime) is not None:
                found["backbone_check"] = "its files are unchanged"
        except InputError as error:
            found["backbone_check"] = str(error)
        return found

    extractor = open_backbone(options.model, options, runtime)
    spec, located = extractor.spec, extractor.located
    task = next((name for name in TASKS if find_task(name).is_made_for(located)), None)
    found = {
        "model": spec.model,
        "revision": spec.revision,
        "architecture": architecture_of(located),
        "library": located.library,
        "inputs": located.modality,
        **({"task": task} if task else {}),
    }
    applies = {"fit-head": "yes", "evaluate": "yes"}
    if task and located.modality != "text":  # no pooled features are read of these
        layers, refusal = _attention(lambda: find_task(task).reader(extractor, None).runnable)
        applies["nvib-regularise"] = refusal or f"yes: {task}"
        return found | {"attention_layers": layers, "applies": applies}
    info, generates = extractor.info, generator_class(located) is not None
    layers, refusal = _attention(
        lambda: load_generator(spec, located, runtime) if generates else extractor.backbone
    )
    tasks = "classification"
    if generates:
        tasks = "language-modelling" if is_causal(located) else "summarisation, translation"
    applies["nvib-regularise"] = refusal or f"yes: {tasks}"
    if not (info.own_head or generates or task):
        applies["evaluate"] = "after fit-head: it has no head"
    return found | {
        "architecture": info.architecture,
        "features": info.features,
        "width": info.width,
        "depths": list(dict.fromkeys(x.module for x in plan_taps(info.stages, located.modality))),
        "preprocessing": info.preprocessing,
        "labels": info.own_head.labels if info.own_head else [],
        "attention_layers": layers,
        "applies": applies,
        "warnings": list(info.warnings),
    }


@torch.no_grad()
def _attention(load: Callable[[], Runnable]) -> tuple[dict[str, int], str | None]:
    """Return the layers that NVIB would rewrite, or why it cannot."""
    try:
        model = load()
        controls = attach(model.network, model.probe)
        controls.check_identity(model.probe)
    except InputError as error:
        return {}, f"no: {error}"
    return controls.layer_counts, None
