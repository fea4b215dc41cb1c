"""Naming data for a task that uqtool does not do, which would else be fitted as something else."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from uqtool.data.labels import cell_text
from uqtool.data.lists import one_each
from uqtool.data.names import LABEL_NAMES, is_entity_tag, normalise_name
from uqtool.data.nested import listed
from uqtool.data.numbers import is_number, numeric_share, read_numbers
from uqtool.data.table import Table, is_list, is_text
from uqtool.data.tabular import read_vectors
from uqtool.errors import InputError
from uqtool.messages import listing, note, warn

SAMPLE_ROWS = 2000
TAG_NAME = re.compile(r"(.* )?(tags|labels)")
CHOICES = re.compile(r"(answer )?(choices|options|endings|candidates)|mc\d targets")
CHOICE = re.compile(r"((answer|choice|option|ending|op|sol) ?[a-e0-4]|[a-e])")
SCORE_NAME = re.compile(
    r"(.*[ .-])?(prob|probs|proba|probability|probabilities|softmax|logits?|confidence)([ .\d-].*)?"
)
WEAK_SCORE_NAME = re.compile(r"(p|score|pred|y pred|y score|model score|prediction)([ .\d-].*)?")
SEVERAL_LABELS = "several labels a row, which `uqtool fit-head --task multi-label` fits."
TAG_SEQUENCES = "a sequence of tags, which `uqtool fit-head MODEL --task tokens` fits."


def refuse_label_lists(table: Table, columns: Sequence[str]) -> None:
    for column in (c for c in columns if is_list(table.type(c)) and not one_each(table, c)):
        has_tokens = any(table.find(name) for name in ("tokens", "words"))
        if not has_tokens and _sums_to_one(_vectors(table, column)):
            raise InputError(
                f"{table.name}: {column!r} holds several values a row, a share for each class. "
                "Give each row one class."
            )
        kind = TAG_SEQUENCES if has_tokens else SEVERAL_LABELS
        raise InputError(f"{table.name}: {column!r} holds {kind}")


def listed_label_columns(table: Table) -> list[str]:
    """Return the columns of lists that look like labels, where no plain column does."""
    return [
        c for c in table.columns if is_list(table.type(c)) and TAG_NAME.fullmatch(normalise_name(c))
    ]


def check_single_labels(table: Table, column: str, *, is_asked: bool) -> None:
    """`is_asked` says that the user has called the cells classes."""
    if not is_text(table.type(column)) or one_each(table, column):
        return
    some = table.thinned(SAMPLE_ROWS).column(column)
    cells = Counter(filter(None, map(cell_text, some.to_pylist())))
    if (found := _what_else(cells, table.decimal == "comma")) is None:
        return
    kind, example = found
    if is_asked:
        note(f"{column!r} seems to hold lists. Each counts as one class (--task).")
    else:
        raise InputError(
            f"{table.name}: {column!r}, as in {listing([repr(example)])}, holds {kind} If each "
            "cell is one class or one number, pass --task."
        )


def _what_else(cells: Counter[str], has_decimal_commas: bool) -> tuple[str, str] | None:
    if several := [x for x in cells if x[0] == "{" and isinstance(listed(x), list)]:
        return SEVERAL_LABELS, several[0]
    lists = {cell: re.findall(r"[^\s,;|'\"\[\](){}]+", cell) for cell in cells}
    if long := [cell for cell, parts in lists.items() if len(parts) > 1]:
        if all(is_entity_tag(part) for cell in long for part in lists[cell]):
            return TAG_SEQUENCES, long[0]
        are_bracketed = all(re.fullmatch(r"\[.*\]|\{.*\}", cell) for cell in cells)
        if are_bracketed and any("," in cell for cell in long):
            return SEVERAL_LABELS, long[0]
    for separator in ";|# " if has_decimal_commas else ";|#, ":
        if example := joined_labels(cells, separator):
            return SEVERAL_LABELS, example
    return None


def joined_labels(cells: Counter[str], separator: str) -> str | None:
    """Labels recur in other company, or alone. The words of one class's name do not."""
    lists = {
        cell: [part.strip() for part in cell.split(separator) if part.strip()] for cell in cells
    }
    long = {cell: parts for cell, parts in lists.items() if len(parts) > 1}
    alone = {parts[0] for parts in lists.values() if len(parts) == 1}
    first = alone | {parts[0] for parts in long.values()}
    later = alone | {part for parts in long.values() for part in parts[1:]}
    free = [cell for cell, parts in long.items() if set(parts[:-1]) <= later or parts[-1] in first]
    whole = [cell for cell, parts in long.items() if set(parts) <= first & later]
    # Names of classes have spaces too, but not only those of other classes.
    if not whole or 2 * len(whole) < len(long) * (1 if separator == " " else 0.5):
        return None
    if 2 * len(free) < len(long) or (separator == " " and len(whole) < 3):
        return None
    if all(map(is_number, cells)) and not _are_ids(long, cells):
        return None
    return whole[0]


def _are_ids(pairs: dict[str, list[str]], cells: Counter[str]) -> bool:
    """Tell 4,27 as two ids from a decimal: ids come in order, or often alone, and never twice."""
    parts = list(pairs.values())
    if not all(re.fullmatch(r"0|[1-9]\d*", part) for each in parts for part in each):
        return False
    are_quarters = {each[-1] for each in parts} <= {"5", "25", "75"}
    if are_quarters or any(len(set(each)) < len(each) for each in parts):
        return False
    in_order = len(parts) >= 5 and all(each == sorted(each, key=int) for each in parts)
    return in_order or sum(cells[cell] for cell in pairs) < 0.7 * cells.total()


def choice_columns(table: Table, taken: Sequence[str]) -> list[str]:
    """Return one column of lists of choices, or else a column for each choice."""
    free = [column for column in table.columns if column not in taken]
    each = [c for c in free if CHOICE.fullmatch(normalise_name(c))]
    is_named = len(each) > 1 and any(
        is_text(table.type(c)) and numeric_share(table, c) < 1 for c in each
    )
    lists = [column for column in free if CHOICES.fullmatch(normalise_name(column))]
    return lists[:1] or (sorted(each, key=normalise_name) if is_named else [])


def refuse_choices(table: Table, taken: Sequence[str]) -> None:
    if found := choice_columns(table, taken):
        raise InputError(
            f"{table.name} has multiple-choice options in {listing(map(repr, found))}, which only "
            "`uqtool fit-head` on a model that writes text reads. Else write them into the "
            "question's text, and name that with --input-column."
        )


def check_not_scores(
    table: Table, inputs: Sequence[str], labels: Sequence[str], *, is_asked: bool
) -> None:
    """As features, a model's outputs give a report on a new probe, and none on that model."""
    scores, is_sure = _logged_scores(table.thinned(SAMPLE_ROWS), inputs, labels)
    what = f"{listing(map(repr, scores))} may hold a model's logged probabilities or logits"
    if scores and is_sure and not is_asked:
        raise InputError(
            f"{table.name}: {what}. To score or calibrate that model, name them with "
            "--probability-column or --logit-column. To fit a new one with them as features, name "
            "each feature with --input-column."
        )
    if scores:
        warn(f"{what}. They serve as features (--input-column), so no figure here is that model's.")


def _logged_scores(
    table: Table, inputs: Sequence[str], labels: Sequence[str]
) -> tuple[list[str], bool]:
    """Return such columns, and whether they could hardly be anything else."""
    names = {column: normalise_name(column) for column in inputs}
    if is_list(table.type(first := inputs[0])):
        vectors = _vectors(table, first)
        is_named = SCORE_NAME.fullmatch(names[first]) or names[first] == "scores"
        fits = _sums_to_one(vectors) and vectors.shape[1] == len(table.column(labels[0]).unique())
        return [first] if is_named or fits else [], True
    numbers = {c: read_numbers(table, c) for c in inputs if numeric_share(table, c) == 1}

    def are_shares(group: list[str]) -> bool:
        return len(group) > 1 and _sums_to_one(np.column_stack([numbers[c] for c in group]))

    fine = [c for c, x in numbers.items() if len(np.unique(x[~np.isnan(x)])) > 2]
    unit = [c for c in fine if np.nanmin(numbers[c]) >= 0 and np.nanmax(numbers[c]) <= 1]
    named = [c for c in fine if SCORE_NAME.fullmatch(names[c])]
    named = [c for c in named if c in unit or "logit" in names[c] or "prob" in names[c]]
    hinted = [c for c in unit if c in named or WEAK_SCORE_NAME.fullmatch(names[c])]
    cells = table.column(labels[0]).unique().to_pylist()
    classes = {normalise_name(cell_text(cell) or "") for cell in cells}
    by_class = [c for c in fine if {names[c], names[c].rpartition(" ")[2]} & classes]
    if group := next(filter(are_shares, (named, hinted, by_class)), None):
        return group, True
    guesses = (*LABEL_NAMES, "pred", "prediction", "predicted", "y pred", "predicted label")
    if all(c in named or c in hinted or names[c] in guesses for c in inputs):
        return list(dict.fromkeys([*named, *hinted])), True
    is_whole = len(unit) == len(classes) and are_shares(unit)
    return named or (unit if is_whole else []), sum("logit" in names[c] for c in named) > 1


def _sums_to_one(shares: np.ndarray) -> bool:  # (rows, classes), perhaps rounded or in percent
    totals = shares.sum(axis=1)
    near = any((np.abs(totals / whole - 1) < 0.03).mean() > 0.95 for whole in (1, 100))
    is_fractional = bool((shares != shares.round()).any()) or shares.max() > 1
    return shares.shape[1] > 1 and near and is_fractional and not (shares < 0).any()


def _vectors(table: Table, column: str) -> np.ndarray:
    try:
        return read_vectors(table.thinned(SAMPLE_ROWS), column, None)
    except InputError:  # they are no vectors, or reading them in earnest will say why not
        return np.zeros((1, 1))
