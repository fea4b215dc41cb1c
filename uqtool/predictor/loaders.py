"""DataLoaders among the options, turned into features by the caller's own module."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from uqtool.backbones.modules import ModuleFeatures, weights_hash
from uqtool.errors import InputError
from uqtool.predictor.manifest import Manifest

BATCH = 64


def through_module(module: ModuleFeatures, options: Any) -> Any:
    def convert(data: Any) -> Any:
        if isinstance(data, Mapping):
            return {name: convert(each) for name, each in data.items()}
        features, labels = module.read(batches_of(data))
        return features if labels is None else (features, labels)

    single = {
        n: convert(v)
        for n in ("data", "test_data", "unlabelled")
        if (v := getattr(options, n, None)) is not None
    }
    several = {name: list(map(convert, getattr(options, name))) for name in ("ood", "shift")}
    return replace(options, **single, **several)


def batches_of(data: Any) -> Any:
    """Accept a DataLoader, a data set, a tensor of inputs, or a pair (inputs, labels)."""
    if isinstance(data, DataLoader):
        return data
    if isinstance(data, Dataset):
        return DataLoader(data, BATCH)
    parts = data if isinstance(data, tuple) else (data,)
    if not all(isinstance(each, Tensor) or hasattr(each, "__array_interface__") for each in parts):
        raise InputError(
            f"A torch.nn.Module cannot read a {type(data).__name__}. Pass a DataLoader of "
            "(inputs, labels), or a pair of tensors."
        )
    return ([each[at : at + BATCH] for each in parts] for at in range(0, len(parts[0]), BATCH))


def checked_module(manifest: Manifest, module: nn.Module | None) -> ModuleFeatures | None:
    """Return the features of the module that the checkpoint was fitted on, if it was on one."""
    if manifest.module is None:
        if module is not None:
            raise InputError("This checkpoint names its own backbone. Leave `module` out.")
        return None
    if module is None:
        raise InputError(
            f"This checkpoint was fitted on a {manifest.module.architecture} given in Python, and "
            "stores no code. Pass it again: uqtool.load(path, module=...) or "
            "uqtool.evaluate(path, module=..., data=...)."
        )
    if weights_hash(module) != manifest.module.weights_hash:
        raise InputError(
            "The module's weights have changed since the checkpoint was fitted, so its head no "
            "longer applies. Restore them, or fit again."
        )
    return ModuleFeatures(module, manifest.taps)
