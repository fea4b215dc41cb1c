"""`uqtool.load`, and the model that it returns."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor, nn

from uqtool.data.inputs import Inputs, Vectors
from uqtool.data.sources import Reader
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.heads.base import Frozen
from uqtool.options.commands import LoadOptions
from uqtool.predictor.loaders import batches_of, checked_module
from uqtool.predictor.manifest import Manifest
from uqtool.predictor.output import prediction_batches
from uqtool.predictor.predictor import Predictor
from uqtool.predictor.stored import open_model

WITHOUT_FLOAT64 = ("mps",)  # on these devices a backbone runs, and its head stays on the CPU


def load(options: LoadOptions, module: nn.Module | None = None) -> "Model":
    return Model(*open_model(options), module)


class Model(nn.Module):
    """A checkpoint's backbone and head, frozen."""

    def __init__(self, manifest: Manifest, model: Predictor, module: nn.Module | None) -> None:
        super().__init__()
        self._model, self._manifest = model, manifest
        self._module = checked_module(manifest, module)
        self._parts = nn.ModuleList(model.modules())  # so that `to` moves them
        self.eval()

    @property
    def labels(self) -> list[str]:
        """The classes in the order of `probabilities`, or the regression targets."""
        return list(self._manifest.labels)

    def train(self, mode: bool = True) -> "Model":
        return super().train(False)  # dropout and batch statistics would void the calibration

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Model":
        """Behind `to`, `float` and the like. A head keeps its precision, which is often float64."""

        def moved(values: Tensor) -> Tensor:
            device = fn(values.new_empty(0, dtype=torch.float32)).device
            return values.to("cpu" if device.type in WITHOUT_FLOAT64 else device)

        for part in self._parts:
            part._apply(moved if isinstance(part, Frozen) else fn)
        return self

    def forward(self, inputs: Tensor | Mapping[str, Tensor] | None = None, **batch: Tensor) -> Any:
        """Take the backbone's own input tensors, or features where there is no backbone.

        Return probabilities, a pair (mean, std), or a generative model's own output.
        """
        first, batch = (None, dict(inputs)) if isinstance(inputs, Mapping) else (inputs, batch)
        if self._module is not None:
            first = self._module(batch or first)
        # Tensors go to the model, as they do in `predict`.
        device = next(self._parts.buffers(), next(self._parts.parameters(), None)).device  # type: ignore[union-attr]
        first = first.to(device) if isinstance(first, Tensor) else first
        batch = {k: x.to(device) if isinstance(x, Tensor) else x for k, x in batch.items()}
        return self._model.forward(first, batch)

    @torch.no_grad()
    def predict(self, inputs: Any, *, adapt: bool = False) -> pd.DataFrame:
        """Return what the `predict` command writes.

        Takes images, paths, texts, text pairs or sounds in a list, a DataFrame, a matrix of
        features, or for a plain module its tensors or a DataLoader. `adapt` is the command's.
        """
        rows, table = self._read(inputs)
        model = self._model.adapted(rows, "the inputs", cached=False) if adapt else self._model
        batches = prediction_batches(
            model, rows, "the inputs", np.arange(len(rows)), table, cached=False, copies_paths=False
        )
        return pa.concat_tables(batches).to_pandas()

    def generate(self, texts: str | list[str]) -> list[str]:
        """Return each text's summary, translation, continuation or answer."""
        source: Any = self._model.members["fitted"].source
        if "generation" not in self._model.task.traits:
            raise InputError("This checkpoint does not write text. Use `predict`.")
        if self._manifest.generation is None:
            return self.predict(texts)["prediction"].tolist()
        return source.generate(self._read(texts)[0])

    def _read(self, inputs: Any) -> tuple[Inputs, Table | None]:
        schema = self._manifest.inputs
        if self._module is not None:
            batches = [inputs] if isinstance(inputs, Mapping) else batches_of(inputs)
            return Vectors(self._module.read(batches)[0].numpy()), None
        is_table = isinstance(inputs, pd.DataFrame | Mapping) or hasattr(inputs, "column_names")
        is_path = isinstance(inputs, os.PathLike) or (
            isinstance(inputs, str) and schema.modality in ("image", "audio")
        )
        if is_table or is_path or schema.modality in ("table", "vector", "scores"):
            table = self._model.task.gathered(Reader().open(inputs).scored_table(), schema.columns)
            return self._manifest.read_inputs(table), table
        objects = [inputs] if isinstance(inputs, str | bytes | Image.Image) else list(inputs)
        if not objects:
            raise InputError("There are no inputs. Pass at least one.")
        return self._model.task.inputs_in_memory(schema, objects), None
