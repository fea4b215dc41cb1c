"""From a checkpoint's settings and held-out rows to the rules that make its decisions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from scipy.special import expit
from torch import Tensor

from uqtool.data.labels import ClassFinder, usual_positive
from uqtool.data.names import normalise_name
from uqtool.data.rows import read_segments
from uqtool.data.table import Table
from uqtool.decisions.held_out import UNFOUND, HeldOut, rows_needed
from uqtool.decisions.reference import Reference, required
from uqtool.decisions.selection import LEAST_USEFUL, RiskController, fewest_rows, highest_safe_score
from uqtool.decisions.window import Widening
from uqtool.errors import InputError
from uqtool.heads.predictions import as_array, optional_array
from uqtool.messages import listing, note, warn
from uqtool.metrics.estimates import Array, Groups, some
from uqtool.options.values import TARGETS, OodScore, flag

BY_CLASS = "class"
SHOWN_ERRORS, SHOWN_CLASS_ERRORS = (0.02, 0.05, 0.1, 0.2), (0.01, 0.02, 0.05, 0.1)
OUTLIER_MISSES = 0.1  # an outlier's set may miss this share of what another's may
SUREST = 25.0  # in log-odds
TIE = 1e-4  # in log-odds; stored and new scores differ by their rounding
ROUNDING = 1e-9  # must not part tied rows
NO_HELP = "More labels would not help"


class UnreachableTargetError(InputError):
    """The rows miss a target, and are not merely too few to promise it."""


class Decisions(BaseModel, extra="forbid", frozen=True):
    coverage: float = 0.9
    target_error: float | None = None
    ood_score: OodScore = "combined"
    coverage_by: str | None = None  # BY_CLASS, or a column
    segments: list[str] = []  # that column's values
    positive: str | None = None
    target_recall: float | None = None
    target_precision: float | None = None
    miss_cost: float | None = None

    @property
    def coverage_column(self) -> str | None:
        return None if self.coverage_by == BY_CLASS else self.coverage_by

    @property
    def sets_threshold(self) -> bool:
        return bool(self.target_recall or self.target_precision or self.miss_cost)

    def overridden(self, options: Any) -> "Decisions":
        """A target takes the place of a stored one of any kind."""
        given = {name: getattr(options, name, None) for name in type(self).model_fields}
        given = {name: value for name, value in given.items() if value is not None}
        cleared = dict.fromkeys(TARGETS if given.keys() & TARGETS else ())
        return self.model_copy(update=cleared | given)


class Rules(NamedTuple):
    """How a prediction becomes a decision. A baseline has only the coverage and `positive`."""

    coverage: float
    quantile: Tensor | None = None  # of the conformal scores; may differ by class or by row
    abstain_below: float | None = None
    known: Tensor | None = None  # (classes,): those that a set may hold, if not all
    target_error: float | None = None
    positive: int | None = None
    threshold: float | None = None  # the log-odds from which a row is called positive
    lenient: Tensor | None = None  # the quantile for outliers
    flagged: Tensor | None = None  # (rows,): the outliers

    def for_rows(self, flagged: Tensor | None, segments: Tensor | None) -> "Rules":
        """Also moves the tensors to the rows' device, as a loaded model may have moved."""
        if flagged is None or self.quantile is None:
            return self._replace(flagged=flagged)
        tensors = {
            k: x.to(flagged.device) for k, x in self._asdict().items() if isinstance(x, Tensor)
        }
        if self.quantile.ndim == 2:  # the last is the widest
            places = -1 if segments is None else segments.to(flagged.device)
            tensors["quantile"] = tensors["quantile"][places]
        return self._replace(**tensors, flagged=flagged)  # type: ignore[arg-type]

    def abstains(self, confidence: Tensor, rows: Any = slice(None)) -> Tensor:
        """Mark the claims that are withheld. `rows` are theirs, unless each row has one."""
        assert self.abstain_below is not None and self.flagged is not None
        return ~(confidence >= self.abstain_below) | self.flagged[rows]


@dataclass(frozen=True)
class Policy:
    decisions: Decisions
    labels: Sequence[str]
    classifies: bool
    held_out: HeldOut | None  # a plain model has none
    reference: Reference | None
    shift: Tensor | None = None  # (classes,): the log of a new class mix over the assumed one
    widening: Widening | None = None  # after an update

    @cached_property
    def rules(self) -> Rules:
        """Raises an InputError for a guarantee that the held-out rows cannot give."""
        decisions, held_out = self.decisions, self.held_out
        if held_out is None:
            for name in ("target_error", "target_recall", "target_precision", "coverage_by"):
                if getattr(decisions, name):
                    raise InputError(f"{flag(name)} needs a fitted head. Run `uqtool fit-head`.")
            return self.baseline
        lenient = None
        if self.classifies:
            wider = 1 - OUTLIER_MISSES * (1 - decisions.coverage)
            lenient = held_out.quantile(min(wider, held_out.rows / (held_out.rows + 1) - ROUNDING))
        quantile = self._quantile(held_out) + ROUNDING if len(held_out.nonconformity) else None
        if quantile is not None and self.widening is not None:
            is_overall = decisions.coverage_by is None and self.shift is None
            quantile = quantile * self.widening.factor(decisions.coverage, is_overall=is_overall)
        return self.baseline._replace(
            quantile=quantile,
            abstain_below=decisions.target_error and self.abstention[decisions.target_error],
            known=held_out.known,
            target_error=decisions.target_error,
            lenient=lenient,
        )

    @cached_property
    def baseline(self) -> Rules:
        """The baselines call a row positive from the same probability, so that figures compare."""
        return Rules(self.decisions.coverage, positive=self.positive, threshold=self._threshold())

    @cached_property
    def positive(self) -> int | None:
        if not self.classifies:
            return None
        if (name := self.decisions.positive) is not None:
            return find_class(name, self.labels)
        usual = usual_positive(self.labels)
        return None if len(self.labels) != 2 else 1 if usual is None else usual

    @cached_property
    def abstention(self) -> dict[float, float]:
        """The least confidence to answer with, by target error; infinite where none is safe."""
        if self.held_out is None or self.held_out.correct is None or self.decisions.sets_threshold:
            return {}
        shown = SHOWN_CLASS_ERRORS if self.classifies else SHOWN_ERRORS
        targets = sorted({*shown, *filter(None, [self.decisions.target_error])})
        if (answers := self.answers) is None:
            return dict.fromkeys(targets, math.inf)
        return {each: answers.lowest_safe_score(each) * (1 - ROUNDING) for each in targets}

    @cached_property
    def answers(self) -> RiskController | None:
        assert self.held_out is not None
        return self.held_out.ranking(self.decisions.ood_score)

    def segments_of(self, tables: Sequence[Table]) -> Tensor | None:
        """Return each row's place among the values of --coverage-by; a new value comes last."""
        if (column := self.decisions.coverage_column) is None:
            return None
        if not (tables and all(table.find(column) for table in tables)):
            raise InputError(
                f"This model has --coverage-by {column}, and the rows have no such column. Add it."
            )
        values = read_segments(tables, column, "--coverage-by")
        places = {normalise_name(name): place for place, name in enumerate(self.decisions.segments)}
        found = {value: places.get(normalise_name(value), len(places)) for value in set(values)}
        if new := sorted(value for value, place in found.items() if place == len(places)):
            note(
                f"Rows with a new or rare {column} get the widest sets, and their coverage is not "
                "guaranteed.",
                cells=f"They have {column} {listing(new, 4)}.",
            )
        return torch.tensor([found[value] for value in values])

    def described(self, fit_rows: int | None) -> dict[str, Any]:
        """Return the settings and the thresholds, as a report holds them."""
        found = self.decisions.model_dump(exclude={"segments"})
        if self.positive is not None:
            found["positive"] = self.labels[self.positive]
        if self.rules.threshold is not None:
            found["threshold"] = float(expit(self.rules.threshold))
        if self.held_out is not None:
            found["held_out_rows"] = self.held_out.rows
        for target, least in self.abstention.items():
            entry = {"target_error": target, "threshold": least if least < math.inf else None}
            if least == math.inf and (answers := self.answers) is not None:
                growth = answers.growth_needed(target, LEAST_USEFUL)
                rows = fit_rows or found["held_out_rows"]
                entry["labels_needed"] = growth and _about(growth * rows)
                if target == self.decisions.target_error:
                    found["lowest_target_error"] = answers.lowest_promise(LEAST_USEFUL)
            found.setdefault("abstention", []).append(entry)
        return found

    def refuse_unmet(self, fit_rows: int | None) -> None:
        if unmet := unmet_target(found := self.described(fit_rows)):
            is_reachable = _target_entry(found).get("labels_needed")
            raise (InputError if is_reachable else UnreachableTargetError)(unmet)

    def _quantile(self, held_out: HeldOut) -> Tensor:
        """Return one for all rows, one for each class, or a row of them for each segment."""
        coverage, column = self.decisions.coverage, self.decisions.coverage_column
        if (overall := held_out.quantile(coverage)) is None:
            raise InputError(
                f"--coverage {coverage:g} needs {rows_needed(coverage)} held-out rows with labels, "
                f"and there are {len(set(held_out.rows_of('truth')))}. Lower it, or label more."
            )
        if (overall == UNFOUND).any():
            raise UnreachableTargetError(
                f"--coverage {coverage:g} is out of reach: the model itself misses so much that at "
                f"most {held_out.ceiling():.2f} can be promised. Lower it."
            )
        if self.decisions.coverage_by is None:
            return overall
        if (stored := held_out.segments if column else held_out.labels) is None:
            raise InputError("--coverage-by needs what this checkpoint lacks. Fit again with it.")
        keys = as_array(stored)[held_out.rows_of("truth") if column else slice(None)]
        names = [*self.decisions.segments, None] if column else self.labels
        found = [held_out.quantile(coverage, keys == key) for key in range(len(names))]
        if few := [name for name, each in zip(names, found, strict=True) if name and each is None]:
            effect = "their coverage is not promised" if column else "every set holds them"
            warn(
                f"--coverage-by needs {rows_needed(coverage)} held-out rows of each kind, and "
                f"{len(few)} have fewer, so {effect}. Label more of them.",
                cells=f"They are {listing(few, 5)}.",
            )
        widest = torch.stack([overall, *(each for each in found if each is not None)]).amax(dim=0)
        fallback = widest if column else torch.full_like(overall, torch.inf)
        table = torch.stack([fallback if each is None else each for each in found])
        return table if column else table[:, 0]

    def _log_odds(self, positive: int) -> tuple[Array, Array, Groups]:
        """Return held-out rows' log-odds of the class, whether they have it, and their groups.

        The reference may be a sample, but each row's NLL is kept. That gives the odds of its own
        class, which are all that a recall needs, and of two classes the other's too.
        """
        reference = required(self.reference, "A recall or a precision")
        if self.decisions.target_precision and len(self.labels) > 2:
            prediction, kept = reference.thinned(self.shift)
            scores, labels = as_array(prediction.log_odds(positive)), as_array(reference.labels)
            return scores, labels[kept] == positive, some(optional_array(reference.groups), kept)
        assert self.held_out is not None
        nll = as_array(self.held_out.nonconformity)[:, 0].clip(min=1e-300)
        own = -nll - np.log(-np.expm1(-nll))
        is_positive = as_array(self.held_out.labels) == positive
        # Past this, an NLL has too few digits left to tell the odds.
        scores = np.where(is_positive, own.clip(max=SUREST), -own)
        return scores, is_positive, optional_array(self.held_out.groups)

    def _threshold(self) -> float | None:
        """Return the log-odds from which a row is called positive, if the settings move it."""
        decisions = self.decisions
        if not decisions.sets_threshold:
            return None
        if self.positive is None:
            raise InputError("A recall, a precision or a cost is for one class. Pass --positive.")
        if decisions.miss_cost:
            return -math.log(decisions.miss_cost)
        scores, is_positive, groups = self._log_odds(self.positive)
        count, name = int(is_positive.sum()), self.labels[self.positive]
        if decisions.target_recall:
            recall = decisions.target_recall
            found = highest_safe_score(scores[is_positive], recall, some(groups, is_positive))
            if found is None:
                raise too_few_positives("--target-recall", recall, name, count, len(scores))
            return found - TIE
        assert decisions.target_precision
        ranking = RiskController(scores, ~is_positive, expit(-scores), groups)
        error, useful = 1 - decisions.target_precision, LEAST_USEFUL * count / len(scores)
        if (found := ranking.lowest_safe_score(error)) < math.inf:
            return found - TIE
        growth = ranking.growth_needed(error, useful)
        more = (
            f"It would take about {_about(growth * len(scores)):,} held-out labels"
            if growth
            else f"{NO_HELP}, as even its surest alarms are too often false"
        )
        raise (InputError if growth else UnreachableTargetError)(
            f"--target-precision {decisions.target_precision:g} cannot be promised for {name!r} "
            f"from {len(scores):,} held-out rows. {more}. These rows can promise about "
            f"{1 - ranking.lowest_promise(useful):.2f}."
        )


def unmet_target(decisions: Mapping[str, Any]) -> str | None:
    """Say what it would take, if --target-error cannot be promised."""
    target, entry = decisions.get("target_error"), _target_entry(decisions)
    if not entry or entry["threshold"] is not None:
        return None
    more = f"{NO_HELP}, as even its surest rows err too often."
    if entry.get("labels_needed"):
        more = f"It would take about {entry['labels_needed']:,} labels."
    lowest = decisions.get("lowest_target_error", 1)
    instead = f" These can promise --target-error {lowest:g}." if lowest < 0.5 else ""
    return (
        f"--target-error {target:g} cannot be promised from {decisions['held_out_rows']:,} "
        f"held-out rows: every row would abstain. {more}{instead}"
    )


def _target_entry(decisions: Mapping[str, Any]) -> Mapping[str, Any]:
    entries, target = decisions.get("abstention", ()), decisions.get("target_error")
    return next((each for each in entries if each["target_error"] == target), {})


def find_class(name: str, labels: Sequence[str]) -> int:
    if (index := ClassFinder(labels, {})(name)) is None:
        raise InputError(f"--positive {name} is no class. Use one of: {listing(labels, 20)}.")
    return index


def too_few_positives(option: str, target: float, name: str, count: int, rows: int) -> InputError:
    needed = fewest_rows(1 - target)
    return InputError(
        f"{option} {target:g} needs at least {needed} unrelated rows of {name!r} to be promised, "
        f"and there are {count}. At this share of them, that is about "
        f"{_about(max(needed / max(count, 1), 1.25) * rows):,} labels. Label more, or lower it."
    )


def _about(count: float) -> int:
    """Round up to two digits."""
    unit = 10 ** max(0, math.floor(math.log10(count)) - 1)
    return math.ceil(count / unit) * unit
