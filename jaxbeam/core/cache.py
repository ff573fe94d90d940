"""Cache layout: how a model's state follows its beams, without knowing what it holds.

`axes` is a prefix tree of the cache, like `jax.vmap`'s `in_axes`: each leaf's batch axis, `None`
where it has none, or `SHARED`. Scalars need no entry, and a `CacheNode` looks after itself.
"""

import enum
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.core.arrays import repeat, take
from jaxbeam.core.pytree import PyTree


class _Marker(enum.Enum):
    SHARED = "shared"


SHARED = _Marker.SHARED
"""In `cache_axes`: a leaf [B, ...] that an example's beams share. Never tiled or reordered."""


class CacheNode(PyTree):
    """A part of a cache that follows its beams in its own way. By default, beams share it."""

    def expand(self, num_beams: int, steps: int) -> Self:
        """Turns the state of B examples into that of B × K beams, for at most `steps` steps."""
        return self

    def expand_apart(self, num_beams: int, steps: int) -> Self:
        """`expand`, for beams that will never be reordered, such as samples."""
        return self.expand(num_beams, steps)

    def reorder(self, parents: Array) -> Self:
        """Makes each beam continue from the beam `parents` [B, K] of its example."""
        return self

    def has_room(self) -> Array | bool:
        """Says whether each example [B] can take another step before the node must grow."""
        return True

    def can_grow(self) -> bool:
        """Says whether the node may run out of room, taking one token at a time."""
        return False

    def grow(self, factor: float) -> Self:
        """Returns the same content with about `factor` times the room, or all it could need."""
        return self


def is_node(value: Any) -> bool:
    """The `is_leaf` that stops at cache nodes."""
    return isinstance(value, CacheNode)


def map_nodes(fn: Callable[[Any], Any], cache: Any) -> Any:
    """Applies `fn` to each `CacheNode` and leaves the rest alone."""
    return jax.tree.map(lambda x: fn(x) if is_node(x) else x, cache, is_leaf=is_node)


def nodes(cache: Any) -> list[CacheNode]:
    """Lists the cache's nodes."""
    return [x for x in jax.tree.leaves(cache, is_leaf=is_node) if is_node(x)]


def leaf_axes(cache: Any, axes: Any, batch: int) -> tuple[int | None, ...]:
    """Spells `axes` out for each leaf, as its batch axis or None, and checks it."""
    spread: list[Any] = []
    try:
        jax.tree.map(
            lambda axis, part: spread.extend([axis] * len(jax.tree.leaves(part, is_leaf=is_node))),
            axes,
            cache,
            is_leaf=lambda axis: axis is None,
        )
    except ValueError as error:
        raise ValueError(f"cache_axes must be a prefix tree of the cache: {error}") from None
    leaves = jax.tree.leaves_with_path(cache, is_leaf=is_node)
    return tuple(
        _checked_axis(*leaf, axis, batch) for leaf, axis in zip(leaves, spread, strict=True)
    )


def _checked_axis(path: Any, leaf: Any, axis: Any, batch: int) -> int | None:
    if axis is None or is_node(leaf) or not leaf.ndim:
        return None
    index = 0 if axis is SHARED else axis
    if (
        not isinstance(index, int)
        or not -leaf.ndim <= index < leaf.ndim
        or leaf.shape[index] != batch
    ):
        raise ValueError(
            f"cache{jax.tree_util.keystr(path)} has shape {leaf.shape}, but axis {index!r} should "
            f"have size {batch}, the batch. Give the leaf's batch axis in cache_axes, or None if "
            "it has none."
        )
    return None if axis is SHARED else index % leaf.ndim


def probe_axes(cache: Any, cache_of_larger_batch: Any) -> Any:
    """Finds each leaf's batch axis by comparing the shapes at two batch sizes."""

    def axis(path: Any, small: Any, large: Any) -> int | None:
        if is_node(small):
            return None
        pairs = enumerate(zip(small.shape, large.shape, strict=True))
        changed = [index for index, (a, b) in pairs if a != b]
        if len(changed) > 1:
            name = jax.tree_util.keystr(path)
            raise ValueError(f"cache{name} has several axes that grow with the batch: {changed}.")
        return changed[0] if changed else None

    return jax.tree.map_with_path(axis, cache, cache_of_larger_batch, is_leaf=is_node)


def expand(
    cache: Any, axes: tuple[int | None, ...], num_beams: int, steps: int, apart: bool = False
) -> Any:
    """Gives each example's state to each of its beams. With `apart`, they are never reordered."""
    cache = _map_batched(lambda leaf, axis: repeat(leaf, num_beams, axis), cache, axes)
    return map_nodes(
        lambda node: (node.expand_apart if apart else node.expand)(num_beams, steps), cache
    )


def reorder(cache: Any, axes: tuple[int | None, ...], parents: Array) -> Any:
    """Gives each beam the state of its parent; `parents` is [B, K]."""

    def follow(leaf: Array, axis: int) -> Array:
        rows_first = jnp.moveaxis(leaf, axis, 0)
        moved = take(rows_first.reshape(parents.shape + rows_first.shape[1:]), parents)
        return jnp.moveaxis(moved.reshape(rows_first.shape), 0, axis)

    return map_nodes(lambda node: node.reorder(parents), _map_batched(follow, cache, axes))


def can_grow(cache: Any) -> bool:
    """Says whether any node may yet run out of room."""
    return any(node.can_grow() for node in nodes(cache))


def grow(cache: Any, factor: float) -> Any:
    """Gives every node more room."""
    return map_nodes(lambda node: node.grow(factor), cache)


def grow_fully(cache: Any) -> Any:
    """Gives every node all the room it could need."""
    return grow(cache, 2**31)


def _map_batched(
    fn: Callable[[Array, int], Array], cache: Any, axes: tuple[int | None, ...]
) -> Any:
    leaves, structure = jax.tree.flatten(cache, is_leaf=is_node)
    pairs = zip(leaves, axes, strict=True)
    return jax.tree.unflatten(
        structure, [leaf if axis is None else fn(leaf, axis) for leaf, axis in pairs]
    )
