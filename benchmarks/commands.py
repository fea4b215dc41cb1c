"""Whole commands, each in a process of its own, against what a user would wait for anyway.

OMP_NUM_THREADS=1 python -m benchmarks.commands [CASE ...]   # Linux only
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.cases import run_cases

TORCH = ["-c", "import torch"]
COPY = ["-c", "import torch, pandas; pandas.read_csv('new.csv').to_parquet('copy.parquet')"]
PREDICT = "-m uqtool predict --data new.csv --out out.parquet --overwrite --quiet"


class Usage(NamedTuple):
    seconds: float  # of CPU
    peak: float  # GB, mapped files included
    heap: float  # GB, sampled


def run(arguments: list[str], code: int = 0) -> Usage:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL if code else None}
    process, heap = subprocess.Popen([sys.executable, *arguments], **quiet), 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        status = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2]
        heap = max(heap, int((status.split() or ["0"])[0]))
        time.sleep(0.02)
    if os.waitstatus_to_exitcode(ended[1]) != code:
        sys.exit(f"{' '.join(arguments)} did not end with the code {code}")
    usage = ended[2]
    return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6, heap / 1e6)


def compare(name: str, ours: str, theirs: list[str], repeats: int, code: int = 0) -> None:
    pairs = [(run(ours.split(), code), run(theirs)) for _ in range(repeats)]
    ratio = statistics.median(a.seconds / b.seconds for a, b in pairs)
    a, b = pairs[-1]
    print(
        f"{name}: {ratio:.2f}× ({a.seconds:.1f} s against {b.seconds:.1f} s), heap {a.heap:.2f} GB "
        f"against {b.heap:.2f} GB",
        flush=True,
    )


def table(rows: int, seed: int, categories: int) -> pd.DataFrame:
    """Eight numbers and two categories. The class is not linear in them, so a layer is used."""
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(generator.normal(size=(rows, 8)).round(4)).add_prefix("x")
    for name in ("shop", "item"):
        frame[name] = np.char.add(name, generator.integers(categories, size=rows).astype(str))
    noisy = frame.x0 * frame.x1 + frame.x2 + 0.3 * generator.normal(size=rows)
    return frame.assign(label=np.array(["low", "middle", "high"])[np.digitize(noisy, [-0.5, 0.5])])


def predict(rows: tuple[int, ...], theirs: list[str], repeats: int, categories: int = 5) -> None:
    table(3000, 0, categories).to_csv("fit.csv", index=False)
    run(["-m", "uqtool", "fit-head", "--data", "fit.csv", "--overwrite", "--quiet"])
    for count in rows:
        table(count, 1, categories).drop(columns="label").to_csv("new.csv", index=False)
        size = Path("new.csv").stat().st_size / 1e9
        compare(
            f"predict, {count:,} rows ({size:.2f} GB), {categories} categories",
            PREDICT,
            theirs,
            repeats,
        )


def refusal() -> None:
    for mistake in (
        "--data rows.cvs",
        "--data digits --task clasification",
        "./modle --data digits",
    ):
        compare(f"fit-head {mistake}", f"-m uqtool fit-head {mistake}", TORCH, 3, code=2)


def many_scores(rows: int = 1_000_000) -> None:
    generator = np.random.default_rng(0)
    is_fraud = generator.random(rows) < 0.05
    scores = 1 / (1 + np.exp(3 - 1.3 * generator.normal(2.5 * is_fraud)))
    logs = pd.DataFrame({"p_fraud": scores, "label": np.where(is_fraud, "fraud", "ok")})
    logs.to_csv("new.csv", index=False)
    fit, copy = "-m uqtool fit-head --data new.csv --probability-column p_fraud", run(COPY)
    for options in ("", "--target-recall 0.9"):
        used = run(f"{fit} --overwrite --quiet {options}".split())
        print(
            f"fit-head {options} on {rows:,} logged scores: peak {used.peak:.2f} GB "
            f"({used.peak / copy.peak:.1f}× a copy's), {used.seconds:.0f} s",
            flush=True,
        )


CASES = {
    "refusal": refusal,
    "few-rows": lambda: predict((20,), TORCH, 5),
    "many-rows": lambda: predict((1_000_000, 3_000_000), COPY, 1),
    "many-scores": many_scores,
    "wide-categories": lambda: predict((1_000_000,), COPY, 1, categories=200),
}


if __name__ == "__main__":
    run_cases(CASES, __doc__)
