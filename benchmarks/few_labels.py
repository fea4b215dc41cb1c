"""Rounds of `select` and `fit-head --unlabelled`, beside random labels and margin sampling.

    UQTOOL_DATA=DATA OMP_NUM_THREADS=1 python -m benchmarks.few_labels [POOL ...] [--plot FILE]

The data's own labels stand in for a person. Prints the tables of docs/few-labels.md.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from skactiveml.classifier import SklearnClassifier
from skactiveml.pool import UncertaintySampling
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import uqtool
from benchmarks.depths_cases import tapped
from benchmarks.features import IMAGE_MODEL, TEXT_MODEL, extractor
from uqtool.data.inputs import items_in_memory
from uqtool.data.labels import Labels
from uqtool.data.sources import Reader
from uqtool.heads.pool.choosing import choose
from uqtool.heads.pool.space import Pool

ROUNDS = (70, 60, 60, 60, 125, 125)
BUDGETS = (250, 500)
NONE = "none of these"
PEER_C = (1, 10, 100, 1000)

Figures = dict[str, float]
Result = dict[str, dict[str, Figures]]  # by method, and then by the number of labels


@dataclass(frozen=True)
class Case:
    train: str
    test: str
    column: str | None = None  # of the inputs; a table has several
    times: float = 2  # as many random labels, to compare with
    is_skewed: bool = False  # class k keeps a k-th of its rows
    outliers: str | None = None  # a fifth of the pool


CIFAR, CLINC = ("cifar10:train", "cifar10:test", "img"), ("clinc150:train", "clinc150:test", "text")
CASES = {
    "cifar10": Case(*CIFAR),
    "clinc150": Case(*CLINC),
    "skewed": Case(*CIFAR, times=1.7, is_skewed=True),
    "outliers": Case(*CLINC, outliers="clinc150:oos"),
    "sst2": Case("sst2:train", "sst2:validation", "sentence", times=1),
    "census": Case("tables/census/train.parquet", "tables/census/test.parquet", times=1),
}


def read(case: Case, split: str) -> pd.DataFrame:
    table = Reader().open(split if case.column else Path(os.environ["UQTOOL_DATA"], split))
    table = table.scored_table()
    label = next(iter(table.class_names), "target")
    rows = table.arrow.take(table.rows).to_pandas().drop(columns=label)
    rows = rows[[case.column]] if case.column else rows
    rows = rows.assign(label=Labels.read(table, label, {}).values)
    if case.is_skewed:
        classes = rows.groupby("label")
        rows = rows[classes.cumcount() * (classes.ngroup() + 1) < classes.size().max()]
    return rows


def run(case: Case, seed: int, folder: Path) -> Result:
    pool, test = read(case, case.train), read(case, case.test)
    classes = sorted(set(pool.label))
    if case.outliers:
        pool = pd.concat([pool, read(case, case.outliers)[: len(pool) // 4].assign(label=NONE)])
    pool = pool.reset_index(drop=True).rename_axis("id").reset_index()
    pool.drop(columns="label").to_parquet(unlabelled := folder / "pool.parquet")
    test.to_parquet(tested := folder / "test.parquet")
    spec = case.column and (IMAGE_MODEL if case.column == "img" else TEXT_MODEL)
    model: dict[str, Any] = {"model": spec.model, "image_size": spec.image_size} if spec else {}
    shared: dict[str, Any] = {"seed": seed, "quiet": True, "overwrite": True}
    fitting = {"classes": classes, "out": folder / "model", **model, **shared}

    result: Result = {"chosen": {}, "random": {}, "reported": {}}
    rounds: list[Path] = []
    for count, total in zip(ROUNDS, np.cumsum(ROUNDS), strict=True):
        chooser = {"model": folder / "model"} if rounds else model
        rounds.append(folder / f"round{len(rounds)}.csv")
        uqtool.select(data=unlabelled, rows=count, out=rounds[-1], **chooser, **shared)
        rows = pd.read_csv(rounds[-1], keep_default_na=False, dtype=str)
        rows.assign(label=pool.label[rows.id.astype(int)].values).to_csv(rounds[-1], index=False)
        # Outliers may leave a first round too few random rows for sets at 0.9.
        sets = {"coverage": 0.9 if rounds[1:] else 0.8, "test_data": tested}
        report = uqtool.fit_head(data=rounds, unlabelled=unlabelled, **sets, **fitting)
        result["chosen"][str(total)] = figures(report)
    # As a user would see it, with no test set.
    report = uqtool.fit_head(data=rounds, unlabelled=unlabelled, **fitting)
    result["reported"][str(total)] = figures(report)

    shuffled = pool.sample(frac=1, random_state=seed)
    for total in (round(case.times * each) for each in BUDGETS):
        shuffled[:total].query("label != @NONE").to_parquet(labelled := folder / "random.parquet")
        report = uqtool.fit_head(data=labelled, test_data=tested, **fitting)
        result["random"][str(total)] = figures(report)
    if case.times > 1:
        result["margin"] = margin_sampling(case, shuffled, test, seed)
    return result


def figures(report: dict[str, Any]) -> Figures:
    found = report["models"]["fitted"]
    forecast = report.get("next_labels", {}).get("value", 0)
    names = ("nll", "accuracy", "ece", "coverage")
    return {name: found[name]["value"] for name in names} | {"forecast": forecast}


def last_layer(case: Case, rows: pd.DataFrame) -> np.ndarray:
    is_text, cells = case.column != "img", rows[case.column].tolist()
    cells = cells if is_text else [each["bytes"] for each in cells]
    items = items_in_memory(cells, "text" if is_text else "image")
    return normalize(tapped("minilm" if is_text else "resnet").features(items, "rows").last)


def margin_sampling(
    case: Case, pool: pd.DataFrame, test: pd.DataFrame, seed: int
) -> dict[str, Figures]:
    """The probe is flattered: the test rows set its C, and the chance of classes that it lacks."""
    x, new = last_layer(case, pool), last_layer(case, test)
    truth, names = pd.factorize(pool.label)
    wanted, is_in_scope = names.get_indexer(test.label), (pool.label != NONE).to_numpy()
    is_asked, found = np.arange(len(pool)) < ROUNDS[0], {}
    for count in (*ROUNDS[1:], 0):
        known = is_asked & is_in_scope
        probes = {c: LogisticRegression(C=c, max_iter=500) for c in PEER_C}
        scores = {c: scored(p.fit(x[known], truth[known]), new, wanted) for c, p in probes.items()}
        best = min(scores, key=lambda c: scores[c]["nll"])
        found[str(is_asked.sum())] = scores[best]
        if count:
            probe = SklearnClassifier(probes[best], random_state=seed)
            labels, free = np.where(known, truth, np.nan), np.flatnonzero(~is_asked)
            strategy = UncertaintySampling(method="margin_sampling", random_state=seed)
            is_asked[strategy.query(x, labels, probe, candidates=free, batch_size=count)] = True
    return found


def scored(probe: LogisticRegression, x: np.ndarray, labels: np.ndarray) -> Figures:
    is_known, chances = np.isin(labels, probe.classes_), probe.predict_proba(x)
    own = chances[is_known, probe.classes_.searchsorted(labels[is_known])] * is_known.mean()
    others = np.full((~is_known).sum(), (~is_known).mean() / max(len({*labels[~is_known]}), 1))
    nll = -np.log(np.concatenate([own, others])).mean()
    return {"nll": float(nll), "accuracy": float((probe.predict(x) == labels).mean())}


def choosing_time(rows: int = 20_000) -> None:
    """The pool is CLINC150's texts, joined in pairs so that all differ: a very cheap pass."""
    texts = read(CASES["clinc150"], "clinc150:train").text.to_numpy()
    pairs = np.random.default_rng(0).choice(texts, (rows, 2))
    items = items_in_memory([" ".join(each) for each in pairs], "text")
    extractor(True).features(items.take(slice(8)), "rows", cached=False)
    start = time.process_time()
    features = extractor(True).features(items, "rows", cached=False).last
    passed = time.process_time()
    z, every = Pool(features, tabular=False).rows, torch.arange(rows)
    choose(z, every[400:], every[:400], torch.rand(rows), 100)
    chosen, passed = time.process_time() - passed, passed - start
    print(f"Choosing 100 of {rows:,}: {chosen:.1f} s, {chosen / passed:.3f} of the pass.")


def mean(runs: list[Result], method: str, total: int | str, figure: str) -> float:
    return fmean(each[method][str(total)][figure] for each in runs)


def print_tables(results: dict[str, list[Result]]) -> None:
    print("| Pool | Labels | Chosen | Random labels | Random | NLL less random's | Margin |")
    for name, runs in results.items():
        for total in BUDGETS:
            more = str(round(CASES[name].times * total))
            gaps = [x["chosen"][str(total)]["nll"] - x["random"][more]["nll"] for x in runs]
            chosen, random, *margin = (
                f"{mean(runs, m, n, 'nll'):.3f}, {mean(runs, m, n, 'accuracy'):.1%}"
                for m, n in (("chosen", total), ("random", more), ("margin", total))
                if m in runs[0]
            )
            gap = f"{fmean(gaps):+.3f} ± {pd.Series(gaps).sem():.3f}"
            print(
                f"| {name} | {total} | {chosen} | {more} | {random} | {gap} | {''.join(margin)} |"
            )
    print("\n| Pool | Coverage at 250, 500 | ECE | Reported less true accuracy | Budgets won |")
    for name, runs in results.items():
        coverage = ", ".join(f"{mean(runs, 'chosen', n, 'coverage'):.3f}" for n in BUDGETS)
        last, totals = BUDGETS[-1], runs[0].get("margin", ())
        off = mean(runs, "reported", last, "accuracy") - mean(runs, "chosen", last, "accuracy")
        won = sum(mean(runs, "chosen", n, "nll") < mean(runs, "margin", n, "nll") for n in totals)
        ece = mean(runs, "chosen", last, "ece")
        print(f"| {name} | {coverage} | {ece:.3f} | {100 * off:+.1f} | {won} of {len(totals)} |")
    print("\n| Pool | Fall in NLL from 250 to 375 labels | Forecast for 100 more |")
    for name, runs in results.items():
        fall = 1 - mean(runs, "chosen", 375, "nll") / mean(runs, "chosen", 250, "nll")
        print(f"| {name} | {fall:.1%} | {mean(runs, 'chosen', 250, 'forecast'):.1%} |")


def plot(results: dict[str, list[Result]], path: Path) -> None:
    shown = {name: runs for name, runs in results.items() if "margin" in runs[0]}
    figure = Figure(figsize=(2.9 * len(shown), 2.9), layout="constrained")
    words = {
        "chosen": "select, with the pool",
        "random": "random labels",
        "margin": "margin, probe",
    }
    every = figure.subplots(1, len(shown), squeeze=False)[0]
    for axes, (name, runs) in zip(every, shown.items(), strict=True):
        for (method, label), style in zip(words.items(), ("o-", "s--", "^:"), strict=True):
            totals = [*map(int, runs[0][method])]
            values = [mean(runs, method, each, "nll") for each in totals]
            axes.loglog(totals, values, style, label=label, markersize=4)
        axes.set(title=name, xlabel="Labels")
        axes.set_xticks([70, 250, 500, 1000], ["70", "250", "500", "1,000"])
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 4, 5, 7)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    every[0].set_ylabel("Test NLL")
    every[0].legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=100)


def main() -> None:
    warnings.filterwarnings("ignore", "The number of unique classes")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pools", nargs="*", help=", ".join([*CASES, "speed"]))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="keep results here, and reuse those found")
    parser.add_argument("--plot", type=Path, help="draw NLL against labels in this file")
    options = parser.parse_args()
    results: dict[str, list[Result]] = {}
    for name in options.pools or [*CASES, "speed"]:
        for seed in range(options.seeds) if name != "speed" else ():
            print(f"{name}, seed {seed}", file=sys.stderr, flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                path = (options.results or Path(scratch)) / f"{name}-{seed}.json"
                if not path.exists():
                    path.parent.mkdir(exist_ok=True)
                    path.write_text(json.dumps(run(CASES[name], seed, Path(scratch))))
                results.setdefault(name, []).append(json.loads(path.read_text()))
        if name == "speed":
            choosing_time()
    print_tables(results)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
