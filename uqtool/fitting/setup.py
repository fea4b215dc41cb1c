"""A model that uqtool has not touched, made ready for `evaluate`."""

from typing import Any

import torch

from uqtool.backbones.generator import generator_class
from uqtool.backbones.spec import Runtime
from uqtool.data.splits import divide, open_labelled, set_aside
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.fitting.heads import Baselines, check_own_head, fit_data
from uqtool.heads.base import Head
from uqtool.heads.baselines import SoftmaxHead
from uqtool.messages import note
from uqtool.models.heads import Member, Predictor, extract
from uqtool.models.manifest import Decisions, Manifest, Method
from uqtool.models.stored import open_backbone
from uqtool.models.text import Writer
from uqtool.options.commands import EvaluateOptions
from uqtool.tasks.generation import describe_text_task, refuse_generation_options
from uqtool.tasks.layout import describe_task, find_layout
from uqtool.tasks.reader import RowReader, Rows

TEMPERATURE_ROWS = 1000


def open_plain_model(
    options: EvaluateOptions, runtime: Runtime
) -> tuple[Predictor | Writer, Rows, Table | None]:
    source = open_labelled(options.data, options)
    extractor = open_backbone(options.checkpoint, options, runtime)
    common: dict[str, Any] = {
        "method": Method(name="none"),
        "backbone": extractor.spec,
        "seed": options.seed,
    }
    if generator_class(extractor.located) is not None:
        table = source.scored_table()
        manifest = Manifest(**describe_text_task(table, extractor.located, None, options), **common)
        test = RowReader(manifest, options).labelled(source.name, table)
        writer = Writer(manifest, {"fitted": extractor, "original": extractor})
        return writer, test.sample(options.max_rows, options.seed), None

    refuse_generation_options(options)
    own = extractor.card.own_head
    task = "regression" if own and own.problem == "regression" else "classification"
    layout = find_layout(source, extractor.located.modality, task, options)  # type: ignore[arg-type]
    fitting: list[Table] = []
    if len(source.splits.keys() & {"train", "validation", "test"}) > 1:
        division = divide(
            source, None, options, layout.labels[0], layout.strata, validation_only=True
        )
        fitting, table, outliers = division.fitting, division.test, division.outliers
    else:
        table, outliers = source.scored_table(), None
        if options.ood_label:
            table, outliers = set_aside(table, layout.labels[0], options.ood_label)
    described, layer = describe_task(layout, fitting, table, own)
    if own is None or layer is None:
        raise InputError(
            f"{options.checkpoint} has no trained head for these labels. Match them to its "
            "classes with --label-map, or give it one with `uqtool fit-head`."
        )
    decisions = Decisions(ood_score="entropy").overridden(options)
    manifest = Manifest(
        **described, **common, decisions=decisions, preprocessing=extractor.card.preprocessing
    )
    reader = RowReader(manifest, options)
    test = reader.labelled(source.name, table).sample(options.max_rows, options.seed)
    if not fitting and task == "regression":
        raise InputError(
            "A plain regression model states no spread. Give --data a train and a test split, "
            "or use `uqtool fit-head`."
        )

    rows = (
        reader.labelled(source.name, fitting[0]).sample(TEMPERATURE_ROWS, options.seed)
        if fitting
        else test
    )
    assert rows.targets is not None
    data = fit_data(
        manifest, extract(extractor, rows.inputs, rows.name), rows.targets, layer, runtime.device
    )
    heads: dict[str, Head]
    if fitting:
        check_own_head(data, manifest, own.labels, [rows.table])
        baselines = Baselines.fit(data)
        heads = dict.fromkeys(("fitted", "original"), baselines.original)
        heads["temperature"] = baselines.temperature.head
    else:
        check_own_head(data, manifest, own.labels, [rows.table], are_fitting_rows=False)
        note("The data has one split, so there are no other rows to fit a temperature on.")
        one = torch.ones((), dtype=torch.float64, device=runtime.device)
        heads = dict.fromkeys(
            ("fitted", "original"), SoftmaxHead(layer=layer, inverse_temperature=one)
        )
    members = {name: Member(extractor, head) for name, head in heads.items()}
    return (
        Predictor(manifest=manifest, members=members, device=runtime.device),
        test,
        outliers or None,
    )
