"""The blocks of a row as one short vector, each weighted to maximise a linear model's evidence."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from uqtool.heads.base import FitData, Frozen

NEGLIGIBLE_EIGENVALUE = 1e-6  # of the largest

Blocks = Sequence[Tensor]  # (rows, its own width) each; the last layer's comes first

MOST_ROWS = 1_000
MOST_CLASSES = 20  # beyond it, whole classes are taken: a row teaches only beside its own kind
ROUNDS = 12
FIRST_NOISE, LEAST_NOISE = 0.3, 1e-3
LEAST_WEIGHT = 0.01
FURTHEST_TARGET = 3.0  # deviations


def unit(x: Tensor) -> Tensor:
    return x * _per_lengths([x])


def _per_lengths(blocks: Blocks) -> Tensor:  # (rows, blocks)
    lengths = torch.stack([torch.linalg.vector_norm(each, dim=1) for each in blocks], dim=1)
    return lengths.clamp_min(1e-10).reciprocal()


class BlockScaler(Frozen):
    """Keeps each block's direction from the fitting rows' mean direction, at the block's weight."""

    weights: Tensor  # (blocks,); zero for one that is left out
    centre: Tensor  # (the width of the others,)

    def __post_init__(self) -> None:
        self._kept = [at for at, each in enumerate(self.weights.tolist()) if each > 0]

    @classmethod
    def fit(cls, blocks: Blocks, weights: Tensor) -> "BlockScaler":
        kept = (each for each, weight in zip(blocks, weights, strict=True) if weight > 0)
        centre = torch.cat([_per_lengths([each])[:, 0] @ each / len(each) for each in kept])
        return cls(weights=weights, centre=centre)

    @classmethod
    def even(cls, blocks: Blocks) -> "BlockScaler":
        return cls.fit(blocks, blocks[0].new_full((len(blocks),), 1 / len(blocks)))

    def parts(self, blocks: Blocks) -> list[Tensor]:
        return self.measured(blocks)[0]

    def measured(self, blocks: Blocks) -> tuple[list[Tensor], Tensor]:
        """Return the scaled blocks, and 1 over each one's length before and after centring."""
        blocks = [blocks[at] for at in self._kept]
        centres = (-self.centre).split([each.shape[1] for each in blocks])
        before = _per_lengths(blocks)
        centred = [*map(torch.addcmul, centres, blocks, before.split(1, dim=1))]
        after = _per_lengths(centred)
        scales = (after * self.weights[self._kept].sqrt().to(after)).split(1, dim=1)
        return [*map(torch.mul, centred, scales)], torch.stack([before, after], dim=2).flatten(1)

    def forward(self, blocks: Blocks) -> Tensor:
        return torch.cat(self.parts(blocks), dim=1)


class Fusion(Frozen):
    """Principal components of the scaled blocks, and then how much of the row they miss.

    That last column is 0 for fitting rows, so a Bayesian head keeps its prior's doubt about it.
    """

    scaler: BlockScaler
    basis: Tensor  # (width, rank), in float16 to halve the checkpoint
    usually_missed: Tensor  # a squared length

    def __post_init__(self) -> None:
        self._basis: Tensor
        self.register_buffer("_basis", self.basis.T.float().contiguous(), persistent=False)

    @classmethod
    def fit(cls, blocks: Blocks, weights: Tensor, rank: int) -> tuple["Fusion", Tensor]:
        """Return these rows' own columns too. They must come in a random order."""
        scaler = BlockScaler.fit(blocks, weights)
        x = scaler(blocks)
        fusion = cls(scaler=scaler, basis=_basis(x, rank).half(), usually_missed=x.new_zeros(()))
        z, missed = fusion._project(x)
        fusion.usually_missed = missed.mean()
        return fusion, pad(z, (0, 1))

    def forward(self, blocks: Blocks) -> Tensor:  # (rows, rank + 1)
        z, missed = self._project(self.scaler(blocks))
        return torch.cat([z, (missed - self.usually_missed).clamp_min(1e-4).sqrt()], dim=1)

    def on_even_rows(self, blocks: Blocks) -> tuple[BlockScaler, Tensor]:
        """Return a scaler of equal weights, and the basis that projects its rows as this does."""
        even, weights = BlockScaler.even(blocks), self.scaler.weights
        widths = weights.new_tensor([each.shape[1] for each in blocks]).long()
        gains = (weights / even.weights).sqrt().repeat_interleave(widths)
        even.centre[gains > 0] = self.scaler.centre
        basis = gains.new_zeros(len(gains), self.basis.shape[1])
        basis[gains > 0] = self.basis.float()
        return even, basis * gains[:, None]

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        z = (self._basis @ x.T).T  # twice as quick this way round, on a batch of few rows
        return z, x.norm(dim=1, keepdim=True).square() - z.square().sum(dim=1, keepdim=True)


def _basis(x: Tensor, rank: int) -> Tensor:  # (width, at most `rank`), orthonormal columns
    """Span the rows if they are few. Else one power iteration from some of them is close enough."""
    if x.shape[1] <= min(rank, len(x)):
        return torch.eye(x.shape[1], device=x.device)
    spanning = x.T
    if len(x) > rank:
        spanning = x.T @ _conditioned(x @ x[:rank].T)
    return _orthonormal(spanning)


def _conditioned(columns: Tensor) -> Tensor:
    """Nearly orthonormal, at half the cost. Columns that repeat others come out short."""
    products = (columns.T @ columns).double()
    products.diagonal().add_(NEGLIGIBLE_EIGENVALUE * products.norm() + 1e-30)
    factor = torch.linalg.cholesky(products, upper=True).float()
    return torch.linalg.solve_triangular(factor, columns, upper=True, left=False)


def _orthonormal(columns: Tensor) -> Tensor:
    products = (columns.T @ columns).double()
    scales = products.diagonal().clamp_min(1e-20).rsqrt()[:, None]
    values, vectors = torch.linalg.eigh(scales * products * scales.T)
    kept = values >= NEGLIGIBLE_EIGENVALUE * values[-1]
    return columns @ (scales * vectors[:, kept] / values[kept].clamp_min(1e-20).sqrt()).float()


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
    """The blocks' rows have length 1. `targets` are classes, or (rows, targets) numbers.

    The targets are taken for Gaussian, with the covariance Σ w_b·X_b·X_bᵀ + σ²I + 11ᵀ. The updates
    are MacKay's (Neural Computation 4, 1992), with one precision for each block.
    """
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
