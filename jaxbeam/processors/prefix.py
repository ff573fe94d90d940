"""Processors behind `forced_prefix`, `prefix_bias` and `alternatives`. They see log-probs."""

import jax.numpy as jnp
from jax import Array

from jaxbeam.core import topk
from jaxbeam.core.arrays import NO_TOKEN, arange, array_module, gather, scatter, take
from jaxbeam.core.checks import Bounds
from jaxbeam.core.pytree import per_example, static
from jaxbeam.processors.base import Context, Regroupable


class Prefix(Regroupable):
    """Forces each example's prefix or, with a bias above 0, favours it.

    The state [B, K] says whether the hypothesis has followed the prefix so far.
    """

    tokens: Array = per_example(1)  # [L], padded with -1
    bias: Array = per_example()

    def check(self, bounds: Bounds) -> None:
        bounds.check_ids("forced_prefix", self.tokens)

    def forced_lengths(self) -> Array:
        """Returns how many tokens are forced on each example, [B]."""
        lengths = (self.tokens != NO_TOKEN).astype("int32").sum(-1, dtype="int32")
        return array_module(lengths, self.bias).where(self.bias > 0, 0 * lengths, lengths)

    def init(self, context: Context) -> Array:
        return jnp.ones(context.history.shape[:2], jnp.bool_)

    def update(self, tokens: Array, context: Context) -> Array:
        return context.state & (tokens == self._next(context))

    def __call__(self, scores: Array, context: Context) -> Array:
        wanted = jnp.where(context.state, self._next(context), NO_TOKEN)[..., None]
        is_soft = self.bias[:, None, None] > 0
        bias = jnp.where(is_soft, self.bias[:, None, None], 1)
        rest = scores + jnp.where(wanted == NO_TOKEN, 0, jnp.log1p(-bias))
        old = gather(rest, wanted)
        # A bias does not lift a ban.
        favoured = jnp.where(old == -jnp.inf, old, jnp.logaddexp(old, jnp.log(bias)))
        return scatter(rest, wanted, jnp.where(is_soft, favoured, 0))

    def _next(self, context: Context) -> Array:
        token = take(self.tokens, context.step[:, None])
        return jnp.where(context.step[:, None] < self.tokens.shape[1], token, NO_TOKEN)


class Branch(Regroupable):
    """At the first free step, leaves group n of the beams only the n-th likeliest token.

    It waits `delay` steps more, in which the model finishes a prefix that was given as text.
    """

    constrains = True

    min_prob: Array = per_example()
    delay: Array = per_example()
    groups: int = static()

    def __call__(self, scores: Array, context: Context) -> Array:
        num_beams = scores.shape[1]
        # Every group has followed the same prefix, so the first beam speaks for all.
        options = scatter(scores[:, :1], context.eos_ids[:, None], -jnp.inf)
        log_probs, ids = topk.top_k_per_row(topk.Scores(options).normalized(), self.groups)
        likely = (log_probs > -jnp.inf) & (log_probs >= jnp.log(self.min_prob)[:, None, None])
        group = arange(num_beams) // (num_beams // self.groups)
        allowed = jnp.where(likely, ids, NO_TOKEN)[:, 0, group, None]
        now = (context.step == context.prefix_lengths + self.delay)[:, None, None]
        return jnp.where(now & (arange(scores.shape[-1], 3) != allowed), -jnp.inf, scores)
