"""A temperature for each row, which rises with its distance from the fitting rows at each depth."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from uqtool.heads.base import Frozen
from uqtool.heads.depth.fusion import Blocks
from uqtool.heads.predictions import ClassPrediction, entropy

WIDTH = 256  # a wider block is folded to it
SHRINKAGE = 0.1
LEAST_SPREAD = 0.01  # of a logarithm
ORDINARY, FAR = 1.0, 4.0  # deviations: signals start to count at one, and level off at the other

PENALTY = 150.0  # on the squared slopes, against the NLL summed over so many rows at most:
COUNTED_ROWS = 1_000
COPY_WEIGHTS = (1.0, 0.5, 0.25, 0.125, 0.0)
ALLOWED_COST = 0.005  # in the NLL of clean rows
LARGEST_OFFSET = 0.5  # rows with no mistake would take it to infinity
LEAST_LOG_SCALE = -12.0  # so that the likeliest class stays so


class LayerDistances(Frozen):
    mean: Tensor  # (the blocks' width,)
    deviation: Tensor  # (the blocks' width,)
    precision: Tensor  # (blocks, folded width, folded width)
    usual: Tensor  # (2, 2 × blocks): the mean and the deviation of held-out rows' measures

    @classmethod
    def by_fold(
        cls, blocks: Blocks, folds: Sequence[tuple[Tensor, Tensor]]
    ) -> tuple["LayerDistances", list["LayerDistances"]]:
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
        share = prediction.aleatoric / (prediction.aleatoric + prediction.epistemic + 1e-30)
        aleatoric = share * entropy((prediction.log_probs * self.offset.exp()).log_softmax(dim=1))
        epistemic = (entropy(log_probs) - aleatoric).clamp_min(0)
        return replace(prediction, log_probs=log_probs, aleatoric=aleatoric, epistemic=epistemic)


class Examples(NamedTuple):
    """Rows, as seen by models that were fitted without them."""

    log_probs: Tensor
    signals: Tensor
    labels: Tensor

    def nll(self, temperature: RowTemperature | None = None) -> float:
        prediction = ClassPrediction(log_probs=self.log_probs)
        prediction = temperature(prediction, self.signals) if temperature else prediction
        return float(prediction.nll(self.labels).mean())


def fit_row_temperature(clean: Examples, copies: Examples, guarded: Examples) -> RowTemperature:
    """Give the damaged copies all the weight that costs the `guarded` rows next to nothing."""
    for weight in COPY_WEIGHTS:
        temperature = _minimise([(clean, 1.0), (copies, weight)])
        if guarded.nll(temperature) <= guarded.nll() + ALLOWED_COST:
            return temperature
    return RowTemperature(offset=0 * temperature.offset, slopes=0 * temperature.slopes)


def _minimise(parts: list[tuple[Examples, float]]) -> RowTemperature:
    count = min(COUNTED_ROWS, len(parts[0][0].labels))
    logits, signals, labels = map(torch.cat, zip(*(each for each, _ in parts), strict=True))
    weights = torch.cat(
        [logits.new_full((len(x.labels),), weight * count / len(x.labels)) for x, weight in parts]
    )
    design = torch.nn.functional.pad(-signals.double(), (1, 0), value=1.0)
    own = logits.gather(1, labels[:, None])[:, 0]

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = logits.new_tensor(values)
        scale = (design @ point).exp()
        scaled = logits * scale[:, None]
        value = weights @ (scaled.logsumexp(dim=1) - scale * own)
        gradient = (weights * scale * ((scaled.softmax(dim=1) * logits).sum(dim=1) - own)) @ design
        gradient[1:] += 2 * PENALTY * point[1:]
        return float(value + PENALTY * point[1:].square().sum()), gradient.cpu().numpy()

    bounds = [(-LARGEST_OFFSET, LARGEST_OFFSET), *[(0, None)] * signals.shape[1]]
    point = logits.new_tensor(
        scipy.optimize.minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    )
    return RowTemperature(offset=point[0], slopes=point[1:])
