"""Processors that forbid tokens."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxbeam.core import checks
from jaxbeam.core.arrays import NO_TOKEN, gather, scatter, while_loop, with_rows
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
    n: Array = per_example()
    include_prompt: bool = static()

    def banned(self, context: Context) -> Array:
        tokens, n = context.tokens(self.include_prompt), jnp.reshape(self.n, (-1, 1, 1))
        size = tokens.shape[-1]
        padded = jnp.pad(tokens, [(0, 0), (0, 0), (size, 0)], constant_values=NO_TOKEN)

        def compare(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """Keeps a token banned if what is `back` places before it is as far before the next."""
            back, banned = carry
            earlier = lax.dynamic_slice_in_dim(padded, size - back, size, axis=2)
            recent = gather(padded, size + context.lengths[:, None, None] - back)
            matches = (earlier == recent) & (earlier != NO_TOKEN)
            return back + 1, jnp.where(matches | (back >= n), banned, NO_TOKEN)

        fits = n <= context.lengths[:, None, None]
        start, most = (jnp.int32(1), jnp.where(fits, tokens, NO_TOKEN)), jnp.where(fits, n, 0).max()
        return while_loop(lambda carry: carry[0] < most, compare, start, like=tokens)[1]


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
    return _Tokens(
        checks.rounded(checks.integers("suppress_tokens", ids).reshape(-1), (8,)), at_start
    )


def suppress_sequences(seqs: Sequence[Sequence[int]], *, include_prompt: bool = True) -> Processor:
    """Returns a processor that bans each sequence's last token just after the rest of it."""
    table = checks.rounded(right_aligned("suppress_sequences", seqs), (8, 8), left=True)
    return _Sequences(table, include_prompt)


def no_repeat_ngram(n: ArrayLike, *, include_prompt: bool = True) -> Processor:
    """Returns a processor that bans any token that would repeat an n-gram of the history."""
    return _RepeatedNgrams(checks.integers("no_repeat_ngram", n, lowest=1), include_prompt)
