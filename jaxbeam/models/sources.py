"""Turns a source into the keys and values that a decoder attends to."""

from typing import Any

import jax
from jax import Array

from jaxbeam.cache.kv_cache import SourceCache
from jaxbeam.cache.node import CacheNode
from jaxbeam.cache.paged_cache import PagedSource
from jaxbeam.core.model import Tokens
from jaxbeam.models.audio import AudioEmbedding
from jaxbeam.models.encoder import encode
from jaxbeam.models.pieces import Pieces
from jaxbeam.models.products import embed

_MOST_QUERIES = 256


class _FlatSource(CacheNode):
    """A source without pages. Features have no `mask` [B, S], and report no attention."""

    batch_axis = 0
    mixes_lengths = True

    layers: tuple[SourceCache, ...]
    mask: Array | None

    def attend(self, layer: int, queries: Array) -> tuple[Array, Array | None]:
        if self.mask is None:
            return self.layers[layer].attend(queries, True)[0], None
        return self.layers[layer].attend(queries, self.mask[:, None, None, None])


Source = _FlatSource | PagedSource


def read_source(params: dict[str, Any], source: Any, dtype: Any, paged: bool) -> Source:
    """Runs the encoder of a `Transformer`'s `params`, and stores keys and values in `dtype`."""
    embedding = params.get("source_embedding", params["embedding"])
    if isinstance(embedding, AudioEmbedding):
        tokens, embedded = None, embedding(embedding.checked(source))
    elif isinstance(source, Tokens):
        tokens, embedded = source, embed(embedding, source.ids)
    else:
        raise TypeError("This model's source must be token ids: lists, or an array [B, S].")
    batch, width, _ = embedded.shape
    pieces = Pieces(width, -(-width // -(-width // _MOST_QUERIES)))
    if paged and tokens:
        pieces = Pieces.skipping_padding(batch, width, tokens.lengths.max())
    encoded = encode(params["encoder"], embedded, tokens, pieces)
    blocks = [layer.cross_attention for layer in params["decoder"].layers]
    layers = pieces.map(
        lambda piece: [x.keys_and_values(piece.of(encoded)) for x in blocks], encoded
    )
    keys, values = zip(*jax.tree.map(lambda x: x.astype(dtype), layers), strict=True)
    if paged and tokens:
        return PagedSource.create(keys, values, tokens.lengths)
    return _FlatSource(tuple(map(SourceCache.create, keys, values)), tokens and tokens.mask)
