"""A classifier or a writer, as a gradient fit sees it: rows in, differentiable logits out."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.batching import plan_batches, token_counts
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.generator import IGNORED, Generator
from uqtool.backbones.preprocessing import TextPreprocessor
from uqtool.data.inputs import Items
from uqtool.data.rows import Rows
from uqtool.heads.base import Linear
from uqtool.models.text import texts_of
from uqtool.sampling import Positions

# On a CPU, padding costs as much as text, and one more pass about as much as this many tokens.
WORTH_A_PASS = 96


class Outputs(NamedTuple):
    logits: Tensor  # (predictions, classes), row after row
    labels: Tensor | None  # (predictions,)
    counts: list[int]  # of each row's predictions


class Learner(Protocol):
    step_rows: int
    classifies: bool

    @property
    def network(self) -> Any: ...

    def batches(self, rows: Rows) -> list[Positions]:
        """Divide rows into passes that fit in memory. The positions of each rise."""

    def outputs(self, rows: Rows) -> Outputs: ...


class ClassLearner:
    step_rows, classifies = 16, True

    def __init__(self, extractor: Extractor, head: Linear) -> None:
        self.backbone, self.runtime = extractor.backbone, extractor.runtime
        self.network, self.head = self.backbone.network, head.to(extractor.runtime.device)

    def batches(self, rows: Rows) -> list[Positions]:
        preprocessor, lengths = self.backbone.preprocessor, None
        if isinstance(preprocessor, TextPreprocessor):
            assert isinstance(rows.inputs, Items)
            lengths = token_counts(rows.inputs, np.arange(len(rows)), preprocessor)
            lengths = lengths.clip(max=preprocessor.max_length)
        planned = plan_batches(len(rows), lengths, preprocessor, self.runtime)
        return _with_little_padding(planned, lengths, self.runtime.device)

    def outputs(self, rows: Rows) -> Outputs:
        assert isinstance(rows.inputs, Items)
        batch = self.backbone.prepare([rows.inputs[row] for row in range(len(rows))])
        logits = self.head(self.backbone(batch).last)
        labels = None if rows.targets is None else torch.tensor(rows.targets, device=logits.device)
        return Outputs(logits, labels, [1] * len(rows))


class TextLearner:
    step_rows, classifies = 4, False

    def __init__(self, generator: Generator) -> None:
        self.generator, self.network = generator, generator.network

    def batches(self, rows: Rows) -> list[Positions]:
        texts, generator = texts_of(rows.inputs), self.generator
        lengths = np.array(generator.preprocessor.lengths([(text,) for text in texts]))
        planned = [np.array(each) for each in generator.batches(texts, generating=False)]
        return _with_little_padding(planned, lengths, generator.runtime.device)

    def outputs(self, rows: Rows) -> Outputs:
        references = None if rows.targets is None else rows.targets.tolist()
        logits, labels = self.generator.logits(texts_of(rows.inputs), references)
        real = labels != IGNORED
        return Outputs(logits[real], labels[real], real.sum(dim=1).tolist())


def _with_little_padding(
    batches: list[Positions], lengths: Positions | None, device: str
) -> list[Positions]:
    """Cut each batch, which has its longest row first, wherever that saves enough padding."""
    parts = []
    for batch in batches:
        if lengths is not None and device == "cpu":
            saved = (lengths[batch[0]] - lengths[batch]) * np.arange(len(batch), 0, -1)
            if saved.max() > WORTH_A_PASS:
                parts += _with_little_padding(np.split(batch, [saved.argmax()]), lengths, device)
                continue
        parts.append(np.sort(batch))
    return parts
