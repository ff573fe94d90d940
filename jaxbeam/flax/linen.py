"""Beam-aware attention for Linen."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from jax import Array

from jaxbeam.cache.kv_cache import KVCache, SourceCache
from jaxbeam.flax import attention

__all__ = ["MultiHeadAttention", "MultiHeadDotProductAttention", "SelfAttention"]


class MultiHeadDotProductAttention(nn.MultiHeadDotProductAttention):
    """Flax's layer, with a cache that beams share and that never moves.

    It has the same name, so that Linen gives its parameters the same names. Without `decode` it
    computes what Flax's does. With `decode` it takes any number of tokens per call.
    `jaxbeam.nnx.MultiHeadAttention` takes the same four settings.

    Attributes:
        num_kv_heads: Fewer heads for keys and values, each shared by a group of query heads.
        rotary: The base of rotary positions, or a function of `(x, positions)`.
        window: Each token attends to this many positions, its own included.
        cross: It attends to an encoder. In a search, those keys are computed once per example.
    """

    num_kv_heads: int | None = None
    rotary: attention.Rotary = None
    window: int | None = None
    cross: bool = False

    @nn.compact
    def __call__(
        self,
        inputs_q: Array,
        inputs_k: Array | None = None,
        inputs_v: Array | None = None,
        *,
        inputs_kv: Array | None = None,
        mask: Array | None = None,
        deterministic: bool | None = None,
        dropout_rng: Array | None = None,
        sow_weights: bool = False,
    ) -> Array:
        key_heads, is_stock = (
            self.num_kv_heads or self.num_heads,
            self.attention_fn is nn.dot_product_attention,
        )
        attention.check_settings(
            self.num_heads, key_heads, self.cross, self.rotary, self.window, is_stock
        )
        inputs_k, inputs_v = _keys_and_values(inputs_q, inputs_k, inputs_v, inputs_kv)
        depth = (self.qkv_features or inputs_q.shape[-1]) // self.num_heads
        queries = self._heads("query", inputs_q, self.num_heads, depth)
        keys = self._heads("key", inputs_k, key_heads, depth)
        values = self._heads("value", inputs_v, key_heads, depth)
        stock = self._stock(deterministic, dropout_rng, sow_weights)
        special = stock if has_special_weights(self, deterministic) or sow_weights else None

        if not self.decode:
            mixed = attention.attend_uncached(
                stock, queries, keys, values, mask, self.rotary, self.window
            )
        elif self.cross:
            # Only `from_linen` stores them: any other cache may be of dummy inputs or weights.
            source = SourceCache.create(keys, values)
            kept = source if vars(self).get("reads_source") else None
            source = self.variable("cache", "source", lambda: kept).value or source
            mixed = attention.attend_to_source(special, source, queries, mask)
        else:
            allocating = not self.has_variable("cache", "past")
            sizes: dict[str, Any] = dict(
                zip(("batch", "length", "heads", "depth"), keys.shape, strict=True)
            )
            past = self.variable(
                "cache",
                "past",
                lambda: KVCache.create(**sizes, dtype=keys.dtype, window=self.window),
            )
            mixed, cache = attention.attend_to_past(
                special, past.value, queries, keys, values, mask, self.rotary
            )
            if not allocating:
                past.value = cache
        return self._dense(
            "out",
            self.out_features or inputs_q.shape[-1],
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            dot_general=self.out_dot_general,
            dot_general_cls=self.out_dot_general_cls,
        )(mixed)

    @nn.nowrap
    def _dense(self, name: str, features: Any, **settings: Any) -> nn.Module:
        shared = {
            key: getattr(self, key) for key in ("use_bias", "dtype", "param_dtype", "precision")
        }
        return nn.DenseGeneral(features, name=name, **shared, **settings)

    @nn.nowrap
    def _heads(self, name: str, x: Array, heads: int, depth: int) -> Array:
        y = self._dense(
            name,
            (heads, depth),
            kernel_init=self.kernel_init,
            bias_init=self.bias_init,
            dot_general=self.qkv_dot_general,
            dot_general_cls=self.qkv_dot_general_cls,
        )(x)
        if not self.normalize_qk or name == "value":
            return y
        return nn.LayerNorm(
            name=f"{name}_ln", use_bias=False, dtype=self.dtype, param_dtype=self.param_dtype
        )(y)

    @nn.nowrap
    def _stock(
        self, deterministic: bool | None, rng: Array | None, sow_weights: bool
    ) -> Callable[..., Array]:
        fixed = not self.dropout_rate or nn.merge_param(
            "deterministic", self.deterministic, deterministic
        )
        shared = (
            "dropout_rate",
            "broadcast_dropout",
            "dtype",
            "precision",
            "force_fp32_for_softmax",
        )
        products = {
            name: make()
            for name in ("qk_attn_weights_einsum", "attn_weights_value_einsum")
            if (make := getattr(self, f"{name}_cls"))
        }
        return functools.partial(
            nn.dot_product_attention,
            **products,
            deterministic=fixed,
            dropout_rng=self.make_rng("dropout") if rng is None and not fixed else rng,
            module=self if sow_weights else None,
            **{key: getattr(self, key) for key in shared},
        )


class MultiHeadAttention(MultiHeadDotProductAttention):
    """Replaces `nn.MultiHeadAttention`."""


class SelfAttention(MultiHeadDotProductAttention):
    """Replaces `nn.SelfAttention`, whose second input is the mask."""

    def __call__(  # type: ignore[override]
        self,
        inputs_q: Array,
        mask: Array | None = None,
        deterministic: bool | None = None,
        dropout_rng: Array | None = None,
        sow_weights: bool = False,
    ) -> Array:
        return super().__call__(
            inputs_q,
            mask=mask,
            deterministic=deterministic,
            dropout_rng=dropout_rng,
            sow_weights=sow_weights,
        )


def has_special_weights(layer: nn.MultiHeadDotProductAttention, deterministic: bool | None) -> bool:
    """Says whether the layer's attention weights have dropout, or products of the user's."""
    drops = layer.dropout_rate > 0 and not (layer.deterministic or deterministic)
    return bool(drops or layer.qk_attn_weights_einsum_cls or layer.attn_weights_value_einsum_cls)


def _keys_and_values(
    inputs_q: Array, inputs_k: Array | None, inputs_v: Array | None, inputs_kv: Array | None
) -> tuple[Array, Array]:
    if inputs_kv is not None:
        if inputs_k is not None or inputs_v is not None:
            raise ValueError("Give either inputs_kv, or inputs_k and inputs_v.")
        warnings.warn("Flax is replacing inputs_kv with inputs_k.", DeprecationWarning, 2)
        return inputs_kv, inputs_kv
    if inputs_k is None and inputs_v is not None:
        raise ValueError("inputs_v needs inputs_k.")
    inputs_k = inputs_q if inputs_k is None else inputs_k
    return inputs_k, inputs_k if inputs_v is None else inputs_v
