"""Refusing a mistyped path at once. Nothing here imports torch, which takes seconds."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from uqtool import checkpoint
from uqtool.backbones.loading.names import find_model
from uqtool.data.places import find_data, without_name, without_split
from uqtool.options import commands
from uqtool.options.values import DATA_OPTIONS, DEFAULT_CHECKPOINT, Several
from uqtool.workflows import outputs


def check_paths(options: Any) -> None:
    if isinstance(options, commands.FittingOptions):
        outputs.check_checkpoint_folder(options)
    if isinstance(options, commands.FitHeadOptions):
        outputs.check_suspects_file(options)
    if isinstance(options, commands.EvaluateOptions):
        outputs.check_report_places(options)
    if isinstance(options, commands.PredictOptions | commands.ExportOptions):
        outputs.check_new_file(options)
    with suppress(OSError):  # whatever reads the file explains those
        _check_model(options)
        for place in _data_places(options):
            find_data(without_split(place)[0])


def _check_model(options: Any) -> None:
    model = getattr(options, "checkpoint", None) or getattr(options, "model", None)
    if not isinstance(model, str) or getattr(options, "weights", None):
        return
    if isinstance(options, commands.LoadOptions | commands.ExportOptions):
        checkpoint.manifest_path(Path(model).expanduser())
    elif isinstance(options, commands.EvaluateOptions) and (
        options.data is None or model == DEFAULT_CHECKPOINT
    ):
        if not (options.probability_column or options.logit_column or options.prediction_column):
            checkpoint.manifest_path(Path(model).expanduser())
    elif not checkpoint.is_checkpoint(Path(model).expanduser()):
        find_model(model)


def _data_places(options: Any) -> list[str]:
    given = [getattr(options, name, None) for name in (*DATA_OPTIONS, "labels")]
    places = [x for each in given for x in (each if isinstance(each, Several) else [each])]
    named = [*getattr(options, "ood", ()), *getattr(options, "shift", ())]
    places += [without_name(each)[1] for each in named if isinstance(each, str)]
    return [each for each in places if isinstance(each, str)]
