"""`export`: the backbone, the head and the outlier score as one ONNX graph."""

import importlib.util
import io
import json
import logging
import warnings
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uqtool.backbones.sources import Precomputed
from uqtool.backbones.spec import Features
from uqtool.data.inputs import Inputs, Vectors, items_in_memory
from uqtool.data.schema import InputSchema
from uqtool.errors import InputError
from uqtool.files import replacing_file
from uqtool.heads.depth.head import DepthHead
from uqtool.messages import status, warn
from uqtool.models.heads import HeadPredictor, Member
from uqtool.models.stored import Stored
from uqtool.options.commands import ExportOptions
from uqtool.workflows.outputs import check_new_file

TOLERANCE = 2e-3
LARGEST_GRAPH = 2**31 - 2**24  # bytes: one ONNX file holds 2 GiB


class _Graph(nn.Module):
    def __init__(self, predictor: HeadPredictor, names: list[str]) -> None:
        super().__init__()
        fitted = predictor.members["fitted"]
        self.predictor, self.names = predictor, names
        self.backbone = fitted.backbone
        self.head, self.detector = fitted.head, predictor.detector
        self.original = predictor.members["original"].head

    def named(self, *inputs: Tensor) -> dict[str, Tensor]:
        features = (
            self.backbone(dict(zip(self.names, inputs, strict=True)))
            if self.backbone
            else Features(inputs[0])
        )
        prediction, scores, _ = self.predictor.assessed(features)
        score = scores[self.predictor.decisions.ood_score]
        outputs = self.predictor.task.outputs(prediction) | {"ood_score": score}
        return {name: each.float() for name, each in outputs.items()}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named(*inputs).values())


def export(options: ExportOptions) -> dict[str, Any]:
    out = Path(options.out).expanduser()
    if out.suffix.lower() != ".onnx":
        raise InputError(f"--out {out} must end in .onnx.")
    check_new_file(options)
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("export needs the onnx extra: pip install onnx onnxruntime onnxscript.")
    stored = Stored.read(options.checkpoint)
    manifest = stored.manifest
    if manifest.generation or manifest.inputs.modality == "audio":
        raise InputError("export takes image, text and table checkpoints that classify or regress.")
    _, predictor = stored.open(options)
    assert isinstance(predictor, HeadPredictor)
    if manifest.module and manifest.taps:
        predictor = _on_the_last_layer(predictor)
    # Traced on one batch and checked on another, of other sizes.
    (_, traced), (rows, checked) = (_example(predictor, manifest.inputs, n) for n in (2, 5))
    graph = _Graph(predictor, list(traced)).eval()
    if sum(each.nbytes for each in graph.state_dict().values()) > LARGEST_GRAPH:
        raise InputError("This model is over the 2 GiB that one ONNX file holds. Use uqtool.load.")
    with torch.no_grad():  # NVIB also folds its constants in this pass, which cannot be traced
        outputs = list(graph.named(*traced.values()))

    with replacing_file(out) as draft, status("Exporting"):
        program = _trace(graph, traced, manifest.inputs.modality == "text")
        _name_outputs(program.model.graph, outputs)
        described = {
            "labels": manifest.labels,
            "ood_threshold": predictor.ood_threshold,
            "preprocessing": manifest.preprocessing,
            "columns": manifest.inputs.model_dump()["encoding"],
        }
        program.model.metadata_props["uqtool"] = json.dumps(described)
        draft.write_bytes(program.model_proto.SerializeToString())
        difference = _difference(
            draft, checked, next(predictor.predictions(rows, "the check", cached=False)), outputs
        )
        if not difference <= TOLERANCE:
            raise InputError(
                f"The exported graph differs from predict by {difference:.2g}, so it was not "
                "kept. Serve this model with uqtool.load."
            )
    return {
        "out": str(out),
        "inputs": list(traced),
        "outputs": outputs,
        "largest_difference": difference,
    }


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
) -> tuple[Inputs, dict[str, Tensor]]:
    if (backbone := predictor.members["fitted"].backbone) is None:
        assert predictor.detector is not None
        known = predictor.detector.landmarks.last
        assert known.bank is not None
        rows = known.bank[torch.arange(count) % len(known.bank)] * known.deviation + known.centre
        rows = (
            rows
            + known.deviation
            * torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
            / 10
        )
        rows = rows if schema.modality == "table" else rows.float()
        return Vectors(rows.numpy()), {"features": rows}
    probes = backbone.preprocessor.probes()
    objects = [probes[index % len(probes)] for index in range(count)]
    if schema.modality == "text":
        objects = [(text + " again" * count,) * len(schema.columns) for (text,) in objects]
    items = items_in_memory(objects, schema.modality)
    return items, backbone.prepare([items[row] for row in range(count)])


def _trace(graph: _Graph, batch: dict[str, Tensor], is_text: bool) -> Any:
    axes = {0: "rows", 1: "tokens"} if is_text else {0: "rows"}
    for name in ("torch.onnx", "torch._export", "torch.export", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            torch.no_grad(),
        ):
            return torch.onnx.export(
                graph,
                tuple(batch.values()),
                input_names=list(batch),
                dynamic_shapes=((axes,) * len(batch),),
                dynamo=True,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise InputError(
            f"torch cannot export this model ({cause}). Serve it with uqtool.load."
        ) from error


def _name_outputs(graph: Any, names: list[str]) -> None:
    """The exporter calls a value after its operator, so `mean` and `std` may be taken."""
    for value in (value for node in graph for value in node.outputs if value.name in names):
        value.name = f"inner.{value.name}"
    for value, name in zip(graph.outputs, names, strict=True):
        value.name = name


def _difference(
    path: Path, batch: dict[str, Tensor], predicted: dict[str, Any], outputs: list[str]
) -> float:
    """Return the largest difference from `predict`, relative to each output's size if above 1."""
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(
            path.read_bytes(), providers=["CPUExecutionProvider"]
        )
        found = session.run(
            outputs, {each.name: batch[each.name].numpy() for each in session.get_inputs()}
        )
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(
            f"onnxruntime cannot run this graph ({error}). Serve it with uqtool.load."
        ) from error
    differences = []
    for name, values in zip(outputs, found, strict=True):
        wanted = np.column_stack(
            [v for key, v in predicted.items() if key.partition(".")[0] == name]
        )
        differences.append(
            np.abs(values.reshape(wanted.shape) - wanted).max() / max(1, np.abs(wanted).max())
        )
    return float(np.max(differences))
