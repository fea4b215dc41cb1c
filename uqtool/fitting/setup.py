"""Everything that a fit needs, read and checked before any slow work."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from uqtool.backbones.extractor import Extractor
from uqtool.backbones.features import Features, FeatureSource, Precomputed
from uqtool.backbones.modules import ModuleFeatures
from uqtool.backbones.spec import OwnHead
from uqtool.data.overlap import FittedRowHashes
from uqtool.data.relations import relations_of, with_relations
from uqtool.data.rows import Rows
from uqtool.data.schema import InputSchema
from uqtool.data.sources import Source
from uqtool.data.splits import Splits, divide, first_table, open_labelled, split_table, undivided
from uqtool.data.table import Table
from uqtool.decisions.selection import fewest_rows
from uqtool.errors import InputError
from uqtool.heads.base import FitData, Linear, TreeInputs
from uqtool.heads.core.folds import MANY_ROWS, MOST_HELD_OUT_ROWS
from uqtool.heads.pool.votes import Unlabelled
from uqtool.messages import Transcript, collecting, listing, note, retract
from uqtool.options.commands import FitHeadOptions
from uqtool.options.groups import ScoringOptions
from uqtool.options.heads import HeadSettings
from uqtool.options.parse import refuse_given
from uqtool.predictor.loaders import through_module
from uqtool.predictor.stored import Stored, open_backbone, refuse_model_options, runtime_of
from uqtool.sampling import Relations, split
from uqtool.storage.checkpoint import names_checkpoint
from uqtool.tasks.base import Task
from uqtool.tasks.columns import ColumnRoles
from uqtool.tasks.logged import logged_kind
from uqtool.tasks.plan import Plan, RowReader, make_plan
from uqtool.tasks.registry import find_roles, find_task

MOST_HELD_OUT_NUMBERS = 2**23  # rows × classes, to hold out unasked


@dataclass(frozen=True)
class RunInputs:
    """A command's data and model, before anything is known of the task."""

    options: Any  # with any DataLoader turned into features
    data: Source
    extractor: Extractor | None = None
    module: ModuleFeatures | None = None  # the caller's own
    parent: Stored | None = None  # the checkpoint that was given as the model
    unlabelled: Sequence[Table] = ()  # the pool's sample, and rows of the data with no label

    def with_options(self, **changes: Any) -> "RunInputs":
        return replace(self, options=replace(self.options, **changes))

    def own_head(self) -> OwnHead | None:
        if self.options.no_own_head:
            return None
        if self.extractor is not None:
            return self.extractor.info.own_head
        return self.module.own_head if self.module else None

    def find_roles(self, among: Collection[str]) -> ColumnRoles:
        model = self.extractor.located if self.extractor else None
        return find_roles(first_table(self.data), model, self.options, self.own_head, among)


@dataclass(frozen=True, kw_only=True)
class Setup:
    opened: RunInputs
    roles: ColumnRoles
    source: FeatureSource
    device: str
    own_head: Linear | None  # the model's, if it predicts these targets
    # The rest follows from the split.
    splits: Splits
    reader: RowReader
    fitting: Rows  # none for a plain model on one split
    plan: Plan
    said: Transcript  # of this split, and so void under another
    calibration: Rows | None = None  # kept from the fit, for the conformal scores
    warnings: Sequence[str] = ()  # of the rows, which every later report repeats
    beyond_labels: Callable[["Setup"], Unlabelled | None] = lambda _: None
    also_seen: FittedRowHashes  # by the backbone's prior or its taus

    @property
    def options(self) -> Any:
        return self.opened.options

    @property
    def task(self) -> Task:
        return self.reader.task

    @property
    def classifies(self) -> bool:
        return self.task.classifies

    @property
    def tabular(self) -> bool:
        return self.reader.schema.is_tabular

    def data_of(self, rows: Rows, features: Features | None = None) -> FitData:
        """Without a class or numbers a row, outliers and folds go by one constant target."""
        found = features or self.source.features(rows.inputs, rows.name)
        found = Features(found.last, found.layers).to(self.device)
        task, options, schema = self.task, self.options, self.reader.schema
        targets = rows.targets if task.problem else np.zeros((len(rows), 1))
        return FitData(
            task=task.problem or "regression",
            features=found.last,
            layers=found.layers,
            targets=torch.tensor(targets, device=self.device),
            classes=len(task.labels) if task.classifies else 0,
            own_head=self.own_head and self.own_head.to(self.device),
            tabular=self.tabular,
            tree_inputs=TreeInputs(*schema.tree_inputs()) if schema.encoding else None,
            calendar=schema.calendar,
            relations=rows.relations,
            holds_out_all=self._needs_every_row(rows),
            seed=options.seed,
            settings=options.head_settings() if options.fits_head else HeadSettings(),
        )

    def _needs_every_row(self, rows: Rows) -> bool:
        """Say whether a guarantee, asked now or later, would lose by holding out only some rows."""
        options, held_out = self.options, min(len(rows) // 5, MOST_HELD_OUT_ROWS)
        if options.target_recall or options.target_precision or options.coverage_by:
            return True
        if options.target_error and held_out < MANY_ROWS:
            return True
        if not self.classifies or len(rows) * len(self.task.labels) > MOST_HELD_OUT_NUMBERS:
            return False
        counts = np.bincount(rows.strata())
        is_rare = (counts < counts.mean() / 2) & (counts * held_out / len(rows) < fewest_rows(0.01))
        return bool((is_rare & (counts >= fewest_rows(0.1))).any())

    def divided(self, splits: Splits, **options: Any) -> "Setup":
        """Return the same task under another split. A table's encoding is settled anew."""
        opened = self.opened.with_options(**options)
        return replace(self, opened=opened, **_read(opened, self.roles, self.task, splits))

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
        strata = partial(self.task.table_strata, self.roles)
        return self.divided(split_table(self.splits, whole, strata, len(scored), self.options.seed))

    def calibrating_on(self, count: int) -> "Setup":
        # Not stratified, as the guarantee needs rows that are exchangeable with new ones.
        rows = self.fitting
        kept, held_out = split(np.zeros(len(rows)), count, self.options.seed, rows.relations)
        calibration = replace(rows.take(held_out), name="the calibration rows")
        return replace(self, fitting=rows.take(kept), calibration=calibration)

    @cached_property
    def seen(self) -> FittedRowHashes:
        rows = [self.fitting, *([self.calibration] if self.calibration else [])]
        return FittedRowHashes.of(rows, self.roles.grouping).including(self.also_seen)

    def without_fitted_rows(self) -> "Setup":
        """Leave out of every scored set whatever was fitted on. uqtool's own splits hold none."""
        plan, is_given = self.plan, not self.plan.is_own_split
        if is_given or plan.ood or plan.shift:
            plan = plan.without(self.seen, in_test=is_given)
        return replace(self, plan=plan.without(self.also_seen, in_test=bool(self.splits.test)))


def open_inputs(model: object, options: ScoringOptions) -> RunInputs:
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
            refuse_given(options, ["no_own_head", "last_layer"], "needs a MODEL to apply to")
        if options.bundle:
            raise InputError("--bundle copies a MODEL's files, and there are none. Leave it out.")
        return RunInputs(given, data, module=module)
    if not isinstance(model, str):
        raise InputError("The model must be a name, a folder or a torch.nn.Module.")
    if not names_checkpoint(model):
        return RunInputs(given, data, open_backbone(model, options, runtime))
    parent = Stored.read(model)
    if parent.manifest.backbone is None and (
        parent.manifest.module or not isinstance(options, FitHeadOptions) or options.bundle
    ):
        raise InputError(f"The checkpoint {model} has no backbone, so it cannot serve as MODEL.")
    refuse_model_options(options, parent.manifest.backbone)
    extractor = parent.extractor(runtime_of(options, parent.manifest.dtype))
    return RunInputs(given, data, extractor, parent=parent)


def _is_of_scores(model: object) -> bool:
    return names_checkpoint(model) and Stored.read(str(model)).manifest.inputs.scores is not None


def set_up(
    opened: RunInputs, roles: ColumnRoles, *, validation_only: bool = False, fits: bool = True
) -> Setup:
    """`validation_only` leaves the train split out wherever there is a validation split to use."""
    options, parent, kind = opened.options, opened.parent, find_task(roles.task)
    gather = partial(kind.gathered, inputs=roles.inputs)
    data = opened.data.changed(gather)
    kind.refuse_options(options)
    columns = roles.targets.columns
    if fits:
        strata = partial(kind.table_strata, roles)
        splits = divide(
            data,
            options.test_data,
            options,
            columns,
            strata,
            roles.grouping,
            folds=options.folds,
            validation_only=validation_only,
            gather=gather,
        )
    else:
        splits = undivided(data, options, columns, options.ood_label)

    source: FeatureSource = opened.extractor or _own_features(opened.module, roles)
    if has_head := "head" in kind.traits:  # a generator's readers come with their temperatures
        source = kind.reader(source, roles.prompting)
    own = (roles.own_head or source.info.own_head) if has_head and not options.no_own_head else None
    task, own_head = kind.describe(roles, splits.fitting, (splits.test or splits.fitting)[0], own)
    if roles.scores is not None and own_head is None:
        raise InputError(
            f"The labels ({listing(task.labels)}) are not the classes of the logged scores. Match "
            "them with --label-map."
        )
    return Setup(
        opened=opened,
        roles=roles,
        source=source,
        device=runtime_of(options).device,
        own_head=own_head,
        also_seen=parent.seen() if parent and parent.manifest.nvib else FittedRowHashes(),
        **_read(opened, roles, task, splits),
    )


def _read(opened: RunInputs, roles: ColumnRoles, task: Task, splits: Splits) -> dict[str, Any]:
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
            roles.modality,
            roles.inputs,
            tables or splits.test,
            roles.categorical,
            roles.scores,
            roles.prompting,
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
            reader,
            options,
            test,
            roles.grouping,
            splits.outliers,
            options.coverage_by,
            is_folded=not splits.test,
        )
    plan = replace(plan, is_own_split=splits.is_made or not splits.test)
    return {"splits": splits, "reader": reader, "fitting": fitting, "plan": plan, "said": said}


def _own_features(module: ModuleFeatures | None, roles: ColumnRoles) -> Precomputed:
    """A module does not say what its outputs mean, so they are taken to suit the task."""
    if module is None:
        return Precomputed(roles.own_head)
    own = module.own_head and replace(module.own_head, problem=roles.task)
    return Precomputed(own, module.taps)
