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

from uqtool.backbones.features import Precomputed
from uqtool.backbones.preprocessing import ImagePreprocessor, Preprocessor, TextPreprocessor
from uqtool.commands.paths import check_companions
from uqtool.data.inputs import Inputs, Vectors, items_in_memory
from uqtool.data.readers.arrow import from_arrays
from uqtool.data.schema import InputSchema
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.export.graph import SEGMENT, difference, graph_outputs, trace
from uqtool.export.preparation import (
    NEW_VALUE,
    PREFIX,
    columns_graph,
    example_columns,
    image_steps,
    tokenizer_file,
)
from uqtool.messages import note, recording, status, warn
from uqtool.options.commands import ExportOptions
from uqtool.options.values import MODALITIES
from uqtool.predictor.manifest import Manifest
from uqtool.predictor.predictor import Member, Predictor
from uqtool.predictor.stored import Stored
from uqtool.storage.writing import write_files

TOLERANCE = 2e-3
LONGEST_CHECK = 4096  # tokens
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
    if not (is_traced := "graph" in manifest.build_task().traits) or schema.modality == "audio":
        what = "sound" if is_traced else f"--task {manifest.task}"
        raise InputError(f"A graph cannot hold a model for {what}. Serve it with uqtool.load.")
    if "hypotheses" in (schema.prompting or ()):
        raise InputError("A graph cannot hold a pass for each class. Serve it with uqtool.load.")
    companion = out.with_suffix(".columns.onnx" if schema.is_tabular else ".tokenizer.json")
    companions = [] if schema.modality in ("image", "vector") else [companion]
    check_companions([out.with_suffix(SETTINGS), *companions], out.with_suffix(SETTINGS), options)
    _, predictor = stored.open(options)
    if manifest.module and manifest.taps:
        predictor = _on_the_last_layer(predictor)

    # Traced on one batch, and checked on others of other sizes.
    preprocessor = predictor.members["fitted"].source.preprocessor
    takes_one_row = preprocessor is not None and preprocessor.padding == "none"
    if takes_one_row:
        note("Padding would change this model's output, so the graph takes one row at a time.")
    traced, *checks = (
        _example(predictor, schema, 1 if takes_one_row else count, words)
        for count, words in _sizes(preprocessor)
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


def _settings(predictor: Predictor, manifest: Manifest) -> tuple[dict[str, Any], bytes | None]:
    """Return what a server needs to know, and the tokenizer's file if there is one."""
    settings = {
        "labels": manifest.labels,
        "ood_threshold": predictor.ood_threshold,
        "preprocessing": manifest.preprocessing,
        "columns": manifest.inputs.model_dump()["encoding"],
        "segments": predictor.decisions.segments,
    }
    preprocessor, tokenizer = predictor.members["fitted"].source.preprocessor, None
    if isinstance(preprocessor, TextPreprocessor):
        tokenizer = tokenizer_file(preprocessor, len(manifest.inputs.columns))
        settings["prefix"] = preprocessor.prefix
    elif isinstance(preprocessor, ImagePreprocessor):
        settings["image"] = image_steps(preprocessor)
    if preprocessor is not None and not (tokenizer or settings.get("image")):
        warn("This model prepares its inputs in a way of its own, so a server needs its library.")
    return settings, tokenizer


def _checked(
    model: Any, settings: dict[str, Any], predictor: Predictor, checks: list[Example]
) -> tuple[bytes, float]:
    model.metadata_props.add(key="uqtool", value=json.dumps(settings))
    graph, errors = model.SerializeToString(), []
    for rows, batch, table in checks:
        with recording(quiet=True, silent=True):  # these are not the user's rows to warn of
            run, rules = next(predictor.batches(rows, "", False, [table] if table else []))
            errors.append(difference(graph, batch, graph_outputs(predictor, run, rules)))
        if not errors[-1] <= TOLERANCE:
            size = f" at {batch['input_ids'].shape[1]} tokens" if "input_ids" in batch else ""
            raise InputError(
                f"The exported graph differs from predict by {errors[-1]:.2g}{size}, so it was "
                "not kept. Serve this model with uqtool.load."
            )
    return graph, max(errors)


def _from_columns(
    predictor: Predictor, schema: InputSchema, settings: dict[str, Any], features: torch.Tensor
) -> bytes:
    columns = example_columns(predictor, schema, features)
    model = columns_graph(predictor, schema, {name: x[:2] for name, x in columns.items()})
    batch = {PREFIX + name: x for name, x in columns.items()}
    batch |= {f"{name}.text": x.astype(str).astype(object) for name, x in batch.items()}
    dates = {}
    for each in (each for each in schema.encoding if each.date_parts):
        seconds = columns[each.name].astype("datetime64[s]")
        texts = np.datetime_as_string(seconds, timezone="UTC" if each.clock == "zoned" else "naive")
        dates[each.name] = np.char.replace(texts, "NaT", "")
    table = from_arrays("the check", columns | dates)
    with recording(quiet=True, silent=True):
        rows = schema.read(table)
    return _checked(model, settings, predictor, [Example(rows, batch, table)])[0]


def _on_the_last_layer(predictor: Predictor) -> Predictor:
    """A checkpoint holds no module, so the graph starts from its last layer's features."""
    if getattr(predictor.members["fitted"].head, "layout", None) is not None:
        raise InputError(
            "This head reads several depths of your module, and a graph can start only from its "
            "last layer. Fit with last_layer=True, or serve it with uqtool.load."
        )
    source = Precomputed()
    members = {name: Member(source, each.head) for name, each in predictor.members.items()}
    return replace(predictor, members=members)


def _sizes(preprocessor: Preprocessor | None) -> list[tuple[int, int]]:
    """Return the rows, and the words added to the first, of the traced batch and of each check."""
    sizes = [(2, 2), (5, 5)]
    if isinstance(preprocessor, TextPreprocessor):
        # Sparse and windowed attention start only in long texts.
        longest = min(preprocessor.max_length, LONGEST_CHECK)
        sizes += [(2, longest // 3), (2, longest)]
    return sizes


def _example(predictor: Predictor, schema: InputSchema, count: int, words: int) -> Example:
    inputs: Inputs
    source: Any = predictor.members["fitted"].source
    if source.preprocessor is None:
        assert predictor.detector is not None
        known, length = predictor.detector.distances.last, predictor.detector.distances.length
        scaled = known.centre.new_zeros(1, 1) if known.centroids is None else known.centroids
        noise = torch.randn(count, len(known.centre), generator=torch.Generator().manual_seed(0))
        scaled = scaled[torch.arange(count) * 7 % len(scaled)] + noise * known.sphere.sqrt()
        rows = scaled * known.deviation + known.centre
        rows = rows if length is None else (normalize(rows) * length[0].exp()).float()
        inputs, batch = Vectors(rows.numpy()), {"features": rows}
    else:
        probes = source.preprocessor.probes()
        objects = [probes[index % len(probes)] for index in range(count)]
        if isinstance(source.preprocessor, TextPreprocessor):
            filler = itertools.cycle(probes[0][0].split())
            objects[0] = (" ".join([*objects[0], *itertools.islice(filler, words)]),)
            objects = [each * len(schema.columns) for each in objects]
        if schema.modality in MODALITIES:
            inputs = items_in_memory(objects, schema.modality)
            batch = source.backbone.prepare([inputs[row] for row in range(count)])
        else:
            inputs, batch = predictor.task.graph_inputs(source, [text for (text,) in objects])
    if (column := predictor.decisions.coverage_column) is None:
        return Example(inputs, batch, None)
    names = np.array([*predictor.decisions.segments, NEW_VALUE], dtype=object)
    batch[SEGMENT] = torch.arange(count) % len(names)
    return Example(inputs, batch, from_arrays("the check", {column: names[batch[SEGMENT].numpy()]}))
