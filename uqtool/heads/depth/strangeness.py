"""How far a row lies from the fitting rows, in each block: by its distance and by its length."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from uqtool.heads.depth.fusion import Blocks
from uqtool.heads.frozen import Frozen

WIDTH = 256  # a wider block is folded to it
SHRINKAGE = 0.1
LEAST_SPREAD = 0.01  # of a logarithm
ORDINARY, FAR = 1.0, 4.0  # deviations: signals start to count at one, and level off at the other


class Strangeness(Frozen):
    mean: Tensor  # (the blocks' width,)
    deviation: Tensor  # (the blocks' width,)
    precision: Tensor  # (blocks, folded width, folded width)
    usual: Tensor  # (2, 2 × blocks): the mean and the deviation of held-out rows' measures

    @classmethod
    def by_fold(
        cls, blocks: Blocks, folds: Sequence[tuple[Tensor, Tensor]]
    ) -> tuple["Strangeness", list["Strangeness"]]:
        """Return it for new rows, and for those that each fold (training, held-out) leaves out.

        The first averages the others. Refitted on more rows, it would find new ones less strange.
        """
        spreads = [each.std(dim=0, correction=0) for each in blocks]
        blank = blocks[0].new_zeros(())
        shared = {
            "mean": torch.cat([each.mean(dim=0) for each in blocks]),
            "deviation": torch.cat([each + 1e-3 * each.mean() + 1e-12 for each in spreads]),
        }
        x = cls(**shared, precision=blank, usual=blank)._standardised(blocks)
        lengths = _lengths(blocks)
        identity, found, measures = torch.eye(x.shape[2], device=x.device), [], []
        for train, held_out in folds:
            inside = x[:, train]
            covariance = inside.mT @ inside / len(train)
            precision = torch.linalg.inv((1 - SHRINKAGE) * covariance + SHRINKAGE * identity)
            found.append(cls(**shared, precision=precision, usual=blank))
            measures.append(found[-1]._measures(x[:, held_out], lengths[held_out]))
        spread, centre = torch.std_mean(torch.cat(measures), dim=0, correction=0)
        average = torch.stack([each.precision for each in found]).mean(dim=0)
        whole = cls(**shared, precision=average, usual=blank)
        for each in (whole, *found):
            each.usual = torch.stack([centre, spread.clamp_min(LEAST_SPREAD)])
        return whole, found

    def forward(self, blocks: Blocks) -> Tensor:  # (rows, 3 × blocks), positive
        """Return how unusually far, long and short each block is."""
        measures = self._measures(self._standardised(blocks), _lengths(blocks))
        scores = (measures - self.usual[0]) / self.usual[1]
        scores = torch.cat([scores, -scores[:, len(blocks) :]], dim=1)
        return FAR * (softplus(scores - ORDINARY) / FAR).log1p()

    def _measures(self, x: Tensor, lengths: Tensor) -> Tensor:  # (rows, 2 × blocks)
        distances = ((x @ self.precision) * x).sum(dim=2).T
        return torch.cat([distances, lengths], dim=1).clamp(1e-12, 1e30).log()

    def _standardised(self, blocks: Blocks) -> Tensor:  # (blocks, rows, folded width)
        x = (torch.cat(list(blocks), dim=1) - self.mean) / self.deviation
        width, folded = min(WIDTH, max(each.shape[1] for each in blocks)), []
        for each in x.clamp(-1e6, 1e6).split([each.shape[1] for each in blocks], dim=1):
            short = -each.shape[1] % width
            runs = (pad(each, (0, short)) if short else each).unflatten(1, (-1, width))
            folded.append(runs.sum(dim=1) / runs.shape[1] ** 0.5)
        return torch.stack(folded)


def _lengths(blocks: Blocks) -> Tensor:  # (rows, blocks)
    return torch.stack([each.norm(dim=1) for each in blocks], dim=1)
