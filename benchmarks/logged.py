"""Calibrating logged scores, beside scikit-learn's calibrators: python -m benchmarks.logged

A model is trained on a third of the rows. Its scores on the second third are calibrated on, and
the last third is scored. Each figure is the mean NLL over five splits.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale

import uqtool
from benchmarks.promises import quiet_folder

SPLITS = range(10, 15)  # the calibrator was developed on other splits
CALIBRATORS = ("sigmoid", "isotonic", "temperature")
MODELS: dict[str, Any] = {
    "forest": lambda: RandomForestClassifier(random_state=0),
    "boosting": lambda: HistGradientBoostingClassifier(max_iter=40, learning_rate=0.25),
    "naive Bayes": GaussianNB,
    "neighbours": lambda: KNeighborsClassifier(10),
    "balanced logistic": lambda: LogisticRegression(class_weight="balanced", max_iter=300),
}
CASES = [
    ("digits", "forest"),
    ("digits", "naive Bayes"),
    ("digits", "neighbours"),
    ("cancer", "forest"),
    ("wine", "boosting"),
    ("wine", "naive Bayes"),
    ("rare", "forest"),
    ("rare", "balanced logistic"),
]


def load(name: str) -> tuple[np.ndarray, np.ndarray]:
    if name == "wine":
        rows = pd.read_csv(Path(os.environ["UQTOOL_DATA"], "uci", "wine.csv")).drop_duplicates()
        return rows.to_numpy()[:, :-1], rows.to_numpy()[:, -1].clip(5, 7).astype(int) - 5
    if name == "rare":
        return datasets.make_classification(9000, n_informative=6, weights=[0.95], random_state=0)
    loader = datasets.load_digits if name == "digits" else datasets.load_breast_cancer
    return loader(return_X_y=True)


def one_split(x: np.ndarray, y: np.ndarray, kind: str, seed: int) -> dict[str, float]:
    x, rest, y, labels = train_test_split(x, y, train_size=1 / 3, stratify=y, random_state=seed)
    known, new, y_known, y_new = train_test_split(
        rest, labels, train_size=0.5, stratify=labels, random_state=seed
    )
    model = MODELS[kind]().fit(x, y)
    logs = [
        pd.DataFrame(model.predict_proba(rows)).add_prefix("p_").assign(label=truth)
        for rows, truth in ((known, y_known), (new, y_new))
    ]
    with quiet_folder() as out:
        report = uqtool.fit_head(
            data=logs[0], test_data=logs[1], probability_column="p_*", out=out, quiet=True
        )
    figures = {name: report["models"][name] for name in ("original", "fitted")}
    found = {name: each["nll"]["value"] for name, each in figures.items()}
    for method in CALIBRATORS:
        theirs = CalibratedClassifierCV(FrozenEstimator(model), method=method).fit(known, y_known)
        # Isotonic regression gives zeros, which are floored generously.
        p = theirs.predict_proba(new).clip(1e-4)
        found[method] = log_loss(y_new, p / p.sum(axis=1, keepdims=True))
    return found | {f"ECE {name}": each["ece"]["value"] for name, each in figures.items()}


def main() -> None:
    rows = {}
    for data, kind in CASES:
        x, y = load(data)
        runs = [one_split(scale(x), y, kind, seed) for seed in SPLITS]
        rows[f"{data}, {kind}"] = pd.DataFrame(runs).mean()
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
