"""Nothing of the user's is replaced unasked, and every output place is checked first."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import uqtool
from tests.commands import samples
from uqtool.storage import writing as files

pytestmark = [pytest.mark.usefixtures("no_page"), pytest.mark.fits("with no search")]


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("mine", "options", "message"),
    [
        ("mine/report.html", ["--out", "mine"], "did not write"),
        ("mine/report.json", ["--out", "mine"], "did not write"),
        ("mine/rows.parquet", ["--out", "mine"], "did not write"),
        ("README.md", ["--markdown", "README.md"], "did not write"),
        ("Makefile", ["--junit", "Makefile"], "did not write"),
        ("pom.xml", ["--junit", "pom.xml"], "did not write"),
        ("notes", ["--junit", "x", "--markdown", "x"], "both write"),
        ("notes", ["--junit", "uq-report/report.json"], "both write"),
        ("notes", ["--markdown", "notes/x.md"], "no writable folder"),
    ],
)
def test_evaluate_refuses_to_replace_what_it_did_not_write(cli, fitted, mine, options, message):
    Path(mine).parent.mkdir(exist_ok=True)
    Path(mine).write_text("## Mine\n")
    before = contents()

    assert message in cli("evaluate", fitted("table"), *options, code=2).err
    assert contents() == before


def test_evaluate_never_replaces_its_input(cli, fitted):
    Path("mine").mkdir()
    samples.table(60, seed=1).to_parquet("mine/rows.parquet")
    arguments = "--data", "mine/rows.parquet", "--out", "mine"

    assert "the input" in cli("evaluate", fitted("table"), *arguments, code=2).err
    assert len(pd.read_parquet("mine/rows.parquet")) == 60


def test_its_own_earlier_files_are_replaced_in_silence(cli, fitted, monkeypatch):
    monkeypatch.setattr("uqtool.report.files.render_page", lambda *_: "<title>uqtool report on x")
    arguments = "evaluate", fitted("table"), "--junit", "j", "--markdown", "m.md", "--quiet"
    cli(*arguments, "--require", "accuracy>=0.1")

    assert cli(*arguments).err == ""
    assert "accuracy" not in Path("j").read_text()

    Path("m.md").write_text(Path("m.md").read_text() + "\nMy remarks.\n")
    cli(*arguments, code=2)


def test_a_job_summary_is_added_to(cli, fitted, monkeypatch):
    Path("summary").write_text("Earlier in the step.\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(Path("summary").resolve()))

    cli("evaluate", fitted("table"), "--markdown", "summary")

    assert Path("summary").read_text().startswith("Earlier in the step.\n## It is right on")


def test_a_named_pipe_is_written_to(cli, fitted):
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(Path("pipe").read_text)
        cli("evaluate", fitted("table"), "--junit", "pipe")

    assert "<testsuites>" in read.result() and Path("pipe").is_fifo()


def run(*arguments, script="{}", **environment):
    command = script.format(f'"{sys.executable}" -m uqtool "$@"')
    words = ["bash", "-o", "pipefail", "-c", command, "-", *map(str, arguments)]
    return subprocess.run(words, env=os.environ | environment, capture_output=True, text=True)


def test_a_narrow_redirected_stdout_takes_the_summary_and_the_result(cli, fitted):
    folder = fitted("table")
    arguments = "evaluate", folder, "--baseline", folder, "--markdown", "/dev/stdout"

    done = run(*arguments, script="{{ echo first; {}; }} > log", PYTHONIOENCODING="cp1252")

    log = Path("log").read_text(errors="replace")
    assert done.returncode == 0, done.stderr
    assert log.startswith("first\n## Every gate passed") and log.endswith("report.html\n")


@pytest.mark.parametrize("script", ["{} >&-", "{} | true"])
def test_a_closed_stdout_changes_no_exit_code(cli, script):
    for options in ([], ["--json"]):
        done = run("cache", *options, script=script)
        assert (done.returncode, done.stderr) == (0, "")


def test_predict_never_replaces_its_input_or_its_checkpoint(cli, fitted):
    Path("d").mkdir()
    for split in ("train", "test"):
        samples.write(samples.table(30), f"d/{split}.csv")
    shutil.copytree(fitted("table"), "c")
    Path("link.csv").hardlink_to("d/test.csv")
    before = contents()

    for out in ("d/test.csv", "d/train.csv", "link.csv", "c/rows.parquet"):
        assert (
            "input" in cli("predict", "c", "--data", "d", "--out", out, "--overwrite", code=2).err
        )

    assert contents() == before
    for _ in range(2):
        cli("predict", "c", "--data", "d", "--out", "d/predicted.csv", "--overwrite")


def test_a_mounted_folder_serves_as_out(cli, given, monkeypatch):
    """Such a folder cannot be renamed, and its parent may be read-only."""
    Path("parent/out/lost+found").mkdir(parents=True)
    before = Path("parent").stat().st_mtime_ns, Path("parent/out").stat().st_ino
    monkeypatch.chdir("parent/out")

    for _ in range(2):
        cli("fit-head", "--data", given.table, "--hidden", "none", "--out", ".", "--overwrite")

    assert (Path("..").stat().st_mtime_ns, Path.cwd().stat().st_ino) == before
    assert uqtool.load(".").labels == ["ant", "bee", "cat"]


def test_a_file_that_is_mounted_alone_is_written_in_place(tmp_path, monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    (tmp_path / "f").write_text("old")
    monkeypatch.setattr(os, "replace", busy)

    files.write_files({tmp_path / "f": b"new"})

    assert contents(tmp_path) == {tmp_path / "f": b"new"}


def test_a_bundle_is_replaced_whole_but_never_as_an_input(cli, given):
    fit = "--data", given.texts, "--overwrite"
    cli("fit-head", given.encoder, *fit, "--bundle")

    assert "the input" in cli("fit-head", "uq-checkpoint/backbone", *fit, code=2).err
    cli("fit-head", "uq-checkpoint", *fit)
    assert len(uqtool.load().predict(["the cat"])) == 1
    cli("fit-head", given.encoder, *fit)
    assert not Path("uq-checkpoint/backbone").exists()


@pytest.mark.parametrize("flushes", range(4))
def test_a_full_disk_leaves_every_file_of_the_old_report(cli, fitted, given, monkeypatch, flushes):
    cli("evaluate", fitted("table"), "--junit", "j.xml")
    before, left = contents(), iter(range(flushes))

    def filling(*_):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", filling)

    cli("evaluate", fitted("table"), "--junit", "j.xml", "--data", given.table, code=1)
    assert contents() == before


def test_a_killed_job_s_draft_is_swept_and_a_living_one_s_is_not(tmp_path):
    (dead := tmp_path / f".{'a' * 32}.part").write_text("half")
    (mine := tmp_path / "download.part").write_text("mine")

    with files.replacing_file(tmp_path / "slow") as living:
        living.write_text("slow")
        files.write_files({tmp_path / "quick": b""})

    assert (tmp_path / "slow").read_text() == "slow" and mine.exists() and not dead.exists()


def test_a_cache_that_cannot_be_made_names_its_variable(cli, given, monkeypatch):
    Path("home").touch()
    monkeypatch.setenv("UQTOOL_CACHE", "home/cache")

    assert "UQTOOL_CACHE" in cli("fit-head", given.encoder, "--data", given.texts, code=2).err


def test_a_data_folder_may_hold_reports(cli, given):
    shutil.copytree(given.images, "photos")
    Path("photos/report.html").write_text("<p>Mine</p>")
    Path("rows").mkdir()
    samples.write(samples.table(), "rows/all.csv")

    assert cli("fit-head", given.vit, "--data", "photos", "--out", "c", "--json").json["rows"] == 14
    cli("fit-head", "--data", "rows", "--hidden", "none")
    for _ in range(2):
        assert cli("evaluate", "--data", "rows", "--out", "rows", "--json").json["rows"] == 60
