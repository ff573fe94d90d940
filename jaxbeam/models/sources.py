"""Turns a source into the keys and values that a decoder attends to."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.cache.kv_cache import SourceCache
from jaxbeam.cache.node import CacheNode
from jaxbeam.cache.paged_cache import PagedSource
from jaxbeam.core import machine
from jaxbeam.core.model import Tokens
from jaxbeam.models.audio import AudioEmbedding
from jaxbeam.models.encoder import encode
from jaxbeam.models.pieces import Pieces
from jaxbeam.models.products import embed


_MOST_SCORES = 2**25  # that an encoder's attention holds at once


class _FlatSource(CacheNode):
    """A source without pages. Features have no `mask` [B, S], and report no attention."""

    batch_axis = 0
    mixes_lengths = True

    layers: tuple[SourceCache, ...]
    mask: Array | None

    def attend(self, layer: int, queries: Array) -> tuple[Array, Array | None]:
        if self.mask is None:
            return self.layers[layer].attend(queries, None)[0], None
        return self.layers[layer].attend(queries, self.mask[:, None, None, None])


Source = _FlatSource | PagedSource


def read_source(params: dict[str, Any], source: Any, dtype: Any, paged: bool) -> Source:
    """Runs the encoder of a `Transformer`'s `params`, and stores keys and values in `dtype`."""
    embedding = params.get("source_embedding", params["embedding"])
    # With so many frames, attention would take most of a narrow model's time in float32.
    is_audio = isinstance(embedding, AudioEmbedding)
    fast_dtype = dtype if is_audio and machine.multiplies_bfloat16() else jnp.float32
    if is_audio:
        tokens, embedded = None, embedding(embedding.checked(source), fast_dtype)
    elif isinstance(source, Tokens):
        tokens, embedded = source, embed(embedding, source.ids)
    else:
        raise TypeError("This model's source must be token ids: lists, or an array [B, S].")
    batch, width, _ = embedded.shape
    heads = params["encoder"].layers[0].attention.num_heads
    pieces = Pieces.of_at_most(width, max(64, _MOST_SCORES // (batch * heads * width)))
    if paged and tokens:
        pieces = Pieces.skipping_padding(batch, width, tokens.lengths.max())
    encoded = encode(params["encoder"], embedded, tokens, pieces, fast_dtype)
    blocks = [layer.cross_attention for layer in params["decoder"].layers]
    layers = pieces.map(
        lambda piece: [x.keys_and_values(piece.of(encoded)) for x in blocks], encoded
    )
    keys, values = zip(*jax.tree.map(lambda x: x.astype(dtype), layers), strict=True)
    if paged and tokens:
        return PagedSource.create(keys, values, tokens.lengths)
    return _FlatSource(tuple(map(SourceCache.create, keys, values)), tokens and tokens.mask)
