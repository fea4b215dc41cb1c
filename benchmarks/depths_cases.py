"""The tasks on which reading several depths is measured, and their rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.depths_damage import otherwise_damaged
from benchmarks.features import IMAGE_MODEL, TEXT_MODEL
from benchmarks.heads_cases import balanced_order
from uqtool.backbones.depths import plan_taps
from uqtool.backbones.extractor import Extractor, pinned
from uqtool.backbones.loading.entry import choose_device
from uqtool.backbones.spec import LOADER, BackboneSpec, Runtime
from uqtool.data.corruptions import CORRUPTIONS, SEVERITIES, corrupted
from uqtool.data.guessing import guess_input_columns
from uqtool.data.inputs import Items
from uqtool.data.schema import InputSchema
from uqtool.data.sources import Reader

MODELS = {
    "resnet": IMAGE_MODEL,
    "minilm": TEXT_MODEL,
    "dinov2": BackboneSpec(model="facebook/dinov2-small", image_size=112),
    "distilbert": BackboneSpec(model="distilbert/distilbert-base-uncased"),
    "smollm2": BackboneSpec(model="HuggingFaceTB/SmolLM2-135M-Instruct"),
}
STRESS_ROWS = 500
DAMAGED = ("corrupt", "other damage")
# The kinds of damage that a fit's copies have, by the scored kind that they resemble.
AKIN = {
    "noise": ("speckle", "dither"),
    "blur": ("pixelate", "resample"),
    "contrast": ("haze", "brightness"),
    "jpeg": ("posterise",),
}
AKIN["all"] = (*(kind for kinds in AKIN.values() for kind in kinds), "split", "join", "cut")


class Labelled(NamedTuple):
    items: Items
    labels: Tensor
    names: list[str]

    def take(self, rows: Tensor) -> "Labelled":
        return Labelled(self.items.take(rows.numpy()), self.labels[rows], self.names)


@dataclass(frozen=True)
class Task:
    model: str
    train: str
    test: str
    rows: int | None = None  # None is all of them
    pool: int | None = None  # the rows to sample from, and to test on, for a slow model
    shifts: tuple[str, ...] = ()  # one of DAMAGED, or a split
    outliers: tuple[str, ...] = ()
    is_skewed: bool = False  # the last class has a twentieth of the first one's rows
    as_number: bool = False
    without: tuple[str, ...] = ()  # further fits, each without the copies of one of `AKIN`
    rename: Callable[[list[str]], list[str]] = field(default=list)


CIFAR, SVHN = ("cifar10:train", "cifar10:test"), ("svhn:train", "svhn:test")
CLINC, SST = ("clinc150:train", "clinc150:test"), ("sst2:train", "sst2:validation")
TWEETS = ("tweeteval:validation", "tweeteval:test")
TASKS = {
    "cifar10-100": Task("resnet", *CIFAR, 100),
    "cifar10-500": Task("resnet", *CIFAR, 500),
    "cifar10-1500": Task("resnet", *CIFAR, 1500, shifts=DAMAGED, without=tuple(AKIN)),
    "cifar10-all": Task(
        "resnet", *CIFAR, shifts=DAMAGED, outliers=(SVHN[1], "cifar100:test"), without=("all",)
    ),
    "svhn": Task("resnet", *SVHN),
    "clinc150-450": Task("minilm", *CLINC, 450),
    "clinc150-all": Task(
        "minilm", *CLINC, shifts=("corrupt",), outliers=("clinc150:oos",), without=("all",)
    ),
    "sst2": Task("minilm", *SST, 1000, shifts=(TWEETS[1],)),
    "tweets": Task("minilm", *TWEETS, shifts=(SST[1],)),
    "skewed": Task("resnet", *CIFAR, 1000, is_skewed=True),
    "wrong-names": Task("minilm", *CLINC, 450, rename=lambda names: [*names[50:], *names[:50]]),
    "dinov2": Task("dinov2", *CIFAR, 500, pool=1000),
    "distilbert": Task("distilbert", *TWEETS),
    "smollm2": Task("smollm2", *SST, 400, pool=600),
    "svhn-as-number": Task("resnet", *SVHN, as_number=True),
}


@cache
def tapped(model: str) -> Extractor:
    runtime = Runtime(device=choose_device("auto"))
    spec = MODELS[model].model_copy(update={"loader": LOADER})
    extractor = Extractor(*pinned(spec, runtime), runtime)
    extractor.tap(plan_taps(extractor.info.stages, extractor.located.modality))
    return extractor


@cache
def read(split: str, count: int | None = None) -> Labelled:
    table = Reader().open(split).scored_table()
    modality, label = "image" if table.media else "text", next(iter(table.class_names))
    schema = InputSchema(modality=modality, columns=guess_input_columns(table, modality, [label]))
    ids, labels = np.unique(table.column(label).to_numpy(), return_inverse=True)
    names = [table.class_names[label][each] for each in ids]
    whole = Labelled(schema.read(table), torch.from_numpy(labels), names)
    return whole.take(balanced_order(whole.labels, 0)[:count]) if count else whole


def fitting_rows(task: Task, seed: int) -> Labelled:
    pool = read(task.train, task.pool)
    if task.rows is None:
        return pool
    if not task.is_skewed:
        return pool.take(balanced_order(pool.labels, seed)[: task.rows])
    return pool.take(_skewed(pool, task.rows, seed))


def test_rows(task: Task) -> Labelled:
    rows = read(task.test, task.pool)
    return rows.take(_skewed(rows, 600, 0)) if task.is_skewed else rows


def shifted(task: Task, shift: str) -> list[Labelled]:
    """`corrupt` gives every kind and severity of `--corrupt`."""
    if shift not in DAMAGED:
        return [read(shift)]
    clean = read(task.test, STRESS_ROWS)
    if shift != "corrupt":
        return [clean._replace(items=each) for each in otherwise_damaged(clean.items)]
    kinds = [(kind, level) for kind in CORRUPTIONS[clean.items.modality] for level in SEVERITIES]
    return [clean._replace(items=corrupted(clean.items, *each)) for each in kinds]


def _skewed(pool: Labelled, count: int, seed: int) -> Tensor:
    shares = 20.0 ** -(pool.labels / pool.labels.max())
    return shares.multinomial(count, generator=torch.Generator().manual_seed(seed))
