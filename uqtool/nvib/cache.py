"""Keeping each key's bias in the KV cache.

The biases live in layers of their own at the end of the cache, so whatever reorders, crops or
copies the keys does the same to them.
"""

from typing import Any, NamedTuple

from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache

from uqtool.errors import InputError
from uqtool.versions import private


class Slot(NamedTuple):
    """An attention layer's place in its group."""

    group: str
    number: int
    places: tuple[int, ...]  # of the group's layers in the cache; a hybrid has others between


class _Biases(DynamicLayer):
    pass


def cached_key_bias(
    cache: Cache,
    new: Tensor | None,  # (rows, new keys); none when the keys all came from the cache
    keys: int,
    slot: Slot,
) -> Tensor:  # (rows, 1, 1, keys)
    """Store the new keys' bias, and return that of all the keys the layer now reads."""
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.cross_attention_cache if slot.group == "cross" else cache.self_attention_cache
    own = cache.layers[slot.places[slot.number]]
    if not isinstance(own, DynamicLayer) or private(own, "is_compileable"):
        raise InputError(
            f"NVIB cannot keep its key bias beside a {type(own).__name__}. "
            "Generate with cache_implementation='dynamic'."
        )
    if not isinstance(cache.layers[-1], _Biases):
        cache.layers += [DynamicLayer() for _ in range(len(cache.layers), max(slot.places) + 1)]
        cache.layers += [_Biases() for _ in slot.places]
    biases: Any = cache.layers[slot.number - len(slot.places)]
    if new is not None:
        column = new[:, None, :, None]
        biases.update(column, column[..., :0])
    if biases.get_seq_length() != own.get_seq_length():
        raise InputError("The KV cache was filled under other taus. Start with an empty cache.")
    # A sliding window reads only the latest keys.
    return biases.keys[:, :, -keys:].mT
