"""Which rows to label next: those that stand for many others of which the model is unsure."""

import heapq

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

CANDIDATES = 2000
ROWS_AT_ONCE = 1024


def choose(
    z: Tensor,  # (rows, coordinates): the whole pool
    candidates: Tensor,  # positions, in random order
    labelled: Tensor,  # positions
    weights: Tensor,  # (rows,)
    count: int,
) -> list[int]:
    """Greedy facility location: add the candidate that most raises rows' cosine to a labelled one.

    A candidate's gain only ever falls, so most need not be worked out again (Minoux, 1978).
    """
    rows, candidates = normalize(z), candidates[: max(CANDIDATES, 2 * count)]
    nearest = rows.new_zeros(len(rows))
    for part in labelled.split(ROWS_AT_ONCE) if len(labelled) else ():
        nearest = nearest.maximum((rows @ rows[part].T).amax(dim=1))
    cosines = rows[candidates] @ rows.T

    def gains(some: Tensor) -> Tensor:
        return (some - nearest).relu_() @ weights

    first = torch.cat([gains(part) for part in cosines.split(ROWS_AT_ONCE // 16)])
    heap = sorted(zip((-first).tolist(), range(len(first)), strict=True))
    chosen: list[int] = []
    while heap and len(chosen) < count:
        _, best = heapq.heappop(heap)
        if heap and (loss := -float(gains(cosines[best]))) > heap[0][0]:
            heapq.heappush(heap, (loss, best))
        else:
            nearest = nearest.maximum(cosines[best])
            chosen.append(best)
    return candidates[chosen].tolist()


def doubt(log_probs: Tensor) -> Tensor:  # (rows,)
    """Return 1 less the margin between the two likeliest classes."""
    first, second = log_probs.topk(2).values.exp().T
    return (1 - first + second).float()


def in_scope(z: Tensor, doubts: Tensor, inside: Tensor, outside: Tensor) -> Tensor:  # (rows,)
    """Return each row's chance of having a class, by a ridge on the rows that were labelled.

    Outliers would otherwise attract the choice, as the model is unsure of them all.
    """
    x = pad(torch.cat([z, doubts[:, None]], dim=1), (0, 1), value=1)
    known = x[torch.cat([inside, outside])]
    penalty = torch.diag(pad(torch.ones(x.shape[1] - 1), (0, 1)))  # the intercept is free
    return (x @ torch.linalg.solve(known.T @ known + penalty, x[inside].sum(dim=0))).clamp(0, 1)
