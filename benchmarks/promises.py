"""Whether the promises of recall, precision, errors, coverage and drift hold, beside MAPIE."""

import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from mapie.classification import SplitConformalClassifier
from mapie.risk_control import BinaryClassificationController
from scipy.special import expit, ndtr, softmax
from sklearn.dummy import DummyClassifier

import uqtool
from uqtool.decisions.held_out import HeldOut
from uqtool.decisions.selection import RiskController, highest_safe_score
from uqtool.heads.predictions import ClassPrediction

SHARE, SEPARATION = 0.05, 2.5  # of the positive class, whose feature is N(SEPARATION, 1)
RECALL, PRECISION, ERROR, COVERAGE = 0.9, 0.7, 0.03, 0.9


def rare_class(rows: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the exact log-odds of the positive class, and the labels."""
    labels = generator.random(rows) < SHARE
    x = generator.normal(SEPARATION * labels)
    return SEPARATION * (x - SEPARATION / 2) + np.log(SHARE / (1 - SHARE)), labels


def true_rates(log_odds: float) -> tuple[float, float]:
    """Return the recall and the precision at a threshold, in closed form."""
    x = (log_odds - np.log(SHARE / (1 - SHARE))) / SEPARATION + SEPARATION / 2
    found, alarms = SHARE * ndtr(SEPARATION - x), (1 - SHARE) * ndtr(-x)
    return found / SHARE, found / (found + alarms) if found else 1.0


def mapie_threshold(
    scores: np.ndarray, labels: np.ndarray, risk: str, level: float, grid: np.ndarray
) -> np.ndarray:
    """Return those of its fixed sequence and of its default; NaN where it finds none."""
    found = []
    for method in ("fixed_sequence", "bonferroni_holm"):
        controller = BinaryClassificationController(
            lambda x: np.column_stack([1 - x[:, 0], x[:, 0]]),
            risk,
            level,
            confidence_level=0.95,
            list_predict_params=grid,
            fwer_method=method,
        )
        with warnings.catch_warnings(action="ignore"):
            controller.calibrate(scores[:, None], labels.astype(int))
        valid = controller.valid_predict_params
        found.append((max if risk == "recall" else min)(valid, default=np.nan))
    return np.array(found)


def thresholds(runs: int, rows: int = 4000) -> None:
    found: dict[str, list[Any]] = defaultdict(list)
    for seed in range(runs):
        scores, labels = rare_class(rows, np.random.default_rng(seed))
        p, ours = expit(scores), highest_safe_score(scores[labels], RECALL)
        found["recall: uqtool"].append((true_rates(ours)[0] < RECALL, true_rates(ours)[1]))
        theirs = mapie_threshold(p, labels, "recall", RECALL, np.sort(p[labels]) * (1 - 1e-9))[0]
        apart = (p[labels] < expit(ours)).sum() - (p[labels] < theirs).sum()
        found["recall: MAPIE's threshold is the same, or one row lower"].append(
            (apart == 0, apart == 1)
        )
        cuts = {"uqtool": RiskController(scores, ~labels, 1 - p).lowest_safe_score(1 - PRECISION)}
        theirs = mapie_threshold(p, labels, "precision", PRECISION, np.linspace(0, 0.99, 100))
        with np.errstate(divide="ignore"):
            logits = np.nan_to_num(np.log(theirs / (1 - theirs)), nan=np.inf)
        cuts |= dict(zip(("MAPIE fixed sequence", "MAPIE default"), logits, strict=True))
        for name, cut in cuts.items():
            recall, precision = true_rates(min(cut, 1e3))
            found[f"precision: {name}"].append((precision < PRECISION, recall))
    print(f"{rows} held-out rows, {SHARE:.0%} positive; share of runs broken, and the other rate")
    _print_means(found)


def ten_classes(rows: int, generator: np.random.Generator, mix: Any = None) -> tuple[Any, Any]:
    mix = np.full(10, 0.1) if mix is None else mix
    labels = generator.choice(10, rows, p=mix)
    return softmax(2.5 * generator.normal(2.5 * np.eye(10)[labels]) + np.log(mix), axis=1), labels


def abstention(runs: int, rows: int = 2000) -> None:
    found: dict[str, list[Any]] = defaultdict(list)
    new = ten_classes(200_000, np.random.default_rng(runs))[0].max(axis=1)
    for seed in range(runs):
        p, labels = ten_classes(rows, np.random.default_rng(seed))
        confidence, correct = p.max(axis=1), p.argmax(axis=1) == labels
        cuts = {
            "uqtool": RiskController(confidence, ~correct, 1 - confidence).lowest_safe_score(ERROR),
        }
        theirs = mapie_threshold(
            confidence, correct, "precision", 1 - ERROR, np.linspace(0, 0.99, 100)
        )
        names = ("MAPIE fixed sequence", "MAPIE default")
        for name, cut in (
            cuts | dict(zip(names, np.nan_to_num(theirs, nan=2), strict=True))
        ).items():
            answered = new[new >= cut]  # calibrated, so the error rate is their mean doubt
            found[name].append(
                (len(answered) and 1 - answered.mean() > ERROR, len(answered) / len(new))
            )
    print(
        f"--target-error {ERROR}, {rows} held-out rows; share of runs broken, and of rows answered"
    )
    _print_means(found)


def through_the_commands(runs: int) -> None:
    """The same promises from a whole fit, whose held-out rows come from folds."""
    found: dict[str, list[Any]] = defaultdict(list)

    def table(rows: int, generator: np.random.Generator) -> pd.DataFrame:
        labels = generator.random(rows) < SHARE
        x = generator.normal(SEPARATION / 2 * labels[:, None], size=(rows, 4))
        return pd.DataFrame(x).add_prefix("x").assign(label=labels.astype(int))

    for seed in range(runs):
        generator = np.random.default_rng(seed)
        rows, new = table(3000, generator), table(40_000, generator)
        with quiet_folder() as out:
            uqtool.fit_head(data=rows, out=out, hidden="none", quiet=True, coverage_by="class")
            for name, target in (("recall", RECALL), ("precision", PRECISION)):
                try:
                    model = uqtool.load(out, **{f"target_{name}": target})
                except uqtool.InputError:
                    found[f"{name}: broken, refused"].append((0, 1))
                    continue
                called = model.predict(new).prediction == "1"
                rate = (
                    called[new.label == 1].mean() if name == "recall" else new.label[called].mean()
                )
                found[f"{name}: broken, refused"].append((rate < target, 0))
            sets = uqtool.load(out).predict(new).prediction_set
        covered = pd.Series([str(y) in each for y, each in zip(new.label, sets, strict=True)])
        found["coverage of the common and the rare class"].append(covered.groupby(new.label).mean())
    print("Whole fits on 3,000 rows")
    _print_means(found)


def by_class(runs: int) -> None:
    """MAPIE has no sets by class, so it gets one class's rows at a time."""
    mix, gaps, covered = np.array([0.05] * 9 + [0.55]), [], []
    for seed in range(runs):
        generator = np.random.default_rng(seed)
        (p, labels), (new, truth) = (ten_classes(n, generator, mix) for n in (1000, 2000))
        scores = HeldOut.of_rows(
            ClassPrediction(log_probs=torch.tensor(p).log()), torch.tensor(labels)
        )
        least = float(np.exp(-scores.quantile(COVERAGE, scores.labels.numpy() == 0)))
        model = DummyClassifier().fit(p, labels)
        model.predict_proba = lambda x: x
        theirs = SplitConformalClassifier(model, COVERAGE, "lac", prefit=True)
        with warnings.catch_warnings(action="ignore"):
            sets = theirs.conformalize(p[labels == 0], labels[labels == 0]).predict_set(new)[1]
        gaps.append((sets[:, 0, 0] != (new[:, 0] >= least)).mean())
        covered.append((new[truth == 0, 0] >= least).mean())
    print(
        f"A 5% class: coverage {np.mean(covered):.3f}, unlike MAPIE on {np.mean(gaps):.2%} of rows"
    )


def _table(rows: int, generator: np.random.Generator) -> pd.DataFrame:
    p, labels = ten_classes(rows, generator)
    frame = pd.DataFrame(np.log(p)[:, :6]).add_prefix("x").round(2)
    return frame.assign(site=generator.choice([*"abcd"], rows), label=labels % 3)


def _embeddings(rows: int, generator: np.random.Generator) -> pd.DataFrame:
    labels = generator.integers(5, size=rows)
    x = generator.normal(2 * np.eye(64)[labels]).astype(np.float32)
    return pd.DataFrame({"embedding": list(x), "label": labels})


def _logs(rows: int, generator: np.random.Generator) -> pd.DataFrame:
    scores, labels = rare_class(rows, generator)
    return pd.DataFrame({"p": expit(scores / 2).round(2), "label": labels.astype(int)})


def drift(runs: int) -> None:
    kinds: dict[str, tuple[Callable[..., pd.DataFrame], dict[str, Any]]] = {
        "table": (_table, {"hidden": "none"}),
        "embeddings": (_embeddings, {}),
        "logged scores": (_logs, {"probability_column": "p"}),
    }
    found: dict[str, list[Any]] = defaultdict(list)
    shared = {"quiet": True, "split_by": "none", "no_examples": True}
    for name, (make, options) in kinds.items():
        large = make(100_000, np.random.default_rng(runs)).drop(columns="label")
        for seed in range(runs):
            generator = np.random.default_rng(seed)
            with quiet_folder() as out:
                uqtool.fit_head(data=make(1000, generator), out=out, **shared, **options)
                for batch in (
                    *(make(100, generator).drop(columns="label") for _ in range(3)),
                    large,
                ):
                    report = uqtool.evaluate(out, batch, out=out.with_name("report"), **shared)
                    found[f"{name}, {len(batch):,} rows"].append(
                        (report["verdict"]["outcome"] == "changed",)
                    )
    print("Unchanged batches that trip the drift test")
    _print_means(found)


@contextmanager
def quiet_folder() -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("uqtool.report.files.render_page", return_value=""),
        patch("uqtool.messages._stderr"),
    ):
        yield Path(folder, "fit")


def _print_means(found: dict[str, list[Any]]) -> None:
    for name, rows in found.items():
        means = ", ".join(f"{each:.3f}" for each in np.mean(rows, axis=0))
        print(f"  {name}: {means} ({len(rows)} runs)", flush=True)
