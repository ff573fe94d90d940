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
        """Allocates the cache for inputs [batch, length, features].

        With `cross` there is none: only `from_nnx` knows when a source's keys may be kept.
        """
        if not self.cross:
            batch, length, _ = input_shape
            sizes: Any = {"heads": self.num_kv_heads, "depth": self.head_dim, "window": self.window}
            self.kv_cache = nnx.Cache(
                KVCache.create(batch=batch, length=length, dtype=dtype, **sizes)
            )

    def __call__(  # type: ignore[override]
        self, *inputs: Array, decode: bool | None = None, is_causal: bool = False, **options: Any
    ) -> Array:
        def attend(queries: Array, keys: Array, values: Array, mask: Any, **settings: Any) -> Array:
            settings.pop("is_causal", None)
            stock = functools.partial(nnx.dot_product_attention, **settings)
            if not (self.decode if decode is None else decode):
                return attention.attend_uncached(
                    stock, queries, keys, values, mask, self.rotary, self.window, is_causal
                )
            is_special = settings["module"] is not None or not settings["deterministic"]
            return self._attend_cached(stock if is_special else None, queries, keys, values, mask)

        return call_with(self, attend, *inputs, **options)

    def _attend_cached(
        self, stock: Any, queries: Array, keys: Array, values: Array, mask: Array | None
    ) -> Array:
        cache = node_in(self.kv_cache)
        if not self.cross:
            if cache is None:
                raise ValueError("Decoding needs a cache: use from_nnx, or call init_cache first.")
            mixed, cache = attention.attend_to_past(
                stock, cache, queries, keys, values, mask, self.rotary
            )
            put_node(self.kv_cache, cache)
            return mixed
        if cache is None or self.reads_source:
            cache = SourceCache.create(keys, values)
        if self.reads_source:
            put_node(self.kv_cache, cache)
        return attention.attend_to_source(stock, cache, queries, mask)


def call_with(layer: Any, attend: Callable[..., Array], *inputs: Any, **options: Any) -> Array:
    """Calls Flax's own code for `layer`, without its cache and with `attend` as `attention_fn`."""

    def attention_fn(*args: Array, module: Any = None, **settings: Any) -> Array:
        return attend(*args, module=None if module is None else layer, **settings)

    twin = object.__new__(type(layer))  # It has the same variables, and leaves `layer` as it is.
    vars(twin).update(vars(layer), attention_fn=attention_fn)
    options["decode"] = False
    return nnx.MultiHeadAttention.__call__(twin, *inputs, **options)


def node_in(variable: Any) -> Any:
    """Returns the cache node that a variable holds, or None if there is no variable."""
    return next(iter(jax.tree.leaves(variable, is_leaf=is_node)), None)


def put_node(variable: Any, node: Any) -> None:
    """Replaces the cache node that a variable holds."""
    variable.update_from_state(jax.tree.map(lambda _: node, variable, is_leaf=is_node))
