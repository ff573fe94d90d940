"""Runs an encoder, in memory that grows linearly with the source."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.cache import attention
from jaxbeam.core.arrays import arange
from jaxbeam.core.model import Tokens
from jaxbeam.models.blocks import Attention, Layer, Stack, normed
from jaxbeam.models.layout import Layout
from jaxbeam.models.pieces import Piece, Pieces
from jaxbeam.models.products import num_outputs


def encode(
    encoder: Stack, embedded: Array, tokens: Tokens | None, layout: Layout, dtype: Any
) -> Array:
    """Maps embeddings [B, S, d_model], of `tokens` or of features, to the packed output.

    Attention multiplies in `dtype`.
    """
    width, bias = embedded.shape[1], None
    positions = arange(width, 2)
    if tokens is not None and encoder.unplaced_id is not None:
        positions = jnp.cumsum(tokens.ids != encoder.unplaced_id, 1, jnp.int32) - 1
    x = layout.pack(encoder.enter(embedded, positions, tokens.ids if tokens else None))
    if encoder.relative_bias is not None:
        # It depends only on distances, so every piece's is a slice of this one, [..., size, 2 S].
        distances = arange(layout.queries.size, 3).swapaxes(1, 2) - arange(2 * width, 3) + width
        bias = encoder.relative_bias(distances, bidirectional=True)
    visible = None if tokens is None else tokens.mask[:, None, None, None]
    for layer in encoder.layers:
        x = _layer(layer, x, visible, bias, layout, dtype)
    return normed(encoder.final_norm, x)


@functools.partial(jax.jit, static_argnames="dtype")  # Like layers are then traced once.
def _layer(
    layer: Layer, x: Array, visible: Array | None, bias: Array | None, layout: Layout, dtype: Any
) -> Array:
    block, pieces = layer.attention, layout.tokens
    # The softmax magnifies an error in these, and every later step inherits it: a third term.
    inputs = pieces.map(lambda piece: block.project(piece.of(x), 3), x, num_outputs(block.qkv))
    mixed = layout.pack(_attend(block, layout.unpack(inputs), visible, bias, layout.queries, dtype))
    return pieces.map(
        lambda piece: layer.feed_forward(block.output(piece.of(x), piece.of(mixed))), x, x.shape[2]
    )


def _attend(
    block: Attention,
    inputs: Array,
    visible: Array | None,
    bias: Array | None,
    pieces: Pieces,
    dtype: Any,
) -> Array:
    """Maps the projected `inputs` [B, S, ...] to the heads' outputs, [B, S, H × D]."""
    batch, width, _ = inputs.shape
    queries, keys, values = (_by_head(x, dtype) for x in block.split(inputs, arange(width, 2)))

    def attend(piece: Piece) -> Array:
        own = bias
        if bias is not None:
            own = lax.dynamic_slice_in_dim(bias, width - piece.start, width, axis=4)
        part = piece.of(queries, axis=2).swapaxes(1, 2).astype(jnp.float32)
        mixed, _ = attention.attend(part, keys, values, visible, own, block.soft_cap, piece.size)
        return mixed.reshape(batch, piece.size, -1)

    return pieces.map(attend, inputs, block.num_heads * block.head_dim)


def _by_head(x: Array, dtype: Any) -> Array:
    """Returns x [B, S, H, D] as [B, H, S, D]."""
    x = x.swapaxes(1, 2).astype(dtype)
    if dtype == jnp.float32:
        return x
    # XLA would put the transpose off, and then widen both operands of the product to float32.
    return lax.optimization_barrier(x.reshape(len(x), -1)).reshape(x.shape)
