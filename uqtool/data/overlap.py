"""What was fitted on, as hashes, against which every scored set is checked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uqtool.data.copies import repeats_by_chance
from uqtool.data.inputs import digest_all
from uqtool.data.relations import group_keys
from uqtool.data.rows import Rows
from uqtool.messages import note, warn
from uqtool.sampling import Positions

CLEAR_EXCESS = 3.5  # standard errors
STORED = ("fingerprints", "groups", "places", "repeats")  # as `fit_NAME`, unless empty
IDENTIFYING_ROWS = 256  # from the top of a file


def _none() -> Positions:
    return np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class Seen:
    split_by: Sequence[str] = ()
    fingerprints: Positions = field(default_factory=_none)  # of the inputs
    groups: Positions = field(default_factory=_none)  # of the cells in the columns of `split_by`
    # Where inputs repeat by chance, an equal input proves nothing. A row's place in its file does.
    places: Positions = field(default_factory=_none)
    repeats: Positions = field(default_factory=_none)  # how many rows have a twin, and of how many

    @classmethod
    def of(cls, parts: Sequence[Rows], split_by: Sequence[str] = ()) -> "Seen":
        if not (parts := [rows for rows in parts if len(rows)]):
            return cls()
        every = np.concatenate([rows.fingerprints() for rows in parts])
        fingerprints, counts = np.unique(every, return_counts=True)
        groups = np.setdiff1d(group_keys([t for rows in parts for t in rows.tables], split_by), 0)
        if not repeats_by_chance(parts[0]):
            return cls(split_by, fingerprints, groups)
        places, twins = np.concatenate(list(map(_places, parts))), counts[counts > 1].sum()
        return cls(split_by, fingerprints, groups, places, np.array([twins, len(every)]))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], split_by: Sequence[str]) -> "Seen":
        return cls(
            split_by, **{n: tensors[f"fit_{n}"].numpy() for n in STORED if f"fit_{n}" in tensors}
        )

    def tensors(self) -> dict[str, Tensor]:
        return {f"fit_{n}": torch.tensor(each) for n in STORED if len(each := getattr(self, n))}

    def including(self, other: "Seen") -> "Seen":
        """Add what a backbone's prior or taus saw. Its inputs never repeat by chance."""
        fingerprints = np.union1d(self.fingerprints, other.fingerprints)
        return replace(
            self, fingerprints=fingerprints, groups=np.union1d(self.groups, other.groups)
        )

    def matches(self, rows: Rows) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Mark the rows that were fitted on, and the others that share a group with one."""
        repeated = np.isin(rows.fingerprints(), self.fingerprints)
        if len(self.repeats) and not self._exceed_chance(int(repeated.sum()), len(rows)):
            repeated = np.isin(_places(rows), self.places)
        related = np.isin(group_keys(rows.tables, self.split_by), self.groups).any(axis=0)
        return repeated, related & ~repeated

    def check(self, rows: Rows, effect: str = "the figures are optimistic") -> None:
        repeated, related = self.matches(rows)
        if count := int(repeated.sum()):
            warn(
                f"{count} of the {len(rows)} rows of {rows.name} repeat a fitting row's input, so "
                f"{effect}. Remove the duplicates, or score other rows."
            )
        if count := int(related.sum()):
            warn(
                f"{count} of the {len(rows)} rows of {rows.name} share "
                f"{' or '.join(self.split_by)} with a fitting row, so {effect} for new ones. Score "
                "rows of others."
            )
        if absent := [name for name in self.split_by if not rows.tables[0].find(name)]:
            note(f"{rows.name} has no {absent[0]!r}, so it may share one with the fitting rows.")

    def _exceed_chance(self, repeated: int, rows: int) -> bool:
        """A new row repeats one about as often as a fitting row repeats another (Good-Turing)."""
        twins, fitted = self.repeats.tolist()
        pooled = (repeated + twins) / (rows + fitted)
        error = math.sqrt(pooled * (1 - pooled) * (1 / rows + 2 / fitted))  # twins come in pairs
        return repeated / rows - twins / fitted > CLEAR_EXCESS * error


def _places(rows: Rows) -> Positions:
    tops = (repr(table.arrow[:IDENTIFYING_ROWS].to_pydict()).encode() for table in rows.tables)
    files = digest_all(tops).view(np.int64)[::2]
    places = [file ^ table.rows for file, table in zip(files, rows.tables, strict=True)]
    return rows.fingerprints() ^ np.concatenate(places)
