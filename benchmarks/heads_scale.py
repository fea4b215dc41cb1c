"""The default head and the baselines on synthetic memory-mapped features of ImageNet's shape.

    OMP_NUM_THREADS=1 python -m benchmarks.heads_scale [--rows 10000 100000] [--width] [--classes]

Each fit runs in a process of its own, so that its peak memory is its own. Linux only.
"""

import argparse
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from uqtool.heads.base import FitData, Head
from uqtool.heads.baselines import fit_baselines
from uqtool.heads.core.chunks import chunks
from uqtool.heads.core.memory import linear_fit_bytes
from uqtool.heads.vbll.fit import fit_vbll

TEST_ROWS = 5_000
SIGNAL_WIDTH = 128
SEPARATION = 4.2  # length of a class's centre, in deviations of the noise


class Source:
    """Overlapping classes behind a ReLU, with a falling spectrum, as a backbone's features have."""

    def __init__(self, width: int, classes: int) -> None:
        generator = torch.Generator().manual_seed(0)
        centres = torch.randn(classes, SIGNAL_WIDTH, generator=generator)
        self.centres = SEPARATION * torch.nn.functional.normalize(centres, dim=1)
        sizes = torch.arange(1, SIGNAL_WIDTH + 1) ** -0.3
        self.mixing = sizes[:, None] * torch.randn(SIGNAL_WIDTH, width, generator=generator)
        self.mixing /= sizes.norm()

    def features(self, labels: Tensor, generator: torch.Generator) -> Tensor:
        signal = self.centres[labels] + torch.randn(len(labels), SIGNAL_WIDTH, generator=generator)
        noise = torch.randn(len(labels), self.mixing.shape[1], generator=generator)
        return (signal @ self.mixing + 0.3 * noise).relu()


def write_features(path: Path, rows: int, width: int, classes: int) -> None:
    source, generator = Source(width, classes), torch.Generator().manual_seed(1)
    with path.open("wb") as file:
        for labels in chunks(torch.arange(rows) % classes):
            source.features(labels, generator).numpy().tofile(file)


def memory_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def measure(method: str, path: Path, rows: int, width: int, classes: int) -> dict[str, float]:
    features = torch.from_numpy(np.memmap(path, np.float32, "c", shape=(rows, width)))
    data = FitData(
        task="classification",
        features=features,
        targets=torch.arange(rows) % classes,
        classes=classes,
    )
    # The kernel's own peak counts the mapped file's pages, which it can drop at will.
    idle = allocated = memory_bytes("RssAnon")

    def watch() -> None:
        nonlocal allocated
        while True:
            allocated = max(allocated, memory_bytes("RssAnon"))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    started = time.process_time()
    head: Head = fit_vbll(data).head if method == "vbll" else fit_baselines(data)[1].head
    figures = {
        "CPU seconds": time.process_time() - started,
        "peak GB": memory_bytes("VmHWM") / 1e9,
        "allocated GB": (allocated - idle) / 1e9,
        "estimated GB": linear_fit_bytes(rows, width, classes) / 1e9,
        "head MB": sum(tensor.nbytes for tensor in head.state_dict().values()) / 1e6,
    }
    labels = torch.arange(TEST_ROWS) % classes
    prediction = head(Source(width, classes).features(labels, torch.Generator().manual_seed(2)))
    right = prediction.log_probs.argmax(dim=1) == labels
    return figures | {
        "accuracy": float(right.double().mean()),
        "NLL": float(prediction.nll(labels).mean()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--width", type=int, default=2_048)
    parser.add_argument("--classes", type=int, default=1_000)
    parser.add_argument("--methods", nargs="+", choices=["vbll", "baselines"])
    options = parser.parse_args()

    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "features.f32"
        for rows in options.rows:
            shape = rows, options.width, options.classes
            write_features(path, *shape)
            for method in options.methods or ["vbll", "baselines"]:
                with ProcessPoolExecutor(1, spawn) as pool:
                    figures = pool.submit(measure, method, path, *shape).result()
                listed = ", ".join(f"{name} {value:.3f}" for name, value in figures.items())
                print(f"{' x '.join(map(str, shape))}, {method}: {listed}", flush=True)


if __name__ == "__main__":
    main()
