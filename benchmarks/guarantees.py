"""Outlier flags, `outlier_share`, coverage and guarantees, over many whole fits.

Each run fits on one draw from a population, and learns the truth from the rest of the draw.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

import uqtool
from benchmarks.promises import quiet_folder
from uqtool.data.sources import Reader
from uqtool.messages import recording
from uqtool.options.parse import parse_options
from uqtool.predictor.output import prediction_batches
from uqtool.predictor.stored import Stored
from uqtool.tasks.answers.grading import is_right

OUTLIER_SHARES = (0, 0.05, 0.15)
BATCH_ROWS, NEW_ROWS = 600, 20_000
INTENTS = 77


@dataclass(frozen=True)
class Draw:
    fitting: pd.DataFrame
    new: pd.DataFrame
    outliers: pd.DataFrame  # with no labels
    targets: dict[str, float]  # the guarantees to try
    options: dict[str, Any] = field(default_factory=dict)


def table(generator: Generator) -> Draw:
    def rows(count: int, spread: float = 1) -> pd.DataFrame:
        x, site = generator.normal(size=(count, 8)), generator.integers(4, size=count)
        logits = 3 * x[:, 0] + 2 * np.tanh(2 * x[:, 1]) + x[:, 2] * x[:, 3] + site / 2 - 3
        frame = pd.DataFrame(spread * x).add_prefix("x").assign(site=np.array([*"abcd"])[site])
        return frame.assign(label=np.where(generator.random(count) < expit(logits), "yes", "no"))

    targets = {"target_error": 0.08, "target_recall": 0.9, "target_precision": 0.8}
    return Draw(rows(1200), rows(NEW_ROWS), rows(BATCH_ROWS, 5).drop(columns="label"), targets)


def several_labels(generator: Generator) -> Draw:
    """Embeddings that lie near a subspace, and outliers that do not."""
    basis, weights = generator.normal(size=(8, 64)), generator.normal(size=(8, 5))

    def rows(count: int) -> pd.DataFrame:
        z = generator.normal(size=(count, 8))
        x = z @ basis + generator.normal(size=(count, 64))
        has = generator.random((count, 5)) < expit(z @ weights - 1)
        labels = [np.array([*"abcde"])[each].tolist() for each in has]
        return pd.DataFrame({"embedding": list(x.astype(np.float32)), "label": labels})

    strange = 3 * generator.normal(size=(BATCH_ROWS, 64)).astype(np.float32)
    outliers = pd.DataFrame({"embedding": list(strange)})
    return Draw(rows(1000), rows(NEW_ROWS // 4), outliers, {}, {"task": "multi-label"})


def intents(generator: Generator) -> Draw:
    """A third of the rows of 77 of CLINC150's intents; the outliers are German captions."""
    rows = _pooled("clinc150", "text", "intent")
    rows = rows[rows.label.isin(generator.choice(rows.label.unique(), INTENTS, replace=False))]
    rows = rows.sample(frac=1, random_state=generator)
    options = {"model": "sentence-transformers/all-MiniLM-L6-v2"}
    count = len(rows) // 3
    return Draw(rows[:count], rows[count:], _german(), {"target_error": 0.05}, options)


def answers(generator: Generator) -> Draw:
    rows = _pooled("qa_wikidata", "inputs", "targets").sample(frac=1, random_state=generator)
    options = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "prompt": "Oslo is located in Norway\nThe language of Hamlet is English\n{text}",
        "label_column": "label",
        "max_new_tokens": 8,
    }
    return Draw(rows[:800], rows[800:], _german(), {"target_error": 0.25}, options)


def _reviews(name: str, text: str, count: int, *splits: str) -> Callable[[Generator], Draw]:
    def draw(generator: Generator) -> Draw:
        rows = _pooled(name, text, "label", splits).sample(frac=1, random_state=generator)
        options = {"model": "sentence-transformers/all-MiniLM-L6-v2"}
        return Draw(rows[:count], rows[count:], _german(), {}, options)

    return draw


@cache
def _pooled(
    name: str, text: str, label: str, splits: tuple[str, ...] = ("train", "test")
) -> pd.DataFrame:
    source, parts = Reader().open(name), []
    for split in splits:
        found = source.splits[split]()
        cells = found.column(label).to_pylist()
        names = found.class_names.get(label)
        labels = [names[each] for each in cells] if names else cells
        parts.append(pd.DataFrame({"text": found.column(text).to_pylist(), "label": labels}))
    return pd.concat(parts, ignore_index=True)


def _german() -> pd.DataFrame:
    return _pooled("multi30k", "de", "en", ("test",))[["text"]][: BATCH_ROWS // 3]


POPULATIONS: dict[str, Callable[[Generator], Draw]] = {
    "table": table,
    "intents": intents,
    "several-labels": several_labels,
    "answers": answers,
    "tweets": _reviews("tweeteval", "text", 500, "validation", "test"),
    "sst2": _reviews("sst2", "sentence", 1000, "train", "validation"),
}


def _predicted(checkpoint: Path, rows: pd.DataFrame, **decisions: float) -> pd.DataFrame:
    """As `predict` does, but with the features cached from run to run."""
    with recording(quiet=True, silent=True):
        manifest, model = Stored.read(checkpoint).open(parse_options("load", decisions))
        inputs = manifest.read_inputs(Reader().open(rows).scored_table())
        batches = prediction_batches(model, inputs, "new rows", np.arange(len(rows)))
        return pd.concat([each.to_pandas() for each in batches], ignore_index=True)


def _guarantees(checkpoint: Path, draw: Draw) -> Iterator[tuple[str, float]]:
    truth = draw.new.label.to_numpy()
    for name, target in draw.targets.items():
        try:
            found = _predicted(checkpoint, draw.new, **{name: target})
        except uqtool.InputError:
            yield from ((f"{name} refused", 1), (f"{name} broken", 0))
            continue
        said = found.prediction.to_numpy()
        if "prompt" in draw.options:
            right = np.array([is_right(*x, "contains") for x in zip(said, truth, strict=True)])
        else:
            right = said == truth
        if name == "target_error":
            is_broken = 1 - right[~found.abstain].mean() > target
        else:
            is_broken = right[(truth if name == "target_recall" else said) == "yes"].mean() < target
        yield from ((f"{name} refused", 0), (f"{name} broken", is_broken))


def one_run(draw: Draw, generator: Generator) -> dict[str, float]:
    shared: dict[str, Any] = {"quiet": True, "no_examples": True}
    with quiet_folder() as out:
        # With test rows of their own, all the drawn fitting rows are fitted on.
        test = draw.new[-50:]
        uqtool.fit_head(data=draw.fitting, test_data=test, out=out, **shared, **draw.options)
        found = _predicted(out, draw.new)
        figures = {"flagged": found.is_ood.mean(), **dict(_guarantees(out, draw))}
        if "prediction_set" in found:
            pairs = zip(draw.new.label, found.prediction_set, strict=True)
            held = (np.isin(label, each) for label, each in pairs if len(label))
            figures["coverage"] = np.mean([each.mean() for each in held])
        for share in OUTLIER_SHARES:
            count = round(share * BATCH_ROWS)
            parts = ((draw.new, BATCH_ROWS - count), (draw.outliers, count))
            batch = pd.concat([rows.sample(n, random_state=generator) for rows, n in parts])
            batch = batch.drop(columns="label").reset_index(drop=True)
            report = uqtool.evaluate(out, batch, out=out.with_name("report"), **shared)
            estimate = report["models"]["fitted"]["outlier_share"]
            figures[f"interval holds {share:.0%}"] = estimate["low"] <= share <= estimate["high"]
        return figures | {"estimate of 15%": estimate["value"]}


def main(name: str, runs: int) -> None:
    generators = map(np.random.default_rng, range(runs))
    found = pd.DataFrame(one_run(POPULATIONS[name](each), each) for each in generators)
    means = ", ".join(f"{key} {value:.3f}" for key, value in found.astype(float).mean().items())
    print(f"{name}, {runs} runs: {means}", flush=True)
