"""What scoring one set of rows gives, for every model that the report compares."""

from dataclasses import dataclass, field
from typing import Any

from uqtool.metrics.estimates import Array, Frame


@dataclass(frozen=True)
class Scored:
    frames: dict[str, Frame]  # by model, `fitted` first
    totals: dict[str, Frame] = field(default_factory=dict)  # by model, summed over the rows
    outputs: dict[str, list[str]] = field(default_factory=dict)  # by model, generated texts
    # The rest is of the fitted model alone.
    outlier_scores: Frame = field(default_factory=dict)
    decisions: dict[str, Any] = field(default_factory=dict)  # its settings and thresholds
    flagged: Array | None = None  # by the outlier threshold
    answered: dict[float, Array] = field(default_factory=dict)  # by target error

    def with_totals(self) -> dict[str, Frame]:
        return {model: frame | self.totals.get(model, {}) for model, frame in self.frames.items()}
