"""Which of a query's passages are relevant, and which to keep for a recall."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from uqtool.backbones.features import Features
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.units import architecture_of
from uqtool.data.guessing import first_named
from uqtool.data.inputs import Inputs
from uqtool.data.labels import parse_label_map
from uqtool.data.lists import holds_lists, read_cells
from uqtool.data.readers.objects import table_in_memory
from uqtool.data.rows import Rows
from uqtool.data.schema import InputSchema
from uqtool.data.table import Table
from uqtool.decisions.held_out import Truths
from uqtool.decisions.policy import Rules
from uqtool.errors import InputError
from uqtool.messages import note, percent
from uqtool.metrics import ranking
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.tasks.base import Trait
from uqtool.tasks.columns import ColumnRoles, grouping_of, target_schema
from uqtool.tasks.ranking.reader import STATISTICS, PassageReader
from uqtool.tasks.ranking.rows import (
    LABEL_NAMES,
    QUERY_NAMES,
    by_query,
    find_inputs,
    read_candidates,
    read_grades,
    sides_of,
)
from uqtool.tasks.results import (
    Facts,
    Report,
    Scored,
    Wording,
    fitted_values,
    lists,
    objects,
    reworded,
)
from uqtool.tasks.units import Judged, UnitTask, recall_scores, recall_statistics

SHORTEST_LIST = 5  # of which the statistics tell something
TOP, DEEPEST = 10, 100  # for nDCG, and for the top k
WORDED = reworded(
    nll={"meaning": "Surprise at whether each passage is relevant. Lower is better."},
    ece={"meaning": "The gap between a passage's chance and how often it is relevant."},
    auroc={"meaning": "How often a relevant passage outranks another, over all queries."},
    recall={
        "meaning": "The mean share of a query's relevant candidates that is kept.",
        "rank": "brief",
    },
    precision={"meaning": "The share of the kept passages that are relevant."},
    set_size={"label": "Kept a query", "meaning": "The mean number of passages kept."},
    kept_share={
        "label": "Kept",
        "meaning": "The share of all passages that is kept.",
        "rank": "brief",
    },
    ndcg={
        "label": "nDCG@10",
        "meaning": "How near the top the relevant passages rank.",
        "rank": "headline",
    },
)


class Ranking(UnitTask):
    traits = frozenset[Trait]({"head", "truths", "label names"})
    reader_type, statistics_width = PassageReader, STATISTICS
    unit_name, label_names = "passages", LABEL_NAMES

    @classmethod
    def is_made_for(cls, model: ModelFiles | None) -> bool:
        if model is None or _outputs(model) != 1:
            return False
        return not model.json("config.json").get("problem_type")

    @classmethod
    def recognises(cls, table: Table, model: ModelFiles | None, options: Any) -> bool:
        """Pairs with a score each are a regression, and with a new query each, classes."""
        queries = [*options.input_column[:1], *QUERY_NAMES]
        if not (cls.is_made_for(model) and first_named(table, queries)):
            return False
        try:
            rows = by_query(table, options.input_column)
            labels = first_named(rows, options.label_column or LABEL_NAMES)
            if labels is None:
                return False
            grades = read_grades(rows, labels, parse_label_map(options.label_map))
        except InputError:
            return bool(sides_of(table))
        return sum(map(len, grades)) >= 2 * len(rows)

    @classmethod
    def find_roles(
        cls, name: str, table: Table, model: ModelFiles | None, options: Any
    ) -> ColumnRoles:
        if model is None or _outputs(model) not in (1, 2):
            raise InputError(
                "--task ranking needs a cross-encoder as MODEL, with one or two outputs."
            )
        given = [table.require(each, "--input-column") for each in options.input_column]
        inputs = find_inputs(rows := by_query(table, given), given)
        label = options.label_column[:1] or [first_named(rows, LABEL_NAMES) or "label"]
        labels = [rows.require(label[0], "--label-column")]
        note(
            f"Queries: {inputs[0]}, passages: {inputs[1]} (--input-column), graded by {labels[0]}."
        )
        grouping = grouping_of(rows, options, [*inputs, *labels])
        return ColumnRoles(name, "candidates", inputs, target_schema(labels, options), grouping)

    @classmethod
    def gathered(cls, table: Table, inputs: Sequence[str]) -> Table:
        return by_query(table, inputs)

    def read_inputs(
        self, schema: InputSchema, table: Table, given: Sequence[str], labels: Sequence[str]
    ) -> Inputs:
        table = by_query(table, given or schema.columns)
        items = read_candidates(table, given or schema.columns)
        for column in filter(None, map(table.find, labels)):
            if holds_lists(table, column):
                cells = enumerate(read_cells(table, column))
                fix = f"{column!r} must have one grade for each passage."
                if wrong := [at for at, x in cells if x and len(x) != len(items[at].passages)]:
                    table.refuse(dict.fromkeys(wrong, fix))
        return items

    def inputs_in_memory(self, schema: InputSchema, objects: Sequence[Any]) -> Inputs:
        """Each is a query and a list of its passages."""
        rows = [
            x if isinstance(x, Mapping) else dict(zip(schema.columns, x, strict=False))
            for x in objects
        ]
        return read_candidates(table_in_memory("the inputs", rows), schema.columns)

    def read_targets(self, table: Table, columns: list[str], label_map: dict[str, str]) -> Array:
        return objects(read_grades(table, columns[0], label_map))

    def lacks_context(self, features: Features) -> Tensor:
        assert features.unit_rows is not None
        return features.unit_rows.new_tensor(features.counts)[features.unit_rows] < SHORTEST_LIST

    def graded(self, prediction: Judged, targets: Array) -> Array:
        """One grade stands for all, where a query's passages agreed in it."""
        counts = prediction.features.counts
        return np.concatenate([np.broadcast_to(x, n) for x, n in zip(targets, counts, strict=True)])

    def truths(self, prediction: Judged, targets: Array) -> Truths:
        relevant = self.graded(prediction, targets)
        return Truths(prediction.row[relevant], np.logaddexp(0, -prediction.logits[relevant]))

    def suspects(self, prediction: Judged, targets: Array) -> dict[str, Any]:
        passages = [x for row in range(prediction.rows) for x in prediction.inputs[row].passages]
        found = self.disputed(prediction, targets, passage=passages)
        return found | {"label": np.where(found["label"] == "right", "relevant", "irrelevant")}

    def columns(self, prediction: Judged, rules: Rules, outliers: Frame) -> dict[str, Any]:
        """A file with a line for each passage gets one of each list's items on each."""
        found = {
            "score": prediction.details[:, 0],
            "confidence": prediction.confidence,
            "rank": _ranks(prediction),
            "keep": prediction.kept(rules),
        }
        counts = prediction.features.counts
        return {k: lists(pa.array(x), counts) for k, x in found.items() if x is not None} | outliers

    def row_scores(self, prediction: Judged, targets: Array | None, rules: Rules) -> Frame:
        frame = super().row_scores(prediction, targets, rules)
        if targets is None:
            return frame
        relevant, row, ranks = self.graded(prediction, targets), prediction.row, _ranks(prediction)
        truths = np.bincount(row[relevant], minlength=prediction.rows)
        discounts = np.append(1 / np.log2(np.arange(TOP) + 2), 0)
        gains = np.bincount(row, relevant * discounts[ranks.clip(max=TOP + 1) - 1], prediction.rows)
        frame |= {"ndcg": gains / discounts.cumsum()[truths.clip(1, TOP) - 1], "truths": truths}
        frame["passages"] = prediction.features.counts
        if (kept := prediction.kept(rules)) is not None:
            return frame | recall_scores(kept, relevant, row, truths)
        by_rank = np.zeros((prediction.rows, DEEPEST), dtype=np.int32)
        np.add.at(by_rank, (row[relevant], ranks[relevant].clip(max=DEEPEST) - 1), 1)
        return frame | {"relevant_by_rank": by_rank}

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        found = super().statistics(frame) | recall_statistics(frame)
        found["ndcg"] = ranking.ratio(frame["ndcg"], frame["truths"] > 0)
        if "kept" in frame:
            found["kept_share"] = ranking.ratio(frame["kept"], frame["passages"])
        return found

    def tallies(self, scored: Scored) -> dict[str, Any]:
        """The model's own top k, with the least k that reaches the recall that the head did."""
        ours, theirs = scored.frames["fitted"], scored.frames["original"]
        if "kept" not in ours or not (some := ours["truths"] > 0).any():
            return {}
        shares = theirs["relevant_by_rank"][some].cumsum(axis=1) / ours["truths"][some, None]
        reached = (ours["found"][some] / ours["truths"][some]).mean()
        k = 1 + int((shares.mean(axis=0) < reached - 1e-9).sum())
        kept = ours["passages"].clip(max=k).sum() / ours["passages"].sum()
        return {"top_k": {"k": k, "kept_share": float(kept)}} if k < DEEPEST else {}

    def decoded(self, prediction: Judged) -> list[str]:
        return [" ".join(f"{x:.3f}" for x in prediction.confidence[at]) for at in prediction.spans]

    def facts(self, rows: Rows, scored: Scored, row: int) -> Facts:
        chances = np.array(scored.outputs["fitted"][row].split(), dtype=float)
        at, label = int(chances.argmax()), []
        if rows.targets is not None:
            relevant = np.broadcast_to(rows.targets[row], len(chances))
            at = int(np.abs(relevant - chances).argmax())
            label = [("label", "relevant" if relevant[at] else "irrelevant")]
        inputs: Any = rows.inputs
        return [("passage", inputs[row].passages[at]), ("chance", percent(chances[at], 1)), *label]

    @classmethod
    def wording(cls, figures: Report) -> Wording:
        return Wording(
            WORDED, "passages", original="the raw score", scaling="Platt scaling", coverage="recall"
        )

    @classmethod
    def summary(cls, report: Report) -> str | None:
        figures = fitted_values(report)
        if figures.get("recall") is None:
            return None
        return (
            f"It keeps {percent(figures['kept_share'])} of the passages, and with them "
            f"{percent(figures['recall'])} of a query's relevant ones."
        )

    @classmethod
    def findings(cls, report: Report) -> Iterator[str]:
        if top := report.get("top_k"):
            kept = percent(top["kept_share"])
            yield f"For that recall, the model's own top {top['k']} keeps {kept} of the passages."
        if "recall" in report["models"]["fitted"]:
            yield "Recall is a mean over queries, and counts only what the retriever found."


def _outputs(model: ModelFiles) -> int:
    """Count the scores that it gives a pair of texts. Without label names, transformers has two."""
    if not architecture_of(model).endswith("ForSequenceClassification"):
        return 0
    return len(model.json("config.json").get("id2label") or ()) or 2


def _ranks(prediction: Judged) -> Array:
    """From 1, by confidence within each query. A tie goes to the model's own score."""
    order = np.lexsort((-prediction.details[:, 0], -prediction.logits, prediction.row))
    return 1 + order.argsort() - prediction.row.searchsorted(prediction.row)
