"""A frozen network with its preprocessing, and the place where its features are taken."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from uqtool.backbones.depths import Tap, pool_early, tapping
from uqtool.backbones.features import Features
from uqtool.backbones.last_layer import LastLayer, find_last_layer, watching
from uqtool.backbones.precision import TOLERANCE, without_tf32
from uqtool.backbones.preprocessing import Batch, Preprocessor
from uqtool.backbones.spec import OwnHead
from uqtool.errors import InputError

CHECKED_ROWS = 3  # of the real inputs, on which the features must give the logits


class Backbone(nn.Module):
    """`run` returns the network's logits if it has a trained head, and its features if not."""

    def __init__(
        self,
        network: nn.Module,
        preprocessor: Preprocessor,
        run: Callable[[Batch], Tensor],
        *,
        architecture: str,
        pooled: str = "the model's output",  # in words
    ) -> None:
        super().__init__()
        self.network, self.preprocessor, self.run = network.eval(), preprocessor, run
        self.architecture, self.pooled = architecture, pooled
        self.last_layer: LastLayer | None = None
        self.early_layer: str | None = None
        self.taps: Sequence[Tap] = ()
        self.own_head: OwnHead | None = None
        self.warnings: list[str] = []
        # BART and T5 classifiers refuse a batch whose rows differ in their number of `</s>`.
        self.counted_token: int | None = None

    @property
    def tolerance(self) -> float:
        """The share by which the features, times the head, may miss the logits."""
        return TOLERANCE[self._parameter().dtype]

    def forward(self, batch: Batch) -> Features:
        if self.counted_token is None or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self._watch(batch)[0]
        counts = (batch["input_ids"] == self.counted_token).sum(dim=1)
        sizes = counts.unique_consecutive(return_counts=True)[1].tolist()
        parts = zip(*(each.split(sizes) for each in batch.values()), strict=True)
        return Features.join([self._watch(dict(zip(batch, x, strict=True)))[0] for x in parts])

    def probe(self) -> Tensor:
        return self(self.probe_batch()).last

    def probe_batch(self, rows: int = 1) -> Batch:
        """Return copies of one made-up input, ready for the network."""
        return self.prepare(self.preprocessor.probes()[:1] * rows)

    def prepare(self, items: Sequence[Any]) -> Batch:
        return self.place(self.preprocessor(items))

    def place(self, batch: Batch) -> Batch:
        """Move a batch to the network's device and precision."""
        like = self._parameter()
        # A copy to the CPU that did not block could be read before it had arrived.
        return {
            name: each.to(
                like.device, like.dtype if each.is_floating_point() else None, like.is_cuda
            )
            for name, each in batch.items()
        }

    def compile_blocks(self) -> None:
        """Compile the repeated blocks alone: they share one graph, so compiling is quick."""
        names = [*self._watched(), *(tap.module for tap in self.taps)]
        watched = {self.network.get_submodule(name) for name in names}
        for block in _repeated_blocks(self.network):
            # New hooks inside would recompile it at each batch. Its own run around `forward`.
            if (watched - {block}).isdisjoint(block.modules()):
                block.forward = torch.compile(block.forward, dynamic=True)

    @torch.no_grad()
    @without_tf32()
    def find_head(
        self,
        labels: list[str] | None = None,
        synonyms: list[list[str]] | None = None,
        problem: str | None = None,
    ) -> bool:
        """Take features from the input of the last layer, if one reproduces `run`'s output."""
        probe = self.probe_batch()
        self.last_layer = find_last_layer(self.network, self.run, probe, self.tolerance)
        if self.last_layer is None:
            return False
        weight, bias = (each.cpu() for each in self.last_layer.weights(self.network))
        labels = labels or [f"LABEL_{index}" for index in range(len(bias))]
        self.own_head = OwnHead(
            weight=weight, bias=bias, labels=labels, synonyms=synonyms or [], problem=problem
        )
        return True

    def require_head(self, *details: Any) -> None:
        if not self.find_head(*details):
            raise InputError(
                f"No linear layer of {self.architecture} reproduces its logits, so its features "
                "cannot be checked. Save the model without its head, or compute embeddings "
                "yourself and give those as --data."
            )

    @torch.no_grad()
    @without_tf32()
    def check_logits(self, items: Sequence[Any]) -> None:
        """Prove on real rows that the features, times the model's own head, give its logits."""
        if self.last_layer is None:
            return
        for item in items:
            batch = self.prepare([item])
            if self._ends_like_padding(batch):
                continue
            features, logits = self._watch(batch)
            error = self.last_layer.error(
                self.network, features.last, logits.float().flatten()[None]
            )
            if error > self.tolerance:
                raise InputError(
                    f"The features of {self.architecture} ({self.last_layer}) miss its logits by "
                    f"{error:.1%} on your rows, so nothing fitted on them could be trusted. Try "
                    "--dtype float32, or give precomputed embeddings as --data."
                )

    def _ends_like_padding(self, batch: Batch) -> bool:
        """A decoder's logits skip a closing token with the padding's id. The features do not."""
        assert self.last_layer is not None
        end = {"last": 1, "second-last": 2}.get(self.last_layer.reduction)
        config: Any = getattr(self.network, "config", None)
        if end is None or "input_ids" not in batch or not hasattr(config, "get_text_config"):
            return False
        pad = config.get_text_config().pad_token_id
        return pad in batch["input_ids"][0, -end:][:1].tolist()

    def _watched(self) -> list[str]:
        last = self.last_layer.names if self.last_layer else ()
        return [*last] if self.early_layer is None else [*last, self.early_layer]

    def _watch(self, batch: Batch) -> tuple[Features, Tensor]:
        with (
            without_tf32(),
            watching(self.network, self._watched()) as inputs,
            tapping(self.network, self.taps, batch.get("attention_mask")) as tapped,
        ):
            output = self.run(batch)
        last = self.last_layer.features(self.network, inputs, batch) if self.last_layer else output
        layers = {}
        if (early := self.early_layer) is not None:
            layers["early"] = pool_early(self.network.get_submodule(early), inputs[early])
        if self.taps:
            layers["depths"] = torch.cat([tapped[at] for at in range(len(self.taps))], dim=1)
        return Features(last.float(), layers), output

    def _parameter(self) -> Tensor:
        return next(self.network.parameters(), torch.zeros(()))


def _repeated_blocks(network: nn.Module) -> Iterator[nn.Module]:
    for child in network.children():
        if isinstance(child, nn.ModuleList | nn.Sequential) and len(child) > 1:
            yield from child
        else:
            yield from _repeated_blocks(child)
