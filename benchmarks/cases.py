"""The command line of a benchmark that is made of named cases."""

import argparse
import os
import tempfile
from collections.abc import Callable, Mapping


def run_cases(cases: Mapping[str, Callable[[], None]], description: str | None) -> None:
    """Run those that are named, or else all, in a scratch folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "cases", nargs="*", default=list(cases), metavar="CASE", help=", ".join(cases)
    )
    chosen = parser.parse_args().cases
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in chosen:
            cases[name]()
