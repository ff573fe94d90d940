"""Runs an encoder, in memory that grows linearly with the source."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.cache import attention
from jaxbeam.core.arrays import arange
from jaxbeam.core.model import Tokens
from jaxbeam.models.blocks import Layer, Stack, normed
from jaxbeam.models.pieces import Piece, Pieces


def encode(
    encoder: Stack, embedded: Array, tokens: Tokens | None, pieces: Pieces, dtype: Any
) -> Array:
    """Maps embeddings [B, S, d_model], of `tokens` or of features, to what the decoder sees.

    Attention multiplies in `dtype`.
    """
    width, bias = embedded.shape[1], None
    positions = arange(width, 2)
    if tokens is not None and encoder.unplaced_id is not None:
        positions = jnp.cumsum(tokens.ids != encoder.unplaced_id, 1, jnp.int32) - 1
    x = encoder.enter(embedded, positions, tokens and tokens.ids)
    if encoder.relative_bias is not None:
        # It depends only on distances, so every piece's is a slice of this one, [..., size, 2 S].
        distances = arange(pieces.size, 3).swapaxes(1, 2) - arange(2 * width, 3) + width
        bias = encoder.relative_bias(distances, bidirectional=True)
    visible = None if tokens is None else tokens.mask[:, None, None, None]
    for layer in encoder.layers:
        x = _layer(layer, x, visible, bias, pieces, dtype)
    return normed(encoder.final_norm, x)


@functools.partial(jax.jit, static_argnames="dtype")  # Like layers are traced once.
def _layer(
    layer: Layer, x: Array, visible: Array | None, bias: Array | None, pieces: Pieces, dtype: Any
) -> Array:
    block, width = layer.attention, pieces.width

    def inputs(piece: Piece) -> tuple[Array, Array, Array]:
        # The softmax magnifies an error in these, and every later step inherits it.
        return block.inputs(piece.of(x), piece.start + arange(piece.size, 2), terms=3)

    queries, keys, values = pieces.map(inputs, x)
    keys, values = (y.swapaxes(1, 2).astype(dtype) for y in (keys, values))

    def output(piece: Piece) -> Array:
        own = (
            None if bias is None else lax.dynamic_slice_in_dim(bias, width - piece.start, width, 4)
        )
        mixed, _ = attention.attend(
            piece.of(queries), keys, values, visible, own, block.soft_cap, piece.size
        )
        return layer.feed_forward(block.output(piece.of(x), mixed))

    return pieces.map(output, x)
