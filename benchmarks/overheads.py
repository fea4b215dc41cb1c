"""What uqtool adds to work that a user would do anyway, each as a ratio within one run.

    OMP_NUM_THREADS=1 python -m benchmarks.overheads [CASE ...]

Times are CPU times, and the two sides take turns, so other load on the machine matters little.
"""

import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import numpy as np
import timm
import torch
from transformers import AutoModel, AutoTokenizer

import uqtool
from benchmarks.cases import run_cases
from benchmarks.features import IMAGE_MODEL, TEXT_MODEL
from uqtool.data.sources import Reader
from uqtool.heads.predictions import ClassPrediction
from uqtool.metrics import classification
from uqtool.metrics.calibration import classwise_ece, classwise_sums
from uqtool.metrics.classification import per_class, row_scores
from uqtool.metrics.summary import summarise
from uqtool.predictor.predictor import ROWS_AT_ONCE

MODEL = IMAGE_MODEL.model
FIT = {"model": MODEL, "data": "digits", "image_size": 128, "overwrite": True, "quiet": True}


def cpu_seconds(work: Callable[[], object]) -> float:
    def used() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    start = used()
    work()
    return used() - start


def compare(
    name: str, ours: Callable[[], object], theirs: Callable[[], object], repeats: int
) -> None:
    pairs = [(cpu_seconds(ours), cpu_seconds(theirs)) for _ in range(repeats + 1)][1:]
    ratios = sorted(a / b for a, b in pairs)
    a, b = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"{name}: {a:.3f} s against {b:.3f} s, {statistics.median(ratios):.3f}× "
        f"({ratios[0]:.3f} to {ratios[-1]:.3f})",
        flush=True,
    )


def help_page() -> None:
    def run(*command: object) -> Callable[[], object]:
        return lambda: subprocess.run(list(map(str, command)), check=True, capture_output=True)

    bare = run(sys.executable, "-c", "import typer, rich")
    program = Path(sys.executable).with_name("uqtool")
    compare("uqtool --help", run(program, "--help"), bare, 15)
    compare("uqtool fit-head --help", run(program, "fit-head", "--help"), bare, 15)


@torch.no_grad()
def predict_images(name: str, size: int, rows: int) -> None:
    """From pictures to every column, against the stock model on tensors that are ready."""
    report = uqtool.fit_head(
        name, "digits", image_size=size, max_rows=rows, overwrite=True, quiet=True
    )
    model = uqtool.load(quiet=True)
    if name.startswith("timm/"):
        plain = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=10).eval()
    else:
        plain = AutoModel.from_pretrained(name)
    images = model._manifest.read_inputs(Reader().open("digits:test").scored_table())
    pictures, pixels = [images[row] for row in range(64)], torch.randn(64, 3, size, size)
    used = report["method"]["details"]["depths"]["used"]
    print(f"{name} at {size} pixels, reading {len(used)} blocks of features")
    compare(
        "predict, every column",
        lambda: model.predict(pictures),
        lambda: [plain(x) for x in pixels.split(16)],
        7,
    )
    compare("probabilities, 1 image", lambda: model(pixels[:1]), lambda: plain(pixels[:1]), 31)


@torch.no_grad()
def predict_text() -> None:
    name = TEXT_MODEL.model
    uqtool.fit_head(name, "clinc150", overwrite=True, quiet=True)
    model, plain = uqtool.load(quiet=True), AutoModel.from_pretrained(name)
    texts = Reader().open("clinc150:test").scored_table().column("text").to_pylist()[:32]
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    compare("probabilities, 32 requests", lambda: model(**batch), lambda: plain(**batch), 101)


def second_head() -> None:
    with patch.dict(os.environ, UQTOOL_CACHE=str(Path("empty-cache").resolve())):
        first = cpu_seconds(lambda: uqtool.fit_head(**FIT))
        with patch("timm.create_model", side_effect=AssertionError("the backbone was loaded")):
            second = cpu_seconds(lambda: uqtool.fit_head(**FIT, head="laplace"))
    print(f"a second head: {second:.1f} s against {first:.1f} s, with no backbone loaded")


def report(rows: int = 50_000, classes: int = 1000, models: int = 3) -> None:
    """Every metric with its interval, from logits. `imagenet_size` times the whole command."""
    labels = torch.randint(classes, (rows,), generator=torch.Generator().manual_seed(0))
    logits = 2 * torch.randn(rows, classes, generator=torch.Generator().manual_seed(1))
    logits[torch.arange(rows), labels] += 8

    def metrics() -> None:
        frames = {}
        for model in range(models):
            parts, sums = [], 0
            for part, wanted in zip(
                *(x.split(ROWS_AT_ONCE) for x in (logits, labels)), strict=True
            ):
                log_probs = ClassPrediction.from_logits(part * (1 + model / 10)).log_probs
                parts.append(row_scores(log_probs, wanted))
                sums += classwise_sums(log_probs.exp(), wanted)
            frame = {key: np.concatenate([each[key] for each in parts]) for key in parts[0]}
            classwise_ece(sums, rows)
            per_class(frame, list(map(str, range(classes))))
            frames[str(model)] = frame
        summarise(frames, classification.statistics, seed=0)

    def sorts() -> None:
        for _ in range(models):
            logits.softmax(dim=1).argsort(dim=1)

    compare(f"the metrics of {models} models", metrics, sorts, 1)


CASES = {
    "help": help_page,
    "predict": lambda: predict_images(MODEL, 128, 300),
    "predict-resnet50": lambda: predict_images("timm/resnet50.a1_in1k", 160, 60),
    "predict-transformer": lambda: predict_images("facebook/dinov2-small", 140, 60),
    "predict-text": predict_text,
    "second-head": second_head,
    "report": report,
}


if __name__ == "__main__":
    run_cases(CASES, __doc__)
