"""Processors that keep only some tokens to sample from. At least one always survives."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxbeam.core import checks, topk
from jaxbeam.core.arrays import NO_TOKEN, arange, gather, scatter, while_loop
from jaxbeam.core.nucleus import outside_nucleus
from jaxbeam.core.pytree import static
from jaxbeam.processors.base import Context, Processor
from jaxbeam.processors.penalties import Scalar

_LEAST_RANKED, _USUAL_K = 64, 256
_TOP_H_TOKENS = 100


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


class _TopH(Scalar):
    name = "top_h"

    def __call__(self, scores: Array, context: Context) -> Array:
        most = min(_TOP_H_TOKENS, scores.shape[-1])
        values, ids = topk.top_k_per_row(topk.Scores(scores), most)
        so_far = jnp.cumsum(_entropy_terms(jax.nn.log_softmax(values)), -1)
        is_kept = (so_far <= self.setting * so_far[..., -1:]) | (arange(most, 3) == 0)
        kept = jnp.where(is_kept & (values != -jnp.inf), ids, NO_TOKEN)
        return scatter(jnp.full_like(scores, -jnp.inf), kept, values)


class _Typical(Scalar):
    name = "typical_p"

    def __call__(self, scores: Array, context: Context) -> Array:
        log_probs = jax.nn.log_softmax(scores)
        distance = jnp.abs(log_probs + _entropy(log_probs))
        # Floats that are not negative are ordered like their bits, so halving finds the exact edge.
        bits, probs = lax.optimization_barrier(
            (lax.bitcast_convert_type(distance, jnp.int32), jnp.exp(log_probs))
        )

        def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = low + (high - low) // 2
            is_enough = jnp.where(bits <= middle, probs, 0).sum(-1, keepdims=True) >= self.setting
            return jnp.where(is_enough, low, middle + 1), jnp.where(is_enough, middle, high)

        farthest = bits.max(-1, keepdims=True)
        bounds = (jnp.zeros_like(farthest), farthest)
        _, edge = while_loop(lambda x: (x[0] < x[1]).any(), halve, bounds, like=(bits, probs))
        return jnp.where((bits > edge) & (self.setting < 1), -jnp.inf, scores)


class _Epsilon(Scalar):
    name = "epsilon_cutoff"

    def floor(self, log_probs: Array) -> Array:
        return jnp.log(self.setting)

    def __call__(self, scores: Array, context: Context) -> Array:
        log_probs = jax.nn.log_softmax(scores)
        is_best = scores == scores.max(-1, keepdims=True)
        return jnp.where((log_probs < self.floor(log_probs)) & ~is_best, -jnp.inf, scores)


class _Eta(_Epsilon):
    name = "eta_cutoff"

    def floor(self, log_probs: Array) -> Array:
        return jnp.minimum(jnp.log(self.setting), jnp.log(self.setting) / 2 - _entropy(log_probs))


def _entropy_terms(log_probs: Array) -> Array:
    return jnp.where(log_probs > -jnp.inf, -jnp.exp(log_probs) * log_probs, 0)


def _entropy(log_probs: Array) -> Array:
    return _entropy_terms(log_probs).sum(-1, keepdims=True)


def _share(name: str, p: ArrayLike) -> Array:
    return checks.floats(name, p, "in (0, 1]", lambda x: (x > 0) & (x <= 1))


def _floor(name: str, p: ArrayLike) -> Array:
    return checks.floats(name, p, "in [0, 1]", lambda x: (x >= 0) & (x <= 1))


def top_k(k: int | Sequence[int] | ArrayLike) -> Processor:
    """Returns a processor that keeps the `k` likeliest tokens. Ties go to the lower id."""
    counts = checks.integers("top_k", k, lowest=1)
    largest = checks.size("top_k", counts.max(initial=1))
    if counts.min() > _USUAL_K:  # Perhaps the whole vocabulary, which then needs no ranking.
        return _TopK(counts, int(counts.min()), largest)
    return _TopK(counts, 1, max(_LEAST_RANKED, 1 << (largest - 1).bit_length()))


def top_p(p: ArrayLike) -> Processor:
    """Returns a processor that keeps the smallest set of tokens whose probability reaches `p`."""
    return _TopP(_share("top_p", p))


def min_p(p: ArrayLike) -> Processor:
    """Returns a processor that keeps the tokens at least `p` times as likely as the best."""
    return _MinP(_floor("min_p", p))


def top_h(share: ArrayLike) -> Processor:
    """Returns a processor that keeps the likeliest tokens within a `share` of the entropy.

    As in transformers, only the best 100 count.
    """
    return _TopH(_share("top_h", share))


def typical_p(p: ArrayLike) -> Processor:
    """Returns a processor that keeps the most typical tokens, until their probability reaches `p`.

    A token is typical if its -log p is near the entropy. The likeliest may not be.
    """
    return _Typical(_share("typical_p", p))


def epsilon_cutoff(epsilon: ArrayLike) -> Processor:
    """Returns a processor that keeps the best token, and all with probability `epsilon` or more."""
    return _Epsilon(_floor("epsilon_cutoff", epsilon))


def eta_cutoff(epsilon: ArrayLike) -> Processor:
    """Returns `epsilon_cutoff` with the floor min(`epsilon`, √`epsilon` × exp(-entropy))."""
    return _Eta(_floor("eta_cutoff", epsilon))
