"""`evaluate`: score a checkpoint or a plain model, write a report, and apply gates."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from uqtool import distributed
from uqtool.commands.saving import manifest_of
from uqtool.errors import InputError
from uqtool.evaluation.assessment import assess
from uqtool.evaluation.baseline import Baseline
from uqtool.evaluation.batch import assess_batch
from uqtool.evaluation.opening import open_with_rows, without_seen_rows
from uqtool.fitting.checks import with_guarantees
from uqtool.fitting.few_labels import as_classification, with_given_classes, with_no_class
from uqtool.fitting.fit import plain_model
from uqtool.fitting.setup import open_inputs, set_up
from uqtool.options.commands import EvaluateOptions
from uqtool.options.tasks import TASKS
from uqtool.options.values import DEFAULT_CHECKPOINT
from uqtool.predictor.manifest import Manifest, Method
from uqtool.predictor.predictor import Predictor, ScoredPart
from uqtool.predictor.stored import Stored
from uqtool.report.files import report_files
from uqtool.report.gates import Gate, Requirement, check_early, decided
from uqtool.report.render import junit_xml, markdown
from uqtool.storage.checkpoint import names_checkpoint
from uqtool.storage.writing import write_files
from uqtool.tasks.logged import logged_kind
from uqtool.tasks.plan import Plan
from uqtool.tasks.registry import find_task

TEMPERATURE_ROWS = 1000  # for a plain model


def evaluate(options: EvaluateOptions, module: nn.Module | None = None) -> dict[str, Any]:
    requirements = [Requirement.parse(each) for each in options.require]
    model = options.checkpoint
    if not isinstance(model, str) and options.data is None:
        raise InputError("A torch.nn.Module needs rows to be scored on. Pass a DataLoader as data.")
    parts: Sequence[ScoredPart] = ()
    is_logged = logged_kind(options) or options.logprobs_column
    if is_logged and (model != DEFAULT_CHECKPOINT or options.data is None):
        raise InputError(
            "Logged scores are scored as they are, with --data and no model. A checkpoint "
            "remembers its columns, and --input-column renames them."
        )
    is_stored = isinstance(model, str) and (
        model == DEFAULT_CHECKPOINT or options.data is None or names_checkpoint(model)
    )
    if is_stored and not is_logged:
        stored = Stored.read(options.checkpoint)
        manifest, predictor, plan = open_with_rows(stored, options, module)
        plan = without_seen_rows(stored, plan)
    else:
        manifest, predictor, plan, parts = _open_plain_model(None if is_logged else model, options)
    check_early(requirements, plan, predictor.task)
    baseline = Baseline(Path(options.baseline), predictor.task) if options.baseline else None

    if plan.is_batch:
        assessment = assess_batch(predictor, manifest, plan, options)
    else:
        assessment = assess(predictor, manifest, plan, options, "evaluate", parts)
    report, scores = assessment.report, assessment.row_scores
    compared: list[Gate] = []
    if baseline:
        report["baseline"], compared = baseline.compared(report, scores, options.seed)
    report |= decided(requirements, report, compared)
    finished = assessment.finished()
    if distributed.is_first():
        files = report_files(Path(options.out).expanduser(), finished)
        for file, render in ((options.junit, junit_xml), (options.markdown, markdown)):
            if file is not None:
                path = Path(file).expanduser()  # a stream may take both
                files[path] = files.get(path, b"") + render(report).encode(errors="replace")
        write_files(files)
    return report


def _open_plain_model(
    model: Any, options: EvaluateOptions
) -> tuple[Manifest, Predictor, Plan, Sequence[ScoredPart]]:
    opened = as_classification(open_inputs(model, options))
    roles = with_given_classes(opened, opened.find_roles(TASKS))
    opened = with_no_class(opened, roles)
    has_other_rows = len(opened.data.splits.keys() & {"train", "validation", "test"}) > 1
    fits = has_other_rows and find_task(roles.task).problem is not None
    setup = with_guarantees(set_up(opened, roles, validation_only=True, fits=fits))
    setup = replace(setup, fitting=setup.fitting.sample(TEMPERATURE_ROWS, options.seed))
    setup = setup.without_fitted_rows()
    parts = plain_model(setup)
    return manifest_of(setup, Method(name="none")), parts[0].predictor, setup.plan, parts
