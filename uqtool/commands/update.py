"""`update`: score newly labelled rows, then adapt a checkpoint's calibration and decisions."""

import hashlib
import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from uqtool.commands.saving import head_tensors, write
from uqtool.data.dates import read_times
from uqtool.data.overlap import PRIVATE, SHARED
from uqtool.data.rows import Rows
from uqtool.decisions.correction import MEMORIES
from uqtool.errors import InputError
from uqtool.evaluation.assessment import ReportBuilder, assess, groups_of
from uqtool.evaluation.opening import open_with_rows, without_seen_rows
from uqtool.fitting.updating import updated, updated_temperature
from uqtool.heads.predictions import optional_array
from uqtool.messages import progress, warn
from uqtool.metrics.estimates import some
from uqtool.metrics.summary import summarise
from uqtool.options.commands import UpdateOptions
from uqtool.options.parse import refuse_given
from uqtool.predictor.manifest import Manifest, UpdateRecord
from uqtool.predictor.predictor import Predictor, ScoredPart
from uqtool.predictor.stored import HEAD_FILE, SPLIT_FILE, Stored
from uqtool.report.files import report_files
from uqtool.report.gates import Requirement, check_early, decided
from uqtool.sampling import Positions
from uqtool.storage import checkpoint
from uqtool.storage.writing import REPORT_FILES, write_files
from uqtool.tasks.plan import Plan, row_hashes

FEWEST_ROWS = 10  # what is stored must mix several rows, in each half


def update(options: UpdateOptions, module: nn.Module | None = None) -> dict[str, Any]:
    source, out = (Path(x).expanduser() for x in (options.checkpoint, options.target))
    identity, stored = checkpoint.identity(source), Stored.read(source)
    following, assessment = next_checkpoint(stored, options, module)
    finished = assessment.finished() if assessment else None
    gates = _gates_again(stored, options) if options.require and not finished else {}
    is_in_place = out.resolve() == source.resolve()

    def add(draft: Path) -> None:
        if checkpoint.identity(source) != identity:
            raise InputError(f"Another job changed {source} during this update. Run it again.")
        if stored.manifest.bundled and not is_in_place:
            bundle = checkpoint.file_of(source, checkpoint.BUNDLE)
            shutil.copytree(bundle, draft / checkpoint.BUNDLE)
        if finished is not None:
            write_files(report_files(draft, finished))
        else:
            for name in REPORT_FILES:
                with suppress(FileNotFoundError):
                    shutil.copyfile(checkpoint.file_of(source, name), draft / name)

    if finished or not is_in_place:
        write(replace(following, folder=out, hashes=following.private_hashes()), options, add)
    if finished:
        return finished.report
    return {"repeated": True, "out": str(out)} | gates


def next_checkpoint(
    stored: Stored, options: UpdateOptions, module: nn.Module | None = None
) -> tuple[Stored, ReportBuilder | None]:
    """There is no report if the checkpoint has learnt from all these rows already."""
    requirements = [Requirement.parse(each) for each in options.require]
    manifest, predictor, plan = open_with_rows(stored, options, module)
    task, seen = predictor.task, stored.seen()
    if plan.is_batch:
        raise InputError(f"{plan.test.name} has no labels, which an update needs (--label-column).")
    digest = hashlib.sha256("".join(sorted(row_hashes(task, plan.test))).encode()).hexdigest()
    digests = [each.digest for each in manifest.updates]
    if digest in digests or seen.matches(plan.test)[0].all():
        known = f"The checkpoint has learnt from every row of {plan.test.name}"
        if requirements and digests[-1:] != [digest]:
            raise InputError(f"{known}, so --require has none to score. Give new rows.")
        warn(f"{known}, so nothing changes. Corrected labels need a new fit.")
        return stored, None
    plan = without_seen_rows(stored, plan)
    if len(rows := plan.test) < FEWEST_ROWS:
        raise InputError(
            f"{rows.name} has {len(rows)} new rows, and an update needs {FEWEST_ROWS}. Give them "
            "together with the next ones."
        )
    check_early(requirements, plan, task)
    batches = _batches(rows, manifest, options.batch_rows)
    if predictor.held_out is None:
        refuse_given(options, ["batch_rows"], "needs a fitted head")
        parts, files = [ScoredPart(predictor, rows, batches[0])], {}
        manifest, changed = _with_temperature(manifest, predictor, rows, options.seed)
    else:
        parts, following, changed = _adapted(manifest, predictor, plan, batches, options.seed)
        files = {HEAD_FILE: head_tensors(following)}
    assessment = assess(predictor, manifest, plan, options, "update", parts)
    report, records = assessment.report, list(manifest.updates)
    for places in batches:
        found = report["models"]["fitted"]
        if len(batches) > 1:
            scores = assessment.row_scores["test"].frames["fitted"]
            frame = {key: x[places] for key, x in scores.items()}
            summary = summarise({"": frame}, task.statistics, options.seed, frame.get("group"))
            found = summary.metrics[""]
        figures, when = _followed(predictor, found), report["run"]["time"]
        records.append(UpdateRecord(time=when, rows=len(places), digest=digest, figures=figures))
    at_the_fit = manifest.fit_figures if manifest.updates else _at_the_fit(stored, predictor)
    history = [each.model_dump(exclude={"digest"}) for each in records]
    report["update"] = changed | {"history": history, "fit": at_the_fit}
    if requirements:
        report |= decided(requirements, report)

    changes = {"updates": records, "fit_figures": at_the_fit, "dtype": stored.manifest.dtype}
    seen = seen.after_update(rows, plan.grouping)
    files[SPLIT_FILE] = stored.files[SPLIT_FILE] | seen.tensors(SHARED)
    hashes = stored.private_hashes() | seen.tensors(PRIVATE)
    manifest = manifest.model_copy(update=changes)
    return Stored(stored.folder, manifest, stored.files | files, hashes), assessment


def _gates_again(stored: Stored, options: UpdateOptions) -> dict[str, Any]:
    """A job that is run again must not turn a failed gate into a passed one."""
    report = _last_report(stored)
    if len(report.get("update", {}).get("history", ())) != len(stored.manifest.updates):
        raise InputError(
            f"The report of these rows is no longer in {stored.folder}, and --require needs it. "
            "Give new rows, or leave --require out."
        )
    return decided([Requirement.parse(each) for each in options.require], report)


def _last_report(stored: Stored) -> dict[str, Any]:
    """Return an empty one if the user has deleted it, or for an estimator, which has none."""
    with suppress(OSError, ValueError):
        if stored.hashes is None:
            return json.loads(checkpoint.file_of(stored.folder, "report.json").read_bytes())
    return {}


def _batches(rows: Rows, manifest: Manifest, size: int | None) -> list[Positions]:
    """They go by the fit's time column if the rows have it, and else by the order of the file."""
    order, column = np.arange(len(rows)), manifest.data and manifest.data.grouping.time_column
    if size and column and all(table.find(column) for table in rows.tables):
        order = read_times(rows.tables, column).argsort(kind="stable")
    return list(map(np.sort, np.array_split(order, max(1, len(rows) // (size or len(rows))))))


def _followed(predictor: Predictor, figures: dict[str, Any]) -> dict[str, Any]:
    """Return those that are kept from one update to the next."""
    task = predictor.task
    names = (task.primary, task.wording(figures).coverage, "interval_width", "set_size")
    return {name: figures[name] for name in names if figures.get(name, {}).get("value") is not None}


def _at_the_fit(stored: Stored, predictor: Predictor) -> dict[str, Any]:
    figures = _last_report(stored).get("models", {}).get("fitted")
    return _followed(predictor, figures) if figures else {}


def _adapted(
    manifest: Manifest, predictor: Predictor, plan: Plan, batches: list[Positions], seed: int
) -> tuple[list[ScoredPart], Predictor, dict[str, Any]]:
    """Return each batch with the predictor that met it, the last predictor, and what changed."""
    groups, parts = groups_of(predictor, plan.test, plan.grouping), []
    with progress("Updating", len(plan.test)) as advance:
        for number, places in enumerate(batches, start=len(manifest.updates) + 1):
            parts.append(ScoredPart(predictor, rows := plan.test.take(places), places))
            predictor, scored = updated(predictor, rows, some(groups, places), number, seed)
            advance(len(rows))
    frames, task = {"": scored.with_totals()["fitted"]}, predictor.task
    after = summarise(frames, task.statistics, seed, scored.groups).metrics[""]
    changed = {"before": _settings(parts[0].predictor), "after": _settings(predictor)}
    return parts, predictor, changed | {"recalibrated": {task.primary: after[task.primary]}}


def _with_temperature(
    manifest: Manifest, predictor: Predictor, rows: Rows, seed: int
) -> tuple[Manifest, dict[str, Any]]:
    before, after = manifest.token_temperatures, updated_temperature(predictor, rows, seed)
    changed = {
        "before": {"temperature": before.get("fitted", 1.0)},
        "after": {"temperature": after},
    }
    return manifest.model_copy(update={"token_temperatures": before | {"fitted": after}}), changed


def _settings(predictor: Predictor) -> dict[str, Any]:
    """Return all that an update can change, in the user's terms."""
    rules, decisions = predictor.policy.rules, predictor.policy.described(None)
    found: dict[str, Any] = {"held_out_rows": decisions["held_out_rows"]}
    found["ood_threshold"] = predictor.ood_threshold
    if predictor.correction is not None and predictor.filters is not None:
        found |= predictor.correction.described(predictor.task.labels)
        memory = [0, *MEMORIES][predictor.filters.best]
        found |= {"memory": memory if np.isfinite(memory) else "all"} if memory else {}
    if (quantile := optional_array(rules.quantile)) is not None and quantile.size == 1:
        found["quantile"] = quantile.item() if np.isfinite(quantile).all() else None
    if predictor.widening is not None:
        found["widening"] = float(predictor.widening.log_factor.exp().mean())
    if rules.abstain_below is not None and np.isfinite(rules.abstain_below):
        found["abstain_below"] = rules.abstain_below
    return found | ({"threshold": decisions["threshold"]} if "threshold" in decisions else {})
