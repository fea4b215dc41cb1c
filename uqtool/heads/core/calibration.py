"""The last step of every classifier: a temperature and, for skewed classes, a frequency term."""

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from uqtool.heads.base import Frozen
from uqtool.heads.predictions import ClassPrediction, softening

MAX_NEWTON_STEPS = 50
MIN_LOGIT_SPREAD = 1e-4  # logits that predict nothing would take the scale to zero
SHARE_PENALTY = 1.0  # on their squared distance from the start, against the summed NLL


class Calibration(Frozen):
    """Maps logits l to a·l + ξ·log π, where π holds the class frequencies."""

    inverse_temperature: Tensor  # a
    shift: Tensor  # (classes,), ξ·log π

    @property
    def temperature(self) -> float:
        return 1 / float(self.inverse_temperature)

    def forward(self, logits: Tensor) -> Tensor:  # (rows, classes), float64
        return self.inverse_temperature * logits.double() + self.shift

    def predict(self, mean: Tensor, variance: Tensor) -> ClassPrediction:
        """Predict from Gaussian logits with these moments, each (rows, classes)."""
        tau = softening(variance)
        return ClassPrediction.split(self(mean / tau[:, None]), tau)

    def own_count(self, labels: Tensor, class_counts: Tensor) -> Tensor:  # (rows, classes)
        """Return what each held-out row added to its own logit, by being counted in π.

        New rows get no such help. Counts more even than chance makes them were set by design.
        """
        counts = class_counts.clamp_min(1).double()
        log_frequency = counts.log() - counts.log().mean()
        weight = self.shift @ log_frequency / (log_frequency.square().sum() + 1e-12)  # ξ
        by_chance = (counts.var() / counts.mean()).clamp_max(1)
        added = by_chance * weight * (counts / (counts - 1).clamp_min(1)).log()
        return one_hot(labels, len(counts)) * added / self.inverse_temperature

    def nll(self, logits: Tensor, labels: Tensor) -> float:
        return float(cross_entropy(self(logits), labels))


def fit_calibration(
    logits: Tensor,  # (rows, classes), from a model that did not see these rows
    labels: Tensor,  # (rows,)
    class_counts: Tensor | None = None,  # (classes,); without them, plain temperature scaling
) -> Calibration:
    """Minimise NLL + (ξ − 1)²/2N over a > 0 and ξ. The problem is convex."""
    rows, classes = logits.shape
    logits = logits.double() - logits.double().mean(dim=1, keepdim=True)
    spread = logits.square().mean().sqrt().clamp_min(1e-12)
    logits = logits / spread
    counts = logits.new_ones(classes) if class_counts is None else class_counts
    log_counts = counts.clamp_min(1).double().log()
    log_frequency = log_counts - log_counts.mean()

    # With no mistakes the optimum is infinite. Laplace's rule of succession puts the next row's
    # chance of error at 1/(N + 2), and the targets give that much to the other classes.
    doubt = 1 / (rows + 2) if bool((logits.argmax(dim=1) == labels).all()) else 0.0
    observed = torch.stack([logits.gather(1, labels[:, None]).mean(), log_frequency[labels].mean()])
    observed *= 1 - doubt * classes / (classes - 1)  # both statistics sum to zero over classes

    def objective(point: Tensor) -> Tensor:
        normaliser = (point[0] * logits + point[1] * log_frequency).logsumexp(dim=1).mean()
        return normaliser - point @ observed + (point[1] - 1).square() / (2 * rows)

    def newton_step(point: Tensor) -> Tensor:
        probs = (point[0] * logits + point[1] * log_frequency).softmax(dim=1)
        weighted = probs * logits
        means = torch.stack([weighted.sum(dim=1), probs @ log_frequency])  # (2, rows)
        cross = weighted.sum(dim=0) @ log_frequency
        second = [(weighted * logits).sum(), cross, cross, probs.sum(dim=0) @ log_frequency**2]
        hessian = (torch.stack(second).view(2, 2) - means @ means.T) / rows
        hessian += torch.diag(hessian.new_tensor([1e-12, 1 / rows]))
        gradient = means.mean(dim=1) - observed
        gradient[1] += (point[1] - 1) / rows
        step = -torch.linalg.solve(hessian, gradient)
        # Far from the optimum the curvature says little: move a by a factor of 3 at most.
        scale = (point[0] + step[0]).clamp(point[0] / 3, point[0] * 3).clamp_min(MIN_LOGIT_SPREAD)
        step[0] = scale - point[0]
        step[1] = -(gradient[1] + hessian[1, 0] * step[0]) / hessian[1, 1]
        return step

    point = logits.new_ones(2)
    value = objective(point)
    for _ in range(MAX_NEWTON_STEPS):
        step = newton_step(point)
        while (reached := objective(point + step)) > value + 1e-14:
            step /= 2
        point, gain, value = point + step, value - reached, reached
        if gain < 1e-10:
            break
    return Calibration(inverse_temperature=point[0] / spread, shift=point[1] * log_frequency)


def fit_shares(votes: Tensor, labels: Tensor, start: Tensor) -> Tensor:
    """Minimise the NLL of the summed votes, which is convex, over shares that are not negative."""
    start, truth = start.to(votes), one_hot(labels, votes.shape[1])

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        shares = votes.new_tensor(values)
        log_probs = (votes @ shares).log_softmax(dim=1)
        value = SHARE_PENALTY * (shares - start).square().sum() - (log_probs * truth).sum()
        gradient = (log_probs.exp() - truth).flatten() @ votes.flatten(0, 1)
        return float(value), (gradient + 2 * SHARE_PENALTY * (shares - start)).cpu().numpy()

    bounds = [(0, None)] * len(start)
    found = scipy.optimize.minimize(loss, start.tolist(), jac=True, bounds=bounds)
    return votes.new_tensor(found.x)
