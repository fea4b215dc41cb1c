"""The manual's commands, code and links, held to the product."""

import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest

from docs.reference import page
from uqtool.cli import app
from uqtool.options.commands import COMMANDS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
KNOWN = {*COMMANDS, "run"}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def commands_in(text):
    lines = re.findall(r"^\s*(?:\$ |run: )?uqtool (.*)", text.replace("\\\n", " "), re.M)
    return [shlex.split(line, comments=True) for line in lines if line.split()[0] in KNOWN]


DOCUMENTED = [each for path in PAGES for each in commands_in(path.read_text())]


@pytest.mark.parametrize("command", DOCUMENTED, ids=" ".join)
def test_every_documented_command_is_accepted(cli, monkeypatch, command):
    accepted = []
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(app, "_run_steps", accepted.extend)

    cli(*command)

    assert accepted


@pytest.mark.hub
@pytest.mark.slow
def test_the_job_runs_from_fit_to_daily_gate_to_server(cli):
    text = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("tutorial", "ci", "export"))
    names = {}
    for language, code in FENCED.findall(text):
        if language == "python":
            exec(code, names)
        elif language == "sh":
            for command in commands_in(code):
                cli(*command)

    assert Path("predictions.csv").exists() and Path("daily/report.html").exists()
    served = names["from_image"]("model", "strangers/5.png")
    expected = names["model"].predict([Path("strangers/5.png")]).iloc[0]
    assert served["probabilities"] == pytest.approx(expected.probabilities, abs=1e-3)
    assert (served["prediction"], served["is_ood"]) == (expected.prediction, expected.is_ood)
    cli("evaluate", "--data", "strangers", "--require", "outlier_share<=0.25", code=3)


@pytest.mark.hub
@pytest.mark.slow
def test_the_demo_ends_with_its_report_and_passes_the_gate(cli):
    out = cli("run", ROOT / "recipes/digits.yaml").out

    assert out.splitlines()[-1] == f"Report: {Path('uq-demo/report.html')}"
    assert "Every gate passed" in cli("run", ROOT / "recipes/gate.yaml").out


@pytest.mark.usefixtures("no_page")
def test_the_python_examples_run(cli):
    blocks = FENCED.findall((ROOT / "docs/python.md").read_text())
    names = {}

    exec("\n".join(code for language, code in blocks if language == "python"), names)

    assert len(names["predictions"]) == 5


def test_the_pipeline_example_runs(cli):
    ((_, code),) = FENCED.findall((ROOT / "docs/tables.md").read_text())
    names = {}

    exec(code, names)

    assert ((names["low"] <= names["y_new"]) & (names["y_new"] <= names["high"])).mean() > 0.8


def test_the_command_reference_is_current():
    assert (ROOT / "docs/commands.md").read_text() == page(), "run `make docs`"


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_has_every_option_of_help(cli, name):
    brief, whole = cli(name, "--help").out, cli(name, "--help-all").out

    section = page().partition(f"## {name}\n")[2].partition("\n## ")[0]
    flags = re.findall(r"^  (--[\w-]+)", whole, re.M)
    assert len(flags) >= len(fields(COMMANDS[name])) - 1
    assert all(f"`{each}" in section for each in flags)
    assert len(brief.splitlines()) <= 32 and "<" not in brief.replace("<=", "")


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", path.read_text())):
        file, _, anchor = target.partition("#")
        linked = path.parent / file if file else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], target
