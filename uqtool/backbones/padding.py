"""Proving that a row's result does not depend on its batch, for any way to read a model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from uqtool.backbones.precision import agree, without_tf32
from uqtool.backbones.preprocessing import Batch
from uqtool.retries import unrecorded

Tokens = list[int]
Run = Callable[[Sequence[Any]], Any]  # from the rows of a batch to a tensor for each


def padded(rows: Sequence[Tokens], token: int, device: torch.device, side: str = "right") -> Batch:
    tokens = [torch.tensor(each, dtype=torch.int64) for each in rows]
    return {
        "input_ids": pad_sequence(tokens, True, token, side).to(device),
        "attention_mask": pad_sequence([*map(torch.ones_like, tokens)], True, 0, side).to(device),
    }


@torch.no_grad()
@without_tf32()
def is_same_in_a_batch(
    network: nn.Module, run: Run, rows: Sequence[Any], alone: Tensor | None = None
) -> bool:
    """Whether the rows give together what each gives alone, which the caller may know already."""
    # Each architecture has its own ways to refuse a batch. If it fails alone, so will the pass.
    with suppress(Exception), unrecorded():
        singly = [run([row])[0] for row in rows] if alone is None else alone
        found, expected = (torch.cat([x.flatten() for x in each]) for each in (run(rows), singly))
        return agree(network, found, expected)
    return False


class SecondLook:
    """Picks real rows to try: sparse attention and stretched positions start only in long texts."""

    def __init__(self) -> None:
        self._reached = np.array([0, 0, -np.inf])

    def __call__(self, lengths: NDArray[np.int64], examine: Callable[[list[int]], None]) -> None:
        """Give `examine` their positions, the longest first, unless earlier rows showed as much."""
        if len(lengths) < 2:
            return
        # The shortest alone could hide a fault, by fitting in a block that attends everywhere.
        rows = [lengths.argmax(), np.abs(lengths - lengths.max() / 2).argmin(), lengths.argmin()]
        longest, middling, shortest = lengths[rows]
        reach = np.array([longest, middling % longest, -shortest])  # the second is 0 if unpadded
        if (reach > self._reached).any():
            examine(list(dict.fromkeys(map(int, rows))))
            self._reached = np.maximum(reach, self._reached)


class PaddingCheck:
    """Tries a reader on made-up rows at once, and again on the real rows that share a batch."""

    def __init__(self, network: nn.Module, run: Run, probes: Sequence[Tokens]) -> None:
        self._network, self._run, self._second_look = network, run, SecondLook()
        self.has_passed = is_same_in_a_batch(network, run, probes)

    def allows(
        self,
        batches: Sequence[NDArray[np.int64]],
        lengths: NDArray[np.int64],
        tokens: Callable[[int], Tokens],
    ) -> bool:
        shared = [row for batch in batches if len(batch) > 1 for row in batch]

        def examine(tried: list[int]) -> None:
            if self.has_passed and tried[1:]:
                rows = [tokens(shared[at]) for at in tried]
                self.has_passed = is_same_in_a_batch(self._network, self._run, rows)

        self._second_look(lengths[shared], examine)
        return self.has_passed
