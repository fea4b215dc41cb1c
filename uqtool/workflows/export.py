"""`export`: a checkpoint as an ONNX graph, with the files that prepare its inputs."""

import importlib.util
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from uqtool.backbones.preprocessing import ImagePreprocessor, TextPreprocessor
from uqtool.backbones.sources import Precomputed
from uqtool.data.inputs import Inputs, Vectors, items_in_memory
from uqtool.data.readers.arrow import from_arrays
from uqtool.data.schema import InputSchema
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.files import write_files
from uqtool.heads.depth.head import DepthHead
from uqtool.messages import recording, status, warn
from uqtool.models.heads import HeadPredictor, Member
from uqtool.models.manifest import Manifest
from uqtool.models.stored import Stored
from uqtool.options.commands import ExportOptions
from uqtool.serving.columns import PREFIX, columns_graph, example_columns
from uqtool.serving.graph import SEGMENT, Batch, difference, trace
from uqtool.serving.preparation import image_steps, tokenizer_file
from uqtool.tasks.table import HEAD_TASKS
from uqtool.workflows.outputs import check_companions

TOLERANCE = 2e-3
COMPANIONS = {"text": ".tokenizer.json", "table": ".columns.onnx", "scores": ".columns.onnx"}
SETTINGS = ".serving.json"


def export(options: ExportOptions) -> dict[str, Any]:
    out = Path(options.out).expanduser()
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("export needs the onnx extra: pip install onnx onnxruntime onnxscript.")
    stored = Stored.read(options.checkpoint)
    manifest, schema = stored.manifest, stored.manifest.inputs
    if manifest.task not in HEAD_TASKS or schema.modality == "audio":
        what = "sound" if schema.modality == "audio" else f"--task {manifest.task}"
        raise InputError(
            "export takes image, text and table checkpoints that classify or regress, and this one "
            f"is for {what}. Serve it with uqtool.load."
        )
    companion = out.with_suffix(COMPANIONS.get(schema.modality, SETTINGS))
    check_companions([out.with_suffix(SETTINGS), companion], out.with_suffix(SETTINGS), options)
    _, predictor = stored.open(options)
    assert isinstance(predictor, HeadPredictor)
    if manifest.module and manifest.taps:
        predictor = _on_the_last_layer(predictor)

    # Traced on one batch and checked on another, of other sizes.
    (_, traced, _), (rows, checked, table) = (_example(predictor, schema, n) for n in (2, 5))
    settings, prepared = _settings(predictor, manifest)
    with status("Exporting"):
        model = trace(predictor, traced)
        graph, error = _checked(model, settings, predictor, checked, rows, table)
        if schema.is_tabular:
            prepared = _from_columns(predictor, schema, settings, checked["features"])
    files = {out.with_suffix(SETTINGS): json.dumps(settings, indent=1).encode()}
    files |= {} if prepared is None else {companion: prepared}
    write_files(files | {out: graph})
    return {
        "out": str(out),
        "files": list(map(str, files)),
        "inputs": [each.name for each in model.graph.input],
        "outputs": [each.name for each in model.graph.output],
        "largest_difference": error,
    }


def _settings(predictor: HeadPredictor, manifest: Manifest) -> tuple[dict[str, Any], bytes | None]:
    """Return what a server needs to know, and the tokenizer's file if there is one."""
    settings = {
        "labels": manifest.labels,
        "ood_threshold": predictor.ood_threshold,
        "preprocessing": manifest.preprocessing,
        "columns": manifest.inputs.model_dump()["encoding"],
        "segments": predictor.decisions.segments,
    }
    backbone, tokenizer = predictor.members["fitted"].backbone, None
    preprocessor = backbone and backbone.preprocessor
    if isinstance(preprocessor, TextPreprocessor):
        tokenizer = tokenizer_file(preprocessor, len(manifest.inputs.columns))
        settings["prefix"] = preprocessor.prefix
        if preprocessor.padding == "none":
            warn("Padding changes this model's output. Give the graph one text at a time.")
    elif isinstance(preprocessor, ImagePreprocessor):
        settings["image"] = image_steps(preprocessor)
    if backbone is not None and not (tokenizer or settings.get("image")):
        warn("This model prepares its inputs in a way of its own, so a server needs its library.")
    return settings, tokenizer


def _checked(
    model: Any,
    settings: dict[str, Any],
    predictor: HeadPredictor,
    batch: dict[str, Any],
    rows: Inputs,
    table: Table | None,
) -> tuple[bytes, float]:
    model.metadata_props.add(key="uqtool", value=json.dumps(settings))
    with recording(quiet=True, silent=True):  # these are not the user's rows to warn of
        predicted = next(predictor.predictions(rows, "", False, [table] if table else []))
    graph = model.SerializeToString()
    if not (error := difference(graph, batch, predicted, settings["labels"])) <= TOLERANCE:
        raise InputError(
            f"The exported graph differs from predict by {error:.2g}, so it was not kept. Serve "
            "this model with uqtool.load."
        )
    return graph, error


def _from_columns(
    predictor: HeadPredictor, schema: InputSchema, settings: dict[str, Any], features: torch.Tensor
) -> bytes:
    columns = example_columns(predictor, schema, features)
    model = columns_graph(predictor, schema, {name: x[:2] for name, x in columns.items()})
    batch = {PREFIX + name: x for name, x in columns.items()}
    batch |= {f"{name}.text": x.astype(str).astype(object) for name, x in batch.items()}
    table = from_arrays("the check", columns)
    with recording(quiet=True, silent=True):
        rows = schema.read(table)
    return _checked(model, settings, predictor, batch, rows, table)[0]


def _on_the_last_layer(predictor: HeadPredictor) -> HeadPredictor:
    """A checkpoint holds no module, so the graph starts from its last layer's features."""
    source = Precomputed()
    members = {name: Member(source, each.head) for name, each in predictor.members.items()}
    if isinstance(head := members["fitted"].head, DepthHead):
        members["fitted"] = Member(source, head.last.head)
        warn(
            "The graph reads only the module's last layer, so it differs from the report and from "
            "uqtool.load. For one that agrees, fit with last_layer=True."
        )
    return replace(predictor, members=members)


def _example(
    predictor: HeadPredictor, schema: InputSchema, count: int
) -> tuple[Inputs, Batch, Table | None]:
    """Return some rows, the graph's inputs for them, and their values of --coverage-by."""
    inputs: Inputs
    if (backbone := predictor.members["fitted"].backbone) is None:
        assert predictor.detector is not None
        known = predictor.detector.landmarks.last
        assert known.bank is not None
        rows = known.bank[torch.arange(count) % len(known.bank)] * known.deviation + known.centre
        noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
        rows = rows + known.deviation * noise / 10
        rows = rows if schema.is_tabular else rows.float()
        inputs, batch = Vectors(rows.numpy()), {"features": rows}
    else:
        probes = backbone.preprocessor.probes()
        objects = [probes[index % len(probes)] for index in range(count)]
        if schema.modality == "text":
            objects = [(text + " again" * count,) * len(schema.columns) for (text,) in objects]
        inputs = items_in_memory(objects, schema.modality)
        batch = backbone.prepare([inputs[row] for row in range(count)])
    if (column := predictor.decisions.coverage_column) is None:
        return inputs, batch, None
    names = np.array(predictor.decisions.segments, dtype=object)
    batch[SEGMENT] = torch.arange(count) % len(names)
    return inputs, batch, from_arrays("the check", {column: names[batch[SEGMENT].numpy()]})
