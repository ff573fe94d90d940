"""Processors that forbid tokens."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbeam.core import checks
from jaxbeam.core.arrays import NO_TOKEN, gather, scatter, with_rows
from jaxbeam.core.pytree import per_example, static
from jaxbeam.processors.base import Context, Processor, Regroupable


class Ban(Regroupable):
    """Sets a few scores to -inf, without a pass over the vocabulary."""

    def banned(self, context: Context) -> Array:
        """Returns ids [B or 1, K or 1, M], with -1 for none."""
        raise NotImplementedError

    def __call__(self, scores: Array, context: Context) -> Array:
        return scatter(scores, self.banned(context), -jnp.inf)


class MinLength(Ban):
    """Lets nothing end until `minimum` tokens exist."""

    minimum: Array = per_example()

    def banned(self, context: Context) -> Array:
        too_short = context.step < self.minimum
        return jnp.where(too_short[:, None, None], context.endings, NO_TOKEN)


class Shortlist(Regroupable):
    """Bans all but `ids` and the example's own EOS ids."""

    ids: Array  # [M]

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_ids("shortlist", self.ids)

    def __call__(self, scores: Array, context: Context) -> Array:
        listed = jnp.zeros(scores.shape[-1], jnp.bool_).at[self.ids].set(True, mode="drop")
        eos = context.eos_ids[:, None]
        return scatter(jnp.where(listed[None, None], scores, -jnp.inf), eos, gather(scores, eos))


class _Tokens(Ban):
    ids: Array = per_example(1)  # [M]
    at_start: bool = static()

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_ids("suppress_tokens", self.ids)

    def banned(self, context: Context) -> Array:
        now = (context.step == context.prefix_lengths) | (not self.at_start)
        return jnp.where(now[:, None, None], with_rows(self.ids, 1)[:, None], NO_TOKEN)


class _Sequences(Ban):
    sequences: Array = per_example(2)  # [C, L], padded on the left
    include_prompt: bool = static()

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_ids("suppress_sequences", self.sequences)

    def banned(self, context: Context) -> Array:
        return context.completions(self.sequences, self.include_prompt)


class _RepeatedNgrams(Ban):
    n: int = static()
    include_prompt: bool = static()

    def banned(self, context: Context) -> Array:
        tokens = context.tokens(self.include_prompt)
        lasts = tokens[..., self.n - 1 :]  # the last token of each n-gram
        if self.n == 1 or not lasts.size:
            return lasts
        recent = context.suffix(self.n - 1, self.include_prompt)

        def compare(i: Array, banned: Array) -> Array:
            earlier = lax.dynamic_slice_in_dim(tokens, i, lasts.shape[-1], axis=2)
            matches = earlier == lax.dynamic_slice_in_dim(recent, i, 1, axis=2)
            return jnp.where(matches & (earlier != NO_TOKEN), banned, NO_TOKEN)

        return lax.fori_loop(0, self.n - 1, compare, lasts, unroll=min(self.n - 1, 8))


def right_aligned(name: str, sequences: Sequence[Sequence[int]]) -> np.ndarray:
    """Returns the table [C, L] that `Context.completions` takes."""
    if not len(sequences):
        return np.zeros((0, 1), np.int32)
    table = checks.phrase_table(name, sequences)
    return np.take_along_axis(table, np.argsort(table != NO_TOKEN, axis=1, kind="stable"), axis=1)


def suppress_tokens(ids: Sequence[int] | Array, *, at_start: bool = False) -> Processor:
    """Returns a processor that bans `ids`.

    With `at_start`, they are banned only as the first token after any forced prefix.
    """
    return _Tokens(checks.integers("suppress_tokens", ids).reshape(-1), at_start)


def suppress_sequences(seqs: Sequence[Sequence[int]], *, include_prompt: bool = True) -> Processor:
    """Returns a processor that bans each sequence's last token just after the rest of it."""
    return _Sequences(right_aligned("suppress_sequences", seqs), include_prompt)  # type: ignore[arg-type]


def no_repeat_ngram(n: int, *, include_prompt: bool = True) -> Processor:
    """Returns a processor that bans any token that would repeat an n-gram of the history."""
    return _RepeatedNgrams(checks.size("no_repeat_ngram", n), include_prompt)
