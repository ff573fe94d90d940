"""Beam-aware attention for NNX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxbeam.cache.kv_cache import KVCache, SourceCache
from jaxbeam.cache.node import is_node
from jaxbeam.flax import attention

__all__ = ["MultiHeadAttention"]


class MultiHeadAttention(nnx.MultiHeadAttention):
    """Flax's layer, with a cache that beams share and that never moves.

    Its other arguments and its parameters are Flax's. The four below are as in
    `jaxbeam.linen.MultiHeadDotProductAttention`.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *args: Any,
        num_kv_heads: int | None = None,
        rotary: attention.Rotary = None,
        window: int | None = None,
        cross: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_heads, in_features, *args, **kwargs)
        is_stock = self.attention_fn is nnx.dot_product_attention
        self.num_kv_heads = num_kv_heads or self.key.kernel.shape[-2]
        attention.check_settings(num_heads, self.num_kv_heads, cross, rotary, window, is_stock)
        self.rotary, self.window, self.cross, self.reads_source = rotary, window, cross, False
        self.kv_cache: Any = nnx.data(None)
        for projection in (self.key, self.value):  # Not every Flax that we support groups heads.
            projection.out_features = (self.num_kv_heads, self.head_dim)
            nnx.update(
                projection,
                jax.tree.map(lambda x: x[..., : self.num_kv_heads, :], nnx.state(projection)),
            )

    def init_cache(self, input_shape: Any, dtype: Any = jnp.float32) -> None:
        """Allocates the cache for inputs [batch, length, features]; for `cross`, the source's."""
        batch, length, _ = input_shape
        empty = KVCache.create(
            batch=batch,
            length=length,
            heads=self.num_kv_heads,
            depth=self.head_dim,
            dtype=dtype,
            window=self.window,
        )
        self.kv_cache = nnx.Cache(SourceCache(*empty.keys, *empty.values) if self.cross else empty)

    def __call__(  # type: ignore[override]
        self,
        inputs_q: Array,
        inputs_k: Array | None = None,
        inputs_v: Array | None = None,
        *,
        mask: Array | None = None,
        deterministic: bool | None = None,
        rngs: Any = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool = False,
    ) -> Array:
        inputs_k = inputs_q if inputs_k is None else inputs_k
        queries, keys = self.query(inputs_q), self.key(inputs_k)
        values = self.value(inputs_k if inputs_v is None else inputs_v)
        if self.query_ln is not None and self.key_ln is not None:
            queries, keys = self.query_ln(queries), self.key_ln(keys)
        if not (self.decode if decode is None else decode):
            stock = self._stock(deterministic, rngs, sow_weights)
            return self.out(
                attention.attend_uncached(
                    stock, queries, keys, values, mask, self.rotary, self.window, is_causal
                )
            )
        if self.kv_cache is None:
            raise ValueError("Decoding needs a cache: use from_nnx, or call init_cache first.")
        (cache,), form = jax.tree.flatten(self.kv_cache, is_leaf=is_node)
        if self.cross:
            cache = SourceCache.create(keys, values) if self.reads_source else cache
            mixed = attention.attend_to_source(cache, queries, mask)
        else:
            mixed, cache = attention.attend_to_past(cache, queries, keys, values, mask, self.rotary)
        self.kv_cache.update_from_state(jax.tree.unflatten(form, [cache]))
        return self.out(mixed)

    def _stock(
        self, deterministic: bool | None, rngs: Any, sow_weights: bool
    ) -> Callable[..., Array]:
        fixed = not self.dropout_rate or bool(
            self.deterministic if deterministic is None else deterministic
        )
        stream: Any = (
            rngs.dropout if isinstance(rngs, nnx.Rngs) else self.rngs if rngs is None else rngs
        )
        shared = ("dropout_rate", "broadcast_dropout", "dtype", "precision")
        return functools.partial(
            nnx.dot_product_attention,
            deterministic=fixed,
            dropout_rng=None if fixed else stream(),
            module=self if sow_weights else None,
            **{key: getattr(self, key) for key in shared},
        )
