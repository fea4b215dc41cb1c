"""What every task promises. A task in the registry needs rows here, and inherits these tests."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import uqtool
from tests.commands import samples
from tests.commands.samples import about, values
from tests.server.clients import client_of, encoded
from tests.tasks import proposals, toy
from uqtool.options.commands import COMMANDS, FitHeadOptions
from uqtool.options.tasks import TASKS, head_tasks
from uqtool.storage import checkpoint
from uqtool.tasks.base import NEEDS
from uqtool.tasks.registry import find_task, wording_of

TOYS = {name: f"tests.tasks.toy:{name.title()}" for name in ("durations", "ratings", "faults")}
FIT_ROWS = 150


def pairs(rows, seed=0):
    texts = samples.texts(rows, seed)[["text"]]
    return texts.assign(summary=texts.text.str[:16])


ROWS = {
    "classification": lambda rows, seed=0: samples.table(rows, seed).drop(columns="site"),
    "regression": samples.numbers,
    "answer": samples.graded,
    "tokens": samples.tagged,
    "multi-label": samples.label_sets,
    "ranking": proposals.candidates,
    "transcription": proposals.clips,
    "detection": proposals.scenes,
    "durations": toy.durations,
    "ratings": toy.ratings,
    "faults": toy.faults,
    "summarisation": pairs,
    "translation": pairs,
    "language-modelling": lambda rows, seed=0: samples.texts(rows, seed)[["text"]],
}
MODELS = {
    "ranking": proposals.reranker,
    "transcription": proposals.recogniser,
    "detection": proposals.detector,
}
# An option of each trait, with a value that is valid wherever the option is.
TRIED = {
    "claims": {"target_error": 0.3},
    "truths": {"coverage": 0.8},
    "label names": {"label_map": "a=b"},
    "one target": {"head": "laplace"},
    "one class": {"positive": "ant"},
    "prompts": {"prompt": "{a}"},
}


def tasks_with(*traits):
    with pytest.MonkeyPatch.context() as patch:
        for name, place in TOYS.items():
            patch.setitem(TASKS, name, place)
        names = [name for name in TASKS if set(traits) <= find_task(name).traits]
    return pytest.mark.parametrize("task", names)


pytestmark = pytest.mark.usefixtures("cli", "with_the_toys")
every_task = tasks_with()


@pytest.fixture
def with_the_toys(monkeypatch):
    """This is the one line of the registry."""
    for name, place in TOYS.items():
        monkeypatch.setitem(TASKS, name, place)


@pytest.fixture
def fit(given):
    def fitted(task, data=None, **options):
        data = samples.write(ROWS[task](FIT_ROWS), "data.csv") if data is None else data
        kind, options = find_task(task), {"task": task, "quiet": True, **options}
        if "head" not in kind.traits:
            model = given.gpt2 if task == "language-modelling" else given.t5
            options |= {"tau_sigma": 0.5, "max_new_tokens": 4, "no_quantised": True}
            return uqtool.nvib_regularise(model, data, **options)
        options |= {"hidden": "none"} if kind.problem and "head" not in options else {}
        options |= {"answer_column": "reply"} if task == "answer" else {}
        options |= {"box_format": "xywh"} if task == "detection" else {}
        model = {"answer": given.gpt2, "tokens": given.tagger}.get(task)
        return uqtool.fit_head(MODELS[task]() if task in MODELS else model, data, **options)

    return fitted


@pytest.fixture
def stored(fit, given):
    """Return a task's checkpoint and its report, fitting it on first use."""

    def found(task):
        out, data = given.root / f"{task}-contract", given.root / f"{task}-contract.csv"
        if not out.exists():
            fit(task, samples.write(ROWS[task](FIT_ROWS), data), out=out)
        return out, json.loads((out / "report.json").read_text(), parse_constant=pytest.fail)

    return found


@pytest.fixture
def scored(stored, given):
    """Return a task's checkpoint, new rows, and the path of its report on them."""

    def found(task):
        (folder, _), new = stored(task), ROWS[task](40, seed=1)
        if not (out := given.root / f"{task}-contract-report").exists():
            with proposals.without_pages():
                uqtool.evaluate(folder, data=new, out=out)
        return folder, new, out / "report.json"

    return found


def inputs_of(report):
    return report["run"]["inputs"]["columns"]


def test_a_new_task_of_one_class_runs_through_every_command(cli):
    samples.write(toy.durations(), "runs.csv")
    new = toy.durations(500, seed=1)
    samples.write(new, "new.csv")

    cli("fit-head", "--data", "runs.csv", "--task", "durations", "--hidden", "none")
    report = cli("evaluate", "--data", "new.csv", "--require", "coverage>=0.85", "--json").json
    cli("predict", "--data", "new.csv", "--out", "p.csv")

    rows, truth = pd.read_csv("p.csv"), pd.to_timedelta("0:" + new.label).dt.total_seconds()
    assert list(rows) == ["row", "seconds", "at_most", "ood_score", "is_ood"]
    assert np.log(rows.seconds / truth).std() == pytest.approx(0.1, abs=0.02)
    assert values(report)["coverage"] == (truth <= rows.at_most).mean()
    assert "Coverage" in Path("uq-report/report.html").read_text()


@pytest.mark.usefixtures("no_page")
def test_a_new_task_of_several_units_a_row_gets_the_guarantees(fit):
    report = fit("faults", toy.faults(1000), target_error=0.1)
    new = toy.faults(2000, seed=1)

    found = np.stack(uqtool.load().predict(new).to_check)

    truth = np.array([list(marks) for marks in new.marks]) == "x"
    some = truth.any(axis=1)
    recall = (found & truth).sum(axis=1)[some] / truth.sum(axis=1)[some]
    assert recall.mean() == pytest.approx(0.9, abs=0.03)
    assert values(report)["answered"] > 0.3 and values(report)["answered_error"] < 0.13


def test_only_real_options_are_refused():
    refused = {name for _, names in NEEDS.values() for name in names}

    assert refused <= {f.name for c in COMMANDS.values() for f in fields(c)}


def test_the_help_of_the_option_names_every_task_with_a_head():
    shown = next(each.metadata["help"] for each in fields(FitHeadOptions) if each.name == "task")

    assert all(("head" in find_task(name).traits) == (name in head_tasks()) for name in TASKS)
    assert all(name in shown for name in head_tasks() if name not in TOYS)


@every_task
def test_its_report_is_strict_json_of_known_metrics_and_follows_from_its_checkpoint(
    stored, task, request
):
    folder, report = stored(task)
    request.getfixturevalue("no_page")

    known = wording_of(report).metrics
    assert report["task"] == task
    assert values(report).keys() <= known.keys() and known[report["verdict"]["metric"]].better
    assert report["verdict"]["comparison"] in (folder / "report.html").read_text()
    assert values(uqtool.evaluate(folder)) == pytest.approx(values(report), rel=1e-5)


@every_task
def test_figures_do_not_depend_on_the_order_of_rows_and_pair_with_a_baseline(scored, task, request):
    folder, new, first = scored(task)
    request.getfixturevalue("no_page")

    second = uqtool.evaluate(folder, data=new[::-1], baseline=first)

    assert values(second) == pytest.approx(values(json.loads(first.read_text())), rel=1e-4)
    assert second["passed"] and all("row by row" in each["detail"] for each in second["gates"])


@every_task
def test_a_row_has_one_result_alone_in_any_order_and_in_a_stream(stored, task, monkeypatch):
    (folder, report), new = stored(task), ROWS[task](7, seed=1)
    model, inputs = uqtool.load(folder), new[inputs_of(report)]

    together = model.predict(new).drop(columns="row")
    alone, backwards = model.predict(inputs[4:5]), model.predict(inputs[::-1])[::-1]
    read, member = [], type(model._model.members["fitted"])
    features = member.features
    monkeypatch.setattr(member, "features", lambda *x: read.append(len(x[1])) or features(*x))
    for name in ("ROWS_AT_ONCE", "ROWS_READ_AT_ONCE"):
        monkeypatch.setattr(f"uqtool.predictor.predictor.{name}", 3)
    streamed = model.predict(inputs)

    assert read == [3, 3, 1]
    for found, rows in ((alone, [4]), (backwards, range(7)), (streamed, range(7))):
        expected = json.loads(together.iloc[rows].to_json(orient="records"))
        assert json.loads(found.drop(columns="row").to_json(orient="records")) == about(
            expected, 1e-4
        )


@pytest.mark.parametrize("task", ["classification", "regression", "multi-label", *TOYS])
def test_a_row_with_a_new_gap_is_predicted_and_flagged(stored, task):
    (folder, report), new = stored(task), ROWS[task](3, seed=1)
    new.loc[1, new[inputs_of(report)].select_dtypes(float).columns[0]] = np.nan

    found = uqtool.load(folder).predict(new)

    assert "null" not in found.to_json() and found.is_ood[1]


@every_task
def test_an_update_scores_its_rows_first_and_learns_from_them_once(scored, task, request):
    folder, new, before = scored(task)
    request.getfixturevalue("no_page")

    report = uqtool.update(folder, new, out="next")

    assert values(report) == pytest.approx(values(json.loads(before.read_text())), rel=1e-5)
    assert report["update"]["after"] != report["update"]["before"]
    assert len(uqtool.load("next").predict(new[:2])) == 2
    assert uqtool.update("next", new[::-1], overwrite=True)["repeated"]


@every_task
def test_the_server_answers_as_predict_does(stored, task):
    (folder, report), new = stored(task), ROWS[task](5, seed=1)
    rows = json.loads(new[inputs_of(report)].to_json(orient="records", double_precision=15))
    for row in rows:
        row |= {x: encoded(row[x]) for x in ("image", "audio") if x in row}

    reply = client_of(folder).post("/predict", json={"rows": rows})

    expected = uqtool.load(folder).predict(new).drop(columns="path", errors="ignore")
    assert reply.json()["predictions"] == about(
        json.loads(expected.to_json(orient="records")), 1e-4
    )


@pytest.mark.slow
@tasks_with("head", "graph")
def test_predict_forward_and_the_graph_agree(cli, stored, task):
    (folder, report), new = stored(task), ROWS[task](5, seed=1)
    model = uqtool.load(folder)
    rows = model._read(new[inputs_of(report)])[0]
    if task == "tokens":
        texts, reader = (
            [" ".join(each) for each in new.tokens],
            model._model.members["fitted"].source,
        )
        batch = model._model.task.graph_inputs(reader, texts)[1]
    else:
        batch = {"features": torch.tensor(rows.matrix)}
    name = cli("export", folder, "--out", "model.onnx", "--json").json["outputs"][0]

    outputs = model(batch)

    forward = (outputs[0] if isinstance(outputs, tuple) else outputs).detach().numpy()
    session = onnxruntime.InferenceSession("model.onnx")
    (graph,) = session.run(
        [name], {each.name: batch[each.name].numpy() for each in session.get_inputs()}
    )
    np.testing.assert_allclose(graph, forward, atol=1e-4, rtol=1e-4)
    predicted = model.predict(new)
    if task == "tokens":  # `predict` gives the chosen tags' probabilities alone
        tags = [model.labels.index(tag) for row in predicted.prediction for tag in row]
        forward, name = forward[range(len(tags)), tags], "confidence"
    expected = np.concatenate([np.ravel(each) for each in predicted[name]])
    np.testing.assert_allclose(forward.ravel(), expected, atol=1e-4, rtol=1e-4)


@tasks_with("head")
def test_no_tensor_holds_a_fitting_row(stored, task):
    folder, report = stored(task)
    model = uqtool.load(folder)
    rows = model._read(ROWS[task](FIT_ROWS)[inputs_of(report)])[0]
    features = model._model.members["fitted"].features(rows, "rows")

    tensors = checkpoint.read(folder)[1]["head.safetensors"]

    # Rows of a few words may equal a mean of many, so only a list of them would be a leak.
    for found in (x for x in (features.last, features.units) if x is not None):
        for name, tensor in tensors.items():
            if (
                tensor.ndim == 2
                and tensor.shape[1] == found.shape[1]
                and tensor.is_floating_point()
            ):
                is_row = (
                    torch.cdist(tensor.double(), found.double(), p=torch.inf).amin(dim=1) < 1e-5
                )
                assert not is_row.any(), name


@tasks_with("head")
@pytest.mark.usefixtures("no_page")
def test_related_rows_are_kept_together(fit, task):
    rows = ROWS[task](FIT_ROWS).assign(site=np.arange(FIT_ROWS) // 5)

    report = fit(task, samples.write(rows, "data.csv"), split_by="site")

    positions = checkpoint.read(Path("uq-checkpoint"))[1]["split.safetensors"]["test_positions"]
    assert report["rows"] >= 20 and set(rows.site[positions.numpy()].value_counts()) == {5}


@tasks_with("head")
@pytest.mark.usefixtures("no_page")
def test_is_scored_out_of_fold_with_suspect_labels(fit, task):
    report = fit(task, folds=2, suspects="suspects.csv")

    assert report["rows"] == report["decisions"]["held_out_rows"] == FIT_ROWS
    assert report["differences"]["original"]["nll"]["value"] < 0.1
    suspects = pd.read_csv("suspects.csv")
    assert len(suspects) == report["suspects"] and suspects.chance.is_monotonic_increasing
    assert (suspects.chance < 0.5).all() and (suspects.line == suspects.row + 2).all()


@tasks_with("head")
@pytest.mark.usefixtures("no_page")
def test_is_calibrated_on_rows_of_its_own_and_has_a_learning_curve(fit, task):
    report = fit(task, calibration_rows=40, learning_curve=True)

    assert report["rows"] == 30 and report["decisions"]["held_out_rows"] == 40
    assert [point["rows"] for point in report["learning_curve"]] == [40, 80]
    last = report["learning_curve"][-1]["models"]["fitted"]["nll"]["value"]
    assert last == pytest.approx(values(report)["nll"], rel=0.05)


@tasks_with("truths", "one target")
def test_its_sets_hold_what_is_asked_and_not_everything(stored, task, request):
    folder, _ = stored(task)
    request.getfixturevalue("no_page")

    report = uqtool.evaluate(folder, data=ROWS[task](400, seed=1), coverage=0.9)

    # A set always holds the likeliest class.
    assert 0.8 < values(report)["coverage"] < max(0.98, values(report).get("accuracy", 0) + 0.05)


@tasks_with("truths")
@pytest.mark.usefixtures("no_page")
def test_coverage_can_be_promised_for_each_value_of_a_column(fit, task):
    def sited(rows, seed=0):
        return ROWS[task](rows, seed).assign(
            site=np.where(np.arange(rows) // 3 % 2, "north", "south")
        )

    ignored = {} if task in ("tokens", *MODELS) else {"ignore_column": "site"}
    report = fit(task, sited(FIT_ROWS), coverage_by="site", **ignored)

    model = uqtool.load()
    assert set(report["models"]["fitted"]["group"]) == {"north", "south"}
    assert len(model._model.policy.rules.quantile.unique()) > 1
    assert len(model.predict(sited(6, seed=1))) == 6
    with pytest.raises(uqtool.InputError, match="no such column"):
        model.predict(ROWS[task](6, seed=1))


@tasks_with("head")
def test_judges_a_batch_without_labels_and_finds_outliers(stored, task, request):
    (folder, report), new = stored(task), ROWS[task](100, seed=1)
    few = new[:40]
    strange = {"a": few.get("a", 0) + 30, "question": "red " * 30, "tokens": [["mat"] * 20] * 40}
    strange |= {"passages": [["red " * 20] * 6] * 40, "audio": proposals.hum()}
    strange |= {"image": proposals.blank()}
    other = few.assign(**strange)[inputs_of(report)]

    same = uqtool.evaluate(folder, data=new[inputs_of(report)], require="drift<=0.35")
    request.getfixturevalue("no_page")
    changed = uqtool.evaluate(folder, data=other, require="drift<=0.35", split_by="none")
    measured = uqtool.evaluate(folder, data=new, ood={"other": other})

    assert same["passed"] and not changed["passed"] and values(changed)["flagged"] > 0.9
    assert measured["models"]["fitted"]["ood"]["other"]["auroc"]["value"] > 0.95
    if task not in (*TOYS, "ranking"):
        metric = same["verdict"]["metric"]
        expected = values(measured)[metric.partition("_")[2]]
        assert values(same)[metric] == pytest.approx(expected, abs=0.12, rel=0.15)


@tasks_with("head")
def test_what_does_not_apply_is_refused_by_name(cli, fit, stored, task):
    traits, (folder, _) = find_task(task).traits, stored(task)

    for trait in TRIED.keys() - traits:
        flag = next(iter(TRIED[trait])).replace("_", "-")
        with pytest.raises(uqtool.InputError, match=f"--{flag} .*Leave it out"):
            fit(task, **TRIED[trait])
    if "one class" not in traits:
        data = samples.write(ROWS[task](5), "new.csv")
        error = cli("predict", folder, "--data", data, "--out", "p.csv", "--adapt", code=2).err
        assert "--adapt is for one class" in error
    if "graph" not in traits:
        assert f"--task {task}" in cli("export", folder, "--out", "m.onnx", code=2).err


@every_task
def test_rows_that_were_fitted_on_are_left_out(stored, task, request):
    folder, fitted = stored(task)
    request.getfixturevalue("no_page")

    report = uqtool.evaluate(folder, shift={"again": f"{folder}.csv"})

    again = report["models"]["fitted"]["shift"]["again"]
    assert again["nll"] == pytest.approx(fitted["models"]["fitted"]["nll"], rel=1e-4)
    assert any("rows of again" in each and "left out" in each for each in report["notes"])


@pytest.mark.slow
@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize("task", ["tokens", "multi-label", "answer", *MODELS])
def test_any_task_with_logits_is_regularised_on_other_rows_than_its_head(given, task, monkeypatch):
    monkeypatch.setattr("uqtool.fitting.nvib.gradient.CONFIDENCE", 1e-9)  # keep any fit
    monkeypatch.setattr("uqtool.fitting.nvib.gradient.WANTED_STEPS", 1)
    rows, new, options = ROWS[task](FIT_ROWS), ROWS[task](30, 1), {"task": task, "search_rows": 30}
    if task == "multi-label":
        rows, new = (
            samples.texts(x, x).assign(label=lambda r: r.text.str.split()) for x in (99, 30)
        )
    if task == "answer":  # so that the model's own confidence tells something
        rows, new = (each.assign(correct=~each.correct) for each in (rows, new))
        options["answer_column"] = "reply"
    options |= {"box_format": "xywh"} if task == "detection" else {}
    model = {"answer": given.gpt2, "tokens": given.tagger}.get(task, given.encoder)
    model = MODELS[task]() if task in MODELS else model

    report = uqtool.nvib_regularise(model, rows, test_data=new, no_quantised=True, **options)

    check = report["method"]["details"]["fit"]["confirmation"]
    assert report["nvib"]["tuned"] and check["loss"] != check["identity_loss"]
    assert report["decisions"]["held_out_rows"] == len(rows) - 30
    assert values(uqtool.evaluate(data=new)) == pytest.approx(values(report), rel=1e-4)


@pytest.mark.parametrize("task", ["classification", "regression", "multi-label", *TOYS])
def test_a_tables_module_is_differentiable(stored, task):
    folder, report = stored(task)
    features = torch.full((2, len(inputs_of(report))), 0.5, requires_grad=True)

    outputs = uqtool.load(folder)(features)

    (outputs[0] if isinstance(outputs, tuple) else outputs).flatten()[0].backward()
    assert features.grad.abs().sum() > 0
