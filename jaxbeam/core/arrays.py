"""Array helpers that keep the batch axis intact, so that sharding it moves no data.

Shapes throughout the package: B examples, K beams, rows = B × K, N results, V vocabulary,
P prompt tokens, T new tokens, t tokens in one call of a model, E EOS ids, C sequences of up to
L tokens, S keys, H query heads, G key heads, D a head's size, and M any other count.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbeam.core.platforms import by_platform
from jaxbeam.core.rewriting import rewritten

Tree = TypeVar("Tree")
Function = TypeVar("Function", bound=Callable[..., Any])

NO_TOKEN = -1
"""Fills unused places in tables of token ids."""

# On a GPU, this many ids are compared with every entry, and this many entries with each other.
_FEW_IDS, FEW_ENTRIES = 16, 128


def arange(size: int, ndim: int = 1) -> Array:
    """Returns int32 0..size-1 along the last of `ndim` axes."""
    return jnp.arange(size, dtype=jnp.int32).reshape((1,) * (ndim - 1) + (size,))


def as_arrays(tree: Tree) -> Tree:
    """Gives every leaf a fixed dtype, so that a loop over them is traced once."""

    def fixed(x: Any) -> Array:
        x = x if isinstance(x, jax.Array) else jnp.asarray(x)
        return x.astype(x.dtype) if jax.typeof(x).weak_type else x

    return jax.tree.map(fixed, tree)


def is_debugging() -> bool:
    """Says whether `jit` is off, as under `loop="python"`."""
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


def always_jit(fn: Function, **options: Any) -> Function:
    """`jax.jit`, even under `loop="python"`, for array code that calls nothing of a user's.

    A step calls such helpers dozens of times. They are then traced, or compiled, once per shape.
    """
    jitted = jax.jit(fn, inline=True, **options)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        with jax.disable_jit(False) if is_debugging() else contextlib.nullcontext():
            return jitted(*args, **kwargs)

    return call  # type: ignore[return-value]


def array_module(*arrays: Any) -> Any:
    """Returns NumPy unless one of `arrays` is JAX's: on the host, nothing has to compile."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def with_batch(setting: Any, batch: int, ndim: int) -> Any:
    """Repeats a setting of `ndim` axes to [B, ...], and returns any other as it is."""
    if setting.ndim != ndim:
        return setting
    if batch == 1:
        return setting[None]
    return array_module(setting).broadcast_to(setting, (batch, *setting.shape))


def with_rows(setting: Array, ndim: int) -> Array:
    """Returns a setting of `ndim` axes as [1, ...], and one with a row per example as it is."""
    return jnp.asarray(setting)[None] if jnp.ndim(setting) == ndim else jnp.asarray(setting)


def count(mask: Array, axis: int | tuple[int, ...] | None = -1) -> Array:
    """Counts true values, in int32 whatever the x64 setting."""
    return jnp.sum(mask.astype(jnp.int32), axis, dtype=jnp.int32)


@always_jit
def take(tree: Tree, index: Array) -> Tree:
    """Picks `index[b]` from each example: leaves [B, K, ...] and index [B, N] give [B, N, ...]."""
    pick = jax.vmap(lambda row, i: row.at[i].get(mode="clip", wrap_negative_indices=False))
    return jax.tree.map(lambda leaf: pick(leaf, index), tree)


@jax.custom_jvp
def take_together(arrays: list[Array], index: Array) -> list[Array]:
    """`take` for arrays [B, K] of 32 bits. It compiles and runs as one kernel, not as one each."""
    bits = take(jnp.stack([lax.bitcast_convert_type(x, jnp.int32) for x in arrays], -1), index)
    return [lax.bitcast_convert_type(bits[..., i], x.dtype) for i, x in enumerate(arrays)]


@take_together.defjvp
def _take_tangents(primals: Any, tangents: Any) -> tuple[list[Array], list[Any]]:
    """Without this, every derivative through the bits would silently be zero."""
    index = primals[1]
    return take_together(*primals), [
        np.zeros(index.shape, x.dtype) if x.dtype == jax.dtypes.float0 else take(x, index)
        for x in tangents[0]
    ]


@always_jit
def where(mask: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """`jnp.where` over pytrees, with `mask` aligned to the leading axes."""

    def select(a: Array, b: Array) -> Array:
        return jnp.where(mask.reshape(mask.shape + (1,) * (a.ndim - mask.ndim)), a, b)

    return jax.tree.map(select, chosen, otherwise)


def concatenate(*trees: Tree) -> Tree:
    """Joins pytrees along the beam axis."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=1), *trees)


def resize(x: Any, size: int, axis: int = -1) -> Any:
    """Cuts an axis to `size`, or pads it at its end with zeros."""
    shape = list(x.shape)
    if shape[axis] >= size:
        return x if shape[axis] == size else x[(slice(None),) * (axis % x.ndim) + (slice(size),)]
    shape[axis] = size - shape[axis]
    xp = array_module(x)
    return xp.concatenate([x, xp.zeros_like(x, shape=shape)], axis)


def take_places(x: Array, places: Array, batch: int, axis: int = 0) -> Array:
    """Picks the examples at `places` [M] out of `batch`. Each may have several rows of `axis`."""
    return jnp.take(x, _rows_at(places, x.shape[axis] // batch), axis, mode="clip")


def put_places(x: Array, places: Array, new: Array, batch: int, axis: int = 0) -> Array:
    """Writes the examples of `new` to `places` [M], skipping places past `batch`.

    Where `new` is smaller than `x` along another axis, the rest is filled with zeros.
    """
    index: list[Any] = [slice(size) for size in new.shape]
    index[axis] = _rows_at(places, x.shape[axis] // batch)
    if any(a != b for i, (a, b) in enumerate(zip(x.shape, new.shape, strict=True)) if i != axis):
        # Cheaper than padding `new` into a large temporary.
        x = x.at[(slice(None),) * axis + (index[axis],)].set(jnp.zeros((), x.dtype), mode="drop")
    return x.at[tuple(index)].set(new, mode="drop")


def _rows_at(places: Array, rows_each: int) -> Array:
    return (places[:, None] * rows_each + arange(rows_each, 2)).reshape(-1)


def repeat(x: Array, times: int, axis: int = 0) -> Array:
    """Repeats each entry along `axis`, as a broadcast."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    tiled = jnp.broadcast_to(jnp.expand_dims(x, axis + 1), (*before, size, times, *after))
    return tiled.reshape((*before, size * times, *after))


@always_jit
def gather(scores: Array, ids: Array) -> Array:
    """Reads scores [B, K, V] at ids [B, K, M]. `NO_TOKEN` reads an arbitrary entry."""
    return jnp.take_along_axis(scores, ids, axis=-1, mode="clip")


@functools.partial(always_jit, static_argnames="op")
def scatter(
    scores: Array, ids: Array, values: Array | float, op: Literal["set", "add", "max"] = "set"
) -> Array:
    """Updates scores [B, K, V] at ids [B or 1, K or 1, M], skipping `NO_TOKEN`."""
    shape = (*scores.shape[:2], ids.shape[-1])
    ids = jnp.broadcast_to(ids, shape)
    values = jnp.broadcast_to(jnp.asarray(values, scores.dtype), shape)

    @jax.vmap
    @jax.vmap
    def update(row: Array, ids: Array, values: Array) -> Array:
        return getattr(row.at[ids], op)(values, mode="drop", wrap_negative_indices=False)

    if op != "set" or not 0 < shape[-1] <= _FEW_IDS:
        return update(scores, ids, values)
    return by_platform(scores, ids, values, gpu=_set_by_comparing, other=update)


def _set_by_comparing(scores: Array, ids: Array, values: Array) -> Array:
    columns = lax.broadcasted_iota(ids.dtype, scores.shape, 2)
    for pair in zip(jnp.unstack(ids, axis=2), jnp.unstack(values, axis=2), strict=True):
        wanted, value = (lax.broadcast_in_dim(x, scores.shape, (0, 1)) for x in pair)
        scores = lax.select(lax.eq(columns, wanted), value, scores)
    return scores


@functools.partial(always_jit, static_argnames="k")
def highest(x: Array, k: int) -> tuple[Array, Array]:
    """`lax.top_k` along the rows of x [B, M], which has no NaN. Ties go to the lower index."""
    mesh = jax.typeof(x).sharding.mesh

    def by_library(x: Array) -> tuple[Array, Array]:
        if mesh.size <= 1 or mesh.are_all_axes_manual:
            return tuple(lax.top_k(x, k))  # type: ignore[return-value]
        # XLA would gather every device's rows for top_k, but sorts them where they are.
        negated, index = lax.sort_key_val(-x, jnp.broadcast_to(arange(x.shape[1], 2), x.shape))
        return -negated[:, :k], index[:, :k]

    def by_comparing(x: Array) -> tuple[Array, Array]:
        index = lax.argmax(x, 1, jnp.int32)[:, None] if k == 1 else _first_by_rank(x, k)
        return take(x, index), index

    if k > 1 and x.shape[1] > FEW_ENTRIES:
        return by_library(x)
    return by_platform(x, gpu=by_comparing, other=by_library)


def _first_by_rank(x: Array, k: int) -> Array:
    """An entry's rank is the number of those that come before it."""
    own, other, places = x[:, :, None], x[:, None], arange(x.shape[1], 3)
    ranks = count(jnp.where(places < places.mT, other >= own, other > own))
    return jnp.where(ranks[:, None] == arange(k, 3).mT, places, 0).max(2)


def while_loop(
    keep_going: Callable[[Tree], Any],
    body: Callable[[Tree], Tree],
    start: Tree,
    *,
    like: Any,
    inputs: Any = None,
) -> Tree:
    """`lax.while_loop` that also works in `shard_map`, and does not repeat work on its `inputs`.

    If `inputs` are given, the body is `rewritten`, with those leaves of `start` marked.
    """
    known = set(map(id, jax.tree.leaves(inputs)))
    is_input = [id(x) in known for x in jax.tree.leaves(start)]
    start = varying_like(start, like)
    if inputs is not None and not is_debugging():
        body = rewritten(body, start, is_input)
    return lax.while_loop(keep_going, body, start)


def varying_like(start: Tree, like: Any) -> Tree:
    """Returns a loop's first carry in a form that `shard_map` accepts.

    There JAX refuses a carry that is the same on all devices at first and differs after a step. A
    select that changes no value marks every leaf as differing wherever a leaf of `like` does.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return start
    marker = jnp.bool_(True)
    for leaf in jax.tree.leaves(like):
        marker &= jnp.zeros_like(leaf, jnp.bool_, shape=())
    return jax.tree.map(lambda x: jnp.where(marker, x, x), start)
