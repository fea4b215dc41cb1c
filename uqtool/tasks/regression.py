"""One or several numbers for each row."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.spec import OwnHead
from uqtool.data.rows import Rows
from uqtool.data.schema import read_targets
from uqtool.data.table import Table
from uqtool.decisions.policy import Rules
from uqtool.heads.base import Linear
from uqtool.heads.predictions import NumberPrediction, as_array, as_frame
from uqtool.messages import listing, note, warn
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.summary import Summary
from uqtool.sampling import strata_of_numbers
from uqtool.tasks.base import ONE_TARGET, Task
from uqtool.tasks.columns import ColumnRoles
from uqtool.tasks.results import Facts, Gallery, Scored, mistakes

SCATTERED_ROWS = 400
SCATTERED_TARGETS = 4
FEWEST_AMOUNTS = 30  # rows, to show that a target is never negative
OFTEN_ZERO = 0.1
UNLIKELY = 0.01  # the chance of a suspect number, so far out on either side


class Regression(Task):
    problem = "regression"
    traits = frozenset(ONE_TARGET)

    @classmethod
    def describe(
        cls, roles: ColumnRoles, fitting: list[Table], test: Table, own: OwnHead | None
    ) -> tuple[Self, Linear | None]:
        names = roles.targets.columns
        seen = np.concatenate([read_targets(t, roles.label_columns(t)) for t in fitting or [test]])
        amounts = (seen.min(axis=0) >= 0) & (len(seen) >= FEWEST_AMOUNTS)
        found = {
            "never_negative": np.array(names)[amounts].tolist(),
            "often_zero": bool(((seen == 0).mean(axis=0) >= OFTEN_ZERO).any()),
        }
        task = cls(roles.task, names, roles.targets.model_copy(update=found))
        if own and own.may_regress and len(own.bias) == len(names):
            return task, Linear(weight=own.weight, bias=own.bias)
        if own:
            (warn if own.may_regress or len(own.bias) == len(names) else note)(
                f"The model's own head, of {len(own.bias)} outputs, is not used: it is no "
                f"regression on {listing(names)}."
            )
        return task, None

    @property
    def primary(self) -> str:
        """A spike on a value that many rows share wins any contest of NLL."""
        return "crps" if self.schema.often_zero else "nll"

    @classmethod
    def table_strata(cls, roles: ColumnRoles, table: Table) -> Array:
        return strata_of_numbers(read_targets(table, roles.label_columns(table))[:, 0])

    def read_targets(self, table: Table, columns: list[str], label_map: dict[str, str]) -> Array:
        return read_targets(table, columns)

    def strata(self, targets: Array) -> Array:
        return strata_of_numbers(targets[:, 0])

    def row_scores(self, prediction: NumberPrediction, truth: Array | None, rules: Rules) -> Frame:
        if truth is None:
            return {}
        (low, high), mean = self._interval(prediction, rules), self._floored(prediction.mean)
        targets = mean.new_tensor(truth)
        scores = {
            "mean": mean,
            "low": low,
            "error": mean - targets,
            "nll": prediction.nll(targets),
            "crps": prediction.crps(targets),
            "cdf": prediction.cdf(targets),
            "covered": (low <= targets) & (targets <= high),
            "interval_width": high - low,
        }
        return as_frame(scores)

    def suspects(self, prediction: NumberPrediction, targets: Array) -> dict[str, Any]:
        below = as_array(prediction.cdf(prediction.mean.new_tensor(targets)))
        tails = 2 * np.minimum(below, 1 - below)
        row = np.flatnonzero(tails.min(axis=1) < UNLIKELY)
        worst = row, tails[row].argmin(axis=1)
        return {
            "row": row,
            "target": np.array(self.labels, dtype=object)[worst[1]],
            "label": targets[worst],
            "chance": tails[worst],
            "suggested": as_array(prediction.mean)[worst],
        }

    def columns(self, prediction: NumberPrediction, rules: Rules, outliers: Frame) -> Frame:
        low, high = self._interval(prediction, rules)
        doubts = {"aleatoric": prediction.aleatoric, "epistemic": prediction.epistemic}
        parts = {**self.outputs(prediction), "low": low, "high": high, **doubts}
        return {
            name if len(self.labels) == 1 else f"{name}.{target}": column
            for name, values in parts.items()
            for target, column in zip(self.labels, as_array(values, like=low).T, strict=True)
        } | outliers

    def outputs(self, prediction: NumberPrediction) -> dict[str, Tensor]:
        return {"mean": self._floored(prediction.mean), "std": prediction.std}

    def decided(self, prediction: NumberPrediction, rules: Rules) -> dict[str, Tensor]:
        return dict(zip(("low", "high"), self._interval(prediction, rules), strict=True))

    def attack_loss(self, prediction: NumberPrediction, targets: Tensor) -> Tensor:
        return (prediction.mean - targets).abs().sum()

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        return {
            "rmse": Statistic(frame["error"] ** 2, lambda means: np.sqrt(means).mean(axis=-1)),
            "nll": Statistic.mean(frame["nll"]),
            "crps": Statistic.mean(frame["crps"]),
            "coverage": Statistic.share(frame["covered"]),
            "interval_width": Statistic.mean(frame["interval_width"]),
        }

    def slices(self, scored: Scored, seed: int) -> dict[tuple[str, ...], Summary]:
        if len(self.labels) == 1:
            return {}
        columns = ("error", "nll", "crps", "covered", "interval_width")
        return {
            ("target", name): scored.summarised(columns, [index], self.statistics, seed)
            for index, name in enumerate(self.labels)
        }

    def curves(self, scored: Scored) -> dict[str, Any]:
        frame = scored.frames["fitted"]
        rows = slice(None, None, -(-len(frame["mean"]) // SCATTERED_ROWS))
        return {
            "central_coverage": scored.by_model(lambda each: _central_coverage(each["cdf"])),
            "scatter": {
                target: {
                    "actual": (frame["mean"] - frame["error"])[rows, index],
                    "mean": frame["mean"][rows, index],
                    "low": frame["low"][rows, index],
                    "high": (frame["low"] + frame["interval_width"])[rows, index],
                    "covered": frame["covered"][rows, index],
                }
                for index, target in enumerate(self.labels[:SCATTERED_TARGETS])
            },
        }

    def gallery(self, scored: Scored) -> Gallery:
        nll = scored.frames["fitted"]["nll"].sum(axis=1)
        return mistakes(nll, np.full(len(nll), True))

    def facts(self, rows: Rows, scored: Scored, row: int) -> Facts:
        if rows.targets is None:
            return []
        frame = scored.frames["fitted"]
        index = int(frame["nll"][row].argmax())
        mean, low, width = (frame[key][row, index] for key in ("mean", "low", "interval_width"))
        said = f"{mean:.4g} ({low:.4g} to {low + width:.4g})"
        return [("said", said), (self.labels[index], f"{rows.targets[row, index]:.4g}")]

    def _interval(self, prediction: NumberPrediction, rules: Rules) -> tuple[Tensor, Tensor]:
        if rules.quantile is None:
            low, high = prediction.interval(rules.coverage)
        else:
            low, high = prediction.within(rules.quantile)
        if self.schema.often_zero:  # the zeros alone may meet the coverage, and leave no interval
            high = torch.maximum(high, prediction.quantile(rules.coverage))
        return self._floored(low), self._floored(high)

    def _floored(self, values: Tensor) -> Tensor:  # (rows, targets)
        floors = [0 if name in self.schema.never_negative else -torch.inf for name in self.labels]
        return torch.maximum(values, values.new_tensor(floors))


def _central_coverage(cdf: Array) -> Frame:
    """Return the share of targets inside the predicted central interval of each level."""
    levels, needed = np.linspace(0, 1, 51), np.sort(np.abs(2 * cdf.ravel() - 1))
    return {"x": levels, "y": np.searchsorted(needed, levels, side="right") / len(needed)}
