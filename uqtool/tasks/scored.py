"""What scoring one set of rows gives, for every model that the report compares."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from uqtool.metrics.estimates import Array, Frame, Groups


@dataclass(frozen=True)
class Scored:
    frames: dict[str, Frame]  # by model, `fitted` first
    totals: dict[str, Frame] = field(default_factory=dict)  # by model, summed over the rows
    outputs: dict[str, list[str]] = field(default_factory=dict)  # by model, generated texts
    groups: Groups = None
    # The rest is of the fitted model alone.
    outlier_scores: Frame = field(default_factory=dict)
    flagged: Array | None = None  # by the outlier threshold
    answered: dict[float, Array] = field(default_factory=dict)  # by target error

    def with_totals(self) -> dict[str, Frame]:
        return {model: frame | self.totals.get(model, {}) for model, frame in self.frames.items()}

    @classmethod
    def join(cls, parts: Sequence["Scored"], positions: Sequence[Array]) -> "Scored":
        """Join the scores of several heads, each on its own rows, in order of position."""
        if len(parts) == 1:
            return parts[0]
        order, first = np.concatenate(positions).argsort(), parts[0]

        def joined(frames: Sequence[dict[Any, Any]]) -> dict[Any, Array]:
            shared = [key for key in frames[0] if all(key in each for each in frames)]
            return {key: np.concatenate([each[key] for each in frames])[order] for key in shared}

        return cls(
            frames={model: joined([p.frames[model] for p in parts]) for model in first.frames},
            totals={
                model: {key: np.sum([p.totals[model][key] for p in parts], axis=0) for key in sums}
                for model, sums in first.totals.items()
            },
            outputs={
                m: list(np.array([x for p in parts for x in p.outputs[m]], object)[order])
                for m in first.outputs
            },
            outlier_scores=joined([p.outlier_scores for p in parts]),
            flagged=None if first.flagged is None else joined([{0: p.flagged} for p in parts])[0],
            answered=joined([p.answered for p in parts]),
        )
