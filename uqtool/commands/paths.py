"""Checking every place that a command reads or writes, before torch takes seconds to load."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from uqtool.errors import InputError
from uqtool.options.commands import (
    EvaluateOptions,
    ExportOptions,
    FitHeadOptions,
    LoadOptions,
    PredictOptions,
    SelectOptions,
    UpdateOptions,
)
from uqtool.options.groups import FittingOptions
from uqtool.options.values import DATA_OPTIONS, DEFAULT_CHECKPOINT, TABLE_OUTPUTS, Several, flag
from uqtool.storage import checkpoint
from uqtool.storage.places import find_data, find_model, input_paths, without_name, without_split
from uqtool.storage.writing import (
    MANIFEST,
    REPORT_FILES,
    check_writable,
    is_junit,
    is_predictions,
    is_report_file,
    is_serving_settings,
    is_stream,
    is_summary,
    is_suspects,
    standard_stream,
)


def check_paths(options: Any) -> None:
    if isinstance(options, FittingOptions):
        check_checkpoint_folder(options)
    if isinstance(options, UpdateOptions):
        check_updated_folder(options)
    if isinstance(options, FitHeadOptions):
        check_suspects_file(options)
    if isinstance(options, EvaluateOptions):
        check_report_places(options)
    if isinstance(options, PredictOptions | ExportOptions):
        check_new_file(options)
    if isinstance(options, SelectOptions):
        check_new_file(replace(options, overwrite=True))  # whether it holds labels is seen later
    with suppress(OSError):  # whatever reads the file explains those
        _check_model(options)
        for place in _data_places(options):
            find_data(without_split(place)[0])


def _check_model(options: Any) -> None:
    model = getattr(options, "checkpoint", None) or getattr(options, "model", None)
    if not isinstance(model, str) or getattr(options, "weights", None):
        return
    if isinstance(options, LoadOptions | ExportOptions) and not options.classes:
        checkpoint.manifest_path(Path(model).expanduser())
    elif isinstance(options, EvaluateOptions) and (
        options.data is None or model == DEFAULT_CHECKPOINT
    ):
        scores = options.probability_column or options.logit_column or options.prediction_column
        if scores or options.logprobs_column:
            return
        if options.data is not None and not Path(model).exists():
            raise InputError(
                f"There is no checkpoint at {model}. Name one, or a model. If the data holds a "
                "model's scores, name them with --probability-column, --logit-column or "
                "--prediction-column."
            )
        checkpoint.manifest_path(Path(model).expanduser())
    elif not checkpoint.names_checkpoint(model):
        may_be_on_the_hub = find_model(model) == model
        if may_be_on_the_hub and hasattr(options, "checkpoint"):
            _refuse_mistyped_checkpoint(Path(model))


def _refuse_mistyped_checkpoint(path: Path) -> None:
    """Refuse a name that leads into a folder of checkpoints, or is one slip from one's name."""
    from rapidfuzz.distance import OSA

    found = sorted(each.parent for each in path.parent.glob(f"*/{MANIFEST}"))
    if len(path.parts) == 1:
        found = [each for each in found if OSA.distance(each.name, path.name) <= 1]
    if found:
        closest = min(found, key=lambda each: OSA.distance(each.name, path.name))
        raise InputError(
            f"There is no checkpoint at {path}: no such folder exists. Did you mean {closest}? "
            f"For a model on the Hub, write hf-hub:{path.as_posix()}."
        )


def _data_places(options: Any) -> list[str]:
    given = [getattr(options, name, None) for name in (*DATA_OPTIONS, "labels")]
    places = [x for each in given for x in (each if isinstance(each, Several) else [each])]
    named = [*getattr(options, "ood", ()), *getattr(options, "shift", ())]
    places += [without_name(each)[1] for each in named if isinstance(each, str)]
    return [each for each in places if isinstance(each, str)]


def check_checkpoint_folder(options: FittingOptions) -> None:
    out = Path(options.out).expanduser()
    checkpoint.check_target(out, options.overwrite, bundles=options.bundle)
    for name in REPORT_FILES:
        _check_replaceable(out / name, "--out", is_report_file, options)
    bundle = (out / checkpoint.BUNDLE).resolve()
    for name, path in input_paths(options) if checkpoint.is_bundle(bundle) else ():
        if path.resolve().is_relative_to(bundle):
            raise InputError(
                f"--out {out} would replace the input {_input(name, path)}. Change --out."
            )


def check_updated_folder(options: UpdateOptions) -> None:
    checkpoint.manifest_path(Path(options.checkpoint).expanduser())
    if not (options.out or options.overwrite):
        raise InputError(
            f"Give --out a new folder, or pass --overwrite to update {options.checkpoint} in place."
        )
    checkpoint.check_target(out := Path(options.target).expanduser(), options.overwrite)
    for name in REPORT_FILES:
        _check_replaceable(out / name, "--out", is_report_file, options)


def check_suspects_file(options: FitHeadOptions) -> None:
    if options.suspects is not None:
        path = Path(options.suspects).expanduser()
        if path.suffix.lower() not in TABLE_OUTPUTS:
            raise InputError(f"--suspects {path} must end in one of: {', '.join(TABLE_OUTPUTS)}.")
        if path.name in REPORT_FILES:
            raise InputError(f"--suspects {path} has the name of a report's file. Change it.")
        _check_replaceable(path, "--suspects", is_suspects, options)
        if path.exists() and not (options.overwrite or is_stream(path)):
            raise InputError(f"{path} exists. Pass --overwrite, or another --suspects.")


def check_report_places(options: EvaluateOptions) -> None:
    out = Path(options.out).expanduser()
    if checkpoint.is_checkpoint(out):
        raise InputError(
            f"--out {out} is a checkpoint, which evaluate never changes. Name another."
        )
    baseline = options.baseline and Path(options.baseline).expanduser().resolve()
    if baseline in (out.resolve(), out.resolve() / "report.json"):
        raise InputError(f"The new report would replace the --baseline in {out}. Change --out.")
    places = [("--out", out / name, is_report_file) for name in REPORT_FILES]
    for option, file, is_own in (
        ("--junit", options.junit, is_junit),
        ("--markdown", options.markdown, is_summary),
    ):
        places += [(option, Path(file).expanduser(), is_own)] if file else []
    taken = {out.resolve(): "--out"}
    for option, path, is_own in places:
        _check_replaceable(path, option, is_own, options)
        if path.resolve() in taken and not is_stream(path):
            raise InputError(f"{taken[path.resolve()]} and {option} both write {path}. Change one.")
        taken[path.resolve()] = option


def check_new_file(options: Any) -> None:
    """For an --out that is one file, which --overwrite may replace unless it is an input."""
    out = Path(options.out).expanduser()
    if isinstance(options, ExportOptions) and out.suffix.lower() != ".onnx":
        raise InputError(f"--out {out} must end in .onnx.")
    if not isinstance(options, ExportOptions) and out.suffix.lower() not in TABLE_OUTPUTS:
        raise InputError(f"--out {out} must end in one of: {', '.join(TABLE_OUTPUTS)}.")
    _check_replaceable(out, "--out", lambda _: True, options)
    if not out.exists() or is_stream(out):
        return
    for name, path in input_paths(options):
        is_inside = out.resolve().is_relative_to(path.resolve())
        if is_inside and out.suffix.lower() != ".onnx" and not is_predictions(out):
            raise InputError(
                f"--out {out} is part of the input {_input(name, path)}. Change --out."
            )
    if not options.overwrite:
        raise InputError(f"{out} exists. Pass --overwrite, or another --out.")


def check_companions(paths: list[Path], settings: Path, options: Any) -> None:
    """The files beside an export are uqtool's to replace if its settings file lies among them."""
    for path in paths:
        _check_replaceable(path, "--out", lambda _: is_serving_settings(settings), options)


def _check_replaceable(
    path: Path, option: str, is_own: Callable[[Path], bool], options: Any
) -> None:
    check_writable(path, option)
    if options.json and standard_stream(path) == 1 and not path.is_char_device():
        raise InputError(f"{option} {path} and --json would share stdout. Leave one out.")
    if not path.exists() or is_stream(path):
        return
    for name, given in input_paths(options):
        if given.samefile(path):
            raise InputError(
                f"{option} {path} is the input {_input(name, given)}. Change {option}."
            )
    if path.stat().st_size and not is_own(path):
        raise InputError(
            f"{option} would replace {path}, which uqtool did not write. Move that file, or "
            f"change {option}."
        )


def _input(name: str, path: Path) -> str:
    return f"{name if name in ('model', 'checkpoint') else flag(name)} {path}"
