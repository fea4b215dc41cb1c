"""The scikit-learn estimators, by its own checks and against the commands."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import uqtool
from tests.commands import samples
from uqtool.estimators import UncertaintyClassifier, UncertaintyRegressor

pytestmark = pytest.mark.usefixtures("cli")
LINEAR = {"hidden": "none"}


def parted(rows, target="label"):
    return rows.drop(columns=target), rows[target].to_numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator",
    [
        UncertaintyClassifier(),
        UncertaintyRegressor(),
        UncertaintyClassifier(LogisticRegression()),
        UncertaintyRegressor(Ridge(), options=LINEAR),
    ],
    ids=str,
)
def test_scikit_learns_own_checks(estimator):
    assert len(check_estimator(estimator)) > 40


@pytest.mark.usefixtures("no_page")
def test_it_is_the_commands_model_and_writes_nothing_unasked(monkeypatch):
    monkeypatch.setenv("UQTOOL_CACHE", "cache")
    (x, y), (new, truth) = parted(samples.table(120)), parted(samples.table(80, 1))
    model = UncertaintyClassifier(options=LINEAR | {"target_error": 0.4}).fit(x, y)
    report = model.report(new, truth)
    updated = pickle.loads(pickle.dumps(model)).partial_fit(
        new, np.where(truth == "bee", "ant", truth)
    )
    assert not list(Path().iterdir())

    uqtool.fit_head(data=samples.table(120), folds=2, target_error=0.4, **LINEAR)
    assert uqtool.evaluate(data=samples.table(80, 1))["models"] == report["models"]
    uqtool.update(data=samples.table(80, 1).replace("bee", "ant"), overwrite=True)
    updated.save("saved")

    for folder in ("uq-checkpoint", "saved"):
        expected = uqtool.load(folder).predict(x)
        np.testing.assert_allclose(updated.predict_proba(x), np.stack(expected.probabilities))
        assert updated.predict_frame(x).abstain.equals(expected.abstain)
    assert updated.report_["rows"] == 80
    assert updated.predict_proba(x)[:, 1].mean() < model.predict_proba(x)[:, 1].mean() / 3


def test_classes_keep_scikit_learns_order_and_sets_cover():
    (x, y), (new, truth) = (parted(samples.table(*each)) for each in ((400, 0), (2000, 1)))
    names = {"ant": "b10", "bee": "b9", "cat": "A"}

    model = UncertaintyClassifier(coverage=0.95, options=LINEAR).fit(x, [names[k] for k in y])

    places = model.classes_.searchsorted([names[k] for k in truth])
    assert model.classes_.tolist() == ["A", "b10", "b9"]
    assert (model.predict_proba(new).argmax(axis=1) == places).mean() > 0.75
    assert model.predict_set(new)[np.arange(2000), places].mean() == pytest.approx(0.95, abs=0.025)


def test_it_works_in_a_pipeline_under_grouped_cross_validation():
    x, y = parted(samples.numbers(90).drop(columns="cost"), "target")
    groups, step = np.arange(90) // 3, UncertaintyRegressor(options=LINEAR)
    given = {
        "cv": GroupKFold(2),
        "groups": groups,
        "params": {"uncertaintyregressor__groups": groups},
    }

    assert cross_val_score(make_pipeline(StandardScaler(), step), x, y, **given).min() > 0.85


def test_groups_keep_a_wrapped_model_from_being_calibrated_on_its_own_rows():
    generator = np.random.default_rng(0)
    centres, effects = generator.normal(size=(1100, 2)), generator.normal(size=1100)
    groups = np.repeat(np.arange(100), 4)
    x, y = (
        centres[groups] + generator.normal(0, 1e-3, (400, 2)),
        effects[groups] + generator.normal(0, 0.01, 400),
    )

    model = UncertaintyRegressor(KNeighborsRegressor(1), options=LINEAR).fit(x, y, groups)

    low, high = model.predict_interval(centres[100:]).T
    assert ((low <= effects[100:]) & (effects[100:] <= high)).mean() > 0.84


def test_a_fitted_model_is_calibrated_and_left_as_it_is():
    (x, y), (more, labels), (new, truth) = (
        parted(samples.table(300, seed).drop(columns="site")) for seed in range(3)
    )
    forest = RandomForestClassifier(5, random_state=0).fit(x, y)

    model = UncertaintyClassifier(FrozenEstimator(forest)).fit(more, labels)

    assert log_loss(truth, model.predict_proba(new)) < 0.5 * log_loss(
        truth, forest.predict_proba(new)
    )
    assert model.estimator_.estimator is forest


@pytest.mark.parametrize("classes", [[0.0, 1.0], [-1, 1], [False, True]])
@pytest.mark.parametrize("wrapped", [None, LogisticRegression()])
def test_classes_of_any_type_come_back_as_they_were_given(classes, wrapped):
    x = np.random.default_rng(0).normal(size=(80, 2))
    y = pd.Series(np.array(classes)[(x[:, 0] > 0).astype(int)]).convert_dtypes()
    options = {"positive": classes[1], "target_recall": 0.5} | LINEAR

    model = UncertaintyClassifier(wrapped, options=options).fit(x, y)

    assert model.classes_.tolist() == classes
    assert model.predict([[3, 0], [-3, 0]]).tolist() == classes[::-1]


def test_a_fitted_models_class_may_be_missing_from_the_new_rows():
    x, y = parted(samples.table(400).drop(columns="site"))
    frozen, kept = FrozenEstimator(LogisticRegression().fit(x[:200], y[:200])), y[200:] != "bee"

    model = UncertaintyClassifier(frozen).fit(x[200:][kept], y[200:][kept])

    assert (
        model.predict_proba(x).shape == (400, 3) and model.score(x[y != "bee"], y[y != "bee"]) > 0.8
    )


@pytest.mark.parametrize(("column", "named"), [("patient_id", False), ("ward", True)])
def test_a_wrapped_model_is_kept_from_its_own_groups_by_their_column(column, named):
    generator, groups = np.random.default_rng(0), np.repeat(np.arange(60), 4)
    x = pd.DataFrame({column: groups, "a": groups + generator.normal(0, 1e-3, 240)})
    y, options = generator.normal(size=60)[groups], LINEAR | ({"split_by": column} if named else {})

    model = UncertaintyRegressor(KNeighborsRegressor(1), options=options).fit(x, y)

    assert np.diff(model.predict_interval(x)).mean() > 2


def test_an_estimator_that_errs_out_of_fold_is_not_said_to_have_its_classes_out_of_order():
    class Contrary(LogisticRegression):
        def predict_proba(self, X):
            return super().predict_proba(X)[:, ::-1]

    x = np.random.default_rng(0).normal(size=(60, 2))

    assert UncertaintyClassifier(Contrary()).fit(x, x[:, 0] > 0).classes_.tolist() == [False, True]
