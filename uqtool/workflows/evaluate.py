"""`evaluate`: score a checkpoint or a plain model, write a report, and apply gates."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from uqtool import checkpoint, distributed
from uqtool.backbones.generator import generator_class
from uqtool.data.overlap import Seen
from uqtool.data.relations import Grouping, named_grouping, with_guessed_groups
from uqtool.data.rows import Rows
from uqtool.data.sources import Reader
from uqtool.data.splits import open_labelled, undivided, with_labels
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.evaluation.assessment import assess
from uqtool.evaluation.baseline import Baseline
from uqtool.files import check_writable, replacing_file
from uqtool.fitting.heads import plain_heads
from uqtool.fitting.setup import open_inputs, set_up, text_predictor
from uqtool.messages import warn
from uqtool.models.base import Predictor
from uqtool.models.loaders import checked_module, through_module
from uqtool.models.manifest import Manifest, Method
from uqtool.models.stored import SPLIT_FILE, Stored, refuse_model_options
from uqtool.options.commands import EvaluateOptions
from uqtool.options.values import DEFAULT_CHECKPOINT
from uqtool.report.ci import junit_xml, markdown
from uqtool.report.files import write_report
from uqtool.report.gates import Requirement, flatten
from uqtool.tasks.layout import find_layout
from uqtool.tasks.plan import Plan, make_plan
from uqtool.tasks.reader import RowReader, rows_digest
from uqtool.tasks.text_layout import find_text_layout
from uqtool.workflows.saving import manifest_of

TEMPERATURE_ROWS = 1000  # for a plain model


def evaluate(options: EvaluateOptions, module: nn.Module | None = None) -> dict[str, Any]:
    _check_outputs(options)
    requirements = [Requirement.parse(each) for each in options.require]
    is_stored = checkpoint.is_checkpoint(Path(options.checkpoint).expanduser())
    if is_stored or options.checkpoint == DEFAULT_CHECKPOINT or options.data is None:
        manifest, predictor, plan, seen = _open_checkpoint(options, module)
    else:
        manifest, predictor, plan, seen = _open_plain_model(options)
    for each in requirements:
        each.check_early({"ood": [*plan.ood], "shift": [*plan.shift]})
    baseline = Baseline(Path(options.baseline), predictor.task) if options.baseline else None

    assessment = assess(predictor, manifest, plan, seen, options, "evaluate")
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


def _open_checkpoint(
    options: EvaluateOptions, module: nn.Module | None
) -> tuple[Manifest, Predictor, Plan, Seen]:
    stored = Stored.read(options.checkpoint)
    refuse_model_options(options, stored.manifest.backbone)
    if (features := checked_module(stored.manifest, module)) is not None:
        options = through_module(features, options)
    manifest, predictor = stored.open(options)
    reader = RowReader(manifest.inputs, predictor.task, options)
    label = options.ood_label or (manifest.data.ood_label if manifest.data else None)
    if options.data is None:
        test, outliers = _remembered(stored, reader, options)
    else:
        source = open_labelled(options.data, options)
        column = reader.label_columns(source.scored_table())[0] if label else None
        splits = undivided(source, options, column, label)
        test, outliers = reader.labelled(source.name, *splits.test), splits.outliers
    test = test.sample(options.max_rows, options.seed)
    for warning in manifest.warnings:
        warn(warning)
    grouping = manifest.data.grouping if manifest.data else Grouping()
    if options.split_by:
        grouping, test = named_grouping(test.tables[0], options.split_by, None), test.grouped(None)
    elif options.data is not None and not grouping.split_by:
        labels = reader.label_columns(test.tables[0])
        classes = (
            labels[0] if getattr(predictor.task, "problem", None) == "classification" else None
        )
        grouping = grouping.model_copy(update={"time_column": None})
        grouping = with_guessed_groups(
            grouping, test.tables[0], [*labels, *manifest.inputs.columns], classes
        )
    return manifest, predictor, make_plan(reader, options, test, grouping, outliers), stored.seen()


def _open_plain_model(options: EvaluateOptions) -> tuple[Manifest, Predictor, Plan, Seen]:
    opened = open_inputs(options.checkpoint, options)
    data, extractor = opened.data, opened.extractor
    assert extractor is not None
    predictor: Predictor
    if generator_class(extractor.located) is not None:
        found = find_text_layout(data.scored_table(), extractor.located, None, options)
        setup = set_up(opened, *found, fits=False)
        predictor = text_predictor(setup, {"fitted": extractor, "original": extractor})
    else:
        own = extractor.card.own_head
        task = "regression" if own and own.problem == "regression" else "classification"
        layout = find_layout(data, extractor.located.modality, task, options)
        has_other_rows = len(data.splits.keys() & {"train", "validation", "test"}) > 1
        setup = set_up(opened, layout, validation_only=True, fits=has_other_rows)
        setup = replace(setup, fitting=setup.fitting.sample(TEMPERATURE_ROWS, options.seed))
        predictor = plain_heads(setup)
    return manifest_of(setup, Method(name="none")), predictor, setup.plan, setup.seen


def _remembered(
    stored: Stored, reader: RowReader, options: EvaluateOptions
) -> tuple[Rows, dict[str, Table]]:
    manifest, split = stored.manifest, stored.files[SPLIT_FILE]
    assert manifest.data is not None
    origin = manifest.data.test
    if manifest.data.folds:
        raise InputError(
            f"This head was fitted on every row of {manifest.data.name} (--folds), so none is left "
            "to score. Pass new rows as --data. The out-of-fold figures are in "
            f"{stored.folder / 'report.html'}."
        )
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
    test = reader.labelled(origin.name, tables["test_positions"])
    if rows_digest(reader.task, test) != manifest.data.test_digest and not (
        options.label_map or options.label_column or options.input_column
    ):
        raise changed
    if "test_groups" in split:
        test = test.grouped(split["test_groups"].numpy())
    outliers = tables.get("outlier_positions")
    return test, {manifest.data.ood_label or "": outliers} if outliers else {}
