"""The tasks that the heads and their peers are compared on."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.features import load
from uqtool.heads.base import FitData

# Data set -> numbers of fitting rows. None stands for all of them.
CLASS_TASKS = {"cifar10": (100, 500, None), "clinc150": (500, None)}
STRANGERS = {
    "cifar10": {"svhn": ("svhn", "test"), "cifar100": ("cifar100", "test")},
    "clinc150": {"oos": ("clinc150", "oos")},
}
TABLES = ("concrete", "energy", "power", "wine", "yacht")
OUTLIER_SHARE = 0.1
OUTLIER_SPREAD = 5.0  # in deviations of the target

_features = cache(load)


@dataclass(frozen=True, kw_only=True)
class Case:
    task: str
    repeat: int  # the seed, and for a table also its split
    data: FitData
    test_features: Tensor
    test_targets: Tensor
    strangers: dict[str, Tensor] = field(default_factory=dict)


def cases(wanted: list[str], repeats: int) -> Iterator[Case]:
    """Yield the cases of every task whose name starts with one of `wanted`."""
    prefixes = tuple(wanted or [""])
    for name, sizes in CLASS_TASKS.items():
        for rows in sizes:
            if (task := f"{name}-{rows or 'all'}").startswith(prefixes):
                yield from (_class_case(task, name, rows, seed) for seed in range(repeats))
    for outliers in (False, True):
        for name in TABLES:
            if (task := f"{name}-{'outliers' if outliers else 'clean'}").startswith(prefixes):
                for split in range(repeats):
                    yield _table_case(task, name, split, outliers)


def balanced_order(labels: Tensor, seed: int) -> Tensor:
    """Shuffle the rows so that each class's n-th row comes before any class's next one."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    seen = torch.nn.functional.one_hot(labels[order]).cumsum(dim=0)
    return order[seen.gather(1, labels[order, None])[:, 0].argsort(stable=True)]


def _class_case(task: str, name: str, rows: int | None, seed: int) -> Case:
    features, labels = map(torch.as_tensor, _features(name, "train"))
    test_features, test_labels = map(torch.as_tensor, _features(name, "test"))
    kept = balanced_order(labels, seed)[:rows]
    return Case(
        task=task,
        repeat=seed,
        data=FitData(
            task="classification",
            features=features[kept],
            targets=labels[kept],
            classes=int(labels.max()) + 1,
            seed=seed,
        ),
        test_features=test_features,
        test_targets=test_labels,
        strangers={
            key: torch.as_tensor(_features(*source)[0]) for key, source in STRANGERS[name].items()
        },
    )


def _table_case(task: str, name: str, split: int, outliers: bool) -> Case:
    folder = Path(os.environ["UQTOOL_DATA"]) / "uci"
    table = torch.from_numpy(np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1))
    is_test = torch.zeros(len(table), dtype=torch.bool)
    is_test[json.loads((folder / f"{name}.splits.json").read_text())[split]] = True
    targets = table[~is_test, -1:]
    if outliers:
        generator = torch.Generator().manual_seed(1000 + split)
        hit = torch.randperm(len(targets), generator=generator)[: int(OUTLIER_SHARE * len(targets))]
        shifts = torch.randn(len(hit), 1, generator=generator, dtype=torch.float64)
        targets[hit] += OUTLIER_SPREAD * targets.std() * shifts
    return Case(
        task=task,
        repeat=split,
        data=FitData(
            task="regression",
            features=table[~is_test, :-1],
            targets=targets,
            tabular=True,
            seed=split,
        ),
        test_features=table[is_test, :-1],
        test_targets=table[is_test, -1:],
    )
