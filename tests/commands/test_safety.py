import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import uqtool
from uqtool.storage import checkpoint

pytestmark = [pytest.mark.usefixtures("no_page"), pytest.mark.fits("with no search")]


@pytest.fixture
def copy(cli, fitted):
    return Path(shutil.copytree(fitted("table"), "uq-checkpoint"))


def write(folder, number):
    files = {"head.safetensors": {"x": torch.full((1000,), number)}}
    with checkpoint.writing(folder, {"number": number}, files, overwrite=True):
        pass


def number_in(folder):
    manifest, files = checkpoint.read(folder)
    assert (files["head.safetensors"]["x"] == manifest["number"]).all()
    return manifest["number"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("step", range(6))
def test_a_kill_at_any_step_of_the_swap_leaves_a_whole_checkpoint(tmp_path, step):
    folder = tmp_path / "c"
    write(folder, 1)

    if (child := os.fork()) == 0:
        moments, rename = iter(range(6)), os.rename

        def dying_rename(*paths):
            for act in (lambda: rename(*paths), lambda: None):
                if next(moments) == step:
                    os._exit(9)
                act()

        os.rename = os.replace = dying_rename
        try:
            write(folder, 2)
        finally:
            os._exit(0)

    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert number_in(folder) == (1 if step == 0 else 2)
    write(folder, 3)
    assert number_in(folder) == 3
    assert {each.name for each in folder.iterdir()} <= {"head.safetensors", "uqtool.json", ".lock"}


def test_a_swap_that_the_first_release_left_unfinished_still_reads(tmp_path):
    write(tmp_path / ".c.previous", 1)

    assert number_in(tmp_path / "c") == 1


def test_jobs_that_share_an_output_never_mix(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: write(tmp_path / "c", number), range(12)))

    assert number_in(tmp_path / "c") in range(12)


def test_a_full_disk_leaves_the_old_checkpoint(cli, given, copy, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = {path.name: path.read_bytes() for path in copy.iterdir()}
    monkeypatch.setattr(os, "fsync", full)

    assert "disk is full" in cli("fit-head", "--data", given.table, "--overwrite", code=1).err
    assert before == {path.name: path.read_bytes() for path in copy.iterdir()}


def test_only_overwrite_replaces_and_it_keeps_the_users_own_files(cli, given, copy):
    (copy / "notes.txt").write_text("mine")

    assert "--overwrite" in cli("fit-head", "--data", given.numbers, code=2).err
    cli("fit-head", "--data", given.numbers, "--overwrite", "--hidden", "none")

    assert uqtool.load().labels == ["target"] and (copy / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("head.safetensors", lambda content: content[:-9], "head.safetensors is truncated"),
        ("head.safetensors", lambda content: content[:-1] + b"\x07", "was changed"),
        ("uqtool.json", lambda content: content[:99], "uqtool.json is truncated"),
        ("uqtool.json", lambda content: content.replace(b'"ant"', b'"eel"'), "was edited"),
        (
            "uqtool.json",
            lambda content: content.replace(b'"format": 1', b'"format": 2'),
            "newer format 2",
        ),
    ],
)
def test_damage_is_named(cli, copy, file, damage, message):
    (copy / file).write_bytes(damage((copy / file).read_bytes()))

    assert message in cli("evaluate", code=2).err


def test_reindenting_the_manifest_is_no_damage(copy):
    path = copy / "uqtool.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), newline="\r\n")

    assert uqtool.load().labels == ["ant", "bee", "cat"]
