"""From a fit to its manifest, and on to a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from uqtool import distributed
from uqtool.backbones.modules import weights_hash
from uqtool.data.overlap import ASIDE, PRIVATE, SHARED, FittedRowHashes
from uqtool.data.relations import Grouping
from uqtool.data.rounds import own_columns
from uqtool.decisions.policy import Decisions
from uqtool.evaluation.assessment import ReportBuilder
from uqtool.fitting.fit import Fitted
from uqtool.fitting.setup import Setup
from uqtool.predictor.manifest import DataRecord, Manifest, Method, ModuleRecord
from uqtool.predictor.migrations import renamed
from uqtool.predictor.predictor import STORED_MODELS, Predictor
from uqtool.predictor.private import private_folders, remember, without_folders, without_paths
from uqtool.predictor.stored import HEAD_FILE, SPLIT_FILE, Stored, bundle
from uqtool.report.files import report_files
from uqtool.storage import checkpoint
from uqtool.storage.checkpoint import Tensors
from uqtool.storage.writing import write_files
from uqtool.tasks.plan import rows_digest


def manifest_of(
    setup: Setup, method: Method, fitted: Fitted | None = None, **more: Any
) -> Manifest:
    extractor, module, task = setup.opened.extractor, setup.opened.module, setup.task
    has_head = "head" in task.traits
    own: Any = "zero-shot" if task.classifies and setup.roles.prompting else "checkpoint"
    if module is not None:
        name, weights = type(module.module).__name__, weights_hash(module.module)
        more["module"] = ModuleRecord(architecture=name, weights_hash=weights)
    if fitted is not None:
        parts = fitted.predictor.stored_parts()
        more["heads"] = {name: parts[name].kind for name in STORED_MODELS if name in parts}
        more["warnings"] = [*setup.warnings, *fitted.warnings]
        if module is not None or getattr(parts["fitted"], "layout", None) is not None:
            more["taps"] = list(setup.source.taps)  # a module's are among its inputs' columns
    if method.name != "none":
        more["data"] = _data_record(setup)
    return Manifest(
        task=task.name,
        labels=task.labels,
        method=method,
        original="probe" if has_head and setup.own_head is None else own,
        backbone=extractor.spec if extractor else None,
        dtype=extractor.runtime.dtype if extractor else "float32",
        preprocessing=setup.source.info.preprocessing if has_head else {},
        generation=setup.roles.generation,
        inputs=setup.reader.schema,
        targets=task.schema,
        decisions=fitted.predictor.decisions if fitted else Decisions().overridden(setup.options),
        seed=setup.options.seed,
        **more,
    )


def stored_of(
    setup: Setup, manifest: Manifest, fitted: Fitted | None, files: dict[str, Tensors]
) -> Stored:
    seen, aside = setup.seen, _set_aside(setup)
    shared, hashes = (seen.tensors(part) | aside.tensors(part, ASIDE) for part in (SHARED, PRIVATE))
    files = files | {SPLIT_FILE: shared | _split_tensors(setup)}
    files |= {} if fitted is None else {HEAD_FILE: head_tensors(fitted.predictor)}
    return Stored(Path(setup.options.out).expanduser(), manifest, files, hashes)


def head_tensors(predictor: Predictor) -> Tensors:
    return renamed(nn.ModuleDict(predictor.stored_parts()).state_dict())


def save(
    setup: Setup,
    manifest: Manifest,
    fitted: Fitted | None,
    files: dict[str, Tensors],
    assessment: ReportBuilder,
) -> dict[str, Any]:
    extractor, finished = setup.opened.extractor, assessment.finished()

    def add(draft: Path) -> None:
        if manifest.bundled and extractor is not None:
            bundle(extractor.located, draft / checkpoint.BUNDLE)
        write_files(report_files(draft, finished))

    write(stored_of(setup, manifest, fitted, files), setup.options, add)
    return finished.report


def write(stored: Stored, options: Any, add: Callable[[Path], None]) -> None:
    """`add` puts the report and any bundle in the draft, while no other job can write there."""
    if distributed.is_first():
        out, private = stored.folder, private_folders(options, stored.manifest)
        portable, paths = without_paths(stored.manifest, out)
        content = portable.model_dump(mode="json")
        content["warnings"] = without_folders(content["warnings"], private)
        with checkpoint.writing(out, content, stored.files, overwrite=options.overwrite) as draft:
            add(draft)
            remember(draft, paths, stored.private_hashes())
    distributed.wait_for_all()


def _data_record(setup: Setup) -> DataRecord:
    return DataRecord(
        name=setup.opened.data.name,
        fit_rows=len(setup.fitting) + len(setup.calibration or ()),
        test_rows=len(setup.plan.test),
        division=setup.splits.words,
        test=setup.splits.origin,
        test_digest=rows_digest(setup.task, setup.plan.test),
        ood_label=setup.options.ood_label,
        grouping=setup.roles.grouping,
        is_split=setup.splits.is_made,
        folds=setup.options.folds,
    )


def _split_tensors(setup: Setup) -> Tensors:
    test, split = setup.plan.test, {}
    if setup.splits.test:
        split["test_positions"] = test.tables[0].rows
        if (groups := test.relations.groups) is not None:
            split["test_groups"] = groups
    for table in setup.splits.outliers.values():
        split["outlier_positions"] = table.rows
    return {key: torch.tensor(values) for key, values in split.items()}


def _set_aside(setup: Setup) -> FittedRowHashes:
    """Return the rows of a round that had no class, so that `select` does not offer them again."""
    tables = [each for each in setup.splits.set_aside if own_columns(each)]
    return FittedRowHashes.of([setup.reader.unlabelled("", each) for each in tables], Grouping())
