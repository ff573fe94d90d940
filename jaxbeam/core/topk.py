"""Exact top-k and sampling over a vocabulary, without sorting it.

The k best entries lie in the k blocks with the highest maxima. So one cheap pass finds block
maxima, and only those blocks are ranked.
"""

import functools
import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbeam.core.arrays import FEW_ENTRIES, always_jit, arange, highest, take
from jaxbeam.core.platforms import by_platform
from jaxbeam.core.pytree import PyTree
from jaxbeam.core.reductions import BLOCK, block_maxima, in_blocks, log_sum_exp


class Scores(PyTree):
    """Scores [B, K, V] that are `values` less a `shift` [B, K].

    Only the entries that are looked at get shifted, so a log-softmax need not be written out.
    `whole()` gives them as a plain array.
    """

    values: Array
    shift: Array | None = None

    def normalized(self) -> Self:
        """Returns log-probabilities. A row that is all -inf stays so."""
        return self.replace(shift=log_sum_exp(self.values, empty=0.0))

    def whole(self) -> Array:
        """Returns every score, at the cost of a pass over them."""
        return self.shifted(self.values)

    def shifted(self, values: Array, beams: Array | None = None) -> Array:
        """Returns the scores of `values` [B, K, M], or of [B, N, M] read from `beams` [B, N]."""
        if self.shift is None:
            return values
        return values - (self.shift if beams is None else take(self.shift, beams))[..., None]

    def banning(self, ban: Callable[[Array], Array]) -> Self:
        """Returns the scores after `ban`, a function that sets some of [B, K, V] to -inf."""
        return self.replace(values=ban(self.values))

    def at(self, beams: Array, tokens: Array) -> Array:
        """Returns the scores of `tokens` after `beams`, both [B, M]."""
        return self.read(beams, tokens[..., None])[..., 0]

    def read(self, beams: Array, tokens: Array) -> Array:
        """Returns the scores of several `tokens` [B, N, M] after each of `beams` [B, N]."""
        batch, _, vocab_size = self.values.shape
        index = beams[..., None] * vocab_size + jnp.maximum(tokens, 0)
        return self.shifted(take(self.values.reshape(batch, -1), index), beams)

    @functools.partial(always_jit, static_argnames="k")
    def top_k(self, offsets: Array, k: int) -> tuple[Array, Array, Array]:
        """Finds each example's k highest of these scores plus `offsets` [B, K], without a sort.

        Returns:
            The sums, their beams and their tokens, each [B, k], highest first. Ties go to the
            lower beam, then the lower token. NaN comes first, as +inf; places left over hold -inf.
        """
        # Ranking the maxima and ranking the best blocks cost least when they are about equal.
        size = _block_size(
            self, BLOCK if math.prod(self.values.shape[1:]) > 2048 * k else BLOCK // 4
        )
        maxima = block_maxima(self.values, size)
        maxima = add_offsets(self.shifted(maxima), offsets)
        return _rank_blocks(*_best_blocks(self, offsets, maxima, size, k)[1:], k)

    def top_k_per_row(self, k: int) -> tuple[Array, Array]:
        """Returns each beam's k highest scores and their tokens, both [B, K, k]."""
        return top_k_per_row(self, k)

    def by_row(self) -> "Scores":
        """Returns [B × K, 1, V], in which each beam is an example of its own."""
        return jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), self)


def log_softmax(logits: Array) -> Array:
    """Normalises the last axis. A row that is all -inf stays so."""
    return Scores(logits).normalized().whole()


def top_k_per_row(scores: Scores, k: int) -> tuple[Array, Array]:
    """Finds the k highest of each row of `scores` [B, K, V]: values and columns, [B, K, k]."""
    rows, shape = scores.by_row(), (*scores.values.shape[:2], k)
    values, _, columns = rows.top_k(jnp.zeros(rows.values.shape[:2], rows.values.dtype), k)
    return values.reshape(shape), columns.reshape(shape)


@functools.partial(always_jit, static_argnames="k")
def draw_k(
    keys: Array,
    scores: Scores,
    offsets: Array,
    k: int,
    ceilings: Array | None = None,
    wanted: Array | None = None,
) -> tuple[Array, Array, Array]:
    """Like `top_k` after adding Gumbel noise: k draws without replacement, in order.

    The highest noisy entry of a block is itself a Gumbel variable around the block's mass, so
    noise is drawn per block, and per entry only within the blocks that won. With `ceilings`
    [B, K], each beam's highest entry is conditioned to equal its ceiling. `keys` is [B]. An
    example's first `wanted` [B] draws are those that it would get if k were that number.
    """
    size = _block_size(scores, BLOCK)
    mass = log_sum_exp(in_blocks(scores.values, size), empty=-jnp.inf)
    maxima = _perturb(keys, 0, add_offsets(scores.shifted(mass), offsets))
    if ceilings is not None:
        maxima = _condition_on_maximum(maxima, ceilings)
    peaks, sums, beams, columns = _best_blocks(scores, offsets, maxima, size, k, wanted)
    noisy = _condition_on_maximum(_perturb(keys, 1, sums), peaks)
    return _rank_blocks(noisy, beams, columns, k)


def _block_size(scores: Scores, most: int) -> int:
    return min(most, scores.values.shape[-1])


def add_offsets(values: Array, offsets: Array) -> Array:
    """Adds along the last axis. An absent beam stays absent, whatever the model said for it."""
    sums = values + offsets[..., None]
    sums = jnp.where(jnp.isnan(sums), jnp.inf, sums)
    return jnp.where(offsets[..., None] == -jnp.inf, -jnp.inf, sums)


def _best_blocks(
    scores: Scores, offsets: Array, maxima: Array, size: int, k: int, first: Array | None = None
) -> tuple[Array, Array, Array, Array]:
    """Returns the k best blocks' maxima [B, k], sums [B, k, size], beams and first columns.

    They are in their original order, so that ties break the right way, except that each example's
    `first` [B] best come before the others.
    """
    batch, _, blocks_per_beam = maxima.shape
    maxima = maxima.reshape(batch, -1)
    blocks = highest(maxima, min(k, maxima.shape[1]))[1]
    if first is not None:
        blocks = jnp.where(
            arange(blocks.shape[1], 2) < first[:, None], blocks, blocks + maxima.shape[1]
        )
    blocks = _divided(_ascending(blocks), maxima.shape[1])[1]
    beams, within = _divided(blocks, blocks_per_beam)
    starts = within * size
    # A short last block is read with part of its neighbour, which saves padding the scores.
    reads = jnp.minimum(starts, scores.values.shape[-1] - size)
    read = jax.vmap(
        lambda x, beam, at: lax.dynamic_slice(x, (beam, at), (1, size))[0], (None, 0, 0)
    )
    values = jax.vmap(read)(scores.values, beams, reads)
    sums = add_offsets(scores.shifted(values, beams), take(offsets, beams))
    sums = jnp.where(arange(size, 3) >= (starts - reads)[..., None], sums, -jnp.inf)
    return take(maxima, blocks), sums, beams, reads


def _rank_blocks(sums: Array, beams: Array, starts: Array, k: int) -> tuple[Array, Array, Array]:
    batch, blocks, size = sums.shape
    missing = max(0, k - blocks * size)
    flat = jnp.pad(sums.reshape(batch, -1), [(0, 0), (0, missing)], constant_values=-jnp.inf)
    values, index = highest(flat, k)
    block, column = _divided(index, size)
    return values, take(beams, block), take(starts, block) + column


def _ascending(x: Array) -> Array:
    """Sorts the rows of x [B, M]. A GPU finds the highest of a few without a kernel of its own."""
    sort = functools.partial(jnp.sort, axis=1)
    if x.shape[1] == 1:
        return x
    if x.shape[1] > FEW_ENTRIES:
        return sort(x)
    return by_platform(x, gpu=lambda x: -highest(-x, x.shape[1])[0], other=sort)


def _divided(index: Array, size: int) -> tuple[Array, Array]:
    """`divmod` for what is not negative, which takes a tenth of the operations."""
    return lax.div(index, np.int32(size)), lax.rem(index, np.int32(size))


def _perturb(keys: Array, stream: int, values: Array) -> Array:
    def noise(key: Array) -> Array:
        return jax.random.gumbel(jax.random.fold_in(key, stream), values.shape[1:], jnp.float32)

    return values + jax.vmap(noise)(keys)


def _condition_on_maximum(noisy: Array, maximum: Array) -> Array:
    """Moves Gumbel draws so that the highest equals `maximum` (Kool et al., 2019)."""
    ceiling = maximum[..., None]
    gap = ceiling - noisy + jnp.log(-jnp.expm1(noisy - noisy.max(-1, keepdims=True)))
    moved = jnp.where(jnp.isfinite(ceiling), ceiling - jax.nn.softplus(gap), ceiling)
    return jnp.where(jnp.isfinite(noisy), moved, noisy)
