"""A task's model, as NVIB sees it: rows in, differentiable logits out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from uqtool import distributed
from uqtool.backbones.backbone import Backbone
from uqtool.backbones.batching import less_padded, plan_batches, token_counts
from uqtool.backbones.features import FeatureSource, Runnable
from uqtool.backbones.generator import IGNORED, Generator
from uqtool.backbones.preprocessing import TextPreprocessor
from uqtool.backbones.spec import Runtime
from uqtool.backbones.token_scores import in_batches, nll_curve
from uqtool.data.inputs import Items
from uqtool.data.rows import Rows
from uqtool.errors import InputError
from uqtool.heads.base import Linear
from uqtool.memory import BackOff
from uqtool.metrics.estimates import Array
from uqtool.sampling import Positions, numbered
from uqtool.tasks.base import Batch, Task

# On a CPU, padding costs as much as text, and one more pass about as much as this many tokens.
WORTH_A_PASS = 96
CACHE_TOLERANCE = 1e-3


class Outputs(NamedTuple):
    logits: Tensor  # (predictions, classes), row after row
    labels: Tensor | None  # (predictions,)
    counts: list[int]  # of each row's predictions

    def by_row(self, score: Callable[[Tensor, Tensor], Any]) -> list[Any]:
        """Return `score(logits, labels)` for each row."""
        assert self.labels is not None
        return list(map(score, self.logits.split(self.counts), self.labels.split(self.counts)))


class Model(ABC):
    reader: Runnable
    step_rows: int  # in one step of the gradient fit
    measured_rows: int  # enough to measure the prior's share of attention

    @abstractmethod
    def logits(self, rows: Rows) -> Outputs:
        """Return the outputs of one batch, with the network as it is now."""

    @abstractmethod
    def batches(self, rows: Rows) -> list[Positions]:
        """Return the rising positions of passes that fit in memory."""

    def with_references(self, rows: Rows) -> Rows:
        """Return the rows with whatever else `logits` needs of them."""
        return rows

    def over_batches(
        self,
        rows: Rows,
        run: Callable[[Rows], Any],
        back_off: BackOff | None = None,
        *,
        shared: bool = True,  # processes divide the batches, and all get every result
    ) -> list[tuple[Positions, Any]]:
        """Return each batch's positions and result. Gradients are off unless `run` enables them."""
        batches, retry = self.batches(rows), back_off or BackOff()

        @torch.no_grad()
        def in_parts(batch: Positions) -> Any:
            return retry(lambda part: (batch[part], run(rows.take(batch[part]))), len(batch))

        def compute(mine: Iterable[int]) -> list[Any]:
            return [in_parts(batches[index]) for index in mine]

        count = len(batches)
        found = distributed.shared_out(count, compute) if shared else compute(range(count))
        return [part for parts in found for part in parts]

    def run(self, rows: Rows) -> None:
        """Run all the rows in this process, for whatever observes the network."""
        self.over_batches(rows, lambda some: self.logits(some).counts, shared=False)

    def scores(self, rows: Rows, score: Callable[[Tensor, Tensor], Any] = nll_curve) -> Array:
        """Return `score(logits, labels)` for each row; by default, its NLL at every temperature."""
        found = self.over_batches(rows, lambda some: self.logits(some).by_row(score))
        return np.stack(in_row_order(found))


@dataclass
class Classifier(Model):
    reader: Backbone
    runtime: Runtime
    head: Linear | None = None  # with none, the features stand for the logits

    step_rows, measured_rows = 16, 64

    def logits(self, rows: Rows) -> Outputs:
        assert isinstance(rows.inputs, Items)
        last = self.reader(self.reader.prepare([rows.inputs[row] for row in range(len(rows))])).last
        if self.head is None and len(broken := (~last.isfinite()).nonzero()):
            raise InputError(
                f"{rows.inputs.where(int(broken[0, 0]))}: the model's features are not finite. "
                "Try --dtype float32, or remove the row."
            )
        logits = last if self.head is None else self.head.to(last.device)(last)
        labels = None if rows.targets is None else torch.tensor(rows.targets, device=last.device)
        return Outputs(logits, labels, [1] * len(rows))

    def batches(self, rows: Rows) -> list[Positions]:
        preprocessor, lengths = self.reader.preprocessor, None
        if isinstance(preprocessor, TextPreprocessor):
            assert isinstance(rows.inputs, Items)
            lengths = token_counts(rows.inputs, np.arange(len(rows)), preprocessor)
            lengths = lengths.clip(max=preprocessor.max_length)
        planned = plan_batches(len(rows), lengths, preprocessor, self.runtime)
        return _with_little_padding(planned, lengths, self.runtime.device)


@dataclass
class TextGenerator(Model):
    reader: Generator

    step_rows, measured_rows = 4, 16

    def logits(self, rows: Rows) -> Outputs:
        references = None if rows.targets is None else rows.targets.tolist()
        logits, labels = self.reader.logits(_texts(rows), references)
        real = labels != IGNORED
        return Outputs(logits[real], labels[real], real.sum(dim=1).tolist())

    def batches(self, rows: Rows) -> list[Positions]:
        texts, generator = _texts(rows), self.reader
        lengths = np.array(generator.preprocessor.lengths([(text,) for text in texts]))
        planned = [np.array(each) for each in generator.batches(texts, generating=False)]
        return _with_little_padding(planned, lengths, generator.runtime.device)

    def generate(self, rows: Rows) -> list[str]:
        texts, generator = _texts(rows), self.reader
        return in_batches(
            generator, texts, lambda at: generator.generate([texts[i] for i in at]), generating=True
        )

    def with_references(self, rows: Rows) -> Rows:
        """Return the rows, with the model's own text where its decoder has no references."""
        if rows.targets is not None or self.reader.is_causal:
            return rows
        return replace(rows, targets=np.array(self.generate(rows), dtype=object))

    def check_cache(self) -> None:
        """Refuse a model that would generate other text than it is scored on."""
        network, error = self.reader.network, self.reader.cache_error()
        if not error <= max(CACHE_TOLERANCE, 16 * torch.finfo(network.dtype).eps):
            raise InputError(
                f"NVIB cannot rewrite {type(network).__name__}: its KV cache moves the logits by "
                f"{error:.1%}, so it would write the wrong text."
            )


@dataclass
class UnitModel(Model):
    """Any other task's own predictions of its units, such as words, labels or passages."""

    reader: Runnable
    source: FeatureSource
    task: Task
    head: Any
    device: str

    step_rows, measured_rows = 8, 16

    def logits(self, rows: Rows) -> Outputs:
        features = self.source.differentiable(rows.inputs).to(self.device)
        batch = Batch(features, inputs=rows.inputs, targets=rows.targets)
        logits, labels = self.task.logits(self.head, batch)
        return Outputs(logits, labels, [len(labels)])

    def batches(self, rows: Rows) -> list[Positions]:
        return list(np.arange(len(rows))[:, None])


def in_row_order(found: Iterable[tuple[Positions, Any]]) -> list[Any]:
    """Return one value a row, from each batch's positions and values."""
    by_row = {row: x for rows, values in found for row, x in zip(rows, values, strict=True)}
    return [by_row[row] for row in sorted(by_row)]


def units_of(rows: Rows) -> list[Array]:
    """Return the positions of each group of related rows, the earliest first."""
    groups, times = rows.relations.groups, rows.relations.times
    order = np.arange(len(rows)) if times is None else times.argsort(kind="stable")
    codes = np.arange(len(rows)) if groups is None else numbered(groups[order])
    return np.split(order[codes.argsort(kind="stable")], np.bincount(codes).cumsum()[:-1])


def _with_little_padding(
    batches: list[Positions], lengths: Positions | None, device: str
) -> list[Positions]:
    """Return the batches, cut wherever that saves enough padding, and each in rising order."""
    if lengths is not None and device == "cpu":
        batches = less_padded(batches, lengths, WORTH_A_PASS)
    return [np.sort(each) for each in batches]


def _texts(rows: Rows) -> list[str]:
    assert isinstance(rows.inputs, Items)
    return rows.inputs.texts()
