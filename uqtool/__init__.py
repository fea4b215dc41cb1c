"""Honest uncertainty for a model that is already trained.

The functions take the commands' options as keywords, and return the report as a dict. Bad input
raises `InputError`. Heavy libraries load on the first call.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from uqtool.errors import FitError, InputError
from uqtool.options.values import DEFAULT_CHECKPOINT

if TYPE_CHECKING:
    from torch import nn

    from uqtool.commands.load import Model
    from uqtool.estimators import UncertaintyClassifier, UncertaintyRegressor

__version__ = "0.3.0"
__all__ = [
    "FitError",
    "InputError",
    "UncertaintyClassifier",
    "UncertaintyRegressor",
    "evaluate",
    "fit_head",
    "load",
    "nvib_regularise",
    "select",
    "update",
]


def fit_head(model: Any = None, data: Any = None, **options: Any) -> dict[str, Any]:
    """Fit a last layer on `model`, and write the checkpoint.

    `model` may also be any `torch.nn.Module`, with a DataLoader as `data`. `data` may also be a
    DataFrame, a `datasets.Dataset`, a pair (features, labels), or a dict of those by split.
    """
    return _run("fit-head", {"model": model, "data": data, **options})


def nvib_regularise(model: Any, data: Any = None, **options: Any) -> dict[str, Any]:
    """Regularise the attention of `model`, and write the checkpoint."""
    return _run("nvib-regularise", {"model": model, "data": data, **options})


def evaluate(
    checkpoint: Any = None, data: Any = None, *, module: "nn.Module | None" = None, **options: Any
) -> dict[str, Any]:
    """Score a checkpoint or a plain model. The report's `passed` says whether every gate did.

    A plain model may be a `torch.nn.Module`, with a DataLoader as `data`. `module` is the one that
    a checkpoint was fitted on, if it was on one.
    """
    return _run("evaluate", {"checkpoint": checkpoint, "data": data, **options}, module=module)


def update(
    checkpoint: Any = None, data: Any = None, *, module: "nn.Module | None" = None, **options: Any
) -> dict[str, Any]:
    """Score newly labelled rows, adapt the checkpoint to them, and write it to `out`."""
    return _run("update", {"checkpoint": checkpoint, "data": data, **options}, module=module)


def select(model: Any = None, data: Any = None, **options: Any) -> dict[str, Any]:
    """Choose the rows of `data` most worth labelling, and write them to `out`."""
    return _run("select", {"model": model, "data": data, **options})


def load(
    checkpoint: str | os.PathLike[str] = DEFAULT_CHECKPOINT,
    *,
    module: "nn.Module | None" = None,
    **options: Any,
) -> "Model":
    """Return the checkpoint as a `torch.nn.Module` with `predict`, `generate` and `labels`.

    The options are those of `predict` that say how to run, decide and generate, such as `device`,
    `coverage` and `num_beams`.
    """
    return _run("load", {"checkpoint": checkpoint, **options}, module=module)


def __getattr__(name: str) -> Any:
    if name not in ("UncertaintyClassifier", "UncertaintyRegressor"):
        raise AttributeError(f"module 'uqtool' has no attribute {name!r}")

    return getattr(import_module("uqtool.estimators"), name)


def _run(command: str, given: dict[str, Any], **objects: Any) -> Any:
    from uqtool.commands.run import parse, run

    return run(command, parse(command, given), **objects)
