"""The order in which an encoder goes through a batch, so that padding costs next to nothing."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxbeam.core.arrays import arange, count
from jaxbeam.core.model import Tokens
from jaxbeam.core.pytree import PyTree
from jaxbeam.models.pieces import Pieces

_ENOUGH_ROWS = 256


class Layout(PyTree):
    """Attention takes a batch as [B, S, ...]. All else takes it packed: real tokens first.

    Attributes:
        queries: The pieces of [B, S] that attend at once.
        tokens: The pieces of the packed form.
        order: [B × S]. Each packed token's index in the flattened batch. None if nothing moves.
        places: [B, S]. Each token's index in the packed form. Padding repeats the token before it.
    """

    queries: Pieces
    tokens: Pieces
    order: Array | None = None
    places: Array | None = None

    @classmethod
    def whole(cls, width: int, most_queries: int) -> Self:
        """Returns a layout that skips nothing, and so has a gradient and can be sharded."""
        return cls(Pieces.of_at_most(width, most_queries), Pieces(width, width))

    @classmethod
    def skipping_padding(cls, source: Tokens) -> Self:
        """Returns a layout whose loops end with the last real token."""
        batch, width = source.ids.shape
        queries = Pieces.skipping_padding(batch, width, source.lengths.max())
        # Each piece reads all the weights, so long sources take larger ones than their attention.
        size = max(batch * queries.size, min(width // 2, batch * width // 4, _ENOUGH_ROWS))
        tokens = Pieces(batch * width, size, count(source.mask, None))
        if batch == 1:
            return cls(queries, tokens)
        index = jnp.minimum(arange(width, 2), source.lengths[:, None] - 1)
        places = (jnp.cumsum(source.lengths) - source.lengths)[:, None] + index
        kept = jnp.where(source.mask, places, batch * width).ravel()
        order = jnp.zeros(batch * width, jnp.int32).at[kept].set(arange(batch * width), mode="drop")
        return cls(queries, tokens, order, places)

    def pack(self, x: Array) -> Array:
        """Returns x [B, S, M] in the packed form."""
        if self.order is None:
            return x
        return x.reshape(-1, x.shape[2]).at[self.order].get(mode="clip")[None]

    def unpack(self, x: Array) -> Array:
        """Undoes `pack`."""
        return x if self.places is None else x[0].at[self.places].get(mode="clip")
