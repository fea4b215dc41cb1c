"""Settling which columns hold a model's logged outputs, and which class each one is for."""

import re
from collections.abc import Sequence
from typing import Any, get_args

import torch

from uqtool.backbones.spec import OwnHead
from uqtool.data.guessing import guess_label_columns
from uqtool.data.labels import (
    ClassFinder,
    Labels,
    classes_in,
    label_key,
    parse_label_map,
    usual_positive,
)
from uqtool.data.relations import named_grouping, with_guessed_groups
from uqtool.data.schema import TargetSchema
from uqtool.data.scores import Kind, LoggedScores, distinguishing_parts, outputs_of, score_columns
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import listing, note
from uqtool.options.values import flag
from uqtool.tasks.columns import ColumnRoles

PREDICTED = re.compile(r"(.* )?(pred|predicted|prediction|yhat|y hat)( .*)?")


def logged_kind(options: Any) -> Kind | None:
    kinds = [kind for kind in get_args(Kind) if getattr(options, f"{kind}_column", None)]
    if len(kinds) > 1:
        raise InputError(f"Give --{kinds[0]}-column or --{kinds[1]}-column, not both.")
    return kinds[0] if kinds else None


def find_logged_roles(table: Table, kind: Kind, options: Any) -> ColumnRoles:
    option, task = f"--{kind}-column", "regression" if kind == "prediction" else "classification"
    for name in ("input_column", "categorical_column", "ignore_column", "no_own_head"):
        if getattr(options, name, None):
            raise InputError(f"{flag(name)} does not go with {option}, which names all the inputs.")
    if options.task not in (None, task):
        raise InputError(f"{option} is for {task}. Leave --task out.")
    labels = [table.require(name, "--label-column") for name in options.label_column]
    columns = score_columns(table, getattr(options, f"{kind}_column"), option)
    if both := [column for column in labels if column in columns]:
        raise InputError(f"{option} also names the labels, {both[0]!r}. Name each column.")
    grouping = named_grouping(table, options.split_by, options.time_column)
    # Logs often hold the predicted class too, which would make the model look perfect.
    guesses = [column for column in table.columns if PREDICTED.fullmatch(label_key(column))]
    segments = [c for name in [options.group_column] if name and (c := table.find(name))]
    labels = labels or guess_label_columns(
        table, [*columns, *guesses, *segments, *grouping.columns]
    )
    scores, outputs = LoggedScores.describe(kind, table, columns), outputs_of(table, columns)
    targets = TargetSchema(columns=labels, label_map=parse_label_map(options.label_map))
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
        else:
            names = _classes(columns, outputs, found, labels[0] in table.class_names)
    identity = torch.eye(len(names), dtype=torch.float64)
    head = OwnHead(
        weight=identity, bias=0 * identity[0], labels=list(names), synonyms=[], problem=task
    )
    classes = labels[0] if task == "classification" else None
    grouping = with_guessed_groups(grouping, table, [*columns, *labels], classes)
    return ColumnRoles(task, "scores", columns, targets, grouping, scores=scores, own_head=head)


def _pair(column: str, found: list[str], positive: str | None) -> list[str]:
    """Return the two classes of a single column, the one whose score it is last."""
    if len(found) != 2:
        raise InputError(
            f"One column of scores needs labels of two classes, and there are {len(found)}: "
            f"{listing(found)}. Name a column for each class, or check --label-column."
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
