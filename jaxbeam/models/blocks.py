"""The Linen blocks that all built-in models share. They only infer: weights come from a checkpoint.

Activations stay in float32. The weights' dtype sets how matrix products are done.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbeam.cache import attention
from jaxbeam.cache.kv_cache import Claim, KVCache
from jaxbeam.cache.paged_cache import PagedCache
from jaxbeam.core.arrays import arange, take
from jaxbeam.models.architecture import ACTIVATIONS, Architecture
from jaxbeam.models.pieces import Piece, Pieces
from jaxbeam.models.products import project

Past = KVCache | PagedCache
AttendToSource = Callable[[int, Array], tuple[Array, Array]]
"""Maps a layer's index and its queries to their output, and to the first head's weights."""


class Block(nn.Module):
    """A module that knows the architecture."""

    arch: Architecture

    def weights(self, name: str) -> Any:
        return self.get_variable("params", name)

    def dense(self, name: str, x: Array) -> Array:
        return project(x, self.weights(name))

    def norm(self, name: str, x: Array) -> Array:
        weights = self.weights(name)
        if self.arch.centered_norm:
            x -= x.mean(-1, keepdims=True)
        x *= lax.rsqrt((x * x).mean(-1, keepdims=True) + self.arch.norm_epsilon)
        x *= weights["scale"][None, None]
        return x + weights["bias"][None, None] if "bias" in weights else x

    def heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, self.arch.head_dim)

    def attention_inputs(self, x: Array, terms: int = 2) -> Array:
        return project(self.norm("attention_norm", x), self.weights("qkv"), terms)

    def queries_keys_values(self, inputs: Array) -> list[Array]:
        arch, both = self.arch, self.heads(inputs)
        queries, *rest = jnp.split(
            both, [arch.num_heads, arch.num_heads + arch.num_kv_heads], axis=2
        )
        return [queries * arch.query_scale, *rest]

    def merge_heads(self, name: str, mixed: Array) -> Array:
        return self.dense(name, mixed.reshape(*mixed.shape[:2], -1))

    def feed_forward(self, x: Array) -> Array:
        hidden, activation = (
            self.dense("up", self.norm("mlp_norm", x)),
            ACTIVATIONS[self.arch.activation],
        )
        if self.arch.gated:
            gate, hidden = jnp.split(hidden, 2, axis=-1)
            return self.dense("down", activation(gate) * hidden)
        return self.dense("down", activation(hidden))

    def relative_bias(self, distances: Array, bidirectional: bool) -> Array | None:
        """T5's bias [B, H, 1, t, S], for how far each key lies behind each query, [B, t, S]."""
        arch = self.arch
        if not arch.relative_buckets:
            return None
        reach = arch.relative_distance
        by_distance = self.weights("relative_bias")[_buckets(arch, bidirectional)].T
        bias = by_distance[:, jnp.clip(distances, -reach, reach) + reach]
        return bias.swapaxes(0, 1)[:, :, None]


def _buckets(arch: Architecture, bidirectional: bool) -> np.ndarray:
    """Maps distances from -reach to reach to buckets: exact when near, logarithmic when far."""
    distance = np.arange(-arch.relative_distance, arch.relative_distance + 1)
    size = arch.relative_buckets // 2 if bidirectional else arch.relative_buckets
    exact, far = size // 2, np.abs(distance)
    share = np.log(np.maximum(far, 1).astype(np.float32) / exact) / np.float32(
        np.log(arch.relative_distance / exact)
    )
    bucket = np.where(
        far < exact, far, np.minimum(exact + (share * (size - exact)).astype(int), size - 1)
    )
    return (bucket + size * (bidirectional & (distance < 0))).astype(np.int32)


class EncoderLayer(Block):
    def __call__(self, x: Array, visible: Array, bias: Array | None, pieces: Pieces) -> Array:
        arch = self.arch
        features = (arch.num_heads + 2 * arch.num_kv_heads) * arch.head_dim
        # The softmax magnifies an error in these, and every later step inherits it.
        inputs = pieces.map(lambda piece: self.attention_inputs(piece.of(x), terms=3), features)
        keys, values = (y.swapaxes(1, 2) for y in self.queries_keys_values(inputs)[1:])

        def output(piece: Piece) -> Array:
            queries = self.queries_keys_values(piece.of(inputs))[0]
            own_bias = None if bias is None else piece.of(bias, axis=3)
            mixed, _ = attention.attend(queries, keys, values, visible, own_bias)
            y = piece.of(x) + self.merge_heads("out", mixed)
            return y + self.feed_forward(y)

        return pieces.map(output, arch.d_model)


class Encoder(Block):
    """Maps embeddings [B, S, d_model] to the source as the decoder sees it."""

    @nn.compact
    def __call__(self, x: Array, mask: Array, pieces: Pieces) -> Array:
        positions, visible = arange(x.shape[1], 3), mask[:, None, None, None]
        bias = self.relative_bias(positions.swapaxes(1, 2) - positions, bidirectional=True)
        for index in range(self.arch.encoder_layers):
            x = EncoderLayer(self.arch, name=f"layer_{index}")(x, visible, bias, pieces)
        return self.norm("norm", x)


class DecoderLayer(Block):
    index: int

    def attend_to_past(
        self, x: Array, cache: Past, claim: Claim, bias: Array | None
    ) -> tuple[Array, Past]:
        queries, keys, values = self.queries_keys_values(self.attention_inputs(x))
        if self.arch.rotary_frequencies:
            frequencies = np.asarray(self.arch.rotary_frequencies, np.float32)
            queries, keys = (
                attention.rotate(y, claim.positions, frequencies) for y in (queries, keys)
            )
        mixed, cache = cache.attend(claim, queries, keys, values, layer=self.index, bias=bias)
        return x + self.merge_heads("out", mixed), cache

    def read_source(self, encoded: Array, pieces: Pieces) -> list[Array]:
        features = 2 * self.arch.num_kv_heads * self.arch.head_dim
        both = pieces.map(lambda piece: self.dense("cross_kv", piece.of(encoded)), features)
        return jnp.split(self.heads(both), 2, axis=2)

    def attend_to_source(self, x: Array, attend: AttendToSource) -> tuple[Array, Array]:
        queries = (
            self.heads(self.dense("cross_q", self.norm("cross_norm", x))) * self.arch.query_scale
        )
        mixed, weights = attend(self.index, queries)
        return x + self.merge_heads("cross_out", mixed), weights


class Decoder(Block):
    """Maps embeddings [rows, t, d_model] to the vectors from which logits are projected."""

    def setup(self) -> None:
        self.layer = [DecoderLayer(self.arch, index) for index in range(self.arch.num_layers)]

    def read_source(self, encoded: Array, pieces: Pieces) -> list[list[Array]]:
        """Returns each layer's keys and values, [B, S, G, D]."""
        return [layer.read_source(encoded, pieces) for layer in self.layer]

    def __call__(
        self, x: Array, cache: Past, source: AttendToSource | None, only: Array | None = None
    ) -> tuple[Array, Past, dict[str, Array]]:
        """With `only` [rows, 1], returns just those positions."""
        claim, cache = cache.claim(x.shape[1])
        if self.has_variable("params", "positions"):
            x += self.weights("positions").at[claim.positions].get(mode="clip")
        bias, extras = self.relative_bias(claim.distances, bidirectional=False), {}
        for layer in self.layer:
            x, cache = layer.attend_to_past(x, cache, claim, bias)
            if source is not None:
                x, extras["attention"] = layer.attend_to_source(x, source)
            if only is not None and layer is self.layer[-1]:
                x = take(x, only)
            x += layer.feed_forward(x)
        return self.norm("norm", x) * self.arch.output_scale, cache, extras
