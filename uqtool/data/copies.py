"""Finding related rows that no column names: copies and near-copies of one input."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from uqtool.data.inputs import Vectors
from uqtool.data.near_copies import FEW_VALUES, near_copies
from uqtool.data.relations import equal_pairs, linked, relations_of
from uqtool.data.rows import Rows
from uqtool.sampling import Positions

COMPARED_ROWS = 2000
FIRST_ROWS = 200
ONE_CHANGE = 2  # features: changing a category clears one and sets another


class Found(NamedTuple):
    groups: Positions | None  # with those that the rows had; None if no two rows are related
    copies: int = 0  # rows that repeat an earlier one
    near_share: float = 0.0  # of rows with a near-copy
    near_are_grouped: bool = True


def find_groups(
    parts: Sequence[Rows], features: Sequence[Tensor], *, tabular: bool, classes: bool
) -> Found:
    """`features` holds a matrix for each part, or none if the model has no features."""
    fingerprints = np.concatenate([part.fingerprints() for part in parts])
    twins, known = (
        equal_pairs(fingerprints),
        relations_of([t for p in parts for t in p.tables]).groups,
    )
    if isinstance(parts[0].inputs, Vectors) and parts[0].inputs.are_scores:
        return Found(known)
    pairs = [] if known is None else [equal_pairs(known)]
    distinct = np.flatnonzero(twins[0] == twins[1])
    labels = np.concatenate([part.strata() for part in parts]) if classes else None
    share, near = (
        near_copies(features, distinct, labels, tabular=tabular) if features else (0.0, None)
    )
    copies = len(fingerprints) - len(distinct)
    if copies and near is None and repeats_by_chance(parts[0]):
        copies = 0
    pairs += [twins] * bool(copies) + ([] if near is None else [near])
    groups = linked(len(fingerprints), pairs)
    are_related = groups.max() + 1 < len(groups)
    return Found(groups if are_related else None, copies, share, near is not None or not share)


def repeats_by_chance(rows: Rows) -> bool:
    """Say whether independent rows would repeat as these do, as in a table of few categories.

    Chance that repeats a row also makes rows that differ from it in one cell. Copying does not.
    """
    if not isinstance(rows.inputs, Vectors):
        return False
    if rows.inputs.are_scores:
        return True
    distinct, first, counts = np.unique(rows.fingerprints(), return_index=True, return_counts=True)
    first, counts = first[:COMPARED_ROWS], counts[:COMPARED_ROWS]  # hashes are in a random order
    cells = rows.inputs.matrix[first]
    changes = np.zeros((min(len(cells), FIRST_ROWS), len(cells)), dtype=np.int32)
    for column in cells.T:
        changes += (column[: len(changes), None] != column) * (
            1 + ONE_CHANGE * _is_measured(column)
        )
        if np.count_nonzero(changes <= ONE_CHANGE) == len(changes):  # each row, with itself
            return False
    near_misses = ((changes > 0) & (changes <= ONE_CHANGE)).any(axis=1).mean()
    # Only a sample was searched for them.
    near_misses *= len(distinct) / len(cells)
    return bool(near_misses > (counts > 1).mean() / 2)


def _is_measured(column: NDArray[np.floating]) -> bool:
    """Say whether the values are so fine that two rows would rarely share one."""
    values = np.unique(column)
    if len(values) <= max(FEW_VALUES, len(column) / 2):
        return False
    return bool(np.ptp(values) / np.diff(values).min() > 10 * len(values))
