"""Running a generator over texts, and their NLL at every temperature without keeping the logits."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqtool import distributed
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.generator import IGNORED, Generation, Generator, load_generator
from uqtool.messages import status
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


def open_generator(extractor: Extractor, generation: Generation) -> Generator:
    with status(f"Loading {extractor.spec.model}"):
        generator = load_generator(extractor.spec, extractor.located, extractor.runtime)
    generator.preprocessor.prefix, generator.settings = generation.prefix, generation.settings
    if extractor.variant is not None:
        extractor.variant.apply(generator)
    return generator


def in_batches(
    generator: Generator,
    texts: Sequence[str],
    run: Callable[[list[int]], Sequence[Any]],
    *,
    generating: bool,
) -> list[Any]:
    """Return `run`'s value for each text, in order, with the texts shared between processes."""

    def compute(mine: Any) -> list[Any]:
        found: dict[int, Any] = {}
        for batch in generator.batches([texts[row] for row in mine], generating=generating):
            found.update(zip(batch, run(mine[batch].tolist()), strict=True))
        return [found[position] for position in range(len(mine))]

    distributed.require_same(ascii(texts).encode())
    return distributed.shared_out(len(texts), compute)


@torch.no_grad()
def token_temperature(generator: Generator, rows: Any, seed: int) -> float:
    """Return the temperature that gives some of the rows' tokens the lowest NLL."""
    rows = rows.sample(TEMPERATURE_ROWS, seed)
    texts, references = rows.inputs.texts(), rows.targets

    def curves(batch: list[int]) -> list[Array]:
        given = None if references is None else references[batch].tolist()
        found = zip(*generator.logits([texts[row] for row in batch], given), strict=True)
        return [nll_curve(z[labels != IGNORED], labels[labels != IGNORED]) for z, labels in found]

    def score(batch: list[int]) -> list[Array]:
        parts = generator.back_off(lambda part: curves(batch[part]), len(batch))
        return [curve for part in parts for curve in part]

    with status("Fitting a token temperature"):
        return best_temperature(np.array(in_batches(generator, texts, score, generating=False)))
