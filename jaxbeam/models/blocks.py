"""The blocks from which every family builds its layers. Each holds its settings and its weights.

A family fills the weights' fields with descriptions from `tensors.py`, and loading puts arrays in
their place. Activations stay in float32. The weights' dtype sets how matrix products are done.
"""

import json
from collections.abc import Callable
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbeam.cache.attention import rotate
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.models.products import project

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: 0.5 * x * (1 + lax.erf(x * 0.5**0.5)),  # JAX's own takes the slower erfc.
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


class Block(PyTree):
    """A pytree that `jax.export` can serialise, so that weights may be a stored program's input."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"{cls.__module__}.{cls.__qualname__}",
            serialize_auxdata=lambda settings: json.dumps(settings).encode(),
            deserialize_auxdata=lambda data: tuple(
                tuple(x) if isinstance(x, list) else x for x in json.loads(data)
            ),
        )


class Norm(Block):
    """RMSNorm over the last axis or, if `centered`, LayerNorm. `scale` and `bias` are `Tensor`s."""

    scale: Any
    bias: Any = None
    centered: bool = static(default=False)
    epsilon: float = static(default=1e-6)

    def __call__(self, x: Array) -> Array:
        if self.centered:
            x -= x.mean(-1, keepdims=True)
        x *= lax.rsqrt((x * x).mean(-1, keepdims=True) + self.epsilon)
        x *= lax.broadcast_to_rank(self.scale, x.ndim)
        return x if self.bias is None else x + lax.broadcast_to_rank(self.bias, x.ndim)


class Norms(Block):
    """Where a block has norms. With all three, it gives after_sum(x + after(block(before(x))))."""

    before: Norm | None = None
    after: Norm | None = None
    after_sum: Norm | None = None

    def enter(self, x: Array) -> Array:
        """Returns the block's input."""
        return normed(self.before, x)

    def leave(self, x: Array, output: Array) -> Array:
        """Returns `x` with the block's `output` added."""
        return normed(self.after_sum, x + normed(self.after, output))


class Attention(Block):
    """Self-attention. All layers of a decoder have the same `num_kv_heads` and `head_dim`.

    Attributes:
        norms: Those around the block.
        qkv: A `Dense` that gives the queries, keys and values, in this order.
        out: A `Dense` that joins the heads.
        num_heads: How many query heads there are.
        num_kv_heads: How many key heads they share.
        head_dim: The size of a head.
        query_scale: Multiplies the scores. By default, head_dim ** -0.5.
        query_norm: A norm over each query head.
        key_norm: A norm over each key head.
        rotary_frequencies: Those of rotary positions, [head_dim / 2], which pair a head's halves.
        window: In a decoder, a token sees only this many positions, its own included.
        soft_cap: Scores become soft_cap × tanh(score / soft_cap).
    """

    norms: Norms
    qkv: Any
    out: Any
    num_heads: int = static()
    num_kv_heads: int = static()
    head_dim: int = static()
    query_scale: float | None = static(default=None)
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    rotary_frequencies: tuple[float, ...] = static(default=())
    window: int | None = static(default=None)
    soft_cap: float | None = static(default=None)

    def project(self, x: Array, terms: int = 2) -> Array:
        """Returns the queries, keys and values side by side, [rows, t, (H + 2 G) × D]."""
        return project(self.norms.enter(x), self.qkv, terms)

    def split(self, projected: Array, positions: Array) -> tuple[Array, Array, Array]:
        """Returns scaled queries [rows, t, H, D], and keys and values [rows, t, G, D]."""
        heads = _split_heads(projected, self.head_dim)
        ends = [self.num_heads, self.num_heads + self.num_kv_heads]
        queries, keys, values = jnp.split(heads, ends, axis=2)
        queries = _scaled(normed(self.query_norm, queries), self.query_scale)
        keys = normed(self.key_norm, keys)
        if self.rotary_frequencies:
            frequencies = np.asarray(self.rotary_frequencies, np.float32)
            queries, keys = (rotate(y, positions, frequencies) for y in (queries, keys))
        return queries, keys, values

    def output(self, x: Array, mixed: Array) -> Array:
        """Returns `x` after the heads have given `mixed` [rows, t, ...]."""
        return self.norms.leave(x, project(_join_heads(mixed), self.out))


class CrossAttention(Block):
    """A decoder's attention to the source.

    Attributes:
        norms: Those around the block.
        query: A `Dense` that gives the queries.
        kv: A `Dense` that gives the keys and values from the encoder's output, in this order.
        out: A `Dense` that joins the heads.
        head_dim: The size of a head.
        query_scale: Multiplies the scores. By default, head_dim ** -0.5.
    """

    norms: Norms
    query: Any
    kv: Any
    out: Any
    head_dim: int = static()
    query_scale: float | None = static(default=None)

    def split(self, projected: Array) -> list[Array]:
        """Returns the keys and values that `kv` has given, as [B, S, G, D]."""
        return jnp.split(_split_heads(projected, self.head_dim), 2, axis=2)

    def queries(self, x: Array) -> Array:
        """Returns scaled queries [rows, t, H, D]."""
        heads = _split_heads(project(self.norms.enter(x), self.query), self.head_dim)
        return _scaled(heads, self.query_scale)

    def output(self, x: Array, mixed: Array) -> Array:
        """Returns `x` after the heads have given `mixed` [rows, t, ...]."""
        return self.norms.leave(x, project(_join_heads(mixed), self.out))


class FeedForward(Block):
    """Two `Dense` layers with an activation between them.

    Attributes:
        norms: Those around the block.
        up: If `gated`, the first half of its outputs is the gate.
        down: Maps back to the model's width.
        activation: transformers' name for it, such as "gelu", "gelu_new", "relu" or "silu".
        gated: The activation of the gate multiplies the other half.
    """

    norms: Norms
    up: Any
    down: Any
    activation: str = static()
    gated: bool = static(default=False)

    def __call__(self, x: Array) -> Array:
        hidden, activation = project(self.norms.enter(x), self.up), ACTIVATIONS[self.activation]
        if self.gated:
            gate, hidden = jnp.split(hidden, 2, axis=-1)
            return self.norms.leave(x, project(activation(gate) * hidden, self.down))
        return self.norms.leave(x, project(activation(hidden), self.down))


class Layer(Block):
    """Self-attention; then, in an encoder-decoder's decoder, cross attention; then feed-forward."""

    attention: Attention
    feed_forward: FeedForward
    cross_attention: CrossAttention | None = None


class RelativeBias(Block):
    """T5's positions: a `Tensor` [buckets, H] of biases, for distances up to `max_distance`."""

    table: Any
    max_distance: int = static()

    def __call__(self, distances: Array, bidirectional: bool) -> Array:
        """Returns [B, H, 1, t, S], for how far each key lies behind each query, [B, t, S]."""
        reach = self.max_distance
        by_distance = self.table[self._buckets(bidirectional)].T
        return by_distance[:, jnp.clip(distances, -reach, reach) + reach].swapaxes(0, 1)[:, :, None]

    def _buckets(self, bidirectional: bool) -> np.ndarray:
        """Maps each distance within reach to its bucket: exact when near, logarithmic when far."""
        distance = np.arange(-self.max_distance, self.max_distance + 1)
        size = len(self.table) // 2 if bidirectional else len(self.table)
        exact, far = size // 2, np.abs(distance)
        share = np.log(np.maximum(far, 1).astype(np.float32) / exact) / np.float32(
            np.log(self.max_distance / exact)
        )
        bucket = np.where(
            far < exact, far, np.minimum(exact + (share * (size - exact)).astype(int), size - 1)
        )
        return (bucket + size * (bidirectional & (distance < 0))).astype(np.int32)


class Stack(Block):
    """An encoder or a decoder.

    Attributes:
        layers: In the order in which they run.
        final_norm: Follows the last layer.
        input_scale: Multiplies the embeddings.
        positions: A `Tensor` [length, d_model], whose rows are then added to them.
        input_norm: Follows that.
        relative_bias: Is added to the scores of every layer's self-attention.
        unplaced_id: A token that gets no row of `positions`, and in a source takes up none.
        max_length: The most positions that it can take.
    """

    layers: tuple[Layer, ...]
    final_norm: Norm | None = None
    input_scale: float = static(default=1.0)
    positions: Any = None
    input_norm: Norm | None = None
    relative_bias: RelativeBias | None = None
    unplaced_id: int | None = static(default=None)
    max_length: int | None = static(default=None)

    def enter(self, embedded: Array, positions: Array, ids: Array | None) -> Array:
        """Returns the first layer's input, for `embedded` [rows, t, d_model]."""
        x = embedded if self.input_scale == 1 else embedded * self.input_scale
        if self.positions is not None:
            added = self.positions.at[positions].get(mode="clip")
            if self.unplaced_id is not None and ids is not None:
                added = jnp.where((ids == self.unplaced_id)[..., None], 0, added)
            x += added
        return normed(self.input_norm, x)

    @property
    def last_norm(self) -> Norm | None:
        """The norm that its output has just passed, if there is one."""
        return self.final_norm or self.layers[-1].feed_forward.norms.after_sum


def normed(norm: Norm | None, x: Array) -> Array:
    """Applies a norm, if there is one."""
    return x if norm is None else norm(x)


def _split_heads(x: Array, head_dim: int) -> Array:
    return x.reshape(*x.shape[:2], -1, head_dim)


def _join_heads(x: Array) -> Array:
    return x.reshape(*x.shape[:2], -1)


def _scaled(queries: Array, scale: float | None) -> Array:
    return queries * (queries.shape[-1] ** -0.5 if scale is None else scale)
