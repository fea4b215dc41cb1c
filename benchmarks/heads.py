"""Every head beside its peers, on the same features. Prints the tables of docs/benchmarks.md.

    UQTOOL_DATA=DATA OMP_NUM_THREADS=1 python -m benchmarks.heads [TASK ...] [--results FOLDER]

Needs `pip install -e '.[bench]'`.
"""

import argparse
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.heads_cases import Case, cases
from benchmarks.heads_runs import Result, Store, score, timed
from benchmarks.heads_tables import Results, print_tables
from benchmarks.peers import PEERS
from uqtool.heads import auto
from uqtool.heads.registry import find_fitter
from uqtool.options.heads import HeadSettings

QUICKER = {
    "vbll --hidden none --noise gaussian": HeadSettings(hidden="none", noise="gaussian"),
    "vbll --hidden random --max-steps 6": HeadSettings(hidden="random", max_steps=6),
}
ABLATIONS = {
    "vc --vc-objective no-discriminator": HeadSettings(vc_objective="no-discriminator"),
    "vc --vc-objective softmax": HeadSettings(vc_objective="softmax"),
    "diffusion --weight-prior learned": HeadSettings(weight_prior="learned"),
}
ABLATED_TASKS = ("cifar10-500",)


def variants(case: Case) -> dict[str, HeadSettings]:
    if not case.data.classes:
        return QUICKER
    return ABLATIONS if case.task in ABLATED_TASKS else {}


def run_heads(case: Case, wanted: list[str]) -> Iterator[tuple[str, Result]]:
    """Fit each of auto's candidates once, and let auto choose among those very fits."""
    trials = []
    for name, fitter in auto.candidates(case.data).items():
        if name in wanted or "auto" in wanted:
            fit, seconds = timed(partial(fitter, case.data))
            trials.append(auto.Trial(name=name, seconds=seconds, fit=fit))
            yield name, score(case, fit.head, seconds, fit.details)
    for name, settings in variants(case).items():
        if name in wanted:
            fitter = find_fitter(name.split()[0], case.data.task)
            fit, seconds = timed(partial(fitter, replace(case.data, settings=settings)))
            yield name, score(case, fit.head, seconds, fit.details)
    if "auto" in wanted:
        fit = auto.choose(case.data, trials)
        yield "auto", score(case, fit.head, sum(trial.seconds for trial in trials), fit.details)


def run_case(case: Case, store: Store, only: list[str] | None) -> dict[str, Result]:
    """Return the stored results of a case, first running whatever is missing."""
    heads, peers = [*auto.candidates(case.data), "auto", *variants(case)], PEERS[case.data.task]
    if only:
        heads = [name for name in heads if name in ("vbll", *only)]
        peers = {name: fitter for name, fitter in peers.items() if name in only}
    if not all(store.read(case, name) for name in heads):
        for name, result in run_heads(case, heads):
            store.write(case, name, result)
    for name, fitter in peers.items():
        if not store.read(case, name):
            peer, seconds = timed(partial(fitter, case.data))
            store.write(case, name, score(case, peer.predict, seconds, peer.details))
    return {name: result for name in (*heads, *peers) if (result := store.read(case, name))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", help="prefixes, such as cifar10-500 or concrete")
    parser.add_argument("--repeats", type=int, default=5, help="seeds or splits for each task")
    parser.add_argument("--only", nargs="+", help="the methods to run beside vbll")
    parser.add_argument("--results", type=Path, help="keep results here, and reuse those found")
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    # The first optimiser imports for seconds, which must not count against a peer.
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])

    results: Results = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as scratch:
        store = Store(options.results or Path(scratch))
        for case in cases(options.tasks, options.repeats):
            print(f"{case.task}, repeat {case.repeat}", file=sys.stderr, flush=True)
            for name, result in run_case(case, store, options.only).items():
                results[case.task][name].append(result)
    print_tables(results, peers={name for each in PEERS.values() for name in each})


if __name__ == "__main__":
    main()
