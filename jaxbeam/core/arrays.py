"""Array helpers that keep the batch axis intact, so that sharding it moves no data.

Shapes throughout the package: B examples, K beams, N results, V vocabulary, T new tokens,
P prompt tokens, rows = B × K.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Tree = TypeVar("Tree")

NO_TOKEN = -1
"""Fills unused places in tables of token ids."""


def arange(size: int, ndim: int = 1) -> Array:
    """Returns int32 0..size-1 along the last of `ndim` axes."""
    return jnp.arange(size, dtype=jnp.int32).reshape((1,) * (ndim - 1) + (size,))


def count(mask: Array, axis: int | tuple[int, ...] | None = -1) -> Array:
    """Counts true values, in int32 whatever the x64 setting."""
    return jnp.sum(mask.astype(jnp.int32), axis, dtype=jnp.int32)


def take(tree: Tree, index: Array) -> Tree:
    """Picks `index[b]` from each example: leaves [B, K, ...] and index [B, N] give [B, N, ...]."""
    pick = jax.vmap(lambda row, i: row.at[i].get(mode="clip"))
    return jax.tree.map(lambda leaf: pick(leaf, index), tree)


def where(mask: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """`jnp.where` over pytrees, with `mask` aligned to the leading axes."""

    def select(a: Array, b: Array) -> Array:
        return jnp.where(mask.reshape(mask.shape + (1,) * (a.ndim - mask.ndim)), a, b)

    return jax.tree.map(select, chosen, otherwise)


def concatenate(*trees: Tree) -> Tree:
    """Joins pytrees along the beam axis."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=1), *trees)


def repeat(x: Array, times: int, axis: int = 0) -> Array:
    """Repeats each entry along `axis`, as a broadcast."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    tiled = jnp.broadcast_to(jnp.expand_dims(x, axis + 1), (*before, size, times, *after))
    return tiled.reshape((*before, size * times, *after))


def gather(scores: Array, ids: Array) -> Array:
    """Reads scores [B, K, V] at ids [B, K, M]. `NO_TOKEN` reads an arbitrary entry."""
    return jnp.take_along_axis(scores, ids, axis=-1, mode="clip")


def scatter(
    scores: Array, ids: Array, values: Array | float, op: Literal["set", "add", "max"] = "set"
) -> Array:
    """Updates scores [B, K, V] at ids [B or 1, K or 1, M], skipping `NO_TOKEN`."""
    shape = (*scores.shape[:2], ids.shape[-1])
    ids = jnp.broadcast_to(jnp.where(ids < 0, scores.shape[-1], ids), shape)
    values = jnp.broadcast_to(jnp.asarray(values, scores.dtype), shape)
    update = jax.vmap(jax.vmap(lambda row, i, v: getattr(row.at[i], op)(v, mode="drop")))
    return update(scores, ids, values)


def highest(x: Array, k: int) -> tuple[Array, Array]:
    """`lax.top_k` along the rows of x [B, M]. Ties go to the lower index."""
    mesh = jax.typeof(x).sharding.mesh
    if mesh.size <= 1 or mesh.are_all_axes_manual:
        return lax.top_k(x, k)
    # XLA would gather every device's rows for top_k, but sorts them where they are.
    negated, index = lax.sort_key_val(-x, jnp.broadcast_to(arange(x.shape[1], 2), x.shape))
    return -negated[:, :k], index[:, :k]


def while_loop(
    keep_going: Callable[[Tree], Any], body: Callable[[Tree], Tree], start: Tree, *, like: Any
) -> Tree:
    """`lax.while_loop` that also works in `shard_map`, where `like` varies between devices.

    There a carry must vary from the start. The select below says so, and XLA removes it.
    """
    marker = jnp.bool_(True)
    for leaf in jax.tree.leaves(like):
        marker &= jnp.zeros_like(leaf, jnp.bool_, shape=())
    return lax.while_loop(keep_going, body, jax.tree.map(lambda x: jnp.where(marker, x, x), start))
