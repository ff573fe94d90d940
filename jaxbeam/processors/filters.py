"""Processors that keep only the likeliest tokens. The best one always survives."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbeam.core import checks, topk
from jaxbeam.core.arrays import NO_TOKEN, arange, gather, scatter
from jaxbeam.core.nucleus import outside_nucleus
from jaxbeam.core.pytree import static
from jaxbeam.processors.base import Context, Processor
from jaxbeam.processors.penalties import Scalar

_LEAST_RANKED, _USUAL_K = 64, 256


class _TopK(Scalar):
    name = "top_k"

    # Bounds on k. Usually they are round, so that similar values share a program.
    fewest: int = static()
    most: int = static()

    def __call__(self, scores: Array, context: Context) -> Array:
        if self.fewest >= scores.shape[-1]:
            return scores
        most = min(self.most, scores.shape[-1])
        values, ids = topk.top_k_per_row(topk.Scores(scores), most)
        kept = jnp.where((values == -jnp.inf) | (arange(most, 3) >= self.setting), NO_TOKEN, ids)
        return scatter(jnp.full_like(scores, -jnp.inf), kept, gather(scores, ids))


class _TopP(Scalar):
    name = "top_p"

    def __call__(self, scores: Array, context: Context) -> Array:
        keeps_all = self.setting >= 1
        dropped = outside_nucleus(scores, jnp.where(keeps_all, 0.5, self.setting))
        return jnp.where(dropped & ~keeps_all, -jnp.inf, scores)


class _MinP(Scalar):
    name = "min_p"

    def __call__(self, scores: Array, context: Context) -> Array:
        floor = scores.max(-1, keepdims=True) + jnp.log(self.setting)
        return jnp.where(scores < floor, -jnp.inf, scores)


def top_k(k: int | Sequence[int] | ArrayLike) -> Processor:
    """Returns a processor that keeps the `k` likeliest tokens. Ties go to the lower id."""
    counts = checks.integers("top_k", k, lowest=1)
    largest = checks.size("top_k", counts.max(initial=1))
    if counts.min() > _USUAL_K:  # Perhaps the whole vocabulary, which then needs no ranking.
        return _TopK(counts, int(counts.min()), largest)
    return _TopK(counts, 1, max(_LEAST_RANKED, 1 << (largest - 1).bit_length()))


def top_p(p: ArrayLike) -> Processor:
    """Returns a processor that keeps the smallest set of tokens whose probability reaches `p`."""
    return _TopP(checks.floats("top_p", p, "in (0, 1]", lambda x: (x > 0) & (x <= 1)))


def min_p(p: ArrayLike) -> Processor:
    """Returns a processor that keeps the tokens at least `p` times as likely as the best."""
    return _MinP(checks.floats("min_p", p, "in [0, 1]", lambda x: (x >= 0) & (x <= 1)))
