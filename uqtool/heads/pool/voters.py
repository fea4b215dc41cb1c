"""Linear voters, fitted on the labels and on soft labels for the pool, and each one's share.

The supervised voters label the pool, the labels are smoothed over its graph, and students are
fitted on them. All of that runs afresh in each fold: soft labels that had seen a held-out row's
label would make its prediction look far better than a new row's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from uqtool.heads.core.calibration import fit_shares
from uqtool.heads.core.chunks import even_sample
from uqtool.heads.core.folds import Fold
from uqtool.heads.pool.space import Pool

SHRINKAGE, RIDGE = 0.7, 1.0
STUDENT_SHRINKAGE, STUDENT_RIDGE = 0.3, 3.0
SHARPNESS = 1.2  # the voters' shares start from this times √ln(classes)
COUNT_SHARE = 0.3
ROUNDS, SMOOTHING_STEPS, BALANCING_STEPS = 2, 5, 4
SMOOTHING, LABEL_WEIGHT = 0.8, 3.0


class Panel(NamedTuple):
    """The voters of one fold. Each maps coordinates, with a 1 appended, to logits."""

    maps: Tensor  # (voters, classes, coordinates + 1)

    def votes(self, z: Tensor) -> Tensor:  # (rows, classes, voters)
        return torch.einsum("nd,vkd->nkv", pad(z, (0, 1), value=1), self.maps).double()

    def summed(self, shares: Tensor) -> Tensor:  # (classes, coordinates + 1)
        return torch.einsum("v,vkd->kd", shares.float(), self.maps)


@dataclass(frozen=True)
class Voters:
    """Everything is on the CPU."""

    pool: Pool
    z: Tensor  # of the labelled rows
    labels: Tensor
    classes: int
    names: Tensor | None  # (classes, coordinates)

    def cross_fitted(self, folds: Sequence[Fold]) -> tuple[Tensor, Tensor, Panel]:
        """Return the held-out votes, the shares to start from, and the voters of all the rows."""
        every = torch.arange(len(self.z))
        folds = [*folds, Fold(every, every[:0])]
        supervised = [self._supervised(each.train) for each in folds]
        panels = supervised.copy()
        total = SHARPNESS * math.sqrt(math.log(self.classes))
        start = torch.tensor([total / 3] * 3 + [COUNT_SHARE] + [0.0] * (self.names is not None))

        def held_out() -> Tensor:
            return torch.cat(
                [x.votes(self.z[f.held_out]) for x, f in zip(panels, folds, strict=True)]
            )

        if len(self.pool.rows):
            graph, nodes = self.pool.graph(self.z), torch.cat([self.z, self.pool.rows])
            gram, truth = nodes.T @ nodes, self.labels[torch.cat([x.held_out for x in folds])]
            later = torch.cat([start[:3] / 2, start[3:], torch.tensor([total / 8] * 4 + [0.0])])
            for _ in range(ROUNDS):
                shares, start = fit_shares(held_out(), truth, start), later
                for at, fold in enumerate(folds):
                    students = self._students(panels[at].summed(shares), graph, nodes, gram, fold)
                    panels[at] = Panel(torch.cat([supervised[at].maps, students]))
        return held_out(), start.double(), panels[-1]

    def _supervised(self, rows: Tensor) -> Panel:
        """A Gaussian, a ridge, likeness to a class's mean, its count, and likeness to its name."""
        z, labels = self.z[rows], one_hot(self.labels[rows], self.classes).float()
        sums = self._with_names(_Sums(labels.sum(dim=0), labels.T @ z, z.T @ z))
        likeness = [sums.sums] if self.names is None else [sums.sums, self.names]
        means, *names = (self._scaled(pad(normalize(each), (0, 1)), sums) for each in likeness)
        fitted = (self._scaled(x, sums) for x in (sums.gaussian(SHRINKAGE), sums.ridge(RIDGE)))
        counts = self._constant(labels.sum(dim=0).log1p())
        return Panel(torch.stack([*fitted, means, counts, *names]))

    def _students(
        self, teacher: Tensor, graph: Tensor, nodes: Tensor, gram: Tensor, fold: Fold
    ) -> Tensor:
        """A Gaussian and a ridge on plain and on balanced soft labels, and the plain ones' mix."""
        truth = one_hot(self.labels[fold.train], self.classes).float()
        chances = (nodes @ teacher[:, :-1].T + teacher[:, -1]).softmax(dim=1)
        unseen = torch.ones(len(nodes), dtype=torch.bool)  # held out, or left out of the fold
        unseen[len(self.z) :], unseen[fold.train] = False, False
        maps, mixes = [], []
        for steps in (0, BALANCING_STEPS):
            soft = prior = _balanced(chances, steps)
            for _ in range(SMOOTHING_STEPS):
                soft = soft.index_put((fold.train,), LABEL_WEIGHT * truth)
                soft = torch.sparse.addmm(prior, graph, soft, beta=1 - SMOOTHING, alpha=SMOOTHING)
            soft = _balanced(normalize(soft.square(), p=1), steps)
            soft[fold.train], soft[unseen] = truth, 0
            sums = _Sums(soft.sum(dim=0), soft.T @ nodes, gram - nodes[unseen].T @ nodes[unseen])
            sums = self._with_names(sums)
            fitted = sums.gaussian(STUDENT_SHRINKAGE), sums.ridge(STUDENT_RIDGE)
            maps += [self._scaled(each, sums) for each in fitted]
            mixes.append(sums.counts.log1p())
        return torch.stack([*maps, self._constant(mixes[0])])

    def _with_names(self, sums: "_Sums") -> "_Sums":
        if (names := self.names) is None:
            return sums
        return _Sums(sums.counts + 1, sums.sums + names, sums.gram + names.T @ names)

    def _scaled(self, voter: Tensor, sums: "_Sums") -> Tensor:
        """Give its logits a spread of 1, and a class of which nothing is known the logit 0."""
        is_known = (sums.counts > 0)[:, None]
        voter = (voter - voter[is_known[:, 0]].mean(dim=0)) * is_known
        rows = self.pool.rows
        sample = rows[even_sample(len(rows), 1000)] if len(rows) else self.z
        spread = (pad(sample, (0, 1), value=1) @ voter.T).square().mean().sqrt()
        return voter / spread.clamp_min(1e-9)

    def _constant(self, logits: Tensor) -> Tensor:
        return pad(logits[:, None], (self.z.shape[1], 0))


class _Sums(NamedTuple):
    counts: Tensor  # (classes,)
    sums: Tensor  # (classes, coordinates)
    gram: Tensor  # (coordinates, coordinates)

    def gaussian(self, shrinkage: float) -> Tensor:  # (classes, coordinates + 1)
        """With one covariance for all classes, shrunk towards a sphere."""
        means = self.sums / self.counts[:, None].clamp_min(1e-6)
        within = (self.gram - means.T @ self.sums) / self.counts.sum()
        sphere = shrinkage * within.trace().clamp_min(1e-2) / len(within)
        weight = _solve((1 - shrinkage) * within, sphere, means)
        return torch.cat([weight, -(weight * means).sum(dim=1, keepdim=True) / 2], dim=1)

    def ridge(self, penalty: float) -> Tensor:  # (classes, coordinates + 1)
        total = self.counts.sum()
        mean = self.sums.sum(dim=0) / total
        centred = self.sums - self.counts[:, None] * mean
        weight = _solve(self.gram - total * mean.outer(mean), penalty, centred)
        return torch.cat([weight, (self.counts / total - weight @ mean)[:, None]], dim=1)


def _solve(matrix: Tensor, diagonal: Tensor | float, rows: Tensor) -> Tensor:
    return torch.linalg.solve(matrix + diagonal * torch.eye(len(matrix)), rows.T).T


def _balanced(chances: Tensor, steps: int) -> Tensor:
    """Take Sinkhorn's steps towards classes of equal size."""
    for _ in range(steps):
        chances = normalize(normalize(chances, p=1, dim=0), p=1, dim=1)
    return chances
