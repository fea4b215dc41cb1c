"""Any `torch.nn.Module` as a backbone, fed by the caller's own batches."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from uqtool.backbones.backbone import CHECKED_ROWS, Backbone
from uqtool.backbones.depths import Tap, plan_taps
from uqtool.backbones.loading.examination import usable_stages
from uqtool.backbones.preprocessing import Batch, TensorPreprocessor
from uqtool.backbones.spec import OwnHead
from uqtool.errors import InputError

LABEL_KEYS = ("labels", "label")


def weights_hash(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, Tensor):
            digest.update(name.encode())
            digest.update(
                tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data
            )
    return digest.hexdigest()


class ModuleFeatures:
    """The input of the module's last linear layer, or its output if it ends in none.

    The values of any taps follow in the same row. With `taps` None, the first batch settles them.
    """

    def __init__(self, module: nn.Module, taps: Sequence[Tap] | None = ()) -> None:
        self.module, self.taps = module, list(taps or ())
        self._plans_taps, self._rows = taps is None, 1
        self._backbone: Backbone | None = None

    @property
    def own_head(self) -> OwnHead | None:
        return self._backbone.own_head if self._backbone else None

    def __call__(self, inputs: Any) -> Tensor:  # (rows, width)
        batch: Batch = (
            dict(inputs) if isinstance(inputs, Mapping) else {"": torch.as_tensor(inputs)}
        )
        with _evaluating(self.module):
            if self._backbone is None:
                self._backbone = self._examine(batch)
            found = self._backbone(self._backbone.place(batch))
        return torch.cat([found.last, *found.layers.values()], dim=1)

    @torch.no_grad()
    def read(self, batches: Iterable[Any]) -> tuple[Tensor, Tensor | None]:
        """Return the features of every batch, and the labels if the batches have them."""
        features, labels = [], []
        if isinstance(rows := getattr(batches, "dataset", None), Sized):
            self._rows = max(1, len(rows))
        for batch in batches:
            inputs, targets = _separate(batch)
            features.append(self(inputs).cpu())
            if targets is not None:
                labels.append(torch.as_tensor(targets).cpu())
        if not features:
            raise InputError("The DataLoader gave no batches. Check its data set and drop_last.")
        return torch.cat(features), torch.cat(labels) if labels else None

    def _examine(self, batch: Batch) -> Backbone:
        count = min(CHECKED_ROWS, len(next(iter(batch.values()))))
        rows = [{name: values[row] for name, values in batch.items()} for row in range(count)]
        preprocessor = TensorPreprocessor(settings={}, example=rows[0])
        name = type(self.module).__name__
        backbone = Backbone(self.module, preprocessor, self._run, architecture=name)
        backbone.find_head()
        backbone.check_logits(rows)
        if self._plans_taps and (modality := _modality(batch)):
            with _frozen(self.module), torch.inference_mode(False), torch.no_grad():
                self.taps = plan_taps(usable_stages(backbone, modality), modality, self._rows)
        backbone.taps = self.taps
        return backbone

    def _run(self, batch: Batch) -> Tensor:
        output = self.module(batch[""]) if "" in batch else self.module(**batch)
        output = getattr(output, "logits", output)
        if not isinstance(output, Tensor):
            raise InputError(
                f"The module returned a {type(output).__name__}. Wrap it so that it returns one "
                "tensor: its logits or its features."
            )
        return output.reshape(len(output), -1)


def _modality(batch: Batch) -> str | None:
    """Other inputs may be sequences whose padding nothing marks."""
    if {"input_ids", "attention_mask"} <= batch.keys():
        return "text"
    return "image" if any(x.dim() == 4 and x.is_floating_point() for x in batch.values()) else None


def _separate(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in LABEL_KEYS if key in batch), None)
        return {key: value for key, value in batch.items() if key not in LABEL_KEYS}, labels
    if not isinstance(batch, list | tuple):
        return batch, None
    if len(batch) > 2:
        raise InputError(
            f"A batch has {len(batch)} parts. Make the DataLoader give (inputs, labels), where "
            "the inputs are a tensor or a dict of tensors."
        )
    return batch[0], batch[1] if len(batch) == 2 else None


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(each, each.training) for each in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for each, training in modes:
            each.training = training


@contextmanager
def _frozen(module: nn.Module) -> Iterator[None]:
    trained = [each.requires_grad_(False) for each in module.parameters() if each.requires_grad]
    try:
        yield
    finally:
        for each in trained:
            each.requires_grad_(True)
