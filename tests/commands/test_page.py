import base64
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.commands import samples
from tests.commands.test_decisions import fraud

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = '<script>alert(1)</script><img src="x"> $\\bad{ {{7*7}}'
# A frame as narrow as a phone, from which the page can be measured.
PROBE = """<iframe src="report.html" width="390" height="800" onload="
  const page = this.contentDocument, all = (query) => [...page.querySelectorAll(query)];
  document.body.textContent = JSON.stringify({
    figures: all('figure').map((each) => each.id),
    unread: all('figure').filter((each) => !each.querySelector('.reading')).length,
    broken: all('img').filter((each) => !each.naturalWidth).length,
    images: all('img').length, scripts: all('script').length,
    overflow: page.documentElement.scrollWidth - this.width,
    links: all('[src], [href]').map((each) => (each.src || each.href).split(':')[0]),
    text: page.body.textContent,
  })"></iframe>"""


def browse(folder):
    if BROWSER is None:
        pytest.skip("Chromium is not installed")
    folder = Path(folder).resolve()
    (folder / "probe.html").write_text(PROBE)
    flags = [
        *("--headless", "--disable-gpu", "--disable-background-networking", "--no-first-run"),
        *(
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--no-proxy-server",
        ),
        *("--allow-file-access-from-files", "--enable-logging=stderr", "--dump-dom"),
        *(f"--user-data-dir={folder}/profile", f"--log-net-log={folder}/net.json"),
        *(
            ["--no-sandbox"] if os.geteuid() == 0 else []
        ),  # Chromium does not start as root otherwise
    ]
    done = subprocess.run(
        [BROWSER, *flags, (folder / "probe.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=180,
    )
    found = json.loads(html.unescape(re.search(r"<body>(.*)</body>", done.stdout, re.S)[1]))
    # The browser's own requests have no initiator; a page's has one, or its policy logs an error.
    initiators = re.findall(r'"initiator":"([^"]*)"', (folder / "net.json").read_text())
    assert set(initiators) <= {"not an origin"} and set(found["links"]) == {"data"}
    assert ":CONSOLE" not in done.stderr
    assert found["broken"] == found["unread"] == found["scripts"] == 0 and found["overflow"] <= 0
    return found


@pytest.mark.fits("with no search")
def test_an_image_report_shows_every_figure(cli, given):
    options = ["--head", "vc", "--max-steps", 30, "--learning-curve", "--corrupt", "--fgsm", 2]
    cli("fit-head", given.vit, "--data", given.images, "--ood", given.noise, *options)

    found = browse("uq-checkpoint")

    corruptions = [f"corruption-{name}" for name in ("noise", "blur", "contrast", "jpeg")]
    assert found["figures"] == [
        "reliability",
        "ranking",
        "risk-coverage",
        "ood-0",
        *corruptions,
        "fgsm",
        "learning-curve",
        "latent",
    ]
    assert "The strangest inputs" in found["text"] and "How this run was made" in found["text"]


@pytest.mark.fits("with no search")
def test_users_text_stays_text_or_can_be_left_out(cli, given):
    rows = samples.texts().replace({"label": {"cat": HOSTILE}}).assign(team=HOSTILE)
    rows["text"] += " <script>private()</script>"
    cli(
        "fit-head",
        given.encoder,
        "--data",
        samples.write(rows, "d.csv"),
        "--group-column",
        "team",
        "--ood",
        f"<i>$x^={given.texts}",
        "--examples",
    )
    cli("evaluate", "--no-examples")

    text = browse("uq-checkpoint")["text"]
    assert HOSTILE in text and "<script>private()" in text and "against <i>$x^" in text
    assert not any(b"private" in file.read_bytes() for file in Path("uq-report").iterdir())


@pytest.mark.fits("with no search")
def test_regression_and_nvib_reports_show_their_figures(cli, given):
    cli(
        "fit-head",
        "--data",
        given.numbers,
        "--head",
        "auto",
        "--time-budget",
        0,
        "--out",
        "numbers",
    )
    cli(
        "nvib-regularise",
        given.t5,
        "--data",
        given.pairs,
        "--trials",
        2,
        "--max-new-tokens",
        4,
        "--out",
        "searched",
    )
    cli("nvib-regularise", given.bert, "--data", given.texts, "--tau-alpha", 0, "--out", "fixed")

    assert browse("numbers")["figures"] == ["regression"]
    assert browse("searched")["figures"][:2] == ["reliability", "search"]
    assert browse("fixed")["figures"] == ["reliability", "ranking", "risk-coverage", "prior-mass"]


@pytest.mark.fits("with no search")
def test_no_file_of_a_report_names_a_folder_of_this_machine(cli, given, tmp_path):
    cli("fit-head", given.vit, "--data", given.images, "--ood", f"odd={given.noise}")
    cli("evaluate", tmp_path / "uq-checkpoint", "--markdown", "uq-report/summary.md")

    for file in (*Path().glob("*/report.*"), Path("uq-report/summary.md")):
        assert str(given.root.parent) not in file.read_text(), file


def test_a_probe_is_called_one_wherever_it_is_shown(cli, fitted):
    shown = cli("evaluate", fitted("table"), "--markdown", "m.md").out
    page = Path("uq-report/report.html").read_text()
    drawn = [
        base64.b64decode(each).decode() for each in re.findall(r"svg\+xml;base64,([^\"]+)", page)
    ]

    for text in (shown, Path("m.md").read_text(), page.partition("<body>")[2], "".join(drawn)):
        assert "probe" in text and not re.search(r"\boriginal\b", text)


@pytest.mark.fits("with few trees")
def test_under_a_target_recall_a_group_has_its_size_and_no_baseline_wins_by_missing_it(cli):
    rows = fraud(3000, 0, 2).assign(shop=["east", "west"] * 1500)
    options = ("--hidden", "none", "--target-recall", 0.9, "--group-column", "shop", "--json")

    report = cli("fit-head", "--data", samples.write(rows, "rows.csv"), *options).json

    page = Path("uq-checkpoint/report.html").read_text()
    for name, figures in report["models"]["fitted"]["group"].items():
        assert f"{name}<small>{figures['nll']['rows']} rows" in page
    assert report["models"]["temperature"]["recall"]["value"] > 0.85
    assert not {"accuracy", "f1"} & report["differences"]["temperature"].keys()
