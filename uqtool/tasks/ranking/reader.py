"""A cross-encoder's score and states for each passage, and how it stands in its list."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from uqtool.backbones.batching import TOKENS, by_length, is_same_in_a_batch
from uqtool.backbones.feature_cache import Columns
from uqtool.backbones.units import ModelReader
from uqtool.errors import InputError
from uqtool.memory import BackOff
from uqtool.tasks.ranking.rows import Candidates

STATISTICS = 4


class PassageReader(ModelReader):
    version, auto_class = "passages/1", "AutoModelForSequenceClassification"

    def read(self, item: Candidates) -> Columns:
        """The passages are read in an order of their own, as a file's may follow their labels."""
        texts, inverse = np.unique(np.array(item.passages, dtype=object), return_inverse=True)
        pairs = [(item.query, each) for each in texts]
        preprocessor, size = self.runnable.preprocessor, self.extractor.runtime.batch_size
        lengths, limit = np.array(preprocessor.lengths(pairs)), preprocessor.max_length
        budget = TOKENS[next(self.network.parameters()).device.type]
        batches = by_length(lengths.clip(max=limit), budget, size=size, pads=self._pads)
        parts = [x for batch in batches for x in self._in_parts([pairs[at] for at in batch])]
        found = torch.cat(parts)[np.concatenate(batches).argsort()]
        states = normalize(found[:, 1:])
        units = torch.cat([_statistics(found[:, 0], list(texts)), states], dim=1)[inverse]
        return {
            "last": states.mean(dim=0),
            "units": units,
            "cut": torch.tensor(lengths.max() > limit),
        }

    @cached_property
    def _pads(self) -> bool:
        if not self.runnable.preprocessor.tokenizer.is_fast:
            raise InputError("This model's tokenizer does not tell a pair's parts. Use another.")
        pairs = [(text, text) for (text,) in self.runnable.preprocessor.probes()]
        return is_same_in_a_batch(self.network, self._run, pairs)

    def _in_parts(self, pairs: list[Any]) -> Sequence[Tensor]:
        """Run a batch in as many parts as the memory needs."""
        return BackOff()(lambda part: self._run(pairs[part]), len(pairs))

    def _run(self, pairs: Any) -> Tensor:  # (pairs, 1 + width), on the CPU
        """Return each logit, and the mean of the passage's own tokens in the middle layer."""
        preprocessor = self.runnable.preprocessor
        tokenizer, limit = preprocessor.tokenizer, preprocessor.max_length
        is_long = len(tokenizer(pairs[0][0])["input_ids"]) > limit // 2
        batch = tokenizer(
            *map(list, zip(*pairs, strict=True)),
            truncation="longest_first" if is_long else "only_second",
            max_length=limit,
            padding=True,
            padding_side="right",
            return_tensors="pt",
        )
        output = self.network(**self.runnable.placed(batch), output_hidden_states=True)
        states = output.hidden_states[len(output.hidden_states) // 2].float().cpu()
        sides = map(batch.sequence_ids, range(len(pairs)))
        is_own = torch.tensor([[side == 1 for side in each] for each in sides])[..., None]
        means = states.where(is_own, 0).sum(dim=1) / is_own.sum(dim=1).clamp_min(1)
        logits = output.logits.float().cpu()
        own = logits[:, :1] if logits.shape[1] == 1 else logits[:, 1:] - logits[:, :1]
        return torch.cat([own, means], dim=1)


def _statistics(logits: Tensor, texts: list[str]) -> Tensor:  # (passages, STATISTICS)
    """A passage that is like the list's best ones is often relevant too."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    ranks = 1 + logits.argsort(descending=True, stable=True).argsort().float()
    try:
        vectors = TfidfVectorizer(sublinear_tf=True).fit_transform(texts)
        cosines = torch.tensor((vectors @ vectors.T).toarray()).float()
    except ValueError:  # they have no words
        cosines = torch.zeros(len(texts), len(texts))
    weights = (1 / ranks).repeat(len(texts), 1).fill_diagonal_(0)
    likeness = (cosines * weights).sum(dim=1) / weights.sum(dim=1).clamp_min(1e-9)
    return torch.stack([logits, ranks.log(), logits - logits.mean(), likeness], dim=1)
