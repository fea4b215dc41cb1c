"""What is read from forward passes: which tokens are real, and the prior's share of attention."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uqtool.errors import InputError
from uqtool.nvib.attention import Call
from uqtool.nvib.redirect import allowed

IGNORED_LABEL = -100
# A batch's log-odds are kept as this many evenly spaced ranks, so memory does not grow with its
# tokens and heads. A solved mass is then off by at most half of 1 / _RANKS.
_RANKS = 1024


class RealTokens:
    """Tells real tokens from padding by each layer's mask. It returns masks of (rows, tokens)."""

    def __init__(self) -> None:
        self._targets: Tensor | None = None
        self._decoder_queries: Tensor | None = None

    def before_seq2seq(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Note padding that a causal decoder has no need to mask, since it comes last."""
        labels = kwargs.get("labels")
        if labels is not None and labels.ndim == 2:
            self._targets = labels != IGNORED_LABEL
        elif all(kwargs.get(f"decoder_{name}") is None for name in ("input_ids", "inputs_embeds")):
            # With no targets, BART's decoder reads the encoder's input.
            mask = kwargs.get("attention_mask")
            self._targets = None if mask is None else mask.bool()

    def after_seq2seq(self, *_: Any) -> None:
        self._targets = None

    def queries(self, group: str, call: Call) -> Tensor:
        if group == "cross" and self._decoder_queries is not None:
            return self._decoder_queries
        rows, _, queries, _ = call.query.shape
        if call.mask is None or (group == "encoder" and queries != call.key.shape[2]):
            real = torch.ones(rows, queries, dtype=torch.bool, device=call.query.device)
        else:
            # A real token may attend to itself, whatever else is masked.
            cached = call.key.shape[2] - queries
            mask = call.mask.expand(rows, -1, queries, -1)
            real = allowed(mask[:, 0].diagonal(cached, dim1=1, dim2=2))
        if group == "decoder":
            if self._targets is not None and self._targets.shape == real.shape:
                real = real & self._targets.to(real.device)
            self._decoder_queries = real
        return real

    def new_keys(self, group: str, call: Call) -> Tensor:
        if group != "cross" and (group == "decoder" or call.query.shape[2] == call.key.shape[2]):
            return self.queries(group, call)
        rows, _, keys, _ = call.key.shape
        if call.mask is None:
            return torch.ones(rows, keys, dtype=torch.bool, device=call.key.device)
        return allowed(call.mask[:, 0, 0]).expand(rows, -1)


class _Batch(NamedTuple):
    mass: Tensor  # (rows,) summed over real queries, averaged over heads
    queries: Tensor  # (rows,) real queries
    log_odds: Tensor  # (ranks,) at tau_alpha = 0


class PriorMass:
    """A_0 from `Nvib.measure`. Means are over heads and real queries, then over layers."""

    def __init__(self) -> None:
        self._batches: dict[str, list[_Batch]] = defaultdict(list)
        self._eps: dict[str, float] = {}

    def record(
        self,
        layer: str,
        log_odds: Tensor,  # (rows, queries, heads) at tau_alpha = 0
        real: Tensor,  # (rows, queries)
        eps: float,
        offset: float,  # eps · tau_alpha
    ) -> None:
        log_odds, real = log_odds.cpu().double(), real.cpu()
        mass = torch.where(real, (log_odds - offset).sigmoid().mean(dim=2), 0).sum(dim=1)
        ordered = log_odds[real].flatten().sort().values
        if len(ordered) > _RANKS:
            ordered = ordered[(2 * torch.arange(_RANKS) + 1) * len(ordered) // (2 * _RANKS)]
        self._batches[layer].append(_Batch(mass, real.sum(dim=1), ordered))
        self._eps[layer] = eps

    def by_layer(self) -> dict[str, float]:
        """Return each layer's mean, under names such as `encoder.0`."""
        totals = {layer: self._totals(layer) for layer in self._layers()}
        return {layer: float(mass.sum() / count.sum()) for layer, (mass, count) in totals.items()}

    def by_row(self, group: str | None = None) -> Tensor | None:  # (rows,)
        """Return each row's mean over one group's layers or all, in the order the rows ran.

        There is none if the layers saw different numbers of rows, as they do in generation.
        """
        means = [mass / count for mass, count in map(self._totals, self._layers(group))]
        return torch.stack(means).mean(dim=0) if len(set(map(len, means))) == 1 else None

    def tau_alpha_for(self, group: str, mass: float) -> float:
        """Return the tau_alpha that gives the group this mean, were its inputs to stay as seen."""
        if mass == 0:
            return math.inf
        layers = self._layers(group)
        parts = []
        for layer in layers:
            total = int(self._totals(layer)[1].sum()) * len(layers)
            for _, queries, ranks in self._batches[layer]:
                if len(ranks):
                    weight = int(queries.sum()) / total / len(ranks)
                    constants = ranks.new_tensor([self._eps[layer], weight])
                    parts.append(torch.column_stack([ranks, constants.expand(len(ranks), 2)]))
        log_odds, eps, weights = torch.cat(parts).split(1, dim=1)
        return -float(shift_for(log_odds, mass, eps, weights))

    def _layers(self, group: str | None = None) -> list[str]:
        layers = [name for name in self._batches if group in (None, name.partition(".")[0])]
        if not layers:
            raise InputError(
                f"No {group or 'attention'} layer ran while the prior mass was measured. "
                "Run the whole model inside the `with` block."
            )
        return layers

    def _totals(self, layer: str) -> tuple[Tensor, Tensor]:
        masses, queries, _ = zip(*self._batches[layer], strict=True)
        return torch.cat(masses), torch.cat(queries)


def shift_for(
    log_odds: Tensor,  # (queries, heads)
    mass: float,
    scale: Tensor | float = 1.0,  # (queries, 1)
    weights: Tensor | None = None,  # (queries, 1), adding up to one; else equal
    steps: int = 80,
) -> Tensor:  # (heads,)
    """Return the x that gives sigmoid(log_odds + scale · x) the mean `mass`, by bisection."""
    # Each query alone reaches the mass at one x; the answer lies among those.
    alone = (math.log(mass / (1 - mass)) - log_odds) / scale
    low, high = alone.amin(dim=0), alone.amax(dim=0)
    for _ in range(steps):
        middle = (low + high) / 2
        masses = (log_odds + scale * middle).sigmoid()
        too_much = (masses.mean(dim=0) if weights is None else (weights * masses).sum(dim=0)) > mass
        low, high = low.where(too_much, middle), middle.where(too_much, high)
    return (low + high) / 2
