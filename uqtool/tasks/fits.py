"""What a task's fit is given and gives back, and the fit of `--head` with its baselines."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.depths import Tap
from uqtool.backbones.features import Features
from uqtool.data.inputs import Inputs
from uqtool.errors import InputError
from uqtool.heads.base import Fit, FitData, Fitter, Frozen
from uqtool.heads.baselines import PointEstimate, fit_baselines, point_estimate
from uqtool.heads.binary.fit import BinaryFit, best_of
from uqtool.heads.binary.head import BinaryHead, BinaryPrediction
from uqtool.heads.core.folds import held_out_rows, make_folds, unless_beaten
from uqtool.heads.depth.head import AnyHead, VotedHead
from uqtool.heads.pool.votes import with_votes
from uqtool.heads.predictions import ClassPrediction, as_array
from uqtool.heads.trees.baseline import fit_boosted, suits_trees
from uqtool.metrics.estimates import Array
from uqtool.sampling import Relations

HeadMethod = Fitter | Literal["original", "temperature"]  # a baseline's name takes that baseline


@dataclass(frozen=True, kw_only=True)
class FitInputs:
    data: FitData  # of whole rows; its targets are constant unless each row has a class or numbers
    inputs: Inputs
    features: Features
    targets: Array  # as the task read them
    taps: Sequence[Tap]  # at which the features have depths
    names: Callable[[], Features | None]  # of the labels, read as texts
    method: HeadMethod
    may_keep_baseline: bool  # the user did not ask for this very head

    def by_unit(self, targets: Array, features: Features | None = None) -> tuple[FitData, Tensor]:
        """Return data with a row for each unit, and the held-out rows, whose units share a fold."""
        found, device = features or self.features, self.data.features.device
        folds = make_folds(self.data)
        assert found.units is not None

        def places(rows: Tensor) -> Tensor:
            return torch.from_numpy(found.places(as_array(rows))).to(device)

        data = replace(
            self.data,
            features=found.units.to(device),
            layers={},
            targets=torch.from_numpy(targets).to(device),
            relations=Relations(np.repeat(as_array(self.data.groups()), found.counts)),
            folds=tuple((places(each.train), places(each.held_out)) for each in folds),
        )
        return data, held_out_rows(folds)


@dataclass(frozen=True, kw_only=True)
class TaskFit(Fit):
    head: Any
    held_out: Any  # what the task's `predict` would give for the held-out rows
    baselines: Mapping[str, Frozen]  # `original`, `temperature` and, for a table, `boosted`
    classifier: PointEstimate | None = None  # the linear one, for the energy score


def fit_with_baselines(given: FitInputs, labels: list[str], metric: str) -> TaskFit:
    refuse_constant_targets(given.targets, labels)
    data, method = given.data, given.method
    if suits_trees(data):
        data = replace(data, boosted=fit_boosted(data))
    fit = None if isinstance(method, str) else method(data)  # first, as it may be refused
    if fit is not None and "depths" not in fit.details:  # which have had their votes
        votes, fit = with_votes(data, fit)
        if votes is not None:
            fit = replace(fit, head=VotedHead(last=AnyHead.of(fit.head), votes=votes))
    point = point_estimate(data)
    original, scaled = fit_baselines(data, point)
    if fit is None and method == "original":
        held_out = ClassPrediction.from_logits(point.held_out)
        fit = Fit(head=original, held_out_rows=point.held_out_rows, held_out=held_out)
    elif fit is None:
        fit = scaled
    elif given.may_keep_baseline:
        fit = unless_beaten(data, fit, scaled, metric)
    baselines = {"original": original, "temperature": scaled.head}
    baselines |= {} if data.boosted is None else {"boosted": data.boosted.fit.head}
    return TaskFit(**vars(fit), baselines=baselines, classifier=point if data.classifies else None)


def binary_fit(baseline: BinaryFit, candidates: Sequence[BinaryFit], rows: Tensor) -> TaskFit:
    """Return the best of these fits, which all held out the `rows`."""
    best, scaled = best_of(baseline, candidates), baseline.head()
    original = BinaryHead.of(
        centre=scaled.centre, coordinates=scaled.coordinates, posterior=scaled.posterior
    )
    return TaskFit(
        head=best.head(),
        held_out_rows=rows,
        held_out=BinaryPrediction(best.logits, torch.ones_like(best.logits)),
        details=best.details,
        baselines={"original": original, "temperature": scaled},
    )


def refuse_constant_targets(targets: Any, labels: list[str]) -> None:
    if targets.ndim == 1 and len(np.unique(targets)) < 2:
        raise InputError(
            f"Every fitting row has the class {labels[targets[0]]!r}. Give rows of at least two "
            "classes, or check --label-column and --max-rows."
        )
    if targets.ndim == 2 and (constant := np.ptp(targets, axis=0) == 0).any():
        raise InputError(
            f"The target {labels[constant.argmax()]!r} is the same in every fitting row. "
            "Check --label-column."
        )
