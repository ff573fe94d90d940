"""Exact top-k and sampling over a vocabulary, without sorting it.

The k best entries lie in the k blocks with the highest maxima. So one cheap pass finds block
maxima, and only those blocks are ranked.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.core.arrays import arange, highest, take

BLOCK = 128


def log_softmax(logits: Array) -> Array:
    """Normalises the last axis. A row that is all -inf stays so."""
    return logits - _log_sum_exp(logits, empty=0.0)[..., None]


def top_k(scores: Array, offsets: Array, k: int) -> tuple[Array, Array, Array]:
    """Finds each example's k highest `scores` [B, K, V] + `offsets` [B, K].

    Returns the sums, their beams and their columns, each [B, k], highest first. Ties go to the
    lower beam, then the lower column. NaN comes first, as +inf; places left over hold -inf.
    """
    size = _block_size(scores)
    maxima = lax.reduce_window(
        scores, -jnp.inf, lax.max, (1, 1, size), (1, 1, size), _padding(scores, size)
    )
    return _rank_blocks(*_best_blocks(scores, offsets, _add(maxima, offsets), k)[1:], k)


def top_k_per_row(scores: Array, k: int) -> tuple[Array, Array]:
    """Finds the k highest of each row of `scores` [B, K, V]: values and columns, [B, K, k]."""
    rows = scores.reshape(-1, 1, scores.shape[-1])
    values, _, columns = top_k(rows, jnp.zeros(rows.shape[:2], scores.dtype), k)
    return values.reshape(*scores.shape[:2], k), columns.reshape(*scores.shape[:2], k)


def draw_k(
    keys: Array, scores: Array, offsets: Array, k: int, ceilings: Array | None = None
) -> tuple[Array, Array, Array]:
    """Like `top_k` after adding Gumbel noise: k draws without replacement, in order.

    The highest noisy entry of a block is itself a Gumbel variable around the block's mass, so
    noise is drawn per block, and per entry only within the blocks that won. With `ceilings`
    [B, K], each beam's highest entry is conditioned to equal its ceiling. `keys` is [B].
    """
    size = _block_size(scores)
    padded = jnp.pad(scores, _padding(scores, size), constant_values=-jnp.inf)
    mass = _log_sum_exp(padded.reshape(*scores.shape[:2], -1, size), empty=-jnp.inf)
    maxima = _perturb(keys, 0, _add(mass, offsets))
    if ceilings is not None:
        maxima = _condition_on_maximum(maxima, ceilings)
    block_maxima, sums, beams, columns = _best_blocks(scores, offsets, maxima, k)
    noisy = _condition_on_maximum(_perturb(keys, 1, sums), block_maxima)
    return _rank_blocks(noisy, beams, columns, k)


def nucleus_threshold(weights: Array, p: Array) -> Array:
    """Returns the highest t [..., 1] such that `weights` >= t make up a share p of their row.

    Weights lie in [0, 1]. Such floats are ordered like their bits, which are found one by one.
    """
    wanted = p * weights.sum(-1, keepdims=True)

    def try_bit(bits: Array, bit: Array) -> tuple[Array, None]:
        trial = lax.bitcast_convert_type(bits | bit, jnp.float32)
        mass = jnp.where(weights >= trial, weights, 0).sum(-1, keepdims=True)
        return jnp.where(mass >= wanted, bits | bit, bits), None

    bits, _ = lax.scan(try_bit, jnp.zeros_like(wanted, jnp.int32), 1 << (29 - arange(30)))
    return lax.bitcast_convert_type(bits, jnp.float32)


def _block_size(scores: Array) -> int:
    return min(BLOCK, scores.shape[-1])


def _padding(scores: Array, size: int) -> list[tuple[int, int]]:
    return [(0, 0), (0, 0), (0, -scores.shape[-1] % size)]


def _log_sum_exp(x: Array, empty: float) -> Array:
    peak = x.max(-1)
    shift = jnp.where(peak == -jnp.inf, 0, peak)
    total = shift + jnp.log(jnp.exp(x - shift[..., None]).sum(-1))
    return jnp.where(total == -jnp.inf, empty, total)


def _add(values: Array, offsets: Array) -> Array:
    """Adds along the last axis. An absent beam stays absent, whatever the model said for it."""
    sums = values + offsets[..., None]
    sums = jnp.where(jnp.isnan(sums), jnp.inf, sums)
    return jnp.where(offsets[..., None] == -jnp.inf, -jnp.inf, sums)


def _best_blocks(
    scores: Array, offsets: Array, maxima: Array, k: int
) -> tuple[Array, Array, Array, Array]:
    """Returns the k best blocks' maxima [B, k], sums [B, k, size], beams and first columns."""
    batch, _, blocks_per_beam = maxima.shape
    size = _block_size(scores)
    maxima = maxima.reshape(batch, -1)
    # Back in their original order, so that ties between blocks break the right way.
    blocks = jnp.sort(highest(maxima, min(k, maxima.shape[1]))[1], axis=1)
    beams, starts = blocks // blocks_per_beam, blocks % blocks_per_beam * size
    # A short last block is read with part of its neighbour, which saves padding the scores.
    reads = jnp.minimum(starts, scores.shape[-1] - size)
    read = jax.vmap(
        lambda x, beam, at: lax.dynamic_slice(x, (beam, at), (1, size))[0], (None, 0, 0)
    )
    sums = _add(jax.vmap(read)(scores, beams, reads), take(offsets, beams))
    sums = jnp.where(arange(size, 3) >= (starts - reads)[..., None], sums, -jnp.inf)
    return take(maxima, blocks), sums, beams, reads


def _rank_blocks(sums: Array, beams: Array, starts: Array, k: int) -> tuple[Array, Array, Array]:
    batch, blocks, size = sums.shape
    missing = max(0, k - blocks * size)
    flat = jnp.pad(sums.reshape(batch, -1), [(0, 0), (0, missing)], constant_values=-jnp.inf)
    values, index = highest(flat, k)
    return values, take(beams, index // size), take(starts, index // size) + index % size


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
