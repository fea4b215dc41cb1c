"""scikit-learn estimators over `fit-head`, `predict`, `evaluate` and `update`, in memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, cross_val_predict
from sklearn.utils import Tags, check_consistent_length, check_random_state, get_tags
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from uqtool.commands.fit_head import described, prepared
from uqtool.commands.load import Model
from uqtool.commands.paths import check_paths, check_report_places
from uqtool.commands.run import parse
from uqtool.commands.saving import stored_of, write
from uqtool.commands.update import next_checkpoint
from uqtool.data.labels import cell_text, label_key
from uqtool.data.names import names_a_group
from uqtool.data.readers.arrow import from_arrays
from uqtool.data.relations import named_grouping, named_groups, with_guessed_groups
from uqtool.decisions.policy import find_class
from uqtool.errors import InputError
from uqtool.evaluation.assessment import assess
from uqtool.evaluation.opening import open_with_rows, without_seen_rows
from uqtool.fitting.fit import fit
from uqtool.memory import explaining_full_memory
from uqtool.messages import recording
from uqtool.predictor.stored import Stored
from uqtool.report.files import report_files
from uqtool.storage.writing import write_files

FOLDS = 5
TARGET, GROUP = "uqtool target", "uqtool group"

Array = NDArray[Any]


@contextmanager
def _quietly() -> Iterator[None]:
    with recording(quiet=True), explaining_full_memory():
        yield


def _named_classes(y: Array) -> list[str]:
    return [cell_text(each) or "" for each in y.tolist()]


class _Uncertainty(BaseEstimator):
    _task: ClassVar[str]
    _method: ClassVar[str]  # of a wrapped estimator
    _column_option: ClassVar[str]  # that names its outputs

    def __init__(
        self,
        estimator: Any = None,
        *,
        coverage: float = 0.9,
        options: dict[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.estimator, self.coverage = estimator, coverage
        self.options, self.random_state = options, random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit on every row. Rows of one group stay together in every fold."""
        y = self._targets(y, is_first=True)
        rows, seed = self._checked(X, reset=True), self.random_state
        check_consistent_length(rows, y, groups)
        seed = seed if isinstance(seed, int) else int(check_random_state(seed).randint(2**31))
        given = {"task": self._task, "coverage": self.coverage, "seed": seed, "device": "cpu"}
        if self.estimator is not None:
            self.estimator_ = clone(self.estimator).fit(X, y)
            if not isinstance(self.estimator, FrozenEstimator):
                groups = self._groups_in(X) if groups is None else groups
                # It learnt these very labels, so its errors are no sign of classes out of order.
                names = _named_classes(getattr(self, "classes_", np.array([])))
                given["label_map"] = [f"{x}={x}" for x in names if not set(x) & set("<=>")]
            rows = self._as_columns(self._out_of_fold(X, y, groups, seed))
            given[self._column_option] = list(rows)
            rows = self._with_named_columns(rows, X)
        elif not isinstance(X, pd.DataFrame):  # whose names may tell of ids and dates
            given["input_column"] = list(rows)
        # With folds, no row is set apart to be tested on.
        options = dict(self.options or {})
        if "positive" in options:
            options["positive"] = cell_text(options["positive"])
        given |= {**options, **self._labelled(rows, y, groups), "folds": FOLDS}
        with _quietly():
            setup, name, method = prepared(parse("fit-head", given | {"label_column": TARGET}))
            fitted = fit(setup, method)
            fitted.predictor.policy.refuse_unmet(len(setup.fitting))
            manifest = described(setup, name, fitted)
        assert manifest.data is not None
        data = manifest.data.model_copy(update={"folds": None, "division": "all rows"})
        self._open(stored_of(setup, manifest.model_copy(update={"data": data}), fitted, {}))
        return self

    def partial_fit(self, X: Any, y: Any, *, groups: Any = None) -> Self:
        """Update as `uqtool update` does, and keep its report as `report_`. At first, fit."""
        if not hasattr(self, "checkpoint_"):
            return self.fit(X, y, groups)
        options = parse("update", self._scored(X, y, groups))
        with _quietly():
            following, assessment = next_checkpoint(self.checkpoint_, options)
            if assessment is not None:
                self.report_ = assessment.finished().report
                self._open(following)
        return self

    def predict_frame(self, X: Any) -> pd.DataFrame:
        """Return the columns that `uqtool predict` writes, such as `is_ood` and `abstain`."""
        rows = self._inputs(X)
        with _quietly():
            found = self._model.predict(rows)
        found = found.drop(columns="row")
        return found.set_axis(X.index) if isinstance(X, pd.DataFrame) else found

    def report(self, X: Any, y: Any, groups: Any = None, *, out: Any = None) -> dict[str, Any]:
        """Score rows that it has not seen, as `uqtool evaluate` does. `out` gets the files."""
        options = parse("evaluate", self._scored(X, y, groups) | {"out": out})
        with _quietly():
            manifest, predictor, plan = open_with_rows(self.checkpoint_, options, None)
            plan = without_seen_rows(self.checkpoint_, plan)
            finished = assess(predictor, manifest, plan, options, "evaluate").finished()
        if out is not None:
            check_report_places(options)
            write_files(report_files(Path(out).expanduser(), finished))
        return finished.report

    def save(self, out: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a checkpoint for the commands. A wrapped estimator is not in it."""
        check_is_fitted(self)
        options = parse("fit-head", {"data": (), "out": out, "overwrite": overwrite})
        check_paths(options)
        write(replace(self.checkpoint_, folder=Path(out).expanduser()), options, lambda _: None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name != "_model"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "checkpoint_" in state:
            self._open(self.checkpoint_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.estimator is None:
            tags.input_tags.allow_nan = True
        else:
            tags.input_tags = get_tags(self.estimator).input_tags
        return tags

    def _targets(self, y: Any, *, is_first: bool = False) -> Array:
        if y is None:
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        if isinstance(y, pd.Series) and not y.hasnans:  # scikit-learn makes floats of its Int64
            y = np.array(y.tolist())
        return check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")

    def _checked(self, X: Any, *, reset: bool) -> Any:
        if self.estimator is not None or isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
            return X if self.estimator is not None else X.rename(columns=str).reset_index(drop=True)
        least = 2 if reset else 1
        X = validate_data(
            self, X, reset=reset, ensure_all_finite="allow-nan", ensure_min_samples=least
        )
        names = getattr(self, "feature_names_in_", [f"x{at}" for at in range(X.shape[1])])
        return pd.DataFrame(X.astype(np.float64), columns=names)

    def _inputs(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        if self.estimator is None:
            return self._checked(X, reset=False)
        outputs = self._as_columns(getattr(self.estimator_, self._method)(X))
        return self._with_named_columns(outputs, X)

    def _named(self, option: str) -> list[str]:
        found = (self.options or {}).get(option) or []
        return [found] if isinstance(found, str) else list(found)

    def _with_named_columns(self, outputs: pd.DataFrame, X: Any) -> pd.DataFrame:
        names = [
            x for each in ("split_by", "coverage_by", "time_column") for x in self._named(each)
        ]
        columns = getattr(X, "columns", ())
        return outputs.assign(**{name: X[name].to_numpy() for name in names if name in columns})

    def _groups_in(self, X: Any) -> Any:
        """Return the groups that the command would keep together, as a wrapped model must too."""
        if self._named("time_column"):
            raise InputError(
                "Folds would let the estimator learn from later rows. Fit it on the earlier ones, "
                "wrap it in FrozenEstimator, and give the later ones here."
            )
        if not isinstance(X, pd.DataFrame):
            return None
        named = self._named("split_by")
        cells = {
            str(x): X[x].astype(str).to_numpy() for x in X if x in named or names_a_group(str(x))
        }
        if not cells:
            return None
        with _quietly():
            table = from_arrays("X", cells)
            grouping = with_guessed_groups(named_grouping(table, named, None), table, (), None)
        return named_groups([table], grouping.split_by) if grouping.split_by else None

    def _scored(self, X: Any, y: Any, groups: Any) -> dict[str, Any]:
        rows, y = self._inputs(X), self._targets(y)
        check_consistent_length(rows, y, groups)
        return self._labelled(rows, y, groups) | {"device": "cpu", "no_examples": True}

    def _labelled(self, rows: pd.DataFrame, y: Array, groups: Any) -> dict[str, Any]:
        targets = _named_classes(y) if self._task == "classification" else y.astype(float)
        rows = rows.assign(**{TARGET: targets})
        if groups is None:
            return {"data": rows}
        return {"data": rows.assign(**{GROUP: np.asarray(groups)}), "split_by": GROUP}

    def _open(self, stored: Stored) -> None:
        self.checkpoint_ = stored
        self._model = Model(*stored.open(parse("load", {"device": "cpu"})), None)

    def _out_of_fold(self, X: Any, y: Array, groups: Any, seed: int) -> Array:
        if isinstance(self.estimator, FrozenEstimator):
            return np.asarray(getattr(self.estimator_, self._method)(X))
        kind = StratifiedKFold if self._task == "classification" else KFold
        folds = (kind if groups is None else GroupKFold)(FOLDS, shuffle=True, random_state=seed)
        return cross_val_predict(self.estimator, X, y, groups=groups, cv=folds, method=self._method)

    def _as_columns(self, outputs: Array) -> pd.DataFrame:
        return pd.DataFrame({"prediction": np.ravel(outputs)})


class UncertaintyClassifier(ClassifierMixin, _Uncertainty):
    """Calibrated probabilities, prediction sets, abstention and outlier flags for a table.

    `estimator` is a classifier to calibrate, in place of the default head. `coverage` is the share
    of rows whose set must hold their class. `options` are any of `fit-head`'s, such as
    `{"target_error": 0.05}`.
    """

    _task, _method, _column_option = "classification", "predict_proba", "probability_column"

    def partial_fit(self, X: Any, y: Any, classes: Any = None, *, groups: Any = None) -> Self:
        """Update as `uqtool update` does. At first, fit, on rows that must have all `classes`."""
        is_first = not hasattr(self, "checkpoint_")
        if is_first and classes is not None and len(np.setdiff1d(classes, y)):
            raise InputError("The first rows must have every class, as an update cannot add one.")
        return super().partial_fit(X, y, groups=groups)

    def predict(self, X: Any) -> Array:
        names = self.predict_frame(X)["prediction"]
        return self.classes_[pd.Index(self._names()).get_indexer(names)]

    def predict_proba(self, X: Any) -> Array:  # (rows, classes)
        found = np.stack(self.predict_frame(X)["probabilities"].tolist())
        return found[:, pd.Index(self._model.labels).get_indexer(self._names())]

    def predict_set(self, X: Any) -> Array:  # (rows, classes), boolean
        """Mark the classes in each row's prediction set."""
        sets, names = self.predict_frame(X)["prediction_set"], self._names()
        return np.array([[name in each for name in names] for each in map(set, sets)])

    def _names(self) -> list[str]:
        """Return the checkpoint's name for each of `classes_`."""
        labels = self._model.labels
        return [labels[find_class(name, labels)] for name in _named_classes(self.classes_)]

    def _targets(self, y: Any, *, is_first: bool = False) -> Array:
        check_classification_targets(y := super()._targets(y))
        if is_first:
            is_frozen = isinstance(self.estimator, FrozenEstimator)
            self.classes_ = unique_labels(y, *([self.estimator.classes_] if is_frozen else []))
            if len(self.classes_) < 2:
                raise InputError("y has only one class. Give rows of at least two.")
            if len({label_key(name) for name in self.classes_.astype(str)}) < len(self.classes_):
                raise InputError(
                    "Some classes differ only in case or spacing. Rename or join them."
                )
        return y

    def _as_columns(self, outputs: Array) -> pd.DataFrame:
        known, every = (
            [f"p_{name}" for name in _named_classes(np.asarray(each))]
            for each in (getattr(self.estimator_, "classes_", self.classes_), self.classes_)
        )
        return pd.DataFrame(outputs, columns=known).reindex(columns=every, fill_value=0.0)


class UncertaintyRegressor(RegressorMixin, _Uncertainty):
    """Means, deviations, conformal intervals and outlier flags for a table.

    `estimator` is a regressor to build on, in place of the default head. `coverage` is the share
    of rows whose interval must hold their target. `options` are any of `fit-head`'s.
    """

    _task, _method, _column_option = "regression", "predict", "prediction_column"

    def predict(self, X: Any, return_std: bool = False) -> Any:
        found = self.predict_frame(X)
        mean, std = found["mean"].to_numpy(), found["std"].to_numpy()
        return (mean, std) if return_std else mean

    def predict_interval(self, X: Any) -> Array:  # (rows, 2)
        """Return each row's low and high end."""
        return self.predict_frame(X)[["low", "high"]].to_numpy()
