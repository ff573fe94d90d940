"""The part of beam-aware attention between its projections, for Linen and NNX alike."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxbeam.cache import attention
from jaxbeam.cache.kv_cache import KVCache, SourceCache
from jaxbeam.core.arrays import arange, repeat

Rotary = float | Callable[[Array, Array], Array] | None
"""The base of rotary positions, or a function of `(x [rows, t, H, D], positions [rows, t])`."""


def attend_uncached(
    stock: Callable[..., Array],
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array | None,
    rotary: Rotary = None,
    window: int | None = None,
    causal: bool = False,
) -> Array:
    """Attends over a whole sequence with Flax's own function, as in training."""
    positions = arange(queries.shape[-3], 2)
    if rotary is not None:
        by_row = jnp.broadcast_to(positions, queries.shape[:2])
        queries, keys = (_rotate(x, by_row, rotary) for x in (queries, keys))
    if window is not None or causal:
        behind = positions.T - positions
        near = ((behind >= 0) & (behind < (window or len(behind))))[None, None]
        mask = near if mask is None else near & (_per_head(mask) != 0)
    share = queries.shape[-2] // keys.shape[-2]
    return stock(queries, *(repeat(x, share, x.ndim - 2) for x in (keys, values)), mask=mask)


def attend_to_past(
    stock: Callable[..., Array] | None,
    cache: KVCache,
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array | None,
    rotary: Rotary,
) -> tuple[Array, KVCache]:
    """Causal self-attention. A mask over the new tokens says nothing more, and is not used.

    `stock` is Flax's function, if the layer has settings that only that one honours.
    """
    if mask is not None and mask.shape[-1] != queries.shape[1]:
        raise ValueError(
            f"When decoding, beam-aware self-attention is causal and takes no mask over the cache; "
            f"got one of shape {mask.shape}. Use window= for a sliding window, and "
            "cross=True for attention to an encoder."
        )
    claim, cache = cache.claim(queries.shape[1])
    if rotary is not None:
        queries, keys = (_rotate(x, claim.positions, rotary) for x in (queries, keys))
    if stock is not None:
        return cache.attend(claim, queries, keys, values, attention_fn=partial(_through, stock))
    return cache.attend(claim, queries * queries.shape[-1] ** -0.5, keys, values)


def attend_to_source(
    stock: Callable[..., Array] | None, source: SourceCache, queries: Array, mask: Array | None
) -> Array:
    """Cross-attention. `mask` broadcasts to [rows, H, t, S], and `stock` is as above."""
    batch = len(source.keys)
    visible = jnp.ones((1, 1, 1, 1), jnp.bool_) if mask is None else _per_head(mask) != 0
    by_beam = visible.reshape(batch if len(visible) > 1 else 1, -1, *visible.shape[1:]).swapaxes(
        1, 2
    )
    if stock is not None:
        return _through(stock, queries, source.keys, source.values, by_beam)[0]
    scaled = queries * queries.shape[-1] ** -0.5
    return source.attend(scaled, by_beam)[0]


def _through(
    stock: Callable[..., Array],
    queries: Array,
    keys: Array,
    values: Array,
    visible: Array,
    bias: None = None,
) -> tuple[Array, None]:
    """`cache.attention.attend` by Flax's function, to which an example's beams are its queries."""
    (rows, steps, heads, depth), (batch, _, slots, _) = queries.shape, keys.shape
    visible = jnp.broadcast_to(visible, (batch, visible.shape[1], rows // batch, steps, slots))
    mixed = attend_uncached(
        stock,
        queries.reshape(batch, -1, heads, depth),
        keys.swapaxes(1, 2),
        values.swapaxes(1, 2),
        visible.reshape(*visible.shape[:2], -1, slots),
    )
    return mixed.reshape(queries.shape), None


def check_settings(
    heads: int, key_heads: int, cross: bool, rotary: Rotary, window: int | None, is_stock: bool
) -> None:
    """Refuses settings that the cached path could not honour."""
    if heads % key_heads:
        raise ValueError(f"num_heads ({heads}) must be a multiple of num_kv_heads ({key_heads}).")
    if cross and (rotary is not None or window is not None):
        raise ValueError("rotary and window are for self-attention, and cannot go with cross=True.")
    if not is_stock:
        raise ValueError("Beam-aware attention takes no attention_fn. Keep Flax's layer for that.")


def _per_head(mask: Array) -> Array:
    return mask.reshape((1,) * (4 - mask.ndim) + mask.shape)


def _rotate(x: Array, positions: Array, rotary: float | Callable[[Array, Array], Array]) -> Array:
    if callable(rotary):
        return rotary(x, positions)
    return attention.rotate(x, positions, attention.rotary_frequencies(x.shape[-1], rotary))
