"""What scoring one set of rows gives, for every model that the report compares."""

from dataclasses import dataclass, field
from typing import Protocol

from uqtool.metrics.estimates import Array, Frame
from uqtool.models.manifest import Manifest
from uqtool.tasks.reader import Rows


@dataclass(frozen=True)
class Scored:
    frames: dict[str, Frame]  # by model, `fitted` first
    outlier_scores: Frame = field(default_factory=dict)  # every score of the fitted model
    class_bins: dict[str, Array] = field(default_factory=dict)  # by model, for class-wise ECE
    outputs: dict[str, list[str]] = field(default_factory=dict)  # by model, generated texts


class Scorer(Protocol):
    manifest: Manifest

    def score(self, rows: Rows) -> Scored: ...
