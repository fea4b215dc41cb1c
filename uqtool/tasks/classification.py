"""One class for each row."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.backbones.features import FeatureSource
from uqtool.backbones.spec import OwnHead
from uqtool.data.labels import Labels, distinct_names
from uqtool.data.matching import choose_classes, only_given_classes, with_new_classes
from uqtool.data.names import normalise_name
from uqtool.data.rows import Rows
from uqtool.data.splits import note_absent_classes
from uqtool.data.table import Table
from uqtool.decisions.held_out import outlier_sets, prediction_sets
from uqtool.decisions.policy import Rules
from uqtool.errors import InputError
from uqtool.heads.base import Linear
from uqtool.heads.predictions import ClassPrediction, as_array, as_frame
from uqtool.messages import note, percent, warn
from uqtool.metrics import classification, ranking
from uqtool.metrics.calibration import BINS, classwise_sums
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.summary import Summary
from uqtool.options.values import LEAST_PROBABILITY
from uqtool.tasks.base import ONE_TARGET, Task, Trait
from uqtool.tasks.columns import ColumnRoles, naming_tables
from uqtool.tasks.results import Facts, Gallery, Report, Scored, mistakes, named_sets
from uqtool.tasks.zero_shot import reader_for

MOST_CLASSES = 30_000
MOST_RANKED_CLASSES = 50  # for AUROC without --positive, which keeps every probability
SHOWN_CONFUSIONS = 10
NO_CLASS = "(none of its classes)"


class Classification(Task):
    problem = "classification"
    traits = frozenset[Trait]({*ONE_TARGET, "claims", "label names", "one class"})

    @classmethod
    def describe(
        cls, roles: ColumnRoles, fitting: list[Table], test: Table, own: OwnHead | None
    ) -> tuple[Self, Linear | None]:
        layer, names = _own_classifier(own)
        parts = [_labels(roles, table) for table in naming_tables(fitting, test)]
        if roles.classes is not None and roles.classes.are_given:
            classes = only_given_classes(roles.classes, parts)
        elif roles.classes is not None:
            classes = with_new_classes(roles.classes, parts)
        else:
            classes = choose_classes(parts, names, own.synonyms if own and names else ())
        if len(classes.names) > MOST_CLASSES:
            raise InputError(
                f"{parts[0].column!r} has {len(classes.names):,} classes, and the limit is "
                f"{MOST_CLASSES:,}. Check --label-column, or pass --task regression."
            )
        schema = roles.targets.model_copy(update={"aliases": classes.aliases})
        return cls(roles.task, classes.names, schema), layer if classes.are_the_models else None

    @classmethod
    def reader(cls, source: FeatureSource, settings: Any) -> FeatureSource:
        return reader_for(source, settings)

    @classmethod
    def table_strata(cls, roles: ColumnRoles, table: Table) -> list[str]:
        return [normalise_name(each) for each in _labels(roles, table).complete()]

    @property
    def names(self) -> list[str]:
        """Of every target. The last stands for any label that the model cannot give."""
        return [*self.labels, NO_CLASS]

    def label_columns(self, table: Table, given: Sequence[str], inputs: Sequence[str]) -> list[str]:
        return self.schema.class_columns(table, given, inputs)

    def read_targets(self, table: Table, columns: list[str], label_map: dict[str, str]) -> Array:
        return self.schema.read_classes(table, columns, self.labels, label_map)

    def identify(self, targets: Array) -> list[str]:
        names = list(map(normalise_name, self.names))
        return [names[index] for index in targets.tolist()]

    def row_scores(self, prediction: ClassPrediction, labels: Array | None, rules: Rules) -> Frame:
        decided, log_probs = self.decided(prediction, rules), prediction.log_probs
        inside = decided.get("prediction_set")
        sizes = {} if inside is None else {"set_size": inside.sum(dim=1)}
        if labels is None:
            return as_frame({name: decided[name] for name in ("prediction", "confidence")} | sizes)
        targets = decided["prediction"].new_tensor(labels)
        scores = classification.row_scores(_padded(log_probs), targets, decided["prediction"])
        if rules.positive is not None:
            scores["positive_score"] = prediction.log_odds(rules.positive)
            scores["is_positive"] = targets == rules.positive
            scores["called_positive"] = decided["prediction"] == rules.positive
        elif len(self.labels) <= MOST_RANKED_CLASSES:
            scores["probabilities"] = log_probs.exp().float()
        if inside is not None:
            scores["covered"] = pad(inside, (0, 1)).gather(1, targets[:, None])[:, 0]
        return as_frame(scores | sizes)

    def totals(self, prediction: ClassPrediction, targets: Array) -> Frame:
        probabilities = _padded(prediction.log_probs).exp()
        labels = torch.tensor(targets, device=probabilities.device)
        return {"class_bins": classwise_sums(probabilities, labels)[:-BINS]}

    def suspects(self, prediction: ClassPrediction, targets: Array) -> dict[str, Any]:
        chances, names = as_array(prediction.log_probs.exp()), np.array(self.labels, dtype=object)
        row = np.flatnonzero(chances.argmax(axis=1) != targets)
        return {
            "row": row,
            "label": names[targets[row]],
            "chance": chances[row, targets[row]],
            "suggested": names[chances[row].argmax(axis=1)],
            "confidence": chances[row].max(axis=1),
        }

    def decided(self, prediction: ClassPrediction, rules: Rules) -> dict[str, Tensor]:
        log_probs = ranked = prediction.log_probs
        if rules.threshold is not None and rules.positive is not None:
            is_called = prediction.log_odds(rules.positive) >= rules.threshold
            is_positive = torch.arange(len(self.labels), device=ranked.device) == rules.positive
            ranked = log_probs.where(is_called[:, None] == is_positive, -torch.inf)
        top, predicted = ranked.max(dim=1)
        found = {"prediction": predicted, "confidence": top.exp()}
        if rules.quantile is not None:
            inside = prediction_sets(prediction, rules.quantile, rules.known)
            if rules.lenient is not None and rules.flagged is not None:
                wider = outlier_sets(prediction, rules.lenient, rules.known)
                inside = inside | (wider & rules.flagged[:, None])
            found["prediction_set"] = inside | (ranked == top[:, None])
        if rules.abstain_below is not None:
            found["abstain"] = rules.abstains(found["confidence"])
        return found

    def columns(self, prediction: ClassPrediction, rules: Rules, outliers: Frame) -> dict[str, Any]:
        labels, probabilities = np.array(self.labels, object), as_array(prediction.log_probs.exp())
        decided = as_frame(self.decided(prediction, rules))
        if (inside := decided.pop("prediction_set", None)) is not None:
            outliers = outliers | {"prediction_set": named_sets(self.labels, inside, probabilities)}
        return {
            "prediction": labels[decided.pop("prediction")],
            "confidence": decided.pop("confidence"),
            "probabilities": probabilities,
            "aleatoric": as_array(prediction.aleatoric, like=prediction.log_probs[:, 0]),
            "epistemic": as_array(prediction.epistemic, like=prediction.log_probs[:, 0]),
            **outliers,
            **decided,
        }

    def outputs(self, prediction: ClassPrediction) -> dict[str, Tensor]:
        return {"probabilities": prediction.log_probs.exp()}

    def attack_loss(self, prediction: ClassPrediction, targets: Tensor) -> Tensor:
        """The log-odds against the label: unlike NLL, it has a slope on confident rows."""
        log_probs, places = _padded(prediction.log_probs), targets[:, None]
        others = log_probs.scatter(1, places, -torch.inf)[:, :-1]
        return (others.logsumexp(dim=1) - log_probs.gather(1, places)[:, 0]).sum()

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        return classification.statistics(frame) | ranking.statistics(frame)

    def slices(self, scored: Scored, seed: int) -> dict[tuple[str, ...], Summary]:
        note_absent_classes(scored.frames["fitted"]["label"], self.labels, "test")
        found = scored.by_model(lambda x: classification.per_class(x, self.labels, scored.groups))
        return {("class",): Summary(found, {})}

    def curves(self, scored: Scored) -> dict[str, Any]:
        ranked = {model: x for model, x in scored.by_model(_ranking_curves).items() if x}
        return scored.confidence_curves() | {"ranking": ranked}

    def tallies(self, scored: Scored) -> dict[str, Any]:
        frame, size = scored.frames["fitted"], len(self.names)
        counts, wrong = np.bincount(frame["label"]), ~frame["correct"]
        pairs, rows = np.unique(
            frame["label"][wrong] * size + frame["prediction"][wrong], return_counts=True
        )
        return {
            "commonest_class": {
                "name": self.names[counts.argmax()],
                "share": float(counts.max() / counts.sum()),
            },
            **({"unknown_labels": int(counts[-1])} if len(counts) == size else {}),
            "confusions": [
                {
                    "label": self.names[pairs[at] // size],
                    "prediction": self.labels[pairs[at] % size],
                    "rows": int(rows[at]),
                    "share_of_label": float(rows[at] / counts[pairs[at] // size]),
                }
                for at in np.argsort(-rows, kind="stable")[:SHOWN_CONFUSIONS]
            ],
        }

    @classmethod
    def findings(cls, report: Report) -> Iterator[str]:
        commonest, accuracy = report["commonest_class"], report["models"]["fitted"]["accuracy"]
        yield (
            f"Accuracy is {percent(accuracy['value'], 1)}; always answering "
            f"{commonest['name']!r} would give {percent(commonest['share'], 1)}."
        )
        if count := report.get("unknown_labels"):
            yield f"{count:,} rows have none of its classes. Each is an error, and 21 nats of NLL."

    def gallery(self, scored: Scored) -> Gallery:
        frame = scored.frames["fitted"]
        return mistakes(frame["confidence"], ~frame["correct"])

    def facts(self, rows: Rows, scored: Scored, row: int) -> Facts:
        frame = scored.frames["fitted"]
        label, confidence = self.labels[frame["prediction"][row]], frame["confidence"][row]
        said = ("said", f"{label}, {percent(confidence, 1)}")
        return [said] if rows.targets is None else [said, ("label", self.names[rows.targets[row]])]


def _padded(log_probs: Tensor) -> Tensor:
    """Add a column for `NO_CLASS`, which costs as much NLL as a logged probability of 0 does."""
    return pad(log_probs, (0, 1), value=math.log(LEAST_PROBABILITY))


def _ranking_curves(frame: Frame) -> dict[str, dict[str, Array]]:
    """Without a positive class, every pair of a row and a class is pooled."""
    if "positive_score" in frame:
        scores, positive = frame["positive_score"], frame["is_positive"]
    elif "probabilities" in frame:
        scores = frame["probabilities"].ravel()
        positive = (frame["label"][:, None] == np.arange(frame["probabilities"].shape[1])).ravel()
    else:
        return {}
    return ranking.curves(scores, positive) if 0 < positive.sum() < len(positive) else {}


def _labels(roles: ColumnRoles, table: Table) -> Labels:
    columns = roles.targets.class_columns(table, [], roles.inputs)
    return Labels.of(table, columns, roles.targets.label_map)


def _own_classifier(own: OwnHead | None) -> tuple[Linear | None, list[str] | None]:
    if own is None:
        return None, None
    if own.problem == "regression" or (
        own.problem == "multi_label_classification" and len(own.bias) > 1
    ):
        warn(f"The model's own head is for {own.problem.replace('_', ' ')}, so it is not used.")
        return None, None
    if len(own.bias) > 1:
        return Linear(weight=own.weight, bias=own.bias), distinct_names(own.labels)
    note("The model's one logit z is read as the pair (0, z).")
    weight, bias = (torch.cat([torch.zeros_like(each), each]) for each in (own.weight, own.bias))
    return Linear(weight=weight, bias=bias), ["LABEL_0", "LABEL_1"]
