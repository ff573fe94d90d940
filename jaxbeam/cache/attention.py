"""Attention in which an example's beams share one set of keys."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbeam.core.arrays import arange

HIDDEN = float(np.finfo(np.float32).min)
"""The score of a key that is not seen. It is finite, so that seeing none gives no NaN."""

MOST_QUERIES = 256


def attend(
    queries: Array,
    keys: Array,
    values: Array,
    visible: Array | None,
    bias: Array | None = None,
    soft_cap: float | None = None,
    most_queries: int = MOST_QUERIES,
    transposed_keys: bool = False,
) -> tuple[Array, Array]:
    """Attends with the beams on the query axis, which makes it one matrix product per head.

    Args:
        queries: [rows, t, H, D], already scaled.
        keys: [B, G, S, D]. Each of the G key heads serves H / G query heads.
        values: [B, G, S, D].
        visible: Boolean; broadcasts to [B, H, K, t, S]. With None, every key is.
        bias: Added to the scores; broadcasts likewise.
        soft_cap: Bounds the scores before that, as `capped` does.
        most_queries: With a larger t it attends in pieces, so that memory grows linearly.
        transposed_keys: The keys are [B, G, D, S], which is faster for few queries and many keys.

    Returns:
        The output [rows, t, H, D], and the first head's weights, [rows, t, S].
    """
    rows, steps, heads, head_dim = queries.shape
    if steps > most_queries:
        keys = keys.swapaxes(2, 3) if transposed_keys else keys
        return _attend_in_pieces(queries, keys, values, visible, bias, soft_cap)
    batch, groups, slots, _ = values.shape
    by_head = queries.reshape(batch, -1, heads, head_dim).swapaxes(1, 2)
    equation = "bgqd,bgds->bgqs" if transposed_keys else "bgqd,bgsd->bgqs"
    scores = product(equation, by_head.reshape(batch, groups, -1, head_dim), keys)
    scores = capped(scores, soft_cap).reshape(batch, heads, -1, steps, slots)
    if bias is not None:
        scores += bias.astype(jnp.float32)
    weights = jax.nn.softmax(scores if visible is None else jnp.where(visible, scores, HIDDEN))
    mixed = product("bgqs,bgsd->bgqd", weights.reshape(batch, groups, -1, slots), values)
    output = mixed.reshape(batch, heads, -1, head_dim).swapaxes(1, 2).reshape(queries.shape)
    return output.astype(queries.dtype), weights[:, 0].reshape(rows, steps, slots)


def capped(x: Array, cap: float | None) -> Array:
    """Returns cap × tanh(x / cap), or `x` if there is no cap."""
    return x if cap is None else cap * jnp.tanh(x / cap)


def with_nan_in_keys(keys: Array, values: Array) -> tuple[Array, Array]:
    """Moves whatever is not finite from the values to the keys, before they are stored.

    Other beams multiply a value by 0, which does not hide a NaN. They mask keys outright.
    """
    is_sound = jnp.isfinite(values)
    return jnp.where(is_sound, keys, jnp.nan), jnp.where(is_sound, values, 0)


def rotate(x: Array, positions: Array, frequencies: np.ndarray) -> Array:
    """Applies rotary positions [rows, t] to x [rows, t, H, D], pairing its two halves."""
    angles = positions[..., None, None].astype(jnp.float32) * frequencies[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(x.dtype)


def rotary_frequencies(head_dim: int, base: float) -> np.ndarray:
    """Returns the [head_dim / 2] angular frequencies of rotary positions."""
    return 1 / np.float32(base) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)


@functools.partial(jax.jit, static_argnums=0)
def product(equation: str, x: Array, stored: Array) -> Array:
    """A matrix product in the dtype of `stored`, summed in float32.

    A float32 one is exact, unless `jax.default_matmul_precision` has been set to something else.
    """
    multiply = functools.partial(jnp.einsum, equation, preferred_element_type=jnp.float32)
    if stored.dtype != jnp.float32:
        return multiply(x.astype(stored.dtype), stored)
    # GPUs and TPUs round float32 operands unless told not to. A CPU never does, and asking for
    # precision there selects a ten times slower kernel for a single row.
    precision = jax.config.jax_default_matmul_precision or "highest"  # type: ignore[attr-defined]
    as_asked = functools.partial(multiply, precision=precision)
    return lax.platform_dependent(x.astype(jnp.float32), stored, cpu=multiply, default=as_asked)


def _attend_in_pieces(
    queries: Array,
    keys: Array,
    values: Array,
    visible: Array | None,
    bias: Array | None,
    soft_cap: float | None,
) -> tuple[Array, Array]:
    steps = queries.shape[1]
    pieces = -(-steps // MOST_QUERIES)
    size = -(-steps // pieces)

    def piece(index: Array) -> tuple[Array, Array]:
        def cut(x: Any, axis: int) -> Any:
            return x if x is None or x.shape[axis] == 1 else jnp.take(x, index, axis, mode="clip")

        return attend(cut(queries, 1), keys, values, cut(visible, 3), cut(bias, 3), soft_cap)

    def join(parts: Array) -> Array:
        return parts.swapaxes(0, 1).reshape(parts.shape[1], -1, *parts.shape[3:])[:, :steps]

    output, weights = lax.map(piece, arange(pieces * size).reshape(pieces, size))
    return join(output), join(weights)
