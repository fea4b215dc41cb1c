"""The default head, which reads several depths, beside last-layer heads and a plainly joined probe.

    UQTOOL_DATA=DATA OMP_NUM_THREADS=1 python -m benchmarks.depths [TASK ...] [--results FOLDER]

Prints the tables of docs/depths.md. Needs `pip install -e '.[bench]'`.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from benchmarks.depths_cases import (
    AKIN,
    DAMAGED,
    TASKS,
    Labelled,
    Task,
    fitting_rows,
    read,
    shifted,
    tapped,
    test_rows,
)
from benchmarks.heads_runs import out_of_fold, timed
from benchmarks.peers import bayesian_ridge, probe_with_temperature
from uqtool.backbones.features import Features
from uqtool.decisions.held_out import prediction_sets
from uqtool.decisions.ood import fit_detector, head_scores
from uqtool.fitting.taps import fit_tapped, read_depths, with_copies
from uqtool.heads.base import Fit, FitData
from uqtool.heads.baselines import fit_temperature, point_estimate
from uqtool.heads.depth.fit import fit_with_depths
from uqtool.heads.vbll.fit import fit_vbll

METHODS = ("probe", "joined probe", "last layer", "default")
COVERAGE, BINS = 0.9, 15

Result = dict[str, dict[str, Any]]  # by method, and then by set or figure


def run(task: Task, seed: int) -> Result:
    source, rows = tapped(task.model), fitting_rows(task, seed)

    def features(each: Labelled) -> Features:
        return source.features(each.items, "rows")

    def targets(each: Labelled) -> Tensor:
        return each.labels[:, None].double() if task.as_number else each.labels

    found = features(rows)
    data = FitData(
        task="regression" if task.as_number else "classification",
        features=found.last,
        layers=found.layers,
        targets=targets(rows),
        classes=0 if task.as_number else len(rows.names),
        seed=seed,
    )
    names = task.rename(rows.names)
    depths = read_depths(source, rows.items, names, data)  # caches the copies, before the clock
    probe, probe_seconds = timed(
        partial(bayesian_ridge if task.as_number else probe_with_temperature, data)
    )
    last, last_seconds = timed(partial(fit_vbll, data))
    default, seconds = timed(partial(fit_tapped, source, rows.items, names, fit_vbll, data))
    joined, joined_seconds = timed(partial(_joined_probe, data))
    fits = {"last layer": last, "default": default}
    for family in task.without:
        fewer = with_copies(depths, source, rows.items, data, AKIN[family])
        fits[f"without {family}"] = fit_with_depths(data, fit_vbll, fewer)
    predictors = {"probe": lambda x: probe.predict(x.last), "joined probe": joined} | {
        name: lambda x, head=each.head: head.read(x.last, x.layers) for name, each in fits.items()
    }
    times = (probe_seconds, joined_seconds, last_seconds, seconds)
    result: Result = {name: {"seconds": each} for name, each in zip(METHODS, times, strict=True)}
    result["default"]["details"] = default.details

    sets = {"test": [test_rows(task)]} | {each: shifted(task, each) for each in task.shifts}
    for key, parts in sets.items():
        inputs, wanted = (
            Features.join(list(map(features, parts))),
            torch.cat(list(map(targets, parts))),
        )
        for name, predict in predictors.items():
            prediction = predict(inputs)
            # Copies of one row err together, so they count as one.
            scores = {"nll": prediction.nll(wanted).view(len(parts), -1).mean(dim=0)}
            if not task.as_number:
                each = zip(
                    prediction.log_probs.chunk(len(parts)), wanted.chunk(len(parts)), strict=True
                )
                scores["ece"] = _ece(prediction.log_probs, wanted)
                errors = torch.stack([_ece(*pair) for pair in each])
                scores["mean ece"], scores["worst ece"] = errors.mean(), errors.max()
                scores["accuracy"] = (prediction.log_probs.argmax(dim=1) == wanted).double().mean()
            if name in fits:
                scores["coverage"] = _coverage(data, fits[name], prediction, wanted)
            result.setdefault(name, {})[key] = scores
    for name, fit in [*fits.items()][:2] if task.outliers else ():
        splits = [features(read(each)) for each in (task.test, *task.outliers)]
        result[name]["auroc"] = _aurocs(data, fit, splits)
    return result


def _joined_probe(data: FitData) -> Callable[[Features], Any]:
    """uqtool's own cross-validated probe and temperature, on all the columns standardised."""
    columns = torch.cat([data.features, data.layers["depths"]], dim=1)
    deviation, mean = torch.std_mean(columns, dim=0)
    columns = (columns - mean) / (deviation + 1e-6)
    values, vectors = torch.linalg.eigh(columns @ columns.T)
    kept = values > 1e-6 * values[-1]
    basis = columns.T @ (vectors[:, kept] / values[kept].sqrt()) / (deviation[:, None] + 1e-6)
    head = fit_temperature(replace(data, features=vectors[:, kept] * values[kept].sqrt())).head
    return lambda x: head((torch.cat([x.last, x.layers["depths"]], dim=1) - mean) @ basis)


def _ece(log_probs: Tensor, labels: Tensor) -> Tensor:
    confidence, predicted = log_probs.exp().max(dim=1)
    bins = (confidence * BINS).long().clamp_max(BINS - 1)
    return bins.bincount(confidence - (predicted == labels).double()).abs().sum() / len(labels)


def _coverage(data: FitData, fit: Fit, prediction: Any, wanted: Tensor) -> Tensor:
    quantile = out_of_fold(data, fit).quantile(COVERAGE)
    if not data.classifies:
        return (prediction.nonconformity(wanted) <= quantile).double().mean()
    return prediction_sets(prediction, quantile).gather(1, wanted[:, None]).double().mean()


def _aurocs(data: FitData, fit: Fit, splits: list[Features]) -> list[float]:
    point = point_estimate(data)
    detector = fit_detector(data, fit, point)[0]
    known, *others = (
        detector(
            head_scores(fit.head.read(x.last, x.layers), point.layer(x.last)), x.last, x.layers
        )["combined"]
        for x in splits
    )
    return [
        float(roc_auc_score([0] * len(known) + [1] * len(each), torch.cat([known, each])))
        for each in others
    ]


def print_tables(results: dict[str, list[Result]]) -> None:
    print(
        "| Task | "
        + " | ".join(METHODS)
        + " | Below the probe | Less the last layer | ECE: probe / default"
        + " | The same, averaged over kinds | Coverage: last layer / default |"
    )
    for name, runs in results.items():
        for key in ("test", *TASKS[name].shifts):

            def mean(method: str, figure: str, runs: list[Result] = runs, key: str = key) -> Tensor:
                return (
                    torch.stack([each[method][key][figure] for each in runs]).mean(dim=0).double()
                )

            nll = {method: mean(method, "nll") for method in METHODS}
            gap = nll["default"] - nll["last layer"]
            cells = [name if key == "test" else f"{name}, {key}"]
            cells += [f"{each.mean():.3f}" for each in nll.values()]
            cells += [f"{1 - nll['default'].mean() / nll['probe'].mean():.1%}"]
            cells += [f"{gap.mean():+.3f} ± {gap.std() / len(gap) ** 0.5:.3f}"]
            has_ece = not TASKS[name].as_number
            for figure in ("ece", "mean ece"):
                cells += [" / ".join(f"{mean(m, figure):.3f}" for m in METHODS[::3] if has_ece)]
            cells += [" / ".join(f"{mean(m, 'coverage'):.3f}" for m in METHODS[2:])]
            print("| " + " | ".join(cells) + " |")
    print("\n| Task | Copies | NLL | Below the probe | Accuracy | Mean ECE | Worst ECE |")
    for name, runs in results.items():
        for key in (each for each in TASKS[name].shifts if each in DAMAGED):
            for method in (m for m in runs[0] if m not in METHODS[1:3]):
                loss, probe, *others = (
                    float(torch.stack([each[m][key][figure] for each in runs]).mean())
                    for m, figure in (
                        (method, "nll"),
                        ("probe", "nll"),
                        *((method, x) for x in ("accuracy", "mean ece", "worst ece")),
                    )
                )
                cells = [f"{loss:.3f}", f"{1 - loss / probe:.1%}", *(f"{x:.3f}" for x in others)]
                print("| " + " | ".join([f"{name}, {key}", method, *cells]) + " |")
    print(
        "\n| Task | Seconds: " + " | ".join(METHODS) + " | Fused in | AUROC: last layer | default |"
    )
    for name, runs in results.items():
        cells = [f"{sum(each[m]['seconds'] for each in runs) / len(runs):.1f}" for m in METHODS]
        fused = sum("names" in each["default"]["details"]["depths"] for each in runs)
        aurocs = [", ".join(f"{x:.3f}" for x in runs[0][m].get("auroc", ())) for m in METHODS[2:]]
        print("| " + " | ".join([name, *cells, f"{fused} of {len(runs)}", *aurocs]) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", help=", ".join(TASKS))
    parser.add_argument("--repeats", type=int, default=5, help="seeds, where rows are sampled")
    parser.add_argument("--results", type=Path, help="keep results here, and reuse those found")
    options = parser.parse_args()
    results: dict[str, list[Result]] = {}
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder = options.results or Path(scratch)
        folder.mkdir(exist_ok=True)
        for name in options.tasks or TASKS:
            for seed in range(
                options.repeats if TASKS[name].rows and not TASKS[name].without else 1
            ):
                print(f"{name}, seed {seed}", file=sys.stderr, flush=True)
                if not (path := folder / f"{name}-{seed}.pt").exists():
                    torch.save(run(TASKS[name], seed), path)
                results.setdefault(name, []).append(torch.load(path))
    print_tables(results)


if __name__ == "__main__":
    main()
