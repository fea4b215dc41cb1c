"""What held-out rows looked like, kept so that a later batch can be held against them."""

import torch
from torch import Tensor

from uqtool.decisions.conformal import ConformalScores, renumbered
from uqtool.decisions.ood import SCORES, Scores
from uqtool.heads.base import FitData
from uqtool.heads.core.chunks import shared_quantiles
from uqtool.heads.frozen import Frozen
from uqtool.heads.predictions import ClassPrediction, Prediction

MOST_PROBABILITIES = 2**21
MOST_ROWS = 20_000
CUT_LEVELS = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)


class Columns(Frozen):
    """How a table's fitting rows are spread, feature by feature."""

    cuts: Tensor  # (features, levels); NaN where one would repeat another
    below: Tensor  # as `cuts`: the share of rows at or below each
    rows: Tensor  # (): as many independent rows as they are worth

    @classmethod
    def of(cls, data: FitData) -> "Columns":
        some = slice(None, None, -(-len(data.features) // MOST_ROWS))
        ordered = data.features[some].double().sort(dim=0).values
        count = len(ordered)
        places = [0, *(int(level * count) for level in CUT_LEVELS)]
        cuts = shared_quantiles(ordered, torch.tensor(places, device=ordered.device))
        # A category that is rarely absent has its only cut below 1.
        cuts[:, 1] = cuts[:, 0].where(cuts[:, 1] == ordered[-1], cuts[:, 1])
        cuts = cuts[:, 1:].contiguous()
        below = torch.searchsorted(ordered.T.contiguous(), cuts, right=True) / count
        cuts[:, 1:][cuts[:, 1:] == cuts[:, :-1]] = torch.nan
        sizes = data.groups()[some].bincount().double()
        return cls(cuts=cuts, below=below.double(), rows=count**2 / sizes.square().sum())


class Reference(Frozen):
    scores: Tensor  # (rows, SCORES) outlier scores; NaN for one that the model lacks
    groups: Tensor | None  # (rows,)
    segments: Tensor | None  # (rows,), by --coverage-by
    columns: Columns | None
    log_probs: Tensor | None  # (rows, classes), float32
    labels: Tensor | None  # (rows,)
    squared_errors: Tensor | None  # (rows, targets)
    variances: Tensor | None  # (rows, targets), as predicted

    @classmethod
    def of(
        cls,
        data: FitData,
        prediction: Prediction | None,
        scores: Scores,
        segments: Tensor | None,
        columns: Columns | None,
        most_rows: int = MOST_ROWS,
    ) -> "Reference":
        """All are of the same rows, which the head and the outlier scores were not fitted on.

        They are stored in order of their scores, so that none can be matched with its line.
        """
        blank = torch.full_like(scores["combined"], torch.nan)
        parts = dict.fromkeys(("log_probs", "labels", "squared_errors", "variances"), None) | {
            "scores": torch.stack([scores.get(name, blank) for name in SCORES], dim=1),
            "groups": None if data.relations.groups is None else data.groups(),
            "segments": segments,
        }
        if isinstance(prediction, ClassPrediction):
            parts |= {"log_probs": prediction.log_probs.float(), "labels": data.targets}
        elif prediction is not None:
            errors = (prediction.mean - data.targets).square()
            parts |= {"squared_errors": errors, "variances": prediction.std.square()}
        most = min(most_rows, MOST_PROBABILITIES // max(data.classes, 1))
        kept = torch.randperm(len(blank), generator=torch.Generator().manual_seed(data.seed))[:most]
        kept = kept.to(blank.device)
        kept = kept[scores["combined"][kept].argsort(stable=True)]
        some = {name: None if x is None else x[kept] for name, x in parts.items()}
        some["groups"] = renumbered(some["groups"])
        return cls(**some, columns=columns)  # type: ignore[arg-type]

    def score(self, name: str) -> Tensor | None:  # (rows,)
        place = SCORES.index(name)
        absent = place >= self.scores.shape[1] or bool(self.scores[0, place].isnan())
        return None if absent else self.scores[:, place]

    @property
    def class_mix(self) -> Tensor:  # (classes,)
        """The mix that the head's probabilities assume."""
        assert self.log_probs is not None
        return self.log_probs.double().exp().mean(dim=0).clamp_min(1e-12)

    def under(
        self, shift: Tensor, known: Tensor | None, thresholds: Tensor
    ) -> tuple[ClassPrediction, ConformalScores]:
        """Return the rows as they would be under another class mix, and their adapted scores.

        `shift` is each class's log of new share over old. Rejection sampling leaves rows that are
        exchangeable with the new ones, so every guarantee carries over, on fewer rows.
        """
        assert self.log_probs is not None and self.labels is not None
        weights = shift[self.labels].exp()
        draws = torch.rand(len(weights), generator=torch.Generator().manual_seed(0))
        kept = draws.to(weights) * weights.max() <= weights
        prediction = ClassPrediction.from_logits(self.log_probs[kept].double() + shift)
        groups, segments = (x if x is None else x[kept] for x in (self.groups, self.segments))
        conformal = ConformalScores.of(prediction, self.labels[kept], groups, known, segments)
        conformal.flagged = self.scores[kept] > thresholds[: self.scores.shape[1]]
        return prediction, conformal
