"""Processors behind `forced_prefix`, `prefix_bias` and `alternatives`. They see log-probs."""

import jax.numpy as jnp
from jax import Array

from jaxbeam.core import topk
from jaxbeam.core.arrays import NO_TOKEN, arange, count, gather, scatter, take
from jaxbeam.core.checks import Bounds
from jaxbeam.core.pytree import static
from jaxbeam.processors.base import Context, Processor


class Prefix(Processor):
    """Forces each example's prefix or, with a bias above 0, favours it.

    The state [B, K] says whether the hypothesis has followed the prefix so far.
    """

    tokens: Array  # [B, L], padded with -1
    bias: Array  # []

    def check(self, bounds: Bounds) -> None:
        bounds.check_ids("forced_prefix", self.tokens)

    def forced_lengths(self, example: Array) -> Array:
        """Returns how many tokens are forced on the examples `example` [B]."""
        lengths = count(self.tokens != NO_TOKEN)
        return jnp.where(self.bias > 0, 0, lengths[example])

    def init(self, context: Context) -> Array:
        return jnp.ones(context.history.shape[:2], jnp.bool_)

    def update(self, tokens: Array, context: Context) -> Array:
        return context.state & (tokens == self._next(context))

    def __call__(self, scores: Array, context: Context) -> Array:
        wanted = jnp.where(context.state, self._next(context), NO_TOKEN)[..., None]
        bias = jnp.where(self.bias > 0, self.bias, 1)
        rest = scores + jnp.where(wanted == NO_TOKEN, 0, jnp.log1p(-bias))
        old = gather(rest, wanted)
        # A bias does not lift a ban.
        favoured = jnp.where(old == -jnp.inf, old, jnp.logaddexp(old, jnp.log(bias)))
        return scatter(rest, wanted, jnp.where(self.bias > 0, favoured, 0))

    def _next(self, context: Context) -> Array:
        token = take(context.per_example(self.tokens, ndim=1), context.step[:, None])
        return jnp.where(context.step[:, None] < self.tokens.shape[1], token, NO_TOKEN)


class Branch(Processor):
    """At the first free step, leaves group n of the beams only the n-th likeliest token."""

    min_prob: Array  # []
    groups: int = static()

    def __call__(self, scores: Array, context: Context) -> Array:
        width = scores.shape[1]
        # Every group has followed the same prefix, so the first beam speaks for all.
        options = scatter(scores[:, :1], context.eos_ids[:, None], -jnp.inf)
        log_probs, ids = topk.top_k_per_row(topk.Scores(options).normalized(), self.groups)
        likely = (log_probs > -jnp.inf) & (log_probs >= jnp.log(self.min_prob))
        group = arange(width) // (width // self.groups)
        allowed = jnp.where(likely, ids, NO_TOKEN)[:, 0, group, None]
        now = (context.step == context.prefix_lengths)[:, None, None]
        return jnp.where(now & (arange(scores.shape[-1], 3) != allowed), -jnp.inf, scores)
