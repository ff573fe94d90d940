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
        return x if self.size == x.shape[axis] else lax.dynamic_slice_in_dim(x, self.start, self.size, axis)


class Pieces(NamedTuple):
    """How to go through sequences [B, width]: as far as `used`, or all at once if that is None."""

    batch: int
    width: int
    used: Array | None

    def fold(self, step: Callable[[Piece, Carry], Carry], carry: Carry, hurry: bool = False) -> Carry:
        """Calls `step` on each piece in turn.

        With `hurry`, a long sequence goes in larger pieces first, and `step` is compiled twice.
        """
        size = max(_LEAST_ROWS // min(self.batch, 2), self.width // 16)
        if self.used is None or size >= self.width or self.width % size:
            return step(Piece(0, self.width), carry)

        def go(size: int, least: int, state: tuple[Array, Carry]) -> tuple[Array, Carry]:
            return lax.while_loop(
                lambda state: state[0] + least <= self.used,
                lambda state: (state[0] + size, step(Piece(state[0], size), state[1])),
                state,
            )

        state = (jnp.int32(0), carry)
        if hurry and self.batch * size < 4 * _LEAST_ROWS and 8 * size <= self.width:
            state = go(4 * size, 3 * size + 1, state)
        return go(size, 1, state)[1]

    def map(self, fn: Callable[[Piece], Array], features: int) -> Array:
        """Returns [B, width, features], of which `fn` gives each piece. Unused ones are zero."""

        def write(piece: Piece, whole: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, fn(piece), piece.start, axis=1)

        return self.fold(write, jnp.zeros((self.batch, self.width, features), jnp.float32))
