"""Any number of labels for each row, each with its own probability."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.loading.locate import Located
from uqtool.backbones.sources import FeatureSource
from uqtool.backbones.spec import Features, OwnHead
from uqtool.data.inputs import Inputs
from uqtool.data.label_sets import label_names, read_label_sets, set_columns
from uqtool.data.labels import ClassFinder, distinct_names
from uqtool.data.questions import Prompting
from uqtool.data.rows import Rows
from uqtool.data.schema import TargetSchema
from uqtool.data.table import Table
from uqtool.decisions.outcomes import Claims, Truths
from uqtool.errors import InputError
from uqtool.heads.base import FitData, Linear
from uqtool.heads.binary.fit import (
    BinaryFit,
    View,
    best_of,
    calibrated,
    fit_layer,
    layout_of,
    weigh_depths,
)
from uqtool.heads.binary.head import BinaryHead, BinaryPrediction
from uqtool.heads.core.folds import held_out_rows, make_folds
from uqtool.messages import listing, note, warn
from uqtool.metrics import events
from uqtool.metrics.calibration import bin_sums, equal_width_bins, reliability
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.summary import Summary, summarise
from uqtool.report.words import percent
from uqtool.tasks.base import (
    NO_ANSWERS,
    NO_GENERATION,
    Facts,
    Gallery,
    Layout,
    Rules,
    as_array,
    mistakes,
    named_sets,
    naming_tables,
)
from uqtool.tasks.columns import named_columns, with_inputs
from uqtool.tasks.scored import Scored
from uqtool.tasks.structured import ONE_TARGET, Material, StructuredFit

NAME = "multi-label"
MOST_LABELS = 1000
MOST_SLICES = 100  # labels with figures of their own, the commonest first
MOST_ROWS_FOR_NAMES = 10_000  # beyond it, one more row a label says nothing
FEWEST_POSITIVES = 5
SHOWN_LABELS = 3


@dataclass
class MultiLabel:
    name: str
    labels: list[str]
    schema: TargetSchema

    primary: ClassVar[str] = "nll"
    estimated: ClassVar[str] = "precision"
    head_type: ClassVar[Any] = BinaryHead
    refused: ClassVar[Mapping[str, str]] = (
        ONE_TARGET
        | NO_GENERATION
        | NO_ANSWERS
        | {"target_error": "does not apply to several labels a row"}
    )

    @staticmethod
    def recognises(table: Table, model: Located | None, options: Any) -> bool:
        expects = (
            model is not None
            and model.json("config.json").get("problem_type") == "multi_label_classification"
        )
        inputs, labels, ignored, _ = named_columns(table, options)
        return bool(
            set_columns(
                table, labels, [*inputs, *ignored], has_model=model is not None, expects=expects
            )
        )

    @staticmethod
    def find_layout(table: Table, model: Located | None, options: Any) -> Layout:
        inputs, labels, ignored, _ = named_columns(table, options)
        labels = labels or set_columns(
            table, [], [*inputs, *ignored], has_model=model is not None, is_asked=True
        )
        if not labels:
            raise InputError(
                f"{table.name} has no column of labels. Name it, or a column of 0 and 1 for each "
                "label, with --label-column."
            )
        note(f"Labels: {listing(labels)} (--label-column).")
        return with_inputs(table, NAME, model.modality if model else None, labels, options)

    @staticmethod
    def source(features: FeatureSource, prompting: Prompting | None) -> FeatureSource:
        return features

    @classmethod
    def describe(
        cls, layout: Layout, fitting: list[Table], test: Table, own: OwnHead | None
    ) -> tuple[Self, Linear | None]:
        schema = layout.targets
        names = label_names(naming_tables(fitting, test), schema.columns, schema.label_map)
        if not 1 < len(names) <= MOST_LABELS:
            raise InputError(
                f"There are {len(names):,} labels ({listing(names, 4)}), and there must be 2 to "
                f"{MOST_LABELS:,}. Check --label-column, and part labels by |, ; or a comma."
            )
        # A caller's module does not say what its outputs mean.
        if own is None or own.problem not in ("multi_label_classification", NAME):
            return cls(layout.task, names, schema), None
        theirs = distinct_names(own.labels)
        ids = {str(at): at for at in range(len(theirs))} if all(x.isdigit() for x in names) else {}
        places = [ClassFinder(theirs, ids)(name) for name in names]
        if None in places:
            note(
                f"The model has no label {names[places.index(None)]!r}, so its head is not used "
                "(--label-map)."
            )
            return cls(layout.task, names, schema), None
        if len(schema.columns) > 1:
            return cls(layout.task, names, schema), Linear(
                weight=own.weight[places], bias=own.bias[places]
            )
        if ids:
            warn(f"The labels are numbers, taken in the model's order: {listing(theirs, 4)}.")
        schema = schema.model_copy(update={"aliases": ids})
        return cls(layout.task, theirs, schema), Linear(weight=own.weight, bias=own.bias)

    @staticmethod
    def table_strata(layout: Layout, table: Table) -> Array:
        return np.zeros(len(table))

    def label_columns(self, table: Table, given: Sequence[str], inputs: Sequence[str]) -> list[str]:
        """One file may have a column for each label, and another one column of lists."""
        if given or any(map(table.find, self.schema.columns)):
            return [table.require(name, "--label-column") for name in given or self.schema.columns]
        return [self.schema.stand_in(table, inputs)]

    def read_targets(self, table: Table, columns: list[str], label_map: dict[str, str]) -> Array:
        renamed = label_map or self.schema.label_map
        return read_label_sets(table, columns, self.labels, self.schema.aliases, renamed)

    def strata(self, targets: Array) -> Array:
        return np.zeros(len(targets))

    def identify(self, targets: Array) -> list[Any]:
        return [sorted(self.labels[at] for at in np.flatnonzero(row)) for row in targets]

    def fit(self, given: Material) -> StructuredFit:
        data = replace(
            given.data, targets=torch.tensor(given.targets).to(given.data.features.device).float()
        )
        counts, own = given.targets.sum(axis=0), data.own_head
        if not counts.any():
            raise InputError("No fitting row has any label. Check --label-column.")
        if rare := [
            name for name, n in zip(self.labels, counts, strict=True) if n < FEWEST_POSITIVES
        ]:
            warn(
                f"{len(rare)} labels have under {FEWEST_POSITIVES} fitting rows, so little can be "
                f"learnt of them, and the sets will often miss them: {listing(rare, 5)}."
            )
        if own is None:
            baseline = fit_layer(
                data, View.last_layer(data, unit_length=False), None, is_bayesian=False
            )
        else:
            baseline = calibrated(data, lambda _: own)
        best, scaled = best_of(baseline, list(_candidates(data, given))), baseline.head()
        original = BinaryHead.of(
            centre=scaled.centre, coordinates=scaled.coordinates, posterior=scaled.posterior
        )
        return StructuredFit(
            heads={"fitted": best.head(), "original": original, "temperature": scaled},
            held_out_rows=as_array(held_out_rows(make_folds(data))),
            held_out=BinaryPrediction(best.logits, torch.ones_like(best.logits)),
            details=best.details,
        )

    def plain_head(self, own: Linear) -> BinaryHead:
        return BinaryHead.of(centre=own)

    def predict(
        self,
        head: BinaryHead,
        inputs: Inputs,
        features: Features,
        far: Tensor,
        targets: Array | None,
    ) -> BinaryPrediction:
        found = head(features.last, features.layers)
        return replace(found, logits=found.logits.masked_fill(far[:, None], 0))

    def claims(self, prediction: BinaryPrediction, targets: Array | None) -> Claims:
        chances = as_array(prediction.logits.sigmoid())
        called = chances > 0.5
        return Claims(
            called.nonzero()[0], chances[called], None if targets is None else targets[called]
        )

    def truths(self, prediction: BinaryPrediction, targets: Array) -> Truths:
        return Truths(targets.nonzero()[0], _nll(prediction)[targets])

    def row_scores(
        self, prediction: BinaryPrediction, targets: Array | None, rules: Rules
    ) -> Frame:
        frame = {} if rules.quantile is None else {"set_size": _sets(prediction, rules).sum(axis=1)}
        if targets is None:
            return frame
        if rules.quantile is not None:
            frame["held"] = (_sets(prediction, rules) & targets).sum(axis=1) / targets.sum(
                axis=1
            ).clip(min=1)
        frame |= {"probabilities": as_array(prediction.logits.sigmoid().float()), "truth": targets}
        return frame | events.losses(as_array(prediction.logits), targets)

    def said(self, prediction: BinaryPrediction) -> list[str]:
        top = prediction.logits.sigmoid().topk(min(SHOWN_LABELS, len(self.labels)))
        return [
            ", ".join(f"{self.labels[at]} {percent(p)}" for p, at in zip(*row, strict=True))
            for row in zip(top.values.tolist(), top.indices.tolist(), strict=True)
        ]

    def columns(
        self, prediction: BinaryPrediction, rules: Rules, outliers: Frame, far: Array
    ) -> dict[str, Any]:
        chances = as_array(prediction.logits.sigmoid())
        aleatoric, epistemic = map(as_array, prediction.uncertainties())
        return {
            "prediction": named_sets(self.labels, chances > 0.5, chances),
            "probabilities": chances,
            "aleatoric": aleatoric,
            "epistemic": epistemic,
            **outliers,
            "prediction_set": named_sets(
                self.labels, _sets(prediction, rules) | far[:, None], chances
            ),
        }

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        return events.label_statistics(frame)

    def slices(self, scored: Scored, seed: int) -> dict[tuple[str, ...], Summary]:
        counts = scored.frames["fitted"]["truth"].sum(axis=0)
        return {
            ("label", self.labels[at]): summarise(
                {
                    m: {k: f[k][:, at] for k in ("probabilities", "truth")}
                    for m, f in scored.frames.items()
                },
                events.one_label_statistics,
                seed,
                scored.groups,
            )
            for at in np.argsort(-counts, kind="stable")[:MOST_SLICES]
            if counts[at]
        }

    def curves(self, scored: Scored) -> dict[str, Any]:
        pairs = {
            m: (f["probabilities"].ravel(), f["truth"].ravel()) for m, f in scored.frames.items()
        }
        sums = {m: bin_sums(p, y, equal_width_bins(p)) for m, (p, y) in pairs.items()}
        return {"reliability": {model: reliability(each) for model, each in sums.items()}}

    def tallies(self, scored: Scored) -> dict[str, Any]:
        return {
            "no_prediction": float(
                (scored.frames["fitted"]["probabilities"] <= 0.5).all(axis=1).mean()
            )
        }

    def gallery(self, scored: Scored) -> Gallery:
        frame = scored.frames["fitted"]
        surest = (frame["probabilities"] * ~frame["truth"]).max(axis=1)
        return mistakes(np.argsort(-surest, kind="stable")[: (surest > 0.5).sum()])

    def facts(self, rows: Rows, scored: Scored, row: int) -> Facts:
        said = ("said", scored.outputs["fitted"][row])
        if rows.targets is None:
            return [said]
        return [said, ("labels", listing(self.identify(rows.targets[[row]])[0]) or "none")]


def _candidates(data: FitData, given: Material) -> Iterator[BinaryFit]:
    """On the last layer, on the weighted depths, and on those with each label's name as a row."""
    views = {"last layer": (data, View.last_layer(data, unit_length=not data.tabular))}
    if given.taps:
        layout = layout_of([tap.width for tap in given.taps]).to(data.features.device)
        weights = weigh_depths(data, layout, data.targets)
        views["depths"] = data, View.fused(data, layout, weights)
        if given.names is not None and len(data.targets) <= MOST_ROWS_FOR_NAMES:
            named = _with_names(data, given.names.to(str(data.features.device)))
            views["depths and names"] = named, View.fused(named, layout, weights)
    own = data.own_head
    for reads, (rows, view) in views.items():
        for centre in [None] if own is None else [None, lambda _: own]:
            fit = fit_layer(rows, view, centre)
            yield replace(fit, details=fit.details | {"reads": reads})


def _with_names(data: FitData, names: Features) -> FitData:
    return replace(
        data,
        features=torch.cat([data.features, names.last]),
        layers={"depths": torch.cat([data.layers["depths"], names.layers["depths"]])},
        targets=torch.cat([data.targets, torch.eye(len(names.last)).to(data.targets)]),
        anchors=len(names.last),
    )


def _nll(prediction: BinaryPrediction) -> Array:  # (rows, labels): of each label, if it were true
    return np.logaddexp(0, -as_array(prediction.logits))


def _sets(prediction: BinaryPrediction, rules: Rules) -> Array:  # (rows, labels)
    assert rules.quantile is not None
    return (_nll(prediction) <= float(rules.quantile)) | as_array(prediction.logits > 0)
