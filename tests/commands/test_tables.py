"""Tables as they come: dates, gaps and very many categories, with boosted trees to beat."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import uqtool
from tests.commands import samples

pytestmark = pytest.mark.usefixtures("cli", "no_page")


def value(report, metric, model="fitted"):
    return report["models"][model][metric]["value"]


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    out = tmp_path_factory.mktemp("visits") / "checkpoint"
    return out, uqtool.fit_head(data=samples.visits(700), out=out, max_steps=30, quiet=True)


def postcodes(rows, seed):
    generator = np.random.default_rng(seed)
    code = generator.integers(260, size=rows)
    label = np.where((code % 2 == 0) ^ (generator.random(rows) < 0.05), "yes", "no")
    return pd.DataFrame(
        {"area": [f"AB{x}" for x in code], "x": generator.normal(size=rows), "label": label}
    )


def test_the_default_reads_the_parts_of_a_date_and_beats_the_forests(visits):
    folder, report = visits

    assert value(report, "rmse") < 0.5 < value(report, "rmse", "original")
    assert value(report, "nll") < value(report, "nll", "boosted")
    assert "boosted trees" in report["verdict"]["comparison"] and not report["warnings"]
    assert value(uqtool.evaluate(folder, samples.visits(50, 1)), "rmse", "boosted") < 0.7


def test_a_head_that_loses_to_the_forests_says_so():
    report = uqtool.fit_head(data=samples.visits(), hidden="none")

    assert report["verdict"]["outcome"] == report["verdict"]["against"]["boosted"] == "worse"
    assert "without --head and --hidden" in report["verdict"]["next"][0]


def test_a_later_date_has_one_result_in_any_spelling_and_is_no_outlier(visits):
    model, row = uqtool.load(visits[0]), {"shop": "a", "price": 1.0}
    spellings = [
        "01/02/2031 19:00",
        "2031-02-01T19:00:00",
        "1 Feb 2031 19:00",
        pd.Timestamp(2031, 2, 1, 19),
    ]

    found = pd.concat([model.predict(pd.DataFrame([row | {"when": x}])) for x in spellings])

    assert found["mean"].nunique() == 1 and not found.is_ood.any()
    assert found["mean"].iloc[0] == pytest.approx(2, abs=0.5)  # a Saturday evening
    with pytest.raises(uqtool.InputError, match="'soon', which is no date"):
        model.predict(pd.DataFrame([row | {"when": "soon"}]))


@pytest.mark.fits("with no search")
def test_a_date_that_could_go_either_way_is_refused_unless_the_fit_settled_it():
    rows = samples.visits(200)
    uqtool.fit_head(data=rows.assign(when=pd.to_datetime(rows.when, dayfirst=True)), hidden="none")
    new = rows[:2].assign(when=["01/02/2031 19:00", "03/02/2031 19:00"])

    with pytest.raises(uqtool.InputError, match="the day or the month first"):
        uqtool.load().predict(new)
    assert len(uqtool.load().predict(new.assign(when=["01/02/2031 9:00", "13/02/2031 9:00"]))) == 2


def test_one_days_rows_are_no_drift(visits):
    new = samples.visits(1000, 1).drop(columns="target").assign(when="07/03/2031 12:00")

    report = uqtool.evaluate(visits[0], new, require="drift<=0.1")

    assert report["passed"]


def test_a_column_of_very_many_categories_is_read():
    report = uqtool.fit_head(data=postcodes(4000, 0), max_steps=2)

    assert report["run"]["inputs"]["columns"] == ["area", "x"]
    assert value(report, "accuracy") > 0.9 and value(report, "accuracy", "boosted") > 0.88
    assert uqtool.load().predict(postcodes(1, 1).assign(area="new")).confidence.notna().all()


@pytest.mark.slow
def test_trees_dates_and_an_update_are_in_the_graph(cli, visits):
    later = samples.visits(200, 1).assign(target=lambda rows: rows.target + 3)
    uqtool.update(visits[0], later, out="updated")
    new = samples.visits(30, 2)
    seconds = (pd.to_datetime(new.when, dayfirst=True) - pd.Timestamp(0)).dt.total_seconds()

    cli("export", "updated", "--out", "model.onnx")

    columns = {"when": seconds, "shop": new.shop, "price": new.price}
    (mean, high) = onnxruntime.InferenceSession("model.columns.onnx").run(
        ["mean", "high"], {f"input.{name}": each.to_numpy() for name, each in columns.items()}
    )
    expected = uqtool.load("updated").predict(new)
    np.testing.assert_allclose(np.hstack([mean, high]), expected[["mean", "high"]], atol=1e-3)
    assert (mean[:, 0] - new.target).mean() == pytest.approx(3, abs=0.3)


@pytest.mark.slow
def test_very_many_categories_are_in_the_graph(cli):
    uqtool.fit_head(data=postcodes(2500, 0), max_steps=2)

    assert cli("export", "--out", "model.onnx", "--json").json["largest_difference"] < 1e-4
