"""Finds the smallest set of tokens that reaches a probability, without sorting the vocabulary.

A few passes narrow down the weight at which the set ends. Only the tokens near it are ranked.
A GPU, which would wait for the host after each pass, uses `radix.py` instead.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.core import radix, topk
from jaxbeam.core.arrays import always_jit, arange, count, gather, where, while_loop
from jaxbeam.core.platforms import by_platform

_RANKED = 32


class _Bound(NamedTuple):
    """A weight for each row [B, K, 1], and the mass of the tokens that weigh at least as much."""

    bits: Array  # Floats that are not negative are ordered like their bits.
    mass: Array

    @property
    def weight(self) -> Array:
        return lax.bitcast_convert_type(self.bits, jnp.float32)


@always_jit
def outside_nucleus(scores: Array, p: Array) -> Array:
    """Marks the tokens [B, K, V] that a share `p` [B, 1, 1] does not need. Ties keep lower ids."""
    p = jnp.maximum(p, 1e-20)  # The best token is always needed.
    if scores.shape[-1] > radix.MOST_TOKENS:
        return _outside_by_halving(scores, p)
    return by_platform(scores, p, gpu=radix.outside_by_digits, other=_outside_by_halving)


def _outside_by_halving(scores: Array, p: Array) -> Array:
    # But for the barrier, every pass would compute them anew.
    weights = lax.optimization_barrier(jnp.exp(scores - scores.max(-1, keepdims=True)))
    total = weights.sum(-1, keepdims=True)
    wanted, ids = p * total, arange(weights.shape[-1], 3)
    low, high = _narrow_down(weights, total, wanted)

    def by_rank() -> Array:
        lighter = topk.Scores(jnp.where(weights < high.weight, weights, -1))
        near, near_ids = topk.top_k_per_row(lighter, min(_RANKED, weights.shape[-1]))
        is_needed = (high.mass + jnp.cumsum(near, -1) - near < wanted) & (near >= 0)
        last = jnp.maximum(count(is_needed)[..., None] - 1, 0)
        weight = jnp.where(near[..., :1] < 0, 0, gather(near, last))
        return (weights < weight) | ((weights == weight) & (ids > gather(near_ids, last)))

    def with_many_ties() -> Array:
        is_tie = weights == low.weight
        is_spare = is_tie & (
            high.mass + (jnp.cumsum(is_tie, -1) - 1).astype(jnp.float32) * low.weight >= wanted
        )
        return jnp.where(_is_crowded(low, high), (weights < low.weight) | is_spare, by_rank())

    return lax.cond(_is_crowded(low, high).any(), with_many_ties, by_rank)


def _narrow_down(weights: Array, total: Array, wanted: Array) -> tuple[_Bound, _Bound]:
    """Returns a bound that reaches the `wanted` mass, and one that does not. Few lie between."""

    def is_open(low: _Bound, high: _Bound) -> Array:
        return _is_crowded(low, high) & (high.bits - low.bits > 1)

    def halve(bounds: tuple[_Bound, _Bound]) -> tuple[_Bound, _Bound]:
        low, high = bounds
        middle = low._replace(bits=low.bits + (high.bits - low.bits) // 2)
        mass = jnp.where(weights >= middle.weight, weights, 0).sum(-1, keepdims=True)
        middle, may_move = middle._replace(mass=mass), is_open(low, high)
        return (
            where(may_move & (mass >= wanted), middle, low),
            where(may_move & (mass < wanted), middle, high),
        )

    def bits(weight: Array) -> Array:
        return lax.bitcast_convert_type(weight, jnp.int32)

    # Tokens lighter than this cannot make up what is left out, even all together.
    low = _Bound(bits((total - wanted) / (2 * weights.shape[-1])), total)
    high = _Bound(bits(jnp.ones_like(total)) + 1, jnp.zeros_like(total))
    return while_loop(lambda x: is_open(*x).any(), halve, (low, high), like=(weights, wanted))


def _is_crowded(low: _Bound, high: _Bound) -> Array:
    """Says whether more tokens may lie between the bounds than are ranked."""
    return low.mass - high.mass > _RANKED * low.weight
