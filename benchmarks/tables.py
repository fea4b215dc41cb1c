"""The default head on tables, against bagged forests, the last layer alone, and MAPIE's intervals.

UQTOOL_DATA=DATA OMP_NUM_THREADS=1 python -m benchmarks.tables [TABLE ...]
"""

import argparse
import json
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from mapie.regression import ConformalizedQuantileRegressor
from scipy.special import expit
from scipy.stats import norm
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, train_test_split

from uqtool.commands.run import parse
from uqtool.decisions.held_out import HeldOut
from uqtool.fitting.setup import open_inputs, set_up
from uqtool.heads.base import FitData
from uqtool.heads.trees.baseline import fit_boosted
from uqtool.heads.trees.fit import fit_default
from uqtool.heads.vbll.fit import fit_vbll
from uqtool.messages import recording
from uqtool.options.tasks import head_tasks

CLASSES = ("census", "bank", "employees", "credit")
AMOUNTS = ("diamonds", "bike")
UCI = ("concrete", "energy", "power", "wine", "yacht")
FOREST = {"learning_rate": 0.04, "num_leaves": 16, "min_child_samples": 10, "n_estimators": 3000}
FOREST |= {
    "colsample_bytree": 0.6,
    "subsample": 0.8,
    "subsample_freq": 1,
    "n_jobs": 1,
    "verbose": -1,
}

Split = tuple[pd.DataFrame, pd.DataFrame]


def splits_of(name: str, count: int) -> Iterator[Split]:
    """The target is the column `target`."""
    root = Path(os.environ["UQTOOL_DATA"])
    if name in UCI:
        rows = pd.read_csv(root / f"uci/{name}.csv")
        rows = rows.rename(columns={rows.columns[-1]: "target"})
        for test in json.loads((root / f"uci/{name}.splits.json").read_text())[:count]:
            yield rows.drop(index=test), rows.loc[test]
    elif name == "bike":
        rows = pd.read_csv(root / "tables/bike.csv").drop(columns=["instant", "dteday"])
        rows = rows.rename(columns={"cnt": "target"}).sample(frac=1, random_state=0)
        yield rows[:4000], rows[4000:8000]
    else:
        train, test = (
            pd.read_parquet(root / f"tables/{name}/{x}.parquet") for x in ("train", "test")
        )
        yield train, test


def as_read(name: str, train: pd.DataFrame, test: pd.DataFrame) -> tuple[FitData, FitData]:
    task = "classification" if name in CLASSES else "regression"
    given = {"data": train, "test_data": test, "label_column": "target", "split_by": "none"}
    with recording(quiet=True, silent=True):
        opened = open_inputs(None, parse("fit-head", given | {"task": task}))
        setup = set_up(opened, opened.find_roles(head_tasks()))
        return setup.data_of(setup.fitting), setup.data_of(setup.plan.test)


def for_lightgbm(train: pd.DataFrame, test: pd.DataFrame) -> Split:
    rows = pd.concat([train, test]).drop(columns="target")
    rows = rows.astype(dict.fromkeys(rows.select_dtypes(exclude="number"), "category"))
    rows.columns = [f"x{at}" for at in range(rows.shape[1])]
    return rows[: len(train)], rows[len(train) :]


def forests(name: str, split: Split, y: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Five LightGBM models, each stopped early on its own fold."""
    (x, new), held_out, votes = for_lightgbm(*split), np.zeros(len(y)), []
    amounts = {"objective": "poisson", "learning_rate": 0.08} if name in AMOUNTS else {}
    kind = lightgbm.LGBMClassifier if name in CLASSES else lightgbm.LGBMRegressor
    for train, rest in KFold(5, shuffle=True, random_state=0).split(x):
        stop = [lightgbm.early_stopping(50, verbose=False)]
        model = kind(**FOREST | amounts)
        model.fit(x.iloc[train], y[train], eval_set=[(x.iloc[rest], y[rest])], callbacks=stop)
        held_out[rest] = model.predict(x.iloc[rest])
        votes.append(model.predict(new, raw_score=name in CLASSES))
    mean = np.mean(votes, axis=0)
    if name in CLASSES:
        return {"forests": log_loss(truth, expit(mean))}
    nll = -norm.logpdf(truth, mean, rms(held_out - y)).mean()
    return {"forests": rms(mean - truth), "forests' NLL": nll}


def quantile_regression(split: Split, y: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    x, new = for_lightgbm(*split)
    x, x_rest, y, y_rest = train_test_split(x, y, test_size=0.25, random_state=0)
    model = lightgbm.LGBMRegressor(
        **FOREST | {"objective": "quantile", "n_estimators": 500}, alpha=0.5
    )
    peer = ConformalizedQuantileRegressor(model, confidence_level=0.9).fit(x, y)
    low, high = peer.conformalize(x_rest, y_rest).predict_interval(new)[1][:, :, 0].T
    return intervals("CQR", low, high, truth)


def intervals(name: str, low: np.ndarray, high: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """For an equal coverage, all are stretched about their middles to hold 90% of the test rows."""
    needed = np.abs(2 * truth - low - high) / np.maximum(high - low, 1e-12)
    width = np.mean(high - low)
    return {
        f"{name} coverage": np.mean(needed <= 1),
        f"{name} width": width,
        f"{name} width at 0.9": width * np.quantile(needed, 0.9),
    }


def rms(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))


def measure(name: str, split: Split) -> dict[str, float]:
    data, test = as_read(name, *split)
    y, truth = data.targets.numpy().ravel(), test.targets.numpy().ravel()
    found = forests(name, split, y, truth)
    fitters = {
        "layer": fit_vbll,
        "default": lambda data: fit_default(replace(data, boosted=fit_boosted(data))),
    }
    for method, fitter in fitters.items():
        start, fit = time.process_time(), fitter(data)
        found[f"{method} seconds"] = time.process_time() - start
        prediction = fit.head(test.features)
        found[method] = nll = float(prediction.nll(test.targets).mean())
        if not data.classifies:
            found |= {method: rms(prediction.mean.numpy()[:, 0] - truth), f"{method}'s NLL": nll}
    if not data.classifies:
        quantile = HeldOut.of_rows(fit.held_out, data.targets[fit.held_out_rows]).quantile(0.9)
        low, high = (each.numpy()[:, 0] for each in prediction.within(quantile))
        found |= intervals("default", low, high, truth) | quantile_regression(split, y, truth)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=[*CLASSES, *AMOUNTS, *UCI])
    parser.add_argument("--splits", type=int, default=5, help="Of each UCI table.")
    options, rows = parser.parse_args(), {}
    for name in options.tables:
        each = [measure(name, split) for split in splits_of(name, options.splits)]
        rows[name] = pd.DataFrame(each).mean()
        print(name, ", ".join(f"{k} {x:.4g}" for k, x in rows[name].items()), flush=True)
    table = pd.DataFrame(rows).T
    worst = (table.default / table[["forests", "layer"]].min(axis=1)).max()
    print(
        f"NLL of classes, or RMSE, over the forests': {(table.default / table.forests).mean():.3f}"
    )
    print(f"At worst, over the better of the forests' and the layer's: {worst:.3f}")
    speed = table["layer seconds"].sum() / table["default seconds"].sum()
    print(f"The layer's time over the default's: {speed:.2f}")


if __name__ == "__main__":
    main()
