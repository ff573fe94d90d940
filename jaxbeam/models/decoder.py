"""Runs a decoder over its cache."""

from collections.abc import Callable

from jax import Array

from jaxbeam.cache.kv_cache import KVCache
from jaxbeam.cache.paged_cache import PagedCache
from jaxbeam.core.arrays import take
from jaxbeam.models.blocks import Stack, normed

Past = KVCache | PagedCache
AttendToSource = Callable[[int, Array], tuple[Array, Array | None]]
"""Maps a layer's index and its queries to their output, and to the first head's weights."""


def decode(
    decoder: Stack,
    tokens: Array,
    embedded: Array,
    past: Past,
    source: AttendToSource | None,
    only: Array | None = None,
) -> tuple[Array, Past, dict[str, Array]]:
    """Maps `tokens` [rows, t] and their embeddings to the vectors from which logits are projected.

    With `only` [rows, 1], it returns just those positions. The dict has the output's extras.
    """
    claim, past = past.claim(tokens.shape[1])
    x, weights = decoder.enter(embedded, claim.positions, tokens), None
    relative = decoder.relative_bias
    bias = relative(claim.distances, bidirectional=False) if relative else None
    for index, layer in enumerate(decoder.layers):
        block, cross = layer.attention, layer.cross_attention
        inputs = claim.within(block.window), *block.split(block.project(x), claim.positions)
        mixed, past = past.attend(*inputs, layer=index, bias=bias, soft_cap=block.soft_cap)
        x = block.output(x, mixed)
        if cross is not None and source is not None:
            mixed, weights = source(index, cross.queries(x))
            x = cross.output(x, mixed)
        if only is not None and index == len(decoder.layers) - 1:
            x = take(x, only)
        x = layer.feed_forward(x)
    return normed(decoder.final_norm, x), past, {} if weights is None else {"attention": weights}


def widest_window(decoder: Stack) -> int | None:
    """Returns how many positions the cache must keep, or None if some layer sees them all."""
    windows = [layer.attention.window or 0 for layer in decoder.layers]
    return max(windows) if all(windows) else None
