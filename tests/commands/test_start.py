"""What a command imports decides how soon it answers."""

import subprocess
import sys

import pytest

RUN = """
import sys
from uqtool.cli.app import main
try:
    main(sys.argv[1:])
except SystemExit as stop:
    print(stop.code, *sorted({"torch", "transformers", "timm", "scipy.stats"} & sys.modules.keys()))
"""


def imported(folder, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", RUN, *map(str, arguments)],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    return done.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    "mistake",
    [
        "fit-head ./modle --data digits",
        "fit-head --data digits --ood far=rows.cvs",
        "fit-head --data digits --task clasification",
        "predict chekpoint --data digits --out p.csv",
    ],
)
def test_a_mistyped_path_or_option_is_refused_without_torch(tmp_path, mistake):
    assert imported(tmp_path, *mistake.split()) == "2"


def test_predicting_a_table_needs_no_library_of_models(tmp_path, given, fitted):
    assert (
        imported(tmp_path, "predict", fitted("table"), "--data", given.table, "--out", "p.csv")
        == "0 torch"
    )
