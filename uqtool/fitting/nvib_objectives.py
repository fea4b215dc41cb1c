"""The model that NVIB is attached to: how to run it on rows, and how to score a trial."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from uqtool import distributed
from uqtool.backbones.extractor import Extractor, run_backbone
from uqtool.backbones.spec import Features
from uqtool.data.inputs import Items
from uqtool.data.rows import Rows
from uqtool.errors import InputError
from uqtool.fitting.heads import fit_data
from uqtool.fitting.setup import Setup
from uqtool.heads.base import Linear
from uqtool.heads.probe import point_estimate
from uqtool.metrics.estimates import Array
from uqtool.metrics.generation import corpus_bleu
from uqtool.metrics.table import OVERLAPS
from uqtool.models.text import TextPredictor, in_batches, texts_of
from uqtool.nvib import Nvib, State, Taus

INVERSE_TEMPERATURES = np.geomspace(0.05, 5, 93)
CACHE_TOLERANCE = 1e-3
KEPT_LOGITS = 1024  # of each position, which show any change as well as all would


class Objective(Protocol):
    measured_rows: int  # enough to measure the prior's share of attention

    def with_references(self, rows: Rows) -> Rows:
        """Return the rows with whatever else `passes` needs of them."""

    def passes(self, rows: Rows) -> Iterator[Tensor]:
        """Run plain forward passes over the rows, and yield each batch's output."""

    def statistics(self, taus: Taus, rows: Rows) -> Array:
        """Score each row under the taus, which are already set."""

    def loss(self, statistics: Array) -> float: ...

    def check_generation(self, nvib: Nvib, state: State) -> None:
        """Refuse a model that would write other text than it is scored on."""


class ClassObjective:
    measured_rows = 64

    def __init__(
        self, setup: Setup, extractor: Extractor, metric: str, head: Linear | Rows
    ) -> None:
        """`head` is the model's own, or else rows on which each trial fits a probe."""
        self.backbone, self.runtime = extractor.backbone, extractor.runtime
        self.setup, self.metric, self.head = replace(setup, device="cpu"), metric, head
        self._probes: dict[Taus, Linear] = {}

    def with_references(self, rows: Rows) -> Rows:
        return rows

    def passes(self, rows: Rows) -> Iterator[Tensor]:
        return (features for _, features in self._batches(rows))

    def statistics(self, taus: Taus, rows: Rows) -> Array:
        logits = self._layer(taus)(self._features(rows)).double()
        labels = torch.tensor(rows.targets)[:, None]
        if self.metric == "accuracy":
            return (logits.argmax(dim=1, keepdim=True) != labels).double().numpy()
        # Each trial gets its own temperature, or the search would only find a costly way to soften.
        scaled = ((logits * each).log_softmax(dim=1) for each in INVERSE_TEMPERATURES)
        return torch.cat([-each.gather(1, labels) for each in scaled], dim=1).numpy()

    def loss(self, statistics: Array) -> float:
        return float(statistics.mean(axis=0).min())

    def check_generation(self, nvib: Nvib, state: State) -> None:
        pass

    def _layer(self, taus: Taus) -> Linear:
        if isinstance(self.head, Linear):
            return self.head.cpu()
        if taus not in self._probes:
            data = fit_data(self.setup, self.head, Features(self._features(self.head)))
            self._probes[taus] = point_estimate(data).layer
        return self._probes[taus]

    def _features(self, rows: Rows) -> Tensor:
        def compute(mine: Any) -> list[Array]:
            found: dict[int, Array] = {}
            for positions, features in self._batches(rows.take(mine)):
                found.update(zip(positions, features.numpy(), strict=True))
            return [found[position] for position in range(len(mine))]

        return torch.from_numpy(np.stack(distributed.shared_out(len(rows), compute)))

    def _batches(self, rows: Rows) -> Iterator[tuple[Array, Tensor]]:
        assert isinstance(rows.inputs, Items)
        batches = run_backbone(self.backbone, rows.inputs, np.arange(len(rows)), self.runtime)
        return ((positions, columns["last"]) for positions, columns in batches)


class TextObjective:
    measured_rows = 16

    def __init__(self, model: TextPredictor, metric: str, tokeniser: str) -> None:
        self.generator, self.task, self.metric = model.generator(), model.task, metric
        self.tokeniser = tokeniser  # of BLEU, the same for every batch

    @torch.no_grad()
    def passes(self, rows: Rows) -> Iterator[Tensor]:
        texts = texts_of(rows.inputs)

        def run(batch: list[int], part: slice) -> Tensor:
            given = [texts[row] for row in batch[part]], _references(rows, batch[part])
            return self.generator.logits(*given)[0][..., :KEPT_LOGITS].clone()

        for batch in self.generator.batches(texts, generating=False):
            yield from self.generator.back_off(partial(run, batch), len(batch))

    def with_references(self, rows: Rows) -> Rows:
        """Where rows have no references, the decoder reads what the model itself writes."""
        if rows.targets is not None or self.generator.is_causal:
            return rows
        texts = texts_of(rows.inputs)
        outputs = in_batches(
            self.generator, texts, lambda batch: self._write(texts, batch), generating=True
        )
        return replace(rows, targets=np.array(outputs, dtype=object))

    def statistics(self, taus: Taus, rows: Rows) -> Array:
        texts, generating = texts_of(rows.inputs), self.metric in OVERLAPS

        def score(batch: list[int]) -> Any:
            references = _references(rows, batch)
            if generating:
                written = self._write(texts, batch)
                (scores,) = self.task.text_scores(
                    written, references or (), self.tokeniser
                ).values()
                return scores
            tokens = self.generator.token_scores([texts[row] for row in batch], references)
            return [(each.nll.sum(), len(each.nll)) for each in tokens]

        self.generator.encoder_state = taus.encoder
        try:
            return np.array(in_batches(self.generator, texts, score, generating=generating))
        finally:
            self.generator.encoder_state = None

    def loss(self, statistics: Array) -> float:
        means = statistics.mean(axis=0)
        if self.metric in OVERLAPS:
            return -float(corpus_bleu(means) if self.metric == "bleu" else means)
        return float(means[0] / means[1])

    def check_generation(self, nvib: Nvib, state: State) -> None:
        network = self.generator.network
        with nvib.using(state):
            error = self.generator.cache_error()
        if not error <= max(CACHE_TOLERANCE, 16 * torch.finfo(network.dtype).eps):
            raise InputError(
                f"NVIB cannot rewrite {type(network).__name__}: its KV cache moves the logits by "
                f"{error:.1%}, so it would write the wrong text."
            )

    def _write(self, texts: list[str], batch: list[int]) -> list[str]:
        return self.generator.generate([texts[row] for row in batch])


def _references(rows: Rows, batch: list[int]) -> list[str] | None:
    return None if rows.targets is None else rows.targets[batch].tolist()
