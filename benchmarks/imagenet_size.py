"""The whole of `fit-head` and `evaluate` on synthetic embeddings of ImageNet's shape. Linux only.

OMP_NUM_THREADS=1 python -m benchmarks.imagenet_size [--rows 100000] [--width 2048]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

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
    """Return CPU seconds. The heap is sampled, as the kernel's peak counts mapped files too."""
    process = subprocess.Popen([sys.executable, "-m", "uqtool", *command.split()])
    heap = 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        status = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2]
        heap = max(heap, int((status.split() or ["0"])[0]))
        time.sleep(0.05)
    _, code, usage = ended
    if code:
        sys.exit(f"uqtool {command} failed")
    seconds = usage.ru_utime + usage.ru_stime
    print(
        f"uqtool {command}: {seconds:.0f} CPU seconds, peak {usage.ru_maxrss / 1e6:.2f} GB, "
        f"heap {heap / 1e6:.2f} GB",
        flush=True,
    )
    return seconds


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
        run("fit-head --data fit.npy --labels fit-labels.npy --task classification")
        print(f"head.safetensors: {Path('uq-checkpoint/head.safetensors').stat().st_size:,} bytes")
        seconds = run("evaluate --data test.npy --labels test-labels.npy")

    logits = torch.randn(options.test_rows, CLASSES)
    start = time.process_time()
    logits.softmax(dim=1).argsort(dim=1)
    print(f"evaluate: {seconds / 3 / (time.process_time() - start):.1f} sorts for each of 3 models")


if __name__ == "__main__":
    main()
