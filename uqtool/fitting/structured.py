"""From a set-up to the model of a structured task: its heads, detector and held-out outcomes."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch

from uqtool.data.rows import Rows
from uqtool.decisions.ood import fit_detector
from uqtool.decisions.outcomes import Claims, Outcomes, Truths
from uqtool.decisions.reference import Columns, Reference
from uqtool.errors import InputError
from uqtool.fitting.depths import features_of_names
from uqtool.fitting.heads import Fitted, held_out_flags
from uqtool.fitting.promises import needs_every_row
from uqtool.fitting.setup import Setup
from uqtool.heads.base import FitData
from uqtool.messages import collecting, status, warn
from uqtool.models.manifest import Decisions
from uqtool.models.structured import StructuredPredictor
from uqtool.sampling import numbered
from uqtool.tasks.base import as_array
from uqtool.tasks.structured import Material, StructuredTask


def fit_structured(setup: Setup) -> Fitted:
    task, options = cast(StructuredTask, setup.task), setup.options
    if options.calibration_rows:
        setup = setup.calibrating_on(options.calibration_rows)
    rows = setup.fitting
    assert rows.targets is not None
    with collecting() as said:
        for each in setup.source.card.warnings:
            warn(each)
        features = setup.source.features(rows.inputs, rows.name)
        names = (
            features_of_names(setup.source, rows.inputs, task.labels) if setup.source.taps else None
        )
        with status("Fitting the head") as step:
            # Outliers and folds go by the rows alone, as if they had one constant target.
            data = FitData(
                task="regression",
                features=features.last.to(setup.device),
                layers={name: x.to(setup.device) for name, x in features.layers.items()},
                targets=torch.zeros(len(rows), 1, dtype=torch.float64, device=setup.device),
                own_head=setup.own_head and setup.own_head.to(setup.device),
                tabular=setup.tabular,
                relations=rows.relations,
                holds_out_all=needs_every_row(setup, rows),
                seed=options.seed,
                progress=step,
            )
            fit = task.fit(
                Material(
                    data=data,
                    inputs=rows.inputs,
                    features=features,
                    targets=rows.targets,
                    taps=setup.source.taps,
                    names=names,
                )
            )
            detector, scored, outlier_scores = fit_detector(
                data, None, None, setup.reader.schema.gap_weights()
            )
    bare = replace(data, features=data.features[:, :0], layers={}).take(scored)
    predictor = StructuredPredictor(
        task=task,
        source=setup.source,
        heads=fit.heads,
        decisions=Decisions(),
        tabular=setup.tabular,
        detector=detector,
        reference=Reference.of(
            bare, None, outlier_scores, None, Columns.of(data) if setup.tabular else None
        ),
    )
    if setup.calibration is None:
        targets, groups = (
            rows.targets[fit.held_out_rows],
            as_array(data.groups())[fit.held_out_rows],
        )
        flags = held_out_flags(
            data,
            detector,
            scored,
            outlier_scores,
            lambda x: detector({}, x.last, x.layers),
            scored.new_tensor(fit.held_out_rows),
        )
        claims, truths = task.claims(fit.held_out, targets), task.truths(fit.held_out, targets)
        outcomes = Outcomes.of(claims, truths, groups, flags)
    else:
        outcomes = _on_new_rows(predictor, setup.calibration)
    predictor = replace(predictor, outcomes=outcomes, decisions=Decisions().overridden(options))
    return Fitted(predictor, fit, rows, said.warnings)


def plain_structured(setup: Setup) -> StructuredPredictor:
    """Return the model's own head, as it is."""
    if setup.own_head is None:
        raise InputError(
            "The model has no trained head for these labels. Match them to its own with "
            "--label-map, or give it one with `uqtool fit-head`."
        )
    task = cast(StructuredTask, setup.task)
    return StructuredPredictor(
        task=task,
        source=setup.source,
        heads=dict.fromkeys(
            ("fitted", "original"), task.plain_head(setup.own_head).to(setup.device)
        ),
        decisions=Decisions().overridden(setup.options),
        tabular=setup.tabular,
    )


def _on_new_rows(predictor: StructuredPredictor, rows: Rows) -> Outcomes:
    assert rows.targets is not None
    assert predictor.detector is not None
    claims, truths, flags = [], [], []
    for batch in predictor.batches(rows.inputs, rows.name):
        targets = rows.targets[batch.rows]
        prediction = predictor.predict("fitted", batch, targets)
        said, true = (
            predictor.task.claims(prediction, targets),
            predictor.task.truths(prediction, targets),
        )
        claims.append(said._replace(row=batch.rows[said.row]))
        truths.append(true._replace(row=batch.rows[true.row]))
        scores = {
            name: torch.tensor(x, device=predictor.device)
            for name, x in batch.outlier_scores.items()
        }
        flags.append(predictor.detector.flags(scores))
    groups = rows.relations.groups
    return Outcomes.of(
        Claims(*map(np.concatenate, zip(*claims, strict=True))),
        Truths(*map(np.concatenate, zip(*truths, strict=True))),
        numbered(range(len(rows)) if groups is None else groups),
        torch.cat(flags),
    )
