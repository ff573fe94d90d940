"""Reads sequences piece by piece, so that one program serves every length and skips the padding."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

Carry = TypeVar("Carry")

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


class Pieces(NamedTuple):
    """How to go through sequences [B, width]: as far as `used`, or all at once if that is None."""

    batch: int
    width: int
    used: Array | None

    def fold(self, step: Callable[[Piece, Carry], Carry], carry: Carry) -> Carry:
        """Calls `step` on each piece in turn."""
        size = max(16, _LEAST_ROWS >> (self.batch.bit_length() - 1), self.width // 16)
        if self.used is None or size >= self.width or self.width % size:
            return step(Piece(0, self.width), carry)
        count = (self.used + size - 1) // size
        return lax.fori_loop(0, count, lambda index, x: step(Piece(index * size, size), x), carry)

    def map(self, fn: Callable[[Piece], Array], features: int) -> Array:
        """Returns [B, width, features], of which `fn` gives each piece. Unused ones are zero."""

        def write(piece: Piece, whole: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, fn(piece), piece.start, axis=1)

        return self.fold(write, jnp.zeros((self.batch, self.width, features), jnp.float32))
