"""Deciding whether a checkpoint's own head predicts the data's classes."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from uqtool.data.labels import ClassFinder, Labels, classes_in, label_key, natural_order
from uqtool.data.nested import opened
from uqtool.data.readers.delimited import read_text
from uqtool.errors import InputError, UndecidedError
from uqtool.messages import listing, note, warn

MANY_CLASSES = 20  # from here on, a sample may well lack the last few ids
TELLING_ROWS = 30
SUSPICIOUS_GAIN = 0.1  # in accuracy, from a permutation of the classes


@dataclass(frozen=True)
class Classes:
    names: list[str]
    aliases: dict[str, int]  # further labels that mean a class, as `label_key` gives them
    are_the_models: bool
    are_given: bool = False  # by --classes, so that no label may be another


def choose_classes(
    parts: Sequence[Labels], own: Sequence[str] | None, synonyms: Sequence[Sequence[str]] = ()
) -> Classes:
    """Use the model's classes where the labels match them by name or by id, else the data's."""
    found = classes_in(parts)
    declared = parts[0].declared
    distinct = declared and list(dict.fromkeys(declared))  # a label map may join classes
    classes = own and (_by_name(found, own, synonyms) or _by_position(found, distinct, own))
    if classes and classes.names != list(own or ()) and not declared:
        _warn_of_order(classes.names, from_folders=parts[0].table.is_listing)
    if not classes:
        if own:
            _explain_mismatch(found, own)
        if set(found) < set(distinct or ()):
            unused = sorted(set(distinct or ()) - set(found))
            note(f"Left out, as no row has them: the classes {listing(unused)}.")
        classes = Classes(found, {}, are_the_models=False)
    # A later file may give the source's ids without their names.
    find = ClassFinder(classes.names, classes.aliases)
    for number, name in enumerate(declared if declared and not _hide_ids(declared) else ()):
        if (index := find(name)) is not None and find(str(number)) is None:
            classes.aliases[str(number)] = index
    return classes


def with_new_classes(kept: Classes, parts: Sequence[Labels]) -> Classes:
    """A checkpoint's classes keep their places, so that what reads its outputs still can."""
    find = ClassFinder(kept.names, kept.aliases)
    if not (new := [name for name in classes_in(parts) if find(name) is None]):
        return kept
    warn(f"The checkpoint had no {listing(map(repr, new))}, so they come last (--label-map).")
    return Classes([*kept.names, *new], kept.aliases, are_the_models=False)


def only_given_classes(given: Classes, parts: Sequence[Labels]) -> Classes:
    find = ClassFinder(given.names, given.aliases)
    for part in parts:
        fix = f"none of the --classes ({listing(given.names, 5)}). Correct it, or add it there."
        values = enumerate(part.complete())
        if problems := {at: f"{x!r} is {fix}" for at, x in values if find(x) is None}:
            part.table.refuse(problems)
    return given


def read_classes(given: Sequence[str], encoding: str | None = None) -> list[str]:
    """Take names, or one entry that parts them by commas or is a file with a name on each line."""
    names = list(given)
    if len(names) == 1 and os.path.isfile(path := Path(names[0]).expanduser()):  # noqa: PTH113
        text = read_text(path, encoding).strip()
        listed = opened(text) if path.suffix.lower() == ".json" else None
        names = [*map(str, listed)] if isinstance(listed, list) else text.split("\n")
    names = [x.strip() for x in (names[0].split(",") if len(names) == 1 else names) if x.strip()]
    if len(names) < 2:
        raise InputError(
            f"--classes {listing(given)} is no file, and names no two classes. Part them by commas."
        )
    if twice := [key for key, count in Counter(map(label_key, names)).items() if count > 1]:
        raise InputError(f"--classes has {twice[0]!r} twice. Keep one.")
    return names


def _by_name(
    found: list[str], own: Sequence[str], synonyms: Sequence[Sequence[str]]
) -> Classes | None:
    others = [
        {label_key(each) for each in (*name.split(","), *(synonyms[index] if synonyms else ()))}
        for index, name in enumerate(own)
    ]
    counts = Counter(each for names in others for each in names)
    aliases = {each: i for i, names in enumerate(others) for each in names if counts[each] == 1}
    find = ClassFinder(own, aliases)
    indices = {label: index for label in found if (index := find(label)) is not None}
    if len(set(indices.values())) < len(found):
        return None
    mapping = (f"{label} → {own[index]}" for label, index in indices.items())
    note(f"Labels matched to the model's classes by name: {listing(mapping, 5)} (--label-map).")
    stored = {each: index for each, index in aliases.items() if each != label_key(own[index])}
    return Classes(list(own), stored, are_the_models=True)


def _by_position(
    found: list[str], declared: list[str] | None, own: Sequence[str]
) -> Classes | None:
    nameless = all(re.fullmatch(r"LABEL_\d+", name) for name in own)
    ids = {str(index): index for index in range(len(own))}
    if set(found) <= ids.keys():
        reach = (max(map(int, found)) + 1) / len(own)
        if reach < (0.9 if len(own) > MANY_CLASSES else 1) or _hide_ids(own):
            return None
        names = list(ids) if nameless else list(own)
    elif nameless and len(declared or found) == len(own) and not all(map(_is_integer, found)):
        names = list(declared or sorted(found))  # as torchvision, datasets and sklearn sort
    else:
        return None
    given = list(ids) if set(found) <= ids.keys() else names
    mapping = (f"{label} → {name}" for label, name in zip(given, own, strict=True))
    note(f"Labels matched to the model's classes by position: {listing(mapping, 5)} (--label-map).")
    aliases = {label_key(name): index for index, name in enumerate(own)} if nameless else {}
    return Classes(names, {**aliases, **ids}, are_the_models=True)


def _warn_of_order(names: list[str], *, from_folders: bool) -> None:
    """Trainers differ on whether 10 comes before 2, and Z before a."""
    are_ids = all(map(_is_integer, names))
    other = sorted(names) if are_ids else sorted(names, key=natural_order)
    if other != names and (from_folders or not are_ids):
        warn(
            f"The model does not name its classes, so their order is taken as {listing(names)}. "
            f"If it was trained on {listing(other)}, pass --label-map NAME=LABEL_n for each."
        )


def _hide_ids(names: Sequence[str]) -> bool:
    """Return whether a class is named like another's id, so that a number could mean either."""
    ids = {str(index) for index in range(len(names))}
    return any(name in ids and name != str(index) for index, name in enumerate(names))


def _is_integer(label: str) -> bool:
    return bool(re.fullmatch(r"-?\d+", label))


def _explain_mismatch(found: list[str], own: Sequence[str]) -> None:
    outside = [n for n in found if _is_integer(n) and not 0 <= int(n) < len(own)]
    cause = (
        f"The id {outside[0]} is outside the model's range, 0 to {len(own) - 1}"
        if outside
        else f"The labels ({listing(found, 4)}) are not the model's classes ({listing(own, 4)})"
    )
    if len(found) == len(own):
        warn(
            f"{cause}, so its own head is not used. If they mean the same, pass "
            f"--label-map LABEL=CLASS for each, such as --label-map {found[0]}={own[0]}."
        )
    else:
        note(f"{cause}, so its own head is not used (--label-map).")


def refuse_if_permuted(
    predicted: NDArray[np.int64],
    labels: NDArray[np.int64],
    classes: Sequence[str],
    own: Sequence[str],
    written: Sequence[str] = (),
    settled: Collection[str] = (),
) -> None:
    """Stop at a mapping under which the model's own head would be far more accurate.

    `written` is each row's label as its file has it, for files that give ids in place of names.
    `settled` are the labels that the user has mapped.
    """
    from scipy.optimize import linear_sum_assignment

    used, rows = np.unique(labels, return_inverse=True)
    confusion = np.zeros((len(used), len(classes)))
    np.add.at(confusion, (rows, predicted), 1)
    _, best = linear_sum_assignment(confusion, maximize=True)
    accuracy, repaired = (float((each == predicted).mean()) for each in (labels, best[rows]))
    # With few rows a class, some permutation always fits the mistakes. One that only moves the
    # model's usual answer to the commonest label shows nothing either.
    by_guessing = confusion.sum(axis=1).max() / len(labels)
    noise = np.sqrt(len(used) / len(labels))
    names = dict(enumerate(classes)) | dict(zip(labels.tolist(), written, strict=False))
    if (
        repaired - accuracy <= SUSPICIOUS_GAIN + noise
        or repaired - by_guessing <= (1 - by_guessing) * noise
    ):
        are_ids = all(names[each] == str(each) != classes[each] for each in used)
        by_chance = confusion.sum(axis=1) @ confusion.sum(axis=0)[used] / len(labels) ** 2
        is_chance = len(labels) >= TELLING_ROWS and accuracy - by_chance < (1 - by_chance) * noise
        if are_ids and is_chance and not settled:
            pairs = [x for each in used for x in ("--label-map", f"{each}={classes[each]}")]
            raise UndecidedError(
                f"The labels are bare ids, and as the model's classes ({listing(classes, 4)}) it "
                f"gets {accuracy:.0%} of them right, which is chance.",
                {
                    ("--no-own-head",): "they are other classes (for fit-head)",
                    (*pairs,): "they are the model's",
                },
            )
        return
    moved = [label_key(names[a]) for a, b in zip(used, best, strict=True) if a != b]
    if set(moved) <= set(map(label_key, settled)):
        return

    def options(targets: Iterable[int]) -> str:
        pairs = (f"{names[a]}={own[b]}" for a, b in zip(used, targets, strict=True))
        return " ".join(f"--label-map {shlex.quote(pair)}" for pair in pairs)

    raise InputError(
        f"The model's own head is right on {accuracy:.0%} of these rows, but would be on "
        f"{repaired:.0%} with its classes in another order. For that order, pass:\n"
        f"  {options(best)}\nIf the present order is right, pass:\n  {options(used)}"
    )
