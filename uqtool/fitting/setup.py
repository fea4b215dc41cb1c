"""Everything that a fit needs, read and checked before any slow work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from uqtool import checkpoint
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.modules import ModuleFeatures
from uqtool.backbones.sources import FeatureSource, Precomputed
from uqtool.backbones.spec import OwnHead
from uqtool.data.overlap import Seen
from uqtool.data.relations import relations_of, with_relations
from uqtool.data.rows import Rows
from uqtool.data.schema import InputSchema
from uqtool.data.sources import Source
from uqtool.data.splits import Splits, divide, open_labelled, split_table, undivided
from uqtool.errors import InputError
from uqtool.heads.base import Linear
from uqtool.messages import Transcript, collecting, listing, note, retract
from uqtool.models.loaders import through_module
from uqtool.models.stored import Stored, open_backbone, refuse_model_options, runtime_of
from uqtool.models.text import TextPredictor
from uqtool.options.commands import FitHeadOptions
from uqtool.options.groups import ScoringOptions
from uqtool.options.parse import warn_if_given
from uqtool.sampling import Relations, split
from uqtool.tasks.base import Layout, Task, refuse_options
from uqtool.tasks.generation import TextGeneration
from uqtool.tasks.logged_layout import logged_kind
from uqtool.tasks.plan import Plan, make_plan
from uqtool.tasks.reader import RowReader
from uqtool.tasks.table import STRUCTURED_TASKS, find_task
from uqtool.tasks.text_layout import Generation


@dataclass(frozen=True)
class Opened:
    """A command's data and model, before anything is known of the task."""

    options: Any  # with any DataLoader turned into features
    data: Source
    extractor: Extractor | None = None
    module: ModuleFeatures | None = None  # the caller's own
    parent: Stored | None = None  # the checkpoint that was given as the model

    def own_head(self) -> OwnHead | None:
        if getattr(self.options, "no_own_head", False):
            return None
        if self.extractor is not None:
            return self.extractor.card.own_head
        return self.module.own_head if self.module else None


@dataclass(frozen=True, kw_only=True)
class Setup:
    opened: Opened
    layout: Layout
    source: FeatureSource
    device: str
    own_head: Linear | None  # the model's, if it predicts these targets
    generation: Generation | None
    # The rest follows from the split.
    splits: Splits
    reader: RowReader
    fitting: Rows  # none for a plain model on one split
    plan: Plan
    said: Transcript  # of this split, and so void under another
    calibration: Rows | None = None  # kept from the fit, for the conformal scores
    warnings: Sequence[str] = ()  # of the rows, which every later report repeats
    also_seen: Seen  # by the backbone's prior or its taus

    @property
    def options(self) -> Any:
        return self.opened.options

    @property
    def task(self) -> Task:
        return self.reader.task

    @property
    def classifies(self) -> bool:
        return getattr(self.task, "problem", None) == "classification"

    @property
    def tabular(self) -> bool:
        return self.reader.schema.is_tabular

    def divided(self, splits: Splits, options: Any = None) -> "Setup":
        """Return the same task under another split. A table's encoding is settled anew."""
        opened = replace(self.opened, options=options or self.options)
        return replace(self, opened=opened, **_read(opened, self.layout, self.task, splits))

    @property
    def relations(self) -> Relations:
        """Of the fitting rows and then, if they are others, of the test rows."""
        test = self.plan.test.tables if self.splits.test else ()
        return relations_of([*self.fitting.tables, *test])

    def split_again(self, relations: Relations) -> "Setup":
        """Make uqtool's own split anew. `relations` take the place of the property's."""
        retract(self.said)
        if not self.splits.is_made:
            tables = with_relations(self.fitting.tables, relations)
            return self.divided(replace(self.splits, fitting=tables))
        (kept,), (scored,) = self.fitting.tables, self.plan.test.tables
        rows = np.concatenate([kept.rows, scored.rows])
        (whole,) = with_relations(
            [replace(kept, rows=np.sort(rows))], relations.take(rows.argsort())
        )
        strata = partial(self.task.table_strata, self.layout)
        return self.divided(split_table(self.splits, whole, strata, len(scored), self.options.seed))

    def calibrating_on(self, count: int) -> "Setup":
        # Not stratified, as the guarantee needs rows that are exchangeable with new ones.
        rows = self.fitting
        kept, held_out = split(np.zeros(len(rows)), count, self.options.seed, rows.relations)
        calibration = replace(rows.take(held_out), name="the calibration rows")
        return replace(self, fitting=rows.take(kept), calibration=calibration)

    @cached_property
    def seen(self) -> Seen:
        rows = [self.fitting, *([self.calibration] if self.calibration else [])]
        return Seen.of(rows, self.layout.grouping).including(self.also_seen)

    def without_fitted_rows(self) -> "Setup":
        """Leave out of every scored set whatever was fitted on. uqtool's own splits hold none."""
        plan, is_given = self.plan, not self.plan.is_own_split
        if is_given or plan.ood or plan.shift:
            plan = plan.without(self.seen, in_test=is_given)
        return replace(self, plan=plan.without(self.also_seen, in_test=bool(self.splits.test)))


def open_inputs(model: object, options: ScoringOptions) -> Opened:
    runtime = runtime_of(options)
    taps = None if isinstance(options, FitHeadOptions) and not options.last_layer else ()
    module = ModuleFeatures(model, taps) if isinstance(model, nn.Module) else None
    given: Any = options if module is None else through_module(module, options)
    data = open_labelled(given.data, given)
    if (kind := logged_kind(options)) and model is not None and not _is_of_scores(model):
        raise InputError(
            f"--{kind}-column takes the place of a model. Leave the model out; a checkpoint "
            "remembers its columns, and --input-column renames them."
        )
    if model is None or module is not None:
        refuse_model_options(options, None)
        if module is None:
            warn_if_given(options, ["no_own_head", "last_layer"], "without a MODEL")
        if getattr(options, "bundle", False):
            raise InputError("--bundle copies a MODEL's files, and there are none. Leave it out.")
        return Opened(given, data, module=module)
    if not isinstance(model, str):
        raise InputError("The model must be a name, a folder or a torch.nn.Module.")
    if not checkpoint.is_checkpoint(Path(model).expanduser()):
        return Opened(given, data, open_backbone(model, options, runtime))
    parent = Stored.read(model)
    if parent.manifest.backbone is None and (
        parent.manifest.module or not isinstance(options, FitHeadOptions) or options.bundle
    ):
        raise InputError(f"The checkpoint {model} has no backbone, so it cannot serve as MODEL.")
    refuse_model_options(options, parent.manifest.backbone)
    extractor = parent.extractor(runtime_of(options, parent.manifest.dtype))
    return Opened(given, data, extractor, parent=parent)


def _is_of_scores(model: object) -> bool:
    is_stored = isinstance(model, str) and checkpoint.is_checkpoint(Path(model).expanduser())
    return is_stored and Stored.read(str(model)).manifest.inputs.scores is not None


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
    columns = layout.targets.columns
    if fits:
        test_data, folds = getattr(options, "test_data", None), getattr(options, "folds", None)
        strata = partial(kind.table_strata, layout)
        splits = divide(
            data,
            test_data,
            options,
            columns,
            strata,
            layout.grouping,
            folds=folds,
            validation_only=validation_only,
        )
    else:
        splits = undivided(data, options, columns, options.ood_label)

    source: FeatureSource = opened.extractor or _own_features(opened.module, layout)
    if layout.task in STRUCTURED_TASKS:
        source = STRUCTURED_TASKS[layout.task].source(source, layout.prompting)
    has_head = generation is None and not getattr(options, "no_own_head", False)
    own = source.card.own_head if has_head else None
    task, own_head = kind.describe(layout, splits.fitting, (splits.test or splits.fitting)[0], own)
    if layout.scores is not None and own_head is None:
        raise InputError(
            f"The labels ({listing(task.labels)}) are not the classes of the logged scores. Match "
            "them with --label-map."
        )
    return Setup(
        opened=opened,
        layout=layout,
        source=source,
        device=runtime_of(options).device,
        own_head=own_head,
        generation=generation,
        also_seen=opened.parent.seen() if opened.parent and opened.parent.manifest.nvib else Seen(),
        **_read(opened, layout, task, splits),
    )


def _read(opened: Opened, layout: Layout, task: Task, splits: Splits) -> dict[str, Any]:
    """Return the fields of a `Setup` that follow from its split."""
    options, name, tables = opened.options, opened.data.name, splits.fitting
    with collecting() as said:
        if tables:
            tested = f", {sum(map(len, splits.test))} to test" if splits.test else ""
            note(
                f"{name}: {sum(map(len, tables))} rows to fit and validate{tested} "
                f"({splits.words}; --test-data)."
            )
        schema = InputSchema.describe(
            layout.modality,
            layout.inputs,
            tables or splits.test,
            splits.test,
            layout.categorical,
            layout.scores,
            layout.prompting,
        )
        reader = RowReader(schema, task, options)
        if not splits.test:
            fitting = reader.labelled("the fitting rows", *tables)
            test = replace(fitting, name=name)
        else:
            test = reader.labelled(name, *splits.test, main=splits.origin.name == name)
            test = test.sample(options.max_rows, options.seed)
            fitting = (
                reader.labelled("the fitting rows", *tables) if tables else test.take(np.arange(0))
            )
        plan = make_plan(
            reader, options, test, layout.grouping, splits.outliers, options.coverage_by
        )
    plan = replace(plan, is_own_split=splits.is_made or not splits.test)
    return {"splits": splits, "reader": reader, "fitting": fitting, "plan": plan, "said": said}


def text_predictor(
    setup: Setup, members: dict[str, Extractor], temperatures: dict[str, float] | None = None
) -> TextPredictor:
    assert isinstance(setup.task, TextGeneration) and setup.generation is not None
    return TextPredictor(setup.task, setup.generation, members, temperatures or {})


def _own_features(module: ModuleFeatures | None, layout: Layout) -> Precomputed:
    """A module does not say what its outputs mean, so they are taken to suit the task."""
    if module is None:
        return Precomputed(layout.own_head)
    return Precomputed(
        module.own_head and replace(module.own_head, problem=layout.task), module.taps
    )
