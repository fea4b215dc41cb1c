"""The backbone, the head and its decisions as one ONNX graph."""

import io
import logging
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uqtool.backbones.preprocessing import Batch
from uqtool.decisions.policy import Rules
from uqtool.errors import InputError
from uqtool.heads.core.hurdle import AmountPrediction
from uqtool.heads.predictions import as_array
from uqtool.messages import warn
from uqtool.predictor.predictor import Predictor, Run

SEGMENT = "segment"  # the input that holds each row's place among the values of --coverage-by
LARGEST_GRAPH = 2**31 - 2**24  # bytes: one ONNX file holds 2 GiB

Encode = Callable[[Batch], tuple[Batch, Batch]]  # to the usual inputs, and further outputs


def graph_outputs(predictor: Predictor, run: Run, rules: Rules) -> Batch:
    outputs = predictor.task.outputs(run.prediction) | predictor.outliers(run, rules)
    if isinstance(run.prediction, AmountPrediction):
        warn(
            "ONNX cannot compute this head's skewed intervals, so the graph has no low and high. "
            "Serve them with uqtool.load."
        )
        return outputs
    return outputs | predictor.task.decided(run.prediction, rules)


class Graph(nn.Module):
    def __init__(self, predictor: Predictor, names: list[str], encode: Encode | None) -> None:
        super().__init__()
        self.predictor, self.names, self.encode = predictor, names, encode
        self.parts = nn.ModuleList(predictor.modules())

    def named(self, *inputs: Tensor) -> dict[str, Tensor]:
        predictor, batch = self.predictor, dict(zip(self.names, inputs, strict=True))
        batch, more = (batch, {}) if self.encode is None else self.encode(batch)
        segments = batch.pop(SEGMENT, None)
        features = predictor.members["fitted"].source.forward(None, batch)
        run = predictor.run(features, only=predictor.decisions.ood_score)
        outputs = graph_outputs(predictor, run, predictor.rules_for(run.scores, segments)) | more
        return {name: x.float() if x.is_floating_point() else x for name, x in outputs.items()}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named(*inputs).values())


def trace(predictor: Predictor, batch: Batch, encode: Encode | None = None) -> Any:
    """Return the ONNX model, for texts of any length and, unless given one row, any batch."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    graph = Graph(predictor, list(batch), encode).eval()
    if sum(each.nbytes for each in graph.state_dict().values()) > LARGEST_GRAPH:
        raise InputError("This model is over the 2 GiB that one ONNX file holds. Use uqtool.load.")
    with torch.no_grad():  # NVIB also folds its constants in this pass, which cannot be traced
        outputs = list(graph.named(*batch.values()))
    count, axes = len(next(iter(batch.values()))), []
    for values in batch.values():
        rows = {0: "rows"} if count > 1 else {}
        tokens = {1: "tokens"} if "input_ids" in batch and values.ndim > 1 else {}
        axes.append(rows | tokens if len(values) == count else {0: "units"})
    for name in ("torch.onnx", "torch._export", "torch.export", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            torch.no_grad(),
        ):
            program: Any = torch.onnx.export(
                graph,
                tuple(batch.values()),
                input_names=list(batch),
                dynamic_shapes=(tuple(axes),),
                dynamo=True,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise InputError(
            f"torch cannot export this model ({cause}). Serve it with uqtool.load."
        ) from error
    _name_outputs(program.model.graph, outputs)
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with paths
    return program.model_proto


def difference(model: bytes, batch: Mapping[str, Any], expected: Batch) -> float:
    """Return the largest difference from `predict`, relative to each output's size if above 1."""
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        given = {each.name: np.asarray(batch[each.name]) for each in session.get_inputs()}
        found = zip(session.get_outputs(), session.run(None, given), strict=True)
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(
            f"onnxruntime cannot run this graph ({error}). Serve it with uqtool.load."
        ) from error
    differences = []
    for output, values in (each for each in found if each[0].name in expected):
        wanted = as_array(expected[output.name].double())
        scale = 1 if output.name == "prediction" else max(1, np.abs(wanted).max())
        differences.append(np.abs(values - wanted).max() / scale)
    return float(np.max(differences))


def _name_outputs(graph: Any, names: list[str]) -> None:
    """The exporter calls a value after its operator, so `mean` and `std` may be taken."""
    for value in (value for node in graph for value in node.outputs if value.name in names):
        value.name = f"inner.{value.name}"
    for value, name in zip(graph.outputs, names, strict=True):
        value.name = name
