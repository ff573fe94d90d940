"""Turns a source into the keys and values that a decoder attends to."""

from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxbeam.cache import attention
from jaxbeam.cache.node import CacheNode
from jaxbeam.cache.paged_cache import PagedSource
from jaxbeam.core import machine
from jaxbeam.core.arrays import resize
from jaxbeam.core.model import Tokens
from jaxbeam.core.pytree import static
from jaxbeam.models.audio import AudioEmbedding
from jaxbeam.models.blocks import CrossAttention
from jaxbeam.models.encoder import encode
from jaxbeam.models.layout import Layout
from jaxbeam.models.products import embed, num_outputs, project

# The engine gives a wider source a width that it mostly fills, and there a product over all of it
# takes half the time of one page by page.
_WIDEST_IN_PAGES = 128
_ALIGNMENT = 64  # Products over a multiple of this many keys are faster.


class _FlatSource(CacheNode):
    """A source without pages."""

    batch_axis = 0
    mixes_lengths = True

    keys: tuple[Array, ...]  # per layer, [B, G, D, S], which the product need not transpose
    values: tuple[Array, ...]  # per layer, [B, G, S, D]
    mask: Array  # [B, S]
    reports_attention: bool = static()

    @classmethod
    def create(cls, keys: Sequence[Array], values: Sequence[Array], tokens: Tokens | None) -> Self:
        """Takes each layer's [B, S, G, D]. The attention over features is too large to report."""
        batch, width = keys[0].shape[:2]
        mask = jnp.ones((batch, width), jnp.bool_) if tokens is None else tokens.mask
        width += -width % _ALIGNMENT if tokens is None else 0
        return cls(
            tuple(resize(x, width, axis=1).transpose(0, 2, 3, 1) for x in keys),
            tuple(resize(x, width, axis=1).swapaxes(1, 2) for x in values),
            resize(mask, width),
            reports_attention=tokens is not None,
        )

    def attend(self, layer: int, queries: Array) -> tuple[Array, Array | None]:
        # As a sum, the mask lets XLA make one kernel of both products and the softmax.
        bias = jnp.where(self.mask, jnp.float32(0), attention.HIDDEN)[:, None, None, None]
        stored = self.keys[layer], self.values[layer]
        output, weights = attention.attend(queries, *stored, None, bias, transposed_keys=True)
        return output, weights if self.reports_attention else None


Source = _FlatSource | PagedSource


def read_source(params: dict[str, Any], source: Any, dtype: Any, paged: bool) -> Source:
    """Runs the encoder of a `Transformer`'s `params`, and stores keys and values in `dtype`."""
    embedding, encoder = params.get("source_embedding", params["embedding"]), params["encoder"]
    if isinstance(embedding, AudioEmbedding):
        # With so many frames, attention in float32 would take most of a narrow model's time.
        product_dtype = dtype if machine.multiplies_bfloat16() else jnp.float32
        tokens, embedded = None, embedding(embedding.checked(source), product_dtype)
    elif isinstance(source, Tokens):
        tokens, embedded, product_dtype = source, embed(embedding, source.ids), jnp.float32
    else:
        raise TypeError("This model's source must be token ids: lists, or an array [B, S].")
    batch, width, _ = embedded.shape
    if paged and tokens:
        layout = Layout.skipping_padding(tokens)
    else:  # Without a mask, XLA's CPU kernels go through the scores in tiles of their own.
        layout = Layout.whole(width, width if batch == 1 and not tokens else attention.MOST_QUERIES)
    encoded = encode(encoder, embedded, tokens, layout, product_dtype)

    def keys_and_values(block: CrossAttention) -> list[Array]:
        size = num_outputs(block.kv)
        both = layout.tokens.map(lambda piece: project(piece.of(encoded), block.kv), encoded, size)
        return block.split(layout.unpack(both).astype(dtype))

    layers = [keys_and_values(layer.cross_attention) for layer in params["decoder"].layers]
    keys, values = zip(*layers, strict=True)
    if paged and tokens and width <= _WIDEST_IN_PAGES:
        return PagedSource.create(keys, values, tokens.lengths)
    return _FlatSource.create(keys, values, tokens)
