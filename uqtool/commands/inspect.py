"""`inspect`: what uqtool finds in a model or a checkpoint, and what applies to it."""

from pathlib import Path
from typing import Any

import torch

from uqtool.backbones.depths import plan_taps
from uqtool.backbones.extractor import Extractor, Runnable
from uqtool.backbones.generator import generator_class, is_causal, load_generator
from uqtool.backbones.units import architecture_of
from uqtool.errors import InputError
from uqtool.nvib import attach
from uqtool.options.commands import InspectOptions
from uqtool.options.tasks import TASKS
from uqtool.options.values import DEFAULT_CHECKPOINT
from uqtool.predictor.stored import Stored, open_backbone, runtime_of
from uqtool.storage import checkpoint
from uqtool.tasks.registry import find_task


def inspect(options: InspectOptions) -> dict[str, Any]:
    runtime = runtime_of(options)
    if options.model == DEFAULT_CHECKPOINT or checkpoint.is_checkpoint(
        Path(options.model).expanduser()
    ):
        stored = Stored.read(options.model)
        found = {"checkpoint": str(stored.folder), **stored.manifest.model_dump(mode="json")}
        try:
            if stored.extractor(runtime) is not None:
                found["backbone_check"] = "its files are unchanged"
        except InputError as error:
            found["backbone_check"] = str(error)
        return found

    extractor = open_backbone(options.model, options, runtime)
    located = extractor.located
    task = next((name for name in TASKS if find_task(name).is_made_for(located)), None)
    if task and located.modality != "text":  # which take long to examine, and for no purpose
        return {
            "model": extractor.spec.model,
            "revision": extractor.spec.revision,
            "architecture": architecture_of(located),
            "library": located.library,
            "inputs": located.modality,
            "task": task,
            "applies": {
                "fit-head": "yes",
                "evaluate": "yes",
                "nvib-regularise": "not for this task",
            },
        }
    info = extractor.info
    attention, refusal = _attention(extractor)
    writes = generator_class(located) is not None
    tasks = "language-modelling" if writes and is_causal(located) else "summarisation, translation"
    return {
        "model": extractor.spec.model,
        "revision": extractor.spec.revision,
        "architecture": info.architecture,
        "library": located.library,
        "inputs": located.modality,
        **({"task": task} if task else {}),
        "features": info.features,
        "width": info.width,
        "depths": list(dict.fromkeys(x.module for x in plan_taps(info.stages, located.modality))),
        "preprocessing": info.preprocessing,
        "labels": info.own_head.labels if info.own_head else [],
        "attention_layers": attention,
        "applies": {
            "fit-head": "yes",
            "evaluate": "yes"
            if info.own_head or writes or task
            else "after fit-head: it has no head",
            "nvib-regularise": f"no: {refusal}"
            if refusal
            else f"yes: {tasks if writes else 'classification'}",
        },
        "warnings": list(info.warnings),
    }


@torch.no_grad()
def _attention(extractor: Extractor) -> tuple[dict[str, int], str | None]:
    """Return the layers that NVIB would rewrite, or why it cannot."""
    model: Runnable
    try:
        if generator_class(extractor.located) is not None:
            model = load_generator(extractor.spec, extractor.located, extractor.runtime)
        else:
            model = extractor.backbone
        controls = attach(model.network, model.probe)
        controls.check_identity(model.probe)
    except InputError as error:
        return {}, str(error)
    return controls.layer_counts, None
