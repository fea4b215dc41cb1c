"""Telling real tokens from padding, by the masks that reach each attention layer."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from uqtool.nvib.attention import Call

IGNORED_LABEL = -100


class RealTokens:
    """Follows forward passes. Its answers are (rows, tokens), true at real tokens."""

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

    def queries(self, group: str, call: "Call") -> Tensor:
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

    def new_keys(self, group: str, call: "Call") -> Tensor:
        if group != "cross" and (group == "decoder" or call.query.shape[2] == call.key.shape[2]):
            return self.queries(group, call)
        rows, _, keys, _ = call.key.shape
        if call.mask is None:
            return torch.ones(rows, keys, dtype=torch.bool, device=call.key.device)
        return allowed(call.mask[:, 0, 0]).expand(rows, -1)


def allowed(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2
