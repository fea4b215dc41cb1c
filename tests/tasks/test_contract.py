"""What every task promises. A task in the table needs rows here, and inherits these tests."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import uqtool
from tests.commands import samples
from tests.tasks import toy
from uqtool.metrics.table import METRICS
from uqtool.options.commands import COMMANDS, FitHeadOptions
from uqtool.options.values import HEAD_PROBLEMS
from uqtool.tasks.base import HeadTask, Task
from uqtool.tasks.structured import StructuredTask
from uqtool.tasks.table import HEAD_TASKS, STRUCTURED_TASKS, TEXT_TASKS, find_task


def pairs(rows, seed=0):
    texts = samples.texts(rows, seed)[["text"]]
    return texts.assign(summary=texts.text.str[:16])


ROWS = {
    "classification": lambda rows, seed=0: samples.table(rows, seed).drop(columns="site"),
    "regression": samples.numbers,
    "answer": samples.graded,
    "tokens": samples.tagged,
    "multi-label": samples.label_sets,
    "durations": toy.durations,
    "summarisation": pairs,
    "translation": pairs,
    "language-modelling": lambda rows, seed=0: samples.texts(rows, seed)[["text"]],
}
every_task = pytest.mark.parametrize(
    "task", [*HEAD_TASKS, "durations", *STRUCTURED_TASKS, *TEXT_TASKS]
)
every_structured_task = pytest.mark.parametrize("task", STRUCTURED_TASKS)
every_head_task = pytest.mark.parametrize("task", [*HEAD_TASKS, "durations"])


@pytest.fixture(autouse=True)
def with_the_toy(monkeypatch, cli):
    monkeypatch.setitem(HEAD_TASKS, "durations", toy.Durations)
    monkeypatch.setitem(HEAD_PROBLEMS, "durations", toy.Durations.problem)


@pytest.fixture
def fit(given):
    def fitted(task, **options):
        data = samples.write(ROWS[task](150), "data.csv")
        if task in HEAD_TASKS:
            return uqtool.fit_head(data=data, task=task, hidden="none", quiet=True, **options)
        if task in STRUCTURED_TASKS:
            model = {"answer": given.gpt2, "tokens": given.tagger}.get(task)
            options |= {"answer_column": "reply"} if task == "answer" else {}
            return uqtool.fit_head(model, data, quiet=True, **options)
        model = given.gpt2 if task == "language-modelling" else given.t5
        options |= {"tau_sigma": 0.5, "max_new_tokens": 4, "no_quantised": True, "quiet": True}
        return uqtool.nvib_regularise(model, data, task=task, **options)

    return fitted


def values(report):
    return {k: each["value"] for k, each in report["models"]["fitted"].items() if "value" in each}


def test_a_new_task_of_one_class_runs_through_every_command(cli):
    samples.write(toy.durations(), "runs.csv")
    new = toy.durations(500, seed=1)
    samples.write(new, "new.csv")

    cli("fit-head", "--data", "runs.csv", "--task", "durations")
    report = cli("evaluate", "--data", "new.csv", "--require", "coverage>=0.85", "--json").json
    cli("predict", "--data", "new.csv", "--out", "p.csv")

    rows, truth = pd.read_csv("p.csv"), pd.to_timedelta("0:" + new.label).dt.total_seconds()
    assert list(rows) == ["row", "seconds", "at_most", "ood_score", "is_ood"]
    assert np.log(rows.seconds / truth).std() == pytest.approx(0.1, abs=0.02)
    assert values(report)["coverage"] == (truth <= rows.at_most).mean()
    assert "Coverage" in Path("uq-report/report.html").read_text()


@every_task
def test_has_its_whole_interface_and_refuses_only_real_options(task):
    kind = find_task(task)
    protocols = (Task, HeadTask) if task in HEAD_TASKS else (Task,)
    protocols += (StructuredTask,) * (task in STRUCTURED_TASKS)
    wanted = {name for each in protocols for name in vars(each) if not name.startswith("_")}

    assert wanted <= set(dir(kind))
    assert set(kind.refused) <= {f.name for c in COMMANDS.values() for f in fields(c)}


@every_task
def test_its_report_is_strict_json_of_known_metrics_and_follows_from_its_checkpoint(fit, task):
    report = fit(task)

    assert json.loads(json.dumps(report, allow_nan=False))["task"] == task
    assert values(report).keys() <= METRICS.keys() and METRICS[report["verdict"]["metric"]].better
    assert report["verdict"]["comparison"] in Path("uq-checkpoint/report.html").read_text()
    assert values(uqtool.evaluate()) == pytest.approx(values(report), rel=1e-5)


@every_task
@pytest.mark.usefixtures("no_page")
def test_figures_do_not_depend_on_the_order_of_rows_and_pair_with_a_baseline(fit, task):
    fit(task)
    new = ROWS[task](40, seed=1)

    first = uqtool.evaluate(data=new, out="first")
    second = uqtool.evaluate(data=new[::-1], baseline="first/report.json")

    assert values(second) == pytest.approx(values(first), rel=1e-4)
    assert second["passed"] and all("row by row" in each["detail"] for each in second["gates"])


@every_task
@pytest.mark.usefixtures("no_page")
def test_a_prediction_needs_no_label_and_no_other_row(fit, task):
    inputs, new = fit(task)["run"]["inputs"]["columns"], ROWS[task](6, seed=1)
    model = uqtool.load()

    together, alone = model.predict(new), model.predict(new[inputs][4:5])

    assert len(together) == 6
    expected = together[4:5].reset_index(drop=True).assign(row=0)
    pd.testing.assert_frame_equal(alone, expected, atol=1e-4)


@every_structured_task
@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize("options", [{"folds": 2}, {"calibration_rows": 40}])
def test_is_scored_out_of_fold_or_calibrated_on_rows_of_its_own(fit, task, options):
    report = fit(task, **options)

    assert report["rows"] == (150 if "folds" in options else 30)
    assert report["decisions"]["held_out_rows"] == options.get("calibration_rows", 150)
    assert report["differences"]["original"]["nll"]["value"] < 0.1


@every_structured_task
def test_judges_a_batch_without_labels(fit, task):
    inputs, new = fit(task)["run"]["inputs"]["columns"], ROWS[task](200, seed=1)
    strange = {"a": new.get("a", 0) + 30, "question": "red " * 30, "tokens": [["mat"] * 20] * 200}
    other = new.assign(**strange)[inputs]

    same = uqtool.evaluate(data=new[inputs], require="drift<=0.35")
    changed = uqtool.evaluate(data=other, require="drift<=0.35", split_by="none")
    measured = values(uqtool.evaluate(data=new, ood={"other": other}))

    metric = same["verdict"]["metric"]
    assert same["passed"] and not changed["passed"] and values(changed)["flagged"] > 0.9
    assert values(same)[metric] == pytest.approx(measured[metric.partition("_")[2]], abs=0.12)


@every_structured_task
@pytest.mark.usefixtures("no_page")
def test_what_does_not_apply_is_refused_by_name(cli, fit, task):
    for option, value in (("head", "laplace"), ("learning_curve", True), ("positive", "ant")):
        with pytest.raises(uqtool.InputError, match=f"--{option.replace('_', '-')} is for one"):
            fit(task, **{option: value})
    fit(task)

    assert (
        "--adapt" in cli("predict", "--data", "data.csv", "--out", "p.csv", "--adapt", code=2).err
    )
    assert f"--task {task}" in cli("export", "--out", "m.onnx", code=2).err


@every_task
@pytest.mark.usefixtures("no_page")
def test_rows_that_were_fitted_on_are_left_out(fit, task):
    report = fit(task, shift={"again": "data.csv"})

    fitted = report["models"]["fitted"]
    assert fitted["shift"]["again"]["nll"] == pytest.approx(fitted["nll"], rel=1e-4)
    assert any("rows of again" in each and "left out" in each for each in report["notes"])


@every_head_task
@pytest.mark.usefixtures("no_page")
def test_works_out_of_fold_with_outliers_and_as_a_module(fit, task):
    far = ROWS[task](40, seed=1).assign(a=lambda rows: rows.a + 30)

    report = fit(task, folds=2, ood={"far": far})

    assert report["rows"] == 150
    assert report["models"]["fitted"]["ood"]["far"]["auroc"]["value"] > 0.95
    features = torch.zeros(2, len(report["run"]["inputs"]["columns"]), requires_grad=True)
    outputs = uqtool.load()(features)
    (outputs[0] if isinstance(outputs, tuple) else outputs)[:, 0].sum().backward()
    assert features.grad.abs().sum() > 0


def test_the_help_of_the_option_names_every_task_with_a_head():
    shown = next(each.metadata["help"] for each in fields(FitHeadOptions) if each.name == "task")

    assert HEAD_PROBLEMS.keys() == {*HEAD_TASKS, *STRUCTURED_TASKS}
    assert all(name in shown for name in {*HEAD_TASKS, *STRUCTURED_TASKS} - {"durations"})
