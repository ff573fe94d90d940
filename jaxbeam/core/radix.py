"""Finds where a nucleus ends in three passes and no loop, which is the form for a GPU.

Weights that are not negative are ordered like their bits. Each pass sorts the tokens that are still
in doubt into bins by their next ten bits, and keeps the bin in which the wanted mass is reached.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbeam.core.arrays import arange, count, gather, take
from jaxbeam.core.reductions import BLOCK, peak_and_total

MOST_TOKENS = 2**20
"""With more, a bin's sums could overflow."""

_BINS, _SHIFTS = 1024, (20, 10, 0)
_HALF = 12  # bits, of the 24 in a float32's significand


def outside_by_digits(scores: Array, p: Array) -> Array:
    """Marks the tokens [B, K, V] that a share `p` [B, 1, 1] does not need. Ties keep lower ids."""
    peak, total = (x[..., None] for x in peak_and_total(scores))
    # But for the barrier, each pass could round them in its own way.
    weights = lax.optimization_barrier(jnp.exp(scores - peak))
    bits, missing = lax.bitcast_convert_type(weights, jnp.int32), p * total
    # Most tokens are lighter than this, and together they cannot make up what is left out.
    counts = weights >= (total - missing) / (2 * scores.shape[-1])

    last = jnp.full_like(total, 2**30 - 1, jnp.int32)  # No lower than the last token's bits.
    sums = jnp.zeros_like(bits, jnp.uint32, shape=(*bits.shape[:2], len(_SHIFTS), _BINS, 2))
    for index, shift in enumerate(_SHIFTS):
        # Bin 0 is the heaviest. A token that is no longer in doubt falls outside them all.
        sums = _added(sums, index, jnp.where(counts, (last - bits) >> shift, -1), bits)
        mass = _as_weight(sums[:, :, index], last - (arange(_BINS, 3) << shift))
        heavier = lax.cumsum(mass, 2) - mass
        needed = lax.optimization_barrier(jnp.where((heavier < missing) & (mass > 0), heavier, -1))
        chosen = jnp.where(needed < 0, 0, arange(_BINS, 3)).max(-1, keepdims=True)
        last, missing = last - (chosen << shift), missing - gather(needed, chosen)

    weight = lax.bitcast_convert_type(last, jnp.float32)
    is_tie = weights == weight
    is_spare = is_tie & (arange(scores.shape[-1], 3) > _reaching(is_tie, missing / weight))
    return (weights < weight) | is_spare


def _added(sums: Array, index: int, bins: Array, bits: Array) -> Array:
    """Adds each weight's significand, in two halves, to its bin of the pass `index`.

    A sum of floats would depend on the order in which a GPU's threads happen to arrive.
    """

    @jax.vmap
    @jax.vmap
    def add(sums: Array, bins: Array, halves: Array) -> Array:
        return sums.at[index, bins].add(halves, mode="drop", wrap_negative_indices=False)

    significands = (bits & (2**23 - 1) | 2**23).astype(jnp.uint32)[..., None]
    return add(
        sums, bins, (significands >> np.array([_HALF, 0], np.uint32, ndmin=4)) & (2**_HALF - 1)
    )


def _as_weight(sums: Array, bits: Array) -> Array:
    """Returns the mass of each bin. All its weights have the exponent of its `bits`."""
    high, low = jnp.unstack(sums.astype(jnp.float32), axis=-1)
    return (high * 2**_HALF + low) / 2**23 * lax.bitcast_convert_type(bits >> 23 << 23, jnp.float32)


def _reaching(mask: Array, wanted: Array) -> Array:
    """Returns the first column [B, K, 1] up to which a row has `wanted` true entries."""
    padded = jnp.pad(mask, [(0, 0), (0, 0), (0, -mask.shape[-1] % BLOCK)])
    blocks = padded.reshape(*mask.shape[:2], -1, BLOCK)
    sizes = count(blocks).astype(jnp.float32)
    is_passed = lax.cumsum(sizes, 2) < wanted
    block, passed = count(is_passed)[..., None], jnp.where(is_passed, sizes, 0).sum(-1)[..., None]
    within = jax.vmap(take)(blocks, block)[:, :, 0].astype(jnp.float32)
    return block * BLOCK + count(passed + lax.cumsum(within, 2) < wanted)[..., None]
