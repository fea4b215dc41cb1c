import json
from contextlib import nullcontext
from types import SimpleNamespace
from typing import NamedTuple

import pytest

import uqtool
from tests.backbones import tiny
from tests.commands import samples
from tests.commands.shortcuts import FITS, fitting
from uqtool.cli.app import main

TAGS = ("O", "B-PET", "I-PET", "B-LOC", "I-LOC")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


def pytest_configure(config):
    config.addinivalue_line("markers", f"fits(how): heads are fitted {', or '.join(FITS)}")


@pytest.fixture(autouse=True)
def fitted_as_marked(request):
    marker = request.node.get_closest_marker("fits")
    with fitting(*marker.args) if marker else nullcontext():
        yield


@pytest.fixture(scope="session", autouse=True)
def cache_of_the_tests(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UQTOOL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in an empty working directory, and hold it to an exit code."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(each) for each in arguments])
        outcome = Outcome(stop.value.code, *capsys.readouterr())
        assert outcome.code == code, outcome.err
        return outcome

    return run


@pytest.fixture
def no_page(monkeypatch):
    """Drawing takes longer than these fits, and has tests of its own."""
    monkeypatch.setattr("uqtool.report.files.render_page", lambda *parts: "")


@pytest.fixture(scope="session")
def given(tmp_path_factory):
    """Models and data that no test changes."""
    root = tmp_path_factory.mktemp("given")
    vit = tiny.save(
        root / "vit",
        "vit",
        "ForImageClassification",
        tiny.image_processor(),
        id2label=dict(enumerate(samples.COLOURS)),
    )
    # A random head may look like a good one with its classes in another order.
    vit.classifier.weight.data = vit.classifier.weight[[2, 0, 1]]
    vit.classifier.bias.data = vit.classifier.bias[[2, 0, 1]]
    vit.save_pretrained(root / "vit")
    tiny.save(root / "bert", "bert", id2label={0: "DOG", 1: "BARN", 2: "CAT"})
    tiny.save(root / "encoder", "bert", "")
    tiny.save(root / "t5", "t5", "ForSeq2SeqLM")
    tiny.save(root / "gpt2", "gpt2", "ForCausalLM")
    tiny.save(
        root / "tagger",
        "bert",
        "ForTokenClassification",
        num_labels=5,
        id2label=dict(enumerate(TAGS)),
    )
    samples.write_images(root / "images")
    samples.write_noise(root / "noise")
    for name in ("table", "numbers", "texts"):
        samples.write(getattr(samples, name)(), root / f"{name}.csv")
    pairs = samples.texts(60).assign(summary=lambda rows: rows.text.str[:16]).drop(columns="label")
    samples.write(pairs, root / "pairs.csv")
    return SimpleNamespace(root=root, **{path.stem: path for path in root.iterdir()})


@pytest.fixture(scope="session")
def fitted(given):
    """Return a checkpoint by name, fitting it on first use."""
    recipes = {
        "table": (None, given.table, {"hidden": "none"}),
        "numbers": (None, given.numbers, {"label_column": ["cost", "target"], "hidden": "none"}),
        "images": (given.vit, given.images, {"ood": given.noise}),
        "texts": (given.encoder, given.texts, {}),
    }

    def checkpoint(name):
        out = given.root / f"{name}-checkpoint"
        if not out.exists():
            model, data, options = recipes[name]
            with fitting("in full"):  # whichever test asks first
                uqtool.fit_head(model, data, out=out, quiet=True, **options)
        return out

    return checkpoint
