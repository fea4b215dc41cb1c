"""From a checkpoint's settings and held-out rows to the rules that make its decisions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from uqtool.data.labels import ClassFinder, usual_positive
from uqtool.data.rows import read_segments
from uqtool.data.table import Table, plain
from uqtool.decisions.conformal import ConformalScores, rows_needed
from uqtool.decisions.ood import Detector
from uqtool.decisions.reference import Reference
from uqtool.decisions.selection import LEAST_USEFUL, Ranking, fewest_rows, highest_safe_score
from uqtool.errors import InputError
from uqtool.heads.predictions import ClassPrediction
from uqtool.messages import listing, note, warn
from uqtool.metrics.estimates import Array, Groups, some
from uqtool.models.manifest import BY_CLASS, Decisions
from uqtool.options.declare import flag
from uqtool.report.ability import unmet_target
from uqtool.tasks.base import Rules, as_array

SHOWN_TARGET_ERRORS = (0.01, 0.02, 0.05, 0.1)
OUTLIER_MISSES = 0.1  # an outlier's set may miss this share of what another's may
SUREST = 25.0  # in log-odds
TIE = 1e-4  # in log-odds; stored and new scores differ by their rounding


@dataclass(frozen=True)
class Policy:
    decisions: Decisions
    labels: Sequence[str]
    classifies: bool
    conformal: ConformalScores | None
    reference: Reference | None
    detector: Detector | None
    shift: Tensor | None = None  # (classes,): the log of a new class mix over the assumed one

    @cached_property
    def rules(self) -> Rules:
        """Raises an InputError for a promise that the held-out rows cannot make."""
        decisions, conformal = self.decisions, self._held_out[1]
        if decisions.target_error and not self.can_abstain:
            raise InputError("--target-error needs a fitted classifier. Leave it out.")
        for name in ("target_recall", "target_precision", "coverage_by"):
            if getattr(decisions, name) and self.reference is None:
                raise InputError(
                    f"{flag(name)} needs held-out rows that this model does not have. Fit it with "
                    "this version of `uqtool fit-head`."
                )
        rules = self.baseline
        if conformal is None:
            return rules
        lenient = None
        if self.reference is not None and self.classifies:
            rows = len(conformal.nonconformity)
            wider = min(1 - OUTLIER_MISSES * (1 - decisions.coverage), rows / (rows + 1) - 1e-9)
            lenient = conformal.quantile(wider)
        return rules._replace(
            quantile=self._quantile(conformal),
            abstain_below=decisions.target_error and self.abstention[decisions.target_error],
            known=conformal.known,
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

    @property
    def can_abstain(self) -> bool:
        return self.conformal is not None and self.conformal.correct is not None

    @cached_property
    def abstention(self) -> dict[float, float]:
        """The least confidence to answer with, for each target error that reports show."""
        conformal = self._held_out[1]
        if conformal is None or not self.can_abstain or self.decisions.sets_threshold:
            return {}
        return least_confidences(self._answers, SHOWN_TARGET_ERRORS, self.decisions.target_error)

    def segments_of(self, tables: Sequence[Table]) -> Tensor | None:
        """Return each row's place among the values of --coverage-by; a new value comes last."""
        if (column := self.decisions.coverage_column) is None:
            return None
        if not (tables and all(table.find(column) for table in tables)):
            raise InputError(
                f"This model has --coverage-by {column}, and the rows have no such column. Add it."
            )
        values = read_segments(tables, column, "--coverage-by")
        places = {plain(name): place for place, name in enumerate(self.decisions.segments)}
        found = {value: places.get(plain(value), len(places)) for value in set(values)}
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
        if self.conformal is not None:
            found["held_out_rows"] = len(self.conformal.nonconformity)
        if not self.abstention:
            return found
        rows, target = fit_rows or found["held_out_rows"], self.decisions.target_error
        return found | described_abstention(self.abstention, self._answers, target, rows)

    @cached_property
    def _held_out(self) -> tuple[ClassPrediction | None, ConformalScores | None]:
        if self.reference is None or self.reference.log_probs is None:
            return None, self.conformal
        if self.shift is None:
            return ClassPrediction(log_probs=self.reference.log_probs.double()), self.conformal
        assert self.conformal is not None and self.detector is not None
        return self.reference.under(self.shift, self.conformal.known, self.detector.thresholds)

    @cached_property
    def _answers(self) -> Ranking | None:
        scores = self._held_out[1]
        assert scores is not None
        return scores.ranking(self.decisions.ood_score)

    def _quantile(self, conformal: ConformalScores) -> Tensor:
        """Return one for all rows, one for each class, or a row of them for each segment."""
        coverage, overall = self.decisions.coverage, conformal.quantile(self.decisions.coverage)
        if self.decisions.coverage_by is None:
            return overall if self.reference is None else overall + 1e-9
        by_class = self.decisions.coverage_by == BY_CLASS
        keys = conformal.labels if by_class else conformal.segments
        if keys is None:
            raise InputError(
                "--coverage-by class is for classifiers, and a column must be named in the fit."
            )
        names = self.labels if by_class else [*self.decisions.segments, None]
        parts = [conformal.take(keys == key) for key in range(len(names))]
        found = [
            each.quantile(coverage) + 1e-9
            if len(each.nonconformity) >= rows_needed(coverage)
            else None
            for each in parts
        ]
        if few := [name for name, each in zip(names, found, strict=True) if name and each is None]:
            effect = "every set holds them" if by_class else "their coverage is not promised"
            warn(
                f"--coverage-by needs {rows_needed(coverage)} held-out rows of each kind, and "
                f"{len(few)} have fewer, so {effect}. Label more of them.",
                cells=f"They are {listing(few, 5)}.",
            )
        widest = torch.stack([overall, *(each for each in found if each is not None)]).amax(dim=0)
        fallback = torch.full_like(overall, torch.inf) if by_class else widest
        table = torch.stack([fallback if each is None else each for each in found])
        return table[:, 0] if by_class else table

    def _log_odds(self, positive: int) -> tuple[Array, Array, Groups]:
        """Return held-out rows' log-odds of the class, whether they have it, and their groups.

        The reference may be a sample, but each row's NLL is kept. That gives the odds of its own
        class, which are all that a recall needs, and of two classes the other's too.
        """
        (prediction, conformal), reference = self._held_out, self.reference
        assert prediction is not None and conformal is not None and reference is not None
        if self.decisions.target_precision and len(self.labels) > 2:
            rows = reference if self.shift is None else conformal
            scores = as_array(prediction.log_odds(positive))
            return scores, as_array(rows.labels) == positive, _optional(rows.groups)
        nll = as_array(conformal.nonconformity)[:, 0].clip(min=1e-300)
        own, is_positive = -nll - np.log(-np.expm1(-nll)), as_array(conformal.labels) == positive
        # Past this, an NLL has too few digits left to tell the odds.
        scores = np.where(is_positive, own.clip(max=SUREST), -own)
        return scores, is_positive, _optional(conformal.groups)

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
        ranking = Ranking(scores, ~is_positive, expit(-scores), groups)
        error, useful = 1 - decisions.target_precision, LEAST_USEFUL * count / len(scores)
        if (found := ranking.lowest_safe_score(error)) < math.inf:
            return found - TIE
        growth = ranking.growth_needed(error, useful)
        more = (
            f"It would take about {_about(growth * len(scores)):,} held-out labels"
            if growth
            else "More labels would not help, as even its surest alarms are too often false"
        )
        raise InputError(
            f"--target-precision {decisions.target_precision:g} cannot be promised for {name!r} "
            f"from {len(scores):,} held-out rows. {more}. These rows can promise about "
            f"{math.floor(100 * (1 - ranking.lowest_promise(useful))) / 100:g}."
        )


def least_confidences(
    answers: Ranking | None, shown: Sequence[float], wanted: float | None
) -> dict[float, float]:
    """Return the least confidence to answer with, by target error; infinite where none is safe."""
    targets = sorted({*shown, *filter(None, [wanted])})
    if answers is None:
        return dict.fromkeys(targets, math.inf)
    # Rounding must not part tied rows.
    return {each: answers.lowest_safe_score(each) * (1 - 1e-9) for each in targets}


def refuse_unmet(thresholds: dict[str, Any]) -> None:
    """`thresholds` are a predictor's, as a report holds them."""
    if unmet := unmet_target(thresholds):
        raise InputError(unmet)


def described_abstention(
    thresholds: dict[float, float], answers: Ranking | None, wanted: float | None, fit_rows: int
) -> dict[str, Any]:
    """Return each target error's threshold or, where it has none, what it would take."""
    found: dict[str, Any] = {}
    for target, least in thresholds.items():
        entry = {"target_error": target, "threshold": least if least < math.inf else None}
        if least == math.inf and answers is not None:
            growth = answers.growth_needed(target, LEAST_USEFUL)
            entry["labels_needed"] = growth and _about(growth * fit_rows)
            if target == wanted:
                found["lowest_target_error"] = answers.lowest_promise(LEAST_USEFUL)
        found.setdefault("abstention", []).append(entry)
    return found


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


def _optional(values: Tensor | None) -> np.ndarray | None:
    return None if values is None else as_array(values)
