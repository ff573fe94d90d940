"""What a processor is, and what it is told."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxbeam.core.arrays import NO_TOKEN, always_jit, arange, gather, with_batch, with_rows
from jaxbeam.core.checks import Bounds
from jaxbeam.core.functions import as_pytree
from jaxbeam.core.pytree import PyTree


class Context(PyTree):
    """The search so far, before a token is chosen.

    Attributes:
        history: [B, K, M]. The decoder's prompt, then the hypothesis, then any amount of padding.
        lengths: [B]. How much of `history` is real.
        step: [B]. How many tokens have been generated.
        limit: [B]. How many may be.
        prefix_lengths: [B]. How many of them are forced.
        eos_ids: [B, E], padded with -1.
        endings: [B, K, E + stop sequences]. The tokens that would end each beam now, or -1.
        example: [B]. Each example's index in the caller's batch; -1 for a row that holds none.
        state: The processor's own state, with leaves [B, K, ...].
    """

    history: Array
    lengths: Array
    step: Array
    limit: Array
    prefix_lengths: Array
    eos_ids: Array
    endings: Array
    example: Array
    state: Any = None

    def tokens(self, include_prompt: bool = True) -> Array:
        """Returns `history` with -1 in place of padding, and of the prompt unless included."""
        return self._at(arange(self.history.shape[-1], 3), include_prompt)

    def suffix(self, size: int, include_prompt: bool = True) -> Array:
        """Returns the last `size` tokens, [B, K, size], with -1 where there are fewer."""
        return self._at(self.lengths[:, None, None] - size + arange(size, 3), include_prompt)

    def completions(self, sequences: Array, include_prompt: bool = True) -> Array:
        """Returns [B, K, C]: the last token of each sequence that lacks only that one, else -1.

        `sequences` is [C, L] or [B, C, L], padded with -1 on the left.
        """
        sequences = with_rows(sequences, 2)[:, None]
        heads = sequences[..., :-1]
        recent = self.suffix(heads.shape[-1], include_prompt)[:, :, None]
        matches = ((heads == recent) | (heads == NO_TOKEN)).all(-1)
        return jnp.where(matches, sequences[..., -1], NO_TOKEN)

    def per_example(self, setting: Array, ndim: int = 0) -> Array:
        """Returns a setting as [B, ...], whether shared (`ndim` axes) or given row by row."""
        setting = jnp.asarray(setting)
        if setting.ndim == ndim:
            return with_batch(setting, len(self.example), ndim)
        return setting.at[self.example].get(mode="clip")

    @functools.partial(always_jit, static_argnames="include_prompt")
    def _at(self, index: Array, include_prompt: bool) -> Array:
        first = 0 if include_prompt else (self.lengths - self.step)[:, None, None]
        real = (index >= first) & (index < self.lengths[:, None, None])
        return jnp.where(real, gather(self.history, index), NO_TOKEN)


class Tracker(PyTree):
    """Keeps state that follows its beam. By default it keeps none."""

    constrains: ClassVar[bool] = False
    """It promises something of whole outputs, as `choices` does, so none may be cut short."""

    def init(self, context: Context) -> Any:
        """Returns the state before the first new token, with leaves [B, K, ...]."""
        return None

    def update(self, tokens: Array, context: Context) -> Any:
        """Returns the state after `tokens` [B, K]. The context is that of each token's parent."""
        return context.state

    def check(self, bounds: Bounds) -> None:
        """Raises if a setting does not fit the call."""


class Processor(Tracker):
    """Changes the scores of the next token. Subclasses are dataclasses and pytrees.

    A processor without state can also be a plain function of `(scores, context)`.
    """

    regroupable: ClassVar[bool] = False
    """It may be shown any examples in any order: it treats rows alike, but for `per_example()`
    fields and `context.per_example`. Otherwise row i is always the caller's example i."""
    may_ban: ClassVar[bool] = True
    """It may ban every token that a constraint allows."""
    compares_beams: ClassVar[bool] = False
    """What it adds to a whole beam matters, and a softmax would remove that. So in beam search, it
    and the processors after it always see log-probabilities."""

    def __call__(self, scores: Array, context: Context) -> Array:
        """Returns new scores [B, K, V]; -inf bans a token."""
        raise NotImplementedError


class Regroupable(Processor):
    """A processor whose rows the engine may regroup. All built-in ones are."""

    regroupable = True


class Stateless(Processor):
    """A user's function as a processor."""

    fn: Callable[[Array, Context], Array]

    def __call__(self, scores: Array, context: Context) -> Array:
        return self.fn(scores, context)


class _RegroupableFunction(Stateless):
    regroupable = True


def regroupable(fn: Callable[[Array, Context], Array]) -> Processor:
    """Declares that a function of `(scores, context)` may be shown any examples in any order.

    Otherwise it gets a row for each of the caller's examples at every step, even while most of
    them wait their turn. To read a table with a row per example, use `context.per_example`.

    Returns:
        The function as a processor.
    """
    return _RegroupableFunction(as_pytree(fn))
