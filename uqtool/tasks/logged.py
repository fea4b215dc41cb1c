"""Settling which columns hold a model's logged outputs, and which class each one is for."""

import re
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax

from uqtool.backbones.spec import OwnHead
from uqtool.data.guessing import guess_label_columns, possible_labels, some_cells
from uqtool.data.labels import ClassFinder, Labels, cell_text, classes_in, label_key, usual_positive
from uqtool.data.misleading import refuse_stacked_runs
from uqtool.data.names import names_a_prediction
from uqtool.data.relations import named_grouping, with_guessed_groups
from uqtool.data.scores import (
    TELLING_ROWS,
    Kind,
    LoggedScores,
    Matrix,
    distinguishing_parts,
    readable_sample,
    score_columns,
)
from uqtool.data.table import Table
from uqtool.errors import InputError, UndecidedError
from uqtool.messages import listing, note
from uqtool.options.values import flag
from uqtool.tasks.columns import ColumnRoles, target_schema

SURPRISING_ERRORS = 5  # that the scores expect, where labels that show none are suspect
CONTRADICTION = 0.15  # between a class's mean score and its share of the rows


def logged_kind(options: Any) -> Kind | None:
    kinds = [kind for kind in get_args(Kind) if getattr(options, f"{kind}_column", None)]
    if len(kinds) > 1:
        raise InputError(f"Give --{kinds[0]}-column or --{kinds[1]}-column, not both.")
    return kinds[0] if kinds else None


def find_logged_roles(table: Table, kind: Kind, options: Any) -> ColumnRoles:
    option, task = f"--{kind}-column", "regression" if kind == "prediction" else "classification"
    for name in ("input_column", "categorical_column", "no_own_head"):
        if getattr(options, name, None):
            raise InputError(f"{flag(name)} does not go with {option}, which names all the inputs.")
    if options.task not in (None, task):
        raise InputError(f"{option} is for {task}. Leave --task out.")
    labels = [table.require(name, "--label-column") for name in options.label_column]
    columns = score_columns(table, getattr(options, f"{kind}_column"), option)
    if both := [column for column in labels if column in columns]:
        raise InputError(f"{option} also names the labels, {both[0]!r}. Name each column.")
    grouping = named_grouping(table, options.split_by, options.time_column)
    scores = LoggedScores.describe(kind, table, columns)
    some, values = readable_sample(table, columns)
    outputs, others = values.shape[1], [options.group_column, *options.ignore_column]
    refuse_stacked_runs(table, others)
    taken = [*columns, *grouping.columns, *(c for x in others if x and (c := table.find(x)))]
    if task == "classification":
        labels = _true_classes(some, columns, _as_shares(scores, values), labels, taken)
    labels = labels or guess_label_columns(table, [*taken, *_predictions(table)], has_model=True)
    targets = target_schema(labels, options)
    if task == "regression":
        if outputs != len(labels):
            raise InputError(
                f"There are {outputs} logged predictions and {len(labels)} targets. Give one "
                "--prediction-column for each --label-column, in the same order."
            )
        names = labels
    else:
        found = classes_in([Labels.of(table, labels, targets.label_map)])
        found = [name for name in found if label_key(name) != label_key(options.ood_label or "")]
        if outputs == 1:
            names = _pair(columns[0], found, options.positive)
            if kind == "probability":
                shares = _as_shares(scores, values)[:, 1]
                truth = Labels.of(some, labels, targets.label_map).values
                rate = np.mean([label_key(each or "") == label_key(names[1]) for each in truth])
                is_in_name = label_key(names[1]) in label_key(columns[0])
                is_named = options.positive is not None or is_in_name
                _refuse_top_scores(some, columns[0], shares, None if is_named else float(rate))
        else:
            names = _classes(columns, outputs, found, labels[0] in table.class_names)
    identity = torch.eye(len(names), dtype=torch.float64)
    head = OwnHead(
        weight=identity, bias=0 * identity[0], labels=list(names), synonyms=[], problem=task
    )
    classes = labels[0] if task == "classification" else None
    grouping = with_guessed_groups(grouping, table, [*columns, *labels], classes)
    return ColumnRoles(task, "scores", columns, targets, grouping, scores=scores, own_head=head)


def _predictions(table: Table) -> list[str]:
    return list(filter(names_a_prediction, table.columns))


def _as_shares(scores: LoggedScores, values: Matrix) -> Matrix:  # (rows, classes)
    """Return probabilities, without the checks by which `LoggedScores.read` refuses rows."""
    if scores.kind == "logit" and not scores.is_log:
        return softmax(np.pad(values, ((0, 0), (int(values.shape[1] == 1), 0))), axis=1)
    values = np.exp(values) if scores.is_log else values / (100 if scores.in_percent else 1)
    values = np.hstack([1 - values, values]) if values.shape[1] == 1 else values
    return values / values.sum(axis=1, keepdims=True).clip(min=1e-9)


def _true_classes(
    table: Table, columns: list[str], shares: Matrix, named: list[str], taken: list[str]
) -> list[str]:
    """Logs often hold the predicted class too, which would make the model look perfect."""
    cells = {
        column: np.array([label_key(str(cell_text(x))) for x in table.column(column).to_pylist()])
        for column in (*possible_labels(table, taken), *named)
        if not table.type(column).num_fields
        and 1 < len(table.column(column).unique()) <= shares.shape[1] + 2  # with gaps or outliers
    }
    could_err = (1 - shares.max(axis=1)).sum() >= SURPRISING_ERRORS
    copies = [c for c in cells if could_err and _follow_from(cells[c], shares)]
    others = [c for c in cells if c not in copies and not names_a_prediction(c)]
    suspects = [c for c in copies if c in named or not (named or names_a_prediction(c))]
    if not suspects or len(named) > 1:
        classes = {label_key(x) for x in (*columns, *distinguishing_parts(columns))}
        likely = [column for column in others if set(cells[column]) <= classes] or others
        if named or (len(columns) == len(others) == shares.shape[1] and likely == others):
            return named  # a column of 0 and 1 for each class is found like any other
        taken = [*taken, *_predictions(table)]
        return guess_label_columns(table, taken, has_model=True, likely=likely)
    suspect = suspects[0]
    if named:  # a model may be perfect, unless another column looks like the truth that it missed
        chance = max(np.unique(cells[suspect], return_counts=True)[1]) / len(table)
        others = [
            c
            for c in others
            if (cells[c] == cells[suspect]).mean() > max(chance, 0.6) or names_a_prediction(suspect)
        ]
        if not others:
            return named
    ignored = [each for column in others for each in ("--ignore-column", column)]
    raise UndecidedError(
        f"{table.name}: {suspect!r} is the class that the scores give on every row, so it may be "
        "the model's prediction, and not the truth.",
        {("--label-column", column): some_cells(table, column) for column in others}
        | {
            (*(() if named else ("--label-column", suspect)), *ignored): "the model made no mistake"
        },
    )


def _follow_from(labels: NDArray[np.str_], shares: Matrix) -> bool:
    """Say whether the labels are the likeliest class or, of two, what some threshold gives."""
    parts = [shares[labels == each] for each in np.unique(labels)]
    if shares.shape[1] == len(parts) == 2:
        low, high = sorted((each[:, 1] for each in parts), key=np.mean)
        return bool(low.max() <= high.min())
    tops = [(each >= each.max(axis=1, keepdims=True)).all(axis=0) for each in parts]
    return all(map(np.any, tops)) and np.any(tops, axis=0).sum() >= len(parts)


def _refuse_top_scores(table: Table, column: str, shares: Matrix, rate: float | None) -> None:
    """`rate` is the share of rows with the score's class, unless the user has named that class."""
    if len(shares) < TELLING_ROWS or shares.min() < 0.5:
        return
    both = np.column_stack([1 - shares, shares])
    guesses = [each for each in _predictions(table) if each != column]
    cells = (np.array([*map(str, table.column(each).to_pylist())]) for each in guesses)
    has_either_class = any(len(set(x)) == 2 and not _follow_from(x, both) for x in cells)
    if has_either_class or (rate is not None and rate < shares.mean() - CONTRADICTION):
        raise InputError(
            f"{table.name}: {column!r} is never below a half, so it seems to be the confidence of "
            "whichever class was predicted. Log one class's probability, or each one's (in "
            "PyCaret, raw_score=True)."
            + ("" if has_either_class else " If it is one class's, name that with --positive.")
        )


def _pair(column: str, found: list[str], positive: str | None) -> list[str]:
    """Return the two classes of a single column, the one whose score it is last."""
    if len(found) != 2:
        raise InputError(
            f"One column of scores needs labels of two classes, and there are {len(found)}: "
            f"{listing(found)}. Name a column for each class, or check --label-column. If it is "
            "the confidence of a predicted class, add a column `correct` that is 1 where the "
            "prediction was right and else 0, and name that with --label-column: NLL and ECE "
            "then score the confidence."
        )
    words = [f" {' '.join(re.findall(r'[^_ .:=()-]+', label_key(x)))} " for x in (column, *found)]
    named = [index for index in (0, 1) if words[1 + index] in words[0]]
    if len(named) == 2 and len(words[1]) != len(words[2]):  # p_not_fraud names "not fraud"
        named = [max(named, key=lambda index: len(words[1 + index]))]
    is_negated = len(named) == 1 and re.search(
        " (not|non|no) ", words[0].replace(words[1 + named[0]], " ")
    )
    index = named[0] if len(named) == 1 and not is_negated else None
    if index is None and not is_negated:
        index = ClassFinder(found, {})(positive) if positive else usual_positive(found)
    if index is None:
        raise InputError(
            f"{column!r} could be the score of {found[0]!r} or of {found[1]!r}. Put the class in "
            "the column's name" + ("." if is_negated else ", or name it with --positive.")
        )
    note(f"{column!r} is the score of the class {found[index]!r}.")
    return [found[1 - index], found[index]]


def _classes(columns: Sequence[str], outputs: int, found: list[str], in_order: bool) -> list[str]:
    """Return each output's class: by its column's name, else by its place."""
    names = [str(place) for place in range(outputs)]
    for candidate in (columns, distinguishing_parts(columns)) if len(columns) > 1 else ():
        if None not in map(ClassFinder(candidate, {}), found):
            spelt = {ClassFinder(candidate, {})(label): label for label in found}
            return [spelt.get(place, name) for place, name in enumerate(candidate)]
    places = distinguishing_parts(columns) if len(columns) > 1 else names
    if set(found) <= set(names) and places == names:
        return names
    if len(found) == outputs and sorted(places) == sorted(names):
        # As scikit-learn orders them: numbers by size, and texts by their characters' codes.
        are_numbers = all(re.fullmatch(r"-?\d+", each) for each in found)
        ordered = found if in_order or are_numbers else sorted(found)
        note(f"The scores are taken to be in the order {listing(ordered)} (--label-map).")
        return [ordered[int(place)] for place in places]
    raise InputError(
        f"The labels ({listing(found)}) do not match the {outputs} scores in "
        f"{listing(map(repr, columns))}. Pass --label-map LABEL=CLASS for each label, where CLASS "
        f"is one of: {listing(places)}."
    )
