"""A whole cache as one node: any pytree of arrays and nodes, with the arrays' batch axes."""

import itertools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.cache.node import SHARED, CacheNode, is_node
from jaxbeam.core.arrays import as_arrays, put_places, repeat, take, take_places
from jaxbeam.core.pytree import static


class Cache(CacheNode):
    """A model's cache. It passes each request on to the nodes in it, and handles arrays itself.

    Attributes:
        value: The cache as the model knows it.
        axes: For each array or node in it: its batch axis, `SHARED`, or None if it has none.
        is_fixed: For each of them, if this is known: no step changes it, so it is never reordered.
    """

    value: Any
    axes: tuple[Any, ...] = static()
    is_fixed: tuple[bool, ...] = static(default=())

    @classmethod
    def of(cls, value: Any, axes: Any, batch: int) -> Self:
        """Wraps `value`. `axes` is a prefix tree of it, like `jax.vmap`'s `in_axes`."""
        value, spread = as_arrays(value), []
        try:
            jax.tree.map(
                lambda axis, part: spread.extend([axis] * len(_parts(part))),
                axes,
                value,
                is_leaf=lambda axis: axis is None,
            )
        except ValueError as error:
            raise ValueError(f"cache_axes must be a prefix tree of the cache: {error}") from None
        pairs = zip(jax.tree.leaves_with_path(value, is_leaf=is_node), spread, strict=True)
        return cls(value, tuple(_checked_axis(*leaf, axis, batch) for leaf, axis in pairs))

    @property
    def mixes_lengths(self) -> bool:  # type: ignore[override]
        return all(is_node(part) and part.mixes_lengths for part in _parts(self.value))

    def reserve(self, tokens: int) -> Self:
        return self._map(lambda node: node.reserve(tokens))

    def expand(self, num_beams: int, steps: int) -> Self:
        return self._tile(num_beams)._map(lambda node: node.expand(num_beams, steps))

    def expand_apart(self, num_beams: int, steps: int) -> Self:
        return self._tile(num_beams)._map(lambda node: node.expand_apart(num_beams, steps))

    def reorder(self, parents: Array) -> Self:
        def follow(axis: Any, x: Array) -> Array:
            if axis is SHARED:
                return x
            rows_first = jnp.moveaxis(x, axis, 0)
            moved = take(rows_first.reshape(parents.shape + rows_first.shape[1:]), parents)
            return jnp.moveaxis(moved.reshape(rows_first.shape), 0, axis)

        pairs = itertools.zip_longest(self.axes, self.is_fixed)
        moving = self.replace(axes=tuple(None if is_fixed else axis for axis, is_fixed in pairs))
        return self.replace(value=moving._map(lambda node: node.reorder(parents), follow).value)

    def take(self, places: Array, batch: int) -> Self:
        return self._map(
            lambda node: node.take(places, batch),
            lambda axis, x: take_places(x, places, batch, _as_index(axis)),
        )

    def insert(self, places: Array, other: Self, batch: int) -> Self:
        return self._map(
            lambda node, new: node.insert(places, new, batch),
            lambda axis, x, new: put_places(x, places, new, batch, _as_index(axis)),
            other,
        )

    def release(self, examples: Array) -> Self:
        return self._map(lambda node: node.release(examples))

    def has_room_for(self, other: Self) -> Array:
        pairs = zip(_parts(self.value), _parts(other.value), strict=True)
        return jnp.all(jnp.array([x.has_room_for(new) for x, new in pairs if is_node(x)]))

    def is_per_example(self) -> bool:
        pairs = zip(_parts(self.value), self.axes, strict=True)
        return all(x.is_per_example() if is_node(x) else axis is not None for x, axis in pairs)

    def can_grow(self) -> bool:
        return bool(self._growing())

    def has_room(self) -> Array | bool:
        room: Array | bool = True
        for node in self._growing():
            room &= node.has_room()
        return room

    def grow(self, factor: float) -> Self:
        return self._map(lambda node: node.grow(factor))

    def grow_fully(self) -> Self:
        """Returns the cache with all the room that it could need."""
        return self.grow(2**31)

    def _growing(self) -> list[CacheNode]:
        return [part for part in _parts(self.value) if is_node(part) and part.can_grow()]

    def _tile(self, num_beams: int) -> Self:
        return self._map(
            lambda node: node, lambda axis, x: x if axis is SHARED else repeat(x, num_beams, axis)
        )

    def _map(
        self,
        on_node: Callable[..., CacheNode],
        on_array: Callable[..., Array] = lambda axis, x: x,
        *others: Self,
    ) -> Self:
        """Maps over nodes, and over the arrays that have a batch axis."""
        parts, structure = jax.tree.flatten(self.value, is_leaf=is_node)
        mapped = [
            on_node(x, *rest) if is_node(x) else x if axis is None else on_array(axis, x, *rest)
            for axis, x, *rest in zip(
                self.axes, parts, *(_parts(other.value) for other in others), strict=True
            )
        ]
        return self.replace(value=jax.tree.unflatten(structure, mapped))


def probe_axes(cache: Any, cache_of_larger_batch: Any) -> Any:
    """Finds each leaf's batch axis by comparing the shapes at two batch sizes."""

    def axis(path: Any, small: Any, large: Any) -> int | None:
        if is_node(small):
            return None
        pairs = enumerate(zip(small.shape, large.shape, strict=True))
        changed = [index for index, (a, b) in pairs if a != b]
        name = jax.tree_util.keystr(path)
        if len(changed) > 1:
            raise ValueError(f"cache{name} has several axes that grow with the batch: {changed}.")
        if changed and large.shape[changed[0]] != small.shape[changed[0]] + 1:
            raise ValueError(
                f"cache{name} folds the batch into its axis {changed[0]}. Store it with one axis "
                "for the batch alone."
            )
        return changed[0] if changed else None

    return jax.tree.map_with_path(axis, cache, cache_of_larger_batch, is_leaf=is_node)


def _parts(value: Any) -> list[Any]:
    return jax.tree.leaves(value, is_leaf=is_node)


def _as_index(axis: Any) -> int:
    return 0 if axis is SHARED else axis


def _checked_axis(path: Any, leaf: Any, axis: Any, batch: int) -> Any:
    if axis is None or is_node(leaf) or not leaf.ndim:
        return None
    index = _as_index(axis)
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
    return SHARED if axis is SHARED else index % leaf.ndim
