"""Processors that keep only the likeliest tokens. The best one always survives."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxbeam.core import checks, topk
from jaxbeam.core.arrays import NO_TOKEN, gather, scatter
from jaxbeam.core.pytree import static
from jaxbeam.processors.base import Context, Processor, Regroupable
from jaxbeam.processors.penalties import Scalar


class _TopK(Regroupable):
    may_ban = False

    k: int = static()

    def __call__(self, scores: Array, context: Context) -> Array:
        if self.k >= scores.shape[-1]:
            return scores
        values, ids = topk.top_k_per_row(topk.Scores(scores), self.k)
        kept = jnp.where(values == -jnp.inf, NO_TOKEN, ids)
        return scatter(jnp.full_like(scores, -jnp.inf), kept, gather(scores, ids))


class _TopP(Scalar):
    name = "top_p"

    def __call__(self, scores: Array, context: Context) -> Array:
        p = self.setting
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        threshold = topk.nucleus_threshold(weights, p)

        # The smallest set may need only some of the tokens that tie at the threshold.
        above = jnp.where(weights > threshold, weights, 0).sum(-1, keepdims=True)
        needed = jnp.maximum(1, jnp.ceil((p * weights.sum(-1, keepdims=True) - above) / threshold))

        def ties() -> Array:
            return (weights == threshold).astype(jnp.float32)

        def without(dropped: Array) -> Array:
            return jnp.where(dropped & (p < 1), -jnp.inf, scores)

        return lax.cond(
            (ties().sum(-1, keepdims=True) > needed).any(),
            lambda: without((weights < threshold) | (ties() * ties().cumsum(-1) > needed)),
            lambda: without(weights < threshold),
        )


class _MinP(Scalar):
    name = "min_p"

    def __call__(self, scores: Array, context: Context) -> Array:
        floor = scores.max(-1, keepdims=True) + jnp.log(self.setting)
        return jnp.where(scores < floor, -jnp.inf, scores)


def top_k(k: int) -> Processor:
    """Returns a processor that keeps the `k` likeliest tokens. Ties go to the lower id."""
    return _TopK(checks.size("top_k", k))


def top_p(p: ArrayLike) -> Processor:
    """Returns a processor that keeps the smallest set of tokens whose probability reaches `p`."""
    return _TopP(checks.floats("top_p", p, "in (0, 1]", lambda x: (x > 0) & (x <= 1)))


def min_p(p: ArrayLike) -> Processor:
    """Returns a processor that keeps the tokens at least `p` times as likely as the best."""
    return _MinP(checks.floats("min_p", p, "in [0, 1]", lambda x: (x >= 0) & (x <= 1)))
