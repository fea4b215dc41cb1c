"""Features, and what gives them: a backbone's `Extractor`, a task's reader, or the rows."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, cat, nn

from uqtool.backbones.depths import Tap
from uqtool.backbones.preprocessing import Preprocessor
from uqtool.backbones.spec import BackboneInfo, OwnHead
from uqtool.errors import InputError
from uqtool.sampling import Positions


@dataclass(frozen=True)
class Features:
    """What a reader gives for some rows. A head scores each row or, if it has any, its `units`."""

    last: Tensor  # (rows, width), what the model's own head reads
    layers: dict[str, Tensor] = field(default_factory=dict)  # whatever else a row has, by name
    units: Tensor | None = None  # (units, their width), such as words
    unit_rows: Tensor | None = None  # (units,), rising

    @classmethod
    def join(cls, parts: Sequence["Features"]) -> "Features":
        layers = {name: cat([each.layers[name] for each in parts]) for name in parts[0].layers}
        return cls(cat([each.last for each in parts]), layers)

    @classmethod
    def of_units(cls, units: Tensor, unit_rows: Tensor, rows: int, width: int) -> "Features":
        """Each row is the mean of the first `width` features of its units."""
        sums = units.new_zeros(rows, width).index_add(0, unit_rows, units[:, :width])
        counts = units.new_zeros(rows).index_add(0, unit_rows, torch.ones_like(units[:, 0]))
        return cls(sums / counts[:, None], units=units, unit_rows=unit_rows)

    @property
    def counts(self) -> Positions:  # (rows,) of units
        assert self.unit_rows is not None
        return np.bincount(self.unit_rows.cpu().numpy(), minlength=len(self.last))

    def places(self, rows: Any) -> Positions:
        """Return the positions of these rows' units."""
        counts, starts = self.counts[rows], (self.counts.cumsum() - self.counts)[rows]
        return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())

    def take(self, rows: Any) -> "Features":
        found = Features(self.last[rows], {name: x[rows] for name, x in self.layers.items()})
        if self.units is None or self.unit_rows is None:
            return found
        owners = self.unit_rows.new_tensor(np.repeat(np.arange(len(found.last)), self.counts[rows]))
        return replace(found, units=self.units[self.places(rows)], unit_rows=owners)

    def with_units(self, is_kept: Tensor) -> "Features":
        assert self.units is not None and self.unit_rows is not None
        return replace(self, units=self.units[is_kept], unit_rows=self.unit_rows[is_kept])

    def to(self, device: str) -> "Features":
        layers = {name: x.to(device) for name, x in self.layers.items()}
        units = (x if x is None else x.to(device) for x in (self.units, self.unit_rows))
        return Features(self.last.to(device), layers, *units)


class Runnable(Protocol):
    @property
    def network(self) -> Any: ...

    def probe(self) -> Tensor:
        """Run the network on a made-up input."""


class FeatureSource:
    """Only `features` has no default."""

    taps: Sequence[Tap] = ()
    info: BackboneInfo = BackboneInfo()

    @property
    def network(self) -> nn.Module | None:
        """What must move when the model moves to another device."""
        return None

    @property
    def preprocessor(self) -> Preprocessor | None:
        return None

    def features(self, inputs: Any, name: str, /, *, cached: bool = True) -> Features:
        raise NotImplementedError

    @property
    def runnable(self) -> Runnable:
        """Its network, for NVIB to rewire."""
        raise InputError("This task runs no model, so there is no attention to regularise.")

    def differentiable(self, inputs: Any, /) -> Features:
        """Return one row's features from the network as it is now, with their gradients."""
        raise NotImplementedError

    def unreadable(self, inputs: Any, /) -> dict[int, str]:
        """Return, by position, why a row that was read still cannot be given to the model."""
        return {}

    def forward(self, first: Tensor | None, batch: Mapping[str, Tensor]) -> Any:
        """Run on the network's own tensors, of which the first may come without its name."""
        raise InputError("This checkpoint takes no tensors. Use `predict`.")


class Precomputed(FeatureSource):
    """For tables, embeddings and the outputs of a caller's module."""

    def __init__(self, own_head: OwnHead | None = None, taps: Sequence[Tap] = ()) -> None:
        self.info, self.taps = BackboneInfo(own_head=own_head), list(taps)

    def features(self, inputs: Any, name: str, /, *, cached: bool = True) -> Features:
        # Arrow's and mapped arrays are read-only. Nothing writes to features, so none is copied.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return self.forward(torch.from_numpy(inputs.matrix), {})

    def forward(self, first: Tensor | None, batch: Mapping[str, Tensor]) -> Features:
        """A tapped module's rows end in its depths."""
        rows = batch["features"] if first is None else first
        if not (width := sum(tap.width for tap in self.taps)):
            return Features(rows)
        return Features(rows[:, :-width], {"depths": rows[:, -width:]})
