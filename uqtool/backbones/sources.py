"""Where features come from: a backbone's `Extractor`, or the inputs themselves."""

import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from uqtool.backbones.depths import Tap
from uqtool.backbones.spec import Card, Features, OwnHead


class FeatureSource(Protocol):
    @property
    def card(self) -> Card: ...

    @property
    def taps(self) -> list[Tap]: ...

    def features(self, inputs: Any, name: str, /, *, cached: bool = True) -> Features: ...


def unreadable_rows(source: FeatureSource, inputs: Any) -> dict[int, str]:
    """Return, by position, why a row that was read still cannot be given to the model."""
    return source.unreadable(inputs) if hasattr(source, "unreadable") else {}


class Precomputed:
    """For tables, embeddings and the outputs of a caller's module."""

    def __init__(self, own_head: OwnHead | None = None, taps: Sequence[Tap] = ()) -> None:
        self.card, self.taps = Card(own_head=own_head), list(taps)

    def features(self, inputs: Any, name: str, /, *, cached: bool = True) -> Features:
        # Arrow's and mapped arrays are read-only. Nothing writes to features, so none is copied.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return self.unpack(torch.from_numpy(inputs.matrix))

    def unpack(self, rows: torch.Tensor) -> Features:
        """A tapped module's rows end in its depths."""
        if not (width := sum(tap.width for tap in self.taps)):
            return Features(rows)
        return Features(rows[:, :-width], {"depths": rows[:, -width:]})
