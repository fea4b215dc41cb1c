"""Nothing that gets shared holds the user's data: marked values are planted, and searched for."""

import base64
import hashlib
import json
import re
import shutil
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import uqtool
from tests.commands import samples
from tests.tasks import proposals
from uqtool.data.relations import group_keys
from uqtool.data.sources import Reader
from uqtool.decisions.distances import MahalanobisModel
from uqtool.predictor.stored import Stored
from uqtool.storage import checkpoint

MARK = "zanzibar"  # in every text, rare category, id, reference and file name
FORMATS = Path(__file__).parents[1] / "formats" / "1"
LAST = "detector.landmarks.last."


def marked_numbers(rows, columns, seed):
    """Nine digits each, so that no other number matches one by chance."""
    return np.random.default_rng(seed).normal(50, 10, (rows, columns)).round(7)


def table(rows=200, seed=0):
    frame = pd.DataFrame(marked_numbers(rows, 2, seed), columns=["age", "pressure"])
    frame.loc[3, "age"] = np.nan
    doctors = np.where(frame.index % 2, "common", "usual").astype(object)
    doctors[::25] = [f"dr {MARK} {seed} {at}" for at in range(len(doctors[::25]))]
    risk = frame.pressure + np.random.default_rng(seed + 9).normal(0, 5, rows)
    patients = [f"{MARK}{seed}-{at // 2}" for at in range(rows)]
    return frame.assign(doctor=doctors, patient_id=patients, label=np.where(risk > 50, "ill", "ok"))


def amounts(seed=0):
    frame = table(seed=seed)
    return frame.assign(label=np.exp(frame.pressure / 8 + marked_numbers(200, 1, 5)[:, 0] / 30))


def several_labels(seed=0):
    frame = table(seed=seed)
    return frame.assign(
        label=[[x, "old"][: 1 + (y > 50)] for x, y in zip(frame.label, frame.age, strict=True)]
    )


def logs(seed=0):
    frame = table(seed=seed)
    return frame[["patient_id", "label"]].assign(p_ill=1 / (1 + np.exp((50 - frame.pressure) / 4)))


def embeddings(seed=0):
    """Fewer rows than features, and one class of one row."""
    x, labels = marked_numbers(60, 96, seed), ["a", "b"] * 29 + ["a", "lone"]
    return pd.DataFrame({"embedding": list(x.astype(np.float32)), "label": labels})


def _marked(texts, seed):
    return [f"{text} {MARK}{seed}x{at}" for at, text in enumerate(texts)]


def texts(seed=0):
    frame = samples.texts(60, seed)
    return frame.assign(text=_marked(frame.text, seed))


def tagged(seed=0):
    frame = samples.tagged(60, seed)
    frame["tokens"] = [[*words, f"{MARK}{at}"] for at, words in enumerate(frame.tokens)]
    return frame.assign(ner_tags=[[*tags, "B-PET"] for tags in frame.ner_tags])


def graded(seed=0):
    frame = samples.graded(60, seed)
    return frame.assign(question=_marked(frame.question, seed), reply=_marked(frame.reply, seed))


def questions(seed=0):
    frame = samples.questions(60, seed)
    references = [[*each, MARK] for each in frame.references]
    return frame.assign(question=_marked(frame.question, seed), references=references)


def pairs(seed=0):
    return texts(seed).assign(summary=lambda rows: _marked(rows.label, seed)).drop(columns="label")


def images(folder, seed=0):
    samples.write_images(folder, 12, seed)
    for file in list(folder.rglob("*.png")):
        file.rename(file.with_stem(f"{MARK}{file.stem}"))
    (folder / "red" / f"{MARK}.docx").touch()
    return folder


def candidates(seed=0):
    frame = proposals.candidates(60, seed)
    passages = [_marked(each, seed) for each in frame.passages]
    return frame.assign(query=_marked(frame["query"], seed), passages=passages)


def clips(seed=0):
    frame = proposals.clips(60, seed)
    return frame.assign(text=_marked(frame.text, seed), speaker=_marked([""] * 60, seed))


def scenes(seed=0):
    return proposals.scenes(60, seed).assign(image_id=_marked([""] * 60, seed))


def replies(seed=0):
    values = -np.random.default_rng(seed).exponential(size=60)
    tokens = [[{"token": MARK, "logprob": each}] * 2 for each in values]
    return graded(seed).assign(logprobs=tokens).drop(columns="reply")


TAUS = ("--tau-alpha", 0, "--no-quantised")
CASES = {  # the command, the model, the rows, and the options
    "table": ("fit-head", None, table, ("--hidden", "random", "--coverage-by", "doctor")),
    "trees": ("fit-head", None, table, ("--max-steps", 2)),
    "amounts": ("fit-head", None, amounts, ("--group-column", "doctor")),
    "several labels": ("fit-head", None, several_labels, ()),
    "logs": ("fit-head", None, logs, ("--probability-column", "p_ill")),
    "embeddings": ("fit-head", None, embeddings, ("--folds", 2)),
    "images": ("fit-head", "vit", images, ("--no-own-head",)),
    "texts": ("fit-head", "encoder", texts, ()),
    "tagged": ("fit-head", "tagger", tagged, ()),
    "graded": ("fit-head", "gpt2", graded, ("--answer-column", "reply")),
    "questions": ("fit-head", "t5", questions, ("--max-new-tokens", 3)),
    "replies": ("fit-head", None, replies, ("--logprobs-column", "logprobs")),
    "ranking": ("fit-head", proposals.reranker, candidates, ()),
    "transcription": ("fit-head", proposals.recogniser, clips, ()),
    "detection": ("fit-head", proposals.detector, scenes, ("--box-format", "xywh")),
    "nvib classifier": ("nvib-regularise", "bert", texts, (*TAUS, "--no-examples")),
    "nvib generator": ("nvib-regularise", "t5", pairs, (*TAUS, "--max-new-tokens", 4)),
}


def written(make, path, seed):
    if make is images:
        return images(path, seed)
    make(seed=seed).to_parquet(path := path.with_suffix(".parquet"))
    return path


def texts_in(file):
    content = file.read_bytes()
    yield content.decode(errors="ignore")
    if file.suffix == ".parquet":
        yield str(pq.read_table(file).to_pydict())
    for kind, packed in re.findall(rb"data:image/([\w+]+);base64,([\w+/=]+)", content):
        assert kind == b"svg+xml", "a picture of a row"
        yield base64.b64decode(packed).decode()


def arrays_in(file):
    if file.suffix == ".safetensors":
        yield from (each.numpy() for each in load_file(file).values())
    elif file.suffix == ".parquet":
        frame = pd.read_parquet(file).map(lambda x: np.ravel(x)[0]).select_dtypes("number")
        yield from (frame[a].to_numpy() - frame[b].to_numpy() for a in frame for b in frame)
        yield frame.to_numpy()
    elif file.suffix == ".onnx":
        import onnx

        yield from map(onnx.numpy_helper.to_array, onnx.load(file).graph.initializer)
    else:
        yield np.array(re.findall(r"\d+\.\d{6,}", file.read_text()), dtype=np.float64)


def assert_holds_no_cell(files, cells):
    """A cell may be stored as it is, as its logarithm, or in the units of a standardiser."""
    arrays = [x for file in files for x in arrays_in(file) if x.dtype == np.float64 and x.size]
    tensors = next((load_file(x) for x in files if x.name == "head.safetensors"), {})
    units = [
        (float(mean), float(deviation))
        for name, means in tensors.items()
        if name.endswith(("mean", "centre"))
        and (deviations := tensors.get(re.sub("(mean|centre)$", "deviation", name))) is not None
        for mean, deviation in zip(means.flatten(), deviations.flatten(), strict=False)
    ]
    stored = np.sort(np.concatenate([x.ravel() for x in arrays]))
    forms = [cells, np.log(cells), np.log(cells) - 1, *((cells - m) / d for m, d in units if d)]
    for form in forms:
        nearest = stored[stored.searchsorted(form - 1e-11).clip(max=len(stored) - 1)]
        assert not cells[np.abs(nearest - form) < 1e-11].size


def assert_holds_no_row(tensors, features):
    """No stored vector is a row, or lies along one, in the space of the outlier scores."""
    geometry = MahalanobisModel.from_tensors(tensors, LAST)
    rows = geometry._scale(features)
    spaces = [(rows, x.float()) for x in tensors.values() if x.shape[1:] == rows.shape[1:]]
    spaces += [
        (rows, x.T.float()) for x in tensors.values() if x.ndim == 2 and len(x) == rows.shape[1]
    ]
    spaces.append((geometry.whitened(rows), geometry.means))
    for ours, theirs in spaces:
        if ours.shape[1] < 8:  # where some vector points along some row by chance
            assert not (torch.cdist(ours.double(), theirs.double()) < 2e-3).any()
        else:
            assert torch.cosine_similarity(ours[:, None], theirs, dim=2).abs().max() < 0.9999


@pytest.mark.parametrize("case", CASES)
def test_no_file_that_gets_shared_holds_a_planted_value(cli, given, tmp_path, case):
    command, model, make, options = CASES[case]
    data, other = (written(make, tmp_path / name, seed) for seed, name in enumerate("ab"))
    model = [model() if callable(model) else getattr(given, model)] if model else []

    cli(command, *model, "--data", data, *options, "--out", tmp_path / "shared" / "fit")
    outputs = ("--out", "shared/report", "--junit", "shared/j.xml", "--markdown", "shared/m.md")
    if case == "embeddings":
        embeddings(1)[:-1].to_parquet(other)
    cli("evaluate", "shared/fit", "--data", other, *outputs)
    cli("update", "shared/fit", "--data", other, "--out", "shared/updated")

    files = [each for each in (tmp_path / "shared").rglob("*.*") if each.stat().st_size]
    assert len(files) >= 17
    for file in files:
        for text in texts_in(file):
            for secret in (MARK, str(tmp_path.parent), str(proposals.folder(""))):
                assert secret not in text.lower(), file.name
    if make in (table, amounts, several_labels):
        cells = pd.concat(map(pd.read_parquet, (data, other))).select_dtypes("number")
        assert_holds_no_cell(files, cells.stack().dropna().to_numpy())
    if make in (table, amounts, several_labels, embeddings):
        schema = Stored.read("shared/fit").manifest.inputs
        features = torch.tensor(schema.read(Reader().open(data).scored_table()).matrix)
        assert_holds_no_row(load_file("shared/fit/head.safetensors"), features)


def test_examples_are_shown_on_request_and_else_rows_are_named_by_line(cli):
    samples.write(table(), "rows.csv")
    cli("fit-head", "--data", "rows.csv", "--hidden", "none", "--input-column", "pressure")
    cli("evaluate", "--examples")

    plain, shown = (Path(x, "report.html").read_text() for x in ("uq-checkpoint", "uq-report"))
    line = int(re.search(r"rows\.csv, line (\d+)", plain)[1])
    cell = f"pressure {table().pressure[line - 2]:.4g}"
    assert cell in shown and cell not in plain


@pytest.mark.usefixtures("no_page")
def test_graded_answers_are_shown_in_the_terminal(cli, given):
    samples.write(graded(), "rows.csv")

    shown = cli("fit-head", given.gpt2, "--data", "rows.csv", "--answer-column", "reply").err

    assert re.search(rf"line \d+: .*{MARK}.*\n +said: .*{MARK}.*graded: (right|wrong)", shown)


@pytest.mark.usefixtures("no_page")
def test_guessing_ids_or_rows_finds_none_in_a_checkpoint_or_a_report(cli):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.integers(100, size=(300, 2)), columns=["age", "ward"])
    frame["patient_id"] = [f"P{at // 2}" for at in range(300)]
    samples.write(frame.assign(label=np.where(frame.age > 50, "ill", "ok")), "rows.csv")
    cli("fit-head", "--data", "rows.csv", "--hidden", "none")

    rows, schema = (
        Reader().open("rows.csv").scored_table(),
        Stored.read("uq-checkpoint").manifest.inputs,
    )
    digests = schema.read(rows).digests
    guesses = np.append(group_keys([rows], ["patient_id"]), digests.view(np.int64)[::2])
    stored = torch.cat(list(load_file("uq-checkpoint/split.safetensors").values())).numpy()
    for shift in range(0, 40, 4):
        assert not np.isin(guesses >> shift, stored).any()
    plain = {hashlib.sha256(x + y).hexdigest()[:16] for x in digests for y in (b"'ill'", b"'ok'")}
    assert not plain & {x[:16] for x in pd.read_parquet("uq-checkpoint/rows.parquet").hash}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vbll", "regression", "text-depths", "image"])
def test_an_old_checkpoints_graph_holds_no_row_and_no_path(cli, name):
    import onnx

    rows = load_file(FORMATS / name / "head.safetensors")[f"{LAST}bank"].float()

    cli("export", FORMATS / name, "--out", "m.onnx")

    for file in Path().glob("m*.onnx"):
        assert not re.search(rb"site-packages|/uqtool/|\.py", file.read_bytes())
        for each in map(onnx.numpy_helper.to_array, onnx.load(file).graph.initializer):
            for x in (each, each.T) if each.ndim == 2 and each.dtype.kind == "f" else ():
                if x.shape[1] == rows.shape[1]:
                    # Whatever its scale, as the exporter may fold a constant into it.
                    cosines = torch.cosine_similarity(rows[:, None], torch.tensor(x).float(), dim=2)
                    assert (cosines.abs().amax(dim=1) > 0.99999).double().mean() < 0.1


@pytest.mark.usefixtures("no_page")
def test_fitting_an_old_checkpoint_again_in_place_cleans_it(cli):
    shutil.copytree(FORMATS / "vbll", "old")
    shutil.move("old/inputs.csv", "rows.csv")

    cli("fit-head", "old", "--data", "rows.csv", "--out", "old", "--overwrite")

    stored = Stored.read("old")
    assert not any(re.search("bank|fingerprints", key) for x in stored.files.values() for key in x)
    assert stored.manifest.decisions.target_error == 0.4


@pytest.mark.usefixtures("no_page")
def test_a_checkpoint_finds_its_model_and_its_data_without_their_paths(cli, given, monkeypatch):
    shutil.copytree(given.encoder, "project/models/bert")
    samples.write(samples.texts(), "project/rows.csv")
    cli("fit-head", "project/models/bert", "--data", "project/rows.csv", "--out", "project/a/fit")
    expected = cli("evaluate", "project/a/fit", "--json").json["models"]

    shutil.copytree("project/a/fit", "elsewhere")  # this machine remembers the paths
    cli("cache", "--clear")
    assert cli("evaluate", "elsewhere", "--json").json["models"] == expected

    monkeypatch.setenv("UQTOOL_CACHE", "another-machine")
    shutil.move("project", "moved")
    monkeypatch.setenv("UQTOOL_DATA", "moved")
    assert cli("evaluate", "moved/a/fit", "--json").json["models"] == expected
    assert "UQTOOL_MODELS" in cli("evaluate", "elsewhere", code=2).err
    monkeypatch.setenv("UQTOOL_MODELS", "moved/models")
    assert cli("evaluate", "elsewhere", "--json").json["models"] == expected


def test_a_path_that_another_system_stored_is_not_taken_for_a_hub_id(tmp_path, monkeypatch):
    shutil.copytree(FORMATS / "image", folder := tmp_path / "fit")
    shutil.move(folder / "backbone", tmp_path / "vit")
    manifest = json.loads((folder / "uqtool.json").read_text())
    del manifest["checksum"]
    manifest["bundled"], manifest["backbone"]["model"] = False, r"C:\Users\me\models\vit"
    manifest["checksum"] = checkpoint._checksum(manifest)
    (folder / "uqtool.json").write_text(json.dumps(manifest))

    with pytest.raises(uqtool.InputError, match=r"is gone.* the folder that holds vit"):
        uqtool.load(folder)
    monkeypatch.setenv("UQTOOL_MODELS", str(tmp_path))
    assert len(uqtool.load(folder).predict(folder / "inputs")) == 3


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.usefixtures("no_page")
def test_a_replaced_file_keeps_its_mode(cli, given):
    fit = ("fit-head", "--data", given.table, "--hidden", "none", "--overwrite")
    predict = ("predict", "--data", given.table, "--out", "p.csv", "--overwrite")
    for modes in ((0o600, 0o640), ()):
        cli(*fit), cli(*predict), cli("evaluate")
        files = sorted([Path("p.csv"), *Path().glob("uq-*/[!.]*")])
        for at, file in enumerate(files) if modes else ():
            file.chmod(modes[at % 2])

    assert list(map(mode, files)) == [(0o600, 0o640)[at % 2] for at in range(10)]


@pytest.mark.usefixtures("no_page")
def test_the_cache_is_private_and_bounded_and_keeps_no_predicted_row(cli, given, monkeypatch):
    monkeypatch.setenv("UQTOOL_CACHE", "cache")

    def rows():
        return sum(each["rows"] for each in cli("cache", "--json").json["entries"])

    cli("fit-head", given.encoder, "--data", given.texts, "--last-layer")
    assert rows() == 120 and not any(mode(each) & 0o077 for each in Path().glob("cache/**/*"))

    cli("predict", "--data", samples.write(texts(3), "new.csv"), "--out", "p.csv")
    assert rows() == 120

    monkeypatch.setenv("UQTOOL_CACHE_GB", "0")
    monkeypatch.setattr("uqtool.commands.run.CLOCK_SLACK", 0)
    cli("evaluate", "--data", "new.csv")
    assert rows() == 60  # what is in use is spared


@pytest.mark.usefixtures("no_page")
def test_clearing_a_shared_cache_deletes_only_its_own_files(cli, given, monkeypatch):
    monkeypatch.setenv("UQTOOL_CACHE", "cache")
    cli("fit-head", given.encoder, "--data", given.texts, "--last-layer")
    inside = next(Path("cache/features").iterdir()) / "notes.txt"
    mine = {Path("cache/features/mine.csv"), Path("cache/trials/a/b.jsonl"), inside}
    for file in mine:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")

    cli("cache", "--clear")

    left = {x for x in Path("cache").rglob("*") if x.is_file() and x.parent.name != "paths"}
    assert left == mine
