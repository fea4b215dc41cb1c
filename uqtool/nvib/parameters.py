"""The numbers that a gradient fit moves, and how they set each layer.

A layer's variance and its prior's bias are sums over group, layer and dimension or head, so that
what many of them have in common is learnt in few steps.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uqtool.memory import once_it_succeeds
from uqtool.nvib.attention import Call, prior_log_odds
from uqtool.nvib.layer import Layer
from uqtool.nvib.model import Nvib
from uqtool.nvib.observers import shift_for
from uqtool.nvib.state import Tuned

START_SIGMA, START_MASS = 0.5, 0.02
RATES = {  # Adam's
    "variance.group": 0.15,
    "variance.layer": 0.15,
    "variance.dimension": 0.2,
    "bias.group": 0.2,
    "bias.layer": 0.2,
    "bias.head": 0.4,
    "mean.dimension": 0.1,
}
_UNATTENDED = 1e4  # off the bias; float32 still keeps three decimals of the log-odds


class NvibParameters:
    def __init__(self, nvib: Nvib) -> None:
        self.nvib = nvib
        self.values: dict[str, dict[str, Tensor]] = {name: {} for name in RATES}
        self.start: dict[str, Tensor] = {}
        for layer in nvib.layers:
            sizes = {"group": 1, "layer": 1, "dimension": layer.width, "head": layer.site.heads}
            self.start[layer.name] = torch.zeros(layer.site.heads, dtype=torch.float64)
            for name, values in self.values.items():
                level = name.partition(".")[2]
                zeros = torch.zeros(sizes[level], dtype=torch.float64, requires_grad=True)
                values.setdefault(layer.group if level == "group" else layer.name, zeros)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": [*self.values[name].values()], "lr": x} for name, x in RATES.items()]

    def settings(self) -> dict[str, Tuned]:
        return {layer.name: self._setting(layer) for layer in self.nvib.layers}

    def applied(self) -> AbstractContextManager[None]:
        return self.nvib.using(self.settings())

    @torch.no_grad()
    def shrink(self, share: float) -> None:
        """Take every number this share of the way back to its start."""
        for values in self.values.values():
            for each in values.values():
                each.mul_(1 - share)

    @torch.no_grad()
    def level(self, run: Callable[[], object]) -> None:
        """Start each head's prior at `START_MASS` on the batches that `run` runs."""
        log_odds: dict[str, list[Tensor]] = defaultdict(list)
        for start in self.start.values():
            start.fill_(-_UNATTENDED)

        def observe(layer: Layer, call: Call, _: Tensor | None) -> None:
            assert layer.folded.prior is not None
            odds = prior_log_odds(call, layer.folded.prior)[real.queries(layer.group, call)]
            once_it_succeeds(partial(log_odds[layer.name].append, odds.cpu().double()))

        with self.applied(), self.nvib.observing(observe) as real:
            run()
        for name, start in self.start.items():
            start += shift_for(torch.cat(log_odds[name]), START_MASS, steps=30)

    def _setting(self, layer: Layer) -> Tuned:
        def total(kind: str) -> Any:
            return sum(
                values[layer.group if name.endswith("group") else layer.name]
                for name, values in self.values.items()
                if name.startswith(kind)
            )

        prior, s = layer.prior, 1 / layer.site.scaling
        assert prior is not None
        token_var = prior.var * START_SIGMA**2 * total("variance").exp()
        # The tokens' expected bias, so that a change of variance does not drag the prior's mass.
        usual = (token_var / (s + token_var) * (prior.var + prior.mu.square())).sum() / (2 * s)
        return Tuned(
            token_var=token_var,
            mean=prior.mu + prior.var.sqrt() * total("mean"),
            bias=usual + self.start[layer.name] + total("bias"),
        )
