"""Any number of labels for each row, each with its own probability."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.features import Features
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.spec import OwnHead
from uqtool.data.labels import ClassFinder, distinct_names
from uqtool.data.rows import Rows
from uqtool.data.table import Table
from uqtool.decisions.held_out import Claims, Truths
from uqtool.decisions.policy import Rules
from uqtool.errors import InputError
from uqtool.heads.base import FitData, Linear
from uqtool.heads.binary.fit import (
    BinaryFit,
    View,
    fit_baseline,
    fit_layer,
    layout_of,
    weigh_depths,
)
from uqtool.heads.binary.head import BinaryHead, BinaryPrediction
from uqtool.heads.core.folds import held_out_rows, make_folds
from uqtool.heads.predictions import as_array, as_frame
from uqtool.messages import listing, note, percent, warn
from uqtool.metrics import classification
from uqtool.metrics.calibration import bin_sums, equal_width_bins, reliability
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.summary import Summary
from uqtool.tasks.base import Task, Trait
from uqtool.tasks.columns import ColumnRoles, named_columns, naming_tables, with_inputs
from uqtool.tasks.fits import FitInputs, TaskFit, binary_fit
from uqtool.tasks.multi_label.label_sets import (
    label_names,
    list_width,
    read_label_sets,
    set_columns,
)
from uqtool.tasks.results import (
    Facts,
    Gallery,
    Report,
    Scored,
    Slices,
    Wording,
    fitted_values,
    mistakes,
    named_sets,
    reworded,
)

MOST_LABELS = 1000
MOST_SLICES = 100  # labels with figures of their own, the commonest first
MOST_ROWS_FOR_NAMES = 10_000  # beyond it, one more row a label says nothing
FEWEST_POSITIVES = 5
SHOWN_LABELS = 3
WORDED = reworded(
    nll={"meaning": "Surprise at the truth, summed over the labels. Lower is better."},
    ece={"meaning": "The gap between a label's probability and its frequency, averaged."},
    recall={
        "label": "Recall of the sets",
        "meaning": "The mean share of a row's labels that its set holds.",
        "rank": "brief",
    },
    precision={"meaning": "The share of labels above 0.5 that are true."},
    f1={"meaning": "Recall and precision in one, at 0.5, averaged over the labels."},
    average_precision={
        "meaning": "Precision over all thresholds, averaged over the labels.",
        "rank": "brief",
    },
    set_size={"meaning": "The mean number of labels in a set.", "rank": "brief"},
    answered={"meaning": "The share of predicted labels that do not abstain."},
)


class MultiLabel(Task):
    head_type = BinaryHead
    traits = frozenset[Trait](
        {"head", "claims", "truths", "label names", "row features", "own head", "graph"}
    )

    @classmethod
    def recognises(cls, table: Table, model: ModelFiles | None, options: Any) -> bool:
        problem = model.json("config.json").get("problem_type") if model else None
        expects, has_model = problem == "multi_label_classification", model is not None
        inputs, labels, ignored, _ = named_columns(table, options)
        taken = [*inputs, *ignored]
        return bool(set_columns(table, labels, taken, has_model=has_model, expects=expects))

    @classmethod
    def find_roles(
        cls, name: str, table: Table, model: ModelFiles | None, options: Any
    ) -> ColumnRoles:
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
        return with_inputs(table, name, model.modality if model else None, labels, options)

    @classmethod
    def describe(
        cls, roles: ColumnRoles, fitting: list[Table], test: Table, own: OwnHead | None
    ) -> tuple[Self, Linear | None]:
        tables, columns = naming_tables(fitting, test), roles.targets.columns
        width = list_width(tables[0], columns[0]) if len(columns) == 1 else None
        schema = roles.targets.model_copy(update={"list_width": width})
        names = label_names(tables, schema)
        if not 1 < len(names) <= MOST_LABELS:
            raise InputError(
                f"There are {len(names):,} labels ({listing(names, 4)}), and there must be 2 to "
                f"{MOST_LABELS:,}. Check --label-column, and part labels by |, ; or a comma."
            )
        # A caller's module does not say what its outputs mean.
        if own is None or own.problem not in ("multi_label_classification", roles.task):
            return cls(roles.task, names, schema), None
        theirs = distinct_names(own.labels)
        ids = {str(at): at for at in range(len(theirs))} if all(x.isdigit() for x in names) else {}
        places = [ClassFinder(theirs, ids)(name) for name in names]
        if None in places:
            note(
                f"The model has no label {names[places.index(None)]!r}, so its head is not used "
                "(--label-map)."
            )
            return cls(roles.task, names, schema), None
        if len(schema.columns) > 1:
            layer = Linear(weight=own.weight[places], bias=own.bias[places])
            return cls(roles.task, names, schema), layer
        if ids:
            warn(f"The labels are numbers, taken in the model's order: {listing(theirs, 4)}.")
        schema = schema.model_copy(update={"aliases": ids})
        return cls(roles.task, theirs, schema), Linear(weight=own.weight, bias=own.bias)

    def label_columns(self, table: Table, given: Sequence[str], inputs: Sequence[str]) -> list[str]:
        return self.schema.class_columns(table, given, inputs)

    def read_targets(self, table: Table, columns: list[str], label_map: dict[str, str]) -> Array:
        return read_label_sets(table, columns, self.labels, self.schema, label_map)

    def identify(self, targets: Array) -> list[Any]:
        return [sorted(self.labels[at] for at in np.flatnonzero(row)) for row in targets]

    def fit(self, given: FitInputs) -> TaskFit:
        targets = torch.tensor(given.targets).to(given.data.features.device).float()
        data, counts = replace(given.data, targets=targets), given.targets.sum(axis=0)
        if not counts.any():
            raise InputError("No fitting row has any label. Check --label-column.")
        if rare := [self.labels[at] for at in np.flatnonzero(counts < FEWEST_POSITIVES)]:
            warn(
                f"{len(rare)} labels have under {FEWEST_POSITIVES} fitting rows, so little can be "
                f"learnt of them, and the sets will often miss them: {listing(rare, 5)}."
            )
        rows = held_out_rows(make_folds(data))
        return binary_fit(fit_baseline(data), list(_candidates(data, given)), rows)

    def plain_head(self, own: Linear, features: Callable[[], Features]) -> BinaryHead:
        return BinaryHead.of(centre=own)

    def claims(self, prediction: BinaryPrediction, targets: Array | None) -> Claims:
        chances = as_array(prediction.logits.sigmoid())
        called = chances > 0.5
        correct = None if targets is None else targets[called]
        return Claims(called.nonzero()[0], chances[called], correct)

    def truths(self, prediction: BinaryPrediction, targets: Array) -> Truths:
        row, label = targets.nonzero()
        return Truths(row, np.logaddexp(0, -as_array(prediction.logits)[targets]), label)

    def suspects(self, prediction: BinaryPrediction, targets: Array) -> dict[str, Any]:
        chances = as_array(prediction.logits.sigmoid())
        chances = np.where(targets, chances, 1 - chances)
        row, label = (chances < 0.5).nonzero()
        return {
            "row": row,
            "label": np.array(self.labels, dtype=object)[label],
            "chance": chances[row, label],
            "suggested": np.where(targets[row, label], "remove", "add"),
        }

    def outputs(self, prediction: BinaryPrediction) -> dict[str, Tensor]:
        return {"probabilities": prediction.logits.sigmoid()}

    def decided(self, prediction: BinaryPrediction, rules: Rules) -> dict[str, Tensor]:
        """Each is (rows, labels). A row beyond the bounds has even odds, and so a full set."""
        logits, found = prediction.logits, {"prediction": prediction.logits > 0}
        if rules.quantile is not None:
            found["prediction_set"] = (logits.sigmoid() >= (-rules.quantile).exp()) | (logits >= 0)
        if rules.abstain_below is not None:
            withheld = rules.abstains(logits.sigmoid(), (slice(None), None))
            found["abstain_labels"] = found["prediction"] & withheld
        return found

    def row_scores(
        self, prediction: BinaryPrediction, targets: Array | None, rules: Rules
    ) -> Frame:
        inside = as_frame(self.decided(prediction, rules)).get("prediction_set")
        frame = {} if inside is None else {"set_size": inside.sum(axis=1)}
        if targets is None:
            return frame
        if inside is not None:
            frame["held"] = (inside & targets).sum(axis=1) / targets.sum(axis=1).clip(min=1)
        frame |= {"probabilities": as_array(prediction.logits.sigmoid().float()), "truth": targets}
        return frame | classification.losses(as_array(prediction.logits), targets)

    def decoded(self, prediction: BinaryPrediction) -> list[str]:
        top = prediction.logits.sigmoid().topk(min(SHOWN_LABELS, len(self.labels)))
        return [
            ", ".join(f"{self.labels[at]} {percent(p)}" for p, at in zip(*row, strict=True))
            for row in zip(top.values.tolist(), top.indices.tolist(), strict=True)
        ]

    def columns(self, prediction: BinaryPrediction, rules: Rules, outliers: Frame) -> Frame:
        chances = as_array(prediction.logits.sigmoid())
        decided = as_frame(self.decided(prediction, rules))
        named = {key: named_sets(self.labels, x, chances) for key, x in decided.items()}
        aleatoric, epistemic = map(as_array, prediction.uncertainties())
        found = {"prediction": named["prediction"], "probabilities": chances}
        return found | {"aleatoric": aleatoric, "epistemic": epistemic} | outliers | named

    @property
    def estimated(self) -> str:
        return "precision"

    @classmethod
    def wording(cls, figures: Report) -> Wording:
        slices = {
            "label": Slices("By label, commonest first", "Label", ("average_precision", "f1"))
        }
        return Wording(
            WORDED, "predicted labels", scaling="Platt scaling", coverage="recall", slices=slices
        )

    @classmethod
    def summary(cls, report: Report) -> str | None:
        figures = fitted_values(report)
        if "answered" in figures or figures.get("recall") is None:
            return None
        return (
            f"A list of {figures['set_size']:.1f} labels, on average, holds "
            f"{percent(figures['recall'])} of a row's true ones."
        )

    @classmethod
    def findings(cls, report: Report) -> Iterator[str]:
        if share := report["no_prediction"]:
            yield f"{percent(share)} of rows have no label above 0.5, so read `prediction_set` too."

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        return classification.label_statistics(frame)

    def slices(self, scored: Scored, seed: int) -> dict[tuple[str, ...], Summary]:
        counts = scored.frames["fitted"]["truth"].sum(axis=0)
        columns, statistics = ("probabilities", "truth"), classification.one_label_statistics
        return {
            ("label", self.labels[at]): scored.summarised(columns, at, statistics, seed)
            for at in np.argsort(-counts, kind="stable")[:MOST_SLICES]
            if counts[at]
        }

    def curves(self, scored: Scored) -> dict[str, Any]:
        def pooled(frame: Frame) -> dict[str, list[float]]:
            chances = frame["probabilities"].ravel()
            return reliability(bin_sums(chances, frame["truth"].ravel(), equal_width_bins(chances)))

        return {"reliability": scored.by_model(pooled)}

    def tallies(self, scored: Scored) -> dict[str, Any]:
        chances = scored.frames["fitted"]["probabilities"]
        return {"no_prediction": float((chances <= 0.5).all(axis=1).mean())}

    def gallery(self, scored: Scored) -> Gallery:
        frame = scored.frames["fitted"]
        surest = (frame["probabilities"] * ~frame["truth"]).max(axis=1)
        return mistakes(surest, surest > 0.5)

    def facts(self, rows: Rows, scored: Scored, row: int) -> Facts:
        said = ("said", scored.outputs["fitted"][row])
        if rows.targets is None:
            return [said]
        return [said, ("labels", listing(self.identify(rows.targets[[row]])[0]) or "none")]


def _candidates(data: FitData, given: FitInputs) -> Iterator[BinaryFit]:
    """On the last layer, on the weighted depths, and on those with each label's name as a row."""
    views = {"last layer": (data, View.last_layer(data, unit_length=not data.tabular))}
    if given.taps:
        layout = layout_of([tap.width for tap in given.taps]).to(data.features.device)
        weights = weigh_depths(data, layout, data.targets)
        views["depths"] = data, View.fused(data, layout, weights)
        if len(data.targets) <= MOST_ROWS_FOR_NAMES and (names := given.names()) is not None:
            named = _with_names(data, names.to(str(data.features.device)))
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
        prior_rows=len(names.last),
    )
