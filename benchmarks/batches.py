"""Batches with no labels, on real models: python -m benchmarks.batches [cifar10] [clinc150]

Each batch is drawn from the test rows, which the checkpoint's stored rows never include. The
features are cached, so only the first run is slow.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

import uqtool
from benchmarks.promises import quiet_folder
from uqtool.backbones.features import Features, Precomputed
from uqtool.data.corruptions import CORRUPTIONS, corrupted
from uqtool.data.inputs import Vectors
from uqtool.data.relations import Grouping
from uqtool.data.rows import Rows
from uqtool.evaluation.batch import assess_batch
from uqtool.messages import recording
from uqtool.options.parse import parse_options
from uqtool.predictor.predictor import Member
from uqtool.predictor.stored import Stored
from uqtool.tasks.plan import Plan, RowReader

CASES = {
    "cifar10": ({"model": "timm/resnet18.a1_in1k", "image_size": 128}, ["svhn", "cifar100"]),
    "clinc150": ({"model": "sentence-transformers/all-MiniLM-L6-v2"}, ["clinc150:oos"]),
}
ROWS, DAMAGED_ROWS, DRAWS = 1000, 600, 40
SEED = 1  # the estimate was chosen on the rows of seed 0
OUTLIER_SHARES = (0.05, 0.15, 0.3)
Batch = tuple[np.ndarray, np.ndarray]  # features, and labels with -1 for an outlier


class Case:
    def __init__(self, name: str) -> None:
        options, outliers = CASES[name]
        self.options = parse_options("evaluate", {"no_examples": True})
        with quiet_folder() as out:
            uqtool.fit_head(data=name, out=out, quiet=True, **options)
            self.manifest, model = Stored.read(out).open(self.options)
        reader = RowReader(self.manifest.inputs, model.task, self.options)
        self.test = reader.labelled(name, reader.sources.open(name).scored_table())
        self.member, self.generator = model.members["fitted"], np.random.default_rng(SEED)
        sets = reader.named_sets(outliers, "--ood")
        self.outliers = {
            k: self.read(rows.sample(DAMAGED_ROWS, SEED).inputs) for k, rows in sets.items()
        }
        self.clean = self.read(self.test.inputs), self.test.targets
        source = _Joined(self.widths)
        members = {name: Member(source, each.head) for name, each in model.members.items()}
        self.model = replace(model, members=members)

    def read(self, inputs: Any) -> np.ndarray:
        found = self.member.features(inputs, "rows")
        parts = {"last": found.last, **{k: x for k, x in found.layers.items() if k != "cut"}}
        self.widths = {name: each.shape[1] for name, each in parts.items()}
        return torch.cat([*parts.values()], dim=1).numpy()

    def mixed(self, batch: Batch, concentration: float | None, rows: int = ROWS) -> Batch:
        """Draw without replacement, so that a skewed mix may have fewer rows."""
        features, labels = batch
        counts = np.bincount(labels)
        mix = counts / counts.sum()
        if concentration:
            mix = self.generator.dirichlet(np.full(len(counts), concentration))
        chances = mix[labels] / counts[labels]
        kept = self.generator.random(len(labels)) < chances * min(rows, 1 / chances.max())
        return features[kept], labels[kept]

    def damaged(self) -> Iterator[tuple[str, Batch]]:
        rows = self.test.sample(DAMAGED_ROWS, SEED)
        for kind in CORRUPTIONS[rows.inputs.modality]:
            for severity in (1, 2, 3, 4, 5):
                yield (
                    f"{kind} {severity}",
                    (self.read(corrupted(rows.inputs, kind, severity)), rows.targets),
                )

    def contaminated(self) -> Iterator[tuple[str, Batch]]:
        for name, strange in self.outliers.items():
            for share in OUTLIER_SHARES:
                features, labels = self.mixed(self.clean, None, round(DAMAGED_ROWS * (1 - share)))
                added = self.generator.permutation(strange)[: round(DAMAGED_ROWS * share)]
                yield (
                    f"{name} {share}",
                    (np.vstack([features, added]), np.append(labels, [-1] * len(added))),
                )

    def adapt(self, batch: Batch) -> dict[str, float]:
        inputs, labels, found = Vectors(batch[0]), batch[1], {}
        changed = self.model.adapted(inputs, "the batch")
        for name, model in (("plain", self.model), ("adapted", changed)):
            columns = next(model.predictions(inputs, "the batch"))
            found[name] = -np.log(columns["probabilities"][np.arange(len(labels)), labels]).mean()
        pairs = zip(labels, columns["prediction_set"].to_pylist(), strict=True)
        covered = np.mean([model.task.labels[label] in each for label, each in pairs])
        return found | {
            "applied": changed.shift is not None,
            "coverage": covered,
            "rows": len(labels),
        }

    def estimate(self, batch: Batch) -> dict[str, float]:
        inputs, labels = Vectors(batch[0]), batch[1]
        rows = Rows("the batch", self.test.take(np.arange(len(labels))).tables, inputs)
        plan = Plan(
            test=rows, grouping=Grouping(is_named=True), ood={}, shift={}, segments=None, fgsm=[]
        )
        figures = assess_batch(self.model, self.manifest, plan, self.options).report["models"][
            "fitted"
        ]
        frames, guess = self.model.score(rows).frames, figures["estimated_accuracy"]
        truth = {name: (frame["prediction"] == labels).mean() for name, frame in frames.items()}
        return {
            "accuracy": truth["fitted"],
            "error": abs(guess["value"] - truth["fitted"]),
            "probe's error": abs(frames["temperature"]["confidence"].mean() - truth["temperature"]),
            "in range": guess["low"] <= truth["fitted"] <= guess["high"],
            "width": guess["high"] - guess["low"],
            "drift seen": figures["drift"]["low"] > 0,
            "outlier_share": figures["outlier_share"]["value"],
        }


class _Joined(Precomputed):
    def __init__(self, widths: dict[str, int]) -> None:
        super().__init__()
        self.widths = widths

    def forward(self, rows: Any, batch: Any) -> Features:
        parts = dict(zip(self.widths, rows.split([*self.widths.values()], dim=1), strict=True))
        return Features(parts.pop("last"), parts)


def show(title: str, rows: dict[str, Any]) -> pd.DataFrame:
    table = pd.DataFrame(rows).T.astype(float)
    print(f"\n{title}\n{table.round(3).to_string()}", flush=True)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES))
    for name in parser.parse_args().cases:
        with recording(quiet=True, silent=True), torch.no_grad():
            case = Case(name)
            damaged, contaminated = dict(case.damaged()), dict(case.contaminated())

            def means(measure: Any, concentration: float | None, case: Case = case) -> pd.Series:
                draws = (measure(case.mixed(case.clean, concentration)) for _ in range(DRAWS))
                return pd.DataFrame(draws).mean()

            mixes = {"same mix": None, "Dirichlet(1)": 1, "Dirichlet(0.3)": 0.3}
            show(f"{name}: NLL", {k: means(case.adapt, x) for k, x in mixes.items()})
            table = show("Damaged", {k: case.adapt(batch) for k, batch in damaged.items()})
            print(f"Worst harm: {(table.adapted - table.plain).max():+.3f}")
            show("Accuracy, clean", {k: means(case.estimate, mixes[k]) for k in [*mixes][:2]})
            table = show(
                "Changed", {k: case.estimate(x) for k, x in (damaged | contaminated).items()}
            )
            parts = {"damaged": [*damaged], "contaminated": [*contaminated], "all": table.index}
            show("Means", {k: table.loc[rows].mean() for k, rows in parts.items()})


if __name__ == "__main__":
    main()
