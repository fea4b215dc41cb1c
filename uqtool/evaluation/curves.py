"""The points that the report's figures draw, as plain data."""

from typing import Any

import numpy as np
import torch

from uqtool.metrics import classification, ood, regression
from uqtool.metrics.calibration import BINS, bin_sums, equal_width_bins, reliability
from uqtool.metrics.estimates import Array, Frame
from uqtool.models.base import Scored, Scorer
from uqtool.models.heads import Predictor, extract
from uqtool.tasks.plan import Plan

CURVE_POINTS = 200
SCATTERED_ROWS = 400
HISTOGRAM_BINS = 40
SCATTERED_TARGETS = 4


def curves(scorer: Scorer, plan: Plan, test: Scored, outliers: dict[str, Scored]) -> dict[str, Any]:
    frames = test.frames
    found: dict[str, Any] = {}
    if scorer.manifest.task == "classification":
        found["reliability"] = {model: _reliability(frame) for model, frame in frames.items()}
        found["risk_coverage"] = {model: _risk_coverage(frame) for model, frame in frames.items()}
    elif scorer.manifest.task == "regression":
        levels = np.linspace(0, 1, 51)
        found["central_coverage"] = {
            model: {"x": levels, "y": regression.central_coverage(frame["cdf"], levels)}
            for model, frame in frames.items()
        }
        found["scatter"] = _scatter(frames["fitted"], scorer.manifest.labels)
    else:
        sums = {m: f["token_bins"].sum(axis=0).reshape(BINS, -1) for m, f in frames.items()}
        found["reliability"] = {model: reliability(each) for model, each in sums.items()}
    if isinstance(scorer, Predictor):
        found["ood"] = {
            name: _detection(test, scored)
            for name, scored in outliers.items()
            if "ood_score" in scored.frames["fitted"]
        }
        found["latent"] = _latent_space(scorer, plan)
    return found


def _reliability(frame: Frame) -> dict[str, Any]:
    confidence = frame["confidence"]
    return reliability(bin_sums(confidence, frame["correct"], equal_width_bins(confidence)))


def _risk_coverage(frame: Frame) -> dict[str, Array]:
    answered, risk, _ = classification.risk_coverage(frame["confidence"], frame["correct"])
    kept = np.unique(np.linspace(0, len(risk) - 1, CURVE_POINTS).astype(int))
    return {"x": answered[kept] / answered[-1], "y": risk[kept]}


def _scatter(frame: Frame, targets: list[str]) -> dict[str, Any]:
    rows = slice(None, None, -(-len(frame["mean"]) // SCATTERED_ROWS))
    return {
        target: {
            "actual": (frame["mean"] - frame["error"])[rows, index],
            "mean": frame["mean"][rows, index],
            "reach": frame["interval_width"][rows, index] / 2,
            "covered": frame["covered"][rows, index],
        }
        for index, target in enumerate(targets[:SCATTERED_TARGETS])
    }


def _detection(test: Scored, outliers: Scored) -> dict[str, Any]:
    pairs = {
        model: (test.frames[model]["ood_score"], frame["ood_score"])
        for model, frame in outliers.frames.items()
        if "ood_score" in frame
    }
    known, strange = pairs["fitted"]
    low = min(np.quantile(each, 0.001) for each in (known, strange))
    high = max(np.quantile(known, 0.999), np.quantile(strange, 0.95))
    edges = np.histogram_bin_edges([low, high], HISTOGRAM_BINS)
    shares = [np.histogram(each.clip(low, high), edges)[0] / len(each) for each in (known, strange)]
    roc = {model: dict(zip("xy", ood.roc(*pair), strict=True)) for model, pair in pairs.items()}
    return {"edges": edges, "known": shares[0], "outliers": shares[1], "roc": roc}


def _latent_space(predictor: Predictor, plan: Plan) -> dict[str, Any] | None:
    fitted, rows = predictor.members["fitted"], plan.test.sample(2 * SCATTERED_ROWS, 0)
    features = extract(fitted.extractor, plan.test.inputs, plan.test.name).last
    positions = torch.tensor(np.flatnonzero(np.isin(plan.test.table.rows, rows.table.rows)))
    if (space := fitted.head.latent_space(features[positions].to(predictor.device))) is None:
        return None
    return {name: each.cpu().numpy() for name, each in vars(space).items()} | {
        "labels": rows.targets
    }
