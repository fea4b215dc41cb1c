"""A temperature for each row, which rises with its strangeness and so changes no label."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from uqtool.heads.frozen import Frozen
from uqtool.heads.predictions import ClassPrediction, entropy

PENALTY = 150.0  # on the squared slopes, against the NLL summed over so many rows at most:
COUNTED_ROWS = 1_000
COPY_WEIGHTS = (1.0, 0.5, 0.25, 0.125, 0.0)
ALLOWED_COST = 0.005  # in the NLL of clean rows
LARGEST_OFFSET = 0.5  # rows with no mistake would take it to infinity
LEAST_LOG_SCALE = -12.0  # so that the likeliest class stays so


class RowTemperature(Frozen):
    """Multiplies the logits by exp(offset − slopes · signals), where no slope is negative."""

    offset: Tensor
    slopes: Tensor  # (signals,)

    def forward(self, prediction: ClassPrediction, signals: Tensor) -> ClassPrediction:
        """The doubt that strangeness adds is epistemic."""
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
