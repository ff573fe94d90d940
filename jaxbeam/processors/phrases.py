"""Matches phrases token by token, and `boost_phrases`, which rewards them.

A match is boolean [..., C, L]: entry (c, i) says that the output ends with the first i + 1 tokens
of phrase c. Keeping every such prefix handles phrases that overlap themselves or each other.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbeam.core import checks
from jaxbeam.core.arrays import NO_TOKEN, arange, array_module, count, resize, scatter
from jaxbeam.processors.base import Context, Processor, Regroupable


def expected(phrases: Array, match: Array) -> Array:
    """Returns [..., C, L]: the token that would make each entry of the match true, or -1."""
    ready = jnp.concatenate([jnp.ones_like(match[..., :1]), match[..., :-1]], axis=-1)
    return jnp.where(ready, phrases, NO_TOKEN)


def advance(phrases: Array, match: Array, tokens: Array) -> Array:
    """Returns the match after `tokens` [...]."""
    return expected(phrases, match) == tokens[..., None, None]


def matched_lengths(match: Array) -> Array:
    """Returns [..., C, L]: how many tokens each true entry stands for, else 0."""
    return jnp.where(match, arange(match.shape[-1], match.ndim) + 1, 0)


def is_last(phrases: Array) -> Array:
    """Marks each phrase's last token."""
    return arange(phrases.shape[-1], phrases.ndim) + 1 == count(phrases != NO_TOKEN)[..., None]


class _Boost(Regroupable):
    """A hypothesis holds the bonus of each whole phrase, and of its best partial match."""

    compares_beams = True
    may_ban = False

    phrases: Array  # [C, L]
    bonus: Array  # [C]

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_phrases("boost_phrases", self.phrases)

    def init(self, context: Context) -> Array:
        return jnp.zeros((*context.history.shape[:2], *self.phrases.shape), jnp.bool_)

    def update(self, tokens: Array, context: Context) -> Array:
        return advance(self.phrases[None, None], context.state, tokens)

    def __call__(self, scores: Array, context: Context) -> Array:
        phrases, match = self.phrases[None, None], context.state
        worth = (
            matched_lengths(phrases != NO_TOKEN).astype(jnp.float32)
            * self.bonus[None, None, :, None]
        )
        partial = jnp.where(is_last(phrases), 0, worth)
        held = jnp.where(match, partial, 0).max((2, 3))

        def flat(x: Array) -> Array:
            return x.reshape(*x.shape[:2], -1)

        ids = flat(expected(phrases, match))
        # A hypothesis that ends, at the limit or by itself, keeps nothing for a partial match.
        goes_on = (context.step + 1 < context.limit)[:, None, None]
        gain = scatter(jnp.zeros_like(scores), ids, jnp.where(goes_on, flat(partial), 0), "max")
        gain = scatter(scatter(gain, context.endings, 0), ids, flat(worth - partial), "add")
        return scores + (gain - held[..., None])


def boost_phrases(phrases: Sequence[Sequence[int]], bonus: ArrayLike = 1.0) -> Processor:
    """Adds `bonus` per token to a hypothesis each time that it contains one of `phrases`.

    The bonus is paid token by token, so that a phrase can survive in the beam, and taken back when
    the match fails. It is one number above 0, or one per phrase.

    Returns:
        The processor.
    """
    table = checks.phrase_table("boost_phrases", phrases)
    amount = checks.positive("boost_phrases' bonus", bonus)
    if amount.shape not in ((), (len(table),)):
        raise ValueError(f"boost_phrases needs one bonus, or one for each of {len(table)} phrases.")
    padded = checks.rounded(table, (16, 8))
    return _Boost(
        padded, resize(array_module(amount).broadcast_to(amount, len(table)), len(padded))
    )
