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

from uqtool.backbones.batching import allocate
from uqtool.backbones.depths import NARROWEST
from uqtool.fitting.taps import MOST_COPIES
from uqtool.heads.base import FitData, Head
from uqtool.heads.baselines import fit_baselines
from uqtool.heads.core.chunks import chunks
from uqtool.heads.core.folds import held_out_rows, make_folds
from uqtool.heads.core.footprint import linear_fit_bytes
from uqtool.heads.depth.candidates import Depths, Extra
from uqtool.heads.depth.fit import fit_with_depths
from uqtool.heads.depth.head import BlockWidths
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


def write_features(path: Path, rows: int, width: int, classes: int, seed: int) -> None:
    source, generator = Source(width, classes), torch.Generator().manual_seed(seed)
    with path.open("wb") as file:
        for labels in chunks(torch.arange(rows) % classes):
            source.features(labels, generator).numpy().tofile(file)


def fit_depths(data: FitData) -> Head:
    """The depths are a second view of each row, as wide as at ImageNet's size."""
    layout = BlockWidths(widths=torch.tensor([NARROWEST // 16] * 16))
    rows = held_out_rows(make_folds(data))[:MOST_COPIES]
    clean = data.features[rows], data.layers["depths"][rows]
    copies = Extra(*(each + torch.randn_like(each) for each in clean), rows)
    depths = Depths(layout=layout, copies=copies, kinds=rows[:, None], allocate=allocate)
    return fit_with_depths(data, fit_vbll, depths).head


FITS = {
    "vbll": lambda data: fit_vbll(data).head,
    "depths": fit_depths,
    "baselines": lambda data: fit_baselines(data)[1].head,
}


def memory_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def measure(method: str, path: Path, rows: int, width: int, classes: int) -> dict[str, float]:
    features, depths = (
        torch.from_numpy(np.memmap(path / name, np.float32, "c", shape=(rows, columns)))
        for name, columns in (("last", width), ("depths", NARROWEST))
    )
    data = FitData(
        task="classification",
        features=features,
        layers={"depths": depths},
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
    head: Head = FITS[method](data)
    figures = {
        "CPU seconds": time.process_time() - started,
        "peak GB": memory_bytes("VmHWM") / 1e9,
        "allocated GB": (allocated - idle) / 1e9,
        "estimated GB": linear_fit_bytes(rows, width, classes) / 1e9,
        "head MB": sum(tensor.nbytes for tensor in head.state_dict().values()) / 1e6,
    }
    labels = torch.arange(TEST_ROWS) % classes
    generator = torch.Generator().manual_seed(2)
    last, depths = (Source(x, classes).features(labels, generator) for x in (width, NARROWEST))
    prediction = head.read(last, {"depths": depths})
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
    parser.add_argument("--methods", nargs="+", choices=FITS)
    options = parser.parse_args()

    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder)
        for rows in options.rows:
            shape = rows, options.width, options.classes
            write_features(path / "last", *shape, seed=1)
            write_features(path / "depths", rows, NARROWEST, options.classes, seed=3)
            for method in options.methods or FITS:
                with ProcessPoolExecutor(1, spawn) as pool:
                    figures = pool.submit(measure, method, path, *shape).result()
                listed = ", ".join(f"{name} {value:.3f}" for name, value in figures.items())
                print(f"{' x '.join(map(str, shape))}, {method}: {listed}", flush=True)


if __name__ == "__main__":
    main()
