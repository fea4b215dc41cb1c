"""`evaluate`: score a checkpoint or a plain model, write a report, and apply gates."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from uqtool import checkpoint, distributed
from uqtool.data.sources import Reader
from uqtool.data.splits import open_labelled, set_aside, warn_of_overlap, with_labels
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.evaluation.assessment import assess
from uqtool.evaluation.baseline import Baseline
from uqtool.files import check_writable, replacing_file
from uqtool.fitting.setup import open_plain_model
from uqtool.messages import warn
from uqtool.models.loaders import checked_module, through_module
from uqtool.models.stored import SPLIT_FILE, Stored, refuse_model_options, runtime_of
from uqtool.options.commands import EvaluateOptions
from uqtool.options.values import DEFAULT_CHECKPOINT
from uqtool.report.ci import junit_xml, markdown
from uqtool.report.files import write_report
from uqtool.report.gates import Requirement, flatten
from uqtool.tasks.generation import apply_generation_options
from uqtool.tasks.plan import make_plan
from uqtool.tasks.reader import RowReader, Rows, fingerprints


def evaluate(options: EvaluateOptions, module: nn.Module | None = None) -> dict[str, Any]:
    _check_outputs(options)
    requirements = [Requirement.parse(each) for each in options.require]
    runtime, path = runtime_of(options), Path(options.checkpoint).expanduser()
    if (
        checkpoint.is_checkpoint(path)
        or options.checkpoint == DEFAULT_CHECKPOINT
        or options.data is None
    ):
        stored = Stored.read(path)
        manifest = stored.manifest
        refuse_model_options(options, manifest.backbone)
        if (features := checked_module(manifest, module)) is not None:
            options = through_module(features, options)
        manifest.decisions = manifest.decisions.overridden(options)
        scorer = stored.model(runtime)
        apply_generation_options(scorer, options)
        test, outliers = (
            _remembered(stored, options) if options.data is None else _given(stored, options)
        )
        for warning in manifest.warnings:
            warn(warning)
        seen = stored.files[SPLIT_FILE]["fit_fingerprints"].numpy()
        warn_of_overlap(seen, fingerprints(test.inputs), test.name)
    else:
        scorer, test, outliers = open_plain_model(options, runtime)

    plan = make_plan(RowReader(scorer.manifest, options), options, test, outliers)
    for each in requirements:
        each.check_early({"ood": [*plan.ood], "shift": [*plan.shift]})
    baseline = Baseline(Path(options.baseline), scorer.manifest.task) if options.baseline else None

    assessment = assess(scorer, plan, options, "evaluate")
    report = assessment.report
    gates = [each.decide(flatten(report["models"]["fitted"])) for each in requirements]
    if baseline is not None:
        gates += baseline.gates(report, assessment.row_scores, options.seed)
    report["gates"] = [asdict(gate) for gate in gates]
    report["passed"] = all(gate.status == "pass" for gate in gates)
    finished = assessment.finished()
    if distributed.is_first():
        write_report(Path(options.out).expanduser(), finished)
        for file, render in ((options.junit, junit_xml), (options.markdown, markdown)):
            if file is not None:
                with replacing_file(Path(file).expanduser()) as draft:
                    draft.write_text(render(report), encoding="utf-8")
    return report


def _check_outputs(options: EvaluateOptions) -> None:
    out = Path(options.out).expanduser()
    check_writable(out / "report.json", "--out")
    if checkpoint.is_checkpoint(out):
        raise InputError(
            f"--out {out} is a checkpoint, which evaluate never changes. Name another."
        )
    kept = [Path(options.baseline).expanduser().resolve()] if options.baseline else []
    if {out.resolve(), out.resolve() / "report.json"} & {*kept}:
        raise InputError(
            f"The new report would replace the --baseline in {out}. Pass another --out."
        )
    for option, file, suffix in (
        ("--junit", options.junit, ".xml"),
        ("--markdown", options.markdown, ".md"),
    ):
        if file is None:
            continue
        path = Path(file).expanduser()
        check_writable(path, option)
        if path.is_dir() or (path.exists() and path.suffix.lower() not in ("", suffix)):
            raise InputError(f"{option} would replace {path}. Name a {suffix} file.")


def _given(stored: Stored, options: EvaluateOptions) -> tuple[Rows, Table | None]:
    manifest, source = stored.manifest, open_labelled(options.data, options)
    reader, table, outliers = RowReader(manifest, options), source.scored_table(), None
    if label := options.ood_label or (manifest.data and manifest.data.ood_label):
        table, outliers = set_aside(table, reader.label_columns(table)[0], label)
        if options.ood_label and not len(outliers):
            raise InputError(f"No row of {source.name} has the --ood-label {label!r}.")
    return reader.labelled(source.name, table).sample(
        options.max_rows, options.seed
    ), outliers or None


def _remembered(stored: Stored, options: EvaluateOptions) -> tuple[Rows, Table | None]:
    manifest, split = stored.manifest, stored.files[SPLIT_FILE]
    assert manifest.data is not None
    origin = manifest.data.test
    if options.ood_label or options.labels:
        raise InputError("--ood-label and --labels describe --data. Pass that too.")
    if origin.address is None:
        raise InputError(
            "This checkpoint was fitted on data in memory. Pass the rows to score as --data."
        )
    sources = Reader(encoding=origin.encoding, decimal=origin.decimal)
    try:
        # On another machine the same data may be found by its short name.
        place = origin.address
        moved = Path(place).is_absolute() and not Path(place.rpartition(":")[0] or place).exists()
        source = sources.open(origin.name if moved and not Path(place).exists() else place)
    except InputError as error:
        raise InputError(
            f"The checkpoint's test rows were in {origin.address}, which cannot be read now. "
            f"Pass the rows to score as --data. ({error})"
        ) from error
    changed = InputError(
        f"{origin.address} has changed since the fit, so its test rows cannot be told from its "
        "fitting rows. Pass the rows to score as --data."
    )
    if origin.labels_file is not None:
        source = with_labels(source, origin.labels_file, origin)
    if origin.split not in source.splits:
        raise changed
    whole = source.splits[origin.split]()
    tables = {
        key: replace(whole, rows=positions.numpy())
        for key, positions in split.items()
        if key.endswith("_positions")
    }
    if any(int(table.rows.max()) >= len(whole.arrow) for table in tables.values()):
        raise changed
    test = RowReader(manifest, options).labelled(origin.name, tables["test_positions"])
    if test.digest(manifest.labels) != manifest.data.test_digest and not (
        options.label_map or options.label_column or options.input_column
    ):
        raise changed
    return test.sample(options.max_rows, options.seed), tables.get("outlier_positions")
