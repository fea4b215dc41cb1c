"""What is said of a checkpoint that is not there, before any model is looked for."""

from pathlib import Path

import pytest

from uqtool.commands.paths import check_paths
from uqtool.commands.run import parse
from uqtool.errors import InputError


@pytest.fixture(autouse=True)
def checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("resnet18-uq", "runs/first", "runs/second"):
        Path(name).mkdir(parents=True)
        Path(name, "uqtool.json").touch()
    Path("google/bert").mkdir(parents=True)


def check(command, name, **options):
    check_paths(parse(command, {"checkpoint": name, "data": "digits", "out": "o.csv"} | options))


@pytest.mark.parametrize(
    ("name", "meant"), [("runs/secnod", "runs/second"), ("resnet18-qu", "resnet18-uq")]
)
def test_a_mistyped_checkpoint_is_not_taken_for_a_model_on_the_hub(name, meant):
    for command, options in (("evaluate", {}), ("predict", {"classes": "a,b"})):
        with pytest.raises(InputError, match=f"no such folder exists. Did you mean {meant}"):
            check(command, name, **options)
    with pytest.raises(InputError, match=f"{name}: no such folder exists"):
        check("predict", name)


@pytest.mark.parametrize("name", ["resnet18", "google/vit", "owner/model", "hf-hub:runs/secnod"])
def test_other_names_may_still_be_on_the_hub(name):
    check("evaluate", name)


def test_a_folder_that_exists_is_said_to_lack_the_manifest():
    with pytest.raises(InputError, match=r"it has no uqtool\.json"):
        check("predict", "runs")
