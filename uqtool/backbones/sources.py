"""Where features come from: a backbone's `Extractor`, or the inputs themselves."""

import warnings
from typing import Any, Protocol

import torch

from uqtool.backbones.spec import Card, Features, OwnHead


class FeatureSource(Protocol):
    @property
    def card(self) -> Card: ...

    def features(self, inputs: Any, name: str, /, *, cached: bool = True) -> Features: ...


class Precomputed:
    """For tables, embeddings and the outputs of a caller's module."""

    def __init__(self, own_head: OwnHead | None = None) -> None:
        self.card = Card(own_head=own_head)

    def features(self, inputs: Any, name: str, /, *, cached: bool = True) -> Features:
        # Arrow's and mapped arrays are read-only. Nothing writes to features, so none is copied.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return Features(torch.from_numpy(inputs.matrix))
