"""A pool's principal components, and the graph of nearest neighbours in them."""

from functools import cached_property

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import normalize

from uqtool.heads.base import Linear
from uqtool.heads.core.chunks import even_sample

COMPONENTS = 384
NEIGHBOURS = 10
MOST_SAMPLED_NUMBERS = 2**24  # from which the components are found
ROWS_AT_ONCE = 1024

Neighbours = tuple[Tensor, Tensor]  # (rows, at most NEIGHBOURS) each: cosines, and positions


class Pool:
    """Unlabelled rows, on the CPU. They are not whitened, which would cost much on many classes."""

    def __init__(self, features: Tensor, *, tabular: bool, is_empty: bool = False) -> None:
        """If it `is_empty`, the features are labelled rows', and only give the coordinates."""
        self.tabular = tabular
        sample = self.inputs(features[even_sample(features.numel(), MOST_SAMPLED_NUMBERS)])
        spread, mean = torch.std_mean(sample, dim=0, correction=0)
        scale = (1 / spread).where(spread > 0, 0) if tabular else torch.ones_like(spread)
        sample = (sample - mean) * scale
        basis = _components(sample)
        weight = (scale[:, None] * basis).T / (sample @ basis).norm().clamp_min(1e-12)
        weight = weight * len(sample) ** 0.5
        self.projection = Linear(weight=weight, bias=-weight @ mean)
        self.rows = self.coordinates(features[: 0 if is_empty else None])

    def inputs(self, features: Tensor) -> Tensor:
        features = features.float().cpu()
        return features if self.tabular else normalize(features)

    def coordinates(self, features: Tensor) -> Tensor:
        return torch.cat([self.projection(self.inputs(x)) for x in features.split(ROWS_AT_ONCE)])

    def graph(self, labelled: Tensor) -> Tensor:
        """Return sparse weights among these coordinates and then its own rows, summing to 1."""
        new, own = normalize(labelled), normalize(self.rows)
        cosines, places = self._neighbours
        more = _nearest(own, new)
        cosines, order = torch.cat([cosines, more[0]], dim=1).topk(NEIGHBOURS)
        places = torch.cat([places + len(new), more[1]], dim=1).gather(1, order)
        places = torch.cat([_nearest(new, torch.cat([new, own]), is_among=True)[1], places])
        count, ranks = len(places), np.arange(1, NEIGHBOURS + 1, dtype=np.float32)
        starts = np.arange(count + 1) * NEIGHBOURS
        links = scipy.sparse.csr_array(
            (np.tile(ranks**-0.5, count), places.flatten().numpy(), starts), (count, count)
        )
        both = (links.multiply(links.T).sqrt() + (links + links.T) / 4).tocoo()
        shares = torch.tensor(both.data / both.sum(axis=1)[both.row]).float()
        ends = torch.tensor(np.stack([both.row, both.col]))
        return torch.sparse_coo_tensor(
            ends, shares, (count, count), check_invariants=True
        ).coalesce()

    @cached_property
    def _neighbours(self) -> Neighbours:
        """The slow part of the graph, which every fold shares."""
        rows = normalize(self.rows)
        return _nearest(rows, rows, is_among=True)


def _components(x: Tensor) -> Tensor:  # (width, at most COMPONENTS)
    """Three power iterations from a fixed start come close enough, however wide the rows are."""
    if x.shape[1] <= COMPONENTS:
        return torch.eye(x.shape[1])
    basis = torch.randn(x.shape[1], COMPONENTS, generator=torch.Generator().manual_seed(0))
    for _ in range(3):
        basis = torch.linalg.qr(x.T @ (x @ basis)).Q
    return basis


def _nearest(rows: Tensor, others: Tensor, *, is_among: bool = False) -> Neighbours:
    """If each row `is_among` the others, at its own position, it is not its own neighbour."""
    parts = []
    for start in range(0, len(rows), ROWS_AT_ONCE):
        cosines = rows[start : start + ROWS_AT_ONCE] @ others.T
        if is_among:
            cosines.diagonal(start).fill_(-2)
        parts.append(cosines.topk(min(NEIGHBOURS, len(others))))
    return torch.cat([x.values for x in parts]), torch.cat([x.indices for x in parts])
