"""How much each block of features counts: the weights that maximise a linear model's evidence.

The targets are taken for Gaussian, with the covariance Σ w_b·X_b·X_bᵀ + σ²I + 11ᵀ. Its fixed-point
updates are MacKay's (Neural Computation 4, 1992), with one precision for each block.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from uqtool.heads.base import FitData

MOST_ROWS = 1_000
MOST_CLASSES = 20  # beyond it, whole classes are taken: a row teaches only beside its own kind
ROUNDS = 12
FIRST_NOISE, LEAST_NOISE = 0.3, 1e-3
LEAST_WEIGHT = 0.01
FURTHEST_TARGET = 3.0  # deviations


def evidence_rows(data: FitData) -> Tensor:
    """Take one row of each group, as relatives would favour whatever block tells groups apart."""
    shuffle = np.random.default_rng(data.seed).permutation(len(data.targets))
    rows = shuffle[np.sort(np.unique(data.groups().cpu().numpy()[shuffle], return_index=True)[1])]
    if data.classifies:
        labels = data.targets.cpu().numpy()[rows]
        by_class = labels.argsort(kind="stable")
        rows, labels = rows[by_class], labels[by_class]
        ranks = np.arange(len(rows)) - labels.searchsorted(labels)
        if len(np.unique(labels)) <= MOST_CLASSES:
            rows = rows[ranks.argsort(kind="stable")]
        else:
            kept = ranks < MOST_ROWS // MOST_CLASSES
            turns = np.random.default_rng(data.seed).permutation(data.classes)[labels[kept]]
            rows = rows[kept][turns.argsort(kind="stable")]
    return torch.from_numpy(rows[:MOST_ROWS]).to(data.targets.device)


def block_weights(blocks: Sequence[Tensor], targets: Tensor) -> Tensor:  # (blocks,), summing to 1
    """The blocks' rows have length 1. `targets` are classes, or (rows, targets) numbers."""
    y = _standardised(targets)
    kernels = torch.stack([(each @ each.T).flatten() for each in blocks])
    identity = torch.eye(len(y), device=y.device)
    weights, noise = y.new_full((len(blocks),), 1 / len(blocks)), FIRST_NOISE
    for _ in range(ROUNDS):
        covariance = (weights @ kernels).view_as(identity) + noise * identity
        precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance.double() + 1)).float()
        dual = precision @ y
        used, allowed = (kernels @ each.flatten() for each in (dual @ dual.T, precision))
        weights = weights * used.clamp_min(0) / (y.shape[1] * allowed).clamp_min(1e-12) + 1e-12
        ratio = dual.square().sum() / (y.shape[1] * precision.trace())
        noise = max(LEAST_NOISE * max(1, float(weights.sum())), noise * float(ratio))
    weights = weights * (weights >= LEAST_WEIGHT * weights.sum())
    return weights / weights.sum()


def _standardised(targets: Tensor) -> Tensor:
    if targets.dim() == 1:
        y = one_hot(targets.unique(return_inverse=True)[1]).float()
        y = y - y.mean(dim=0)
        return y / y.square().mean().sqrt().clamp_min(1e-12)
    y = (targets - targets.mean(dim=0)) / targets.std(dim=0, correction=0).clamp_min(1e-300)
    return y.clamp(-FURTHEST_TARGET, FURTHEST_TARGET).float()
