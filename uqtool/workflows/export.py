"""`export`: a checkpoint as an ONNX graph, with the files that prepare its inputs."""

import importlib.util
import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import normalize

from uqtool.backbones.backbone import Backbone
from uqtool.backbones.preprocessing import ImagePreprocessor, TextPreprocessor
from uqtool.backbones.sources import Precomputed
from uqtool.data.inputs import Inputs, Vectors, items_in_memory
from uqtool.data.readers.arrow import from_arrays
from uqtool.data.schema import InputSchema
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.files import write_files
from uqtool.heads.depth.head import DepthHead
from uqtool.messages import note, recording, status, warn
from uqtool.models.heads import HeadPredictor, Member
from uqtool.models.manifest import Manifest
from uqtool.models.stored import Stored
from uqtool.options.commands import ExportOptions
from uqtool.serving.columns import NEW_VALUE, PREFIX, columns_graph, example_columns
from uqtool.serving.graph import SEGMENT, difference, trace
from uqtool.serving.preparation import image_steps, tokenizer_file
from uqtool.tasks.table import HEAD_TASKS
from uqtool.workflows.outputs import check_companions

TOLERANCE = 2e-3
LONGEST_CHECK = 4096  # tokens
COMPANIONS = {"text": ".tokenizer.json", "table": ".columns.onnx", "scores": ".columns.onnx"}
SETTINGS = ".serving.json"


class Example(NamedTuple):
    rows: Inputs
    batch: dict[str, Any]  # the graph's inputs for them
    table: Table | None  # with their values of --coverage-by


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

    # Traced on one batch, and checked on others of other sizes.
    backbone = predictor.members["fitted"].backbone
    takes_one_row = backbone is not None and backbone.preprocessor.padding == "none"
    if takes_one_row:
        note("Padding would change this model's output, so the graph takes one row at a time.")
    traced, *checks = (
        _example(predictor, schema, 1 if takes_one_row else count, words)
        for count, words in _sizes(backbone)
    )
    settings, prepared = _settings(predictor, manifest)
    with status("Exporting"):
        model = trace(predictor, traced.batch)
        graph, error = _checked(model, settings, predictor, checks)
        if schema.is_tabular:
            prepared = _from_columns(predictor, schema, settings, checks[0].batch["features"])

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
    elif isinstance(preprocessor, ImagePreprocessor):
        settings["image"] = image_steps(preprocessor)
    if backbone is not None and not (tokenizer or settings.get("image")):
        warn("This model prepares its inputs in a way of its own, so a server needs its library.")
    return settings, tokenizer


def _checked(
    model: Any, settings: dict[str, Any], predictor: HeadPredictor, checks: list[Example]
) -> tuple[bytes, float]:
    model.metadata_props.add(key="uqtool", value=json.dumps(settings))
    graph, errors = model.SerializeToString(), []
    for rows, batch, table in checks:
        with recording(quiet=True, silent=True):  # these are not the user's rows to warn of
            predicted = next(predictor.predictions(rows, "", False, [table] if table else []))
        errors.append(difference(graph, batch, predicted, settings["labels"]))
        if not errors[-1] <= TOLERANCE:
            size = f" at {batch['input_ids'].shape[1]} tokens" if "input_ids" in batch else ""
            raise InputError(
                f"The exported graph differs from predict by {errors[-1]:.2g}{size}, so it was "
                "not kept. Serve this model with uqtool.load."
            )
    return graph, max(errors)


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
    return _checked(model, settings, predictor, [Example(rows, batch, table)])[0]


def _on_the_last_layer(predictor: HeadPredictor) -> HeadPredictor:
    """A checkpoint holds no module, so the graph starts from its last layer's features."""
    if isinstance(predictor.members["fitted"].head, DepthHead):
        raise InputError(
            "This head reads several depths of your module, and a graph can start only from its "
            "last layer. Fit with last_layer=True, or serve it with uqtool.load."
        )
    source = Precomputed()
    members = {name: Member(source, each.head) for name, each in predictor.members.items()}
    return replace(predictor, members=members)


def _sizes(backbone: Backbone | None) -> list[tuple[int, int]]:
    """Return the rows, and the words added to the first, of the traced batch and of each check."""
    sizes = [(2, 2), (5, 5)]
    if backbone is not None and isinstance(backbone.preprocessor, TextPreprocessor):
        # Sparse and windowed attention start only in long texts.
        longest = min(backbone.preprocessor.max_length, LONGEST_CHECK)
        sizes += [(2, longest // 3), (2, longest)]
    return sizes


def _example(predictor: HeadPredictor, schema: InputSchema, count: int, words: int) -> Example:
    inputs: Inputs
    if (backbone := predictor.members["fitted"].backbone) is None:
        assert predictor.detector is not None
        known, length = predictor.detector.landmarks.last, predictor.detector.landmarks.length
        scaled = known.centre.new_zeros(1, 1) if known.centroids is None else known.centroids
        noise = torch.randn(count, len(known.centre), generator=torch.Generator().manual_seed(0))
        scaled = scaled[torch.arange(count) * 7 % len(scaled)] + noise * known.sphere.sqrt()
        rows = scaled * known.deviation + known.centre
        rows = rows if length is None else (normalize(rows) * length[0].exp()).float()
        inputs, batch = Vectors(rows.numpy()), {"features": rows}
    else:
        probes = backbone.preprocessor.probes()
        objects = [probes[index % len(probes)] for index in range(count)]
        if schema.modality == "text":
            filler = itertools.cycle(probes[0][0].split())
            objects[0] = (" ".join([*objects[0], *itertools.islice(filler, words)]),)
            objects = [each * len(schema.columns) for each in objects]
        inputs = items_in_memory(objects, schema.modality)
        batch = backbone.prepare([inputs[row] for row in range(count)])
    if (column := predictor.decisions.coverage_column) is None:
        return Example(inputs, batch, None)
    names = np.array([*predictor.decisions.segments, NEW_VALUE], dtype=object)
    batch[SEGMENT] = torch.arange(count) % len(names)
    return Example(inputs, batch, from_arrays("the check", {column: names[batch[SEGMENT].numpy()]}))
