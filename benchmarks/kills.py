"""Kill `fit-head --overwrite` at random moments, and load what is left. Linux only.

    python -m benchmarks.kills [--kills 50]

Half of the kills fall anywhere in the run. The others wait until it starts to write.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

import uqtool
from uqtool.cli.app import main as command

DRAFT = Path("uq-checkpoint/.writing/uqtool.json")


def fit(seed: int) -> multiprocessing.process.BaseProcess:
    def run() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        command(f"fit-head --data rows.csv --hidden none --overwrite --quiet --seed {seed}".split())

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def wait_for_draft(process: multiprocessing.process.BaseProcess) -> None:
    started = time.time()  # an earlier kill may have left a draft
    while process.is_alive():
        with suppress(FileNotFoundError):
            if DRAFT.stat().st_mtime > started:
                return
        time.sleep(0.005)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills, chance = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        rows = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=list("abc"))
        rows.assign(label=np.where(rows.a + rows.b > rows.c, "up", "down")).to_csv("rows.csv")
        uqtool.fit_head(data="rows.csv", hidden="none", quiet=True)  # pays for the imports once

        start = time.monotonic()
        wait_for_draft(process := fit(0))
        drafted = time.monotonic()
        process.join()
        whole, writing = time.monotonic() - start, time.monotonic() - drafted

        outcomes: Counter[str] = Counter()
        while outcomes["killed"] < kills:
            process = fit(seed := outcomes.total() + 1)
            if aimed := outcomes["killed"] % 2:
                wait_for_draft(process)
            time.sleep(chance.uniform(0, writing if aimed else whole))
            process.kill()
            process.join()
            outcomes["killed" if process.exitcode else "finished first"] += 1
            assert len(uqtool.load(quiet=True).predict(rows)) == len(rows), seed
        print(f"{dict(outcomes)}; the checkpoint loaded and predicted after every run")


if __name__ == "__main__":
    main()
