"""Fits one method on one case, scores it on the test rows, and keeps the result on disk."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from benchmarks.heads_cases import Case
from uqtool.decisions.held_out import HeldOut, with_lone_rows
from uqtool.heads.base import Fit, FitData
from uqtool.heads.predictions import ClassPrediction, entropy

ECE_BINS = 15


@dataclass(frozen=True, kw_only=True)
class Result:
    seconds: float  # of CPU, search included
    row_nll: list[float]
    scores: dict[str, float]
    details: dict[str, Any]


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.process_time()
    return work(), time.process_time() - started


@torch.no_grad()
def score(
    case: Case, predict: Callable[[Tensor], Any], seconds: float, details: dict[str, Any]
) -> Result:
    prediction, targets = predict(case.test_features), case.test_targets
    if case.data.classes:
        scores = _class_scores(case, predict, prediction)
    else:
        scores = {"RMSE": float((prediction.mean - targets).square().mean().sqrt())}
    row_nll = prediction.nll(targets).flatten().tolist()
    return Result(seconds=seconds, row_nll=row_nll, scores=scores, details=details)


def _class_scores(
    case: Case, predict: Callable[[Tensor], ClassPrediction], known: ClassPrediction
) -> dict[str, float]:
    confidence, labels = known.log_probs.exp().max(dim=1)
    right = (labels == case.test_targets).double()
    bins = (confidence * ECE_BINS).long().clamp_max(ECE_BINS - 1)
    gaps = torch.bincount(bins, weights=confidence - right)
    scores = {"accuracy": float(right.mean()), "ECE": float(gaps.abs().sum() / len(right))}
    for name, features in case.strangers.items():
        # Entropy is the one outlier score that every method has.
        entropies = torch.cat([entropy(known.log_probs), entropy(predict(features).log_probs)])
        is_stranger = torch.arange(len(entropies)) >= len(right)
        scores[f"AUROC {name}"] = float(roc_auc_score(is_stranger, entropies))
    return scores


class Store:
    """One JSON file a result, so that an interrupted run carries on where it stopped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, case: Case, method: str) -> Result | None:
        path = self._path(case, method)
        return Result(**json.loads(path.read_text())) if path.exists() else None

    def write(self, case: Case, method: str, result: Result) -> None:
        path = self._path(case, method)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(result)))
        partial.replace(path)

    def _path(self, case: Case, method: str) -> Path:
        return self.folder / case.task / str(case.repeat) / f"{method.replace(' ', '_')}.json"


def out_of_fold(data: FitData, fit: Fit) -> HeldOut:
    rows, prediction = with_lone_rows(data, fit)
    groups = None if data.relations.groups is None else data.groups()[rows]
    return HeldOut.of_rows(prediction, data.targets[rows], groups=groups)
