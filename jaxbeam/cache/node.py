"""What the search and the engine ask of a cache."""

import enum
from typing import Any, ClassVar, Self

import jax
from jax import Array

from jaxbeam.core.arrays import put_places, repeat, take_places
from jaxbeam.core.pytree import PyTree


class _Marker(enum.Enum):
    SHARED = "shared"


SHARED = _Marker.SHARED
"""In `cache_axes`: a leaf [B, ...] that an example's beams share. Never tiled or reordered."""


class CacheNode(PyTree):
    """A part of a cache that follows its beams in its own way. By default, beams share it.

    Every method has a default. To let the engine move examples in and out cheaply, set
    `batch_axis`, or define `take`, `insert` and `is_per_example`. Otherwise it gives each example a
    node of its own, under `vmap`.
    """

    batch_axis: ClassVar[Any] = None
    """The axis along which every leaf has the same number of rows for each example, if one does."""
    mixes_lengths: ClassVar[bool] = False
    """`insert` may pad a smaller node with zeros, such as one made from a narrower source."""

    def reserve(self, tokens: int) -> Self:
        """Returns the node with room for a prompt of this many tokens."""
        return self

    def expand(self, num_beams: int, steps: int) -> Self:
        """Returns the state of B examples as that of B × K beams, for at most `steps` steps."""
        return self

    def expand_apart(self, num_beams: int, steps: int) -> Self:
        """Returns what `expand` does, for beams that will never be reordered, such as samples."""
        return self.expand(num_beams, steps)

    def reorder(self, parents: Array) -> Self:
        """Returns the node in which each beam continues the beam `parents` [B, K]."""
        return self

    def take(self, places: Array, batch: int) -> Self:
        """Returns a node of the examples at `places` [M], out of this node's `batch`."""
        if self.batch_axis is None:
            raise ValueError(
                f"The cache's {type(self).__name__} cannot be split into examples. Set its "
                "batch_axis, or define its take method."
            )
        return jax.tree.map(lambda x: take_places(x, places, batch, self.batch_axis), self)

    def insert(self, places: Array, other: Self, batch: int) -> Self:
        """Returns the node with the examples of `other` at `places` [M].

        A place past `batch` is skipped. `other` is new, so it is smaller if this node has grown.
        """
        while not self.mixes_lengths and other.can_grow() and self._room() != other._room():
            other = other.grow(2)  # as the engine has grown this one
        if not self.mixes_lengths and self._room() != other._room():
            raise ValueError(
                f"{type(self).__name__} has leaves {self._room()} for running examples, but "
                f"{other._room()} for new ones. Define its insert method."
            )
        leaves, structure = jax.tree.flatten(self)
        pairs = zip(leaves, jax.tree.leaves(other), strict=True)
        written = [put_places(old, places, new, batch, self.batch_axis) for old, new in pairs]
        return jax.tree.unflatten(structure, written)

    def release(self, examples: Array) -> Self:
        """Returns the node after `examples` [B] have ended. Others may now have their room."""
        return self

    def has_room_for(self, other: Self) -> Array | bool:
        """Returns whether `insert` can take `other` without the node growing first."""
        return True

    def is_per_example(self) -> bool:
        """Returns whether `take` and `insert` work: examples share nothing, not even an index."""
        return self.batch_axis is not None

    def can_grow(self) -> bool:
        """Returns whether the node may run out of room, taking one token at a time."""
        return False

    def has_room(self) -> Array | bool:
        """Returns whether each example [B] can take another step before the node must grow."""
        return True

    def grow(self, factor: float) -> Self:
        """Returns the same content with about `factor` times the room, or all it could need."""
        return self

    def _room(self) -> list[tuple[int, ...]]:
        return [x.shape[self.batch_axis + 1 :] for x in jax.tree.leaves(self)]


class PerRow(CacheNode):
    """Inputs that are the same for an example's beams: tiled once, and never reordered."""

    batch_axis = 0

    value: Any

    def expand(self, num_beams: int, steps: int) -> Self:
        return jax.tree.map(lambda x: repeat(x, num_beams), self)


def is_node(value: Any) -> bool:
    """The `is_leaf` that stops at cache nodes."""
    return isinstance(value, CacheNode)
