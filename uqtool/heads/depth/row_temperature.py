"""The temperature for each row that checkpoints of 0.2.0 have in place of a second head."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.heads.base import Frozen
from uqtool.heads.depth.fusion import Blocks
from uqtool.heads.depth.second import LEAST_LOG_SCALE, as_signals
from uqtool.heads.predictions import ClassPrediction, entropy

WIDTH = 256  # a wider block is folded to it


class LayerDistances(Frozen):
    mean: Tensor  # (the blocks' width,)
    deviation: Tensor  # (the blocks' width,)
    precision: Tensor  # (blocks, folded width, folded width)
    usual: Tensor  # (2, 2 × blocks): the mean and the deviation of held-out rows' measures

    def forward(self, blocks: Blocks) -> Tensor:  # (rows, 3 × blocks), positive
        """Return how unusually far, long and short each block is."""
        measures = self._measures(self._standardised(blocks), _lengths(blocks))
        scores = (measures - self.usual[0]) / self.usual[1]
        return as_signals(torch.cat([scores, -scores[:, len(blocks) :]], dim=1))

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


class RowTemperature(Frozen):
    """Multiplies the logits by exp(offset − slopes · signals), where no slope is negative."""

    offset: Tensor
    slopes: Tensor  # (signals,)

    def forward(self, prediction: ClassPrediction, signals: Tensor) -> ClassPrediction:
        """The doubt that distance adds is epistemic."""
        log_scale = (self.offset - signals.double() @ self.slopes).clamp_min(LEAST_LOG_SCALE)
        log_probs = (prediction.log_probs * log_scale.exp()[:, None]).log_softmax(dim=1)
        if prediction.aleatoric is None or prediction.epistemic is None:
            return replace(prediction, log_probs=log_probs)
        share = prediction.aleatoric / (prediction.aleatoric + prediction.epistemic).clamp_min(
            1e-30
        )
        aleatoric = share * entropy((prediction.log_probs * self.offset.exp()).log_softmax(dim=1))
        epistemic = (entropy(log_probs) - aleatoric).clamp_min(0)
        return replace(prediction, log_probs=log_probs, aleatoric=aleatoric, epistemic=epistemic)
