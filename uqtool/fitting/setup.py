"""Everything that a fit needs, read and checked before any slow work."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from uqtool import checkpoint
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.modules import ModuleFeatures
from uqtool.backbones.sources import FeatureSource, Precomputed
from uqtool.backbones.spec import OwnHead
from uqtool.data.rows import Rows
from uqtool.data.schema import InputSchema
from uqtool.data.sources import Source
from uqtool.data.splits import Splits, divide, open_labelled, undivided
from uqtool.errors import InputError
from uqtool.heads.base import Linear
from uqtool.models.loaders import through_module
from uqtool.models.stored import Stored, open_backbone, refuse_model_options, runtime_of
from uqtool.models.text import TextPredictor
from uqtool.options.commands import ScoringOptions
from uqtool.tasks.base import Layout, Task, refuse_options
from uqtool.tasks.generation import TextGeneration
from uqtool.tasks.plan import Plan, make_plan
from uqtool.tasks.reader import RowReader
from uqtool.tasks.table import find_task
from uqtool.tasks.text_layout import Generation


@dataclass(frozen=True)
class Opened:
    """A command's data and model, before anything is known of the task."""

    options: Any  # with any DataLoader turned into features
    data: Source
    extractor: Extractor | None = None
    module: ModuleFeatures | None = None  # the caller's own
    parent: Stored | None = None  # the checkpoint that was given as the model


@dataclass(frozen=True, kw_only=True)
class Setup:
    opened: Opened
    source: FeatureSource
    device: str
    reader: RowReader
    own_head: Linear | None  # the model's, if it predicts these targets
    generation: Generation | None
    splits: Splits
    fitting: Rows  # none for a plain model on one split
    plan: Plan

    @property
    def options(self) -> Any:
        return self.opened.options

    @property
    def task(self) -> Task:
        return self.reader.task


def open_inputs(model: object, options: ScoringOptions) -> Opened:
    runtime = runtime_of(options)
    module = ModuleFeatures(model) if isinstance(model, nn.Module) else None
    given: Any = options if module is None else through_module(module, options)
    data = open_labelled(given.data, given)
    if model is None or module is not None:
        refuse_model_options(options, None)
        if getattr(options, "bundle", False):
            raise InputError("--bundle copies a MODEL's files, and there are none. Leave it out.")
        return Opened(given, data, module=module)
    if not isinstance(model, str):
        raise InputError("The model must be a name, a folder or a torch.nn.Module.")
    if not checkpoint.is_checkpoint(Path(model).expanduser()):
        return Opened(given, data, open_backbone(model, options, runtime))
    parent = Stored.read(model)
    if parent.manifest.backbone is None:
        raise InputError(f"The checkpoint {model} has no backbone, so it cannot serve as MODEL.")
    refuse_model_options(options, parent.manifest.backbone)
    return Opened(given, data, parent.extractor(runtime), parent=parent)


def set_up(
    opened: Opened,
    layout: Layout,
    generation: Generation | None = None,
    *,
    validation_only: bool = False,
    fits: bool = True,
) -> Setup:
    """`validation_only` leaves the train split out wherever there is a validation split to use."""
    options, data, kind = opened.options, opened.data, find_task(layout.task)
    refuse_options(kind, options)
    column = next(iter(layout.targets.columns), None)
    if fits:
        test_data, strata = getattr(options, "test_data", None), partial(kind.table_strata, layout)
        splits = divide(data, test_data, options, column, strata, validation_only=validation_only)
    else:
        splits = undivided(data, options, column, options.ood_label)

    source = opened.extractor or Precomputed(_module_head(opened.module, layout))
    has_head = generation is None and not getattr(options, "no_own_head", False)
    fitting, test = splits.fitting, splits.test
    schema = InputSchema.describe(layout.modality, layout.inputs, fitting or [test], [test])
    task, own_head = kind.describe(
        layout, fitting, test, source.card.own_head if has_head else None
    )
    reader = RowReader(schema, task, options)
    scored = reader.labelled(data.name, test, main=splits.origin.name == data.name)
    scored = scored.sample(options.max_rows, options.seed)
    return Setup(
        opened=opened,
        source=source,
        device=runtime_of(options).device,
        reader=reader,
        own_head=own_head,
        generation=generation,
        splits=splits,
        fitting=reader.labelled("the fitting rows", *fitting)
        if fitting
        else scored.take(np.arange(0)),
        plan=make_plan(reader, options, scored, splits.outliers),
    )


def text_predictor(setup: Setup, members: dict[str, Extractor]) -> TextPredictor:
    assert isinstance(setup.task, TextGeneration) and setup.generation is not None
    return TextPredictor(setup.task, setup.generation, members)


def _module_head(module: ModuleFeatures | None, layout: Layout) -> OwnHead | None:
    """A module does not say what its outputs mean, so they are taken to suit the task."""
    own = module.own_head if module else None
    return own and replace(own, problem=layout.task)
