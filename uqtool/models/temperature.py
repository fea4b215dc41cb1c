"""Each row's NLL at every temperature, from logits that are too many to keep."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.generator import IGNORED, Generator
from uqtool.metrics.estimates import Array

INVERSE_TEMPERATURES = np.exp(np.arange(-300, 161) / 100)  # 0.05 to 5, and exactly 1
BINS, BINS_PER_NAT = 4096, 32
TEMPERATURE_ROWS = 100  # of text


@torch.no_grad()
def nll_curve(logits: Tensor, labels: Tensor) -> Array:  # (n, classes), (n,) -> (temperatures + 1,)
    """Return the summed NLL at each of `INVERSE_TEMPERATURES`, and last the number of labels."""
    gaps = logits.float().amax(dim=1, keepdim=True) - logits.float()
    scales = gaps.new_tensor(INVERSE_TEMPERATURES)
    truth = gaps.gather(1, labels[:, None]).double().sum()
    if gaps.shape[1] > BINS // 32:
        # A histogram of the gaps to the top logit serves every temperature in one pass.
        bins = gaps.mul_(BINS_PER_NAT).nan_to_num_(BINS).clamp_(max=BINS).round_().long()
        counts = gaps.new_zeros(len(gaps), BINS + 1)
        counts.scatter_add_(1, bins, gaps.new_ones(()).expand_as(gaps))
        centres = torch.arange(BINS, device=gaps.device)[:, None] / BINS_PER_NAT
        partitions = counts[:, :BINS] @ (-centres * scales).clamp(min=-60).exp()
    else:
        partitions = (-gaps[..., None] * scales).exp().sum(dim=1)
    curve = partitions.log().double().sum(dim=0) + truth * scales
    return np.append(curve.cpu().numpy(), len(labels))


def best_temperature(curves: Array) -> float:  # (rows, temperatures + 1)
    totals = curves.sum(axis=0)
    return float(1 / INVERSE_TEMPERATURES[totals[:-1].argmin()]) if totals[-1] else 1.0


@torch.no_grad()
def token_curves(
    generator: Generator, texts: Sequence[str], references: Sequence[str] | None
) -> list[Array]:
    """Return `nll_curve` for each text of one batch."""

    def score(part: slice) -> list[Array]:
        rows = zip(*generator.logits(texts[part], references and references[part]), strict=True)
        return [nll_curve(z[labels != IGNORED], labels[labels != IGNORED]) for z, labels in rows]

    return [row for part in generator.back_off(score, len(texts)) for row in part]
