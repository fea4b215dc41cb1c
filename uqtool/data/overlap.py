"""What was fitted on, as hashes, so that no report scores it.

A hash gives away whatever can be guessed. So a checkpoint holds only hashes that cannot be searched
for its rows, and the whole ones stay in the user's private cache.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from uqtool.data.copies import repeats_by_chance
from uqtool.data.inputs import Inputs, Vectors, digest_all
from uqtool.data.relations import PREFIX_OF, Grouping, group_keys
from uqtool.data.rows import Rows
from uqtool.errors import InputError
from uqtool.messages import note
from uqtool.sampling import Positions

CLEAR_EXCESS = 3.5  # standard errors
IDENTIFYING_ROWS = 256  # from the top of a file
SHORT_HASH_BITS = 36
# Trying every input of so many bits finds 16 false rows for each true one.
UNGUESSABLE_BITS = SHORT_HASH_BITS + 4
MEASURED_ROWS, MEASURED_PARTS = 2000, 64  # to estimate the inputs' entropy
FITTED, ASIDE = "fit", "aside"  # before the tensors' names
SHARED, PRIVATE = ("short_hashes", "row_keys", "repeats"), ("fingerprints", "groups")


def _none() -> Positions:
    return np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class FittedRowHashes:
    split_by: Sequence[str] = ()
    fingerprints: Positions = field(default_factory=_none)  # of the inputs
    groups: Positions = field(default_factory=_none)  # of the cells in the columns of `split_by`
    short_hashes: Positions = field(default_factory=_none)  # of inputs that cannot be guessed
    # Of each row with its position and the top of its file, which nobody can guess. Where inputs
    # repeat by chance, an equal input proves nothing, and this does.
    row_keys: Positions = field(default_factory=_none)
    repeats: Positions = field(default_factory=_none)  # how many rows recur, and of how many

    @classmethod
    def of(cls, parts: Sequence[Rows], grouping: Grouping) -> "FittedRowHashes":
        if not (parts := [rows for rows in parts if len(rows)]):
            return cls()
        every = np.concatenate(list(map(_fingerprints, parts)))
        fingerprints, counts = np.unique(every, return_counts=True)
        keys = group_keys([table for rows in parts for table in rows.tables], grouping.split_by)
        found = cls(grouping.split_by, fingerprints, np.setdiff1d(keys, 0))
        if not grouping.finds_copies or repeats_by_chance(parts[0]):
            found = replace(found, repeats=np.array([counts[counts > 1].sum(), len(every)]))
        if _entropy(parts[0].inputs) >= UNGUESSABLE_BITS:
            found = replace(found, short_hashes=_shortened(fingerprints))
        if len(found.repeats) or not len(found.short_hashes):
            hashes = np.concatenate(list(map(_row_keys, parts)))
            found = replace(found, row_keys=np.sort(hashes))
        return found

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], split_by: Sequence[str], kind: str = FITTED
    ) -> "FittedRowHashes":
        stored = (name for name in (*SHARED, *PRIVATE) if f"{kind}_{name}" in tensors)
        return cls(split_by, **{name: tensors[f"{kind}_{name}"].numpy() for name in stored})

    def tensors(self, names: Sequence[str], kind: str = FITTED) -> dict[str, Tensor]:
        return {f"{kind}_{n}": torch.tensor(each) for n in names if len(each := getattr(self, n))}

    def including(self, other: "FittedRowHashes") -> "FittedRowHashes":
        """Add what a backbone's NVIB saw."""
        names = (*PRIVATE, "short_hashes", "row_keys")
        joined = {name: np.union1d(getattr(self, name), getattr(other, name)) for name in names}
        return replace(self, **joined)  # type: ignore[arg-type]

    def after_update(self, rows: Rows, grouping: Grouping) -> "FittedRowHashes":
        """Add the rows, but not their groups: a recalibration learns nothing of one group."""
        new = replace(self.of([rows], grouping), groups=_none())
        if not len(self.repeats) and not len(new.repeats):
            return self.including(new)
        before = self.repeats if len(self.repeats) else np.array([0, len(self.fingerprints)])
        # The more rows there are, the more often a new one repeats one by chance.
        duplicates = 2 * self.repeats_of(rows).sum() + (new.repeats[0] if len(new.repeats) else 0)
        duplicates, total = before + np.array([duplicates, len(rows)])
        new = replace(new, row_keys=_row_keys(rows))
        return replace(self.including(new), repeats=np.array([min(duplicates, total), total]))

    def repeats_of(self, rows: Rows) -> NDArray[np.bool_]:
        """Mark the rows whose input is one of these, be it by chance."""
        equal = np.zeros(len(rows), dtype=bool)
        for each in (_fingerprints(rows), rows.fingerprints()):  # earlier releases did not round
            equal |= np.isin(each, self.fingerprints) | np.isin(_shortened(each), self.short_hashes)
        return equal

    def matches(self, rows: Rows) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Mark the rows that were fitted on, and the others that share a group with one."""
        equal = self.repeats_of(rows)
        repeated = np.zeros(len(rows), dtype=bool)
        if len(self.row_keys):
            repeated = np.isin(_row_keys(rows), self.row_keys)
        if not len(self.repeats) or self._exceed_chance(equal[~repeated]):
            repeated |= equal
        keys = group_keys(rows.tables, self.split_by)
        groups = np.union1d(self.groups, keys[:, repeated])
        return repeated, np.isin(keys, groups[groups != 0]).any(axis=0) & ~repeated

    def unseen(self, rows: Rows, *, by_group: bool = True) -> Positions:
        """Return the rows that were not fitted on, nor, `by_group`, are related to one that was."""
        repeated, related = self.matches(rows)
        related &= by_group
        columns = " or ".join(self.split_by)
        causes = {"were fitted on": repeated, f"share {columns} with a fitting row": related}
        found = " and ".join(f"{x.sum():,} {cause}" for cause, x in causes.items() if x.any())
        found = f"Of the {len(rows):,} rows of {rows.name}, {found}"
        if (left_out := repeated | related).all():
            fix = f" If new rows will share {columns} too, pass --split-by none."
            raise InputError(
                f"{found}, so none is left to score. Give other rows.{fix if related.any() else ''}"
            )
        if left_out.any():
            note(f"{found}, so they are left out.")
        self._note_blind_spots(rows, by_group)
        return np.flatnonzero(~left_out)

    def _note_blind_spots(self, rows: Rows, by_group: bool) -> None:
        elsewhere = "only the cache of the machine that made the fit holds"
        for name in self.split_by if by_group else ():
            if not rows.tables[0].find(name.removeprefix(PREFIX_OF)):
                note(f"{rows.name} has no {name!r}, so it may share one with the fitting rows.")
            elif not len(self.groups):
                note(f"{rows.name} may share {name} with the fitting rows: {elsewhere} theirs.")
        if len(self.row_keys) and not (len(self.fingerprints) or len(self.short_hashes)):
            note(f"Fitting rows are recognised only in their own file: {elsewhere} their hashes.")

    def _exceed_chance(self, equal: NDArray[np.bool_]) -> bool:
        """A new row repeats one about as often as a fitting row repeats another (Good-Turing)."""
        (duplicates, fitted), rows = self.repeats.tolist(), max(len(equal), 1)
        pooled = (equal.sum() + duplicates) / (rows + fitted)
        # The fitting rows count half, as their duplicates come in pairs.
        error = math.sqrt(pooled * (1 - pooled) * (1 / rows + 2 / fitted))
        return bool(equal.sum() / rows - duplicates / fitted > CLEAR_EXCESS * error)


def _fingerprints(rows: Rows) -> Positions:
    """Return hashes that are the same whether numbers were saved in float32 or in float64."""
    inputs = rows.inputs
    if isinstance(inputs, Vectors) and inputs.values.dtype == np.float64 and not inputs.are_scores:
        with np.errstate(over="ignore"):
            values = inputs.values.astype(np.float32).astype(np.float64)
        rows = replace(rows, inputs=replace(inputs, values=values))
    return rows.fingerprints()


def _shortened(fingerprints: Positions) -> Positions:
    return fingerprints >> (64 - SHORT_HASH_BITS)


def _row_keys(rows: Rows) -> Positions:
    tops = (repr(table.arrow[:IDENTIFYING_ROWS].to_pydict()).encode() for table in rows.tables)
    files = np.repeat(digest_all(tops).view(np.int64)[::2], list(map(len, rows.tables)))
    places = np.concatenate([table.rows for table in rows.tables])
    records = np.column_stack([files, places, rows.fingerprints()])
    return digest_all(each.tobytes() for each in records).view(np.int64)[::2]


def _entropy(inputs: Inputs) -> float:
    """Estimate the bits that it takes to guess an input: the sum over its cells, or its words.

    Each is a collision entropy, from how often two rows agree there.
    """
    rows = np.arange(0, len(inputs), -(-len(inputs) // MEASURED_ROWS))
    if isinstance(inputs, Vectors):
        parts = inputs.values[rows, :MEASURED_PARTS].T.tolist()
    elif inputs.modality in ("image", "audio"):
        return math.inf
    else:
        texts = (inputs.raw(row) for row in rows.tolist())
        words = ((" ".join(x) if inputs.modality == "text" else str(x)).split() for x in texts)
        parts = list(zip_longest(*(each[:MEASURED_PARTS] for each in words), fillvalue=""))
    counts = (pd.Series(each).value_counts(dropna=False).to_numpy() for each in parts)
    pairs = len(rows) * (len(rows) - 1) + 2
    return sum(math.log2(pairs / ((each * (each - 1)).sum() + 2)) for each in counts)
