"""Processors that forbid tokens."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.core import checks
from jaxbeam.core.arrays import NO_TOKEN, scatter
from jaxbeam.core.pytree import static
from jaxbeam.processors.base import Context, Processor


class Ban(Processor):
    """Sets a few scores to -inf, without a pass over the vocabulary."""

    def banned(self, context: Context) -> Array:
        """Returns ids [B or 1, K or 1, M], with -1 for none."""
        raise NotImplementedError

    def __call__(self, scores: Array, context: Context) -> Array:
        return scatter(scores, self.banned(context), -jnp.inf)


class MinLength(Ban):
    """Lets nothing end until `minimum` tokens exist."""

    minimum: Array  # [] or [B]

    def banned(self, context: Context) -> Array:
        too_short = context.step < context.per_example(self.minimum)
        return jnp.where(too_short[:, None, None], context.endings, NO_TOKEN)


class _Tokens(Ban):
    ids: Array  # [M]
    at_start: bool = static()

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_ids("suppress_tokens", self.ids)

    def banned(self, context: Context) -> Array:
        now = (context.step == context.prefix_lengths) | (not self.at_start)
        return jnp.where(now[:, None, None], self.ids[None, None], NO_TOKEN)


class _Sequences(Ban):
    sequences: Array  # [C, L], padded on the left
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
        recent = context.suffix(self.n - 1, self.include_prompt)
        banned = tokens[..., self.n - 1 :]
        for i in range(self.n - 1):
            earlier = tokens[..., i : i + banned.shape[-1]]
            matches = (earlier == recent[..., i : i + 1]) & (earlier != NO_TOKEN)
            banned = jnp.where(matches, banned, NO_TOKEN)
        return banned


def right_aligned(name: str, sequences: Sequence[Sequence[int]]) -> np.ndarray:
    """Returns the table [C, L] that `Context.completions` takes."""
    if not len(sequences):
        return np.zeros((0, 1), np.int32)
    table = checks.phrase_table(name, sequences)
    return np.take_along_axis(table, np.argsort(table != NO_TOKEN, axis=1, kind="stable"), axis=1)


def suppress_tokens(ids: Sequence[int] | Array, *, at_start: bool = False) -> Processor:
    """Bans `ids`: always, or with `at_start` only as the first token after any forced prefix."""
    return _Tokens(checks.integers("suppress_tokens", ids).reshape(-1), at_start)


def suppress_sequences(seqs: Sequence[Sequence[int]], *, include_prompt: bool = True) -> Processor:
    """Bans the last token of each sequence wherever the history ends with the rest of it."""
    return _Sequences(right_aligned("suppress_sequences", seqs), include_prompt)  # type: ignore[arg-type]


def no_repeat_ngram(n: int, *, include_prompt: bool = True) -> Processor:
    """Bans any token that would repeat an n-gram of the history."""
    return _RepeatedNgrams(checks.size("no_repeat_ngram", n), include_prompt)
