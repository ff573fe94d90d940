"""Lets a `KVCache` stand in for the cache of Flax's own attention layer.

The adapters put one beside the layer's variables, and have the layer attend through it. Flax's keys
and values are then never stored, unless the module's other code turns out to use them.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbeam.cache.kv_cache import KVCache
from jaxbeam.core.arrays import arange

STAND_IN = "shared_keys"
"""The name of its variable."""

INCREMENTS = {STAND_IN: 1, "cache_index": 1, "cached_key": 0, "cached_value": 0}
"""What a step adds to each of a layer's variables, if nothing but the layer writes to them."""


class SeveralPositions(ValueError):
    """A self-attention layer is given more than one position for a token."""


def stand_in(cached_key: Any) -> KVCache:
    """Returns an empty cache for Flax's keys [B, length, G, D]."""
    batch, length, heads, depth = cached_key.shape
    return KVCache.create(
        batch=batch, length=length, heads=heads, depth=depth, dtype=cached_key.dtype
    )


def attend_as_flax(
    cache: KVCache, length: int, queries: Array, keys: Array, values: Array, mask: Array | None
) -> tuple[Array, KVCache]:
    """Gives what Flax's layer does for one token, with a cache of `length` positions.

    `mask` broadcasts to [rows, H, 1, length], or is longer.
    """
    if queries.ndim != 4 or queries.shape[1] != 1:
        raise SeveralPositions(
            f"When decoding, Flax's attention takes one position per row, got {queries.shape}."
        )
    claim, cache = cache.claim(1)
    queries = queries.astype(jnp.result_type(queries, keys, values)) * queries.shape[-1] ** -0.5
    if mask is None:
        return cache.attend(claim, queries, keys, values)
    if mask.ndim != 4 or 1 < mask.shape[-1] < length:
        raise ValueError(
            f"When decoding, an attention mask must broadcast to [rows, heads, 1, {length}], the "
            f"cache's length; got {mask.shape}. Give the adapter the model's max_length."
        )
    position, width = claim.positions[:, :, None, None], mask.shape[-1]
    mask = jnp.broadcast_to(mask != 0, (len(queries), *mask.shape[1:]))
    # A token that may see nothing gets from Flax the mean of all slots, the empty ones too.
    is_blind = ~(mask & (arange(width, 4) <= position)).any(-1, keepdims=True)
    bias = None if width == 1 else jnp.where(cache.by_slot(mask | is_blind), 0.0, -jnp.inf)
    is_blind = is_blind.swapaxes(1, 2)
    mixed, cache = cache.attend(claim, jnp.where(is_blind, 0, queries), keys, values, bias=bias)
    filled = (position + 1).astype(jnp.float32) / max(length, width)
    return jnp.where(is_blind, mixed * filled.astype(mixed.dtype), mixed), cache
