"""Reads sequences piece by piece, so that one program serves every length and skips the padding."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.core.pytree import PyTree, static

Tree = TypeVar("Tree")

_LEAST_ROWS = 32  # Fewer would spend most of their time waiting for the weights.


class Piece(NamedTuple):
    """Some consecutive positions of every sequence."""

    start: Any
    size: int

    def of(self, x: Array, axis: int = 1) -> Array:
        """Returns this part of `x`."""
        return (
            x
            if self.size == x.shape[axis]
            else lax.dynamic_slice_in_dim(x, self.start, self.size, axis)
        )


class Pieces(PyTree):
    """How to go through sequences of `width` positions: `size` at a time, as far as `used`.

    If that is None it is the width, and the loop has a gradient. Where `size` does not divide the
    width, the last piece overlaps the one before it.
    """

    width: int = static()
    size: int = static()
    used: Array | None = None

    @classmethod
    def of_at_most(cls, width: int, size: int) -> Self:
        """Returns the fewest pieces of at most this `size` that cover the whole width."""
        return cls(width, math.ceil(width / math.ceil(width / size)))

    @classmethod
    def skipping_padding(cls, batch: int, width: int, used: Array) -> Self:
        """Returns pieces that do not overlap, and are small beside the width."""
        size = max(16, _LEAST_ROWS >> (batch.bit_length() - 1), width // 16)
        return cls(width, width if width % size else size, used)

    def fold(self, step: Callable[[Piece, Tree], Tree], carry: Tree, first: Any = 0) -> Tree:
        """Calls `step` on each piece in turn, from the one with the index `first`."""
        if self.size == self.width:
            return step(Piece(0, self.width), carry)

        def call(index: Array, carry: Tree) -> Tree:
            start = jnp.minimum(index * self.size, self.width - self.size).astype(jnp.int32)
            return step(Piece(start, self.size), carry)

        used = self.width if self.used is None else self.used
        return lax.fori_loop(first, (used + self.size - 1) // self.size, call, carry)

    def map(self, fn: Callable[[Piece], Array], like: Array, features: int) -> Array:
        """Returns [B, width, features], of which `fn` gives each piece.

        Unused pieces repeat a column of `like` [B, width, M]. If they were zeros, XLA would make
        every layer's array at the very start, and hold them all.
        """
        if self.size == self.width:
            return fn(Piece(0, self.width))

        def write(piece: Piece, whole: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, fn(piece), piece.start, axis=1)

        return self.fold(write, jnp.broadcast_to(like[..., :1], (*like.shape[:2], features)))
