"""The whole of `fit-head` and `evaluate` on synthetic embeddings of ImageNet's shape. Linux only.

OMP_NUM_THREADS=1 python -m benchmarks.imagenet_size [--rows 100000] [--width 2048]
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import commands
from benchmarks.heads_scale import Source
from uqtool.heads.core.chunks import chunks

CLASSES = 1000


def write(name: str, rows: int, width: int, seed: int) -> None:
    source, generator = Source(width, CLASSES), torch.Generator().manual_seed(seed)
    labels = torch.arange(rows) % CLASSES
    matrix = np.lib.format.open_memmap(f"{name}.npy", "w+", np.float32, (rows, width))
    for positions in chunks(torch.arange(rows)):
        matrix[positions] = source.features(labels[positions], generator)
    np.save(f"{name}-labels.npy", labels)


def run(command: str) -> float:
    usage = commands.run(["-m", "uqtool", *command.split()])
    print(
        f"uqtool {command}: {usage.seconds:.0f} CPU seconds, peak {usage.peak:.2f} GB, "
        f"heap {usage.heap:.2f} GB",
        flush=True,
    )
    return usage.seconds


def gradient_pass(rows: int) -> float:
    """Return the CPU seconds of one pass of a linear probe over the fitting rows."""
    features, labels = (torch.from_numpy(np.load(x)[:rows]) for x in ("fit.npy", "fit-labels.npy"))
    probe, start = torch.nn.Linear(features.shape[1], CLASSES), time.process_time()
    for x, y in zip(chunks(features), chunks(labels), strict=True):
        torch.nn.functional.cross_entropy(probe(x), y).backward()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="to fit on")
    parser.add_argument("--test-rows", type=int, default=50_000)
    parser.add_argument("--width", type=int, default=2048)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write("fit", options.rows * 5 // 4, options.width, seed=1)  # a fifth is kept to test on
        write("test", options.test_rows, options.width, seed=2)
        before = gradient_pass(options.rows)
        seconds = run("fit-head --data fit.npy --labels fit-labels.npy --task classification")
        one_pass = (before + gradient_pass(options.rows)) / 2
        print(f"fit-head: {seconds / one_pass:.0f} passes of {one_pass:.1f} s")
        models = json.loads(Path("uq-checkpoint/report.json").read_text())["models"]
        print("NLL:", {name: round(each["nll"]["value"], 3) for name, each in models.items()})
        print(f"head.safetensors: {Path('uq-checkpoint/head.safetensors').stat().st_size:,} bytes")
        seconds = run("evaluate --data test.npy --labels test-labels.npy")

    logits = torch.randn(options.test_rows, CLASSES)
    start = time.process_time()
    logits.softmax(dim=1).argsort(dim=1)
    print(f"evaluate: {seconds / 3 / (time.process_time() - start):.1f} sorts for each of 3 models")


if __name__ == "__main__":
    main()
